//! The mesh's state machines, in which subscribers forward events to each other. docs/mesh.md tells how they work
//! together.
//!
//! A [`MeshRun`] publishes. A [`Peer`] keeps a subscription's places in the trees and forwards, and a [`MeshReader`]
//! opens what its peer has been sent.
//!
//! - A *cell* is an event's place in the stream's index. A *capsule* is a key, encrypted so that only those whose
//!   grants cover one cell can open it. A *substream* is the chunks that a run seals under one capsule's key.
//! - A run is cut into *rounds*. Each ends in a signed *ledger*, which says how many events each substream had.
//! - A *credential* is a range of one attribute. A subscription has a *virtual peer* for each of its credentials, in
//!   that attribute's tree.
//!
//! The inputs of a run and a peer are snapshots, the key server's answers, frames from links and the time. Their
//! outputs are frames for each link, and [`DriverAction`]s. A driver runs both through [`MeshMachine`]. It also passes
//! events to [`MeshRun::publish`], or passes each [`Peer::poll_arrival`] to [`MeshReader::handle`], which gives the
//! deliveries.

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

pub use base::{DriverAction, MeshMachine, PeerCore, SendStep};
pub use labelling::{Labelling, MAX_ADVERTISEMENT_BYTES, advertise, commitment, context};
pub use limits::{MAX_ASKED, MAX_LINKS, MAX_RUNS, TICK};
pub use links::LinkId;
pub use membership::{Halt, Introduction};
pub use peer::{Arrival, MAX_CHILDREN, MAX_DEPTH, Peer};
pub use publisher::{CapsuleJob, MeshRun, PublishAttempt, SealedCapsule};
pub use reader::MeshReader;
