//! Sending a publisher's batches to its carrier.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::try_join_all;
use sealbus_crypto::batch::Batch;
use sealbus_model::ViewId;
use sealbus_net::OwnedTask;
use sealbus_proto::carrier::{CarrierMessage, Topic};

use crate::bus::Bus;
use crate::context::StreamContext;
use crate::health::failure;
use crate::live;
use crate::nats::Log;

/// A publisher's connection to its carrier.
pub struct Sender {
    context: StreamContext,
    destination: Destination,
}

/// The place where a sender puts batches: JetStream's log, or live topics.
enum Destination {
    Log(Box<Log>),
    Live { bus: Arc<Bus>, _resender: OwnedTask },
}

impl Sender {
    pub(crate) async fn open(context: StreamContext) -> io::Result<Self> {
        let destination = if context.via.has_log {
            Destination::Log(Log::open(&context).await?.into())
        } else {
            let bus = Arc::new(Bus::open(&context, &[Topic::ResendRequests]).await?);
            Destination::Live {
                _resender: OwnedTask::spawn(live::serve_resend_requests(context.clone(), bus.clone())),
                bus,
            }
        };
        Ok(Self { context, destination })
    }

    /// Sends batches, and waits until the carrier has taken them all. Returns the last one's number, if there are any.
    pub async fn send(&mut self, batches: &[Bytes]) -> io::Result<Option<u64>> {
        let batches: Vec<Batch> =
            batches.iter().cloned().map(Batch::decode).collect::<Result<_, _>>().map_err(failure)?;
        let mut views = self.context.wrapping.split(&batches).map_err(failure)?;
        match &self.destination {
            Destination::Log(log) => {
                // A new leader may have a later message and lack an earlier one, so each view has one under way.
                let append_in_order = async |messages: Vec<CarrierMessage>| {
                    for message in messages {
                        log.append(message).await?;
                    }
                    io::Result::Ok(())
                };
                // What the full view has must be in every other, since a run is resumed from there.
                let full = views.remove(&ViewId::FULL).unwrap_or_default();
                try_join_all(views.into_values().map(&append_in_order)).await?;
                append_in_order(full).await?;
            }
            Destination::Live { bus, .. } => {
                batches.iter().for_each(|batch| self.context.state.sent.lock().keep(batch));
                bus.publish(views.into_values().flatten().collect()).await?;
            }
        }
        Ok(batches.last().map(|last| last.header().number))
    }
}
