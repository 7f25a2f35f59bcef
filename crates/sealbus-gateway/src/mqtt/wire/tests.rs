//! Tests of decoding and encoding, with malformed and damaged packets.

use rmqtt_codec::types::Publish;

use super::*;

fn packet(first: u8, body: &[u8]) -> BytesMut {
    [first, body.len() as u8].iter().chain(body).collect()
}

#[test]
fn a_first_packet_is_refused_with_the_standards_code() {
    let refused = |version, reason| Err(BadConnect::Refused(version, reason));
    let malformed = |version| refused(version, ConnectAckReason::MalformedPacket);
    for (body, expected) in [
        (&b"\0\x04MQTT\x04\x02\0\0\0\x01a"[..], Ok(Version::Three)),
        (b"\0\x06MQIsdp\x03\x02\0\0\0\x01a", Ok(Version::ThreeOne)),
        (b"\0\x06MQIsdp\x83\x02\0\0\0\x01a", Ok(Version::ThreeOne)),
        (b"\0\x04MQTT\x84\x02\0\0\0\x01a", Ok(Version::Three)),
        (b"\0\x04MQTT\x05\0\0\0\0\0\0", Ok(Version::Five)),
        (b"\0\x04MQTT\x04\0\0\0\0\0", refused(Version::Three, ConnectAckReason::ClientIdentifierNotValid)),
        (b"\0\x04MQTT\x06\x02\0\0\0\0", refused(Version::Three, ConnectAckReason::UnsupportedProtocolVersion)),
        // The reserved flag, a will's QoS without a will, a password without a name, a byte too many, and a NUL.
        (b"\0\x04MQTT\x05\x03\0\0\0\0\x01a", malformed(Version::Five)),
        (b"\0\x04MQTT\x05\x0A\0\0\0\0\x01a", malformed(Version::Five)),
        (b"\0\x04MQTT\x04\x42\0\0\0\x01a\0\x01p", malformed(Version::Three)),
        (b"\0\x04MQTT\x04\x02\0\0\0\x01ab", malformed(Version::Three)),
        (b"\0\x04MQTT\x04\x02\0\0\0\x01\0", malformed(Version::Three)),
        (b"\0\x04HTTP\x04\x02\0\0\0\x01a", Err(BadConnect::NotMqtt)),
    ] {
        let whole = packet(CONNECT, body);
        assert_eq!(take_connect(&mut whole.clone()).map(|first| first.unwrap().version), expected, "{body:?}");
        assert!(expected.is_err() || (0..whole.len()).all(|cut| take_connect(&mut whole[..cut].into()) == Ok(None)));
    }
}

#[test]
fn malformed_packets_are_refused_in_both_versions() {
    for (version, properties) in [(Version::Three, &[][..]), (Version::Five, &[0])] {
        let with = |first, start: &[u8], end: &[u8]| packet(first, &[start, properties, end].concat());
        assert!(version.take_packet(&mut with(SUBSCRIBE, b"\0\x01", b"\0\x01t\x02")).unwrap().is_some());
        for (mut bytes, what) in [
            (with(0x36, b"\0\x01t\0\x01", b""), "QoS 3"),
            (with(0x38, b"\0\x01t", b""), "DUP with QoS 0"),
            (with(0x32, b"\0\x01t\0\0", b""), "packet id 0"),
            (with(0x30, b"\0\x01\xFF", b""), "not UTF-8"),
            (with(0x30, b"\0\x01\0", b""), "NUL"),
            (with(0x30, b"\0\x09t", b""), "a string past the end"),
            (with(0x80, b"\0\x01", b"\0\x01t\0"), "wrong flags"),
            (with(SUBSCRIBE, b"\0\x01", b"\0\x01t\x40"), "reserved options"),
            (with(SUBSCRIBE, b"\0\x01", b""), "no filter"),
            (with(0xA2, b"\0\x01", b""), "no filter to end"),
            (packet(0x60, b"\0\x01"), "PUBREL's flags"),
            (packet(0xC0, b"x"), "a ping with a body"),
            (packet(0, b""), "type 0"),
            (b"\x30\xFF\xFF\xFF\xFF\x01"[..].into(), "a length of five bytes"),
        ] {
            let outcome = version.take_packet(&mut bytes);
            assert!(
                matches!(outcome, Err(DisconnectReason::MalformedPacket | DisconnectReason::ProtocolError)),
                "{version:?}, {what}: {outcome:?}"
            );
        }
        assert_eq!(version.take_packet(&mut b"\x30\xFF\xFF\xFF\x7F"[..].into()), Err(DisconnectReason::PacketTooLarge));
    }
}

#[test]
fn lengths_are_right_on_both_sides_of_each_step_of_their_encoding() {
    for size in (110..140).chain(16_360..16_400) {
        let user_properties = vec![("k".into(), "v".repeat(size).into())];
        let properties = Some(v5::PublishProperties { user_properties, ..Default::default() });
        let (qos, topic, payload) = (QoS::AtMostOnce, "t".into(), "payload".into());
        let sent =
            Packet::from(Publish { dup: false, retain: false, qos, topic, packet_id: None, payload, properties });
        let mut bytes = BytesMut::new();
        Version::Five.write(sent.clone(), &mut bytes);
        assert!(Version::Five.take_packet(&mut bytes) == Ok(Some(sent)) && bytes.is_empty(), "{size}");
    }
}

#[test]
fn altered_packets_cause_no_panic() {
    let seeds = [
        packet(CONNECT, b"\0\x04MQTT\x05\xC6\0\x3C\x08\x11\0\0\0\x01\x21\0\x02\0\x01a\x05\x18\0\0\0\x01\0\x01w\0\x01x\0\x01u\0\x01p"),
        packet(CONNECT, b"\0\x04MQTT\x04\xC6\0\x3C\0\x01a\0\x01w\0\x01x\0\x01u\0\x01p"),
        packet(0x34, b"\0\x01t\0\x01\x13\x02\0\0\0\x09\x26\0\x01k\0\x01v\x23\0\x01\x09\0\x01cpayload"),
        packet(SUBSCRIBE, b"\0\x01\x02\x0B\x07\0\x01t\x02\0\x01u\x01"),
        packet(0xA2, b"\0\x01\0\0\x01t"),
        packet(0x40, b"\0\x01\x80\x04\x1F\0\x01r"),
        packet(0xE0, b"\x04\x05\x11\0\0\0\x01"),
    ];
    let (mut random, mut taken) = (fastrand::Rng::with_seed(1), 0);
    for seed in seeds.iter().cycle().take(100_000) {
        let mut body = seed[2..2 + random.usize(..seed.len() * 4).min(seed.len() - 2)].to_vec();
        for _ in 0..random.usize(..3).min(body.len()) {
            let at = random.usize(..body.len());
            body[at] = random.u8(..) >> random.u8(..6);
        }
        let bytes = packet(if random.u8(..8) == 0 { random.u8(..) } else { seed[0] }, &body);
        taken += usize::from(take_connect(&mut bytes.clone()).is_ok());
        taken +=
            [Version::Three, Version::Five].iter().filter(|one| one.take_packet(&mut bytes.clone()).is_ok()).count();
    }
    assert!(taken > 30_000, "{taken}");
}

#[test]
fn only_version_3_1_may_set_dup_on_what_is_not_a_message() {
    for resent in [&b"\x6A\x02\0\x01"[..], b"\x8A\x06\0\x01\0\x01a\x01", b"\xAA\x05\0\x01\0\x01a"] {
        assert!(Version::ThreeOne.take_packet(&mut resent.into()).is_ok_and(|packet| packet.is_some()));
        assert!(Version::Three.take_packet(&mut resent.into()).is_err());
    }
}
