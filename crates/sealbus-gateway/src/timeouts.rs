//! The timeouts that all gateways share.

use std::time::Duration;

/// How long a gateway that is stopping waits for the stream to acknowledge the events that it has taken.
pub(crate) const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a client may take no bytes before it is closed.
pub(crate) const WRITE_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a gateway waits for a client that has stopped reading. It waits only while all its clients are behind.
pub(crate) const STALL_TIMEOUT: Duration = Duration::from_secs(10);
