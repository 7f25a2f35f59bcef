//! A subscription in a mesh. Its peer forwards whether or not the application reads.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll, ready};

use parking_lot::Mutex;
use sealbus_model::Filter;
use sealbus_net::{OwnedTask, blocking};
use sealbus_proto::mesh::{Arrival, Halt, MeshMachine, MeshReader, Peer};
use sealbus_proto::subscribe::Delivery;
use tokio::sync::mpsc;

use super::options::SubscribeOptions;
use crate::error::Error;
use crate::handle::StreamHandle;
use crate::mesh::{MeshNode, RunningNode};

/// How many arrivals are decrypted in one go.
const GROUP_SIZE: usize = 4;
/// How many such groups are decrypted ahead of the application.
const READ_AHEAD: usize = 2;

/// The deliveries from one group of arrivals, or the error that ends the subscription.
type DeliveryGroup = Result<Vec<Delivery>, Error>;

/// The driver of a subscription in a mesh.
pub(super) struct MeshSubscription {
    handle: StreamHandle,
    running: RunningNode<Peer>,
    decryption: Arc<Decryption>,
    groups: mpsc::Receiver<DeliveryGroup>,
    pending: VecDeque<Delivery>,
    _decryptor: OwnedTask,
}

/// The state that a subscription shares with the task that decrypts its arrivals.
#[derive(Default)]
struct Decryption {
    filters: Mutex<Arc<[Filter]>>,
    /// Whether the task holds arrivals that it has not yet passed on.
    is_busy: AtomicBool,
}

impl MeshSubscription {
    pub(super) async fn start(handle: StreamHandle, options: SubscribeOptions) -> Result<Self, Error> {
        let (filters, library) = (Vec::from_iter(options.filter), handle.agent.library());
        check_types(&handle, &filters)?;
        let own_handle = handle.clone();
        let decryption = Arc::new(Decryption { filters: Mutex::new(filters.clone().into()), ..Decryption::default() });
        let reader = MeshReader::new(handle.agent.clock().now());
        let running =
            RunningNode::start(handle, |own, snapshot, now| Peer::begin(own, filters, Some(library), snapshot, now))
                .await?;
        let (sender, mut groups) = mpsc::channel(READ_AHEAD);
        if options.stop_at_end {
            groups.close();
        }
        let _decryptor = OwnedTask::spawn(decryption.clone().run(reader, running.node.clone(), sender));
        let this = Self { handle: own_handle, running, decryption, groups, pending: VecDeque::new(), _decryptor };
        this.await_ready().await.map(|()| this)
    }

    pub(super) async fn set_filters(&mut self, filters: Vec<Filter>) -> Result<(), Error> {
        check_types(&self.handle, &filters)?;
        *self.decryption.filters.lock() = filters.clone().into();
        self.running.node.change(|peer, now| peer.set_filters(filters, now));
        self.await_ready().await
    }

    pub(super) fn is_caught_up(&self) -> bool {
        self.running.node.with(|peer, now| peer.is_caught_up(now))
            && !self.decryption.is_busy.load(SeqCst)
            && self.groups.is_empty()
            && self.pending.is_empty()
    }

    pub(super) fn poll_delivery(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Delivery>, Error>> {
        while self.pending.is_empty() {
            let Some(group) = ready!(self.groups.poll_recv(context)) else { break };
            self.pending = group?.into();
        }
        Poll::Ready(Ok(self.pending.pop_front()))
    }

    /// Waits until the peer is connected for all that its filters need.
    async fn await_ready(&self) -> Result<(), Error> {
        self.running.node.wait_until(|peer| peer.is_ready(), |_, _| true).await
    }
}

impl Decryption {
    async fn run(
        self: Arc<Self>,
        mut reader: MeshReader,
        node: Arc<MeshNode<Peer>>,
        groups: mpsc::Sender<DeliveryGroup>,
    ) {
        loop {
            let polled = node.polled.notified();
            // The stream's stack can gain an added module while the subscription runs.
            if let Err(error) = node.handle.check_features(&node.handle.agent.snapshot()) {
                return drop(groups.send(Err(error)).await);
            }
            let (arrivals, status) = node.with(|peer, now| {
                let arrivals: Vec<Arrival> = std::iter::from_fn(|| peer.poll_arrival()).take(GROUP_SIZE).collect();
                self.is_busy.store(!arrivals.is_empty(), SeqCst);
                (arrivals, peer.base().check(now))
            });
            match status {
                _ if !arrivals.is_empty() => node.poll_soon(),
                Err(Halt::Expired(expiry)) if node.handle.agent.may_renew(expiry) => {
                    polled.await;
                    continue;
                }
                Err(halt) => return drop(groups.send(Err(node.stop_error(halt).await)).await),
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
            if !deliveries.is_empty() && groups.send(Ok(deliveries)).await.is_err() {
                return;
            }
        }
    }
}

/// Refuses a filter that compares an indexed attribute with a literal of another type, which could not be routed on.
fn check_types(handle: &StreamHandle, filters: &[Filter]) -> Result<(), Error> {
    let snapshot = handle.agent.snapshot();
    let Some(mesh) = snapshot.stream(handle.stream).and_then(|access| access.stream.mesh.as_ref()) else {
        return Ok(());
    };
    let checked = filters.iter().try_for_each(|filter| mesh.settings.schema.check_types(filter));
    checked.map_err(|error| handle.usage.invalid(format!("in the filter, {error}")))
}
