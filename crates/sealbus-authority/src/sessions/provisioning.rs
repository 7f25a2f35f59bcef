//! What an attested broker is given, and so all that it can know.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sealbus_crypto::PseudonymKeys;
use sealbus_model::{NodeId, StreamId, Time, ViewId};
use sealbus_proto::wire;
use sealbus_proto::wire::attest::{Provisioning, SealedBundle};
use sealbus_proto::wire::broker::{BrokerAssignment, BrokerPolicy, BrokerReader, Transit};
use sealbus_proto::wire::enrol::NodeKind;
use sealbus_proto::wire::routing::Feed;
use sealbus_proto::wire::snapshot::{
    AccessInterval, CarriedReader, NodeConfig, RelayAssignment, Snapshot, StreamAccess,
};

use super::general::general_config;
use crate::federation::{imports_for, neighbour_roots};
use crate::identity::tables::Node;
use crate::modes::{broker_neighbours, broker_proxies};
use crate::policy::tables::{ReaderRecord, Stream, StreamTag, cutoff_requests};
use crate::policy::{Reading, carried_publisher, policy_room};
use crate::state::State;

/// The least that a bundle is padded to. The host sees its length, which would otherwise change with each member's
/// roles.
const MIN_PADDED_BYTES: usize = 32 << 10;
/// The access interval that covers the full view for all time.
const EVERYTHING: AccessInterval = AccessInterval { view: ViewId::FULL, from: 0, to: None, part: 0 };

/// The part of a broker's snapshot that is for its enclave. `outer` is the snapshot that it travels in.
pub(super) fn provisioning_for(state: &State, broker: &Node, outer: &Snapshot) -> Provisioning {
    let (known, root) = (state.attestation(broker.id), &state.settings.root);
    let failure = || known.and_then(|known| known.failure.clone()).unwrap_or("it has yet to attest".into());
    Provisioning {
        authority: root.bundle_key().verifier(),
        challenge: known.and_then(|known| known.challenge.clone()),
        simulator: root.simulator_seed(),
        bundle: sealed_bundle(state, broker.id, outer).ok_or_else(failure),
    }
}

/// Whether a broker would be given the same at two times, but for the revision and the time. It is false of any other
/// node.
pub(super) fn is_provisioned_alike(earlier: (&State, Time), later: (&State, Time), broker: NodeId) -> bool {
    let is_concerned = || may_concern_enclaves(earlier.0, later.0);
    let given = |(state, now): (&State, Time)| {
        let general = general_config(state, state.node(broker).filter(|node| node.is_a(NodeKind::Broker))?, now)?;
        Some((is_concerned().then(|| enclave_config(state, broker, &general, now)), general))
    };
    earlier.0.attestation(broker) == later.0.attestation(broker)
        && given(later).is_some_and(|later| Some(later) == given(earlier))
}

/// Whether the streams in a bundle may differ between two states. With partners, any change counts.
fn may_concern_enclaves(before: &State, state: &State) -> bool {
    let is_brokered = |stream: &Stream| stream.settings.broker.is_some();
    let with_runs = state.runs.changes_since(&before.runs).map(|(id, ..)| *id);
    let mut streams = state.changed_streams(before).into_iter().chain(with_runs);
    before.shared_revision() != state.shared_revision()
        || state.all_partners().next().is_some()
        || policy_room(before) != policy_room(state)
        || streams.any(|id| before.stream(id).into_iter().chain(state.stream(id)).any(is_brokered))
        || state.changed_nodes(before).into_iter().any(|id| state.streams_of(id).any(is_brokered))
}

/// The config in a broker's bundle. `None` while it has no pass.
fn enclave_config(state: &State, broker: NodeId, outer: &NodeConfig, now: Time) -> Option<NodeConfig> {
    let certificate = &state.attestation(broker)?.pass.as_ref()?.certificate;
    let is_served_here = |stream: &&Stream| {
        state.serving_broker(stream, state.domain()).is_some_and(|served| served.is_ok_and(|(one, _)| one.id == broker))
    };
    let streams: Vec<&Stream> = state.streams_tagged(StreamTag::Brokered).filter(is_served_here).collect();
    let mut config = outer.clone();
    config.certificate = certificate.clone();
    config.streams = streams.iter().map(|stream| full_access(state, stream)).collect();
    config.carried = streams.iter().map(|stream| broker_relay_assignment(state, stream, broker)).collect();
    config.neighbours = broker_neighbours(state);
    config.foreign_roots = neighbour_roots(state, &config.neighbours);
    config.broker_assignment = Some(Arc::new(BrokerAssignment {
        attested_until: certificate.expires_at,
        broker_policies: streams.iter().map(|stream| broker_policy(state, stream).into()).collect(),
        transits: broker_transits(state, broker, now),
    }));
    Some(config)
}

/// The broker's own snapshot, encrypted to its attested process and signed. `None` while it has no pass.
fn sealed_bundle(state: &State, broker: NodeId, outer: &Snapshot) -> Option<SealedBundle> {
    let process = state.attestation(broker)?.process.as_ref()?;
    let config = enclave_config(state, broker, &outer.config, outer.issued_at)?;
    let bundle = Snapshot { config, head: outer.head.clone(), ..*outer };
    let body = zeroize::Zeroizing::new(wire::encode(&bundle));
    let mut padded = [&(body.len() as u32).to_be_bytes()[..], &body].concat();
    padded.resize(
        padded.len().next_power_of_two().clamp(MIN_PADDED_BYTES, padded.len().max(1 << 20).next_multiple_of(1 << 20)),
        0,
    );
    let wrapped = process.wrapper.wrap(padded, broker.as_bytes());
    Some(SealedBundle { signature: process.bundle_key.sign(&wire::encode(&wrapped)), wrapped })
}

/// A broker's right to read all of a stream.
fn full_access(state: &State, stream: &Stream) -> StreamAccess {
    let read = Some(Reading::new(state, stream, None, &ReaderRecord::with_only(EVERYTHING)).rights());
    StreamAccess {
        stream: stream.facts(),
        paths: Vec::new(),
        plans: Vec::new(),
        broker: None,
        via: None,
        publish: None,
        read,
    }
}

/// The broker's part as the store of the stream's log. Only the broker itself and the stream's owner read the log as it
/// is.
fn broker_relay_assignment(state: &State, stream: &Stream, broker: NodeId) -> RelayAssignment {
    let readers = state.admin().map(|node| node.id).into_iter().chain([broker]);
    RelayAssignment {
        stream: stream.facts(),
        narrowing: stream.lineage.last(),
        publishers: stream.publishers.keys().filter_map(|id| carried_publisher(state, stream, *id)).collect(),
        erasures: Default::default(),
        readers: readers
            .map(|id| CarriedReader {
                id,
                until: None,
                intervals: vec![EVERYTHING],
                withdrawn: Vec::new(),
                is_owner: true,
                parts: Vec::new(),
            })
            .collect(),
        cutoff_requests: cutoff_requests(stream, broker),
        copying: Default::default(),
        bridge: None,
        feeds: vec![Feed { upstream: Vec::new(), downstream: Vec::new() }],
    }
}

/// The readers and views by which a broker decides its deliveries.
fn broker_policy(state: &State, stream: &Stream) -> BrokerPolicy {
    let foreign_member = |id: &NodeId| state.member(*id).filter(|member| member.name.domain() != state.domain());
    let reader = |(id, reader): (&NodeId, &ReaderRecord)| {
        let foreign = foreign_member(id).map(|member| (member.name.clone(), member.roles.clone()));
        let (intervals, withdrawn) = (reader.readable(), reader.withdrawn());
        (
            *id,
            BrokerReader {
                intervals,
                withdrawn,
                granted_since: reader.granted_since,
                until: reader.until,
                foreign,
                max_nodes: state.node(*id).and_then(|node| node.reusable.as_ref()).map_or(0, |terms| terms.max_nodes),
            }
            .into(),
        )
    };

    let views: BTreeMap<_, _> = stream.views.iter().map(|(id, record)| (*id, record.view.clone())).collect();
    BrokerPolicy {
        stream: stream.facts(),
        readers: stream.readers.iter().map(|(id, one)| reader((id, one))).collect(),
        proxies: broker_proxies(state, stream),
        pseudonym_keys: PseudonymKeys::derive(&stream.pseudonym_seed, views.values()),
        position_key: stream.pseudonym_seed.derive("sealbus/v1/place-key", &[]),
        views,
    }
}

/// The other domains' streams that members here reach through this broker.
fn broker_transits(state: &State, broker: NodeId, now: Time) -> Vec<Transit> {
    let mut transits = BTreeMap::<StreamId, Transit>::new();
    let importing: BTreeSet<NodeId> =
        state.federation_updates().flat_map(|one| &one.exports).map(|one| one.member).collect();
    for member in importing.into_iter().filter_map(|id| state.node(id)).filter(|node| node.is_a(NodeKind::Member)) {
        let through_here = imports_for(state, member, now)
            .into_iter()
            .filter(|export| export.paths.iter().any(|path| path.relay() == broker));
        for export in through_here {
            let (Some(Ok(served)), Some(mode)) = (export.broker, export.stream.broker) else { continue };
            let transit =
                || Transit { stream: export.stream.id, origin: served.origin, shape: mode.shape, members: [].into() };
            transits.entry(export.stream.id).or_insert_with(transit).members.insert(member.id);
        }
    }
    transits.into_values().collect()
}
