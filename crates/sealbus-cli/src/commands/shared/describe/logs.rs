//! Relays' logs and disks.

use std::time::Duration;

use indicatif::HumanBytes;
use sealbus_authority::{Presence, State};
use sealbus_net::system_time;
use sealbus_server::status::{DiskStatus, LogStatus, disks, logs};
use serde_json::Value;

use crate::report::{or_dash, table, when};

pub(crate) fn describe_logs(state: &State, presence: &[Presence]) -> (Value, String) {
    let all = logs(state, presence);
    let row = |log: &LogStatus<'_>| {
        let condition = match log.repair.filter(|_| log.state == "copying") {
            Some((done, left)) => format!("copying: {} done, up to {} left", HumanBytes(done), HumanBytes(left)),
            None => log.state.into(),
        };
        let cut = if log.report.evicted_bytes > 0 { ", cut short by its size cap" } else { "" };
        let (size, oldest) = (HumanBytes(log.report.bytes).to_string(), or_dash(log.report.oldest.map(when)));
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
