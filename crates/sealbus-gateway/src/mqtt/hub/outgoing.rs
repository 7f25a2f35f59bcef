//! A client's message on its way to the stream.

use std::num::NonZeroU16;

use rmqtt_codec::types::QoS;
use rmqtt_codec::v5::PublishAckReason;
use sealbus::Event;

use super::ids::{LinkId, SessionId};

/// A client's message in the uplink's queue. Refusals and repeats queue with the rest, because acknowledgements must
/// keep their order [MQTT-4.6.0-2].
pub(crate) struct UplinkMessage {
    /// The event to publish, or the reason for refusing it. `Ok(None)` for a repeat, and for a bridge's state.
    pub(crate) event: Result<Option<Event>, PublishAckReason>,
    /// Where the outcome goes, or `None` for a will.
    pub(crate) ack_target: Option<AckTarget>,
}

/// The link, session and packet that a message's acknowledgement or refusal is for.
#[derive(Clone, Copy)]
pub(crate) struct AckTarget {
    pub(super) link: LinkId,
    pub(super) session: SessionId,
    pub(super) qos: QoS,
    pub(super) packet_id: Option<NonZeroU16>,
    pub(super) is_repeat: bool,
}

impl AckTarget {
    /// Whether the client is told of success too, and not only of refusal.
    pub(crate) fn awaits_success(&self) -> bool {
        self.qos != QoS::AtMostOnce
    }
}
