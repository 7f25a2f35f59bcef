//! Streams with many tenants: what they cost a publisher, the authority and a relay.

mod connected;

use std::io::Write;
use std::path::Path;
use std::process::Stdio;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use sealbus::{Client, Event, StartAt, SubscribeOptions};
use sealbus_node::Home;
use sealbus_proto::wire;
use sealbus_server::authority::Authority;
use tokio::task::block_in_place;

use crate::changes::{await_calm, enrol};
use crate::drive::EventReceiver;
use crate::process::{Server, cpu_seconds_of, ended_children_cpu_seconds};
use crate::report::{Check, Figure, Row};
use crate::round::EVENT_BYTES;
use crate::sealed::Homes;

const PARTITIONS: usize = 100_000;
const FEW_TENANTS: usize = 10;
const EVENTS: usize = 2_000_000;
/// Each command is run this often in a round.
const RUNS: usize = 2;
const MAX_MEMORY_MIB: f64 = 256.0;
const PARTITIONED: &str = "parts";

/// A domain in which each tenant may read and publish its own partition, and `publisher` all of every stream.
struct Tenancy {
    homes: Homes,
    authority: Server,
    relay: Server,
    publisher: Client,
    /// The size of one tenant's snapshot.
    snapshot_bytes: usize,
}

pub async fn measure(binary: &Path, rounds: u8, tenants: usize) -> Result<Vec<Row>> {
    let (few, many) = (Tenancy::start(binary, FEW_TENANTS).await?, Tenancy::start(binary, tenants).await?);
    let events = readings(PARTITIONS);
    let replay = few.replay(&events).await?;
    let (mut rates, mut adding, mut revoking) = <([Vec<f64>; 3], [Vec<f64>; 2], [Vec<f64>; 2])>::default();
    for round in 0..usize::from(rounds) {
        for (rates, (domain, stream)) in
            rates.iter_mut().zip([(&few, "plain"), (&few, PARTITIONED), (&many, PARTITIONED)])
        {
            block_in_place(|| domain.await_calm())?;
            rates.push(EVENTS as f64 / publish(&domain.publisher, stream, &events).await?.0);
        }
        for (index, domain) in [&few, &many].into_iter().enumerate() {
            let name = |run| format!("new-{round}-{run}");
            adding[index]
                .push(block_in_place(|| domain.cost_of(|run| domain.homes.enrol(&name(run), "--role tenant")))?);
            let revoke = |run| domain.homes.run("authority", &format!("revoke {}", name(run))).map(drop);
            revoking[index].push(block_in_place(|| domain.cost_of(revoke))?);
        }
    }
    let names = ["no partitions", &format!("{FEW_TENANTS} tenants"), &format!("{tenants} tenants")];
    let rates = Vec::from_iter(names.iter().zip(rates).map(|(name, rates)| Figure::new(name, rates)));
    let checks = vec![
        Check::at_least("with partitions, against none", rates[2].median / rates[0].median, 0.25),
        Check::at_least("with many tenants, against few", rates[2].median / rates[1].median, 0.8),
        Check::at_most("peak MiB of `pub`", block_in_place(|| many.peak_of_pub(&events))?, MAX_MEMORY_MIB),
        Check::at_most(
            "a tenant's snapshot, against few",
            many.snapshot_bytes as f64 / few.snapshot_bytes as f64,
            1.01,
        ),
    ];
    let mut rows =
        vec![Row { work: format!("{PARTITIONS} partitions in turn"), unit: "events a second", figures: rates, checks }];
    for (work, costs) in [("adding a tenant", adding), ("revoking a tenant", revoking)] {
        let figures = Vec::from_iter(names[1..].iter().zip(costs).map(|(name, costs)| Figure::new(name, costs)));
        let checks = vec![Check::at_most("many against few", figures[1].median / figures[0].median, 2.0)];
        rows.push(Row {
            work: work.into(),
            unit: "CPU microseconds of the authority and the commands",
            figures,
            checks,
        });
    }
    drop((few, many));
    rows.extend([replay, connected::measure(binary).await?]);
    Ok(rows)
}

/// What a publisher spends on a stream without partitions, whose views each take their own rows.
pub async fn many_views(binary: &Path, rounds: u8) -> Result<Row> {
    const VIEWS: [usize; 2] = [10, 255];
    let domain = Tenancy::start(binary, 0).await?;
    for views in VIEWS {
        domain.homes.run("authority", &format!("stream add views-{views} --retain-size 1GiB"))?;
        domain.homes.run("authority", &format!("grant publisher publish views-{views}"))?;
        for view in 0..views {
            domain
                .homes
                .run("authority", &format!("grant role:r{view} subscribe views-{views} --where customer='m{view}'"))?;
        }
    }
    let (publisher, mut costs) = (domain.homes.open("publisher").await?, <[Vec<f64>; 2]>::default());
    for _ in 0..rounds {
        for (views, costs) in VIEWS.iter().zip(&mut costs) {
            costs
                .push(publish(&publisher, &format!("views-{views}"), &readings(*views)).await?.1 * 1e9 / EVENTS as f64);
        }
    }
    let figures =
        Vec::from_iter(VIEWS.iter().zip(costs).map(|(views, costs)| Figure::new(&format!("{views} views"), costs)));
    let checks = vec![Check::at_most("many against few", figures[1].median / figures[0].median, 2.0)];
    Ok(Row {
        work: "views that each take their own rows".into(),
        unit: "CPU nanoseconds of the publisher for each event",
        figures,
        checks,
    })
}

impl Tenancy {
    async fn start(binary: &Path, tenants: usize) -> Result<Self> {
        let (homes, authority) = Homes::serving(binary)?;
        homes.enrol("relay", "--kind relay")?;
        homes.enrol("publisher", "")?;
        let relay = homes.start("relay", "relay --listen 127.0.0.1:0")?;
        add_streams(&homes)?;
        drop(authority);
        let home = Home::new(homes.folder().join("authority"));
        enrol(&home, tenants, |_| "tenant".into()).await?;
        let state = Authority::open(&home).await?.state().await?;
        let snapshot =
            state.node_named(&"m0@bench".parse()?).and_then(|node| state.snapshot(node.id, sealbus_net::system_time()));
        let authority = block_in_place(|| homes.start("authority", "serve --no-relay"))?;
        let publisher = homes.open("publisher").await?;
        Ok(Self { homes, authority, relay, publisher, snapshot_bytes: wire::encode(&snapshot).len() })
    }

    fn await_calm(&self) -> Result<()> {
        await_calm(&[&self.authority, &self.relay])
    }

    /// The CPU microseconds of the authority, and of the commands, for one run of `step`.
    fn cost_of(&self, step: impl Fn(usize) -> Result<()>) -> Result<f64> {
        let used = || {
            self.await_calm().and_then(|()| self.authority.cpu_seconds()).map(|own| own + ended_children_cpu_seconds())
        };
        let before = used()?;
        (0..RUNS).try_for_each(step)?;
        Ok((used()? - before) * 1e6 / RUNS as f64)
    }

    /// The peak memory of `pub`, up to the end of its run.
    fn peak_of_pub(&self, events: &[Event]) -> Result<f64> {
        let mut command = self.homes.command("publisher", &format!("pub {PARTITIONED} --format jsonl"));
        let (mut publisher, _) = Server::start(command.stdin(Stdio::piped()).stdout(Stdio::null()), "ready")?;
        let mut input = std::io::BufWriter::new(publisher.take_stdin()?);
        events
            .iter()
            .cycle()
            .take(EVENTS)
            .try_for_each(|event| input.write_all(event.content()).and_then(|()| input.write_all(b"\n")))?;
        drop(input.into_inner()?);
        std::iter::from_fn(|| publisher.peak_memory_mib().ok()).last().context("pub ended too soon")
    }

    /// What the relay reads from its log for one tenant's replay of it.
    async fn replay(&self, events: &[Event]) -> Result<Row> {
        self.homes.enrol("m50000", "--role tenant")?;
        publish(&self.publisher, PARTITIONED, events).await?;
        block_in_place(|| self.await_calm())?;
        let (tenant, before) = (self.homes.open("m50000").await?, self.relay.bytes_read()?);
        let options = SubscribeOptions::default().start_at(StartAt::Beginning).stop_at_end();
        let mut subscription = tenant.subscribe(PARTITIONED, options).await?;
        for _ in 0..EVENTS / events.len() {
            subscription
                .receive(|got| (got == events[50_000].content()).then_some(()).context("another tenant's event came"))
                .await?;
        }
        ensure!(subscription.recv().await?.is_none(), "more came than the tenant's own events");
        let read = (self.relay.bytes_read()? - before) as f64;
        let all = (EVENTS * EVENT_BYTES) as f64;
        let figures =
            [("all events", all), ("the tenant's events", all / events.len() as f64), ("read by the relay", read)];
        let figures = figures.map(|(name, bytes)| Figure::new(name, vec![bytes / 1024.0])).into();
        Ok(Row { work: "one tenant's replay".into(), unit: "KiB", figures, checks: Vec::new() })
    }
}

fn add_streams(homes: &Homes) -> Result<()> {
    for command in [
        "stream add plain --retain-size 2GiB",
        "stream add parts --retain-size 2GiB --partition-by customer",
        "grant publisher publish plain",
        "grant publisher publish parts",
        "grant role:tenant subscribe parts --where customer=$member",
        "grant role:tenant publish parts --where customer=$member",
    ] {
        homes.run("authority", command)?;
    }
    Ok(())
}

/// One event for each of this many customers.
fn readings(customers: usize) -> Vec<Event> {
    let reading = |customer| {
        let start =
            format!(r#"{{"customer":"m{customer}","seq":1000000001,"volts":230.5,"amps":12.25,"state":"on","note":""#);
        Event::json(format!("{start:n<width$}\"}}", width = EVENT_BYTES - 2)).expect("valid JSON")
    };
    (0..customers).map(reading).collect()
}

/// Publishes the events in turn, each made afresh from its text, in one run. Returns the seconds that passed until its
/// end was acknowledged, and this process's CPU seconds.
async fn publish(client: &Client, stream: &str, events: &[Event]) -> Result<(f64, f64)> {
    let publisher = client.publisher(stream).await?;
    let (started, used) = (Instant::now(), cpu_seconds_of(std::process::id())?);
    for event in events.iter().cycle().take(EVENTS) {
        publisher.publish(Event::json(event.content().to_vec())?).await?;
    }
    publisher.finish().await?;
    Ok((started.elapsed().as_secs_f64(), cpu_seconds_of(std::process::id())? - used))
}
