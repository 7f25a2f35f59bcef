//! What a backup holds, and what the authority remembers of backups.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use sealbus_crypto::backup::{BackupKey, BackupLock, Sealed};
use sealbus_model::Time;
use serde::{Deserialize, Serialize};

use super::change::Change;
use super::draft::Draft;
use super::incarnations::FIRST_INCARNATION;
use super::recovery::Restore;
use super::state::State;
use sealbus_proto::wire::stored::{Stored, StoredError};

const PURPOSE: &str = "sealbus/v1/backup";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Backups {
    pub(super) lock: Option<BackupLock>,
    pub(super) first_at: Option<Time>,
    pub(super) last_at: Option<Time>,
    /// The latest.
    pub(super) restore: Option<Restore>,
}

/// An authority as of one revision.
#[derive(Serialize, Deserialize)]
pub struct Backup {
    pub made_at: Time,
    pub revision: u64,
    pub rows: BTreeMap<String, Bytes>,
    pub entries: Vec<StoredEntry>,
    /// By their paths in the home.
    pub files: BTreeMap<String, Bytes>,
}

/// A line of the audit log, with the commit that wrote it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredEntry {
    pub revision: i64,
    pub at: i64,
    pub line: Bytes,
}

impl Stored for Backups {
    const KIND: [u8; 4] = *b"bkps";
}

impl Stored for Backup {
    const KIND: [u8; 4] = *b"bkup";
}

impl Backup {
    pub fn seal(&self, lock: &BackupLock) -> Sealed {
        lock.seal(self.to_stored().to_vec(), PURPOSE)
    }

    /// `None` if it was sealed to another key.
    pub fn open(sealed: &Sealed, key: &BackupKey) -> Option<Result<Self, StoredError>> {
        key.open(sealed, PURPOSE).ok().map(|stored| Self::from_stored(&stored))
    }
}

impl Backups {
    pub(super) fn incarnation(&self) -> Time {
        self.restore.as_ref().map_or(FIRST_INCARNATION, |restore| restore.at)
    }

    pub(super) fn holds_key(&self) -> bool {
        self.restore.as_ref().is_some_and(|restore| restore.key.is_some())
    }
}

impl State {
    pub fn backup_lock(&self) -> Option<&BackupLock> {
        self.backups.lock.as_ref()
    }

    pub fn last_backup(&self) -> Option<Time> {
        self.backups.last_at
    }
}

impl Draft<'_> {
    /// Call this once it is safely written, with its lock if that is new.
    pub fn note_backup(&mut self, made_at: Time, new: Option<&BackupLock>) {
        let backups = Arc::make_mut(&mut self.state.backups);
        backups.first_at.get_or_insert(made_at);
        (backups.last_at, backups.lock) = (Some(made_at), new.cloned().or(backups.lock.take()));
        self.changes.extend(new.map(|_| Change::BackupKeySet).into_iter().chain([Change::BackedUp]));
    }
}
