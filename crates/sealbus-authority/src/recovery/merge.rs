//! Merging what the newest recovery copy adds to the backup.

use std::collections::{BTreeMap, BTreeSet};

use sealbus_model::{Grant, NodeId, NodeName, Principal};
use sealbus_proto::wire::snapshot::PolicyHead;

use super::report::{name_all, report_loss};
use super::tables::RecoveryCopy;
use crate::federation::restore_partners;
use crate::identity::tables::Node;
use crate::identity::{NewKeys, add_lost_publisher, order_new_keys};
use crate::modes::restore_allowances;
use crate::modes::tables::Allowance;
use crate::policy::tables::{RecentRuns, Stream};
use crate::policy::{forget_stream, recover_signing_keys, restore_grant, restore_stream, skip_grant_numbers_to};
use crate::routing::restore_links;
use crate::state::{Change, Draft, State};
use crate::steps::put_member;

/// Brings back the copy's allowances, members' roles, links, partners' updates, publishers, streams and grants. Its
/// narrowings have been applied already.
pub(super) fn merge_recovery_copy(draft: &mut Draft<'_>, recovery_copy: &RecoveryCopy) {
    let rank = PolicyHead::rank_of(&recovery_copy.head);
    let is_latest =
        draft.state.backups.lost.heads.iter().all(|(epoch, number)| (*epoch, *number) <= (rank.epoch, rank.number));
    let Some(recovery) = draft.state.backups.recovery_mut() else { return };
    recovery.policy_of = Some((rank.epoch, recovery_copy.revision));
    recovery.copy_made_at = Some(recovery_copy.made_at);
    // A later head may have denied what an earlier copy allows.
    let is_new = |one: &&Allowance| is_latest && !recovery.known_allowances.contains(one);
    let allowed: Vec<Allowance> = recovery_copy.allowances.iter().filter(is_new).cloned().collect();
    recovery.known_allowances.extend(allowed.clone());
    let (revoked, narrowed) = (recovery.revoked.clone(), recovery.narrowed_members.clone());
    draft.changes.push(Change::CopyMerged { made_at: recovery_copy.made_at });
    restore_allowances(draft, allowed);
    for (id, (roles, profile)) in recovery_copy.members.iter().filter(|_| is_latest) {
        let node = draft.state.present_node_of(*id).cloned();
        // The copy's history may never have heard of what an earlier epoch took away.
        let (mut roles, mut profile) = (roles.clone(), profile.clone());
        for (epoch, members) in narrowed.range(..rank.epoch) {
            members.get(id).inspect(|kept| profile.retain(&mut roles, kept, *epoch));
        }
        node.inspect(|node| put_member(draft, node, roles, profile));
    }

    let unknown_nodes = nodes_added_after_backup(&draft.state, recovery_copy);
    let not_revoked = unknown_nodes.iter().filter(|(id, _)| !recovery_copy.revoked.contains(id));
    let names: BTreeSet<String> = not_revoked.map(|(_, name)| name.clone()).collect();
    if let Some(recovery) = draft.state.backups.recovery_mut() {
        recovery.unknown_nodes = names;
    }
    let is_gone = |id: &NodeId| {
        unknown_nodes.contains_key(id) || draft.state.node(*id).is_some_and(|node| node.revoked_at.is_some())
    };
    let links = recovery_copy.links.iter().filter(|link| !link.ends.iter().any(is_gone)).copied().collect();
    restore_links(&mut draft.state, links);
    restore_partners(draft, &recovery_copy.partners, &recovery_copy.last_contact, &recovery_copy.foreign_members);
    for (id, (name, signing)) in &recovery_copy.publishers {
        if !draft.state.node(*id).is_some_and(Node::has_joined) {
            add_lost_publisher(draft, *id, name, signing);
            draft
                .state
                .backups
                .recovery_mut()
                .into_iter()
                .for_each(|recovery| _ = recovery.lost_publishers.insert(*id));
        }
    }
    recovery_copy.removed_streams.iter().for_each(|removed| drop(forget_stream(draft, removed.clone())));
    let removed: BTreeSet<_> = draft.state.settings.removed_streams.iter().map(|removed| removed.id).collect();
    for stream in recovery_copy.streams.iter().filter(|stream| !removed.contains(&stream.id)) {
        let runs = recovery_copy.runs.get(&stream.id).map(|runs| RecentRuns::clone(runs)).unwrap_or_default();
        restore_stream(draft, stream, runs, recovery_copy.made_at);
    }
    for (id, (_, signing)) in &recovery_copy.publishers {
        // The home of `admin` may have come out of the backup too, without those keys.
        if recover_signing_keys(draft, *id, signing) && draft.state.node(*id).is_some_and(Node::is_admin) {
            order_new_keys(draft, *id, NewKeys::Signed);
        }
    }
    // A grant that the authority has had, and that is gone, has been revoked.
    for grant in recovery_copy.grants.values() {
        let has_ended = draft.state.backups.lost.ended_grants.iter().any(|ended| ended.contains(&grant.id))
            || revoked
                .iter()
                .any(|(who, stream)| *who == grant.who && stream.as_ref().is_none_or(|one| *one == grant.stream));
        if grant.id > draft.state.grants_made() && !has_ended && can_be_held(&draft.state, grant, recovery_copy) {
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
            let is_listed =
                |id: NodeId| recovery_copy.joined.contains_key(&id) || recovery_copy.invited.contains_key(&id);
            // A member may have replaced all the nodes that the backup knows.
            let has_stayed =
                |node: &Node| node.first_node.is_some() && recovery_copy.members.contains_key(&node.member_id());
            state.nodes_named(name).any(|node| is_listed(node.id) || has_stayed(node))
                || state.partner_named(name).is_some_and(|partner| is_listed(partner.link))
        }
        _ => true,
    };
    is_there && is_known(grant.who.domain()) && is_known(grant.stream.domain())
}

/// The nodes that joined, or were invited, after the backup.
fn nodes_added_after_backup(state: &State, recovery_copy: &RecoveryCopy) -> BTreeMap<NodeId, String> {
    let has_joined =
        |id| state.node(id).is_some_and(Node::has_joined) || state.partner_on(id).is_some_and(|one| one.is_uplink);
    let joined = recovery_copy.joined.iter().filter(|(id, _)| !has_joined(**id));
    let invited = recovery_copy.invited.iter().filter(|(id, _)| state.node(**id).is_none());
    let has_stayed = |node: &Node| recovery_copy.members.contains_key(&node.member_id());
    let label = |id: &NodeId, name: &NodeName| match state.nodes_named(name).any(|own| own.id != *id && has_stayed(own))
    {
        true => format!("the node {id:.8} of {} (which keeps its grants)", name.local()),
        false => name.local().into(),
    };
    joined.chain(invited).map(|(id, name)| (*id, label(id, name))).collect()
}

/// Raises alarms that say what the merge could not bring back.
fn report_what_is_lost(draft: &mut Draft<'_>, recovery_copy: &RecoveryCopy, unknown_nodes: &BTreeMap<NodeId, String>) {
    let state = &draft.state;
    let stranded =
        recovery_copy.streams.iter().filter(|stream| stream.relay.is_some_and(|id| unknown_nodes.contains_key(&id)));
    let layers = state.streams().flat_map(|stream: &Stream| stream.settings.stack.layers());
    let modules = layers.filter(|layer| layer.hash.is_some_and(|hash| state.module(&hash).is_none()));
    let lacks = [
        name_all(unknown_nodes.values().map(String::as_str)).map(|names| {
            format!("these joined in the time that is lost, and must be invited and granted again: {names}")
        }),
        name_all(stranded.map(|stream| stream.name.local()))
            .map(|names| format!("the logs of these streams were on such a relay or broker, and are lost: {names}")),
        name_all(modules.map(|layer| &*layer.name))
            .map(|names| format!("these modules were added in the time that is lost, and must be again: {names}")),
    ];
    lacks.into_iter().flatten().for_each(|lack| report_loss(draft, lack));
}
