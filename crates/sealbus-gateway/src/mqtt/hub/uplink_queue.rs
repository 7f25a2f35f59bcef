//! The queue of clients' messages and wills that wait for the uplink to publish them.

use rmqtt_codec::v5::PublishAckReason;
use sealbus::{Event, EventError, Time};

use super::ids::SessionId;
use super::outgoing::UplinkMessage;
use super::state::Hub;
use crate::mqtt::message::{Message, is_reserved};

/// The weight of messages that may wait for the publisher. Past it, clients that publish are not read.
const MAX_UPLINK_BYTES: usize = 4 << 20;

impl Hub {
    pub(crate) fn is_uplink_full(&self) -> bool {
        self.uplink_bytes >= MAX_UPLINK_BYTES
    }

    /// Empties the queue. Returns `None` once the hub is shut down and nothing is left.
    pub(crate) fn take_uplink(&mut self) -> Option<Vec<UplinkMessage>> {
        self.uplink_bytes = 0;
        Some(std::mem::take(&mut self.uplink)).filter(|all| !all.is_empty() || !self.is_closing)
    }

    pub(super) fn publish_will(&mut self, id: SessionId, now: Time) {
        let Some(mut will) = self.sessions.get_mut(&id).and_then(|session| session.will.take()) else { return };
        (will.message.time, self.is_dirty) = (now, true);
        let event = self.admit(id, &will.message, now).map(Some);
        self.push_uplink(UplinkMessage { event, ack_target: None }, will.message.weight());
    }

    /// Checks that the session may publish the message, and makes its event.
    pub(super) fn admit(&self, id: SessionId, message: &Message, now: Time) -> Result<Event, PublishAckReason> {
        let session = &self.sessions[&id];
        let (verdict, cause) = match message.to_event() {
            _ if is_reserved(&message.topic) => {
                (PublishAckReason::NotAuthorized, "its topic is the gateway's own".into())
            }
            Ok(event) => match session.user.check_publish(&event) {
                Ok(()) => return Ok(event),
                Err(cause) => (PublishAckReason::NotAuthorized, format!("{cause} (on {:?})", message.topic)),
            },
            Err(error @ EventError::BadTopic) => (PublishAckReason::TopicNameInvalid, error.to_string()),
            Err(error) => (PublishAckReason::QuotaExceeded, error.to_string()),
        };
        self.warnings.warn(now, format_args!("refused a message from {session}: {cause}"));
        Err(verdict)
    }

    pub(super) fn push_uplink(&mut self, message: UplinkMessage, weight: usize) {
        if self.uplink.is_empty() {
            self.has_uplink_work.notify_one();
        }
        self.uplink.push(message);
        self.uplink_bytes += weight;
    }
}
