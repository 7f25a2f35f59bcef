//! Subscribing.

mod admission;
mod brokered;
mod durable;
mod meshed;
mod options;
mod relayed;

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use brokered::Brokered;
use durable::{Durable, Saving};
use futures_core::Stream;
use meshed::Meshed;
pub use options::{StartAt, SubscribeOptions};
use relayed::Relayed;
use sealbus_model::Filter;
use sealbus_node::Meter;
use sealbus_proto::subscribe::Delivery;
use sealbus_proto::wire::broker::are_few_enough;
use sealbus_proto::wire::snapshot::Expiry;

use crate::Error;
use crate::transport::Target;

/// Events and notices from one stream, as a [`Stream`] or through [`Subscription::recv`]. An error ends it.
///
/// Reading slowly delays no one else, unless the stream is set to block.
pub struct Subscription {
    mode: Mode,
    durable: Durable,
    stream: String,
    meter: Arc<Meter>,
}

enum Mode {
    Relay(Box<Relayed>),
    Broker(Box<Brokered>),
    Mesh(Box<Meshed>),
}

impl Subscription {
    pub(crate) async fn start(target: Target, options: SubscribeOptions) -> Result<Self, Error> {
        let snapshot = target.agent.snapshot();
        let access = snapshot.stream(target.stream).ok_or(target.purpose.lapsed(Expiry::Revoked))?;
        match access.stream.mesh {
            Some(_) => meshed::check_options(&options, &target.purpose.stream)?,
            None => admission::check_need(access, &target, options.need)?,
        }
        let (stream, mut durable) = (target.purpose.stream.clone(), Durable::claim(&target, &access.stream, &options)?);
        let meter = target.agent.meter(target.stream);
        let mode = match access.stream.broker {
            None if access.stream.mesh.is_some() => Mode::Mesh(Meshed::start(target, options).await?.into()),
            None => Mode::Relay(Relayed::start(target, options, &mut durable).await?.into()),
            Some(_) => Mode::Broker(Brokered::start(target, options, &mut durable).await?.into()),
        };
        let mut subscription = Self { mode, durable, stream, meter };
        // "From now" must mean this moment even if the process dies before its first event.
        if !subscription.durable.is_resumed {
            subscription.commit().await?;
        }
        Ok(subscription)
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
        if !are_few_enough(filters.iter().map(|filter| filter.to_string().len())) {
            return Err(Error::Invalid("a subscription has at most 1,024 filters, with 64 KiB of text in all".into()));
        }
        match &mut self.mode {
            Mode::Relay(relayed) => relayed.set_filters(filters),
            Mode::Broker(brokered) => brokered.set_filters(filters).await?,
            Mode::Mesh(meshed) => meshed.set_filters(filters).await?,
        }
        Ok(())
    }

    /// Records, durably, that all deliveries so far have been dealt with. It does nothing unless the subscription
    /// is durable. What was delivered but not committed is delivered again after a restart.
    pub async fn commit(&mut self) -> Result<(), Error> {
        self.internal_deferred_commit().await
    }

    /// For the `sealbus` command: a future that commits the present position when it is awaited, however much has been
    /// delivered by then. It is no part of the stable API.
    #[doc(hidden)]
    pub fn internal_deferred_commit(&self) -> Saving {
        match &self.mode {
            Mode::Relay(relayed) => self.durable.save(|| relayed.position()),
            Mode::Broker(brokered) => self.durable.save(|| brokered.position()),
            Mode::Mesh(_) => Box::pin(async { Ok(()) }),
        }
    }

    /// Whether the relay says it holds events from before this subscription's start that the member could read.
    pub fn has_earlier_events(&self) -> bool {
        !self.durable.is_resumed
            && match &self.mode {
                Mode::Relay(relayed) => relayed.has_earlier,
                Mode::Broker(brokered) => brokered.has_earlier,
                Mode::Mesh(_) => false,
            }
    }

    /// Whether all that was stored when the subscription last connected has been dealt with.
    pub fn is_caught_up(&self) -> bool {
        match &self.mode {
            Mode::Relay(relayed) => relayed.is_caught_up(),
            Mode::Broker(brokered) => brokered.is_caught_up,
            Mode::Mesh(meshed) => meshed.is_caught_up(),
        }
    }

    /// Fails, with the reason, while the subscription is reconnecting. It tells a quiet stream from a broken path.
    pub fn check_connection(&self) -> Result<(), Error> {
        let outage = match &self.mode {
            Mode::Relay(relayed) => relayed.outage(tokio::time::Instant::now()),
            Mode::Broker(brokered) => brokered.outage(),
            Mode::Mesh(_) => None,
        };
        outage.map_or(Ok(()), |(_, reason)| Err(reason))
    }

    fn poll_delivery(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Delivery>, Error>> {
        let polled = match &mut self.mode {
            Mode::Relay(relayed) => relayed.poll_delivery(context),
            Mode::Broker(brokered) => brokered.poll_delivery(context),
            Mode::Mesh(meshed) => meshed.poll_delivery(context),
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
        write!(f, "Subscription({})", self.stream)
    }
}
