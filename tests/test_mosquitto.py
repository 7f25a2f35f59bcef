"""mosquitto_pub and mosquitto_sub through two gateways on different members."""

import shlex
import time

import pytest


class Clients:
    def __init__(self, gateways, version):
        self._gateways, self.version = gateways, version

    def pub(self, arguments):
        return self.launch("mosquitto_pub", self._gateways.near, arguments).exits()

    def sub(self, arguments, gateway=None):
        """Returns once it has subscribed."""
        return self.launch("mosquitto_sub", gateway or self._gateways.far, f"-d {arguments}").await_words("Subscribed")

    def launch(self, program, gateway, arguments):
        where = f"-h 127.0.0.1 -p {gateway.port} -V {self.version} "
        return self._gateways.launch("stdbuf", "-oL", program, *shlex.split(where + arguments))


def printed(subscriber):
    return [line for line in subscriber.exits().stdout.splitlines() if not line.startswith(("Client ", "Subscribed"))]


@pytest.fixture(params=["311", "5"])
def clients(request, gateways):
    return Clients(gateways, request.param)


def test_wildcards_and_each_qos(clients, topic):
    subscriber = clients.sub(f"-t {topic}/+/temp -t {topic}/hall/# -q 2 -C 3 -F '%t %q %p'")
    for name, qos in [("a/b/temp", 2), ("a/temp", 2), ("hall", 1), ("hall/x/y", 0)]:
        clients.pub(f"-t {topic}/{name} -q {qos} -m hello")
    assert sorted(printed(subscriber)) == [f"{topic}/{rest} hello" for rest in ("a/temp 2", "hall 1", "hall/x/y 0")]


def test_a_binary_file_arrives_byte_for_byte(clients, gateways, topic):
    (gateways.folder / topic).write_bytes(bytes(range(256)))
    subscriber = clients.sub(f"-t {topic} -C 1 -F %x")
    clients.pub(f"-t {topic} -f {topic}")
    assert printed(subscriber) == [bytes(range(256)).hex()]


def test_retained_messages(clients, topic):
    live = clients.sub(f"-t {topic}/+ -C 3 -F %r")
    for arguments in ("a -m cleared", "a -n", "b -m kept"):
        clients.pub(f"-q 1 -r -t {topic}/{arguments}")
    assert printed(live) == ["0"] * 3
    assert printed(clients.sub(f"-t {topic}/+ -C 1 -F '%r %p'")) == ["1 kept"]


def test_wills(clients, gateways, topic):
    watcher = clients.sub(f"-t {topic} -C 1")
    clients.pub(f"-t other/{topic} -q 1 -n --will-topic {topic} --will-payload polite")
    clients.sub(f"-t other/{topic} --will-topic {topic} --will-payload lost", gateways.near).kill()
    assert printed(watcher) == ["lost"]


def test_persistent_sessions_and_expiry(clients, gateways, topic):
    session = f"-c -i {topic} -q 1"
    clients.sub(f"{session} -t {topic} -E").exits()
    Clients(gateways, "5").pub(f"-t {topic} -q 1 -m stale -D publish message-expiry-interval 1")
    clients.pub(f"-t {topic} -q 1 -m waited")
    time.sleep(2)
    back = clients.launch("mosquitto_sub", gateways.far, f"{session} -t other/{topic} -C 1")
    assert printed(back) == ["waited"]


def test_shared_subscriptions(clients, topic):
    members = [clients.sub(f"-t $share/g/{topic} -q 1 -C 2") for _ in range(2)]
    for n in range(4):
        clients.pub(f"-t {topic} -q 1 -m {n}")
    assert sorted(printed(member) for member in members) == [["0", "2"], ["1", "3"]]


def test_user_properties(clients, gateways, topic):
    subscriber = clients.sub(f"-t {topic} -C 1 -F '%p|%P|%C'")
    properties = "-D publish user-property b 1 -D publish user-property a 2 -D publish content-type text/plain"
    Clients(gateways, "5").pub(f"-t {topic} -m hello {properties}")
    assert printed(subscriber) == ["hello|b:1 a:2|text/plain" if clients.version == "5" else "hello||"]
