//! Which of an outage's reasons are logged.

use std::time::Duration;

use tokio::time::Instant;

use crate::Error;

/// How many of an outage's reasons are logged at once. Each later one waits for [`WARNING_INTERVAL`], so that a server
/// cannot flood the log and the reason that lasts is still told.
const WARNING_BURST: usize = 3;
const WARNING_INTERVAL: Duration = Duration::from_secs(5);

/// The last few reasons that were logged in the present outage, each with its time.
#[derive(Default)]
pub(crate) struct Warnings(Vec<(Instant, Error)>);

impl Warnings {
    /// Whether to log this reason now. If so, it is recorded.
    pub(crate) fn admit(&mut self, reason: &Error, now: Instant) -> bool {
        let is_full = self.0.len() == WARNING_BURST;
        let is_too_soon = is_full && self.0.last().is_some_and(|(at, _)| now < *at + WARNING_INTERVAL);
        if is_too_soon || self.0.iter().any(|(_, told)| told == reason) {
            return false;
        }
        self.0.drain(..usize::from(is_full));
        self.0.push((now, reason.clone()));
        true
    }

    /// Ends the outage, and returns whether anything was logged of it.
    pub(crate) fn clear(&mut self) -> bool {
        !std::mem::take(&mut self.0).is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reason_that_lasts_is_told_once_however_many_came_before() {
        let (mut warnings, began_at) = (Warnings::default(), Instant::now());
        let mut is_told = |reason: &str, second| {
            warnings.admit(&Error::Unreachable(reason.to_owned().into()), began_at + Duration::from_secs(second))
        };
        let passing = ["closed", "refused", "closed", "reset", "timed out"];
        assert_eq!(passing.map(|reason| is_told(reason, 0)), [true, true, false, true, false]);
        assert_eq!([1, 4, 5, 6, 60].map(|second| is_told("lasting", second)), [false, false, true, false, false]);
    }
}
