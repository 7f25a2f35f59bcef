//! The interface that SQLite and PostgreSQL both implement.

use async_trait::async_trait;
use sealbus_authority::{Commit, Presence, Row, SessionId, State, StoredEntry};

use super::error::StoreError;

/// How many times a change is decided afresh when another process has committed first.
pub(crate) const MAX_COMMIT_ATTEMPTS: u32 = 200;

/// For how many revisions a deleted row stays, without a value, so that other processes learn of the deletion. A
/// process that is further behind loads everything again.
pub(crate) const TOMBSTONE_REVISIONS: u64 = 65_536;

/// The most audit entries that one call reads.
pub(super) const ENTRIES_AT_ONCE: i64 = 4096;

/// The authority's storage. Each method is one whole transaction, so several processes can share a store.
#[async_trait]
pub(crate) trait Store: Send + Sync {
    /// The present revision, and every row that changed after `revision`, apart from those of pads.
    async fn changes_since(&self, revision: u64) -> Result<(u64, Vec<Row>), StoreError>;

    /// The present state.
    async fn load(&self) -> Result<State, StoreError>;

    /// The present revision, and every row.
    async fn all_rows(&self) -> Result<(u64, Vec<Row>), StoreError>;

    /// The rows that have these keys.
    async fn rows_at(&self, keys: Vec<String>) -> Result<Vec<Row>, StoreError>;

    /// Durably writes the rows and appends the audit records. Writes nothing, and returns false, unless the store is
    /// at the revision just before the commit's.
    async fn commit(&self, commit: &Commit) -> Result<bool, StoreError>;

    /// Up to `ENTRIES_AT_ONCE` lines of the audit log, each with its id, in order. One that has been altered may be
    /// empty.
    async fn entries_after(&self, id: i64) -> Result<Vec<(i64, StoredEntry)>, StoreError>;

    /// What each session last reported. Presence has no revisions, and need not survive a power cut.
    async fn presence(&self) -> Result<Vec<(SessionId, Presence)>, StoreError>;

    /// Replaces the presence of these sessions, or deletes it where it is `None`.
    async fn put_presence(&self, entries: Vec<(SessionId, Option<Presence>)>) -> Result<(), StoreError>;
}

/// Everything durable in a store, for moving it or restoring it.
pub(crate) struct StoreContents {
    pub(crate) revision: u64,
    pub(crate) rows: Vec<Row>,
    pub(crate) entries: Vec<StoredEntry>,
}
