//! Reading the audit log, a page at a time.

use std::collections::VecDeque;

use sealbus_authority::{State, StoredEntry};

use super::handle::Authority;
use crate::store::{Store, StoreError};

/// A reader of the audit log's entries, up to one revision. It does not verify them.
pub struct AuditLog<'a> {
    store: &'a dyn Store,
    through: i64,
    last_id: i64,
    page: VecDeque<(i64, StoredEntry)>,
}

impl Authority {
    /// Reads the entries that had been written by the revision of `as_of`.
    pub fn audit_log(&self, as_of: &State) -> AuditLog<'_> {
        AuditLog { store: &*self.store, through: as_of.revision().cast_signed(), last_id: 0, page: VecDeque::new() }
    }
}

impl AuditLog<'_> {
    /// The next entry, or `None` at the end.
    pub async fn next(&mut self) -> Result<Option<StoredEntry>, StoreError> {
        if self.page.is_empty() {
            self.page = self.store.entries_after(self.last_id).await?.into();
        }
        let Some((id, entry)) = self.page.pop_front() else { return Ok(None) };
        self.last_id = id;
        Ok((entry.revision <= self.through).then_some(entry))
    }
}
