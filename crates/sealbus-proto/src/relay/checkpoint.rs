//! The file that spares a relay from reading its whole log when it starts.

use std::io;

use sealbus_model::Time;
use serde::{Deserialize, Serialize};

use super::runs::RunTable;
use crate::log::{Disk, Layout, Segment};
use crate::wire::data::LogId;
use crate::wire::snapshot::Retention;
use crate::wire::stored::{Stored, StoredError};

const FILE: &str = "checkpoint";

/// A store's state as of one offset, before which all was durable.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Checkpoint {
    pub(super) id: LogId,
    pub(super) offset: u64,
    pub(super) segments: Vec<Segment>,
    pub(super) runs: RunTable,
    #[serde(default)]
    pub(super) copied_runs: RunTable,
    #[serde(default)]
    pub(super) layout: Layout,
    /// The stream's retention, by which the log expires if the relay stops carrying it. `None` in version 1, whose
    /// `segments` may also name some that have expired.
    #[serde(default)]
    pub(super) retention: Option<Retention>,
    /// The move for which the log was closed, if it was.
    #[serde(default)]
    pub(super) closed_for: Option<Time>,
    /// The segments have nothing of the erasures up to this policy version.
    #[serde(default)]
    pub(super) erased_through: u64,
}

impl Stored for Checkpoint {
    const KIND: [u8; 4] = *b"ckpt";
    const VERSION: u16 = 2;
}

impl Checkpoint {
    /// Reads the checkpoint. `None` if it is missing or damaged, which loses no events, since the log can be read from
    /// its start. A later release's is an error, and stands for its segments too.
    pub(super) fn read(disk: &impl Disk) -> io::Result<Option<Self>> {
        let stored = match disk.read(FILE, 0, usize::MAX) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            stored => stored?,
        };
        let is_intact =
            stored.split_last_chunk().is_some_and(|(body, sum)| crc32fast::hash(body).to_be_bytes() == *sum);
        match Self::from_stored(&stored) {
            Err(newer @ StoredError::Newer(_)) if is_intact => {
                Err(io::Error::new(io::ErrorKind::InvalidData, format!("{FILE}: {newer}")))
            }
            other => Ok(other.ok().filter(|checkpoint| checkpoint.layout.is_sound() && checkpoint.offset < 1 << 61)),
        }
    }

    pub(super) fn write(&self, disk: &impl Disk) -> io::Result<()> {
        disk.replace(FILE, &self.to_stored())
    }
}
