//! Where a backup and a keepsake disagree because an earlier restore used another backup, and so never had part of this one.

use sealbus_model::{Grant, NodeName};

use super::adoption::name_all;
use super::draft::Draft;
use super::records::{KeyVersion, Node, Stream, ViewRecord};
use super::recovery_copy::RecoveryCopy;
use super::state::State;

impl State {
    fn was_backed_up_in_a_life_before(&self, recovery_copy: &RecoveryCopy) -> bool {
        self.backups.restore.as_ref().is_some_and(|restore| restore.source < recovery_copy.incarnation)
    }

    fn nodes_unknown_to<'a>(&'a self, recovery_copy: &'a RecoveryCopy) -> impl Iterator<Item = &'a Node> {
        let is_later = self.was_backed_up_in_a_life_before(recovery_copy);
        self.nodes().filter(move |node| is_later && node.revoked_at.is_none() && !recovery_copy.knows(node.id))
    }

    fn namesakes_of_revoked(&self, recovery_copy: &RecoveryCopy) -> Vec<NodeName> {
        let names = self.nodes_unknown_to(recovery_copy).map(|node| &node.name);
        names.filter(|name| recovery_copy.revoked_names.contains(name)).cloned().collect()
    }
}

impl Draft<'_> {
    /// Only until the wait ends, while every node is the backup's.
    pub(super) fn revoke_namesakes(&mut self, recovery_copy: &RecoveryCopy) {
        self.state.namesakes_of_revoked(recovery_copy).iter().for_each(|name| _ = self.revoke_node(name));
    }

    /// After the wait, one may as well have been invited anew.
    pub(super) fn report_namesakes(&mut self, recovery_copy: &RecoveryCopy) {
        if let Some(names) = name_all(self.state.namesakes_of_revoked(recovery_copy).iter().map(NodeName::local)) {
            self.report_lack(format!(
                "these were revoked after an earlier restore, and are members. Revoke any that you have not invited \
                 anew since this one: {names}"
            ));
        }
    }

    pub(super) fn report_lacked_grants(&mut self, revoked: &[Grant]) {
        let holders: Vec<String> = revoked.iter().map(|grant| grant.who.seen_from(self.state.domain())).collect();
        if let Some(names) = name_all(holders.iter().map(String::as_str)) {
            self.report_lack(format!(
                "these lose grants that were revoked, or that another restore never had; `sealbus audit log` shows \
                 which: {names}"
            ));
        }
    }

    /// Call this before the keepsake's streams replace the backup's. Their keys are not merged, since the keepsake does
    /// not know who could read what in the time that it lacks.
    pub(super) fn report_what_an_earlier_restore_lacked(&mut self, recovery_copy: &RecoveryCopy) {
        let state = &self.state;
        let is_later = state.was_backed_up_in_a_life_before(recovery_copy);
        let loses_keys = |later: &&Stream| {
            is_later && state.stream(later.id).is_some_and(|own| never_had_a_key(recovery_copy, later, own))
        };
        let lacks = [
            name_all(state.nodes_unknown_to(recovery_copy).map(|node| node.name.local())).map(|names| {
                format!("an earlier restore lacked these, and this one has them back. Revoke any that must go: {names}")
            }),
            name_all(recovery_copy.streams.iter().filter(loses_keys).map(|stream| stream.name.local())).map(|names| {
                format!("an earlier restore lost keys of these streams, and events under those stay closed: {names}")
            }),
        ];
        lacks.into_iter().flatten().for_each(|lack| self.report_lack(lack));
    }
}

/// A key that it lacks may only have expired, unless the key is too young for that, or an older one is still there.
fn never_had_a_key(recovery_copy: &RecoveryCopy, later: &Stream, backed_up: &Stream) -> bool {
    let is_lost = |kept: Option<&ViewRecord>, key: &KeyVersion| {
        let versions = || kept.iter().flat_map(|record| &record.keys).map(|one| one.version);
        let cannot_have_expired =
            key.made_at + later.key_memory() > recovery_copy.made_at || versions().any(|version| version < key.version);
        cannot_have_expired && versions().all(|version| version != key.version)
    };
    backed_up.views.iter().any(|(id, record)| record.keys.iter().any(|key| is_lost(later.views.get(id), key)))
}
