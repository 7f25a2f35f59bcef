//! The records that `modes/` owns, and the parts of a stream's record that belong to its mode.

mod broker;
mod key_server;

pub use broker::{Allowance, Attestation, AttestationPass, BrokerSettings, Measured};
pub(crate) use broker::{AttestedProcess, DEFAULT_ATTESTATION_PERIOD};
pub(crate) use key_server::{GenerationRecord, KeyServer};

use sealbus_model::NodeId;

use crate::state::Table;

/// The token that lets `modes/`, and no other folder, write its records.
#[derive(Debug, Clone)]
pub(crate) struct ModesOwner(());

pub(super) const OWNER: ModesOwner = ModesOwner(());

/// Each broker's attestation.
pub(crate) type AttestationTable = Table<NodeId, Attestation, ModesOwner>;

impl AttestationTable {
    /// Gives no broker keys until it has attested again.
    pub(crate) fn void_all_passes(&mut self) {
        self.edit(OWNER).update_where(|_| true, |_, known| known.pass = None);
    }
}
