//! One change to a domain, from its first step to the rows that commit it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use sealbus_crypto::Entropy;
use sealbus_crypto::certificate::{Algorithm, Root};
use sealbus_crypto::module::Approver;
use sealbus_crypto::stack::StackRequest;
use sealbus_model::{Domain, Grant, Rules, StreamId, Time};

use super::attestation::DEFAULT_PERIOD;
use super::certificates::ROOT_LIFETIME;
use super::change::Change;
use super::reconcile::{self, MAX_VIEWS};
use super::records::Settings;
use super::refused::{PolicyError, require};
use super::releases::releases;
use super::state::{Row, State};
use crate::audit::Head;

const MAX_SERVERS: usize = 16;

/// After an error, drop the draft: it may be half made.
pub struct Draft<'a> {
    pub(super) before: State,
    pub(super) state: State,
    pub(super) now: Time,
    pub(super) entropy: &'a mut dyn Entropy,
    pub(super) changes: Vec<Change>,
    pub(super) rotate: BTreeSet<StreamId>,
    /// Views or routes may have to follow from something that the audit log does not record.
    pub(super) is_unsettled: bool,
}

/// What to write, in one transaction, if the store is still at the revision before `state`'s.
pub struct Commit {
    pub state: State,
    pub at: Time,
    pub rows: Vec<Row>,
    /// The new lines of the audit log.
    pub entries: Vec<String>,
    /// Whether it drops secrets of which the store should then keep no trace.
    pub erases_secrets: bool,
}

#[derive(Debug, Clone)]
pub struct Founding {
    pub domain: Domain,
    pub listen: String,
    pub advertise: Option<String>,
}

impl<'a> Draft<'a> {
    pub fn new(state: &State, now: Time, entropy: &'a mut dyn Entropy) -> Self {
        let mut draft = Self {
            before: state.clone(),
            state: state.clone(),
            now,
            entropy,
            changes: Vec::new(),
            rotate: BTreeSet::new(),
            is_unsettled: false,
        };
        let expired = draft.remove_grants(|grant| grant.until.is_some_and(|until| until <= now));
        draft.changes.extend(expired.into_iter().map(Change::GrantExpired));
        draft
    }

    /// The first change of a new domain.
    pub fn found(
        Founding { domain, listen, advertise }: Founding,
        approver: Approver,
        now: Time,
        entropy: &'a mut dyn Entropy,
    ) -> Self {
        let root = Root::generate(&domain, Algorithm::Ed25519, now..now + ROOT_LIFETIME, entropy);
        let founded = Change::Founded { domain: domain.clone() };
        let settings = Settings {
            domain,
            listen,
            advertise,
            other_servers: BTreeSet::new(),
            has_relay: true,
            certificate_lifetime: None,
            root,
            retiring_root: None,
            approver,
            successions: Vec::new(),
            banned: BTreeSet::new(),
            grants_made: 0,
            links: Vec::new(),
            allowances: Vec::new(),
            attestation_period: DEFAULT_PERIOD,
            inherited: None,
        };
        let mut draft = Self::new(&State::empty(settings), now, entropy);
        draft.changes.push(founded);
        draft
    }

    /// The domain with the steps so far. Views and keys follow only in `finish`.
    pub fn state(&self) -> &State {
        &self.state
    }

    /// Records how `serve` runs.
    pub fn serve(
        &mut self,
        listen: String,
        advertise: Option<String>,
        has_relay: bool,
        certificate_lifetime: Option<Duration>,
    ) {
        let settings = Arc::make_mut(&mut self.state.settings);
        self.changes.push(Change::Served { listen: listen.clone(), advertise: advertise.clone(), has_relay });
        *settings = Settings { listen, advertise, has_relay, certificate_lifetime, ..settings.clone() };
        self.begin_waiting_for_recovery_copies();
    }

    /// Has nodes told of a further server.
    pub fn add_server(&mut self, address: &str) -> Result<(), PolicyError> {
        let others = &mut Arc::make_mut(&mut self.state.settings).other_servers;
        self.changes.extend(others.insert(address.into()).then(|| Change::ServerAdded { address: address.into() }));
        require(
            others.len() < MAX_SERVERS,
            "an authority has at most 16 servers; `sealbus store forget` drops an old one",
        )
    }

    pub fn forget_server(&mut self, address: &str) -> Result<(), PolicyError> {
        self.changes.push(Change::ServerForgotten { address: address.into() });
        let was_known = Arc::make_mut(&mut self.state.settings).other_servers.remove(address);
        require(
            was_known,
            "only a further server can be forgotten, not the first; `sealbus status` lists their addresses",
        )
    }

    /// Brings views, keys, routes and certificates into line with the steps taken. `None` if nothing has changed.
    pub fn finish(mut self) -> Option<Commit> {
        self.upgrade_streams();
        if !self.changes.is_empty() || self.is_unsettled {
            self.review_attestations();
            self.assign_brokers();
            self.assign_relays();
            self.renew_certificates();
            let subgrants = self.state.subgrants(self.now);
            for id in self.state.streams.keys().copied().collect::<Vec<_>>() {
                let stream = reconcile::reconcile(
                    &self.state,
                    &subgrants,
                    id,
                    self.rotate.contains(&id),
                    self.now,
                    self.entropy,
                );
                self.state.streams.insert(id, stream.into());
            }
            self.reroute();
        }
        let mut rows = Some(self.state.rows_since(&self.before)).filter(|rows| !rows.is_empty())?;
        let erases_secrets = self.changes.iter().any(Change::erases_secrets)
            || (self.before.backups.holds_key() && !self.state.backups.holds_key());
        let entries = self.append_to_audit_log(&mut rows);
        self.state.advance(self.before.revision + 1, &rows);
        Some(Commit { state: self.state, at: self.now, rows, entries, erases_secrets })
    }

    /// Pads the streams of format version 1 that have the default stack. Reconciling does the rest of their upgrade.
    fn upgrade_streams(&mut self) {
        for id in self.state.streams().filter(|one| one.rules == Rules::V1).map(|one| one.id).collect::<Vec<_>>() {
            self.is_unsettled = true;
            let Ok(padded) = StackRequest::default().resolve(&self.state) else { continue };
            let Some(stream) = self.state.streams.get_mut(&id).map(Arc::make_mut) else { continue };
            if padded.is_padded() && padded.layers()[1..] == *stream.settings.stack.layers() {
                stream.settings.stack = padded;
                self.changes.push(Change::StreamSet { name: stream.name.clone(), settings: stream.settings.clone() });
            }
        }
    }

    fn append_to_audit_log(&mut self, rows: &mut Vec<Row>) -> Vec<String> {
        let steps = std::mem::take(&mut self.changes).into_iter().map(Change::into_fact);
        let mut facts = steps.chain(releases(&self.before, &self.state)).peekable();
        if facts.peek().is_none() {
            return Vec::new();
        }
        let (old, new) = (&self.before.settings.root, &self.state.settings.root);
        let keys = (new.audit_key(), (old != new).then(|| old.audit_key()));
        let (lines, head) = Head::append(self.state.audit_head(), facts, self.state.domain(), keys, self.now);
        rows.push(self.state.set_audit_head(head));
        lines
    }

    pub(super) fn remove_grants(&mut self, should: impl Fn(&Grant) -> bool) -> Vec<Grant> {
        self.state
            .grants
            .extract_if(.., |_, grant| should(grant))
            .map(|(_, grant)| Arc::unwrap_or_clone(grant))
            .collect()
    }

    pub(super) fn require_local(&self, domain: &Domain) -> Result<(), PolicyError> {
        if domain == self.state.domain() { Ok(()) } else { Err(PolicyError::ForeignDomain(domain.clone())) }
    }

    /// Only steps that give access check this. Taking access away is never refused.
    pub(super) fn require_room_for_access(&self) -> Result<(), PolicyError> {
        self.state.streams().try_for_each(|stream| self.require_fit_for_pairwise(stream))?;
        match self.state.streams().find(|stream| reconcile::views_needed(&self.state, stream, self.now) > MAX_VIEWS) {
            Some(stream) => Err(PolicyError::TooManyViews(stream.name.clone())),
            None => Ok(()),
        }
    }
}
