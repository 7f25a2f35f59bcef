//! The tasks that feed a subscription with frames, one for each route.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};

use parking_lot::Mutex;
use sealbus_crypto::module::Library;
use sealbus_model::{StreamId, Time};
use sealbus_net::OwnedTask;
use sealbus_node::Participant;
use sealbus_proto::subscribe::{Keyring, Order, RouteId, Subscribing};
use sealbus_proto::wire::data::{Down, Intent, Signal, Start};
use sealbus_proto::wire::management::{Report, SubscriptionReport, ToAuthority};
use sealbus_proto::wire::routing::Duty;
use sealbus_proto::wire::snapshot::Snapshot;
use tokio::sync::mpsc;
use tokio::time::Instant;

use crate::Error;
use crate::transport::{self, Connection, Leg, Target};

/// Frames read ahead of the application on each route: 1 MiB of full batches, and at worst 16 MiB.
const READ_AHEAD: usize = 8;

/// The routes that are being read.
#[derive(Default)]
pub(super) struct Feeds {
    open: BTreeMap<RouteId, Feed>,
    /// Routes take turns, so that one which floods holds up no other.
    last_read: RouteId,
    pub(super) has_earlier: Arc<AtomicBool>,
}

struct Feed {
    leg: Arc<Leg>,
    duty: Duty,
    /// `None` says that the connection has failed.
    frames: mpsc::Receiver<Option<Down>>,
    _task: OwnedTask,
}

impl Feeds {
    pub(super) fn obey(&mut self, machine: &mut Subscribing, target: &Target) {
        while let Some(order) = machine.poll_order() {
            match order {
                Order::Open { lane, route, start } => {
                    let (sender, frames) = mpsc::channel(READ_AHEAD);
                    let leg = target.leg(route.path, route.upstream, route.duty == Duty::Active);
                    let _task = OwnedTask::spawn(fetch(leg.clone(), *start, sender, self.has_earlier.clone()));
                    self.open.insert(lane, Feed { leg, duty: route.duty, frames, _task });
                }
                Order::Close { lane } => _ = self.open.remove(&lane),
            }
        }
    }

    pub(super) fn poll(&mut self, machine: &Subscribing, context: &mut Context<'_>) -> Poll<(RouteId, Option<Down>)> {
        for turn in [self.last_read + 1..RouteId::MAX, 0..self.last_read + 1] {
            for (lane, feed) in self.open.range_mut(turn).filter(|(lane, _)| machine.accepts(**lane)) {
                if let Poll::Ready(Some(frame)) = feed.frames.poll_recv(context) {
                    self.last_read = *lane;
                    return Poll::Ready((*lane, frame));
                }
            }
        }
        Poll::Pending
    }

    pub(super) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub(super) fn has_untried(&self) -> bool {
        self.open.values().any(|feed| feed.duty == Duty::Active && !feed.leg.is_up() && !feed.leg.is_out())
    }

    pub(super) fn has_active(&self) -> bool {
        self.open.values().any(|feed| feed.duty != Duty::Optional && feed.leg.is_up())
    }

    pub(super) fn out(&self) -> impl Iterator<Item = RouteId> {
        self.open.iter().filter(|(_, feed)| feed.leg.is_out()).map(|(lane, _)| *lane)
    }

    pub(super) fn is_up(&self, lane: RouteId) -> bool {
        self.open.get(&lane).is_some_and(|feed| feed.leg.is_up())
    }

    /// Why some of the stream's publishers cannot be heard, and since when.
    pub(super) fn outage(&self, machine: &Subscribing) -> Option<(Instant, Error)> {
        if machine.is_served(|lane| self.open.get(&lane).is_none_or(|feed| !feed.leg.is_out())) {
            return None;
        }
        let out = |is_wanted: fn(Duty) -> bool| {
            self.open.values().filter(move |feed| is_wanted(feed.duty) && feed.leg.is_out()).map(|feed| &feed.leg)
        };
        transport::outage(out(|duty| duty == Duty::Active)).or_else(|| transport::outage(out(|_| true)))
    }
}

/// Passes frames on until the route has sent all that was asked for, reconnecting from the last one passed on.
async fn fetch(leg: Arc<Leg>, mut start: Start, frames: mpsc::Sender<Option<Down>>, has_earlier: Arc<AtomicBool>) {
    let mut is_down = false;
    loop {
        let reason = match leg.open(Intent::Subscribe(start.clone())).await {
            Ok(connection) => {
                has_earlier
                    .fetch_or(matches!(connection.answer, Signal::Subscribed { has_earlier: true, .. }), Relaxed);
                leg.note_connection();
                is_down = false;
                let Some(reason) = read(&leg, connection, &mut start, &frames).await else { return };
                reason
            }
            Err(reason) => reason,
        };
        let pause = leg.note_failure(reason);
        if !std::mem::replace(&mut is_down, true) && frames.send(None).await.is_err() {
            return;
        }
        tokio::time::sleep(pause).await;
    }
}

/// Why the connection failed, unless there is no more to do.
async fn read(
    leg: &Leg,
    mut connection: Connection,
    start: &mut Start,
    frames: &mpsc::Sender<Option<Down>>,
) -> Option<Error> {
    let mut frame = Down::Signal(connection.answer);
    loop {
        if let Down::Signal(Signal::Refused(refusal)) = frame {
            return Some(leg.refused(refusal).await);
        }
        if start.note(&frame) {
            leg.note_progress();
        }
        let is_last = !start.follow && frame == Down::Signal(Signal::CaughtUp);
        if frames.send(Some(frame)).await.is_err() || is_last {
            return None;
        }
        frame = match connection.inbound.receive().await {
            Ok(frame) => frame,
            Err(error) => return Some(leg.failed(error)),
        };
    }
}

/// Tells the authority that this process subscribes. Snapshots are read from the agent as they are needed.
pub(super) struct Listener {
    pub(super) stream: StreamId,
    pub(super) library: Arc<dyn Library>,
    pub(super) report: Mutex<SubscriptionReport>,
    /// It follows every snapshot, whereas the subscription sees only the newest when the application next reads.
    pub(super) keyring: Mutex<Keyring>,
}

impl Participant for Listener {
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
