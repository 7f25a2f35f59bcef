//! For tests only: a simulator that drives the real state machines from a seed, and the conformance suite.
//!
//! A [`World`] is one domain with one stream. Its time, network, disk and randomness all come from the seed, so a
//! failure that prints its seed can be replayed exactly.

mod adversary;
mod authority;
mod brokered;
mod check;
mod clinic;
pub mod conformance;
mod disk;
pub mod filters;
mod member;
pub mod mesh;
mod network;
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
pub use world::World;

use sealbus_model::{NodeName, Scope};

/// Empty text stands for no limit.
pub fn scope(filter: &str, fields: &str) -> Scope {
    Scope {
        filter: (!filter.is_empty()).then(|| filter.parse().expect("a valid filter")),
        fields: (!fields.is_empty()).then(|| fields.parse().expect("a valid field list")),
        ..Scope::default()
    }
}

/// It is of the domain `sim` unless it says otherwise.
fn name(text: &str) -> NodeName {
    NodeName::parse_in(text, &"sim".parse().expect("a valid name")).expect("a valid name")
}
