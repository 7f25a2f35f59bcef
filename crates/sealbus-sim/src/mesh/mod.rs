//! A simulated mesh of any size: the real key server, publishers, peers and readers, with real pairings. It is a
//! discrete-event simulation in virtual time, in which computing takes no time unless it is given [`Costs`].

mod collusion;
mod delays;
mod event_loop;
mod network;
mod operations;
mod population;
mod process;
mod ranges;
mod study;
mod timing;
mod transcript;

pub use collusion::{Collusion, Knowledge};
pub use delays::{DelayPair, Delays, delays};
pub use network::Mesh;
pub use population::Subscribing;
pub use process::{Behaviour, LinkEnd, ProcessId};
pub use study::{Findings, Probing, study};
pub use timing::Costs;
