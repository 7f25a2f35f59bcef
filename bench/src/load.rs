//! The events, and the check that each arrives intact and in order. Both systems use the same.

use anyhow::{Result, ensure};
use bytes::Bytes;

pub const EVENT_BYTES: usize = 200;

fn content(number: u64) -> [u8; EVENT_BYTES] {
    let mut content = [number as u8; EVENT_BYTES];
    content[..8].copy_from_slice(&number.to_be_bytes());
    content
}

pub fn event(number: u64) -> Bytes {
    Bytes::copy_from_slice(&content(number))
}

pub fn check(number: u64, received: &[u8]) -> Result<()> {
    ensure!(received == content(number), "event {number} was lost, damaged or out of order");
    Ok(())
}
