//! The frames between two peers, on a data link.

use bytes::{Buf, Bytes};
use sealbus_crypto::Digest;
use sealbus_crypto::mesh::{Capsule, NodeKey, Tags};
use sealbus_model::{RunId, Time, ViewId};
use serde::{Deserialize, Serialize};

use super::{Contact, Epoch, Pass, Signable, Signed, Ticket, Token};
use crate::wire::{self, BadMessage};

/// The largest first frame from either end.
pub const MAX_GREETING_BYTES: usize = 2 << 10;
const MAX_MESSAGE_BYTES: usize = 128 << 10;

const MESSAGE: u8 = 0;
const BATCH: u8 = 1;

/// A frame between two peers: a control message, or a sealed batch.
#[derive(Debug, Clone)]
pub enum Frame {
    Message(Message),
    Batch(Bytes),
}

/// A control message between two peers.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Message {
    /// The sender's pass. It comes first from each end, and again with each new pass.
    Hello(Signed<Pass>),
    Ping,
    /// The sender is closing the link. With `returns`, it is about to ask elsewhere for what it has not acknowledged.
    Bye {
        returns: bool,
    },
    /// Asks whether one of the receiver's credentials covers the sender's.
    Join(Signed<Token>),
    /// The answer to `Join`. `None` from a peer that cannot take children just now.
    Verdict(Option<JoinVerdict>),
    /// Asks for events to be sent, or sent again. After a verdict that covers the sender, it makes the sender a child.
    Want(FeedRequest),
    /// To a child: its ancestors, the root first. The first such message confirms that it is a child.
    Ancestry(Vec<Contact>),
    /// To a child of a crowded parent: a sibling that may cover it.
    Consider(Contact),
    /// To a parent or a publisher: how many peers are in the sender's subtree, and how many rounds of each run they all
    /// have.
    #[serde(rename = "Standing")]
    Ack {
        weight: u32,
        rounds: Vec<(RunId, u64)>,
    },
    /// A capsule. It is sent once on each link, before whatever names it.
    Capsule(Signed<Announcement>),
    Ledger(Signed<Ledger>),
}

/// A peer's answer to a joiner: whether it covers the joiner, and where it is in the tree.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct JoinVerdict {
    /// A MAC under the token's secret, which shows that the sender covers the joiner. `None` if it does not.
    pub proof: Option<Digest>,
    /// The sender's ancestors, the root first.
    pub ancestry: Vec<Contact>,
    /// How many peers are in the sender's subtree.
    pub weight: u32,
    /// The sender's children. Empty without a proof, or if the sender has room for another.
    pub children: Vec<Contact>,
}

/// A request to a parent or a publisher to send events, which says what can be left out.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FeedRequest {
    /// How many rounds of these runs need not be sent.
    pub have: Vec<(RunId, u64)>,
    /// In other runs, rounds that ended before this time need not be sent.
    pub since: Time,
    /// Route keys. In an epoch for which there are any, only what one of them matches is wanted.
    #[serde(rename = "sieves")]
    pub route_keys: Vec<RouteKey>,
}

/// A route key that a child gives its parent, so as to be sent only what the key matches.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RouteKey {
    pub epoch: Epoch,
    /// The index of the routing tag that the key tests.
    pub tag: usize,
    pub key: NodeKey,
}

/// A capsule as its publisher announces it, with what is needed to route it. The capsule holds the key of one
/// substream: the chunks that name its number.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Announcement {
    pub ticket: Signed<Ticket>,
    /// The number of the substream within its run.
    #[serde(rename = "lane")]
    pub substream: u32,
    pub policy: u64,
    pub view: ViewId,
    pub key_version: u32,
    pub capsule: Capsule,
    pub tags: Tags,
}

/// The signed summary of one round of a run. Every peer gets each, and so knows what it should have been sent.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ledger {
    pub ticket: Signed<Ticket>,
    pub round: u64,
    pub policy: u64,
    /// When the round before it was sealed.
    pub opened_at: Time,
    pub sealed_at: Time,
    /// The substreams that had events in the round, and how many.
    pub counts: Vec<(u32, u32)>,
    /// The lowest substream number that a later round can use.
    #[serde(rename = "lanes_from")]
    pub substreams_from: u32,
    /// Whether the run ends with this round.
    pub is_last: bool,
}

impl Signable for Announcement {
    const PURPOSE: &str = "capsule";
}

impl Signable for Ledger {
    const PURPOSE: &str = "ledger";
}

impl Message {
    pub fn encode(&self) -> Bytes {
        [vec![MESSAGE], wire::encode(self)].concat().into()
    }
}

impl Frame {
    /// Encodes a batch as a frame.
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
