//! What a backup holds, and recording that one was made.

use std::collections::BTreeMap;

use bytes::Bytes;
use sealbus_crypto::backup::{BackupKey, BackupSealingKey, SealedBackup};
use sealbus_model::Time;
use sealbus_proto::wire::stored::{Stored, StoredError};
use serde::{Deserialize, Serialize};

use super::tables::OWNER;
use crate::state::{Change, Draft};

const BACKUP_LABEL: &str = "sealbus/v1/backup";

/// A whole authority as of one revision.
#[derive(Serialize, Deserialize)]
pub struct Backup {
    pub made_at: Time,
    pub revision: u64,
    pub rows: BTreeMap<String, Bytes>,
    pub entries: Vec<StoredEntry>,
    /// The files of its home, by their paths there.
    pub files: BTreeMap<String, Bytes>,
}

impl Stored for Backup {
    const KIND: [u8; 4] = *b"bkup";
}

/// A line of the audit log, with the commit that wrote it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredEntry {
    pub revision: i64,
    pub at: i64,
    pub line: Bytes,
}

impl Backup {
    /// Encrypts the backup to the public half of a backup key.
    pub fn seal(&self, lock: &BackupSealingKey) -> SealedBackup {
        lock.seal(self.to_stored().to_vec(), BACKUP_LABEL)
    }

    /// Decrypts and decodes a backup. `None` if it was sealed to another key.
    pub fn open(sealed: &SealedBackup, key: &BackupKey) -> Option<Result<Self, StoredError>> {
        key.open(sealed, BACKUP_LABEL).ok().map(|stored| Self::from_stored(&stored))
    }
}

impl Draft<'_> {
    /// Records a backup, once it is safely written. `new` is the key that it was sealed to, if that has changed.
    pub fn note_backup(&mut self, made_at: Time, new: Option<&BackupSealingKey>) {
        let backups = self.state.backups.edit(OWNER);
        backups.first_at.get_or_insert(made_at);
        (backups.last_at, backups.lock) = (Some(made_at), new.cloned().or(backups.lock.take()));
        self.changes.extend(new.map(|_| Change::BackupKeySet).into_iter().chain([Change::BackedUp]));
    }
}
