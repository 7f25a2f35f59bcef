//! The messages between a broker and a subscriber.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};
use sealbus_crypto::batch::Payload;
use sealbus_model::{Event, Filter, Rate, RunId, TrafficShape, ViewId};
use serde::{Deserialize, Serialize};

use super::place::{BrokerPosition, Progress};
use crate::wire::data::RelayError;
use crate::wire::notice::Notice;
use crate::wire::{self, BadMessage};

/// The most filters that one subscription may have.
pub const MAX_FILTERS: usize = 1024;
/// The most bytes of text in all of one subscription's filters.
pub const MAX_FILTERS_BYTES: usize = 64 << 10;
/// The most subscriptions that one member may have open on one stream.
pub const MAX_SUBSCRIPTIONS: usize = 256;
/// The largest opening or progress message. Either may name every run that a [`BrokerPosition`] remembers.
pub const MAX_MESSAGE_BYTES: usize = 8 << 20;
/// The largest [`FilterChange`] message.
pub const MAX_CHANGE_BYTES: usize = 2 * MAX_FILTERS_BYTES;

/// The *opening*, which is a subscriber's first message to a broker: where to start, and which events it wants.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct BrokerRequest {
    pub place: BrokerPosition,
    /// The filters, numbered by the subscriber. An event is wanted if any matches, or if there are none.
    pub filters: BTreeMap<u32, Filter>,
    /// A lower rate to thin the stream to. `None` for every event.
    pub rate: Option<Rate>,
    /// Whether to go on past what is stored now.
    pub follow: bool,
    /// The stream's shape as the subscriber knows it. A broker whose host hides a new shape from it sees the mismatch,
    /// and serves nobody.
    pub shape: Option<TrafficShape>,
}

/// A subscriber's request to add, replace or delete some of its filters, all at once.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FilterChange {
    /// The number that [`ControlMessage::Applied`] repeats.
    pub request: u64,
    /// The new filter for each number. `None` deletes it.
    pub filters: BTreeMap<u32, Option<Filter>>,
}

/// A message from a broker to a subscriber.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ToSubscriber {
    Event(DeliveredEvent),
    Control(ControlMessage),
}

/// An event that a broker has opened, cut down to the subscriber's grant, and matched.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DeliveredEvent {
    pub publisher: Arc<str>,
    pub run: RunId,
    /// The batch's number, and how many of its events this reader was granted before this one. The subscriber
    /// recognises a repeat by it.
    pub order: (u64, u32),
    pub numbering: Numbering,
    pub event: Event,
}

/// The way in which a broker numbers an event for its reader.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Numbering {
    /// The event's sequence number in its run, for a reader who is granted everything.
    Whole(u64),
    /// No number but the event's order in this view, since the run's number would count hidden events.
    InView(ViewId),
}

/// A message from a broker to a subscriber that is not an event.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum ControlMessage {
    /// The subscription has begun. With `has_earlier`, the log holds events from before its start.
    Subscribed {
        has_earlier: bool,
    },
    Notice(#[serde(with = "crate::wire::notice::NoticeDef")] Notice),
    /// A batch had events in a withdrawn view. This comes before any of that batch's events.
    Withdrawn(WithdrawnBatch),
    /// An update to the subscriber's saved place. All that it covers has been sent before it. On a shaped
    /// connection, so may later events have been.
    Progress(Progress),
    /// On a shaped link between brokers, the most that can have been queued between the last report and the next.
    Load(Load),
    /// All that was stored when the subscription began has been sent.
    CaughtUp,
    /// The [`FilterChange`] with this number is in effect.
    Applied {
        request: u64,
    },
    /// A subscription that does not follow has been sent everything.
    End,
    Refused(RelayError),
}

/// A batch with events in a view that the subscriber may no longer read. Only the subscriber knows if it has had them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct WithdrawnBatch {
    pub run: RunId,
    pub view: ViewId,
    /// The order, as in [`DeliveredEvent`], of the batch's last event in that view.
    pub last: (u64, u32),
    /// The policy version of the narrowing, if these events are a loss to a subscriber that has not had them. `None` if
    /// they are not owed.
    pub lost_to: Option<u64>,
}

/// An upper bound on some messages, in bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Load {
    /// All of them together.
    pub(crate) bytes: u32,
    pub(crate) largest: u32,
}

impl Load {
    /// The load of one message.
    pub(crate) fn of(bytes: usize) -> Self {
        let bytes = bytes.try_into().unwrap_or(u32::MAX);
        Self { bytes, largest: bytes }
    }

    /// The load of both.
    pub(crate) fn and(self, other: Self) -> Self {
        Self { bytes: self.bytes.saturating_add(other.bytes), largest: self.largest.max(other.largest) }
    }

    /// A bound on either.
    pub(crate) fn or(self, other: Self) -> Self {
        Self { bytes: self.bytes.max(other.bytes), largest: self.largest.max(other.largest) }
    }
}

const CONTROL: u8 = 0;
const EVENT: u8 = 1;

impl Numbering {
    /// The view in which the event's order is counted.
    pub(crate) fn view(self) -> ViewId {
        match self {
            Self::Whole(_) => ViewId::FULL,
            Self::InView(view) => view,
        }
    }
}

impl DeliveredEvent {
    pub fn encode(&self) -> Bytes {
        let (mut out, mut payload) = (vec![EVENT], Payload::default());
        payload.push(&self.event);
        out.reserve(40 + self.publisher.len() + payload.size());
        out.extend(self.run.as_bytes());
        out.put_u64(self.order.0);
        out.put_u32(self.order.1);
        // No run has 2^63 events, so the top bit tells the two apart.
        out.put_u64(match self.numbering {
            Numbering::Whole(seq) => seq,
            Numbering::InView(view) => !u64::from(view.0),
        });
        out.put_u8(self.publisher.len() as u8);
        out.extend(self.publisher.as_bytes());
        out.extend(payload.into_bytes());
        out.into()
    }

    fn decode(mut input: Bytes) -> Option<Self> {
        let run = RunId::from_bytes(input.try_get_u128().ok()?.to_be_bytes());
        let order = (input.try_get_u64().ok()?, input.try_get_u32().ok()?);
        let (seq, length) = (input.try_get_u64().ok()?, usize::from(input.try_get_u8().ok()?));
        let publisher = str::from_utf8(input.get(..length)?).ok()?.into();
        let event = Payload::decode_one(input.slice(length..))?;
        let numbering =
            if seq >> 63 == 0 { Numbering::Whole(seq) } else { Numbering::InView(ViewId((!seq).try_into().ok()?)) };
        Some(Self { publisher, run, order, numbering, event })
    }
}

impl ControlMessage {
    pub fn encode(&self) -> Bytes {
        [vec![CONTROL], wire::encode(self)].concat().into()
    }
}

impl ToSubscriber {
    pub fn decode(mut message: Bytes) -> Result<Self, BadMessage> {
        match message.try_get_u8() {
            Ok(CONTROL) => wire::decode(&message).map(Self::Control),
            Ok(EVENT) => DeliveredEvent::decode(message).map(Self::Event).ok_or(BadMessage),
            _ => Err(BadMessage),
        }
    }
}

/// Whether one subscription may have these filters, given the length of each as text.
pub fn filters_fit(lengths: impl Iterator<Item = usize>) -> bool {
    let (count, bytes) = lengths.fold((0, 0), |(count, bytes), length| (count + 1, bytes + length));
    count <= MAX_FILTERS && bytes <= MAX_FILTERS_BYTES
}
