//! What sets a bridge, which is another broker, apart from other clients. No standard covers bridges, so this follows
//! Mosquitto.

use std::collections::{HashMap, VecDeque};
use std::num::NonZeroU16;

use rmqtt_codec::types::Publish;
use sealbus_crypto::digest;
use serde::{Deserialize, Serialize};

/// The most messages in flight to a bridge. Mosquitto holds no more at QoS 2, and in 3.1.1 drops the others unsaid.
pub(super) const BRIDGE_WINDOW: usize = 20;
/// The highest packet id that a bridge is given. There are few, so that all can be released after a crash.
pub(super) const LAST_BRIDGE_ID: u16 = 256;
/// How many of a bridge's messages are remembered. Mosquitto sends a whole backlog before it reads an answer, and a
/// packet id does not recur within this many.
const MAX_RECENT: usize = 60_000;

/// The packet ids and hashes of a bridge's latest messages of QoS 1 and 2.
///
/// A bridge sends again what it had not seen acknowledged when its connection broke. It uses its ids in turn, so a
/// message with DUP set and the id and content of a recent one is that one. Other clients may use one id again and
/// again.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct RecentMessages {
    order: VecDeque<NonZeroU16>,
    hashes: HashMap<NonZeroU16, u64>,
}

impl RecentMessages {
    /// Records a message. Returns false if it is a repeat.
    pub(super) fn insert(&mut self, id: NonZeroU16, publish: &Publish, is_resent: bool) -> bool {
        let hash = digest(&[publish.topic.as_bytes(), &[0], &publish.payload]).0;
        let hash = u64::from_be_bytes(*hash.first_chunk().expect("a digest has 32 bytes"));
        match self.hashes.get(&id) {
            Some(known) if is_resent && *known == hash => return false,
            // The bridge has lost its state, and numbers its messages anew.
            Some(_) => *self = Self::default(),
            None => {}
        }
        if self.order.len() >= MAX_RECENT {
            self.order.pop_front().and_then(|oldest| self.hashes.remove(&oldest));
        }
        self.order.push_back(id);
        self.hashes.insert(id, hash);
        true
    }

    pub(super) fn contains(&self, id: NonZeroU16) -> bool {
        self.hashes.contains_key(&id)
    }

    pub(super) fn remove(&mut self, id: NonZeroU16) {
        if self.hashes.remove(&id).is_some() {
            self.order.iter().rposition(|other| *other == id).and_then(|place| self.order.remove(place));
        }
    }
}

/// Whether this is the topic on which a bridge says that it is up, and leaves its will.
pub(super) fn is_state_topic(topic: &str) -> bool {
    topic.starts_with("$SYS/broker/connection/") && topic.ends_with("/state")
}
