//! Merging what the newest recovery copy adds to the backup.

use std::collections::BTreeMap;

use sealbus_model::{Grant, NodeId, Principal};
use sealbus_proto::wire::routing::Link;

use super::forks::report_what_an_earlier_restore_lacked;
use super::report::{name_all, report_loss, to_the_second};
use super::tables::{RecoveryCopy, RestoreBaseline};
use crate::federation::restore_partners;
use crate::identity::tables::Node;
use crate::modes::restore_allowances;
use crate::modes::tables::Allowance;
use crate::policy::tables::{RecentRuns, Stream};
use crate::policy::{restore_grant, restore_stream, skip_grant_numbers_to};
use crate::routing::restore_links;
use crate::state::Draft;
use crate::state::State;

/// Brings back the copy's allowances, links, partners' updates, streams and grants. Its revocations have been applied
/// already. `margin` is what each stream's counters skip.
pub(super) fn merge_recovery_copy(
    draft: &mut Draft<'_>,
    recovery_copy: &RecoveryCopy,
    baseline: &RestoreBaseline,
    margin: u32,
) {
    let unknown_nodes = nodes_added_after_backup(&draft.state, recovery_copy);
    report_what_an_earlier_restore_lacked(draft, recovery_copy);
    let settings = &draft.state.settings;
    // The allowances that the copy lacks have been denied already.
    let is_new = |one: &&Allowance| {
        let is_denied = |old: &Allowance| old.measurement == one.measurement && recovery_copy.allowances.contains(old);
        !baseline.allowances.iter().any(is_denied)
            && settings.allowances.iter().all(|own| own.measurement != one.measurement)
    };
    let allowed: Vec<Allowance> = recovery_copy.allowances.iter().filter(is_new).cloned().collect();
    restore_allowances(draft, allowed);
    let settings = &draft.state.settings;
    let is_untouched = |ends| {
        let [before, now] = [&baseline.links, &settings.links].map(|links| links.iter().find(|link| link.ends == ends));
        before == now
    };
    let own = settings.links.iter().filter(|link| !is_untouched(link.ends));
    let is_lost = |link: &Link| unknown_nodes.keys().any(|id| link.other_end(*id).is_some());
    let kept = recovery_copy.links.iter().filter(|link| is_untouched(link.ends) && !is_lost(link));
    let links = kept.chain(own).copied().collect();
    restore_links(&mut draft.state, links);
    restore_partners(draft, &recovery_copy.partners, &recovery_copy.last_contact, &recovery_copy.foreign_members);
    for stream in &recovery_copy.streams {
        let runs = recovery_copy.runs.get(&stream.id).map(|runs| RecentRuns::clone(runs)).unwrap_or_default();
        restore_stream(draft, stream, runs, recovery_copy.made_at, margin);
    }
    // A grant that is older than the backup, and is gone, has been revoked since the restore.
    for grant in
        recovery_copy.grants.values().filter(|grant| grant.id > baseline.grants_made && !baseline.withdraws(grant))
    {
        if can_be_held(&draft.state, grant, recovery_copy) {
            restore_grant(draft, grant);
        }
    }
    skip_grant_numbers_to(&mut draft.state, recovery_copy.grants_made);
    report_what_is_lost(draft, recovery_copy, &unknown_nodes);
}

/// Whether the grant's holder and domains are the ones that the copy knew. A grant must not wait for whoever next takes
/// a name.
fn can_be_held(state: &State, grant: &Grant, recovery_copy: &RecoveryCopy) -> bool {
    let is_known = |domain| domain == state.domain() || state.partner(domain).is_some();
    let is_there = match &grant.who {
        Principal::Member(name) if name.domain() == state.domain() => {
            let id = state.node_named(name).map(|node| node.id);
            id.or(state.partner_named(name).map(|partner| partner.link))
                .is_some_and(|id| recovery_copy.joined.contains_key(&id) || recovery_copy.invited.contains_key(&id))
        }
        _ => true,
    };
    is_there && is_known(grant.who.domain()) && is_known(grant.stream.domain())
}

/// The nodes that joined, or were invited, after the backup.
fn nodes_added_after_backup<'k>(state: &State, recovery_copy: &'k RecoveryCopy) -> BTreeMap<NodeId, &'k str> {
    let has_joined =
        |id| state.node(id).is_some_and(Node::has_joined) || state.partner_on(id).is_some_and(|one| one.is_uplink);
    let joined = recovery_copy.joined.iter().filter(|(id, _)| !has_joined(**id));
    let invited = recovery_copy.invited.iter().filter(|(id, _)| state.node(**id).is_none());
    joined.chain(invited).map(|(id, name)| (*id, name.local())).collect()
}

/// Raises alarms that say what the merge could not bring back.
fn report_what_is_lost(draft: &mut Draft<'_>, recovery_copy: &RecoveryCopy, unknown_nodes: &BTreeMap<NodeId, &str>) {
    let state = &draft.state;
    let stranded =
        recovery_copy.streams.iter().filter(|stream| stream.relay.is_some_and(|id| unknown_nodes.contains_key(&id)));
    let layers = state.streams().flat_map(|stream: &Stream| stream.settings.stack.layers());
    let modules = layers.filter(|layer| layer.hash.is_some_and(|hash| state.module(&hash).is_none()));
    let lacks = [
        name_all(unknown_nodes.values().copied())
            .map(|names| format!("these came after the backup, and must be invited and granted again: {names}")),
        name_all(stranded.map(|stream| stream.name.local()))
            .map(|names| format!("the logs of these streams were on such a relay or broker, and are lost: {names}")),
        name_all(modules.map(|layer| &*layer.name))
            .map(|names| format!("these modules were added after the backup, and must be again: {names}")),
    ];
    lacks.into_iter().flatten().for_each(|lack| report_loss(draft, lack));
    report_loss(
        draft,
        format!(
            "streams, keys, grants, revocations, bans and links were recovered as of {}. Later changes, changes of \
             attachments and of children's limits, and the audit log's entries were not. If you revoked anyone after \
             that time, do so again",
            to_the_second(recovery_copy.made_at)
        ),
    );
}
