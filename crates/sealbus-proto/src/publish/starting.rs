//! What a run knows before it has a number.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use sealbus_crypto::batch::Batch;
use sealbus_model::{NodeId, Time};

use crate::wire::snapshot::ListedRun;

/// What a run's relays and its authority have said of its publisher's earlier runs.
#[derive(Debug, Default)]
pub(super) struct Starting {
    /// The relays that have made their offers, and when the first did.
    pub(super) offers: BTreeSet<NodeId>,
    pub(super) first_offer_at: Option<Time>,
    /// The batch with which each of those claims to know of an earlier run.
    pub(super) evidence: BTreeMap<NodeId, Batch>,
    /// The publisher's runs that the authority lists.
    pub(super) listed: Vec<ListedRun>,
}

impl Starting {
    pub(super) fn new(listed: Vec<ListedRun>) -> Self {
        Self { listed, ..Self::default() }
    }

    pub(super) fn note_offer(&mut self, relay: NodeId, last_run: Option<Bytes>, now: Time) {
        self.offers.insert(relay);
        self.first_offer_at.get_or_insert(now);
        self.evidence.extend(last_run.and_then(|batch| Batch::decode(batch).ok()).map(|batch| (relay, batch)));
    }
}
