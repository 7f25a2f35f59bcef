//! The tasks that feed a subscription with frames, one for each route.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};

use async_trait::async_trait;
use parking_lot::Mutex;
use sealbus_crypto::module::Library;
use sealbus_model::{StreamId, Time};
use sealbus_net::OwnedTask;
use sealbus_node::Participant;
use sealbus_proto::subscribe::{Keyring, RouteAction, RouteId, SubscriberState};
use sealbus_proto::wire::data::{Intent, RelayError, RelayFrame, Signal, SubscribeRequest};
use sealbus_proto::wire::management::{Report, SubscriptionReport, ToAuthority};
use sealbus_proto::wire::routing::RouteRole;
use sealbus_proto::wire::snapshot::Snapshot;
use tokio::sync::mpsc;
use tokio::time::Instant;

use crate::error::Error;
use crate::handle::StreamHandle;
use crate::transport::{self, Channel, Connection, Connector, Session};

/// The readers of all the routes that a subscription has open.
pub(super) struct RouteTasks {
    pub(super) connector: Connector,
    /// How many frames each reader may hold.
    read_ahead: usize,
    open: BTreeMap<RouteId, RouteTask>,
    /// The route that was read last. Routes take turns, so that one which floods holds up no other.
    last_read: RouteId,
    /// Whether any relay has said that it holds events from before the start.
    pub(super) has_earlier: Arc<AtomicBool>,
}

/// The task that reads one route, and the frames that it has read ahead.
struct RouteTask {
    connection: Arc<Connection>,
    duty: RouteRole,
    /// The frames, with `None` wherever the connection failed.
    frames: mpsc::Receiver<Option<RelayFrame>>,
    _task: OwnedTask,
}

impl RouteTasks {
    pub(super) fn new(handle: &StreamHandle) -> Self {
        let (open, last_read, has_earlier) = Default::default();
        Self { connector: Connector::new(handle), read_ahead: handle.options.read_ahead, open, last_read, has_earlier }
    }

    /// Opens and closes routes as the machine has asked, and returns whether it had.
    pub(super) fn apply_route_actions(&mut self, machine: &mut SubscriberState) -> bool {
        let (mut has_changed, mut closed) = (false, None::<(RouteId, RouteTask)>);
        while let Some(order) = machine.poll_route_action() {
            has_changed = true;
            match order {
                RouteAction::Open { id, route, start } => {
                    let (sender, frames) = mpsc::channel(self.read_ahead);
                    let connection =
                        self.connector.routed_connection(route.path, route.upstream, route.duty == RouteRole::Active);
                    if let Some((_, earlier)) = closed.take().filter(|(own, _)| *own == id) {
                        connection.supervisor.take_over_from(&earlier.connection.supervisor);
                    }
                    let has_earlier = self.has_earlier.clone();
                    let mut fetch = Fetch {
                        connection: connection.clone(),
                        start: *start,
                        frames: sender,
                        has_earlier,
                        is_down: false,
                    };
                    let _task =
                        OwnedTask::spawn(async move { _ = fetch.connection.clone().supervisor.run(&mut fetch).await });
                    self.open.insert(id, RouteTask { connection, duty: route.duty, frames, _task });
                }
                RouteAction::Close { id } => closed = self.open.remove_entry(&id),
            }
        }
        has_changed
    }

    /// Takes the next frame from any route that the machine accepts frames from.
    pub(super) fn poll(
        &mut self,
        machine: &mut SubscriberState,
        context: &mut Context<'_>,
    ) -> Poll<(RouteId, Option<RelayFrame>)> {
        for turn in [self.last_read + 1..RouteId::MAX, 0..self.last_read + 1] {
            for (id, reader) in self.open.range_mut(turn) {
                if !machine.accepts(*id) {
                    continue;
                }
                if let Poll::Ready(Some(frame)) = reader.frames.poll_recv(context) {
                    self.last_read = *id;
                    return Poll::Ready((*id, frame));
                }
                // Tokio also says that nothing is ready when it wants the task to yield.
                if tokio::task::coop::has_budget_remaining() {
                    machine.handle_drained(*id);
                }
            }
        }
        Poll::Pending
    }

    pub(super) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub(super) fn has_untried(&self) -> bool {
        self.open.values().any(|reader| {
            reader.duty == RouteRole::Active
                && !reader.connection.supervisor.is_up()
                && !reader.connection.supervisor.is_down()
        })
    }

    pub(super) fn has_active(&self) -> bool {
        self.open.values().any(|reader| reader.duty != RouteRole::Optional && reader.connection.supervisor.is_up())
    }

    /// The routes whose connections are down.
    pub(super) fn down(&self) -> impl Iterator<Item = RouteId> {
        self.open.iter().filter(|(_, reader)| reader.connection.supervisor.is_down()).map(|(id, _)| *id)
    }

    pub(super) fn is_up(&self, id: RouteId) -> bool {
        self.open.get(&id).is_some_and(|reader| reader.connection.supervisor.is_up())
    }

    /// The start and the reason of an outage that cuts off some publishers.
    pub(super) fn outage(&self, machine: &SubscriberState) -> Option<(Instant, Error)> {
        if machine.is_served(|id| self.open.get(&id).is_none_or(|reader| !reader.connection.supervisor.is_down())) {
            return None;
        }
        let down = |is_wanted: fn(RouteRole) -> bool| {
            self.open
                .values()
                .filter(move |reader| is_wanted(reader.duty) && reader.connection.supervisor.is_down())
                .map(|reader| &reader.connection)
        };
        transport::outage(down(|duty| duty == RouteRole::Active)).or_else(|| transport::outage(down(|_| true)))
    }
}

/// The reading of one route. Each connection goes on from the last frame that was passed on.
struct Fetch {
    connection: Arc<Connection>,
    start: SubscribeRequest,
    frames: mpsc::Sender<Option<RelayFrame>>,
    has_earlier: Arc<AtomicBool>,
    /// Whether the subscription has been told of the present outage.
    is_down: bool,
}

#[async_trait]
impl Session for Fetch {
    async fn attempt(&mut self) -> Result<(), Error> {
        let channel = self.connection.open(Intent::Subscribe(self.start.clone())).await?;
        self.has_earlier.fetch_or(matches!(channel.answer, Signal::Subscribed { has_earlier: true, .. }), Relaxed);
        self.connection.record_connection();
        self.is_down = false;
        read(&self.connection, channel, &mut self.start, &self.frames).await.map_or(Ok(()), Err)
    }

    async fn handle_failure(&mut self, _: &Error) -> bool {
        std::mem::replace(&mut self.is_down, true) || self.frames.send(None).await.is_ok()
    }
}

/// Passes on one channel's frames. Returns why it failed, or `None` if there is no more to do.
async fn read(
    connection: &Connection,
    mut channel: Channel,
    start: &mut SubscribeRequest,
    frames: &mpsc::Sender<Option<RelayFrame>>,
) -> Option<Error> {
    let mut frame = RelayFrame::Signal(channel.answer);
    loop {
        // After a repair it is the subscription that opens the route again, and says what it has by then.
        let is_repaired = frame == RelayFrame::Signal(Signal::Refused(RelayError::Repaired));
        if let (RelayFrame::Signal(Signal::Refused(refusal)), false) = (&frame, is_repaired) {
            return Some(connection.refused(*refusal).await);
        }
        if start.note(&frame) {
            connection.record_progress();
        }
        let is_last = is_repaired || (!start.follow && frame == RelayFrame::Signal(Signal::CaughtUp));
        if frames.send(Some(frame)).await.is_err() || is_last {
            return None;
        }
        frame = match channel.inbound.receive().await {
            Ok(frame) => frame,
            Err(error) => return Some(connection.failed(error)),
        };
    }
}

/// The subscription's participant in the agent, which tells the authority that this process subscribes.
pub(super) struct Reporter {
    pub(super) stream: StreamId,
    pub(super) library: Arc<dyn Library>,
    pub(super) report: Mutex<SubscriptionReport>,
    /// The keys from every snapshot. The subscription itself sees only the newest snapshot, when the application next
    /// reads.
    pub(super) keyring: Mutex<Keyring>,
}

impl Participant for Reporter {
    /// Compiles the newest stack's modules, so that its first batch need not wait for that.
    fn apply(&self, snapshot: &Snapshot, _: Time) -> Vec<ToAuthority> {
        let Some(read) = snapshot.stream(self.stream).and_then(|access| access.read.as_ref()) else {
            return Vec::new();
        };
        self.keyring.lock().follow(read);
        if let Some(newest) =
            read.keys.iter().max_by_key(|key| key.from_policy).filter(|key| key.stack.first_added().is_some())
        {
            let (modules, stack) = (snapshot.modules(Some(self.library.clone())), newest.stack.clone());
            tokio::task::spawn_blocking(move || _ = (modules.transforms(&stack), modules.authenticators(&stack)));
        }
        Vec::new()
    }

    fn describe(&self, report: &mut Report) {
        report.subscribing.push(self.report.lock().clone());
    }
}
