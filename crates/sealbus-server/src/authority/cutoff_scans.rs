//! A stream in JetStream has no relay to say where a revoked publisher's runs ended, so the authority looks itself.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use sealbus_authority::{Observation, State};
use sealbus_carrier::CarrierSession;
use sealbus_model::{NodeId, StreamId, Time};
use sealbus_net::{OwnedTask, system_time};

use super::Authority;

const RETRY_PAUSE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct CutoffScans(BTreeMap<Case, OwnedTask>);

/// The stream, the publisher, and the cutoff.
type Case = (StreamId, NodeId, Time);

impl CutoffScans {
    /// Call this with each new revision.
    pub(super) fn update(&mut self, authority: &Arc<Authority>, state: &State) {
        let cases = state.cutoff_scans().map(|(stream, one)| (stream.id, one.publisher(), one.cutoff()));
        let mut earlier = std::mem::take(&mut self.0);
        for case in cases {
            self.0.insert(
                case,
                earlier.remove(&case).unwrap_or_else(|| OwnedTask::spawn(pursue(authority.clone(), case))),
            );
        }
    }
}

async fn pursue(authority: Arc<Authority>, case: Case) {
    // By then a publisher that obeys has stopped, and what it sent has been stored.
    tokio::time::sleep(case.2.since(system_time())).await;
    let mut has_warned = false;
    while let Err(error) = report_cutoff(&authority, case).await {
        if !std::mem::replace(&mut has_warned, true) {
            tracing::warn!("cannot yet pin the end of a revoked publisher's runs: {error}");
        }
        tokio::time::sleep(RETRY_PAUSE).await;
    }
}

async fn report_cutoff(
    authority: &Authority,
    (id, publisher, cutoff): Case,
) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let state = authority.state().await?;
    let found = state
        .cutoff_scans()
        .find(|(stream, one)| (stream.id, one.publisher(), one.cutoff()) == (id, publisher, cutoff));
    let Some((via, witness)) = found.and_then(|(stream, witness)| Some((stream.via()?, witness))) else {
        return Ok(());
    };
    let stream_report =
        Observation::StreamReport(CarrierSession::new(id, via.into(), Arc::default()).report_cutoff(witness).await?);
    authority.always(|draft| draft.observe(&stream_report)).await?;
    Ok(())
}
