//! The usual size of an event, and the time limit of a round that measures its own rate.

use anyhow::{Context, Result};

use crate::drive::ROUND_LIMIT;

pub const EVENT_BYTES: usize = 200;

/// Awaits a round, and fails if it takes longer than `ROUND_LIMIT`.
pub async fn bounded(round: impl Future<Output = Result<f64>>) -> Result<f64> {
    tokio::time::timeout(ROUND_LIMIT, round).await.context("a round did not finish")?
}
