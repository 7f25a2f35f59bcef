//! Broker mode: what a broker is told to do, and what it and a subscriber say to each other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};
use sealbus_crypto::batch::Payload;
use sealbus_crypto::{PseudonymKeys, Secret};
use sealbus_model::{
    Domain, Event, Filter, NodeId, NodeName, Rate, RoleName, RunId, Shape, StreamId, Time, View, ViewId,
};
use serde::{Deserialize, Serialize};

use super::BadMessage;
use super::attest::Platform;
use super::data::RelayError;
use super::snapshot::{AccessInterval, StreamFacts, WithdrawnInterval};
use crate::subscribe::{Notice, Place, Progress};

/// Filters of one subscription, and the bytes of their text.
pub const MAX_FILTERS: usize = 1024;
pub const MAX_FILTERS_BYTES: usize = 64 << 10;
/// That one member has open on one stream.
pub const MAX_SUBSCRIPTIONS: usize = 256;
/// An opening, or a place's worth of progress. Either may name every run that a place remembers.
pub const MAX_MESSAGE_BYTES: usize = 8 << 20;
pub const MAX_CHANGE_BYTES: usize = 2 * MAX_FILTERS_BYTES;

/// What everyone on a stream in broker mode knows of it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BrokerMode {
    pub shape: Option<Shape>,
    /// An event with no shares stays in its domain.
    pub shares_per_event: bool,
}

/// How a member reaches a stream in broker mode.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Served {
    /// The process that holds the log. A member of another domain dials one of its own, which dials this one.
    pub origin: NodeId,
    /// When the attestation of the broker that it dials ends.
    pub until: Time,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Unserved {
    #[error("{0} has no attested broker; one must join with an invite of --kind broker, and run")]
    NoBroker(Domain),
    #[error("the attestation of the broker {0} has lapsed, or it has yet to pass")]
    Unattested(NodeName),
    #[error("the broker {0} is {1}, which the stream's owner has not accepted with {flag}", flag = .1.opt_in())]
    NotAccepted(NodeName, Platform),
}

/// The part of a charter that only a broker has.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BrokerAssignment {
    pub attested_until: Time,
    #[serde(rename = "mandates")]
    pub broker_policies: Vec<Arc<BrokerPolicy>>,
    pub transits: Vec<Transit>,
}

/// Who may read what, of one of this domain's streams.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BrokerPolicy {
    pub stream: StreamFacts,
    pub views: BTreeMap<ViewId, View>,
    pub readers: BTreeMap<NodeId, Arc<Reader>>,
    /// For each member of another domain, the one broker process there that may speak for it.
    pub proxies: BTreeMap<NodeId, NodeId>,
    pub pseudonym_keys: PseudonymKeys,
    /// Seals the positions that subscribers keep, which would show how many events they were not sent.
    pub place_key: Secret,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reader {
    #[serde(rename = "holds")]
    pub intervals: Vec<AccessInterval>,
    pub withdrawn: Vec<WithdrawnInterval>,
    pub granted_since: u64,
    pub until: Option<Time>,
    /// For a member of another domain: what an event's shares may name it by.
    pub foreign: Option<(NodeName, BTreeSet<RoleName>)>,
}

/// Another domain's stream, which this broker fetches for its own domain's members and for nobody else.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transit {
    pub stream: StreamId,
    pub origin: NodeId,
    pub shape: Option<Shape>,
    pub members: BTreeSet<NodeId>,
}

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
    Event(Delivered),
    Control(ControlMessage),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Delivered {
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
    Notice(#[serde(with = "super::notice::NoticeForm")] Notice),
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

const WORD: u8 = 0;
const EVENT: u8 = 1;

impl Reader {
    /// Holds overlap only where history was granted later, and the full view then has the least number.
    pub(crate) fn view_at(&self, policy: u64) -> Option<ViewId> {
        self.intervals.iter().filter(|interval| interval.covers(policy)).map(|interval| interval.view).min()
    }
}

impl Delivered {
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
        [vec![WORD], super::encode(self)].concat().into()
    }
}

impl ToSubscriber {
    pub fn decode(mut message: Bytes) -> Result<Self, BadMessage> {
        match message.try_get_u8() {
            Ok(WORD) => super::decode(&message).map(Self::Control),
            Ok(EVENT) => Delivered::decode(message).map(Self::Event).ok_or(BadMessage),
            _ => Err(BadMessage),
        }
    }
}

/// Whether one subscription may have these filters, given the length of each as text.
pub fn are_few_enough(lengths: impl Iterator<Item = usize>) -> bool {
    let (count, bytes) = lengths.fold((0, 0), |(count, bytes), length| (count + 1, bytes + length));
    count <= MAX_FILTERS && bytes <= MAX_FILTERS_BYTES
}
