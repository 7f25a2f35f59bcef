//! Noticing that the store has gone back, as after a failover to a standby that lagged.
//!
//! No node need have heard of a change that was lost. So a home whose store is PostgreSQL keeps the latest head itself.

use std::sync::Arc;
use std::time::Duration;

use sealbus_authority::{Draft, State};
use sealbus_crypto::SystemEntropy;
use sealbus_net::{blocking, system_time};
use sealbus_node::{Home, HomeError};
use sealbus_proto::wire::snapshot::PolicyHead;

use crate::store::{MAX_COMMIT_ATTEMPTS, Store, StoreError};

/// The file with the latest head that any process in the home has seen, and the lock on it.
const HEAD: &str = "store.head";
/// How often, and how many times, that lock is tried. Its holder may have been stopped.
const LOCK_INTERVAL: Duration = Duration::from_millis(10);
const LOCK_ATTEMPTS: u32 = 200;

/// Loads the whole state. If its history lacks the home's head or the `cached` one, a recovery begins first.
pub(super) async fn load(
    store: &dyn Store,
    home: &Home,
    is_shared: bool,
    cached: Option<PolicyHead>,
) -> Result<Arc<State>, StoreError> {
    // The file is read first, so that it is never ahead of a store that has lost nothing.
    let kept: Option<PolicyHead> = home.read(HEAD).inspect_err(|error| warn_unkept(error)).ok().flatten();
    for _ in 0..MAX_COMMIT_ATTEMPTS {
        let mut state = store.load().await?;
        let lost: Vec<&PolicyHead> = kept.iter().chain(&cached).filter(|head| state.lacks(head)).collect();
        let commit = lost.first().and_then(|_| {
            let mut entropy = SystemEntropy;
            let mut draft = Draft::new(&state, system_time(), &mut entropy);
            lost.iter().for_each(|head| draft.take_own_head(head));
            draft.finish()
        });
        if let Some(commit) = commit {
            if !store.commit(&commit).await.map_err(|error| StoreError::RolledBack(error.into()))? {
                continue;
            }
            tracing::warn!("the database lacks changes that were made; `sealbus recover` says what to do");
            state = commit.state;
        }
        let state = Arc::new(state);
        // A home that was restored to SQLite may still have the file.
        if is_shared || kept.is_some() {
            keep_head(home, &state, kept).await;
        }
        return Ok(state);
    }
    Err(StoreError::Contended)
}

/// Saves the state's head in the home. A head that the state lacks is replaced only if it has been `taken` in.
pub(super) async fn keep_head(home: &Home, state: &Arc<State>, taken: Option<PolicyHead>) {
    let (home, state) = (home.clone(), state.clone());
    let saving = blocking(move || -> Result<bool, HomeError> {
        for _ in 0..LOCK_ATTEMPTS {
            let Some(_lock) = home.try_lock(HEAD)? else {
                std::thread::sleep(LOCK_INTERVAL);
                continue;
            };
            let kept: Option<PolicyHead> = home.read(HEAD).ok().flatten();
            let is_due = kept != *state.head() && (kept == taken || !kept.is_some_and(|kept| state.lacks(&kept)));
            return state.head().iter().filter(|_| is_due).try_for_each(|head| home.write(HEAD, head)).map(|()| true);
        }
        Ok(false)
    });
    match saving.await {
        Ok(true) => {}
        Ok(false) => warn_unkept(format_args!("another process keeps {HEAD} locked")),
        Err(error) => warn_unkept(error),
    }
}

fn warn_unkept(cause: impl std::fmt::Display) {
    tracing::warn!("{cause}; so this home may not notice if the database loses its last changes");
}
