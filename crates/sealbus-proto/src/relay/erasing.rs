//! What a relay knows of a stream's erasures, and how far it has come with them.

use std::sync::Arc;

use sealbus_crypto::batch::Batch;

use crate::log::{ErasedPaths, SegmentReader};
use crate::wire::snapshot::{Erasure, SortedList};

/// The orders that a relay knows, and how far it has come with them.
#[derive(Debug, Default)]
pub(super) struct Erasing {
    pub(super) orders: SortedList<Erasure>,
    /// Later orders that another copy has handed over, newest first. They may not be all.
    pub(super) handed: Vec<Erasure>,
    pub(super) all: Arc<ErasedPaths>,
    /// `None` once the disk has nothing of them.
    pub(super) pass: Option<Pass>,
    /// How many events the last complete pass erased.
    pub(super) events: u64,
    /// How many it has erased on orders that were only handed over. They count once the authority has given those.
    pub(super) unreported: u64,
}

/// One pass over a log's segments.
#[derive(Debug)]
pub(super) struct Pass {
    /// The orders that are new, and the policy version of the last that the authority itself gave.
    pub(super) paths: Arc<ErasedPaths>,
    pub(super) through: u64,
    /// The offset that it has reached. What was received from `clean_from` on was erased as it came.
    pub(super) reached: u64,
    pub(super) clean_from: u64,
    pub(super) events: u64,
}

/// The erasing of one segment.
#[derive(Debug)]
pub(super) struct EraseJob<D> {
    pub(super) reader: SegmentReader<D>,
    pub(super) paths: Arc<ErasedPaths>,
}

/// A batch as a relay stores it: without what has been erased, and with its hashes.
pub(super) fn for_storing(batch: Batch, erased: &ErasedPaths) -> Batch {
    let mut batch = erased.apply(&batch).unwrap_or(batch);
    batch.add_hashes();
    batch
}
