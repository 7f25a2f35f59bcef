//! A subscription in a mesh. Its peer forwards whether or not the application reads.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll, ready};

use parking_lot::Mutex;
use sealbus_model::Filter;
use sealbus_net::{OwnedTask, blocking};
use sealbus_proto::mesh::{Arrival, Machine, Peer, Reader};
use sealbus_proto::subscribe::Delivery;
use sealbus_proto::wire::routing::Need;
use tokio::sync::mpsc;

use super::{StartAt, SubscribeOptions};
use crate::Error;
use crate::mesh::{Node, Running};
use crate::transport::Target;

/// Arrivals that are opened in one go, and how many such lots are opened ahead of the application.
const LOT: usize = 4;
const READ_AHEAD: usize = 2;

type Lot = Result<Vec<Delivery>, Error>;

pub(super) struct Meshed {
    target: Target,
    running: Running<Peer>,
    opening: Arc<Opening>,
    lots: mpsc::Receiver<Lot>,
    pending: VecDeque<Delivery>,
    _opener: OwnedTask,
}

#[derive(Default)]
struct Opening {
    filters: Mutex<Arc<[Filter]>>,
    is_busy: AtomicBool,
}

impl Meshed {
    pub(super) async fn start(target: Target, options: SubscribeOptions) -> Result<Self, Error> {
        let (filters, library) = (Vec::from_iter(options.filter), target.agent.library());
        check_types(&target, &filters)?;
        let own_target = target.clone();
        let opening = Arc::new(Opening { filters: Mutex::new(filters.clone().into()), ..Opening::default() });
        let reader = Reader::new(target.agent.clock().now());
        let running =
            Running::start(target, |own, snapshot, now| Peer::begin(own, filters, Some(library), snapshot, now))
                .await?;
        let (sender, mut lots) = mpsc::channel(READ_AHEAD);
        if options.stop_at_end {
            lots.close();
        }
        let _opener = OwnedTask::spawn(opening.clone().run(reader, running.node.clone(), sender));
        let this = Self { target: own_target, running, opening, lots, pending: VecDeque::new(), _opener };
        this.await_places().await.map(|()| this)
    }

    pub(super) async fn set_filters(&mut self, filters: Vec<Filter>) -> Result<(), Error> {
        check_types(&self.target, &filters)?;
        *self.opening.filters.lock() = filters.clone().into();
        self.running.node.change(|peer, now| peer.set_filters(filters, now));
        self.await_places().await
    }

    pub(super) fn is_caught_up(&self) -> bool {
        self.running.node.with(|peer, now| peer.is_caught_up(now))
            && !self.opening.is_busy.load(SeqCst)
            && self.lots.is_empty()
            && self.pending.is_empty()
    }

    pub(super) fn poll_delivery(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Delivery>, Error>> {
        while self.pending.is_empty() {
            let Some(lot) = ready!(self.lots.poll_recv(context)) else { break };
            self.pending = lot?.into();
        }
        Poll::Ready(Ok(self.pending.pop_front()))
    }

    async fn await_places(&self) -> Result<(), Error> {
        self.running.node.wait_until(|peer| peer.is_ready(), |_, _| true).await
    }
}

impl Opening {
    async fn run(self: Arc<Self>, mut reader: Reader, node: Arc<Node<Peer>>, lots: mpsc::Sender<Lot>) {
        loop {
            let polled = node.polled.notified();
            let (arrivals, standing) = node.with(|peer, now| {
                let arrivals: Vec<Arrival> = std::iter::from_fn(|| peer.poll_arrival()).take(LOT).collect();
                self.is_busy.store(!arrivals.is_empty(), SeqCst);
                (arrivals, peer.base().check(now))
            });
            match standing {
                _ if !arrivals.is_empty() => node.poll_soon(),
                Err(halt) => return drop(lots.send(Err(node.give_up(halt).await)).await),
                Ok(()) => {
                    polled.await;
                    continue;
                }
            }
            let (filters, deliveries);
            filters = self.filters.lock().clone();
            (reader, deliveries) = blocking(move || {
                let mut deliveries = Vec::new();
                arrivals.into_iter().for_each(|arrival| reader.handle(arrival, &filters, &mut deliveries));
                (reader, deliveries)
            })
            .await;
            if !deliveries.is_empty() && lots.send(Ok(deliveries)).await.is_err() {
                return;
            }
        }
    }
}

pub(super) fn check_options(options: &SubscribeOptions, stream: &str) -> Result<(), Error> {
    let refusal = match options.need {
        _ if options.durable.is_some() => "has no log for a durable subscription to resume from",
        Need { rate: Some(_), .. } => "has no relay to thin it; a grant with a rate gives the same ticks",
        Need { paths: Some(2..), .. } | Need { max_latency: Some(_), .. } => "plans no routes, and mends its own",
        _ => {
            if options.start != StartAt::Now {
                tracing::warn!("{stream} retains nothing, so the subscription starts from now");
            }
            if options.stop_at_end {
                tracing::warn!("{stream} retains nothing, so its end is reached at once");
            }
            return Ok(());
        }
    };
    Err(Error::Invalid(format!("{stream} is a mesh, which {refusal}")))
}

/// A literal of another type than its indexed attribute could not be routed on.
fn check_types(target: &Target, filters: &[Filter]) -> Result<(), Error> {
    let snapshot = target.agent.snapshot();
    let Some(mesh) = snapshot.stream(target.stream).and_then(|access| access.stream.mesh.as_ref()) else {
        return Ok(());
    };
    let checked = filters.iter().try_for_each(|filter| mesh.settings.schema.check_types(filter));
    checked.map_err(|error| Error::Invalid(format!("in the filter, {error}")))
}
