//! What one more relay adds to an event's latency, beside a hop that only copies bytes.
//!
//! Four chains take turns, a hundred events at a time, and each event is awaited. The plain one has three relays. One
//! has two more relays, and each of the others two copying hops in their place.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use sealbus::{Delivery, Event, Publisher, SubscribeOptions, Subscription};

use crate::load;
use crate::process::Server;
use crate::round::EVENT_BYTES;
use crate::sealed::Homes;

const MAX_RATIO: f64 = 1.5;
const EXTRA_HOPS: f64 = 2.0;
const SIGNING_GAP: Duration = Duration::from_micros(350);
const TURNS: usize = 40;
const EVENTS_PER_TURN: u64 = 100;
/// How many events at the start of a turn are not counted, since they find the caches full of another chain.
const WARM_UP: u64 = 10;

/// Returns whether the target was met.
pub async fn measure(binary: &Path) -> Result<bool> {
    let (homes, _authority) = Homes::serving(binary)?;
    let (mut servers, mut chains) = (Vec::new(), Vec::new());
    for (name, relays, copier) in
        [("plain", 3, None), ("relayed", 5, None), ("threads", 3, Some("threads")), ("tokio", 3, Some("tokio"))]
    {
        chains.push(chain(&homes, name, relays, copier, &mut servers).await?);
    }
    let mut is_met = true;
    println!(
        "microseconds that a hop adds, from medians of {} events (target: a ratio of at most {MAX_RATIO}):",
        TURNS as u64 * EVENTS_PER_TURN
    );
    for (name, pause) in [("back to back", None), ("with 1 ms pauses", Some(Duration::from_millis(1)))] {
        let mut samples: [Vec<Duration>; 4] = Default::default();
        for turn in 0..TURNS * chains.len() {
            samples[turn % 4].extend(time_events(&mut chains[turn % 4], pause).await?);
        }
        let [plain, relayed, threads, tokio] = samples.map(|mut samples: Vec<Duration>| {
            samples.sort();
            samples[samples.len() / 2].as_secs_f64() * 1e6
        });
        let [relay, threads, tokio] = [relayed, threads, tokio].map(|total| (total - plain) / EXTRA_HOPS);
        println!("  {name}: {plain:.0} through three relays; a relay adds {relay:.1}");
        for (kind, copy) in [("threads", threads), ("tokio", tokio)] {
            println!("    a copier on {kind} adds {copy:.1}: ratio {:.2}", relay / copy);
            is_met &= copy > 0.0 && relay <= MAX_RATIO * copy;
        }
    }
    Ok(is_met)
}

async fn time_events(
    (publisher, subscription): &mut (Publisher, Subscription),
    pause: Option<Duration>,
) -> Result<Vec<Duration>> {
    let mut samples: Vec<Duration> = Vec::new();
    for number in 0..WARM_UP + EVENTS_PER_TURN {
        // A publisher would hold back an event that came sooner, to fill a batch.
        let last_began = Instant::now() - samples.last().copied().unwrap_or_default();
        while pause.is_none() && last_began.elapsed() < SIGNING_GAP {
            std::hint::spin_loop();
        }
        if let Some(pause) = pause {
            std::thread::sleep(pause);
        }
        let began = Instant::now();
        publisher.publish(Event::opaque(load::event(number, EVENT_BYTES))?).await?;
        let Some(Delivery::Event(received)) = subscription.recv().await? else { bail!("event {number} did not come") };
        samples.push(began.elapsed());
        load::check(number, EVENT_BYTES, received.event.content())?;
    }
    Ok(samples.split_off(WARM_UP as usize))
}

/// Starts a chain of relays, with a publisher at one end and a subscriber at the other. Every other relay has no port.
/// The last is therefore dialled by both its neighbour and its subscriber, and a copier in front of it is two hops.
async fn chain(
    homes: &Homes,
    name: &str,
    relays: usize,
    copier: Option<&str>,
    servers: &mut Vec<Server>,
) -> Result<(Publisher, Subscription)> {
    for index in 0..relays {
        let relay = format!("{name}{index}");
        homes.enrol(&relay, "--kind relay")?;
        let mut flags = if index % 2 == 0 { "--listen 127.0.0.1:0" } else { "--no-listen" }.to_owned();
        if let Some(kind) = copier
            && index == relays - 1
        {
            let real = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
            let (copier, address) = Server::start(
                Command::new(std::env::current_exe()?).args(["--copy", kind, &real.to_string()]),
                "listening on ",
            )?;
            flags = format!("--listen {real} --advertise {address}");
            servers.push(copier);
        }
        servers.push(homes.start(&relay, &format!("relay {flags}"))?);
        if index > 0 {
            homes.run("authority", &format!("link add {name}{} {relay}", index - 1))?;
        }
    }
    homes.run("authority", &format!("stream add {name} --retain 0"))?;
    for (action, at) in [("publish", 0), ("subscribe", relays - 1)] {
        homes.enrol(&format!("{name}-{action}"), &format!("--at {name}{at}"))?;
        homes.run("authority", &format!("grant {name}-{action} {action} {name}"))?;
    }
    let subscription =
        homes.open(&format!("{name}-subscribe")).await?.subscribe(name, SubscribeOptions::default()).await?;
    Ok((homes.open(&format!("{name}-publish")).await?.publisher(name).await?, subscription))
}

/// Runs a proxy to `target`. The kind `threads` is the least that a hop can do: a thread for each direction, blocked in
/// `read`. The kind `tokio` is the usual async proxy.
pub fn copy(kind: &str, target: &str) -> Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let listener = TcpListener::bind("127.0.0.1:0")?;
    eprintln!("listening on {}", listener.local_addr()?);
    for near in listener.incoming() {
        let (near, Ok(far)) = (near?, TcpStream::connect(target)) else { continue };
        near.set_nodelay(true).and(far.set_nodelay(true))?;
        if kind == "tokio" {
            runtime.spawn(async move {
                near.set_nonblocking(true).and(far.set_nonblocking(true))?;
                tokio::io::copy_bidirectional(
                    &mut tokio::net::TcpStream::from_std(near)?,
                    &mut tokio::net::TcpStream::from_std(far)?,
                )
                .await
            });
            continue;
        }
        for (mut from, mut to) in [(near.try_clone()?, far.try_clone()?), (far, near)] {
            std::thread::spawn(move || {
                let mut buffer = vec![0; 64 << 10];
                while from.read(&mut buffer).is_ok_and(|length| length > 0 && to.write_all(&buffer[..length]).is_ok()) {
                }
                to.shutdown(std::net::Shutdown::Both)
            });
        }
    }
    Ok(())
}
