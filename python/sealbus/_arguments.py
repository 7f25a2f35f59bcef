"""Arguments, from the forms that Python programs have to those that the native part takes."""

import json
import os
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict

from ._errors import Invalid
from ._values import EPOCH

Home = str | os.PathLike[str] | None
Data = Mapping[str, Any] | str | bytes | bytearray | memoryview
Metadata = Mapping[str, str] | Iterable[tuple[str, str]]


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

    where: str | None
    """Only events that match this SQL expression."""
    topic: str | None
    """Only events whose topic matches, as in plant/+/boiler/#."""
    start: Literal["now", "start"] | datetime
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


class Wishes(NamedTuple):
    filter: str | None
    topic: str | None
    from_start: bool
    from_time_ns: int | None
    durable: str | None
    rate: str | None
    paths: int | None
    max_latency: float | None
    follow: bool


def home_path(home: Home) -> Path:
    # Absolute, since the program may change its working folder while the client lives.
    return Path(home or os.environ.get("SEALBUS_HOME") or "~/.sealbus").expanduser().absolute()


def publish(
    data: Data,
    *,
    topic: str | None = None,
    time: datetime | None = None,
    time_ns: int | None = None,
    metadata: Metadata = (),
    shares: Iterable[str] = (),
) -> tuple[bytes, bool, str | None, int | None, list[tuple[str, str]], list[str]]:
    if time is not None and time_ns is not None:
        raise Invalid("give time or time_ns, not both")
    nanos = _in_range(time_ns) if time is None else _nanos("time", time)
    pairs = list(metadata.items() if isinstance(metadata, Mapping) else metadata)
    return *_content(data), topic, nanos, pairs, texts(shares)


def subscribe(
    *,
    where: str | None = None,
    topic: str | None = None,
    start: Literal["now", "start"] | datetime = "now",
    durable: str | None = None,
    follow: bool = True,
    rate: float | str | None = None,
    paths: int | None = None,
    max_latency: float | None = None,
) -> Wishes:
    if not isinstance(start, datetime) and start not in ("now", "start"):
        raise Invalid('start is "now", "start" or a datetime')
    if paths is not None and not 1 <= paths <= 8:
        raise Invalid("paths is from 1 to 8")
    from_time_ns = _nanos("start", start) if isinstance(start, datetime) else None
    hertz = None if rate is None else str(rate)
    return Wishes(where, topic, start == "start", from_time_ns, durable, hertz, paths, max_latency, follow)


def texts(some: Iterable[str]) -> list[str]:
    """One string stands for itself, and not for its characters."""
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
