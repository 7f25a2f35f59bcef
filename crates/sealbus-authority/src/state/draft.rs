//! The draft of a change. Each folder adds its own steps to it, and `steps/commit.rs` begins and finishes it.

use std::collections::BTreeSet;

use sealbus_crypto::Entropy;
use sealbus_model::{Domain, StreamId, Time};

use super::change::Change;
use super::domain::State;
use super::error::PolicyError;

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
    /// Whether `finish` must work out views and routes again even if `changes` is empty.
    pub(crate) needs_reconcile: bool,
}

impl Draft<'_> {
    /// The domain with the steps so far. Views and keys follow only in `finish`.
    pub fn state(&self) -> &State {
        &self.state
    }

    /// Refuses any domain but this authority's own.
    pub(crate) fn require_local(&self, domain: &Domain) -> Result<(), PolicyError> {
        if domain == self.state.domain() { Ok(()) } else { Err(PolicyError::ForeignDomain(domain.clone())) }
    }
}
