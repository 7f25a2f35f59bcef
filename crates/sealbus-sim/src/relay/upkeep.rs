//! Following a relay's schedule, and checking that a stream which sleeps has nothing to do.

use std::time::Duration;

use sealbus_model::{StreamId, Time};
use sealbus_proto::log::Disk;
use sealbus_proto::relay::{Schedule, StreamRelay};
use sealbus_proto::wire::management::{LogReport, StorageReport};
use sealbus_proto::wire::snapshot::Snapshot;

use crate::disk::MemoryDisk;

/// How often a sleeping stream is woken, to see whether it should have asked to be.
const AUDIT_INTERVAL: Duration = Duration::from_secs(3);
/// A stream sleeps if its deadline is further off than this.
const SLEEP: Duration = Duration::from_secs(1);

/// The schedule of a relay that has one stream.
#[derive(Default)]
pub(super) struct Upkeep {
    schedule: Schedule,
    /// The last report of the log.
    pub(super) storage: Option<StorageReport>,
    audited_at: Option<Time>,
}

impl Upkeep {
    pub(super) fn renew(&mut self, machine: &mut StreamRelay<MemoryDisk>, snapshot: &Snapshot) {
        self.schedule.renew(snapshot);
        machine.handle_status(self.schedule.status());
    }

    /// Makes a round, if one is due.
    pub(super) fn step(&mut self, id: StreamId, machine: &mut StreamRelay<MemoryDisk>, disk: &MemoryDisk, now: Time) {
        self.schedule.set_deadline(id, machine.deadline());
        if !self.schedule.poll_wait(now).is_zero() {
            return;
        }
        if self.schedule.wants_space(now) {
            self.schedule.handle_space(disk.space().ok(), now);
            machine.handle_status(self.schedule.status());
        }
        if !self.schedule.poll_due(now).is_empty() {
            machine.handle_tick(now);
            self.schedule.handle_ticked(machine, now);
            while let Some(job) = machine.poll_check(now) {
                drop(machine.handle_checked(job.run()));
            }
        } else if machine.deadline() > now + SLEEP {
            self.audit(id, machine, now);
        }
        self.storage = self.schedule.end_round(now).or(self.storage.take());
        machine.handle_status(self.schedule.status());
    }

    /// Panics if a tick that was not asked for finds work, or a report that is out of date.
    fn audit(&mut self, id: StreamId, machine: &mut StreamRelay<MemoryDisk>, now: Time) {
        if now.distance(*self.audited_at.get_or_insert(now)) < AUDIT_INTERVAL {
            return;
        }
        self.audited_at = Some(now);
        machine.handle_tick(now);
        assert!(machine.poll_write(now).is_none(), "a sleeping stream had something to write");
        assert!(machine.poll_check(now).is_none(), "a sleeping stream had something to check");
        let without_rate = |log: LogReport| LogReport { bytes_per_second: 0, final_bytes: 0, ..log };
        let [reported, actual] = [self.schedule.log(id).cloned(), machine.report(now)].map(|log| log.map(without_rate));
        assert_eq!(reported, actual, "a sleeping stream had something to report");
    }
}
