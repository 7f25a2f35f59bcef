//! What one change costs in a small domain and in one a hundred times as large, on SQLite and on PostgreSQL.

use std::fmt::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use sealbus_authority::{Draft, InviteRequest};
use sealbus_crypto::exchange::Initiator;
use sealbus_crypto::{Pad, SystemEntropy};
use sealbus_model::{NodeName, RoleName};
use sealbus_net::system_time;
use sealbus_node::Home;
use sealbus_proto::wire::enrol::{Identity, NodeKind};
use sealbus_proto::wire::management::{Greeting, JoinRequest, Purpose};
use sealbus_server::authority::Authority;
use sealbus_sim::servers::Postgres;
use tokio::task::block_in_place;

use crate::devices::{self, Devices};
use crate::process::{Server, cpu_seconds_of, ended_children_cpu_seconds};
use crate::sealed::Homes;

const MEMBERS: usize = 100_000;
const MEMBERS_PER_STREAM: usize = 10;
const COMMANDS: [&str; 3] = ["invite", "grant", "revoke"];
/// Each command is run this often in a round. The median round counts, so the upkeep of each minute does not.
const RUNS: usize = 9;
const ROUNDS: usize = 5;
/// Members that are connected, and use only the last stream, which no measured command changes.
const BYSTANDERS: usize = 20;
const ENROLLED_AT_ONCE: usize = 1000;
const MAX_COMMAND_RATIO: f64 = 2.0;
const MAX_APPLY_RATIO: f64 = 12.0;

/// An authority's server on either store.
struct Serving {
    server: Server,
    postgres: Option<Postgres>,
}

/// Prints the costs in both domains, and returns whether each target is met.
pub async fn measure(binary: &Path) -> Result<bool> {
    println!("CPU ms of one command, with the authority's and the database's (and the relay's, which is not in that):");
    let (small, large) = (command_costs(binary, MEMBERS / 100).await?, command_costs(binary, MEMBERS).await?);
    let mut is_met = true;
    for (store, (small, large)) in ["SQLite", "PostgreSQL"].iter().zip(small.iter().zip(large)) {
        let ratios: Vec<f64> = large.iter().zip(small).map(|(large, small)| large / small).collect();
        println!("  {store}, large to small, of {COMMANDS:?}: {ratios:.2?} (target: at most {MAX_COMMAND_RATIO})");
        is_met &= ratios.iter().all(|ratio| *ratio <= MAX_COMMAND_RATIO);
    }
    println!("CPU seconds of `apply`, with two grants for each stream (target: at most {MAX_APPLY_RATIO} times):");
    for (store, is_shared) in [("SQLite", false), ("PostgreSQL", true)] {
        let streams = MEMBERS / MEMBERS_PER_STREAM;
        let cost = |streams| block_in_place(|| median((0..3).map(|_| apply_cost(binary, streams, is_shared))));
        let (small, large) = (cost(streams / 10)?, cost(streams)?);
        println!("  {store}: {small:.2} for {}, {large:.2} for {streams}, {:.1} times", streams / 10, large / small);
        is_met &= large / small <= MAX_APPLY_RATIO;
    }
    Ok(is_met)
}

/// The CPU seconds of each command, on each store. It fails if a bystander is sent anything.
async fn command_costs(binary: &Path, members: usize) -> Result<Vec<Vec<f64>>> {
    let ((homes, server), streams) = (Homes::serving(binary)?, members / MEMBERS_PER_STREAM);
    homes.enrol("relay", "--kind relay")?;
    let relay = homes.start("relay", "relay --listen 127.0.0.1:0")?;
    std::fs::write(homes.folder().join("policy.toml"), policy(streams))?;
    block_in_place(|| homes.run("authority", "apply policy.toml"))?;
    devices::invite(&homes, BYSTANDERS, &format!("readers-{}", streams - 1))?;
    let bystanders = Devices::connect(devices::join(&homes, BYSTANDERS).await?).await?;
    drop(server);
    // Each stream gets one publisher, and the rest read it.
    let role_of = |number| format!("{}-{}", if number < streams { "writers" } else { "readers" }, number % streams);
    enrol(&Home::new(homes.folder().join("authority")), members, role_of).await?;

    let (mut all, mut runs) = (Vec::new(), 0..);
    for (store, is_shared) in [("SQLite", false), ("PostgreSQL", true)] {
        bystanders.all_hold(|version| version == 0).await?;
        let postgres = is_shared.then(|| block_in_place(|| move_store(&homes))).transpose()?;
        let started = Instant::now();
        let serving = Serving { server: block_in_place(|| homes.start("authority", "serve --no-relay"))?, postgres };
        let start_time = started.elapsed();
        bystanders.all_hold(|version| version > 0).await?;
        block_in_place(|| await_calm(&[&serving.server, &relay]))?;
        let (unasked, mut costs, mut line) = (bystanders.unasked_messages(), Vec::new(), String::new());
        for command in COMMANDS {
            let relay_before = relay.cpu_seconds()?;
            let round = || {
                let before = serving.cpu_seconds()?;
                for run in runs.by_ref().take(RUNS) {
                    homes.run("authority", &arguments(command, run, streams))?;
                }
                // The authority and the relay may have work left when a command returns.
                await_calm(&[&serving.server, &relay])?;
                Ok((serving.cpu_seconds()? - before) / RUNS as f64)
            };
            let cost = block_in_place(|| median(std::iter::repeat_with(round).take(ROUNDS)))?;
            let at_relay = (relay.cpu_seconds()? - relay_before) / (RUNS * ROUNDS) as f64;
            write!(line, " {command} {:.1} ({:.1});", cost * 1000.0, at_relay * 1000.0)?;
            costs.push(cost);
        }
        let (unasked, key) = (bystanders.unasked_messages() - unasked, bystanders.key_version());
        let memory = serving.server.peak_memory_mib()?;
        println!("  {members} members, {streams} streams, {store}:{line} {unasked} messages to bystanders");
        println!("    the server started in {start_time:.2?}, and its peak memory is {memory:.0} MiB");
        ensure!(unasked == 0, "nodes were told of changes to streams that they do not use");
        block_in_place(|| homes.run("authority", &format!("rotate s{}", streams - 1)))?;
        bystanders.all_hold(|version| version > key).await?;
        all.push(costs);
    }
    Ok(all)
}

/// The arguments of a command. Each run has a member of its own, which is a reader if the command is `revoke`.
fn arguments(command: &str, run: usize, streams: usize) -> String {
    let others = streams - 1;
    let member = run / others * 2 * streams + streams + run % others;
    match command {
        "invite" => format!("invite new-{run} --role readers-{} --out new-{run}.invite", run % others),
        "grant" => format!("grant m{member} subscribe s{} --fields id", (run + 1) % others),
        _ => format!("revoke m{member}"),
    }
}

/// A policy in which each stream has a role that reads it, and one that writes it.
pub fn policy(streams: usize) -> String {
    let grant =
        |role, action, n| format!("[[grants]]\nwho = 'role:{role}-{n}'\naction = '{action}'\nstream = 's{n}'\n");
    let stream = |n| format!("[streams.s{n}]\n{}{}", grant("readers", "subscribe", n), grant("writers", "publish", n));
    format!("version = 1\ndomain = 'bench'\n{}", String::from_iter((0..streams).map(stream)))
}

/// Has members join with the authority's own steps, but with no network and with the same public keys.
pub async fn enrol(home: &Home, members: usize, role_of: impl Fn(usize) -> String) -> Result<()> {
    let authority = Authority::open(home).await?;
    let request = |number: usize| {
        let role = format!("{}@bench", role_of(number));
        let (name, roles) = (format!("m{number}@bench").parse::<NodeName>()?, [role.parse::<RoleName>()?].into());
        let (lifetime, pad_bytes) = (Duration::from_secs(3600), *Pad::SIZES.start());
        Ok(InviteRequest { roles, pad_bytes, ..InviteRequest::new(name, NodeKind::Member, lifetime) })
    };
    for group in (0..members).map(request).collect::<Result<Vec<_>>>()?.chunks(ENROLLED_AT_ONCE) {
        let join_all = |draft: &mut Draft<'_>| {
            let invites = draft.invite_all(group)?;
            let keys = Identity::generate(&invites[0], &mut SystemEntropy).public_keys();
            let request = JoinRequest { share: Initiator::generate().offer().clone(), keys };
            for invite in invites {
                let greeting = |purpose| Greeting { purpose, node: invite.id, generation: 0 };
                draft.answer_join(&draft.state().link_key(greeting(Purpose::Join), system_time())?, &request)?;
                draft.confirm_join(&draft.state().link_key(greeting(Purpose::Link), system_time())?)?;
            }
            anyhow::Ok(())
        };
        authority.change(join_all).await??;
    }
    Ok(())
}

fn apply_cost(binary: &Path, streams: usize, is_shared: bool) -> Result<f64> {
    let (homes, _) = Homes::serving(binary)?;
    let postgres = is_shared.then(|| move_store(&homes)).transpose()?;
    let serving = Serving { server: homes.start("authority", "serve --no-relay")?, postgres };
    homes.enrol("relay", "--kind relay")?;
    let relay = homes.start("relay", "relay --listen 127.0.0.1:0")?;
    std::fs::write(homes.folder().join("policy.toml"), policy(streams))?;
    await_calm(&[&serving.server, &relay])?;
    let before = serving.cpu_seconds()?;
    homes.run("authority", "apply policy.toml")?;
    await_calm(&[&serving.server, &relay])?;
    Ok(serving.cpu_seconds()? - before)
}

/// Moves the domain to a new PostgreSQL server.
fn move_store(homes: &Homes) -> Result<Postgres> {
    let postgres = Postgres::start("127.0.0.1");
    homes.run("authority", &format!("store move {}", postgres.url()))?;
    // PostgreSQL would otherwise do this by itself, in the middle of the measurement.
    ["VACUUM ANALYZE", "CHECKPOINT"].iter().for_each(|statement| _ = postgres.sql(statement));
    Ok(postgres)
}

/// Waits until these processes use under a twentieth of a core.
pub fn await_calm(servers: &[&Server]) -> Result<()> {
    let (used, pause) =
        (|| servers.iter().map(|one| one.cpu_seconds()).sum::<Result<f64>>(), Duration::from_millis(200));
    for _ in 0..1500 {
        let before = used()?;
        std::thread::sleep(pause);
        if used()? - before < pause.as_secs_f64() / 20.0 {
            return Ok(());
        }
    }
    anyhow::bail!("the servers never became idle")
}

fn median(values: impl Iterator<Item = Result<f64>>) -> Result<f64> {
    let mut values = values.collect::<Result<Vec<f64>>>()?;
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().context("nothing was measured")
}

impl Serving {
    /// The CPU time so far of the server, of the database's processes, and of all commands that have ended.
    fn cpu_seconds(&self) -> Result<f64> {
        let database = self.postgres.iter().flat_map(Postgres::process_ids).filter_map(|id| cpu_seconds_of(id).ok());
        Ok(self.server.cpu_seconds()? + database.sum::<f64>() + ended_children_cpu_seconds())
    }
}
