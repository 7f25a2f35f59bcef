//! What differs between two states. Each answer costs about as much as what has changed.

use std::collections::BTreeSet;

use sealbus_model::{NodeId, StreamId};

use super::domain::State;
use super::settings::Settings;
use crate::federation::tables::Partner;
use crate::identity::tables::Node;
use crate::policy::tables::Stream;

impl State {
    /// Each stream that is not as it was in `before`, with the earlier record and the later.
    pub fn stream_changes<'a>(
        &'a self,
        before: &'a Self,
    ) -> impl Iterator<Item = (Option<&'a Stream>, Option<&'a Stream>)> {
        self.streams.changes_since(&before.streams).map(|(_, old, new)| (old, new))
    }

    /// Each node that is not as it was in `before`, with its earlier record if it had one.
    pub fn node_changes<'a>(&'a self, before: &'a Self) -> impl Iterator<Item = (Option<&'a Node>, &'a Node)> {
        self.nodes.changes_since(&before.nodes).filter_map(|(_, old, new)| Some((old, new?)))
    }

    /// The streams whose records or routes have changed.
    pub(crate) fn changed_streams(&self, before: &Self) -> BTreeSet<StreamId> {
        let routed = self.routing.changes_since(&before.routing).map(|(id, ..)| *id);
        self.streams.changes_since(&before.streams).map(|(id, ..)| *id).chain(routed).collect()
    }

    /// The nodes and foreign members whose records have changed.
    pub(crate) fn changed_nodes(&self, before: &Self) -> BTreeSet<NodeId> {
        let foreign = self.foreign_members.changes_since(&before.foreign_members).map(|(id, ..)| *id);
        self.nodes.changes_since(&before.nodes).map(|(id, ..)| *id).chain(foreign).collect()
    }

    /// Whether something has changed on which any stream, and any node's snapshot, may depend: the settings, a relay or
    /// a broker of any domain, or the state of recovery.
    pub(crate) fn differs_for_all(&self, before: &Self) -> bool {
        let settings = |state: &Self| Settings { removed_streams: Vec::new(), ..state.settings().clone() };
        let recovery = |state: &Self| (state.backups.epoch(), state.is_recovering());
        let is_new = |(old, new): (Option<&Node>, &Node)| {
            new.kind.is_server() && old.is_none_or(|old| as_server(old) != as_server(new))
        };
        let mut partners = self.partners.changes_since(&before.partners);
        (self.settings.differs_from(&before.settings) && settings(self) != settings(before))
            || recovery(self) != recovery(before)
            || *self.attestations != *before.attestations
            || self.node_changes(before).any(is_new)
            || partners.any(|(_, old, new)| old.map(network_of) != new.map(network_of))
    }

    /// Brings the ranges of grant numbers into line with the grants.
    pub(crate) fn number_grants(&mut self, before: &Self) {
        let mut ranges = before.grant_ranges.clone();
        for (&id, old, new) in self.grants.changes_since(&before.grants) {
            let around = ranges.get_prev(&id).map(|(start, end)| (*start, *end)).filter(|(_, end)| id <= *end);
            match (old, new, around) {
                (None, _, _) => {
                    let end = ranges.remove(&(id + 1)).unwrap_or(id + 1);
                    ranges.insert(around.map_or(id, |(start, _)| start), end);
                }
                (_, None, Some((start, end))) => {
                    ranges.remove(&start);
                    ranges.extend([(start, id), (id + 1, end)].into_iter().filter(|(start, end)| start < end));
                }
                _ => {}
            }
        }
        self.grant_ranges = ranges;
    }
}

/// The part of a relay's or a broker's record that concerns others.
fn as_server(node: &Node) -> impl PartialEq {
    (
        &node.name,
        node.kind,
        &node.address,
        &node.health,
        node.revoked_at,
        node.has_joined(),
        &node.key_history.certified,
    )
}

/// The part of a partner's record that concerns the network.
fn network_of(partner: &Partner) -> impl PartialEq {
    let update = partner.last_update.as_ref();
    let told = update.map(|update| (&update.relays, &update.brokers, &update.links, &update.roots));
    (told, &partner.open_relays, partner.ended_at, partner.link)
}
