"""The client for asyncio. It is `sealbus.Client` with `await`, and cancelling a call loses no event."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Generator, Iterable
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from . import _arguments, _native
from ._arguments import ClientOptions, Data, Home, PublishOptions, SubscribeOptions
from ._errors import Closed, Error
from ._filter import Filter
from ._notices import Notice
from ._publisher import PublisherBase
from ._values import Event, PublishSummary
from ._waiting import LAST_CHANCE_SECONDS, Yielder, complete, report_abandoned

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["Client", "Opening", "Publisher", "Subscription"]

_Opened = TypeVar("_Opened", bound=AbstractAsyncContextManager[Any, None])


class Opening(Awaitable[_Opened], Generic[_Opened]):
    """A client, publisher or subscription that is being opened. `await` it, or use it with `async with`."""

    def __init__(self, operation: _native.Operation[Any], wrap: Callable[[Any], _Opened]) -> None:
        self._operation, self._wrap = operation, wrap

    def __await__(self) -> Generator[Any, None, _Opened]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> _Opened:
        self._opened = self._wrap(await complete(self._operation))
        return self._opened

    async def __aexit__(
        self, failure: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self._opened.__aexit__(failure, error, traceback)


class Client:
    """One member of a domain. Make one with `Client.open`."""

    def __init__(self, native: _native.Client) -> None:
        if not isinstance(native, _native.Client):
            raise TypeError("make a client with: await Client.open(home)")
        self._native = native

    @classmethod
    def open(cls, home: Home = None, **options: Unpack[ClientOptions]) -> Opening[Client]:
        """As `sealbus.Client.open`."""
        return Opening(_native.open(_arguments.home_to_open(home), _arguments.open_arguments(options)), cls)

    @classmethod
    def open_in_memory(cls, invite: str, **options: Unpack[ClientOptions]) -> Opening[Client]:
        """As `sealbus.Client.open_in_memory`."""
        return Opening(_native.open_in_memory(invite, _arguments.open_arguments(options)), cls)

    @staticmethod
    async def join(home: Home, invite: str) -> None:
        """As `sealbus.Client.join`."""
        await complete(_native.join(_arguments.home_path(home), invite))

    @property
    def name(self) -> str:
        """This member, as name@domain."""
        return self._native.name

    def publisher(self, stream: str) -> Opening[Publisher]:
        """Begins a run on a stream."""
        return Opening(self._native.publisher(stream), Publisher)

    def subscribe(self, stream: str, **options: Unpack[SubscribeOptions]) -> Opening[Subscription]:
        """As `sealbus.Client.subscribe`."""
        return Opening(self._native.subscribe(stream, _arguments.subscribe(**options)), Subscription)

    async def stored_events(self, stream: str, run: str) -> int | None:
        """As `sealbus.Client.stored_events`."""
        return await complete(self._native.stored_events(stream, run))

    def close(self) -> None:
        """As `sealbus.Client.close`."""
        self._native.close()

    async def __aenter__(self) -> Client:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


class Publisher(PublisherBase):
    """One run on one stream. Leaving its `async with` block finishes it. Tasks may share it."""

    def __init__(self, native: _native.Publisher) -> None:
        super().__init__(native)
        self._yielder = Yielder()

    async def publish(self, data: Data, **options: Unpack[PublishOptions]) -> None:
        """As `sealbus.Publisher.publish`. If it is cancelled, the event was not taken."""
        await self._yielder.run(self._native.publish(_arguments.publish(data, **options)))

    async def flush(self) -> None:
        """Waits until every event so far is acknowledged."""
        await complete(self._native.flush())

    async def finish(self) -> PublishSummary:
        """Flushes, and signs the end of the run."""
        return await complete(self._native.finish())

    async def lapsed(self) -> Error:
        """As `sealbus.Publisher.lapsed`."""
        try:
            return await complete(self._native.lapsed())
        except Error as reason:
            return reason

    async def __aenter__(self) -> Publisher:
        return self

    async def __aexit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            await asyncio.wait_for(self.finish(), LAST_CHANCE_SECONDS if failure else None)
        except Closed:
            pass
        except (Error, asyncio.TimeoutError) as error:
            if not failure:
                raise
            report_abandoned(error)
        finally:
            self.close()


class Subscription:
    """An async iterator of events and notices. Leaving its `async with` block commits, unless by an exception."""

    def __init__(self, native: _native.Subscription) -> None:
        self._native, self._yielder = native, Yielder()

    @property
    def has_earlier_events(self) -> bool:
        """As `sealbus.Subscription.has_earlier_events`."""
        return self._native.has_earlier_events

    async def recv(self) -> Event | Notice | None:
        """The next event or notice, or None after the last."""
        return await self._yielder.run(self._native.recv())

    async def commit(self) -> None:
        """As `sealbus.Subscription.commit`."""
        await complete(self._native.commit())

    async def set_filters(self, filters: Filter | Iterable[str | Filter]) -> None:
        """As `sealbus.Subscription.set_filters`."""
        await complete(self._native.set_filters(_arguments.filters(filters)))

    async def is_caught_up(self) -> bool:
        """As `sealbus.Subscription.is_caught_up`."""
        return await complete(self._native.is_caught_up())

    async def check_connection(self) -> None:
        """As `sealbus.Subscription.check_connection`."""
        await complete(self._native.check_connection())

    def close(self) -> None:
        """Ends the subscription without a commit. A task that waits on it gets its end."""
        self._native.close()

    def __aiter__(self) -> Subscription:
        return self

    async def __anext__(self) -> Event | Notice:
        if (delivery := await self.recv()) is None:
            raise StopAsyncIteration
        return delivery

    async def __aenter__(self) -> Subscription:
        return self

    async def __aexit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if not failure:
                await self.commit()
        except Closed:
            pass
        finally:
            self.close()
