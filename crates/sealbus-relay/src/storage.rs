//! Watching a relay's disk and logs, and telling its operator and its authority about them.

use std::sync::Weak;
use std::time::Duration;

use sealbus_proto::wire::management::{CopyProgress, DiskSpace, LogReport, StorageReport};

use super::service::Service;

const LOOK_INTERVAL: Duration = Duration::from_millis(250);
/// After how many looks the authority is sent figures that have only grown. Each report is written to its store.
const LOOKS_PER_REPORT: u32 = 8;

impl Service {
    /// Keeps the report of the logs fresh, for as long as the relay runs.
    pub(super) async fn watch_storage(this: Weak<Self>) {
        for look in (0..LOOKS_PER_REPORT).cycle() {
            let Some(this) = this.upgrade() else { return };
            let (new, old) = (this.measure_storage(), this.storage.lock().clone());
            if new != old && (look == 0 || conditions(&new) != conditions(&old)) {
                this.log_changes(&old, &new);
                *this.storage.lock() = new;
                this.agent.report_soon();
            }
            drop(this);
            tokio::time::sleep(LOOK_INTERVAL).await;
        }
    }

    /// The present state of the disk and the logs. It also tells each stream of the largest publisher on any.
    pub(super) fn measure_storage(&self) -> StorageReport {
        let mut logs: Vec<LogReport> = self.unusable.lock().keys().copied().map(LogReport::unusable).collect();
        let (streams, now) = (self.streams.lock(), self.agent.clock().now());
        let machines = || streams.values().map(|(stream, _)| stream.machine.lock());
        let largest = machines().map(|machine| machine.largest_publisher_bytes()).max().unwrap_or(0);
        machines().for_each(|mut machine| machine.set_largest_publisher_bytes(largest));
        let disk = machines().filter_map(|machine| machine.disk_space()).min_by_key(|space| space.free);
        logs.retain(|log| !streams.contains_key(&log.stream));
        logs.extend(machines().filter_map(|machine| machine.report(now)));
        StorageReport { disk: disk.map(rounded), logs }
    }

    fn log_changes(&self, old: &StorageReport, new: &StorageReport) {
        if let Some(disk) = new.disk.filter(|disk| disk.is_low() && !old.disk.is_some_and(DiskSpace::is_low)) {
            let (free, reserve) = (disk.free, disk.reserve());
            tracing::warn!(
                "the disk has only {free} bytes free, so events are being refused to keep {reserve} of them"
            );
        }
        for log in &new.logs {
            let Some(name) = self.stream(log.stream).map(|stream| stream.name()) else { continue };
            let before = old.logs.iter().find(|one| one.stream == log.stream);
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
            let is_copying =
                |log: &LogReport| log.sources.values().any(|one| matches!(one, CopyProgress::Copying { .. }));
            if is_copying(log) && !before.is_some_and(is_copying) {
                tracing::info!("copying what the log of {name} lacks");
            }
        }
    }
}

/// The free space to within a hundredth, so that other programs' files cause few reports.
fn rounded(space: DiskSpace) -> DiskSpace {
    let step = (space.free / 256).max(1).next_power_of_two();
    let rounded = DiskSpace { free: space.free / step * step, ..space };
    if rounded.is_low() == space.is_low() { rounded } else { space }
}

/// The parts of a report of whose change the authority is told at once.
fn conditions(report: &StorageReport) -> impl PartialEq {
    let of_log = |log: &LogReport| {
        let sources: Vec<_> =
            log.sources.iter().map(|(id, progress)| (*id, std::mem::discriminant(progress))).collect();
        (
            log.stream,
            log.bytes > 0,
            log.evicted_bytes > 0,
            log.damaged_bytes,
            log.is_failing,
            sources,
            log.moved_to.clone(),
        )
    };
    (report.disk.map(DiskSpace::is_low), report.logs.iter().map(of_log).collect::<Vec<_>>())
}
