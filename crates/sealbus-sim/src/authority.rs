//! The simulated authority, and each node's management link to it.

use std::collections::BTreeMap;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use sealbus_authority::{Dispatch, Draft, InviteRequest, NewDomain, Row, SessionId, State};
use sealbus_crypto::exchange::Initiator;
use sealbus_crypto::module::Approver;
use sealbus_crypto::{Pad, digest};
use sealbus_model::{NodeName, RoleName, Time};
use sealbus_proto::link::{Lease, Uplink};
use sealbus_proto::wire;
use sealbus_proto::wire::enrol::{Identity, Invite, NodeKind};
use sealbus_proto::wire::management::{FromAuthority, Greeting, JoinRequest, Purpose, Report, ToAuthority};
use sealbus_proto::wire::snapshot::Snapshot;

use crate::network::{Environment, Pipe};

/// A domain's real authority, with a database in memory and simulated links to its nodes.
pub(crate) struct Authority {
    /// The database. It survives a crash, and nothing else here does.
    rows: BTreeMap<String, Row>,
    pub(crate) state: State,
    /// The sessions of connected nodes. `None` while the authority is down.
    dispatch: Option<Dispatch>,
    /// Each link's two directions: up, then down.
    links: BTreeMap<SessionId, (Pipe, Pipe)>,
    links_made: SessionId,
    /// When periodic upkeep last ran.
    last_upkeep: Time,
}

/// A copy of the authority's database.
pub struct Backup(BTreeMap<String, Row>, State);

impl Authority {
    /// Creates a new domain with this name.
    pub(crate) fn create_domain(domain: &str, env: &mut Environment) -> Self {
        let new_domain =
            NewDomain { domain: domain.parse().expect("a valid name"), listen: "authority:1".into(), advertise: None };
        let mut draft = Draft::create_domain(new_domain, Approver(digest(&[])), env.now, env);
        draft.enrol_built_in_nodes();
        draft.serve("authority:1".into(), None, false, None);
        let commit = draft.finish().expect("a new domain has rows");
        let rows = commit.rows.into_iter().map(|row| (row.key.clone(), row)).collect();
        let (state, dispatch) = (commit.state, Some(Dispatch::default()));
        Self { rows, state, dispatch, links: BTreeMap::new(), links_made: 0, last_upkeep: env.now }
    }

    /// Commits whatever `decide` does to a draft, even if it returns an error.
    pub(crate) fn change<T>(&mut self, env: &mut Environment, decide: impl FnOnce(&mut Draft<'_>) -> T) -> T {
        let mut draft = Draft::new(&self.state, env.now, env);
        let outcome = decide(&mut draft);
        self.commit(draft);
        outcome
    }

    /// Commits what `decide` does to a draft only if it succeeds.
    pub(crate) fn try_change<T, E>(
        &mut self,
        env: &mut Environment,
        decide: impl FnOnce(&mut Draft<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        let mut draft = Draft::new(&self.state, env.now, env);
        decide(&mut draft).inspect(|_| self.commit(draft))
    }

    fn commit(&mut self, draft: Draft<'_>) {
        if let Some(commit) = draft.finish() {
            self.rows.extend(commit.rows.into_iter().map(|row| (row.key.clone(), row)));
            self.state = commit.state;
        }
    }

    /// Invites a node and has it join at once.
    pub(crate) fn enrol(&mut self, name: NodeName, kind: NodeKind, env: &mut Environment) -> Identity {
        self.enrol_with(name, kind, [].into(), env)
    }

    pub(crate) fn enrol_with(
        &mut self,
        name: NodeName,
        kind: NodeKind,
        roles: BTreeSet<RoleName>,
        env: &mut Environment,
    ) -> Identity {
        let invite = self.invite(name, kind, roles, env);
        self.join(&invite, env)
    }

    pub(crate) fn invite(
        &mut self,
        name: NodeName,
        kind: NodeKind,
        roles: BTreeSet<RoleName>,
        env: &mut Environment,
    ) -> Invite {
        let (lifetime, pad_bytes) = (Duration::from_secs(60), *Pad::SIZES.start());
        let request = InviteRequest { name, kind, roles, at: Vec::new(), lifetime, pad_bytes };
        self.change(env, |draft| draft.invite(request)).expect("a new name")
    }

    pub(crate) fn join(&mut self, invite: &Invite, env: &mut Environment) -> Identity {
        let identity = Identity::generate(invite, env);
        let key = |state: &State, purpose, now| {
            state.link_key(Greeting { purpose, node: invite.id, generation: 0 }, now).expect("a key")
        };
        let request = JoinRequest { share: Initiator::generate().offer().clone(), keys: identity.public_keys() };
        let joining = key(&self.state, Purpose::Join, env.now);
        self.change(env, |draft| draft.answer_join(&joining, &request)).expect("an open invite");
        let linking = key(&self.state, Purpose::Link, env.now);
        self.change(env, |draft| draft.confirm_join(&linking)).expect("an answered join");
        identity
    }

    pub(crate) fn back_up(&self) -> Backup {
        Backup(self.rows.clone(), self.state.clone())
    }

    pub(crate) fn restore(&mut self, Backup(rows, state): Backup, env: &mut Environment) {
        (self.rows, self.state) = (rows, state);
        self.restart(env);
    }

    pub(crate) fn is_down(&self) -> bool {
        self.dispatch.is_none()
    }

    pub(crate) fn crash(&mut self) {
        self.dispatch = None;
        self.links.clear();
    }

    pub(crate) fn restart(&mut self, env: &mut Environment) {
        self.crash();
        let rows: Vec<Row> = self.rows.values().cloned().collect();
        self.state = State::load(self.state.revision(), &rows).expect("what was stored can be read");
        self.change(env, |draft| draft.end_disconnected_runs(&Default::default()));
        self.dispatch = Some(Dispatch::default());
    }

    /// Handles the messages that have arrived, runs any upkeep that is due, and sends the answers.
    pub(crate) fn step(&mut self, env: &mut Environment) {
        let Some(mut dispatch) = self.dispatch.take() else { return };
        for (session, (up, _)) in &mut self.links {
            while let Some(frame) = up.receive(env.now) {
                dispatch.handle(*session, wire::decode(&frame).expect("nodes here are honest"));
            }
        }
        let observations = dispatch.take_observations(&self.state, env.now);
        if !observations.is_empty() {
            self.change(env, |draft| observations.iter().for_each(|one| draft.observe(one)));
        }
        if env.now >= self.state.next_deadline().min(self.last_upkeep + Duration::from_secs(60)) {
            self.change(env, |draft| draft.upkeep());
            self.last_upkeep = env.now;
        }
        for (session, message) in dispatch.poll(&self.state, env.now).messages {
            if let Some((_, down)) = self.links.get_mut(&session) {
                down.send(wire::encode(&message), env);
            }
        }
        self.dispatch = Some(dispatch);
    }
}

/// A node's side of management: its identity, its saved lease and its link to the authority.
pub(crate) struct Agent {
    pub(crate) identity: Identity,
    /// The last snapshot, as saved in the node's home. `None` until one arrives.
    pub(crate) lease: Option<Lease>,
    /// Whether the node is unable to reach its authority.
    pub(crate) is_cut_off: bool,
    /// Nanoseconds by which this node's own clock is ahead.
    pub(crate) clock_error: i64,
    link: Option<ManagementLink>,
}

/// One connection from a node to its authority.
struct ManagementLink {
    session: SessionId,
    uplink: Uplink,
    /// The last report that was sent on this connection.
    reported: Option<Report>,
    /// The number of the refresh request that a subscriber is waiting on, if any.
    awaited: Option<u64>,
}

/// A snapshot that has just arrived, and whether it answers `Agent::refresh`.
pub(crate) type SnapshotUpdate = (Arc<Snapshot>, bool);

impl Agent {
    pub(crate) fn new(identity: Identity) -> Self {
        Self { identity, lease: None, is_cut_off: false, clock_error: 0, link: None }
    }

    pub(crate) fn snapshot(&self) -> Option<&Arc<Snapshot>> {
        self.lease.as_ref().map(|lease| &lease.snapshot)
    }

    /// The node's idea of the time: its own clock, corrected by its lease.
    pub(crate) fn now(&self, env: &Environment) -> Time {
        let offset = self.lease.as_ref().map_or(0, |lease| lease.clock_offset);
        Time::from_unix_nanos(env.now.unix_nanos() + self.clock_error + offset)
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.link.is_some()
    }

    pub(crate) fn disconnect(&mut self, authority: &mut Authority) {
        if let Some(link) = self.link.take() {
            authority.links.remove(&link.session);
            authority.dispatch.iter_mut().for_each(|dispatch| dispatch.close(link.session));
        }
    }

    /// Asks for a fresh snapshot, unless such a request is already outstanding.
    pub(crate) fn refresh(&mut self) {
        if let Some(link) = self.link.as_mut().filter(|link| link.awaited.is_none()) {
            link.awaited = Some(link.uplink.want_refresh());
        }
    }

    pub(crate) fn forget_refresh(&mut self) {
        self.link.iter_mut().for_each(|link| link.awaited = None);
    }

    /// Sends what is due, and returns the next snapshot if one has come.
    pub(crate) fn step(
        &mut self,
        mut report: Report,
        messages: Vec<ToAuthority>,
        authority: &mut Authority,
        env: &mut Environment,
    ) -> Option<SnapshotUpdate> {
        if self.is_cut_off || self.link.as_ref().is_some_and(|link| !authority.links.contains_key(&link.session)) {
            self.disconnect(authority);
            return None;
        }
        if self.link.is_none() {
            let session = authority.links_made;
            authority.dispatch.as_mut()?.open(session, self.identity.id, 0, env.now);
            authority.links_made += 1;
            authority.links.insert(session, Default::default());
            let uplink = Uplink::new(self.lease.as_ref().map_or(0, |lease| lease.clock_offset));
            self.link = Some(ManagementLink { session, uplink, reported: None, awaited: None });
        }
        report.revision = self.snapshot().map_or(0, |snapshot| snapshot.revision);
        let (link, own_time) = (self.link.as_mut()?, Time::from_unix_nanos(env.now.unix_nanos() + self.clock_error));
        let (up, down) = authority.links.get_mut(&link.session)?;
        let has_changed = link.reported.as_ref() != Some(&report);
        let report = has_changed.then(|| ToAuthority::Report(link.reported.insert(report).clone()));
        for message in report.into_iter().chain(messages).chain(link.uplink.poll_send(own_time)) {
            up.send(wire::encode(&message), env);
        }
        let message = wire::decode(&down.receive(env.now)?).expect("the authority is honest");
        let FromAuthority::Snapshot { mut snapshot, answers } = message else {
            unreachable!("no module is fetched and no pad moves here")
        };
        Arc::make_mut(&mut snapshot).config.unwrap_imports(&self.identity.mailbox);
        let lease = link.uplink.handle(snapshot, answers, own_time);
        let is_answer = link.awaited.is_some() && link.awaited == answers;
        Some((self.lease.insert(lease).snapshot.clone(), is_answer))
    }
}
