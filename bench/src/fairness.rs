//! How a relay with default settings shares itself: a paced stream beside a flood and many replays, a crowd that starts
//! at once, and a member with many connections.

use std::path::Path;
use std::process::Command;
use std::sync::Barrier;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use sealbus::{Delivery, Event, SubscribeOptions};
use tokio::runtime::Handle;
use tokio::task::block_in_place;

use crate::compare::Comparison;
use crate::drive::{EventSender, ROUND_LIMIT};
use crate::load;
use crate::report::{Check, Figure, Row};
use crate::rivals::{self, Rival};
use crate::round::EVENT_BYTES;
use crate::sealed::{Deployment, Homes, STREAM};

/// The stream that is flooded and replayed, and how many events it has at first.
const BUSY: &str = "busy";
const BACKLOG_EVENTS: u64 = 1_000_000;
const REPLAYERS: usize = 50;
const CROWD: usize = 200;
const LIVE_INTERVAL: Duration = Duration::from_millis(10);
const LIVE_EVENTS: u32 = 1000;
const MAX_SLOWDOWN: f64 = 5.0;
/// The connections of each member that competes for a relay's whole capacity.
const CONNECTIONS: [usize; 5] = [16, 1, 1, 1, 1];
const SHARING_TIME: Duration = Duration::from_secs(3);
/// The command under which a process runs only when no other wants the processor.
const WHEN_IDLE: &str = "chrt --idle 0";

/// Where the paced stream is measured beside the load: a name, the stream and its reader.
const CASES: [(&str, &str, &str); 3] = [
    ("On another stream", STREAM, "subscriber"),
    ("Same stream, own view", BUSY, "narrow"),
    ("Same stream and view", BUSY, "subscriber"),
];

impl Comparison<'_> {
    pub async fn fairness(&self) -> Result<Vec<Row>> {
        let mut sealbus = block_in_place(|| self.sealbus(""))?;
        block_in_place(|| enrol(&sealbus.homes))?;
        let mut publisher = sealbus.homes.open("flooder").await?.publisher(BUSY).await?;
        for number in 0..BACKLOG_EVENTS {
            publisher.send(load::event(number, EVENT_BYTES)).await?;
        }
        publisher.finish().await?;
        let idle = block_in_place(|| self.sealbus(""))?;
        // The paced stream's two ends stand for other machines too, so nothing here may hold them up.
        set_own_policy("--rr", "1")?;
        let rows = self.beside_load(&sealbus, &idle).await;
        set_own_policy("--other", "0")?;
        let mut rows = rows?;
        rows.push(block_in_place(|| crowd(&sealbus.homes))?);

        // With the relay at the lowest priority, its readers take all that it can send, and it is the bottleneck.
        sealbus.relay.stop()?;
        sealbus.relay = block_in_place(|| sealbus.homes.under(WHEN_IDLE).start("relay", "relay"))?;
        rows.push(self.shares(sealbus.homes.folder()).await?);
        Ok(rows)
    }

    /// Measures the paced stream at the relay that has the load. `idle` is another relay, which shows how much of the
    /// delay comes only from sharing the machine.
    async fn beside_load(&self, sealbus: &Deployment, idle: &Deployment) -> Result<Vec<Row>> {
        let (mut quiet, mut delays, mut loads) = (Vec::new(), CASES.map(|_| Vec::new()), [(); 3].map(|()| Vec::new()));
        let mut elsewhere = Vec::new();
        for _ in 0..self.rounds {
            quiet.push(paced(&sealbus.homes, STREAM, "subscriber").await?);
            let load = block_in_place(|| start_load(&sealbus.homes))?;
            let (began, cpu) = (Instant::now(), sealbus.relay.cpu_seconds()?);
            for ((_, stream, reader), delays) in CASES.iter().zip(&mut delays) {
                delays.push(paced(&sealbus.homes, stream, reader).await?);
            }
            loads[2].push(100.0 * (sealbus.relay.cpu_seconds()? - cpu) / began.elapsed().as_secs_f64());
            elsewhere.push(paced(&idle.homes, STREAM, "subscriber").await?);
            for (rival, rates) in load.into_iter().zip(&mut loads) {
                rates.push(block_in_place(|| rival.finish())? * EVENT_BYTES as f64 / 1e6);
            }
        }
        let mut figures = vec![Figure::new("Quiet", quiet)];
        figures.extend(CASES.iter().zip(delays).map(|((name, ..), delays)| Figure::new(name, delays)));
        let ratio = |figure: &Figure| Check::at_most(&figure.system, figure.median / figures[0].median, MAX_SLOWDOWN);
        let checks = figures[1..].iter().map(ratio).collect();
        figures.push(Figure::new("At another relay", elsewhere));
        let work = format!("99th percentile of a 100 Hz stream, beside a flood and {REPLAYERS} replays");
        let names = ["The flood", "All replays", "The relay, in % of a core"];
        let loads = names.into_iter().zip(loads).map(|(name, samples)| Figure::new(name, samples)).collect();
        Ok(vec![
            Row { work, unit: "microseconds", figures, checks },
            Row { work: "The load meanwhile".into(), unit: "MB a second", figures: loads, checks: Vec::new() },
        ])
    }

    /// Compares what a member with many connections is sent with what each member with one is.
    async fn shares(&self, folder: &Path) -> Result<Row> {
        let (mut many, mut single) = (Vec::new(), Vec::new());
        for _ in 0..self.rounds {
            let rates = rivals::replay(folder, BUSY, &CONNECTIONS, tokio::time::sleep(SHARING_TIME)).await?;
            let megabytes = |rate: f64| rate * EVENT_BYTES as f64 / 1e6;
            many.push(megabytes(rates[0]));
            single.push(megabytes(rates[1..].iter().sum::<f64>() / (rates.len() - 1) as f64));
        }
        let figures = vec![Figure::new("A member with 16 connections", many), Figure::new("Each with one", single)];
        let checks = vec![Check::at_most("ratio", figures[0].median / figures[1].median, 1.25)];
        Ok(Row { work: "Replays from a relay that is the bottleneck".into(), unit: "MB a second", figures, checks })
    }
}

/// Sets how all this process's threads are scheduled. A real-time policy needs root.
fn set_own_policy(policy: &str, priority: &str) -> Result<()> {
    let arguments = ["--all-tasks", policy, "--pid", priority, &std::process::id().to_string()];
    ensure!(Command::new("chrt").args(arguments).status()?.success(), "chrt failed; this part needs root");
    Ok(())
}

fn enrol(homes: &Homes) -> Result<()> {
    homes.run("authority", &format!("stream add {BUSY}"))?;
    homes.enrol("flooder", "--role publisher")?;
    homes.enrol("narrow", "")?;
    (0..CROWD).try_for_each(|number| homes.enrol(&rivals::reader(number), "--role subscriber"))?;
    let grants =
        [("role:publisher publish", ""), ("role:subscriber subscribe", ""), ("narrow subscribe", "--where live>0")];
    grants.iter().try_for_each(|(who, flags)| homes.run("authority", &format!("grant {who} {BUSY} {flags}")).map(drop))
}

/// Starts the flood and the replays. They stand for other machines, so they use only the time that is left over.
fn start_load(homes: &Homes) -> Result<[Rival; 2]> {
    let start = |replayers| Rival::start(WHEN_IDLE, homes.folder(), BUSY, replayers);
    let replays = start(REPLAYERS)?;
    Ok([start(0)?, replays])
}

/// Sends events at 100 Hz, and returns the 99th percentile of their delays in microseconds, from when each was due.
/// Fails on a notice, or if one is missing.
async fn paced(homes: &Homes, stream: &str, reader: &str) -> Result<f64> {
    let publisher = homes.open("publisher").await?.publisher(stream).await?;
    let mut subscription = homes.open(reader).await?.subscribe(stream, SubscribeOptions::default()).await?;
    let start = Instant::now();
    let due = move |number: u32| start + LIVE_INTERVAL * number;
    let content = |number: u32| format!(r#"{{"live":{number},"fill":"{:x<178}"}}"#, "");
    let sending = async move {
        for number in 1..=LIVE_EVENTS {
            std::thread::sleep(due(number).saturating_duration_since(Instant::now()));
            publisher.publish(Event::json(content(number))?).await?;
        }
        anyhow::Ok(publisher.finish().await.map(drop)?)
    };
    let sending = tokio::task::spawn_blocking(|| Handle::current().block_on(sending));
    let receiving = tokio::spawn(async move {
        let mut delays = Vec::new();
        while delays.len() < LIVE_EVENTS as usize {
            let number = delays.len() as u32 + 1;
            match subscription.recv().await? {
                Some(Delivery::Event(received)) if !received.event.content().starts_with(b"{") => {}
                Some(Delivery::Event(received)) => {
                    delays.push(due(number).elapsed());
                    ensure!(*received.event.content() == content(number), "event {number} was lost or damaged");
                }
                other => bail!("expected an event, got {other:?}"),
            }
        }
        delays.sort_unstable();
        Ok(delays[delays.len() * 99 / 100].as_secs_f64() * 1e6)
    });
    sending.await??;
    tokio::time::timeout(ROUND_LIMIT, receiving).await.context("some events never came")??
}

/// Starts many `sub` commands at the same moment, beside the load, and times each until it is ready.
fn crowd(homes: &Homes) -> Result<Row> {
    let (load, gate) = (start_load(homes)?, Barrier::new(CROWD));
    let start = |number| {
        gate.wait();
        let began = Instant::now();
        let subscriber = homes.start(&rivals::reader(number), &format!("sub {STREAM}")).ok()?;
        Some((subscriber, began.elapsed().as_secs_f64() * 1e3))
    };
    let ready: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..CROWD).map(|number| scope.spawn(move || start(number))).collect();
        threads.into_iter().filter_map(|thread| thread.join().ok().flatten()).collect()
    });
    let times: Vec<f64> = ready.into_iter().map(|(_, time)| time).collect();
    load.into_iter().try_for_each(|rival| rival.finish().map(drop))?;
    ensure!(!times.is_empty(), "no subscriber became ready");
    let checks = vec![Check::at_least("ready", times.len() as f64, CROWD as f64)];
    let (work, figures) = (format!("{CROWD} subscribers that start together"), vec![Figure::new("Until ready", times)]);
    Ok(Row { work, unit: "milliseconds", figures, checks })
}
