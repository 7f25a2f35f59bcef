"""The exceptions that the package raises."""

from datetime import datetime
from pathlib import Path

from ._time import from_nanos


class Error(Exception):
    """The base of every Sealbus error. No error holds a key or event content.

    Each attribute is None where it does not apply. If a socket or a file failed, `__cause__` is that `OSError`.
    """

    stream: str | None = None
    """The stream that the error concerns."""
    address: str | None = None
    """The address that could not be reached or listened on."""
    path: Path | None = None
    """The home of `NotJoined`, or the file of `StorageError`."""
    module: str | None = None
    """The name of the module that cannot be used, or that has not yet come."""


class Invalid(Error, ValueError):
    """A name, an invite, an event, a filter, an option or a home is not what it must be."""


class NotJoined(Invalid):
    """The home has not joined a domain."""


class NotAdmitted(Invalid):
    """The stream or the network cannot give the rate, the latency or the paths that were asked for."""


class Denied(Error):
    """The member may not do this."""

    member: str | None = None
    """The member that tried, in `MayNotPublish`, `MayNotSubscribe` and `OutsideGrant`."""


class InviteRefused(Denied):
    """The invite is spent, expired, replaced or withdrawn."""


class MayNotPublish(Denied):
    """The member has no grant to publish. It is not told whether the stream exists."""


class MayNotSubscribe(Denied):
    """The member has no grant to subscribe. It is not told whether the stream exists."""


class OutsideGrant(Denied):
    """The member's grants do not cover this event. The publisher can go on with others."""

    allowed: str | None = None
    """What its grants do cover. This holds their filters, so keep it out of logs."""


class Revoked(Denied):
    """The member was revoked, or the grant in use was revoked or expired."""


class Unreachable(Error):
    """The authority or a relay cannot be reached. Trying again later may work."""


class LeaseEnded(Unreachable):
    """The authority has been out of reach for longer than the stream's lease."""

    at_ns: int | None = None
    """When the lease ended, in nanoseconds since 1970."""

    @property
    def at(self) -> datetime | None:
        """When the lease ended, in UTC."""
        return from_nanos(self.at_ns)


class ModuleUnusable(Error):
    """The stream's stack has a module that this member cannot or will not run."""


class ModuleFailed(Error):
    """A module failed on some events, which are lost. The publisher can go on."""

    events: int | None = None
    """At least how many were lost, since a loss was last reported."""


class SpoolFull(Error):
    """The spool is full and no relay is emptying it. The event was dropped, and subscribers will get a gap."""


class InUse(Error):
    """Another process is using this durable name or this port, or is joining in this home."""


class StorageError(Error):
    """A file in the home cannot be read or written."""


class Closed(Error):
    """The client, publisher or subscription has been closed or finished."""
