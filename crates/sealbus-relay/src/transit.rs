//! Serving a stream that comes from a neighbour: live from a shared mirror, and anything older from upstream.

use std::hash::BuildHasher;
use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use sealbus_model::{NodeId, Time};
use sealbus_net::OwnedTask;
use sealbus_net::data::{self, IDLE_SIGNAL_INTERVAL, Reader, Writer};
use sealbus_net::socket::{HANDSHAKE_TIMEOUT, within};
use sealbus_proto::relay::{Forwarding, ForwardingStep, Mirror, Requester};
use sealbus_proto::wire;
use sealbus_proto::wire::data::{Intent, RelayError, RelayFrame, Request, Signal, SubscribeRequest};
use sealbus_proto::wire::demand::Demand;
use tokio::time::Instant;

use super::carried::CarriedStream;
use super::connection::{Connection, ConnectionError};
use super::mirror::{MirrorFollower, MirrorHandle, SharedMirror};
use super::service::Service;
use super::shaper::Priority;
use super::trust::while_trusted;

/// The pause between two replays, in which the origin's disk catches up with what it has sent.
const REPLAY_PAUSE: Duration = Duration::from_millis(10);

/// The state of one downstream connection to a stream that comes from upstream.
struct Forwarder<'a> {
    connection: &'a mut Connection,
    service: &'a Arc<Service>,
    stream: &'a Arc<CarriedStream>,
    requester: Requester,
    machine: Forwarding,
}

impl Service {
    /// Serves a subscription whose origin is upstream of this relay.
    pub(super) async fn forward(
        self: &Arc<Self>,
        connection: &mut Connection,
        stream: &Arc<CarriedStream>,
        start: SubscribeRequest,
    ) -> Result<(), ConnectionError> {
        let requester = Requester::new(connection.peer, &start);
        let (follows, upstream) = (start.follow, start.upstream.clone());
        let mut forwarder = Forwarder { connection, service: self, stream, requester, machine: Forwarding::new(start) };
        forwarder.check()?;
        if follows { forwarder.follow(&upstream).await } else { forwarder.replay().await }
    }

    /// Joins the mirror that `upstream` feeds, and starts one if there is none.
    fn mirror(
        self: &Arc<Self>,
        stream: &Arc<CarriedStream>,
        upstream: &[NodeId],
        demand: &Arc<Demand>,
    ) -> MirrorFollower {
        let mut mirrors = stream.mirrors.lock();
        mirrors.retain(|_, mirror| mirror.upgrade().is_some_and(|mirror| mirror.shared.failure.get().is_none()));
        let mirror = mirrors.get(upstream).and_then(Weak::upgrade).unwrap_or_else(|| {
            let (failure, updates, wanted) = Default::default();
            let shared = Arc::new(SharedMirror {
                machine: Mutex::new(Mirror::new(Demand::clone(demand))),
                failure,
                updates,
                wanted,
            });
            let start = SubscribeRequest {
                follow: true,
                upstream: upstream.to_vec(),
                demand: Some(Demand::clone(demand)),
                ..SubscribeRequest::since(Time::MAX)
            };
            Arc::new(MirrorHandle {
                _task: OwnedTask::spawn(self.clone().fill(shared.clone(), stream.clone(), start)),
                shared,
            })
        });
        mirrors.insert(upstream.to_vec(), Arc::downgrade(&mirror));
        let id = mirror.shared.machine.lock().add_follower(demand.clone());
        mirror.shared.wanted.notify_one();
        MirrorFollower { mirror, id }
    }

    /// Fetches live batches from upstream into a mirror, until that fails.
    async fn fill(self: Arc<Self>, shared: Arc<SharedMirror>, stream: Arc<CarriedStream>, start: SubscribeRequest) {
        let Some(neighbour) = start.upstream.last().copied() else { return };
        let fetch = async {
            let (answer, mut reader, mut writer) = self.ask_upstream(&stream, start).await?;
            let mut frame = Some(RelayFrame::Signal(answer));
            loop {
                let (demand, has_room) = {
                    let mut machine = shared.machine.lock();
                    if let Some(frame) = frame.take() {
                        machine.handle(frame, self.agent.clock().now())?;
                        shared.updates.send_replace(());
                    }
                    (machine.poll_demand(), machine.make_room(stream.blocks()))
                };
                if let Some(demand) = demand {
                    within(HANDSHAKE_TIMEOUT, writer.send(&wire::encode(&demand))).await?;
                }
                tokio::select! {
                    biased;
                    next = data::receive(&mut reader), if has_room => frame = Some(next?),
                    () = shared.wanted.notified() => {}
                }
            }
        };
        let ended: Option<Result<(), ConnectionError>> = while_trusted(self.trust.subscribe(), neighbour, fetch).await;
        let _ = shared.failure.set(self.broken(&stream, ended.and_then(Result::err)));
        shared.updates.send_replace(());
    }

    /// Passes a request on to the next relay upstream. `start` is as it was asked of this one.
    async fn ask_upstream(
        &self,
        stream: &CarriedStream,
        mut start: SubscribeRequest,
    ) -> io::Result<(Signal, Reader, Writer)> {
        let neighbour = start.upstream.pop().ok_or(io::ErrorKind::InvalidInput)?;
        self.ask(neighbour, &Request::Stream { stream: stream.id, intent: Intent::Subscribe(start) }).await
    }

    /// The error to send downstream when fetching has failed. What upstream says of rights is about this relay, and
    /// must not reach a member as if it were about that member.
    fn broken(&self, stream: &CarriedStream, cause: Option<ConnectionError>) -> RelayError {
        cause.iter().for_each(|cause| tracing::debug!("cannot fetch {}: {cause}", stream.name()));
        match cause {
            Some(ConnectionError::Refused(refusal @ (RelayError::Broken { .. } | RelayError::Repaired))) => refusal,
            _ => RelayError::Broken { at: self.agent.identity().id },
        }
    }
}

impl Forwarder<'_> {
    async fn follow(&mut self, upstream: &[NodeId]) -> Result<(), ConnectionError> {
        let mut demand = self.requester.demand().clone();
        let follower = self.service.mirror(self.stream, upstream, &demand);
        let shared = &follower.mirror.shared;
        let (mut updates, mut rights) = (shared.updates.subscribe(), self.stream.rights.subscribe());
        let (mut renewal, mut idle) = (None, std::pin::pin!(tokio::time::sleep(IDLE_SIGNAL_INTERVAL)));
        let mut sent_at = Instant::now();
        loop {
            updates.mark_unchanged();
            if let Some(wanted) = renewal.take() {
                self.requester.renew(wanted)?;
                self.connection.signal(self.machine.adjusted_signal()).await?;
            }
            self.check()?;
            if !Arc::ptr_eq(&demand, self.requester.demand()) {
                demand = self.requester.demand().clone();
                shared.machine.lock().set_demand(follower.id, demand.clone());
                shared.wanted.notify_one();
            }
            let frames = match self.step(&follower) {
                ForwardingStep::Send(signals, batches) => self.machine.frames(signals, &batches, &demand),
                ForwardingStep::Replay => {
                    if self.machine.is_answered() {
                        tokio::time::sleep(REPLAY_PAUSE).await;
                    }
                    shared.failure.get().map_or(Ok(()), |refusal| Err(*refusal))?;
                    self.replay().await?;
                    renewal = self.connection.poll_demand()?;
                    continue;
                }
                ForwardingStep::Wait => {
                    shared.failure.get().map_or(Ok(()), |refusal| Err(*refusal))?;
                    tokio::select! {
                        biased;
                        _ = updates.changed() => continue,
                        _ = rights.changed() => continue,
                        wanted = self.connection.next_demand() => {
                            renewal = Some(wanted?);
                            continue;
                        }
                        () = &mut idle => idle.as_mut().reset(Instant::now() + IDLE_SIGNAL_INTERVAL / 4),
                    }
                    Vec::new()
                }
            };
            if !frames.is_empty() {
                let priority = if self.requester.is_reserved() { Priority::Reserved } else { Priority::Live };
                self.connection.send(&frames, priority).await?;
                sent_at = Instant::now();
            } else if let Some(idle) = self.machine.idle_signal().filter(|_| sent_at.elapsed() >= IDLE_SIGNAL_INTERVAL)
            {
                self.connection.signal(idle).await?;
                sent_at = Instant::now();
            }
            renewal = self.connection.poll_demand()?;
            tokio::task::coop::consume_budget().await;
        }
    }

    fn step(&mut self, follower: &MirrorFollower) -> ForwardingStep {
        let shared = &follower.mirror.shared;
        let mut mirror = shared.machine.lock();
        let step = self.machine.step(&mut mirror, follower.id);
        if mirror.is_full() {
            shared.wanted.notify_one();
        }
        step
    }

    /// Passes on all that the origin has after the bookmark.
    async fn replay(&mut self) -> Result<(), ConnectionError> {
        let label = self.service.labels.hash_one((self.connection.peer, self.connection.label));
        let start = SubscribeRequest { label: Some(label), ..self.machine.replay_request(self.requester.demand()) };
        let broken = |cause: ConnectionError| self.service.broken(self.stream, Some(cause));
        let (answer, mut reader, _writer) =
            self.service.ask_upstream(self.stream, start).await.map_err(|error| broken(error.into()))?;
        let mut frame = RelayFrame::Signal(answer);
        loop {
            self.check()?;
            let is_last = frame == RelayFrame::Signal(Signal::CaughtUp);
            if self.machine.handle_replayed(&frame).map_err(|refusal| broken(refusal.into()))? {
                self.connection.send(&[frame], Priority::Replay).await?;
            }
            if is_last {
                return Ok(());
            }
            frame = data::receive(&mut reader).await.map_err(|error| broken(error.into()))?;
        }
    }

    fn check(&mut self) -> Result<(), RelayError> {
        self.stream.machine.lock().check_requester(&mut self.requester, self.connection.now())
    }
}
