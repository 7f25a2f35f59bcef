//! Scans of JetStream for the ends of a revoked publisher's runs.
//!
//! A stream in JetStream has no relay to report those ends, so the authority looks for them itself.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use sealbus_authority::{Observation, State};
use sealbus_carrier::CarrierSession;
use sealbus_model::{NodeId, StreamId, Time};
use sealbus_net::{OwnedTask, system_time};

use super::handle::Authority;

const RETRY_PAUSE: Duration = Duration::from_secs(5);

/// The scans that are under way, with a task for each.
#[derive(Default)]
pub(super) struct CutoffScans(BTreeMap<ScanKey, OwnedTask>);

/// What one scan is for: the stream, the revoked publisher, and the time of its cutoff.
type ScanKey = (StreamId, NodeId, Time);

impl CutoffScans {
    /// Starts and stops scans to match `state`. Call it with each new revision.
    pub(super) fn update(&mut self, authority: &Arc<Authority>, state: &State) {
        let keys = state.cutoff_scans().map(|(stream, one)| (stream.id, one.publisher(), one.cutoff()));
        let mut earlier = std::mem::take(&mut self.0);
        for key in keys {
            self.0.insert(
                key,
                earlier.remove(&key).unwrap_or_else(|| OwnedTask::spawn(scan_until_reported(authority.clone(), key))),
            );
        }
    }
}

async fn scan_until_reported(authority: Arc<Authority>, key: ScanKey) {
    // By the cutoff, a publisher that obeys has stopped, and what it sent has been stored.
    tokio::time::sleep(key.2.since(system_time())).await;
    let mut told = None;
    while let Err(error) = report_cutoff(&authority, key).await {
        if told.replace(error.to_string()) != told {
            tracing::warn!("cannot yet pin the end of a revoked publisher's runs: {error}");
        }
        tokio::time::sleep(RETRY_PAUSE).await;
    }
}

async fn report_cutoff(
    authority: &Authority,
    (id, publisher, cutoff): ScanKey,
) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let state = authority.state().await?;
    let found = state
        .cutoff_scans()
        .find(|(stream, one)| (stream.id, one.publisher(), one.cutoff()) == (id, publisher, cutoff));
    let Some((via, scan)) = found.and_then(|(stream, scan)| Some((stream.setup_via()?, scan))) else {
        return Ok(());
    };
    let stream_report =
        Observation::StreamReport(CarrierSession::new(id, via.into(), Arc::default()).report_cutoff(scan).await?);
    authority.change_infallible(|draft| draft.observe(&stream_report)).await?;
    Ok(())
}
