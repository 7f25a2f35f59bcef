//! What repair, a narrow replay and a spool cost.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use sealbus::{Client, ClientOptions, Delivery, Event, StartAt, SubscribeOptions};
use tokio::task::{JoinHandle, block_in_place};

use crate::compare::{Comparison, ONE_TO_ONE};
use crate::drive::{self, EventReceiver, EventSender, Workload};
use crate::load;
use crate::report::{Check, Figure, Row};
use crate::round::EVENT_BYTES;
use crate::sealed::{Deployment, STREAM};

/// The stream whose log is large, and its number of events. Together they make a gigabyte.
const PAST: &str = "past";
const PAST_EVENTS: u64 = 5_000_000;
const NARROW_EVENTS: u64 = 100;
/// The live stream, which runs in rounds of this length for as long as a repair does.
const LIVE: Workload = Workload { events: 1000, per_second: Some(1000), ..ONE_TO_ONE };
const SPOOL_EVENTS: u64 = 3_000_000;
const POLL_INTERVAL: Duration = Duration::from_millis(20);
const SECOND_RELAY: &str = "second";

impl Comparison<'_> {
    /// Times a subscriber's replay of a log, and the repair of a copy of it, each beside a live stream on the same relays.
    pub async fn repair(&self) -> Result<Vec<Row>> {
        let sealbus = block_in_place(|| self.sealbus(""))?;
        let homes = &sealbus.homes;
        homes.enrol(SECOND_RELAY, "--kind relay")?;
        let mut second = homes.start(SECOND_RELAY, "relay --listen 127.0.0.1:0")?;
        homes.run("authority", &format!("stream set {STREAM} --copies 2"))?;
        add_past(&sealbus, "--copies 2")?;
        let mut publisher = homes.open("publisher").await?.publisher(PAST).await?;
        for number in 0..PAST_EVENTS {
            publisher.send(load::event(number, EVENT_BYTES)).await?;
        }
        publisher.finish().await?;
        let (folder, bytes) = largest_log(&homes.folder().join(SECOND_RELAY))?;
        let megabytes = bytes as f64 / 1e6;

        let [mut replays, mut repairs, mut quiet, mut busy]: [Vec<f64>; 4] = Default::default();
        for _ in 0..self.rounds {
            let replaying = tokio::spawn(replay(homes.open("subscriber").await?));
            replays.push(megabytes / beside_live(&sealbus, replaying).await?.0);
            let resting = tokio::spawn(async {
                tokio::time::sleep(Duration::from_secs(3)).await;
                Ok(())
            });
            quiet.push(beside_live(&sealbus, resting).await?.1);

            second.stop()?;
            fs::remove_dir_all(&folder)?;
            second = block_in_place(|| homes.start(SECOND_RELAY, "relay"))?;
            let (seconds, p99) = beside_live(&sealbus, tokio::spawn(refilled(folder.clone(), bytes))).await?;
            repairs.push(megabytes / seconds);
            busy.push(p99);
        }
        let rates = vec![Figure::new("Repair", repairs), Figure::new("A subscriber's replay", replays)];
        let delays = vec![Figure::new("During a repair", busy), Figure::new("Quiet", quiet)];
        let checks = [
            Check::at_least("ratio", rates[0].median / rates[1].median, 0.5),
            Check::at_most("ratio", delays[0].median / delays[1].median, 3.0),
        ];
        let rows = [
            (format!("A log of {megabytes:.0} MB"), "MB a second", rates),
            ("99th percentile of a live stream with two copies".into(), "microseconds", delays),
        ];
        let row = |((work, unit, figures), check)| Row { work, unit, figures, checks: vec![check] };
        Ok(rows.into_iter().zip(checks).map(row).collect())
    }

    /// Counts what a relay reads, from its start, to replay a view whose few events lie all over a large log.
    pub async fn narrow(&self) -> Result<Row> {
        let mut sealbus = block_in_place(|| self.sealbus(""))?;
        add_past(&sealbus, "")?;
        sealbus.homes.enrol("narrow", "")?;
        sealbus.homes.run("authority", &format!("grant narrow subscribe {PAST} --where rare=1"))?;
        let (publisher, fill) = (sealbus.homes.open("publisher").await?.publisher(PAST).await?, "x".repeat(180));
        for number in 0..PAST_EVENTS {
            let rare = u8::from(number % (PAST_EVENTS / NARROW_EVENTS) == 0);
            publisher.publish(Event::json(format!(r#"{{"rare":{rare},"fill":"{fill}"}}"#))?).await?;
        }
        publisher.finish().await?;
        let (_, bytes) = largest_log(&sealbus.homes.folder().join("relay"))?;
        sealbus.relay.stop()?;
        sealbus.relay = block_in_place(|| sealbus.homes.start("relay", "relay"))?;

        let (client, before) = (sealbus.homes.open("narrow").await?, sealbus.relay.bytes_read()?);
        let (mut subscription, mut events) = (client.subscribe(PAST, from_start()).await?, 0);
        while let Some(delivery) = subscription.recv().await? {
            let Delivery::Event(_) = delivery else { bail!("expected an event, got {delivery:?}") };
            events += 1;
        }
        ensure!(events == NARROW_EVENTS, "the narrow view had {events} events");
        let sizes = [("Read by the relay", sealbus.relay.bytes_read()? - before), ("The log", bytes)];
        let figures = Vec::from(sizes.map(|(name, bytes)| Figure::new(name, vec![bytes as f64 / 1e3])));
        let checks = vec![Check::at_most("percent", 100.0 * figures[0].median / figures[1].median, 5.0)];
        Ok(Row { work: format!("Replaying a view of {NARROW_EVENTS} events"), unit: "kB", figures, checks })
    }

    pub async fn spool(&self) -> Result<Row> {
        let mut samples = [Vec::new(), Vec::new()];
        for _ in 0..self.rounds {
            let sealbus = block_in_place(|| self.sealbus(""))?;
            for (rates, options) in
                samples.iter_mut().zip([ClientOptions::default().spool(1 << 30), ClientOptions::default()])
            {
                let client = Client::open_with(sealbus.homes.folder().join("publisher"), options).await?;
                let (subscription, publisher) =
                    (sealbus.subscribe("subscriber").await?, client.publisher(STREAM).await?);
                let (outcome, publisher) =
                    drive::run(Workload { events: SPOOL_EVENTS, ..ONE_TO_ONE }, publisher, vec![subscription]).await?;
                publisher.finish().await?;
                rates.push(outcome.deliveries_per_second);
            }
        }
        let [with, without] = samples;
        let figures = vec![Figure::new("With a spool", with), Figure::new("Without", without)];
        let checks = vec![Check::at_least("ratio", figures[0].median / figures[1].median, 0.7)];
        Ok(Row { work: "200 bytes, stored and acknowledged".into(), unit: "deliveries a second", figures, checks })
    }
}

fn add_past(sealbus: &Deployment, flags: &str) -> Result<()> {
    let commands = [
        format!("stream add {PAST} {flags}"),
        format!("grant publisher publish {PAST}"),
        format!("grant subscriber subscribe {PAST}"),
    ];
    commands.iter().try_for_each(|command| sealbus.homes.run("authority", command).map(drop))
}

fn from_start() -> SubscribeOptions {
    SubscribeOptions::default().start_at(StartAt::Beginning).stop_at_end()
}

async fn replay(client: Client) -> Result<()> {
    let mut subscription = client.subscribe(PAST, from_start()).await?;
    for number in 0..PAST_EVENTS {
        subscription.receive(|received| load::check(number, EVENT_BYTES, received)).await?;
    }
    Ok(())
}

/// Waits for a log's folder to hold this many bytes of records.
async fn refilled(folder: PathBuf, bytes: u64) -> Result<()> {
    while record_bytes(&folder) < bytes {
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    Ok(())
}

/// Runs the live stream until `work` is done. Returns the seconds that the work took, and the highest 99th percentile of
/// any round.
async fn beside_live(sealbus: &Deployment, work: JoinHandle<Result<()>>) -> Result<(f64, f64)> {
    let (start, mut p99) = (Instant::now(), 0.0);
    let timed = tokio::spawn(async move { work.await?.map(|()| start.elapsed().as_secs_f64()) });
    while !timed.is_finished() {
        ensure!(start.elapsed() < drive::ROUND_LIMIT, "a round did not finish");
        p99 = sealbus.round(LIVE).await?.p99_micros.max(p99);
    }
    Ok((timed.await??, p99))
}

/// The folder of the largest log in a relay's home, with its size.
fn largest_log(home: &Path) -> Result<(PathBuf, u64)> {
    let logs = fs::read_dir(home.join("logs"))?.flatten().map(|entry| (entry.path(), record_bytes(&entry.path())));
    logs.max_by_key(|(_, bytes)| *bytes).ok_or_else(|| anyhow::anyhow!("the relay has no log"))
}

/// The size of a log's segments, less the eight bytes with which each begins.
fn record_bytes(folder: &Path) -> u64 {
    let files = fs::read_dir(folder).into_iter().flatten().flatten();
    let segments = files.filter(|file| file.path().extension().is_some_and(|extension| extension == "log"));
    segments.filter_map(|file| file.metadata().ok()).map(|metadata| metadata.len().saturating_sub(8)).sum()
}
