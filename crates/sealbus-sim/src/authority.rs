//! The simulated authority.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use sealbus_authority::{
    Admissions, Dispatch, Draft, InviteRequest, LinkKey, NewDomain, Pads, Row, SessionId, State, revision_after_restore,
};
use sealbus_crypto::backup::BackupKey;
use sealbus_crypto::exchange::Initiator;
use sealbus_crypto::module::Approver;
use sealbus_crypto::{Entropy, Pad, digest};
use sealbus_model::{FixedBytes, NodeId, NodeName, RoleName, Time};
use sealbus_proto::pad::{ChildExchange, ChildStep, ParentExchange};
use sealbus_proto::wire;
use sealbus_proto::wire::enrol::{Identity, Invite, LinkPad, NodeKind};
use sealbus_proto::wire::management::{FromAuthority, Greeting, JoinRequest, Purpose};
use sealbus_proto::wire::stored::Stored;

use crate::network::{Environment, Pipe};
use crate::oracle::{SentSnapshots, finish_checked};

/// How often a server looks at its clock and its store when nothing wakes it.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// A domain's real authority, with a database in memory and simulated links to its nodes.
pub(crate) struct Authority {
    /// The database. It survives a crash, and nothing else here does.
    rows: BTreeMap<String, Row>,
    pub(crate) state: State,
    /// The sessions of connected nodes. `None` while the authority is down.
    pub(crate) dispatch: Option<Dispatch>,
    /// Each link's two directions: up, then down.
    pub(crate) links: BTreeMap<SessionId, (Pipe, Pipe)>,
    links_made: SessionId,
    admissions: Admissions,
    sent: SentSnapshots,
    /// How many snapshots and deltas each node has been sent that it had not asked for.
    pub(crate) pushes: BTreeMap<NodeId, usize>,
    /// The revision and the time of the last round. `None` if a link has opened or closed since.
    last_round: Option<(u64, Time)>,
    /// Whether each commit is compared with the full reconciliation. Studies of large meshes do without.
    pub(crate) is_checked: bool,
    /// When periodic upkeep last ran.
    last_upkeep: Time,
    /// Nanoseconds by which its clock is ahead.
    pub(crate) clock_error: i64,
    /// Whether a pad exchange may break off after any message.
    pub(crate) loses_pad_messages: bool,
    /// Its state after each commit that was made outside a recovery, while this is `Some`.
    pub(crate) commits: Option<Vec<State>>,
}

/// A copy of the authority's database.
#[derive(Clone)]
pub struct Backup {
    rows: BTreeMap<String, Row>,
    pub(crate) state: State,
    made_at: Time,
}

impl Backup {
    pub(crate) fn has(&self, node: NodeId) -> bool {
        self.state.node(node).is_some()
    }
}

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
        Self::open(Backup { rows, state: commit.state, made_at: env.now }, env)
    }

    /// Starts serving from a database.
    pub(crate) fn open(Backup { rows, state, .. }: Backup, env: &Environment) -> Self {
        let (links, links_made, clock_error, commits) = Default::default();
        Self {
            rows,
            state,
            dispatch: Some(Dispatch::default()),
            links,
            links_made,
            admissions: Admissions::default(),
            sent: SentSnapshots::default(),
            pushes: BTreeMap::new(),
            last_round: None,
            is_checked: true,
            last_upkeep: env.now,
            clock_error,
            loses_pad_messages: false,
            commits,
        }
    }

    pub(crate) fn now(&self, env: &Environment) -> Time {
        Time::from_unix_nanos(env.now.unix_nanos() + self.clock_error)
    }

    /// A node's pads, which are read from the database whenever they are needed.
    pub(crate) fn pads(&self, node: NodeId) -> Option<Pads> {
        Some(Pads::from_stored(self.rows.get(&Pads::key(node))?.value.as_ref()?).expect("what was stored can be read"))
    }

    /// Commits whatever `decide` does to a draft, even if it returns an error.
    pub(crate) fn change<T>(&mut self, env: &mut Environment, decide: impl FnOnce(&mut Draft<'_>) -> T) -> T {
        self.change_with_pads(&[], env, decide)
    }

    /// The same, with the pads of these nodes.
    pub(crate) fn change_with_pads<T>(
        &mut self,
        nodes: &[NodeId],
        env: &mut Environment,
        decide: impl FnOnce(&mut Draft<'_>) -> T,
    ) -> T {
        let Ok(outcome) = self.try_change(nodes, env, |draft| Ok::<T, Infallible>(decide(draft)));
        outcome
    }

    /// Commits what `decide` does to a draft with the pads of these nodes, only if it succeeds.
    pub(crate) fn try_change<T, E>(
        &mut self,
        nodes: &[NodeId],
        env: &mut Environment,
        decide: impl FnOnce(&mut Draft<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        let seed = u64::from_be_bytes(*env.id().first_chunk().expect("an id has 16 bytes"));
        let mut draft = Draft::new(&self.state, self.now(env), env);
        nodes.iter().for_each(|id| self.pads(*id).into_iter().for_each(|pads| draft.load_pads(*id, pads)));
        decide(&mut draft).inspect(|_| self.commit(draft, seed))
    }

    fn commit(&mut self, draft: Draft<'_>, seed: u64) {
        if let Some(commit) = if self.is_checked { finish_checked(&draft, &self.state, seed) } else { draft.finish() } {
            self.rows.extend(commit.rows.into_iter().map(|row| (row.key.clone(), row)));
            self.state = commit.state;
            self.commits
                .iter_mut()
                .filter(|_| !self.state.is_recovering())
                .for_each(|all| all.push(self.state.clone()));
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
        let plain = InviteRequest::new(name, kind, Duration::from_secs(60));
        let request = InviteRequest { roles, pad_bytes: *Pad::SIZES.start(), ..plain };
        self.change(env, |draft| draft.invite(request)).expect("a new name")
    }

    pub(crate) fn join(&mut self, invite: &Invite, env: &mut Environment) -> Identity {
        let identity = Identity::generate(invite, env);
        let key = |state: &State, purpose, now| {
            state.link_key(Greeting { purpose, node: invite.id, generation: 0 }, now).expect("a key")
        };
        let request = JoinRequest { share: Initiator::generate().offer().clone(), keys: identity.public_keys() };
        let joining = key(&self.state, Purpose::Join, self.now(env));
        self.change_with_pads(&[invite.id], env, |draft| draft.answer_join(&joining, &request))
            .expect("an open invite");
        let linking = key(&self.state, Purpose::Link, self.now(env));
        self.change_with_pads(&[invite.id], env, |draft| draft.confirm_join(&linking)).expect("an answered join");
        identity
    }

    /// Admits a new node of a reusable invite. `None` if the authority is down, or refuses.
    pub(crate) fn join_in_memory(&mut self, invite: &Invite, env: &mut Environment) -> Option<(Identity, LinkPad)> {
        self.dispatch.as_ref()?;
        self.state.link_key(Greeting { purpose: Purpose::Join, node: invite.id, generation: 0 }, self.now(env)).ok()?;
        self.admissions.check(self.state.node(invite.id)?, 0, env.now).ok()?;
        let (mut identity, initiator) = (Identity::generate(invite, env), Initiator::generate());
        let request = JoinRequest { share: initiator.offer().clone(), keys: identity.public_keys() };
        let reply = self.state.admit(self.admissions.admit(invite.id, env.now, env), &request).expect("sound keys");
        let pad = reply.finish(invite, (initiator, &request), &mut identity).expect("the authority is honest");
        Some((identity, pad))
    }

    /// Copies the database, and records that as `backup` does.
    pub(crate) fn back_up(&mut self, env: &mut Environment) -> Backup {
        let backup = self.copy(env);
        let lock = self.state.backup_sealing_key().is_none().then(|| backup_key().lock());
        self.change(env, |draft| draft.note_backup(backup.made_at, lock.as_ref()));
        backup
    }

    pub(crate) fn copy(&self, env: &Environment) -> Backup {
        Backup { rows: self.rows.clone(), state: self.state.clone(), made_at: self.now(env) }
    }

    /// Restores a backup as `restore` does, and starts again.
    pub(crate) fn restore(&mut self, Backup { rows, state, made_at }: Backup, env: &mut Environment) {
        let revision = revision_after_restore(state.revision(), self.now(env));
        self.state = State::load(revision, &Vec::from_iter(rows.values().cloned())).expect("a backup can be read");
        self.rows = rows;
        let nodes = Vec::from_iter(state.nodes().map(|node| node.id));
        self.change_with_pads(&nodes, env, |draft| draft.restore((state.revision(), made_at), backup_key()));
        self.restart(env);
    }

    /// Puts back a copy of the database, and starts again with no idea of that.
    pub(crate) fn roll_back(&mut self, Backup { rows, state, .. }: Backup, env: &mut Environment) {
        (self.rows, self.state) = (rows, state);
        self.restart(env);
    }

    /// Begins a session for a node whose pad is the one that is expected. If not, it runs a pad exchange.
    pub(crate) fn accept(&mut self, node: NodeId, pad: &mut LinkPad, env: &mut Environment) -> Option<SessionId> {
        self.dispatch.as_ref()?;
        let (generation, now, session) = (pad.pad.generation(), self.now(env), self.links_made);
        let key = self.state.link_key(Greeting { purpose: Purpose::Link, node, generation }, now);
        let Some(LinkKey { signer, .. }) = key.ok().filter(|key| key.keys == pad.keys()) else {
            self.exchange_pads(node, pad, env)?;
            return self.accept(node, pad, env);
        };
        self.dispatch.as_mut()?.open(session, signer, generation, now);
        (self.links_made, self.last_round) = (session + 1, None);
        self.links.insert(session, Default::default());
        Some(session)
    }

    fn exchange_pads(&mut self, node: NodeId, pad: &mut LinkPad, env: &mut Environment) -> Option<()> {
        let link = &self.pads(self.state.node(node).filter(|node| node.is_home())?.id)?.link;
        let (parent, probe) = ParentExchange::open(node, link, FixedBytes(env.id()));
        let (mut child, mut next, revision) =
            (ChildExchange::new(node, FixedBytes(env.id())), Some(probe), self.state.revision());
        let is_lossy = self.loses_pad_messages;
        let deliver = |env: &mut Environment| (!is_lossy || env.rng.u8(..6) > 0).then_some(());
        while let Some(message) = next {
            deliver(env)?;
            let reply = match child.handle(pad, message).ok()? {
                ChildStep::Reply(reply) => reply,
                ChildStep::Install(installation) => {
                    let reply;
                    (*pad, reply) = installation.finish(None);
                    reply
                }
            };
            deliver(env)?;
            next = self.try_change(&[node], env, |draft| draft.handle_pad_message(node, &parent, &reply)).ok()?;
        }
        (self.state.revision() > revision).then_some(())
    }

    pub(crate) fn is_down(&self) -> bool {
        self.dispatch.is_none()
    }

    pub(crate) fn crash(&mut self) {
        (self.dispatch, self.links, self.sent, self.last_round, self.admissions) = Default::default();
    }

    pub(crate) fn close(&mut self, session: SessionId) {
        self.links.remove(&session);
        self.sent.forget(session);
        self.dispatch.iter_mut().for_each(|dispatch| dispatch.close(session));
        self.last_round = None;
    }

    pub(crate) fn restart(&mut self, env: &mut Environment) {
        self.crash();
        let rows: Vec<Row> = self.rows.values().cloned().collect();
        let loaded = State::load(self.state.revision(), &rows).expect("what was stored can be read");
        assert!(std::mem::replace(&mut self.state, loaded).rows_since(&self.state).is_empty(), "a row was not stored");
        self.change(env, |draft| draft.end_disconnected_runs(&Default::default()));
        self.dispatch = Some(Dispatch::default());
    }

    /// Handles the messages that have arrived. If anything would wake a server, it runs a round.
    pub(crate) fn step(&mut self, env: &mut Environment) {
        let Some(mut dispatch) = self.dispatch.take() else { return };
        for (session, (up, _)) in &mut self.links {
            while let Some(frame) = up.receive(env.now) {
                dispatch.handle(*session, wire::decode(&frame).expect("nodes here are honest"));
                self.last_round = None;
            }
        }
        let is_idle = |(revision, at): (u64, Time)| revision == self.state.revision() && env.now < at + POLL_INTERVAL;
        let due = dispatch.poll_at().unwrap_or(Time::MAX).min(self.state.next_deadline());
        if !self.last_round.is_some_and(is_idle) || self.now(env) >= due {
            self.run_round(&mut dispatch, env);
        }
        self.dispatch = Some(dispatch);
    }

    /// Commits what nodes have reported and what has fallen due, and sends them what they lack.
    fn run_round(&mut self, dispatch: &mut Dispatch, env: &mut Environment) {
        let now = self.now(env);
        dispatch.handle_clocks(&self.state, now, env.now);
        let mut observations = dispatch.take_observations(&self.state, now);
        observations.extend(self.admissions.take_observations());
        if !observations.is_empty() {
            self.change(env, |draft| observations.iter().for_each(|one| draft.observe(one)));
        }
        if env.now >= self.last_upkeep + Duration::from_secs(60) {
            self.change(env, |draft| draft.upkeep());
            self.last_upkeep = env.now;
        } else if now >= self.state.next_deadline() {
            self.change(env, |draft| draft.meet_deadlines());
        }
        for (session, message) in dispatch.poll(&self.state, now).messages {
            let (Some((_, down)), Some(node)) = (self.links.get_mut(&session), dispatch.node_of(session)) else {
                continue;
            };
            self.sent.note(session, node, &message);
            if let FromAuthority::Snapshot { answers: None, .. } | FromAuthority::Delta { answers: None, .. } = message
            {
                *self.pushes.entry(node).or_default() += 1;
            }
            down.send(wire::encode(&message), env);
        }
        self.sent.check(&self.state, !self.state.is_recovering() && !dispatch.is_holding_back());
        self.last_round = Some((self.state.revision(), env.now));
    }
}

/// The backup key of every simulated domain.
fn backup_key() -> BackupKey {
    BackupKey::generate(&mut Environment::new(0))
}
