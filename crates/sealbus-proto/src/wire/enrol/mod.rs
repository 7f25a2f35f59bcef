//! Invites, and the identity, keys and pad that a node makes from one.

mod identity;
mod invite;
mod keys;
mod link_pad;
mod reusable;

pub use identity::{ErasedKeys, Identity, PastKeys};
pub use invite::{Invite, Location, NodeKind};
pub use keys::{KeyChange, KeyStatus, KeySuccession, MAX_SUCCESSIONS, NodeKeys, OrderId};
pub use link_pad::{LinkPad, pad_fingerprint};
pub use reusable::{Admission, Instance, JoinTranscript, SealedAdmission, SharedKeys};
