//! The MQTT server, with no socket, file or clock.
//!
//! Messages from clients leave by the uplink, and every message for clients comes from the stream, the gateway's own
//! included. So all gateways of a stream apply the same grants, and none shows what Sealbus did not take.

mod connect;
mod coverage;
mod deliver;
mod link;
mod publish;
mod retained;
mod routes;
mod saved;
mod session;
mod subscribe;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
pub(super) use connect::Arrival;
pub(super) use coverage::Coverage;
use link::Link;
pub(super) use publish::{Outgoing, Receipt};
use retained::Retained;
use rmqtt_codec::v5::{DisconnectReasonCode as Reason, Packet};
use routes::Routes;
use sealbus_model::{Time, View};
use session::Session;
use tokio::sync::Notify;

use crate::throttle::Throttle;

/// How often expired messages are looked for in queues that no one is reading.
const SWEEP_INTERVAL: Duration = Duration::from_secs(30);

pub(super) type LinkId = u64;
type SessionId = u64;

pub(super) struct Hub {
    /// The topic of events that have none.
    default_topic: String,
    links: HashMap<LinkId, Link>,
    sessions: HashMap<SessionId, Session>,
    /// By user and then by client id, so that no user can take over another's session.
    by_name: HashMap<String, HashMap<String, SessionId>>,
    routes: Routes,
    retained: Retained,
    /// The weight of all sessions' queues.
    queued_bytes: usize,
    uplink: Vec<Outgoing>,
    uplink_bytes: usize,
    pub(super) has_uplink_work: Arc<Notify>,
    /// What the gateway's own grants allow.
    pub(super) may_publish: bool,
    pub(super) may_subscribe: bool,
    /// Its grants to publish, as last seen. The publisher has the last word.
    pub(super) allowed: Option<View>,
    /// The version of the stream's policy that gave the gateway the grants which cover its messages. `None` if it has
    /// no grant to subscribe, or has not looked yet.
    checked_at: Option<u64>,
    /// What those grants cover.
    coverage: Option<Coverage>,
    is_closing: bool,
    /// Something that `save` covers has changed.
    is_dirty: bool,
    last_id: u64,
    swept_at: Time,
    /// Messages that a session had no room for, or that were too large for its client.
    pub(super) dropped: u64,
    warnings: Throttle,
    /// Apart, so that refusals cannot crowd out word of a loss.
    loss_warnings: Throttle,
}

impl Hub {
    /// `first_id` is random, so that ids differ from those of other gateways and of earlier runs.
    pub(super) fn new(default_topic: String, first_id: u64, now: Time) -> Self {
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
            allowed: None,
            checked_at: None,
            coverage: None,
            is_closing: false,
            is_dirty: true,
            last_id: first_id,
            swept_at: now,
            dropped: 0,
            warnings: Throttle::default(),
            loss_warnings: Throttle::default(),
        }
    }

    /// What a link sends after it was closed is ignored.
    pub(super) fn handle_packet(&mut self, link: LinkId, packet: Packet, now: Time) {
        let Some(session) = self.links.get(&link).and_then(|link| link.session) else { return };
        let outcome = match packet {
            Packet::Publish(publish) => self.handle_publish(link, session, *publish, now),
            Packet::PublishRelease(release) => self.handle_release(link, session, release.packet_id),
            Packet::PublishAck(_) | Packet::PublishReceived(_) | Packet::PublishComplete(_) => {
                self.handle_answer(link, session, &packet)
            }
            Packet::Subscribe(subscribe) => self.handle_subscribe(link, session, subscribe, now),
            Packet::Unsubscribe(unsubscribe) => self.handle_unsubscribe(link, session, &unsubscribe),
            Packet::PingRequest => self.send(link, Packet::PingResponse),
            Packet::Disconnect(disconnect) => self.handle_disconnect(link, session, &disconnect, now),
            _ => Err(Reason::ProtocolError),
        };
        if let Err(reason) = outcome {
            self.close(link, Some(reason), now);
        }
    }

    /// Appends what the link should send next. Returns false once that is the last.
    pub(super) fn poll_send(&mut self, id: LinkId, out: &mut BytesMut, now: Time) -> bool {
        let Some(link) = self.links.get_mut(&id) else { return false };
        link.take_replies(out);
        let Some(session) = link.session else { return false };
        self.send_queued(id, session, out, now);
        true
    }

    /// Call it a few times a second.
    pub(super) fn handle_tick(&mut self, now: Time) {
        let due = self.sessions.iter().filter(|(_, session)| session.is_will_due(now) || session.has_expired(now));
        for id in due.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.review(id, now);
        }
        if now.distance(self.swept_at) >= SWEEP_INTERVAL {
            self.swept_at = now;
            self.retained.sweep(now);
            for session in self.sessions.values_mut() {
                self.queued_bytes -= session.outbox.discard(|message| message.has_expired(now));
            }
        }
    }

    /// Closes every link, and takes no more.
    pub(super) fn shut_down(&mut self, reason: Reason, now: Time) {
        self.is_closing = true;
        for link in self.links.keys().copied().collect::<Vec<_>>() {
            self.close(link, Some(reason), now);
        }
        self.has_uplink_work.notify_one();
    }

    pub(super) fn has_links(&self) -> bool {
        !self.links.is_empty()
    }

    fn send(&mut self, link: LinkId, packet: Packet) -> Result<(), Reason> {
        self.links.get_mut(&link).map_or(Ok(()), |link| link.reply(packet))
    }

    fn new_id(&mut self) -> u64 {
        self.last_id = self.last_id.wrapping_add(1);
        self.last_id
    }
}
