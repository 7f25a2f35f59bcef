//! Serving the stream from upstream: live from a mirror, and anything older by a replay.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use sealbus_model::{NodeId, Time};
use sealbus_proto::relay::{Forwarding, ForwardingStep, Mirror, Requester, StreamRelay};
use sealbus_proto::wire;
use sealbus_proto::wire::data::{Intent, RelayError, RelayFrame, Signal, SubscribeRequest};
use sealbus_proto::wire::demand::Demand;

use crate::disk::MemoryDisk;
use crate::network::{Environment, Socket};

/// A relay's mirrors, each under the chain of relays that feeds it.
#[derive(Default)]
pub(super) struct Mirrors(BTreeMap<Vec<NodeId>, Rc<RefCell<FedMirror>>>);

/// A mirror with its connection upstream, which is `None` once it has failed.
struct FedMirror {
    machine: Mirror,
    upstream: Option<Socket>,
}

/// The state of one downstream connection.
pub(super) struct Transit {
    own: NodeId,
    start: SubscribeRequest,
    requester: Requester,
    machine: Forwarding,
    follower: Option<Follower>,
    /// The connection of the replay that is under way.
    replay: Option<Socket>,
    is_finished: bool,
}

/// A place among a mirror's followers, with the demand that the mirror was last given.
struct Follower {
    mirror: Rc<RefCell<FedMirror>>,
    id: u64,
    demand: Arc<Demand>,
}

impl Mirrors {
    pub(super) fn clear(&mut self) {
        self.0.values().for_each(|mirror| mirror.borrow_mut().machine.clear());
    }

    /// Takes what has come from upstream, and drops the mirrors that have failed or have no follower.
    pub(super) fn fill(&mut self, blocks: bool, now: Time, env: &mut Environment) {
        self.0.retain(|_, mirror| {
            let FedMirror { machine, upstream } = &mut *mirror.borrow_mut();
            upstream.take_if(|socket| {
                machine.poll_demand().into_iter().for_each(|demand| socket.send(wire::encode(&demand), env));
                while let Some(frame) = machine.make_room(blocks).then(|| socket.receive_frame(env.now)).flatten() {
                    if machine.handle(frame, now).is_err() {
                        return true;
                    }
                }
                socket.is_closed(env)
            });
            upstream.is_some() && Rc::strong_count(mirror) > 1
        });
    }

    fn follow(&mut self, own: NodeId, upstream: &[NodeId], demand: &Arc<Demand>, env: &mut Environment) -> Follower {
        let mirror = self.0.entry(upstream.to_vec()).or_insert_with(|| {
            let (upstream, wanted) = (upstream.to_vec(), Demand::clone(demand));
            let start = SubscribeRequest {
                follow: true,
                upstream,
                demand: Some(wanted.clone()),
                ..SubscribeRequest::since(Time::MAX)
            };
            Rc::new(RefCell::new(FedMirror { machine: Mirror::new(wanted), upstream: ask_upstream(own, start, env) }))
        });
        let id = mirror.borrow_mut().machine.add_follower(demand.clone());
        Follower { mirror: mirror.clone(), id, demand: demand.clone() }
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.mirror.borrow_mut().machine.remove_follower(self.id);
    }
}

impl Transit {
    pub(super) fn new(own: NodeId, peer: NodeId, start: SubscribeRequest) -> Self {
        let (requester, machine) = (Requester::new(peer, &start), Forwarding::new(start.clone()));
        Self { own, start, requester, machine, follower: None, replay: None, is_finished: false }
    }

    /// Returns the next frames to send.
    pub(super) fn serve(
        &mut self,
        socket: &Socket,
        relay: &StreamRelay<MemoryDisk>,
        mirrors: &mut Mirrors,
        is_idle: bool,
        now: Time,
        env: &mut Environment,
    ) -> Result<Vec<RelayFrame>, RelayError> {
        relay.check_requester(&mut self.requester, now)?;
        let (broken, demand) = (RelayError::Broken { at: self.own }, self.requester.demand().clone());
        if self.replay.is_some() || self.is_finished {
            return self.pass_replay_on(env).ok_or(broken);
        }
        if let Some(demand) = socket.receive(env.now) {
            self.requester.renew(wire::decode(&demand).expect("a demand"))?;
            return Ok(vec![RelayFrame::Signal(self.machine.adjusted_signal())]);
        }
        let (mut step, mut has_failed) = (ForwardingStep::Replay, false);
        if self.start.follow {
            let follower =
                self.follower.get_or_insert_with(|| mirrors.follow(self.own, &self.start.upstream, &demand, env));
            let mut mirror = follower.mirror.borrow_mut();
            if !Arc::ptr_eq(&std::mem::replace(&mut follower.demand, demand.clone()), &demand) {
                mirror.machine.set_demand(follower.id, demand.clone());
            }
            (step, has_failed) = (self.machine.step(&mut mirror.machine, follower.id), mirror.upstream.is_none());
        }
        match step {
            ForwardingStep::Send(signals, batches) => Ok(self.machine.frames(signals, &batches, &demand)),
            _ if has_failed => Err(broken),
            ForwardingStep::Replay => {
                self.replay = Some(ask_upstream(self.own, self.machine.replay_request(&demand), env).ok_or(broken)?);
                Ok(Vec::new())
            }
            ForwardingStep::Wait => {
                Ok(Vec::from_iter(self.machine.idle_signal().filter(|_| is_idle).map(RelayFrame::Signal)))
            }
        }
    }

    /// The frames of the replay that have come. `None` if it has failed.
    fn pass_replay_on(&mut self, env: &Environment) -> Option<Vec<RelayFrame>> {
        let mut frames = Vec::new();
        while let Some(frame) = self.replay.as_ref().and_then(|socket| socket.receive_frame(env.now)) {
            if frame == RelayFrame::Signal(Signal::CaughtUp) {
                (self.replay, self.is_finished) = (None, !self.start.follow);
            }
            frames.extend(self.machine.handle_replayed(&frame).ok()?.then_some(frame));
        }
        self.replay.as_ref().is_none_or(|socket| !socket.is_closed(env)).then_some(frames)
    }
}

/// Passes a request on to the next relay upstream.
fn ask_upstream(own: NodeId, mut start: SubscribeRequest, env: &mut Environment) -> Option<Socket> {
    env.dial(own, start.upstream.pop()?, Intent::Subscribe(start))
}
