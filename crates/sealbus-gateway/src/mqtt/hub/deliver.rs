//! Delivering messages to sessions, and closing links and sessions.
//!
//! The two are one job because each causes the other: a full queue closes its link, and a session that ends passes its
//! messages to other members of its shared subscriptions.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::BytesMut;
use rmqtt_codec::types::QoS;
use rmqtt_codec::v5::{DisconnectReasonCode as DisconnectReason, Packet, PublishAck2, PublishAck2Reason};
use sealbus::{Event, Time};

use super::ids::{LinkId, SessionId};
use super::outbox::{MAX_SESSION_BYTES, QueuedMessage};
use super::routes::Route;
use super::session::Session;
use super::state::Hub;
use crate::mqtt::message::{Message, is_clean, is_reserved};
use crate::timeouts::STALL_TIMEOUT;

const NOTICES: &str = "$SYS/sealbus/notices";
/// The weight of all queues past which a session takes a message only if it holds less than `SHORT_QUEUE_BYTES`. That
/// keeps sessions which no one reads from starving those that keep up.
const MAX_QUEUED_BYTES: usize = 512 << 20;
const SHORT_QUEUE_BYTES: usize = 64 << 10;
/// The weight of a queue past which its client counts as behind.
const CONGESTED_BYTES: usize = 4 << 20;
/// How long a client that was closed for an overflow has to return, before a further one ends its session.
const RETURN_GRACE: Duration = Duration::from_secs(60);

impl Hub {
    /// Queues an event from the stream for the sessions that subscribe to its topic, and retains it if it asks.
    pub(crate) fn deliver(&mut self, event: &Event, now: Time) {
        let topic = event.topic().unwrap_or(&self.default_topic);
        if is_reserved(topic) || !is_clean(topic) {
            self.warnings.warn(now, "passed over an event whose topic is reserved, or has a control character");
            return;
        }
        let routes = self.routes.matching(topic);
        if routes.is_empty() && !Message::is_retained(event) {
            return;
        }
        let message = Arc::new(Message::from_event(event, topic, now));
        self.is_dirty |= message.retain;
        if message.retain && !self.retained.replace(&message) {
            self.report_loss("a message was not retained, because 64 MiB of others are", now);
        }
        self.distribute(&message, routes, now);
    }

    /// Sends a notice to the clients that subscribe to the gateway's notices.
    pub(crate) fn notify(&mut self, text: impl Display, now: Time) {
        let message = Message::new(NOTICES.into(), text.to_string().into(), QoS::AtLeastOnce, now);
        self.distribute(&Arc::new(message), self.routes.matching(NOTICES), now);
    }

    /// Whether every connected subscriber that has not stalled is behind, so that the gateway should pause its reading.
    pub(crate) fn is_congested(&self, now: Time) -> bool {
        if self.queued_bytes < CONGESTED_BYTES {
            return false;
        }
        let connected = self.links.values().filter_map(|link| Some((link, &self.sessions[&link.session?])));
        let moving = connected.filter(|(link, session)| {
            let has_stalled = session.outbox.bytes() > CONGESTED_BYTES && now.distance(link.served_at) >= STALL_TIMEOUT;
            !session.subscriptions.is_empty() && !has_stalled
        });
        let mut moving = moving.peekable();
        moving.peek().is_some() && moving.all(|(_, session)| session.outbox.bytes() > CONGESTED_BYTES)
    }

    /// Acts on a PUBACK, PUBREC or PUBCOMP. One for an unknown id is harmless, and common after a restart.
    pub(super) fn handle_ack(&mut self, link: LinkId, id: SessionId, packet: &Packet) -> Result<(), DisconnectReason> {
        let outbox = &mut self.session(id).outbox;
        let (freed, release) = match packet {
            Packet::PublishAck(ack) => (outbox.finish(ack.packet_id, Some(QoS::AtLeastOnce)), None),
            Packet::PublishComplete(ack) => (outbox.finish(ack.packet_id, None), None),
            Packet::PublishReceived(ack) if u8::from(ack.reason_code) >= 0x80 => {
                (outbox.finish(ack.packet_id, Some(QoS::ExactlyOnce)), None)
            }
            Packet::PublishReceived(ack) => {
                let freed = outbox.release(ack.packet_id);
                let reason_code = freed.map_or(PublishAck2Reason::PacketIdNotFound, |_| PublishAck2Reason::Success);
                (freed.unwrap_or(0), Some(PublishAck2 { packet_id: ack.packet_id, reason_code, ..Default::default() }))
            }
            _ => return Err(DisconnectReason::ProtocolError),
        };
        self.queued_bytes -= freed;
        self.is_dirty |= self.sessions[&id].is_persistent();
        self.links.entry(link).and_modify(|link| link.wake_up());
        release.map_or(Ok(()), |release| self.send(link, Packet::PublishRelease(release)))
    }

    pub(super) fn send_queued(&mut self, link: LinkId, id: SessionId, out: &mut BytesMut, now: Time) {
        let (Some(link), Some(session)) = (self.links.get_mut(&link), self.sessions.get_mut(&id)) else { return };
        let sent = session.outbox.write(link, out, now);
        self.queued_bytes -= sent.freed;
        session.is_overflowing &= session.outbox.bytes() > SHORT_QUEUE_BYTES / 2;
        session.knows_of_loss &= session.is_overflowing;
        if sent.count > 0 {
            link.served_at = now;
            self.is_dirty |= session.is_persistent();
        }
        if sent.too_large > 0 {
            self.dropped += sent.too_large;
            // This is only logged, since a notice could be too large in its turn.
            self.loss_warnings.warn(now, format_args!("{session} missed a message that is larger than it takes"));
        }
    }

    /// Gives an ended session's message to another member of the shared subscription through which it came. Returns
    /// false if there is none. That member needs no room, since the message only moves.
    fn redeliver_shared(&mut self, user: &str, queued: QueuedMessage, now: Time) -> bool {
        let Some(group) = queued.group else { return false };
        let mut routes = self.routes.matching(&queued.message.topic);
        routes.retain(|(id, subscription)| {
            let own = &self.sessions[id].user;
            subscription.text == group && own.name == user && own.may_read(&queued.message.topic)
        });
        let Some((id, chosen)) = self.take_turn(&routes) else { return false };
        let queued = QueuedMessage::new(queued.message, chosen);
        if self.sessions[id].wants(&queued, now) {
            self.push(*id, queued);
        }
        true
    }

    /// Chooses the member of a shared subscription that gets the next message.
    fn take_turn<'a>(&self, group: &'a [Route]) -> Option<&'a Route> {
        let readiness = |session: &Session| (session.link.is_none(), session.outbox.bytes() > CONGESTED_BYTES);
        let rank =
            |(id, one): &&Route| (self.sessions.get(id).map_or((true, true), readiness), one.last_turn.load(Relaxed));
        let chosen = group.iter().min_by_key(rank)?;
        let last_turn = group.iter().map(|(_, one)| one.last_turn.load(Relaxed)).max()?;
        chosen.1.last_turn.store(last_turn + 1, Relaxed);
        Some(chosen)
    }

    fn push(&mut self, id: SessionId, queued: QueuedMessage) {
        self.queued_bytes += queued.message.weight();
        self.is_dirty |= self.sessions[&id].is_persistent();
        let session = self.session(id);
        session.outbox.push(queued);
        if let Some(link) = session.link.and_then(|link| self.links.get_mut(&link)) {
            link.wake_up();
        }
    }

    /// Queues a message for one session, or records its loss if there is no room.
    pub(super) fn enqueue(&mut self, id: SessionId, queued: QueuedMessage, now: Time) {
        let Some(session) = self.sessions.get_mut(&id).filter(|session| session.wants(&queued, now)) else { return };
        let (held, needs_ack) = (session.outbox.bytes(), queued.qos != QoS::AtMostOnce);
        if held < SHORT_QUEUE_BYTES
            || (held + queued.message.weight() <= MAX_SESSION_BYTES && self.queued_bytes < MAX_QUEUED_BYTES)
        {
            return self.push(id, queued);
        }
        // A client that is away can be told only by finding no session when it returns.
        if session.link.is_none() && !(session.knows_of_loss && now.distance(session.left_at) < RETURN_GRACE) {
            let (text, user) =
                (format!("{session} was away and too far behind, so its session is ended"), session.user.clone());
            let lost = self.end_session(id, now) + u64::from(!self.redeliver_shared(&user.name, queued, now));
            self.dropped += lost;
            return self.report_loss(&text, now);
        }
        self.dropped += 1;
        // Closing is the only way to tell a client of a loss at QoS 1 or 2. It is done once, since closing for each
        // message would keep the client from ever catching up.
        let to_close = session.link.filter(|_| needs_ack && !std::mem::replace(&mut session.knows_of_loss, true));
        if !std::mem::replace(&mut session.is_overflowing, true) {
            let text = format!("{session} is too far behind, and is missing messages");
            self.report_loss(&text, now);
        }
        to_close.into_iter().for_each(|link| self.close(link, Some(DisconnectReason::QuotaExceeded), now));
    }

    /// Logs a loss and sends it as a notice, both within the rate limit.
    pub(super) fn report_loss(&mut self, text: &str, now: Time) {
        if self.loss_warnings.warn(now, text) {
            self.notify(text, now);
        }
    }

    fn distribute(&mut self, message: &Arc<Message>, mut routes: Vec<Route>, now: Time) {
        // A notice that went out since the routes were found may have ended a session.
        routes.retain(|(id, subscription)| {
            !(subscription.no_local && message.origin == Some(*id))
                && self.sessions.get(id).is_some_and(|session| session.user.may_read(&message.topic))
        });
        // A group is one user's, so that no user can take another's share.
        let mut groups = BTreeMap::<_, Vec<Route>>::new();
        for route in routes.extract_if(.., |(_, subscription)| subscription.is_shared()) {
            groups.entry((self.sessions[&route.0].user.name.clone(), route.1.text.clone())).or_default().push(route);
        }

        // Overlapping subscriptions of one session give one copy, at the best of their QoS [MQTT-3.3.4-2].
        routes.sort_unstable_by_key(|(id, subscription)| (*id, Reverse(subscription.qos)));
        for own in routes.chunk_by(|one, other| one.0 == other.0) {
            let mut queued = QueuedMessage::new(message.clone(), &own[0].1);
            for (_, subscription) in &own[1..] {
                queued.subscription_ids.extend(subscription.id);
                queued.retain |= message.retain && subscription.keeps_retain;
            }
            self.enqueue(own[0].0, queued, now);
        }

        for group in groups.values() {
            let Some((id, chosen)) = self.take_turn(group) else { continue };
            self.enqueue(*id, QueuedMessage::new(message.clone(), chosen), now);
        }
    }

    /// Closes a link, and ends its session or publishes its will if that is due. The client is told `reason`, if any.
    pub(crate) fn close(&mut self, link: LinkId, reason: Option<DisconnectReason>, now: Time) {
        if let Some(id) = self.detach(link, reason, now) {
            self.expire_session(id, now);
        }
    }

    /// Ends a session if it has expired, or else publishes its will if that is due.
    pub(super) fn expire_session(&mut self, id: SessionId, now: Time) {
        match self.sessions.get(&id) {
            Some(session) if session.has_expired(now) => _ = self.end_session(id, now),
            Some(session) if session.is_will_due(now) => self.publish_will(id, now),
            _ => {}
        }
    }

    /// Closes a link and marks its session as disconnected. Returns that session, or `None` if the link was already
    /// closed.
    pub(super) fn detach(&mut self, link: LinkId, reason: Option<DisconnectReason>, now: Time) -> Option<SessionId> {
        let closing = self.links.get_mut(&link)?;
        // After a DISCONNECT, Mosquitto drops the will that tells its site that the bridge is down.
        let is_bridge = self.sessions.get(&closing.session?).is_some_and(|session| session.is_bridge);
        let id = closing.close(reason.filter(|_| !is_bridge))?;
        if let Some(reason) = reason.filter(|_| !self.is_closing) {
            let code = u8::from(reason);
            self.warnings.warn(now, format_args!("closed {}: {reason:?} ({code:#04x})", self.sessions[&id]));
        }
        let session = self.session(id);
        (session.link, session.left_at) = (None, now);
        session.knows_of_loss &= reason == Some(DisconnectReason::QuotaExceeded);
        self.is_dirty |= self.sessions[&id].needs_saving();
        Some(id)
    }

    /// Ends a session, and returns how many of its messages no other has taken.
    pub(super) fn end_session(&mut self, id: SessionId, now: Time) -> u64 {
        self.publish_will(id, now);
        let Some(session) = self.sessions.remove(&id) else { return 0 };
        self.is_dirty |= session.is_persistent();
        self.by_name.get_mut(&session.user.name).and_then(|all| all.remove(&session.client_id));
        session.subscriptions.values().for_each(|subscription| self.routes.remove(id, subscription));
        self.queued_bytes -= session.outbox.bytes();
        session
            .outbox
            .into_undelivered()
            .map(|queued| u64::from(!self.redeliver_shared(&session.user.name, queued, now)))
            .sum()
    }
}
