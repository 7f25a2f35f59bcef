//! The hub's record of one network connection.

use std::collections::HashMap;
use std::num::{NonZeroU16, NonZeroU32};
use std::sync::Arc;

use bytes::BytesMut;
use bytestring::ByteString;
use rmqtt_codec::v5::{Connect, Disconnect, DisconnectReasonCode as DisconnectReason, Packet};
use sealbus_model::Time;
use sealbus_model::limits::MAX_TOPIC_BYTES;
use tokio::sync::Notify;

use super::ids::SessionId;
use crate::mqtt::wire::Version;

pub(super) const MAX_TOPIC_ALIASES: u16 = 64;
/// Messages of QoS 1 and 2 that a client is sent before it answers, unless it asks for fewer.
const MAX_IN_FLIGHT: u16 = 256;
/// The bytes of replies that may wait for a client which does not read.
const MAX_REPLY_BYTES: usize = 1 << 20;

/// One client's connection, with the limits that it asked for and the replies that wait for it.
pub(super) struct Link {
    /// The link's session, or `None` once it is closed, though its last replies may not have gone.
    pub(super) session: Option<SessionId>,
    pub(super) version: Version,
    /// The most messages of QoS 1 and 2 that may be in flight.
    pub(super) window: usize,
    /// The highest packet id that it is given.
    pub(super) last_id: u16,
    /// When it was last sent a message.
    pub(super) served_at: Time,
    max_packet_bytes: usize,
    replies: BytesMut,
    aliases: HashMap<NonZeroU16, ByteString>,
    wake: Arc<Notify>,
    /// Whether the writer has been woken since it last took the replies.
    is_awake: bool,
}

impl Link {
    pub(super) fn new(session: SessionId, version: Version, connect: &Connect, wake: Arc<Notify>, now: Time) -> Self {
        Self {
            session: Some(session),
            version,
            window: connect.receive_max.map_or(u16::MAX, NonZeroU16::get).min(MAX_IN_FLIGHT).into(),
            last_id: u16::MAX,
            served_at: now,
            max_packet_bytes: connect.max_packet_size.map_or(u32::MAX, NonZeroU32::get) as usize,
            replies: BytesMut::new(),
            aliases: HashMap::new(),
            wake,
            is_awake: false,
        }
    }

    /// Queues a packet ahead of any messages. Fails if too many are waiting.
    pub(super) fn reply(&mut self, packet: Packet) -> Result<(), DisconnectReason> {
        let mut replies = std::mem::take(&mut self.replies);
        self.write(packet, &mut replies);
        self.replies = replies;
        self.wake_up();
        if self.replies.len() > MAX_REPLY_BYTES { Err(DisconnectReason::QuotaExceeded) } else { Ok(()) }
    }

    /// Returns false, and writes nothing, if the packet is larger than the client takes [MQTT-3.1.2-25].
    pub(super) fn write(&self, packet: Packet, out: &mut BytesMut) -> bool {
        let before = out.len();
        self.version.write(packet, out);
        let fits = out.len() - before <= self.max_packet_bytes;
        if !fits {
            out.truncate(before);
        }
        fits
    }

    pub(super) fn take_replies(&mut self, out: &mut BytesMut) {
        self.is_awake = false;
        out.extend_from_slice(&std::mem::take(&mut self.replies));
    }

    /// Marks the link as closed, and queues a DISCONNECT if there is a reason. Returns the session that it had.
    pub(super) fn close(&mut self, reason: Option<DisconnectReason>) -> Option<SessionId> {
        let session = self.session.take()?;
        if let Some(reason_code) = reason {
            let _ = self.reply(Packet::Disconnect(Disconnect { reason_code, ..Default::default() }));
        }
        self.wake_up();
        Some(session)
    }

    pub(super) fn wake_up(&mut self) {
        if !std::mem::replace(&mut self.is_awake, true) {
            self.wake.notify_one();
        }
    }

    /// The topic that a PUBLISH means, given its topic alias (5.0, 3.3.2.3.4).
    pub(super) fn resolve(
        &mut self,
        topic: ByteString,
        alias: Option<NonZeroU16>,
    ) -> Result<ByteString, DisconnectReason> {
        match alias {
            Some(alias) if alias.get() > MAX_TOPIC_ALIASES => Err(DisconnectReason::TopicAliasInvalid),
            _ if topic.is_empty() => {
                alias.and_then(|alias| self.aliases.get(&alias)).cloned().ok_or(DisconnectReason::ProtocolError)
            }
            _ if topic.contains(['+', '#']) => Err(DisconnectReason::TopicNameInvalid),
            Some(_) if topic.len() > MAX_TOPIC_BYTES => Err(DisconnectReason::TopicNameInvalid),
            Some(alias) => {
                self.aliases.insert(alias, ByteString::from(&*topic));
                Ok(topic)
            }
            None => Ok(topic),
        }
    }
}
