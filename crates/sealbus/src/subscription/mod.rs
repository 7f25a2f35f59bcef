//! Subscribing.

mod admission;
mod brokered;
#[cfg_attr(not(feature = "mesh"), path = "no_mesh.rs")]
mod mesh;
mod options;
mod position;
mod relayed;

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use brokered::BrokerSubscription;
use futures_core::Stream;
use futures_core::future::BoxFuture;
use mesh::MeshSubscription;
pub use options::{StartAt, SubscribeOptions};
use position::{CommitFuture, PositionStore};
use relayed::RelaySubscription;
use sealbus_model::Filter;
use sealbus_node::Meter;
use sealbus_proto::subscribe::Delivery;
use sealbus_proto::wire::broker::filters_fit;
use sealbus_proto::wire::snapshot::Expiry;

use crate::error::{Error, StreamUse};
use crate::handle::StreamHandle;

/// A reader of one stream's events and notices, as a [`Stream`] or through [`Subscription::recv`]. An error ends it.
///
/// Reading slowly delays no one else, unless the stream is set to block.
pub struct Subscription {
    mode: SubscriptionMode,
    position_store: PositionStore,
    usage: StreamUse,
    meter: Arc<Meter>,
}

/// The driver of a subscription, which depends on the stream's mode. A carrier is read as a relay is.
enum SubscriptionMode {
    Relay(Box<RelaySubscription>),
    Broker(Box<BrokerSubscription>),
    Mesh(Box<MeshSubscription>),
}

impl Subscription {
    pub(crate) fn start(handle: StreamHandle, options: SubscribeOptions) -> BoxFuture<'static, Result<Self, Error>> {
        Box::pin(async move {
            let snapshot = handle.agent.snapshot();
            let access = snapshot.stream(handle.stream).ok_or(handle.usage.expired(Expiry::Revoked))?;
            handle.check_features(&snapshot)?;
            match access.stream.mesh {
                Some(_) => admission::check_mesh_options(&options, &handle)?,
                None => admission::check_need(access, &handle, options.need)?,
            }
            let (usage, mut position_store) =
                (handle.usage.clone(), PositionStore::claim(&handle, &access.stream, &options)?);
            let meter = handle.agent.meter(handle.stream);
            let mode = match access.stream.broker {
                None if access.stream.mesh.is_some() => {
                    SubscriptionMode::Mesh(MeshSubscription::start(handle, options).await?.into())
                }
                None => SubscriptionMode::Relay(
                    RelaySubscription::start(handle, options, &mut position_store).await?.into(),
                ),
                Some(_) => SubscriptionMode::Broker(
                    BrokerSubscription::start(handle, options, &mut position_store).await?.into(),
                ),
            };
            let mut subscription = Self { mode, position_store, usage, meter };
            // "From now" must mean this moment even if the process dies before its first event.
            if !subscription.position_store.is_resumed {
                subscription.commit().await?;
            }
            Ok(subscription)
        })
    }

    /// The next event or notice, or `None` after the last. It is safe to cancel.
    pub async fn recv(&mut self) -> Result<Option<Delivery>, Error> {
        poll_fn(|context| self.poll_delivery(context)).await
    }

    /// Replaces the filters. An event is delivered once if any matches it, and every event is if there are none.
    ///
    /// Each event that is published after this returns is judged by the new ones, and one that was on its way by
    /// either. There can be 1,024, with 64 KiB of text in all.
    pub async fn set_filters(&mut self, filters: impl IntoIterator<Item = Filter>) -> Result<(), Error> {
        let filters: Vec<Filter> = filters.into_iter().collect();
        if !filters_fit(filters.iter().map(|filter| filter.to_string().len())) {
            return Err(self.usage.invalid("a subscription has at most 1,024 filters, with 64 KiB of text in all"));
        }
        match &mut self.mode {
            SubscriptionMode::Relay(relayed) => relayed.set_filters(filters),
            SubscriptionMode::Broker(brokered) => brokered.set_filters(filters).await?,
            SubscriptionMode::Mesh(mesh) => mesh.set_filters(filters).await?,
        }
        Ok(())
    }

    /// Records, durably, that all deliveries so far have been dealt with. It does nothing unless the subscription
    /// is durable. What was delivered but not committed is delivered again after a restart.
    pub async fn commit(&mut self) -> Result<(), Error> {
        self.internal_deferred_commit().await
    }

    /// Returns a future that commits the present position when it is awaited, however much has been delivered by then.
    /// This is for the `sealbus` command, and no part of the stable API.
    #[doc(hidden)]
    pub fn internal_deferred_commit(&self) -> CommitFuture {
        match &self.mode {
            SubscriptionMode::Relay(relayed) => self.position_store.save(|| relayed.position()),
            SubscriptionMode::Broker(brokered) => self.position_store.save(|| brokered.position()),
            SubscriptionMode::Mesh(_) => Box::pin(async { Ok(()) }),
        }
    }

    /// Whether the relay says it holds events from before this subscription's start that the member could read.
    pub fn has_earlier_events(&self) -> bool {
        !self.position_store.is_resumed
            && match &self.mode {
                SubscriptionMode::Relay(relayed) => relayed.has_earlier,
                SubscriptionMode::Broker(brokered) => brokered.has_earlier,
                SubscriptionMode::Mesh(_) => false,
            }
    }

    /// Whether all that was stored when the subscription last connected has been dealt with.
    pub fn is_caught_up(&self) -> bool {
        match &self.mode {
            SubscriptionMode::Relay(relayed) => relayed.is_caught_up(),
            SubscriptionMode::Broker(brokered) => brokered.is_caught_up,
            SubscriptionMode::Mesh(mesh) => mesh.is_caught_up(),
        }
    }

    /// Fails, with the reason, while the subscription is reconnecting. It tells a quiet stream from a broken path.
    pub fn check_connection(&self) -> Result<(), Error> {
        let outage = match &self.mode {
            SubscriptionMode::Relay(relayed) => relayed.outage(tokio::time::Instant::now()),
            SubscriptionMode::Broker(brokered) => brokered.outage(),
            SubscriptionMode::Mesh(_) => None,
        };
        outage.map_or(Ok(()), |(_, reason)| Err(reason))
    }

    fn poll_delivery(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Delivery>, Error>> {
        let polled = match &mut self.mode {
            SubscriptionMode::Relay(relayed) => relayed.poll_delivery(context),
            SubscriptionMode::Broker(brokered) => brokered.poll_delivery(context),
            SubscriptionMode::Mesh(mesh) => mesh.poll_delivery(context),
        };
        if let Poll::Ready(Ok(Some(delivery))) = &polled {
            self.meter.count_delivery(delivery);
        }
        polled
    }
}

impl Stream for Subscription {
    type Item = Result<Delivery, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.poll_delivery(context).map(Result::transpose)
    }
}

impl fmt::Debug for Subscription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Subscription({})", self.usage.stream)
    }
}
