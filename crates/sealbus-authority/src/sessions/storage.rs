//! What a relay's reports of its logs lead to: alarms, the ends of moves, and confirmed erasures.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use sealbus_model::{NodeId, StreamId, Time};
use sealbus_proto::wire::management::{CopyProgress, DiskSpace, LogReport, Report, StorageReport};
use sealbus_proto::wire::partner::{ReportContent, StreamReport};

use super::observation::Observation;
use crate::audit::tables::AlarmCause;
use crate::policy::tables::Stream;
use crate::state::State;

/// How often a report is looked at again while time alone may make it a cause for an alarm.
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);
/// How long it may take to notice that a relay which another cannot reach has stopped.
const NOTICING_TIME: Duration = Duration::from_secs(5);

/// What has been seen of one process's reports.
#[derive(Debug, Default)]
pub(super) struct StorageWatch {
    /// The last report that has been looked at, and the state then.
    last: Option<(Arc<Report>, Arc<State>)>,
    /// The logs in that report.
    logs: BTreeMap<StreamId, LogReport>,
    /// Since when each has had a source that it cannot reach.
    cut_off_since: Option<Time>,
    /// When to look again, while an alarm about a new stream or an unreachable source is held back.
    pub(super) wake_at: Option<Time>,
}

impl StorageWatch {
    /// The observations that a relay's report calls for. Of a report that is not new, it looks only at the logs whose
    /// streams have changed.
    pub(super) fn observe(
        &mut self,
        state: &Arc<State>,
        relay: NodeId,
        report: &Arc<Report>,
        now: Time,
    ) -> Vec<Observation> {
        let Some(storage) = &report.storage else {
            self.wake_at = None;
            return Vec::new();
        };
        let is_due = self.wake_at.is_some_and(|at| now >= at || now + REVIEW_INTERVAL < at);
        let last = self.last.replace((report.clone(), state.clone()));
        let is_alike = |(seen, before): &(Arc<Report>, Arc<State>)| {
            Arc::ptr_eq(seen, report)
                && before.shared_revision() == state.shared_revision()
                && before.alarms.shares(&state.alarms, &relay)
        };
        let (mut all, streams) = match last.filter(|last| !is_due && is_alike(last)) {
            Some((_, before)) => (Vec::new(), state.changed_streams(&before)),
            None => {
                (self.observe_report(state, relay, storage, now), self.logs.keys().copied().collect::<BTreeSet<_>>())
            }
        };
        let is_cut_off = self.cut_off_since.is_some_and(|since| now.distance(since) >= NOTICING_TIME);
        for log in streams.iter().filter_map(|id| self.logs.get(id)) {
            let Some(stream) = name_of(state, log.stream) else { continue };
            let lacks = lacks_copy(state, relay, log, is_cut_off, now);
            all.extend(lacks.and_then(|holds| condition(state, relay, AlarmCause::FewCopies { stream }, holds)));
            let is_unrecorded = |own: &Stream| {
                let through = log.erased.through.min(own.latest_erasure());
                own.erased_at.get(&relay).map_or(0, |known| known.through) < through
                    && state.yet_to_erase(own, through).contains(&relay)
            };
            state.stream(log.stream).filter(|own| is_unrecorded(own)).inspect(|_| all.push(erased(relay, log)));
            if !log.moved_to.is_empty() {
                let content = ReportContent::Moved { to: log.moved_to.clone() };
                all.push(Observation::StreamReport(StreamReport { reporter: relay, stream: log.stream, content }));
            }
        }
        all
    }

    /// Takes in a whole report. Returns the observations about its disk, and about what its logs have lost.
    fn observe_report(&mut self, state: &State, relay: NodeId, report: &StorageReport, now: Time) -> Vec<Observation> {
        let earlier =
            std::mem::replace(&mut self.logs, report.logs.iter().map(|log| (log.stream, log.clone())).collect());
        let has = |log: &LogReport, progress| log.sources.values().any(|one| *one == progress);
        let is_unreachable = report.logs.iter().any(|log| has(log, CopyProgress::Unreachable));
        self.cut_off_since = is_unreachable.then(|| self.cut_off_since.unwrap_or(now));
        let is_held_back = |log: &LogReport| {
            has(log, CopyProgress::Failed) && state.stream(log.stream).is_some_and(|stream| stream.is_new(now))
        };
        let is_noticing = self.cut_off_since.is_some_and(|since| now.distance(since) < NOTICING_TIME);
        self.wake_at = (is_noticing || report.logs.iter().any(is_held_back)).then(|| now + REVIEW_INTERVAL);

        let is_low = report.disk.is_some_and(DiskSpace::is_low) || report.logs.iter().any(|log| log.is_failing);
        let is_known = is_low || report.disk.is_some() || report.logs.is_empty();
        let mut all = Vec::from_iter(condition(state, relay, AlarmCause::DiskLow, is_low).filter(|_| is_known));
        for log in &report.logs {
            let Some(stream) = name_of(state, log.stream) else { continue };
            let has_grown = |count: fn(&LogReport) -> u64| count(log) > earlier.get(&log.stream).map_or(0, count);
            // Another domain's record cannot be seen, so it is told of each change.
            all.extend(
                (state.stream(log.stream).is_none() && has_grown(|log| log.erased.through)).then(|| erased(relay, log)),
            );
            let losses = [
                has_grown(|log| log.evicted_bytes).then(|| AlarmCause::RetentionCut { stream: stream.clone() }),
                has_grown(|log| log.damaged_bytes).then(|| AlarmCause::LogDamaged { stream: stream.clone() }),
            ];
            all.extend(losses.into_iter().flatten().map(|cause| Observation::Storage { relay, cause, holds: true }));
        }
        all
    }
}

fn erased(relay: NodeId, log: &LogReport) -> Observation {
    Observation::StreamReport(StreamReport {
        reporter: relay,
        stream: log.stream,
        content: ReportContent::Erased(log.erased),
    })
}

/// The observation that an alarm is to begin or to end, unless it has.
fn condition(state: &State, relay: NodeId, cause: AlarmCause, holds: bool) -> Option<Observation> {
    (state.has_alarm(relay, &cause) != holds).then_some(Observation::Storage { relay, cause, holds })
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
