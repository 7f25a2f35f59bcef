//! What a driver is to send and store after a poll.

use sealbus_proto::wire::management::FromAuthority;

use super::presence::{Presence, SessionId};
use crate::modes::KeyOrder;

/// The output of one poll, by session.
#[derive(Default)]
pub struct DispatchOutput {
    pub messages: Vec<(SessionId, FromAuthority)>,
    /// Requests for mesh keys, which the driver is to fill and to answer with.
    pub orders: Vec<(SessionId, KeyOrder)>,
    /// The presence that has changed.
    pub presence: Vec<(SessionId, Presence, PresenceChange)>,
}

/// How a session's presence has changed, which says how soon it is to be stored. The most pressing comes last.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum PresenceChange {
    /// It has taken up a change. Only the process that made the change waits for that.
    Confirmed,
    /// Its lease has been renewed. Many such can be stored together.
    Leased,
    /// It has begun, ended or reported.
    Reported,
}
