//! Finding out whether a committed change has reached those who must act on it.

use std::time::Duration;

use sealbus_authority::{Presence, Routing, State, Stream};
use sealbus_model::{Action, NodeName, StreamName, Time};
use sealbus_net::system_time;
use tokio::time::Instant;

use super::handle::Authority;
use crate::ServerError;

const CONFIRMATION_LIMIT: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// How far a committed change has taken effect.
#[derive(Debug, Default)]
pub struct Effect {
    /// Whether any of the authority's servers is running.
    pub is_serving: bool,
    pub stragglers: Vec<Straggler>,
    /// Streams whose relay has yet to say where a revoked publisher's runs end.
    pub awaiting_cutoff: Vec<StreamName>,
}

/// A publisher or relay that has not confirmed a change to a stream.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Straggler {
    pub node: NodeName,
    pub stream: StreamName,
    /// The time until which the node can go on under the old policy.
    pub lease_end: Time,
    pub is_connected: bool,
}

impl Authority {
    /// Waits until the connected publishers and relays of every stream that differs between `before` and `after` have
    /// confirmed the change, or for two seconds.
    pub async fn await_effect(&self, before: &State, after: &State) -> Result<Effect, ServerError> {
        let is_new_root = before.settings().root != after.settings().root;
        let changed: Vec<&Stream> = after
            .streams()
            .filter(|stream| {
                is_new_root
                    || before.stream(stream.id) != Some(stream)
                    || before.routing(stream.id) != after.routing(stream.id)
            })
            .collect();
        let deadline = Instant::now() + CONFIRMATION_LIMIT;
        loop {
            let looked_at = Instant::now();
            let (presence, state, is_serving) = (self.presence().await?, self.state().await?, self.is_serving().await?);
            let behind = || presence.iter().filter(|one| one.report.revision < after.revision());
            let mut stragglers: Vec<Straggler> = changed
                .iter()
                .flat_map(|stream| behind().filter_map(|one| straggler(one, stream, before, after)))
                .collect();
            stragglers.sort();
            let awaiting_cutoff: Vec<&Stream> = changed
                .iter()
                .filter_map(|stream| state.stream(stream.id))
                .filter(|stream| state.awaits_cutoff(stream))
                .collect();
            let relay_is_up = |stream: &&Stream| {
                let (network, origins) =
                    (state.network(), state.routing(stream.id).map(Routing::origins).unwrap_or_default());
                let is_up = |relay| network.relays.get(relay).is_some_and(|relay| relay.is_up);
                let has_broker = state.serving_broker(stream, state.domain()).is_some_and(|service| service.is_ok());
                is_serving && (has_broker || stream.is_in_jetstream() || origins.iter().any(is_up))
            };
            let may_yet_come = stragglers.iter().any(|one| one.is_connected) || awaiting_cutoff.iter().any(relay_is_up);
            if !may_yet_come || Instant::now() >= deadline {
                let awaiting_cutoff = awaiting_cutoff.iter().map(|stream| stream.name.clone()).collect();
                return Ok(Effect { is_serving, stragglers, awaiting_cutoff });
            }
            // With many members each poll is costly, and takes time from the server that is being waited for.
            tokio::time::sleep_until(deadline.min(Instant::now() + POLL_INTERVAL.max(looked_at.elapsed() * 4))).await;
        }
    }
}

/// The process as a straggler on `stream`, or `None` if the change cannot concern it.
fn straggler(presence: &Presence, stream: &Stream, before: &State, after: &State) -> Option<Straggler> {
    let node = before.node(presence.node).filter(|node| node.revoked_at.is_none())?;
    let could_publish = || before.access(node.as_member(), Action::Publish, &stream.name, presence.leased_at).is_some();
    let runs = &presence.report.publishing;
    // A process that has reported no run yet may be just about to begin one.
    let may_seal = presence.may_be_publishing() && (runs.is_empty() || runs.iter().any(|run| run.stream == stream.id));
    let lease_end = presence.leased_at + before.stream(stream.id).unwrap_or(stream).settings.lease;
    let is_broker = stream.settings.broker.is_some() && stream.relay == Some(node.id);
    let relays = presence.report.links.is_some()
        && (is_broker || after.routing(stream.id).is_some_and(|routing| routing.is_on_a_route(node.id)));
    let matters = (may_seal && could_publish()) || relays;
    (matters && lease_end > system_time()).then(|| Straggler {
        node: node.name.clone(),
        stream: stream.name.clone(),
        lease_end,
        is_connected: presence.is_connected,
    })
}
