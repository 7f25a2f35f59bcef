//! The snapshot: all that one node should hold, as of one revision of its domain.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sealbus_crypto::batch::{BatchHeader, MAX_CHUNKS, Ticks};
use sealbus_crypto::builtin::pairwise::{MAX_READERS, PairKey, ReaderKey};
use sealbus_crypto::certificate::Certificate;
use sealbus_crypto::exchange::Mailbox;
use sealbus_crypto::module::{Library, ModuleId, Succession};
use sealbus_crypto::stack::{Layer, Modules};
use sealbus_crypto::{Digest, PseudonymKeys, PublicKeys, PublisherKey, Stack, ViewKey};
use sealbus_model::{
    Action, Bandwidth, Domain, NodeId, NodeName, Rate, RoleName, Rules, RunId, StreamId, StreamName, Time, View, ViewId,
};
use serde::{Deserialize, Serialize};

use super::attest::Provisioning;
use super::broker::{BrokerAssignment, BrokerMode, Served, Unserved};
use super::carrier::Via;
use super::mesh::{Entitlement, MeshFacts};
use super::partner::{Export, FederationState};
use super::routing::{Feed, Need, Neighbour, Plan};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    pub revision: u64,
    /// Every lease counts from here.
    pub issued_at: Time,
    #[serde(rename = "holdings")]
    pub config: NodeConfig,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeConfig {
    pub revoked: bool,
    pub roles: Vec<RoleName>,
    pub certificate: Certificate,
    /// Sent after the certificate while an old root overlaps the new.
    pub issuers: Vec<Bytes>,
    pub roots: Roots,
    pub banned: BTreeSet<ModuleId>,
    /// Every change of the approval key, oldest first.
    pub successions: Vec<Succession>,
    pub authority: Vec<String>,
    /// For a member.
    pub streams: Vec<StreamAccess>,
    /// Other domains' streams. The member moves each to `streams` as it unwraps it.
    pub imported: Vec<Export>,
    /// For a relay. It holds no key, filter or field name.
    pub carried: Vec<RelayAssignment>,
    pub neighbours: Vec<Neighbour>,
    /// Of the domains to which its links lead. Each vouches only for that domain's own relays.
    pub foreign_roots: BTreeMap<Domain, Roots>,
    /// For a child authority or a peer.
    #[serde(rename = "dealings")]
    pub federation: Option<FederationState>,
    /// For a broker. It holds the charter, which is another snapshot, sealed.
    #[serde(rename = "briefing")]
    pub provisioning: Option<Arc<Provisioning>>,
    /// Only in a charter.
    #[serde(rename = "brokerage")]
    pub broker_assignment: Option<Arc<BrokerAssignment>>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Roots {
    /// The present one first.
    pub certificates: Vec<Bytes>,
    /// From then on only the first counts, whether or not the authority can be reached.
    pub overlap_until: Option<Time>,
}

impl Roots {
    pub fn trusted(&self, now: Time) -> &[Bytes] {
        if self.is_overlapping(now) { &self.certificates } else { self.certificates.get(..1).unwrap_or_default() }
    }

    fn is_overlapping(&self, now: Time) -> bool {
        self.overlap_until.is_some_and(|until| now < until)
    }
}

impl NodeConfig {
    pub fn issuers_at(&self, now: Time) -> &[Bytes] {
        if self.roots.is_overlapping(now) { &self.issuers } else { &[] }
    }

    /// The roots that may vouch for this node: its own domain's if it is a foreign neighbour, and otherwise ours.
    pub fn roots_for(&self, node: NodeId) -> &Roots {
        let neighbour = self.neighbours.iter().find(|neighbour| neighbour.id == node);
        neighbour.and_then(|neighbour| self.foreign_roots.get(neighbour.name.domain())).unwrap_or(&self.roots)
    }

    /// What cannot be opened, or could not be used, is left out.
    pub fn unwrap_imports(&mut self, mailbox: &Mailbox) {
        let unwrap = |Export { member, stream, paths, plans, broker, rights }| {
            let rights = mailbox.open(&rights, &Export::wrapping_context(member, &stream)).ok()?;
            let (publish, read): (Option<PublishRights>, _) = super::decode(&rights).ok()?;
            let is_usable = publish.as_ref().is_none_or(|rights| {
                (1..=MAX_CHUNKS / 2).contains(&rights.views.len())
                    && rights.pair_keys.len() <= MAX_READERS
                    && rights.views.is_sorted_by(|one, next| one.id < next.id)
            });
            is_usable.then_some(StreamAccess { stream, paths, plans, broker, via: None, publish, read })
        };
        self.streams.extend(self.imported.drain(..).filter_map(unwrap));
    }
}

impl Snapshot {
    pub fn stream(&self, id: StreamId) -> Option<&StreamAccess> {
        self.config.streams.iter().find(|access| access.stream.id == id)
    }

    pub fn stream_named(&self, name: &StreamName) -> Option<&StreamAccess> {
        self.config.streams.iter().find(|access| access.stream.name == *name)
    }

    /// With nothing that gives anyone a right, or that says whom to trust.
    pub fn disarmed(&self) -> Self {
        let (streams, imported, carried, neighbours, foreign_roots, roots, broker_assignment) = Default::default();
        let kept = self.config.clone();
        Self {
            config: NodeConfig {
                streams,
                imported,
                carried,
                neighbours,
                foreign_roots,
                roots,
                broker_assignment,
                ..kept
            },
            ..*self
        }
    }

    pub fn modules(&self, library: Option<Arc<dyn Library>>) -> Modules {
        Modules { library, banned: self.config.banned.clone() }
    }

    /// The added modules that this node may have to run, those for publishing first. Some may come more than once.
    pub fn added_modules(&self) -> impl Iterator<Item = (Digest, &Layer)> {
        let streams = || self.config.streams.iter();
        let sealing = streams().flat_map(|access| &access.publish).flat_map(|rights| rights.stack.layers());
        let keys = streams().flat_map(|access| &access.read).flat_map(|rights| rights.keys.iter().rev());
        let opening = keys.flat_map(|key| key.stack.layers());
        let added = sealing.chain(opening).filter_map(|layer| Some((layer.hash?, layer)));
        added.filter(|(hash, _)| !self.config.banned.contains(&ModuleId::Added(*hash)))
    }

    /// When each ends.
    pub fn leases(&self) -> BTreeMap<&StreamName, Time> {
        let used = self.config.streams.iter().map(|access| &access.stream);
        let all = used.chain(self.config.carried.iter().map(|assignment| &assignment.stream));
        all.map(|stream| (&stream.name, stream.lease_end(self.issued_at))).collect()
    }

    pub(crate) fn shortest_lease(&self) -> Option<Duration> {
        let streams = self.config.streams.iter().map(|access| &access.stream);
        let leases =
            streams.chain(self.config.carried.iter().map(|assignment| &assignment.stream)).map(|stream| stream.lease);
        leases.chain(self.config.federation.as_ref().and_then(|federation| federation.shortest_lease)).min()
    }
}

/// What everyone on a stream knows of it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamFacts {
    pub id: StreamId,
    pub name: StreamName,
    /// Rises with every change of views, keys, readers or publishers.
    pub policy: u64,
    pub lease: Duration,
    pub retention: Retention,
    pub rate: Option<Rate>,
    /// What each publisher is held to.
    pub bandwidth: Option<Bandwidth>,
    /// At most one of these two is set, and neither in relay mode.
    pub broker: Option<BrokerMode>,
    pub mesh: Option<Arc<MeshFacts>>,
    /// For another domain's stream: when its authority was last heard from.
    pub leased_at: Option<Time>,
}

impl StreamFacts {
    /// `issued_at` is that of the snapshot in which these came.
    pub fn lease_end(&self, issued_at: Time) -> Time {
        self.known_at(issued_at) + self.lease
    }

    /// When the stream's own authority last vouched for it.
    pub(crate) fn known_at(&self, issued_at: Time) -> Time {
        self.leased_at.map_or(issued_at, |at| at.min(issued_at))
    }

    /// How long after a change something sealed before it can still turn up: a publisher that was cut off goes on
    /// for its lease, and the relay then keeps what it sent, for up to an eighth longer than it must.
    pub fn afterlife(&self) -> Duration {
        self.lease + self.retention.time + self.retention.time / 8 + Duration::from_secs(120)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retention {
    /// Zero for a stream with no log.
    pub time: Duration,
    pub bytes: u64,
    pub overflow: Overflow,
}

/// What happens when the queue of a stream with no log is full.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Overflow {
    Gap,
    Block,
}

impl fmt::Display for Overflow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Gap => "gap",
            Self::Block => "block",
        })
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamAccess {
    pub stream: StreamFacts,
    /// A publisher sends everything to each. In broker mode there is at most one, and a subscriber uses it too.
    pub paths: Vec<Path>,
    pub plans: Vec<Plan>,
    pub broker: Option<Result<Served, Unserved>>,
    pub via: Option<Arc<Via>>,
    pub publish: Option<PublishRights>,
    pub read: Option<ReadRights>,
}

impl StreamAccess {
    pub fn plan(&self, need: Need) -> Option<&Plan> {
        self.plans.iter().find(|plan| plan.need == need)
    }

    pub fn allows(&self, action: Action) -> bool {
        match action {
            Action::Publish => self.publish.is_some(),
            Action::Subscribe => self.read.is_some(),
        }
    }
}

/// One way to reach a stream.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Path {
    /// Without an address, the relay shares the authority's port. A broker's certificate names its `process`.
    Relay { id: NodeId, name: NodeName, address: Option<String>, process: Option<NodeId> },
    /// The stream's carrier. A subscriber has one for each view, and with no log a second that `asks` publishers to
    /// send again. The `edition` changes with the carrier's settings and credentials.
    Carrier { id: NodeId, name: NodeName, view: ViewId, asks: bool, edition: Digest },
}

impl Path {
    pub fn relay(&self) -> NodeId {
        let (Self::Relay { id, .. } | Self::Carrier { id, .. }) = self;
        *id
    }

    pub fn name(&self) -> &NodeName {
        let (Self::Relay { name, .. } | Self::Carrier { name, .. }) = self;
        name
    }

    /// Whom the certificate at the far end must name.
    pub fn certified(&self) -> NodeId {
        if let Self::Relay { process: Some(process), .. } = self { *process } else { self.relay() }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PublishRights {
    pub until: Option<Time>,
    pub allowed: View,
    pub stack: Stack,
    pub views: Vec<SealingView>,
    pub pseudonym_keys: PseudonymKeys,
    /// Under `pairwise-mac`, one for each reader.
    #[serde(default)]
    pub pair_keys: Vec<PairKey>,
    /// The hash of each key that this publisher has given for an added authenticator.
    pub registered_keys: BTreeMap<Digest, Digest>,
    /// The policy version since which no right has been taken from it.
    pub since: u64,
}

/// One view, as far as the publisher's own grants can reach it. If they cannot, it has no scopes and no key, and the
/// publisher only signs that it has had nothing for it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SealingView {
    pub id: ViewId,
    pub view: View,
    pub key_version: u32,
    pub key: Option<PublisherKey>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReadRights {
    /// The policy version since which the member has held some grant without a break.
    pub granted_since: u64,
    pub until: Option<Time>,
    /// The most that its grants let through, if they limit that.
    pub rate: Option<Rate>,
    #[serde(rename = "holds")]
    pub intervals: Vec<AccessInterval>,
    #[serde(default)]
    pub withdrawn: Vec<WithdrawnInterval>,
    /// After a narrowing: what it may know of its present grants, by which a gateway judges the events that it holds.
    #[serde(default)]
    pub still_granted: Option<View>,
    /// Oldest first within each view.
    pub keys: Vec<HeldKey>,
    pub signers: Vec<Signer>,
    /// Recent runs, so that a relay cannot hide one whole.
    pub runs: Vec<ListedRun>,
    /// In a mesh.
    pub entitlements: Vec<Entitlement>,
    /// Recent events that its present view withheld, because they had no fields or lacked a pseudonym's.
    #[serde(default)]
    pub withheld: u64,
    /// Whether its present view was sealed for a listed run that it cannot read, so that history would give it more.
    #[serde(default)]
    pub has_unread_past: bool,
}

/// A member reads this view of whatever is sealed under the policy versions `from..to`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct AccessInterval {
    pub view: ViewId,
    pub from: u64,
    pub to: Option<u64>,
}

impl AccessInterval {
    pub fn covers(&self, policy: u64) -> bool {
        self.from <= policy && self.to.is_none_or(|to| policy < to)
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.covers(other.from) || other.covers(self.from)
    }

    /// A hold stays the same hold when it is given an end.
    pub fn is(&self, other: &Self) -> bool {
        (self.view, self.from) == (other.view, other.from)
    }
}

/// A closed hold that shows more than the member's grants now do. Its keys are no longer handed out. The member still
/// follows its batches, so as to know whether it has missed any.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct WithdrawnInterval {
    #[serde(rename = "hold")]
    pub interval: AccessInterval,
    pub withdrawal: Withdrawal,
}

/// The narrowing that took a hold back.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Withdrawal {
    pub policy: u64,
    pub at: Time,
    /// Whether a subscription that was running then may still read it.
    pub is_crossing: bool,
    /// The policy version since which a grant that the member still has covers some of its events.
    pub owed_from: Option<u64>,
    /// The same, of the grants that a view which stands in for it does not include.
    pub short_from: Option<u64>,
    /// Whether a view stands in for it that may lack events which the narrowed grants still covered.
    pub is_partly_replaced: bool,
}

impl Withdrawal {
    /// How long publishers may take to hear of a change, and to begin sealing for the new grant.
    const SWITCH_TIME: Duration = Duration::from_secs(5);

    /// Whether a subscription that began under `began_policy` has lost something with a batch of this hold. One that
    /// began after the narrowing is owed only what its present grants cover.
    pub(crate) fn is_loss(&self, began_policy: u64, batch: &BatchHeader) -> bool {
        began_policy < self.policy
            || self.owed_from.is_some_and(|from| from <= batch.policy)
            || batch.sealed_at > self.at + Self::SWITCH_TIME
    }

    /// The same, for a subscription that reads the batch in a view that stands in for this hold's.
    pub(crate) fn is_partial_loss(&self, began_policy: u64, batch: &BatchHeader) -> bool {
        (began_policy < self.policy && self.is_partly_replaced)
            || self.short_from.is_some_and(|from| from <= batch.policy)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeldKey {
    pub view: ViewId,
    pub version: u32,
    pub stack: Stack,
    /// `None` for a withdrawn hold, whose batches can be verified and not opened.
    pub key: Option<ViewKey>,
    /// Under `pairwise-mac`.
    pub reader_key: Option<ReaderKey>,
    /// It seals only under the policy versions `from_policy..to_policy`.
    pub from_policy: u64,
    pub to_policy: Option<u64>,
}

impl HeldKey {
    /// Whether it seals anything that the hold reads.
    pub fn is_used_in(&self, interval: &AccessInterval) -> bool {
        interval.view == self.view
            && interval.to.is_none_or(|to| self.from_policy < to)
            && self.to_policy.is_none_or(|to| interval.from < to)
    }

    pub fn covers(&self, policy: u64) -> bool {
        self.from_policy <= policy && self.to_policy.is_none_or(|to| policy < to)
    }
}

/// A publisher, as a subscriber knows it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signer {
    pub id: NodeId,
    /// For a reader with pseudonyms, a label in the stream's domain.
    pub name: NodeName,
    pub keys: PublicKeys,
    /// `None` once it may no longer publish.
    pub current: Option<Checks>,
    #[serde(default)]
    pub rules: Rules,
    pub former: Vec<FormerRight>,
}

/// For each view that the subscriber holds, what it can check there of the publisher's grants.
pub type Checks = Vec<(ViewId, View)>;

/// A right that was revoked or narrowed. It still covers what was published while it held.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FormerRight {
    pub checks: Checks,
    #[serde(default)]
    pub rules: Rules,
    /// Whether the publisher was left with no right at all.
    pub was_revoked: bool,
    /// `None` until the relay has reported.
    pub pin: Option<Pin>,
}

/// Where a publisher's runs stood when it lost a right.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pin {
    /// When the authority recorded it. All that it covers was in the log by then.
    pub at: Time,
    pub ends: Vec<RunEnd>,
}

/// How far one run had come.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunEnd {
    pub run: RunId,
    pub last_batch: u64,
    pub policy: u64,
    pub views: Vec<ViewEnd>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ViewEnd {
    pub view: ViewId,
    pub next: u64,
    /// Commits to every chunk of the view so far.
    pub link: Digest,
    /// These tell a subscriber at a lower rate whether it wanted any of the last chunks.
    pub ticks: Option<Ticks>,
}

/// A run that its publisher reported to the authority.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ListedRun {
    pub publisher: NodeId,
    pub run: RunId,
    pub began_at: Time,
    pub policy: u64,
    /// When it finished, or the authority lost touch with it.
    pub ended_at: Option<Time>,
    /// When its signed end was sealed, if that has been acknowledged.
    pub end_sealed_at: Option<Time>,
}

/// What a relay needs to carry one stream.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RelayAssignment {
    pub stream: StreamFacts,
    pub publishers: Vec<(NodeId, Option<Time>)>,
    pub readers: Vec<CarriedReader>,
    pub awaited_ends: Vec<AwaitedEnds>,
    pub feeds: Vec<Feed>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CarriedReader {
    pub id: NodeId,
    pub until: Option<Time>,
    #[serde(rename = "holds")]
    pub intervals: Vec<AccessInterval>,
    #[serde(default)]
    pub withdrawn: Vec<WithdrawnInterval>,
    /// The stream's owner, who may ask for batches unpruned.
    pub is_owner: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct AwaitedEnds {
    pub publisher: NodeId,
    pub closed_policy: u64,
    pub closed_at: Time,
}

/// Why a right that was held no longer is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Expiry {
    Revoked,
    GrantExpired(Time),
    LeaseEnded(Time),
    /// The authority's policy went backwards, as when its database is restored from a copy.
    Rewound,
}

/// How long a right lasts without further word from the authority.
#[derive(Debug, Clone, Copy)]
pub struct Validity {
    lease_end: Time,
    until: Option<Time>,
}

impl Validity {
    pub fn new(snapshot: &Snapshot, stream: &StreamFacts, until: Option<Time>) -> Self {
        Self { lease_end: stream.lease_end(snapshot.issued_at), until }
    }

    pub fn check(&self, now: Time) -> Result<(), Expiry> {
        match self.until {
            Some(until) if now >= until => Err(Expiry::GrantExpired(until)),
            _ if now >= self.lease_end => Err(Expiry::LeaseEnded(self.lease_end)),
            _ => Ok(()),
        }
    }
}
