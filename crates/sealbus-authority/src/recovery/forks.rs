//! Forks: where a backup and a recovery copy disagree because an earlier restore used another backup, and so never had
//! part of this one.

use sealbus_model::{Grant, NodeName};

use super::report::{name_all, report_loss};
use super::tables::RecoveryCopy;
use crate::identity::tables::Node;
use crate::policy::tables::{KeyVersion, Stream, ViewRecord};
use crate::state::{Draft, State};

/// Revokes the nodes that the copy does not know, but whose names it has as revoked. This is only for the end of the
/// wait, while every node is the backup's.
pub(super) fn revoke_nodes_by_name(draft: &mut Draft<'_>, recovery_copy: &RecoveryCopy) {
    names_revoked_in_fork(&draft.state, recovery_copy).iter().for_each(|name| _ = draft.revoke_node(name));
}

/// Raises an alarm about the same nodes, for a copy that comes after the wait. By then such a node may have been
/// invited anew.
pub(super) fn report_revoked_names(draft: &mut Draft<'_>, recovery_copy: &RecoveryCopy) {
    if let Some(names) = name_all(names_revoked_in_fork(&draft.state, recovery_copy).iter().map(NodeName::local)) {
        report_loss(
            draft,
            format!(
                "these were revoked after an earlier restore, and are members. Revoke any that you have not invited \
                 anew since this one: {names}"
            ),
        );
    }
}

/// Raises an alarm that names the holders of grants which a copy from another incarnation did not have.
pub(super) fn report_lost_grants(draft: &mut Draft<'_>, revoked: &[Grant]) {
    let holders: Vec<String> = revoked.iter().map(|grant| grant.who.seen_from(draft.state.domain())).collect();
    if let Some(names) = name_all(holders.iter().map(String::as_str)) {
        report_loss(
            draft,
            format!(
                "these lose grants that were revoked, or that another restore never had; `sealbus audit log` shows \
                 which: {names}"
            ),
        );
    }
}

/// Raises alarms about the nodes and keys that the backup has and the copy's incarnation never had.
///
/// Call this before the copy's streams replace the backup's. Their keys are not merged, since the copy does not know
/// who could read what in the time that it lacks.
pub(super) fn report_what_an_earlier_restore_lacked(draft: &mut Draft<'_>, recovery_copy: &RecoveryCopy) {
    let state = &draft.state;
    let is_later = is_from_later_incarnation(state, recovery_copy);
    let loses_keys = |later: &&Stream| {
        is_later && state.stream(later.id).is_some_and(|own| never_had_a_key(recovery_copy, later, own))
    };
    let lacks = [
        name_all(nodes_unknown_to(state, recovery_copy).map(|node| node.name.local())).map(|names| {
            format!("an earlier restore lacked these, and this one has them back. Revoke any that must go: {names}")
        }),
        name_all(recovery_copy.streams.iter().filter(loses_keys).map(|stream| stream.name.local())).map(|names| {
            format!("an earlier restore lost keys of these streams, and events under those stay closed: {names}")
        }),
    ];
    lacks.into_iter().flatten().for_each(|lack| report_loss(draft, lack));
}

/// Whether the copy is from a later incarnation than the backup.
fn is_from_later_incarnation(state: &State, recovery_copy: &RecoveryCopy) -> bool {
    state.backups.restore.as_ref().is_some_and(|restore| restore.source < recovery_copy.incarnation)
}

/// The present nodes that a copy from a later incarnation has never heard of.
fn nodes_unknown_to<'a>(state: &'a State, recovery_copy: &'a RecoveryCopy) -> impl Iterator<Item = &'a Node> {
    let is_later = is_from_later_incarnation(state, recovery_copy);
    state.nodes().filter(move |node| is_later && node.revoked_at.is_none() && !recovery_copy.knows(node.id))
}

/// The names of those nodes that the copy has as revoked, under other ids.
fn names_revoked_in_fork(state: &State, recovery_copy: &RecoveryCopy) -> Vec<NodeName> {
    let names = nodes_unknown_to(state, recovery_copy).map(|node| &node.name);
    names.filter(|name| recovery_copy.revoked_names.contains(name)).cloned().collect()
}

/// Whether the copy's stream, `later`, never had some key of the backup's. A key that it lacks may only have expired,
/// unless the key is too young for that, or an older one is still there.
fn never_had_a_key(recovery_copy: &RecoveryCopy, later: &Stream, backed_up: &Stream) -> bool {
    let is_lost = |kept: Option<&ViewRecord>, key: &KeyVersion| {
        let versions = || kept.iter().flat_map(|record| &record.keys).map(|one| one.version);
        let cannot_have_expired =
            key.made_at + later.key_memory() > recovery_copy.made_at || versions().any(|version| version < key.version);
        cannot_have_expired && versions().all(|version| version != key.version)
    };
    backed_up.views.iter().any(|(id, record)| record.keys.iter().any(|key| is_lost(later.views.get(id), key)))
}
