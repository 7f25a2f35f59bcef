//! Members that speak the management protocol from this process, and keep their leases in memory. Ten thousand real
//! ones would measure this machine's disk.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result};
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

use crate::sealed::Homes;

const JOINS_AT_ONCE: usize = 200;
const WAIT_LIMIT: Duration = Duration::from_secs(300);

/// Subscribers of one stream, which stay connected until this is dropped.
pub struct Devices {
    seen: Arc<[Seen]>,
    _links: JoinSet<()>,
}

/// What one device has been sent.
#[derive(Default)]
struct Seen {
    /// The newest key version that it holds, or zero while it is not connected.
    key: AtomicU32,
    /// How many messages it has had that answer no request of its own.
    unasked: AtomicU32,
}

/// Invites this many members with one role, from a list.
pub fn invite(homes: &Homes, count: usize, role: &str) -> Result<()> {
    std::fs::write(homes.folder().join("list"), Vec::from_iter((0..count).map(name)).join("\n"))?;
    block_in_place(|| homes.run("authority", &format!("invite --from list --out invites --role {role}"))).map(drop)
}

/// Has them join, as real members do.
pub async fn join(homes: &Homes, count: usize) -> Result<Vec<(Identity, LinkPad)>> {
    let join = |name: String| {
        let (home, file) =
            (Home::new(homes.folder().join(&name)), homes.folder().join(format!("invites/{name}.invite")));
        let runtime = tokio::runtime::Handle::current();
        // Joining waits for the disk, so each has a thread.
        tokio::task::spawn_blocking(move || {
            let identity =
                runtime.block_on(sealbus_node::join(&home, &Invite::from_text(&std::fs::read_to_string(file)?)?))?;
            anyhow::Ok((identity, home.pad()?))
        })
    };
    stream::iter(0..count).map(name).map(join).buffer_unordered(JOINS_AT_ONCE).map(|one| one?).try_collect().await
}

fn name(number: usize) -> String {
    format!("device-{number}")
}

impl Devices {
    /// Connects them, and waits until each has a key.
    pub async fn connect(nodes: Vec<(Identity, LinkPad)>) -> Result<Self> {
        let (seen, mut links): (Arc<[Seen]>, _) = (nodes.iter().map(|_| Seen::default()).collect(), JoinSet::new());
        for (index, node) in nodes.into_iter().enumerate() {
            let seen = seen.clone();
            links.spawn(async move { stay_connected(&node, &seen[index]).await });
        }
        let devices = Self { seen, _links: links };
        devices.all_hold(|version| version > 0).await.map(|()| devices)
    }

    pub fn key_version(&self) -> u32 {
        self.seen[0].key.load(Relaxed)
    }

    pub fn unasked_messages(&self) -> u32 {
        self.seen.iter().map(|one| one.unasked.load(Relaxed)).sum()
    }

    /// Waits until each one's newest key version is good. One that is not connected has version zero.
    pub async fn all_hold(&self, is_good: impl Fn(u32) -> bool) -> Result<()> {
        let waiting = async {
            while !self.seen.iter().all(|one| is_good(one.key.load(Relaxed))) {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        tokio::time::timeout(WAIT_LIMIT, waiting).await.context("some members never got there")
    }
}

async fn stay_connected(node: &(Identity, LinkPad), seen: &Seen) {
    let mut backoff = Backoff::default();
    loop {
        let _ = run_connection(node, seen).await;
        if seen.key.swap(0, Relaxed) > 0 {
            backoff.reset();
        }
        tokio::time::sleep(backoff.next_pause()).await;
    }
}

/// Runs one management connection as a subscriber's process does: it renews its lease, and confirms each change.
async fn run_connection((identity, pad): &(Identity, LinkPad), seen: &Seen) -> Result<()> {
    let module = Modules::default().transform(&pad.module)?;
    let (mut reader, mut writer) = noise::dial(&identity.authority, Purpose::Link, identity.id, pad, &*module).await?;
    let ((mut uplink, opening), mut confirmed) = (Uplink::open(0, None), None);
    writer.send(&opening).await?;
    loop {
        if let Some(request) = uplink.poll_send(system_time()) {
            writer.send(&request).await?;
        }
        let wait = uplink.poll_wait(system_time()).context("no answer")?;
        let Ok(message) = tokio::time::timeout(wait, reader.read(MAX_MESSAGE_BYTES)).await else { continue };
        let (snapshot, answers) = match message? {
            FromAuthority::Snapshot { snapshot, answers } => {
                uplink.set_base(&snapshot);
                (Some(snapshot), answers)
            }
            FromAuthority::Delta { delta, answers } => (Some(uplink.expand(*delta)?), answers),
            _ => (None, None),
        };
        seen.unasked.fetch_add(answers.is_none().into(), Relaxed);
        let Some(snapshot) = snapshot else { continue };
        let snapshot = uplink.handle(snapshot, answers, system_time())?.snapshot;
        let (access, revision) = (snapshot.config.streams.first().context("no stream")?, snapshot.revision);
        let newest = access.read.iter().flat_map(|read| &read.keys).map(|key| key.version).max();
        seen.key.store(newest.context("no key")?, Relaxed);
        match confirmed.replace(revision) {
            Some(earlier) if earlier == revision => {}
            Some(_) => writer.send(&ToAuthority::Confirm { revision }).await?,
            None => {
                let (stream, (stack, need, paths, foreign_messages)) = (access.stream.id, Default::default());
                let subscribing = vec![SubscriptionReport { stream, stack, key: None, need, paths, foreign_messages }];
                writer.send(&ToAuthority::Report(Report { revision, subscribing, ..Report::default() })).await?;
            }
        }
    }
}
