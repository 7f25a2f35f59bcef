//! One authority with many connected members, at two sizes.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tokio::task::block_in_place;

use crate::devices::{self, Devices};
use crate::sealed::Homes;

const MEMORY_LIMIT_MIB: f64 = 1024.0;
const REKEY_LIMIT: Duration = Duration::from_secs(5);
const ROTATIONS: usize = 3;
/// How long the idle authority is measured: two rounds of lease renewals, and one of upkeep.
const IDLE_TIME: Duration = Duration::from_secs(60);
/// How many times as much ten times the members may cost. The excess over ten allows for noise.
const MAX_GROWTH: f64 = 12.0;

/// What one size of fleet costs the authority.
struct Costs {
    memory_mib: f64,
    /// The longest time from starting `rotate` until every member holds the new key.
    rekey: Duration,
    /// The authority's CPU seconds to reconnect every member after a restart. The members' share of the machine does
    /// not change this figure or the next.
    return_cpu: f64,
    rekey_cpu: f64,
    idle_cores: f64,
}

/// Prints the costs, and returns whether each target is met. `baseline` is a folder with the builds of release 0.1.0.
pub async fn measure(binary: &Path, members: usize, baseline: Option<&Path>) -> Result<bool> {
    let (small, large) = (costs(binary, members / 10).await?, costs(binary, members).await?);
    let growth =
        [large.memory_mib / small.memory_mib, large.return_cpu / small.return_cpu, large.rekey_cpu / small.rekey_cpu];
    println!("growth for ten times the members, in memory, restart and re-keying: {growth:.1?} (target: linear)");
    let mut is_met = large.rekey < REKEY_LIMIT && growth.iter().all(|one| *one <= MAX_GROWTH);
    if let Some(folder) = baseline {
        let [memory, idle] = block_in_place(|| baseline_costs(folder, members))?;
        let (memory, idle) = (large.memory_mib / memory, large.idle_cores / idle);
        println!("shares of that: memory {memory:.2} (target: a third), renewals {idle:.2} (target: a fifth)");
        is_met &= memory <= 1.0 / 3.0 && idle <= 1.0 / 5.0;
    }
    Ok(is_met && large.memory_mib < MEMORY_LIMIT_MIB)
}

async fn costs(binary: &Path, members: usize) -> Result<Costs> {
    println!("{members} members:");
    let (homes, authority) = Homes::serving(binary)?;
    homes.run("authority", "stream add s")?;
    homes.run("authority", "grant role:device subscribe s")?;
    let started = Instant::now();
    devices::invite(&homes, members, "device")?;
    let (invited, before, started) = (started.elapsed(), authority.cpu_seconds()?, Instant::now());
    let nodes = devices::join(&homes, members).await?;
    let (joined, used) = (started.elapsed(), authority.cpu_seconds()? - before);
    println!("  invited in {invited:.2?}; joined in {joined:.2?}, for {used:.2} s of the authority's CPU");
    let devices = Devices::connect(nodes).await?;
    let first_peak = authority.peak_memory_mib()?;

    drop(authority);
    devices.all_hold(|version| version == 0).await?;
    let started = Instant::now();
    let authority = block_in_place(|| homes.start("authority", "serve --no-relay"))?;
    devices.all_hold(|version| version > 0).await?;
    let (returned, return_cpu) = (started.elapsed(), authority.cpu_seconds()?);
    println!("  all back {returned:.2?} after a restart, for {return_cpu:.2} s of the authority's CPU");

    let (mut rekey, mut rekey_cpu) = (Duration::ZERO, 0.0);
    for _ in 0..ROTATIONS {
        tokio::time::sleep(Duration::from_secs(2)).await;
        let (old, before, started) = (devices.key_version(), authority.cpu_seconds()?, Instant::now());
        let mut command = homes.command("authority", "rotate s").stderr(Stdio::null()).spawn()?;
        devices.all_hold(|version| version > old).await?;
        rekey = rekey.max(started.elapsed());
        ensure!(block_in_place(|| command.wait())?.success(), "rotate failed");
        rekey_cpu += (authority.cpu_seconds()? - before) / ROTATIONS as f64;
    }
    println!(
        "  all hold a new key {rekey:.2?} after `rotate` starts, at worst (target: under 5 s), for {rekey_cpu:.2} s of CPU"
    );

    let before = authority.cpu_seconds()?;
    tokio::time::sleep(IDLE_TIME).await;
    let idle = (authority.cpu_seconds()? - before) / IDLE_TIME.as_secs_f64();
    let (second_peak, database) = (authority.peak_memory_mib()?, homes.folder().join("authority/authority.db"));
    let (memory_mib, stored) = (first_peak.max(second_peak), database.metadata()?.len() >> 20);
    println!("  peak memory {first_peak:.0} MiB while all were enrolled, and {second_peak:.0} MiB since the restart");
    println!("  {idle:.3} cores when idle; {stored} MiB stored; peak memory {memory_mib:.0} MiB (target: under 1024)");
    Ok(Costs { memory_mib, rekey, return_cpu, rekey_cpu, idle_cores: idle })
}

/// Runs the release's own benchmark, and returns its authority's peak MiB and idle cores with this many members.
fn baseline_costs(folder: &Path, members: usize) -> Result<[f64; 2]> {
    let mut command = Command::new(folder.join("sealbus-bench"));
    command.args(["--only", "fleet", "--fleet", &members.to_string(), "--sealbus"]).arg(folder.join("sealbus"));
    let printed = String::from_utf8(command.stderr(Stdio::inherit()).output()?.stdout)?;
    let (_, large) = printed.split_once(&format!("\n{members} members:")).context("the baseline did not finish")?;
    let line = large.lines().find(|line| line.contains("cores when idle")).context("the baseline did not finish")?;
    println!("the baseline, with {members} members:\n{line}");
    let numbers: Vec<f64> = line.split_whitespace().filter_map(|word| word.parse().ok()).collect();
    let [idle, _, memory] = numbers[..] else { bail!("the baseline printed other figures") };
    Ok([memory, idle])
}
