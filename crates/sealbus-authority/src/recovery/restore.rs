//! The first change to a restored backup.

use std::collections::BTreeMap;
use std::time::Duration;

use sealbus_crypto::backup::BackupKey;
use sealbus_model::Time;
use sealbus_proto::wire::enrol::LinkPad;

use super::copies::root_summary;
use super::tables::{Backups, FIRST_INCARNATION, OWNER, RecoveryWait, Restore, RestoreBaseline};
use crate::identity::tables::Node;
use crate::identity::{distrust_restored_pads, renew_pad};
use crate::policy::skip_all_numbers;
use crate::state::{Change, Draft};

/// The revision at which a restored store begins. It is high enough that nodes do not take the revisions that they
/// remember for later ones.
pub fn revision_after_restore(revision: u64, backed_up_at: Time, now: Time) -> u64 {
    let past_other_restores = now.since(FIRST_INCARNATION).as_millis() as u64;
    past_other_restores.max(revision + 1000 * u64::from(counter_margin(backed_up_at, now)))
}

impl Draft<'_> {
    /// Begins a new incarnation from a backup that was made at that revision and time. Returns new pads for the homes
    /// of `admin` and the built-in relay.
    pub fn restore(&mut self, (revision, backed_up_at): (u64, Time), key: BackupKey, wait: Duration) -> [LinkPad; 2] {
        self.changes.push(Change::Restored { backed_up_at });
        distrust_restored_pads(self);
        // A broker process that has been replaced since must not be given keys on its old pass.
        self.state.attestations.void_all_passes();
        // Partners send their updates again, and the merge can tell one that has done so from one that has not.
        self.state.partners.request_all_updates();
        let earlier = &self.state.backups;
        let (source, first_at) = (earlier.incarnation(), earlier.first_at.unwrap_or(backed_up_at));
        let (mut incarnations, revoked) =
            earlier.restore.as_ref().map(|last| (last.incarnations.clone(), last.revoked.clone())).unwrap_or_default();
        incarnations.see_in_backup(source, revision, backed_up_at);
        let settings = &self.state.settings;
        let baseline = RestoreBaseline::new(settings.grants_made, settings.allowances.clone(), settings.links.clone());
        let restore = Restore {
            at: self.now.max(source + Duration::from_nanos(1)),
            source,
            incarnations,
            revoked,
            known_root: root_summary(&self.state).1,
            uplinks: self.state.partners().filter(|partner| partner.is_uplink).map(|partner| partner.link).collect(),
            waiting: Some(RecoveryWait { lasts: wait, until: None, copies: BTreeMap::new(), baseline }),
            key: Some(key.clone()),
        };
        *self.state.backups.edit(OWNER) = Backups {
            lock: Some(key.lock()),
            first_at: Some(first_at),
            last_at: Some(backed_up_at),
            restore: Some(restore),
        };
        skip_all_numbers(&mut self.state, counter_margin(first_at, self.now));
        [Node::is_admin, Node::is_built_in_relay].map(|is_it| renew_pad(self, is_it))
    }
}

/// More than a counter can have risen since that time, as none rises once a second for long. Counted from the domain's
/// first backup, it lets a restore pass an earlier one, whichever backup that used.
pub(super) fn counter_margin(since: Time, now: Time) -> u32 {
    1000 + now.since(since).as_secs().min(1 << 28) as u32
}
