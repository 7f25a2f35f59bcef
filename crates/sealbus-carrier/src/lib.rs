//! Sealed batches over NATS and over MQTT brokers. This crate is internal, and docs/carriers.md describes it.
//!
//! Nothing here reconnects. A connection that breaks fails for good, and its user opens another from the last place
//! that it is sure of, so that nothing can fall unseen between two connections.

mod bus;
mod jetstream;
mod live;
mod mqtt;
mod nats;
mod sender;
mod setup;
pub mod tls;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use sealbus_crypto::batch::Batch;
use sealbus_model::{NodeId, RunId, StreamId, ViewId};
use sealbus_net::Clock;
use sealbus_proto::carrier::{CutoffScan, ResendBuffer, Topic, Wrapping};
use sealbus_proto::wire::carrier::Via;
use sealbus_proto::wire::data::{Down, Signal, Start};
use sealbus_proto::wire::partner::StreamReport;
pub use sender::Sender;
pub use setup::{Survey, check_limit, provision, survey};

/// For any one answer from a carrier.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

/// One process's use of one stream on its carrier.
#[derive(Clone)]
pub struct CarrierSession {
    stream: StreamId,
    via: Arc<Via>,
    wrapping: Arc<Wrapping>,
    memory: Arc<Memory>,
}

/// What outlasts connections and changes of credentials.
#[derive(Default)]
pub struct Memory {
    clock: Arc<Clock>,
    sent: Mutex<ResendBuffer>,
    foreign_messages: AtomicU64,
}

pub struct Reader(Source);

enum Source {
    Log(Box<jetstream::Reader>),
    Live(live::Reader),
}

impl CarrierSession {
    pub fn new(stream: StreamId, via: Arc<Via>, memory: Arc<Memory>) -> Self {
        Self { stream, wrapping: Wrapping::new(stream, &via).into(), via, memory }
    }

    pub async fn publish(&self) -> io::Result<Sender> {
        Sender::open(self.clone()).await
    }

    /// With `asks`, publishers are asked to send again what `start` lacks.
    pub async fn subscribe(&self, view: ViewId, asks: bool, start: &Start) -> io::Result<(Signal, Reader)> {
        Ok(if self.via.has_log {
            let (answer, reader) = jetstream::Reader::open(self, view, start).await?;
            (answer, Reader(Source::Log(reader.into())))
        } else {
            let (answer, reader) = live::Reader::open(self, view, asks, start).await?;
            (answer, Reader(Source::Live(reader)))
        })
    }

    /// The last batch of the run that every view has, if the carrier keeps a log.
    pub async fn last_batch(&self, signer: NodeId, run: RunId) -> io::Result<Option<Bytes>> {
        // Anyone can store an earlier message again, so the last in the log will not do.
        let mut last = None::<Batch>;
        let keep_later = |_, batch: Batch, _| {
            last.take_if(|last| last.header().number < batch.header().number);
            last.get_or_insert(batch);
        };
        if self.via.has_log {
            let topic = Topic::Batches { view: Some(ViewId::FULL), signer: Some(signer), run: Some(run) };
            jetstream::scan(self, topic, keep_later).await?;
        }
        Ok(last.map(|batch| batch.encoded().clone()))
    }

    /// Reads all that the log has of one publisher.
    pub async fn report_cutoff(&self, mut witness: CutoffScan) -> io::Result<StreamReport> {
        let topic = Topic::Batches { view: None, signer: Some(witness.publisher()), run: None };
        jetstream::scan(self, topic, |view, batch, stored_at| witness.note(view, &batch, stored_at)).await?;
        Ok(witness.report_cutoff())
    }

    /// What no member of the stream sent is counted, and gives nothing.
    fn unpack(&self, topic: &str, payload: &[u8]) -> Vec<Bytes> {
        self.wrapping.unpack(topic, payload).unwrap_or_else(|| {
            let count = self.memory.foreign_messages.fetch_add(1, Relaxed) + 1;
            if count == 10_u64.pow(count.ilog10()) {
                tracing::warn!("dropped a foreign or garbled message from {} ({count} so far)", self.via.carrier.url);
            }
            Vec::new()
        })
    }
}

impl Memory {
    pub fn new(clock: Arc<Clock>) -> Self {
        Self { clock, ..Self::default() }
    }

    pub fn foreign_messages(&self) -> u64 {
        self.foreign_messages.load(Relaxed)
    }
}

impl Reader {
    /// Fails within a bounded time if the connection has died.
    pub async fn receive(&mut self) -> io::Result<Down> {
        match &mut self.0 {
            Source::Log(reader) => reader.receive().await,
            Source::Live(reader) => reader.receive().await,
        }
    }
}

/// A carrier's own words go into errors, so they must not hold anything that a terminal would act on.
fn failure(cause: impl std::fmt::Display) -> io::Error {
    io::Error::other(cause.to_string().chars().filter(|one| !one.is_control()).take(400).collect::<String>())
}
