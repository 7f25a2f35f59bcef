//! The benchmark, which measures Sealbus on loopback. docs/performance.md explains the method.

mod broker;
mod ceiling;
mod changes;
mod compare;
mod containers;
mod devices;
mod drive;
mod failover;
mod fairness;
mod fleet;
mod growth;
mod hop;
mod idle;
mod load;
mod logs;
mod loss;
mod mesh;
mod modules;
mod mqtt;
mod namespace;
mod nats;
mod outside;
mod partitions;
mod phasors;
mod pipes;
mod process;
mod report;
mod revocation;
mod rivals;
mod round;
mod routes;
mod runs;
mod sealed;
mod views;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::{Parser, ValueEnum};
use compare::{CEILING, Comparison};
use report::Row;

/// Measures Sealbus beside Zenoh, NATS and Mosquitto, and fails if it misses a target.
#[derive(Parser)]
struct Arguments {
    /// A release build of the sealbus command
    #[arg(long, default_value = "target/release/sealbus")]
    sealbus: PathBuf,
    /// A release build of bench/peers
    #[arg(long, default_value = "target/release/sealbus-bench-peers")]
    peers: PathBuf,
    /// Measure only these parts
    #[arg(long, value_enum, value_delimiter = ',')]
    only: Vec<Part>,
    /// Print JSON. It leaves out the parts from `modules` on
    #[arg(long)]
    json: bool,
    /// Draw throughput.svg, latency.svg and mesh-delays.svg in this folder
    #[arg(long, value_name = "DIR")]
    plots: Option<PathBuf>,
    /// Rounds for each system. They take turns
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// How long a round beside the peers lasts
    #[arg(long, default_value_t = 2.0)]
    seconds: f64,
    /// The size of the CSV file
    #[arg(long, default_value_t = 1000)]
    csv_megabytes: usize,
    /// Members that are connected while one is revoked
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u16).range(20..))]
    members: u16,
    /// Members of the larger fleet. The smaller has a tenth as many
    #[arg(long, default_value_t = 10_000)]
    fleet: usize,
    /// Tenants that are enrolled in the larger domain with partitions
    #[arg(long, default_value_t = 100_000)]
    tenants: usize,
    /// A folder with sealbus and sealbus-bench of release 0.1.0, with which to compare the fleet
    #[arg(long, value_name = "DIR")]
    baseline: Option<PathBuf>,
    /// How many seconds the streams under packet loss run
    #[arg(long, default_value_t = 180, value_parser = clap::value_parser!(u32).range(1..=3600))]
    loss_seconds: u32,
    /// Be a hop of this kind that copies bytes to this address
    #[arg(long, hide = true, num_args = 2)]
    copy: Vec<String>,
    /// Be a server that copies bytes to this many subscribers
    #[arg(long, hide = true)]
    fan_out: Option<usize>,
    /// Be the load on this stream: this many members that replay it, or with 0, one that floods it
    #[arg(long, hide = true, num_args = 2)]
    rival: Vec<String>,
    /// Send each line of standard input to these addresses
    #[arg(long, hide = true, num_args = 1..)]
    udp_to: Vec<String>,
    /// Print the datagrams that come to this port
    #[arg(long, hide = true)]
    udp_from: Option<u16>,
}

/// One part of the benchmark.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd, ValueEnum)]
enum Part {
    Throughput,
    Lines,
    Durable,
    Latency,
    Views,
    Csv,
    Crowd,
    Growth,
    Carrier,
    Repair,
    Narrow,
    Spool,
    Fairness,
    Partitions,
    ManyViews,
    Modules,
    Routes,
    Runs,
    Hop,
    Loss,
    Broker,
    Mesh,
    Overlay,
    Delays,
    Mqtt,
    Phasors,
    Containers,
    Changes,
    Idle,
    Fleet,
    Revocation,
    Failover,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    if let [kind, target] = &arguments.copy[..] {
        return hop::copy(kind, target);
    }
    if let Some(subscribers) = arguments.fan_out {
        return ceiling::serve(subscribers);
    }
    if let [stream, replayers] = &arguments.rival[..] {
        return rivals::serve(stream, replayers.parse()?);
    }
    if !arguments.udp_to.is_empty() {
        return loss::send_datagrams(&arguments.udp_to);
    }
    if let Some(port) = arguments.udp_from {
        return loss::print_datagrams(port);
    }
    // Each member saves its lease on a blocking thread. Real members have a process each, and do not queue for one.
    let threads = 2 * usize::from(arguments.members);
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().max_blocking_threads(threads).build()?;
    let (mut missed, mut all_rows) = (Vec::new(), Vec::new());
    for &part in Part::value_variants().iter().filter(|part| arguments.only.is_empty() || arguments.only.contains(part))
    {
        let is_met = if part < Part::Modules {
            let rows = runtime.block_on(compare(part, &arguments))?;
            rows.iter().for_each(|row| if arguments.json { eprint!("{row}") } else { print!("{row}") });
            if let (Some(folder), Part::Throughput | Part::Latency) = (&arguments.plots, part) {
                report::plot(&folder.join(format!("{part:?}.svg").to_lowercase()), &rows, CEILING)?;
            }
            let is_met = rows.iter().flat_map(|row| &row.checks).all(|check| check.is_met);
            all_rows.extend(rows);
            is_met
        } else {
            arguments.json || measure(part, &arguments, &runtime)?
        };
        missed.extend((!is_met).then_some(part));
    }
    if arguments.json {
        println!("{}", serde_json::to_string(&all_rows)?);
    }
    ensure!(missed.is_empty(), "a target was missed in {missed:?}");
    Ok(())
}

async fn compare(part: Part, arguments: &Arguments) -> Result<Vec<Row>> {
    let Arguments { sealbus, peers, rounds, seconds, .. } = arguments;
    let comparison = Comparison { binary: sealbus, peers, rounds: *rounds, seconds: *seconds };
    Ok(match part {
        Part::Throughput => comparison.throughput().await?,
        Part::Lines => vec![comparison.lines().await?],
        Part::Durable => vec![comparison.durable().await?],
        Part::Latency => comparison.latency().await?,
        Part::Views => vec![comparison.views().await?],
        Part::Csv => vec![comparison.csv(arguments.csv_megabytes)?],
        Part::Crowd => vec![comparison.crowd().await?],
        Part::Growth => comparison.growth().await?,
        Part::Carrier => vec![comparison.carrier().await?],
        Part::Repair => comparison.repair().await?,
        Part::Narrow => vec![comparison.narrow().await?],
        Part::Spool => vec![comparison.spool().await?],
        Part::Fairness => comparison.fairness().await?,
        Part::Partitions => partitions::measure(sealbus, *rounds, arguments.tenants).await?,
        Part::ManyViews => vec![partitions::many_views(sealbus, *rounds).await?],
        _ => bail!("{part:?} has no rows"),
    })
}

/// Runs a part that prints a table of its own, and returns whether its targets were met.
fn measure(part: Part, arguments: &Arguments, runtime: &tokio::runtime::Runtime) -> Result<bool> {
    let Arguments { sealbus, rounds, .. } = arguments;
    Ok(match part {
        Part::Modules => modules::measure()? <= modules::MAX_SANDBOX_RATIO,
        Part::Routes => routes::measure()?,
        Part::Runs => runs::measure()?,
        Part::Hop => runtime.block_on(hop::measure(sealbus))?,
        Part::Loss => loss::measure(sealbus, arguments.loss_seconds).map(|()| true)?,
        Part::Broker => runtime.block_on(broker::measure(sealbus))?,
        Part::Mesh => runtime.block_on(mesh::measure(sealbus, *rounds))?,
        Part::Overlay => mesh::overlay::measure()?,
        Part::Delays => mesh::delays::measure(arguments.plots.as_deref()).map(|()| true)?,
        Part::Mqtt => runtime.block_on(mqtt::measure(sealbus, *rounds))?,
        Part::Phasors => phasors::measure(sealbus)?,
        Part::Changes => runtime.block_on(changes::measure(sealbus))?,
        Part::Containers => containers::measure(sealbus)?,
        Part::Idle => runtime.block_on(idle::measure(sealbus))?,
        Part::Fleet => runtime.block_on(fleet::measure(sealbus, arguments.fleet, arguments.baseline.as_deref()))?,
        Part::Failover => failover::measure(sealbus, *rounds)?,
        Part::Revocation => {
            println!("time from `revoke` until every publisher has changed key (target: under 1000 ms):");
            runtime.block_on(revocation::measure(sealbus, arguments.members.into()))? < Duration::from_secs(1)
        }
        _ => bail!("{part:?} has no table"),
    })
}
