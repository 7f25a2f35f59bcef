"""The MQTT gateway's own promises: grants, users, restarts and bad input."""

import json
import socket
import subprocess
import threading

import pytest
from conftest import PATIENCE, eventually
from mqtt_client import V3, V5, Mqtt

NOT_AUTHORIZED = 0x87
LISTEN = "gateway mqtt s --listen 127.0.0.1:0"


def gateway_of(domain, name, *grants, flags=""):
    domain.enrol(name, *grants)
    return domain.start(name, f"{LISTEN} {flags}")


def stored_topics(domain):
    lines = domain.admin("sub s --from start --no-follow --meta").stdout.splitlines()
    return [json.loads(line)["topic"] for line in lines]


def test_a_denied_publish_never_looks_like_success(domain):
    domain.admin("stream add s")
    limited = gateway_of(domain, "plant", "publish s --topic plant/# --where 'temp < 100'")
    reader = gateway_of(domain, "office", "subscribe s")
    for gateway, topic, payload in [
        (limited, "office/1", '{"temp":1}'),
        (limited, "plant/1", '{"temp":101}'),
        (reader, "plant/1", "x"),
    ]:
        assert Mqtt(gateway, V5).publish(topic, payload) == NOT_AUTHORIZED
        assert Mqtt(gateway, V3).publish(topic, payload) is None
        hasty = Mqtt(gateway, V5)
        hasty.publish(topic, payload, 0)
        hasty.await_close()
    assert Mqtt(limited, V5).subscribe("#") == NOT_AUTHORIZED and Mqtt(limited, V3).subscribe("#") == 0x80
    client = Mqtt(limited, V3)
    assert client.publish("plant/1", '{"temp":99}') == 0 and stored_topics(domain) == ["plant/1"]

    domain.admin("grant plant subscribe s")
    eventually(lambda: client.subscribe("#") == 0)
    domain.admin("revoke plant")
    client.await_close()
    assert "revoked" in limited.exits(3).stderr and 'temp":' not in limited.stderr


def test_only_a_field_list_changes_the_bytes(domain):
    domain.admin("stream add s")
    sender = Mqtt(gateway_of(domain, "plant", "publish s"), V5)
    filtered = Mqtt(gateway_of(domain, "office", "subscribe s --where 'temp > 5'"), V5)
    listed = Mqtt(gateway_of(domain, "vendor", "subscribe s --fields temp,$topic"), V3)
    assert filtered.subscribe("a") == listed.subscribe("a") == 0
    for payload in ["opaque", '{"temp":1}', '{ "temp": 9.0, "owner": "Ada" }']:
        sender.publish("a", payload)
    assert filtered.receive().payload == b'{ "temp": 9.0, "owner": "Ada" }'
    assert [listed.receive().payload for _ in range(2)] == [b'{"temp":1}', b'{"temp":9.0}']
    eventually(lambda: [view["withheld"] for view in domain.admin("status --json").json()["views"]] == [0, 1, 1])


def test_a_publish_is_acknowledged_only_once_the_relay_has_it(domain):
    domain.admin("stream add s")
    client, outcomes = Mqtt(gateway_of(domain, "plant", "publish s"), V5), []
    domain.authority.kill()
    waiting = threading.Thread(target=lambda: outcomes.append(client.publish("a")), daemon=True)
    waiting.start()
    waiting.join(1)
    assert outcomes == []
    domain.start("admin", "serve")
    waiting.join(PATIENCE)
    assert outcomes == [0] and stored_topics(domain) == ["a"]


@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_sessions_and_retained_messages_outlast_the_gateway(domain, ending):
    domain.admin("stream add s")
    sender = Mqtt(gateway_of(domain, "plant", "publish s"), V5)
    domain.enrol("office", "subscribe s")
    sender.publish("state", "from before its first start", retain=True)
    gateway = domain.start("office", LISTEN)
    away = Mqtt(gateway, V3, "meter-reader", keep=600)
    away.subscribe("jobs", 1)
    away.leave()
    eventually(lambda: b"jobs" in (domain.folder / "office/gateways/s@acme-default.mqtt").read_bytes())
    sender.publish("jobs", "1")
    getattr(gateway, ending)()
    sender.publish("jobs", "2")

    back = Mqtt(domain.start("office", LISTEN), V3, "meter-reader", keep=600)
    back.subscribe("state")
    received = [one.payload for one in back.receive_until(b"from before its first start")]
    assert received == [b"1", b"2"] or (ending == "kill" and received == [b"1", b"1", b"2"])


@pytest.mark.parametrize("mode", ["broker --trust-broker", "mesh --index site", "relay --retain 0"])
def test_other_kinds_of_stream_carry_mqtt_too(domain, mode):
    domain.enrol("broker", flags="--kind broker")
    domain.admin(f"stream add s --mode {mode}")
    if mode.startswith("broker"):
        domain.start("broker", "broker --listen 127.0.0.1:0 --platform trusted")
    receiver = Mqtt(gateway_of(domain, "office", "subscribe s"), V5)
    receiver.subscribe("plant/+", 1)
    assert Mqtt(gateway_of(domain, "plant", "publish s"), V5).publish("plant/7", '{"site": "north"}') == 0
    assert receiver.receive().payload == b'{"site": "north"}'


def test_each_user_is_held_to_its_own_topics_and_sessions(domain):
    domain.admin("stream add s")
    assert "needs TLS and a users file" in domain.run("admin", "gateway mqtt s --listen 192.0.2.1:8883", 2).stderr
    request = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem -subj /CN=gateway"
    )
    subprocess.run(
        ["openssl", *request.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=domain.folder, check=True
    )

    def add(name, topics=""):
        return name, domain.admin(f"gateway user {name} --users users.toml {topics}").stdout.strip()

    boiler, screen = (
        add("boiler", "--publish plant/7/# --subscribe orders/7"),
        add("screen", "--subscribe plant/+/temp"),
    )
    gateway = domain.start("admin", f"{LISTEN} --users users.toml --cert cert.pem --key key.pem")

    def connect(login, version=V5, name="", **options):
        return Mqtt(gateway, version, name, login=login, ca=domain.folder / "cert.pem", **options)

    for version in (V3, V5):
        assert connect(None, version).outcome == "Not authorized"
        assert connect(("boiler", screen[1]), version).outcome == "Bad user name or password"
        assert connect(boiler, version, will={"topic": "plant/8"}).outcome == "Not authorized"
    receiver, sender = connect(screen, name="same", keep=600), connect(boiler, name="same", keep=600)
    assert not sender.was_there and receiver.subscribe("#") == 0 and receiver.subscribe("orders/7") == NOT_AUTHORIZED
    assert [sender.publish(topic) for topic in ("plant/8/temp", "plant/7/key", "plant/7/temp")] == [
        NOT_AUTHORIZED,
        0,
        0,
    ]
    assert receiver.receive().topic == "plant/7/temp"

    renewed = add("boiler")
    sender.await_close()
    assert connect(boiler).outcome != 0 and connect(renewed).outcome == 0
    (domain.folder / "users.toml").write_text("half an edit")
    gateway.await_words("going on with what it last held")
    assert connect(renewed).outcome == 0
    assert not any(password in gateway.terminate().stderr for _, password in (boiler, screen, renewed))


@pytest.mark.parametrize(
    ("packet", "reason"),
    [
        (b"\x36\x06\0\x01t\0\x01\0", 0x81),
        (b"\x30\x04\0\x01#\0", 0x90),
        (b"\x30\xff\xff\xff\x7f", 0x95),
        (b"\xd0\0", 0x82),
    ],
)
def test_a_malformed_packet_closes_only_its_client(gateways, topic, packet, reason):
    bystander = Mqtt(gateways.near, V5)
    with socket.create_connection(("127.0.0.1", gateways.near.port), PATIENCE) as connection:
        connection.sendall(b"\x10\x0d\0\x04MQTT\x05\x02\0\0\0\0\0" + packet)
        answer = connection.makefile("rb").read()
    last = answer[2 + answer[1] :]
    assert (answer[0], last[0], last[2]) == (0x20, 0xE0, reason)
    assert bystander.publish(topic) == 0


@pytest.mark.parametrize("version", [V3, V5])
def test_websockets_carry_mqtt_and_other_sites_pages_need_a_password(domain, version):
    domain.admin("stream add s")
    gateway = gateway_of(domain, "plant", "publish s", "subscribe s")
    page, plain = Mqtt(gateway, version, page="http://localhost:3000"), Mqtt(gateway, version)
    assert page.subscribe("#", 1) == 1 and plain.subscribe("#", 1) == 1
    for payload in (b"small", bytes(range(256)) * 3000):
        assert page.publish("t", payload) == 0
        assert page.receive().payload == payload and plain.receive().payload == payload
    for origin in ("https://other.example", "null", "http://localhost.other.example"):
        assert Mqtt(gateway, version, page=origin).outcome == NOT_AUTHORIZED

    password = domain.admin("gateway user page --users users.toml --publish t").stdout.strip()
    guarded = domain.start("plant", f"{LISTEN} --name guarded --users users.toml")
    assert Mqtt(guarded, version, page="https://other.example", login=("page", password)).publish("t") == 0
