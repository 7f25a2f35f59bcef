//! Noticing that the store has gone back, as after a failover to a standby that lagged.
//!
//! No node need have heard of a change that was lost. So a home whose store is PostgreSQL keeps the latest head itself.

use std::sync::Arc;

use sealbus_authority::{Draft, State};
use sealbus_crypto::SystemEntropy;
use sealbus_net::{blocking, system_time};
use sealbus_node::{Home, HomeError};
use sealbus_proto::wire::snapshot::PolicyHead;

use super::handle::MAX_ATTEMPTS;
use crate::store::{Store, StoreError};

/// The file with the latest head that any process in the home has seen, and the lock on it.
const HEAD: &str = "store.head";

/// Loads the whole state. If its history lacks the head in `home` or the `cached` one, a recovery begins first.
pub(super) async fn load(
    store: &dyn Store,
    home: Option<&Home>,
    cached: Option<PolicyHead>,
) -> Result<Arc<State>, StoreError> {
    // The file is read first, so that it is never ahead of a store that has lost nothing.
    let kept: Option<PolicyHead> = home.map(|home| home.read(HEAD)).transpose()?.flatten();
    for _ in 0..MAX_ATTEMPTS {
        let (revision, rows) = store.changes_since(0).await?;
        let state = State::load(revision, &rows)?;
        let lost: Vec<&PolicyHead> = kept.iter().chain(&cached).filter(|head| state.lacks(head)).collect();
        let commit = lost.first().and_then(|_| {
            tracing::warn!("the database has gone back, so changes were lost; `sealbus recover` says what to do");
            let mut entropy = SystemEntropy;
            let mut draft = Draft::new(&state, system_time(), &mut entropy);
            lost.iter().for_each(|head| draft.take_own_head(head));
            draft.finish()
        });
        let state = Arc::new(match commit {
            Some(commit) if store.commit(&commit).await? => commit.state,
            Some(_) => continue,
            None => state,
        });
        if let Some(home) = home {
            keep_head(home, &state, kept).await;
        }
        return Ok(state);
    }
    Err(StoreError::Contended)
}

/// Saves the state's head in the home. A head that the state lacks is replaced only if it has been `taken` in.
pub(super) async fn keep_head(home: &Home, state: &Arc<State>, taken: Option<PolicyHead>) {
    let (home, state) = (home.clone(), state.clone());
    let saving = blocking(move || {
        let _lock = home.lock(HEAD)?;
        let kept: Option<PolicyHead> = home.read(HEAD)?;
        let is_due = kept != *state.head() && (kept == taken || !kept.is_some_and(|kept| state.lacks(&kept)));
        state.head().iter().filter(|_| is_due).try_for_each(|head| home.write(HEAD, head))
    });
    let saved: Result<(), HomeError> = saving.await;
    if let Err(error) = saved {
        tracing::warn!("{error}; so this home may not notice if the database loses its last changes");
    }
}
