//! One connection at a relay.

use std::time::Duration;

use sealbus_crypto::batch::Batch;
use sealbus_model::{NodeId, Time};
use sealbus_proto::relay::{Cursor, IngestError, Ingested, Ingress, StreamRelay};
use sealbus_proto::wire;
use sealbus_proto::wire::data::{Intent, RelayError, RelayFrame, Signal};
use sealbus_proto::wire::policy::OFFER_DELAY;

use super::transit::{Mirrors, Transit};
use crate::disk::MemoryDisk;
use crate::network::{Environment, Socket};

const IDLE_INTERVAL: Duration = Duration::from_secs(2);

/// A connection from a member, or from a relay downstream.
pub(super) struct Connection {
    pub(super) socket: Socket,
    role: Role,
    sent_at: Time,
}

/// The relay's state for one connection.
enum Role {
    Opening(Intent),
    Publisher(Publisher),
    Subscriber(Cursor),
    Transit(Transit),
    /// It has been refused, and stays open until the other end has read why.
    Refused,
}

/// The relay's state for one publisher.
struct Publisher {
    ingress: Ingress,
    /// A batch that the relay could not yet take.
    waiting: Option<Batch>,
    /// The policy version that it was last offered, and when it is to be offered a later one.
    offered: u64,
    offer_at: Option<Time>,
}

impl Connection {
    pub(super) fn new(intent: Intent, socket: Socket) -> Self {
        Self { socket, role: Role::Opening(intent), sent_at: Time::MIN }
    }

    pub(super) fn is_reading(&self) -> bool {
        matches!(self.role, Role::Subscriber(_) | Role::Transit(_))
    }

    pub(super) fn close(&mut self, machine: &mut StreamRelay<MemoryDisk>) {
        if let Role::Subscriber(cursor) = std::mem::replace(&mut self.role, Role::Refused) {
            machine.close_cursor(&cursor);
        }
    }

    /// Does the work of the relay `own` for this connection, and returns the frames to send.
    pub(super) fn serve(
        &mut self,
        own: NodeId,
        machine: &mut StreamRelay<MemoryDisk>,
        mirrors: &mut Mirrors,
        seen: &mut Vec<Batch>,
        now: Time,
        env: &mut Environment,
    ) -> Vec<RelayFrame> {
        let is_idle = env.now.since(self.sent_at) >= IDLE_INTERVAL;
        let served = match &mut self.role {
            Role::Opening(intent) => {
                let intent = intent.clone();
                self.accept(own, intent, machine, now)
            }
            Role::Publisher(publisher) => publisher.serve(&self.socket, machine, seen, now, env),
            _ if !self.socket.has_room() => Ok(Vec::new()),
            Role::Subscriber(cursor) => deliver(cursor, &self.socket, machine, is_idle, now, env),
            Role::Transit(transit) => transit.serve(&self.socket, machine, mirrors, is_idle, now, env),
            Role::Refused => Ok(Vec::new()),
        };
        let frames = served.unwrap_or_else(|refusal| {
            self.close(machine);
            vec![RelayFrame::Signal(Signal::Refused(refusal))]
        });
        self.sent_at = if frames.is_empty() { self.sent_at } else { env.now };
        frames
    }

    fn accept(
        &mut self,
        own: NodeId,
        intent: Intent,
        machine: &mut StreamRelay<MemoryDisk>,
        now: Time,
    ) -> Result<Vec<RelayFrame>, RelayError> {
        let (peer, frames);
        peer = self.socket.peer;
        (self.role, frames) = match intent {
            Intent::Subscribe(start) if start.upstream.is_empty() => {
                let (cursor, answer) = machine.accept_subscriber(peer, start, now)?;
                (Role::Subscriber(cursor), vec![RelayFrame::Signal(answer)])
            }
            Intent::Subscribe(start) => (Role::Transit(Transit::new(own, peer, start)), Vec::new()),
            _ => {
                let (ingress, offer) = (machine.accept_publisher(peer, now)?, machine.offer_for(peer, now)?);
                let publisher = Publisher { ingress, waiting: None, offered: offer.version, offer_at: None };
                (
                    Role::Publisher(publisher),
                    vec![RelayFrame::Signal(Signal::Publishing), RelayFrame::Policy(offer.into())],
                )
            }
        };
        Ok(frames)
    }
}

impl Publisher {
    fn serve(
        &mut self,
        socket: &Socket,
        machine: &mut StreamRelay<MemoryDisk>,
        seen: &mut Vec<Batch>,
        now: Time,
        env: &Environment,
    ) -> Result<Vec<RelayFrame>, RelayError> {
        let mut frames = Vec::new();
        if machine.policy() != self.offered && env.now >= *self.offer_at.get_or_insert(env.now + OFFER_DELAY) {
            (self.offered, self.offer_at) = (machine.policy(), None);
            frames.push(RelayFrame::Policy(machine.offer_for(socket.peer, now)?.into()));
        }
        while let Some(batch) = self
            .waiting
            .take()
            .or_else(|| Batch::decode(socket.receive(env.now)?).ok().inspect(|batch| seen.push(batch.clone())))
        {
            match machine.ingest(&mut self.ingress, batch, now) {
                Ok(Ingested::Taken) => continue,
                Ok(Ingested::NoRoom(batch) | Ingested::TooSoon(batch, _)) => self.waiting = Some(*batch),
                Err(IngestError::Refused(refusal)) => return Err(refusal),
                Err(IngestError::Disk(_) | IngestError::Superseded) => return Err(RelayError::Storage),
            }
            break;
        }
        let acknowledged = self.ingress.poll_acknowledgement(machine.secured());
        frames.extend(acknowledged.map(|batch| RelayFrame::Signal(Signal::Acknowledged { batch })));
        Ok(frames)
    }
}

/// The next frames from the relay's own log.
fn deliver(
    cursor: &mut Cursor,
    socket: &Socket,
    machine: &mut StreamRelay<MemoryDisk>,
    is_idle: bool,
    now: Time,
    env: &Environment,
) -> Result<Vec<RelayFrame>, RelayError> {
    if let Some(demand) = socket.receive(env.now) {
        return Ok(vec![RelayFrame::Signal(cursor.renew(wire::decode(&demand).expect("a demand"))?)]);
    }
    match machine.poll_read(cursor, now)? {
        Some(reading) => cursor.advance(reading),
        None => Ok(Vec::from_iter(is_idle.then(|| RelayFrame::Signal(machine.idle_signal(cursor))))),
    }
}
