//! The data link, from a member or a relay to a relay. One connection carries one request.

use bytes::{Buf, BufMut, Bytes};
use sealbus_crypto::batch::MAX_BATCH_BYTES;
use sealbus_model::{FixedBytes, NodeId, Rate, RunId, StreamId, Time};
use serde::{Deserialize, Serialize};

use super::BadMessage;
use super::demand::Demand;

/// Names the protocol and its version in the TLS handshake.
pub const ALPN: &[u8] = b"sealbus/2";
pub const MAX_FRAME_BYTES: usize = MAX_BATCH_BYTES + 32;
pub const MAX_REQUEST_BYTES: usize = 128 << 10;

/// The first frame from the end that dialled.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// A publisher's later frames are batches, and a relay's are new demands. A subscriber sends no more.
    Stream { stream: StreamId, intent: Intent },
    /// From another domain's broker, for one of that domain's members.
    OnBehalf { member: NodeId, stream: StreamId, intent: Intent },
    /// From a neighbour. Both ends then exchange [`LinkMessage`]s.
    Link,
    /// From a neighbour that was asked to dial. The ends change places, and the other makes its request.
    Callback { token: CallbackToken },
}

pub type CallbackToken = FixedBytes<16>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum LinkMessage {
    Ping,
    Pong,
    CallBack { token: CallbackToken },
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Intent {
    Publish,
    Subscribe(Start),
    /// Signed evidence of how far one of this member's own runs came.
    ShowRun(RunId),
    /// Of a broker. An opening follows its answer, and then both ends send cells.
    Match,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Start {
    /// Stored batches sealed before this are not wanted.
    pub since: Time,
    pub bookmark: Option<Bookmark>,
    /// Whether to go on past what is stored now.
    pub follow: bool,
    /// Every view's chunks, as the relay holds them. Only for the stream's owner.
    pub unpruned: bool,
    pub rate: Option<Rate>,
    /// The relays that come before this one on the route, the origin first.
    pub upstream: Vec<NodeId>,
    /// How many batches of some runs came by other routes, and need not be sent.
    pub have: Vec<(NodeId, RunId, u64)>,
    /// From a relay, for all who lie beyond it.
    pub demand: Option<Demand>,
}

impl Start {
    /// What the relay itself has stored, from then until now.
    pub fn since(since: Time) -> Self {
        let (upstream, have) = Default::default();
        Self { since, bookmark: None, follow: false, unpruned: false, rate: None, upstream, have, demand: None }
    }

    /// Moves on past a frame, so that asking again goes on after it. Returns whether it moved the bookmark on.
    pub fn note(&mut self, frame: &Down) -> bool {
        match (frame, &mut self.bookmark) {
            (Down::Signal(Signal::Subscribed { start, .. }), bookmark) => *bookmark = Some(*start),
            (Down::Batch { resume, .. } | Down::Signal(Signal::Idle { resume: Some(resume) }), Some(bookmark)) => {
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

pub type LogId = FixedBytes<16>;

/// A frame from a relay.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Down {
    /// `resume` is where to start again once this batch has been dealt with. `end` is where it ends in its origin's
    /// log, which is later until it is on disk.
    Batch {
        resume: u64,
        end: u64,
        batch: Bytes,
    },
    Signal(Signal),
    /// In either direction between a broker and a subscriber, without its padding.
    Cell(Bytes),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Signal {
    Publishing,
    Matching,
    /// `has_earlier`: the log holds events for this member from before its start. All that ends after the
    /// offset `from` will be sent.
    Subscribed {
        start: Bookmark,
        from: u64,
        has_earlier: bool,
    },
    /// A relay's new demand applies to all that ends after this offset.
    Adjusted {
        from: u64,
    },
    /// The batches up to `CaughtUp` are the last that the relay has of the run, in outline.
    ShowingRun,
    /// Every batch of the run up to this number is on disk, or handed on if the stream has no log.
    Acknowledged {
        batch: u64,
    },
    /// All that was stored when the subscription began has been sent.
    CaughtUp,
    /// Part of the log expired before this subscriber read it, and nothing signed is left to show what it held.
    Expired,
    /// The relay is alive. With `resume`, it has sent this subscriber all that it has.
    Idle {
        resume: Option<u64>,
    },
    Refused(RelayError),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum RelayError {
    #[error("the relay does not carry this stream")]
    NotCarried,
    /// `policy` tells the member which of the two has the newer word from the authority.
    #[error("the relay knows of no grant for this member")]
    Denied { policy: u64 },
    #[error("the relay's lease has ended, because it cannot reach the authority")]
    LeaseEnded,
    #[error("the relay cannot use its disk; it may be full")]
    Storage,
    #[error("this machine's clock is more than five minutes ahead of the relay's")]
    Clock,
    #[error("the relay could not make sense of a frame")]
    Malformed,
    #[error("a relay on the route has not been told of it")]
    NoRoute,
    /// `at` is the relay that lost the one before it.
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

impl Down {
    /// The frame in two parts, so that a batch is not copied.
    pub fn encode(&self) -> (Vec<u8>, &[u8]) {
        match self {
            Self::Signal(signal) => ([vec![SIGNAL], super::encode(signal)].concat(), &[]),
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
