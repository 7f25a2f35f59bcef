//! Counts of what the members on this server have published and been delivered. They are kept only in memory.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use parking_lot::Mutex;
use sealbus_model::{StreamId, Time};
use sealbus_node::Totals;
use sealbus_proto::wire::management::Traffic;

/// Rounds that are remembered for each stream.
const HISTORY: usize = 300;
/// The most events that one report can add, so that no member can saturate a counter and hide what others then add.
const MAX_EVENTS: u64 = 1 << 28;
const MAX_LOSSES: u64 = 1000;

/// Each stream's traffic since the server started, for the console and metrics.
#[derive(Default)]
pub struct TrafficLog(Mutex<BTreeMap<StreamId, TrafficSeries>>);

/// One stream's running totals, and what they were at the end of each recent round.
#[derive(Default)]
struct TrafficSeries {
    /// The totals so far, with the worst latency that has been reported in this round.
    totals: Totals,
    rounds: VecDeque<(Time, Totals)>,
}

impl TrafficLog {
    /// The totals at the end of each recent round, oldest first.
    pub fn history(&self, stream: StreamId) -> Vec<(Time, Totals)> {
        self.0.lock().get(&stream).map(|series| series.rounds.iter().copied().collect()).unwrap_or_default()
    }

    /// Each stream's totals so far, with the latency of the last whole round.
    pub fn totals(&self) -> BTreeMap<StreamId, Totals> {
        let latest = |one: &TrafficSeries| Totals {
            latency: one.rounds.back().and_then(|(_, last)| last.latency),
            ..one.totals
        };
        self.0.lock().iter().map(|(stream, series)| (*stream, latest(series))).collect()
    }

    pub(super) fn add(&self, traffic: &Traffic) {
        let mut all = self.0.lock();
        let totals = &mut all.entry(traffic.stream).or_default().totals;
        let latency = Some(Duration::from_micros(traffic.latency_micros.get())).filter(|latency| !latency.is_zero());
        *totals = Totals {
            published: totals.published.saturating_add(traffic.published.get().min(MAX_EVENTS)),
            delivered: totals.delivered.saturating_add(traffic.delivered.get().min(MAX_EVENTS)),
            losses: totals.losses.saturating_add(traffic.losses.get().min(MAX_LOSSES)),
            latency: totals.latency.max(latency),
        };
    }

    /// Records the totals. Each of `streams` gets a series even if it is unused, so that its first events show as a
    /// rise.
    pub(super) fn end_round(&self, streams: impl Iterator<Item = StreamId>, now: Time) {
        let mut all = self.0.lock();
        streams.for_each(|stream| _ = all.entry(stream).or_default());
        for TrafficSeries { totals, rounds } in all.values_mut() {
            rounds.drain(..rounds.len().saturating_sub(HISTORY - 1));
            rounds.push_back((now, *totals));
            totals.latency = None;
        }
    }
}
