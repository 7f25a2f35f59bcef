//! What a relay's reports of its logs lead to: alarms, and the ends of moves.

use std::time::Duration;

use sealbus_model::{NodeId, StreamId, Time};
use sealbus_proto::wire::management::{CopyProgress, DiskSpace, LogReport, StorageReport};
use sealbus_proto::wire::partner::{ReportContent, StreamReport};

use super::observation::Observation;
use crate::audit::tables::AlarmCause;
use crate::state::State;

/// How often a report that has not changed is looked at again, since the domain may have.
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);
/// How long it may take to notice that a relay which another cannot reach has stopped.
const NOTICING_TIME: Duration = Duration::from_secs(5);

/// What has been seen of one process's reports.
#[derive(Debug, Default)]
pub(super) struct StorageWatch {
    /// The last that has been looked at, and when that was.
    last: Option<(StorageReport, Time)>,
    /// Since when each has had a source that it cannot reach.
    cut_off_since: Option<Time>,
    /// Whether an alarm about a new stream is held back. The stream's first run must raise it at once.
    holds_alarm_back: bool,
}

impl StorageWatch {
    /// The observations that a relay's report calls for.
    pub(super) fn observe(
        &mut self,
        state: &State,
        relay: NodeId,
        report: &StorageReport,
        now: Time,
    ) -> Vec<Observation> {
        let is_seen = |(seen, at): &(StorageReport, Time)| seen == report && now.distance(*at) < REVIEW_INTERVAL;
        if !self.holds_alarm_back && self.last.as_ref().is_some_and(is_seen) {
            return Vec::new();
        }
        let is_held_back = |log: &LogReport| {
            log.sources.values().any(|one| *one == CopyProgress::Failed)
                && state.stream(log.stream).is_some_and(|stream| stream.is_new(now))
        };
        self.holds_alarm_back = report.logs.iter().any(is_held_back);
        let earlier = self.last.replace((report.clone(), now)).map(|(earlier, _)| earlier.logs).unwrap_or_default();
        let is_low = report.disk.is_some_and(DiskSpace::is_low) || report.logs.iter().any(|log| log.is_failing);
        let is_known = is_low || report.disk.is_some() || report.logs.is_empty();
        let mut conditions = Vec::from_iter(is_known.then_some((AlarmCause::DiskLow, is_low)));
        let mut sources = report.logs.iter().flat_map(|log| log.sources.values());
        self.cut_off_since =
            sources.any(|one| *one == CopyProgress::Unreachable).then(|| self.cut_off_since.unwrap_or(now));
        let is_cut_off = self.cut_off_since.is_some_and(|since| now.distance(since) >= NOTICING_TIME);
        let mut all = Vec::new();
        for log in &report.logs {
            let Some(stream) = name_of(state, log.stream) else { continue };
            let before = earlier.iter().find(|one| one.stream == log.stream);
            let has_grown = |count: fn(&LogReport) -> u64| count(log) > before.map_or(0, count);
            let losses = [
                has_grown(|log| log.evicted_bytes).then(|| AlarmCause::RetentionCut { stream: stream.clone() }),
                has_grown(|log| log.damaged_bytes).then(|| AlarmCause::LogDamaged { stream: stream.clone() }),
            ];
            all.extend(losses.into_iter().flatten().map(|cause| Observation::Storage { relay, cause, holds: true }));
            conditions.extend(
                lacks_copy(state, relay, log, is_cut_off, now).map(|lacks| (AlarmCause::FewCopies { stream }, lacks)),
            );
            if !log.moved_to.is_empty() {
                let content = ReportContent::Moved { to: log.moved_to.clone() };
                all.push(Observation::StreamReport(StreamReport { reporter: relay, stream: log.stream, content }));
            }
        }
        conditions.retain(|(cause, holds)| state.has_alarm(relay, cause) != *holds);
        all.extend(conditions.into_iter().map(|(cause, holds)| Observation::Storage { relay, cause, holds }));
        all
    }
}

fn name_of(state: &State, id: StreamId) -> Option<sealbus_model::StreamName> {
    state.stream(id).map(|stream| stream.name.clone()).or_else(|| Some(state.imported(id)?.name.clone()))
}

/// Whether a copy relay lacks part of the stream. `None` if it is no copy relay, or cannot tell.
fn lacks_copy(state: &State, relay: NodeId, log: &LogReport, is_cut_off: bool, now: Time) -> Option<bool> {
    let stream = state.stream(log.stream).filter(|stream| stream.copy_relays.contains(&relay))?;
    state.node(relay).filter(|node| !node.health.is_away)?;
    let network = state.network();
    let lacks = |(source, _): (NodeId, bool)| match log.sources.get(&source)? {
        // A source refuses until it has heard of the stream.
        CopyProgress::Failed if stream.is_new(now) => None,
        CopyProgress::Copying { .. } | CopyProgress::Failed => Some(true),
        CopyProgress::Complete => Some(false),
        // A source that is away has an alarm of its own, or has no publishers.
        CopyProgress::Unreachable => (is_cut_off && network.relays.get(&source)?.is_up).then_some(true),
        CopyProgress::Checking => None,
    };
    let each: Vec<Option<bool>> = state.copy_sources(stream, relay).into_iter().map(lacks).collect();
    if log.is_failing || each.contains(&Some(true)) { Some(true) } else { (!each.contains(&None)).then_some(false) }
}
