//! The queue from a peer to its reader.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use sealbus_crypto::batch::SharedBatch;
use sealbus_model::RunId;

use crate::mesh::substream::Substream;
use crate::subscribe::Notice;

/// The size past which batches are dropped until the reader has caught up, and is told of a gap.
const MAX_BYTES: usize = 64 << 20;
/// The size past which a peer of a stream that blocks acknowledges no more.
const BLOCKING_BYTES: usize = 8 << 20;
/// The most runs whose progress is remembered while the queue overflows.
const MAX_DEFERRED: usize = 1 << 16;

/// An item that a peer passes to its reader.
pub enum Arrival {
    /// A verified batch, with the substreams, by rising number, of its chunks that are new and for this member's view.
    Batch(SharedBatch, Vec<Arc<Substream>>),
    /// Substreams of one run, some of whose events never came.
    Missing(Vec<Arc<Substream>>),
    /// Nothing more will come of this many rounds, which is `u64::MAX` at the run's end. Substreams before
    /// `substreams_from` are over.
    Complete {
        run: RunId,
        rounds: u64,
        substreams_from: u32,
    },
    Notice(Notice),
}

/// A bounded queue of arrivals that the reader has yet to take.
#[derive(Default)]
pub(super) struct ArrivalQueue {
    queue: VecDeque<(Arrival, usize)>,
    bytes: usize,
    /// While the queue overflows: whether anything that matters was dropped, and how far each run has come.
    overflow: Option<(bool, BTreeMap<RunId, Arrival>)>,
}

impl ArrivalQueue {
    pub(super) fn push(&mut self, arrival: Arrival) {
        if self.bytes > MAX_BYTES {
            self.overflow.get_or_insert_default();
        }
        match (&mut self.overflow, arrival) {
            (Some((_, deferred)), arrival @ Arrival::Complete { run, .. }) if deferred.len() < MAX_DEFERRED => {
                deferred.insert(run, arrival);
            }
            (Some((has_loss, _)), _) => *has_loss = true,
            (None, arrival) => {
                let size = 128 + arrival.size();
                self.bytes += size;
                self.queue.push_back((arrival, size));
            }
        }
    }

    pub(super) fn pop(&mut self) -> Option<Arrival> {
        let (arrival, size) = self.queue.pop_front()?;
        self.bytes -= size;
        if let Some((has_loss, deferred)) = self.overflow.take_if(|_| self.bytes < MAX_BYTES / 2) {
            let gap = has_loss.then_some(Arrival::Notice(Notice::Gap { publisher: None, run: None, missing: None }));
            gap.into_iter().chain(deferred.into_values()).for_each(|arrival| self.push(arrival));
        }
        Some(arrival)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub(super) fn is_crowded(&self) -> bool {
        self.bytes > BLOCKING_BYTES
    }
}

impl Arrival {
    fn size(&self) -> usize {
        let capsules = |substreams: &[Arc<Substream>]| -> usize {
            substreams
                .iter()
                .map(|substream| if substream.is_queued.swap(true, Relaxed) { 8 } else { 2 * substream.frame.len() })
                .sum()
        };
        match self {
            Self::Batch(batch, substreams) => batch.batch().encoded().len() + capsules(substreams),
            Self::Missing(substreams) => capsules(substreams),
            Self::Complete { .. } | Self::Notice(_) => 0,
        }
    }
}
