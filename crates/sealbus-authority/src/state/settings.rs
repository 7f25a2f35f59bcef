//! The domain's settings. They are stored as one row, but each part is written by the folder that it concerns.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use sealbus_crypto::Secret;
use sealbus_crypto::certificate::Root;
use sealbus_crypto::module::{Approver, ModuleId, Succession};
use sealbus_model::{Domain, NodeId};
use sealbus_proto::wire::is_address;
use sealbus_proto::wire::routing::Link;
use sealbus_proto::wire::stored::Stored;
use serde::{Deserialize, Serialize};

use super::table::Singleton;
use crate::federation::tables::{FederationOwner, Inherited};
use crate::identity::tables::{IdentityOwner, RetiringRoot};
use crate::modes::tables::{Allowance, ModesOwner};
use crate::policy::tables::{PolicyOwner, RemovedStream};
use crate::routing::tables::RoutingOwner;

/// The token that lets `state/`, and no other folder, write all of the settings.
#[derive(Debug, Clone)]
pub(crate) struct StateOwner(());

pub(super) const OWNER: StateOwner = StateOwner(());

/// The settings of a whole domain.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub domain: Domain,
    /// The address to which the authority's first server binds.
    pub listen: String,
    /// The address that nodes are given for that server. `None` gives them `listen`.
    pub advertise: Option<String>,
    /// The address that they were given before, while it still binds as it did then. A move begins so.
    #[serde(default)]
    pub(crate) former_address: Option<String>,
    /// The addresses of the authority's further servers, on a store that they share.
    pub other_servers: BTreeSet<String>,
    /// Whether `serve` runs the built-in relay.
    pub has_relay: bool,
    /// How long a node's certificate lasts. `None` derives it from the longest lease.
    pub certificate_lifetime: Option<Duration>,
    /// The root certificate and its key.
    pub root: Root,
    /// The previous root, while its certificates are still trusted.
    pub retiring_root: Option<RetiringRoot>,
    /// The recovery keys of the last few roots, newest first. Heads are sealed under them too, and never checked.
    #[serde(default)]
    pub(crate) former_recovery_keys: Vec<Secret>,
    /// The public key that approves modules.
    pub approver: Approver,
    /// Each handover from one approval key to the next, oldest first.
    pub(crate) successions: Vec<Succession>,
    pub banned: BTreeSet<ModuleId>,
    /// The number of the latest grant, until that had a row of its own.
    pub(crate) grants_made: u64,
    /// The links between relays that this domain has declared.
    pub links: Vec<Link>,
    /// The relays that have been drained, each with the one that took over.
    #[serde(default)]
    pub(crate) drained: BTreeMap<NodeId, NodeId>,
    /// The latest streams to be removed, oldest first.
    #[serde(default)]
    pub(crate) removed_streams: Vec<RemovedStream>,
    /// The code that brokers may run.
    pub allowances: Vec<Allowance>,
    /// How often brokers attest.
    pub attestation_period: Duration,
    /// What this authority last took from its parent. `None` if it has never heard from one.
    pub(crate) inherited: Option<Inherited>,
}

impl Stored for Settings {
    const KIND: [u8; 4] = *b"sett";
}

impl Settings {
    /// Whether this authority has inherited from a parent.
    pub fn is_child(&self) -> bool {
        self.inherited.is_some()
    }

    /// Where other nodes are told to find the authority's first server, which has the built-in relay.
    pub fn address(&self) -> &str {
        self.advertise.as_deref().unwrap_or(&self.listen)
    }

    /// Where another domain may find the built-in relay, with commas between.
    pub(crate) fn relay_addresses(&self) -> String {
        let both = self.former_address.as_ref().map(|former| format!("{},{former}", self.address()));
        both.filter(|both| is_address(both)).unwrap_or_else(|| self.address().into())
    }

    /// The addresses of all the authority's servers, the first server's first.
    pub fn addresses(&self) -> impl Iterator<Item = &str> {
        let others = self.other_servers.iter().map(String::as_str).filter(|other| *other != self.address());
        [self.address()].into_iter().chain(others)
    }

    /// The servers' addresses in the order in which this node tries them. Nodes begin at different servers, which
    /// spreads them evenly.
    pub(crate) fn addresses_for(&self, node: NodeId) -> Vec<String> {
        let mut all: Vec<String> = self.addresses().map(str::to_owned).collect();
        let first = usize::from(node.as_bytes()[0]) % all.len();
        all.rotate_left(first);
        all.extend(self.former_address.clone().filter(|former| !all.contains(former)));
        all
    }
}

impl Singleton<Settings, StateOwner> {
    pub(crate) fn edit_allowances(&mut self, _: ModesOwner) -> &mut Vec<Allowance> {
        &mut self.edit(OWNER).allowances
    }

    pub(crate) fn edit_attestation_period(&mut self, _: ModesOwner) -> &mut Duration {
        &mut self.edit(OWNER).attestation_period
    }

    pub(crate) fn edit_drained(&mut self, _: PolicyOwner) -> &mut BTreeMap<NodeId, NodeId> {
        &mut self.edit(OWNER).drained
    }

    pub(crate) fn edit_removed_streams(&mut self, _: PolicyOwner) -> &mut Vec<RemovedStream> {
        &mut self.edit(OWNER).removed_streams
    }

    pub(crate) fn edit_bans(&mut self, _: PolicyOwner) -> &mut BTreeSet<ModuleId> {
        &mut self.edit(OWNER).banned
    }

    /// The approval key, and the handovers that led to it.
    pub(crate) fn edit_approver(&mut self, _: PolicyOwner) -> (&mut Approver, &mut Vec<Succession>) {
        let settings = self.edit(OWNER);
        (&mut settings.approver, &mut settings.successions)
    }

    pub(crate) fn edit_root(&mut self, _: IdentityOwner) -> &mut Root {
        &mut self.edit(OWNER).root
    }

    pub(crate) fn edit_former_recovery_keys(&mut self, _: IdentityOwner) -> &mut Vec<Secret> {
        &mut self.edit(OWNER).former_recovery_keys
    }

    pub(crate) fn edit_retiring_root(&mut self, _: IdentityOwner) -> &mut Option<RetiringRoot> {
        &mut self.edit(OWNER).retiring_root
    }

    pub(crate) fn edit_links(&mut self, _: RoutingOwner) -> &mut Vec<Link> {
        &mut self.edit(OWNER).links
    }

    pub(crate) fn edit_inherited(&mut self, _: FederationOwner) -> &mut Option<Inherited> {
        &mut self.edit(OWNER).inherited
    }
}
