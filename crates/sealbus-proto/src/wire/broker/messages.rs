//! TODO

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};
use sealbus_crypto::batch::Payload;
use sealbus_model::{Event, Filter, Rate, RunId, Shape, ViewId};
use serde::{Deserialize, Serialize};

use super::place::{Place, Progress};
use crate::wire::data::RelayError;
use crate::wire::notice::Notice;
use crate::wire::{self, BadMessage};

/// Filters of one subscription, and the bytes of their text.
pub const MAX_FILTERS: usize = 1024;
pub const MAX_FILTERS_BYTES: usize = 64 << 10;
/// That one member has open on one stream.
pub const MAX_SUBSCRIPTIONS: usize = 256;
/// An opening, or a place's worth of progress. Either may name every run that a place remembers.
pub const MAX_MESSAGE_BYTES: usize = 8 << 20;
pub const MAX_CHANGE_BYTES: usize = 2 * MAX_FILTERS_BYTES;

/// A subscriber's first message.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Opening {
    pub place: Place,
    /// An event is wanted if any matches, or if there are none. The subscriber numbers them.
    pub filters: BTreeMap<u32, Filter>,
    pub rate: Option<Rate>,
    pub follow: bool,
    /// As the subscriber knows it, so that a broker which is kept from hearing of a shape serves nobody.
    pub shape: Option<Shape>,
}

/// A subscriber's later messages. Each adds, replaces or with `None` deletes some filters, all at once.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Change {
    pub request: u64,
    pub filters: BTreeMap<u32, Option<Filter>>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ToSubscriber {
    Event(DeliveredEvent),
    Control(ControlMessage),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DeliveredEvent {
    pub publisher: Arc<str>,
    pub run: RunId,
    /// The batch's number, and how many of its events this reader was granted before this one. It tells a repeat.
    pub order: (u64, u32),
    pub numbering: Numbering,
    pub event: Event,
}

/// How an event is numbered for its reader.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Numbering {
    /// Its number in the run, for a reader who is granted everything.
    Whole(u64),
    /// Only by its order in this view, since the run's number would count what is hidden.
    InView(ViewId),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum ControlMessage {
    Subscribed {
        has_earlier: bool,
    },
    Notice(#[serde(with = "crate::wire::notice::NoticeDef")] Notice),
    /// It comes before any of that batch's events.
    Withdrawn(WithdrawnBatch),
    /// All that it covers has been sent before it.
    Progress(Progress),
    CaughtUp,
    Applied {
        request: u64,
    },
    /// For a subscription that does not follow.
    End,
    Refused(RelayError),
}

/// A batch with events in a view that the subscriber may no longer read. Only the subscriber knows if it has had them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct WithdrawnBatch {
    pub run: RunId,
    pub view: ViewId,
    /// The order of its last event in that view.
    pub last: (u64, u32),
    /// The policy version of the narrowing, if the subscriber has lost something unless it has had them.
    pub lost_to: Option<u64>,
}

const CONTROL: u8 = 0;
const EVENT: u8 = 1;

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
pub fn are_few_enough(lengths: impl Iterator<Item = usize>) -> bool {
    let (count, bytes) = lengths.fold((0, 0), |(count, bytes), length| (count + 1, bytes + length));
    count <= MAX_FILTERS && bytes <= MAX_FILTERS_BYTES
}
