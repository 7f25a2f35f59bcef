//! Between two peers, on a data link.

use bytes::{Buf, Bytes};
use sealbus_crypto::Digest;
use sealbus_crypto::mesh::{Capsule, NodeKey, Tags};
use sealbus_model::{RunId, Time, ViewId};
use serde::{Deserialize, Serialize};

use super::{Contact, Epoch, Pass, Signed, Statement, Ticket, Token};
use crate::wire::{self, BadMessage};

/// Bytes in the first frame from either end.
pub const MAX_GREETING_BYTES: usize = 2 << 10;
const MAX_MESSAGE_BYTES: usize = 128 << 10;

const MESSAGE: u8 = 0;
const BATCH: u8 = 1;

#[derive(Debug, Clone)]
pub enum Frame {
    Message(Message),
    Batch(Bytes),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Message {
    /// First from each end, and again with each new pass.
    Hello(Signed<Pass>),
    Ping,
    /// With `returns`, the sender is about to ask elsewhere for what it has not acknowledged.
    Bye {
        returns: bool,
    },
    /// Asks whether the other end covers the sender.
    Join(Signed<Token>),
    /// `None` from a peer that cannot take children just now.
    Verdict(Option<Verdict>),
    /// Asks to be fed, or to be fed again. After a verdict that covers the sender, it makes that a child.
    Want(Want),
    /// To a child: its ancestors, the root first. The first one confirms its adoption.
    Ancestry(Vec<Contact>),
    /// To a child of a crowded parent: a sibling that may cover it.
    Consider(Contact),
    /// To a parent or a publisher: how many peers the sender speaks for, and how many rounds of each run all have.
    #[serde(rename = "Standing")]
    Ack {
        weight: u32,
        rounds: Vec<(RunId, u64)>,
    },
    /// Once on each link, before whatever names it.
    Capsule(Signed<Announcement>),
    Ledger(Signed<Ledger>),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verdict {
    /// Made with the token's secret. `None` if the sender does not cover the joiner.
    pub proof: Option<Digest>,
    pub ancestry: Vec<Contact>,
    pub weight: u32,
    /// Only with a proof.
    pub children: Vec<Contact>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Want {
    /// How many rounds of these runs need not be sent.
    pub have: Vec<(RunId, u64)>,
    /// Of other runs, rounds that ended before this need not be.
    pub since: Time,
    /// In an epoch for which there are any, only what one of them matches is wanted.
    pub sieves: Vec<Sieve>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sieve {
    pub epoch: Epoch,
    pub tag: usize,
    pub key: NodeKey,
}

/// A capsule, signed by its publisher. The chunks that name its lane follow under its key.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Announcement {
    pub ticket: Signed<Ticket>,
    pub lane: u32,
    pub policy: u64,
    pub view: ViewId,
    pub key_version: u32,
    pub capsule: Capsule,
    pub tags: Tags,
}

/// The signed end of one round of a run. Every peer gets each, and so knows what it should have been sent.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ledger {
    pub ticket: Signed<Ticket>,
    pub round: u64,
    pub policy: u64,
    /// When the round before it was sealed.
    pub opened_at: Time,
    pub sealed_at: Time,
    /// The lanes that had events in it, and how many.
    pub counts: Vec<(u32, u32)>,
    /// No later round has an earlier lane.
    #[serde(rename = "lanes_from")]
    pub substreams_from: u32,
    pub is_last: bool,
}

impl Statement for Announcement {
    const PURPOSE: &str = "capsule";
}

impl Statement for Ledger {
    const PURPOSE: &str = "ledger";
}

impl Message {
    pub fn encode(&self) -> Bytes {
        [vec![MESSAGE], wire::encode(self)].concat().into()
    }
}

impl Frame {
    pub fn of_batch(batch: &[u8]) -> Bytes {
        [&[BATCH], batch].concat().into()
    }

    pub fn decode(mut frame: Bytes) -> Result<Self, BadMessage> {
        match frame.try_get_u8() {
            Ok(MESSAGE) if frame.len() <= MAX_MESSAGE_BYTES => wire::decode(&frame).map(Self::Message),
            Ok(BATCH) => Ok(Self::Batch(frame)),
            _ => Err(BadMessage),
        }
    }
}
