//! The messages of the data link, from a member or a relay to a relay. One connection carries one request.

use std::ops::Range;

use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use sealbus_crypto::batch::MAX_BATCH_BYTES;
use sealbus_model::{FixedBytes, NodeId, Rate, RunId, StreamId, Time};
use serde::{Deserialize, Serialize};

use super::BadMessage;
use super::demand::{Demand, Lane};
use super::snapshot::PolicyHead;
pub use super::token::CallbackToken;

/// The name and version of the protocol in the TLS handshake.
pub const ALPN: &[u8] = b"sealbus/2";
/// How often a run signs a batch of marks, to show that it is alive and how far each view has come.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(5);
pub const MAX_FRAME_BYTES: usize = MAX_BATCH_BYTES + 32;
pub const MAX_REQUEST_BYTES: usize = 256 << 10;

/// The first frame from the end that dialled.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// A request to use a stream. A publisher's later frames are batches, and a relay's are new demands. A subscriber
    /// sends no more.
    Stream { stream: StreamId, intent: Intent },
    /// The same request from another domain's broker, for one of that domain's members.
    OnBehalf { member: NodeId, stream: StreamId, intent: Intent },
    /// A neighbouring relay's long-lived connection, on which both ends exchange [`LinkMessage`]s.
    Link,
    /// A connection from a neighbour that was asked to dial. The ends swap roles, and the other makes its request.
    Callback { token: CallbackToken },
}

/// A message on the long-lived connection between two neighbouring relays.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum LinkMessage {
    Ping,
    Pong,
    /// Asks the other end to dial a new connection, since the sender cannot dial it.
    CallBack {
        token: CallbackToken,
    },
}

/// The use that a connection is to make of a stream.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Intent {
    Publish,
    Subscribe(SubscribeRequest),
    /// Asks for signed evidence of how far one of this member's own runs came.
    ShowRun(RunId),
    /// Subscribes at a broker. After the broker's answer the subscriber sends an opening, and then both ends send
    /// cells.
    Match,
    /// Copies from the relay's log. After its answer, the two exchange the messages of [`super::copy`].
    Copy,
}

/// A subscription request to a relay: where to start, and what to send.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SubscribeRequest {
    /// Batches that were both sealed and stored before this are not wanted.
    pub since: Time,
    /// Where to resume in the origin's log. Without one that fits the log, the relay seeks by `since`.
    pub bookmark: Option<Bookmark>,
    /// Whether to go on past what is stored now.
    pub follow: bool,
    /// Whether to send every view's chunks, as the relay holds them. Only the stream's owner may have that.
    pub unpruned: bool,
    /// A lower rate to thin the stream to. `None` for every event.
    pub rate: Option<Rate>,
    /// The relays that come before this one on the route, the origin first.
    pub upstream: Vec<NodeId>,
    /// How many batches of some runs came by other routes, and need not be sent.
    pub have: Vec<(NodeId, RunId, u64)>,
    /// For some publishers, the numbers of runs that have been read to their ends, and when the last of those was
    /// sealed. They need not be sent either.
    #[serde(default)]
    pub finished: Vec<(NodeId, Range<u64>, Time)>,
    /// What a requesting relay wants for everyone downstream of it. `None` from a member.
    pub demand: Option<Demand>,
    /// A relay's label for the member whose replay this is, by which links are shared among members. It does not show
    /// who that is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label: Option<u64>,
    /// In a partitioned stream, the lanes that a member reads. Where it names none, it is sent all that it is granted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lanes: Vec<Lane>,
}

impl SubscribeRequest {
    /// A request for what the relay itself has stored, from that time until now.
    pub fn since(since: Time) -> Self {
        let (upstream, have, finished) = Default::default();
        Self {
            since,
            bookmark: None,
            follow: false,
            unpruned: false,
            rate: None,
            upstream,
            have,
            finished,
            demand: None,
            label: None,
            lanes: Vec::new(),
        }
    }

    /// Moves the bookmark past a frame, so that repeating the request resumes after it. Returns whether the frame gave
    /// an offset to resume from.
    pub fn note(&mut self, frame: &RelayFrame) -> bool {
        match (frame, &mut self.bookmark) {
            (RelayFrame::Signal(Signal::Subscribed { start, .. }), bookmark) => *bookmark = Some(*start),
            (
                RelayFrame::Batch { resume, .. } | RelayFrame::Signal(Signal::Idle { resume: Some(resume) }),
                Some(bookmark),
            ) => {
                bookmark.offset = *resume;
                return true;
            }
            _ => {}
        }
        false
    }
}

/// A place in one relay's log. It is only a hint: sequence numbers decide what is delivered.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bookmark {
    pub log: LogId,
    pub offset: u64,
}

/// The random name of one relay's log of one stream. An offset means nothing in any other log.
pub type LogId = FixedBytes<16>;

/// A frame from a relay to its client.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum RelayFrame {
    /// A sealed batch. `resume` is the offset to start again from once this batch has been dealt with. `end` is where
    /// the batch ends in its origin's log, which is later than `resume` until it is on disk.
    Batch {
        resume: u64,
        end: u64,
        batch: Bytes,
    },
    Signal(Signal),
    /// To a publisher, before anything else: the newest policy that the relay has.
    Policy(Box<PolicyOffer>),
    /// A piece of the message stream between a broker and a subscriber, in either direction, without its padding.
    Cell(Bytes),
}

/// What a relay or a carrier tells a publisher when it connects, and again when the policy changes.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PolicyOffer {
    /// The policy version that the relay has heard of. It is zero from a carrier, which knows of none.
    pub version: u64,
    /// The publisher's policy, encrypted and authenticated under a key that only the authority shares.
    pub sealed: Option<Bytes>,
    /// The head under which that was made.
    pub head: Option<PolicyHead>,
    /// A batch without its ciphertext, from the publisher's highest run that the relay knows.
    pub last_run: Option<Bytes>,
}

/// A control message from a relay.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Signal {
    /// The relay accepts [`Intent::Publish`].
    Publishing,
    /// The broker accepts [`Intent::Match`].
    Matching,
    /// The relay accepts [`Intent::Copy`].
    Copying,
    /// The subscription has begun, and all that ends after the offset `from` will be sent. With `has_earlier`, the log
    /// holds events for this member from before its start.
    Subscribed {
        start: Bookmark,
        from: u64,
        has_earlier: bool,
    },
    /// A relay's new demand applies to all that ends after this offset.
    Adjusted {
        from: u64,
    },
    /// The answer to [`Intent::ShowRun`]. The run's last batches follow without their ciphertext, up to `CaughtUp`.
    ShowingRun,
    /// Every batch of the run up to this number is on disk, or handed on if the stream has no log.
    Acknowledged {
        batch: u64,
    },
    /// The relay cannot fill in the run's heartbeats, and asks for the whole of its table.
    LacksTable,
    /// All that was stored when the subscription began has been sent.
    CaughtUp,
    /// Part of the log expired before this subscriber read it, and nothing signed is left to show what it held.
    Expired,
    /// The log may lack some of what another copy has. It comes before the end of a read that does not follow.
    Unchecked,
    /// The relay is alive. With `resume`, it has sent this subscriber all that it has.
    Idle {
        resume: Option<u64>,
    },
    Refused(RelayError),
}

/// The reason why a relay or a broker refuses a request, or ends one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum RelayError {
    #[error("the relay does not carry this stream")]
    NotCarried,
    /// The member has no right. `policy` is the relay's policy version, which tells the member whose snapshot is newer.
    #[error("the relay knows of no grant for this member")]
    Denied { policy: u64 },
    #[error("the lease of the relay or broker has ended, because it cannot reach the authority")]
    LeaseEnded,
    #[error("the relay cannot use its disk; it may be full")]
    Storage,
    #[error("the relay's disk is nearly full, so it takes no more events until some expire or room is made")]
    DiskLow,
    #[error("the stream's log is still being moved to the relay")]
    Moving,
    /// The subscriber should ask again at once, and is then sent what was added before its bookmark.
    #[error("the relay has added copies to its log")]
    Repaired,
    #[error("the relay could not make sense of a frame")]
    Malformed,
    #[error("a relay on the route has not been told of it")]
    NoRoute,
    /// The relay `at` has lost the relay before it on the route.
    #[error("the route is broken further upstream")]
    Broken { at: NodeId },
    #[error("the stream's shape or this member's grant has changed")]
    Changed,
    #[error("a member has at most 256 subscriptions to a stream, each with at most 1,024 filters, of 64 KiB in all")]
    TooMany,
}

const SIGNAL: u8 = 0;
const BATCH: u8 = 1;
pub(crate) const CELL: u8 = 2;
const POLICY: u8 = 3;

impl RelayFrame {
    /// Encodes the frame as a head and a body, so that a batch is not copied.
    pub fn encode(&self) -> (Vec<u8>, &[u8]) {
        match self {
            Self::Signal(signal) => ([vec![SIGNAL], super::encode(signal)].concat(), &[]),
            Self::Policy(offer) => ([vec![POLICY], super::encode(offer)].concat(), &[]),
            Self::Cell(content) => ([&[CELL][..], &(content.len() as u32).to_be_bytes()].concat(), content),
            Self::Batch { resume, end, batch } => {
                let mut head = vec![BATCH];
                head.put_u64(*resume);
                head.put_u64(*end);
                (head, batch)
            }
        }
    }

    pub fn decode(mut frame: Bytes) -> Result<Self, BadMessage> {
        match frame.try_get_u8() {
            Ok(SIGNAL) => super::decode(&frame).map(Self::Signal),
            Ok(POLICY) => super::decode(&frame).map(Self::Policy),
            Ok(BATCH) => {
                let mut offset = || frame.try_get_u64().map_err(|_| BadMessage);
                Ok(Self::Batch { resume: offset()?, end: offset()?, batch: frame })
            }
            Ok(CELL) => match frame.try_get_u32().map(|used| used as usize) {
                Ok(used) if used <= frame.len() => Ok(Self::Cell(frame.split_to(used))),
                _ => Err(BadMessage),
            },
            _ => Err(BadMessage),
        }
    }
}
