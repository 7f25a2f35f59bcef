//! The limits and intervals that a mesh's publishers and subscribers must agree on.

use std::time::Duration;

/// How often a machine is to be polled when nothing else happens.
pub const TICK: Duration = Duration::from_millis(50);
/// The most links that one publisher or subscription has.
pub const MAX_LINKS: usize = 1024;
/// The most live runs that one subscription follows.
pub const MAX_RUNS: usize = 256;
/// The most epochs, and the most terms, in one request for keys.
pub const MAX_ASKED: usize = 4;
/// The most substreams that a run keeps in use. Past it, the run begins a new key period.
pub(super) const MAX_SUBSTREAMS: usize = 4096;
/// How many capsules a run may make each second, after a burst of [`MAX_SUBSTREAMS`].
pub(super) const CAPSULES_PER_SECOND: u32 = 200;
/// An idle run ends an empty round this often.
pub(super) const HEARTBEAT: Duration = Duration::from_secs(2);
/// The most route keys that a root gives a publisher for one epoch.
pub(super) const MAX_ROUTE_KEYS: usize = 16;
