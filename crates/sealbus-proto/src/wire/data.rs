//! The data link, between a member and a relay. One connection carries one request.

use bytes::{Buf, BufMut, Bytes};
use sealbus_crypto::batch::MAX_BATCH_BYTES;
use sealbus_model::{FixedBytes, RunId, StreamId, Time};
use serde::{Deserialize, Serialize};

use super::BadMessage;

/// Names the protocol and its version in the TLS handshake.
pub const ALPN: &[u8] = b"sealbus/1";
pub const MAX_FRAME_BYTES: usize = MAX_BATCH_BYTES + 16;
pub const MAX_REQUEST_BYTES: usize = 1024;

/// A member's first frame. A publisher's later frames are batches, and a subscriber sends no more.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    pub stream: StreamId,
    pub intent: Intent,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Intent {
    Publish,
    Subscribe(Start),
    /// Signed evidence of how far one of this member's own runs came.
    ShowRun(RunId),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Start {
    /// Stored batches sealed before this are not wanted.
    pub since: Time,
    pub bookmark: Option<Bookmark>,
    /// Whether to go on past what is stored now.
    pub follow: bool,
    /// Every view's chunks, as the relay holds them. Only for the stream's owner.
    pub unpruned: bool,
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
    /// `resume` is where to start again once this batch has been dealt with.
    Batch {
        resume: u64,
        batch: Bytes,
    },
    Signal(Signal),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Signal {
    Publishing,
    /// `has_earlier`: the log holds events for this member from before its start.
    Subscribed {
        start: Bookmark,
        has_earlier: bool,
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
    Refused(Refusal),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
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
}

const SIGNAL: u8 = 0;
const BATCH: u8 = 1;

impl Down {
    /// The frame in two parts, so that a batch is not copied.
    pub fn encode(&self) -> (Vec<u8>, &[u8]) {
        match self {
            Self::Signal(signal) => ([vec![SIGNAL], super::encode(signal)].concat(), &[]),
            Self::Batch { resume, batch } => {
                let mut head = vec![BATCH];
                head.put_u64(*resume);
                (head, batch)
            }
        }
    }

    pub fn decode(mut frame: Bytes) -> Result<Self, BadMessage> {
        match frame.try_get_u8() {
            Ok(SIGNAL) => super::decode(&frame).map(Self::Signal),
            Ok(BATCH) => Ok(Self::Batch { resume: frame.try_get_u64().map_err(|_| BadMessage)?, batch: frame }),
            _ => Err(BadMessage),
        }
    }
}
