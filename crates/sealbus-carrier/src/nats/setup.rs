//! Asking a NATS server about itself, and making a stream in JetStream.

use std::io;

use async_nats::jetstream::context::GetStreamErrorKind;
use async_nats::jetstream::stream::{Config, DiscardPolicy, StorageType};
use async_nats::jetstream::{self, ErrorCode};
use sealbus_net::socket;
use sealbus_proto::carrier::Topic;
use sealbus_proto::wire::carrier::CarrierAccess;
use sealbus_proto::wire::snapshot::Retention;

use super::connection::connect;
use super::log::name_of;
use super::policies::policy_stream;
use crate::context::StreamContext;
use crate::health::{Health, failure};

/// Returns the server's limit on one message, and the addresses of its cluster.
pub(crate) async fn survey(via: &CarrierAccess) -> io::Result<(Option<u32>, Vec<String>)> {
    let mut info = connect(via, &Health::default()).await?.server_info();
    info.connect_urls.retain(|server| socket::split_address(server).is_some());
    info.connect_urls.sort();
    Ok((info.max_payload.try_into().ok(), info.connect_urls))
}

/// Makes the stream in JetStream, or updates its settings if it exists.
pub(crate) async fn provision_log(context: &StreamContext, retention: &Retention) -> io::Result<()> {
    let health = Health::default();
    let connection = connect(&context.via, &health).await?;
    let jetstream = jetstream::new(connection.clone());
    let name = name_of(context.stream);
    let config = Config {
        name: name.clone(),
        subjects: vec![context.wrapping.name(Topic::Batches { view: None, signer: None, run: None })],
        max_age: retention.time,
        max_bytes: retention.cap().map_or(-1, |cap| cap.try_into().unwrap_or(i64::MAX)),
        max_message_size: sealbus_proto::wire::carrier::MAX_MESSAGE_BYTES.cast_signed(),
        // The default may be longer than the messages are kept, which the server refuses.
        duplicate_window: std::time::Duration::from_secs(1),
        discard: DiscardPolicy::Old,
        storage: StorageType::File,
        num_replicas: context.via.carrier.replicas.into(),
        ..Config::default()
    };
    let refused = |error| failure(format!("JetStream would not keep the stream: {error}"));
    let setting_up = async {
        match jetstream.get_stream(&name).await.map_err(|error| (error.kind(), error)) {
            Ok(_) => jetstream.update_stream(config).await.map(drop).map_err(refused),
            Err((GetStreamErrorKind::JetStream(cause), _)) if cause.error_code() == ErrorCode::STREAM_NOT_FOUND => {
                jetstream.create_stream(config).await.map(drop).map_err(refused)
            }
            Err((_, error)) => Err(failure(format!(
                "JetStream is not enabled there, or is not ready ({error}); without it the stream needs --retain 0"
            ))),
        }
    };
    health.guard(setting_up).await
}

/// Deletes the stream's log and its publishers' policies from JetStream, if they are there.
pub(crate) async fn delete_log(context: &StreamContext) -> io::Result<()> {
    let health = Health::default();
    let connection = connect(&context.via, &health).await?;
    let jetstream = jetstream::new(connection.clone());
    let is_absent = |kind| match kind {
        GetStreamErrorKind::JetStream(cause) => cause.error_code() == ErrorCode::STREAM_NOT_FOUND,
        _ => false,
    };
    let deleting = async {
        for name in [name_of(context.stream), policy_stream(context)] {
            if let Some(error) = jetstream.delete_stream(name).await.err().filter(|error| !is_absent(error.kind())) {
                return Err(failure(format!("JetStream would not delete the stream: {error}")));
            }
        }
        Ok(())
    };
    health.guard(deleting).await
}
