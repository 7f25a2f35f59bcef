//! The keys and rights that a publisher or a reader is given for one stream.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use sealbus_crypto::builtin::pairwise::{PairKey, ReaderKey};
use sealbus_crypto::module::Stage;
use sealbus_crypto::stack::Layer;
use sealbus_crypto::{Digest, PseudonymKeys, PublicKeys, Secret, digest};
use sealbus_model::{NodeId, NodeName, StreamId, View, ViewId};
use sealbus_proto::wire::mesh::Entitlement;
use sealbus_proto::wire::policy::{HeadRange, PublishPolicy};
use sealbus_proto::wire::snapshot::{
    Checks, Cutoff, FormerRight, HeldKey, KnownPublisher, PublishRights, ReadRights, RunEnd, SealingView,
};

use super::tables::{IntervalRecord, KeyVersion, LostRight, PublisherRecord, ReaderRecord, Stream, all_intervals};
use crate::state::State;

/// The most bytes of publishers' policies that one relay is given. The domain's streams have equal shares of it.
const MAX_POLICY_BYTES: usize = 16 << 20;

/// What a publisher needs in order to seal events. `None` if it may not publish.
pub(crate) fn publish_rights(
    state: &State,
    stream: &Stream,
    id: NodeId,
    publisher: &PublisherRecord,
) -> Option<PublishRights> {
    let runs = state.runs_of(stream.id, id).filter(|run| run.serial > 0).cloned().collect();
    Some(PublishRights { runs, ..sealing_rights(state, stream, id, publisher)? })
}

impl State {
    /// The policies of a stream's publishers for which `is_wanted` is true, each encrypted to its publisher. Past a
    /// total size, the rest are left out.
    pub fn sealed_policies(&self, stream: &Stream, is_wanted: impl Fn(NodeId) -> bool) -> BTreeMap<NodeId, Bytes> {
        let (facts, head, mut room) = (
            stream.facts(),
            self.head().as_ref().map(|head| HeadRange { signer: head.signature.signer(), earliest: head.rank }),
            MAX_POLICY_BYTES / self.streams.len().max(1),
        );
        let seal = |(id, publisher): (&NodeId, &PublisherRecord)| {
            let rights = sealing_rights(self, stream, *id, publisher)?;
            Some((*id, PublishPolicy::seal(&facts, &rights, self.node(*id).and(head))?))
        };
        let sealed = stream.publishers.iter().filter(|(id, _)| is_wanted(**id)).filter_map(seal);
        sealed.take_while(|(_, policy)| room.checked_sub(policy.len()).map(|left| room = left).is_some()).collect()
    }
}

/// The key under which a publisher is handed its policy. It is replaced with the member's pad.
fn policy_key(state: &State, stream: StreamId, id: NodeId) -> Option<Secret> {
    const LABEL: &str = "sealbus/v1/policy-key";
    let own = state.node(id).map(|node| node.link.current.pad.module_key());
    let shared = own.or_else(|| Some(state.foreign_members.get(&id)?.wrapper.derive(LABEL)))?;
    Some(shared.derive(LABEL, &[stream.as_bytes()]))
}

/// A publisher's rights without its runs, which change too often to be left with relays.
fn sealing_rights(state: &State, stream: &Stream, id: NodeId, publisher: &PublisherRecord) -> Option<PublishRights> {
    let allowed = publisher.current.clone()?;
    // In broker mode it is the broker that makes the other views.
    let sealed = stream.live().filter(|(id, ..)| stream.settings.broker.is_none() || *id == ViewId::FULL);
    let views = sealed.map(|(view_id, record, key)| {
        let view = record.view.reachable_by(&allowed);
        let own_key = (!view.scopes().is_empty()).then(|| key.key.for_publisher(id));
        SealingView { id: view_id, view, key_version: key.version, key: own_key }
    });
    let views: Vec<SealingView> = views.collect();
    Some(PublishRights {
        until: publisher.until,
        signing_keys: Some(publisher.signing_keys(&state.member(id)?.keys?.signing).id()),
        signing_keys_since: publisher.former_keys().next_back().map_or(0, |former| former.to_policy),
        since: publisher.since,
        policy_key: policy_key(state, stream.id, id),
        lineage: stream.lineage.clone(),
        runs: Vec::new(),
        allowed,
        stack: stream.settings.stack.clone(),
        pseudonym_keys: PseudonymKeys::derive(&stream.pseudonym_seed, views.iter().map(|one| &one.view)),
        views,
        pair_keys: pair_keys(stream, id),
        registered_keys: publisher.module_keys.iter().map(|(name, key)| (*name, digest(&[key]))).collect(),
    })
}

/// What a reader needs in order to open and verify events. `member` is `None` for a broker.
pub(crate) fn read_rights(state: &State, stream: &Stream, member: Option<NodeId>, reader: &ReaderRecord) -> ReadRights {
    let (intervals, all) = (reader.readable(), all_intervals(reader));
    let held: BTreeSet<ViewId> = all.iter().map(|interval| interval.view).collect();
    let views = || stream.views.iter().filter(|(id, _)| held.contains(id));
    let keys = views().flat_map(|(id, record)| record.keys.iter().map(|key| (*id, key))).filter_map(|(view, key)| {
        let mut held = HeldKey {
            from_policy: key.from_policy,
            to_policy: key.end.map(|end| end.policy),
            view,
            version: key.version,
            stack: key.stack.without_filters(),
            key: None,
            reader_key: None,
        };
        all.iter().any(|interval| held.is_used_in(interval)).then_some(())?;
        held.key = intervals.iter().any(|interval| held.is_used_in(interval)).then(|| key.key.clone());
        Some(HeldKey { reader_key: member.and_then(|member| reader_key(stream, key, member)), ..held })
    });
    let keys: Vec<HeldKey> = keys.collect();
    let present = reader
        .current_interval()
        .and_then(|held| Some((held.interval.view, &stream.views.get(&held.interval.view)?.view)));
    let labelling = present
        .and_then(|(_, view)| Some((view.labelling_grant()?, PseudonymKeys::derive(&stream.pseudonym_seed, [view]))));
    let name_of = |name: &NodeName| match &labelling {
        Some((grant, keys)) => {
            NodeName::parse_in(&keys.label(*grant, &name.seen_from(state.domain())), state.domain()).ok()
        }
        None => Some(name.clone()),
    };
    let authenticators: BTreeSet<&Layer> = keys.iter().flat_map(|key| key.stack.at(Stage::Batches)).collect();

    let checks =
        |allowed: &View| -> Checks { views().map(|(id, record)| (*id, allowed.checkable_in(&record.view))).collect() };
    let own_part = |end: &RunEnd| RunEnd {
        views: end.views.iter().filter(|view| held.contains(&view.view)).copied().collect(),
        ..*end
    };
    let former = |right: &LostRight| FormerRight {
        checks: checks(&right.allowed),
        rules: right.rules,
        was_revoked: right.was_revoked,
        awaited_relays: right.awaited_relays.iter().copied().collect(),
        cutoff: right
            .cutoff
            .as_ref()
            .map(|cutoff| Cutoff { at: cutoff.at, ends: cutoff.ends.iter().map(own_part).collect() }),
    };
    let signer = |(id, publisher): (&NodeId, &PublisherRecord)| {
        let node = state.member(*id)?;
        let (current, former) = (publisher.current.as_ref().map(checks), publisher.former.iter().map(former).collect());
        Some(KnownPublisher {
            id: *id,
            name: name_of(node.name)?,
            keys: needed_keys(&authenticators, publisher.signing_keys(&node.keys?.signing), &publisher.module_keys),
            former_keys: publisher.former_keys().cloned().collect(),
            current,
            rules: stream.rules,
            former,
        })
    };
    let runs = state.runs.get(&stream.id).map(|runs| runs.listed.clone()).unwrap_or_default();
    let oldest_key = present.and_then(|(id, _)| stream.views[&id].first_provable_key());
    let withdrawn = reader.withdrawn();
    let granted = reader.current_interval().and_then(|held| held.granted.as_ref()).or(present.map(|(_, view)| view));
    let still_granted = granted.filter(|_| !withdrawn.is_empty()).map(View::known_to_readers);
    let began = intervals.iter().map(|interval| interval.from).min().unwrap_or(0);
    ReadRights {
        has_unread_past: oldest_key
            .is_some_and(|key| runs.iter().any(|run| (key.from_policy..began).contains(&run.policy))),
        signers: stream.publishers.iter().filter_map(signer).collect(),
        keys,
        runs,
        entitlements: reader.intervals.iter().filter_map(mesh_entitlement).collect(),
        granted_since: reader.granted_since,
        granted_at: reader.granted_at,
        until: reader.until,
        rate: present.and_then(|(_, view)| view.rate()),
        withheld: present.map_or(0, |(id, _)| state.withheld_from(stream.id, id)),
        intervals,
        withdrawn,
        still_granted,
    }
}

/// A reader's key for `pairwise-mac`. `None` under any other stack.
fn reader_key(stream: &Stream, key: &KeyVersion, reader: NodeId) -> Option<ReaderKey> {
    key.stack.is_pairwise().then(|| ReaderKey::derive(&stream.pseudonym_seed, &key.key, reader))
}

/// A publisher's `pairwise-mac` key for each reader, under the present key of the view that the reader reads.
fn pair_keys(stream: &Stream, publisher: NodeId) -> Vec<PairKey> {
    if !stream.settings.stack.is_pairwise() {
        return Vec::new();
    }
    let present = |view: ViewId| stream.views.get(&view)?.keys.last();
    let reader_keys = stream
        .readers
        .iter()
        .filter_map(|(id, reader)| reader_key(stream, present(reader.current_interval()?.interval.view)?, *id));
    reader_keys.map(|key| key.for_publisher(publisher)).collect()
}

/// Those of a publisher's public keys that the authenticators call for. Post-quantum keys are large, so a subscriber is
/// sent no others.
pub(super) fn needed_keys(
    authenticators: &BTreeSet<&Layer>,
    own: &PublicKeys,
    added: &BTreeMap<Digest, Bytes>,
) -> PublicKeys {
    let mut needed = PublicKeys::default();
    for layer in authenticators {
        if layer.hash.is_none() {
            needed.built_in.extend(own.get(layer).map(|key| (layer.name.clone(), key.clone())));
        } else {
            let name = PublicKeys::name_of_added(layer);
            needed.added.extend(added.get(&name).map(|key| (name, key.clone())));
        }
    }
    needed
}

fn mesh_entitlement(held: &IntervalRecord) -> Option<Entitlement> {
    Some(Entitlement { interval: held.interval, granted: held.granted.clone()?, closed_at: held.closed_at })
}
