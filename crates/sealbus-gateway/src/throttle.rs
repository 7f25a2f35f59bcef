//! Warnings that a peer can cause at will, kept from filling the log.

use std::fmt::Display;
use std::time::Duration;

use parking_lot::Mutex;
use sealbus_model::Time;

const PERIOD: Duration = Duration::from_secs(10);
const MOST_IN_PERIOD: u32 = 10;

#[derive(Default)]
pub(crate) struct Throttle(Mutex<Period>);

#[derive(Default)]
struct Period {
    began_at: Option<Time>,
    said: u32,
    unsaid: u64,
}

impl Throttle {
    /// Returns whether it was said.
    pub(crate) fn warn(&self, now: Time, message: impl Display) -> bool {
        let mut period = self.0.lock();
        if period.began_at.is_none_or(|began_at| now.distance(began_at) >= PERIOD) {
            (period.began_at, period.said) = (Some(now), 0);
        }
        if period.said == MOST_IN_PERIOD {
            period.unsaid += 1;
            return false;
        }
        period.said += 1;
        match std::mem::take(&mut period.unsaid) {
            0 => tracing::warn!("{message}"),
            unsaid => tracing::warn!("{message} (after {unsaid} more that were not logged)"),
        }
        true
    }
}
