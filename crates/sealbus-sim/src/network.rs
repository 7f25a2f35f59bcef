//! Virtual time, seeded randomness, and connections with delays.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use sealbus_crypto::Entropy;
use sealbus_model::{NodeId, Time};
use sealbus_proto::wire::data::{Intent, RelayFrame};

/// The number of a connection at a relay.
pub(crate) type ConnectionId = u64;

/// The clock, the source of randomness and the data network that a whole simulation shares.
pub(crate) struct Environment {
    pub(crate) now: Time,
    pub(crate) rng: fastrand::Rng,
    /// Every frame sent, while this is `Some`.
    pub(crate) tapped: Option<Vec<Bytes>>,
    /// The running relays, each with the connections that it has yet to accept.
    pub(crate) listeners: BTreeMap<NodeId, Vec<(Intent, Socket)>>,
    /// The pairs of nodes that cannot reach each other.
    pub(crate) cuts: Vec<[NodeId; 2]>,
}

impl Environment {
    pub(crate) fn new(seed: u64) -> Self {
        let now = "2030-01-01".parse().expect("a valid date");
        Self { now, rng: fastrand::Rng::with_seed(seed), tapped: None, listeners: BTreeMap::new(), cuts: Vec::new() }
    }

    /// Returns the time at which to try again after a failure.
    pub(crate) fn after_pause(&mut self) -> Time {
        self.now + Duration::from_millis(self.rng.u64(20..200))
    }

    /// Whether a connection could be made to the relay `to`.
    pub(crate) fn can_reach(&self, from: NodeId, to: NodeId) -> bool {
        self.listeners.contains_key(&to) && !self.is_cut(from, to)
    }

    /// Opens a connection to a relay. `None` if it is down or out of reach.
    pub(crate) fn dial(&mut self, from: NodeId, to: NodeId, intent: Intent) -> Option<Socket> {
        self.can_reach(from, to).then_some(())?;
        let near = Socket { shared: Rc::default(), side: 0, own: from, peer: to };
        let far = Socket { shared: near.shared.clone(), side: 1, own: to, peer: from };
        self.listeners.get_mut(&to)?.push((intent, far));
        Some(near)
    }

    fn is_cut(&self, one: NodeId, other: NodeId) -> bool {
        self.cuts.iter().any(|cut| *cut == [one, other] || *cut == [other, one])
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

/// One end of a data connection. Dropping it loses all that is in flight.
pub(crate) struct Socket {
    shared: Rc<RefCell<SocketState>>,
    side: usize,
    own: NodeId,
    pub(crate) peer: NodeId,
}

/// What the two ends of a connection share.
#[derive(Default)]
struct SocketState {
    /// What each side has sent.
    pipes: [Pipe; 2],
    /// Whether a hostile relay leaves the connection alone.
    is_spared: bool,
}

impl Socket {
    pub(crate) fn is_closed(&self, env: &Environment) -> bool {
        Rc::strong_count(&self.shared) == 1 || env.is_cut(self.own, self.peer)
    }

    pub(crate) fn send(&self, frame: impl Into<Bytes>, env: &mut Environment) {
        self.shared.borrow_mut().pipes[self.side].send(frame, env);
    }

    pub(crate) fn send_frame(&self, frame: &RelayFrame, env: &mut Environment) {
        let (head, batch) = frame.encode();
        self.send([&head, batch].concat(), env);
    }

    pub(crate) fn receive(&self, now: Time) -> Option<Bytes> {
        self.shared.borrow_mut().pipes[1 - self.side].receive(now)
    }

    pub(crate) fn receive_frame(&self, now: Time) -> Option<RelayFrame> {
        self.receive(now).map(|frame| RelayFrame::decode(frame).expect("frames are well formed, whatever is in them"))
    }

    pub(crate) fn has_room(&self) -> bool {
        self.shared.borrow().pipes[self.side].has_room()
    }

    pub(crate) fn spare(&self) {
        self.shared.borrow_mut().is_spared = true;
    }

    pub(crate) fn is_spared(&self) -> bool {
        self.shared.borrow().is_spared
    }
}
