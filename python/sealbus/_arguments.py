"""The keywords of the public calls, and their conversion to what the native part takes."""

import json
import os
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict, get_type_hints

from ._errors import Invalid
from ._filter import Filter
from ._time import EPOCH

Home = str | os.PathLike[str] | None
Data = Mapping[str, Any] | str | bytes | bytearray | memoryview
Metadata = Mapping[str, str] | Iterable[tuple[str, str]]
EventParts = tuple[bytes, bool, str | None, int | None, list[tuple[str, str]], list[str]]
"""Content, whether it is JSON, topic, time in nanoseconds, metadata and shares."""


class ClientOptions(TypedDict, total=False):
    """The keywords of `Client.open`. Each timeout is in seconds, from 0.001 to a year."""

    listen: str | None
    """In a mesh, where to listen for peers. The default is 127.0.0.1:0."""
    advertise: str | None
    """In a mesh, the host:port that peers are told to dial, if it is not the one listened on."""
    authority_timeout: float | None
    """How long to wait for one answer from the authority. The default is 2."""
    connect_timeout: float | None
    """How long a new publisher or subscription keeps trying to connect. The default is 3."""
    outage_timeout: float | None
    """How long an outage may last before a call that needs the connection fails. The default is 30."""
    admission_timeout: float | None
    """How long a subscription waits for the authority to plan its routes. The default is 5."""
    publish_buffer: int | None
    """How many bytes may be unacknowledged before `publish` waits, from 64 KiB to 1 GiB. The default is 8 MiB."""
    read_ahead: int | None
    """How many batches a subscription reads ahead on each route, from 1 to 1,024. The default is 8."""
    spool: int | None
    """How many bytes each publisher keeps on disk while it cannot deliver, at least 64 KiB. The default is none."""


class PublishOptions(TypedDict, total=False):
    """The keywords of `publish`."""

    topic: str | None
    """An MQTT-style topic, such as plant/7/boiler."""
    time: datetime | None
    """When it happened, with a time zone. The default is now."""
    time_ns: int | None
    """The same, in nanoseconds since 1970."""
    metadata: Metadata
    shares: Iterable[str]
    """In broker mode, what other domains may get of it, each as WHO=A,B."""


class SubscribeOptions(TypedDict, total=False):
    """The keywords of `subscribe`."""

    where: str | Filter | None
    """Only events that match this SQL expression."""
    topic: str | None
    """Only events whose topic matches, as in plant/+/boiler/#."""
    start: Literal["now", "start", "last"] | datetime
    """Where to begin, by when events were published. The default is now."""
    durable: str | None
    """Resume from the last commit under this name."""
    follow: bool
    """False to end with the last event that is stored."""
    rate: float | str | None
    """Only the ticks that this lower rate selects, in hertz."""
    paths: int | None
    """Read by this many paths that share no relay."""
    max_latency: float | None
    """Take only paths whose links declare at most this many seconds in sum."""


class OpenArguments(NamedTuple):
    """The keywords of `Client.open`, as the native part takes them."""

    listen: str | None = None
    advertise: str | None = None
    authority_timeout: float | None = None
    connect_timeout: float | None = None
    outage_timeout: float | None = None
    admission_timeout: float | None = None
    publish_buffer: int | None = None
    read_ahead: int | None = None
    spool: int | None = None


class SubscribeArguments(NamedTuple):
    """The keywords of `subscribe`, as the native part takes them."""

    filter: str | None
    topic: str | None
    from_start: bool
    from_last: bool
    from_time_ns: int | None
    durable: str | None
    rate: str | None
    paths: int | None
    max_latency: float | None
    follow: bool


def home_path(home: Home) -> Path:
    # Absolute, since the program may change its working folder while the client lives.
    return Path(home or os.environ.get("SEALBUS_HOME") or "~/.sealbus").expanduser().absolute()


def home_to_open(home: Home) -> Path:
    # A client that joins in memory uses none, and a container's user may have no home folder.
    return Path() if os.environ.get("SEALBUS_INVITE") else home_path(home)


def open_arguments(options: ClientOptions) -> OpenArguments:
    types = get_type_hints(OpenArguments)
    for name, value in options.items():
        if name not in types:
            raise TypeError(f"there is no option {name!r}; the options are {', '.join(types)}")
        # An int will do where a float is wanted, as elsewhere in Python.
        if not isinstance(value, types[name] | int if name.endswith("_timeout") else types[name]):
            raise TypeError(f"{name} must be {types[name]}, not {type(value).__name__}")
        if isinstance(value, int | float) and not 0 <= value < 2**32:
            raise Invalid(f"{name} cannot be {value}")
    return OpenArguments(**options)


def publish(
    data: Data,
    *,
    topic: str | None = None,
    time: datetime | None = None,
    time_ns: int | None = None,
    metadata: Metadata = (),
    shares: Iterable[str] = (),
) -> EventParts:
    if time is not None and time_ns is not None:
        raise Invalid("give time or time_ns, not both")
    nanos = _in_range(time_ns) if time is None else _nanos("time", time)
    pairs = list(metadata.items() if isinstance(metadata, Mapping) else metadata)
    return *_content(data), topic, nanos, pairs, _texts(shares)


def subscribe(
    *,
    where: str | Filter | None = None,
    topic: str | None = None,
    start: Literal["now", "start", "last"] | datetime = "now",
    durable: str | None = None,
    follow: bool = True,
    rate: float | str | None = None,
    paths: int | None = None,
    max_latency: float | None = None,
) -> SubscribeArguments:
    if not isinstance(start, datetime) and start not in ("now", "start", "last"):
        raise Invalid('start is "now", "start", "last" or a datetime')
    if paths is not None and not 1 <= paths <= 8:
        raise Invalid("paths is from 1 to 8")
    from_time_ns = _nanos("start", start) if isinstance(start, datetime) else None
    hertz = None if rate is None else str(rate)
    text = None if where is None else _filter_text(where)
    starts = start == "start", start == "last", from_time_ns
    return SubscribeArguments(text, topic, *starts, durable, hertz, paths, max_latency, follow)


def filters(some: Filter | Iterable[str | Filter]) -> list[str]:
    """The text of each filter. A lone filter or string counts as a list of one."""
    return [str(some)] if isinstance(some, str | Filter) else [_filter_text(one) for one in some]


def _filter_text(one: str | Filter) -> str:
    return str(one) if isinstance(one, Filter) else one


def _texts(some: Iterable[str]) -> list[str]:
    """A list of the strings. A lone string counts as a list of one, and not as its characters."""
    return [some] if isinstance(some, str) else list(some)


def _content(data: Data) -> tuple[bytes, bool]:
    if isinstance(data, bytes | bytearray | memoryview):
        return bytes(data), False
    if not isinstance(data, str | Mapping):
        raise TypeError(f"data is a mapping, JSON text or bytes, not {type(data).__name__}")
    try:
        return (data if isinstance(data, str) else _encode(dict(data))).encode(), True
    except UnicodeEncodeError:
        raise Invalid("data: it holds half of a surrogate pair, which is not text") from None
    except ValueError as error:
        raise Invalid(f"data: {error}; use None for a value that is absent") from None


_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


def _nanos(name: str, time: datetime) -> int | None:
    if not isinstance(time, datetime):
        raise TypeError(f"{name} is a datetime, not {type(time).__name__}")
    if time.utcoffset() is None:
        raise Invalid(f"{name} needs a time zone; astimezone() gives it this machine's")
    return _in_range((time - EPOCH) // timedelta(microseconds=1) * 1000)


def _in_range(nanos: int | None) -> int | None:
    if nanos is not None and not -(2**63) <= nanos < 2**63:
        raise Invalid("a time lies between the years 1678 and 2261")
    return nanos
