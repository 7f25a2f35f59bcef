//! What every member, relay and broker has: a [`Home`] on disk, and an [`Agent`] that keeps its management link and
//! its modules. This crate is internal.

// Without `full`, some helpers have no caller.
#![cfg_attr(not(feature = "full"), allow(dead_code))]

mod agent;
mod dial;
mod home;
#[cfg(feature = "full")]
mod join;
#[cfg(feature = "full")]
mod journal;
#[cfg(all(test, feature = "full"))]
mod journal_tests;
mod memory;
mod modules;
#[cfg(feature = "full")]
mod request;

pub use agent::{Agent, AgentError, Attachment, DEFAULT_TIMEOUT, IN_RECOVERY, KEYS_LOST, Meter, Participant, Totals};
pub use home::{Home, HomeError};
#[cfg(feature = "full")]
pub use join::{INVITE_VARIABLE, JoinError, join, join_in_memory, read_invite};
