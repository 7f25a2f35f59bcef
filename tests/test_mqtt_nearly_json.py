"""Payloads that devices mean as JSON, and that are not quite."""

import base64
import json

from conftest import eventually
from mqtt_client import V5, Mqtt

MENDED = [b'{"t":18.5,"rh":nan}', b'{"t":19.5}\0']
FLAWED = [b'{"t":20.5,"a":1,"a":2}', b'{"t":21.5,"unit":"\xb0C"}']


def test_nearly_json_has_fields_and_keeps_its_bytes_and_the_rest_is_counted(domain):
    domain.admin("stream add s")
    domain.enrol("gw", "publish s", "subscribe s")
    domain.enrol("rows", "subscribe s --where t>15")
    domain.enrol("columns", "subscribe s --fields t,rh")
    gateway = domain.start("gw", "gateway mqtt s --listen 127.0.0.1:0")
    client = Mqtt(gateway, V5)
    client.subscribe("#", 1)
    for number, payload in enumerate(MENDED + FLAWED):
        assert client.publish(f"tele/{number}", payload) == 0
        assert client.receive().payload == payload

    def history(home):
        return [json.loads(line) for line in domain.run(home, "sub s --from start --no-follow").stdout.splitlines()]

    assert history("columns") == [{"t": 18.5, "rh": None}, {"t": 19.5}]
    assert [(row["t"], base64.b64decode(row["$base64"])) for row in history("rows")] == [
        (18.5, MENDED[0]),
        (19.5, MENDED[1]),
    ]
    gateway.await_words('"tele/2" repeats a name')
    gateway.await_words('"tele/3" is not UTF-8')
    eventually(lambda: [view["withheld"] for view in domain.admin("status --json").json()["views"]] == [0, 2, 2])
    assert domain.admin("doctor").stdout.count("withheld 2 events") == 2
