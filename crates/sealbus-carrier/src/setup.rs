//! What an administrator's command does on a carrier, before any member is told of it.

use std::io;

use futures_util::future::BoxFuture;
use sealbus_proto::wire::carrier::{CarrierAccess, Protocol};
use sealbus_proto::wire::snapshot::Retention;

use crate::bus::Bus;
use crate::session::CarrierSession;
use crate::{mqtt, nats};

/// A carrier's description of itself.
pub struct CarrierInfo {
    /// Its limit on one message. `None` if it states none.
    pub max_message_bytes: Option<u32>,
    /// The addresses of a NATS cluster's servers.
    pub cluster: Vec<String>,
}

/// Connects to a carrier, and returns what it says of itself.
pub fn survey(via: &CarrierAccess) -> BoxFuture<'_, io::Result<CarrierInfo>> {
    Box::pin(async move {
        let (max_message_bytes, cluster) = match via.carrier.url.protocol {
            Protocol::Mqtt => (mqtt::max_packet_bytes(via).await?, Vec::new()),
            Protocol::Nats => nats::survey(via).await?,
        };
        Ok(CarrierInfo { max_message_bytes, cluster })
    })
}

/// Checks that messages pass. For a stream with a log, also makes or updates its stream in JetStream.
pub fn provision<'a>(session: &'a CarrierSession, retention: &'a Retention) -> BoxFuture<'a, io::Result<()>> {
    Box::pin(async move {
        Bus::open(&session.context, &[]).await?;
        if session.context.via.has_log { nats::provision_log(&session.context, retention).await } else { Ok(()) }
    })
}

/// Deletes the stream's log from JetStream, if it has one.
pub fn delete_log(session: &CarrierSession) -> BoxFuture<'_, io::Result<()>> {
    Box::pin(async move { if session.context.via.has_log { nats::delete_log(&session.context).await } else { Ok(()) } })
}

/// Checks that a message of the full size passes, since a broker may drop large ones without having stated a limit.
pub fn check_limit(session: &CarrierSession) -> BoxFuture<'_, io::Result<()>> {
    Box::pin(async move {
        Bus::open(&session.context, &[]).await?.echo(session.context.via.carrier.max_batch_bytes()).await
    })
}
