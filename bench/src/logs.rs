//! What repair, a narrow replay and a spool cost.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use sealbus::{Client, ClientOptions, Delivery, Event, StartAt, SubscribeOptions};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::block_in_place;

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
const LIVE_INTERVAL: Duration = Duration::from_millis(1);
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
            let replaying = replay(homes.open("subscriber").await?);
            replays.push(megabytes / beside_live(&sealbus, Instant::now(), replaying).await?.0);
            let resting = async {
                tokio::time::sleep(Duration::from_secs(3)).await;
                Ok(())
            };
            quiet.push(beside_live(&sealbus, Instant::now(), resting).await?.1);

            second.stop()?;
            fs::remove_dir_all(&folder)?;
            second = block_in_place(|| homes.start(SECOND_RELAY, "relay"))?;
            // The repair has begun, so the time until the live stream does counts too.
            let (began, refilling) = (Instant::now(), refilled(folder.clone(), bytes));
            let (seconds, p99) = beside_live(&sealbus, began, refilling).await?;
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

/// Runs the live stream until `work` is done. Returns the seconds from `began` until then, and the stream's 99th
/// percentile in microseconds. As in any paced round, an event's delay counts from when it was due.
async fn beside_live(
    sealbus: &Deployment,
    began: Instant,
    work: impl Future<Output = Result<()>> + Send + 'static,
) -> Result<(f64, f64)> {
    let (mut subscription, mut publisher) = (sealbus.subscribe("subscriber").await?, sealbus.publisher().await?);
    let start = Instant::now();
    let due = move |number: u64| start + LIVE_INTERVAL * number as u32;
    let timed = tokio::spawn(async move { work.await.map(|()| began.elapsed().as_secs_f64()) });
    let (sent, mut to_receive) = mpsc::unbounded_channel();
    let sending = async move {
        for number in (0..).take_while(|_| !timed.is_finished()) {
            ensure!(start.elapsed() < drive::ROUND_LIMIT, "a round did not finish");
            std::thread::sleep(due(number).saturating_duration_since(Instant::now()));
            sent.send(number)?;
            publisher.send(load::event(number, EVENT_BYTES)).await?;
        }
        publisher.finish().await?;
        timed.await?
    };
    let sending = tokio::task::spawn_blocking(|| Handle::current().block_on(sending));
    let receiving = tokio::spawn(async move {
        let mut delays = Vec::new();
        while let Some(number) = to_receive.recv().await {
            subscription.receive(|received| load::check(number, EVENT_BYTES, received)).await?;
            delays.push(due(number).elapsed());
        }
        delays.sort_unstable();
        anyhow::Ok(delays[delays.len() * 99 / 100].as_secs_f64() * 1e6)
    });
    Ok((sending.await??, receiving.await??))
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
