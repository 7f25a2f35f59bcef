//! The relay, and members' connections to it.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use sealbus_crypto::Entropy;
use sealbus_crypto::batch::Batch;
use sealbus_model::{FixedBytes, NodeId, Time};
use sealbus_proto::log::SyncJob;
use sealbus_proto::relay::{Cursor, CutoffJob, Ingested, Ingress, StreamRelay};
use sealbus_proto::wire::data::{RelayFrame, Signal, SubscribeRequest};
use sealbus_proto::wire::management::{Report, ToAuthority};

use crate::adversary::Adversary;
use crate::authority::{Agent, Authority};
use crate::disk::MemoryDisk;
use crate::network::{ConnectionId, Environment, Pipe};

/// The stream's real relay, with a disk in memory and simulated connections.
pub(crate) struct Relay {
    pub(crate) agent: Agent,
    pub(crate) disk: MemoryDisk,
    pub(crate) is_down: bool,
    /// The relay's attack. `None` while it is honest.
    pub(crate) adversary: Option<Adversary>,
    /// Every batch that it was ever sent, for tests to try keys on.
    pub(crate) seen: Vec<Batch>,
    /// `None` after a crash, and until the relay is assigned the stream.
    machine: Option<StreamRelay<MemoryDisk>>,
    /// The fsync that is under way, and when it completes.
    syncing: Option<(Time, SyncJob<MemoryDisk>)>,
    connections: BTreeMap<ConnectionId, RelayConnection>,
    connections_made: ConnectionId,
    /// Messages that are waiting to be sent to the authority.
    reports: Vec<ToAuthority>,
}

/// A member's connection to the relay.
pub(crate) struct RelayConnection {
    pub(crate) up: Pipe,
    down: Pipe,
    role: ConnectionRole,
    /// Whether a hostile relay leaves it alone.
    pub(crate) is_spared: bool,
}

/// The relay's state for one connection. A publisher's `offered` is a batch that the relay could not yet take.
enum ConnectionRole {
    Publisher { ingress: Ingress, offered: Option<Batch> },
    Subscriber { cursor: Cursor, sent_at: Time },
}

impl Relay {
    pub(crate) fn new(agent: Agent) -> Self {
        let (disk, seen, connections, reports) = Default::default();
        Self {
            agent,
            disk,
            is_down: false,
            adversary: None,
            seen,
            machine: None,
            syncing: None,
            connections,
            connections_made: 0,
            reports,
        }
    }

    pub(crate) fn crash(&mut self, authority: &mut Authority) {
        (self.is_down, self.machine, self.syncing) = (true, None, None);
        self.connections.clear();
        self.agent.disconnect(authority);
    }

    /// Opens a subscriber's connection, or a publisher's if `start` is `None`. Returns `None` if the relay is down or
    /// refuses.
    pub(crate) fn connect(
        &mut self,
        member: NodeId,
        start: Option<SubscribeRequest>,
        env: &mut Environment,
    ) -> Option<ConnectionId> {
        let machine = self.machine.as_mut()?;
        let (role, answer) = match start {
            None => (
                ConnectionRole::Publisher { ingress: machine.accept_publisher(member, env.now).ok()?, offered: None },
                Signal::Publishing,
            ),
            Some(start) => {
                let (cursor, answer) = machine.accept_subscriber(member, start, env.now).ok()?;
                (ConnectionRole::Subscriber { cursor, sent_at: env.now }, answer)
            }
        };
        let mut connection = RelayConnection { up: Pipe::default(), down: Pipe::default(), role, is_spared: false };
        connection.send(&RelayFrame::Signal(answer), env);
        self.connections_made += 1;
        self.connections.insert(self.connections_made, connection);
        Some(self.connections_made)
    }

    pub(crate) fn connection(&mut self, id: Option<ConnectionId>) -> Option<&mut RelayConnection> {
        self.connections.get_mut(&id?)
    }

    pub(crate) fn close(&mut self, id: Option<ConnectionId>) {
        let closed = id.and_then(|id| self.connections.remove(&id));
        if let (Some(RelayConnection { role: ConnectionRole::Subscriber { cursor, .. }, .. }), Some(machine)) =
            (closed, &mut self.machine)
        {
            machine.close_cursor(&cursor);
        }
    }

    /// Sends a batch to every subscriber, without asking whether it may be published.
    pub(crate) fn inject(&mut self, batch: &Bytes, env: &mut Environment) {
        let subscribers = self
            .connections
            .values_mut()
            .filter(|connection| matches!(connection.role, ConnectionRole::Subscriber { .. }));
        subscribers.for_each(|connection| {
            connection.send(&RelayFrame::Batch { resume: 0, end: 0, batch: batch.clone() }, env)
        });
    }

    pub(crate) fn step(&mut self, authority: &mut Authority, env: &mut Environment) {
        if self.is_down {
            return;
        }
        let update = self.agent.step(
            Report { links: Some(Vec::new()), ..Report::default() },
            std::mem::take(&mut self.reports),
            authority,
            env,
        );
        if update.is_some() || self.machine.is_none() {
            self.apply_snapshot(env);
        }
        let Some(machine) = &mut self.machine else { return };
        // Errors here come from a full disk, and are retried on the next tick.
        let _ = machine.handle_tick(env.now);
        if let Some((_, job)) = self.syncing.take_if(|(done_at, _)| *done_at <= env.now) {
            machine.handle_synced(job.run().expect("this disk's fsync does not fail"));
        }
        if self.syncing.is_none() {
            self.syncing = machine.poll_sync().map(|job| (env.soon(), job));
        }
        let mut refused = Vec::new();
        for (id, connection) in &mut self.connections {
            let Some(mut frames) = connection.serve(machine, &mut self.seen, env) else {
                refused.push(*id);
                continue;
            };
            if let (Some(adversary), ConnectionRole::Subscriber { .. }, false) =
                (&mut self.adversary, &connection.role, connection.is_spared)
            {
                frames = frames.into_iter().flat_map(|frame| adversary.tamper(*id, frame, env)).collect();
            }
            frames.iter().for_each(|frame| connection.send(frame, env));
        }
        refused.into_iter().for_each(|id| self.close(Some(id)));
    }

    fn apply_snapshot(&mut self, env: &mut Environment) {
        let Some(snapshot) = self.agent.snapshot() else { return };
        self.reports.push(ToAuthority::Listening { address: Some("relay:1".into()) });
        let Some(assignment) = snapshot.config.carried.first() else { return };
        if self.machine.is_none() {
            self.machine =
                StreamRelay::open(self.disk.clone(), FixedBytes(env.id()), assignment, snapshot.issued_at).ok();
        }
        if let Some(machine) = &mut self.machine {
            self.reports.extend(
                machine
                    .update(assignment, snapshot.issued_at)
                    .and_then(|()| {
                        machine.poll_cutoffs().into_iter().map(CutoffJob::run).collect::<Result<Vec<_>, _>>()
                    })
                    .unwrap_or_default(),
            );
        }
    }
}

impl RelayConnection {
    pub(crate) fn receive(&mut self, now: Time) -> Option<RelayFrame> {
        self.down
            .receive(now)
            .map(|frame| RelayFrame::decode(frame).expect("frames are well formed, whatever is in them"))
    }

    fn send(&mut self, frame: &RelayFrame, env: &mut Environment) {
        let (head, batch) = frame.encode();
        self.down.send(Bytes::from([&head, batch].concat()), env);
    }

    /// Does the relay's work for this connection. Returns the frames to send, or `None` if the member is refused.
    fn serve(
        &mut self,
        machine: &mut StreamRelay<MemoryDisk>,
        seen: &mut Vec<Batch>,
        env: &mut Environment,
    ) -> Option<Vec<RelayFrame>> {
        match &mut self.role {
            ConnectionRole::Publisher { ingress, offered } => {
                while let Some(batch) = offered.take().or_else(|| Batch::decode(self.up.receive(env.now)?).ok()) {
                    seen.push(batch.clone());
                    if let Ingested::NoRoom(batch) | Ingested::TooSoon(batch, _) =
                        machine.ingest(ingress, batch, env.now).ok()?
                    {
                        *offered = Some(*batch);
                        break;
                    }
                }
                let acknowledged = ingress.poll_acknowledgement(machine.secured());
                Some(acknowledged.map(|batch| RelayFrame::Signal(Signal::Acknowledged { batch })).into_iter().collect())
            }
            ConnectionRole::Subscriber { .. } if !self.down.has_room() => Some(Vec::new()),
            ConnectionRole::Subscriber { cursor, sent_at } => {
                let frames = match machine.poll_read(cursor, env.now).ok()? {
                    Some(reading) => cursor.advance(reading).ok()?,
                    None if env.now.since(*sent_at) >= Duration::from_secs(2) => {
                        vec![RelayFrame::Signal(machine.idle_signal(cursor))]
                    }
                    None => Vec::new(),
                };
                *sent_at = if frames.is_empty() { *sent_at } else { env.now };
                Some(frames)
            }
        }
    }
}
