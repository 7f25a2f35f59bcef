//! For tests only: a simulator that drives the real state machines from a seed, and the conformance suite.
//!
//! A [`World`] is one domain with one stream. Its time, network, disk and randomness all come from the seed, so a
//! failure that prints its seed can be replayed exactly.

mod adversary;
mod authority;
mod brokered;
mod check;
pub mod conformance;
mod disk;
pub mod filters;
mod member;
pub mod mesh;
mod names;
mod network;
mod peer_domain;
pub mod phasors;
mod relay;
pub mod samples;
pub mod servers;
pub mod storm;
mod world;

pub use adversary::{Attack, Forger};
pub use authority::Backup;
pub use brokered::{Brokered, Connection};
pub use check::Verdict;
pub use disk::MemoryDisk;
pub use names::scope;
pub use world::World;
