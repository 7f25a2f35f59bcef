//! The sizes and intervals of batches, which publishers use in every mode.

use std::time::Duration;

use sealbus_crypto::batch::MAX_SEALED_BYTES;
use sealbus_crypto::stack::Transforms;
use sealbus_model::limits::MAX_EVENT_BYTES;

/// The amount of plaintext at which a batch is sealed without waiting for more.
pub(crate) const FULL_BATCH_BYTES: usize = 128 << 10;
/// The least time between two signatures unless a batch is full. Verifying costs more than signing, so this protects
/// subscribers. An event after a pause never waits.
pub(crate) const SIGNING_GAP: Duration = Duration::from_micros(250);
/// The most that an event's time, topic, metadata, shares and framing add to its content.
pub(super) const EVENT_OVERHEAD_BYTES: usize = 22 << 10;
/// The most room that a chunk's header, levels and framing take in a batch.
pub(crate) const CHUNK_OVERHEAD_BYTES: usize = 400;

/// The largest event that still fits a batch once the transforms have made it longer.
pub(crate) fn max_content_bytes(transforms: &Transforms) -> usize {
    let fits = |content: &usize| {
        transforms.max_output(FULL_BATCH_BYTES + EVENT_OVERHEAD_BYTES + content) + CHUNK_OVERHEAD_BYTES
            <= MAX_SEALED_BYTES
    };
    (0..=MAX_EVENT_BYTES).rev().step_by(16 << 10).find(fits).unwrap_or(0)
}
