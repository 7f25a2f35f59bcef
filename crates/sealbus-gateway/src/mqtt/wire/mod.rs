//! MQTT packets in both versions. The rest of the gateway knows only those of version 5.
//!
//! The codec does the parsing. This adds the bounds, and the checks of the standards that it leaves out.

use bytes::{Buf, BufMut, BytesMut};
use bytestring::ByteString;
use rmqtt_codec::error::DecodeError;
use rmqtt_codec::types::{ConnectFlags, QoS};
use rmqtt_codec::v5::{ConnectAckReason, DisconnectReasonCode as DisconnectReason, Packet, ToReasonCode};
use rmqtt_codec::{v3, v5};
use sealbus_model::limits::MAX_EVENT_BYTES;
use tokio_util::codec::{Decoder, Encoder};

use super::message::is_clean;

/// The largest event, with room for its topic and properties.
pub(super) const MAX_PACKET_BYTES: usize = MAX_EVENT_BYTES + (32 << 10);
const MAX_CONNECT_BYTES: usize = 128 << 10;
const CONNECT: u8 = 0x10;
const SUBSCRIBE: u8 = 0x82;
/// The first bytes of PUBREL, SUBSCRIBE and UNSUBSCRIBE with DUP set, as version 3.1 has them when they are resent.
const RESENT: [u8; 3] = [0x6A, 0x8A, 0xAA];
const DUP: u8 = 0x08;
/// The bit of the protocol level by which a broker says that it is a bridge. It is Mosquitto's, and in no standard.
const BRIDGE: u8 = 0x80;

/// The version of MQTT that a connection speaks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Version {
    /// 3.1, which differs from 3.1.1 here only in the packets that may have DUP set.
    ThreeOne,
    /// 3.1.1.
    Three,
    Five,
}

/// A connection's first packet.
#[derive(Debug, PartialEq)]
pub(crate) struct Greeting {
    pub(crate) version: Version,
    pub(crate) connect: Box<v5::Connect>,
    /// Whether its protocol level says that it is a bridge.
    pub(crate) has_bridge_level: bool,
}

/// The reason why a connection's first packet is refused.
#[derive(Debug, PartialEq)]
pub(super) enum BadConnect {
    NotMqtt,
    Refused(Version, ConnectAckReason),
}

/// Takes the first packet of a connection from `input`, once it is whole.
pub(super) fn take_connect(input: &mut BytesMut) -> Result<Option<Greeting>, BadConnect> {
    if input.first().is_some_and(|first| *first != CONNECT) {
        return Err(BadConnect::NotMqtt);
    }
    let Some((start, size)) = measure(input).map_err(|_| BadConnect::NotMqtt)? else { return Ok(None) };
    if input.len() < size.min(start + 10) {
        return Ok(None);
    }
    let (version, flags_at) = match input[start..size.min(input.len())] {
        [0, 4, b'M', b'Q', b'T', b'T', 5 | 0x85, _, ..] => (Version::Five, 7),
        [0, 4, b'M', b'Q', b'T', b'T', 4 | 0x84, _, ..] => (Version::Three, 7),
        [0, 6, b'M', b'Q', b'I', b's', b'd', b'p', 3 | 0x83, _, ..] => (Version::ThreeOne, 9),
        [0, 4, b'M', b'Q', b'T', b'T', _, _, ..] => {
            return Err(BadConnect::Refused(Version::Three, ConnectAckReason::UnsupportedProtocolVersion));
        }
        _ => return Err(BadConnect::NotMqtt),
    };
    if size > MAX_CONNECT_BYTES {
        return Err(BadConnect::Refused(version, ConnectAckReason::PacketTooLarge));
    }
    if input.len() < size {
        return Ok(None);
    }
    let body = &mut input.split_to(size)[start..];
    let has_bridge_level = body[flags_at - 1] & BRIDGE != 0;
    body[flags_at - 1] &= !BRIDGE;
    let connect = version.decode_connect(body, flags_at).map_err(|reason| BadConnect::Refused(version, reason))?;
    Ok(Some(Greeting { version, connect, has_bridge_level }))
}

impl Version {
    /// Takes the next packet from `input`, once it is whole. An error ends the connection.
    pub(super) fn take_packet(self, input: &mut BytesMut) -> Result<Option<Packet>, DisconnectReason> {
        let Some((start, size)) = measure(input)? else { return Ok(None) };
        if size > MAX_PACKET_BYTES {
            return Err(DisconnectReason::PacketTooLarge);
        }
        if input.len() < size {
            return Ok(None);
        }
        if self == Self::ThreeOne && RESENT.contains(&input[0]) {
            input[0] &= !DUP;
        }
        let (first, body) = (input[0], &input[start..size]);
        let is_sound = match (self, first) {
            (_, 0xC0) | (Self::ThreeOne | Self::Three, 0xE0) => body.is_empty(),
            (Self::ThreeOne | Self::Three, SUBSCRIBE) => has_plain_options(body),
            // DUP with QoS 0.
            _ => first & !1 != 0x38,
        };
        let packet = self.decode(input).map_err(|error| match error {
            DecodeError::Utf8Error | DecodeError::UnsupportedPacketType => DisconnectReason::MalformedPacket,
            DecodeError::InvalidTopicFilter => DisconnectReason::ProtocolError,
            other => other.to_reason_code(),
        })?;
        Some(packet)
            .filter(|packet| is_sound && !has_bad_text(packet))
            .map(Some)
            .ok_or(DisconnectReason::MalformedPacket)
    }

    /// Encodes a packet. Nothing is written for one that version 3 has no form for, such as a server's DISCONNECT.
    pub(super) fn write(self, packet: Packet, out: &mut BytesMut) {
        let written = match self {
            Self::Five => v5::Codec::default().encode(packet, out),
            Self::ThreeOne | Self::Three => {
                downgrade(packet).map_or(Ok(()), |packet| v3::Codec::default().encode(packet, out))
            }
        };
        written.expect("the gateway's own packets are within MQTT's limits");
    }

    fn decode(self, whole: &mut BytesMut) -> Result<Packet, DecodeError> {
        let packet = match self {
            Self::Five => v5::Codec::default().decode(whole)?.map(|(packet, _)| packet),
            Self::ThreeOne | Self::Three => v3::Codec::default().decode(whole)?.map(|(packet, _)| upgrade(packet)),
        };
        packet.ok_or(DecodeError::InvalidLength)
    }

    fn decode_connect(self, body: &mut [u8], flags_at: usize) -> Result<Box<v5::Connect>, ConnectAckReason> {
        let decode = |body: &[u8]| {
            let mut whole = BytesMut::with_capacity(body.len() + 4);
            whole.put_slice(&[
                CONNECT,
                body.len() as u8 | 0x80,
                (body.len() >> 7) as u8 | 0x80,
                (body.len() >> 14) as u8,
            ]);
            whole.put_slice(body);
            self.decode(&mut whole)
        };
        let flags = ConnectFlags::from_bits_retain(body[flags_at]);
        let packet = match decode(body) {
            Err(DecodeError::InvalidClientId) if self != Self::Five => Err(ConnectAckReason::ClientIdentifierNotValid)?,
            // Version 5 allows an empty client id without a clean start, and a new id has no session anyway.
            Err(DecodeError::InvalidClientId) => {
                body[flags_at] |= ConnectFlags::CLEAN_START.bits();
                decode(body)
            }
            decoded => decoded,
        };
        let has_trailing_bytes = decode(&body[..body.len() - 1]).is_ok();
        let lacks = |needed, by| flags.intersects(by) && !flags.contains(needed);
        let has_bad_flags = lacks(ConnectFlags::WILL, ConnectFlags::WILL_QOS | ConnectFlags::WILL_RETAIN)
            || (self != Self::Five && lacks(ConnectFlags::USERNAME, ConnectFlags::PASSWORD));
        match packet.ok().filter(|packet| !has_bad_text(packet) && !has_trailing_bytes && !has_bad_flags) {
            Some(Packet::Connect(connect)) => Ok(connect),
            _ => Err(ConnectAckReason::MalformedPacket),
        }
    }
}

/// Where the packet's body starts, and its whole size. `None` until its fixed header has come.
fn measure(input: &[u8]) -> Result<Option<(usize, usize)>, DisconnectReason> {
    let mut length = 0;
    for (index, byte) in input.iter().skip(1).take(4).enumerate() {
        length |= usize::from(byte & 0x7F) << (7 * index);
        if byte & 0x80 == 0 {
            return Ok(Some((index + 2, index + 2 + length)));
        }
    }
    if input.len() < 5 { Ok(None) } else { Err(DisconnectReason::MalformedPacket) }
}

/// Whether a version 3 SUBSCRIBE leaves the reserved bits above each QoS clear (3.1.1, [MQTT-3.8.3-4]).
fn has_plain_options(body: &[u8]) -> bool {
    let mut rest = body.get(2..).unwrap_or_default();
    while let Ok(length) = rest.try_get_u16() {
        if rest.split_off(..=usize::from(length)).is_none_or(|entry| entry.last() > Some(&2)) {
            return false;
        }
    }
    true
}

fn has_bad_text(packet: &Packet) -> bool {
    fn any<'a>(strings: impl IntoIterator<Item = &'a ByteString>, pairs: &'a v5::UserProperties) -> bool {
        strings.into_iter().chain(pairs.iter().flat_map(|(name, value)| [name, value])).any(|text| !is_clean(text))
    }
    match packet {
        Packet::Connect(connect) => {
            any(connect.username.iter().chain([&connect.client_id]), &connect.user_properties)
                || connect.last_will.as_ref().is_some_and(|will| {
                    any(
                        will.content_type.iter().chain(&will.response_topic).chain([&will.topic]),
                        &will.user_properties,
                    )
                })
        }
        Packet::Publish(publish) => {
            !is_clean(&publish.topic)
                || (publish.properties.as_ref())
                    .is_some_and(|all| any(all.content_type.iter().chain(&all.response_topic), &all.user_properties))
        }
        Packet::Subscribe(subscribe) => {
            any(subscribe.topic_filters.iter().map(|one| &one.0), &subscribe.user_properties)
        }
        Packet::Unsubscribe(unsubscribe) => any(&unsubscribe.topic_filters, &unsubscribe.user_properties),
        _ => false,
    }
}

/// A version 3 packet as version 5 would have it.
fn upgrade(packet: v3::Packet) -> Packet {
    let ack = |packet_id| v5::PublishAck { packet_id, ..Default::default() };
    let second_ack = |packet_id| v5::PublishAck2 { packet_id, ..Default::default() };
    match packet {
        v3::Packet::Connect(connect) => Packet::from(v5::Connect {
            clean_start: connect.clean_session,
            session_expiry_interval_secs: if connect.clean_session { 0 } else { u32::MAX },
            keep_alive: connect.keep_alive,
            last_will: connect.last_will.map(|v3::LastWill { qos, retain, topic, message }| v5::LastWill {
                qos,
                retain,
                topic,
                message,
                will_delay_interval_sec: None,
                correlation_data: None,
                message_expiry_interval: None,
                content_type: None,
                user_properties: Vec::new(),
                is_utf8_payload: None,
                response_topic: None,
            }),
            client_id: connect.client_id,
            username: connect.username,
            password: connect.password,
            ..Default::default()
        }),
        v3::Packet::Publish(publish) => Packet::Publish(publish),
        v3::Packet::PublishAck { packet_id } => Packet::PublishAck(ack(packet_id)),
        v3::Packet::PublishReceived { packet_id } => Packet::PublishReceived(ack(packet_id)),
        v3::Packet::PublishRelease { packet_id } => Packet::PublishRelease(second_ack(packet_id)),
        v3::Packet::PublishComplete { packet_id } => Packet::PublishComplete(second_ack(packet_id)),
        v3::Packet::Subscribe { packet_id, topic_filters } => {
            let with_options = |(filter, qos)| (filter, v5::SubscriptionOptions { qos, ..Default::default() });
            let topic_filters = topic_filters.into_iter().map(with_options).collect();
            Packet::Subscribe(v5::Subscribe { packet_id, id: None, user_properties: Vec::new(), topic_filters })
        }
        v3::Packet::Unsubscribe { packet_id, topic_filters } => {
            Packet::Unsubscribe(v5::Unsubscribe { packet_id, user_properties: Vec::new(), topic_filters })
        }
        v3::Packet::PingRequest => Packet::PingRequest,
        v3::Packet::Disconnect => Packet::Disconnect(v5::Disconnect::default()),
        // Only a server may send the other packets, so one of them stands for all, and the hub refuses it.
        _ => Packet::PingResponse,
    }
}

/// A version 5 packet as version 3 has it, or `None` if it has no such form.
fn downgrade(packet: Packet) -> Option<v3::Packet> {
    use v3::ConnectAckReason as Old;
    Some(match packet {
        Packet::ConnectAck(ack) => v3::Packet::ConnectAck(v3::ConnectAck {
            session_present: ack.session_present,
            return_code: match ack.reason_code {
                ConnectAckReason::Success => Old::ConnectionAccepted,
                ConnectAckReason::UnsupportedProtocolVersion => Old::UnacceptableProtocolVersion,
                ConnectAckReason::ClientIdentifierNotValid => Old::IdentifierRejected,
                ConnectAckReason::ServerUnavailable | ConnectAckReason::QuotaExceeded => Old::ServiceUnavailable,
                ConnectAckReason::BadUserNameOrPassword => Old::BadUserNameOrPassword,
                ConnectAckReason::NotAuthorized => Old::NotAuthorized,
                _ => return None,
            },
        }),
        Packet::Publish(publish) => v3::Packet::Publish(publish),
        Packet::PublishAck(ack) => v3::Packet::PublishAck { packet_id: ack.packet_id },
        Packet::PublishReceived(ack) => v3::Packet::PublishReceived { packet_id: ack.packet_id },
        Packet::PublishRelease(ack) => v3::Packet::PublishRelease { packet_id: ack.packet_id },
        Packet::PublishComplete(ack) => v3::Packet::PublishComplete { packet_id: ack.packet_id },
        Packet::SubscribeAck(ack) => {
            let granted = |reason: &v5::SubscribeAckReason| QoS::try_from(u8::from(*reason));
            let code =
                |reason| granted(reason).map_or(v3::SubscribeReturnCode::Failure, v3::SubscribeReturnCode::Success);
            v3::Packet::SubscribeAck { packet_id: ack.packet_id, status: ack.status.iter().map(code).collect() }
        }
        Packet::UnsubscribeAck(ack) => v3::Packet::UnsubscribeAck { packet_id: ack.packet_id },
        Packet::PingResponse => v3::Packet::PingResponse,
        _ => return None,
    })
}

#[cfg(test)]
mod tests;
