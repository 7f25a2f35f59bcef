//! The messages by which one relay copies what it lacks from another's log.
//!
//! After [`super::data::Intent::Copy`], the copying relay sends [`CopyRequest`]s, one at a time. Its *source* answers
//! each with [`CopyFrame`]s.

use std::ops::Range;

use bytes::{Buf, Bytes};
use sealbus_model::{FixedBytes, NodeId, RunId, Time};
use serde::{Deserialize, Serialize};

use super::BadMessage;

/// The most spans in one request or frame.
pub const MAX_SPANS: usize = 512;

/// Consecutive batches of one run, in one segment of a log.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    pub signer: NodeId,
    pub run: RunId,
    /// The run's number, or zero if it has none.
    pub serial: u64,
    pub numbers: Range<u64>,
    /// From the start of the first batch's record to the end of the last one's. Other runs' records may lie between.
    pub offsets: Range<u64>,
    /// When the first batch was stored.
    pub stored_at: Time,
    /// The latest time at which one of the batches says that it was sealed.
    pub sealed_at: Time,
}

/// How far a source's log has been compared: one offset in what it received, and one in what it copied.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct CopyMark {
    /// A random value that changes when the source restarts, since its disk may then be another.
    pub opening: FixedBytes<16>,
    pub received: u64,
    pub copied: u64,
}

/// A request from the copying relay.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum CopyRequest {
    /// Asks for the spans of the first segment after the mark. `is_kept` says that every publisher's batches before
    /// the mark are on this relay's disk. `erasure` is the policy version of the latest erasure that it knows of.
    List { after: Option<CopyMark>, is_kept: bool, erasure: u64 },
    /// Asks for the batches of these spans, which lie in one segment.
    Fetch(Vec<Span>),
}

/// A frame from the source.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum CopyFrame {
    Batch { stored_at: Time, batch: Bytes },
    Signal(CopySignal),
}

/// A control message from the source.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum CopySignal {
    /// Before the spans: erasures that the copying relay has not heard of, encrypted to it by the authority.
    Erasures(Bytes),
    /// Some of the spans that were asked for.
    Spans(Vec<Span>),
    /// The end of a list, which reaches to `mark`. `bytes_left` of the log come after that.
    Listed { mark: CopyMark, bytes_left: u64 },
    /// The end of the batches.
    Fetched,
}

const SIGNAL: u8 = 0;
const BATCH: u8 = 1;

impl CopyFrame {
    /// Encodes the frame as a head and a body, so that a batch is not copied.
    pub fn encode(&self) -> (Vec<u8>, Bytes) {
        match self {
            Self::Signal(signal) => ([vec![SIGNAL], super::encode(signal)].concat(), Bytes::new()),
            Self::Batch { stored_at, batch } => {
                ([&[BATCH][..], &stored_at.unix_nanos().to_be_bytes()].concat(), batch.clone())
            }
        }
    }

    pub fn decode(mut frame: Bytes) -> Result<Self, BadMessage> {
        match frame.try_get_u8() {
            Ok(SIGNAL) => super::decode(&frame).map(Self::Signal),
            Ok(BATCH) => {
                let stored_at = Time::from_unix_nanos(frame.try_get_i64().map_err(|_| BadMessage)?);
                Ok(Self::Batch { stored_at, batch: frame })
            }
            _ => Err(BadMessage),
        }
    }
}
