//! The whole system under every kind of upkeep and fault at once, judged against a model in plaintext.
//!
//! The seed chooses the mode, the grants, and all that then happens.

mod brokered;
mod judge;
mod meshed;
mod model;
mod relayed;

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;
use sealbus_authority::StreamOptions;
use sealbus_model::Time;

const STACKS: [&str; 5] = ["aes-256-gcm", "chacha20-poly1305", "pad,aes-256-gcm-siv", "ml-dsa-65", "pairwise-mac"];

/// What happened in one storm.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Record {
    /// The kinds of upkeep and fault, and the mode.
    pub kinds: BTreeSet<&'static str>,
    pub delivered: usize,
    /// Events that were owed and did not come, each of which a notice stood for.
    pub missing: usize,
    script: Vec<String>,
}

impl Record {
    fn note(&mut self, now: Time, kind: &'static str, detail: impl std::fmt::Debug) {
        self.kinds.insert(kind);
        self.script.push(format!("{now} {kind} {detail:?}"));
    }
}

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

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn with_stack(stack: &str) -> StreamOptions {
    StreamOptions { stack: Some(stack.parse().expect("a valid stack")), ..StreamOptions::default() }
}
