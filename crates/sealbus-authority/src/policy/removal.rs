//! Removing streams.

use sealbus_model::{Grant, StreamName, Time};

use super::grants::revoke_grants;
use super::streams::own_stream;
use super::tables::{OWNER, RemovedStream};
use crate::state::{Change, Draft, PolicyError};

/// The most removed streams that are remembered. A relay that was away for more keeps such a log until it expires.
pub(crate) const MAX_REMOVED_STREAMS: usize = 1024;

impl Draft<'_> {
    /// Removes a stream with its grants, and returns those. Its relays then delete its logs.
    pub fn remove_stream(&mut self, name: &StreamName) -> Result<Vec<Grant>, PolicyError> {
        self.state.require_recovered()?;
        let stream = own_stream(self, name)?;
        let origins = self.state.routing(stream.id).map(|routing| routing.origins()).unwrap_or_default();
        let domains = origins.into_iter().filter_map(|id| Some(self.state.relay_name(id)?.domain().clone()));
        let partners = domains.filter(|domain| domain != self.state.domain()).collect();
        Ok(forget_stream(self, RemovedStream { id: stream.id, name: name.clone(), partners }))
    }
}

/// Records a stream as removed, and drops it if it is there. Returns the grants that went with it.
pub(crate) fn forget_stream(draft: &mut Draft<'_>, removed: RemovedStream) -> Vec<Grant> {
    let (id, name, all) = (removed.id, removed.name.clone(), draft.state.settings.edit_removed_streams(OWNER));
    all.retain(|earlier| earlier.id != id);
    all.push(removed);
    all.drain(..all.len().saturating_sub(MAX_REMOVED_STREAMS));
    if draft.state.streams.edit(OWNER).remove(&id).is_none() {
        return Vec::new();
    }
    draft.state.runs.edit(OWNER).remove(&id);
    let ended = revoke_grants(draft, |state| state.grants_on(&name, Time::MIN).map(|grant| grant.id).collect());
    draft.changes.push(Change::StreamRemoved { name });
    ended
}
