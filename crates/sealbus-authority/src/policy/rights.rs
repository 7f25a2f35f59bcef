//! The keys and rights that a publisher is given for one stream.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use sealbus_crypto::builtin::pairwise::{PairKey, ReaderKey};
use sealbus_crypto::stack::Layer;
use sealbus_crypto::{Digest, PseudonymKeys, PublicKeys, Secret, digest};
use sealbus_model::{NodeId, StreamId, ViewId};
use sealbus_proto::wire::policy::{HeadRange, PublishPolicy};
use sealbus_proto::wire::snapshot::{HeadRank, PolicyHead, PublishRights, SealingView};

use super::tables::{KeyVersion, PublisherRecord, Stream};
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
    let runs = state.runs_of(stream.id, id.into()).filter(|run| run.serial > 0).cloned().collect();
    Some(PublishRights { runs, ..sealing_rights(state, stream, id, publisher)? })
}

impl State {
    /// The policies of a stream's publishers for which `is_wanted` is true, each encrypted to its publisher. Past a
    /// total size, the rest are left out.
    pub fn sealed_policies(&self, stream: &Stream, is_wanted: impl Fn(NodeId) -> bool) -> BTreeMap<NodeId, Bytes> {
        let heads = |PolicyHead { rank, signature, .. }: &PolicyHead| HeadRange {
            signer: signature.signer(),
            earliest: HeadRank { number: stream.policy_head, ..*rank },
        };
        let (facts, heads, mut room) = (stream.facts(), self.head().as_ref().map(heads), policy_room(self));
        let seal = |(id, publisher): (&NodeId, &PublisherRecord)| {
            let rights = sealing_rights(self, stream, *id, publisher)?;
            Some((*id, PublishPolicy::seal(&facts, &rights, self.node(*id).and(heads))?))
        };
        let wanted = stream.publishers.iter().filter(|(id, _)| is_wanted(**id));
        let sealed = wanted.filter_map(|(id, publisher)| seal((id, publisher)));
        sealed.take_while(|(_, policy)| room.checked_sub(policy.len()).map(|left| room = left).is_some()).collect()
    }
}

/// One stream's share of [`MAX_POLICY_BYTES`]. The number of streams is rounded up by at most an eighth, so that
/// few new streams change it.
pub(crate) fn policy_room(state: &State) -> usize {
    let count = state.streams.len().max(1);
    MAX_POLICY_BYTES / count.next_multiple_of(1 << count.ilog2().saturating_sub(3))
}

/// The key under which a publisher is handed its policy. It is replaced with the member's pad.
fn policy_key(state: &State, stream: StreamId, id: NodeId) -> Option<Secret> {
    const LABEL: &str = "sealbus/v1/policy-key";
    let own = state.node(id).map(|node| node.link.keys.module_key.clone());
    let shared = own.or_else(|| Some(state.foreign_members.get(&id)?.wrapper.as_ref()?.derive(LABEL)))?;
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
            own.get(layer).into_iter().for_each(|key| needed.built_in.insert(layer.name.clone(), key.clone()));
        } else {
            let name = PublicKeys::name_of_added(layer);
            needed.added.extend(added.get(&name).map(|key| (name, key.clone())));
        }
    }
    needed
}
