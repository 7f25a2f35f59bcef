//! The streams and members at which the end of a draft has to look.

use std::collections::{BTreeMap, BTreeSet};

use sealbus_model::{NodeId, StreamId};

/// The members whose part in one stream may have to change.
#[derive(Debug, Clone)]
pub(crate) enum Extent {
    Members(BTreeSet<NodeId>),
    /// All that have a part in the stream, or hold a grant on it.
    Holders,
    /// All of every domain, found without an index. It is the reference against which tests check the other two.
    Everyone,
}

/// The streams that a draft may have put out of line with its grants, its members or the network.
#[derive(Debug, Default)]
pub(crate) struct Touched(BTreeMap<StreamId, Extent>);

impl Touched {
    /// Adds a stream, with any members whose part in it may have to change.
    pub(crate) fn add(&mut self, stream: StreamId, members: impl IntoIterator<Item = NodeId>) {
        if let Extent::Members(known) = self.0.entry(stream).or_insert(Extent::Members(BTreeSet::new())) {
            known.extend(members);
        }
    }

    pub(crate) fn set(&mut self, stream: StreamId, extent: Extent) {
        self.0.insert(stream, extent);
    }

    pub(crate) fn retain(&mut self, exists: impl Fn(&StreamId) -> bool) {
        self.0.retain(|id, _| exists(id));
    }

    pub(crate) fn streams(&self) -> impl Iterator<Item = StreamId> {
        self.0.keys().copied()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (StreamId, &Extent)> {
        self.0.iter().map(|(id, extent)| (*id, extent))
    }

    pub(crate) fn extent(&self, stream: StreamId) -> Option<&Extent> {
        self.0.get(&stream)
    }
}
