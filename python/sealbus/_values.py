"""What subscriptions and publishers give back."""

import json
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

from ._errors import Invalid
from ._time import from_nanos


@dataclass(frozen=True, slots=True)
class Event:
    """A received event, with as much of it as this subscriber was granted. Its repr leaves out what was sealed."""

    content: bytes = field(repr=False)
    is_json: bool
    time_ns: int | None = field(repr=False)
    """Nanoseconds since 1970, or None where a grant hides the time."""
    topic: str | None = field(repr=False)
    metadata: tuple[tuple[str, str], ...] = field(repr=False)
    publisher: str
    """The member that signed it. Under a grant with pseudonyms, or in a mesh, a label."""
    run: str
    seq: int
    id: str
    """Text that no other event has, and that is the same each time this one is delivered under the same grants."""

    @property
    def time(self) -> datetime | None:
        """When it happened, in UTC, to the microsecond."""
        return from_nanos(self.time_ns)

    def json(self) -> dict[str, Any]:
        """Its fields."""
        if not self.is_json:
            raise Invalid("an opaque event has no fields; read its content")
        fields: dict[str, Any] = json.loads(self.content)
        return fields


@dataclass(frozen=True)
class ViewSummary:
    """One view's share of a run."""

    description: str
    events: int
    withheld: int
    """Events kept from it because they had no fields, or lacked one that is to get a pseudonym."""
    id: int = 0
    """The view's number in its stream."""


@dataclass(frozen=True)
class PublishSummary:
    """A summary of what a finished run published. All of it is acknowledged, unless some is `spooled`."""

    events: int
    views: tuple[ViewSummary, ...]
    retained_for: timedelta = timedelta(0)
    """How long the relay keeps events. Zero if the stream has no log."""
    capsules: int = 0
    """In a mesh, how many capsules the run used."""
    spooled: int = 0
    """How many events are left in the spool, for the next publisher with one to deliver."""
