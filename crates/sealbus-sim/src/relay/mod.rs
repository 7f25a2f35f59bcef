//! A relay, with a disk in memory and simulated connections.

mod busy;
mod connection;
mod repair;
mod transit;
mod turns;
mod upkeep;

use std::collections::BTreeMap;

use bytes::Bytes;
use sealbus_crypto::Entropy;
use sealbus_crypto::batch::Batch;
use sealbus_model::{FixedBytes, NodeId, StreamId, Time};

use sealbus_proto::relay::{CutoffJob, StreamRelay, WriteError, WriteJob};
use sealbus_proto::wire::data::RelayFrame;
use sealbus_proto::wire::management::{LinkReport, Report, ToAuthority};
use sealbus_proto::wire::snapshot::RelayAssignment;

use self::connection::Connection;
use self::repair::Repairer;
use self::transit::Mirrors;
use self::turns::Turns;
use self::upkeep::Upkeep;
use crate::adversary::Adversary;
use crate::agent::Agent;
use crate::authority::Authority;
use crate::disk::MemoryDisk;
use crate::network::{ConnectionId, Environment};

/// A node that runs the real relay for the world's one stream.
pub(crate) struct Relay {
    pub(crate) agent: Agent,
    stream: StreamId,
    pub(crate) disk: MemoryDisk,
    pub(crate) is_down: bool,
    /// The relay's attack. `None` while it is honest.
    pub(crate) adversary: Option<Adversary>,
    /// Every batch that a publisher ever sent it, for tests to try keys on.
    pub(crate) seen: Vec<Batch>,
    /// `None` after a crash, and until the relay has a snapshot.
    machine: Option<StreamRelay<MemoryDisk>>,
    /// The write that is under way, and when it completes.
    writing: Option<(Time, WriteJob<MemoryDisk>)>,
    repairer: Repairer,
    upkeep: Upkeep,
    /// The assignment that `machine` has. `None` if it has none.
    assignment: Option<RelayAssignment>,
    connections: BTreeMap<ConnectionId, Connection>,
    connections_made: ConnectionId,
    mirrors: Mirrors,
    turns: Turns,
    /// The time before which no write ends.
    disk_stalled_until: Time,
    /// Messages that are waiting to be sent to the authority.
    reports: Vec<ToAuthority>,
}

impl Relay {
    pub(crate) fn new(agent: Agent, stream: StreamId) -> Self {
        let (disk, is_down, adversary, seen, machine, writing, repairer, upkeep) = Default::default();
        let (connections, connections_made, mirrors, reports) = Default::default();
        Self {
            agent,
            stream,
            disk,
            is_down,
            adversary,
            seen,
            machine,
            writing,
            repairer,
            upkeep,
            assignment: None,
            connections,
            connections_made,
            mirrors,
            turns: Turns::default(),
            disk_stalled_until: Time::MIN,
            reports,
        }
    }

    pub(crate) fn id(&self) -> NodeId {
        self.agent.identity.id
    }

    pub(crate) fn crash(&mut self, authority: &mut Authority, env: &mut Environment) {
        (self.is_down, self.machine, self.writing, self.assignment) = (true, None, None, None);
        (self.connections, self.mirrors, self.reports, self.repairer, self.upkeep) = Default::default();
        self.turns = Turns::default();
        env.listeners.remove(&self.id());
        self.agent.disconnect(authority);
    }

    pub(crate) fn restart(&mut self, authority: &mut Authority, env: &Environment) {
        if std::mem::take(&mut self.is_down) {
            self.agent.restart(authority, env);
        }
    }

    /// Sends a batch to every subscriber, without asking whether it may be published.
    pub(crate) fn inject(&mut self, batch: &Bytes, env: &mut Environment) {
        let frame = RelayFrame::Batch { resume: 0, end: 0, batch: batch.clone() };
        self.connections.values().filter(|one| one.is_reading()).for_each(|one| one.socket.send_frame(&frame, env));
    }

    pub(crate) fn step(&mut self, authority: &mut Authority, env: &mut Environment) {
        if self.is_down {
            return;
        }
        let (id, neighbours) = (
            self.id(),
            self.agent.snapshot().iter().flat_map(|one| &one.config.neighbours).map(|one| one.id).collect::<Vec<_>>(),
        );
        let link = |neighbour| LinkReport {
            neighbour,
            is_down: !env.can_reach(id, neighbour),
            round_trip: None,
            bytes_sent: 0,
        };
        let (links, storage) = (Some(neighbours.into_iter().map(link).collect()), self.upkeep.storage.clone());
        let report = Report { links, storage, ..Report::default() };
        let update = self.agent.step(report, std::mem::take(&mut self.reports), authority, env);
        if update.is_some() || self.machine.is_none() {
            self.apply_snapshot(env);
        }
        let (now, Some(machine)) = (self.agent.now(env), &mut self.machine) else { return };
        self.upkeep.step(self.stream, machine, &self.disk, now);
        if let Some((_, job)) = self.writing.take_if(|(done_at, _)| *done_at <= env.now) {
            // Other errors come from a full disk, and the work is tried again.
            assert!(
                !matches!(machine.handle_written(job.run()), Err(WriteError::Sync(_))),
                "this disk's fsync does not fail"
            );
        }
        if let Some(mut job) = machine.poll_write(now) {
            job.append();
            self.writing = Some((env.soon().max(self.disk_stalled_until), job));
        }
        self.repairer.step(id, machine, now, env);
        for (intent, socket) in std::mem::take(env.listeners.entry(id).or_default()) {
            self.connections_made += 1;
            self.connections.insert(self.connections_made, Connection::new(intent, socket));
        }
        self.connections
            .extract_if(.., |_, one| one.is_closing || one.socket.is_closed(env))
            .for_each(|(_, mut one)| one.close(machine));
        self.turns.forget_all_but(|number| self.connections.contains_key(number));
        self.mirrors.fill(machine.blocks(), now, env);
        for (number, connection) in &mut self.connections {
            connection.serve_copies(machine, self.adversary.as_mut().map(|adversary| (adversary, *number)), now, env);
            if connection.held.is_some() && !self.turns.take(*number, env.now) {
                continue;
            }
            connection.held.take().iter().flatten().for_each(|frame| connection.socket.send_frame(frame, env));
            connection.read_limit = self.turns.read_limit(env.now);
            let seen_before = self.seen.len();
            let mut frames = connection.serve(id, machine, &mut self.mirrors, &mut self.seen, now, env);
            if let Some(adversary) = self.adversary.as_mut().filter(|_| !connection.socket.is_spared()) {
                frames = frames.into_iter().flat_map(|frame| adversary.tamper(*number, frame, env)).collect();
            }
            match self.turns.ask(*number, connection.socket.peer, &self.seen[seen_before..], &frames, env.now) {
                true => frames.iter().for_each(|frame| connection.socket.send_frame(frame, env)),
                false => connection.held = Some(frames),
            }
        }
    }

    fn apply_snapshot(&mut self, env: &mut Environment) {
        let (now, Some(snapshot)) = (self.agent.now(env), self.agent.usable_snapshot(env)) else { return };
        self.reports.push(ToAuthority::Listening { address: Some(format!("{}:1", self.agent.identity.name.local())) });
        if self.machine.is_none() {
            self.machine = StreamRelay::open(self.disk.clone(), FixedBytes(env.id()), self.stream).ok();
            self.machine.iter_mut().for_each(|machine| machine.note_set_back(self.agent.clock_set_back(env)));
        }
        let Some(machine) = &mut self.machine else { return };
        // As in a real relay, only a change or a request reaches the stream itself.
        match snapshot.config.carried.first() {
            Some(same) if self.assignment.as_ref() == Some(same) && same.cutoff_requests.is_empty() => {}
            Some(assignment) => {
                let erased_before = machine.latest_erasure();
                machine.update(assignment, snapshot);
                (machine.latest_erasure() != erased_before).then(|| self.mirrors.clear());
                self.reports.extend(machine.poll_cutoffs(now).into_iter().flat_map(CutoffJob::run));
                self.repairer.wake();
            }
            None => machine.withdraw(snapshot),
        }
        self.assignment = snapshot.config.carried.first().cloned();
        self.upkeep.renew(machine, snapshot);
    }
}
