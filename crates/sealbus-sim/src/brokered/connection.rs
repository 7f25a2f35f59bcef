//! One subscription, with its connection to the broker. A foreign one passes through its own domain's broker too.

use std::collections::VecDeque;
use std::task::{Context, Waker};

use bytes::Bytes;
use sealbus_model::{Domain, Filter, NodeId, Time, TrafficShape};
use sealbus_proto::broker::cells::{self, CellDecoder};
use sealbus_proto::broker::{Broker, BrokerSubscriber, Outbox, SubscriptionId, TransitSubscription};
use sealbus_proto::relay::LogHandle;
use sealbus_proto::subscribe::{Delivery, Position};
use sealbus_proto::wire::broker::{BrokerRequest, ControlMessage, FilterChange, MAX_MESSAGE_BYTES, ToSubscriber};
use sealbus_proto::wire::data::{RelayError, RelayFrame};

/// A subscriber's connection to the broker, with all that it has received.
pub struct BrokerConnection {
    pub deliveries: Vec<Delivery>,
    /// Every message from the broker, still encoded.
    pub(crate) messages: Vec<Bytes>,
    /// The broker's last refusal, if any. A refused subscriber tries again on the next tick.
    pub refusal: Option<RelayError>,
    /// Whether the host has stopped reading the socket.
    pub is_stalled: bool,
    /// Whether a host has stopped reading the socket between the two brokers, if there is one.
    pub is_link_stalled: bool,
    /// Whether it goes on past the end of the log. One that does not hangs up for good at the end.
    pub follows: bool,
    pub has_ended: bool,
    /// Whether the broker has said that it has caught up.
    pub is_caught_up: bool,
    /// The subscriber's state machine.
    pub following: BrokerSubscriber,
    /// The messages that wait for a start from "now" to have its place.
    pending: VecDeque<ToSubscriber>,
    /// The node that connects to the broker, and the member that it reads for. They differ for a foreign member.
    parties: [NodeId; 2],
    filter: Option<Filter>,
    shape: Option<TrafficShape>,
    /// `None` while it is disconnected.
    open: Option<OpenSubscription>,
    /// A subscription that was hung up, which the broker learns of on the next tick.
    abandoned: Option<SubscriptionId>,
}

/// A subscription that the broker has been asked for, and the sockets that carry it.
struct OpenSubscription {
    id: SubscriptionId,
    /// For a foreign member, the socket between the two brokers, and the second broker's state.
    link: Option<(Socket, TransitSubscription)>,
    /// The socket that ends at the subscriber.
    last: Socket,
}

/// One direction of a socket, with the cell that is ready for the next tick.
struct Socket {
    outbox: Outbox,
    prepared: Option<Bytes>,
    inbox: CellDecoder,
}

impl BrokerConnection {
    pub(super) fn new(
        parties: [NodeId; 2],
        start: Position,
        filter: Option<Filter>,
        shape: Option<TrafficShape>,
    ) -> Self {
        let (deliveries, messages, refusal, open, abandoned) = Default::default();
        Self {
            deliveries,
            messages,
            refusal,
            is_stalled: false,
            is_link_stalled: false,
            follows: true,
            has_ended: false,
            is_caught_up: false,
            pending: VecDeque::new(),
            parties,
            following: BrokerSubscriber::new(start),
            filter,
            shape,
            open,
            abandoned,
        }
    }

    /// Closes the connection and loses what was in flight. It reconnects on the next tick on which it is not stalled.
    pub fn hang_up(&mut self) {
        self.abandoned = self.open.take().map(|open| open.id).or(self.abandoned);
    }

    /// Takes the next frame that the broker has queued, so that the subscriber never gets it.
    pub fn intercept(&self) -> Bytes {
        self.open.as_ref().expect("it is connected").last.outbox.take()
    }

    pub(super) fn request(&mut self, change: FilterChange, core: &mut Broker, log: &impl LogHandle) {
        core.handle_change(self.open.as_ref().expect("it is connected").id, change, log);
    }

    /// Connects if need be, and carries one tick's frames. Returns what the hosts saw. A new subscription gets
    /// `fresh_id`.
    pub(super) fn tick(
        &mut self,
        fresh_id: SubscriptionId,
        core: &mut Broker,
        log: &impl LogHandle,
        now: Time,
    ) -> Vec<String> {
        let mut seen: Vec<String> =
            self.abandoned.take().map(|id| core.handle_closed(id, log)).map(|()| "closed".into()).into_iter().collect();
        let Some(open) = &mut self.open else {
            if self.is_stalled || self.has_ended {
                return seen;
            }
            let filters = self.filter.clone().map(|filter| (0, filter)).into_iter().collect();
            let opening = BrokerRequest {
                place: self.following.place().clone(),
                filters,
                rate: None,
                follow: self.follows,
                shape: self.shape,
            };
            let mut pass = |opening: BrokerRequest| {
                let frame = cells::encode_opening(opening);
                seen.push(format!("opening {}", frame.len()));
                cells::decode_opening(frame).expect("what was encoded decodes")
            };
            let (mut opening, last, mut link) = (pass(opening), Socket::new(self.shape), None);
            if self.parties[0] != self.parties[1] {
                let (relaying, onward) = TransitSubscription::open(opening, last.outbox.clone());
                (opening, link) = (pass(onward), Some((Socket::new(self.shape), relaying)));
            }
            let outbox = link.as_ref().map_or(&last, |(socket, _)| socket).outbox.clone();
            core.handle_opening(fresh_id, self.parties, opening, outbox, log, now);
            self.open = Some(OpenSubscription { id: fresh_id, link, last });
            return seen;
        };
        if let Some((socket, relaying)) =
            open.link.as_mut().filter(|_| !self.is_link_stalled && open.last.outbox.has_room())
        {
            let messages = socket.carry(self.shape, "link", &mut seen);
            messages.into_iter().for_each(|message| relaying.handle_message(message).expect("the broker is honest"));
        }
        if self.is_stalled {
            return seen;
        }
        for message in open.last.carry(self.shape, "out", &mut seen) {
            self.messages.push(message.clone());
            match ToSubscriber::decode(message).expect("the broker is honest") {
                ToSubscriber::Control(ControlMessage::Refused(refusal)) => {
                    self.refusal = Some(refusal);
                    self.hang_up();
                }
                ToSubscriber::Control(ControlMessage::End) => {
                    self.has_ended = true;
                    self.hang_up();
                }
                ToSubscriber::Control(ControlMessage::CaughtUp) => self.is_caught_up = true,
                message => self.pending.push_back(message),
            }
        }
        let (home, is_placed): (Domain, _) =
            ("sim".parse().expect("a valid name"), self.following.take_place(&mut self.pending));
        while let Some(message) = self.pending.pop_front_if(|_| is_placed) {
            self.deliveries.extend(self.following.handle(message, &home, &home).expect("it is honest"));
        }
        seen
    }
}

impl Socket {
    fn new(shape: Option<TrafficShape>) -> Self {
        Self { outbox: Outbox::new(shape), prepared: None, inbox: CellDecoder::new(MAX_MESSAGE_BYTES) }
    }

    /// Carries one tick's frames, adds their sizes to `seen`, and returns the messages in them.
    fn carry(&mut self, shape: Option<TrafficShape>, name: &str, seen: &mut Vec<String>) -> Vec<Bytes> {
        let frames: Vec<Bytes> = match shape {
            Some(_) => self.prepared.replace(self.outbox.take()).into_iter().collect(),
            None => {
                let is_waiting = || self.outbox.poll_waiting(&Context::from_waker(Waker::noop())).is_ready();
                std::iter::from_fn(|| is_waiting().then(|| self.outbox.take())).collect()
            }
        };
        seen.extend(frames.iter().map(|frame| format!("{name} {}", frame.len())));
        let messages =
            |frame| RelayFrame::decode(frame).and_then(|frame| self.inbox.handle(frame)).expect("the broker is honest");
        frames.into_iter().flat_map(messages).collect()
    }
}
