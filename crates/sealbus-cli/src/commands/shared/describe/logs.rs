//! Relays' logs and disks, and publishers' spools.

use std::time::Duration;

use indicatif::HumanBytes;
use sealbus_authority::{Presence, State};
use sealbus_model::StreamId;
use sealbus_net::system_time;
use sealbus_node::Home;
use sealbus_server::status::{DiskStatus, LogStatus, disks, logs};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::report::{or_dash, table, when};

pub(crate) fn describe_logs(state: &State, presence: &[Presence]) -> (Value, String) {
    let all = logs(state, presence);
    let row = |log: &LogStatus<'_>| {
        let condition = match log.repair.filter(|_| log.state == "copying") {
            Some((done, left)) => format!("copying: {} done, up to {} left", HumanBytes(done), HumanBytes(left)),
            None => log.state.into(),
        };
        let cut =
            if log.report.is_some_and(|report| report.evicted_bytes > 0) { ", cut short by its size cap" } else { "" };
        let size = or_dash(log.report.map(|report| HumanBytes(report.bytes)));
        let oldest = or_dash(log.report.and_then(|report| report.oldest).map(when));
        [log.stream.clone(), log.relay.clone(), size, oldest, condition + cut]
    };
    (
        all.iter().map(LogStatus::to_json).collect(),
        table(["LOG OF", "AT", "SIZE", "OLDEST EVENT", "STATE"], all.iter().map(row)),
    )
}

pub(crate) fn describe_disks(state: &State, presence: &[Presence]) -> (Value, String) {
    let all = disks(state, presence);
    let row = |disk: &DiskStatus| {
        let full = match disk.full_in {
            None => "never, as retention keeps up".into(),
            Some(Duration::ZERO) => "now".into(),
            Some(wait) => when(system_time() + wait),
        };
        [
            disk.relay.clone(),
            HumanBytes(disk.space.free).to_string(),
            HumanBytes(disk.space.reserve()).to_string(),
            full,
        ]
    };
    (
        all.iter().map(DiskStatus::to_json).collect(),
        table(["DISK OF", "FREE", "RESERVE", "FULL AT THIS RATE"], all.iter().map(row)),
    )
}

/// The events that wait in a home's spools. `name_of` names a stream on which the home's member may publish.
pub(crate) fn describe_spools(
    spools: Vec<WaitingSpool>,
    name_of: impl Fn(StreamId) -> Option<String>,
) -> (Value, String) {
    let describe = |WaitingSpool { stream, events, folder }| {
        let name = name_of(stream);
        let stream = name.clone().unwrap_or("one that is removed, or not granted".into());
        let json =
            json!({ "stream": name, "events": events.as_ref().ok(), "error": events.as_ref().err(), "folder": folder });
        match events {
            Ok(events) => (json, [stream, events.to_string(), folder]),
            Err(error) => (json, [stream, "unknown".into(), error]),
        }
    };
    let (all, rows): (Vec<Value>, Vec<_>) = spools.into_iter().map(describe).unzip();
    (all.into(), table(["SPOOL OF", "EVENTS WAITING", "FOLDER"], rows))
}

/// A stream's spool in which events wait, or which cannot be read.
#[derive(Serialize, Deserialize)]
pub(crate) struct WaitingSpool {
    stream: StreamId,
    events: Result<u64, String>,
    folder: String,
}

pub(crate) fn waiting_spools(home: &Home) -> Vec<WaitingSpool> {
    let folder = |stream| home.path().join(format!("spools/{stream}")).display().to_string();
    let events = |stream| home.spooled_events(stream).map_err(|error| error.to_string());
    let spool = |stream| WaitingSpool { stream, events: events(stream), folder: folder(stream) };
    home.spools().into_iter().map(spool).filter(|spool| spool.events != Ok(0)).collect()
}
