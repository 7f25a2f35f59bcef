//! Messages from clients (5.0, 3.3 to 3.7). None is acknowledged before Sealbus has it.

use std::num::NonZeroU16;

use rmqtt_codec::types::{Publish, QoS};
use rmqtt_codec::v5::{
    DisconnectReasonCode as DisconnectReason, Packet, PublishAck, PublishAck2, PublishAck2Reason, PublishAckReason,
};
use sealbus::Time;

use super::bridge::is_state_topic;
use super::ids::{LinkId, SessionId};
use super::outgoing::{AckTarget, UplinkMessage};
use super::state::Hub;
use crate::mqtt::message::{Message, is_topic_name};
use crate::mqtt::wire::Version;

/// The weight of a refusal or a repeat in the uplink's queue.
const REFUSAL_BYTES: usize = 128;

impl Hub {
    /// Tells a client what became of its message. Messages must be confirmed in the order in which they were queued.
    pub(crate) fn confirm(&mut self, ack_target: AckTarget, mut verdict: PublishAckReason, now: Time) {
        let AckTarget { link, session, qos, packet_id, is_repeat } = ack_target;
        self.unconfirmed -= usize::from(ack_target.awaits_success());
        let Some(session) = self.sessions.get_mut(&session) else { return };
        if let Some(id) = packet_id {
            self.is_dirty |= qos == QoS::ExactlyOnce && session.is_persistent();
            let is_taken =
                if session.is_bridge { session.recent.contains(id) } else { session.unreleased.contains(&id) };
            if is_repeat && !is_taken {
                verdict = PublishAckReason::UnspecifiedError;
            } else if verdict != PublishAckReason::Success {
                session.unreleased.remove(&id);
                session.recent.remove(id);
            }
        }
        let Some(version) = self.links.get(&link).filter(|link| link.session.is_some()).map(|link| link.version) else {
            return;
        };
        let mut can_answer = verdict == PublishAckReason::Success || (version == Version::Five && packet_id.is_some());
        // A bridge that is closed sends the message again, ahead of all its site's others. That helps only if the
        // refusal may pass.
        if session.is_bridge && verdict != PublishAckReason::Success {
            can_answer = self.may_publish && verdict != PublishAckReason::UnspecifiedError;
            if can_answer {
                let text = format!("dropped a message from the bridge {session}, since it was refused");
                self.report_loss(&text, now);
            }
        }
        let outcome = match packet_id {
            None if can_answer => Ok(()),
            Some(packet_id) if can_answer => {
                let ack = PublishAck { packet_id, reason_code: verdict, ..Default::default() };
                self.send(
                    link,
                    if qos == QoS::AtLeastOnce { Packet::PublishAck(ack) } else { Packet::PublishReceived(ack) },
                )
            }
            // With no acknowledgement that can carry a refusal, the link is closed. Each refusal's code is also a
            // reason for disconnecting.
            _ => Err(DisconnectReason::try_from(u8::from(verdict)).unwrap_or(DisconnectReason::UnspecifiedError)),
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
    ) -> Result<(), DisconnectReason> {
        let properties = publish.properties.as_ref();
        if properties.is_some_and(|all| {
            !all.subscription_ids.is_empty() || !all.response_topic.as_deref().is_none_or(is_topic_name)
        }) {
            return Err(DisconnectReason::ProtocolError);
        }
        let alias = properties.and_then(|all| all.topic_alias);
        publish.topic =
            self.links.get_mut(&link).ok_or(DisconnectReason::UnspecifiedError)?.resolve(publish.topic, alias)?;

        let (qos, packet_id) = (publish.qos, publish.packet_id);
        if self.is_settling && qos != QoS::AtMostOnce {
            return Ok(());
        }
        self.unconfirmed += usize::from(qos != QoS::AtMostOnce);
        let session = self.session(id);
        if session.is_bridge && is_state_topic(&publish.topic) {
            let ack_target = AckTarget { link, session: id, qos, packet_id, is_repeat: false };
            self.push_uplink(UplinkMessage { event: Ok(None), ack_target: Some(ack_target) }, REFUSAL_BYTES);
            return Ok(());
        }
        let is_repeat = packet_id.is_some_and(|id| {
            let is_unreleased = qos == QoS::ExactlyOnce && !session.unreleased.insert(id);
            // Mosquitto may send a message again that it has released, and one that has lost its state reuses ids.
            if session.is_bridge {
                !session.recent.insert(id, &publish, publish.dup || is_unreleased)
            } else {
                is_unreleased
            }
        });
        let mut message = Message::from_publish(publish, now);
        message.origin = session.has_no_local.then_some(id);
        let event = if is_repeat { Ok(None) } else { self.admit(id, &message, now).map(Some) };
        let weight = if matches!(event, Ok(Some(_))) { message.weight() } else { REFUSAL_BYTES };
        let ack_target = AckTarget { link, session: id, qos, packet_id, is_repeat };
        self.push_uplink(UplinkMessage { event, ack_target: Some(ack_target) }, weight);
        Ok(())
    }

    pub(super) fn handle_release(
        &mut self,
        link: LinkId,
        id: SessionId,
        packet_id: NonZeroU16,
    ) -> Result<(), DisconnectReason> {
        let reason_code = match self.session(id).unreleased.remove(&packet_id) {
            true => PublishAck2Reason::Success,
            false => PublishAck2Reason::PacketIdNotFound,
        };
        self.send(link, Packet::PublishComplete(PublishAck2 { packet_id, reason_code, ..Default::default() }))
    }
}
