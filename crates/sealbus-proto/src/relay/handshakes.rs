//! Sharing a port's slots for handshakes. Nobody has a name before a handshake, so they are shared among addresses.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use sealbus_model::Time;

use super::fair_queue::{Capacity, FairQueue};

/// The number of successes within the grace period that shows a mass reconnection. Aborting handshakes then would only
/// waste them.
const BUSY_SUCCESSES: usize = 32;

/// Where a connection comes from: an IPv4 address, or an IPv6 network of 64 bits, which one host often has to itself.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SourceAddress(IpAddr);

impl From<IpAddr> for SourceAddress {
    fn from(address: IpAddr) -> Self {
        Self(match address.to_canonical() {
            IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
            address => address,
        })
    }
}

/// The handshakes in progress at one port, and the connections `T` that wait to begin theirs.
#[derive(Debug)]
pub struct Handshakes<T> {
    queue: FairQueue<SourceAddress, T>,
    max_waiting: usize,
    /// How long a handshake may run before it can be aborted for another.
    grace: Duration,
    /// The source of each handshake and when it began, by its number.
    running: BTreeMap<u64, (SourceAddress, Time)>,
    begun: u64,
    /// When the latest successful handshakes ended.
    successes: VecDeque<Time>,
}

/// What a listener is to do next.
#[derive(Debug, PartialEq, Eq)]
pub enum HandshakeStep<T> {
    /// Begin this connection's handshake, under this number.
    Begin(u64, T),
    /// Close the connection of this handshake.
    Abort(u64),
    /// Poll again after the next input, or after this long.
    Wait(Option<Duration>),
}

impl<T> Handshakes<T> {
    pub fn new(slots: usize, max_waiting: usize, grace: Duration) -> Self {
        let queue = FairQueue::new(Capacity { slots, slots_each: slots, credit: 1 });
        Self { queue, max_waiting, grace, running: BTreeMap::new(), begun: 0, successes: VecDeque::new() }
    }

    /// Takes a connection that has sent something. If too many wait, one from the source with the most is dropped.
    pub fn handle_connection(&mut self, source: SourceAddress, connection: T) {
        self.queue.push(source, 1, connection);
        if self.queue.waiting() > self.max_waiting {
            self.queue.shed();
        }
    }

    /// Frees the slot of a handshake, unless it was aborted.
    pub fn handle_end(&mut self, number: u64, has_succeeded: bool, now: Time) {
        let Some((source, _)) = self.running.remove(&number) else { return };
        self.queue.release(source);
        self.successes.extend(has_succeeded.then_some(now));
        self.successes.drain(..self.successes.len().saturating_sub(BUSY_SUCCESSES));
    }

    /// Sources take turns at the free slots. With none free, the source that holds the most loses its oldest.
    pub fn poll(&mut self, now: Time) -> HandshakeStep<T> {
        if let Some((source, connection)) = self.queue.pop() {
            self.begun += 1;
            self.running.insert(self.begun, (source, now));
            return HandshakeStep::Begin(self.begun, connection);
        }
        if self.waiting() == 0 {
            return HandshakeStep::Wait(None);
        }
        // This comes first, so that a mass reconnection does not look through every handshake for each connection.
        let busy_at = self.successes.front().filter(|_| self.successes.len() == BUSY_SUCCESSES);
        if let Some(calm_at) = busy_at.map(|at| *at + self.grace).filter(|calm_at| now < *calm_at) {
            return HandshakeStep::Wait(Some(calm_at.since(now)));
        }
        let Some((number, began)) = self.next_to_abort() else { return HandshakeStep::Wait(None) };
        let due = began + self.grace;
        if now < due {
            return HandshakeStep::Wait(Some(due.since(now)));
        }
        self.handle_end(number, false, now);
        HandshakeStep::Abort(number)
    }

    /// How many connections wait for a slot.
    pub fn waiting(&self) -> usize {
        self.queue.waiting()
    }

    fn next_to_abort(&self) -> Option<(u64, Time)> {
        let mut held = BTreeMap::<SourceAddress, usize>::new();
        self.running.values().for_each(|(source, _)| *held.entry(*source).or_default() += 1);
        let oldest = self.running.iter().max_by_key(|(number, (source, _))| (held[source], Reverse(**number)));
        oldest.map(|(number, (_, began))| (*number, *began))
    }
}

#[cfg(test)]
mod tests {
    use super::HandshakeStep::{Abort, Begin, Wait};
    use super::*;

    const START: Time = Time::from_unix_nanos(0);
    const GRACE: Duration = Duration::from_secs(1);

    fn source(address: &str) -> SourceAddress {
        address.parse::<IpAddr>().unwrap().into()
    }

    #[test]
    fn a_source_that_stalls_many_handshakes_loses_only_its_own_and_delays_another_by_one_grace() {
        let mut handshakes = Handshakes::new(4, 8, GRACE);
        handshakes.handle_connection(source("192.0.2.1"), "slow");
        assert_eq!(handshakes.poll(START), Begin(1, "slow"));
        let flood = |handshakes: &mut Handshakes<_>| {
            (0..100).for_each(|host| handshakes.handle_connection(source(&format!("2001:db8::{host}")), "stalls"));
        };
        flood(&mut handshakes);
        assert_eq!([(); 3].map(|()| handshakes.poll(START)), [2, 3, 4].map(|number| Begin(number, "stalls")));
        assert_eq!(handshakes.poll(START), Wait(Some(GRACE)));
        handshakes.handle_connection(source("::ffff:192.0.2.2"), "late");
        flood(&mut handshakes);
        assert_eq!(handshakes.waiting(), 8);
        assert_eq!([(); 2].map(|()| handshakes.poll(START + GRACE)), [Abort(2), Begin(5, "late")]);
        // The end of an aborted handshake frees no second slot.
        handshakes.handle_end(2, false, START + GRACE);
        assert_eq!(handshakes.poll(START + GRACE), Abort(3));
    }

    #[test]
    fn nothing_is_aborted_while_many_handshakes_succeed() {
        let (mut handshakes, mut now) = (Handshakes::new(2, 1000, GRACE), START);
        (0..1000).for_each(|_| handshakes.handle_connection(source("192.0.2.1"), ()));
        assert_eq!(handshakes.poll(now), Begin(1, ()));
        for number in 2..500 {
            assert_eq!(handshakes.poll(now), Begin(number, ()));
            now = now + GRACE / 100;
            assert!(matches!(handshakes.poll(now), Wait(Some(_))));
            handshakes.handle_end(number, true, now);
        }
        assert_eq!([(); 2].map(|()| handshakes.poll(now + GRACE)), [Begin(500, ()), Abort(1)]);
    }
}
