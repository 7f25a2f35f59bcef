//! Where a relay keeps one stream: its log if it has one, the tail in memory, and the table of runs.

use std::io;
use std::time::Duration;

use sealbus_crypto::batch::Batch;
use sealbus_model::Time;
use serde::{Deserialize, Serialize};

use super::runs::RunTable;
use super::tail::Tail;
use crate::log::{Disk, Log, Record, Segment};
use crate::wire::data::LogId;
use crate::wire::snapshot::Retention;
use crate::wire::stored::{Stored, StoredError};

const CHECKPOINT_FILE: &str = "checkpoint";
/// How long a run is remembered once its stream's retention has passed.
const RUN_MEMORY: Duration = Duration::from_secs(30 * 86_400);

/// A store's state as of the start of a segment, saved so that recovery reads only from there.
#[derive(Serialize, Deserialize)]
struct Checkpoint {
    id: LogId,
    offset: u64,
    segments: Vec<Segment>,
    runs: RunTable,
}

impl Stored for Checkpoint {
    const KIND: [u8; 4] = *b"ckpt";
}

/// The storage of one stream at a relay.
#[derive(Debug)]
pub(super) struct StreamStore<D> {
    disk: D,
    pub(super) id: LogId,
    /// The log on disk. `None` if the stream has no retention, or only passes through this relay.
    pub(super) log: Option<Log<D>>,
    pub(super) tail: Tail,
    pub(super) runs: RunTable,
    /// The offset at which the next record goes.
    pub(super) end: u64,
    /// All before this offset may be acknowledged.
    pub(super) secured: u64,
}

impl<D: Disk> StreamStore<D> {
    /// Recovers whatever the disk holds. `fresh_id` names the log if it has no name yet.
    pub(super) fn open(disk: D, fresh_id: LogId) -> io::Result<Self> {
        let fresh = Checkpoint { id: fresh_id, offset: 0, segments: Vec::new(), runs: RunTable::default() };
        let Checkpoint { id, offset, segments, mut runs } = read_checkpoint(&disk)?.unwrap_or(fresh);
        let mut log = Log::find(disk.clone(), &segments)?;
        if log.segments().is_empty() {
            let (tail, runs) = (Tail::new(Time::MIN), RunTable::default());
            return Ok(Self { disk, id: fresh_id, log: None, tail, runs, end: 0, secured: 0 });
        }
        log.end_at_unsynced_hole()?;
        let (mut next, mut intact_to) = (offset, offset);
        while let Some(fetch) = log.fetch(next) {
            let records;
            (records, next) = fetch.run()?;
            for record in records {
                log.note(&record);
                runs.note(&record);
                intact_to = record.end();
            }
        }
        log.resume(intact_to)?;
        let (tail, end) = (Tail::new(log.last_sealed_at()), log.end());
        Ok(Self { disk, id, log: Some(log), tail, runs, end, secured: end })
    }

    /// Starts or drops the log, to match the stream's retention.
    pub(super) fn set_logged(&mut self, is_logged: bool) -> io::Result<()> {
        if is_logged && self.log.is_none() {
            let mut log = Log::find(self.disk.clone(), &[])?;
            self.write_checkpoint(&log)?;
            log.resume(self.end)?;
            self.log = Some(log);
        } else if !is_logged && let Some(mut log) = self.log.take() {
            self.secured = self.end;
            log.remove_all()?;
        }
        Ok(())
    }

    /// The first offset that can still be read.
    pub(super) fn start(&self) -> u64 {
        self.tail.start().unwrap_or(self.end).min(self.log.as_ref().map_or(u64::MAX, Log::start))
    }

    pub(super) fn append(&mut self, batch: Batch, retention: &Retention, now: Time) -> io::Result<()> {
        // If the log could not be started, memory must not stand in for it.
        self.set_logged(!retention.time.is_zero())?;
        if self.log.as_ref().is_some_and(|log| log.wants_roll(retention, now)) {
            self.maintain(retention, now)?;
        }
        let record = Record { offset: self.end, stored_at: now, durable_to: self.secured, batch };
        match &mut self.log {
            Some(log) => log.append(&record)?,
            None => self.secured = record.end(),
        }
        self.end = record.end();
        self.runs.note(&record);
        self.tail.push(record);
        Ok(())
    }

    /// Finishes the last segment if it is due, and applies retention.
    pub(super) fn maintain(&mut self, retention: &Retention, now: Time) -> io::Result<()> {
        self.runs.forget_before(now - retention.time - RUN_MEMORY);
        let Some(mut log) = self.log.take() else { return Ok(()) };
        let rolled = match log.wants_roll(retention, now) {
            true => log.roll().and_then(|()| self.write_checkpoint(&log)),
            false => Ok(()),
        };
        // Expiry goes ahead even if rolling failed, since it frees space on a full disk.
        let expired = log.expire(retention, now);
        if matches!(expired, Ok(true)) {
            self.tail.evict_while(|record, _| record.offset < log.start());
        }
        self.log = Some(log);
        rolled.and(expired.map(drop))
    }

    fn write_checkpoint(&self, log: &Log<D>) -> io::Result<()> {
        let checkpoint =
            Checkpoint { id: self.id, offset: self.end, segments: log.segments(), runs: self.runs.clone() };
        self.disk.replace(CHECKPOINT_FILE, &checkpoint.to_stored())
    }
}

/// Reads the checkpoint. `None` if it is missing or damaged, which loses no events, since the log can be read from its
/// start.
fn read_checkpoint(disk: &impl Disk) -> io::Result<Option<Checkpoint>> {
    let Some((name, length)) = disk.list()?.into_iter().find(|(name, _)| name == CHECKPOINT_FILE) else {
        return Ok(None);
    };
    match Checkpoint::from_stored(&disk.read(&name, 0, length as usize)?) {
        Err(newer @ StoredError::Newer(_)) => {
            Err(io::Error::new(io::ErrorKind::InvalidData, format!("{name}: {newer}")))
        }
        other => Ok(other.ok()),
    }
}
