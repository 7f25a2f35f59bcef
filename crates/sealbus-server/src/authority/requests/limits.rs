//! What both ends of a request agree on.

use std::time::Duration;

/// The socket's name in the home.
pub(super) const SOCKET: &str = "serve.sock";
/// The limit on a request. The largest input of a command is a list of 64 MiB.
pub(super) const MAX_REQUEST_BYTES: usize = 80 << 20;
/// The limit on the replies to one request that wait to be sent, and so on each of them.
pub(super) const MAX_UNSENT_BYTES: usize = 1 << 30;
pub(super) const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// How long a client has to send its request, and to read each reply.
pub(super) const TRANSFER_LIMIT: Duration = Duration::from_secs(60);
