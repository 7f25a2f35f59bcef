//! One subscription, with its connection to the broker. A foreign one passes through its own domain's broker too.

use std::task::{Context, Waker};

use bytes::Bytes;
use sealbus_model::{Domain, Filter, NodeId, Shape, Time};
use sealbus_proto::broker::cells::{self, Inbox};
use sealbus_proto::broker::{Broker, Following, Log, Outbox, Relaying, SubscriptionId};
use sealbus_proto::subscribe::{Delivery, Position};
use sealbus_proto::wire::broker::{Change, ControlMessage, MAX_MESSAGE_BYTES, Opening, ToSubscriber};
use sealbus_proto::wire::data::{Down, RelayError};

pub struct Connection {
    pub deliveries: Vec<Delivery>,
    /// As they came.
    pub(crate) messages: Vec<Bytes>,
    /// The last that it was given. It tries again on the next tick.
    pub refusal: Option<RelayError>,
    /// The host does not read the socket.
    pub is_stalled: bool,
    pub following: Following,
    parties: [NodeId; 2],
    filter: Option<Filter>,
    shape: Option<Shape>,
    open: Option<Open>,
    /// One that the broker has yet to notice is gone.
    abandoned: Option<SubscriptionId>,
}

struct Open {
    id: SubscriptionId,
    link: Option<(Wire, Relaying)>,
    last: Wire,
}

/// One direction of a socket, with the cell that is ready for the next tick.
struct Wire {
    outbox: Outbox,
    prepared: Option<Bytes>,
    inbox: Inbox,
}

impl Connection {
    pub(super) fn new(parties: [NodeId; 2], start: Position, filter: Option<Filter>, shape: Option<Shape>) -> Self {
        let (deliveries, messages, refusal, open, abandoned) = Default::default();
        Self {
            deliveries,
            messages,
            refusal,
            is_stalled: false,
            parties,
            following: Following::new(start),
            filter,
            shape,
            open,
            abandoned,
        }
    }

    /// What was on its way is lost. It connects again on the next tick on which it is not stalled.
    pub fn hang_up(&mut self) {
        self.abandoned = self.open.take().map(|open| open.id).or(self.abandoned);
    }

    /// The next frame that the broker has for it, which it then never gets.
    pub fn intercept(&self) -> Bytes {
        self.open.as_ref().expect("it is connected").last.outbox.take()
    }

    pub(super) fn request(&mut self, change: Change, core: &mut Broker, log: &impl Log) {
        core.handle_change(self.open.as_ref().expect("it is connected").id, change, log);
    }

    /// Returns what the hosts saw. `fresh_id` is for a new subscription.
    pub(super) fn tick(
        &mut self,
        fresh_id: SubscriptionId,
        core: &mut Broker,
        log: &impl Log,
        now: Time,
    ) -> Vec<String> {
        let mut seen: Vec<String> =
            self.abandoned.take().map(|id| core.handle_closed(id, log)).map(|()| "closed".into()).into_iter().collect();
        if self.is_stalled {
            return seen;
        }
        let Some(open) = &mut self.open else {
            let filters = self.filter.clone().map(|filter| (0, filter)).into_iter().collect();
            let opening =
                Opening { place: self.following.place().clone(), filters, rate: None, follow: true, shape: self.shape };
            let mut pass = |opening: &Opening| {
                let frame = cells::encode_opening(opening);
                seen.push(format!("opening {}", frame.len()));
                cells::decode_opening(frame).expect("what was encoded decodes")
            };
            let (mut opening, last, mut link) = (pass(&opening), Wire::new(self.shape), None);
            if self.parties[0] != self.parties[1] {
                let (relaying, onward) = Relaying::open(opening, last.outbox.clone());
                (opening, link) = (pass(&onward), Some((Wire::new(self.shape), relaying)));
            }
            let outbox = link.as_ref().map_or(&last, |(wire, _)| wire).outbox.clone();
            core.handle_opening(fresh_id, self.parties, opening, outbox, log, now);
            self.open = Some(Open { id: fresh_id, link, last });
            return seen;
        };
        if let Some((wire, relaying)) = &mut open.link {
            let messages = wire.carry(self.shape, "link", &mut seen);
            messages.into_iter().for_each(|message| relaying.handle_message(message).expect("the broker is honest"));
        }
        let home: Domain = "sim".parse().expect("a valid name");
        for message in open.last.carry(self.shape, "out", &mut seen) {
            self.messages.push(message.clone());
            match ToSubscriber::decode(message).expect("the broker is honest") {
                ToSubscriber::Control(ControlMessage::Refused(refusal)) => {
                    self.refusal = Some(refusal);
                    self.hang_up();
                }
                message => self.deliveries.extend(self.following.handle(message, &home, &home).expect("it is honest")),
            }
        }
        seen
    }
}

impl Wire {
    fn new(shape: Option<Shape>) -> Self {
        Self { outbox: Outbox::new(shape), prepared: None, inbox: Inbox::new(MAX_MESSAGE_BYTES) }
    }

    /// One tick's frames, as messages.
    fn carry(&mut self, shape: Option<Shape>, name: &str, seen: &mut Vec<String>) -> Vec<Bytes> {
        let frames: Vec<Bytes> = match shape {
            Some(_) => self.prepared.replace(self.outbox.take()).into_iter().collect(),
            None => {
                let is_waiting = || self.outbox.poll_waiting(&Context::from_waker(Waker::noop())).is_ready();
                std::iter::from_fn(|| is_waiting().then(|| self.outbox.take())).collect()
            }
        };
        seen.extend(frames.iter().map(|frame| format!("{name} {}", frame.len())));
        let messages =
            |frame| Down::decode(frame).and_then(|frame| self.inbox.handle(frame)).expect("the broker is honest");
        frames.into_iter().flat_map(messages).collect()
    }
}
