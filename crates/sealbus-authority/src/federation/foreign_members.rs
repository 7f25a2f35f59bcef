//! Keeping the list of other domains' members in line with what their authorities say.

use std::collections::{BTreeMap, BTreeSet};

use sealbus_crypto::exchange::Wrapper;
use sealbus_model::{Domain, NodeId, Principal};
use sealbus_proto::wire::enrol::KeySuccession;
use sealbus_proto::wire::partner::{FederationUpdate, SharedMember};
use sealbus_proto::wire::routing::MAX_PATHS;

use super::tables::{ForeignMember, OWNER};
use crate::policy::{has_room_for_new_keys, keep_pins, replace_signing_keys, revoke_grants, rotate_for_new_keys};
use crate::state::{Change, Draft};

/// The most members that one partner can list.
pub(super) const MAX_FOREIGN_MEMBERS: usize = 4096;
const MAX_ROLES: usize = 256;

/// Makes these the present members of `domain`. One that is malformed, whose id is taken, whose name has changed, or
/// whose keys do not follow from those before is left out. `update` is the one that lists them.
pub(super) fn set_foreign_members(
    draft: &mut Draft<'_>,
    domain: &Domain,
    members: &[SharedMember],
    update: &FederationUpdate,
) {
    let mut absent: BTreeSet<NodeId> = draft
        .state
        .foreign_members
        .iter()
        .filter(|(_, foreign)| foreign.shared.name.domain() == domain)
        .map(|(id, _)| *id)
        .collect();
    let relays: BTreeSet<NodeId> = draft.state.federation_updates().flat_map(FederationUpdate::servers).collect();
    let is_valid = |member: &&SharedMember| {
        member.name.domain() == domain && member.roles.len() <= MAX_ROLES && member.at.len() <= MAX_PATHS.into()
    };
    // The audit log knows a reader by its name.
    let mut names = BTreeMap::new();
    for member in members
        .iter()
        .filter(is_valid)
        .filter(|one| *names.entry(&one.name).or_insert(one.member_id()) == one.member_id())
    {
        let record = match draft.state.foreign_members.get(&member.id).cloned() {
            Some(known) if (&known.shared.name, known.shared.member_id()) != (&member.name, member.member_id()) => None,
            Some(known) if known.shared.keys.is_some() => follow_keys(draft, &known, member, update),
            None if draft.state.nodes.contains_key(&member.id) || relays.contains(&member.id) => None,
            None if absent.len() >= 2 * MAX_FOREIGN_MEMBERS => None,
            _ => new_record(member),
        };
        if let Some(present) = record {
            draft.state.foreign_members.edit(OWNER).insert(member.id, present);
            absent.remove(&member.id);
        }
    }
    let table = draft.state.foreign_members.edit(OWNER);
    for id in absent {
        table.update(&id, |foreign| foreign.is_present = false);
    }
}

/// The record of a node whose keys are not known yet. `None` if those that are listed are unusable.
fn new_record(listed: &SharedMember) -> Option<ForeignMember> {
    let wrapper = match &listed.keys {
        Some(keys) => Some(Wrapper::to(&keys.mailbox).ok().filter(|_| keys.is_within_limit())?),
        None => None,
    };
    Some(ForeignMember {
        shared: listed.clone(),
        wrapper,
        is_present: true,
        earlier_fingerprints: Vec::new(),
        has_later_keys: false,
    })
}

/// The record of a known member that is listed again. `None` if the keys that are listed cannot be its own.
fn follow_keys(
    draft: &mut Draft<'_>,
    known: &ForeignMember,
    listed: &SharedMember,
    update: &FederationUpdate,
) -> Option<ForeignMember> {
    let (id, old, new) = (listed.id, known.shared.keys.as_ref()?, listed.keys.as_ref()?);
    let shared = SharedMember { keys: Some(old.clone()), ..listed.clone() };
    let mut record = ForeignMember { shared, is_present: true, has_later_keys: false, ..known.clone() };
    // An authority that has been restored lists earlier keys, until the member tells it of the present ones.
    if new == old || known.earlier_fingerprints.contains(&new.fingerprint()) {
        return Some(record);
    }
    let may_change = !draft.state.is_recovering() && has_room_for_new_keys(&draft.state, id);
    let Some(successions) =
        update.key_successions.get(&id).and_then(|chain| KeySuccession::since(chain, old.id())).filter(|_| may_change)
    else {
        record.has_later_keys = update.earlier_keys.get(&id)?.contains(&old.id());
        return record.has_later_keys.then_some(record);
    };
    KeySuccession::proves(successions, id, old, new).then_some(())?;
    (record.wrapper, record.shared.keys) = (Some(Wrapper::to(&new.mailbox).ok()?), Some(new.clone()));
    keep_pins(&draft.state, &mut record.earlier_fingerprints, successions);
    replace_signing_keys(draft, id, (old, successions, new));
    rotate_for_new_keys(draft, id);
    draft.changes.push(Change::KeysReplaced {
        name: listed.name.clone(),
        fingerprint: new.fingerprint(),
        is_signed: true,
    });
    Some(record)
}

/// Ends the grants that name a member who has left its domain, so that they do not pass to the next of that name.
pub(super) fn end_grants_of_departed(draft: &mut Draft<'_>, domain: &Domain, received: &FederationUpdate) {
    let has_left = |known: &SharedMember| {
        received.vacant.contains(&known.name)
            || received.members.iter().any(|one| one.name == known.name && one.member_id() != known.member_id())
    };
    let present =
        draft.state.foreign_members.values().filter(|foreign| foreign.is_present).map(|foreign| &foreign.shared);
    let departed = present.filter(|known| known.name.domain() == domain && has_left(known));
    let departed: BTreeSet<Principal> = departed.map(|known| Principal::Member(known.name.clone())).collect();
    let now = draft.now;
    revoke_grants(draft, |state| departed.iter().flat_map(|who| state.grants_to(who, now)).map(|one| one.id).collect());
}

/// Forgets the foreign members that have left and that no stream names, with their reservations.
pub(crate) fn forget_departed_members(draft: &mut Draft<'_>) {
    let state = draft.state.clone();
    let is_named = |id: &NodeId| state.streams_of(*id).next().is_some();
    draft.state.foreign_members.edit(OWNER).retain(|id, foreign| foreign.is_present || is_named(id));
    let (nodes, foreign_members) = (&draft.state.nodes, &draft.state.foreign_members);
    draft.state.reservations.retain_members(|id| nodes.contains_key(id) || foreign_members.contains_key(id));
}
