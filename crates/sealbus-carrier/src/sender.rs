//! Sending a publisher's batches to its carrier.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::try_join_all;
use sealbus_crypto::batch::Batch;
use sealbus_model::{NodeId, ViewId};
use sealbus_net::OwnedTask;
use sealbus_proto::carrier::{CarrierMessage, Topic};
use sealbus_proto::wire;
use sealbus_proto::wire::carrier::MAX_MESSAGE_BYTES;
use sealbus_proto::wire::data::PolicyOffer;
use sealbus_proto::wire::policy::OFFER_DELAY;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::bus::Bus;
use crate::context::StreamContext;
use crate::health::failure;
use crate::live;
use crate::nats::Log;

/// A publisher's connection to its carrier.
pub struct Sender {
    context: StreamContext,
    destination: Destination,
    /// The task that receives policies, and answers requests to resend.
    _task: OwnedTask,
}

/// The place where a sender puts batches: JetStream's log, or live topics.
enum Destination {
    Log(Box<Log>),
    Live(Arc<Bus>),
}

/// The policies that the authority leaves on a carrier for one publisher.
pub struct PolicyFeed {
    /// What was there when the publisher connected. `None` once it has been returned.
    first: Option<Option<Bytes>>,
    later: watch::Receiver<Option<Bytes>>,
    /// When to return the one that has come since.
    due_at: Option<Instant>,
}

impl PolicyFeed {
    /// Waits for the next offer. The first comes at once, and is empty if the carrier had none. It is safe to cancel.
    pub async fn next(&mut self) -> io::Result<PolicyOffer> {
        let posted = match self.first.take() {
            Some(first) => first,
            None => {
                if self.due_at.is_none() {
                    self.later.changed().await.map_err(|_| failure("the connection was lost"))?;
                }
                tokio::time::sleep_until(*self.due_at.get_or_insert(Instant::now() + OFFER_DELAY)).await;
                self.due_at = None;
                self.later.borrow_and_update().clone()
            }
        };
        // Any member can write here, so only what the authority has sealed counts.
        let offer: PolicyOffer = posted.and_then(|posted| wire::decode(&posted).ok()).unwrap_or_default();
        Ok(PolicyOffer { version: 0, ..offer })
    }
}

impl Sender {
    pub(crate) async fn open(context: StreamContext, publisher: NodeId) -> io::Result<(Self, PolicyFeed)> {
        let (posts, later) = watch::channel(None);
        let (destination, first, _task) = if context.via.has_log {
            let log = Log::open(&context).await?;
            let (first, task) = log.follow_policy(&context, publisher, posts).await?;
            (Destination::Log(log.into()), first, task)
        } else {
            let bus = Arc::new(Bus::open(&context, &[Topic::ResendRequests, Topic::Policy(Some(publisher))]).await?);
            // A retained message has come by now, since the echo that opened the connection was sent after it.
            let first = bus.inbox.take_last(&context.wrapping.name(Topic::Policy(Some(publisher))));
            let task = OwnedTask::spawn(live::serve_publisher(context.clone(), bus.clone(), posts));
            (Destination::Live(bus), first, task)
        };
        Ok((Self { context, destination, _task }, PolicyFeed { first: Some(first), later, due_at: None }))
    }

    /// The most to pass to one `send`. Each waits for the carrier's answer, so this bounds what one round trip moves.
    pub fn max_send_bytes(&self) -> usize {
        let carrier = &self.context.via.carrier;
        if carrier.pause_after(1).is_zero() { MAX_MESSAGE_BYTES as usize } else { carrier.max_batch_bytes() }
    }

    /// Sends batches, and waits until the carrier has taken them all. Returns the last one's number, if there are any.
    pub async fn send(&mut self, batches: &[Bytes]) -> io::Result<Option<u64>> {
        let batches: Vec<Batch> =
            batches.iter().cloned().map(Batch::decode).collect::<Result<_, _>>().map_err(failure)?;
        let mut views = self.context.wrapping.split(&batches).map_err(failure)?;
        match &self.destination {
            Destination::Log(log) => {
                // A new leader may have a later message and lack an earlier one, so each view has one under way.
                let append_in_order = async |messages: Vec<CarrierMessage>| {
                    for message in messages {
                        log.append(message).await?;
                    }
                    io::Result::Ok(())
                };
                // What the full view has must be in every other, since a run is resumed from there.
                let full = views.remove(&ViewId::FULL).unwrap_or_default();
                try_join_all(views.into_values().map(&append_in_order)).await?;
                append_in_order(full).await?;
            }
            Destination::Live(bus) => {
                batches.iter().for_each(|batch| self.context.state.sent.lock().keep(batch));
                bus.publish(views.into_values().flatten().collect()).await?;
            }
        }
        Ok(batches.last().map(|last| last.header().number))
    }
}
