//! `pub --realtime`.

use std::time::Duration;

use sealbus::{Event, Rate, Time};
use tokio::time::Instant;

use crate::failure::{Exit, Failure};
use crate::report::when;

/// A pause longer than this is mentioned, since it looks like a hang.
const NOTABLE_PAUSE: Duration = Duration::from_secs(60);

/// Each event is due at a fixed time after the first, so lateness does not add up.
pub(super) struct Pace {
    /// For events that have no time of their own.
    rate: Option<Rate>,
    first: Option<(Instant, Option<Time>)>,
    events: u64,
}

impl Pace {
    pub(super) fn new(has_times: bool, rate: Option<Rate>, stream: &str) -> Result<Self, Failure> {
        if !has_times && rate.is_none() {
            return Err(Failure::new(Exit::BadInput, "--realtime has nothing to pace the events by").help(format!(
                "name their time with --time-field, or declare a rate with: sealbus stream set {stream} --rate HZ"
            )));
        }
        Ok(Self { rate, first: None, events: 0 })
    }

    pub(super) async fn await_turn(&mut self, event: &Event) {
        let (began, first_time) = *self.first.get_or_insert((Instant::now(), event.time()));
        let by_time = event.time().zip(first_time).map(|(time, first)| time.since(first));
        let after = by_time.or(self.rate.map(|rate| rate.time_for(self.events))).unwrap_or_default();
        self.events += 1;
        let pause = after.saturating_sub(began.elapsed());
        if pause > NOTABLE_PAUSE {
            say!("note: the next event is due at {}", when(sealbus_net::system_time() + pause));
        }
        if !pause.is_zero() {
            tokio::time::sleep(pause).await;
        }
    }
}
