"""What an MQTT gateway does with retained and queued messages when its grant changes."""

import pytest
from conftest import eventually
from mqtt_client import V5, Mqtt

LISTEN = "gateway mqtt s --listen 127.0.0.1:0"
SECRET = b'{"n":1,"ssn":"SECRET"}'
END = b'{"n":0}'


@pytest.fixture(params=["relay", "broker", "mesh"])
def mode(request, domain):
    if request.param == "broker":
        domain.enrol("broker", flags="--kind broker")
        domain.start("broker", "broker --listen 127.0.0.1:0 --platform trusted")
    domain.admin(f"stream add s --mode {request.param} {'--trust-broker' * (request.param == 'broker')}")
    return request.param


def holding_a_secret(domain, limits=""):
    """A gateway that has retained its own client's message, and queued it for the client `away`."""
    domain.enrol("gw", "publish s", f"subscribe s {limits}")
    gateway = domain.start("gw", LISTEN)
    away, own = Mqtt(gateway, V5, "away", keep=600), Mqtt(gateway, V5)
    assert away.subscribe("#", 1) == 1 and own.subscribe("#") == 0
    away.leave()
    own.publish("bed/1", SECRET, retain=True)
    assert own.receive().payload == SECRET
    return gateway


def held(gateway):
    """What `away` and a new client get of earlier messages."""
    away, newcomer = Mqtt(gateway, V5, "away", keep=600), Mqtt(gateway, V5)
    assert away.was_there and newcomer.subscribe("#", 1) == 1
    Mqtt(gateway, V5).publish("bed/end", END)
    return [[message.payload for message in client.receive_until(END)] for client in (away, newcomer)]


def is_on_disk(domain):
    return any(b"SECRET" in file.read_bytes() for file in (domain.folder / "gw/gateways").glob("*.mqtt"))


def test_narrowing_drops_messages_while_the_gateway_runs(domain, mode):
    gateway = holding_a_secret(domain)
    eventually(lambda: is_on_disk(domain))
    domain.admin("grant gw subscribe s --fields n,$topic --replace")
    gateway.await_words("dropped retained and queued messages")
    eventually(lambda: not is_on_disk(domain))
    assert held(gateway) == [[], []]


def test_narrowing_drops_messages_and_the_backlog_while_it_is_stopped(domain, mode):
    holding_a_secret(domain).terminate()
    domain.enrol("ward", "publish s")
    assert Mqtt(domain.start("ward", LISTEN), V5).publish("bed/2", SECRET, retain=True) == 0
    domain.admin("grant gw subscribe s --fields n,$topic --replace")
    # A broker can give the backlog in the narrower view.
    backlog = [b'{"n":1}'] if mode == "broker" else []
    assert held(domain.start("gw", LISTEN)) == [backlog, []] and not is_on_disk(domain)


@pytest.mark.parametrize("is_running", [True, False])
def test_a_revoked_gateway_keeps_nothing(domain, is_running):
    domain.admin("stream add s")
    gateway = holding_a_secret(domain)
    eventually(lambda: is_on_disk(domain))
    if not is_running:
        gateway.terminate()
    domain.admin("revoke gw")
    (gateway if is_running else domain.spawn("gw", LISTEN)).exits(3)
    assert not is_on_disk(domain)


def test_rotation_and_lifting_the_limits_lose_nothing(domain):
    domain.admin("stream add s")
    gateway = holding_a_secret(domain, "--topic bed/#")
    domain.admin("rotate s")
    gateway.terminate()
    domain.admin("grant gw subscribe s --replace")
    assert held(domain.start("gw", LISTEN)) == [[SECRET], [SECRET]]


@pytest.mark.parametrize("is_running", [True, False])
def test_a_further_grant_loses_nothing(domain, is_running):
    domain.admin("stream add s")
    gateway = holding_a_secret(domain, "--topic bed/#")
    if not is_running:
        gateway.terminate()
    domain.admin("grant gw subscribe s --topic ward/#")
    assert held(gateway if is_running else domain.start("gw", LISTEN)) == [[SECRET], [SECRET]]


@pytest.mark.parametrize(
    ("limits", "kept"),
    [("--topic bed/+", [SECRET]), ("--where n>=0", [SECRET]), ("--where n=0", []), ("--where n<>1", [])],
)
def test_what_the_narrower_grant_still_covers_stays(domain, limits, kept):
    domain.admin("stream add s")
    holding_a_secret(domain).terminate()
    domain.admin(f"grant gw subscribe s {limits} --replace")
    assert held(domain.start("gw", LISTEN)) == [kept, kept]


def test_messages_outlast_an_extra_grant_that_expires(domain):
    domain.admin("stream add s")
    gateway = holding_a_secret(domain, "--where n<10")
    eventually(lambda: is_on_disk(domain))
    domain.admin("grant gw subscribe s --where n<100 --until 2s")
    eventually(lambda: "100" not in domain.admin("grants").stdout)
    gateway.kill()
    assert held(domain.start("gw", LISTEN)) == [[SECRET], [SECRET]]
