//! A simulated mesh of any size: the real key server, publishers, peers and readers, with real pairings. It is a
//! discrete-event simulation in virtual time, in which computing takes no time.

mod network;
mod operations;
mod process;
mod study;

pub use network::Mesh;
pub use process::{Behaviour, ProcessId};
pub use study::{Collusion, Findings, Probing, study};
