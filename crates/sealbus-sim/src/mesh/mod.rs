//! A mesh of any size: the real key server, publishers, peers and readers, with real pairings, on a network of
//! events in virtual time. Computing takes no time in it.

mod network;
mod operations;
mod process;
mod study;

pub use network::Mesh;
pub use process::{Conduct, Handle};
pub use study::{Collusion, Findings, Probing, study};
