//! The plaintext of what one run published.

use bytes::Bytes;
use sealbus_crypto::batch::Batch;
use sealbus_model::{Event, RunId, ViewId};

/// The events that one run accepted.
pub(crate) struct RunRecord {
    pub(crate) run: RunId,
    pub(crate) events: Vec<AcceptedEvent>,
    /// How many of the events have been acknowledged.
    pub(crate) acknowledged: usize,
    /// How many of the events have been sent.
    sent: usize,
}

/// An event, with the policy versions that bear on it.
pub(crate) struct AcceptedEvent {
    pub(crate) event: Event,
    /// The version under which it was sealed, or is waiting to be.
    pub(crate) policy: u64,
    /// The latest version that a relay had offered when it was accepted.
    pub(crate) offered: u64,
}

impl RunRecord {
    pub(crate) fn new(run: RunId) -> Self {
        Self { run, events: Vec::new(), acknowledged: 0, sent: 0 }
    }

    pub(crate) fn note_accepted(&mut self, event: Event, policy: u64, offered: u64) {
        self.events.push(AcceptedEvent { event, policy, offered });
    }

    /// Records the policy of a batch's events, since those that wait move to a new one.
    pub(crate) fn note_sent(&mut self, batch: &Bytes) {
        if self.sent < self.events.len() {
            let batch = Batch::decode(batch.clone()).expect("the run's own batch");
            let full = batch.chunks().map(|chunk| chunk.header()).rfind(|chunk| chunk.view == ViewId::FULL);
            let end = full.map_or(0, |chunk| chunk.end() as usize).max(self.sent);
            self.events[std::mem::replace(&mut self.sent, end)..end]
                .iter_mut()
                .for_each(|one| one.policy = batch.header().policy);
        }
    }
}
