//! One authority with many connected members, at two sizes.
//!
//! Members join as real ones do. They then speak the management protocol from this process, and keep their leases in
//! memory: ten thousand real ones would measure this machine's disk.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use sealbus_crypto::stack::Modules;
use sealbus_net::{Backoff, noise, system_time};
use sealbus_node::Home;
use sealbus_proto::link::Uplink;
use sealbus_proto::wire::enrol::{Identity, Invite, LinkPad};
use sealbus_proto::wire::management::{
    FromAuthority, MAX_MESSAGE_BYTES, Purpose, Report, SubscriptionReport, ToAuthority,
};
use tokio::task::{JoinSet, block_in_place};

use crate::process::Server;
use crate::sealed::Homes;

const MEMORY_LIMIT_MIB: f64 = 1024.0;
const REKEY_LIMIT: Duration = Duration::from_secs(5);
const JOINS_AT_ONCE: usize = 200;
const ROTATIONS: usize = 3;
/// How long the idle authority is measured: one whole round of lease renewals.
const IDLE_TIME: Duration = Duration::from_secs(30);
const WAIT_LIMIT: Duration = Duration::from_secs(300);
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
}

/// The newest key version that each member holds, or zero while it is not connected.
type KeyVersions = Arc<[AtomicU32]>;

pub async fn measure(binary: &Path, members: usize) -> Result<bool> {
    let (small, large) = (costs(binary, members / 10).await?, costs(binary, members).await?);
    let growth =
        [large.memory_mib / small.memory_mib, large.return_cpu / small.return_cpu, large.rekey_cpu / small.rekey_cpu];
    println!("growth for ten times the members, in memory, restart and re-keying: {growth:.1?} (target: linear)");
    Ok(large.memory_mib < MEMORY_LIMIT_MIB && large.rekey < REKEY_LIMIT && growth.iter().all(|one| *one <= MAX_GROWTH))
}

async fn costs(binary: &Path, members: usize) -> Result<Costs> {
    println!("{members} members:");
    let (homes, authority) = Homes::serving(binary)?;
    homes.run("authority", "stream add s")?;
    homes.run("authority", "grant role:device subscribe s")?;
    let nodes = enrol(&homes, &authority, members).await?;
    let (keys, mut links): (KeyVersions, _) = ((0..members).map(|_| AtomicU32::new(0)).collect(), JoinSet::new());
    nodes.into_iter().enumerate().for_each(|(index, node)| _ = links.spawn(stay_connected(node, keys.clone(), index)));
    all_hold(&keys, |version| version > 0).await?;
    let first_peak = authority.peak_memory_mib()?;

    drop(authority);
    all_hold(&keys, |version| version == 0).await?;
    let started = Instant::now();
    let authority = block_in_place(|| homes.start("authority", "serve --no-relay"))?;
    all_hold(&keys, |version| version > 0).await?;
    let (returned, return_cpu) = (started.elapsed(), authority.cpu_seconds()?);
    println!("  all back {returned:.2?} after a restart, for {return_cpu:.2} s of the authority's CPU");

    let (mut rekey, mut rekey_cpu) = (Duration::ZERO, 0.0);
    for _ in 0..ROTATIONS {
        tokio::time::sleep(Duration::from_secs(2)).await;
        let (old, before, started) = (keys[0].load(Relaxed), authority.cpu_seconds()?, Instant::now());
        let mut command = homes.command("authority", "rotate s").stderr(std::process::Stdio::null()).spawn()?;
        all_hold(&keys, |version| version > old).await?;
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
    let (memory_mib, stored) = (
        first_peak.max(authority.peak_memory_mib()?),
        homes.folder().join("authority/authority.db").metadata()?.len() >> 20,
    );
    println!("  {idle:.3} cores when idle; {stored} MiB stored; peak memory {memory_mib:.0} MiB (target: under 1024)");
    Ok(Costs { memory_mib, rekey, return_cpu, rekey_cpu })
}

async fn enrol(homes: &Homes, authority: &Server, members: usize) -> Result<Vec<(Identity, LinkPad)>> {
    let names: Vec<String> = (0..members).map(|number| format!("device-{number}")).collect();
    std::fs::write(homes.folder().join("list"), names.join("\n"))?;
    let started = Instant::now();
    block_in_place(|| homes.run("authority", "invite --from list --out invites --role device"))?;
    let (invited, before, started) = (started.elapsed(), authority.cpu_seconds()?, Instant::now());
    let join = |name: &String| {
        let (home, file) =
            (Home::new(homes.folder().join(name)), homes.folder().join(format!("invites/{name}.invite")));
        let runtime = tokio::runtime::Handle::current();
        // Joining waits for the disk, so each has a thread.
        tokio::task::spawn_blocking(move || {
            let identity =
                runtime.block_on(sealbus_node::join(&home, &Invite::from_text(&std::fs::read_to_string(file)?)?))?;
            anyhow::Ok((identity, home.pad()?))
        })
    };
    let nodes =
        stream::iter(&names).map(join).buffer_unordered(JOINS_AT_ONCE).map(|joined| joined?).try_collect().await?;
    let (joined, used) = (started.elapsed(), authority.cpu_seconds()? - before);
    println!("  invited in {invited:.2?}; joined in {joined:.2?}, for {used:.2} s of the authority's CPU");
    Ok(nodes)
}

async fn all_hold(keys: &KeyVersions, is_good: impl Fn(u32) -> bool) -> Result<()> {
    let waiting = async {
        while !keys.iter().all(|version| is_good(version.load(Relaxed))) {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(WAIT_LIMIT, waiting).await.context("some members never got there")
}

async fn stay_connected(node: (Identity, LinkPad), keys: KeyVersions, index: usize) {
    let mut backoff = Backoff::default();
    loop {
        let _ = run_connection(&node, &keys[index]).await;
        if keys[index].swap(0, Relaxed) > 0 {
            backoff.reset();
        }
        tokio::time::sleep(backoff.next_pause()).await;
    }
}

/// Runs one management connection as a subscriber's process does: it renews its lease, and confirms each snapshot.
async fn run_connection((identity, pad): &(Identity, LinkPad), key: &AtomicU32) -> Result<()> {
    let module = Modules::default().transform(&pad.module)?;
    let (mut reader, mut writer) = noise::dial(&identity.authority, Purpose::Link, identity.id, pad, &*module).await?;
    let ((mut uplink, opening), mut confirmed) = (Uplink::open(0, None), 0);
    writer.send(&opening).await?;
    loop {
        if let Some(request) = uplink.poll_send(system_time()) {
            writer.send(&request).await?;
        }
        let wait = uplink.poll_wait(system_time()).context("no answer")?;
        let Ok(message) = tokio::time::timeout(wait, reader.read(MAX_MESSAGE_BYTES)).await else { continue };
        let FromAuthority::Snapshot { snapshot, answers } = message? else { continue };
        let snapshot = uplink.handle(snapshot, answers, system_time())?.snapshot;
        let access = snapshot.config.streams.first().context("no stream")?;
        let newest = access.read.iter().flat_map(|read| &read.keys).map(|key| key.version).max();
        key.store(newest.context("no key")?, Relaxed);
        if std::mem::replace(&mut confirmed, snapshot.revision) != snapshot.revision {
            let (stream, (stack, need, paths, foreign_messages)) = (access.stream.id, Default::default());
            let subscribing = vec![SubscriptionReport { stream, stack, key: None, need, paths, foreign_messages }];
            writer.send(&ToAuthority::Report(Report { revision: confirmed, subscribing, ..Report::default() })).await?;
        }
    }
}
