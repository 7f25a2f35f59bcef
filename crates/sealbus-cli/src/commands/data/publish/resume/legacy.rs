//! Finding the stream that a record of progress from release 0.1.0 belongs to. Those records name no domain.

use std::time::Duration;

use sealbus::{Client, RunId};
use sealbus_model::StreamName;
use sealbus_proto::wire::snapshot::StreamAccess;

use crate::failure::Failure;

/// The stream that a record from release 0.1.0 belongs to.
pub(super) enum RecordOwner {
    ThisStream,
    /// A stream of the same name in another domain.
    OtherDomain,
    Unknown,
}

/// Finds the record's owner. That is the stream whose log has its `run`, or failing that, the only stream that could
/// have lost the run within the record's `age`. `is_resumed` says that the record also counts events of earlier runs.
pub(super) async fn owner(
    client: &Client,
    stream: &StreamName,
    run: RunId,
    is_resumed: bool,
    age: Duration,
) -> Result<RecordOwner, Failure> {
    let is_here = client.stored_events(&stream.to_string(), run).await?.is_some();
    let snapshot = client.internal_agent().snapshot();
    let is_namesake =
        |other: &&StreamAccess| other.stream.name != *stream && other.stream.name.local() == stream.local();
    let namesakes: Vec<&StreamAccess> = snapshot.config.streams.iter().filter(is_namesake).collect();
    // The earlier runs may have gone to either stream.
    if is_resumed && !namesakes.is_empty() {
        return Ok(RecordOwner::Unknown);
    }
    if is_here {
        return Ok(RecordOwner::ThisStream);
    }
    let would_have_it = |access: &StreamAccess| age < access.stream.retention.time;
    let mut is_only_candidate = !snapshot.stream_named(stream).is_some_and(would_have_it);
    for other in namesakes {
        match client.stored_events(&other.stream.name.to_string(), run).await {
            Ok(Some(_)) => return Ok(RecordOwner::OtherDomain),
            Ok(None) => is_only_candidate &= would_have_it(other),
            Err(_) => is_only_candidate = false,
        }
    }
    Ok(if is_only_candidate { RecordOwner::ThisStream } else { RecordOwner::Unknown })
}
