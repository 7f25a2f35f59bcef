//! Read-only lookups of nodes, streams, runs and backups.

use std::sync::Arc;

use sealbus_crypto::backup::BackupSealingKey;
use sealbus_model::{NodeId, NodeName, RunId, SignerId, StreamId, StreamName, Time, ViewId};
use sealbus_proto::wire::enrol::NodeKind;
use sealbus_proto::wire::snapshot::ListedRun;

use super::domain::State;
use super::error::PolicyError;
use crate::identity::tables::{ADMIN, Node, NodeTag};
use crate::policy::tables::{PublisherTag, RunTag, Stream, StreamTag};

impl State {
    /// All nodes, including revoked ones.
    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.nodes.values().map(Arc::as_ref)
    }

    pub fn node(&self, id: NodeId) -> Option<&Node> {
        self.nodes.get(&id).map(Arc::as_ref)
    }

    /// The nodes that have this name and are not revoked. Only a member has several.
    pub fn nodes_named(&self, name: &NodeName) -> impl Iterator<Item = &Node> + use<'_> {
        self.nodes_tagged(NodeTag::Named(name.clone()))
    }

    /// One of those, which has joined if any has.
    pub fn node_named(&self, name: &NodeName) -> Option<&Node> {
        self.nodes_named(name).min_by_key(|node| !node.has_joined())
    }

    /// A node of the member with this id, unless that member has been revoked.
    pub(crate) fn present_node_of(&self, member: NodeId) -> Option<&Node> {
        self.nodes_named(&self.node(member)?.name).find(|node| node.member_id() == member)
    }

    /// Whether the node's policy commands are obeyed. Those of `admin` come from the authority's home, and on no link.
    pub fn is_operator(&self, id: NodeId) -> bool {
        self.node(id).is_some_and(|node| node.is_a(NodeKind::Member) && node.has_joined() && node.profile.is_operator)
    }

    pub fn admin(&self) -> Option<&Node> {
        self.node_named(&NodeName::parse_in(ADMIN, self.domain()).ok()?)
    }

    pub(crate) fn nodes_tagged(&self, tag: NodeTag) -> impl Iterator<Item = &Node> {
        self.nodes.tagged(tag).map(|(_, node)| node)
    }

    /// The nodes that have joined and are not revoked.
    pub fn linked_nodes(&self) -> impl Iterator<Item = &Node> {
        self.nodes().filter(|node| node.revoked_at.is_none() && node.has_joined())
    }

    /// The nodes of this domain's members that are not revoked, whether or not they have joined yet.
    pub fn members(&self) -> impl Iterator<Item = &Node> {
        self.nodes().filter(|node| node.kind == NodeKind::Member && node.revoked_at.is_none())
    }

    /// This domain's relays that have joined and are not revoked. The built-in one counts only if `serve` runs it.
    pub fn relays(&self) -> impl Iterator<Item = &Node> {
        let exists = |node: &&Node| self.settings.has_relay || !node.is_built_in_relay();
        self.nodes_tagged(NodeTag::Server)
            .filter(|node| node.kind == NodeKind::Relay && node.has_joined())
            .filter(exists)
    }

    /// This domain's brokers that are not revoked, whether or not they have joined yet.
    pub fn brokers(&self) -> impl Iterator<Item = &Node> {
        self.nodes_tagged(NodeTag::Server).filter(|node| node.kind == NodeKind::Broker)
    }

    /// The name of a relay or broker, of this domain or of a partner.
    pub fn relay_name(&self, id: NodeId) -> Option<&NodeName> {
        let foreign = self.foreign_relays().map(|relay| (relay.id, &relay.name));
        let mut foreign = foreign.chain(self.foreign_brokers().map(|broker| (broker.id, &broker.name)));
        self.node(id).map(|node| &node.name).or_else(|| Some(foreign.find(|(other, _)| *other == id)?.1))
    }

    pub fn streams(&self) -> impl Iterator<Item = &Stream> {
        self.streams.values().map(Arc::as_ref)
    }

    pub fn stream(&self, id: StreamId) -> Option<&Stream> {
        self.streams.get(&id).map(Arc::as_ref)
    }

    pub fn stream_named(&self, name: &StreamName) -> Option<&Stream> {
        self.streams_tagged(StreamTag::Named(name.clone())).next()
    }

    pub fn streams_on_carriers(&self) -> impl Iterator<Item = &Stream> {
        self.streams_tagged(StreamTag::OnCarrier)
    }

    /// The streams that have a record of this member as a reader or as a publisher.
    pub(crate) fn streams_of(&self, member: NodeId) -> impl Iterator<Item = &Stream> {
        self.streams_tagged(StreamTag::Member(member))
    }

    pub(crate) fn streams_tagged(&self, tag: StreamTag) -> impl Iterator<Item = &Stream> {
        self.streams.tagged(tag).map(|(_, stream)| stream)
    }

    /// The streams whose next deadline has come.
    pub(crate) fn streams_due(&self, now: Time) -> impl Iterator<Item = &Stream> {
        let end = StreamTag::Due(now + std::time::Duration::from_nanos(1));
        self.streams.tagged_between(StreamTag::Due(Time::MIN), end).map(|(.., stream)| stream)
    }

    /// Whether some publisher has lost a right, and relays have yet to report where its runs ended.
    pub fn awaits_cutoff(&self, stream: &Stream) -> bool {
        stream
            .publishers
            .tagged(PublisherTag::Unsettled)
            .flat_map(|(_, publisher)| &publisher.former)
            .any(|right| right.cutoff.is_none())
    }

    /// One node's runs on a stream that are listed.
    pub(crate) fn runs_of(&self, stream: StreamId, signer: SignerId) -> impl Iterator<Item = &ListedRun> {
        self.runs.get(&stream).and_then(|runs| runs.0.get(&signer)).into_iter().flat_map(|runs| &runs.listed)
    }

    /// The same for a publisher, which may be a reusable invite with many nodes.
    pub(crate) fn all_runs_of(&self, stream: StreamId, node: NodeId) -> impl Iterator<Item = &ListedRun> {
        let all = self
            .runs
            .get(&stream)
            .map(|runs| runs.0.range(SignerId::from(node)..=SignerId { node, instance: u64::MAX }));
        all.into_iter().flatten().flat_map(|(_, runs)| &runs.listed)
    }

    /// Whether a run's publisher has reported that its signed end was acknowledged.
    pub fn is_finished(&self, stream: StreamId, publisher: SignerId, run: RunId) -> bool {
        self.runs_of(stream, publisher).any(|listed| listed.run == run && listed.end_sealed_at.is_some())
    }

    /// How many events were kept from a view for having no fields, or for lacking a field that it pseudonymises, in the
    /// runs that are still listed.
    pub fn withheld_from(&self, stream: StreamId, view: ViewId) -> u64 {
        // A broker's publishers apply no view, so they count every event that has no fields, under the full view.
        let counted = match self.stream(stream).filter(|stream| stream.settings.broker.is_some()) {
            Some(stream) => stream.views.get(&view).filter(|one| one.view.needs_fields()).map(|_| ViewId::FULL),
            None => Some(view),
        };
        let counts = self.runs.get(&stream).into_iter().flat_map(|runs| runs.0.tagged(RunTag::Withholds));
        let counts = counts.flat_map(|(_, runs)| runs.withheld.values().flatten());
        counts.filter(|(id, _)| Some(*id) == counted).fold(0, |sum, (_, count)| count.saturating_add(sum))
    }

    /// The key to which backups are sealed. `None` until the domain has a backup key.
    pub fn backup_sealing_key(&self) -> Option<&BackupSealingKey> {
        self.backups.lock.as_ref()
    }

    /// When the latest backup was made, if any was.
    pub fn last_backup(&self) -> Option<Time> {
        self.backups.last_at
    }

    /// Whether the authority was restored or rolled back, and its operator has yet to confirm the recovery. Until
    /// then no node or partner is given a key or a right.
    pub fn is_recovering(&self) -> bool {
        self.backups.is_recovering()
    }

    /// Refuses while [`State::is_recovering`] holds.
    pub fn require_recovered(&self) -> Result<(), PolicyError> {
        if self.is_recovering() { Err(PolicyError::Recovering) } else { Ok(()) }
    }
}
