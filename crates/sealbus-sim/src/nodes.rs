//! What a test can do to members: give them more nodes or a reusable invite, end a node, and change their roles.

use std::time::Duration;

use sealbus_authority::{Draft, GrantRequest, InviteRequest, MemberChange, PolicyError};
use sealbus_crypto::Pad;
use sealbus_model::{Action, Principal, RoleName, Scope};
use sealbus_proto::wire::enrol::{Invite, NodeKind};

use crate::agent::{Agent, Home};
use crate::member::Member;
use crate::names::{is_foreign, member_of, name};
use crate::world::{World, authority_of};

impl World {
    /// Enrols one more home of a member, under a name such as `ada#2`.
    pub fn add_node(&mut self, node: &str) {
        let invite = self.invite(node, None);
        let authority = authority_of(node, &mut self.authority, &mut self.peer_domain);
        let agent = Agent::new(authority.join(&invite, &mut self.env), authority);
        self.members.insert(node.into(), Member::new(agent, self.stream.0));
        self.views.insert(node.into(), self.views.get(&member_of(node)).cloned().unwrap_or_default());
    }

    /// Adds a process that joins in memory at each start. `fleet#2` shares the invite of `fleet`, if that has one.
    pub fn add_container(&mut self, node: &str) {
        let shared = self.members.get(&member_of(node)).and_then(|first| first.invite.clone());
        let invite = shared.unwrap_or_else(|| self.invite(node, Some(1000)));
        let authority = authority_of(node, &mut self.authority, &mut self.peer_domain);
        let (identity, pad) = authority.join_in_memory(&invite, &mut self.env).expect("the authority is up");
        let mut member = Member::new(Agent::in_home(Home::with_pad(pad), identity), self.stream.0);
        member.invite = Some(invite);
        self.members.insert(node.into(), member);
        self.views.insert(node.into(), self.views.get(&member_of(node)).cloned().unwrap_or_default());
    }

    /// Ends one node at its own authority.
    pub fn revoke_one_node(&mut self, node: &str) {
        let id = self.agent(node).identity.id;
        self.change_at_home(node, |draft| draft.revoke_one_node(id));
    }

    /// Gives a member exactly these roles, and sets these attributes, at its own authority.
    pub fn set_member(&mut self, member: &str, roles: &[&str], attributes: &[(&str, &str)]) {
        let member_name = name(member);
        let role = |role: &&str| RoleName::parse_in(role, member_name.domain()).expect("a valid name");
        let change = MemberChange {
            roles: Some(roles.iter().map(role).collect()),
            attributes: attributes.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect(),
            is_operator: None,
        };
        self.change_at_home(member, |draft| draft.set_member(&member_name, &change));
    }

    /// Adds a grant to a role, such as `staff` or `staff@clinic`.
    pub fn grant_role(&mut self, role: &str, action: Action, scope: Scope) {
        let who = Principal::Role(RoleName::parse_in(role, self.state().domain()).expect("a valid name"));
        self.change(|draft, stream| {
            let (stream, (until, history, pin, replace)) = (stream.clone(), Default::default());
            draft.grant(GrantRequest { who, action, stream, scope, until, history, pin, replace }).map(drop)
        });
    }

    fn invite(&mut self, node: &str, max_nodes: Option<u32>) -> Invite {
        let (plain, pad_bytes) = (InviteRequest::new(name(node), NodeKind::Member, Duration::MAX), *Pad::SIZES.start());
        let request = InviteRequest { is_further_node: node.contains('#'), max_nodes, pad_bytes, ..plain };
        let mut invite = None;
        self.change_at_home(node, |draft| draft.invite(request).map(|made| invite = Some(made)));
        invite.expect("it was made")
    }

    fn change_at_home(&mut self, node: &str, decide: impl FnOnce(&mut Draft<'_>) -> Result<(), PolicyError>) {
        match self.peer_domain.as_mut().filter(|_| is_foreign(node)) {
            Some(peer) => peer.authority.change(&mut self.env, decide).expect("a change that is allowed"),
            None => self.change(|draft, _| decide(draft)),
        }
    }
}
