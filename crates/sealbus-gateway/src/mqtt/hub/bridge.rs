//! What sets a bridge, which is another broker, apart from other clients. No standard covers bridges, so this follows
//! Mosquitto.

use std::collections::VecDeque;
use std::num::NonZeroU16;

use rmqtt_codec::types::Publish;
use sealbus_crypto::{Digest, digest};
use serde::{Deserialize, Serialize};

/// The most messages that a bridge in version 5 may have in flight, and so the most that it can send again.
pub(super) const BRIDGE_WINDOW: NonZeroU16 = NonZeroU16::new(256).expect("it is not zero");

/// The packet ids and hashes of a bridge's latest messages of QoS 1.
///
/// A bridge sends again what was unacknowledged when its connection broke. It uses its ids in turn, so a message with
/// DUP set and the id and content of a recent one is that one. Other clients may use one id again and again.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct RecentMessages(VecDeque<(NonZeroU16, Digest)>);

impl RecentMessages {
    /// Records a message. Returns false if it is a repeat.
    pub(super) fn insert(&mut self, id: NonZeroU16, publish: &Publish) -> bool {
        let entry = (id, digest(&[publish.topic.as_bytes(), &[0], &publish.payload]));
        if publish.dup && self.0.contains(&entry) {
            return false;
        }
        if self.0.len() >= BRIDGE_WINDOW.get().into() {
            self.0.pop_front();
        }
        self.0.push_back(entry);
        true
    }

    pub(super) fn contains(&self, id: NonZeroU16) -> bool {
        self.0.iter().any(|(own, _)| *own == id)
    }

    pub(super) fn remove(&mut self, id: NonZeroU16) {
        self.0.retain(|(own, _)| *own != id);
    }
}

/// Whether this is the topic on which a bridge says that it is up, and leaves its will.
pub(super) fn is_state_topic(topic: &str) -> bool {
    topic.starts_with("$SYS/broker/connection/") && topic.ends_with("/state")
}
