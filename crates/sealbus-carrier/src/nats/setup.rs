//! Making, trying and deleting a stream's log in JetStream.
//!
//! Settings are handled as JSON, since the library's type for them would drop those that it does not know.

use std::io;
use std::time::Duration;

use async_nats::jetstream::ErrorCode;
use async_nats::jetstream::response::Response;
use async_nats::{HeaderMap, header, jetstream};
use sealbus_model::{NodeId, RunId, ViewId};
use sealbus_proto::carrier::Topic;
use sealbus_proto::wire::carrier::MAX_MESSAGE_BYTES;
use sealbus_proto::wire::snapshot::Retention;
use serde_json::{Value, json};

use super::cursor::Cursor;
use super::log::{Api, Log};
use crate::context::StreamContext;
use crate::health::{ANSWER_TIMEOUT, failure};
use crate::log_changes::{ChangedLimit, LogChanges};

/// The size of the stream of policies, in an account that allows no stream without one.
const POLICY_LOG_BYTES: u64 = 16 << 20;

/// Makes the log in JetStream, or raises those of its limits that are too low. In between, `member` tries it.
pub(crate) async fn provision_log(
    setup: &StreamContext,
    member: &StreamContext,
    retention: &Retention,
    changes: &mut LogChanges,
) -> io::Result<()> {
    let (api, name, mut own) = (Api::open(setup).await?, setup.log_name(), own_settings(setup, retention));
    let info = info_of(&api, &name).await?;
    if info.is_none() {
        let fixed = json!({ "name": name, "storage": "file", "discard": "old", "max_msg_size": MAX_MESSAGE_BYTES });
        request(&api, "CREATE", &name, &merged(fixed, own.clone())).await?.map_err(refused)?;
        changes.is_new = true;
    }
    make_policy_log(&api, setup).await?;
    try_log(member).await?;
    let Some(info) = info else { return Ok(()) };
    for key in ["max_age", "max_bytes", "num_replicas"] {
        let [old, new] = [&info["config"], &own].map(|settings| settings[key].as_i64().unwrap_or(0));
        if extent(new) > extent(old) {
            changes.limits.push(ChangedLimit { key, old, new });
        } else {
            own[key] = old.into();
        }
        // A first cap reserves storage, which JetStream may refuse. It is tried if that can discard nothing.
        if key == "max_bytes" && old <= 0 && info["state"]["bytes"].as_i64() < Some(new / 2) {
            changes.limits.push(ChangedLimit { key, old, new });
            update(&api, setup, json!({ key: new })).await?;
            update(&api, setup, json!({ key: old })).await?;
            changes.limits.pop();
        }
    }
    update(&api, setup, own).await
}

/// Puts back each limit that nobody else has changed since. The log of policies may have been raised alone.
pub(crate) async fn restore_limits(
    setup: &StreamContext,
    limits: &[ChangedLimit],
    least: Option<&Retention>,
) -> io::Result<()> {
    let api = Api::open(setup).await?;
    let Some(info) = info_of(&api, &setup.log_name()).await? else { return Ok(()) };
    let own = limits.iter().filter(|limit| [limit.old, limit.new].iter().any(|one| info["config"][limit.key] == *one));
    let least = least.map_or(Value::Null, |retention| own_settings(setup, retention));
    let restored = |limit: &ChangedLimit| {
        let floor = least[limit.key].as_i64().filter(|floor| extent(*floor) > extent(limit.old));
        (limit.key, floor.unwrap_or(limit.old))
    };
    update(&api, setup, own.map(restored).collect()).await
}

/// Gives the log these limits, which may discard messages.
pub(crate) async fn limit_log(setup: &StreamContext, retention: &Retention) -> io::Result<()> {
    update(&Api::open(setup).await?, setup, own_settings(setup, retention)).await
}

/// The settings of a log that are not its operator's.
fn own_settings(setup: &StreamContext, retention: &Retention) -> Value {
    json!({
        "subjects": [setup.wrapping.name(Topic::Batches { view: None, signer: None, run: None })],
        "max_age": nanos(retention.time),
        "max_bytes": retention.cap().map_or(-1, |cap| cap.try_into().unwrap_or(i64::MAX)),
        // The default may be longer than the messages are kept, which the server refuses.
        "duplicate_window": nanos(Duration::from_secs(1)),
        "num_replicas": setup.via.carrier.replicas,
    })
}

async fn update(api: &Api, setup: &StreamContext, own: Value) -> io::Result<()> {
    let replicas = own.get("num_replicas").map_or(json!({}), |replicas| json!({ "num_replicas": replicas }));
    for (name, own) in [(setup.policy_log_name(), replicas), (setup.log_name(), own)] {
        let info = match info_of(api, &name).await? {
            Some(info) => info,
            None if name == setup.log_name() => return Err(failure(format!("its JetStream has no stream {name}"))),
            None => continue,
        };
        let new = merged(info["config"].clone(), own);
        if new != info["config"] {
            let unknown = |error| failure(format!("JetStream may or may not have applied the new limits: {error}"));
            request(api, "UPDATE", &name, &new).await.map_err(unknown)?.map_err(refused)?;
        }
    }
    Ok(())
}

/// Makes the stream that keeps publishers' policies, if it is missing.
pub(super) async fn make_policy_log(api: &Api, context: &StreamContext) -> io::Result<()> {
    let name = context.policy_log_name();
    if info_of(api, &name).await?.is_some() {
        return Ok(());
    }
    let settings = json!({
        "name": name, "subjects": [context.wrapping.name(Topic::Policy(None))], "storage": "file",
        "max_msgs_per_subject": 1, "num_replicas": context.via.carrier.replicas,
    });
    let answer = match request(api, "CREATE", &name, &settings).await? {
        Err(error) if error.error_code() == ErrorCode::STREAM_MAX_BYTES_REQUIRED => {
            request(api, "CREATE", &name, &merged(settings, json!({ "max_bytes": POLICY_LOG_BYTES }))).await?
        }
        answer => answer,
    };
    answer.map(drop).map_err(refused)
}

/// Deletes the stream's log and its publishers' policies from JetStream, if they are there.
pub(crate) async fn delete_log(context: &StreamContext) -> io::Result<()> {
    let api = Api::open(context).await?;
    for name in [context.log_name(), context.policy_log_name()] {
        let answer = request(&api, "DELETE", &name, &json!({})).await?;
        if let Some(error) = answer.err().filter(|error| error.error_code() != ErrorCode::STREAM_NOT_FOUND) {
            return Err(failure(format!("JetStream would not delete the stream: {error}")));
        }
    }
    Ok(())
}

/// Whether JetStream hears any request from these credentials that could remove messages from the log.
pub(crate) async fn may_change_log(context: &StreamContext) -> io::Result<bool> {
    for action in ["UPDATE", "PURGE", "MSG.DELETE", "DELETE"] {
        // A denial ends the connection. The request is not JSON, so where it is allowed it is answered and not obeyed.
        let api = Api::open(context).await?;
        let subject = format!("{}.STREAM.{action}.{}", context.api_prefix(), context.log_name());
        let asking = async { api.client.request(subject, "?".into()).await.map_err(failure) };
        match api.bounded(ANSWER_TIMEOUT, asking).await {
            Ok(_) => return Ok(true),
            Err(error) if error.to_string().to_lowercase().contains("permissions violation") => {}
            Err(error) => return Err(not_enabled(&error)),
        }
    }
    Ok(false)
}

/// Makes each kind of request that publishers and subscribers do, and stores nothing.
async fn try_log(member: &StreamContext) -> io::Result<()> {
    let (log, node) = (Log::open(member).await?, NodeId::from_bytes([0; 16]));
    log.follow_policy(member, node, Default::default()).await?;
    let unused = Topic::Batches { view: Some(ViewId::FULL), signer: Some(node), run: Some(RunId::from_bytes([0; 16])) };
    let mut headers = HeaderMap::new();
    // JetStream answers a message that is meant for another stream, and does not store it.
    headers.insert(header::NATS_EXPECTED_STREAM, "none");
    let writing = log.api.client.request_with_headers(member.wrapping.name(unused), headers, "".into());
    log.api.bounded(ANSWER_TIMEOUT, async { writing.await.map_err(failure) }).await?;
    Cursor::try_reading(member, log, unused).await
}

/// A stream's settings and state. `None` if JetStream has no such stream.
async fn info_of(api: &Api, name: &str) -> io::Result<Option<Value>> {
    match request(api, "INFO", name, &json!({})).await.map_err(|error| not_enabled(&error))? {
        Ok(info) => Ok(Some(info)),
        Err(error) if error.error_code() == ErrorCode::STREAM_NOT_FOUND => Ok(None),
        Err(error) => Err(not_enabled(&error)),
    }
}

/// Makes a request about one stream. The inner error is JetStream's refusal.
async fn request(api: &Api, action: &str, name: &str, body: &Value) -> io::Result<Result<Value, jetstream::Error>> {
    let asking = async { api.jetstream.request(format!("STREAM.{action}.{name}"), body).await.map_err(failure) };
    Ok(match api.bounded(2 * ANSWER_TIMEOUT, asking).await? {
        Response::Ok(answer) => Ok(answer),
        Response::Err { error } => Err(error),
    })
}

fn merged(mut settings: Value, changes: Value) -> Value {
    if let (Some(settings), Value::Object(changes)) = (settings.as_object_mut(), changes) {
        settings.extend(changes);
    }
    settings
}

/// How much a limit allows. Zero or less is no limit.
fn extent(limit: i64) -> i64 {
    if limit > 0 { limit } else { i64::MAX }
}

fn nanos(time: Duration) -> i64 {
    time.as_nanos().try_into().unwrap_or(i64::MAX)
}

fn refused(error: jetstream::Error) -> io::Error {
    failure(format!("JetStream would not keep the stream: {error}"))
}

fn not_enabled(cause: &dyn std::fmt::Display) -> io::Error {
    match cause.to_string() {
        cause if cause.contains("iolation") => failure(cause),
        cause => failure(format!(
            "JetStream is not enabled there, or is not ready ({cause}); without it the stream needs --retain 0"
        )),
    }
}
