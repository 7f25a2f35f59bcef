//! Taking in the heads that nodes show.

use std::collections::BTreeSet;
use std::ops::Range;

use sealbus_crypto::Secret;
use sealbus_model::{NodeId, NodeName, Time};
use sealbus_proto::wire::snapshot::PolicyHead;

use super::narrowings::{apply_late_narrowings, apply_narrowings};
use super::report::name_all;
use super::restore::begin_recovery;
use crate::audit::open_head;
use crate::audit::tables::{AlarmCause, HeadContent, Narrowings};
use crate::state::{Change, Draft, State};

/// Whether [`take_head`] could change anything. It is false for nearly every connection, which then costs no commit.
pub(crate) fn is_news(state: &State, head: &Option<PolicyHead>) -> bool {
    state.is_recovering() || head.as_ref().is_some_and(|head| state.lacks(head))
}

impl State {
    /// Whether this head is genuine, and is not in the history.
    pub fn lacks(&self, head: &PolicyHead) -> bool {
        let former =
            self.settings.former_recovery_keys.iter().cloned().chain(self.backups.lost.late_keys_at(Time::MIN));
        open_if_lost(self, head, recovery_keys(self).chain(former)).is_some()
    }
}

impl Draft<'_> {
    /// Takes in a head that the authority saw before its store went back, as if `admin` had shown it.
    pub fn take_own_head(&mut self, head: &PolicyHead) {
        let admin = self.state.admin().expect("admin cannot be revoked").id;
        take_lost_head(self, admin, head);
    }
}

/// Takes in the head that `node` holds. One that is genuine, and that the history lacks, begins a recovery unless a
/// confirmation outranks it. Its narrowings apply either way.
pub(crate) fn take_head(draft: &mut Draft<'_>, node: NodeId, head: &Option<PolicyHead>) {
    head.iter().for_each(|head| take_lost_head(draft, node, head));
    draft.state.backups.recovery_mut().into_iter().for_each(|recovery| _ = recovery.heard_from.insert(node));
}

fn take_lost_head(draft: &mut Draft<'_>, node: NodeId, head: &PolicyHead) {
    let state = &draft.state;
    if let Some(content) = open_if_lost(state, head, recovery_keys(state)) {
        if head.rank.epoch >= state.backups.epoch() && !state.is_recovering() {
            let revision = state.revision();
            draft.changes.push(Change::RollbackFound);
            draft.raise_at_authority(AlarmCause::RolledBack);
            begin_recovery(draft, revision, None);
        }
        apply_narrowings(draft, node, Some(head.rank), &content.narrowings);
    } else if let Some(content) = open_if_lost(state, head, state.backups.lost.late_keys_at(draft.now)) {
        apply_late_narrowings(draft, node, head.rank, &content.narrowings);
    } else if let Some(content) = open_if_lost(state, head, state.settings.former_recovery_keys.iter().cloned()) {
        // A root may have been replaced because it was stolen, so it can change nothing.
        let names = name_all(narrowed_names(state, &content.narrowings, draft.now).iter().map(String::as_str));
        let lack = format!(
            "a node has heard of changes that this authority lacks, under a root that has been replaced. Repeat any \
             revocation, ban or denial that `sealbus audit log` does not show. It claims revocations for: {}",
            names.as_deref().unwrap_or("nobody")
        );
        draft.raise(node, AlarmCause::BackupLacks(lack));
    }
}

/// Those who have access that these narrowings took away.
fn narrowed_names(state: &State, lost: &Narrowings, now: Time) -> Vec<String> {
    let nodes = state.nodes().filter(|node| {
        let has_more = |kept| !node.profile.digests(&node.roles).is_subset(kept);
        let is_revoked = lost.has_revoked_all_of(node) || lost.revoked_alone.contains(&node.id);
        node.revoked_at.is_none() && (is_revoked || lost.narrowed_members.get(&node.member_id()).is_some_and(has_more))
    });
    let is_new = |(name, streams): &(&NodeName, _)| {
        state.partner(name.domain()).is_some_and(|own| own.excluded.get(name) != Some(*streams))
    };
    let excluded = lost.partners.values().flat_map(|(_, excluded)| excluded).filter(is_new).map(|(name, _)| name);
    let names = nodes.map(|node| &node.name).chain(excluded).map(|name| name.seen_from(state.domain()));
    let ended = state.grants(now).filter(|grant| lost.ended_grants.iter().any(|ended| ended.contains(&grant.id)));
    names.chain(ended.map(|grant| grant.who.seen_from(state.domain()))).collect()
}

/// Whether the authority knows of a revocation that this head does not.
pub(crate) fn lacks_revocations(state: &State, head: &Option<PolicyHead>) -> bool {
    let open = |head: &Option<PolicyHead>| recovery_keys(state).find_map(|key| open_head(head.as_ref()?, &key));
    let Some(own) = open(state.head()).map(|content| content.narrowings) else { return false };
    let known = open(head).map(|content| content.narrowings);
    let (revoked, ended, members) = known
        .map(|known| (&known.revoked | &known.revoked_alone, known.ended_grants, known.narrowed_members))
        .unwrap_or_default();
    let is_narrower = |(id, own): (&NodeId, &BTreeSet<u64>)| members.get(id).is_none_or(|known| !known.is_subset(own));
    // Publishers that were added as revoked have lost only their own rights.
    let is_added = |id| state.backups.recovery().is_some_and(|recovery| recovery.lost_publishers.contains(id));
    let is_known = |range: &Range<u64>| ended.iter().any(|known| known.start <= range.start && range.end <= known.end);
    own.narrowed_members.iter().any(is_narrower)
        || own.revoked.union(&own.revoked_alone).any(|id| !revoked.contains(id) && !is_added(id))
        || !own.ended_grants.iter().all(is_known)
}

/// The keys under which a head or a copy counts as genuine.
pub(super) fn recovery_keys(state: &State) -> impl Iterator<Item = Secret> {
    let replaced = state.backups.lost.replaced_root.as_ref().filter(|_| state.is_recovering());
    [state.settings.root.recovery_key()].into_iter().chain(replaced.map(|(key, _)| key.clone()))
}

/// The content of a head that one of these keys opens, and that the history lacks.
fn open_if_lost(state: &State, head: &PolicyHead, mut keys: impl Iterator<Item = Secret>) -> Option<HeadContent> {
    let content = keys.find_map(|key| open_head(head, &key))?;
    (!state.has_in_history(head.rank, content.nonce)).then_some(content)
}
