//! Which servers share a database, by that database's clock, and what they tell each other of their sessions.

use std::collections::BTreeMap;
use std::sync::Arc;

use sealbus_authority::{Presence, SessionId, codec};
use tokio_postgres::types::Type;

use super::error::StoreError;
use super::postgres::{IS_ALIVE, Parameters, PostgresStore};

/// The presence of one server's sessions, as it tells the other servers.
type PresenceNotes = Vec<(SessionId, Presence)>;

/// A server that has lately sent a heartbeat.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct LiveServer {
    pub(crate) address: String,
    /// Whether it runs in the home in which the domain was made.
    pub(crate) is_first: bool,
    pub(crate) seen_at: std::time::SystemTime,
}

impl PostgresStore {
    pub(crate) async fn servers(&self) -> Result<Vec<LiveServer>, StoreError> {
        let content = format!("SELECT address, is_first, seen_at FROM sealbus_servers WHERE {IS_ALIVE}");
        let read = |row| {
            Ok(LiveServer {
                address: self.column(row, 0)?,
                is_first: self.column(row, 1)?,
                seen_at: self.column(row, 2)?,
            })
        };
        self.query(&content, &[]).await?.iter().map(read).collect()
    }

    /// The presence that other processes have stored.
    pub(crate) async fn presence_elsewhere(&self) -> Result<Vec<(SessionId, Presence)>, StoreError> {
        self.presence_except(Some(self.server)).await
    }

    /// The presence of all sessions but those of one server. A session of a dead server counts as disconnected.
    pub(super) async fn presence_except(&self, server: Option<i64>) -> Result<Vec<(SessionId, Presence)>, StoreError> {
        let content = format!(
            "SELECT session, value, server IN (SELECT id FROM sealbus_servers WHERE {IS_ALIVE}) FROM sealbus_presence
             WHERE server IS DISTINCT FROM $1"
        );
        let read = |row: &tokio_postgres::Row| {
            let session = self.column::<i64>(row, 0)?.cast_unsigned();
            let stored = codec::decode_presence(&self.unwrap(&format!("presence/{session}"), self.column(row, 1)?)?)?;
            Ok((session, Presence { is_connected: stored.is_connected && self.column(row, 2)?, ..stored }))
        };
        self.query(&content, &[(&server, Type::INT8)]).await?.iter().map(read).collect()
    }

    /// Records that this process is alive. It also deletes servers that are long dead, and the first server's entry
    /// from before a restart.
    pub(crate) async fn send_heartbeat(&self, address: &str, is_first: bool) -> Result<(), StoreError> {
        let content = "
            WITH dead AS (DELETE FROM sealbus_servers WHERE id IN (
                SELECT id FROM sealbus_servers
                WHERE id <> $1 AND (seen_at < now() - interval '1 hour' OR ($3 AND is_first AND address = $2))
                FOR UPDATE SKIP LOCKED))
            INSERT INTO sealbus_servers VALUES ($1, $2, $3, now(), now(), 0, NULL)
            ON CONFLICT (id) DO UPDATE SET seen_at = now()";
        let parameters: Parameters<'_> = &[(&self.server, Type::INT8), (&address, Type::TEXT), (&is_first, Type::BOOL)];
        self.query(content, parameters).await.map(drop)
    }
}

/// One server's view of the others.
pub(crate) struct Roster {
    store: Arc<PostgresStore>,
    /// This server's notes, with their edition, which rises at each change.
    own: (i64, PresenceNotes),
    /// Whether those have changed since they were written.
    is_unwritten: bool,
    /// The edition and the notes of each other server, by its id.
    others: BTreeMap<i64, (i64, PresenceNotes)>,
}

/// What one exchange has learnt of the other servers.
pub(crate) struct RosterUpdate {
    /// Whether this server leads, as the one that has been running longest.
    pub(crate) is_leading: bool,
    /// Whether another server has died since the last exchange.
    pub(crate) has_lost_one: bool,
    /// The sessions of all the other servers, or `None` if they are unchanged.
    pub(crate) elsewhere: Option<BTreeMap<SessionId, Presence>>,
}

impl Roster {
    pub(crate) fn new(store: Arc<PostgresStore>) -> Self {
        Self { store, own: Default::default(), is_unwritten: false, others: BTreeMap::new() }
    }

    /// Replaces this server's notes. The next exchange publishes them.
    pub(crate) fn set_notes(&mut self, notes: PresenceNotes) {
        (self.own, self.is_unwritten) = ((self.own.0 + 1, notes), true);
    }

    pub(crate) fn has_news(&self) -> bool {
        self.is_unwritten
    }

    /// Publishes this server's notes, and reads the others'. It writes first, so that of two nodes which come to two
    /// servers at once, at least one is told of the other.
    pub(crate) async fn exchange(&mut self) -> Result<RosterUpdate, StoreError> {
        let store = &*self.store;
        store.listen().await?;
        if self.is_unwritten {
            self.write().await?;
            self.is_unwritten = false;
        }
        let (ids, editions): (Vec<i64>, Vec<i64>) =
            self.others.iter().map(|(id, (edition, _))| (*id, *edition)).chain([(store.server, self.own.0)]).unzip();
        let content = format!(
            "SELECT id, edition, CASE WHEN (id, edition) NOT IN (SELECT * FROM unnest($1, $2)) THEN notes END
             FROM sealbus_servers WHERE {IS_ALIVE} ORDER BY started_at, id"
        );
        let rows = store.query(&content, &[(&ids, Type::INT8_ARRAY), (&editions, Type::INT8_ARRAY)]).await?;
        let (mut alive, mut has_changed) = (Vec::new(), false);
        for row in &rows {
            let (id, edition): (i64, i64) = (store.column(row, 0)?, store.column(row, 1)?);
            alive.push(id);
            if id == store.server {
                // The table is unlogged, so a database that crashed has lost this server's notes.
                if edition != self.own.0 {
                    self.write().await?;
                }
            } else if let Some(wrapped) = store.column::<Option<&[u8]>>(row, 2)? {
                let notes = codec::decode_sessions(&store.unwrap(&label(id, edition), wrapped)?)?;
                self.others.insert(id, (edition, notes));
                has_changed = true;
            } else {
                self.others.entry(id).or_default();
            }
        }
        let has_lost_one = self.others.extract_if(.., |id, _| !alive.contains(id)).count() > 0;
        let all = || self.others.values().flat_map(|(_, notes)| notes).cloned().collect();
        Ok(RosterUpdate {
            is_leading: alive.first() == Some(&store.server),
            has_lost_one,
            elsewhere: (has_changed || has_lost_one).then(all),
        })
    }

    async fn write(&self) -> Result<(), StoreError> {
        let (store, edition) = (&*self.store, self.own.0);
        let wrapped = store.wrap(&label(store.server, edition), &codec::encode_sessions(&self.own.1));
        let parameters: Parameters<'_> =
            &[(&store.server, Type::INT8), (&edition, Type::INT8), (&wrapped, Type::BYTEA)];
        store.query("UPDATE sealbus_servers SET edition = $2, notes = $3 WHERE id = $1", parameters).await?;
        store.notify().await;
        Ok(())
    }
}

fn label(server: i64, edition: i64) -> String {
    format!("notes/1/{server}/{edition}")
}
