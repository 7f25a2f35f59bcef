//! A subscription in broker mode. The broker verifies, projects and matches, so little is left to do here.

mod driver;

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use driver::BrokerLink;
use sealbus_model::{Domain, Filter, Time};
use sealbus_net::OwnedTask;
use sealbus_node::Attachment;
use sealbus_proto::broker::BrokerSubscriber;
use sealbus_proto::subscribe::Delivery;
use sealbus_proto::wire::broker::{ControlMessage, ToSubscriber};
use sealbus_proto::wire::snapshot::{Expiry, Validity};
use tokio::sync::mpsc;
use tokio::time::{Instant, Interval, MissedTickBehavior};

use super::options::SubscribeOptions;
use super::position::PositionStore;
use crate::error::Error;
use crate::handle::StreamHandle;

const TICK: Duration = Duration::from_millis(100);
/// How much a shaped connection reads ahead of the application. It has this much room because the broker's host would
/// see it stall.
const SHAPED_READ_AHEAD_BYTES: usize = 16 << 20;
/// How many idle ticks pass between two checks for runs that the broker has not mentioned.
const REVIEW_TICKS: u32 = 600;
/// The same with a shape, when each of two brokers may hold back its reports for a whole backlog.
const SHAPED_REVIEW_TICKS: u32 = 3 * REVIEW_TICKS;

/// The driver of a subscription in broker mode.
pub(super) struct BrokerSubscription {
    following: BrokerSubscriber,
    /// The domain that owns the stream.
    owner: Domain,
    link: Arc<BrokerLink>,
    incoming: mpsc::Receiver<Vec<ToSubscriber>>,
    pending: VecDeque<ToSubscriber>,
    ticks: Interval,
    /// When the subscription began or last checked for unmentioned runs, and how many ticks have passed since.
    reviewed: (Time, u32),
    review_ticks: u32,
    pub(super) has_earlier: bool,
    pub(super) is_caught_up: bool,
    has_ended: bool,
    _driver: OwnedTask,
    _attachment: Attachment,
}

impl BrokerSubscription {
    pub(super) async fn start(
        handle: StreamHandle,
        options: SubscribeOptions,
        position_store: &mut PositionStore,
    ) -> Result<Self, Error> {
        if options.need.paths.is_some_and(|paths| paths > 1) || options.need.max_latency.is_some() {
            let stream = &handle.usage.stream;
            return Err(handle
                .usage
                .not_admitted(format!("{stream} is in broker mode, which has one path and plans no routes")));
        }
        let (agent, snapshot) = (handle.agent.clone(), handle.agent.snapshot());
        let rights = snapshot.stream(handle.stream).and_then(|access| Some((&access.stream, access.read.as_ref()?)));
        let (stream, read) = rights.ok_or(handle.usage.expired(Expiry::Revoked))?;
        let following = position_store.load(agent.clock().now(), |start| {
            BrokerSubscriber::new(start.begun_under(read, stream, snapshot.issued_at))
        })?;
        let shape = stream.broker.and_then(|mode| mode.shape);
        let (sender, incoming) = mpsc::channel(
            shape.map_or(handle.options.read_ahead, |shape| SHAPED_READ_AHEAD_BYTES / shape.cell_bytes()),
        );
        let (link, mut ticks) = (Arc::new(BrokerLink::new(handle, options)), tokio::time::interval(TICK));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut this = Self {
            _driver: OwnedTask::spawn(link.clone().drive(following.place().clone(), sender)),
            _attachment: agent.attach(link.clone()),
            following,
            owner: stream.name.domain().clone(),
            link,
            incoming,
            pending: VecDeque::new(),
            ticks,
            reviewed: (agent.clock().now(), 0),
            review_ticks: if shape.is_some() { SHAPED_REVIEW_TICKS } else { REVIEW_TICKS },
            has_earlier: false,
            is_caught_up: false,
            has_ended: false,
        };
        let timeout = this.link.handle.options.connect_timeout;
        while this.pending.is_empty() {
            poll_fn(|context| this.poll_incoming(context, Some(timeout))).await?;
        }
        this.has_earlier = this.pending[0] == ToSubscriber::Control(ControlMessage::Subscribed { has_earlier: true });
        while !this.following.take_place(&mut this.pending) {
            poll_fn(|context| this.poll_incoming(context, Some(timeout))).await?;
        }
        Ok(this)
    }

    pub(super) fn position(&self) -> BrokerSubscriber {
        self.following.clone()
    }

    pub(super) fn outage(&self) -> Option<(Instant, Error)> {
        self.link.supervisor.outage()
    }

    /// Sends new filters, and waits for the broker to confirm them. The confirmation comes behind whatever the broker
    /// has already sent, so that is queued meanwhile.
    pub(super) async fn set_filters(&mut self, filters: Vec<Filter>) -> Result<(), Error> {
        let (request, timeout) = (self.link.set_filters(filters), self.link.handle.options.outage_timeout);
        while !self.has_ended && self.link.state.lock().applied < request {
            poll_fn(|context| self.poll_incoming(context, Some(timeout))).await?;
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
                Some(message) => self.handle_message(message),
                None => {
                    let timeout = (!self.link.follows).then_some(self.link.handle.options.outage_timeout);
                    ready!(self.poll_incoming(context, timeout)).map(|()| None)
                }
            };
            self.has_ended |= outcome.is_err();
            if outcome != Ok(None) {
                return Poll::Ready(outcome);
            }
        }
    }

    /// Checks the runs that the authority lists against those that the broker has mentioned.
    fn review(&mut self, has_all: bool) {
        let StreamHandle { agent, stream, .. } = &self.link.handle;
        let (due, _) = std::mem::replace(&mut self.reviewed, (agent.clock().now(), 0));
        if let Some(rights) = agent.snapshot().stream(*stream).and_then(|access| access.read.as_ref()) {
            self.following.review(rights, agent.identity().name.domain(), due, has_all);
        }
    }

    fn handle_message(&mut self, message: ToSubscriber) -> Result<Option<Delivery>, Error> {
        match message {
            ToSubscriber::Control(ControlMessage::Subscribed { .. }) => self.is_caught_up = false,
            ToSubscriber::Control(ControlMessage::CaughtUp) => self.is_caught_up = true,
            ToSubscriber::Control(ControlMessage::End) => {
                self.review(true);
                (self.is_caught_up, self.has_ended) = (true, true);
            }
            _ => {}
        }
        let handled = self.following.handle(message, &self.owner, self.link.handle.agent.identity().name.domain());
        handled.map_err(|error| self.link.handle.usage.unreachable(format!("cannot use the broker: {error}")))
    }

    /// Queues one frame's messages, or lets a tick pass. Fails if an outage has lasted for `timeout`.
    fn poll_incoming(&mut self, context: &mut Context<'_>, timeout: Option<Duration>) -> Poll<Result<(), Error>> {
        if !self.check_right()? {
            return self.ticks.poll_tick(context).map(|_| Ok(()));
        }
        if let Poll::Ready(Some(messages)) = self.incoming.poll_recv(context) {
            self.pending.extend(messages);
        } else {
            ready!(self.ticks.poll_tick(context));
            let is_waiting = self.is_caught_up && self.pending.is_empty() && self.outage().is_none();
            self.reviewed.1 = if is_waiting { self.reviewed.1 + 1 } else { 0 };
            if self.reviewed.1 == self.review_ticks {
                self.review(false);
            }
        }
        Poll::Ready(match self.outage().filter(|_| self.pending.is_empty()) {
            Some((since, Error::Unreachable(_))) if timeout.is_none_or(|limit| since.elapsed() < limit) => Ok(()),
            Some((_, reason)) => Err(reason),
            None => Ok(()),
        })
    }

    /// Whether the member may read now. Fails if it never will again, or the stream has left broker mode.
    fn check_right(&self) -> Result<bool, Error> {
        let handle @ StreamHandle { agent, stream, usage, .. } = &self.link.handle;
        let snapshot = agent.snapshot();
        let rights = snapshot.stream(*stream).and_then(|access| Some((&access.stream, access.read.as_ref()?)));
        let (facts, read) = rights.ok_or_else(|| usage.expired(Expiry::Revoked))?;
        facts.broker.ok_or_else(|| usage.changed_mode())?;
        handle.check_right(Validity::new(&snapshot, facts, read.until).check(agent.clock().now()))
    }
}
