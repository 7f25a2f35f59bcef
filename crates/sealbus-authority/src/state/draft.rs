//! The draft of a change. Each folder adds its own steps to it, and `steps/commit.rs` begins and finishes it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sealbus_crypto::Entropy;
use sealbus_model::{Domain, NodeId, Prefix, SignerId, StreamId, Time};

use super::change::Change;
use super::domain::State;
use super::error::PolicyError;
use crate::identity::tables::Pads;

/// One change to a domain that is being made, step by step, on a copy of its state.
///
/// After an error, drop the draft: the step may be half done.
pub struct Draft<'a> {
    /// The state from which the draft began.
    pub(crate) before: State,
    pub(crate) state: State,
    pub(crate) now: Time,
    pub(crate) entropy: &'a mut dyn Entropy,
    /// The steps so far, for the audit log.
    pub(crate) changes: Vec<Change>,
    /// The streams whose views all get new keys in `finish`.
    pub(crate) streams_to_rotate: BTreeSet<StreamId>,
    /// Whether `finish` is to look at every stream and certificate, as it must once the clock has been set.
    pub(crate) reviews_all: bool,
    /// The node that gave the command. `None` if the authority acts by itself.
    pub(crate) operator: Option<SignerId>,
    /// The pads that the driver has loaded or a step has made, each with whether it is to be stored.
    pub(crate) pads: BTreeMap<NodeId, (Arc<Pads>, bool)>,
    /// For each stream to which a step has given access: at least the views that it needs, by their text. `None` if a
    /// later step may have made it need others.
    pub(crate) views_needed: BTreeMap<StreamId, Option<BTreeSet<String>>>,
    /// For each partitioned stream: who the steps have let publish under each prefix that is no whole partition.
    pub(crate) wide_publishers: BTreeMap<StreamId, BTreeMap<Prefix, BTreeSet<NodeId>>>,
}

impl Draft<'_> {
    /// The domain with the steps so far. Views and keys follow only in `finish`.
    pub fn state(&self) -> &State {
        &self.state
    }

    /// A copy that takes its randomness from elsewhere.
    pub fn fork<'b>(&self, entropy: &'b mut dyn Entropy) -> Draft<'b> {
        Draft {
            before: self.before.clone(),
            state: self.state.clone(),
            now: self.now,
            entropy,
            changes: self.changes.clone(),
            streams_to_rotate: self.streams_to_rotate.clone(),
            reviews_all: self.reviews_all,
            operator: self.operator,
            pads: self.pads.clone(),
            views_needed: self.views_needed.clone(),
            wide_publishers: self.wide_publishers.clone(),
        }
    }

    /// Records, for the audit log, that the steps are a command from this node.
    pub fn set_operator(&mut self, node: SignerId) {
        self.operator = Some(node);
    }

    /// Refuses any domain but this authority's own.
    pub(crate) fn require_local(&self, domain: &Domain) -> Result<(), PolicyError> {
        if domain == self.state.domain() { Ok(()) } else { Err(PolicyError::ForeignDomain(domain.clone())) }
    }
}
