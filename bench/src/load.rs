//! The events, and the check that each arrives intact and in order. Every system gets the same.

use std::sync::LazyLock;

use anyhow::{Result, ensure};
use bytes::Bytes;

const MAX_BYTES: usize = 16 << 10;
/// How many different fillings there are. It is prime, so that they do not repeat in step with any buffer.
const FILLINGS: usize = 251;

static PATTERN: LazyLock<Vec<u8>> =
    LazyLock::new(|| (0..MAX_BYTES + FILLINGS).map(|place| b'a' + (place % FILLINGS % 26) as u8).collect());

/// Makes an event: its number, and then a filling that depends on that. It is all letters, so it can be a line too.
pub fn event(number: u64, bytes: usize) -> Bytes {
    [&label(number), filling(number, bytes)].concat().into()
}

pub fn check(number: u64, bytes: usize, received: &[u8]) -> Result<()> {
    let is_intact = received.split_first_chunk() == Some((&label(number), filling(number, bytes)));
    ensure!(is_intact, "event {number} was lost, damaged or out of order");
    Ok(())
}

fn label(number: u64) -> [u8; 8] {
    std::array::from_fn(|digit| b'a' + (number >> (4 * digit) & 15) as u8)
}

fn filling(number: u64, bytes: usize) -> &'static [u8] {
    &PATTERN[number as usize % FILLINGS..][..bytes - size_of::<u64>()]
}
