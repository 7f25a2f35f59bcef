//! What every member, relay and broker has: a [`Home`] on disk, and an [`Agent`] that keeps its management link and
//! its modules. This crate is internal.

mod agent;
mod dial;
mod home;
mod join;
mod modules;

pub use agent::{Agent, AgentError, Attachment, DEFAULT_TIMEOUT, IN_RECOVERY, Meter, Participant, Totals};
pub use home::{Home, HomeError};
pub use join::{JoinError, join};
