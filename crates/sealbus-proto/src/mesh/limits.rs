//! TODO

use std::time::Duration;

/// How often a machine is to be polled when nothing else happens.
pub const TICK: Duration = Duration::from_millis(50);
/// Links that one publisher or subscription has.
pub const MAX_LINKS: usize = 1024;
/// Live runs that one subscription follows.
pub const MAX_RUNS: usize = 256;
/// Epochs, and terms, in one request for keys.
pub const MAX_ASKED: usize = 4;
/// Capsules that a run keeps in use. Past it, it begins afresh.
pub(super) const MAX_SUBSTREAMS: usize = 4096;
/// Capsules that a run may make each second, after a burst of [`MAX_SUBSTREAMS`].
pub(super) const CAPSULES_PER_SECOND: u32 = 200;
/// An idle run ends an empty round this often.
pub(super) const HEARTBEAT: Duration = Duration::from_secs(2);
/// Route keys that a root gives a publisher for one epoch.
pub(super) const MAX_ROUTE_KEYS: usize = 16;
