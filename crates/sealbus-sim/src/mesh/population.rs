//! The hosts of the overlay study, the range that each wants, and the subscriptions through which it gets that.

use std::collections::BTreeMap;
use std::ops::Range;

use super::network::Mesh;
use super::process::ProcessId;
use super::ranges::{CELLS, filter_of};

/// The index of a host, in the order of joining. All of a host's subscriptions have its address.
pub(super) type HostId = usize;

/// The way in which each host subscribes to its range.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Subscribing {
    /// With one subscription.
    Whole,
    /// With a subscription for each cell: the finest credentials, each under a pseudonym of its own.
    CellByCell,
}

/// Every host that has joined, including those that have since failed.
pub(super) struct Population {
    pub(super) subscribing: Subscribing,
    /// The range that each host wants.
    pub(super) hosts: Vec<Range<u32>>,
    /// Each subscription's host and range.
    pub(super) subscriptions: BTreeMap<ProcessId, (HostId, Range<u32>)>,
}

impl Subscribing {
    /// The ranges of the subscriptions of a host that wants this range.
    pub(super) fn parts(self, range: Range<u32>) -> Vec<Range<u32>> {
        match self {
            Self::Whole => vec![range],
            Self::CellByCell => range.map(|cell| cell..cell + 1).collect(),
        }
    }
}

impl Population {
    pub(super) fn new(subscribing: Subscribing) -> Self {
        Self { subscribing, hosts: Vec::new(), subscriptions: BTreeMap::new() }
    }

    /// Adds a host that wants the range between two random cells.
    pub(super) fn join(&mut self, mesh: &mut Mesh) {
        let (one, other) = (mesh.rng().u32(..CELLS), mesh.rng().u32(..CELLS));
        let range = one.min(other)..one.max(other) + 1;
        for part in self.subscribing.parts(range.clone()) {
            self.subscriptions.insert(mesh.start_subscriber("reader", &filter_of(&part)), (self.hosts.len(), part));
        }
        self.hosts.push(range);
    }

    pub(super) fn processes_of(&self, hosts: &[HostId]) -> Vec<ProcessId> {
        let own = self.subscriptions.iter().filter(|(_, (host, _))| hosts.contains(host));
        own.map(|(process, _)| *process).collect()
    }

    pub(super) fn host_of(&self, process: ProcessId) -> HostId {
        self.subscriptions[&process].0
    }

    pub(super) fn range_of(&self, process: ProcessId) -> Range<u32> {
        self.subscriptions[&process].1.clone()
    }
}
