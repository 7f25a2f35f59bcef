//! The downlink: the task that gives the stream's events to the hub, and saves the hub's state.
//!
//! The hub's state is saved before the subscription's position, so a crash repeats messages and loses none.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use sealbus::{Delivery, Error, Notice, SubscribeOptions, Subscription};
use sealbus_net::blocking;
use sealbus_node::Home;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout};

use super::context::{GRANT_RETRY_INTERVAL, GatewayContext};
use crate::error::GatewayError;

const SAVE_INTERVAL: Duration = Duration::from_secs(1);
/// The least ratio of the pause between saves to the time that one takes, so that a large state is saved less often.
const SAVE_SHARE: u32 = 10;
/// Deliveries that are handed to the hub under one lock.
const MAX_BURST: usize = 256;

/// The gateway's subscription, and the schedule for saving.
pub(super) struct Downlink {
    context: Arc<GatewayContext>,
    options: SubscribeOptions,
    /// `None` while the member has no grant to subscribe, and after a failed save.
    subscription: Option<Subscription>,
    home: Home,
    file: String,
    save_at: Instant,
    /// When to try subscribing again.
    ask_at: Instant,
    /// Whether deliveries have come since the position was last committed.
    has_uncommitted: bool,
    /// Whether the subscription is waiting for the authority.
    is_stalled: bool,
}

impl Downlink {
    /// Subscribes, and returns once the hub has all that the stream held. Lacking a grant is an error only if
    /// `is_needed`.
    pub(super) async fn start(
        context: Arc<GatewayContext>,
        options: SubscribeOptions,
        (home, file): (Home, String),
        is_needed: bool,
    ) -> Result<Self, GatewayError> {
        let (save_at, ask_at) = (Instant::now() + SAVE_INTERVAL, Instant::now() + GRANT_RETRY_INTERVAL);
        let mut this = Self {
            context,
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

    /// Runs until `halted`'s sender is dropped. Cancelling this future instead could leave a save under way.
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
        if self.context.hub.lock().is_congested(self.context.now()) {
            tokio::time::sleep(Duration::from_millis(2)).await;
        } else {
            self.pump(self.save_at.saturating_duration_since(Instant::now())).await?;
        }
        Ok(())
    }

    pub(super) async fn save(&mut self, is_final: bool) -> Result<(), GatewayError> {
        let (began_at, saved) = (Instant::now(), self.context.hub_with_current_grants().save(is_final));
        if let Some(saved) = saved {
            let (home, file) = (self.home.clone(), self.file.clone());
            // If the state cannot be written, drop the subscription, so that its position is not committed without the
            // state.
            blocking(move || home.write(&file, &saved)).await.inspect_err(|_| self.subscription = None)?;
        }
        if let Some(subscription) = self.subscription.as_mut().filter(|_| self.has_uncommitted) {
            subscription.commit().await?;
        }
        (self.has_uncommitted, self.save_at) =
            (false, Instant::now() + SAVE_INTERVAL.max(began_at.elapsed() * SAVE_SHARE));
        Ok(())
    }

    /// Subscribes and catches up. Clients may subscribe only afterwards, so that none takes an old message for a new
    /// one.
    async fn subscribe(&mut self) -> Result<(), GatewayError> {
        self.subscription = Some(self.context.client.subscribe(&self.context.stream, self.options.clone()).await?);
        let is_behind =
            |subscription: &Subscription| !subscription.is_caught_up() && subscription.check_connection().is_ok();
        while !self.is_stalled && self.subscription.as_ref().is_some_and(is_behind) {
            self.pump(Duration::from_millis(10)).await?;
        }
        self.context.hub.lock().may_subscribe = true;
        Ok(())
    }

    /// Gives the hub the deliveries that are ready, after waiting up to `limit` for the first.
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
        let (mut hub, now) = (self.context.hub_with_current_grants(), self.context.now());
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
                    matches!(notice, Notice::Erased { .. }).then(|| hub.repeat_erasures());
                    hub.notify(notice, now);
                }
            }
        }
        Ok(())
    }
}
