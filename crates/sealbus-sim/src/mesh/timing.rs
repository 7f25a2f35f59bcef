//! The time that security takes in a simulated mesh: its round trips, and its computing.

use std::collections::HashSet;
use std::time::Duration;

use bytes::Bytes;
use sealbus_model::Time;
use sealbus_proto::wire::mesh::{Frame, IssuedKeys, Message};

/// Which of security's delays the simulation has. The machines do the same work under each.
#[derive(Debug, Clone, Copy, Default)]
pub(super) enum Timing {
    /// None, as if there were no cryptography: links need no TLS handshake, and keys are there at once.
    Plain,
    /// The round trips of TLS and to the key server. Computing takes no time.
    #[default]
    RoundTrips,
    /// Those round trips, and the computing too.
    Charged(Costs),
}

/// How long the cryptography takes on some real machine.
#[derive(Debug, Clone, Copy)]
pub struct Costs {
    pub sign: Duration,
    pub verify: Duration,
    /// One end's share of a TLS key exchange.
    pub key_exchange: Duration,
    /// Returns the time of the curve operations that this thread has made since the last call.
    pub curve: fn() -> Duration,
}

/// The signatures and key exchanges in one piece of work. Its curve operations are metered as they are made.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Work {
    signs: u32,
    verifies: u32,
    key_exchanges: u32,
}

/// One processor core, which does its work in order.
#[derive(Default)]
pub(super) struct Core {
    /// When it will have done all that it has been given. `None` if it has never been charged.
    free_at: Option<Time>,
    /// The frames of runs that it has signed or verified, since it does so only once for each.
    known: HashSet<Bytes>,
}

impl Work {
    /// One end's part of a mutual TLS handshake, in which it checks the other's certificate and signature.
    pub(super) const HANDSHAKE: Self = Self { signs: 1, verifies: 2, key_exchanges: 1 };

    /// Signing a pass, a certificate, and each ticket and token.
    pub(super) fn issuing(issue: &IssuedKeys) -> Self {
        let tokens: usize = issue.virtual_peers.iter().map(|(_, keys)| keys.len()).sum();
        Self { signs: (2 + issue.tickets.len() + tokens) as u32, ..Self::default() }
    }
}

impl Core {
    /// How long from now until its work so far is done.
    pub(super) fn backlog(&self, now: Time) -> Duration {
        self.free_at.filter(|at| *at > now).map_or(Duration::ZERO, |at| at.since(now))
    }

    /// Adds work that can begin at `start`, with the curve operations that were made since the last charge to any core.
    pub(super) fn charge(&mut self, work: Work, timing: Timing, start: Time) {
        let Timing::Charged(Costs { sign, verify, key_exchange, curve }) = timing else { return };
        let time = curve() + sign * work.signs + verify * work.verifies + key_exchange * work.key_exchanges;
        self.free_at = Some(start + self.backlog(start) + time);
    }

    /// Charges for checking the signature of a frame that has come, if it has one.
    pub(super) fn receive(&mut self, frame: &Bytes, timing: Timing, now: Time) {
        let is_signed = matches!(timing, Timing::Charged(_))
            && (self.is_new_in_run(frame)
                || matches!(Frame::decode(frame.clone()), Ok(Frame::Message(Message::Hello(_) | Message::Join(_)))));
        self.charge(Work { verifies: is_signed.into(), ..Work::default() }, timing, now);
    }

    /// Charges for making a frame, which a publisher may have had to sign.
    pub(super) fn send(&mut self, frame: &Bytes, is_publisher: bool, timing: Timing, now: Time) {
        let is_signed = matches!(timing, Timing::Charged(_)) && is_publisher && self.is_new_in_run(frame);
        self.charge(Work { signs: is_signed.into(), ..Work::default() }, timing, now);
    }

    fn is_new_in_run(&mut self, frame: &Bytes) -> bool {
        let decoded = Frame::decode(frame.clone());
        matches!(decoded, Ok(Frame::Batch(_) | Frame::Message(Message::Capsule(_) | Message::Ledger(_))))
            && self.known.insert(frame.clone())
    }
}
