//! The CPU that a relay uses while nothing is published, with few streams and with many.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use sealbus::Event;
use tokio::task::block_in_place;

use crate::changes::{await_calm, policy};
use crate::process::Server;
use crate::sealed::Homes;

const STREAMS: [usize; 2] = [10, 1000];
/// How long the relays are left alone before the measurement, and how long that lasts.
const SETTLING_TIME: Duration = Duration::from_secs(30);
const IDLE_TIME: Duration = Duration::from_secs(120);
const MAX_RATIO: f64 = 2.0;

/// Measures both relays at the same time, and returns whether the ratio is within the bound.
pub async fn measure(binary: &Path) -> Result<bool> {
    let (few, many) = (deploy(binary, STREAMS[0]).await?, deploy(binary, STREAMS[1]).await?);
    tokio::time::sleep(SETTLING_TIME).await;
    let read = || [&few.1, &few.2, &many.1, &many.2].map(Server::cpu_seconds).into_iter().collect::<Result<Vec<_>>>();
    let before = read()?;
    tokio::time::sleep(IDLE_TIME).await;
    let per_minute = |(after, before): (f64, f64)| (after - before) * 60_000.0 / IDLE_TIME.as_secs_f64();
    let used: Vec<f64> = read()?.into_iter().zip(before).map(per_minute).collect();
    println!("CPU ms in an idle minute, with one event in each stream's log:");
    for (streams, used) in STREAMS.iter().zip(used.chunks(2)) {
        println!("  {streams:>4} streams: authority {:.1}, relay {:.1}", used[0], used[1]);
    }
    println!("  the relays' ratio is {:.2} (target: at most {MAX_RATIO})", used[3] / used[1]);
    Ok(used[3] / used[1] <= MAX_RATIO)
}

/// Starts an authority and a relay, and publishes one event on each of this many streams.
async fn deploy(binary: &Path, streams: usize) -> Result<(Homes, Server, Server)> {
    let (homes, authority) = Homes::serving(binary)?;
    homes.enrol("relay", "--kind relay")?;
    let relay = homes.start("relay", "relay --listen 127.0.0.1:0")?;
    std::fs::write(homes.folder().join("policy.toml"), policy(streams))?;
    block_in_place(|| homes.run("authority", "apply policy.toml"))?;
    let admin = homes.open("authority").await?;
    for number in 0..streams {
        let publisher = admin.publisher(&format!("s{number}")).await?;
        publisher.publish(Event::json("{}")?).await?;
        publisher.finish().await?;
    }
    block_in_place(|| await_calm(&[&authority, &relay]))?;
    Ok((homes, authority, relay))
}
