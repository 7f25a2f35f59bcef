//! What one more relay adds to an event's latency, beside a hop that only copies bytes.
//!
//! Three chains take turns, one event at a time. The plain one has three relays. The second has two more relays, and
//! the third has two copying hops in their place.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use sealbus::{Delivery, Event, Publisher, SubscribeOptions, Subscription};

use crate::load;
use crate::process::Server;
use crate::sealed::Homes;

const MAX_RATIO: f64 = 1.5;
const EXTRA_HOPS: f64 = 2.0;
const WARM_UP: u64 = 200;
const EVENTS: u64 = 5000;
/// Long enough for every process to be asleep again, as it is between the ticks of a real stream.
const PAUSE: Duration = Duration::from_millis(1);

/// Returns whether the target was met.
pub async fn measure(binary: &Path) -> Result<bool> {
    let (homes, _authority) = Homes::serving(binary)?;
    let (mut servers, mut chains) = (Vec::new(), Vec::new());
    for (name, relays, is_copied) in [("plain", 3, false), ("relayed", 5, false), ("copied", 3, true)] {
        chains.push(chain(&homes, name, relays, is_copied, &mut servers).await?);
    }
    let mut samples = [const { Vec::new() }; 3];
    for number in 0..WARM_UP + EVENTS {
        for ((publisher, subscription), samples) in chains.iter_mut().zip(&mut samples) {
            tokio::time::sleep(PAUSE).await;
            let began = Instant::now();
            publisher.publish(Event::opaque(load::event(number))?).await?;
            let Some(Delivery::Event(received)) = subscription.recv().await? else {
                bail!("event {number} did not come")
            };
            samples.extend((number >= WARM_UP).then(|| began.elapsed()));
            load::check(number, received.event.content())?;
        }
    }
    let [plain, relayed, copied] = samples.map(|mut samples: Vec<Duration>| {
        samples.sort();
        samples[samples.len() / 2].as_secs_f64() * 1e6
    });
    let (relay_hop, copy_hop) = ((relayed - plain) / EXTRA_HOPS, (copied - plain) / EXTRA_HOPS);
    println!("latency of one event, median of {EVENTS}: {plain:.0} us through three relays");
    println!("  each further relay adds      {relay_hop:>6.1} us");
    println!("  each byte-copying hop adds   {copy_hop:>6.1} us");
    println!("  ratio: {:.2} (target: at most {MAX_RATIO})", relay_hop / copy_hop);
    Ok(copy_hop > 0.0 && relay_hop <= MAX_RATIO * copy_hop)
}

/// Every other relay has no port. So the last is dialled by both its neighbour and its subscriber, and a copier in
/// front of it is two hops.
async fn chain(
    homes: &Homes,
    name: &str,
    relays: usize,
    is_copied: bool,
    servers: &mut Vec<Server>,
) -> Result<(Publisher, Subscription)> {
    for index in 0..relays {
        let relay = format!("{name}{index}");
        homes.enrol(&relay, "--kind relay")?;
        let mut flags = if index % 2 == 0 { "--listen 127.0.0.1:0" } else { "--no-listen" }.to_owned();
        if is_copied && index == relays - 1 {
            let real = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
            let (copier, address) = Server::start(
                Command::new(std::env::current_exe()?).args(["--copy-to", &real.to_string()]),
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

/// The least that a hop can do: a thread for each direction, blocked in `read`.
pub fn copy_to(target: &str) -> Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    eprintln!("listening on {}", listener.local_addr()?);
    for near in listener.incoming() {
        let (near, Ok(far)) = (near?, TcpStream::connect(target)) else { continue };
        for (mut from, mut to) in [(near.try_clone()?, far.try_clone()?), (far, near)] {
            to.set_nodelay(true)?;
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
