//! `inspect`: a stream as its relay sees it. Nothing is verified or opened.

use std::collections::VecDeque;
use std::io;

use sealbus::Error;
use sealbus_authority::PolicyError;
use sealbus_crypto::batch::{Batch, BatchKind, Chunk};
use sealbus_model::{StreamId, StreamName, Time};
use sealbus_net::data;
use sealbus_node::{Agent, Home};
use sealbus_proto::log::Log;
use sealbus_proto::wire::data::{Intent, RelayFrame, Request, Signal, SubscribeRequest};
use sealbus_proto::wire::enrol::NodeKind;
use sealbus_proto::wire::routing::{Route, RouteRequirements};
use sealbus_server::authority::Authority;
use serde_json::{Value, json};

use crate::failure::{Exit, Failure};
use crate::report::{self, counted, table, when};

const SAMPLE_BYTES: usize = 12;

pub(crate) async fn run(home: &Home, stream: &str, count: usize, as_json: bool) -> Result<(), Failure> {
    let name = StreamName::parse_in(stream, home.identity()?.name.domain())?;
    let (mut newest, mut batches, mut bytes) = (VecDeque::new(), 0, 0);
    let visit = |batch: Batch| {
        (batches, bytes) = (batches + 1, bytes + batch.encoded().len() as u64);
        newest.push_back(describe(&batch));
        newest.drain(..newest.len().saturating_sub(count));
    };
    match find_log(home, &name).await? {
        Some((relay, id)) => read_log(&relay, id, visit)?,
        None => ask_relay(home, &name, visit).await?,
    }
    let (shown, rows): (Vec<Value>, Vec<_>) = newest.into_iter().unzip();
    let header = ["SEALED", "SIGNER", "RUN", "BATCH", "KIND", "VIEW", "KEY", "SEQ", "BYTES", "CIPHERTEXT"];
    let text = format!(
        "{}the log holds {} of {stream}, in {}; no key to any of them is stored with it\n",
        table(header, rows.into_iter().flatten()),
        if batches == 1 { "1 batch".into() } else { format!("{batches} batches") },
        counted(bytes, "byte"),
    );
    report::print(
        as_json,
        &json!({ "stream": stream, "batch_count": batches, "bytes": bytes, "batches": shown }),
        &text,
    )
}

/// Hands each batch in a relay's log on this machine to `visit`.
pub(crate) fn read_log(relay: &Home, stream: StreamId, mut visit: impl FnMut(Batch)) -> io::Result<()> {
    let log = Log::find(relay.log_disk(stream), &[])?;
    log.scan().try_for_each(|records| records.map(|records| records.into_iter().for_each(|record| visit(record.batch))))
}

/// The relay's home and the stream's id, if the log is on this machine.
async fn find_log(home: &Home, name: &StreamName) -> Result<Option<(Home, StreamId)>, Failure> {
    if Authority::is_in(home) && name.domain() == home.identity()?.name.domain() {
        let state = Authority::open(home).await?.state().await?;
        let stream = state.stream_named(name).ok_or_else(|| PolicyError::NoSuchStream(name.clone()))?;
        let origins = state.routing(stream.id).map(|routing| routing.origins()).unwrap_or_default();
        let is_here = !origins.is_empty()
            && origins.iter().all(|id| state.node(*id).is_some_and(|relay| relay.is_built_in_relay()));
        return Ok(is_here.then(|| (Authority::relay_home(home), stream.id)));
    }
    if home.identity()?.kind != NodeKind::Relay {
        return Ok(None);
    }
    let snapshot = Agent::start(home.clone()).await?.snapshot();
    match snapshot.config.carried.iter().find(|assignment| assignment.stream.name == *name) {
        Some(assignment) => Ok(Some((home.clone(), assignment.stream.id))),
        None => Err(Failure::new(Exit::BadInput, format!("this relay does not carry {}", name.local()))
            .help("`sealbus status` lists what it does")),
    }
}

/// Fetches the log from its relay. The owner is sent every view's chunks, and any other member those of its own view.
async fn ask_relay(home: &Home, name: &StreamName, mut visit: impl FnMut(Batch)) -> Result<(), Failure> {
    let agent = Agent::start(home.clone()).await?;
    let (snapshot, member, stream) =
        (agent.snapshot(), agent.identity().name.local(), name.seen_from(agent.identity().name.domain()));
    let access = snapshot.stream_named(name).filter(|access| access.read.is_some()).ok_or_else(|| {
        Failure::new(Exit::Denied, format!("{member} may not subscribe to {stream}")).help(format!(
            "run this in the relay's or the authority's home, or ask for: sealbus grant {member} subscribe {stream}"
        ))
    })?;
    if access.stream.mesh.is_some() {
        return Err(Failure::new(Exit::BadInput, format!("{stream} is a mesh, which has no relay and no log"))
            .help("`sealbus status` shows its peers"));
    }
    if let Some(via) = &access.via {
        let cause =
            format!("{stream} has no relay: it is on {}, which cannot read even the batches' headers", via.carrier.url);
        return Err(Failure::new(Exit::BadInput, cause)
            .help(format!("the carrier's own tools show its messages, under sealbus and then {}", access.stream.id)));
    }
    if access.stream.broker.is_some() && !Authority::is_in(home) {
        return Err(Failure::new(Exit::Denied, "a broker shows its log only to the stream's owner")
            .help("run this in the authority's home"));
    }
    let route = access.plan(RouteRequirements::default()).and_then(|plan| plan.routes.first());
    let way = route
        .map(|Route { path, upstream, .. }| (path, &upstream[..]))
        .or(access.paths.first().map(|path| (path, &[][..])));
    let (path, upstream) =
        way.ok_or_else(|| Error::Unreachable(format!("no relay or broker carries {stream} yet").into()))?;
    let unreachable = |cause: String| {
        Error::Unreachable(
            format!("cannot use the relay at {}: {cause}", agent.relay_addresses(path).join(", ")).into(),
        )
    };
    let start = SubscribeRequest {
        unpruned: true,
        upstream: upstream.iter().map(|(relay, _)| *relay).collect(),
        ..SubscribeRequest::since(Time::MIN)
    };
    let request = Request::Stream { stream: access.stream.id, intent: Intent::Subscribe(start) };
    let (answer, mut reader, _writer) =
        agent.dial(path, &request).await.map_err(|error| unreachable(error.to_string()))?;
    let mut frame = RelayFrame::Signal(answer);
    loop {
        match frame {
            RelayFrame::Signal(Signal::CaughtUp) => return Ok(()),
            RelayFrame::Signal(Signal::Refused(refusal)) => return Err(unreachable(refusal.to_string()).into()),
            RelayFrame::Signal(_) | RelayFrame::Policy(_) | RelayFrame::Cell(_) => {}
            RelayFrame::Batch { batch, .. } => {
                visit(Batch::decode(batch).map_err(|error| unreachable(error.to_string()))?)
            }
        }
        frame = data::receive(&mut reader).await.map_err(|error| unreachable(error.to_string()))?;
    }
}

/// The first bytes of a chunk's ciphertext, in hexadecimal.
pub(crate) fn sample(chunk: &Chunk) -> String {
    hex::encode(chunk.ciphertext().map_or(&[][..], |bytes| &bytes[..bytes.len().min(SAMPLE_BYTES)]))
}

fn describe(batch: &Batch) -> (Value, Vec<[String; 10]>) {
    let header = batch.header();
    let kind = match header.kind {
        BatchKind::Events => "events",
        BatchKind::Heartbeat => "heartbeat",
        BatchKind::Switch { .. } => "switch",
        BatchKind::Ending => "ending",
        BatchKind::End => "end",
    };
    let size = |chunk: &Chunk| chunk.ciphertext().map_or(0, |bytes| bytes.len());
    let chunk_json = |chunk: &Chunk| {
        let head = chunk.header();
        json!({
            "view": head.view.0, "key_version": head.key_version, "first": head.first, "count": head.count,
            "tick": head.ticks.filter(|_| head.count > 0).map(|ticks| ticks.own), "bytes": size(chunk),
            "sample": sample(chunk), "tags": Vec::from_iter(chunk.path().tags().iter().map(ToString::to_string)),
        })
    };
    let row = |chunk: &Chunk| {
        let head = chunk.header();
        [
            when(header.sealed_at),
            format!("{:.8}", header.signer),
            format!("{:.8}", header.run),
            header.number.to_string(),
            kind.to_owned(),
            chunk.path().tags().iter().fold(head.view.to_string(), |path, tag| format!("{path}/{tag:.8}")),
            head.key_version.to_string(),
            if head.count == 0 { format!("next {}", head.first) } else { format!("{}-{}", head.first, head.end() - 1) },
            size(chunk).to_string(),
            sample(chunk),
        ]
    };
    let json = json!({
        "sealed_at": header.sealed_at.to_string(), "signer": header.signer.to_string(), "run": header.run.to_string(),
        "number": header.number, "kind": kind, "policy_version": header.policy,
        "chunks": batch.chunks().map(chunk_json).collect::<Vec<_>>(),
    });
    (json, batch.chunks().map(row).collect())
}
