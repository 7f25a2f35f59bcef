"""paho-mqtt, made to wait for each answer."""

import queue
import socket

import paho.mqtt.client as paho
from conftest import PATIENCE
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

V3, V5 = paho.MQTTv311, paho.MQTTv5


def properties(packet, **values):
    made = Properties(getattr(PacketTypes, packet))
    for name, value in values.items():
        setattr(made, name, value)
    return made


class Mqtt:
    def __init__(self, gateway, version, name="", *, keep=0, will=None, login=None, ca=None, keepalive=60, page=None):
        """`keep` is how many seconds its session should outlast it. With `page`, it is a WebSocket from that origin."""
        self._answers, self._messages = queue.Queue(), queue.Queue()
        session = {"clean_session": not keep} if version == V3 else {}
        self.paho = paho.Client(
            paho.CallbackAPIVersion.VERSION2,
            name,
            protocol=version,
            transport="websockets" if page else "tcp",
            reconnect_on_failure=False,
            **session,
        )
        self.paho.ws_set_options(headers={"Origin": page})
        self.paho.on_message = lambda _client, _data, message: self._messages.put(message)
        for kind in ("connect", "publish", "subscribe", "unsubscribe", "disconnect"):
            setattr(
                self.paho, f"on_{kind}", lambda _client, _data, *answer, kind=kind: self._answers.put((kind, *answer))
            )
        if will:
            self.paho.will_set(**will)
        if login:
            self.paho.username_pw_set(*login)
        if ca:
            self.paho.tls_set(str(ca))
        lasting = {"clean_start": not keep, "properties": properties("CONNECT", SessionExpiryInterval=keep)}
        self.paho.connect("127.0.0.1", gateway.port, keepalive, **(lasting if version == V5 else {}))
        self.paho.loop_start()
        flags, self.outcome, self.properties = self._answer("connect")
        self.was_there = flags.session_present

    def subscribe(self, topic, qos=0, **options):
        self.paho.subscribe(topic, qos, **options)
        return self._answer("subscribe")[1][0].value

    def unsubscribe(self, topic):
        self.paho.unsubscribe(topic)
        self._answer("unsubscribe")

    def publish(self, topic, payload=b"x", qos=1, **options):
        """The reason code, or None if the connection was closed instead."""
        self.paho.publish(topic, payload, qos, **options)
        kind, _, reason, _ = self._answers.get(timeout=PATIENCE)
        return reason.value if kind == "publish" else None

    def receive(self):
        return self._messages.get(timeout=PATIENCE)

    def receive_until(self, last):
        """The messages before the one with that payload, which shows that no other is on its way."""
        messages = []
        while (message := self.receive()).payload != last:
            messages.append(message)
        return messages

    def await_close(self):
        self._answer("disconnect")

    def leave(self):
        self.paho.disconnect()
        self.await_close()

    def vanish(self):
        self.paho.socket().shutdown(socket.SHUT_RDWR)

    def _answer(self, expected):
        kind, *answer = self._answers.get(timeout=PATIENCE)
        assert kind == expected, answer
        return answer
