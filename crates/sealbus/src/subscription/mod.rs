//! Subscribing.

mod driver;
mod options;

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_core::Stream;
pub use options::{StartAt, SubscribeOptions};
use sealbus_model::{Time, check_label};
use sealbus_net::files::Lock;
use sealbus_net::{Attachment, OwnedTask, blocking};
use sealbus_proto::subscribe::{Delivery, Fault, Notice, Polled, Position, Subscribing};
use sealbus_proto::wire::data::{Down, Intent, Signal, Start};
use sealbus_proto::wire::snapshot::{Lapse, Snapshot};
use tokio::sync::mpsc;
use tokio::time::{Instant, Interval, MissedTickBehavior};

use crate::Error;
use crate::transport::{OUTAGE_LIMIT, Route};

/// How often a waiting subscription looks at its snapshot, its lease and the clock.
const TICK: Duration = Duration::from_millis(100);
/// How long without a frame counts as having caught up with the present.
const QUIET: Duration = Duration::from_secs(1);

type Refresh = Pin<Box<dyn Future<Output = ()> + Send>>;

/// Events and notices from one stream, as a [`Stream`] or through [`Subscription::recv`]. An error ends it.
///
/// Reading slowly delays no one else, unless the stream is set to block.
pub struct Subscription {
    machine: Subscribing,
    route: Route,
    snapshot: Arc<Snapshot>,
    frames: mpsc::Receiver<Down>,
    /// The file that holds a durable subscription's position.
    durable: Option<(String, Lock)>,
    /// When a subscription that stops at the end of the log asked for it.
    ends_as_of: Option<Time>,
    has_earlier: bool,
    phase: Phase,
    ticks: Interval,
    waiting_since: Option<Instant>,
    refresh: Option<Refresh>,
    /// The first notice of a failed module waits until its alarm has gone out, since the application may exit on it.
    held_notice: Option<(Delivery, Refresh)>,
    has_held_notice: bool,
    listener: Arc<driver::Listener>,
    _attachment: Attachment,
    _driver: OwnedTask,
}

#[derive(PartialEq)]
enum Phase {
    Reading,
    /// The path has nothing more, but notices may be left.
    Closing,
    Ended,
}

impl Subscription {
    pub(crate) async fn start(route: Route, options: SubscribeOptions) -> Result<Self, Error> {
        let agent = route.agent.clone();
        let (snapshot, now) = (agent.snapshot(), agent.clock().now());
        let lapsed = |lapse| route.purpose.lapsed(lapse);
        let has_log = !snapshot.stream(route.stream).ok_or(lapsed(Lapse::Revoked))?.stream.retention.time.is_zero();
        let durable = options.durable.as_deref().map(|name| claim(&route, name)).transpose()?;
        let saved =
            durable.as_ref().map(|(file, _)| agent.home().read(file)).transpose().map_err(Error::from_home)?.flatten();
        let is_new = saved.is_none();
        if is_new && !has_log && options.start != StartAt::Now {
            tracing::warn!("{} retains nothing, so the subscription starts from now", route.purpose.stream);
        }
        let position = saved.unwrap_or_else(|| match options.start {
            StartAt::Beginning if has_log => Position::from_start(),
            StartAt::Time(time) if has_log => Position::from_time(time),
            _ => Position::from_now(now),
        });
        let start = Start {
            since: position.since(),
            bookmark: position.bookmark(),
            follow: !options.stop_at_end,
            unpruned: false,
        };
        let home = agent.identity().name.domain().clone();
        let machine =
            Subscribing::begin(home, route.stream, &snapshot, position, options.filter, Some(agent.library()))
                .map_err(lapsed)?;
        machine.check(now).map_err(lapsed)?;

        let listener =
            Arc::new(driver::Listener { stream: route.stream, library: agent.library(), stack: Default::default() });
        let _attachment = agent.attach(listener.clone());
        let connection = route.open_first(Intent::Subscribe(start)).await?;
        let has_earlier = is_new && matches!(connection.answer, Signal::Subscribed { has_earlier: true, .. });
        let (sender, frames) = mpsc::channel(driver::READ_AHEAD);
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut subscription = Self {
            _driver: OwnedTask::spawn(driver::fetch(route.clone(), start, connection, sender)),
            machine,
            route,
            snapshot,
            frames,
            durable,
            ends_as_of: options.stop_at_end.then_some(now),
            has_earlier,
            phase: Phase::Reading,
            ticks,
            waiting_since: None,
            refresh: None,
            held_notice: None,
            has_held_notice: false,
            listener,
            _attachment,
        };
        // "From now" must mean this moment even if the process dies before its first event.
        if is_new {
            subscription.commit().await?;
        }
        Ok(subscription)
    }

    /// The next event or notice, or `None` after the last. It is safe to cancel.
    pub async fn recv(&mut self) -> Result<Option<Delivery>, Error> {
        poll_fn(|context| self.poll_delivery(context)).await
    }

    /// Records, durably, that all deliveries so far have been dealt with. It does nothing unless the subscription
    /// is durable. What was delivered but not committed is delivered again after a restart.
    pub async fn commit(&mut self) -> Result<(), Error> {
        let Some((file, _)) = &self.durable else { return Ok(()) };
        let (home, file, position) = (self.route.agent.home().clone(), file.clone(), self.machine.position());
        blocking(move || home.write(&file, &position)).await.map_err(Error::from_home)
    }

    /// Whether the relay says it holds events from before this subscription's start that the member could read.
    pub fn has_earlier_events(&self) -> bool {
        self.has_earlier
    }

    /// Whether all that was stored when the subscription last connected has been dealt with.
    pub fn is_caught_up(&self) -> bool {
        self.machine.is_caught_up()
    }

    /// Fails, with the reason, while the subscription is reconnecting. It tells a quiet stream from a broken path.
    pub fn check_connection(&self) -> Result<(), Error> {
        self.route.check(Duration::ZERO)
    }

    fn poll_delivery(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Delivery>, Error>> {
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
                    let agent = self.route.agent.clone();
                    self.held_notice = Some((notice, Box::pin(async move { _ = agent.refresh().await })));
                    self.has_held_notice = true;
                    Ok(())
                }
                Polled::Delivery(delivery) => return Poll::Ready(Ok(Some(delivery))),
                Polled::NeedsInput if self.phase == Phase::Closing => break,
                Polled::NeedsInput => ready!(self.poll_frame(context)),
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
        self.refresh = None;
        let Poll::Ready(frame) = self.frames.poll_recv(context) else { return self.poll_tick(context) };
        let now = self.take_up_snapshot()?;
        match (frame, self.ends_as_of) {
            (Some(frame), _) => {
                // A relay that only says it is alive must not keep silence from being noticed.
                if !matches!(frame, Down::Signal(Signal::Idle { .. })) {
                    self.waiting_since = None;
                }
                self.machine.handle(frame, now);
                self.report_stack();
            }
            (None, as_of) => {
                self.machine.handle_end(as_of.unwrap_or(now));
                self.phase = Phase::Closing;
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Asks once for each batch that stalls, and again only if asking fails. After that, news comes by itself.
    fn poll_authority(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let agent = &self.route.agent;
        let refresh = self.refresh.get_or_insert_with(|| {
            let agent = agent.clone();
            Box::pin(async move {
                while agent.refresh().await.is_err() {
                    tokio::time::sleep(TICK).await;
                }
            })
        });
        if refresh.as_mut().poll(context).is_ready() {
            self.refresh = Some(Box::pin(std::future::pending()));
            self.snapshot = agent.snapshot();
            self.machine.update(&self.snapshot, true);
            self.report_stack();
            return Poll::Ready(self.take_up_snapshot().map(drop));
        }
        if self.ends_as_of.is_some() && self.waiting_since.is_some_and(|since| since.elapsed() >= OUTAGE_LIMIT) {
            let cause = "the next batch needs word from the authority, which has not come";
            return Poll::Ready(Err(Error::Unreachable(cause.into())));
        }
        self.poll_tick(context)
    }

    fn poll_tick(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let due_at = ready!(self.ticks.poll_tick(context));
        // Time in which this process was stopped, or not being polled, says nothing about the stream.
        let waiting_since = self.waiting_since.filter(|_| due_at.elapsed() < QUIET).unwrap_or_else(Instant::now);
        self.waiting_since = Some(waiting_since);
        let now = self.take_up_snapshot()?;
        match self.route.check(Duration::ZERO) {
            Err(Error::Unreachable(_)) if self.ends_as_of.is_some() => self.route.check(OUTAGE_LIMIT)?,
            Err(Error::Unreachable(_)) | Ok(()) => {}
            Err(denied) => return Poll::Ready(Err(denied)),
        }
        if waiting_since.elapsed() >= QUIET {
            self.machine.handle_waiting(now);
        }
        Poll::Ready(Ok(()))
    }

    fn report_stack(&self) {
        let (mut reported, in_use) = (self.listener.stack.lock(), self.machine.stack_in_use());
        if reported.as_ref() != in_use {
            *reported = in_use.cloned();
            self.route.agent.report_soon();
        }
    }

    /// Returns the time, if the member may still read.
    fn take_up_snapshot(&mut self) -> Result<Time, Error> {
        let (newest, now) = (self.route.agent.snapshot(), self.route.agent.clock().now());
        if !Arc::ptr_eq(&newest, &self.snapshot) {
            self.machine.update(&newest, false);
            self.snapshot = newest;
        }
        self.machine.check(now).map(|()| now).map_err(|lapse| self.route.purpose.lapsed(lapse))
    }
}

fn claim(route: &Route, name: &str) -> Result<(String, Lock), Error> {
    check_label("durable", name).map_err(Error::from_name)?;
    let file = format!("positions/{}-{name}.position", route.stream);
    let lock = route.agent.home().try_lock(&file).map_err(Error::from_home)?;
    Ok((
        file,
        lock.ok_or_else(|| Error::InUse(format!("the durable subscription {name} is already running in this home")))?,
    ))
}

impl Stream for Subscription {
    type Item = Result<Delivery, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.poll_delivery(context).map(Result::transpose)
    }
}

impl fmt::Debug for Subscription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Subscription({})", self.route.purpose.stream)
    }
}
