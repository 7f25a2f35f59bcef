//! The task that keeps a subscription connected to its broker.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sealbus_model::{Filter, Rate, Shape, Time};
use sealbus_net::{Backoff, Pacer};
use sealbus_node::Participant;
use sealbus_proto::broker::Outbox;
use sealbus_proto::broker::cells::{self, Inbox};
use sealbus_proto::subscribe::Place;
use sealbus_proto::wire;
use sealbus_proto::wire::broker::{Change, ControlMessage, MAX_MESSAGE_BYTES, Opening, ToSubscriber};
use sealbus_proto::wire::data::{Down, Intent, RelayError, Signal};
use sealbus_proto::wire::management::{Report, SubscriptionReport, ToAuthority};
use sealbus_proto::wire::snapshot::Snapshot;
use tokio::sync::mpsc;
use tokio::time::Instant;

use crate::transport::{Inbound, Leg, Outbound, Target};
use crate::{Error, SubscribeOptions};

/// How long a connection is kept once its broker's attestation is not known to hold. Making another checks the
/// certificate against this machine's clock, which the broker's host cannot stop.
const UNCONFIRMED_LIFETIME: Duration = Duration::from_secs(60);
const TICK: Duration = Duration::from_millis(250);

pub(super) struct Shared {
    pub(super) target: Target,
    pub(super) follows: bool,
    rate: Option<Rate>,
    pub(super) state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    filters: Vec<Filter>,
    /// How many times they have been set, and how many of those the broker has confirmed.
    requested: u64,
    pub(super) applied: u64,
    /// Of the present connection.
    outbox: Option<Outbox>,
    pub(super) outage: Option<(Instant, Error)>,
    has_connected: bool,
    has_warned: bool,
}

impl Shared {
    pub(super) fn new(target: Target, options: SubscribeOptions) -> Self {
        let state = State { filters: options.filter.into_iter().collect(), ..State::default() }.into();
        Self { target, follows: !options.stop_at_end, rate: options.need.rate, state }
    }

    /// Sends what differs, and returns the number of the request.
    pub(super) fn set_filters(&self, filters: Vec<Filter>) -> u64 {
        let state = &mut *self.state.lock();
        let differing =
            (0..filters.len().max(state.filters.len())).filter(|at| filters.get(*at) != state.filters.get(*at));
        let changes = differing.map(|at| (at as u32, filters.get(at).cloned())).collect();
        (state.filters, state.requested) = (filters, state.requested + 1);
        let change = Change { request: state.requested, filters: changes };
        state.outbox.iter().for_each(|outbox| outbox.push(wire::encode(&change).into()));
        state.requested
    }

    pub(super) async fn drive(self: Arc<Self>, mut place: Place, messages: mpsc::Sender<Vec<ToSubscriber>>) {
        let mut backoff = Backoff::default();
        while let Err(reason) = self.converse(&mut place, &messages).await {
            let pause = {
                let state = &mut *self.state.lock();
                let earlier = state.outage.take();
                let is_news = earlier.as_ref().is_none_or(|(_, earlier)| *earlier != reason);
                if state.has_connected && is_news && matches!(reason, Error::Unreachable(_)) {
                    tracing::warn!("{reason}; reconnecting");
                    state.has_warned = true;
                }
                earlier.is_none().then(|| backoff.reset());
                (state.outbox, state.outage) =
                    (None, Some((earlier.map_or_else(Instant::now, |(since, _)| since), reason)));
                backoff.next_pause()
            };
            tokio::time::sleep(pause).await;
        }
        self.state.lock().applied = u64::MAX;
    }

    /// Returns when there is no more to do.
    async fn converse(&self, place: &mut Place, messages: &mpsc::Sender<Vec<ToSubscriber>>) -> Result<(), Error> {
        let (leg, shape) = self.way()?;
        let mut connection = leg.open(Intent::Match).await?;
        let (outbox, rate, follow) = (Outbox::new(shape), self.rate, self.follows);
        let (filters, opened_with): (BTreeMap<u32, Filter>, _) = {
            let mut state = self.state.lock();
            state.outbox = Some(outbox.clone());
            ((0..).zip(state.filters.iter().cloned()).collect(), state.requested)
        };
        let opening = cells::encode_opening(&Opening { place: place.clone(), filters, rate, follow, shape });
        connection.outbound.send(&[opening]).await.map_err(|error| leg.failed(error))?;
        tokio::select! {
            ended = self.receive(&leg, &mut *connection.inbound, opened_with, place, messages) => ended,
            Err(error) = send(&mut *connection.outbound, Pacer::new(outbox, shape)) => Err(leg.failed(error)),
            Err(reason) = self.watch(&leg, shape) => Err(reason),
        }
    }

    fn way(&self) -> Result<(Arc<Leg>, Option<Shape>), Error> {
        let snapshot = self.target.agent.snapshot();
        let way =
            snapshot.stream(self.target.stream).and_then(|access| Some((access.paths.first()?, access.stream.broker?)));
        let (path, mode) = way.ok_or_else(|| self.target.has_no_relay())?;
        Ok((self.target.leg(path.clone(), Vec::new(), true), mode.shape))
    }

    /// Fails once this is no longer the broker to trust, or the shape to keep. The broker may never hear of either.
    async fn watch(&self, leg: &Leg, shape: Option<Shape>) -> Result<Infallible, Error> {
        let began = Instant::now();
        loop {
            tokio::time::sleep(TICK).await;
            let (present, present_shape) = self.way()?;
            let is_unconfirmed = self.target.attestation_ended().is_some() && began.elapsed() >= UNCONFIRMED_LIFETIME;
            if present.path != leg.path || present_shape != shape || is_unconfirmed {
                return Err(leg.failed("the stream's broker or its shape may have changed"));
            }
        }
    }

    async fn receive(
        &self,
        leg: &Leg,
        inbound: &mut dyn Inbound,
        opened_with: u64,
        place: &mut Place,
        sender: &mpsc::Sender<Vec<ToSubscriber>>,
    ) -> Result<(), Error> {
        let mut inbox = Inbox::new(MAX_MESSAGE_BYTES);
        loop {
            let frame = inbound.receive().await.map_err(|error| leg.failed(error))?;
            if let Down::Signal(Signal::Refused(refusal)) = frame {
                return Err(leg.refused(refusal).await);
            }
            let messages = inbox.handle(frame).and_then(|all| all.into_iter().map(ToSubscriber::decode).collect());
            let messages: Vec<ToSubscriber> = messages.map_err(|error| leg.failed(error))?;
            let ending = match messages.last() {
                None => continue,
                Some(ToSubscriber::Control(ControlMessage::Refused(refusal))) => Some(Err(*refusal)),
                Some(_) => messages.contains(&ToSubscriber::Control(ControlMessage::End)).then_some(Ok(())),
            };
            // The place must not pass what has been handed on, wherever this is cancelled.
            let Ok(room) = sender.reserve().await else { return Ok(()) };
            messages.iter().for_each(|message| self.note(message, opened_with, place));
            let kept: Vec<_> = messages
                .into_iter()
                .filter(|one| !matches!(one, ToSubscriber::Control(ControlMessage::Refused(_))))
                .collect();
            room.send(kept);
            match ending {
                Some(Err(refusal @ RelayError::TooMany)) => return Err(Error::NotAdmitted(refusal.to_string())),
                Some(Err(refusal)) => return Err(leg.refused(refusal).await),
                Some(Ok(())) => return Ok(()),
                None => {}
            }
        }
    }

    fn note(&self, message: &ToSubscriber, opened_with: u64, place: &mut Place) {
        let ToSubscriber::Control(word) = message else { return };
        let mut state = self.state.lock();
        match word {
            ControlMessage::Subscribed { .. } => {
                if std::mem::take(&mut state.has_warned) {
                    tracing::info!("reconnected to the broker of {}", self.target.purpose.stream);
                }
                (state.outage, state.has_connected, state.applied) = (None, true, opened_with.max(state.applied));
            }
            ControlMessage::Applied { request } => state.applied = *request,
            ControlMessage::Progress(progress) => drop(place.apply(progress.clone())),
            _ => {}
        }
    }
}

async fn send(outbound: &mut dyn Outbound, mut pacer: Pacer) -> std::io::Result<Infallible> {
    loop {
        outbound.send(&[pacer.next().await]).await?;
    }
}

/// The authority is told that this process subscribes, and nothing that depends on what it is sent.
impl Participant for Shared {
    fn apply(&self, _: &Snapshot, _: Time) -> Vec<ToAuthority> {
        Vec::new()
    }

    fn describe(&self, report: &mut Report) {
        let (stack, need, paths) = Default::default();
        report.subscribing.push(SubscriptionReport {
            key: None,
            stream: self.target.stream,
            stack,
            need,
            paths,
            foreign_messages: 0,
        });
    }
}
