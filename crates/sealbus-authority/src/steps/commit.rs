//! Beginning a draft, and finishing it as the rows that commit it.

use std::collections::{BTreeMap, BTreeSet};

use sealbus_crypto::Entropy;
use sealbus_crypto::certificate::{Algorithm, Root};
use sealbus_crypto::module::Approver;
use sealbus_model::{Domain, Time};

use super::touched::{all_streams, touched_by};
use crate::audit::{append_to_audit_log, extend_history};
use crate::identity::tables::Pads;
use crate::identity::{ROOT_LIFETIME, renew_certificates};
use crate::modes::review_attestations;
use crate::modes::tables::DEFAULT_ATTESTATION_PERIOD;
use crate::policy::{
    assign_brokers, assign_copy_relays, assign_relays, date_new_policies, expire_grants, reconcile_streams,
    upgrade_streams,
};
use crate::routing::reroute;
use crate::state::{Change, Draft, Extent, Row, Settings, State, Touched};

/// What to write in one transaction, if the store is still at the revision before `state`'s.
pub struct Commit {
    /// The domain after the change.
    pub state: State,
    pub at: Time,
    pub rows: Vec<Row>,
    /// The new lines of the audit log.
    pub entries: Vec<String>,
    /// Whether it drops secrets of which the store should then keep no trace.
    pub erases_secrets: bool,
}

/// The name and the addresses of a new domain.
#[derive(Debug, Clone)]
pub struct NewDomain {
    pub domain: Domain,
    pub listen: String,
    pub advertise: Option<String>,
}

impl<'a> Draft<'a> {
    /// Begins a change to `state`. Its first step is to remove the grants that have expired.
    pub fn new(state: &State, now: Time, entropy: &'a mut dyn Entropy) -> Self {
        let (before, mut state) = (state.clone(), state.clone());
        let pads = state.take_unsplit_pads().into_iter().map(|(id, pads)| (id, (pads, true))).collect();
        let mut draft = Self {
            before,
            state,
            now,
            entropy,
            changes: Vec::new(),
            streams_to_rotate: BTreeSet::new(),
            reviews_all: false,
            operator: None,
            pads,
            views_needed: BTreeMap::new(),
            wide_publishers: BTreeMap::new(),
        };
        expire_grants(&mut draft);
        draft
    }

    /// Begins the first change of a new domain.
    pub fn create_domain(
        NewDomain { domain, listen, advertise }: NewDomain,
        approver: Approver,
        now: Time,
        entropy: &'a mut dyn Entropy,
    ) -> Self {
        let root = Root::generate(&domain, Algorithm::Ed25519, now..now + ROOT_LIFETIME, entropy);
        let created = Change::DomainCreated { domain: domain.clone() };
        let settings = Settings {
            domain,
            listen,
            advertise,
            former_address: None,
            other_servers: BTreeSet::new(),
            has_relay: true,
            certificate_lifetime: None,
            root,
            retiring_root: None,
            former_recovery_keys: Vec::new(),
            approver,
            successions: Vec::new(),
            banned: BTreeSet::new(),
            grants_made: 0,
            links: Vec::new(),
            drained: BTreeMap::new(),
            removed_streams: Vec::new(),
            allowances: Vec::new(),
            attestation_period: DEFAULT_ATTESTATION_PERIOD,
            inherited: None,
        };
        let mut draft = Self::new(&State::empty(settings), now, entropy);
        draft.changes.push(created);
        draft
    }

    /// Brings views, keys, routes and certificates into line with the steps taken. `None` if nothing has changed.
    pub fn finish(self) -> Option<Commit> {
        self.finish_for(touched_by)
    }

    /// The same, by comparing every stream with every member. Tests check `finish` against it.
    pub fn finish_in_full(self) -> Option<Commit> {
        self.finish_for(|draft| all_streams(&draft.state, &Extent::Everyone))
    }

    fn finish_for(mut self, touched: fn(&Self) -> Touched) -> Option<Commit> {
        upgrade_streams(&mut self);
        review_attestations(&mut self);
        let touched = touched(&self);
        assign_brokers(&mut self, &touched);
        assign_relays(&mut self, &touched);
        assign_copy_relays(&mut self, &touched);
        renew_certificates(&mut self);
        reconcile_streams(&mut self, &touched);
        reroute(&mut self, &touched);
        self.review_copy_alarms(&touched);
        date_new_policies(&mut self);
        self.state.number_grants(&self.before);

        let mut rows = self.state.take_rows_to_commit(&self.before);
        let changed_pads = self.pads.iter().filter(|(_, (_, has_changed))| *has_changed);
        rows.extend(changed_pads.map(|(id, (pads, _))| Row::new(Pads::key(*id), Some(&**pads))));
        if rows.is_empty() && self.state.head().is_some() {
            return None;
        }
        let erases_secrets = self.changes.iter().any(Change::erases_secrets)
            || (self.before.backups.holds_key() && !self.state.backups.holds_key());
        let entries = append_to_audit_log(&mut self);
        extend_history(&mut self, !entries.is_empty());
        rows.extend(self.state.head_rows_since(&self.before));
        self.state.advance(self.before.revision() + 1, &self.before, &rows);
        Some(Commit { state: self.state, at: self.now, rows, entries, erases_secrets })
    }
}
