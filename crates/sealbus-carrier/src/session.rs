//! Publishing and reading one stream on its carrier.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use sealbus_crypto::batch::Batch;
use sealbus_model::{NodeId, RunId, StreamId, ViewId};
use sealbus_proto::carrier::{CarrierCodec, CutoffScan, Topic};
use sealbus_proto::wire;
use sealbus_proto::wire::carrier::CarrierAccess;
use sealbus_proto::wire::data::{PolicyOffer, RelayFrame, Signal, SubscribeRequest};
use sealbus_proto::wire::partner::StreamReport;

use crate::bus::Bus;
use crate::context::{SessionState, StreamContext};
use crate::live::LiveReader;
use crate::nats;
use crate::sender::{PolicyFeed, Sender};

/// One process's use of one stream on its carrier. Each of its methods opens a connection.
#[derive(Clone)]
pub struct CarrierSession {
    pub(crate) context: StreamContext,
}

/// A subscriber's connection to its carrier, which yields the frames that a relay would send.
pub struct CarrierReader(ReaderKind);

/// The source of a reader's frames: JetStream's log, or live topics.
enum ReaderKind {
    Log(Box<nats::LogReader>),
    Live(Box<LiveReader>),
}

impl CarrierSession {
    pub fn new(stream: StreamId, via: Arc<CarrierAccess>, state: Arc<SessionState>) -> Self {
        Self { context: StreamContext { stream, wrapping: CarrierCodec::new(stream, &via).into(), via, state } }
    }

    /// Opens a publisher's connection.
    pub fn publish(&self, publisher: NodeId) -> BoxFuture<'_, io::Result<(Sender, PolicyFeed)>> {
        Box::pin(async move { Sender::open(self.context.clone(), publisher).await })
    }

    /// Leaves each publisher's policy on the carrier. Core NATS keeps nothing, so there only those that are connected
    /// get it.
    pub fn post_policies(&self, offers: Vec<(NodeId, PolicyOffer)>) -> BoxFuture<'_, io::Result<()>> {
        Box::pin(async move {
            let pack =
                |(id, offer)| self.context.wrapping.pack(Topic::Policy(Some(id)), &[wire::encode(&offer).into()]);
            // One that is too large for the carrier is left out, and its publisher hears only from the authority.
            let messages: Vec<_> = offers.into_iter().flat_map(pack).flatten().collect();
            match self.context.via.has_log {
                true => nats::Log::open(&self.context).await?.post_policies(&self.context, messages).await,
                false => Bus::open(&self.context, &[]).await?.publish(messages).await,
            }
        })
    }

    /// Opens a reader of one view, and returns it with the answer that a relay would give.
    ///
    /// With `asks`, on a carrier with no log, publishers are asked to send again what `start` lacks.
    pub fn subscribe<'a>(
        &'a self,
        view: ViewId,
        asks: bool,
        start: &'a SubscribeRequest,
    ) -> BoxFuture<'a, io::Result<(Signal, CarrierReader)>> {
        Box::pin(async move {
            Ok(if self.context.via.has_log {
                let (answer, reader) = nats::LogReader::open(&self.context, view, start).await?;
                (answer, CarrierReader(ReaderKind::Log(reader.into())))
            } else {
                let (answer, reader) = LiveReader::open(&self.context, view, asks, start).await?;
                (answer, CarrierReader(ReaderKind::Live(reader.into())))
            })
        })
    }

    /// Finds the last batch of a run that every view has. `None` if the carrier has no log, or nothing of the run.
    pub fn last_batch(&self, signer: NodeId, run: RunId) -> BoxFuture<'_, io::Result<Option<Bytes>>> {
        Box::pin(async move {
            // Anyone can store an earlier message again, so the last in the log will not do.
            let mut last = None::<Batch>;
            let keep_later = |_, batch: Batch, _| {
                last.take_if(|last| last.header().number < batch.header().number);
                last.get_or_insert(batch);
            };
            if self.context.via.has_log {
                let topic = Topic::Batches { view: Some(ViewId::FULL), signer: Some(signer), run: Some(run) };
                nats::scan(&self.context, topic, keep_later).await?;
            }
            Ok(last.map(|batch| batch.encoded().clone()))
        })
    }

    /// Reads all that the log has of one revoked publisher, and reports where its runs end.
    pub fn report_cutoff(&self, mut scan: CutoffScan) -> BoxFuture<'_, io::Result<StreamReport>> {
        Box::pin(async move {
            let topic = Topic::Batches { view: None, signer: Some(scan.publisher()), run: None };
            nats::scan(&self.context, topic, |view, batch, stored_at| scan.note(view, &batch, stored_at)).await?;
            Ok(scan.report_cutoff())
        })
    }
}

impl CarrierReader {
    /// Waits for the next frame. Fails within a bounded time if the connection has died.
    pub async fn receive(&mut self) -> io::Result<RelayFrame> {
        match &mut self.0 {
            ReaderKind::Log(reader) => reader.receive().await,
            ReaderKind::Live(reader) => reader.receive().await,
        }
    }
}
