//! A segment of copies that is on disk, and not yet part of the log.

use std::ops::Range;

use sealbus_model::NodeId;

use super::runs::RunTable;
use crate::log::Segment;

/// What a repair hands to its stream, for the next write to commit.
#[derive(Debug)]
pub(super) struct StagedCopy {
    pub(super) source: NodeId,
    pub(super) segment: Segment,
    /// Its stretches, each with the position at which it is to be read, in the order of those.
    pub(super) places: Vec<(u64, Range<u64>)>,
    /// The table of copied runs, with the segment's batches noted in it.
    pub(super) runs: RunTable,
}
