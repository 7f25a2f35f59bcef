//! What a relay tells its authority about its logs and its disk.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use sealbus_model::{NodeId, StreamId, Time};
use serde::{Deserialize, Serialize};

/// The most of a disk that a relay leaves free.
const MAX_RESERVE_BYTES: u64 = 1 << 30;

/// The state of a relay's disk, and of the logs on it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StorageReport {
    /// `None` until it has been measured.
    pub disk: Option<DiskSpace>,
    pub logs: Vec<LogReport>,
}

/// The size of a disk, and how much of it is free.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskSpace {
    pub free: u64,
    pub total: u64,
}

/// The state of one stream's log at one relay.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogReport {
    pub stream: StreamId,
    pub bytes: u64,
    /// When its oldest batch was stored. `None` if it is empty.
    pub oldest: Option<Time>,
    pub bytes_per_second: u64,
    /// The size at which retention would hold it, at that rate.
    pub final_bytes: u64,
    /// The bytes that the size cap has removed before their time, since the relay started.
    pub evicted_bytes: u64,
    /// The bytes that have been found damaged, since the relay started.
    pub damaged_bytes: u64,
    /// Whether the last write failed.
    pub is_failing: bool,
    /// How it compares with each log that it copies from.
    pub sources: BTreeMap<NodeId, CopyProgress>,
    /// The relays that have all of a log which is being moved, and which takes no more. Empty until then.
    pub moved_to: BTreeSet<NodeId>,
    #[serde(default)]
    pub erased: Erased,
}

/// How far a relay has come with a stream's erasures.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Erased {
    /// Its disk has nothing of the erasures up to this policy version.
    pub through: u64,
    /// How many events the last of those took from it, as far as it has counted since it started.
    pub events: u64,
}

/// How far a relay is with copying from one source.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum CopyProgress {
    /// It has yet to compare the two logs.
    Checking,
    /// It has copied `done` bytes, and has `left` of the source's log to go through.
    Copying { done: u64, left: u64 },
    /// It had all that the source has, a moment ago.
    Complete,
    /// It cannot reach the source, and had all that the source had when it last could.
    Unreachable,
    /// It cannot reach the source and may lack some of its log, or cannot store what it lacks.
    Failed,
}

impl DiskSpace {
    /// The bytes that a relay leaves free: a twentieth of the disk, and at most 1 GiB.
    pub fn reserve(self) -> u64 {
        (self.total / 20).min(MAX_RESERVE_BYTES)
    }

    /// Whether less than twice the reserve is free. A relay then begins to refuse events.
    pub fn is_low(self) -> bool {
        self.free < 2 * self.reserve()
    }
}

impl LogReport {
    /// The report of a log that cannot be opened.
    pub fn unusable(stream: StreamId) -> Self {
        let (bytes, oldest, bytes_per_second, final_bytes, evicted_bytes, damaged_bytes, sources, moved_to) =
            Default::default();
        Self {
            stream,
            bytes,
            oldest,
            bytes_per_second,
            final_bytes,
            evicted_bytes,
            damaged_bytes,
            is_failing: true,
            sources,
            moved_to,
            erased: Erased::default(),
        }
    }
}

impl StorageReport {
    /// How long until the disk is low, at the logs' present rates. `None` if retention stops their growth before that.
    pub fn full_in(&self) -> Option<Duration> {
        let disk = self.disk?;
        let mut room = disk.free.saturating_sub(2 * disk.reserve()) as f64;
        let growth = |log: &LogReport| {
            let rate = log.bytes_per_second as f64;
            (log.final_bytes.saturating_sub(log.bytes) as f64 / rate, rate)
        };
        let mut growing: Vec<(f64, f64)> =
            self.logs.iter().filter(|log| log.bytes_per_second > 0).map(growth).collect();
        growing.sort_by(|one, other| one.0.total_cmp(&other.0));
        let (mut rate, mut elapsed) = (growing.iter().map(|(_, rate)| rate).sum::<f64>(), 0.0);
        for (stops_at, own_rate) in growing {
            if room < rate * (stops_at - elapsed) {
                return Duration::try_from_secs_f64((elapsed + room / rate).floor()).ok();
            }
            (room, rate, elapsed) = (room - rate * (stops_at - elapsed), rate - own_rate, stops_at);
        }
        disk.is_low().then_some(Duration::ZERO)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disk_fills_only_if_retention_does_not_stop_the_logs_first() {
        let log = |bytes_per_second, final_bytes| LogReport {
            bytes_per_second,
            final_bytes,
            ..LogReport::unusable(StreamId::from_bytes([0; 16]))
        };
        // 900 bytes are free beyond twice the reserve.
        let full_in = |logs| StorageReport { disk: Some(DiskSpace { free: 1000, total: 1000 }), logs }.full_in();
        assert_eq!(full_in(vec![log(10, 400), log(1, 400), log(0, 0)]), None);
        assert_eq!(full_in(vec![log(10, 5000)]), Some(Duration::from_secs(90)));
        assert_eq!(full_in(vec![log(1, 5000), log(10, 400)]), Some(Duration::from_secs(500)));
    }
}
