//! The authority's storage, behind one narrow interface. Each method is one whole transaction, so several processes
//! can share a store.

mod location;
mod postgres;
mod roster;
mod sqlite;
#[cfg(test)]
mod tests;

use async_trait::async_trait;
pub(crate) use location::Location;
pub use location::{STORE_KEY, StoreUrl};
pub(crate) use postgres::PostgresStore;
pub(crate) use roster::{Entry, LIFETIME, Roster};
use sealbus_authority::{Commit, Presence, Row, SessionId, StoredEntry};
use sealbus_proto::wire::stored::StoredError;
pub(crate) use sqlite::SqliteStore;

const ENTRIES_AT_ONCE: i64 = 4096;

#[async_trait]
pub(crate) trait Store: Send + Sync {
    /// The present revision, and every row that changed after `revision`.
    async fn changes_since(&self, revision: u64) -> Result<(u64, Vec<Row>), StoreError>;

    /// Durably writes the rows and appends the audit records. Writes nothing, and returns false, unless the store is
    /// at the revision just before the commit's.
    async fn commit(&self, commit: &Commit) -> Result<bool, StoreError>;

    /// Up to `ENTRIES_AT_ONCE` lines of the audit log, each with its id, in order. One that has been altered may be empty.
    async fn entries_after(&self, id: i64) -> Result<Vec<(i64, StoredEntry)>, StoreError>;

    /// Presence has no revisions, and need not survive a power cut.
    async fn presence(&self) -> Result<Vec<(SessionId, Presence)>, StoreError>;

    /// `None` deletes.
    async fn put_presence(&self, entries: Vec<(SessionId, Option<Presence>)>) -> Result<(), StoreError>;
}

/// All that a store must keep, for moving it.
pub(crate) struct Contents {
    pub(crate) revision: u64,
    pub(crate) rows: Vec<Row>,
    pub(crate) entries: Vec<StoredEntry>,
}

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("the authority's database failed: {0}")]
    Database(#[from] rusqlite::Error),
    #[error("cannot read the authority's database: {0}")]
    Unreadable(#[from] StoredError),
    #[error("the authority's database is changing too fast to make this change; try again")]
    Contended,
    #[error("cannot use the database at {store}: {cause}")]
    Unreachable { store: String, cause: String },
    #[error("the database at {0} holds no domain")]
    Empty(String),
    #[error("the database at {0} holds a domain that this home has no key to")]
    OtherKey(String),
}
