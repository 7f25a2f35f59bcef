//! Choosing the nodes that hold a recovery copy, and keeping theirs up to date.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sealbus_model::{NodeId, Time};
use sealbus_proto::wire::management::FromAuthority;

use super::presence::{Presence, SessionId};
use crate::recovery::SealedParts;
use crate::state::State;

const MAX_HOLDERS: usize = 5;
/// The largest first part of a copy that a member is sent. A member may be a small device on a narrow link.
const MAX_BYTES_AT_MEMBER: usize = 384 << 10;
/// The same for a relay or a broker. The later parts add up to half again, and all must fit in one message.
const MAX_BYTES_AT_SERVER: usize = 20 << 20;

/// The sessions that hold a recovery copy, and the newest copy.
#[derive(Debug, Default)]
pub(super) struct CopyHolders {
    newest: Option<SealedParts>,
    /// The sessions that could hold one, each with its node. Relays and brokers, which have `false`, come first.
    candidates: BTreeMap<(bool, SessionId), NodeId>,
    /// How many parts of the newest copy each holder has been sent.
    holders: BTreeMap<SessionId, usize>,
}

impl CopyHolders {
    /// Notes whether a session's process is likely to stay, and could hold a copy. `None` is one that is not linked.
    pub(super) fn note(&mut self, state: &State, id: SessionId, presence: Option<&Presence>) {
        let stays = |Presence { report, .. }: &&Presence| {
            report.links.is_some() || !report.publishing.is_empty() || !report.subscribing.is_empty()
        };
        let node = presence.filter(stays).and_then(|presence| state.node(presence.node));
        // The homes of `admin` and the built-in relay would be lost with the authority's, and a node in memory has
        // none.
        match node.filter(|node| node.revoked_at.is_none() && !node.is_in_authority_home() && node.is_home()) {
            Some(node) => _ = self.candidates.insert((!node.kind.is_server(), id), node.id),
            None => [false, true].into_iter().for_each(|is_member| _ = self.candidates.remove(&(is_member, id))),
        }
    }

    pub(super) fn is_candidate(&self, id: SessionId) -> bool {
        [false, true].iter().any(|is_member| self.candidates.contains_key(&(*is_member, id)))
    }

    pub(super) fn first_candidate(&self) -> Option<SessionId> {
        self.candidates.keys().next().map(|(_, id)| *id)
    }

    /// The parts that holders lack, for those that are due to be sent them.
    ///
    /// A holder that is about to be sent something else, as `addressed` says, is brought up to date with it. Of a
    /// change that concerns no holder, the first hears at once, and the others when they next renew their leases.
    pub(super) fn poll(
        &mut self,
        state: &Arc<State>,
        addressed: &BTreeSet<SessionId>,
        now: Time,
    ) -> Vec<(SessionId, FromAuthority)> {
        let is_urgent = self.newest.as_ref().is_none_or(|newest| newest.revision() < state.urgent_revision());
        let chosen = self.choose();
        let is_new_choice =
            chosen.len() != self.holders.len() || chosen.iter().any(|id| !self.holders.contains_key(id));
        let is_wanted = is_urgent || is_new_choice || chosen.iter().any(|id| addressed.contains(id));
        if self.candidates.is_empty() {
            (self.newest, self.holders) = Default::default();
        }
        if self.candidates.is_empty() || !is_wanted {
            return Vec::new();
        }
        if !self.newest.as_mut().is_some_and(|newest| newest.extend(state, now)) {
            self.newest = None;
            self.newest = Some(SealedParts::new(state, now));
            self.holders.values_mut().for_each(|parts| *parts = 0);
        }
        let (chosen, earlier) = (self.choose(), std::mem::take(&mut self.holders));
        let (Some(newest), mut messages) = (&self.newest, Vec::new()) else { return Vec::new() };
        let first = chosen.first().filter(|_| !chosen.iter().any(|id| addressed.contains(id)));
        for id in &chosen {
            let mut parts = earlier.get(id).copied().unwrap_or(0);
            if (is_new_choice || addressed.contains(id) || Some(id) == first) && parts < newest.len() {
                let (epoch, recovery_copy) = (state.backups.epoch(), newest.from(parts));
                messages.push((*id, FromAuthority::Keep { epoch, recovery_copy, is_appended: parts > 0 }));
                parts = newest.len();
            }
            self.holders.insert(*id, parts);
        }
        messages
    }

    /// The sessions that are to hold the copy, of different nodes: relays and brokers, and then members. Among each,
    /// those that already hold it come first.
    fn choose(&self) -> Vec<SessionId> {
        let (size, mut nodes) = (self.newest.as_ref().map_or(0, SealedParts::first_bytes), BTreeSet::new());
        let kinds = [(false, MAX_BYTES_AT_SERVER), (true, MAX_BYTES_AT_MEMBER)].into_iter();
        let ranked = kinds.filter(|(_, limit)| size <= *limit).flat_map(|(is_member, _)| {
            let holding = self.holders.keys().filter_map(move |id| self.candidates.get_key_value(&(is_member, *id)));
            holding.chain(self.candidates.range((is_member, SessionId::MIN)..=(is_member, SessionId::MAX)))
        });
        ranked.filter(|(_, node)| nodes.insert(**node)).map(|((_, id), _)| *id).take(MAX_HOLDERS).collect()
    }
}
