//! The mesh's state machines. A [`Source`] publishes, a [`Peer`] keeps a subscription's places in the overlay and
//! forwards, and a [`Reader`] opens what its peer has been sent. docs/mesh.md tells how they work together.

mod base;
mod feeds;
mod labelling;
mod lane;
mod links;
mod membership;
mod peer;
mod quota;
mod reader;
mod source;
mod stock;

use std::time::Duration;

pub use base::{Base, DriverAction, Machine, Sending};
pub use labelling::{Labelling, context};
pub use labelling::{MAX_ADVERTISEMENT_BYTES, advertise, commitment};
pub use links::LinkId;
pub use membership::{Halt, Introduction};
pub use peer::{Arrival, MAX_CHILDREN, Peer};
pub use reader::Reader;
pub use source::{Attempt, CapsuleJob, SealedCapsule, Source};

/// How often a machine is to be polled when nothing else happens.
pub const TICK: Duration = Duration::from_millis(50);
/// Links that one publisher or subscription has.
pub const MAX_LINKS: usize = 1024;
/// Live runs that one subscription follows.
pub const MAX_RUNS: usize = 256;
/// Epochs, and terms, in one request for keys.
pub const MAX_ASKED: usize = 4;
/// Capsules that a run keeps in use. Past it, it begins afresh.
const MAX_LANES: usize = 4096;
/// Capsules that a run may make each second, after a burst of [`MAX_LANES`].
const CAPSULES_PER_SECOND: u32 = 200;
/// An idle run ends an empty round this often.
const HEARTBEAT: Duration = Duration::from_secs(2);
/// Route keys that a root gives a publisher for one epoch.
const MAX_SIEVES: usize = 16;

/// How a subscriber knows a run's publisher.
fn pseudonym(run: sealbus_model::RunId) -> std::sync::Arc<str> {
    format!("anonymous-{run:.8}").into()
}

/// A publisher's pseudonym is also its run's id.
fn run_of(peer: sealbus_model::NodeId) -> sealbus_model::RunId {
    sealbus_model::RunId::from_bytes(*peer.as_bytes())
}
