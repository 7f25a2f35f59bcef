//! Members that gain and lose nodes, roles and attributes during a storm.

use sealbus_authority::State;

use super::state::{AUDITOR, RelayStorm, Revoked};
use crate::names::{member_of, name};
use crate::storm::choices::pick;
use crate::storm::model::ModelGrant;

/// A reader's second node, which it has from the start.
pub(super) const SPARE: &str = "bo#2";
/// A node that a reader is given during the storm. Only its keys are checked.
pub(super) const NEW_NODE: &str = "cy#2";
/// The role whose holders read their own site, and the template that says so.
pub(super) const STAFF: (&str, &str) = ("staff", "site = $member.site");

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

    /// The grants that a node holds in this state, of those to its member and the one to its role.
    pub(super) fn grants_of(&self, node: &str, state: &State) -> Vec<ModelGrant> {
        let id = self.world.members.get(node).map(|own| own.agent.identity.id);
        let record = state.nodes_named(&name(node)).find(|record| Some(record.id) == id);
        if node.contains('#') && record.is_none() {
            return Vec::new();
        }
        let in_force = state.grants(sealbus_model::Time::MIN).filter_map(|grant| self.grants.get(&grant.id));
        let own = in_force.filter(|(holder, _)| *holder == member_of(node)).map(|(_, grant)| grant.clone());
        let staff = record.filter(|record| record.roles.iter().any(|role| role.local() == STAFF.0));
        own.chain(staff.and_then(|record| Some(ModelGrant::of_site(record.profile.attributes.get("site")?)))).collect()
    }
}
