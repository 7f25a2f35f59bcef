//! A limit on how often something may happen.

use std::time::Duration;

use sealbus_model::Time;

/// A token bucket that refuses what is over its rate.
#[derive(Debug, Clone, Copy)]
pub(super) struct RateLimiter {
    /// The time that one token takes to earn.
    cost: Duration,
    /// The most time that can be saved for a burst.
    saved_up: Duration,
    paid_until: Time,
}

impl RateLimiter {
    pub(super) fn new(per_second: u32, burst: u32) -> Self {
        let cost = Duration::from_secs(1) / per_second;
        Self { cost, saved_up: cost * burst, paid_until: Time::MIN }
    }

    /// Takes `count` tokens if there are so many, and otherwise none. Returns whether it did.
    pub(super) fn take(&mut self, count: u32, now: Time) -> bool {
        let paid_until = self.paid_until.clamp(now - self.saved_up, now) + self.cost * count;
        let is_allowed = paid_until <= now;
        if is_allowed {
            self.paid_until = paid_until;
        }
        is_allowed
    }
}
