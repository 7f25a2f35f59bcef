//! Members that take all that a relay will give them: a publisher that floods, and subscribers that replay.

use std::io::{self, Read};
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use sealbus::{Client, Delivery, Notice, StartAt, SubscribeOptions};
use tokio::task::JoinSet;

use crate::drive::EventSender;
use crate::load;
use crate::process::{Server, command_under};
use crate::round::EVENT_BYTES;

/// A process of rivals, which runs until its standard input is closed.
pub struct Rival(Server);

impl Rival {
    /// Starts this many members that replay the stream, or with none, one that floods it.
    pub fn start(wrapper: &str, folder: &Path, stream: &str, replayers: usize) -> Result<Self> {
        let mut command = command_under(wrapper, &std::env::current_exe()?);
        command.current_dir(folder).args(["--rival", stream, &replayers.to_string()]);
        Ok(Self(Server::start(command.stdin(Stdio::piped()).stdout(Stdio::piped()), "ready")?.0))
    }

    /// Ends it, and returns how many events a second it sent or received.
    pub fn finish(mut self) -> Result<f64> {
        drop(self.0.take_stdin()?);
        let report = io::read_to_string(self.0.take_stdout()?)?;
        report.trim().parse().with_context(|| format!("the load failed: {report}"))
    }
}

/// The name of one of the members that replay.
pub fn reader(number: usize) -> String {
    format!("reader{number}")
}

/// Is the process that [`Rival::start`] starts. It prints its rate, or why it failed.
pub fn serve(stream: &str, replayers: usize) -> Result<()> {
    let outcome = tokio::runtime::Runtime::new()?.block_on(async {
        let closed = || {
            eprintln!("ready");
            tokio::task::spawn_blocking(|| io::stdin().read(&mut [0]).is_ok())
        };
        if replayers > 0 {
            let rates = replay(Path::new("."), stream, &vec![1; replayers], async { _ = closed().await }).await?;
            return anyhow::Ok(rates.iter().sum::<f64>());
        }
        let mut publisher = Client::open("flooder").await?.publisher(stream).await?;
        let (began, closed, mut sent) = (Instant::now(), closed(), 0);
        while !closed.is_finished() {
            publisher.send(load::event(sent, EVENT_BYTES)).await?;
            sent += 1;
        }
        publisher.finish().await?;
        Ok(sent as f64 / began.elapsed().as_secs_f64())
    });
    println!("{}", outcome.map_or_else(|error| format!("{error:#}"), |rate| rate.to_string()));
    Ok(())
}

/// Has members replay a stream over and over, each on its number of `connections`, for as long as `period` takes.
/// Returns each member's events a second. Fails on a gap, or if a member gets nothing.
pub async fn replay(
    folder: &Path,
    stream: &str,
    connections: &[usize],
    period: impl Future<Output = ()>,
) -> Result<Vec<f64>> {
    let (mut clients, mut replays, mut counts) = (Vec::new(), JoinSet::new(), Vec::new());
    for number in 0..connections.len() {
        clients.push(Client::open(folder.join(reader(number))).await?);
    }
    for (client, connections) in clients.iter().zip(connections) {
        let count = Arc::new(AtomicU64::new(0));
        (0..*connections).for_each(|_| _ = replays.spawn(keep_replaying(client.clone(), stream.into(), count.clone())));
        counts.push(count);
    }
    let began = Instant::now();
    tokio::select! {
        () = period => {}
        Some(failed) = replays.join_next() => failed??,
    }
    let rates: Vec<f64> =
        counts.iter().map(|count| count.load(Relaxed) as f64 / began.elapsed().as_secs_f64()).collect();
    ensure!(rates.iter().all(|rate| *rate > 0.0), "a replay was starved");
    Ok(rates)
}

async fn keep_replaying(client: Client, stream: String, count: Arc<AtomicU64>) -> Result<()> {
    loop {
        let options = SubscribeOptions::default().start_at(StartAt::Beginning).stop_at_end();
        let mut subscription = client.subscribe(&stream, options).await?;
        while let Some(delivery) = subscription.recv().await? {
            match delivery {
                Delivery::Event(_) => _ = count.fetch_add(1, Relaxed),
                // A read that stops at the end reports each run that has not ended. That is no loss.
                Delivery::Notice(Notice::PublisherSilent { .. }) => {}
                other => bail!("expected an event, got {other:?}"),
            }
        }
    }
}
