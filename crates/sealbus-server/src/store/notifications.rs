//! PostgreSQL's notifications, by which a server hears that another process has written something.
//!
//! A pooler may drop them, so servers also poll.

use tokio_postgres::types::Type;

use super::connection::FaultKind;
use super::error::StoreError;
use super::postgres::{PostgresStore, STATEMENT_TIMEOUT};

impl PostgresStore {
    /// Tells the other processes to look. It is a statement of its own, since one that notifies holds a lock of the
    /// whole cluster while it waits for a standby.
    pub(super) async fn notify(&self) {
        let (content, sender) = ("SELECT pg_notify('sealbus', $1)", self.server.to_string());
        let _ = self.run(content, &[(&sender, Type::TEXT)], STATEMENT_TIMEOUT, &mut drop).await;
    }

    /// Asks for notifications on the present connection, unless that has been done.
    pub(super) async fn listen(&self) -> Result<(), StoreError> {
        let connection = self.connection().await.map_err(|fault| self.failed(fault.cause))?;
        if connection.inbox().own_payload.set(self.server.to_string()).is_err() {
            return Ok(());
        }
        match connection.bounded(STATEMENT_TIMEOUT, connection.client().batch_execute("LISTEN sealbus")).await {
            Err(fault) if fault.kind == FaultKind::Unanswered => Err(self.failed(fault.cause)),
            // A standby refuses, and so do some poolers.
            _ => Ok(()),
        }
    }

    /// Waits for another process's notification. One that came since the last call counts.
    pub(crate) async fn notified(&self) {
        let inbox = self.connection.lock().await.as_ref().map(|connection| connection.inbox().clone());
        match inbox {
            Some(inbox) => inbox.arrived.notified().await,
            None => std::future::pending().await,
        }
    }
}
