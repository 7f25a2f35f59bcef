//! Members that gain and lose nodes, roles and attributes during a storm.

use super::state::{AUDITOR, NEW_NODE, RelayStorm, Revoked, SPARE, STAFF};
use crate::names::member_of;
use crate::storm::choices::pick;

impl RelayStorm<'_> {
    pub(super) fn change_a_member(&mut self) {
        if self.lost_state.is_some() || self.world.state().is_recovering() {
            return;
        }
        self.follow_grants();
        let (node, reader) =
            (pick(self.world.rng(), &[SPARE, NEW_NODE]), pick(self.world.rng(), &["bo", "cy", AUDITOR]));
        if self.world.rng().u8(..3) > 0 {
            let roles = pick(self.world.rng(), &[&[STAFF.0][..], &[STAFF.0], &[]]);
            let site = pick(self.world.rng(), &["north", "south", ""]);
            self.world.set_member(reader, roles, &[("site", site)]);
            self.note("changed member", (reader, roles, site, self.policy()));
        } else if !self.world.members.contains_key(node) {
            self.world.add_node(node);
            self.model.inherit(node, &member_of(node));
            self.world.authority.commits = Some(vec![self.world.state().clone()]);
            self.note("new node", (node, self.policy()));
        } else if self.world.record_of(node).is_some() {
            self.world.revoke_one_node(node);
            self.note_revoked(Revoked::Node(node));
            self.note("revoked node", (node, self.policy()));
        }
        self.follow_grants();
    }
}
