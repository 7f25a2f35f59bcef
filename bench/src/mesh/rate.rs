//! Events per second from a publisher to a subscriber, in mesh mode and in relay mode.

use std::path::Path;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use sealbus::{Delivery, Event, SubscribeOptions};

use crate::report::summarise;
use crate::round::{EVENT_BYTES, bounded};
use crate::sealed::{Deployment, STREAM};

const CELLS: u64 = 100;
const EVENTS: u64 = 2_000_000;
const MIN_RATIO: f64 = 0.5;

pub async fn measure(sealbus: &Path, rounds: u8) -> Result<bool> {
    let mesh = Deployment::start(sealbus, &format!("--mode mesh --index cell=int:0..{CELLS} --overflow block"))?;
    let relay = Deployment::start(sealbus, "--retain 0 --overflow block")?;
    let (mut meshed, mut relayed) = (Vec::new(), Vec::new());
    for _ in 0..rounds {
        meshed.push(bounded(round(&mesh)).await?);
        relayed.push(bounded(round(&relay)).await?);
    }
    println!(
        "{EVENT_BYTES}-byte JSON events delivered per second, in {CELLS} cells that take turns, \
         {rounds} rounds of {EVENTS}:"
    );
    let ratio = summarise("mesh, making its capsules too", meshed) / summarise("relay", relayed);
    println!("  ratio of medians: {ratio:.2} (target: at least {MIN_RATIO})");
    Ok(ratio >= MIN_RATIO)
}

fn content(number: u64) -> String {
    let head = format!(r#"{{"cell":{},"n":{number},"note":""#, number % CELLS);
    [&head, &"x".repeat(EVENT_BYTES - head.len() - 2), "\"}"].concat()
}

async fn round(deployment: &Deployment) -> Result<f64> {
    let subscriber = deployment.homes.open("subscriber").await?;
    let mut subscription = subscriber.subscribe(STREAM, SubscribeOptions::default()).await?;
    let publisher = deployment.homes.open("publisher").await?.publisher(STREAM).await?;
    let started = Instant::now();
    let sending = tokio::spawn(async move {
        for number in 0..EVENTS {
            publisher.publish(Event::json(content(number))?).await?;
        }
        anyhow::Ok(publisher.finish().await?)
    });
    let receiving = tokio::spawn(async move {
        let mut next: Vec<u64> = (0..CELLS).collect();
        for _ in 0..EVENTS {
            let Some(Delivery::Event(received)) = subscription.recv().await? else { bail!("an event is missing") };
            let due = &mut next[(received.seq % CELLS) as usize];
            ensure!(
                received.event.content() == content(*due).as_bytes(),
                "event {due} was lost, damaged or out of order"
            );
            *due += CELLS;
        }
        Ok(started.elapsed())
    });
    let (elapsed, _) = tokio::try_join!(async { receiving.await? }, async { sending.await? })?;
    Ok(EVENTS as f64 / elapsed.as_secs_f64())
}
