//! Keeping the list of other domains' members in line with what their authorities say.

use std::collections::BTreeSet;
use std::sync::Arc;

use sealbus_crypto::exchange::Wrapper;
use sealbus_model::{Domain, NodeId, Principal};
use sealbus_proto::wire;
use sealbus_proto::wire::partner::{FederationUpdate, SharedMember};
use sealbus_proto::wire::routing::MAX_PATHS;

use super::tables::{ForeignMember, OWNER};
use crate::policy::revoke_grants;
use crate::state::Draft;

/// The most members that one partner can list.
pub(super) const MAX_FOREIGN_MEMBERS: usize = 4096;
const MAX_ROLES: usize = 256;
/// The largest that a foreign member's keys may be. Its record is stored whole, and honest keys take a third of this.
const MAX_KEYS_BYTES: usize = 24 << 10;

/// Makes these the present members of `domain`. One that is malformed, whose id is taken, or whose name or keys have
/// changed is left out.
pub(super) fn set_foreign_members(draft: &mut Draft<'_>, domain: &Domain, members: &[SharedMember]) {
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
    let mut names = BTreeSet::new();
    for member in members.iter().filter(is_valid).filter(|member| names.insert(&member.name)) {
        let wrapper = match draft.state.foreign_members.get(&member.id) {
            Some(known) if (&known.shared.name, &known.shared.keys) == (&member.name, &member.keys) => {
                Some(known.wrapper.clone())
            }
            Some(_) => None,
            None if draft.state.nodes.contains_key(&member.id) || relays.contains(&member.id) => None,
            None if absent.len() >= 2 * MAX_FOREIGN_MEMBERS || wire::encode(&member.keys).len() > MAX_KEYS_BYTES => {
                None
            }
            None => Wrapper::to(&member.keys.mailbox).ok(),
        };
        if let Some(wrapper) = wrapper {
            let present = ForeignMember { shared: member.clone(), wrapper, is_present: true };
            draft.state.foreign_members.edit(OWNER).insert(member.id, present.into());
            absent.remove(&member.id);
        }
    }
    let table = draft.state.foreign_members.edit(OWNER);
    for id in absent {
        table.entry(id).and_modify(|foreign| Arc::make_mut(foreign).is_present = false);
    }
}

/// Ends the grants that name a member who has left its domain, so that they do not pass to the next of that name.
pub(super) fn end_grants_of_departed(draft: &mut Draft<'_>, domain: &Domain, received: &FederationUpdate) {
    let has_left = |known: &SharedMember| {
        received.vacant.contains(&known.name)
            || received.members.iter().any(|one| one.name == known.name && one.id != known.id)
    };
    let present =
        draft.state.foreign_members.values().filter(|foreign| foreign.is_present).map(|foreign| &foreign.shared);
    let departed = present.filter(|known| known.name.domain() == domain && has_left(known));
    let departed: BTreeSet<Principal> = departed.map(|known| Principal::Member(known.name.clone())).collect();
    revoke_grants(draft, |grant| departed.contains(&grant.who));
}

/// Forgets the foreign members that have left and that no stream names, with their reservations.
pub(crate) fn forget_departed_members(draft: &mut Draft<'_>) {
    let streams = &draft.state.streams;
    let is_named = |id: &NodeId| {
        streams.values().any(|stream| stream.publishers.contains_key(id) || stream.readers.contains_key(id))
    };
    draft.state.foreign_members.edit(OWNER).retain(|id, foreign| foreign.is_present || is_named(id));
    let (nodes, foreign_members) = (&draft.state.nodes, &draft.state.foreign_members);
    draft.state.reservations.retain_members(|id| nodes.contains_key(id) || foreign_members.contains_key(id));
}
