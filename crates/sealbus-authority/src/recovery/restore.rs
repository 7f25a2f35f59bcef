//! Beginning a recovery, after a restore or a rollback.

use sealbus_crypto::backup::BackupKey;
use sealbus_model::Time;
use sealbus_proto::wire::enrol::LinkPad;
use sealbus_proto::wire::snapshot::HeadRank;

use super::tables::{OWNER, Recovery, Restore};
use crate::identity::tables::Node;
use crate::identity::{distrust_restored_pads, renew_pad, void_invites};
use crate::state::{Change, Draft};

/// The revision at which a restored store begins. It is high enough that nodes do not take the revisions that they
/// remember for later ones.
pub fn revision_after_restore(revision: u64, now: Time) -> u64 {
    (now.since(HeadRank::default().epoch).as_millis() as u64).max(revision)
}

impl Draft<'_> {
    /// Makes the first change to a backup of that revision and time, whose pads must have been loaded. Returns new pads
    /// for the homes of `admin` and the built-in relay.
    pub fn restore(&mut self, (revision, backed_up_at): (u64, Time), key: BackupKey) -> [LinkPad; 2] {
        self.changes.push(Change::Restored { backed_up_at });
        let backups = self.state.backups.edit(OWNER);
        (backups.lock, backups.last_at) = (Some(key.lock()), Some(backed_up_at));
        backups.first_at.get_or_insert(backed_up_at);
        distrust_restored_pads(self);
        begin_recovery(self, revision, Some(key));
        [Node::is_admin, Node::is_built_in_relay].map(|is_it| renew_pad(self, is_it))
    }
}

/// Puts the authority into recovery. `revision` is that of the policy that it has.
pub(super) fn begin_recovery(draft: &mut Draft<'_>, revision: u64, key: Option<BackupKey>) {
    if !draft.state.is_recovering() {
        draft.state.backups.edit(OWNER).lost.replaced_root = None;
    }
    void_invites(draft);
    // A broker process that has been replaced since must not be given keys on its old pass.
    draft.state.attestations.void_all_passes();
    // Partners send their updates again, and the merge can tell one that has done so from one that has not.
    draft.state.partners.request_all_updates();
    let recovery = Recovery {
        policy_of: Some((draft.state.backups.epoch(), revision)),
        known_allowances: draft.state.settings.allowances.clone(),
        ..Recovery::default()
    };
    draft.state.backups.edit(OWNER).restore = Some(Restore { at: draft.now, key, recovery: Some(recovery) });
}
