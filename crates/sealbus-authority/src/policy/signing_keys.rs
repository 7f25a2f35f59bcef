//! What a member's new keys mean for streams and grants.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use sealbus_crypto::module::Stage;
use sealbus_crypto::stack::Layer;
use sealbus_crypto::{Digest, PublicKeys};
use sealbus_model::{NodeId, Time};
use sealbus_proto::wire::enrol::{KeySuccession, NodeKeys};
use sealbus_proto::wire::snapshot::FormerKeys;

use super::rights::needed_keys;
use super::tables::{ForeignRotation, OWNER, ReplacedKeys, Stream};
use crate::state::{Change, Draft, State};

/// The most earlier keys of one member that are kept. Each of a stream's readers is sent those that it may need.
pub(crate) const MAX_REPLACEMENTS: usize = 256;
/// The least time between two rotations of a stream for foreign members' new keys, which its owner does not order.
const FOREIGN_ROTATION_INTERVAL: Duration = Duration::from_secs(3600);

/// Whether every stream can keep one more of this member's earlier keys.
pub(crate) fn has_room_for_new_keys(state: &State, member: NodeId) -> bool {
    let mut records = state.streams().filter_map(|stream| stream.publishers.get(&member));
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
    let streams = draft.state.streams.edit(OWNER).values_mut();
    for stream in streams.filter(|stream| stream.key_server.is_none() && stream.publishers.contains_key(&member)) {
        let stream = Arc::make_mut(stream);
        stream.policy += 1;
        let stacks = stream.views.values().flat_map(|record| &record.keys).map(|key| &key.stack);
        let authenticators: BTreeSet<&Layer> = stacks.flat_map(|stack| stack.at(Stage::Batches)).collect();
        let publisher = stream.publishers.get_mut(&member).expect("the stream was chosen for it");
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
    }
}

/// Has the streams that a foreign member uses rotated, as soon as they may be. Its old mailbox opens their present
/// keys, and its own operator cannot rotate them.
pub(crate) fn rotate_for_new_keys(draft: &mut Draft<'_>, member: NodeId) {
    let streams = draft.state.streams.edit(OWNER).values_mut();
    for stream in streams.filter(|one| one.readers.contains_key(&member) || one.publishers.contains_key(&member)) {
        Arc::make_mut(stream).foreign_rotation.is_wanted = true;
    }
    make_foreign_rotations(draft);
}

/// When a stream may have the rotation that a foreign member's new keys call for. `None` if none is wanted.
pub(super) fn foreign_rotation_time(stream: &Stream) -> Option<Time> {
    let ForeignRotation { is_wanted, last_at } = stream.foreign_rotation;
    is_wanted.then(|| last_at.map_or(Time::MIN, |at| at + FOREIGN_ROTATION_INTERVAL))
}

/// Makes those rotations whose time has come. A clock that has been set back puts none off.
pub(super) fn make_foreign_rotations(draft: &mut Draft<'_>) {
    let streams = draft.state.streams.edit(OWNER).values_mut();
    let is_due = |due: Time| due <= draft.now || due > draft.now + FOREIGN_ROTATION_INTERVAL;
    for stream in streams.filter(|stream| foreign_rotation_time(stream).is_some_and(is_due)) {
        Arc::make_mut(stream).foreign_rotation = ForeignRotation { is_wanted: false, last_at: Some(draft.now) };
        draft.streams_to_rotate.insert(stream.id);
        draft.changes.push(Change::Rotated { stream: stream.name.clone() });
    }
}

/// Has streams use the signing keys that a recovery copy has for a member, if its record has earlier ones. Returns
/// whether it has.
pub(crate) fn recover_signing_keys(draft: &mut Draft<'_>, member: NodeId, later: &PublicKeys) -> bool {
    let is_later = draft.state.member(member).and_then(|member| member.keys).is_some_and(|own| own.signing != *later);
    let streams = draft.state.streams.edit(OWNER).values_mut();
    for stream in streams.filter(|stream| is_later && stream.publishers.contains_key(&member)) {
        let publisher = Arc::make_mut(stream).publishers.get_mut(&member).expect("the stream was chosen for it");
        publisher.recovered_keys.get_or_insert_with(|| later.clone());
    }
    is_later
}

/// Adds the keys that these successions replace to a member's earlier fingerprints, so that grants which are pinned to
/// them still hold. Past the limit, only those that a grant names are kept.
pub(crate) fn keep_pins(state: &State, fingerprints: &mut Vec<Digest>, successions: &[KeySuccession]) {
    fingerprints.extend(successions.iter().map(|one| one.from.fingerprint()));
    let surplus = fingerprints.len().saturating_sub(MAX_REPLACEMENTS);
    let is_pinned = |fingerprint: &Digest| state.grants.values().any(|grant| grant.pin == Some(*fingerprint));
    fingerprints.extract_if(..surplus, |fingerprint| !is_pinned(fingerprint)).for_each(drop);
}
