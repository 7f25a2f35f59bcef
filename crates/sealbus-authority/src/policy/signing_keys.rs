//! What a member's new keys mean for streams and grants.

use std::collections::BTreeSet;

use sealbus_crypto::module::Stage;
use sealbus_crypto::stack::Layer;
use sealbus_crypto::{Digest, PublicKeys};
use sealbus_model::{NodeId, StreamId, Time};
use sealbus_proto::wire::enrol::{KeySuccession, NodeKeys};
use sealbus_proto::wire::snapshot::FormerKeys;

use super::rights::needed_keys;
use super::tables::{FOREIGN_ROTATION_INTERVAL, ForeignRotation, OWNER, PublisherRecord, ReplacedKeys, Stream};
use crate::state::{Change, Draft, State};

/// The most earlier keys of one member that are kept. Each of a stream's readers is sent those that it may need.
pub(crate) const MAX_REPLACEMENTS: usize = 256;

/// Whether every stream can keep one more of this member's earlier keys.
pub(crate) fn has_room_for_new_keys(state: &State, member: NodeId) -> bool {
    let mut records = state.streams_of(member).filter_map(|stream| stream.publishers.get(&member));
    records.all(|publisher| publisher.replaced_keys.len() < MAX_REPLACEMENTS)
}

/// Begins a new policy version on each stream that the member publishes on, under which only its `new` keys count.
/// `successions` has any keys that it had between the `known` and the new ones.
pub(crate) fn replace_signing_keys(
    draft: &mut Draft<'_>,
    member: NodeId,
    (known, successions, new): (&NodeKeys, &[KeySuccession], &NodeKeys),
) {
    // A run in a mesh signs with a key of its own.
    for mut stream in published_by(&draft.state, member).into_iter().filter(|stream| stream.key_server.is_none()) {
        stream.policy += 1;
        let authenticators: BTreeSet<&Layer> = stream.keys().flat_map(|key| key.stack.at(Stage::Batches)).collect();
        let mut publisher = PublisherRecord::clone(&stream.publishers[&member]);
        publisher.key_changes += 1;
        let in_use = publisher.recovered_keys.take().unwrap_or_else(|| known.signing.clone());
        let between = successions.iter().map(|one| &one.from.signing);
        for old in [&known.signing].into_iter().chain(between).chain([&in_use]) {
            let id = old.id();
            if id != new.id() && publisher.replaced_keys.iter().all(|replaced| replaced.id != id) {
                let added = if id == in_use.id() { std::mem::take(&mut publisher.module_keys) } else { [].into() };
                let former = FormerKeys { keys: needed_keys(&authenticators, old, &added), to_policy: stream.policy };
                publisher.replaced_keys.push(ReplacedKeys { id, at: draft.now, former });
            }
        }
        stream.publishers.insert(member, publisher);
        draft.state.streams.edit(OWNER).insert(stream.id, stream);
    }
}

/// Has the streams that a foreign member uses rotated, as soon as they may be. Its old mailbox opens their present
/// keys, and its own operator cannot rotate them.
pub(crate) fn rotate_for_new_keys(draft: &mut Draft<'_>, member: NodeId) {
    for id in draft.state.streams_of(member).map(|stream| stream.id).collect::<Vec<_>>() {
        draft.state.streams.edit(OWNER).update(&id, |stream| stream.foreign_rotation.is_wanted = true);
        make_foreign_rotation(draft, id);
    }
}

/// Makes such a rotation if its time has come. A clock that has been set back does not put it off.
pub(super) fn make_foreign_rotation(draft: &mut Draft<'_>, id: StreamId) {
    let is_due = |due: Time| due <= draft.now || due > draft.now + FOREIGN_ROTATION_INTERVAL;
    if draft.state.streams[&id].foreign_rotation_time().is_some_and(is_due) {
        draft.streams_to_rotate.insert(id);
        draft.state.streams.edit(OWNER).update(&id, |stream| {
            stream.foreign_rotation = ForeignRotation { is_wanted: false, last_at: Some(draft.now) };
            draft.changes.push(Change::Rotated { stream: stream.name.clone() });
        });
    }
}

/// Has streams use the signing keys that a recovery copy has for a member, if its record has earlier ones. Returns
/// whether it has.
pub(crate) fn recover_signing_keys(draft: &mut Draft<'_>, member: NodeId, later: &PublicKeys) -> bool {
    let is_later = draft.state.member(member).and_then(|member| member.keys).is_some_and(|own| own.signing != *later);
    for mut stream in published_by(&draft.state, member).into_iter().filter(|_| is_later) {
        stream
            .publishers
            .update(&member, |publisher| _ = publisher.recovered_keys.get_or_insert_with(|| later.clone()));
        draft.state.streams.edit(OWNER).insert(stream.id, stream);
    }
    is_later
}

/// A copy of each stream that has a record of the member as a publisher.
fn published_by(state: &State, member: NodeId) -> Vec<Stream> {
    state.streams_of(member).filter(|stream| stream.publishers.contains_key(&member)).cloned().collect()
}

/// Adds the keys that these successions replace to a member's earlier fingerprints, so that grants which are pinned to
/// them still hold. Past the limit, only those that a grant names are kept.
pub(crate) fn keep_pins(state: &State, fingerprints: &mut Vec<Digest>, successions: &[KeySuccession]) {
    fingerprints.extend(successions.iter().map(|one| one.from.fingerprint()));
    let surplus = fingerprints.len().saturating_sub(MAX_REPLACEMENTS);
    let is_pinned = |fingerprint: &Digest| state.grants.values().any(|grant| grant.pin == Some(*fingerprint));
    fingerprints.extract_if(..surplus, |fingerprint| !is_pinned(fingerprint)).for_each(drop);
}
