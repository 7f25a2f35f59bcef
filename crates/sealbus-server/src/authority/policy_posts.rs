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

/// How often policies are posted again, since a carrier may lose them and any member can overwrite them. It is longer
/// where there are thousands of publishers.
const REPOST_INTERVAL: Duration = Duration::from_secs(10);
const REPOST_INTERVAL_PER_PUBLISHER: Duration = Duration::from_millis(20);

/// For each stream on a carrier, the policy version that is being posted or has been, and the task that posts it.
#[derive(Default)]
pub(super) struct PolicyPosts(BTreeMap<(StreamId, u64), OwnedTask>);

impl PolicyPosts {
    /// Starts and stops tasks to match `state`. Call it with each new revision.
    pub(super) fn update(&mut self, authority: &Arc<Authority>, state: &State) {
        let mut earlier = std::mem::take(&mut self.0);
        for stream in state.streams_on_carriers().filter(|_| !state.is_recovering()) {
            let key = (stream.id, stream.policy);
            let spawn = || OwnedTask::spawn(keep_posted(authority.clone(), stream.id));
            self.0.insert(key, earlier.remove(&key).unwrap_or_else(spawn));
        }
    }
}

async fn keep_posted(authority: Arc<Authority>, stream: StreamId) {
    let mut told = None;
    loop {
        let pause = match post_policies(&authority, stream).await {
            Ok(publishers) => {
                told = None;
                REPOST_INTERVAL.max(REPOST_INTERVAL_PER_PUBLISHER * publishers)
            }
            Err(error) => {
                if told.replace(error.to_string()) != told {
                    tracing::warn!("cannot yet leave the policy with a carrier, for publishers that are away: {error}");
                }
                RETRY_PAUSE
            }
        };
        tokio::time::sleep(pause).await;
    }
}

/// Posts the present policy of a stream, if it has a carrier. Returns for how many publishers.
pub(super) async fn post_policies(
    authority: &Authority,
    id: StreamId,
) -> Result<u32, Box<dyn std::error::Error + Send + Sync>> {
    let state = authority.state().await?;
    let found =
        state.stream(id).filter(|_| !state.is_recovering()).and_then(|stream| Some((stream, stream.setup_via()?)));
    let Some((stream, via)) = found else { return Ok(0) };
    let offer = |(publisher, sealed)| {
        (publisher, PolicyOffer { sealed: Some(sealed), head: state.head().clone(), ..PolicyOffer::default() })
    };
    let offers: Vec<_> = state.sealed_policies(stream).into_iter().map(offer).collect();
    let count = offers.len() as u32;
    CarrierSession::new(id, via.into(), Arc::default()).post_policies(offers).await?;
    Ok(count)
}
