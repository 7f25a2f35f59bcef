//! How long `revoke` takes to make every publisher change key, with many members connected.

use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use sealbus::{SubscribeOptions, Time};
use tokio::task::{JoinSet, block_in_place};

use crate::sealed::{Deployment, Homes};

const FEW: usize = 10;
/// Further subscribers, which are revoked one after another.
const VICTIMS: usize = 3;

/// Measures with mostly publishers, and then with mostly subscribers. Prints each result, and returns the longest wait
/// for a new key.
pub async fn measure(binary: &Path, members: usize) -> Result<Duration> {
    let deployment = Deployment::start(binary, "")?;
    let (homes, groups) = (&deployment.homes, [("many", members - FEW), ("few", FEW)]);
    for (role, count) in groups {
        (0..count + VICTIMS)
            .try_for_each(|number| homes.enrol(&format!("{role}{number}"), &format!("--role {role}")))?;
    }
    let mut longest = Duration::ZERO;
    for [(writer, publishers), (reader, subscribers)] in [groups, [groups[1], groups[0]]] {
        let stream = format!("from-{writer}");
        homes.run("authority", &format!("stream add {stream}"))?;
        homes.run("authority", &format!("grant role:{writer} publish {stream}"))?;
        homes.run("authority", &format!("grant role:{reader} subscribe {stream}"))?;
        let (mut runs, mut readers) = (Vec::new(), JoinSet::new());
        for number in 0..publishers {
            runs.push(homes.open(&format!("{writer}{number}")).await?.publisher(&stream).await?);
        }
        for number in 0..subscribers + VICTIMS {
            let client = homes.open(&format!("{reader}{number}")).await?;
            let mut subscription = client.subscribe(&stream, SubscribeOptions::default()).await?;
            readers.spawn(async move { while let Ok(Some(_)) = subscription.recv().await {} });
        }
        let (mut switched, mut returned) = (Duration::ZERO, Duration::ZERO);
        for victim in subscribers..subscribers + VICTIMS {
            tokio::time::sleep(Duration::from_secs(2)).await;
            let started = SystemTime::now();
            block_in_place(|| homes.run("authority", &format!("revoke {reader}{victim}")))?;
            returned = returned.max(started.elapsed()?);
            tokio::time::sleep(Duration::from_secs(2)).await;
            switched = switched.max(block_in_place(|| last_switch(homes, &stream, started.into(), publishers))?);
        }
        let (switched_ms, returned_ms) = (switched.as_millis(), returned.as_millis());
        println!(
            "  {publishers:>4} publishers, {subscribers:>4} subscribers: {switched_ms} ms (the \
             command returns in {returned_ms} ms)"
        );
        longest = longest.max(switched);
    }
    Ok(longest)
}

/// How long after `started` the last publisher signed its change of key, going by the relay's log.
fn last_switch(homes: &Homes, stream: &str, started: Time, publishers: usize) -> Result<Duration> {
    let log: serde_json::Value =
        serde_json::from_str(&homes.run("relay", &format!("inspect {stream} --json --count 20000"))?)?;
    let switches = log["batches"].as_array().context("no batches")?.iter().filter(|batch| batch["kind"] == "switch");
    let times: Vec<Time> = switches
        .filter_map(|batch| batch["sealed_at"].as_str()?.parse().ok())
        .filter(|time| *time >= started)
        .collect();
    ensure!(times.len() == publishers, "only {} of {publishers} publishers changed key", times.len());
    Ok(times.iter().map(|time| time.since(started)).max().unwrap_or_default())
}
