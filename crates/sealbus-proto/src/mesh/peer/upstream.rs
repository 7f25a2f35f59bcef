//! TODO

use std::collections::BTreeMap;

use sealbus_model::{RunId, Time};

use crate::mesh::limits::MAX_RUNS;
use crate::mesh::links::LinkId;
use crate::mesh::pseudonym::run_of;
use crate::wire::mesh::Contact;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Supplier {
    /// Of this seat.
    Parent(usize),
    Publisher(RunId),
}

#[derive(Default)]
pub(super) struct Upstream {
    pub(super) links: BTreeMap<LinkId, UpstreamLink>,
    /// The directory's, each with since when.
    pub(super) publishers: BTreeMap<RunId, (Contact, Time)>,
    /// Publishers whose last link failed: when, and how many have in a row.
    pub(super) failures: BTreeMap<RunId, (Time, u32)>,
}

pub(super) struct UpstreamLink {
    pub(super) supplier: Supplier,
    /// The seats whose sieves it was last given. `None` if it is to be asked afresh.
    pub(super) asked: Option<u64>,
    pub(super) needed_at: Time,
    pub(super) has_answered: bool,
    /// How many rounds of each run it has vouched for, or did not have to.
    pub(super) ledgers_sent: BTreeMap<RunId, u64>,
    /// As it was last told.
    pub(super) weight: u32,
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

    pub(super) fn handle_directory(&mut self, publishers: &[Contact], now: Time) {
        let since = |run| self.publishers.get(&run).map_or(now, |(_, since)| *since);
        self.publishers = publishers.iter().map(|one| (run_of(one.id), (one.clone(), since(run_of(one.id))))).collect();
    }

    /// Whatever was dropped for want of a key is then sent again.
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
