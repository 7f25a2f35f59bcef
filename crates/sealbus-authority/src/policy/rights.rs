//! The keys and rights that a publisher is given for one stream.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use sealbus_crypto::builtin::pairwise::{PairKey, ReaderKey};
use sealbus_crypto::stack::Layer;
use sealbus_crypto::{Digest, PseudonymKeys, PublicKeys, Secret, digest};
use sealbus_model::{NodeId, Prefix, StreamId, ViewId};
use sealbus_proto::wire::policy::{HeadRange, PublishPolicy};
use sealbus_proto::wire::snapshot::{CarriedPublisher, HeadRank, PolicyHead, PublishRights, SealingView, StreamInfo};

use super::lists::Lists;
use super::prefix_keys::Generations;
use super::tables::{IntervalRecord, KeyVersion, MAX_WIDE_PUBLISHERS, PublisherRecord, Stream};
use crate::state::State;

/// About the most bytes of publishers' policies that one relay is given. The domain's streams have equal shares of it.
const MAX_POLICY_BYTES: usize = 16 << 20;
/// No policy is smaller than this.
const MIN_POLICY_BYTES: usize = 400;

/// What a publisher needs in order to seal events. `None` if it may not publish.
pub(crate) fn publish_rights(
    state: &State,
    stream: &Stream,
    id: NodeId,
    publisher: &PublisherRecord,
    lists: Lists,
) -> Option<PublishRights> {
    let runs = state.runs_of(stream.id, id.into()).filter(|run| run.serial > 0).cloned().collect();
    let generations = if lists == Lists::Whole { Generations::All } else { Generations::None };
    Some(PublishRights { runs, ..sealing_rights(state, stream, id, publisher, generations)? })
}

impl State {
    /// The policy of each of a stream's publishers that gets one from relays or a carrier, encrypted to it.
    pub fn sealed_policies(&self, stream: &Stream) -> BTreeMap<NodeId, Bytes> {
        let carried = stream.publishers.keys().filter_map(|id| carried_publisher(self, stream, *id));
        carried.filter_map(|publisher| Some((publisher.id, publisher.policy?))).collect()
    }
}

/// A member's right to publish, as relays know it. `None` if it has none.
///
/// Each publisher has an equal share of the stream's room for policies. A policy that is too large for that is left
/// out, unless the publisher's id is low enough to make up for it. So none depends on the others.
pub(crate) fn carried_publisher(state: &State, stream: &Stream, id: NodeId) -> Option<CarriedPublisher> {
    let publisher = stream.publishers.get(&id).filter(|publisher| publisher.current.is_some())?;
    let due = stream.due_to(publisher);
    let heads = |PolicyHead { rank, signature, .. }: &PolicyHead| HeadRange {
        signer: signature.signer(),
        earliest: HeadRank { number: due.head, ..*rank },
    };
    let most = if publisher.prefixes().iter().any(Prefix::is_empty) { MAX_WIDE_PUBLISHERS } else { usize::MAX };
    let share = policy_room(state) / rounded_up(stream.publishers.len()).min(most);
    let rank = 1 + usize::from(u16::from_be_bytes(*id.as_bytes().last_chunk().expect("an id has 16 bytes")));
    let room = share.saturating_mul(1 << 16) / rank;
    let seal = || {
        let rights = sealing_rights(state, stream, id, publisher, Generations::Latest)?;
        let facts = StreamInfo { policy: due.policy, ..stream.facts() };
        PublishPolicy::seal(&facts, &rights, state.node(id).and(state.head().as_ref()).map(heads))
    };
    let policy =
        (room >= MIN_POLICY_BYTES).then(seal).flatten().filter(|policy| policy.len() <= room.min(policy_room(state)));
    Some(CarriedPublisher { id, until: publisher.until, due: stream.changed_for_all.map(|_| due.policy), policy })
}

/// One stream's share of [`MAX_POLICY_BYTES`].
pub(crate) fn policy_room(state: &State) -> usize {
    MAX_POLICY_BYTES / rounded_up(state.streams.len())
}

/// A count, rounded up by at most an eighth, so that few additions change it.
pub(crate) fn rounded_up(count: usize) -> usize {
    count.max(1).next_multiple_of(1 << count.max(1).ilog2().saturating_sub(3))
}

/// The key under which a publisher is handed its policy, or a relay its erasures. It is replaced with the node's pad.
pub(crate) fn policy_key(state: &State, stream: StreamId, id: NodeId) -> Option<Secret> {
    const LABEL: &str = "sealbus/v1/policy-key";
    let own = state.node(id).map(|node| node.link.keys.module_key.clone());
    let shared = own.or_else(|| Some(state.foreign_members.get(&id)?.wrapper.as_ref()?.derive(LABEL)))?;
    Some(shared.derive(LABEL, &[stream.as_bytes()]))
}

/// A publisher's rights without its runs, which change too often to be left with relays.
fn sealing_rights(
    state: &State,
    stream: &Stream,
    id: NodeId,
    publisher: &PublisherRecord,
    generations: Generations,
) -> Option<PublishRights> {
    let allowed = publisher.current.clone()?;
    // In broker mode it is the broker that makes the other views.
    let sealed = stream.live().filter(|(id, ..)| stream.settings.broker.is_none() || *id == ViewId::FULL);
    let views = sealed.map(|(view_id, record, key)| {
        let view = record.view.reachable_by(&allowed);
        let sealer = (!view.scopes().is_empty()).then_some(id);
        let prefixes = publisher.prefixes().iter().map(|prefix| stream.sealing_prefix((view_id, key), prefix, sealer));
        let key_since = stream.settings.partition_by.as_ref().map(|_| key.from_policy);
        let own_key = sealer.filter(|_| key_since.is_none()).map(|id| key.key.for_publisher(id));
        SealingView {
            id: view_id,
            view,
            key_version: key.version,
            key: own_key,
            key_since,
            prefixes: prefixes.collect(),
        }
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
        partitions: stream.publish_partitions(publisher, generations),
        registered_keys: publisher.module_keys.iter().map(|(name, key)| (*name, digest(&[key]))).collect(),
    })
}

/// A reader's key for `pairwise-mac`. `None` under any other stack.
pub(super) fn reader_key(stream: &Stream, key: &KeyVersion, reader: NodeId) -> Option<ReaderKey> {
    key.stack.is_pairwise().then(|| ReaderKey::derive(&stream.pseudonym_seed, &key.key, reader))
}

/// A publisher's `pairwise-mac` key for each reader, under the present key of the view that the reader reads.
fn pair_keys(stream: &Stream, publisher: NodeId) -> Vec<PairKey> {
    if !stream.settings.stack.is_pairwise() {
        return Vec::new();
    }
    let present = |view: ViewId| stream.views.get(&view)?.last_key();
    let own = stream.publishers[&publisher].prefixes();
    let is_reached = |held: &IntervalRecord| {
        own.is_empty() || held.held_prefixes().iter().any(|prefix| own.iter().any(|one| one.overlaps(prefix)))
    };
    let reader_keys = stream
        .readers
        .iter()
        .filter(|(_, reader)| reader.current_interval().is_some_and(is_reached))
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
            own.get(layer).into_iter().for_each(|key| needed.built_in.insert(layer.name.clone(), key.clone()));
        } else {
            let name = PublicKeys::name_of_added(layer);
            needed.added.extend(added.get(&name).map(|key| (name, key.clone())));
        }
    }
    needed
}
