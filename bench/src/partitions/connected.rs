//! A thousand tenants that read at once, beside some that have a stream of their own.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};

use sealbus::SubscribeOptions;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinSet, block_in_place};

use super::{MAX_MEMORY_MIB, PARTITIONED, add_streams, readings};
use crate::drive::EventReceiver;
use crate::process::Server;
use crate::report::{Check, Figure, Row};
use crate::sealed::Homes;

const TENANTS: usize = 1000;
/// How many of them also get their events on a stream of their own.
const COMPARED: usize = 5;
const EVENTS_EACH: usize = 200;
/// The time in which each tenant gets one event.
const TURN: Duration = Duration::from_millis(50);

/// The bytes that the relay has sent on each connection, in the order in which they were made.
type Counts = Arc<Mutex<Vec<Arc<AtomicU64>>>>;

pub(super) async fn measure(binary: &Path) -> Result<Row> {
    let ((homes, _authority), front) = (Homes::serving(binary)?, TcpListener::bind("127.0.0.1:0").await?);
    homes.enrol("relay", "--kind relay")?;
    homes.enrol("publisher", "")?;
    let flags = format!("relay --listen 127.0.0.1:0 --advertise {}", front.local_addr()?);
    let (relay, address) = Server::start(&mut homes.command("relay", &flags), "listening on ")?;
    let (counts, mut tasks) = (Counts::default(), JoinSet::new());
    tasks.spawn(count_bytes(front, address.split([' ', ',']).next().unwrap_or_default().to_owned(), counts.clone()));
    add_streams(&homes)?;
    block_in_place(|| (0..TENANTS).try_for_each(|tenant| homes.enrol(&format!("m{tenant}"), "--role tenant")))?;
    let own = |tenant| format!("own-{tenant}");
    for tenant in 0..COMPARED {
        for command in ["stream add", "grant publisher publish", &format!("grant m{tenant} subscribe")] {
            homes.run("authority", &format!("{command} {}", own(tenant)))?;
        }
    }
    let (client, events, mut readers) = (homes.open("publisher").await?, readings(TENANTS), JoinSet::new());
    let names = [PARTITIONED.to_owned()].into_iter().chain((0..COMPARED).map(own));
    let publishers: Vec<_> = stream::iter(names).then(async |name| client.publisher(&name).await).try_collect().await?;
    let first_reader = counts.lock().expect("no holder panics").len();
    for (tenant, stream) in
        (0..COMPARED).map(|one| (one, own(one))).chain((0..TENANTS).map(|one| (one, PARTITIONED.into())))
    {
        let reader = homes.open(&format!("m{tenant}")).await?;
        let (mut subscription, expected) =
            (reader.subscribe(&stream, SubscribeOptions::default()).await?, events[tenant].clone());
        readers.spawn(async move {
            for _ in 0..EVENTS_EACH {
                subscription
                    .receive(|got| (got == expected.content()).then_some(()).context("another tenant's event came"))
                    .await?;
            }
            anyhow::Ok(subscription)
        });
    }
    let counts = counts.lock().expect("no holder panics").split_off(first_reader);
    ensure!(counts.len() == COMPARED + TENANTS, "some reader connected twice");
    counts.iter().for_each(|count| count.store(0, Relaxed));
    let mut turns = tokio::time::interval(TURN);
    for _ in 0..EVENTS_EACH {
        turns.tick().await;
        for (publisher, event) in
            events.iter().map(|event| (&publishers[0], event)).chain(publishers[1..].iter().zip(&events))
        {
            publisher.publish(event.clone()).await?;
        }
    }
    let _subscriptions = readers.join_all().await.into_iter().collect::<Result<Vec<_>>>()?;
    let sent = Vec::from_iter(counts.iter().map(|count| count.load(Relaxed) as f64 / EVENTS_EACH as f64));
    let most = sent[COMPARED..].iter().copied().fold(0.0, f64::max);
    let figures = vec![
        Figure::new("a stream of its own", sent[..COMPARED].to_vec()),
        Figure::new("a partition", sent[COMPARED..].to_vec()),
    ];
    let checks = vec![
        Check::at_most("the most for a partition, against a stream", most / figures[0].median, 3.0),
        Check::at_most("peak MiB of the relay", relay.peak_memory_mib()?, MAX_MEMORY_MIB),
    ];
    Ok(Row {
        work: format!("{TENANTS} connected tenants"),
        unit: "bytes sent to one for each of its events",
        figures,
        checks,
    })
}

/// Passes connections on to the relay, and counts what it sends.
async fn count_bytes(front: TcpListener, relay: String, counts: Counts) -> Result<()> {
    let mut tasks = JoinSet::new();
    loop {
        let ((near, _), far, count) =
            (front.accept().await?, TcpStream::connect(&relay).await?, Arc::<AtomicU64>::default());
        counts.lock().expect("no holder panics").push(count.clone());
        [&near, &far].iter().try_for_each(|socket| socket.set_nodelay(true))?;
        let ((mut from_member, mut to_member), (mut from_relay, mut to_relay)) = (near.into_split(), far.into_split());
        tasks.spawn(async move { tokio::io::copy(&mut from_member, &mut to_relay).await.map(drop) });
        tasks.spawn(async move {
            let mut buffer = vec![0; 16 << 10];
            while let length @ 1.. = from_relay.read(&mut buffer).await? {
                count.fetch_add(length as u64, Relaxed);
                to_member.write_all(&buffer[..length]).await?;
            }
            Ok(())
        });
    }
}
