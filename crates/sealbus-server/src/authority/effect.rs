//! Waiting until a committed change has reached those who must act on it.

use std::time::Duration;

use sealbus_authority::{Effect, PendingChange, State};
use sealbus_net::system_time;
use tokio::time::Instant;

use super::handle::Authority;
use super::policy_posts::post_policies;
use crate::ServerError;

pub(super) const CONFIRMATION_LIMIT: Duration = Duration::from_secs(2);
/// The least pause between two looks. It grows with the time that has passed.
const MIN_PAUSE: Duration = Duration::from_millis(1);

impl Authority {
    /// Waits until the connected publishers and relays of every stream that differs between `before` and `after` have
    /// confirmed the change, and its carrier has it, or for two seconds.
    pub async fn await_effect(&self, before: &State, after: &State) -> Result<Effect, ServerError> {
        let (change, deadline) = (PendingChange::between(before, after), Instant::now() + CONFIRMATION_LIMIT);
        for stream in change.streams() {
            // If this fails, a server tries again, and the publishers are named as unaware either way.
            let _ = tokio::time::timeout_at(deadline, post_policies(self, stream)).await;
        }
        let (nodes, began_at) = (change.nodes(), Instant::now());
        loop {
            let looked_at = Instant::now();
            let (presence, state, is_serving) =
                (self.presence_of(Some(&nodes)).await?, self.state().await?, self.is_serving().await?);
            // A server shows in a newly promoted database only once it has found it.
            let is_on_its_way = !is_serving && self.is_serving_here()?;
            let effect = change.effect(&state, &presence, is_serving || is_on_its_way, system_time());
            if !(effect.is_pending || is_on_its_way) || Instant::now() >= deadline {
                return Ok(effect);
            }
            // With many publishers each look is costly, and takes time from the server that is being waited for.
            let pause = MIN_PAUSE.max(began_at.elapsed() / 8).max(looked_at.elapsed() * 4);
            tokio::time::sleep_until(deadline.min(Instant::now() + pause)).await;
        }
    }
}
