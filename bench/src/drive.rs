//! One round: a publisher and its subscribers, driven in the same way whatever the system.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use crate::load;

/// How many steps a publisher may be ahead of its subscribers. Some systems drop what a subscriber is too slow for.
const WINDOW_STEPS: usize = 112;
const STEP_BYTES: usize = 200 << 10;
const MAX_STEP_EVENTS: usize = 1024;
/// The share of a paced round, as one in this many events, that is left uncounted at its start.
const WARM_UP_SHARE: usize = 10;
pub const ROUND_LIMIT: Duration = Duration::from_secs(300);

/// The workload of one round.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Workload {
    pub bytes: usize,
    pub events: u64,
    pub subscribers: usize,
    /// The rate at which to publish. `None` publishes as fast as events are taken.
    pub per_second: Option<u32>,
}

/// The throughput and latency measured in one round.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Outcome {
    pub deliveries_per_second: f64,
    /// The median delay from when an event was due to be sent, so a stall counts against all that it delays. Zero
    /// unless the round is paced.
    pub median_micros: f64,
    pub p99_micros: f64,
}

/// The publishing client of a system under test.
pub trait EventSender: Send + 'static {
    fn send(&mut self, event: Bytes) -> impl Future<Output = Result<()>> + Send;

    /// Returns when every event has left, or has been acknowledged if the system does that.
    fn flush(&mut self) -> impl Future<Output = Result<()>> + Send;
}

/// A subscribing client of a system under test.
pub trait EventReceiver: Send + 'static {
    /// Gives the next event to `check`.
    fn receive(&mut self, check: impl FnOnce(&[u8]) -> Result<()> + Send) -> impl Future<Output = Result<()>> + Send;
}

impl Workload {
    /// How many events one unit of flow-control credit covers.
    fn step(&self) -> u64 {
        (STEP_BYTES / self.bytes).min(MAX_STEP_EVENTS) as u64
    }

    fn due(&self, number: u64, start: Instant) -> Option<Instant> {
        self.per_second.map(|rate| start + Duration::from_nanos(number * 1_000_000_000 / u64::from(rate)))
    }
}

/// Runs one round. It returns the sender too, since closing that could lose what its server has yet to read.
pub async fn run<O: EventSender>(
    work: Workload,
    mut sender: O,
    receivers: Vec<impl EventReceiver>,
) -> Result<(Outcome, O)> {
    let (start, mut receiving, mut credits) = (Instant::now(), JoinSet::new(), Vec::new());
    for receiver in receivers {
        let credit = Arc::new(Semaphore::new(WINDOW_STEPS));
        credits.push(credit.clone());
        receiving.spawn(receive(work, receiver, credit, start));
    }
    let sending = async move { send(work, &mut sender, &credits, start).await.map(|()| sender) };
    // Tokio's timers are too coarse to pace by, so a paced publisher sleeps on a thread of its own.
    let sending = match work.per_second {
        Some(_) => tokio::task::spawn_blocking(|| Handle::current().block_on(sending)),
        None => tokio::spawn(sending),
    };
    let received = async {
        let mut delays = Vec::new();
        while let Some(one) = receiving.join_next().await {
            delays.extend(one??);
        }
        anyhow::Ok(delays)
    };
    let both = async { tokio::try_join!(received, async { sending.await? }) };
    let (mut delays, sender) = tokio::time::timeout(ROUND_LIMIT, both).await.context("a round did not finish")??;
    let deliveries_per_second = work.events as f64 * work.subscribers as f64 / start.elapsed().as_secs_f64();
    delays.sort_unstable();
    let micros = |percent: usize| delays.get(delays.len() * percent / 100).map_or(0.0, Duration::as_secs_f64) * 1e6;
    Ok((Outcome { deliveries_per_second, median_micros: micros(50), p99_micros: micros(99) }, sender))
}

async fn send(work: Workload, sender: &mut impl EventSender, credits: &[Arc<Semaphore>], start: Instant) -> Result<()> {
    let step = work.step();
    for first in (0..work.events).step_by(step as usize) {
        for credit in credits {
            credit.acquire().await?.forget();
        }
        for number in first..work.events.min(first + step) {
            if let Some(due) = work.due(number, start) {
                std::thread::sleep(due.saturating_duration_since(Instant::now()));
            }
            sender.send(load::event(number, work.bytes)).await?;
        }
    }
    sender.flush().await
}

async fn receive(
    work: Workload,
    mut receiver: impl EventReceiver,
    credit: Arc<Semaphore>,
    start: Instant,
) -> Result<Vec<Duration>> {
    let (step, mut delays) = (work.step(), Vec::new());
    for first in (0..work.events).step_by(step as usize) {
        for number in first..work.events.min(first + step) {
            receiver.receive(|received| load::check(number, work.bytes, received)).await?;
            delays.extend(work.due(number, start).map(|due| due.elapsed()));
        }
        credit.add_permits(1);
    }
    Ok(delays.split_off(delays.len() / WARM_UP_SHARE))
}
