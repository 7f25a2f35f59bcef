//! One connection at a relay.

use std::time::Duration;

use bytes::Bytes;
use sealbus_crypto::batch::Batch;
use sealbus_model::{NodeId, RunId, Time};
use sealbus_proto::relay::{CopyJob, Cursor, IngestError, Ingested, Ingress, StreamRelay};
use sealbus_proto::wire;
use sealbus_proto::wire::copy::CopyFrame;
use sealbus_proto::wire::data::{Intent, RelayError, RelayFrame, Signal};
use sealbus_proto::wire::policy::OFFER_DELAY;

use super::transit::{Mirrors, Transit};
use crate::adversary::Adversary;
use crate::disk::MemoryDisk;
use crate::network::{ConnectionId, Environment, Socket};

const IDLE_INTERVAL: Duration = Duration::from_secs(2);

/// A connection from a member, or from a relay downstream.
pub(super) struct Connection {
    pub(super) socket: Socket,
    role: Role,
    sent_at: Time,
    /// Whether the relay is to close it.
    pub(super) is_closing: bool,
    /// After how many bytes of a publisher's the relay stops reading for one step.
    pub(super) read_limit: usize,
    /// The frames that are sent when its turn has come. It is not served meanwhile.
    pub(super) held: Option<Vec<RelayFrame>>,
}

/// The relay's state for one connection.
enum Role {
    Opening(Intent),
    Publisher(Publisher),
    Subscriber(Cursor),
    Transit(Transit),
    /// A publisher that asks about a run, with the round in which it did, and then with the answer and its offset.
    Asking(RunId, u64),
    Showing(Vec<Bytes>, u64),
    /// A relay that copies from this one, with the answer that is under way.
    Copier(Option<CopyJob<MemoryDisk>>),
    /// It has been refused or answered, and stays open until the other end has read that.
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
        Self {
            socket,
            role: Role::Opening(intent),
            sent_at: Time::MIN,
            is_closing: false,
            read_limit: usize::MAX,
            held: None,
        }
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
            Role::Publisher(publisher) => publisher.serve(&self.socket, self.read_limit, machine, seen, now, env),
            _ if !self.socket.has_room() => Ok(Vec::new()),
            Role::Subscriber(cursor) => deliver(cursor, &self.socket, machine, is_idle, now, env),
            Role::Transit(transit) => transit.serve(&self.socket, machine, mirrors, is_idle, now, env),
            &mut Role::Asking(run, round) if machine.may_show_run(round) => {
                let (evidence, offset) = machine.show_run(self.socket.peer, run);
                self.role = Role::Showing(evidence, offset);
                Ok(Vec::new())
            }
            Role::Showing(evidence, offset) if machine.secured() >= *offset => {
                let batches = evidence.drain(..).map(|batch| RelayFrame::Batch { resume: 0, end: 0, batch });
                let frames = batches.chain([RelayFrame::Signal(Signal::CaughtUp)]).collect();
                self.role = Role::Refused;
                Ok(frames)
            }
            Role::Asking(..) | Role::Showing(..) | Role::Copier(_) | Role::Refused => Ok(Vec::new()),
        };
        let frames = served.unwrap_or_else(|refusal| {
            self.close(machine);
            vec![RelayFrame::Signal(Signal::Refused(refusal))]
        });
        self.sent_at = if frames.is_empty() { self.sent_at } else { env.now };
        frames
    }

    /// Answers a copying relay, with a few frames at a time. An adversary tampers with the batches.
    pub(super) fn serve_copies(
        &mut self,
        machine: &mut StreamRelay<MemoryDisk>,
        mut adversary: Option<(&mut Adversary, ConnectionId)>,
        now: Time,
        env: &mut Environment,
    ) {
        let Role::Copier(answer) = &mut self.role else { return };
        if let Some(request) = answer.is_none().then(|| self.socket.receive(env.now)).flatten() {
            *answer = machine.serve_copy(self.socket.peer, &wire::decode(&request).expect("a request"), now).ok();
            self.is_closing = answer.is_none();
        }
        let Some(job) = answer.as_mut().filter(|_| self.socket.has_room()) else { return };
        let Some(frames) = job.next_frames().expect("this disk can be read") else {
            machine.finish_copy(job, now);
            return *answer = None;
        };
        for frame in frames {
            let sent = match (frame, &mut adversary) {
                (CopyFrame::Batch { stored_at, batch }, Some((adversary, number))) => {
                    let tampered = adversary.tamper(*number, RelayFrame::Batch { resume: 0, end: 0, batch }, env);
                    let copy = |frame| {
                        if let RelayFrame::Batch { batch, .. } = frame {
                            Some(CopyFrame::Batch { stored_at, batch })
                        } else {
                            None
                        }
                    };
                    tampered.into_iter().filter_map(copy).collect()
                }
                (frame, _) => vec![frame],
            };
            sent.iter()
                .map(CopyFrame::encode)
                .for_each(|(head, body)| self.socket.send([&head, &body[..]].concat(), env));
        }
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
            Intent::ShowRun(run) => {
                (machine.check_publisher(peer, now).map(|()| Role::Asking(run, machine.round()))?, Vec::new())
            }
            Intent::Copy => (Role::Copier(None), Vec::new()),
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
        read_limit: usize,
        machine: &mut StreamRelay<MemoryDisk>,
        seen: &mut Vec<Batch>,
        now: Time,
        env: &Environment,
    ) -> Result<Vec<RelayFrame>, RelayError> {
        let mut frames = Vec::new();
        let policy = machine.policy_for(socket.peer);
        if policy != self.offered && env.now >= *self.offer_at.get_or_insert(env.now + OFFER_DELAY) {
            (self.offered, self.offer_at) = (policy, None);
            frames.push(RelayFrame::Policy(machine.offer_for(socket.peer, now)?.into()));
        }
        let mut taken = 0;
        while let Some(batch) = self
            .waiting
            .take()
            .or_else(|| Batch::decode(socket.receive(env.now)?).ok().inspect(|batch| seen.push(batch.clone())))
        {
            taken += batch.encoded().len();
            match machine.ingest(&mut self.ingress, batch, now) {
                Ok(Ingested::Taken) if taken < read_limit => continue,
                Ok(Ingested::Taken) => {}
                Ok(Ingested::NoRoom(batch) | Ingested::TooSoon(batch, _)) => self.waiting = Some(*batch),
                Err(IngestError::Refused(refusal)) => return Err(refusal),
                Err(IngestError::Superseded) => return Err(RelayError::Storage),
            }
            break;
        }
        frames.extend(self.ingress.poll_lacks_table().then_some(RelayFrame::Signal(Signal::LacksTable)));
        let acknowledged = machine.poll_acknowledgement(&mut self.ingress)?;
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
