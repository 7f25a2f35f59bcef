"""paho-mqtt through two gateways on different members."""

import json
import time

import pytest
from mqtt_client import V3, V5, Mqtt, properties
from paho.mqtt.subscribeoptions import SubscribeOptions

both_versions = pytest.mark.parametrize("version", [V3, V5], ids=["3.1.1", "5"])


def payloads(messages):
    return [message.payload for message in messages]


@both_versions
def test_wildcards_and_unsubscribing(gateways, topic, version):
    sender, receiver = Mqtt(gateways.near, version), Mqtt(gateways.far, version)
    for wanted in ("+/temp", "hall/#", "hall/+", "gone"):
        assert receiver.subscribe(f"{topic}/{wanted}") == 0
    receiver.unsubscribe(f"{topic}/gone")
    for name in ("a/temp", "a/b/temp", "hall", "gone", "hall/temp", "hallway", "/temp"):
        sender.publish(f"{topic}/{name}", name)
    sender.publish(f"{topic}/hall", "end")
    assert payloads(receiver.receive_until(b"end")) == [b"a/temp", b"hall", b"hall/temp", b"/temp"]


@both_versions
@pytest.mark.parametrize("their_version", [V3, V5], ids=["to 3.1.1", "to 5"])
def test_each_qos_is_the_lower_of_the_two_sides(gateways, topic, version, their_version):
    sender, receivers = Mqtt(gateways.far, version), [Mqtt(gateways.near, their_version) for _ in range(3)]
    assert [receiver.subscribe(topic, qos) for qos, receiver in enumerate(receivers)] == [0, 1, 2]
    for sent in range(3):
        for n in range(30):
            assert sender.publish(topic, str(n), sent) == 0
        for asked, receiver in enumerate(receivers):
            received = [receiver.receive() for _ in range(30)]
            assert [(int(one.payload), one.qos) for one in received] == [(n, min(sent, asked)) for n in range(30)]


@both_versions
def test_payloads_arrive_byte_for_byte(gateways, topic, version):
    sender, receiver = Mqtt(gateways.near, version), Mqtt(gateways.far, version)
    receiver.subscribe(topic, 1)
    pretty = b' {\r\n "a" : 1.50, "b": "\\u00e9"\n}\n'
    for payload in [
        b"",
        bytes(range(256)),
        pretty,
        b'{"a":1,"a":2}',
        b"{broken",
        b"[1]",
        b'{"a":"\xff"}',
        bytes(1_000_000),
    ]:
        sender.publish(topic, payload)
        assert receiver.receive().payload == payload
    shown = gateways.admin(f"sub s --from start --no-follow --topic {topic} --where 'a = 1.5'").stdout
    assert [json.loads(line) for line in shown.splitlines()] == [{"a": 1.5, "b": "é"}]


@both_versions
def test_retained_messages_are_replaced_and_cleared(gateways, topic, version):
    sender, live, late = Mqtt(gateways.near, version), Mqtt(gateways.far, version), Mqtt(gateways.far, version)
    live.subscribe(f"{topic}/#")
    for name, payload in [("a", "old"), ("a", "new"), ("b", "cleared"), ("b", "")]:
        sender.publish(f"{topic}/{name}", payload, retain=True)
        assert not live.receive().retain
    late.subscribe(f"{topic}/#", 1)
    sender.publish(topic, "end")
    assert [(one.topic, one.payload, one.retain) for one in late.receive_until(b"end")] == [
        (f"{topic}/a", b"new", True)
    ]


@both_versions
def test_a_will_is_sent_only_for_a_client_that_did_not_say_goodbye(gateways, topic, version):
    watcher = Mqtt(gateways.far, version)
    watcher.subscribe(topic, 1)
    Mqtt(gateways.near, version, will={"topic": topic, "payload": "polite", "qos": 1}).leave()
    Mqtt(gateways.near, version, will={"topic": topic, "payload": "lost", "qos": 1, "retain": True}).vanish()
    assert watcher.receive().payload == b"lost"
    watcher.subscribe(topic, 1)
    assert watcher.receive().retain

    silent = Mqtt(gateways.near, version, will={"topic": topic, "payload": "silent"}, keepalive=1)
    silent.paho.loop_stop()
    assert watcher.receive().payload == b"silent"


@both_versions
def test_a_persistent_session_keeps_its_subscriptions_and_messages(gateways, topic, version):
    sender, first = Mqtt(gateways.near, version), Mqtt(gateways.far, version, topic, keep=600)
    first.subscribe(topic, 2)
    first.leave()
    for n in range(5):
        sender.publish(topic, str(n), 2)
    second = Mqtt(gateways.far, version, topic, keep=600)
    assert (first.was_there, second.was_there) == (False, True)
    assert [int(second.receive().payload) for _ in range(5)] == list(range(5))
    assert not Mqtt(gateways.far, version, topic).was_there
    second.await_close()


@both_versions
def test_a_shared_subscription_gives_each_message_to_one_member(gateways, topic, version):
    sender, members = Mqtt(gateways.near, version), [Mqtt(gateways.far, version) for _ in range(3)]
    for member, group in zip(members, ["g", "g", "other"], strict=True):
        member.subscribe(f"$share/{group}/{topic}/+", 1)
        member.subscribe(topic, 1)
    for n in range(10):
        sender.publish(f"{topic}/job", str(n))
    sender.publish(topic, "end")
    one, two, other = (payloads(member.receive_until(b"end")) for member in members)
    assert len(one) == len(two) == 5 and sorted(one + two) == other


@both_versions
def test_expired_messages_and_sessions_are_gone(gateways, topic, version):
    sender, away, brief = (
        Mqtt(gateways.near, V5),
        Mqtt(gateways.far, version, topic, keep=600),
        Mqtt(gateways.far, V5, f"{topic}b", keep=1),
    )
    away.subscribe(topic, 1)
    away.leave()
    brief.leave()
    for payload, seconds in [("stale", 1), ("fresh", 600)]:
        sender.publish(topic, payload, properties=properties("PUBLISH", MessageExpiryInterval=seconds))
    time.sleep(2)
    message = Mqtt(gateways.far, version, topic, keep=600).receive()
    assert message.payload == b"fresh" and (version == V3 or message.properties.MessageExpiryInterval < 599)
    assert not Mqtt(gateways.far, V5, f"{topic}b", keep=1).was_there


def test_properties_arrive_whole_and_in_order(gateways, topic):
    sender, receiver, old = Mqtt(gateways.near, V5), Mqtt(gateways.far, V5), Mqtt(gateways.far, V3)
    receiver.subscribe(topic, properties=properties("SUBSCRIBE", SubscriptionIdentifier=77))
    old.subscribe(topic)
    sent = {
        "UserProperty": [("b", "1"), ("a", ""), ("b", "é"), ("$mqtt.retain", "1"), ("", "x" * 300)],
        "ContentType": "text/plain",
        "ResponseTopic": "replies/7",
        "CorrelationData": b"\0\xff",
        "PayloadFormatIndicator": 1,
    }
    assert sender.publish(topic, "hello", properties=properties("PUBLISH", **sent)) == 0
    received = receiver.receive().properties
    assert {name: getattr(received, name) for name in sent} == sent and received.SubscriptionIdentifier == [77]
    assert old.receive().payload == b"hello"


def test_subscription_options(gateways, topic):
    client, other = Mqtt(gateways.near, V5), Mqtt(gateways.far, V5)
    assert client.properties.AssignedClientIdentifier
    other.subscribe(topic)
    other.publish(topic, "earlier", retain=True)
    other.receive()
    client = Mqtt(gateways.far, V5)
    client.subscribe(topic, options=SubscribeOptions(1, noLocal=True, retainAsPublished=True, retainHandling=2))
    client.publish(topic, "own")
    other.publish(topic, "theirs", retain=True)
    message = client.receive()
    assert (message.payload, message.retain) == (b"theirs", True)


def test_other_publishers_reach_mqtt_clients(gateways, topic):
    receiver = Mqtt(gateways.far, V5)
    receiver.subscribe(topic, 2)
    (gateways.folder / "rows.csv").write_text("city,temp\nOslo,4\n")
    gateways.admin(f"pub s rows.csv --topic {topic}")
    assert receiver.receive().payload == b'{"city":"Oslo","temp":4}'
