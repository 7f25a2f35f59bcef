"""Filters as values."""

from __future__ import annotations

from . import _native
from ._values import Event


class Filter:
    """A parsed SQL expression over events. `subscribe` and `set_filters` take one wherever they take its text."""

    def __init__(self, text: str) -> None:
        """Raises `Invalid`, with the column, if the text is not a filter."""
        self._native = _native.Filter(text)

    @classmethod
    def topic(cls, pattern: str) -> Filter:
        """A filter for events whose topic matches, as in plant/+/boiler/#."""
        return cls(str(_native.Filter.topic(pattern)))

    def matches(self, event: Event) -> bool:
        """Whether the expression is true of the event. Opaque content has no fields here, even if nearly JSON."""
        return self._native.matches((event.content, event.is_json, event.topic, event.time_ns, [], []))

    def __and__(self, other: Filter) -> Filter:
        """A filter for events that match both."""
        if not isinstance(other, Filter):
            return NotImplemented
        return Filter(str(self._native.both(other._native)))

    def __str__(self) -> str:
        return str(self._native)
