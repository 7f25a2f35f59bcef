//! `pub --realtime`: publishing events at the pace of their times.

use std::time::Duration;

use sealbus::{Rate, Time};
use sealbus_model::rate::tick_at;
use sealbus_net::system_time;
use tokio::time::Instant;

use crate::failure::{Exit, Failure};
use crate::report::when;

/// A pause longer than this is mentioned, since it looks like a hang.
const NOTABLE_PAUSE: Duration = Duration::from_secs(60);
/// A source that stalls for longer than this has missed its ticks.
const LONGEST_CATCH_UP: Duration = Duration::from_secs(1);

/// The schedule of a paced input. Each event is due at a fixed time after the first, so lateness does not add up.
pub(super) struct Pacer {
    /// The stream's rate, which paces events that have no time of their own.
    rate: Option<Rate>,
    next_tick: Option<u64>,
    /// When the first event was published, and its own time.
    first: Option<(Instant, Time)>,
}

impl Pacer {
    pub(super) fn new(has_times: bool, rate: Option<Rate>, stream: &str) -> Result<Self, Failure> {
        if !has_times && rate.is_none() {
            return Err(Failure::new(Exit::BadInput, "--realtime has nothing to pace the events by").help(format!(
                "name their time with --time-field, or declare a rate with: sealbus stream set {stream} --rate HZ"
            )));
        }
        Ok(Self { rate, next_tick: None, first: None })
    }

    /// Waits until an event is due, and returns the time to give it. One with no time gets that of its tick, since a
    /// late wake-up could fall into the next.
    pub(super) async fn await_turn(&mut self, mut time: Option<Time>) -> Option<Time> {
        if let (None, Some(rate)) = (time, self.rate) {
            let present = u64::try_from(tick_at(rate, system_time())).unwrap_or(0);
            let is_on_time = |tick: &u64| rate.time_for(present.saturating_sub(*tick)) <= LONGEST_CATCH_UP;
            let tick = self.next_tick.filter(is_on_time).unwrap_or(present);
            self.next_tick = Some(tick + 1);
            time = Some(Time::from_unix_nanos(0) + rate.time_for(tick));
        }
        let time = time?;
        let (began, first_time) = *self.first.get_or_insert((Instant::now(), time));
        let pause = time.since(first_time).saturating_sub(began.elapsed());
        if pause > NOTABLE_PAUSE {
            say!("note: the next event is due at {}", when(system_time() + pause));
        }
        if !pause.is_zero() {
            tokio::time::sleep(pause).await;
        }
        Some(time)
    }
}
