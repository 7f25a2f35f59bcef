"""Notices, which say why events are missing or may be."""

from dataclasses import dataclass, field
from datetime import datetime
from enum import Enum

from ._time import from_nanos


class Fault(Enum):
    """The reason why a batch or an event was not accepted. Later releases may add reasons."""

    MALFORMED = "malformed"
    """Not a batch of this stream, in a format that this release reads."""
    NOT_AUTHENTIC = "not authentic"
    """Altered, or not signed by a publisher of this stream."""
    AFTER_REVOCATION = "after revocation"
    """Beyond the point that its publisher's run had reached when the publisher was revoked."""
    NO_KEY = "no key"
    """Sealed under a key that this member does not hold."""
    UNDECRYPTABLE = "undecryptable"
    """Properly signed, but it does not decrypt to valid events."""
    OUTSIDE_GRANT = "outside grant"
    """Not covered by the publisher's grant."""
    MODULE_FAILED = "module failed"
    """An added module trapped, looped or overran its limits, at the publisher or here."""
    MODULE_BANNED = "module banned"
    """Sealed with a module that the domain has since banned."""
    MODULE_UNUSABLE = "module unusable"
    """Sealed with a module that this member cannot or will not run."""
    OTHER = "other"
    """A reason that has no name here. The notice's message gives it."""


@dataclass(frozen=True)
class Notice:
    """Something that a subscriber should know. The subscription goes on. Later releases may add kinds."""

    message: str
    is_loss: bool
    """Whether it tells of loss or tampering, and not of something that may only be late."""

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class Gap(Notice):
    """Events did not arrive: they expired, overflowed a queue or were withheld. What is not known is None."""

    publisher: str | None
    run: str | None
    missing: range | None


@dataclass(frozen=True)
class CannotOpen(Notice):
    """Signed events arrived, but cannot be delivered."""

    publisher: str
    run: str
    events: range
    fault: Fault = Fault.OTHER


@dataclass(frozen=True)
class Rejected(Notice):
    """A batch was thrown away unread. If it stood in for a real one, a gap follows."""

    fault: Fault = Fault.OTHER


@dataclass(frozen=True)
class PathFaulty(Notice):
    """One of several routes brought a bad batch, and the others are read instead."""

    relays: tuple[str, ...]
    fault: Fault = Fault.OTHER


@dataclass(frozen=True)
class Erased(Notice):
    """The stream's owner has erased all events under these values. A reader that keeps copies should delete its own."""

    values: dict[str, str] = field(hash=False)
    """The stream's leading partition fields, each with its value as this member sees it."""


@dataclass(frozen=True)
class Rewritten(Notice):
    """A publisher signed two histories of one run."""

    publisher: str
    run: str


@dataclass(frozen=True)
class PublisherSilent(Notice):
    """A run has no signed end, and nothing newer has arrived from it."""

    publisher: str
    run: str
    last_heard_ns: int | None = None
    """When its last batch was sealed, in nanoseconds since 1970. None if none arrived."""

    @property
    def last_heard(self) -> datetime | None:
        """The same time, in UTC."""
        return from_nanos(self.last_heard_ns)


@dataclass(frozen=True)
class PublisherRevoked(Notice):
    """A run ends here, because its publisher's grant did."""

    publisher: str
    run: str


@dataclass(frozen=True)
class Backdated(Notice):
    """A run is dated well before the subscription began: a clock is wrong, or its events are late or replayed."""

    publisher: str
    run: str


@dataclass(frozen=True)
class AccessInterrupted(Notice):
    """This member was without a grant for a time, and cannot read what it had not read by then."""


@dataclass(frozen=True)
class AwaitingAuthority(Notice):
    """Delivery waits for a key, a policy or a module from the authority."""
