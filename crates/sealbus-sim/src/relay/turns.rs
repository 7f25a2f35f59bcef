//! Driving a relay's fair queue, for a relay whose work takes time.

use std::collections::BTreeSet;
use std::time::Duration;

use sealbus_crypto::batch::Batch;
use sealbus_model::{Bandwidth, NodeId, Time};
use sealbus_proto::relay::{Allowances, FairQueue, INGEST_WEIGHT, TURN_BYTES, turn_capacity, turn_cost, turn_slice};
use sealbus_proto::wire::data::RelayFrame;

use crate::network::ConnectionId;

/// A relay's one slot for work, and the connections that wait for it.
pub(super) struct Turns {
    /// How fast the relay works, and until when. After that, a turn takes no time.
    speed: (Bandwidth, Time),
    allowances: Allowances,
    pub(super) are_allowances_spent: bool,
    /// Each request is a connection with the bytes that it has left.
    queue: FairQueue<NodeId, (ConnectionId, usize)>,
    /// The turn that is under way, with the bytes that will be left after it, and when it ends.
    running: Option<(NodeId, (ConnectionId, usize), Time)>,
    /// The connections whose turns have ended, and that have yet to be told.
    served: BTreeSet<ConnectionId>,
}

impl Default for Turns {
    fn default() -> Self {
        let (speed, queue) = ((Bandwidth(0), Time::MIN), FairQueue::new(turn_capacity(1)));
        let (allowances, running, served) = Default::default();
        Self { speed, allowances, are_allowances_spent: false, queue, running, served }
    }
}

impl Turns {
    /// Limits the relay's speed until that time.
    pub(super) fn slow_down(&mut self, speed: Bandwidth, until: Time) {
        (self.speed, self.are_allowances_spent) = ((speed, until), false);
    }

    /// How much is read from one publisher before it asks for a turn. While turns take no time, there is no limit.
    pub(super) fn read_limit(&self, now: Time) -> usize {
        if now < self.speed.1 { TURN_BYTES } else { usize::MAX }
    }

    /// Asks for a turn at what a connection has received and is to send. Returns whether that is done already.
    pub(super) fn ask(
        &mut self,
        connection: ConnectionId,
        peer: NodeId,
        received: &[Batch],
        to_send: &[RelayFrame],
        now: Time,
    ) -> bool {
        let received: usize = received.iter().map(|batch| batch.encoded().len()).sum();
        let bytes = INGEST_WEIGHT * received + to_send.iter().map(|frame| frame.encode().1.len()).sum::<usize>();
        if bytes == 0 || (!self.are_allowances_spent && self.allowances.admit(peer, bytes, now)) {
            return true;
        }
        self.queue.push(peer, turn_cost(turn_slice(bytes)), (connection, bytes));
        self.take(connection, now)
    }

    /// Whether the turn that a connection asked for has ended.
    pub(super) fn take(&mut self, connection: ConnectionId, now: Time) -> bool {
        self.begin_next(now, now);
        let until = self.speed.1;
        while let Some((peer, (ended, left), at)) = self.running.take_if(|(_, _, at)| until.min(*at) <= now) {
            // As in a real relay, the slot is passed on before the connection can ask again.
            self.queue.release(peer);
            self.begin_next(at.min(now), now);
            match left {
                0 => _ = self.served.insert(ended),
                _ => self.queue.push(peer, turn_cost(turn_slice(left)), (ended, left)),
            }
            self.begin_next(at.min(now), now);
        }
        self.served.remove(&connection)
    }

    /// Begins the next turn at the time `at`, if none is under way.
    fn begin_next(&mut self, at: Time, now: Time) {
        let Some((peer, (next, bytes))) = self.queue.pop() else { return };
        let ((speed, until), slice) = (self.speed, turn_slice(bytes));
        let time = if now < until { speed.time_for(slice) } else { Duration::ZERO };
        self.running = Some((peer, (next, bytes - slice), at + time));
    }

    /// Forgets the ended turns of connections that have closed.
    pub(super) fn forget_all_but(&mut self, is_open: impl Fn(&ConnectionId) -> bool) {
        self.served.retain(is_open);
    }
}
