//! The authority's storage, behind one narrow interface. Each method is one whole transaction, so several processes
//! can share a store.

mod sqlite;

use async_trait::async_trait;
use sealbus_proto::authority::{Commit, Presence, Row, SessionId};
use sealbus_proto::wire::stored::StoredError;
pub(crate) use sqlite::SqliteStore;

#[async_trait]
pub(crate) trait Store: Send + Sync {
    /// The present revision, and every row that changed after `revision`.
    async fn changes_since(&self, revision: u64) -> Result<(u64, Vec<Row>), StoreError>;

    /// Durably writes the rows and appends the audit records. Writes nothing, and returns false, unless the store is
    /// at the revision just before the commit's.
    async fn commit(&self, commit: &Commit) -> Result<bool, StoreError>;

    /// Presence has no revisions, and need not survive a power cut.
    async fn presence(&self) -> Result<Vec<(SessionId, Presence)>, StoreError>;

    /// `None` deletes.
    async fn put_presence(&self, entries: Vec<(SessionId, Option<Presence>)>) -> Result<(), StoreError>;
}

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("the authority's database failed: {0}")]
    Database(#[from] rusqlite::Error),
    #[error("cannot read the authority's database: {0}")]
    Unreadable(#[from] StoredError),
    #[error("the authority's database is changing too fast to make this change; try again")]
    Contended,
}
