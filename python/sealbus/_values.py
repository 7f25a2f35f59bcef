"""What subscriptions and publishers give back."""

import json
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from typing import Any

from ._errors import Invalid

EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)


@dataclass(frozen=True, slots=True)
class Event:
    """As much of an event as this subscriber was granted. Its repr leaves out what was sealed."""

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
    """No other event has it, and it is the same each time this one is delivered under the same grants."""

    @property
    def time(self) -> datetime | None:
        """When it happened, in UTC, to the microsecond."""
        return None if self.time_ns is None else EPOCH + timedelta(microseconds=self.time_ns // 1000)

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


@dataclass(frozen=True)
class PublishSummary:
    """What a finished run published, all of it acknowledged."""

    events: int
    views: tuple[ViewSummary, ...]
