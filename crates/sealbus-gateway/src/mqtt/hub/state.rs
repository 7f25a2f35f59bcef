//! The hub's tables, with the small operations on them that every other file uses.

use std::collections::HashMap;
use std::sync::Arc;

use rmqtt_codec::v5::{DisconnectReasonCode as DisconnectReason, Packet};
use sealbus_model::{Time, View};
use tokio::sync::Notify;

use super::coverage::Coverage;
use super::ids::{LinkId, SessionId};
use super::link::Link;
use super::outgoing::UplinkMessage;
use super::retained::Retained;
use super::routes::Routes;
use super::session::Session;
use crate::throttle::Throttle;

/// The state of an MQTT server: its connections, sessions, subscriptions and retained messages.
pub(crate) struct Hub {
    /// The topic of events that have none.
    pub(super) default_topic: String,
    pub(super) links: HashMap<LinkId, Link>,
    pub(super) sessions: HashMap<SessionId, Session>,
    /// Sessions by user and then by client id, so that no user can take over another's session.
    pub(super) by_name: HashMap<String, HashMap<String, SessionId>>,
    pub(super) routes: Routes,
    pub(super) retained: Retained,
    /// The weight of all sessions' queues.
    pub(super) queued_bytes: usize,
    /// Clients' messages that wait to be published.
    pub(super) uplink: Vec<UplinkMessage>,
    pub(super) uplink_bytes: usize,
    /// Notified when `uplink` stops being empty, and at shutdown.
    pub(crate) has_uplink_work: Arc<Notify>,
    /// Whether the gateway's own member has a grant to publish.
    pub(crate) may_publish: bool,
    /// Whether it has a grant to subscribe, and has caught up with the stream.
    pub(crate) may_subscribe: bool,
    /// The events that the member may publish, as last seen, for checking wills early. The publisher makes the final
    /// check.
    pub(crate) publish_grant: Option<View>,
    /// The version of the stream's policy that gave the grants against which the held messages were last checked.
    /// `None` if the gateway has no grant to subscribe, or has not looked yet.
    pub(super) checked_at: Option<u64>,
    /// The policy version of the last erasure that has been applied.
    pub(super) erased_through: u64,
    /// What those grants cover.
    pub(super) coverage: Option<Coverage>,
    /// How many messages of QoS 1 and 2 the uplink has yet to confirm.
    pub(super) unconfirmed: usize,
    /// Whether it is about to shut down, and takes or sends no new message of QoS 1 or 2.
    pub(super) is_settling: bool,
    pub(super) is_closing: bool,
    /// Whether anything that `save` covers has changed.
    pub(super) is_dirty: bool,
    pub(super) last_id: u64,
    pub(super) swept_at: Time,
    /// The number of messages that a session had no room for, or that were too large for its client.
    pub(crate) dropped: u64,
    pub(super) warnings: Throttle,
    /// Throttled apart from `warnings`, so that refusals cannot crowd out the report of a loss.
    pub(super) loss_warnings: Throttle,
}

impl Hub {
    /// Makes an empty hub. `first_id` must be random, so that ids differ from those of other gateways and of earlier
    /// runs.
    pub(crate) fn new(default_topic: String, first_id: u64, now: Time) -> Self {
        Self {
            default_topic,
            links: HashMap::new(),
            sessions: HashMap::new(),
            by_name: HashMap::new(),
            routes: Routes::default(),
            retained: Retained::default(),
            queued_bytes: 0,
            uplink: Vec::new(),
            uplink_bytes: 0,
            has_uplink_work: Arc::default(),
            may_publish: false,
            may_subscribe: false,
            publish_grant: None,
            checked_at: None,
            erased_through: 0,
            coverage: None,
            unconfirmed: 0,
            is_settling: false,
            is_closing: false,
            is_dirty: true,
            last_id: first_id,
            swept_at: now,
            dropped: 0,
            warnings: Throttle::default(),
            loss_warnings: Throttle::default(),
        }
    }

    pub(crate) fn has_links(&self) -> bool {
        !self.links.is_empty()
    }

    /// Queues a reply on a link. Fails if too many are waiting.
    pub(super) fn send(&mut self, link: LinkId, packet: Packet) -> Result<(), DisconnectReason> {
        self.links.get_mut(&link).map_or(Ok(()), |link| link.reply(packet))
    }

    pub(super) fn new_id(&mut self) -> u64 {
        self.last_id = self.last_id.wrapping_add(1);
        self.last_id
    }

    pub(super) fn session(&mut self, id: SessionId) -> &mut Session {
        self.sessions.get_mut(&id).expect("links, names and routes lead only to sessions that exist")
    }

    pub(super) fn insert_session(&mut self, id: SessionId, session: Session) {
        self.by_name.entry(session.user.name.clone()).or_default().insert(session.client_id.clone(), id);
        self.sessions.insert(id, session);
    }
}
