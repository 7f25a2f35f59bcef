//! Partners: the peers, children and parent of this authority, and the federation updates that it exchanges with them.
//!
//! All three share streams in the same way. A child differs only in what it inherits, and its domain is named after its
//! parent's, so that no two authorities can issue the same name.

mod exclusions;
mod export;
mod foreign_members;
mod foreign_streams;
mod import;
mod inheritance;
mod partners;
mod restore;
mod stream_reports;
pub(crate) mod tables;
mod validate;

pub(crate) use exclusions::{exclude_if_needed, exclude_member};
pub(crate) use export::federation_state;
pub(crate) use foreign_members::forget_departed_members;
pub(crate) use foreign_streams::{assignments_for, imports_for, neighbour_roots};
pub use partners::domain_of_invited;
pub(crate) use partners::{end_partnership, expect_partner, note_partner_joined};
pub(crate) use restore::restore_partners;
pub(crate) use stream_reports::forward_stream_report;
