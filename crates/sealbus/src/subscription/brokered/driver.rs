//! The task that keeps a subscription connected to its broker.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use sealbus_model::{Filter, Rate, Time, TrafficShape};
use sealbus_net::Pacer;
use sealbus_node::Participant;
use sealbus_proto::broker::Outbox;
use sealbus_proto::broker::cells::{self, CellDecoder};
use sealbus_proto::subscribe::BrokerPosition;
use sealbus_proto::wire;
use sealbus_proto::wire::broker::{BrokerRequest, ControlMessage, FilterChange, MAX_MESSAGE_BYTES, ToSubscriber};
use sealbus_proto::wire::data::{Intent, RelayError, RelayFrame, Signal};
use sealbus_proto::wire::management::{Report, SubscriptionReport, ToAuthority};
use sealbus_proto::wire::snapshot::Snapshot;
use tokio::sync::mpsc;
use tokio::time::Instant;

use crate::error::Error;
use crate::handle::StreamHandle;
use crate::subscription::options::SubscribeOptions;
use crate::transport::{Connection, Connector, Inbound, Outbound, Session, Supervisor};

/// How long a connection is kept once its broker's attestation is not known to hold. Making another checks the
/// certificate against this machine's clock, which the broker's host cannot stop.
const UNCONFIRMED_LIFETIME: Duration = Duration::from_secs(60);
const TICK: Duration = Duration::from_millis(250);

/// A subscription's link to its broker, shared with the task that keeps it connected.
pub(super) struct BrokerLink {
    pub(super) handle: StreamHandle,
    connector: Connector,
    pub(super) supervisor: Supervisor,
    pub(super) follows: bool,
    rate: Option<Rate>,
    pub(super) state: Mutex<BrokerLinkState>,
}

/// The part of a [`BrokerLink`] that changes.
#[derive(Default)]
pub(super) struct BrokerLinkState {
    filters: Vec<Filter>,
    /// How many times the filters have been set.
    requested: u64,
    /// How many of those requests the broker has confirmed.
    pub(super) applied: u64,
    /// The queue of messages to the broker. `None` between connections.
    outbox: Option<Outbox>,
}

/// The work of a subscription's task. Each connection goes on from `place`.
struct Following {
    link: Arc<BrokerLink>,
    place: BrokerPosition,
    messages: mpsc::Sender<Vec<ToSubscriber>>,
}

#[async_trait]
impl Session for Following {
    async fn attempt(&mut self) -> Result<(), Error> {
        self.link.run_connection(&mut self.place, &self.messages).await
    }

    async fn handle_failure(&mut self, _: &Error) -> bool {
        self.link.state.lock().outbox = None;
        true
    }
}

impl BrokerLink {
    pub(super) fn new(handle: StreamHandle, options: SubscribeOptions) -> Self {
        let state =
            BrokerLinkState { filters: options.filter.into_iter().collect(), ..BrokerLinkState::default() }.into();
        Self {
            connector: Connector::new(&handle),
            supervisor: Supervisor::new(&handle, true),
            handle,
            follows: !options.stop_at_end,
            rate: options.need.rate,
            state,
        }
    }

    /// Sends the broker the filters that differ, and returns the number of the request.
    pub(super) fn set_filters(&self, filters: Vec<Filter>) -> u64 {
        let state = &mut *self.state.lock();
        let differing =
            (0..filters.len().max(state.filters.len())).filter(|at| filters.get(*at) != state.filters.get(*at));
        let changes = differing.map(|at| (at as u32, filters.get(at).cloned())).collect();
        (state.filters, state.requested) = (filters, state.requested + 1);
        let change = FilterChange { request: state.requested, filters: changes };
        state.outbox.iter().for_each(|outbox| outbox.push(wire::encode(&change).into()));
        state.requested
    }

    pub(super) async fn drive(self: Arc<Self>, place: BrokerPosition, messages: mpsc::Sender<Vec<ToSubscriber>>) {
        let _ = self.supervisor.run(&mut Following { link: self.clone(), place, messages }).await;
        self.state.lock().applied = u64::MAX;
    }

    /// Makes one connection and serves it. Returns `Ok` when the subscription needs no more.
    async fn run_connection(
        &self,
        place: &mut BrokerPosition,
        messages: &mpsc::Sender<Vec<ToSubscriber>>,
    ) -> Result<(), Error> {
        let (connection, shape) = self.connection_and_shape()?;
        let mut channel = connection.open(Intent::Match).await?;
        let (outbox, rate, follow) = (Outbox::new(shape), self.rate, self.follows);
        let (filters, opened_with): (BTreeMap<u32, Filter>, _) = {
            let mut state = self.state.lock();
            state.outbox = Some(outbox.clone());
            ((0..).zip(state.filters.iter().cloned()).collect(), state.requested)
        };
        let opening = cells::encode_opening(BrokerRequest { place: place.clone(), filters, rate, follow, shape });
        channel.outbound.send(&[opening]).await.map_err(|error| connection.failed(error))?;
        tokio::select! {
            ended = self.receive(&connection, &mut *channel.inbound, opened_with, place, messages) => ended,
            Err(error) = send(&mut *channel.outbound, Pacer::new(outbox, shape)) => Err(connection.failed(error)),
            Err(reason) = self.watch(&connection, shape) => Err(reason),
        }
    }

    fn connection_and_shape(&self) -> Result<(Arc<Connection>, Option<TrafficShape>), Error> {
        let snapshot = self.handle.agent.snapshot();
        let connection_and_shape =
            snapshot.stream(self.handle.stream).and_then(|access| Some((access.paths.first()?, access.stream.broker?)));
        let (path, mode) = connection_and_shape.ok_or_else(|| self.handle.no_relay_error())?;
        Ok((self.connector.connection(path.clone()), mode.shape))
    }

    /// Fails once the stream's broker or its shape has changed, or its attestation is in doubt. The broker itself may
    /// never hear of any of these.
    async fn watch(&self, connection: &Connection, shape: Option<TrafficShape>) -> Result<Infallible, Error> {
        let began = Instant::now();
        loop {
            tokio::time::sleep(TICK).await;
            let (present, present_shape) = self.connection_and_shape()?;
            let is_unconfirmed = self.handle.attestation_ended().is_some() && began.elapsed() >= UNCONFIRMED_LIFETIME;
            if present.path != connection.path || present_shape != shape || is_unconfirmed {
                return Err(connection.failed("the stream's broker or its shape may have changed"));
            }
        }
    }

    async fn receive(
        &self,
        connection: &Connection,
        inbound: &mut dyn Inbound,
        opened_with: u64,
        place: &mut BrokerPosition,
        sender: &mpsc::Sender<Vec<ToSubscriber>>,
    ) -> Result<(), Error> {
        let mut inbox = CellDecoder::new(MAX_MESSAGE_BYTES);
        loop {
            let frame = inbound.receive().await.map_err(|error| connection.failed(error))?;
            if let RelayFrame::Signal(Signal::Refused(refusal)) = frame {
                return Err(connection.refused(refusal).await);
            }
            let messages = inbox.handle(frame).and_then(|all| all.into_iter().map(ToSubscriber::decode).collect());
            let messages: Vec<ToSubscriber> = messages.map_err(|error| connection.failed(error))?;
            let ending = match messages.last() {
                None => continue,
                Some(ToSubscriber::Control(ControlMessage::Refused(refusal))) => Some(Err(*refusal)),
                Some(_) => messages.contains(&ToSubscriber::Control(ControlMessage::End)).then_some(Ok(())),
            };
            // The saved place must not pass what has been handed on, wherever this is cancelled.
            let Ok(room) = sender.reserve().await else { return Ok(()) };
            messages.iter().for_each(|message| self.note(message, opened_with, place));
            let kept: Vec<_> = messages
                .into_iter()
                .filter(|one| !matches!(one, ToSubscriber::Control(ControlMessage::Refused(_))))
                .collect();
            room.send(kept);
            match ending {
                Some(Err(refusal @ RelayError::TooMany)) => {
                    return Err(self.handle.usage.not_admitted(refusal.to_string()));
                }
                Some(Err(refusal)) => return Err(connection.refused(refusal).await),
                Some(Ok(())) => return Ok(()),
                None => {}
            }
        }
    }

    /// Keeps the place and the state of the link up to date with a message that is handed on.
    fn note(&self, message: &ToSubscriber, opened_with: u64, place: &mut BrokerPosition) {
        let control = match message {
            ToSubscriber::Event(event) => return place.note_event(event),
            ToSubscriber::Control(control) => control,
        };
        let mut state = self.state.lock();
        match control {
            ControlMessage::Subscribed { .. } => {
                let describe = || format!("the broker of {}", self.handle.usage.stream);
                self.supervisor.record_connection(describe);
                self.supervisor.record_progress(describe);
                state.applied = opened_with.max(state.applied);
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
impl Participant for BrokerLink {
    fn apply(&self, _: &Snapshot, _: Time) -> Vec<ToAuthority> {
        Vec::new()
    }

    fn describe(&self, report: &mut Report) {
        let (stack, need, paths) = Default::default();
        report.subscribing.push(SubscriptionReport {
            key: None,
            stream: self.handle.stream,
            stack,
            need,
            paths,
            foreign_messages: 0,
        });
    }
}
