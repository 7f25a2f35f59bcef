//! A subscription in relay mode, where it is the subscriber that verifies, opens and matches.

mod driver;

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use driver::RouteTasks;
use sealbus_model::{Filter, Time};
use sealbus_node::{Attachment, Meter};
use sealbus_proto::subscribe::{Delivery, Fault, Notice, PollResult, Position, RouteId, Selection, SubscriberState};
use sealbus_proto::wire::data::RelayFrame;
use sealbus_proto::wire::management::{PathReport, SubscriptionReport};
use sealbus_proto::wire::routing::RouteRequirements;
use sealbus_proto::wire::snapshot::Snapshot;
use tokio::time::{Instant, Interval, MissedTickBehavior};

use super::admission;
use super::options::SubscribeOptions;
use super::position::PositionStore;
use crate::error::Error;
use crate::handle::StreamHandle;

/// How often a waiting subscription looks at its snapshot, its lease and the clock.
const TICK: Duration = Duration::from_millis(100);
/// How long a starting subscription waits for its other paths, once every publisher can be heard.
const PATH_WAIT: Duration = Duration::from_secs(1);
/// The least time between two reports of changing figures to the authority.
const REPORT_INTERVAL: Duration = Duration::from_secs(2);

/// A request for a fresh snapshot, in progress.
type Refresh = Pin<Box<dyn Future<Output = ()> + Send>>;

/// The driver of a subscription that reads from relays or from a carrier.
pub(super) struct RelaySubscription {
    machine: SubscriberState,
    handle: StreamHandle,
    need: RouteRequirements,
    snapshot: Arc<Snapshot>,
    readers: RouteTasks,
    stops_at_end: bool,
    pub(super) has_earlier: bool,
    has_failed: bool,
    ticks: Interval,
    reviewed_at: Time,
    reported_at: Time,
    refresh: Option<Refresh>,
    /// The first notice of a failed module, held until its alarm has gone out, since the application may exit on it.
    held_notice: Option<(Delivery, Refresh)>,
    has_held_notice: bool,
    reporter: Arc<driver::Reporter>,
    meter: Arc<Meter>,
    _attachment: Attachment,
}

impl RelaySubscription {
    pub(super) async fn start(
        handle: StreamHandle,
        options: SubscribeOptions,
        position_store: &mut PositionStore,
    ) -> Result<Self, Error> {
        let (agent, need, stream) = (handle.agent.clone(), options.need, handle.stream);
        let expired = |expiry| handle.usage.expired(expiry);
        let report =
            SubscriptionReport { stream, stack: None, key: None, need, paths: Vec::new(), foreign_messages: 0 }.into();
        let reporter =
            Arc::new(driver::Reporter { stream, library: agent.library(), report, keyring: Default::default() });
        let _attachment = agent.attach(reporter.clone());
        admission::admit(&handle, need).await?;

        let (snapshot, now) = (agent.snapshot(), agent.clock().now());
        let position = position_store.load(now, |start| start)?;
        let selection = Selection {
            filters: options.filter.into_iter().collect(),
            rate: need.rate,
            stops_at_end: options.stop_at_end,
        };
        let home = agent.identity().name.domain().clone();
        let mut machine =
            SubscriberState::begin(home, stream, &snapshot, position, selection, Some(agent.library()), now)
                .map_err(expired)?;
        machine.set_routes(admission::routes(&snapshot, &handle, need));
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut subscription = Self {
            machine,
            readers: RouteTasks::new(&handle),
            handle,
            need,
            snapshot,
            stops_at_end: options.stop_at_end,
            has_earlier: false,
            has_failed: false,
            ticks,
            reviewed_at: now,
            reported_at: now,
            refresh: None,
            held_notice: None,
            has_held_notice: false,
            reporter,
            meter: agent.meter(stream),
            _attachment,
        };
        subscription.connect().await?;
        subscription.has_earlier = subscription.readers.has_earlier.load(Relaxed);
        Ok(subscription)
    }

    /// Waits until every publisher can be heard and the start has its place in the log, and for a moment more until
    /// every path has been tried.
    async fn connect(&mut self) -> Result<(), Error> {
        let (began, connections_changed) = (Instant::now(), self.handle.connections_changed.clone());
        loop {
            let change = connections_changed.notified();
            let Some(now) = self.apply_snapshot()? else {
                tokio::time::sleep(TICK).await;
                continue;
            };
            self.readers.down().for_each(|id| self.machine.handle_down(id, now));
            (!self.machine.is_placed()).then(|| self.machine.handle_tick(now));
            self.readers.apply_route_actions(&mut self.machine);
            let is_served = self.machine.is_served(|id| self.readers.is_up(id));
            let is_late = began.elapsed() >= self.handle.options.connect_timeout;
            let has_tried_all = !self.readers.has_untried() || began.elapsed() >= PATH_WAIT;
            match self.readers.outage(&self.machine) {
                _ if is_served && has_tried_all && self.machine.is_placed() => return Ok(()),
                _ if is_late && self.readers.is_empty() => return Err(self.handle.no_relay_error()),
                // A first handshake may have used up the timeout at a busy relay, so it counts from the first failure.
                Some((since, Error::Unreachable(_))) if since.elapsed() < self.handle.options.connect_timeout => {}
                // One publisher's relay must not keep a subscriber from all the others.
                Some((_, reason @ Error::Unreachable(_))) if !self.stops_at_end && self.readers.has_active() => {
                    tracing::warn!("{reason}; going on with the other publishers");
                    self.machine.place(now);
                    return Ok(());
                }
                Some((_, reason)) => return Err(reason),
                // A relay that never catches up must not hold the subscription for ever.
                None if is_served && began.elapsed() >= self.handle.options.outage_timeout => self.machine.place(now),
                None => {}
            }
            tokio::select! {
                (id, frame) = poll_fn(|context| self.poll_routes(context)), if !self.machine.is_placed() => {
                    self.handle_frame(id, frame, self.handle.agent.clock().now());
                }
                _ = tokio::time::timeout(TICK, change) => {}
            }
        }
    }

    pub(super) fn position(&self) -> Position {
        let mut position = self.machine.position();
        if let Some((Delivery::Notice(notice), _)) = &self.held_notice {
            position.put_back(notice.clone());
        }
        position
    }

    pub(super) fn set_filters(&mut self, filters: Vec<Filter>) {
        self.machine.set_filters(filters);
    }

    pub(super) fn is_caught_up(&self) -> bool {
        self.machine.is_caught_up(self.handle.agent.clock().now())
    }

    pub(super) fn poll_delivery(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Delivery>, Error>> {
        while !self.has_failed {
            if let Some((_, alarm)) = &mut self.held_notice {
                ready!(alarm.as_mut().poll(context));
                return Poll::Ready(Ok(self.held_notice.take().map(|(notice, _)| notice)));
            }
            let step = match self.machine.poll() {
                PollResult::Delivery(
                    notice @ Delivery::Notice(
                        Notice::CannotOpen { fault: Fault::ModuleFailed, .. }
                        | Notice::Rejected { fault: Fault::ModuleFailed, .. },
                    ),
                ) if !self.has_held_notice => {
                    let agent = self.handle.agent.clone();
                    self.held_notice = Some((notice, Box::pin(async move { _ = agent.refresh().await })));
                    self.has_held_notice = true;
                    Ok(())
                }
                PollResult::Delivery(delivery) => return Poll::Ready(Ok(Some(delivery))),
                PollResult::Ended => {
                    self.readers.apply_route_actions(&mut self.machine);
                    break;
                }
                PollResult::NeedsInput => {
                    self.refresh = None;
                    ready!(self.poll_frame(context))
                }
                PollResult::NeedsAuthority => ready!(self.poll_authority(context)),
            };
            if let Err(error) = step {
                self.has_failed = true;
                return Poll::Ready(Err(error));
            }
        }
        Poll::Ready(Ok(None))
    }

    fn poll_frame(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let Some(now) = self.apply_snapshot()? else { return self.ticks.poll_tick(context).map(|_| Ok(())) };
        if self.readers.apply_route_actions(&mut self.machine) {
            self.machine.handle_tick(now);
            return Poll::Ready(Ok(()));
        }
        let Poll::Ready((id, frame)) = self.poll_routes(context) else {
            return self.poll_tick(context, now);
        };
        self.handle_frame(id, frame, now);
        self.review(now);
        Poll::Ready(Ok(()))
    }

    fn poll_routes(&mut self, context: &mut Context<'_>) -> Poll<(RouteId, Option<RelayFrame>)> {
        self.readers.poll(&mut self.machine, context)
    }

    /// Passes on a route's frame, or with `None` its failure.
    fn handle_frame(&mut self, id: RouteId, frame: Option<RelayFrame>, now: Time) {
        match frame {
            Some(frame) => self.machine.handle(id, frame, now),
            None => self.machine.handle_down(id, now),
        }
    }

    /// Asks the authority for a fresh snapshot once for each batch that stalls, and again only if asking fails. Later
    /// snapshots come by themselves.
    fn poll_authority(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let agent = self.handle.agent.clone();
        if self.machine.needs_new_snapshot() {
            let agent = agent.clone();
            self.refresh = Some(Box::pin(async move {
                while agent.refresh().await.is_err() {
                    tokio::time::sleep(TICK).await;
                }
            }));
        }
        if self.refresh.take_if(|refresh| refresh.as_mut().poll(context).is_ready()).is_some() {
            self.apply_snapshot()?;
            self.machine.update(&self.snapshot, true);
            return Poll::Ready(Ok(()));
        }
        if self.stops_at_end && self.machine.quiet_for(agent.clock().now()) >= self.handle.options.outage_timeout {
            let cause = "the next batch needs word from the authority, which has not come";
            return Poll::Ready(Err(self.handle.usage.unreachable(cause)));
        }
        self.poll_frame(context)
    }

    fn poll_tick(&mut self, context: &mut Context<'_>, now: Time) -> Poll<Result<(), Error>> {
        ready!(self.ticks.poll_tick(context));
        let idle_since = Instant::now().checked_sub(self.machine.quiet_for(now)).unwrap_or_else(Instant::now);
        match self.outage(idle_since) {
            Some((since, Error::Unreachable(_)))
                if !self.stops_at_end || since.elapsed() < self.handle.options.outage_timeout => {}
            Some((_, reason)) => return Poll::Ready(Err(reason)),
            None => {}
        }
        self.review(now);
        Poll::Ready(Ok(()))
    }

    /// The start and the reason of an outage that cuts off some publishers. `idle_since` stands for the time if there
    /// is no route at all.
    pub(super) fn outage(&self, idle_since: Instant) -> Option<(Instant, Error)> {
        match admission::routes(&self.snapshot, &self.handle, self.need) {
            [] => Some((idle_since, self.handle.no_relay_error())),
            _ => self.readers.outage(&self.machine),
        }
    }

    /// Ticks the machine, and keeps the report to the authority fresh.
    fn review(&mut self, now: Time) {
        if now.distance(self.reviewed_at) < TICK / 2 {
            return;
        }
        self.reviewed_at = now;
        self.machine.handle_tick(now);
        let (mut report, paths) = (self.reporter.report.lock(), self.machine.paths());
        let status = |path: &PathReport| (path.relays.clone(), path.is_up, path.is_faulty);
        self.meter
            .set_latency(paths.iter().filter(|path| path.is_up == Some(true)).filter_map(|path| path.latency).min());
        let has_changed =
            report.key != self.machine.key_in_use() || !report.paths.iter().map(status).eq(paths.iter().map(status));
        // The figures of a single relay wait for the next renewal of the lease, since there may be thousands like it.
        let is_carried = self.snapshot.stream(self.handle.stream).is_some_and(|access| access.via.is_some());
        let is_network = !is_carried && paths.iter().map(|path| path.relays.len()).sum::<usize>() > 1;
        let is_due = now.distance(self.reported_at) >= REPORT_INTERVAL;
        let foreign = if is_due { self.readers.connector.foreign_messages() } else { report.foreign_messages };
        if has_changed || std::mem::replace(&mut report.foreign_messages, foreign) != foreign || (is_network && is_due)
        {
            self.reported_at = now;
            self.handle.agent.report_soon();
        }
        (report.stack, report.key) = (self.machine.stack_in_use().cloned(), self.machine.key_in_use());
        report.paths = paths;
    }

    /// Gives the machine the newest snapshot. Returns the time, or `None` while the authority is being asked to renew
    /// a right that has ended. Fails if the member can no longer read the stream.
    fn apply_snapshot(&mut self) -> Result<Option<Time>, Error> {
        let (newest, now) = (self.handle.agent.snapshot(), self.handle.agent.clock().now());
        if !Arc::ptr_eq(&newest, &self.snapshot) {
            if newest
                .stream(self.handle.stream)
                .is_some_and(|access| access.stream.broker.is_some() || access.stream.mesh.is_some())
            {
                return Err(self.handle.usage.changed_mode());
            }
            self.handle.check_features(&newest)?;
            self.machine.add_keys(self.reporter.keyring.lock().clone());
            self.machine.update(&newest, false);
            self.machine.set_routes(admission::routes(&newest, &self.handle, self.need));
            self.snapshot = newest;
        }
        Ok(self.handle.check_right(self.machine.check(now))?.then_some(now))
    }
}
