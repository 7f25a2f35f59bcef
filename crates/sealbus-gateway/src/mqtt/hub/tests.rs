//! What ordinary clients cannot show: the order of events, the passing of time, limits and crashes.

use std::num::{NonZeroU16, NonZeroU32};

use bytes::Bytes;
use rmqtt_codec::types::{Publish, QoS};
use rmqtt_codec::v5::{self, ConnectAckReason, PublishAckReason as Verdict, PublishProperties};
use sealbus::Event;
use sealbus_proto::wire::stored::Stored;
use tokio_util::codec::Decoder;

use super::*;
use crate::mqtt::wire::Version;
use sealbus_model::ViewId;

const FIRST: NonZeroU16 = NonZeroU16::MIN;

struct Rig {
    hub: Hub,
    now: Time,
}

impl Rig {
    fn new() -> Self {
        let now = Time::from_unix_nanos(1 << 60);
        Self { hub: Hub { may_publish: true, may_subscribe: true, ..Hub::new("s".into(), 0, now) }, now }
    }

    fn try_connect(&mut self, connect: v5::Connect) -> Result<LinkId, ConnectAckReason> {
        let (connect, user, wake) = (connect.into(), Arc::default(), Arc::default());
        self.hub.connect(Arrival { version: Version::Five, connect, user, wake }, self.now)
    }

    /// With whether its session was there.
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

    fn closing_reason(&mut self, link: LinkId) -> Reason {
        let Some(Packet::Disconnect(disconnect)) = self.receive(link).pop() else { panic!("it is still open") };
        disconnect.reason_code
    }

    /// Stands in for the stream. Returns the topics of the events that it took.
    fn carry(&mut self) -> Vec<String> {
        let mut topics = Vec::new();
        for Outgoing { event, receipt } in self.hub.take_uplink().unwrap() {
            if let Ok(Some(event)) = &event {
                self.hub.deliver(event, self.now);
                topics.extend(event.topic().map(String::from));
            }
            if let Some(receipt) = receipt.filter(|receipt| receipt.awaits_success() || event.is_err()) {
                self.hub.confirm(receipt, event.err().unwrap_or(Verdict::Success), self.now);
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
        self.hub.restore(saved::Saved::from_stored(&saved).unwrap(), None, self.now);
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
    let mut rig = Rig::new();
    let link = rig.subscriber(client("a", 0), "#", QoS::AtMostOnce);
    rig.send(link, publish("$SYS/forged", QoS::AtLeastOnce));
    rig.send(link, publish("t", QoS::ExactlyOnce));
    assert_eq!(rig.receive(link), []);
    assert_eq!(rig.carry(), ["t"]);
    let [Packet::PublishAck(first), Packet::PublishReceived(second), Packet::Publish(_)] = &rig.receive(link)[..]
    else {
        panic!()
    };
    assert_eq!((first.reason_code, second.reason_code), (Verdict::NotAuthorized, Verdict::Success));

    rig.send(link, publish("$SYS/forged", QoS::AtMostOnce));
    rig.carry();
    assert_eq!(rig.closing_reason(link), Reason::NotAuthorized);
}

#[test]
fn a_repeated_qos_2_message_is_published_once_even_across_a_restart() {
    let mut rig = Rig::new();
    let link = rig.connect(client("a", 60)).0;
    (0..2).for_each(|_| rig.send(link, publish("t", QoS::ExactlyOnce)));
    assert_eq!((rig.carry().len(), rig.receive(link).len()), (1, 2));
    rig.restart(true);
    let (link, was_there) = rig.connect(client("a", 60));
    rig.send(link, publish("t", QoS::ExactlyOnce));
    assert!(was_there && rig.carry().is_empty());
    rig.send(link, release());
    rig.send(link, publish("t", QoS::ExactlyOnce));
    assert_eq!(rig.carry(), ["t"]);
}

#[test]
fn the_repeat_of_a_refused_message_is_refused() {
    let mut rig = Rig::new();
    let link = rig.connect(client("a", 60)).0;
    (0..2).for_each(|_| rig.send(link, publish("$SYS/t", QoS::ExactlyOnce)));
    rig.carry();
    let is_refusal =
        |packet: &Packet| matches!(packet, Packet::PublishReceived(ack) if u8::from(ack.reason_code) >= 0x80);
    assert_eq!(rig.receive(link).iter().filter(|packet| is_refusal(packet)).count(), 2);
}

#[test]
fn unanswered_messages_keep_to_the_window_and_are_sent_again_in_order() {
    let mut rig = Rig::new();
    let narrow = || v5::Connect { receive_max: NonZeroU16::new(2), ..client("a", 60) };
    let link = rig.subscriber(narrow(), "t", QoS::ExactlyOnce);
    ["1", "2", "3"].into_iter().for_each(|payload| rig.deliver("t", payload));
    let sent = rig.messages(link);
    assert_eq!(sent.len(), 2);
    rig.send(link, Packet::PublishReceived(ack(&sent[0])));
    assert_eq!(rig.receive(link), [release()]);

    rig.restart(false);
    let link = rig.connect(narrow()).0;
    assert_eq!(rig.receive(link), [Publish { dup: true, ..sent[1].clone() }.into(), release()]);
    rig.send(link, Packet::PublishComplete(v5::PublishAck2 { packet_id: FIRST, ..Default::default() }));
    assert_eq!(rig.messages(link)[0].payload, "3");
}

#[test]
fn sessions_wills_and_messages_expire_on_time() {
    let mut rig = Rig::new();
    let late = rig.subscriber(with_will(client("late", 100), 10), "t", QoS::AtLeastOnce);
    let brief = rig.connect(with_will(client("brief", 5), 50)).0;
    let back = rig.connect(with_will(client("back", 100), 10)).0;
    [late, brief, back].into_iter().for_each(|link| rig.hub.remove_link(link, rig.now));
    let sender = rig.connect(client("sender", 0)).0;
    for seconds in [10, 30] {
        let properties = PublishProperties { message_expiry_interval: NonZeroU32::new(seconds), ..Default::default() };
        rig.send(sender, Publish { retain: true, properties: Some(properties), ..publish("t", QoS::AtLeastOnce) });
    }
    rig.wait(4);
    assert_eq!(rig.carry(), ["t", "t"]);
    rig.connect(client("back", 100));
    rig.wait(1);
    assert_eq!(rig.carry(), ["wills/brief"]);
    rig.wait(5);
    assert_eq!(rig.carry(), ["wills/late"]);

    assert!(!rig.connect(client("brief", 5)).1);
    let late = rig.connect(client("late", 100)).0;
    let [waited] = &rig.messages(late)[..] else { panic!() };
    assert_eq!(waited.properties.as_ref().unwrap().message_expiry_interval, NonZeroU32::new(20));
    for (seconds, retained) in [(19, 1), (1, 0)] {
        rig.wait(seconds);
        let link = rig.subscriber(client("new", 0), "t", QoS::AtMostOnce);
        assert_eq!(rig.messages(link).len(), retained);
    }
}

#[test]
fn a_will_outlasts_a_crash_and_a_takeover_publishes_it() {
    let mut rig = Rig::new();
    let first = rig.connect(with_will(client("a", 0), 0)).0;
    rig.connect(with_will(client("a", 0), 0));
    assert_eq!((rig.closing_reason(first), rig.carry().len()), (Reason::SessionTakenOver, 1));
    rig.restart(false);
    rig.wait(0);
    assert_eq!(rig.carry(), ["wills/a"]);
    rig.hub.may_publish = false;
    assert_eq!(rig.try_connect(with_will(client("b", 0), 0)), Err(ConnectAckReason::NotAuthorized));
}

#[test]
fn what_a_member_of_a_shared_subscription_left_unanswered_goes_to_another() {
    let mut rig = Rig::new();
    let [one, other] = ["a", "b"].map(|id| rig.subscriber(client(id, 0), "$share/g/t", QoS::AtLeastOnce));
    ["1", "2", "3", "4"].into_iter().for_each(|payload| rig.deliver("t", payload));
    let sent = rig.messages(one);
    rig.send(one, Packet::PublishAck(ack(&sent[0])));
    rig.hub.remove_link(one, rig.now);
    assert_eq!(rig.messages(other).iter().map(|one| one.payload[0]).collect::<Vec<_>>(), b"243");
}

#[test]
fn a_client_that_stops_reading_is_told_and_holds_up_no_other() {
    let mut rig = Rig::new();
    let stuck = rig.subscriber(client("stuck", 0), "t", QoS::AtLeastOnce);
    let watcher = rig.subscriber(client("watcher", 0), "$SYS/sealbus/notices", QoS::AtMostOnce);
    let quick = rig.subscriber(client("quick", 0), "t", QoS::AtMostOnce);
    for _ in 0..70 {
        rig.deliver("t", vec![0; 1_000_000]);
        assert!(rig.messages(quick).len() == 1 && !rig.hub.is_congested(rig.now));
    }
    assert_eq!(rig.closing_reason(stuck), Reason::QuotaExceeded);
    assert!(rig.messages(watcher)[0].payload.starts_with(b"client \"stuck\" is too far behind"));
    assert_eq!((rig.hub.dropped, rig.hub.queued_bytes), (1, 0));
}

#[test]
fn a_lone_slow_client_makes_the_gateway_wait_but_not_for_ever() {
    let mut rig = Rig::new();
    rig.subscriber(client("slow", 0), "t", QoS::AtLeastOnce);
    (0..5).for_each(|_| rig.deliver("t", vec![0; 1_000_000]));
    assert!(rig.hub.is_congested(rig.now));
    rig.wait(10);
    assert!(!rig.hub.is_congested(rig.now));
}

#[test]
fn a_message_larger_than_a_client_takes_is_passed_over() {
    let mut rig = Rig::new();
    let link =
        rig.subscriber(v5::Connect { max_packet_size: NonZeroU32::new(50), ..client("a", 0) }, "t", QoS::AtLeastOnce);
    [50, 5].into_iter().for_each(|size| rig.deliver("t", vec![0; size]));
    assert_eq!((rig.messages(link).len(), rig.hub.dropped), (1, 1));
}

#[test]
fn aliases_are_resolved_and_breaches_of_the_protocol_close_the_link() {
    let aliased = |topic, alias| {
        let properties = PublishProperties { topic_alias: NonZeroU16::new(alias), ..Default::default() };
        Packet::from(Publish { properties: Some(properties), ..publish(topic, QoS::AtMostOnce) })
    };
    let mut rig = Rig::new();
    for (packet, reason) in [
        (aliased("", 2), Reason::ProtocolError),
        (aliased("t", 65), Reason::TopicAliasInvalid),
        (aliased("t/+", 0), Reason::TopicNameInvalid),
        (client("again", 0).into(), Reason::ProtocolError),
        (Packet::PingResponse, Reason::ProtocolError),
        (
            Packet::Disconnect(v5::Disconnect { session_expiry_interval_secs: Some(1), ..Default::default() }),
            Reason::ProtocolError,
        ),
    ] {
        let link = rig.connect(client("a", 0)).0;
        [aliased("t", 1), aliased("", 1), packet, aliased("after", 0)].into_iter().for_each(|one| rig.send(link, one));
        assert_eq!(rig.carry(), ["t", "t"]);
        assert_eq!(rig.closing_reason(link), reason);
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
    let mut rig = Rig::new();
    let link = rig.subscriber(client("full", 0), "r/#", QoS::AtLeastOnce);
    let notices = vec![("$SYS/#".into(), v5::SubscriptionOptions { qos: QoS::AtLeastOnce, ..Default::default() })];
    rig.send(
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
        rig.hub.deliver(&event.with_metadata("$mqtt.retain", "1").unwrap(), rig.now);
    }
    assert_eq!(rig.closing_reason(link), Reason::QuotaExceeded);
}

#[test]
fn the_first_assured_loss_closes_a_client_even_after_another_loss() {
    let mut rig = Rig::new();
    let link = rig.subscriber(client("slow", 0), "t", QoS::AtLeastOnce);
    let event = Event::opaque(vec![0; 1 << 20]).unwrap().with_topic("t").unwrap();
    (0..70).for_each(|_| rig.hub.deliver(&event.clone().with_metadata("$mqtt.qos", "0").unwrap(), rig.now));
    assert!(rig.hub.dropped > 0 && !rig.hub.sessions.is_empty());
    rig.hub.deliver(&event, rig.now);
    assert_eq!(rig.closing_reason(link), Reason::QuotaExceeded);
}

#[test]
fn a_will_is_refused_if_the_grant_denies_it_or_the_publisher_is_behind() {
    let mut rig = Rig::new();
    rig.hub.allowed = Some(View::new([sealbus_sim::scope("$topic = 'ok'", "")]));
    assert_eq!(rig.try_connect(leaving("no", 1)), Err(ConnectAckReason::NotAuthorized));
    let mut come_and_go = |_| rig.try_connect(leaving("ok", 60_000)).map(|link| rig.hub.remove_link(link, rig.now));
    assert_eq!((0..100).try_for_each(&mut come_and_go), Err(ConnectAckReason::ServerUnavailable));
    assert!(rig.carry().len() < 100 && rig.try_connect(leaving("ok", 1)).is_ok());
}

#[test]
fn a_message_for_many_sessions_is_saved_once() {
    let mut rig = Rig::new();
    (0..50).for_each(|number| _ = rig.subscriber(client(&number.to_string(), 60), "t", QoS::AtLeastOnce));
    rig.deliver("t", vec![7; 100_000]);
    assert!(rig.hub.save(true).unwrap().to_stored().len() < 200_000);
    rig.restart(true);
    let link = rig.connect(client("49", 60)).0;
    assert_eq!(rig.messages(link)[0].payload, vec![7; 100_000]);
}

#[test]
fn a_restart_does_not_keep_what_a_user_has_lost_meanwhile() {
    for (later, resent) in
        [(users("AAAA", "t"), Some(1)), (users("AAAA", "other"), Some(0)), (users("BBBA", "t"), None)]
    {
        let (mut rig, user) = (Rig::new(), users("AAAA", "t").get("u").unwrap().clone());
        let link = rig.subscriber(client("c", 60), "t", QoS::AtLeastOnce);
        let session = rig.hub.links[&link].session.unwrap();
        rig.hub.set_user(session, user);
        rig.deliver("t", "sent, and not acknowledged");
        assert_eq!(rig.messages(link).len(), 1);
        let saved = rig.hub.save(true).unwrap();
        rig.hub = Hub { last_id: 1000, ..Rig::new().hub };
        rig.hub.restore(saved, Some(&later), rig.now);
        let (connect, user, wake) = (client("c", 60).into(), later.get("u").unwrap().clone(), Arc::default());
        let link = rig.hub.connect(Arrival { version: Version::Five, connect, user, wake }, rig.now).unwrap();
        let [Packet::ConnectAck(ack), rest @ ..] = &rig.receive(link)[..] else { panic!() };
        assert_eq!(ack.session_present.then_some(rest.len()), resent);
    }
}

/// Grants that were first given under policy 1, last changed under `changed_at`, and cover all from `since`.
fn grants(since: u64, changed_at: u64) -> Option<Coverage> {
    Some(Coverage { since, changed_at, granted_since: 1, wider_views: vec![ViewId::FULL], still_granted: None })
}

/// The client `away` has one message in flight and one queued, and the second is retained too.
fn holding_messages(coverage: Option<Coverage>) -> Rig {
    let mut rig = Rig::new();
    rig.hub.set_coverage(coverage, rig.now);
    let away = rig.subscriber(client("away", 60), "a", QoS::AtLeastOnce);
    rig.deliver("a", "in flight");
    assert_eq!(rig.messages(away).len(), 1);
    let (own, _) = rig.connect(client("own", 0));
    rig.send(own, Publish { retain: true, ..publish("a", QoS::AtLeastOnce) });
    rig.carry();
    rig
}

/// How many messages `away` gets when it comes back, and how many a new subscriber gets.
fn held(rig: &mut Rig) -> (usize, usize) {
    let (away, was_there) = rig.connect(client("away", 60));
    assert!(was_there);
    let newcomer = rig.subscriber(client("new", 0), "a", QoS::AtLeastOnce);
    (rig.messages(away).len(), rig.messages(newcomer).len())
}

#[test]
fn narrowing_or_revoking_drops_messages_and_widening_keeps_them_even_across_a_restart() {
    let cases = [(grants(1, 1), (2, 1)), (grants(1, 5), (2, 1)), (grants(5, 5), (0, 0)), (None, (0, 0))];
    for (later, expected) in cases {
        for is_stopped in [false, true] {
            let mut rig = holding_messages(grants(1, 1));
            if is_stopped {
                rig.restart(true);
            }
            assert_eq!(rig.hub.set_coverage(later.clone(), rig.now), expected == (0, 0));
            rig.restart(true);
            assert_eq!(held(&mut rig), expected, "{later:?}, stopped: {is_stopped}");
        }
    }
}

#[test]
fn a_narrowing_is_announced_once_and_spares_what_is_read_after_it() {
    let mut rig = holding_messages(grants(1, 1));
    let watcher = rig.subscriber(client("watcher", 0), "$SYS/#", QoS::AtLeastOnce);
    rig.hub.set_coverage(grants(5, 5), rig.now);
    rig.deliver("a", "later");
    assert!(!rig.hub.set_coverage(grants(5, 5), rig.now));
    assert_eq!(rig.messages(watcher).len(), 1);
    assert_eq!(held(&mut rig), (1, 0));
    let event = Event::opaque("late").unwrap();
    assert_eq!([ViewId::FULL, ViewId(1)].map(|view| rig.hub.admits(view, &event, rig.now)), [false, true]);
    rig.hub.set_coverage(None, rig.now);
    assert!(!rig.hub.admits(ViewId(1), &event, rig.now));
}

#[test]
fn state_that_names_no_policy_is_kept_unless_the_grant_was_ever_narrowed() {
    for (present, expected) in [(grants(1, 5), (2, 1)), (grants(5, 5), (0, 0))] {
        let mut rig = holding_messages(None);
        rig.restart(true);
        rig.hub.set_coverage(present, rig.now);
        assert_eq!(held(&mut rig), expected);
    }
}
