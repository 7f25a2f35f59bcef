//! Repeating the narrowings of history that was lost.

use std::collections::BTreeSet;
use std::time::Duration;

use sealbus_crypto::certificate::Algorithm;
use sealbus_crypto::module::ModuleId;
use sealbus_model::NodeId;
use sealbus_proto::wire::snapshot::HeadRank;

use super::report::report_loss;
use super::tables::OWNER;
use crate::audit::tables::Narrowings;
use crate::audit::{join_ranges, root_summary};
use crate::federation::tables::Partner;
use crate::federation::{end_partnership, exclude_member};
use crate::identity::tables::Node;
use crate::modes::deny_all_but;
use crate::policy::{follow_approver, may_lack_erasures, repeat_erasure, revoke_grants_where, set_ban};
use crate::state::{Change, Draft};
use crate::steps::put_member;

/// Repeats what `node` has brought back. `rank` is that of its head, or `None` for a recovery copy that has none.
///
/// A revocation is for ever, so it is repeated from any head. Bans, exclusions and denials can be lifted, so they are
/// repeated only from a head that is later than all that have been shown of its epoch. A replay then changes nothing.
pub(super) fn apply_narrowings(draft: &mut Draft<'_>, node: NodeId, rank: Option<HeadRank>, lost: &Narrowings) {
    let first_change = draft.changes.len();
    let known = &mut draft.state.backups.edit(OWNER).lost;
    known.highest_counter = known.highest_counter.max(lost.highest_counter);
    let is_latest = rank.is_none_or(|rank| {
        let seen = known.heads.get(&rank.epoch).copied().unwrap_or(0);
        known.heads.insert(rank.epoch, rank.number.max(seen));
        seen < rank.number
    });
    repeat_revocations(draft, lost);
    if is_latest {
        repeat_restrictions(draft, rank.unwrap_or_default(), lost);
        if let Some(last) = lost.successions.last().filter(|_| has_later_approver(draft, lost)) {
            follow_approver(draft, last.successor, &lost.successions);
        }
        replace_root_if_retired(draft, lost);
    }
    report_repeats(draft, node, first_change);
}

/// Repeats what a head takes away, if its root has been replaced since the confirmation. That root may have been stolen,
/// so the head cannot set a key or a counter.
pub(super) fn apply_late_narrowings(draft: &mut Draft<'_>, node: NodeId, rank: HeadRank, lost: &Narrowings) {
    let first_change = draft.changes.len();
    repeat_revocations(draft, lost);
    if draft.state.backups.edit(OWNER).lost.note_late_head(rank) {
        repeat_restrictions(draft, rank, lost);
        if has_later_approver(draft, lost) {
            report_loss(
                draft,
                "a node has heard of a later approval key, under a root that has been replaced. Replace \
                                the approval key again"
                    .into(),
            );
        }
    }
    report_repeats(draft, node, first_change);
}

fn has_later_approver(draft: &Draft<'_>, lost: &Narrowings) -> bool {
    lost.successions.len() > draft.state.settings.successions.len()
}

/// Names the node that caused the changes from this index on, if there are any.
fn report_repeats(draft: &mut Draft<'_>, node: NodeId, first_change: usize) {
    if let Some(name) = draft.state.node(node).filter(|_| draft.changes.len() > first_change).map(|node| &node.name) {
        draft.changes.insert(first_change, Change::LostHeadShown { name: name.clone() });
        if !draft.state.is_recovering() {
            let lack = "a node brought back revocations after the confirmation. They now hold, and `sealbus audit \
                        log` shows them";
            report_loss(draft, lack.into());
        }
    }
}

/// Ends the partnerships, nodes and grants that had ended, and erases what had been erased.
fn repeat_revocations(draft: &mut Draft<'_>, lost: &Narrowings) {
    let is_added = |id| draft.state.backups.recovery().is_some_and(|recovery| recovery.lost_publishers.contains(id));
    let [unknown, unknown_alone] = [&lost.revoked, &lost.revoked_alone]
        .map(|ids| Vec::from_iter(ids.iter().filter(|id| draft.state.node(**id).is_none() || is_added(id)).copied()));
    let known = &mut draft.state.backups.edit(OWNER).lost;
    known.revoked.extend(unknown);
    known.revoked_alone.extend(unknown_alone);
    known.ended_grants = join_ranges(known.ended_grants.iter().chain(&lost.ended_grants).cloned());
    end_partnerships(draft, |partner| lost.revoked.contains(&partner.link));
    let is_revoked = |node: &&Node| node.revoked_at.is_none() && lost.has_revoked_all_of(node);
    for name in draft.state.nodes().filter(is_revoked).map(|node| node.name.clone()).collect::<Vec<_>>() {
        let _ = draft.revoke_node(&name);
    }
    lost.revoked_alone.iter().for_each(|id| _ = draft.revoke_one_node(*id));
    revoke_grants_where(draft, |grant| lost.ended_grants.iter().any(|ended| ended.contains(&grant.id)));
    if may_lack_erasures(&draft.state, &lost.erased) {
        let lack = "256 or more prefixes were erased since the backup, and a node has brought back only the latest. \
                    Run each `sealbus erase` of that time again";
        report_loss(draft, lack.into());
    }
    lost.erased.iter().for_each(|erasure| repeat_erasure(draft, erasure));
}

/// Repeats the changes to members, the exclusions, the bans and the denials.
fn repeat_restrictions(draft: &mut Draft<'_>, rank: HeadRank, lost: &Narrowings) {
    if let Some(recovery) = draft.state.backups.recovery_mut() {
        recovery.narrowed_members.insert(rank.epoch, lost.narrowed_members.clone());
    }
    let (is_late, confirmed) = (!draft.state.is_recovering(), draft.state.backups.lost.clone());
    for (node, kept) in lost
        .narrowed_members
        .iter()
        .filter_map(|(id, kept)| Some((draft.state.present_node_of(*id)?.clone(), kept)))
        .collect::<Vec<_>>()
    {
        let (mut roles, mut profile) = (BTreeSet::clone(&node.roles), node.profile.clone());
        profile.retain(&mut roles, kept, rank.epoch);
        put_member(draft, &node, roles, profile);
    }
    // The record of an ended link is gone if the same domain was joined again.
    end_partnerships(draft, |partner| {
        let is_new = is_late && !confirmed.confirmed_links.contains(&partner.link);
        !is_new && lost.partners.get(&partner.domain).is_some_and(|(link, _)| *link != partner.link)
    });
    for (name, streams) in lost.partners.values().flat_map(|(_, excluded)| excluded) {
        streams.iter().for_each(|stream| _ = exclude_member(draft, name, stream.clone()));
    }
    for module in lost.banned.iter().filter(|module| set_ban(&mut draft.state, module, true)) {
        let name = if let ModuleId::BuiltIn(name) = module { name.clone() } else { "that was added".into() };
        draft.changes.push(Change::ModuleBanSet { name, module: module.clone(), is_banned: true });
    }
    let new =
        draft.state.settings.allowances.iter().filter(|one| is_late && !confirmed.confirmed_allowances.contains(one));
    let kept: Vec<_> = new.chain(&lost.allowances).cloned().collect();
    if deny_all_but(draft, &kept) {
        let lack = "measurements were denied, since the lost policy did not allow them. `sealbus audit log` names \
                    them; allow any again that is still wanted";
        report_loss(draft, lack.into());
    }
}

fn end_partnerships(draft: &mut Draft<'_>, has_ended: impl Fn(&Partner) -> bool) {
    let ended: Vec<Partner> = draft.state.partners().filter(|partner| has_ended(partner)).cloned().collect();
    ended.iter().for_each(|partner| _ = end_partnership(draft, partner));
}

/// Replaces the root if it had been replaced. The key of the later root is lost, so a new one is made, which is never
/// weaker than either.
fn replace_root_if_retired(draft: &mut Draft<'_>, lost: &Narrowings) {
    let ((algorithm, theirs), (_, own)) = (lost.root, root_summary(&draft.state));
    let is_replaced = draft.state.backups.lost.replaced_root.as_ref().is_some_and(|(_, new)| *new == own);
    if theirs != own && !is_replaced {
        let old_key = draft.state.settings.root.recovery_key();
        draft.rotate_root(Some(algorithm).filter(|algorithm| *algorithm != Algorithm::Ed25519), Duration::ZERO);
        let (_, new) = root_summary(&draft.state);
        let lost = &mut draft.state.backups.edit(OWNER).lost;
        lost.add_late_key(old_key.clone(), draft.now);
        lost.replaced_root = Some((old_key, new));
    }
}

impl Narrowings {
    /// Whether the node was revoked with all the others of its name.
    pub(super) fn has_revoked_all_of(&self, node: &Node) -> bool {
        self.revoked.contains(&node.id) || self.revoked.contains(&node.member_id())
    }
}
