//! Sealbus's targets, measured on loopback. docs/performance.md explains the method.

mod broker;
mod carrier;
mod fleet;
mod hop;
mod load;
mod mesh;
mod modules;
mod mqtt;
mod nats;
mod phasors;
mod process;
mod revocation;
mod routes;
mod sealed;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};

const MEMORY_LIMIT_MIB: f64 = 64.0;
const ROUND_LIMIT: Duration = Duration::from_secs(300);

/// Measures Sealbus, against NATS with TLS among other things, and fails if it misses a target.
#[derive(Parser)]
struct Arguments {
    /// A release build of the sealbus command
    #[arg(long, default_value = "target/release/sealbus")]
    sealbus: PathBuf,
    /// Measure only this part
    #[arg(long, value_enum)]
    only: Option<Part>,
    /// Be a hop of this kind that copies bytes to this address
    #[arg(long, hide = true, num_args = 2)]
    copy: Vec<String>,
    /// Rounds for each system. They take turns
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// Events in each round
    #[arg(long, default_value_t = 2_000_000)]
    events: u64,
    /// Events that pass while the relay's memory is watched
    #[arg(long, default_value_t = 10_000_000)]
    memory_events: u64,
    /// Members that are connected while one is revoked
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u16).range(20..))]
    members: u16,
    /// Members of the larger fleet. The smaller has a tenth as many
    #[arg(long, default_value_t = 10_000)]
    fleet: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Modules,
    Routes,
    Hop,
    Broker,
    Mesh,
    Overlay,
    Mqtt,
    Phasors,
    Throughput,
    Carrier,
    Fleet,
    Revocation,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    if let [kind, target] = &arguments.copy[..] {
        return hop::copy(kind, target);
    }
    // Each member saves its lease on a blocking thread. Real members have a process each, and do not queue for one.
    let threads = 2 * usize::from(arguments.members);
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().max_blocking_threads(threads).build()?;
    let mut missed: Vec<&Part> = Vec::new();
    for part in Part::value_variants().iter().filter(|part| arguments.only.is_none_or(|only| only == **part)) {
        let is_met = match part {
            Part::Modules => modules::measure()? <= modules::MAX_SANDBOX_RATIO,
            Part::Routes => routes::measure()?,
            Part::Hop => runtime.block_on(hop::measure(&arguments.sealbus))?,
            Part::Broker => runtime.block_on(broker::measure(&arguments.sealbus))?,
            Part::Mesh => runtime.block_on(mesh::measure(&arguments.sealbus, arguments.rounds))?,
            Part::Overlay => mesh::overlay::measure(),
            Part::Mqtt => runtime.block_on(mqtt::measure(&arguments.sealbus, arguments.rounds))?,
            Part::Phasors => phasors::measure(&arguments.sealbus)?,
            Part::Throughput => runtime.block_on(measure_throughput(&arguments))?,
            Part::Carrier => {
                runtime.block_on(carrier::measure(&arguments.sealbus, arguments.rounds, arguments.events))?
            }
            Part::Fleet => runtime.block_on(fleet::measure(&arguments.sealbus, arguments.fleet))?,
            Part::Revocation => {
                println!("time from `revoke` until every publisher has changed key (target: under 1000 ms):");
                runtime.block_on(revocation::measure(&arguments.sealbus, arguments.members.into()))?
                    < Duration::from_secs(1)
            }
        };
        missed.extend((!is_met).then_some(part));
    }
    ensure!(missed.is_empty(), "a target was missed in {missed:?}");
    Ok(())
}

async fn measure_throughput(arguments: &Arguments) -> Result<bool> {
    let no_log = "--retain 0 --overflow block";

    let (sealbus, nats) = (sealed::Deployment::start(&arguments.sealbus, no_log)?, nats::Deployment::start()?);
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..arguments.rounds {
        ours.push(bounded(sealbus.measure(arguments.events)).await?);
        theirs.push(bounded(nats.measure(arguments.events)).await?);
    }
    println!(
        "{}-byte events delivered per second, {} rounds of {}:",
        load::EVENT_BYTES,
        arguments.rounds,
        arguments.events
    );
    let ratio =
        summarise("Sealbus, sealed end to end", ours) / summarise(&format!("{} with TLS", nats::version()?), theirs);
    println!("  ratio of medians: {ratio:.2} (target: at least 1)");
    drop((sealbus, nats));

    println!(
        "peak memory of the relay while {} events pass (target: under {MEMORY_LIMIT_MIB} MiB):",
        arguments.memory_events
    );
    let mut worst = 0_f64;
    for (name, flags) in [("no log", no_log), ("default log", "")] {
        let sealbus = sealed::Deployment::start(&arguments.sealbus, flags)?;
        let rate = bounded(sealbus.measure(arguments.memory_events)).await?;
        let peak = sealbus.relay.peak_memory_mib()?;
        println!("  {name:<12}{peak:>6.1} MiB, at {rate:.0} events per second");
        worst = worst.max(peak);
    }

    Ok(ratio >= 1.0 && worst < MEMORY_LIMIT_MIB)
}

async fn bounded(round: impl Future<Output = Result<f64>>) -> Result<f64> {
    tokio::time::timeout(ROUND_LIMIT, round).await.context("a round did not finish")?
}

/// Prints the median and the range, and returns the median.
fn summarise(name: &str, mut rates: Vec<f64>) -> f64 {
    rates.sort_by(f64::total_cmp);
    let median = rates[rates.len() / 2];
    println!("  {name:<32}{median:>10.0} ({:.0} to {:.0})", rates[0], rates[rates.len() - 1]);
    median
}
