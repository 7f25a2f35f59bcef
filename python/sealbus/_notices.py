"""Why events are missing, or may be."""

from dataclasses import dataclass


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


@dataclass(frozen=True)
class Rejected(Notice):
    """A batch was thrown away unread. If it stood in for a real one, a gap follows."""


@dataclass(frozen=True)
class PathFaulty(Notice):
    """One of several routes brought a bad batch, and the others are read instead."""

    relays: tuple[str, ...]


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


@dataclass(frozen=True)
class PublisherRevoked(Notice):
    """A run ends here, because its publisher's grant did."""

    publisher: str
    run: str


@dataclass(frozen=True)
class AccessInterrupted(Notice):
    """This member was without a grant for a time, and cannot read what it had not read by then."""


@dataclass(frozen=True)
class AwaitingAuthority(Notice):
    """Delivery waits for a key, a policy or a module from the authority."""
