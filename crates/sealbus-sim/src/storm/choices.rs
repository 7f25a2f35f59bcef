//! The random choices that storms of every mode make.

use fastrand::Rng;
use sealbus_authority::StreamOptions;

/// The stacks that a storm may switch to. Broker mode uses the first four, and a mesh the first three.
pub(super) const STACKS: [&str; 5] =
    ["aes-256-gcm", "chacha20-poly1305", "pad,aes-256-gcm-siv", "ml-dsa-65", "pairwise-mac"];

pub(super) fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

pub(super) fn with_stack(stack: &str) -> StreamOptions {
    StreamOptions { stack: Some(stack.parse().expect("a valid stack")), ..StreamOptions::default() }
}
