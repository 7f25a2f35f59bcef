//! A member's run, and its connections to relays.

use std::collections::BTreeMap;
use std::sync::Arc;

use sealbus_crypto::Entropy;
use sealbus_model::{Event, NodeId, StreamId, Time};
use sealbus_proto::publish::{PublishError, PublisherKeys, PublisherRun, SigningContext};
use sealbus_proto::wire::data::{Intent, PolicyOffer, RelayFrame, Signal};
use sealbus_proto::wire::management::{RunStage, ToAuthority};
use sealbus_proto::wire::snapshot::{Path, Snapshot};

use crate::agent::Agent;
use crate::network::{Environment, Socket};
use crate::run_record::RunRecord;

/// More than any test leaves unacknowledged.
const WINDOW_BYTES: usize = 64 << 20;

/// A run that has begun.
pub(super) struct Publisher {
    pub(super) machine: PublisherRun,
    pub(super) is_ending: bool,
    stream: StreamId,
    keys: SigningContext,
    /// The snapshot that the machine was last given.
    snapshot: Arc<Snapshot>,
    connections: BTreeMap<NodeId, Connection>,
    /// The stage that the home's ledger has.
    recorded: RunStage,
    /// The latest policy version that a relay has offered it.
    offered: u64,
}

/// The run's connection to one relay.
#[derive(Default)]
struct Connection {
    socket: Option<Socket>,
    has_offer: bool,
    retry_at: Option<Time>,
}

impl Publisher {
    pub(super) fn begin(
        agent: &Agent,
        stream: StreamId,
        snapshot: &Arc<Snapshot>,
        env: &mut Environment,
    ) -> Result<Self, PublishError> {
        let (keys, run) = (
            SigningContext::new(PublisherKeys::new(&agent.identity, snapshot, stream), None),
            agent.identity.signer_id().run_id(env.id()),
        );
        let known = (&**snapshot, agent.home.heard.clone());
        let mut machine = PublisherRun::begin(agent.identity.id, keys.clone(), run, stream, known, agent.now(env))?;
        machine.set_window_bytes(WINDOW_BYTES);
        let (snapshot, connections) = (snapshot.clone(), BTreeMap::new());
        Ok(Self {
            machine,
            is_ending: false,
            stream,
            keys,
            snapshot,
            connections,
            recorded: RunStage::Starting,
            offered: 0,
        })
    }

    pub(super) fn is_connected(&self) -> bool {
        self.connections.values().any(|connection| connection.has_offer)
    }

    pub(super) fn is_finished(&self) -> bool {
        self.recorded.is_finished()
    }

    pub(super) fn publish(&mut self, event: &Event, record: &mut RunRecord, now: Time) -> Result<bool, PublishError> {
        self.machine.check(now).map_err(PublishError::Expired)?;
        self.is_ending |= self.machine.is_table_full();
        if self.recorded == RunStage::Starting || self.is_ending || !self.machine.is_ready(now) {
            return Ok(false);
        }
        let event = event.clone().with_time(event.time().unwrap_or(now));
        self.machine.publish(event.clone(), now)?;
        record.note_accepted(event, self.machine.report().policy, self.offered);
        Ok(true)
    }

    pub(super) fn update(&mut self, agent: &Agent, snapshot: &Arc<Snapshot>, env: &Environment) {
        self.keys.set_keys(PublisherKeys::new(&agent.identity, snapshot, self.stream));
        self.machine.update(snapshot, agent.now(env));
        self.snapshot = snapshot.clone();
    }

    pub(super) fn drop_connections(&mut self) {
        self.connections.values_mut().for_each(|connection| connection.socket = None);
    }

    /// Does what the client library's tasks would. Returns any messages for the authority.
    pub(super) fn step(
        &mut self,
        agent: &mut Agent,
        record: &mut RunRecord,
        env: &mut Environment,
    ) -> Vec<ToAuthority> {
        let (now, snapshot, mut messages) = (agent.now(env), self.snapshot.clone(), Vec::new());
        let paths =
            snapshot.stream(self.stream).filter(|_| !self.is_finished()).into_iter().flat_map(|access| &access.paths);
        let mut earlier = std::mem::take(&mut self.connections);
        for relay in paths.map(Path::relay) {
            let mut connection = earlier.remove(&relay).unwrap_or_default();
            if connection.retry_at.is_none_or(|at| at <= env.now)
                && self.receive(relay, &mut connection, agent, &mut messages, env).is_none()
            {
                self.machine.handle_disconnected(relay, now);
                connection = Connection { retry_at: Some(env.after_pause()), ..Connection::default() };
            }
            self.connections.insert(relay, connection);
        }
        self.machine.handle_waiting(now);
        if self.machine.may_start(now) {
            self.machine.start(&mut agent.home.ledger, now);
        }
        if std::mem::replace(&mut self.recorded, self.machine.stage()) != self.recorded {
            self.machine.record(&mut agent.home.ledger);
        }
        record.acknowledged = self.machine.acknowledged_events() as usize;
        if self.is_ending && self.recorded != RunStage::Starting && self.machine.may_end(now) {
            self.machine.end(now);
        }
        for (relay, connection) in &self.connections {
            let Some(socket) = connection.socket.as_ref().filter(|_| connection.has_offer) else { continue };
            while let Some(batch) = self.machine.poll_send(*relay, now) {
                record.note_sent(&batch);
                socket.send(batch, env);
            }
        }
        messages
    }

    /// Connects if need be, and takes what the relay has sent. `None` if the connection has failed.
    fn receive(
        &mut self,
        relay: NodeId,
        connection: &mut Connection,
        agent: &mut Agent,
        messages: &mut Vec<ToAuthority>,
        env: &mut Environment,
    ) -> Option<()> {
        if connection.socket.is_none() {
            (connection.socket, connection.has_offer) = (env.dial(agent.identity.id, relay, Intent::Publish), false);
        }
        let (socket, now) = (connection.socket.as_ref().filter(|socket| !socket.is_closed(env))?, agent.now(env));
        while let Some(frame) = socket.receive_frame(env.now) {
            match frame {
                RelayFrame::Signal(Signal::Acknowledged { batch }) => {
                    self.machine.handle_acknowledgement(relay, batch, now)
                }
                RelayFrame::Signal(Signal::LacksTable) => self.machine.handle_table_wanted(),
                RelayFrame::Signal(Signal::Refused(_)) => return None,
                RelayFrame::Policy(offer) => {
                    messages.extend(self.handle_offer(relay, *offer, agent, now)?);
                    (!std::mem::replace(&mut connection.has_offer, true)).then(|| self.machine.handle_connected(relay));
                }
                _ => {}
            }
        }
        Some(())
    }

    /// Takes an offer, and returns the message that shows its head. `None` if the relay must not be used.
    fn handle_offer(
        &mut self,
        relay: NodeId,
        offer: PolicyOffer,
        agent: &mut Agent,
        now: Time,
    ) -> Option<Option<ToAuthority>> {
        let version = offer.version;
        let later = self.machine.handle_offer(relay, offer, &self.snapshot, now).ok()?;
        self.offered = self.offered.max(version);
        Some(
            later
                .and_then(|policy| agent.home.heard.insert(policy).head.clone())
                .map(|head| ToAuthority::Head(Some(head))),
        )
    }
}
