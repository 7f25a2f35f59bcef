//! How long `revoke` takes to bite, with many members connected.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use sealbus::SubscribeOptions;
use tokio::task::{JoinSet, block_in_place};

use crate::sealed::{Deployment, STREAM};

/// Subscribers that are revoked, one after another.
const REVOCATIONS: usize = 3;

/// The longest that the command took. It returns once every connected publisher has confirmed its new key.
pub async fn measure(binary: &Path, publishers: usize, subscribers: usize) -> Result<Duration> {
    let deployment = Deployment::start(binary, "")?;
    let (homes, mut readers, mut writers) = (&deployment.homes, JoinSet::new(), Vec::new());
    for (role, count) in [("publisher", publishers), ("subscriber", subscribers)] {
        (0..count).try_for_each(|number| homes.enrol(&format!("{role}{number}"), &format!("--role {role}")))?;
    }
    for number in 0..publishers {
        writers.push(homes.open(&format!("publisher{number}")).await?.publisher(STREAM).await?);
    }
    for number in 0..subscribers {
        let client = homes.open(&format!("subscriber{number}")).await?;
        let mut subscription = client.subscribe(STREAM, SubscribeOptions::default()).await?;
        readers.spawn(async move { while let Ok(Some(_)) = subscription.recv().await {} });
    }
    let mut longest = Duration::ZERO;
    for number in 0..REVOCATIONS {
        tokio::time::sleep(Duration::from_secs(3)).await;
        let started = Instant::now();
        let said = block_in_place(|| homes.run("authority", &format!("revoke subscriber{number}")))?;
        longest = longest.max(started.elapsed());
        ensure!(!said.contains("warning"), "not everyone confirmed: {}", said.lines().last().unwrap_or_default());
    }
    Ok(longest)
}
