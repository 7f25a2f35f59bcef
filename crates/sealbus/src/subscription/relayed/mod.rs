//! A subscription in relay mode, where it is the subscriber that verifies, opens and matches.

mod driver;

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use driver::Feeds;
use sealbus_model::{Filter, Time};
use sealbus_node::{Attachment, Meter};
use sealbus_proto::subscribe::{Delivery, Fault, Notice, Polled, Position, Selection, Subscribing};
use sealbus_proto::wire::data::{Down, Signal};
use sealbus_proto::wire::management::{PathReport, SubscriptionReport};
use sealbus_proto::wire::routing::Need;
use sealbus_proto::wire::snapshot::Snapshot;

use tokio::time::{Instant, Interval, MissedTickBehavior};

use super::{Durable, SubscribeOptions, admission};
use crate::Error;
use crate::transport::{FIRST_CONNECTION_LIMIT, OUTAGE_LIMIT, Target};

/// How often a waiting subscription looks at its snapshot, its lease and the clock.
const TICK: Duration = Duration::from_millis(100);
/// How long without a frame counts as having caught up with the present.
const QUIET: Duration = Duration::from_secs(1);

const REPORT_INTERVAL: Duration = Duration::from_secs(2);

type Refresh = Pin<Box<dyn Future<Output = ()> + Send>>;

pub(super) struct Relayed {
    machine: Subscribing,
    target: Target,
    need: Need,
    snapshot: Arc<Snapshot>,
    feeds: Feeds,
    /// When a subscription that stops at the end of the log asked for it.
    ends_as_of: Option<Time>,
    pub(super) has_earlier: bool,
    phase: Phase,
    ticks: Interval,
    waiting_since: Option<Instant>,
    reviewed_at: Time,
    reported_at: Time,
    refresh: Option<Refresh>,
    /// The first notice of a failed module waits until its alarm has gone out, since the application may exit on it.
    held_notice: Option<(Delivery, Refresh)>,
    has_held_notice: bool,
    listener: Arc<driver::Listener>,
    meter: Arc<Meter>,
    _attachment: Attachment,
}

#[derive(PartialEq)]
enum Phase {
    Reading,
    /// The routes have nothing more, but notices may be left.
    Closing,
    Ended,
}

impl Relayed {
    pub(super) async fn start(target: Target, options: SubscribeOptions, durable: &mut Durable) -> Result<Self, Error> {
        let (agent, need, stream) = (target.agent.clone(), options.need, target.stream);
        let lapsed = |expiry| target.purpose.lapsed(expiry);
        let report =
            SubscriptionReport { stream, stack: None, key: None, need, paths: Vec::new(), foreign_messages: 0 }.into();
        let listener =
            Arc::new(driver::Listener { stream, library: agent.library(), report, keyring: Default::default() });
        let _attachment = agent.attach(listener.clone());
        admission::admit(&target, need).await?;

        let (snapshot, now) = (agent.snapshot(), agent.clock().now());
        let position = durable.load(now, |start| start)?;
        let selection = Selection {
            filters: options.filter.into_iter().collect(),
            rate: need.rate,
            stops_at_end: options.stop_at_end,
        };
        let home = agent.identity().name.domain().clone();
        let mut machine = Subscribing::begin(home, stream, &snapshot, position, selection, Some(agent.library()), now)
            .map_err(lapsed)?;
        machine.set_routes(admission::routes(&snapshot, &target, need));
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut subscription = Self {
            machine,
            target,
            need,
            snapshot,
            feeds: Feeds::default(),
            ends_as_of: options.stop_at_end.then_some(now),
            has_earlier: false,
            phase: Phase::Reading,
            ticks,
            waiting_since: None,
            reviewed_at: now,
            reported_at: now,
            refresh: None,
            held_notice: None,
            has_held_notice: false,
            listener,
            meter: agent.meter(stream),
            _attachment,
        };
        subscription.connect().await?;
        subscription.has_earlier = subscription.feeds.has_earlier.load(Relaxed);
        Ok(subscription)
    }

    /// Waits until every publisher can be heard, and for a moment more until every path has been tried.
    async fn connect(&mut self) -> Result<(), Error> {
        let (began, changed) = (Instant::now(), self.target.changed.clone());
        loop {
            let change = changed.notified();
            let now = self.take_up_snapshot()?;
            self.feeds.out().for_each(|lane| self.machine.handle_down(lane, now));
            self.feeds.obey(&mut self.machine, &self.target);
            let (is_served, is_late) =
                (self.machine.is_served(|lane| self.feeds.is_up(lane)), began.elapsed() >= FIRST_CONNECTION_LIMIT);
            match self.feeds.outage(&self.machine) {
                _ if is_served && (!self.feeds.has_untried() || began.elapsed() >= QUIET) => return Ok(()),
                _ if is_late && self.feeds.is_empty() => return Err(self.target.has_no_relay()),
                Some((_, Error::Unreachable(_))) if !is_late => {}
                // One publisher's relay must not keep a subscriber from all the others.
                Some((_, reason @ Error::Unreachable(_))) if self.ends_as_of.is_none() && self.feeds.has_active() => {
                    tracing::warn!("{reason}; going on with the other publishers");
                    return Ok(());
                }
                Some((_, reason)) => return Err(reason),
                None => {}
            }
            let _ = tokio::time::timeout(TICK, change).await;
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
        self.machine.is_caught_up(self.target.agent.clock().now())
    }

    pub(super) fn poll_delivery(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Delivery>, Error>> {
        while self.phase != Phase::Ended {
            if let Some((_, alarm)) = &mut self.held_notice {
                ready!(alarm.as_mut().poll(context));
                return Poll::Ready(Ok(self.held_notice.take().map(|(notice, _)| notice)));
            }
            let step = match self.machine.poll() {
                Polled::Delivery(
                    notice @ Delivery::Notice(
                        Notice::CannotOpen { fault: Fault::ModuleFailed, .. }
                        | Notice::Rejected { fault: Fault::ModuleFailed, .. },
                    ),
                ) if !self.has_held_notice => {
                    let agent = self.target.agent.clone();
                    self.held_notice = Some((notice, Box::pin(async move { _ = agent.refresh().await })));
                    self.has_held_notice = true;
                    Ok(())
                }
                Polled::Delivery(delivery) => return Poll::Ready(Ok(Some(delivery))),
                Polled::NeedsInput if self.phase == Phase::Closing => break,
                Polled::NeedsInput => {
                    self.refresh = None;
                    ready!(self.poll_frame(context))
                }
                Polled::NeedsAuthority => ready!(self.poll_authority(context)),
            };
            if let Err(error) = step {
                self.phase = Phase::Ended;
                return Poll::Ready(Err(error));
            }
        }
        self.phase = Phase::Ended;
        Poll::Ready(Ok(None))
    }

    fn poll_frame(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.feeds.obey(&mut self.machine, &self.target);
        if let Some(as_of) = self.ends_as_of.filter(|_| self.machine.has_read_all(self.target.agent.clock().now())) {
            self.take_up_snapshot()?;
            self.machine.handle_end(as_of);
            (self.phase, self.feeds) = (Phase::Closing, Feeds::default());
            return Poll::Ready(Ok(()));
        }
        let Poll::Ready((lane, frame)) = self.feeds.poll(&self.machine, context) else {
            return self.poll_tick(context);
        };
        // A relay that only says it is alive must not keep silence from being noticed.
        if !matches!(frame, None | Some(Down::Signal(Signal::Idle { .. }))) {
            self.waiting_since = None;
        }
        let now = self.take_up_snapshot()?;
        match frame {
            Some(frame) if self.machine.accepts(lane) => self.machine.handle(lane, frame, now),
            // The new snapshot has closed its route.
            Some(_) => {}
            None => self.machine.handle_down(lane, now),
        }
        self.review(now);
        Poll::Ready(Ok(()))
    }

    /// Asks once for each batch that stalls, and again only if asking fails. After that, news comes by itself.
    fn poll_authority(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let agent = self.target.agent.clone();
        if self.machine.has_new_question() {
            let agent = agent.clone();
            self.refresh = Some(Box::pin(async move {
                while agent.refresh().await.is_err() {
                    tokio::time::sleep(TICK).await;
                }
            }));
        }
        if self.refresh.take_if(|refresh| refresh.as_mut().poll(context).is_ready()).is_some() {
            self.take_up_snapshot()?;
            self.machine.update(&self.snapshot, true);
            return Poll::Ready(Ok(()));
        }
        if self.ends_as_of.is_some() && self.waiting_since.is_some_and(|since| since.elapsed() >= OUTAGE_LIMIT + QUIET)
        {
            let cause = "the next batch needs word from the authority, which has not come";
            return Poll::Ready(Err(Error::Unreachable(cause.into())));
        }
        self.poll_frame(context)
    }

    fn poll_tick(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let due_at = ready!(self.ticks.poll_tick(context));
        // Time in which this process was stopped, or not being polled, says nothing about the stream.
        let waiting_since = self.waiting_since.filter(|_| due_at.elapsed() < QUIET).unwrap_or_else(Instant::now);
        self.waiting_since = Some(waiting_since);
        let now = self.take_up_snapshot()?;
        match self.outage(waiting_since) {
            Some((since, Error::Unreachable(_))) if self.ends_as_of.is_none() || since.elapsed() < OUTAGE_LIMIT => {}
            Some((_, reason)) => return Poll::Ready(Err(reason)),
            None => {}
        }
        self.review(now);
        if waiting_since.elapsed() >= QUIET {
            self.machine.handle_waiting(now);
        }
        Poll::Ready(Ok(()))
    }

    /// `idle_since` stands for the time if there is no route at all.
    pub(super) fn outage(&self, idle_since: Instant) -> Option<(Instant, Error)> {
        match admission::routes(&self.snapshot, &self.target, self.need) {
            [] => Some((idle_since, self.target.has_no_relay())),
            _ => self.feeds.outage(&self.machine),
        }
    }

    /// Looks after held batches, and keeps the report to the authority fresh.
    fn review(&mut self, now: Time) {
        if now.distance(self.reviewed_at) < TICK / 2 {
            return;
        }
        self.reviewed_at = now;
        self.machine.review_routes(now);
        let (mut report, paths) = (self.listener.report.lock(), self.machine.paths());
        let standing = |path: &PathReport| (path.relays.clone(), path.is_up, path.has_lied);
        self.meter
            .set_latency(paths.iter().filter(|path| path.is_up == Some(true)).filter_map(|path| path.latency).min());
        let has_changed = report.key != self.machine.key_in_use()
            || !report.paths.iter().map(standing).eq(paths.iter().map(standing));
        // The figures of a single relay wait for the next renewal of the lease, since there may be thousands like it.
        let is_carried = self.snapshot.stream(self.target.stream).is_some_and(|access| access.via.is_some());
        let is_network = !is_carried && paths.iter().map(|path| path.relays.len()).sum::<usize>() > 1;
        let is_due = now.distance(self.reported_at) >= REPORT_INTERVAL;
        let foreign = if is_due { self.target.carried.foreign_messages() } else { report.foreign_messages };
        if has_changed || std::mem::replace(&mut report.foreign_messages, foreign) != foreign || (is_network && is_due)
        {
            self.reported_at = now;
            self.target.agent.report_soon();
        }
        (report.stack, report.key) = (self.machine.stack_in_use().cloned(), self.machine.key_in_use());
        report.paths = paths;
    }

    /// Returns the time, if the member may still read.
    fn take_up_snapshot(&mut self) -> Result<Time, Error> {
        let (newest, now) = (self.target.agent.snapshot(), self.target.agent.clock().now());
        if !Arc::ptr_eq(&newest, &self.snapshot) {
            if newest
                .stream(self.target.stream)
                .is_some_and(|access| access.stream.broker.is_some() || access.stream.mesh.is_some())
            {
                return Err(self.target.purpose.changed_mode());
            }
            self.machine.add_keys(self.listener.keyring.lock().clone());
            self.machine.update(&newest, false);
            self.machine.set_routes(admission::routes(&newest, &self.target, self.need));
            self.snapshot = newest;
        }
        self.machine.check(now).map(|()| now).map_err(|expiry| self.target.purpose.lapsed(expiry))
    }
}
