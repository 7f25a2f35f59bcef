//! The pad exchange, which switches a management link's key or module, refills its pad, and resynchronises its two
//! ends.
//!
//! A *pad* is key material that an authority (the parent) shares with a node (the child). It is cut into slices, and
//! each *generation* of the link uses the next. docs/wire-format.md gives the rules.
//!
//! ```text
//! parent  Probe     asks for the child's state
//! child   State     gives it, and changes nothing
//! parent  Offer     saved first, and never changed
//! child   Accept    nothing saved yet
//! parent  Commit
//! child   Done      saved first, with the old slices erased; then the parent does the same
//! ```
//!
//! A *refill* is the same exchange. The offer and the acceptance carry the halves of a hybrid key exchange, from which
//! both ends derive a new pad, and the commit carries that pad's escrow.
//!
//! Both ends only ever move forward. After any fault they begin again with a probe. A driver must save what `handle`
//! has changed before it sends the reply.
//!
//! The parent's driver calls [`ParentExchange::open`] and passes each reply to [`ParentExchange::handle`], which
//! updates the saved [`ParentLink`] and gives the next message. The child's driver passes each message to
//! [`ChildExchange::handle`], which gives either a reply or an [`Installation`] to finish. Connections then use a
//! [`LinkCipher`] with the new keys.

mod channel;
mod child;
mod mac;
#[cfg(feature = "full")]
mod parent;
#[cfg(feature = "full")]
mod parent_exchange;
mod refill;

pub use channel::{Direction, LinkCipher};
pub use child::{ChildExchange, ChildStep, Installation};
#[cfg(feature = "full")]
pub use parent::{OlderCopies, ParentContext, ParentLink, SwitchOutcome, SwitchRequest};
#[cfg(feature = "full")]
pub use parent_exchange::ParentExchange;

pub use crate::wire::pad::ChannelKeys;
