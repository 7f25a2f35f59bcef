//! The acknowledgements that a relay owes one publisher.

use std::collections::VecDeque;
use std::sync::Arc;

use sealbus_model::{NodeId, RunId};

/// The most acknowledgements that wait. Past this many, the newest two become one.
const MAX_PENDING: usize = 1024;

/// A relay's state for one publisher's connection.
#[derive(Debug)]
pub struct Ingress {
    pub(super) publisher: NodeId,
    /// The run of the first batch. One connection carries one run, so that a batch number is enough to acknowledge.
    pub(super) run: Option<RunId>,
    /// How many times the relay had shown a run when the connection began.
    pub(super) times_shown: usize,
    /// Whether the publisher is to be asked for its run's table.
    pub(super) lacks_table: bool,
    /// For each acknowledgement: the offset that must be secured, and the batch that may then be acknowledged.
    pending: VecDeque<(u64, u64)>,
    /// A token by which the relay counts its publishers' connections.
    _connected: Arc<()>,
}

impl Ingress {
    pub(super) fn new(publisher: NodeId, times_shown: usize, _connected: Arc<()>) -> Self {
        Self { publisher, run: None, times_shown, lacks_table: false, pending: VecDeque::new(), _connected }
    }

    pub(super) fn owe(&mut self, offset: u64, batch: u64) {
        self.pending.truncate(MAX_PENDING - 1);
        self.pending.push_back((offset, batch));
    }

    /// Whether to tell the publisher now that the relay lacks its table.
    pub fn poll_lacks_table(&mut self) -> bool {
        std::mem::take(&mut self.lacks_table)
    }

    /// Whether some batch has yet to be acknowledged.
    pub fn is_owed(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Returns the newest batch that may now be acknowledged, when all before the offset `secured` may.
    pub(super) fn poll_acknowledgement(&mut self, secured: u64) -> Option<u64> {
        let safe = self.pending.partition_point(|(offset, _)| *offset <= secured);
        self.pending.drain(..safe).next_back().map(|(_, batch)| batch)
    }
}
