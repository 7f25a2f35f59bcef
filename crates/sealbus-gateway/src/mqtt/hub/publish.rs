//! Messages from clients (5.0, 3.3 to 3.7). None is acknowledged before Sealbus has it.

use std::num::NonZeroU16;

use rmqtt_codec::types::{Publish, QoS};
use rmqtt_codec::v5::{
    DisconnectReasonCode as Reason, Packet, PublishAck, PublishAck2, PublishAck2Reason, PublishAckReason as Verdict,
};
use sealbus::{Event, EventError, Time};

use super::{Hub, LinkId, SessionId};
use crate::mqtt::message::{Message, is_topic_name};
use crate::mqtt::wire::Version;

/// Messages that wait for the publisher. Past it, clients that publish are not read.
const MAX_UPLINK_BYTES: usize = 4 << 20;
const REFUSAL_BYTES: usize = 128;

/// Refusals and repeats queue with the rest, because answers must keep their order [MQTT-4.6.0-2].
pub(in crate::mqtt) struct Outgoing {
    /// `None` for a repeat of a QoS 2 message.
    pub(in crate::mqtt) event: Result<Option<Event>, Verdict>,
    /// `None` for a will.
    pub(in crate::mqtt) receipt: Option<Receipt>,
}

/// Whom to tell what became of a message.
#[derive(Clone, Copy)]
pub(in crate::mqtt) struct Receipt {
    link: LinkId,
    session: SessionId,
    qos: QoS,
    packet_id: Option<NonZeroU16>,
    is_repeat: bool,
}

impl Receipt {
    pub(in crate::mqtt) fn awaits_success(&self) -> bool {
        self.qos != QoS::AtMostOnce
    }
}

/// Topics that only the gateway itself may speak on.
pub(super) fn is_reserved(topic: &str) -> bool {
    matches!(topic.split('/').next(), Some("$SYS" | "$share"))
}

impl Hub {
    pub(in crate::mqtt) fn is_uplink_full(&self) -> bool {
        self.uplink_bytes >= MAX_UPLINK_BYTES
    }

    /// `None` once the hub is shut down and nothing is left.
    pub(in crate::mqtt) fn take_uplink(&mut self) -> Option<Vec<Outgoing>> {
        self.uplink_bytes = 0;
        Some(std::mem::take(&mut self.uplink)).filter(|all| !all.is_empty() || !self.is_closing)
    }

    /// Receipts come back in the order in which they were given out.
    pub(in crate::mqtt) fn confirm(&mut self, receipt: Receipt, mut verdict: Verdict, now: Time) {
        let Receipt { link, session, qos, packet_id, is_repeat } = receipt;
        if let (Some(session), Some(id), QoS::ExactlyOnce) = (self.sessions.get_mut(&session), packet_id, qos) {
            self.is_dirty |= session.is_persistent();
            if is_repeat && !session.unreleased.contains(&id) {
                verdict = Verdict::UnspecifiedError;
            } else if verdict != Verdict::Success {
                session.unreleased.remove(&id);
            }
        }
        let Some(version) = self.links.get(&link).filter(|link| link.session.is_some()).map(|link| link.version) else {
            return;
        };
        let outcome = match packet_id {
            Some(packet_id) if verdict == Verdict::Success || version == Version::Five => {
                let ack = PublishAck { packet_id, reason_code: verdict, ..Default::default() };
                self.send(
                    link,
                    if qos == QoS::AtLeastOnce { Packet::PublishAck(ack) } else { Packet::PublishReceived(ack) },
                )
            }
            // Closing is the only other way to say no. Each refusal has a namesake among the reasons for it.
            _ => Err(Reason::try_from(u8::from(verdict)).unwrap_or(Reason::UnspecifiedError)),
        };
        if let Err(reason) = outcome {
            self.close(link, Some(reason), now);
        }
    }

    pub(super) fn handle_publish(
        &mut self,
        link: LinkId,
        id: SessionId,
        mut publish: Publish,
        now: Time,
    ) -> Result<(), Reason> {
        let properties = publish.properties.as_ref();
        if properties.is_some_and(|all| {
            !all.subscription_ids.is_empty() || !all.response_topic.as_deref().is_none_or(is_topic_name)
        }) {
            return Err(Reason::ProtocolError);
        }
        let alias = properties.and_then(|all| all.topic_alias);
        publish.topic = self.links.get_mut(&link).ok_or(Reason::UnspecifiedError)?.resolve(publish.topic, alias)?;

        let (qos, packet_id, session) = (publish.qos, publish.packet_id, self.session(id));
        let is_repeat = qos == QoS::ExactlyOnce && packet_id.is_some_and(|id| !session.unreleased.insert(id));
        let mut message = Message::from_publish(publish, now);
        message.origin = session.has_no_local.then_some(id);
        let event = if is_repeat { Ok(None) } else { self.admit(id, &message, now).map(Some) };
        let weight = if matches!(event, Ok(Some(_))) { message.weight() } else { REFUSAL_BYTES };
        let receipt = Receipt { link, session: id, qos, packet_id, is_repeat };
        self.send_up(Outgoing { event, receipt: Some(receipt) }, weight);
        Ok(())
    }

    pub(super) fn handle_release(&mut self, link: LinkId, id: SessionId, packet_id: NonZeroU16) -> Result<(), Reason> {
        let reason_code = match self.session(id).unreleased.remove(&packet_id) {
            true => PublishAck2Reason::Success,
            false => PublishAck2Reason::PacketIdNotFound,
        };
        self.send(link, Packet::PublishComplete(PublishAck2 { packet_id, reason_code, ..Default::default() }))
    }

    pub(super) fn publish_will(&mut self, id: SessionId, now: Time) {
        let Some(mut will) = self.session(id).will.take() else { return };
        (will.message.time, self.is_dirty) = (now, true);
        let event = self.admit(id, &will.message, now).map(Some);
        self.send_up(Outgoing { event, receipt: None }, will.message.weight());
    }

    fn admit(&self, id: SessionId, message: &Message, now: Time) -> Result<Event, Verdict> {
        let session = &self.sessions[&id];
        let (verdict, cause) = match message.to_event() {
            _ if is_reserved(&message.topic) => (Verdict::NotAuthorized, "its topic is the gateway's own".into()),
            _ if !session.user.may_publish(&message.topic) => {
                (Verdict::NotAuthorized, "the users file does not give it that topic".into())
            }
            Ok(event) => return Ok(event),
            Err(error @ EventError::BadTopic) => (Verdict::TopicNameInvalid, error.to_string()),
            Err(error) => (Verdict::QuotaExceeded, error.to_string()),
        };
        self.warnings.warn(now, format_args!("refused a message from {session}: {cause}"));
        Err(verdict)
    }

    fn send_up(&mut self, outgoing: Outgoing, weight: usize) {
        if self.uplink.is_empty() {
            self.has_uplink_work.notify_one();
        }
        self.uplink.push(outgoing);
        self.uplink_bytes += weight;
    }
}
