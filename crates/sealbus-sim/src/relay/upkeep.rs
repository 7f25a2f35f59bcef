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

#[cfg(test)]
mod tests {
    use sealbus_authority::StreamOptions;
    use sealbus_model::{Action, Event, FixedBytes, NodeId, Scope};
    use sealbus_proto::wire::data::RelayError;

    use super::*;
    use crate::World;

    const HOUR: Duration = Duration::from_secs(3600);

    /// A relay that keeps a stream for eight hours, has stored one event, and is then left alone.
    struct Idle {
        upkeep: Upkeep,
        machine: StreamRelay<MemoryDisk>,
        disk: MemoryDisk,
        snapshot: Snapshot,
        publisher: NodeId,
        now: Time,
    }

    impl Idle {
        fn new() -> Self {
            let options = StreamOptions { retain: Some(8 * HOUR), lease: Some(HOUR), ..StreamOptions::default() };
            let mut world = World::new(1, &options);
            world.grant("meter", Action::Publish, Scope::default());
            world.settle();
            world.publish("meter", Event::opaque(vec![0; 100]).unwrap()).unwrap();
            world.settle();
            let (now, batch, disk) = (world.now(), world.relayed()[0].clone(), MemoryDisk::default());
            let snapshot = world.state().snapshot(world.state().relays().next().unwrap().id, now).unwrap();
            let (assignment, publisher) = (&snapshot.config.carried[0], batch.header().signer);
            let mut machine = StreamRelay::open(disk.clone(), FixedBytes([1; 16]), assignment.stream.id).unwrap();
            machine.update(assignment, &snapshot);
            let mut ingress = machine.accept_publisher(publisher, now).unwrap();
            machine.ingest(&mut ingress, batch, now).unwrap();
            // An audit is a tick, and these tests count on there being no other.
            let upkeep = Upkeep { audited_at: Some(now), ..Upkeep::default() };
            let mut idle = Self { upkeep, machine, disk, snapshot, publisher, now };
            idle.run_for(Duration::from_secs(60));
            idle
        }

        /// Returns in how many of the seconds the stream was due a tick.
        fn run_for(&mut self, duration: Duration) -> usize {
            let mut ticks = 0;
            for _ in 0..duration.as_secs() {
                self.now = self.now + Duration::from_secs(1);
                self.upkeep.audited_at = Some(self.now);
                ticks += usize::from(self.machine.deadline() <= self.now);
                self.upkeep.step(self.snapshot.config.carried[0].stream.id, &mut self.machine, &self.disk, self.now);
                while let Some(job) = self.machine.poll_write(self.now) {
                    self.machine.handle_written(job.run()).unwrap();
                }
            }
            ticks
        }

        fn report(&self) -> &StorageReport {
            self.upkeep.storage.as_ref().unwrap()
        }

        fn keeps_event(&self) -> bool {
            self.report().logs[0].bytes > 0
        }
    }

    #[test]
    fn an_idle_stream_sleeps_and_its_log_still_expires_on_time() {
        let mut idle = Idle::new();
        let ticks = idle.run_for(8 * HOUR - Duration::from_secs(62));
        assert!(idle.keeps_event() && ticks < 12, "{ticks}");
        idle.run_for(Duration::from_secs(5));
        assert!(!idle.keeps_event());
        assert_eq!(idle.run_for(8 * HOUR), 0);
    }

    #[test]
    fn a_clock_that_is_set_while_a_stream_sleeps_deletes_nothing_early_and_nothing_late() {
        let mut idle = Idle::new();
        idle.now = idle.now + 100 * HOUR;
        idle.run_for(7 * HOUR);
        assert!(idle.keeps_event());
        idle.run_for(HOUR);
        assert!(!idle.keeps_event());

        let mut idle = Idle::new();
        idle.now = idle.now + 100 * HOUR;
        idle.run_for(HOUR);
        idle.now = idle.now - 100 * HOUR;
        idle.run_for(6 * HOUR);
        assert!(idle.keeps_event());
        idle.run_for(HOUR);
        assert!(!idle.keeps_event());
    }

    #[test]
    fn a_renewal_reaches_a_sleeping_stream_without_waking_it() {
        let mut idle = Idle::new();
        idle.run_for(2 * HOUR);
        assert_eq!(idle.machine.check_publisher(idle.publisher, idle.now), Err(RelayError::LeaseEnded));
        idle.upkeep.renew(&mut idle.machine, &Snapshot { issued_at: idle.now, ..idle.snapshot.clone() });
        assert_eq!(idle.machine.check_publisher(idle.publisher, idle.now), Ok(()));
        assert_eq!(idle.run_for(HOUR), 0);
        assert_eq!(idle.machine.check_publisher(idle.publisher, idle.now), Err(RelayError::LeaseEnded));
    }

    #[test]
    fn a_disk_that_another_program_fills_is_reported_within_a_second_while_every_stream_sleeps() {
        let mut idle = Idle::new();
        idle.disk.0.borrow_mut().size = Some(100_000);
        for (other_bytes, is_low) in [(0, false), (92_000, true), (0, false)] {
            idle.disk.replace("other", &vec![0; other_bytes]).unwrap();
            idle.run_for(Duration::from_secs(1));
            assert_eq!(idle.report().disk.unwrap().is_low(), is_low);
        }
    }
}
