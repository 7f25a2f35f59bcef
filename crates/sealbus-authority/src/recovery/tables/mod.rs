//! The record that `recovery/` owns: what the authority remembers of backups and of its latest restore.

mod incarnations;
mod recovery_copy;
mod restore;

pub(crate) use incarnations::FIRST_INCARNATION;
pub(crate) use recovery_copy::RecoveryCopy;
pub(crate) use restore::{RecoveryWait, Restore, RestoreBaseline};

use sealbus_crypto::backup::BackupSealingKey;
use sealbus_model::{Principal, StreamName, Time};
use sealbus_proto::wire::stored::Stored;
use serde::{Deserialize, Serialize};

use crate::state::Singleton;

/// The token that lets `recovery/`, and no other folder, write its record.
#[derive(Debug, Clone)]
pub(crate) struct RecoveryOwner(());

pub(super) const OWNER: RecoveryOwner = RecoveryOwner(());

/// The domain's one record of backups.
pub(crate) type BackupsRecord = Singleton<Backups, RecoveryOwner>;

impl BackupsRecord {
    /// Starts the clock on the wait for recovery copies, if the authority is recovering.
    pub(crate) fn start_recovery_wait(&mut self, now: Time) {
        if let Some(waiting) = self.restore_mut().and_then(|restore| restore.waiting.as_mut()) {
            waiting.until = Some(now + waiting.lasts);
        }
    }

    /// Stops recovery copies from bringing back the grants to `who`, on one stream or on all. Returns false, and does
    /// nothing, unless the authority is recovering.
    pub(crate) fn keep_from_recovery(&mut self, who: &Principal, stream: Option<&StreamName>) -> bool {
        let waiting = self.restore_mut().and_then(|restore| restore.waiting.as_mut());
        waiting.map(|waiting| waiting.baseline.withdrawn.insert((who.clone(), stream.cloned()))).is_some()
    }

    /// The latest restore, for as long as it has the backup key and so can open recovery copies.
    pub(super) fn restore_mut(&mut self) -> Option<&mut Restore> {
        self.holds_key().then(|| self.edit(OWNER).restore.as_mut())?
    }
}

/// What the authority remembers of its backups.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Backups {
    /// The key to which backups and recovery copies are sealed. `None` until one is set.
    pub(crate) lock: Option<BackupSealingKey>,
    pub(crate) first_at: Option<Time>,
    pub(crate) last_at: Option<Time>,
    /// The latest restore, if there has been one.
    pub(crate) restore: Option<Restore>,
}

impl Stored for Backups {
    const KIND: [u8; 4] = *b"bkps";
}

impl Backups {
    /// The time that names the present incarnation.
    pub(crate) fn incarnation(&self) -> Time {
        self.restore.as_ref().map_or(FIRST_INCARNATION, |restore| restore.at)
    }

    /// Whether the authority has the private backup key, which it keeps for a while after a restore.
    pub(crate) fn holds_key(&self) -> bool {
        self.restore.as_ref().is_some_and(|restore| restore.key.is_some())
    }

    /// Whether the wait for recovery copies has yet to end.
    pub(crate) fn is_recovering(&self) -> bool {
        self.restore.as_ref().is_some_and(|restore| restore.waiting.is_some())
    }
}
