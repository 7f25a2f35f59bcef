//! Events that are IEEE C37.118 data frames. docs/phasors.md describes their fields.
//!
//! Such an event travels as the frame and its configuration, so each can be read alone. Its JSON is made from those
//! bytes, which leaves no way for the two to disagree.

mod config;
mod frame;
mod header;
mod layout;
mod measure;
mod reduce;

pub use config::{Config, MAX_CONFIG_BYTES};
pub use frame::Frame;
pub use header::{CHECKSUM_BYTES, FrameKind, HEADER_BYTES, Header, SYNC, body_of, has_good_checksum};
pub(crate) use reduce::{lists_header_field, with_implied_fields};
