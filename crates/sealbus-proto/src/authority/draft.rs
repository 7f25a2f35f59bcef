//! One change to a domain, from its first step to the rows that commit it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use sealbus_crypto::certificate::{Algorithm, Root};
use sealbus_crypto::module::{Approver, Kind, ModuleId};
use sealbus_crypto::stack::{Layer, StackError};
use sealbus_crypto::{Digest, Entropy};
use sealbus_model::{Domain, Grant, NodeName, RoleName, StreamId, StreamName, Time};
use serde::{Deserialize, Serialize};

use super::alarms::Trouble;
use super::certificates::ROOT_LIFETIME;
use super::modules::MAX_MODULES;
use super::reconcile::{self, MAX_VIEWS};
use super::records::{Settings, StreamSettings};
use super::state::{Row, State};
use crate::wire::enrol::NodeKind;
use crate::wire::stored::Stored;

/// After an error, drop the draft: it may be half made.
pub struct Draft<'a> {
    before: State,
    pub(super) state: State,
    pub(super) now: Time,
    pub(super) entropy: &'a mut dyn Entropy,
    pub(super) changes: Vec<Change>,
    pub(super) rotate: BTreeSet<StreamId>,
}

/// What to write, in one transaction, if the store is still at the revision before `state`'s.
pub struct Commit {
    pub state: State,
    pub at: Time,
    pub rows: Vec<Row>,
    pub changes: Vec<Change>,
}

/// One entry of the audit log. It holds no secret.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Change {
    Founded { domain: Domain },
    Served { listen: String, advertise: Option<String>, has_relay: bool },
    Invited { name: NodeName, kind: NodeKind, roles: BTreeSet<RoleName> },
    Joined { name: NodeName },
    Revoked { name: NodeName },
    CertificateRenewed { name: NodeName, expires_at: Time },
    RelayListening { name: NodeName, address: String },
    StreamSet { name: StreamName, settings: StreamSettings },
    StreamMoved { name: StreamName, relay: Option<NodeName> },
    Rotated { stream: StreamName },
    Granted(Grant),
    GrantRevoked(Grant),
    GrantExpired(Grant),
    RunsPinned { stream: StreamName, publisher: NodeName, runs: u64 },
    ModuleAdded { name: String, version: u32, hash: Digest },
    ModuleStanding { name: String, module: ModuleId, is_banned: bool },
    ApproverReplaced(Approver),
    SwitchRequested { name: NodeName, module: Option<Layer> },
    Switched { name: NodeName, generation: u32, module: Layer },
    RootReplaced { algorithm: Algorithm, fingerprint: Digest },
    AlarmRaised { name: NodeName, trouble: Trouble },
    AlarmsCleared,
}

impl Commit {
    /// Whether it drops a pad's slices or a root's key, of which the store should then keep no trace.
    pub fn erases_secrets(&self) -> bool {
        self.changes.iter().any(|change| matches!(change, Change::Switched { .. } | Change::RootReplaced { .. }))
    }
}

impl Stored for Change {
    const KIND: [u8; 4] = *b"chng";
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
            has_relay: true,
            certificate_lifetime: None,
            root,
            retiring_root: None,
            approver,
            successions: Vec::new(),
            banned: BTreeSet::new(),
            grants_made: 0,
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
    }

    /// Brings views, keys, relays and certificates into line with the steps taken. `None` if nothing has changed.
    pub fn finish(mut self) -> Option<Commit> {
        if !self.changes.is_empty() {
            self.assign_relays();
            self.renew_certificates();
            for id in self.state.streams.keys().copied().collect::<Vec<_>>() {
                let stream = reconcile::reconcile(&self.state, id, self.rotate.contains(&id), self.now, self.entropy);
                self.state.streams.insert(id, stream.into());
            }
        }
        let rows = self.state.rows_since(&self.before);
        self.state.advance(self.before.revision + 1, &rows);
        (!rows.is_empty()).then_some(Commit { state: self.state, at: self.now, rows, changes: self.changes })
    }

    pub(super) fn remove_grants(&mut self, should: impl Fn(&Grant) -> bool) -> Vec<Grant> {
        self.state
            .grants
            .extract_if(.., |_, grant| should(grant))
            .map(|(_, grant)| Arc::unwrap_or_clone(grant))
            .collect()
    }

    pub(super) fn require_local(&self, domain: &Domain) -> Result<(), Refused> {
        if domain == self.state.domain() { Ok(()) } else { Err(Refused::ForeignDomain(domain.clone())) }
    }

    /// Only steps that give access check this. Taking access away is never refused.
    pub(super) fn require_few_views(&self) -> Result<(), Refused> {
        match self.state.streams().find(|stream| reconcile::views_needed(&self.state, stream, self.now) > MAX_VIEWS) {
            Some(stream) => Err(Refused::TooManyViews(stream.name.clone())),
            None => Ok(()),
        }
    }
}

/// Why the authority will not make a change.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Refused {
    #[error("there is no stream named {}", .0.local())]
    NoSuchStream(StreamName),
    #[error("the stream {} already exists", .0.local())]
    StreamExists(StreamName),
    #[error("there is no member named {}", .0.local())]
    NoSuchMember(NodeName),
    #[error("there is no relay named {}", .0.local())]
    NoSuchRelay(NodeName),
    #[error("{} has already joined", .0.local())]
    AlreadyJoined(NodeName),
    #[error("{} is a relay, and a relay is given no roles or grants", .0.local())]
    IsRelay(NodeName),
    #[error("{} is part of the authority itself, and cannot be invited, limited or revoked", .0.local())]
    Reserved(NodeName),
    #[error("{0} is another domain, and this one has no peers")]
    ForeignDomain(Domain),
    #[error("there is no grant {0}")]
    NoSuchGrant(u64),
    #[error("{0} has no such grant of its own to revoke")]
    NothingToRevoke(String),
    #[error("{} would need more than the limit of {MAX_VIEWS} views", .0.local())]
    TooManyViews(StreamName),
    #[error(transparent)]
    Stack(#[from] StackError),
    #[error(
        "the module {0} is not approved: its signature is not by this domain's approval key, or is for other files"
    )]
    Unapproved(String),
    #[error("that is not this domain's approval key")]
    WrongApprovalKey,
    #[error("this is the code of the module {0}, which is banned")]
    BannedCode(String),
    #[error("the domain already has version {version} of {name}, and versions only rise")]
    StaleVersion { name: String, version: u32 },
    #[error("{0} is the name of a built-in module")]
    BuiltInName(String),
    #[error("a domain has at most {MAX_MODULES} added modules")]
    TooManyModules,
    #[error("the module {name} is in use")]
    ModuleInUse { name: String, streams: Vec<StreamName>, links: Vec<NodeName> },
    #[error("a link needs an encryption module, and {0} is for {1}")]
    NotForLinks(String, Kind),
    #[error("{} has not joined yet", .0.local())]
    NotJoined(NodeName),
    #[error("the pad of {} is used up", .0.local())]
    PadUsedUp(NodeName),
    #[error("{0}")]
    Invalid(&'static str),
}
