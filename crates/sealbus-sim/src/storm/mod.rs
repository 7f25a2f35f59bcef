//! The whole system under every kind of upkeep and fault at once, judged against a model in plaintext.
//!
//! The seed chooses the mode, the grants, and all that then happens.

mod brokered;
mod choices;
mod deliveries;
mod meshed;
mod model;
mod relayed;
mod report;

use std::panic::{AssertUnwindSafe, catch_unwind};

pub use report::Record;

/// The error names the promise that was broken, after all that was done.
pub fn run(seed: u64) -> Result<Record, String> {
    let mut record = Record::default();
    // Pairings make a mesh a hundred times as costly as the others.
    let storm = match seed % 50 {
        0 => meshed::run,
        1..10 => brokered::run,
        _ => relayed::run,
    };
    match catch_unwind(AssertUnwindSafe(|| storm(seed, &mut record))).unwrap_or(Err("a panic".into())) {
        Ok(()) => Ok(record),
        Err(fault) => Err(format!("{}\n{fault}", record.script.join("\n"))),
    }
}
