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
    /// Records for the driver to store. `None` deletes one.
    pub presence: Vec<(SessionId, Option<Presence>)>,
}
