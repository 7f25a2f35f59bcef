//! Limiting a sender to a bandwidth by making it wait.

use std::time::Duration;

use sealbus_model::{Bandwidth, Time};

/// How far ahead of its bandwidth a sender may be, so that a late timer costs it nothing.
const BURST: Duration = Duration::from_millis(100);
/// More than the largest batch can cost at the least bandwidth. A longer wait means that the clock was set back, and is
/// ignored.
const LONGEST_WAIT: Duration = Duration::from_secs(6 * 3600);
/// The least that a link or a stream can declare.
pub const MIN_BANDWIDTH: Bandwidth = Bandwidth(1000);

/// A token bucket that can go into debt. Anything may be sent once what went before is paid for, so nothing is too
/// large ever to pass.
#[derive(Debug, Clone, Copy)]
pub struct TokenBucket {
    /// When all that has been sent will have been paid for.
    paid_at: Time,
}

impl Default for TokenBucket {
    fn default() -> Self {
        Self { paid_at: Time::MIN }
    }
}

impl TokenBucket {
    /// How long until more may be sent.
    pub fn wait(&self, now: Time) -> Duration {
        Some(self.paid_at.since(now)).filter(|wait| *wait < LONGEST_WAIT).unwrap_or_default()
    }

    /// Records that this many bytes were sent.
    pub fn charge(&mut self, bytes: usize, bandwidth: Bandwidth, now: Time) {
        self.paid_at = self.paid_at.clamp(now - BURST, now + self.wait(now)) + bandwidth.time_for(bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_greedy_sender_gets_its_bandwidth_and_saves_up_no_more_than_a_burst() {
        let (mut bucket, start) = (TokenBucket::default(), Time::from_unix_nanos(0));
        let (mut now, mut sent) = (start, 0);
        while now < start + Duration::from_secs(10) {
            bucket.charge(100, Bandwidth(8000), now);
            (now, sent) = (now + bucket.wait(now), sent + 100);
        }
        assert_eq!(sent, 10_100);
    }
}
