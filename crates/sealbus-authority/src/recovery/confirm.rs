//! Showing the operator how a recovery stands, and ending it.

use std::collections::BTreeSet;
use std::time::Duration;

use sealbus_model::{Time, ViewId};
use sealbus_proto::wire::enrol::NodeKind;

use super::heads::recovery_keys;
use super::tables::{Backups, OWNER};
use crate::identity::expect_later_keys;
use crate::identity::tables::Node;
use crate::policy::{postpone_cutoffs, skip_all_numbers};
use crate::state::{Change, Draft, PolicyError, State, require};

/// How a recovery stands.
#[derive(Debug)]
pub struct RecoveryStatus<'a> {
    pub began_at: Time,
    /// Whether it began with a restore, and not with a rollback that a node showed.
    pub is_restore: bool,
    /// When the recovery copy that has been merged was made. `None` if no node has brought a later one.
    pub copy_made_at: Option<Time>,
    /// The nodes that have shown what they know.
    pub heard_from: Vec<&'a Node>,
    /// The nodes that have not, and so may know of further revocations.
    pub not_heard_from: Vec<&'a Node>,
    /// The names of the nodes that only a recovery copy knows. They keep their leases until the confirmation.
    pub unknown_nodes: &'a BTreeSet<String>,
}

impl RecoveryStatus<'_> {
    /// The relays and brokers that may hold keys which the authority lacks, if none has yet had a chance to bring any.
    pub fn unasked_copy_holders(&self) -> impl Iterator<Item = &Node> {
        let holds_copy = |node: &&Node| matches!(node.kind, NodeKind::Relay | NodeKind::Broker);
        let has_asked = self.copy_made_at.is_some() || self.heard_from.iter().any(holds_copy);
        self.not_heard_from.iter().copied().filter(holds_copy).filter(move |_| !has_asked)
    }
}

impl State {
    /// How the recovery stands. `None` unless there is one.
    pub fn recovery(&self) -> Option<RecoveryStatus<'_>> {
        let (restore, recovery) = (self.backups.restore.as_ref()?, self.backups.recovery()?);
        let others = self.linked_nodes().filter(|node| !node.is_admin() && !node.is_built_in_relay());
        let (heard_from, not_heard_from) = others.partition(|node| recovery.heard_from.contains(&node.id));
        let (began_at, is_restore) = (restore.at, restore.key.is_some());
        let (copy_made_at, unknown_nodes) = (recovery.copy_made_at, &recovery.unknown_nodes);
        Some(RecoveryStatus { began_at, is_restore, copy_made_at, heard_from, not_heard_from, unknown_nodes })
    }
}

impl Draft<'_> {
    /// Ends the recovery. It begins an epoch, gives every stream new keys, and raises every counter past those that
    /// lost history can have used.
    pub fn confirm_recovery(&mut self) -> Result<(), PolicyError> {
        require(self.state.is_recovering(), PolicyError::NotRecovering)?;
        let (heard, margin) = (self.state.backups.lost.highest_counter, counter_margin(&self.state, self.now));
        let Backups { restore, lost, .. } = &*self.state.backups;
        let added = restore.iter().flat_map(|restore| &restore.recovery).flat_map(|recovery| &recovery.lost_publishers);
        let added = added.copied().filter(|id| !lost.revoked.contains(id)).collect();
        postpone_cutoffs(self, &added);
        let skipped = skip_all_numbers(&mut self.state, heard, margin);
        let (keys, links) =
            (Vec::from_iter(recovery_keys(&self.state)), self.state.partners().map(|one| one.link).collect());
        let allowances = self.state.settings.allowances.clone();
        let backups = self.state.backups.edit(OWNER);
        keys.into_iter().for_each(|key| backups.lost.add_late_key(key, self.now));
        (backups.lost.confirmed_links, backups.lost.confirmed_allowances) = (links, allowances);
        let latest_epoch = backups.lost.heads.keys().copied().fold(backups.epoch(), Time::max);
        (backups.restore, backups.confirmed_at) = (None, Some(self.now.max(latest_epoch + Duration::from_nanos(1))));
        backups.lost.skipped_grants.push(skipped);
        expect_later_keys(self);
        // Successions that came during the recovery were left aside.
        if self.state.foreign_members.values().any(|foreign| foreign.has_later_keys) {
            self.state.partners.request_all_updates();
        }
        self.streams_to_rotate.extend(self.state.streams.keys().copied());
        self.changes.push(Change::RecoveryConfirmed);
        Ok(())
    }

    /// Drops the keys that are left from a recovery which has ended. Only a store of version 1 has a backup key then.
    pub(crate) fn drop_recovery_keys(&mut self) {
        if self.state.backups.lost.late_keys.iter().any(|(_, until)| *until <= self.now) {
            self.state.backups.edit(OWNER).lost.late_keys.retain(|(_, until)| self.now < *until);
        }
        if self.state.backups.holds_key() && !self.state.is_recovering() {
            self.state.backups.edit(OWNER).restore = None;
        }
    }
}

/// More than a counter can have risen in the present epoch, as none rises once a second for long. Counting from the
/// epoch's start lets this confirmation pass another that was made from the same backup.
fn counter_margin(state: &State, now: Time) -> u32 {
    let streams_added_at =
        state.streams().filter_map(|stream| stream.views.get(&ViewId::FULL)).map(|view| view.created_at);
    let earliest =
        streams_added_at.chain(state.backups.first_at).fold(state.settings.root.certificate.issued_at, Time::min);
    1000 + now.since(state.backups.confirmed_at.unwrap_or(earliest)).as_secs().min(1 << 28) as u32
}
