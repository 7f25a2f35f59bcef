"""What the blocking and the asyncio publishers have in common: the calls that never wait."""

from fractions import Fraction

from . import _native


class PublisherBase:
    """A run's id and progress. They can still be read once the run is finished or closed."""

    def __init__(self, native: _native.Publisher) -> None:
        self._native = native

    @property
    def run(self) -> str:
        """The random id of this run. Save it, and `Client.stored_events` can tell after a crash how far it got."""
        return self._native.run

    @property
    def acknowledged(self) -> int:
        """How many events, from the first, have been acknowledged. It never passes `first_loss`."""
        return self._native.progress()[0]

    @property
    def first_loss(self) -> int | None:
        """How many events came safely before the first that a module lost, or None if none was lost."""
        return self._native.progress()[1]

    @property
    def rate(self) -> Fraction | None:
        """The stream's declared rate in hertz, if it has one. An event then belongs to the tick nearest to its time."""
        rate = self._native.progress()[2]
        return None if rate is None else Fraction(*rate)

    def close(self) -> None:
        """Abandons what is unacknowledged. Unless the run was finished, subscribers are told that it fell silent."""
        self._native.close()
