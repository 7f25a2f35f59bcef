//! A publisher, as its relay sees it: the batches that it has yet to be told are safe.

use std::collections::VecDeque;

use sealbus_model::{NodeId, RunId};

/// Past this many, the newest two share one acknowledgement.
const MAX_PENDING: usize = 1024;

#[derive(Debug)]
pub struct Ingress {
    pub(super) publisher: NodeId,
    /// One connection carries one run, so that a batch number is enough to acknowledge.
    pub(super) run: Option<RunId>,
    /// The offset that must be secured, and the batch that may then be acknowledged.
    pending: VecDeque<(u64, u64)>,
}

impl Ingress {
    pub(super) fn new(publisher: NodeId) -> Self {
        Self { publisher, run: None, pending: VecDeque::new() }
    }

    pub(super) fn owe(&mut self, offset: u64, batch: u64) {
        self.pending.truncate(MAX_PENDING - 1);
        self.pending.push_back((offset, batch));
    }

    pub fn is_owed(&self) -> bool {
        !self.pending.is_empty()
    }

    /// The newest batch that has become safe, given [`super::StreamRelay::secured`].
    pub fn poll_acknowledgement(&mut self, secured: u64) -> Option<u64> {
        let safe = self.pending.partition_point(|(offset, _)| *offset <= secured);
        self.pending.drain(..safe).next_back().map(|(_, batch)| batch)
    }
}
