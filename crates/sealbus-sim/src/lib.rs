//! For tests only: a simulator that drives the real state machines from a seed, and the conformance suite.
//!
//! A [`World`] is one domain with one stream in relay mode. A [`BrokerWorld`] and a [`mesh::Mesh`] are the same for the
//! other two modes. Their time, network, disk and randomness all come from the seed, so a failure that prints its seed
//! can be replayed exactly. [`storm`] runs random faults on all three.

mod adversary;
mod agent;
mod authority;
mod brokered;
mod check;
pub mod conformance;
mod disk;
pub mod filters;
mod key_trials;
mod member;
pub mod mesh;
mod names;
mod network;
mod nodes;
mod oracle;
mod peer_domain;
pub mod phasors;
mod prefix_keys;
mod relay;
pub mod rollback;
mod run_record;
pub mod samples;
pub mod servers;
pub mod storm;
mod world;

pub use adversary::{Attack, Edit, Forger};
pub use authority::Backup;
pub use brokered::{BrokerConnection, BrokerWorld};
pub use check::DeliveryStats;
pub use disk::MemoryDisk;
pub use names::scope;
pub use world::World;
