//! Messages for clients: who gets which, and what happens when one falls behind.

use std::cmp::Reverse;
use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::BytesMut;
use rmqtt_codec::types::QoS;
use rmqtt_codec::v5::{DisconnectReasonCode as Reason, Packet, PublishAck2, PublishAck2Reason};
use sealbus::{Event, Time};

use super::publish::is_reserved;
use super::routes::{Route, Subscription};
use super::session::{Parcel, Session};
use super::{Hub, LinkId, SessionId};
use crate::STALL_LIMIT;
use crate::mqtt::message::{Message, is_clean};

const NOTICES: &str = "$SYS/sealbus/notices";
/// The weight of one session's queue.
pub(super) const MAX_SESSION_BYTES: usize = 64 << 20;
/// Past this in all queues, a session takes a message only if it holds less than `SHORT_QUEUE_BYTES`. So sessions that
/// no one reads cannot starve those that keep up.
const MAX_QUEUED_BYTES: usize = 512 << 20;
const SHORT_QUEUE_BYTES: usize = 64 << 10;
const CONGESTED_BYTES: usize = 4 << 20;

impl Hub {
    pub(in crate::mqtt) fn deliver(&mut self, event: &Event, now: Time) {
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

    /// To clients that subscribe to the gateway's notices.
    pub(in crate::mqtt) fn notify(&mut self, text: impl Display, now: Time) {
        let message = Message::new(NOTICES.into(), text.to_string().into(), QoS::AtLeastOnce, now);
        self.distribute(&Arc::new(message), self.routes.matching(NOTICES), now);
    }

    /// Whether reading on would only bring each connected subscriber nearer to a loss.
    pub(in crate::mqtt) fn is_congested(&self, now: Time) -> bool {
        if self.queued_bytes < CONGESTED_BYTES {
            return false;
        }
        let connected = self.links.values().filter_map(|link| Some((link, &self.sessions[&link.session?])));
        let moving = connected.filter(|(link, session)| {
            let has_stalled = session.outbox.bytes() > CONGESTED_BYTES && now.distance(link.served_at) >= STALL_LIMIT;
            !session.subscriptions.is_empty() && !has_stalled
        });
        let mut moving = moving.peekable();
        moving.peek().is_some() && moving.all(|(_, session)| session.outbox.bytes() > CONGESTED_BYTES)
    }

    /// A PUBACK, PUBREC or PUBCOMP. One for an unknown id is harmless, and common after a restart.
    pub(super) fn handle_answer(&mut self, link: LinkId, id: SessionId, packet: &Packet) -> Result<(), Reason> {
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
            _ => return Err(Reason::ProtocolError),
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
            // Not a notice, which could be too large in its turn.
            self.loss_warnings.warn(now, format_args!("{session} missed a message that is larger than it takes"));
        }
    }

    /// What an ended session had not got goes to another member of its shared subscription, if it came by one.
    pub(super) fn pass_on(&mut self, parcel: Parcel, now: Time) {
        if let Some(group) = parcel.group {
            let mut routes = self.routes.matching(&parcel.message.topic);
            routes.retain(|(_, subscription)| subscription.text == group);
            self.distribute(&parcel.message, routes, now);
        }
    }

    pub(super) fn enqueue(&mut self, id: SessionId, parcel: Parcel, now: Time) {
        let Some(session) = self.sessions.get_mut(&id) else { return };
        let (held, weight, is_assured) =
            (session.outbox.bytes(), parcel.message.weight(), parcel.qos != QoS::AtMostOnce);
        if (session.link.is_none() && !is_assured) || parcel.message.has_expired(now) {
            return;
        }
        if held < SHORT_QUEUE_BYTES || (held + weight <= MAX_SESSION_BYTES && self.queued_bytes < MAX_QUEUED_BYTES) {
            session.outbox.push(parcel);
            self.queued_bytes += weight;
            self.is_dirty |= session.is_persistent();
            return session.link.and_then(|link| self.links.get_mut(&link)).map_or((), |link| link.wake_up());
        }
        self.dropped += 1;
        // A client that asked for assured delivery has no other way to hear of it. Closing it for each message would
        // keep it from ever catching up.
        let to_close = session.link.filter(|_| is_assured && !std::mem::replace(&mut session.knows_of_loss, true));
        if !std::mem::replace(&mut session.is_overflowing, true) {
            let text = format!("{session} is too far behind, and is missing messages");
            self.report_loss(&text, now);
        }
        to_close.into_iter().for_each(|link| self.close(link, Some(Reason::QuotaExceeded), now));
    }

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
        let mut shared: Vec<Route> = routes.extract_if(.., |(_, subscription)| subscription.is_shared()).collect();

        // Overlapping subscriptions of one session give one copy, at the best of their QoS [MQTT-3.3.4-2].
        routes.sort_unstable_by_key(|(id, subscription)| (*id, Reverse(subscription.qos)));
        for own in routes.chunk_by(|one, other| one.0 == other.0) {
            let mut parcel = Parcel::new(message.clone(), &own[0].1);
            for (_, subscription) in &own[1..] {
                parcel.subscription_ids.extend(subscription.id);
                parcel.retain |= message.retain && subscription.keeps_retain;
            }
            self.enqueue(own[0].0, parcel, now);
        }

        shared.sort_unstable_by(|one, other| one.1.text.cmp(&other.1.text));
        for group in shared.chunk_by(|one, other| one.1.text == other.1.text) {
            let readiness = |session: &Session| (session.link.is_none(), session.outbox.bytes() > CONGESTED_BYTES);
            let rank = |(id, one): &&Route| {
                (self.sessions.get(id).map_or((true, true), readiness), one.last_turn.load(Relaxed))
            };
            let Some((id, chosen)) = group.iter().min_by_key(rank) else { continue };
            let last_turn = group.iter().map(|(_, one)| one.last_turn.load(Relaxed)).max().unwrap_or(0);
            chosen.last_turn.store(last_turn + 1, Relaxed);
            self.enqueue(*id, Parcel::new(message.clone(), chosen), now);
        }
    }
}

impl Parcel {
    pub(super) fn new(message: Arc<Message>, subscription: &Subscription) -> Self {
        Self {
            qos: message.qos.min(subscription.qos),
            retain: message.retain && subscription.keeps_retain,
            subscription_ids: subscription.id.into_iter().collect(),
            group: subscription.is_shared().then(|| subscription.text.clone()),
            message,
        }
    }
}
