//! Reading the audit log, a page at a time.

use std::collections::VecDeque;

use sealbus_authority::{State, StoredEntry};

use super::handle::Authority;
use crate::store::{Store, StoreError};

/// The lines that had been written at one revision. They have not been verified.
pub struct AuditLog<'a> {
    store: &'a dyn Store,
    through: i64,
    last_id: i64,
    page: VecDeque<(i64, StoredEntry)>,
}

impl Authority {
    pub fn audit_log(&self, as_of: &State) -> AuditLog<'_> {
        AuditLog { store: &*self.store, through: as_of.revision().cast_signed(), last_id: 0, page: VecDeque::new() }
    }
}

impl AuditLog<'_> {
    pub async fn next(&mut self) -> Result<Option<StoredEntry>, StoreError> {
        if self.page.is_empty() {
            self.page = self.store.entries_after(self.last_id).await?.into();
        }
        let Some((id, entry)) = self.page.pop_front() else { return Ok(None) };
        self.last_id = id;
        Ok((entry.revision <= self.through).then_some(entry))
    }
}
