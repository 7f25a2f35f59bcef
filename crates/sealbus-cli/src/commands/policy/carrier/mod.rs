//! The part of `stream` that is about a carrier.

mod credentials;
mod logs;
mod prepare;

use std::sync::Arc;

use sealbus_authority::{CarrierOptions, PolicyError, Stream};
use sealbus_carrier::{CarrierSession, MemberPermissions};
use sealbus_proto::wire::carrier::{Protocol, UrlError};
use serde_json::json;

pub(crate) use self::credentials::CredentialFiles;
pub(super) use self::logs::PendingLogs;
pub(super) use self::prepare::prepare;
use crate::args::CarrierFlags;
use crate::failure::{Exit, Failure};
use crate::report;

pub(super) fn options(flags: CarrierFlags, files: &CredentialFiles) -> Result<CarrierOptions, Failure> {
    let url = flags.via.map(|url| url.parse()).transpose().map_err(|error| match error {
        UrlError::HasSecret => {
            Failure::new(Exit::BadInput, error).help("put them in a file, and name it with --via-credentials")
        }
        _ => Failure::new(Exit::Unreachable, error),
    })?;
    Ok(CarrierOptions {
        url,
        credentials: flags.via_credentials.map(|path| files.get(&path)).transpose()?,
        replicas: flags.replicas,
        max_message_bytes: flags.via_limit.map(|bytes| bytes.try_into().unwrap_or(u32::MAX)),
        setup_credentials: flags.via_setup_credentials.map(|path| files.get(&path)).transpose()?,
        max_rate: flags.via_rate,
        max_bandwidth: flags.via_bandwidth,
        jetstream_domain: flags.via_domain,
        cluster: None,
    })
}

/// Prints what the stream's members must be allowed, as nats-server's configuration or Mosquitto's `acl_file` has it.
pub(super) fn print_permissions(stream: &Stream, as_json: bool) -> Result<(), Failure> {
    let via = stream.via().ok_or(PolicyError::NoCarrier)?;
    let protocol = via.carrier.url.protocol;
    let MemberPermissions { publish, subscribe } =
        MemberPermissions::of(&CarrierSession::new(stream.id, via.into(), Arc::default()));
    let list = |subjects: &[String]| subjects.iter().map(|subject| format!("    \"{subject}\"\n")).collect::<String>();
    let text = match protocol {
        Protocol::Nats => {
            format!(
                "permissions: {{\n  publish: [\n{}  ]\n  subscribe: [\n{}  ]\n}}\n",
                list(&publish),
                list(&subscribe)
            )
        }
        Protocol::Mqtt => publish.iter().map(|topic| format!("topic readwrite {topic}\n")).collect(),
    };
    report::print(as_json, &json!({ "publish": publish, "subscribe": subscribe }), &text)
}

/// Deletes a stream's log from its carrier, if it has one there.
pub(super) async fn delete_log(stream: &Stream) -> Result<(), Failure> {
    let Some(via) = stream.setup_via() else { return Ok(()) };
    let url = via.carrier.url.clone();
    let deleted = sealbus_carrier::delete_log(&CarrierSession::new(stream.id, via.into(), Arc::default())).await;
    deleted.map_err(|error| {
        Failure::new(Exit::Unreachable, format!("cannot delete the stream's log from {url}: {error}"))
            .note("the stream was not removed, but its log may have been; running this again is safe")
            .help("if that server is gone for good, first name one that runs: stream set NAME --via URL --discard")
    })
}
