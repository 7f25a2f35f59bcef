//! What an administrator's command does on a carrier, before any member is told of it.

use std::io;

use async_nats::jetstream::context::GetStreamErrorKind;
use async_nats::jetstream::stream::{Config, DiscardPolicy, StorageType};
use async_nats::jetstream::{self, ErrorCode};
use sealbus_proto::carrier::Topic;
use sealbus_proto::wire::carrier::{Protocol, Via};
use sealbus_proto::wire::snapshot::Retention;

use crate::bus::{Bus, Health};
use crate::{CarrierSession, failure, mqtt, nats};

/// What a carrier says of itself.
pub struct Survey {
    pub max_message_bytes: Option<u32>,
    pub cluster: Vec<String>,
}

pub async fn survey(via: &Via) -> io::Result<Survey> {
    if via.carrier.url.protocol == Protocol::Mqtt {
        let max_message_bytes = mqtt::connect(via).await?.terms.and_then(|terms| terms.max_packet_size);
        return Ok(Survey { max_message_bytes, cluster: Vec::new() });
    }
    let mut info = nats::connect(via, &Health::default()).await?.server_info();
    info.connect_urls.retain(|server| sealbus_net::socket::split_address(server).is_some());
    info.connect_urls.sort();
    Ok(Survey { max_message_bytes: info.max_payload.try_into().ok(), cluster: info.connect_urls })
}

/// Checks that messages pass, and makes the stream in JetStream or brings it into line.
pub async fn provision(carrier_session: &CarrierSession, retention: &Retention) -> io::Result<()> {
    Bus::open(carrier_session, &[]).await?;
    if !carrier_session.via.has_log {
        return Ok(());
    }
    let health = Health::default();
    let connection = nats::connect(&carrier_session.via, &health).await?;
    let context = jetstream::new(connection.clone());
    let name = crate::jetstream::name_of(carrier_session.stream);
    let config = Config {
        name: name.clone(),
        subjects: vec![carrier_session.wrapping.name(Topic::Batches { view: None, signer: None, run: None })],
        max_age: retention.time,
        max_bytes: retention.bytes.try_into().unwrap_or(i64::MAX),
        max_message_size: sealbus_proto::wire::carrier::MAX_MESSAGE_BYTES.cast_signed(),
        // The default may be longer than the messages are kept, which the server refuses.
        duplicate_window: std::time::Duration::from_secs(1),
        discard: DiscardPolicy::Old,
        storage: StorageType::File,
        num_replicas: carrier_session.via.carrier.replicas.into(),
        ..Config::default()
    };
    let refused = |error| failure(format!("JetStream would not keep the stream: {error}"));
    let setting_up = async {
        match context.get_stream(&name).await.map_err(|error| (error.kind(), error)) {
            Ok(_) => context.update_stream(config).await.map(drop).map_err(refused),
            Err((GetStreamErrorKind::JetStream(cause), _)) if cause.error_code() == ErrorCode::STREAM_NOT_FOUND => {
                context.create_stream(config).await.map(drop).map_err(refused)
            }
            Err((_, error)) => Err(failure(format!(
                "JetStream is not enabled there, or is not ready ({error}); without it the stream needs --retain 0"
            ))),
        }
    };
    health.guard(setting_up).await
}

/// A broker may drop large messages without having stated a limit.
pub async fn check_limit(carrier_session: &CarrierSession) -> io::Result<()> {
    Bus::open(carrier_session, &[]).await?.echo(carrier_session.via.carrier.max_batch_bytes()).await
}
