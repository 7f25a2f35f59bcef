"""Times, which the native part gives as nanoseconds since 1970."""

from datetime import datetime, timedelta, timezone

EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)


def from_nanos(nanos: int | None) -> datetime | None:
    """The time in UTC, to the microsecond."""
    return None if nanos is None else EPOCH + timedelta(microseconds=nanos // 1000)
