//! The state of relays' logs and disks, as the relays last reported it.

use std::time::Duration;

use sealbus_authority::{Presence, State};
use sealbus_model::{NodeId, StreamId};
use sealbus_proto::wire::management::{CopyProgress, DiskSpace, LogReport, StorageReport};
use serde_json::{Value, json};

use super::nodes::stream_name;

/// One stream's log at one relay.
pub struct LogStatus<'a> {
    pub stream: String,
    pub relay: String,
    /// `None` if the relay is away.
    pub report: Option<&'a LogReport>,
    /// `away`, `failing`, `moving`, `copying`, `checking`, `unchecked` or `ok`.
    pub state: &'static str,
    /// How many bytes a repair has copied, and how many of other logs it has yet to go through.
    pub repair: Option<(u64, u64)>,
}

/// One relay's disk.
pub struct DiskStatus {
    pub relay: String,
    pub space: DiskSpace,
    /// How long until it is full at the present rate. `None` if retention keeps it from filling.
    pub full_in: Option<Duration>,
}

impl LogStatus<'_> {
    pub fn to_json(&self) -> Value {
        let figure = |of: fn(&LogReport) -> u64| self.report.map(of);
        json!({
            "stream": self.stream, "relay": self.relay, "state": self.state, "bytes": figure(|log| log.bytes),
            "oldest": self.report.and_then(|log| log.oldest).map(|time| time.to_string()),
            "bytes_per_second": figure(|log| log.bytes_per_second), "evicted_bytes": figure(|log| log.evicted_bytes),
            "damaged_bytes": figure(|log| log.damaged_bytes),
            "repair": self.repair.map(|(done, left)| json!({ "copied_bytes": done, "bytes_left": left })),
        })
    }
}

impl DiskStatus {
    pub fn to_json(&self) -> Value {
        json!({
            "relay": self.relay, "free_bytes": self.space.free, "total_bytes": self.space.total,
            "reserve_bytes": self.space.reserve(), "full_in_seconds": self.full_in.map(|wait| wait.as_secs()),
        })
    }
}

/// Every log, by stream and relay.
pub fn logs<'a>(state: &State, presence: &'a [Presence]) -> Vec<LogStatus<'a>> {
    let (mut all, reports) = (Vec::new(), reports(state, presence));
    for stream in state.streams().filter(|stream| stream.settings.has_log_on_relays()) {
        let origins = state.routing(stream.id).into_iter().flat_map(|routing| routing.origins());
        let away = origins.filter(|id| state.node(*id).is_some() && reports.iter().all(|(relay, _)| relay != id));
        let row = |relay| LogStatus {
            stream: stream_name(state, stream.id),
            relay: name_of(state, relay),
            report: None,
            state: "away",
            repair: None,
        };
        all.extend(away.map(row));
    }
    for (relay, storage) in reports {
        for report in &storage.logs {
            let has = |wanted| report.sources.values().any(|progress| *progress == wanted);
            let copying = report.sources.values().filter_map(|progress| match *progress {
                CopyProgress::Copying { done, left } => Some((done, left)),
                _ => None,
            });
            let repair = copying.max_by_key(|(_, left)| *left);
            let states = [
                (report.is_failing, "failing"),
                (is_moving(state, report.stream, relay), "moving"),
                (repair.is_some(), "copying"),
                (has(CopyProgress::Checking), "checking"),
                (has(CopyProgress::Failed) || has(CopyProgress::Unreachable), "unchecked"),
            ];
            let state_name = states.into_iter().find(|(holds, _)| *holds).map_or("ok", |(_, name)| name);
            let (stream, relay) = (stream_name(state, report.stream), name_of(state, relay));
            all.push(LogStatus { stream, relay, report: Some(report), state: state_name, repair });
        }
    }
    all.sort_by(|one, other| (&one.stream, &one.relay).cmp(&(&other.stream, &other.relay)));
    all
}

/// The disk of each relay that has a log.
pub fn disks(state: &State, presence: &[Presence]) -> Vec<DiskStatus> {
    let describe = |(relay, storage): (NodeId, &StorageReport)| {
        Some(DiskStatus { relay: name_of(state, relay), space: storage.disk?, full_in: storage.full_in() })
    };
    reports(state, presence).into_iter().filter_map(describe).collect()
}

/// The latest report of each relay that is connected.
fn reports<'a>(state: &State, presence: &'a [Presence]) -> Vec<(NodeId, &'a StorageReport)> {
    let runs = |one: &&Presence| one.is_connected && state.node(one.node).is_some_and(|node| node.revoked_at.is_none());
    let mut all: Vec<&Presence> = presence.iter().filter(runs).filter(|one| one.report.storage.is_some()).collect();
    all.sort_by_key(|one| (one.node, std::cmp::Reverse(one.leased_at)));
    all.dedup_by_key(|one| one.node);
    all.into_iter().filter_map(|one| Some((one.node, one.report.storage.as_ref()?))).collect()
}

fn is_moving(state: &State, stream: StreamId, relay: NodeId) -> bool {
    state.stream(stream).is_some_and(|stream| stream.moves.contains_key(&relay))
}

fn name_of(state: &State, relay: NodeId) -> String {
    state.node(relay).map_or_else(|| relay.to_string(), |node| node.name.local().into())
}
