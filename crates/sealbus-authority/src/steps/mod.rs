//! The beginning and the end of a draft, and the steps that span several folders.

mod attach;
mod commit;
mod discards;
mod drain;
mod invite;
mod members;
mod revoke;
mod touched;

pub use commit::{Commit, NewDomain};
pub use discards::{Discard, Discarded, discards};
pub use members::MemberChange;
pub(crate) use members::put_member;
