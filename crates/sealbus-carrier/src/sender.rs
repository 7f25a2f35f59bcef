//! A publisher's connection to its carrier.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::try_join_all;
use sealbus_crypto::batch::Batch;
use sealbus_model::ViewId;
use sealbus_net::OwnedTask;
use sealbus_proto::carrier::{Message, Topic};

use crate::bus::Bus;
use crate::jetstream::Log;
use crate::{CarrierSession, failure, live};

pub struct Sender {
    carrier_session: CarrierSession,
    way: Way,
}

enum Way {
    Log(Box<Log>),
    Live { bus: Arc<Bus>, _answering: OwnedTask },
}

impl Sender {
    pub(crate) async fn open(carrier_session: CarrierSession) -> io::Result<Self> {
        let way = if carrier_session.via.has_log {
            Way::Log(Log::open(&carrier_session).await?.into())
        } else {
            let bus = Arc::new(Bus::open(&carrier_session, &[Topic::Asks]).await?);
            Way::Live { _answering: OwnedTask::spawn(live::answer_asks(carrier_session.clone(), bus.clone())), bus }
        };
        Ok(Self { carrier_session, way })
    }

    /// Returns the last one's number, once the carrier has taken them all.
    pub async fn send(&mut self, batches: &[Bytes]) -> io::Result<Option<u64>> {
        let batches: Vec<Batch> =
            batches.iter().cloned().map(Batch::decode).collect::<Result<_, _>>().map_err(failure)?;
        let mut views = self.carrier_session.wrapping.split(&batches).map_err(failure)?;
        match &self.way {
            Way::Log(log) => {
                // A new leader may have a later message and lack an earlier one, so each view has one under way.
                let in_turn = async |messages: Vec<Message>| {
                    for message in messages {
                        log.append(message).await?;
                    }
                    io::Result::Ok(())
                };
                // What the full view has must be in every other, since a run is resumed from there.
                let full = views.remove(&ViewId::FULL).unwrap_or_default();
                try_join_all(views.into_values().map(&in_turn)).await?;
                in_turn(full).await?;
            }
            Way::Live { bus, .. } => {
                batches.iter().for_each(|batch| self.carrier_session.memory.sent.lock().keep(batch));
                bus.publish(views.into_values().flatten().collect()).await?;
            }
        }
        Ok(batches.last().map(|last| last.header().number))
    }
}
