//! Leaving each publisher's policy on a stream's carrier, which has no management link by which to hear of it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use sealbus_authority::State;
use sealbus_carrier::CarrierSession;
use sealbus_model::StreamId;
use sealbus_net::OwnedTask;
use sealbus_proto::wire::data::PolicyOffer;

use super::handle::Authority;

const RETRY_PAUSE: Duration = Duration::from_secs(5);

/// For each stream on a carrier, the policy version that is being posted or has been, and the task that posts it.
#[derive(Default)]
pub(super) struct PolicyPosts(BTreeMap<(StreamId, u64), OwnedTask>);

impl PolicyPosts {
    /// Starts and stops tasks to match `state`. Call it with each new revision.
    pub(super) fn update(&mut self, authority: &Arc<Authority>, state: &State) {
        let mut earlier = std::mem::take(&mut self.0);
        for stream in state.streams().filter(|stream| stream.settings.carrier.is_some() && !state.is_recovering()) {
            let key = (stream.id, stream.policy);
            let spawn = || OwnedTask::spawn(post_until_taken(authority.clone(), stream.id));
            self.0.insert(key, earlier.remove(&key).unwrap_or_else(spawn));
        }
    }
}

async fn post_until_taken(authority: Arc<Authority>, stream: StreamId) {
    let mut has_warned = false;
    while let Err(error) = post_policies(&authority, stream).await {
        if !std::mem::replace(&mut has_warned, true) {
            tracing::warn!("cannot yet leave a new policy with a carrier, for publishers that are away: {error}");
        }
        tokio::time::sleep(RETRY_PAUSE).await;
    }
}

/// Posts the present policy of a stream, if it has a carrier.
pub(super) async fn post_policies(
    authority: &Authority,
    id: StreamId,
) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let state = authority.state().await?;
    let found = state.stream(id).filter(|_| !state.is_recovering()).and_then(|stream| Some((stream, stream.via()?)));
    let Some((stream, via)) = found else { return Ok(()) };
    let offer = |(publisher, sealed)| {
        (publisher, PolicyOffer { sealed: Some(sealed), head: state.head().clone(), ..PolicyOffer::default() })
    };
    let offers = state.sealed_policies(stream, |_| true).into_iter().map(offer).collect();
    Ok(CarrierSession::new(id, via.into(), Arc::default()).post_policies(offers).await?)
}
