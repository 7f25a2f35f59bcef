"""The client for threads. No call holds the GIL while it waits, and Ctrl-C ends any of them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from . import _arguments, _native
from ._arguments import Data, Home, PublishOptions, SubscribeOptions
from ._errors import Closed, Error
from ._notices import Notice
from ._values import Event, PublishSummary
from ._waiting import LAST_CHANCE_SECONDS, block_on, report_abandoned

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Client:
    """One member of a domain. Make one with `Client.open`."""

    def __init__(self, native: _native.Client) -> None:
        if not isinstance(native, _native.Client):
            raise TypeError("make a client with Client.open(home)")
        self._native = native

    @classmethod
    def open(cls, home: Home = None, *, listen: str | None = None, advertise: str | None = None) -> Client:
        """Opens a home that has joined a domain: by default $SEALBUS_HOME, or else ~/.sealbus.

        In a mesh, `listen` is where to listen for peers, and `advertise` is what they are told to dial.
        """
        return cls(block_on(_native.open(_arguments.home_path(home), listen, advertise)))

    @staticmethod
    def join(home: Home, invite: str) -> None:
        """Joins a domain with the text of an invite. It can be called again if it was interrupted."""
        block_on(_native.join(_arguments.home_path(home), invite))

    @property
    def name(self) -> str:
        """This member, as name@domain."""
        return self._native.name

    def publisher(self, stream: str) -> Publisher:
        """Begins a run on a stream."""
        return Publisher(block_on(self._native.publisher(stream)))

    def subscribe(self, stream: str, **options: Unpack[SubscribeOptions]) -> Subscription:
        """Once this returns, no later event can be missed without a notice. See `SubscribeOptions`."""
        return Subscription(block_on(self._native.subscribe(stream, _arguments.subscribe(**options))))

    def close(self) -> None:
        """Its publishers and subscriptions go on until they are closed themselves."""
        self._native.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Publisher:
    """One run on one stream. Leaving its `with` block finishes it. Threads may share it."""

    def __init__(self, native: _native.Publisher) -> None:
        self._native = native

    @property
    def run(self) -> str:
        """The random id of this run."""
        return self._native.run

    def publish(self, data: Data, **options: Unpack[PublishOptions]) -> None:
        """Seals and queues an event, which is safe only after `flush`. See `PublishOptions`.

        A mapping, or the text of a JSON object, has fields. Bytes are opaque.
        """
        block_on(self._native.publish(*_arguments.publish(data, **options)))

    def flush(self, timeout: float | None = None) -> None:
        """Waits until every event so far is acknowledged. After a timeout or an outage it can be called again."""
        block_on(self._native.flush(), timeout)

    def finish(self, timeout: float | None = None) -> PublishSummary:
        """Flushes, and signs the end of the run."""
        return block_on(self._native.finish(), timeout)

    def __enter__(self) -> Publisher:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            self.finish(LAST_CHANCE_SECONDS if failure else None)
        except Closed:
            pass
        except (Error, TimeoutError) as error:
            if not failure:
                raise
            report_abandoned(error)
        finally:
            self._native.close()


class Subscription:
    """An iterator of events and notices. Leaving its `with` block commits, unless by an exception."""

    def __init__(self, native: _native.Subscription) -> None:
        self._native = native

    def recv(self, timeout: float | None = None) -> Event | Notice | None:
        """The next event or notice, or None after the last. A TimeoutError loses nothing."""
        return block_on(self._native.recv(), timeout)

    def commit(self) -> None:
        """Records that all deliveries so far have been dealt with, if the subscription is durable."""
        block_on(self._native.commit())

    def set_filters(self, filters: Iterable[str]) -> None:
        """Replaces `where` and `topic`. An event is delivered if any filter matches it, or if there are none."""
        block_on(self._native.set_filters(_arguments.texts(filters)))

    def close(self) -> None:
        """Ends it without a commit. A thread that waits on it gets its end."""
        self._native.close()

    def __iter__(self) -> Subscription:
        return self

    def __next__(self) -> Event | Notice:
        if (delivery := self.recv()) is None:
            raise StopIteration
        return delivery

    def __enter__(self) -> Subscription:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if not failure:
                self.commit()
        except Closed:
            pass
        finally:
            self.close()
