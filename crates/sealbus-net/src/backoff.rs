//! Pauses between attempts to reconnect.

use std::io;
use std::time::Duration;

use sealbus_crypto::{Entropy, SystemEntropy};

const FIRST: Duration = Duration::from_millis(40);
/// How many more times a handshake is tried before its failure counts.
const HANDSHAKE_RETRIES: u32 = 3;

/// An exponential backoff with jitter, so that clients which lost a server together do not return together.
#[derive(Debug, Default)]
pub struct Backoff {
    failures: u32,
}

impl Backoff {
    pub const LONGEST_PAUSE: Duration = Duration::from_secs(2);

    /// Counts a failure, and returns how long to wait before the next attempt.
    pub fn next_pause(&mut self) -> Duration {
        let ceiling = Self::LONGEST_PAUSE.min(FIRST * (1 << self.failures.min(16)));
        self.failures = self.failures.saturating_add(1);
        let mut random = [0; 2];
        SystemEntropy.fill(&mut random);
        ceiling.mul_f32(0.25 + 0.75 * f32::from(u16::from_be_bytes(random)) / f32::from(u16::MAX))
    }

    /// Pauses and returns true if a handshake that failed with this error is to be tried again. It is, a few times, if
    /// the server closed the connection, since a busy one does so to make room.
    pub async fn retries_handshake(&mut self, error: &io::Error) -> bool {
        use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
        let is_closed = matches!(error.kind(), UnexpectedEof | ConnectionReset | ConnectionAborted | BrokenPipe);
        let retries = is_closed && self.failures < HANDSHAKE_RETRIES;
        if retries {
            tokio::time::sleep(self.next_pause()).await;
        }
        retries
    }

    /// Goes back to the shortest pause.
    pub fn reset(&mut self) {
        self.failures = 0;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn clients_that_fail_together_return_apart_and_soon() {
        let pauses: BTreeSet<Duration> = (0..100).map(|_| Backoff { failures: 1000 }.next_pause()).collect();
        assert!(pauses.len() > 50);
        assert!(pauses.iter().all(|pause| (Backoff::LONGEST_PAUSE / 5..=Backoff::LONGEST_PAUSE).contains(pause)));
    }
}
