//! From the stream to the hub, and from the hub to the disk.
//!
//! The hub's state is saved before the subscription's position, so a crash repeats messages and loses none.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use sealbus::{Delivery, Error, Notice, SubscribeOptions, Subscription};
use sealbus_net::{blocking, system_time};
use sealbus_node::Home;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout};

use super::{GRANT_RETRY_INTERVAL, Shared};
use crate::GatewayError;

const SAVE_INTERVAL: Duration = Duration::from_secs(1);
/// A large state is saved less often, so that saving takes at most this part of the time.
const SAVE_SHARE: u32 = 10;
/// Deliveries that are handed to the hub under one lock.
const MAX_BURST: usize = 256;

pub(super) struct Downlink {
    shared: Arc<Shared>,
    options: SubscribeOptions,
    subscription: Option<Subscription>,
    home: Home,
    file: String,
    save_at: Instant,
    ask_at: Instant,
    has_uncommitted: bool,
    is_stalled: bool,
}

impl Downlink {
    /// Returns once the hub has all that the stream held. It fails if the member has no grant and `is_needed`.
    pub(super) async fn start(
        shared: Arc<Shared>,
        options: SubscribeOptions,
        (home, file): (Home, String),
        is_needed: bool,
    ) -> Result<Self, GatewayError> {
        let (save_at, ask_at) = (Instant::now() + SAVE_INTERVAL, Instant::now() + GRANT_RETRY_INTERVAL);
        let mut this = Self {
            shared,
            options,
            subscription: None,
            home,
            file,
            save_at,
            ask_at,
            has_uncommitted: false,
            is_stalled: false,
        };
        match this.subscribe().await {
            Err(GatewayError::Client(Error::MayNotSubscribe { .. })) if !is_needed => {}
            outcome => outcome?,
        }
        this.save(false).await?;
        Ok(this)
    }

    /// Until `halted`'s sender is dropped. Cancelling it instead could leave a save under way.
    pub(super) async fn run(&mut self, mut halted: oneshot::Receiver<()>) -> Result<(), GatewayError> {
        loop {
            tokio::select! {
                outcome = self.step() => outcome?,
                _ = &mut halted => return Ok(()),
            }
            if Instant::now() >= self.save_at {
                self.save(false).await?;
            }
        }
    }

    async fn step(&mut self) -> Result<(), GatewayError> {
        if self.subscription.is_none() && Instant::now() >= self.ask_at {
            if self.subscribe().await.is_ok() {
                tracing::info!("clients may now subscribe");
            }
            self.ask_at = Instant::now() + GRANT_RETRY_INTERVAL;
        }
        if self.shared.hub.lock().is_congested(system_time()) {
            tokio::time::sleep(Duration::from_millis(2)).await;
        } else {
            self.pump(self.save_at.saturating_duration_since(Instant::now())).await?;
        }
        Ok(())
    }

    pub(super) async fn save(&mut self, is_final: bool) -> Result<(), GatewayError> {
        let (began_at, saved) = (Instant::now(), self.shared.covered_hub().save(is_final));
        if let Some(saved) = saved {
            let (home, file) = (self.home.clone(), self.file.clone());
            // After a failure, the position must not move on without it.
            blocking(move || home.write(&file, &saved)).await.inspect_err(|_| self.subscription = None)?;
        }
        if let Some(subscription) = self.subscription.as_mut().filter(|_| self.has_uncommitted) {
            subscription.commit().await?;
        }
        (self.has_uncommitted, self.save_at) =
            (false, Instant::now() + SAVE_INTERVAL.max(began_at.elapsed() * SAVE_SHARE));
        Ok(())
    }

    /// Clients may subscribe only afterwards, so that none takes an old message for a new one.
    async fn subscribe(&mut self) -> Result<(), GatewayError> {
        self.subscription = Some(self.shared.client.subscribe(&self.shared.stream, self.options.clone()).await?);
        let is_behind =
            |subscription: &Subscription| !subscription.is_caught_up() && subscription.check_connection().is_ok();
        while !self.is_stalled && self.subscription.as_ref().is_some_and(is_behind) {
            self.pump(Duration::from_millis(10)).await?;
        }
        self.shared.hub.lock().may_subscribe = true;
        Ok(())
    }

    /// Hands over what is ready, after waiting up to `limit` for the first.
    async fn pump(&mut self, limit: Duration) -> Result<(), Error> {
        let Some(subscription) = &mut self.subscription else {
            tokio::time::sleep(limit).await;
            return Ok(());
        };
        // Deliveries may be ready for ever, and other work on this thread must have its turn.
        tokio::task::yield_now().await;
        let first = timeout(limit, subscription.recv()).await.ok();
        let later = std::iter::from_fn(|| subscription.recv().now_or_never());
        let burst: Vec<_> = first.into_iter().chain(later).take(MAX_BURST).collect();
        let (mut hub, now) = (self.shared.covered_hub(), system_time());
        for delivery in burst {
            let delivery = delivery?.ok_or_else(|| Error::Unreachable("the subscription has ended".into()))?;
            self.has_uncommitted = true;
            self.is_stalled = matches!(delivery, Delivery::Notice(Notice::AwaitingAuthority { .. }));
            match delivery {
                Delivery::Event(received) if hub.admits(received.internal_view(), &received.event, now) => {
                    hub.deliver(&received.event, now)
                }
                Delivery::Event(_) => {}
                Delivery::Notice(notice) => {
                    tracing::warn!("{notice}");
                    hub.notify(notice, now);
                }
            }
        }
        Ok(())
    }
}
