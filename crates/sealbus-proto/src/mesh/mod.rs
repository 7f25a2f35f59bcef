//! The mesh's state machines. A [`Source`] publishes, a [`Peer`] keeps a subscription's places in the overlay and
//! forwards, and a [`Reader`] opens what its peer has been sent. docs/mesh.md tells how they work together.

mod base;
mod downstream;
mod labelling;
mod limits;
mod links;
mod membership;
mod peer;
mod pseudonym;
mod publisher;
mod rate_limit;
mod reader;
mod resend;
mod substream;

pub use base::{DriverAction, Machine, PeerCore, Sending};
pub use labelling::{Labelling, MAX_ADVERTISEMENT_BYTES, advertise, commitment, context};
pub use limits::{MAX_ASKED, MAX_LINKS, MAX_RUNS, TICK};
pub use links::LinkId;
pub use membership::{Halt, Introduction};
pub use peer::{Arrival, MAX_CHILDREN, Peer};
pub use publisher::{Attempt, CapsuleJob, SealedCapsule, Source};
pub use reader::Reader;
