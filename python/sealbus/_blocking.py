"""The client for threads. No call holds the GIL while it waits, and Ctrl-C ends any of them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from . import _arguments, _native
from ._arguments import ClientOptions, Data, Home, PublishOptions, SubscribeOptions
from ._errors import Closed, Error
from ._filter import Filter
from ._notices import Notice
from ._publisher import PublisherBase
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
    def open(cls, home: Home = None, **options: Unpack[ClientOptions]) -> Client:
        """Opens a home that has joined a domain: by default $SEALBUS_HOME, or else ~/.sealbus.

        If $SEALBUS_INVITE names the file of a reusable invite, it uses no home, and joins as `open_in_memory` does.
        `ClientOptions` describes the keywords: timeouts, buffers, and addresses for a mesh.
        """
        return cls(block_on(_native.open(_arguments.home_to_open(home), _arguments.open_arguments(options))))

    @classmethod
    def open_in_memory(cls, invite: str, **options: Unpack[ClientOptions]) -> Client:
        """Joins with the text of a reusable invite, as a new node that ends with this client and writes no file."""
        return cls(block_on(_native.open_in_memory(invite, _arguments.open_arguments(options))))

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
        """Subscribes to a stream. See `SubscribeOptions`.

        Once this returns, no later event can be missed without a notice.
        """
        return Subscription(block_on(self._native.subscribe(stream, _arguments.subscribe(**options))))

    def stored_events(self, stream: str, run: str) -> int | None:
        """How many events of one of this member's own runs are stored, or None if nothing of that run is.

        The count comes from the run's own signature, so a relay cannot make it too high. A program that saved
        `Publisher.run` can use it after a crash, to go on exactly where that run stopped.
        """
        return block_on(self._native.stored_events(stream, run))

    def close(self) -> None:
        """Closes the client. Its publishers and subscriptions go on until they are closed themselves."""
        self._native.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Publisher(PublisherBase):
    """One run on one stream. Leaving its `with` block finishes it. Threads may share it."""

    def publish(self, data: Data, **options: Unpack[PublishOptions]) -> None:
        """Seals and queues an event, which is safe only after `flush`. See `PublishOptions`.

        A mapping, or the text of a JSON object, has fields. Bytes are opaque.
        """
        block_on(self._native.publish(_arguments.publish(data, **options)))

    def flush(self, timeout: float | None = None) -> None:
        """Waits until every event so far is acknowledged. After a timeout or an outage it can be called again."""
        block_on(self._native.flush(), timeout)

    def finish(self, timeout: float | None = None) -> PublishSummary:
        """Flushes, and signs the end of the run. After a timeout or an outage it can be called again."""
        return block_on(self._native.finish(), timeout)

    def lapsed(self, timeout: float | None = None) -> Error:
        """Waits until the member may no longer publish, and returns the reason. That is `Closed` if the run ends."""
        try:
            return block_on(self._native.lapsed(), timeout)
        except Error as reason:
            return reason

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
            self.close()


class Subscription:
    """An iterator of events and notices. Leaving its `with` block commits, unless by an exception."""

    def __init__(self, native: _native.Subscription) -> None:
        self._native = native

    @property
    def has_earlier_events(self) -> bool:
        """Whether the relay says it holds events from before this subscription's start that the member could read."""
        return self._native.has_earlier_events

    def recv(self, timeout: float | None = None) -> Event | Notice | None:
        """The next event or notice, or None after the last. A TimeoutError loses nothing."""
        return block_on(self._native.recv(), timeout)

    def commit(self) -> None:
        """Records that all deliveries so far have been dealt with, if the subscription is durable."""
        block_on(self._native.commit())

    def set_filters(self, filters: Filter | Iterable[str | Filter]) -> None:
        """Replaces `where` and `topic`. An event is delivered if any filter matches it, or if there are none."""
        block_on(self._native.set_filters(_arguments.filters(filters)))

    def is_caught_up(self) -> bool:
        """Whether all that was stored when the subscription last connected has been dealt with."""
        return block_on(self._native.is_caught_up())

    def check_connection(self) -> None:
        """Raises the reason while the subscription is reconnecting. It tells a quiet stream from a broken path."""
        block_on(self._native.check_connection())

    def close(self) -> None:
        """Ends the subscription without a commit. A thread that waits on it gets its end."""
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
