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

/// Some systems drop what a subscriber is too slow for, so every publisher is kept this close to its subscribers.
const WINDOW_STEPS: usize = 112;
const STEP_BYTES: usize = 200 << 10;
const MAX_STEP_EVENTS: usize = 1024;
/// The first part of a paced round is not counted.
const WARM_UP_SHARE: usize = 10;
pub const ROUND_LIMIT: Duration = Duration::from_secs(300);

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Work {
    pub bytes: usize,
    pub events: u64,
    pub subscribers: usize,
    /// Without it, events are published as fast as they are taken.
    pub per_second: Option<u32>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Outcome {
    pub deliveries_per_second: f64,
    /// From when each event was due to be sent, so a stall counts against all that it delays. Zero unless paced.
    pub median_micros: f64,
    pub p99_micros: f64,
}

pub trait Outlet: Send + 'static {
    fn send(&mut self, event: Bytes) -> impl Future<Output = Result<()>> + Send;

    /// Returns when all has left, or is acknowledged if the system does that.
    fn flush(&mut self) -> impl Future<Output = Result<()>> + Send;
}

pub trait Inlet: Send + 'static {
    /// Gives the next event to `check`.
    fn receive(&mut self, check: impl FnOnce(&[u8]) -> Result<()> + Send) -> impl Future<Output = Result<()>> + Send;
}

impl Work {
    fn step(&self) -> u64 {
        (STEP_BYTES / self.bytes).min(MAX_STEP_EVENTS) as u64
    }

    fn due(&self, number: u64, start: Instant) -> Option<Instant> {
        self.per_second.map(|rate| start + Duration::from_nanos(number * 1_000_000_000 / u64::from(rate)))
    }
}

/// The outlet comes back, since closing it could lose what its server has yet to read.
pub async fn run<O: Outlet>(work: Work, mut outlet: O, inlets: Vec<impl Inlet>) -> Result<(Outcome, O)> {
    let (start, mut receiving, mut credits) = (Instant::now(), JoinSet::new(), Vec::new());
    for inlet in inlets {
        let credit = Arc::new(Semaphore::new(WINDOW_STEPS));
        credits.push(credit.clone());
        receiving.spawn(receive(work, inlet, credit, start));
    }
    let sending = async move { send(work, &mut outlet, &credits, start).await.map(|()| outlet) };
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
    let (mut delays, outlet) = tokio::time::timeout(ROUND_LIMIT, both).await.context("a round did not finish")??;
    let deliveries_per_second = work.events as f64 * work.subscribers as f64 / start.elapsed().as_secs_f64();
    delays.sort_unstable();
    let micros = |percent: usize| delays.get(delays.len() * percent / 100).map_or(0.0, Duration::as_secs_f64) * 1e6;
    Ok((Outcome { deliveries_per_second, median_micros: micros(50), p99_micros: micros(99) }, outlet))
}

async fn send(work: Work, outlet: &mut impl Outlet, credits: &[Arc<Semaphore>], start: Instant) -> Result<()> {
    let step = work.step();
    for first in (0..work.events).step_by(step as usize) {
        for credit in credits {
            credit.acquire().await?.forget();
        }
        for number in first..work.events.min(first + step) {
            if let Some(due) = work.due(number, start) {
                std::thread::sleep(due.saturating_duration_since(Instant::now()));
            }
            outlet.send(load::event(number, work.bytes)).await?;
        }
    }
    outlet.flush().await
}

async fn receive(work: Work, mut inlet: impl Inlet, credit: Arc<Semaphore>, start: Instant) -> Result<Vec<Duration>> {
    let (step, mut delays) = (work.step(), Vec::new());
    for first in (0..work.events).step_by(step as usize) {
        for number in first..work.events.min(first + step) {
            inlet.receive(|received| load::check(number, work.bytes, received)).await?;
            delays.extend(work.due(number, start).map(|due| due.elapsed()));
        }
        credit.add_permits(1);
    }
    Ok(delays.split_off(delays.len() / WARM_UP_SHARE))
}
