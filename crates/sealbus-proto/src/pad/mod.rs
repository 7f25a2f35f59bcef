//! Moving a link along its pad: key switch, module switch and resynchronisation. docs/wire-format.md gives the rules.
//!
//! ```text
//! parent  Probe     where do you stand?
//! child   Standing  changes nothing
//! parent  Offer     saved first, and never changed
//! child   Accept    nothing saved yet
//! parent  Commit
//! child   Done      saved first, with the old slices erased; then the parent does the same
//! ```
//!
//! Both ends only ever move forward. After any fault they begin again with a probe. A driver must save what `handle`
//! has changed before it sends the reply.

mod channel;
mod child;
mod mac;
mod parent;

pub use channel::{Direction, LinkCipher};
pub use child::{ChildStep, ChildTalk, Installation};
pub use parent::{Finding, ParentLink, ParentTalk, RESERVED_SLICES, Wish};

pub use crate::wire::pad::ChannelKeys;
