//! Virtual time, seeded randomness, and connections with delays.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use sealbus_crypto::Entropy;
use sealbus_model::Time;

/// The number of a member's connection to the relay.
pub(crate) type ConnectionId = u64;

/// The clock and the source of randomness that a whole simulation shares.
pub(crate) struct Environment {
    pub(crate) now: Time,
    pub(crate) rng: fastrand::Rng,
    /// Every frame sent, while this is `Some`.
    pub(crate) tapped: Option<Vec<Bytes>>,
}

impl Environment {
    pub(crate) fn new(seed: u64) -> Self {
        let now = "2030-01-01".parse().expect("a valid date");
        Self { now, rng: fastrand::Rng::with_seed(seed), tapped: None }
    }

    /// Returns a time up to 10 ms ahead, or up to 150 ms in one case out of twenty.
    pub(crate) fn soon(&mut self) -> Time {
        let longest = if self.rng.u8(..20) == 0 { 150 } else { 10 };
        self.now + Duration::from_millis(self.rng.u64(..longest))
    }
}

impl Entropy for Environment {
    fn fill(&mut self, bytes: &mut [u8]) {
        self.rng.fill(bytes);
    }
}

/// One direction of a connection. Like TCP it delays but keeps order, and loses only by being dropped whole.
#[derive(Default)]
pub(crate) struct Pipe(VecDeque<(Time, Bytes)>);

impl Pipe {
    pub(crate) fn send(&mut self, frame: impl Into<Bytes>, env: &mut Environment) {
        let frame = frame.into();
        env.tapped.iter_mut().for_each(|tapped| tapped.push(frame.clone()));
        self.0.push_back((env.soon(), frame));
    }

    pub(crate) fn receive(&mut self, now: Time) -> Option<Bytes> {
        self.0.pop_front_if(|(due, _)| *due <= now).map(|(_, frame)| frame)
    }

    /// Whether fewer than 32 frames are queued. A sender that checks this feels back-pressure from a slow receiver.
    pub(crate) fn has_room(&self) -> bool {
        self.0.len() < 32
    }
}
