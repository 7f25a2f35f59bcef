//! The ids of links and sessions. Both come from one counter in the hub.

/// The id of one network connection.
pub(crate) type LinkId = u64;
/// The id of one session.
pub(super) type SessionId = u64;
