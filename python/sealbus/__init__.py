"""Publish/subscribe between organisations, over infrastructure that cannot read or forge the data.

`Client` blocks, and `aio.Client` is for asyncio. Both log to the logger named `sealbus`.
"""

from . import _native, aio
from ._arguments import ClientOptions, PublishOptions, SubscribeOptions
from ._blocking import Client, Publisher, Subscription
from ._errors import (
    Closed,
    Denied,
    Error,
    InUse,
    Invalid,
    InviteRefused,
    LeaseEnded,
    MayNotPublish,
    MayNotSubscribe,
    ModuleFailed,
    ModuleUnusable,
    NotAdmitted,
    NotJoined,
    OutsideGrant,
    Revoked,
    SpoolFull,
    StorageError,
    Unreachable,
)
from ._filter import Filter
from ._notices import (
    AccessInterrupted,
    AwaitingAuthority,
    Backdated,
    CannotOpen,
    Erased,
    Fault,
    Gap,
    Notice,
    PathFaulty,
    PublisherRevoked,
    PublisherSilent,
    Rejected,
    Rewritten,
)
from ._values import Event, PublishSummary, ViewSummary

__version__: str = _native.VERSION

__all__ = [
    "AccessInterrupted",
    "AwaitingAuthority",
    "Backdated",
    "CannotOpen",
    "Client",
    "ClientOptions",
    "Closed",
    "Denied",
    "Erased",
    "Error",
    "Event",
    "Fault",
    "Filter",
    "Gap",
    "InUse",
    "Invalid",
    "InviteRefused",
    "LeaseEnded",
    "MayNotPublish",
    "MayNotSubscribe",
    "ModuleFailed",
    "ModuleUnusable",
    "NotAdmitted",
    "NotJoined",
    "Notice",
    "OutsideGrant",
    "PathFaulty",
    "PublishOptions",
    "PublishSummary",
    "Publisher",
    "PublisherRevoked",
    "PublisherSilent",
    "Rejected",
    "Revoked",
    "Rewritten",
    "SpoolFull",
    "StorageError",
    "SubscribeOptions",
    "Subscription",
    "Unreachable",
    "ViewSummary",
    "aio",
]

# Tracebacks and pickles then name each class where programs find it.
for _name in __all__:
    if isinstance(_class := globals()[_name], type):
        _class.__module__ = __name__
