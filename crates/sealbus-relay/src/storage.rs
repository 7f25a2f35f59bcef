//! Following a relay's schedule: ticking its streams, watching its disk, and telling its operator and its authority.

use std::sync::{Arc, Weak};
use std::time::Duration;

use sealbus_model::{StreamId, Time};
use sealbus_net::blocking;
use sealbus_proto::wire::management::{CopyProgress, DiskSpace, LogReport, StorageReport};

use super::machine::Timer;
use super::service::Service;

/// The least time between two rounds, so that streams which are busy share them.
const PAUSE: Duration = Duration::from_millis(50);

impl Service {
    /// Makes the schedule's rounds, for as long as the relay runs.
    pub(super) async fn follow_schedule(this: Weak<Self>, timer: Arc<Timer>) {
        while let Some(this) = this.upgrade() {
            let clock = this.agent.clock().clone();
            blocking(move || this.make_round()).await;
            let wait = timer.schedule.lock().poll_wait(clock.now());
            let hastened = async { tokio::join!(timer.hastened.notified(), tokio::time::sleep(PAUSE)) };
            _ = tokio::time::timeout(wait.max(PAUSE), hastened).await;
        }
    }

    fn make_round(&self) {
        let (timer, now) = (&self.timer, self.agent.clock().now());
        if timer.schedule.lock().wants_space(now) {
            let space = self.agent.home().log_space();
            timer.publish(|schedule| schedule.handle_space(space, now));
        }
        let due = timer.schedule.lock().poll_due(now);
        due.into_iter().for_each(|id| self.tick(id, self.agent.clock().now()));
        let Some(report) = timer.publish(|schedule| schedule.end_round(now)) else { return };
        let mut reported = self.reported.lock();
        let (disk, earlier) = (report.disk, std::mem::replace(&mut reported.storage, report).disk);
        reported.has_new_storage = true;
        if let Some(disk) = disk.filter(|disk| disk.is_low() && !earlier.is_some_and(DiskSpace::is_low)) {
            let (free, reserve) = (disk.free, disk.reserve());
            tracing::warn!(
                "the disk has only {free} bytes free, so events are being refused to keep {reserve} of them"
            );
        }
        self.agent.report_soon();
    }

    fn tick(&self, id: StreamId, now: Time) {
        let stream = match self.streams.lock().get(&id) {
            Some((stream, _)) => stream.clone(),
            // A connection has outlived its stream.
            None => return self.timer.schedule.lock().remove(id),
        };
        let (old, new) = {
            let mut machine = stream.machine.lock();
            machine.handle_tick(now);
            let mut schedule = self.timer.schedule.lock();
            (schedule.handle_ticked(&machine, now), schedule.log(id).cloned())
        };
        stream.wake_upkeep();
        new.filter(|new| old.as_ref() != Some(new)).inspect(|new| log_changes(&stream.name(), old.as_ref(), new));
    }

    /// The state of the disk and the logs at this moment.
    pub(super) fn measure_storage(&self) -> StorageReport {
        let (streams, now) = (self.streams.lock(), self.agent.clock().now());
        let logs: Vec<_> = streams.values().filter_map(|(stream, _)| stream.machine.lock().report(now)).collect();
        StorageReport { disk: self.timer.schedule.lock().status().disk_space().filter(|_| !logs.is_empty()), logs }
    }
}

fn log_changes(name: &str, before: Option<&LogReport>, log: &LogReport) {
    let damaged = log.damaged_bytes.saturating_sub(before.map_or(0, |before| before.damaged_bytes));
    if damaged > 0 {
        tracing::warn!(
            "{damaged} bytes of the log of {name} are damaged, and are passed over; \
             another copy mends that, if there is one"
        );
    }
    if log.evicted_bytes > 0 && before.is_none_or(|before| before.evicted_bytes == 0) {
        tracing::warn!("the size cap of {name} is evicting events before their time");
    }
    let is_copying = |log: &LogReport| log.sources.values().any(|one| matches!(one, CopyProgress::Copying { .. }));
    if is_copying(log) && !before.is_some_and(is_copying) {
        tracing::info!("copying what the log of {name} lacks");
    }
}
