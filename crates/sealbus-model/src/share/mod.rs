//! Shares: an event's own policy of who in other domains may have it, and which of its fields.

mod apply;
mod rule;

pub use apply::{apply, shares};
pub use rule::{Share, ShareError, domain_of, paths_of};
