//! A subscription in broker mode. The broker verifies, projects and matches, so little is left to do here.

mod driver;

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use driver::Shared;
use sealbus_model::{Domain, Filter, Time};
use sealbus_net::OwnedTask;
use sealbus_node::Attachment;
use sealbus_proto::broker::Following;
use sealbus_proto::subscribe::Delivery;
use sealbus_proto::wire::broker::{ControlMessage, ToSubscriber};
use sealbus_proto::wire::snapshot::{Expiry, Validity};
use tokio::sync::mpsc;
use tokio::time::{Instant, Interval, MissedTickBehavior};

use super::{Durable, SubscribeOptions};
use crate::Error;
use crate::transport::Target;
use crate::transport::{FIRST_CONNECTION_LIMIT, OUTAGE_LIMIT};

const TICK: Duration = Duration::from_millis(100);
/// Frames read ahead of the application. The host would see a shaped connection stall, so that has more room.
const READ_AHEAD: usize = 8;
const SHAPED_READ_AHEAD_BYTES: usize = 16 << 20;
/// Ticks spent waiting for the broker, between two looks for runs that it has not mentioned. That is twice as long as a
/// shaped one can be behind.
const REVIEW_TICKS: u32 = 600;

pub(super) struct Brokered {
    following: Following,
    owner: Domain,
    shared: Arc<Shared>,
    incoming: mpsc::Receiver<Vec<ToSubscriber>>,
    pending: VecDeque<ToSubscriber>,
    ticks: Interval,
    /// The start or the last review, and the ticks since then.
    reviewed: (Time, u32),
    pub(super) has_earlier: bool,
    pub(super) is_caught_up: bool,
    has_ended: bool,
    _driver: OwnedTask,
    _attachment: Attachment,
}

impl Brokered {
    pub(super) async fn start(target: Target, options: SubscribeOptions, durable: &mut Durable) -> Result<Self, Error> {
        if options.need.paths.is_some_and(|paths| paths > 1) || options.need.max_latency.is_some() {
            let stream = &target.purpose.stream;
            return Err(Error::NotAdmitted(format!(
                "{stream} is in broker mode, which has one path and plans no routes"
            )));
        }
        let (agent, snapshot) = (target.agent.clone(), target.agent.snapshot());
        let rights = snapshot.stream(target.stream).and_then(|access| Some((&access.stream, access.read.as_ref()?)));
        let (stream, read) = rights.ok_or(target.purpose.lapsed(Expiry::Revoked))?;
        let following =
            durable.load(agent.clock().now(), |start| Following::new(start.begun_under(read, stream.policy)))?;
        let shape = stream.broker.and_then(|mode| mode.shape);
        let (sender, incoming) =
            mpsc::channel(shape.map_or(READ_AHEAD, |shape| SHAPED_READ_AHEAD_BYTES / shape.cell_bytes()));
        let (shared, mut ticks) = (Arc::new(Shared::new(target, options)), tokio::time::interval(TICK));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut this = Self {
            _driver: OwnedTask::spawn(shared.clone().drive(following.place().clone(), sender)),
            _attachment: agent.attach(shared.clone()),
            following,
            owner: stream.name.domain().clone(),
            shared,
            incoming,
            pending: VecDeque::new(),
            ticks,
            reviewed: (agent.clock().now(), 0),
            has_earlier: false,
            is_caught_up: false,
            has_ended: false,
        };
        while this.pending.is_empty() {
            poll_fn(|context| this.poll_incoming(context, Some(FIRST_CONNECTION_LIMIT))).await?;
        }
        this.has_earlier = this.pending[0] == ToSubscriber::Control(ControlMessage::Subscribed { has_earlier: true });
        Ok(this)
    }

    pub(super) fn position(&self) -> Following {
        self.following.clone()
    }

    pub(super) fn outage(&self) -> Option<(Instant, Error)> {
        self.shared.state.lock().outage.clone()
    }

    /// The answer comes behind whatever the broker has already sent, so that is taken in meanwhile.
    pub(super) async fn set_filters(&mut self, filters: Vec<Filter>) -> Result<(), Error> {
        let request = self.shared.set_filters(filters);
        while !self.has_ended && self.shared.state.lock().applied < request {
            poll_fn(|context| self.poll_incoming(context, Some(OUTAGE_LIMIT))).await?;
        }
        Ok(())
    }

    pub(super) fn poll_delivery(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Delivery>, Error>> {
        loop {
            let notice = self.following.next_notice();
            if notice.is_some() || self.has_ended {
                return Poll::Ready(Ok(notice.map(Delivery::Notice)));
            }
            let outcome = match self.pending.pop_front() {
                Some(message) => self.take(message),
                None => {
                    ready!(self.poll_incoming(context, (!self.shared.follows).then_some(OUTAGE_LIMIT))).map(|()| None)
                }
            };
            self.has_ended |= outcome.is_err();
            if outcome != Ok(None) {
                return Poll::Ready(outcome);
            }
        }
    }

    fn review(&mut self, has_all: bool) {
        let Target { agent, stream, .. } = &self.shared.target;
        let (due, _) = std::mem::replace(&mut self.reviewed, (agent.clock().now(), 0));
        if let Some(rights) = agent.snapshot().stream(*stream).and_then(|access| access.read.as_ref()) {
            self.following.review(rights, agent.identity().name.domain(), due, has_all);
        }
    }

    fn take(&mut self, message: ToSubscriber) -> Result<Option<Delivery>, Error> {
        match message {
            ToSubscriber::Control(ControlMessage::Subscribed { .. }) => self.is_caught_up = false,
            ToSubscriber::Control(ControlMessage::CaughtUp) => self.is_caught_up = true,
            ToSubscriber::Control(ControlMessage::End) => {
                self.review(true);
                (self.is_caught_up, self.has_ended) = (true, true);
            }
            _ => {}
        }
        let handled = self.following.handle(message, &self.owner, self.shared.target.agent.identity().name.domain());
        handled.map_err(|error| Error::Unreachable(format!("cannot use the broker: {error}")))
    }

    /// Takes in one frame's messages, or lets a tick pass. `patience` is how long an outage may last.
    fn poll_incoming(&mut self, context: &mut Context<'_>, patience: Option<Duration>) -> Poll<Result<(), Error>> {
        if let Poll::Ready(Some(messages)) = self.incoming.poll_recv(context) {
            self.pending.extend(messages);
        } else {
            ready!(self.ticks.poll_tick(context));
            let is_waiting = self.is_caught_up && self.pending.is_empty() && self.outage().is_none();
            self.reviewed.1 = if is_waiting { self.reviewed.1 + 1 } else { 0 };
            if self.reviewed.1 == REVIEW_TICKS {
                self.review(false);
            }
        }
        let Target { agent, stream, purpose, .. } = &self.shared.target;
        let snapshot = agent.snapshot();
        let rights = snapshot.stream(*stream).and_then(|access| Some((&access.stream, access.read.as_ref()?)));
        let (facts, read) = rights.ok_or_else(|| purpose.lapsed(Expiry::Revoked))?;
        Validity::new(&snapshot, facts, read.until)
            .check(agent.clock().now())
            .map_err(|expiry| purpose.lapsed(expiry))?;
        Poll::Ready(match self.outage().filter(|_| self.pending.is_empty()) {
            _ if facts.broker.is_none() => Err(purpose.changed_mode()),
            Some((since, Error::Unreachable(_))) if patience.is_none_or(|limit| since.elapsed() < limit) => Ok(()),
            Some((_, reason)) => Err(reason),
            None => Ok(()),
        })
    }
}
