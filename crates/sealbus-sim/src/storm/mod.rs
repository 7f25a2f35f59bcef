//! Storms: randomised tests of the whole system under every kind of upkeep and fault at once, checked against a model
//! in plaintext.
//!
//! The seed chooses the mode, the grants, and all that then happens.

mod brokered;
mod choices;
mod deliveries;
mod lasting;
mod meshed;
mod model;
mod relayed;
mod report;

use std::panic::{AssertUnwindSafe, catch_unwind};

pub use report::StormReport;

/// Runs the storm of this seed. The error lists every step that was taken, and ends with the promise that was broken.
pub fn run(seed: u64) -> Result<StormReport, String> {
    let mut report = StormReport::default();
    // Pairings make a mesh a hundred times as costly as the others.
    let storm = match seed % 50 {
        0 => meshed::run,
        1..10 => brokered::run,
        22..30 | 45..50 => relayed::run_partitioned,
        30..40 => lasting::run,
        _ => relayed::run,
    };
    match catch_unwind(AssertUnwindSafe(|| storm(seed, &mut report))).unwrap_or(Err("a panic".into())) {
        Ok(()) => Ok(report),
        Err(failure) => Err(format!("{}\n{failure}", report.script.join("\n"))),
    }
}
