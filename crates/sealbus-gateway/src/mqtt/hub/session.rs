//! MQTT sessions and wills.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use rmqtt_codec::types::QoS;
use sealbus_model::Time;
use serde::{Deserialize, Serialize};

use super::bridge::RecentMessages;
use super::ids::LinkId;
use super::outbox::{Outbox, QueuedMessage};
use super::routes::Subscription;
use crate::mqtt::message::Message;
use crate::mqtt::users::User;

/// The state that is kept for one client id, across its connections.
pub(super) struct Session {
    pub(super) user: Arc<User>,
    pub(super) client_id: String,
    /// The client's connection, or `None` while it is away.
    pub(super) link: Option<LinkId>,
    /// How long it outlives its connection.
    pub(super) expiry: Duration,
    /// When its client last disconnected.
    pub(super) left_at: Time,
    pub(super) will: Option<Will>,
    pub(super) subscriptions: BTreeMap<Arc<str>, Arc<Subscription>>,
    /// Whether it has ever subscribed with the No Local option, so that its messages must name their origin.
    pub(super) has_no_local: bool,
    /// Packet ids of QoS 2 messages from the client that it has not released.
    pub(super) unreleased: BTreeSet<NonZeroU16>,
    /// Whether its client is another broker.
    pub(super) is_bridge: bool,
    /// Empty unless it is a bridge.
    pub(super) recent: RecentMessages,
    pub(super) outbox: Outbox,
    /// Whether it has lost a message, and its queue has not nearly emptied since.
    pub(super) is_overflowing: bool,
    /// Whether its link has been closed for the present overflow.
    pub(super) knows_of_loss: bool,
}

/// A message to publish for a client whose connection ends abnormally, and how long to wait first.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Will {
    pub(super) message: Message,
    pub(super) delay: Duration,
}

impl Session {
    pub(super) fn new(user: Arc<User>, client_id: String, now: Time) -> Self {
        Self {
            user,
            client_id,
            link: None,
            expiry: Duration::ZERO,
            left_at: now,
            will: None,
            subscriptions: BTreeMap::new(),
            has_no_local: false,
            unreleased: BTreeSet::new(),
            is_bridge: false,
            recent: RecentMessages::default(),
            outbox: Outbox::default(),
            is_overflowing: false,
            knows_of_loss: false,
        }
    }

    pub(super) fn is_persistent(&self) -> bool {
        !self.expiry.is_zero()
    }

    /// Whether the session is persistent or has a will. A will must outlast a crash, which is when it is needed.
    pub(super) fn needs_saving(&self) -> bool {
        self.is_persistent() || self.will.is_some()
    }

    /// Whether a message is worth queueing. One of QoS 0 is not kept for a client that is away.
    pub(super) fn wants(&self, queued: &QueuedMessage, now: Time) -> bool {
        (self.link.is_some() || queued.qos != QoS::AtMostOnce) && !queued.message.has_expired(now)
    }

    pub(super) fn has_expired(&self, now: Time) -> bool {
        self.link.is_none() && now.since(self.left_at) >= self.expiry
    }

    pub(super) fn is_will_due(&self, now: Time) -> bool {
        self.link.is_none() && self.will.as_ref().is_some_and(|will| now.since(self.left_at) >= will.delay)
    }
}

impl fmt::Display for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "client {:?}", self.client_id)?;
        if self.user.name.is_empty() { Ok(()) } else { write!(f, " of {}", self.user.name) }
    }
}
