//! What ordinary clients cannot show: the order of events, the passing of time, limits and crashes.

use std::num::{NonZeroU16, NonZeroU32};
use std::sync::Arc;

use bytes::Bytes;
use rmqtt_codec::types::{Publish, QoS};
use rmqtt_codec::v5::{self, ConnectAckReason, PublishAckReason, PublishProperties};
use sealbus::Event;
use sealbus_model::{View, ViewId};
use sealbus_proto::wire::stored::Stored;
use tokio_util::codec::Decoder;

use super::*;
use crate::mqtt::users::User;
use crate::mqtt::wire::{Greeting, Version};

const FIRST: NonZeroU16 = NonZeroU16::MIN;

/// A hub with a fake clock.
struct Fixture {
    hub: Hub,
    now: Time,
    /// Who the next client is.
    user: Arc<User>,
}

impl Fixture {
    fn new() -> Self {
        let now = Time::from_unix_nanos(1 << 60);
        Self {
            hub: Hub { may_publish: true, may_subscribe: true, ..Hub::new("s".into(), 0, now) },
            now,
            user: Arc::default(),
        }
    }

    fn try_connect(&mut self, connect: v5::Connect) -> Result<LinkId, ConnectAckReason> {
        let greeting = Greeting { version: Version::Five, connect: connect.into(), has_bridge_level: false };
        self.hub.connect(ConnectRequest { greeting, user: self.user.clone(), wake: Arc::default() }, self.now)
    }

    /// Connects, and returns the link and whether its session was resumed.
    fn connect(&mut self, connect: v5::Connect) -> (LinkId, bool) {
        let link = self.try_connect(connect).unwrap();
        let mut out = BytesMut::new();
        self.hub.links.get_mut(&link).unwrap().take_replies(&mut out);
        let [Packet::ConnectAck(ack)] = &decode(out)[..] else { panic!() };
        (link, ack.session_present)
    }

    fn subscriber(&mut self, connect: v5::Connect, filter: &str, qos: QoS) -> LinkId {
        let (link, topic_filters) =
            (self.connect(connect).0, vec![(filter.into(), v5::SubscriptionOptions { qos, ..Default::default() })]);
        self.send(
            link,
            Packet::Subscribe(v5::Subscribe { packet_id: FIRST, id: None, user_properties: vec![], topic_filters }),
        );
        self.hub.links.get_mut(&link).unwrap().take_replies(&mut BytesMut::new());
        link
    }

    fn send(&mut self, link: LinkId, packet: impl Into<Packet>) {
        self.hub.handle_packet(link, packet.into(), self.now);
    }

    fn receive(&mut self, link: LinkId) -> Vec<Packet> {
        let mut out = BytesMut::new();
        self.hub.poll_send(link, &mut out, self.now);
        decode(out)
    }

    fn messages(&mut self, link: LinkId) -> Vec<Publish> {
        self.receive(link)
            .into_iter()
            .map(|packet| if let Packet::Publish(one) = packet { *one } else { panic!("{packet:?}") })
            .collect()
    }

    fn closing_reason(&mut self, link: LinkId) -> DisconnectReason {
        let Some(Packet::Disconnect(disconnect)) = self.receive(link).pop() else { panic!("it is still open") };
        disconnect.reason_code
    }

    /// Stands in for the stream. Returns the topics of the events that it took.
    fn carry(&mut self) -> Vec<String> {
        let mut topics = Vec::new();
        for UplinkMessage { event, ack_target } in self.hub.take_uplink().unwrap() {
            if let Ok(Some(event)) = &event {
                self.hub.deliver(event, self.now);
                topics.extend(event.topic().map(String::from));
            }
            if let Some(ack_target) = ack_target.filter(|ack_target| ack_target.awaits_success() || event.is_err()) {
                self.hub.confirm(ack_target, event.err().unwrap_or(PublishAckReason::Success), self.now);
            }
        }
        topics
    }

    fn deliver(&mut self, topic: &str, payload: impl Into<Bytes>) {
        self.hub.deliver(&Event::opaque(payload).unwrap().with_topic(topic).unwrap(), self.now);
    }

    fn wait(&mut self, seconds: u64) {
        self.now = self.now + Duration::from_secs(seconds);
        self.hub.handle_tick(self.now);
    }

    fn restart(&mut self, is_clean: bool) {
        let saved = self.hub.save(is_clean).unwrap().to_stored();
        self.hub = Hub { last_id: 1000, ..Self::new().hub };
        self.hub.restore(saved::SavedHub::from_stored(&saved).unwrap(), None, self.now);
    }
}

fn decode(mut bytes: BytesMut) -> Vec<Packet> {
    std::iter::from_fn(|| Some(v5::Codec::default().decode(&mut bytes).unwrap()?.0)).collect()
}

fn client(id: &str, expiry: u32) -> v5::Connect {
    v5::Connect { client_id: id.into(), session_expiry_interval_secs: expiry, ..Default::default() }
}

fn with_will(connect: v5::Connect, delay: u32) -> v5::Connect {
    let will = v5::LastWill {
        qos: QoS::AtLeastOnce,
        retain: false,
        topic: format!("wills/{}", connect.client_id).into(),
        message: Bytes::new(),
        will_delay_interval_sec: Some(delay),
        correlation_data: None,
        message_expiry_interval: None,
        content_type: None,
        user_properties: vec![],
        is_utf8_payload: None,
        response_topic: None,
    };
    v5::Connect { last_will: Some(will), ..connect }
}

fn publish(topic: &str, qos: QoS) -> Publish {
    let packet_id = (qos != QoS::AtMostOnce).then_some(FIRST);
    Publish { dup: false, retain: false, qos, topic: topic.into(), packet_id, payload: "x".into(), properties: None }
}

fn ack(message: &Publish) -> v5::PublishAck {
    v5::PublishAck { packet_id: message.packet_id.unwrap(), ..Default::default() }
}

fn release() -> Packet {
    Packet::PublishRelease(v5::PublishAck2 { packet_id: FIRST, ..Default::default() })
}

#[test]
fn nothing_is_acknowledged_or_delivered_before_the_stream_has_it() {
    let mut fixture = Fixture::new();
    let link = fixture.subscriber(client("a", 0), "#", QoS::AtMostOnce);
    fixture.send(link, publish("$SYS/forged", QoS::AtLeastOnce));
    fixture.send(link, publish("t", QoS::ExactlyOnce));
    assert_eq!(fixture.receive(link), []);
    assert_eq!(fixture.carry(), ["t"]);
    let [Packet::PublishAck(first), Packet::PublishReceived(second), Packet::Publish(_)] = &fixture.receive(link)[..]
    else {
        panic!()
    };
    assert_eq!((first.reason_code, second.reason_code), (PublishAckReason::NotAuthorized, PublishAckReason::Success));

    fixture.send(link, publish("$SYS/forged", QoS::AtMostOnce));
    fixture.carry();
    assert_eq!(fixture.closing_reason(link), DisconnectReason::NotAuthorized);
}

#[test]
fn a_repeated_qos_2_message_is_published_once_even_across_a_restart() {
    let mut fixture = Fixture::new();
    let link = fixture.connect(client("a", 60)).0;
    (0..2).for_each(|_| fixture.send(link, publish("t", QoS::ExactlyOnce)));
    assert_eq!((fixture.carry().len(), fixture.receive(link).len()), (1, 2));
    fixture.restart(true);
    let (link, was_there) = fixture.connect(client("a", 60));
    fixture.send(link, publish("t", QoS::ExactlyOnce));
    assert!(was_there && fixture.carry().is_empty());
    fixture.send(link, release());
    fixture.send(link, publish("t", QoS::ExactlyOnce));
    assert_eq!(fixture.carry(), ["t"]);
}

#[test]
fn the_repeat_of_a_refused_message_is_refused() {
    let mut fixture = Fixture::new();
    let link = fixture.connect(client("a", 60)).0;
    (0..2).for_each(|_| fixture.send(link, publish("$SYS/t", QoS::ExactlyOnce)));
    fixture.carry();
    let is_refusal =
        |packet: &Packet| matches!(packet, Packet::PublishReceived(ack) if u8::from(ack.reason_code) >= 0x80);
    assert_eq!(fixture.receive(link).iter().filter(|packet| is_refusal(packet)).count(), 2);
}

#[test]
fn unanswered_messages_keep_to_the_window_and_are_sent_again_in_order() {
    let mut fixture = Fixture::new();
    let narrow = || v5::Connect { receive_max: NonZeroU16::new(2), ..client("a", 60) };
    let link = fixture.subscriber(narrow(), "t", QoS::ExactlyOnce);
    ["1", "2", "3"].into_iter().for_each(|payload| fixture.deliver("t", payload));
    let sent = fixture.messages(link);
    assert_eq!(sent.len(), 2);
    fixture.send(link, Packet::PublishReceived(ack(&sent[0])));
    assert_eq!(fixture.receive(link), [release()]);

    fixture.restart(false);
    let link = fixture.connect(narrow()).0;
    assert_eq!(fixture.receive(link), [Publish { dup: true, ..sent[1].clone() }.into(), release()]);
    fixture.send(link, Packet::PublishComplete(v5::PublishAck2 { packet_id: FIRST, ..Default::default() }));
    assert_eq!(fixture.messages(link)[0].payload, "3");
}

#[test]
fn sessions_wills_and_messages_expire_on_time() {
    let mut fixture = Fixture::new();
    let late = fixture.subscriber(with_will(client("late", 100), 10), "t", QoS::AtLeastOnce);
    let brief = fixture.connect(with_will(client("brief", 5), 50)).0;
    let back = fixture.connect(with_will(client("back", 100), 10)).0;
    [late, brief, back].into_iter().for_each(|link| fixture.hub.remove_link(link, fixture.now));
    let sender = fixture.connect(client("sender", 0)).0;
    for seconds in [10, 30] {
        let properties = PublishProperties { message_expiry_interval: NonZeroU32::new(seconds), ..Default::default() };
        fixture.send(sender, Publish { retain: true, properties: Some(properties), ..publish("t", QoS::AtLeastOnce) });
    }
    fixture.wait(4);
    assert_eq!(fixture.carry(), ["t", "t"]);
    fixture.connect(client("back", 100));
    fixture.wait(1);
    assert_eq!(fixture.carry(), ["wills/brief"]);
    fixture.wait(5);
    assert_eq!(fixture.carry(), ["wills/late"]);

    assert!(!fixture.connect(client("brief", 5)).1);
    let late = fixture.connect(client("late", 100)).0;
    let [waited] = &fixture.messages(late)[..] else { panic!() };
    assert_eq!(waited.properties.as_ref().unwrap().message_expiry_interval, NonZeroU32::new(20));
    for (seconds, retained) in [(19, 1), (1, 0)] {
        fixture.wait(seconds);
        let link = fixture.subscriber(client("new", 0), "t", QoS::AtMostOnce);
        assert_eq!(fixture.messages(link).len(), retained);
    }
}

#[test]
fn a_will_outlasts_a_crash_and_a_takeover_publishes_it() {
    let mut fixture = Fixture::new();
    let first = fixture.connect(with_will(client("a", 0), 0)).0;
    fixture.connect(with_will(client("a", 0), 0));
    assert_eq!((fixture.closing_reason(first), fixture.carry().len()), (DisconnectReason::SessionTakenOver, 1));
    fixture.restart(false);
    fixture.wait(0);
    assert_eq!(fixture.carry(), ["wills/a"]);
    fixture.hub.may_publish = false;
    assert_eq!(fixture.try_connect(with_will(client("b", 0), 0)), Err(ConnectAckReason::NotAuthorized));
}

#[test]
fn what_a_member_of_a_shared_subscription_left_unanswered_goes_to_another() {
    let mut fixture = Fixture::new();
    let [one, other] = ["a", "b"].map(|id| fixture.subscriber(client(id, 0), "$share/g/t", QoS::AtLeastOnce));
    ["1", "2", "3", "4"].into_iter().for_each(|payload| fixture.deliver("t", payload));
    let sent = fixture.messages(one);
    fixture.send(one, Packet::PublishAck(ack(&sent[0])));
    fixture.hub.remove_link(one, fixture.now);
    assert_eq!(fixture.messages(other).iter().map(|one| one.payload[0]).collect::<Vec<_>>(), b"243");
}

#[test]
fn a_client_that_stops_reading_is_told_and_holds_up_no_other() {
    let mut fixture = Fixture::new();
    let stuck = fixture.subscriber(client("stuck", 0), "t", QoS::AtLeastOnce);
    let watcher = fixture.subscriber(client("watcher", 0), "$SYS/sealbus/notices", QoS::AtMostOnce);
    let quick = fixture.subscriber(client("quick", 0), "t", QoS::AtMostOnce);
    for _ in 0..70 {
        fixture.deliver("t", vec![0; 1_000_000]);
        assert!(fixture.messages(quick).len() == 1 && !fixture.hub.is_congested(fixture.now));
    }
    assert_eq!(fixture.closing_reason(stuck), DisconnectReason::QuotaExceeded);
    assert!(fixture.messages(watcher)[0].payload.starts_with(b"client \"stuck\" is too far behind"));
    assert_eq!((fixture.hub.dropped, fixture.hub.queued_bytes), (1, 0));
}

#[test]
fn a_lone_slow_client_makes_the_gateway_wait_but_not_for_ever() {
    let mut fixture = Fixture::new();
    fixture.subscriber(client("slow", 0), "t", QoS::AtLeastOnce);
    (0..5).for_each(|_| fixture.deliver("t", vec![0; 1_000_000]));
    assert!(fixture.hub.is_congested(fixture.now));
    fixture.wait(10);
    assert!(!fixture.hub.is_congested(fixture.now));
}

#[test]
fn a_message_larger_than_a_client_takes_is_passed_over() {
    let mut fixture = Fixture::new();
    let link = fixture.subscriber(
        v5::Connect { max_packet_size: NonZeroU32::new(50), ..client("a", 0) },
        "t",
        QoS::AtLeastOnce,
    );
    [50, 5].into_iter().for_each(|size| fixture.deliver("t", vec![0; size]));
    assert_eq!((fixture.messages(link).len(), fixture.hub.dropped), (1, 1));
}

#[test]
fn aliases_are_resolved_and_breaches_of_the_protocol_close_the_link() {
    let aliased = |topic, alias| {
        let properties = PublishProperties { topic_alias: NonZeroU16::new(alias), ..Default::default() };
        Packet::from(Publish { properties: Some(properties), ..publish(topic, QoS::AtMostOnce) })
    };
    let mut fixture = Fixture::new();
    for (packet, reason) in [
        (aliased("", 2), DisconnectReason::ProtocolError),
        (aliased("t", 65), DisconnectReason::TopicAliasInvalid),
        (aliased("t/+", 0), DisconnectReason::TopicNameInvalid),
        (client("again", 0).into(), DisconnectReason::ProtocolError),
        (Packet::PingResponse, DisconnectReason::ProtocolError),
        (
            Packet::Disconnect(v5::Disconnect { session_expiry_interval_secs: Some(1), ..Default::default() }),
            DisconnectReason::ProtocolError,
        ),
    ] {
        let link = fixture.connect(client("a", 0)).0;
        [aliased("t", 1), aliased("", 1), packet, aliased("after", 0)]
            .into_iter()
            .for_each(|one| fixture.send(link, one));
        assert_eq!(fixture.carry(), ["t", "t"]);
        assert_eq!(fixture.closing_reason(link), reason);
    }
}

fn users(password: &str, topics: &str) -> crate::mqtt::users::Users {
    let hash = format!("pbkdf2-sha256$1${password}${}", "A".repeat(43));
    crate::mqtt::users::Users::parse(&format!("version = 1\n[users.u]\npassword = '{hash}'\nsubscribe = ['{topics}']"))
        .unwrap()
}

fn leaving(topic: &str, bytes: usize) -> v5::Connect {
    let mut connect = with_will(client("", 0), 0);
    let will = connect.last_will.as_mut().unwrap();
    (will.topic, will.message) = (topic.into(), vec![0; bytes].into());
    connect
}

#[test]
fn a_notice_that_ends_a_session_does_not_upset_the_message_that_caused_it() {
    let mut fixture = Fixture::new();
    let link = fixture.subscriber(client("full", 0), "r/#", QoS::AtLeastOnce);
    let notices = vec![("$SYS/#".into(), v5::SubscriptionOptions { qos: QoS::AtLeastOnce, ..Default::default() })];
    fixture.send(
        link,
        Packet::Subscribe(v5::Subscribe {
            packet_id: FIRST,
            id: None,
            user_properties: vec![],
            topic_filters: notices,
        }),
    );
    for number in 0..65 {
        let event = Event::opaque(vec![0; (1 << 20) - 324]).unwrap().with_topic(&format!("r/{number:02}")).unwrap();
        fixture.hub.deliver(&event.with_metadata("$mqtt.retain", "1").unwrap(), fixture.now);
    }
    assert_eq!(fixture.closing_reason(link), DisconnectReason::QuotaExceeded);
}

#[test]
fn the_first_assured_loss_closes_a_client_even_after_another_loss() {
    let mut fixture = Fixture::new();
    let link = fixture.subscriber(client("slow", 0), "t", QoS::AtLeastOnce);
    let event = Event::opaque(vec![0; 1 << 20]).unwrap().with_topic("t").unwrap();
    (0..70).for_each(|_| fixture.hub.deliver(&event.clone().with_metadata("$mqtt.qos", "0").unwrap(), fixture.now));
    assert!(fixture.hub.dropped > 0 && !fixture.hub.sessions.is_empty());
    fixture.hub.deliver(&event, fixture.now);
    assert_eq!(fixture.closing_reason(link), DisconnectReason::QuotaExceeded);
}

#[test]
fn a_will_is_refused_if_the_grant_denies_it_or_the_publisher_is_behind() {
    let mut fixture = Fixture::new();
    fixture.hub.publish_grant = Some(View::new([sealbus_sim::scope("$topic = 'ok'", "")]));
    assert_eq!(fixture.try_connect(leaving("no", 1)), Err(ConnectAckReason::NotAuthorized));
    let mut come_and_go =
        |_| fixture.try_connect(leaving("ok", 60_000)).map(|link| fixture.hub.remove_link(link, fixture.now));
    assert_eq!((0..100).try_for_each(&mut come_and_go), Err(ConnectAckReason::ServerUnavailable));
    assert!(fixture.carry().len() < 100 && fixture.try_connect(leaving("ok", 1)).is_ok());
}

#[test]
fn a_message_for_many_sessions_is_saved_once() {
    let mut fixture = Fixture::new();
    (0..50).for_each(|number| _ = fixture.subscriber(client(&number.to_string(), 60), "t", QoS::AtLeastOnce));
    fixture.deliver("t", vec![7; 100_000]);
    assert!(fixture.hub.save(true).unwrap().to_stored().len() < 200_000);
    fixture.restart(true);
    let link = fixture.connect(client("49", 60)).0;
    assert_eq!(fixture.messages(link)[0].payload, vec![7; 100_000]);
}

#[test]
fn a_restart_does_not_keep_what_a_user_has_lost_meanwhile() {
    for (later, resent) in
        [(users("AAAA", "t"), Some(1)), (users("AAAA", "other"), Some(0)), (users("BBBA", "t"), None)]
    {
        let (mut fixture, user) = (Fixture::new(), users("AAAA", "t").get("u").unwrap().clone());
        let link = fixture.subscriber(client("c", 60), "t", QoS::AtLeastOnce);
        let session = fixture.hub.links[&link].session.unwrap();
        fixture.hub.set_user(session, user);
        fixture.deliver("t", "sent, and not acknowledged");
        assert_eq!(fixture.messages(link).len(), 1);
        let saved = fixture.hub.save(true).unwrap();
        fixture.hub = Hub { last_id: 1000, ..Fixture::new().hub };
        fixture.hub.restore(saved, Some(&later), fixture.now);
        fixture.user = later.get("u").unwrap().clone();
        let link = fixture.try_connect(client("c", 60)).unwrap();
        let [Packet::ConnectAck(ack), rest @ ..] = &fixture.receive(link)[..] else { panic!() };
        assert_eq!(ack.session_present.then_some(rest.len()), resent);
    }
}

/// Grants that were first given under policy 1, last changed under `changed_at`, and cover all from `since`.
fn grants(since: u64, changed_at: u64) -> Option<Coverage> {
    Some(Coverage { since, changed_at, granted_since: 1, wider_views: vec![ViewId::FULL], still_granted: None })
}

/// The client `away` has one message in flight and one queued, and the second is retained too.
fn holding_messages(coverage: Option<Coverage>) -> Fixture {
    let mut fixture = Fixture::new();
    fixture.hub.set_coverage(coverage, fixture.now);
    let away = fixture.subscriber(client("away", 60), "a", QoS::AtLeastOnce);
    fixture.deliver("a", "in flight");
    assert_eq!(fixture.messages(away).len(), 1);
    let (own, _) = fixture.connect(client("own", 0));
    fixture.send(own, Publish { retain: true, ..publish("a", QoS::AtLeastOnce) });
    fixture.carry();
    fixture
}

/// How many messages `away` gets when it comes back, and how many a new subscriber gets.
fn held(fixture: &mut Fixture) -> (usize, usize) {
    let (away, was_there) = fixture.connect(client("away", 60));
    assert!(was_there);
    let newcomer = fixture.subscriber(client("new", 0), "a", QoS::AtLeastOnce);
    (fixture.messages(away).len(), fixture.messages(newcomer).len())
}

#[test]
fn narrowing_or_revoking_drops_messages_and_widening_keeps_them_even_across_a_restart() {
    let cases = [(grants(1, 1), (2, 1)), (grants(1, 5), (2, 1)), (grants(5, 5), (0, 0)), (None, (0, 0))];
    for (later, expected) in cases {
        for is_stopped in [false, true] {
            let mut fixture = holding_messages(grants(1, 1));
            if is_stopped {
                fixture.restart(true);
            }
            assert_eq!(fixture.hub.set_coverage(later.clone(), fixture.now), expected == (0, 0));
            fixture.restart(true);
            assert_eq!(held(&mut fixture), expected, "{later:?}, stopped: {is_stopped}");
        }
    }
}

#[test]
fn a_narrowing_is_announced_once_and_spares_what_is_read_after_it() {
    let mut fixture = holding_messages(grants(1, 1));
    let watcher = fixture.subscriber(client("watcher", 0), "$SYS/#", QoS::AtLeastOnce);
    fixture.hub.set_coverage(grants(5, 5), fixture.now);
    fixture.deliver("a", "later");
    assert!(!fixture.hub.set_coverage(grants(5, 5), fixture.now));
    assert_eq!(fixture.messages(watcher).len(), 1);
    assert_eq!(held(&mut fixture), (1, 0));
    let event = Event::opaque("late").unwrap();
    assert_eq!([ViewId::FULL, ViewId(1)].map(|view| fixture.hub.admits(view, &event, fixture.now)), [false, true]);
    fixture.hub.set_coverage(None, fixture.now);
    assert!(!fixture.hub.admits(ViewId(1), &event, fixture.now));
}

#[test]
fn state_that_names_no_policy_is_kept_unless_the_grant_was_ever_narrowed() {
    for (present, expected) in [(grants(1, 5), (2, 1)), (grants(5, 5), (0, 0))] {
        let mut fixture = holding_messages(None);
        fixture.restart(true);
        fixture.hub.set_coverage(present, fixture.now);
        assert_eq!(held(&mut fixture), expected);
    }
}

#[test]
fn each_user_has_its_own_share_of_a_shared_subscription() {
    let mut fixture = Fixture::new();
    let [first, second] = ["a", "b"].map(|id| fixture.subscriber(client(id, 0), "$share/g/t", QoS::AtLeastOnce));
    fixture.user = users("AAAA", "t").get("u").unwrap().clone();
    let other = fixture.subscriber(client("c", 0), "$share/g/t", QoS::AtLeastOnce);
    ["1", "2"].into_iter().for_each(|payload| fixture.deliver("t", payload));
    assert_eq!([first, second, other].map(|link| fixture.messages(link).len()), [1, 1, 2]);
    fixture.hub.remove_link(other, fixture.now);
    assert_eq!([first, second].map(|link| fixture.messages(link).len()), [0, 0]);
}

#[test]
fn a_session_that_overflows_while_away_is_ended() {
    for (count, is_resumed) in [(60, true), (70, false)] {
        let mut fixture = Fixture::new();
        let link = fixture.subscriber(client("c", 60), "t", QoS::AtLeastOnce);
        fixture.hub.remove_link(link, fixture.now);
        (0..count).for_each(|_| fixture.deliver("t", vec![0; 1_000_000]));
        assert_eq!((fixture.hub.queued_bytes > 0, fixture.connect(client("c", 60)).1), (is_resumed, is_resumed));
    }
}

fn bridge() -> v5::Connect {
    let mut connect = with_will(client("site", 0), 0);
    connect.last_will.as_mut().unwrap().topic = "$SYS/broker/connection/site/state".into();
    connect
}

#[test]
fn only_a_bridges_resent_message_is_taken_for_a_repeat() {
    for (connect, expected) in [(bridge(), vec!["a", "b", "b"]), (client("c", 60), vec!["a", "a", "b", "b"])] {
        let mut fixture = Fixture::new();
        let link = fixture.connect(connect.clone()).0;
        fixture.send(link, publish("a", QoS::AtLeastOnce));
        fixture.hub.remove_link(link, fixture.now);
        let mut topics = fixture.carry();
        fixture.restart(true);
        let (link, is_resumed) = fixture.connect(connect);
        for (topic, dup) in [("a", true), ("b", true), ("b", false)] {
            fixture.send(link, Publish { dup, ..publish(topic, QoS::AtLeastOnce) });
        }
        topics.extend(fixture.carry());
        assert!(is_resumed && topics == expected && fixture.receive(link).len() == 3, "{topics:?}");
    }
}

#[test]
fn settling_ends_the_exchanges_under_way_and_begins_no_other() {
    let mut fixture = Fixture::new();
    let link = fixture.subscriber(client("c", 60), "t", QoS::AtLeastOnce);
    fixture.deliver("t", "1");
    let sent = fixture.messages(link);
    fixture.send(link, publish("t", QoS::AtLeastOnce));
    assert!(!fixture.hub.settle());
    fixture.send(link, publish("late", QoS::AtLeastOnce));
    assert_eq!(fixture.carry(), ["t"]);
    assert!(matches!(fixture.receive(link)[..], [Packet::PublishAck(_)]) && !fixture.hub.settle());
    fixture.send(link, Packet::PublishAck(ack(&sent[0])));
    assert!(fixture.hub.settle());
}

#[test]
fn a_client_that_was_closed_for_an_overflow_has_time_to_return() {
    for (seconds, is_resumed) in [(5, true), (100, false)] {
        let mut fixture = Fixture::new();
        let link = fixture.subscriber(client("c", 600), "t", QoS::AtLeastOnce);
        (0..70).for_each(|_| fixture.deliver("t", vec![0; 1_000_000]));
        assert_eq!(fixture.closing_reason(link), DisconnectReason::QuotaExceeded);
        fixture.wait(seconds);
        fixture.deliver("t", vec![0; 1_000_000]);
        assert_eq!(fixture.connect(client("c", 600)).1, is_resumed);
    }
}

#[test]
fn after_a_crash_a_bridge_has_every_id_released_that_it_may_hold() {
    let mut fixture = Fixture::new();
    let link = fixture.subscriber(bridge(), "t", QoS::ExactlyOnce);
    (0..100).for_each(|_| fixture.deliver("t", "x"));
    let saved = fixture.hub.save(false).unwrap();
    let mut held: Vec<_> = fixture.messages(link).iter().flat_map(|message| message.packet_id).collect();
    assert_eq!(held.len(), 20);
    fixture.hub = Hub { last_id: 1000, ..Fixture::new().hub };
    fixture.hub.restore(saved, None, fixture.now);
    let link = fixture.connect(bridge()).0;
    while !held.is_empty() {
        for packet in Some(fixture.receive(link)).filter(|packets| !packets.is_empty()).unwrap() {
            let Packet::PublishRelease(release) = packet else { return assert_eq!(held, []) };
            held.retain(|id| *id != release.packet_id);
            fixture.send(link, Packet::PublishComplete(release));
        }
    }
}

#[test]
fn a_bridge_may_send_a_whole_backlog_again_and_may_number_its_messages_anew() {
    for qos in [QoS::AtLeastOnce, QoS::ExactlyOnce] {
        let mut fixture = Fixture::new();
        let link = fixture.connect(bridge()).0;
        let mut taken = |ids: std::ops::Range<u16>, dup| {
            for packet_id in ids.filter_map(NonZeroU16::new) {
                fixture.send(link, Publish { dup, packet_id: Some(packet_id), ..publish("t", qos) });
                fixture.send(link, Packet::PublishRelease(v5::PublishAck2 { packet_id, ..Default::default() }));
            }
            fixture.carry().len()
        };
        assert_eq!(
            [taken(1..5001, false), taken(1..5002, true), taken(1..2, false), taken(2..3, true)],
            [5000, 1, 1, 1]
        );
    }
}

#[test]
fn a_member_of_a_shared_subscription_takes_over_all_that_another_leaves() {
    let mut fixture = Fixture::new();
    let [first, _] = ["a", "b"].map(|id| fixture.subscriber(client(id, 0), "$share/g/t", QoS::AtLeastOnce));
    (0..80).for_each(|_| fixture.deliver("t", vec![0; 1_000_000]));
    let before = fixture.hub.queued_bytes;
    fixture.hub.remove_link(first, fixture.now);
    assert_eq!((fixture.hub.sessions.len(), fixture.hub.queued_bytes), (1, before));
}

#[test]
fn a_client_that_leaves_after_it_returned_has_its_session_ended_by_the_next_overflow() {
    let mut fixture = Fixture::new();
    fixture.subscriber(client("c", 600), "t", QoS::AtLeastOnce);
    (0..70).for_each(|_| fixture.deliver("t", vec![0; 1_000_000]));
    let (link, is_resumed) = fixture.connect(client("c", 600));
    fixture.hub.remove_link(link, fixture.now);
    fixture.deliver("t", vec![0; 1_000_000]);
    assert_eq!((is_resumed, fixture.connect(client("c", 600)).1), (true, false));
}

#[test]
fn a_bridges_refused_messages_do_not_crowd_out_those_that_were_taken() {
    let (mut recent, message) = (super::bridge::RecentMessages::default(), publish("t", QoS::AtLeastOnce));
    for _ in 0..60_000 {
        recent.insert(FIRST, &message, true);
        recent.remove(FIRST);
    }
    assert!(recent.insert(FIRST, &message, true) && recent.insert(NonZeroU16::MAX, &message, false));
    assert!(!recent.insert(FIRST, &message, true));
}
