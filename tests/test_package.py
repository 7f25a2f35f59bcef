"""The Python package."""

import asyncio
import contextlib
import json
import logging
import os
import pickle
import signal
import sys
import threading
from datetime import datetime, timedelta, timezone
from fractions import Fraction
from importlib.resources import files
from pathlib import Path

import pytest
from conftest import PATIENCE, eventually

import sealbus
from sealbus import Client, Event, Filter, aio

READINGS = [{"site": "north" if n % 2 else "south", "n": n, "secret": "x"} for n in range(200)]
GRANTED = [{"site": "north", "n": n} for n in range(1, 200, 2)]
MANUAL = (Path(__file__).parents[1] / "docs/python.md").read_text()
EXAMPLES = [block.split("```")[0] for block in MANUAL.split("```python")[1:]]
RESUMING = next(example for example in EXAMPLES if "stored_events" in example)
RESUMING_WITH_ASYNCIO = """
import asyncio, itertools, json, pathlib, sealbus

async def main(state=pathlib.Path("readings.state")):
    async with sealbus.aio.Client.open("alice") as client:
        run, done = json.loads(state.read_text()) if state.exists() else (None, 0)
        done += await client.stored_events("weather", run) if run else 0
        async with client.publisher("weather") as publisher:
            state.write_text(json.dumps([publisher.run, done]))
            for line in itertools.islice(open("readings.jsonl"), done, None):
                await publisher.publish(line)

asyncio.run(main())
"""


@pytest.fixture(params=["relay", "broker", "mesh"])
def homes_in_each_mode(request, domain):
    if request.param == "broker":
        domain.enrol("broker", flags="--kind broker")
        domain.admin("attest allow " + json.loads(domain.run("broker", "attest measure --json").stdout)["measurement"])
        domain.start("broker", "broker --listen 127.0.0.1:0 --platform simulated")
    flags = {"relay": "", "broker": "--danger-simulated", "mesh": "--index site"}[request.param]
    domain.admin(f"stream add s --mode {request.param} {flags}")
    limited = "subscribe s --where \"site = 'north'\" --fields site,n"
    return domain.enrol("alice", "publish s"), domain.enrol("bob", limited)


@pytest.fixture
def admin(domain):
    domain.admin("stream add s")
    with Client.open(domain.folder / "admin") as client:
        yield client


def test_threads_publish_and_subscribe(homes_in_each_mode):
    alice, bob = (Client.open(home) for home in homes_in_each_mode)
    with alice, bob, bob.subscribe("s") as subscription:
        with alice.publisher("s") as publisher:
            for reading in READINGS:
                publisher.publish(reading)
        assert [subscription.recv(PATIENCE).json() for _ in GRANTED] == GRANTED


def test_tasks_publish_and_subscribe(homes_in_each_mode):
    async def publish():
        async with aio.Client.open(homes_in_each_mode[0]) as alice, alice.publisher("s") as publisher:
            for reading in READINGS:
                await publisher.publish(reading)

    async def main():
        async with aio.Client.open(homes_in_each_mode[1]) as bob, bob.subscribe("s") as subscription:
            publishing, received = asyncio.create_task(publish()), []
            while len(received) < len(GRANTED):
                # A wait that is cancelled must lose nothing.
                with contextlib.suppress(asyncio.TimeoutError):
                    received.append((await asyncio.wait_for(subscription.recv(), 0.001)).json())
            await publishing
            return received

    assert asyncio.run(asyncio.wait_for(main(), PATIENCE)) == GRANTED


def test_an_event_keeps_all_its_parts_and_shows_none_in_its_repr(admin):
    time = datetime(2024, 2, 29, 12, 0, 0, 123456, timezone.utc)
    with admin.publisher("s") as publisher:
        publisher.publish('{"price": 1.50}', topic="plant/7", time=time, metadata={"unit": "kr"})
        publisher.publish(b"\0\xff", time_ns=1)
        assert publisher.finish().events == 2
    first, second = admin.subscribe("s", start="start", follow=False)
    assert first == Event(
        b'{"price": 1.50}', True, first.time_ns, "plant/7", (("unit", "kr"),), "admin", publisher.run, 0, first.id
    )
    assert first.id != second.id
    assert (first.time, second.content, second.time_ns, second.is_json) == (time, b"\0\xff", 1, False)
    assert "price" not in repr(first) and "plant" not in repr(first)
    assert pickle.loads(pickle.dumps(first)) == first
    assert list(admin.subscribe("s", start="start", follow=False, topic="plant/+", where="price > 1")) == [first]


def test_a_durable_subscription_commits_unless_its_block_fails(admin):
    with admin.publisher("s") as publisher:
        for n in range(3):
            publisher.publish({"n": n})
    options = {"start": "start", "durable": "d", "follow": False}
    with admin.subscribe("s", **options) as subscription:
        assert next(subscription).seq == 0
        with pytest.raises(sealbus.InUse):
            admin.subscribe("s", **options)
    with pytest.raises(KeyError), admin.subscribe("s", **options) as subscription:
        next(subscription).json()["missing"]
    assert [event.seq for event in admin.subscribe("s", **options)] == [1, 2]


def test_last_values_and_an_erasure(domain, admin):
    domain.admin("stream add parts --partition-by customer")
    with admin.publisher("parts") as publisher:
        for n, customer in enumerate("abab"):
            publisher.publish({"customer": customer, "n": n})
        with pytest.raises(sealbus.Invalid, match="customer is missing"):
            publisher.publish({"n": 4})
    assert [event.json()["n"] for event in admin.subscribe("parts", start="last", follow=False)] == [2, 3]
    with admin.subscribe("parts") as subscription:
        domain.admin("erase parts --where \"customer = 'a'\" --discard")
        notice = next(subscription)
    assert isinstance(notice, sealbus.Erased)
    assert (notice.values, notice.is_loss) == ({"customer": "a"}, False)


def test_mistakes_raise_their_own_types(domain, admin):
    with pytest.raises(sealbus.NotJoined):
        Client.open(domain.folder / "nowhere")
    domain.admin("invite bob --out bob.invite")
    domain.admin("grant bob publish s --where 'n < 5'")
    Client.join(domain.folder / "bob", (domain.folder / "bob.invite").read_text())
    with pytest.raises(sealbus.InviteRefused):
        Client.join(domain.folder / "copy", (domain.folder / "bob.invite").read_text())
    bob = Client.open(domain.folder / "bob")
    with pytest.raises(sealbus.MayNotSubscribe):
        bob.subscribe("s")
    for options in ({"where": "n >"}, {"topic": "a#"}, {"start": "then"}, {"start": datetime.now()}, {"paths": 0}):
        with pytest.raises(sealbus.Invalid):
            admin.subscribe("s", **options)
    with bob.publisher("s") as publisher:
        for data, error in [
            ({"n": 5}, sealbus.OutsideGrant),
            ("[1]", ValueError),
            ({"n": float("nan")}, ValueError),
            (7, TypeError),
        ]:
            with pytest.raises(error):
                publisher.publish(data)
        publisher.publish({"n": 4})
    with pytest.raises(sealbus.Closed):
        publisher.publish({"n": 4})
    assert [event.json() for event in admin.subscribe("s", start="start", follow=False)] == [{"n": 4}]


def test_revocation_is_a_notice_to_readers_and_an_error_to_the_revoked(domain, admin):
    bob = Client.open(domain.enrol("bob", "publish s", "subscribe s"))
    own, other, publisher = bob.subscribe("s"), admin.subscribe("s"), bob.publisher("s")
    publisher.publish({"n": 1})
    publisher.flush()
    assert own.recv(PATIENCE) == other.recv(PATIENCE)
    domain.admin("revoke bob")
    notice = other.recv(PATIENCE)
    assert isinstance(notice, sealbus.PublisherRevoked) and (notice.publisher, notice.run) == ("bob", publisher.run)
    with pytest.raises(sealbus.Revoked):
        while own.recv(PATIENCE):
            pass


def test_an_outage_is_logged_and_a_flush_can_be_tried_again(domain, admin, caplog):
    with caplog.at_level(logging.INFO, "sealbus"), admin.publisher("s") as publisher:
        domain.authority.kill()
        publisher.publish({"n": 1})
        with pytest.raises(TimeoutError):
            publisher.flush(0.5)
        domain.start("admin", "serve")
    assert len(list(admin.subscribe("s", start="start", follow=False))) == 1
    assert any(record.name == "sealbus" for record in caplog.records)


def test_a_finish_that_times_out_can_be_tried_again(domain, admin):
    publisher = admin.publisher("s")
    publisher.publish({"n": 1})
    publisher.flush()
    domain.authority.kill()
    with pytest.raises(TimeoutError):
        publisher.finish(0.5)
    domain.start("admin", "serve")
    assert publisher.finish().events == 1
    assert [event.json() for event in admin.subscribe("s", start="start", follow=False)] == [{"n": 1}]


def test_a_waiting_thread_lets_others_run_and_can_be_steered_by_them(admin):
    subscription, received, has_one = admin.subscribe("s", where="n = 1"), [], threading.Event()

    def read():
        for event in subscription:
            received.append(event.json())
            has_one.set()

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    subscription.set_filters(["n = 2"])
    with admin.publisher("s") as publisher:
        publisher.publish({"n": 1})
        publisher.publish({"n": 2})
    assert has_one.wait(PATIENCE)
    subscription.close()
    reader.join(PATIENCE)
    assert received == [{"n": 2}] and not reader.is_alive()


@pytest.mark.parametrize(
    "program",
    [
        "s = sealbus.Client.open('admin').subscribe('s'); print('waiting', flush=True); s.recv()",
        "async def main():\n"
        " s = await (await sealbus.aio.Client.open('admin')).subscribe('s')\n"
        " print('waiting', flush=True); await s.recv()\n"
        "asyncio.run(main())",
    ],
)
def test_ctrl_c_ends_a_wait(domain, admin, program):
    prelude = "import asyncio, sealbus, signal\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n"
    process = domain.launch(sys.executable, "-c", prelude + program).await_words("waiting")
    process.child.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in process.exits(-signal.SIGINT).stderr


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_cannot_use_its_parents_run(admin):
    with admin.publisher("s") as publisher:
        if (child := os.fork()) == 0:
            try:
                publisher.publish({"n": 1})
            except sealbus.Error as error:
                os._exit(7 if "forked" in str(error) else 1)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        publisher.publish({"n": 2})
        assert publisher.finish().events == 1


def test_a_spool_takes_events_offline_and_counts_what_overflows(domain):
    domain.admin("stream add weather")
    home = domain.enrol("alice", "publish weather", "subscribe weather")
    Client.open(home).close()
    domain.authority.terminate()
    with Client.open(home, spool=64 << 10, connect_timeout=0.1) as alice:
        publisher, taken = alice.publisher("weather"), 0
        with pytest.raises(sealbus.SpoolFull):
            for taken in range(1000):
                publisher.publish({"n": taken, "fill": "x" * 1000})
        assert publisher.finish().spooled == taken
    domain.start("admin", "serve")
    with Client.open(home, spool=64 << 10) as alice:
        assert alice.publisher("weather").finish().spooled == 0
        *events, gap = alice.subscribe("weather", start="start", follow=False)
    assert [event.json()["n"] for event in events] == list(range(taken))
    assert isinstance(gap, sealbus.Gap)


@pytest.mark.parametrize("program", [RESUMING, RESUMING_WITH_ASYNCIO], ids=["blocking", "asyncio"])
def test_a_killed_publisher_resumes_with_nothing_lost_or_doubled(domain, program):
    domain.admin("stream add weather")
    alice = Client.open(domain.enrol("alice", "publish weather", "subscribe weather"))
    readings = [{"n": n} for n in range(3000)]
    lines, path = [json.dumps(reading) + "\n" for reading in readings], domain.folder / "readings.jsonl"
    # Through a pipe that never reaches the end of the file, each kill is sure to come in the middle.
    os.mkfifo(path)
    for kill_after, available in [(100, 1000), (1100, 2000)]:
        subscription = alice.subscribe("weather", where=f"n = {kill_after}")
        with subscription, open(os.open(path, os.O_RDWR), "w") as pipe:
            pipe.writelines(lines[:available])
            pipe.flush()
            process = domain.launch(sys.executable, "-c", program)
            while not isinstance(subscription.recv(PATIENCE), Event):
                pass
            process.kill()
    path.unlink()
    path.write_text("".join(lines))
    for _ in range(2):
        domain.launch(sys.executable, "-c", program).exits()
    history = list(alice.subscribe("weather", start="start", follow=False))
    events = [one for one in history if isinstance(one, Event)]
    assert [event.json() for event in events] == readings
    assert len({event.run for event in events}) == 3
    notices = [one for one in history if not isinstance(one, Event)]
    assert [(type(one), one.last_heard is not None) for one in notices] == [(sealbus.PublisherSilent, True)] * 2


def test_a_publisher_tells_how_far_it_has_got(domain, admin):
    domain.admin("stream add ticks --rate 30 --retain 2h")
    with admin.publisher("ticks") as publisher:
        assert (publisher.acknowledged, publisher.first_loss, publisher.rate) == (0, None, Fraction(30))
        publisher.publish({"n": 1})
        publisher.flush()
        assert publisher.acknowledged == 1
        publisher.publish({"n": 2})
        summary = publisher.finish()
    assert (publisher.acknowledged, admin.stored_events("ticks", publisher.run)) == (2, 2)
    assert (summary.retained_for, summary.capsules, summary.views[0].id) == (timedelta(hours=2), 0, 0)
    assert isinstance(publisher.lapsed(), sealbus.Closed)
    assert admin.stored_events("s", publisher.run) is None
    with pytest.raises(sealbus.Invalid, match="run"):
        admin.stored_events("s", "no run")


def test_an_idle_publisher_learns_of_its_revocation(domain, admin):
    async def main():
        async with aio.Client.open(domain.enrol("bob", "publish s")) as bob:
            closed, revoked = await bob.publisher("s"), await bob.publisher("s")
            waits = [asyncio.create_task(publisher.lapsed()) for publisher in (closed, revoked)]
            await asyncio.sleep(0)
            closed.close()
            assert isinstance(await waits[0], sealbus.Closed)
            await asyncio.to_thread(domain.admin, "revoke bob")
            return await waits[1]

    reason = asyncio.run(asyncio.wait_for(main(), PATIENCE))
    assert isinstance(reason, sealbus.Revoked) and reason.stream == "s"
    with admin.publisher("s") as publisher, pytest.raises(TimeoutError):
        publisher.lapsed(0.01)


def test_a_subscription_tells_whether_it_is_caught_up_and_connected(domain, admin):
    with admin.publisher("s") as publisher:
        publisher.publish({"n": 1})
    assert admin.subscribe("s").has_earlier_events
    subscription = admin.subscribe("s", start="start")
    assert not subscription.has_earlier_events and not subscription.is_caught_up()
    assert subscription.recv(PATIENCE).json() == {"n": 1}

    def is_caught_up():
        with contextlib.suppress(TimeoutError):
            subscription.recv(0.01)
        return subscription.is_caught_up()

    def is_down():
        is_caught_up()
        try:
            subscription.check_connection()
        except sealbus.Unreachable:
            return True

    async def main():
        async with aio.Client.open(domain.folder / "admin") as client, client.subscribe("s", follow=False) as other:
            await other.check_connection()
            return other.has_earlier_events, await other.recv(), await other.is_caught_up()

    assert asyncio.run(main())[:2] == (True, None)
    eventually(is_caught_up)
    assert not is_down()
    domain.authority.kill()
    eventually(is_down)


def test_options_are_checked_and_used(domain, admin):
    home = domain.folder / "admin"
    for name, value in [("connect_timeout", 0), ("outage_timeout", -1), ("publish_buffer", 1), ("read_ahead", -1)]:
        with pytest.raises(sealbus.Invalid, match=name):
            Client.open(home, **{name: value})
    with pytest.raises(TypeError, match="there is no option 'timeout'"):
        Client.open(home, timeout=1)
    with pytest.raises(TypeError, match=r"read_ahead must be int .* not float"):
        Client.open(home, read_ahead=1.5)
    publisher = Client.open(home, outage_timeout=0.1, authority_timeout=60, read_ahead=1).publisher("s")
    domain.authority.kill()
    publisher.publish({"n": 1})
    with pytest.raises(sealbus.Unreachable) as outage:
        publisher.flush(25)
    assert (outage.value.stream, outage.value.address) == ("s", f"127.0.0.1:{domain.authority.port}")
    assert isinstance(outage.value.__cause__, OSError)


def test_errors_have_their_facts_and_their_causes(domain, admin):
    with pytest.raises(sealbus.StorageError) as storage:
        Client.open(domain.folder / "admin" / "identity")
    assert storage.value.path.name == "identity" and isinstance(storage.value.__cause__, NotADirectoryError)
    bob = Client.open(domain.enrol("bob", "publish s --where 'n < 5'"))
    with bob.publisher("s") as publisher, pytest.raises(sealbus.OutsideGrant) as outside:
        publisher.publish({"n": 5})
    error = pickle.loads(pickle.dumps(outside.value))
    assert (error.member, error.stream, error.address) == ("bob", "s", None) and "n < 5" in error.allowed


def test_a_filter_is_a_value(admin):
    with admin.publisher("s") as publisher:
        for n, topic in [(1, "a/x"), (2, "a/y"), (3, "b/x")]:
            publisher.publish({"n": n}, topic=topic)
    both, options = Filter.topic("a/+") & Filter("n > 1"), {"start": "start", "follow": False}
    events = list(admin.subscribe("s", **options))
    assert [both.matches(event) for event in events] == [False, True, False]
    assert list(admin.subscribe("s", where=both, **options)) == [events[1]]
    subscription = admin.subscribe("s", **options)
    subscription.set_filters([Filter.topic("b/#"), "n = 1"])
    assert list(subscription) == [events[0], events[2]]
    with pytest.raises(sealbus.Invalid):
        Filter("n >")


def test_types_come_with_the_package():
    assert all((files("sealbus") / name).is_file() for name in ("py.typed", "_native.pyi"))


def test_the_manuals_examples_run(domain):
    domain.admin("stream add weather")
    domain.enrol("alice", "publish weather", "subscribe weather")
    (domain.folder / "readings.jsonl").write_text('{"city": "Bern", "temp": 9}\n')
    printed = [domain.launch(sys.executable, "-c", example).exits().stdout for example in EXAMPLES]
    assert printed == [
        "it/rome {'city': 'Rome', 'temp': 21}\n",
        "{'city': 'Rome', 'temp': 21}\n{'city': 'Oslo', 'temp': 4}\n",
        "",
    ]


def test_a_client_joins_in_memory_by_the_variable_or_the_text(domain, monkeypatch):
    domain.admin("stream add memory")
    domain.admin("invite fleet --reusable --out fleet.invite")
    domain.admin("grant fleet publish memory")
    domain.admin("grant fleet subscribe memory")
    invite = domain.folder / "fleet.invite"
    with monkeypatch.context() as patch:
        patch.setenv("SEALBUS_INVITE", str(invite))
        with Client.open(domain.folder / "unused") as client, client.publisher("memory") as publisher:
            publisher.publish({"n": 1})

    async def read():
        async with aio.Client.open_in_memory(invite.read_text()) as client:
            return [event.json() async for event in await client.subscribe("memory", start="start", follow=False)]

    assert asyncio.run(read()) == [{"n": 1}]
    with Client.open_in_memory(invite.read_text()) as client, pytest.raises(sealbus.Invalid, match="needs a home"):
        client.subscribe("memory", durable="place")
    assert not (domain.folder / "unused").exists()
