//! The links on which a peer is sent events.

use std::collections::BTreeMap;

use sealbus_model::{RunId, Time};

use crate::mesh::limits::MAX_RUNS;
use crate::mesh::links::LinkId;
use crate::mesh::pseudonym::run_of;
use crate::wire::mesh::Contact;

/// The role of the peer at the far end of an upstream link.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Supplier {
    /// The parent of the virtual peer with this index.
    Parent(usize),
    /// The publisher of this run.
    Publisher(RunId),
}

/// A peer's links to its parents and to publishers, and the publishers that it could dial.
#[derive(Default)]
pub(super) struct Upstream {
    pub(super) links: BTreeMap<LinkId, UpstreamLink>,
    /// The publishers in the directory, each with when it was first seen there.
    pub(super) publishers: BTreeMap<RunId, (Contact, Time)>,
    /// Publishers whose last link failed: when, and how many have in a row.
    pub(super) failures: BTreeMap<RunId, (Time, u32)>,
}

/// The state of one link on which a peer is sent events.
pub(super) struct UpstreamLink {
    pub(super) supplier: Supplier,
    /// A bit for each virtual peer whose route keys the supplier was last given, where zero asks for everything. `None`
    /// if it is to be asked afresh.
    pub(super) asked: Option<u64>,
    pub(super) needed_at: Time,
    pub(super) has_answered: bool,
    /// For each run, how many rounds the supplier has claimed to have sent, or did not have to send.
    pub(super) ledgers_sent: BTreeMap<RunId, u64>,
    /// The size of this peer's subtree, as the supplier was last told it.
    pub(super) weight: u32,
    /// How many rounds of each run the supplier was last told of.
    pub(super) acknowledged: BTreeMap<RunId, u64>,
}

impl Upstream {
    pub(super) fn add(&mut self, link: LinkId, supplier: Supplier, now: Time) {
        let (asked, has_answered, ledgers_sent, acknowledged) = Default::default();
        self.links.insert(
            link,
            UpstreamLink { supplier, asked, needed_at: now, has_answered, ledgers_sent, weight: 1, acknowledged },
        );
    }

    pub(super) fn remove(&mut self, link: LinkId, now: Time) {
        if let Some(UpstreamLink { supplier: Supplier::Publisher(run), has_answered, .. }) = self.links.remove(&link) {
            let earlier = self.failures.get(&run).map_or(0, |(_, count)| *count);
            self.failures.insert(run, (now, if has_answered { 0 } else { earlier + 1 }));
        }
    }

    pub(super) fn supplier(&self, link: LinkId) -> Option<Supplier> {
        self.links.get(&link).map(|uplink| uplink.supplier)
    }

    /// Replaces the list of publishers.
    pub(super) fn handle_directory(&mut self, publishers: &[Contact], now: Time) {
        let since = |run| self.publishers.get(&run).map_or(now, |(_, since)| *since);
        self.publishers = publishers.iter().map(|one| (run_of(one.id), (one.clone(), since(run_of(one.id))))).collect();
    }

    /// Has the request on every link repeated, so that whatever was dropped for want of a key is sent again.
    pub(super) fn ask_afresh(&mut self) {
        self.links.values_mut().for_each(|uplink| uplink.asked = None);
    }

    pub(super) fn note_ledger(&mut self, link: LinkId, run: RunId, round: u64) {
        if let Some(uplink) = self.links.get_mut(&link).filter(|uplink| uplink.ledgers_sent.len() < 2 * MAX_RUNS) {
            let ledgers_sent = uplink.ledgers_sent.entry(run).or_default();
            *ledgers_sent = round.saturating_add(1).max(*ledgers_sent);
        }
    }

    /// Whether every publisher that it has dialled has answered, or has failed to.
    pub(super) fn is_settled(&self) -> bool {
        self.links.values().all(|uplink| uplink.has_answered || matches!(uplink.supplier, Supplier::Parent(_)))
    }

    pub(super) fn link_to(&self, run: RunId) -> Option<LinkId> {
        self.links.iter().find(|(_, uplink)| uplink.supplier == Supplier::Publisher(run)).map(|(link, _)| *link)
    }
}
