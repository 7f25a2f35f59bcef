"""Why a client could not do what was asked."""


class Error(Exception):
    """What every Sealbus error derives from. None holds a key or event content."""


class Invalid(Error, ValueError):
    """A name, an invite, an event, a filter or a home is not what it must be."""


class NotJoined(Invalid):
    """The home has not joined a domain."""


class NotAdmitted(Invalid):
    """The stream or the network cannot give the rate, the latency or the paths that were asked for."""


class Denied(Error):
    """The member may not do this."""


class InviteRefused(Denied):
    """The invite is spent, expired, replaced or withdrawn."""


class MayNotPublish(Denied):
    """The member has no grant to publish. It is not told whether the stream exists."""


class MayNotSubscribe(Denied):
    """The member has no grant to subscribe. It is not told whether the stream exists."""


class OutsideGrant(Denied):
    """The member's grants do not cover this event. The publisher can go on with others."""


class Revoked(Denied):
    """The member was revoked, or the grant in use was revoked or expired."""


class Unreachable(Error):
    """The authority or a relay cannot be reached. Trying again later may work."""


class LeaseEnded(Unreachable):
    """The authority has been out of reach for longer than the stream's lease."""


class ModuleUnusable(Error):
    """The stream's stack has a module that this member cannot or will not run."""


class ModuleFailed(Error):
    """A module failed on some events, which are lost. The publisher can go on."""


class InUse(Error):
    """Another process is using this durable name or this port, or is joining in this home."""


class StorageError(Error):
    """A file in the home cannot be read or written."""


class Closed(Error):
    """The client, publisher or subscription has been closed or finished."""
