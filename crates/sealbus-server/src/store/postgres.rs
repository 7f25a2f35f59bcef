//! The store in PostgreSQL, which several servers share. Every value is encrypted, and bound to its row.
//!
//! Each operation is one statement, so a server that stalls never holds a lock that the others need.

use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::TryStreamExt;
use sealbus_authority::{Commit, Presence, Row, SessionId, State, StateLoader, StoredEntry, codec};
use sealbus_crypto::exchange::Envelope;
use sealbus_crypto::{Entropy, SystemEntropy};
use sealbus_proto::wire::stored::StoredError;
use tokio::sync::Mutex;
use tokio_postgres::types::{ToSql, Type};
use zeroize::Zeroizing;

use super::backend::{ENTRIES_AT_ONCE, Store, StoreContents, TOMBSTONE_REVISIONS};
use super::connection::{CONNECT_TIMEOUT, Connection, Fault, FaultKind};
use super::error::StoreError;
use super::location::{StoreLocation, StoreUrl};

const SCHEMA_VERSION: i16 = 1;
const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS sealbus_head (
        only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
        version smallint NOT NULL, revision bigint NOT NULL, proof bytea NOT NULL);
    CREATE TABLE IF NOT EXISTS sealbus_records (key text PRIMARY KEY, revision bigint NOT NULL, value bytea);
    CREATE INDEX IF NOT EXISTS sealbus_records_by_revision ON sealbus_records (revision);
    CREATE TABLE IF NOT EXISTS sealbus_changes (
        id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        revision bigint NOT NULL, at bigint NOT NULL, change bytea NOT NULL);
    CREATE TABLE IF NOT EXISTS sealbus_presence (
        session bigint PRIMARY KEY, server bigint NOT NULL, value bytea NOT NULL);
    CREATE UNLOGGED TABLE IF NOT EXISTS sealbus_servers (
        id bigint PRIMARY KEY, address text NOT NULL, is_first boolean NOT NULL,
        started_at timestamptz NOT NULL, seen_at timestamptz NOT NULL, edition bigint NOT NULL, notes bytea);
";
/// The statement that commits a change. A writer that loses the race for the head's row finds the revision moved on,
/// and writes nothing. So does one that read from another server, whose history may differ. It waits for the disk and
/// for synchronous standbys, whatever the database's default.
const COMMIT: &str = "
    WITH head AS (
        UPDATE sealbus_head SET revision = $1
        WHERE revision = $1 - 1 AND (extract(epoch FROM pg_postmaster_start_time()) * 1e6)::int8 = $6
        RETURNING set_config('synchronous_commit',
            CASE current_setting('synchronous_commit') WHEN 'remote_apply' THEN 'remote_apply' ELSE 'on' END, true)),
    records AS (
        INSERT INTO sealbus_records SELECT key, $1, value FROM head, unnest($2, $3) AS new (key, value)
        ON CONFLICT (key) DO UPDATE SET revision = excluded.revision, value = excluded.value),
    tombstones AS (
        DELETE FROM sealbus_records
        WHERE revision = $7 AND value IS NULL AND key <> ALL ($2) AND EXISTS (SELECT FROM head)),
    changes AS (
        INSERT INTO sealbus_changes (revision, at, change)
        SELECT $1, $4, change FROM head, unnest($5) WITH ORDINALITY AS new (change, place) ORDER BY place)
    SELECT * FROM head";
/// The limit on a statement's first row and on each later one. A commit has a second more for each 256 KiB.
pub(super) const STATEMENT_TIMEOUT: Duration = Duration::from_secs(10);
const IMPORT_TIMEOUT: Duration = Duration::from_secs(30);
/// How often a statement is run before a conflict or a failover counts as an error.
const MAX_ATTEMPTS: u32 = 20;
/// A server that has sent no heartbeat for this long is taken for dead. [`IS_ALIVE`] says the same in SQL.
pub(crate) const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(4);

pub(super) const IS_ALIVE: &str = "seen_at > now() - interval '4 seconds'";

const IMPORTED_AT_ONCE: usize = 256;
/// The label of an empty encrypted value in the head's row, which shows whether a key is the database's.
const PROOF_LABEL: &str = "head";

/// A statement's parameters, each with its SQL type.
pub(super) type Parameters<'a> = &'a [(&'a (dyn ToSql + Sync), Type)];

/// A store in PostgreSQL, over one connection that is made when it is first needed.
pub(crate) struct PostgresStore {
    pub(crate) url: StoreUrl,
    /// The random id under which this process is listed, if it serves.
    pub(super) server: i64,
    envelope: Envelope,
    pub(super) connection: Mutex<Option<Arc<Connection>>>,
    started_at: AtomicI64,
}

impl PostgresStore {
    pub(crate) fn new(StoreLocation { url, key }: &StoreLocation) -> Self {
        let server = i64::from_be_bytes(*SystemEntropy.id().first_chunk().expect("an id has 16 bytes"));
        let envelope = Envelope::new(&key.derive("sealbus/v1/store-key", &[]));
        Self { url: url.clone(), server, envelope, connection: Mutex::default(), started_at: 0.into() }
    }

    /// When the server that last gave changes was started, in microseconds. A failover or a restart changes it.
    pub(crate) fn started_at(&self) -> i64 {
        self.started_at.load(Relaxed)
    }

    /// Fails unless the database holds the domain to which this is the key.
    pub(crate) async fn check(&self) -> Result<(), StoreError> {
        let exists = self.query("SELECT 1 WHERE to_regclass('sealbus_head') IS NOT NULL", &[]).await?;
        let head =
            if exists.is_empty() { exists } else { self.query("SELECT version, proof FROM sealbus_head", &[]).await? };
        let head = head.first().ok_or_else(|| StoreError::Empty(self.url.to_string()))?;
        match self.column(head, 0)? {
            SCHEMA_VERSION => {}
            later => return Err(StoredError::Newer(i16::cast_unsigned(later)).into()),
        }
        self.unwrap(PROOF_LABEL, self.column(head, 1)?)
            .map(drop)
            .map_err(|_| StoreError::OtherKey(self.url.to_string()))
    }

    /// Puts a whole domain into a database that has none, or only an earlier attempt with this key.
    pub(crate) async fn import(&self, contents: &StoreContents) -> Result<(), StoreError> {
        let is_new = match self.check().await {
            Err(StoreError::Empty(_)) => true,
            checked => checked.map(|()| false)?,
        };
        let (revision, proof) = (contents.revision.cast_signed(), self.wrap(PROOF_LABEL, &[]));
        // The import has a connection of its own, so that losing it loses the whole transaction.
        let own = Connection::open(&self.url).await.map_err(|fault| self.failed(fault.cause))?;
        let run = async |content: &str, parameters: Parameters<'_>| {
            let outcome = own.bounded(IMPORT_TIMEOUT, own.client().query_typed(content, parameters)).await;
            outcome.map(drop).map_err(|fault| self.failed(fault.cause))
        };
        let clear = if is_new { "" } else { "TRUNCATE sealbus_head, sealbus_records, sealbus_changes" };
        let begin =
            format!("BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL synchronous_commit = on; {SCHEMA} {clear}");
        own.bounded(STATEMENT_TIMEOUT, own.client().batch_execute(&begin))
            .await
            .map_err(|fault| self.failed(fault.cause))?;
        let head: Parameters<'_> = &[(&SCHEMA_VERSION, Type::INT2), (&revision, Type::INT8), (&proof, Type::BYTEA)];
        run("INSERT INTO sealbus_head VALUES (true, $1, $2, $3)", head).await?;
        for rows in contents.rows.chunks(IMPORTED_AT_ONCE) {
            let (keys, values) = self.wrap_rows(rows);
            run(
                "INSERT INTO sealbus_records SELECT key, $1, value FROM unnest($2, $3) AS new (key, value)",
                &[(&revision, Type::INT8), (&keys, Type::TEXT_ARRAY), (&values, Type::BYTEA_ARRAY)],
            )
            .await?;
        }
        for changes in contents.entries.chunks(16 * IMPORTED_AT_ONCE) {
            let wrap = |StoredEntry { revision, at, line }: &StoredEntry| {
                (*revision, *at, self.wrap(&entry_label(*revision, *at), line))
            };
            let (revisions, times, values): (Vec<_>, Vec<_>, Vec<_>) = changes.iter().map(wrap).collect();
            run(
                "INSERT INTO sealbus_changes (revision, at, change) SELECT revision, at, change
                 FROM unnest($1, $2, $3) WITH ORDINALITY AS new (revision, at, change, place) ORDER BY place",
                &[(&revisions, Type::INT8_ARRAY), (&times, Type::INT8_ARRAY), (&values, Type::BYTEA_ARRAY)],
            )
            .await?;
        }
        run("COMMIT", &[]).await
    }

    pub(super) async fn query(
        &self,
        content: &str,
        parameters: Parameters<'_>,
    ) -> Result<Vec<tokio_postgres::Row>, StoreError> {
        self.fold(content, parameters, Vec::push).await
    }

    /// Runs a statement that can safely be run again, and gathers its rows with `add`.
    async fn fold<T: Default + Send>(
        &self,
        content: &str,
        parameters: Parameters<'_>,
        add: impl Fn(&mut T, tokio_postgres::Row) + Sync,
    ) -> Result<T, StoreError> {
        let mut attempts = 0;
        loop {
            let mut all = T::default();
            match self.run(content, parameters, STATEMENT_TIMEOUT, &mut |row| add(&mut all, row)).await {
                Ok(()) => return Ok(all),
                Err(Fault { kind: FaultKind::Conflict | FaultKind::Superseded, .. }) if attempts < MAX_ATTEMPTS => {}
                Err(fault) => return Err(self.failed(fault.cause)),
            }
            attempts += 1;
            tokio::time::sleep(Duration::from_millis(attempts.into())).await;
        }
    }

    /// Runs a statement once, and hands each row to `visit`. After an error the next call connects afresh, perhaps to
    /// another of the URL's servers.
    pub(super) async fn run(
        &self,
        content: &str,
        parameters: Parameters<'_>,
        timeout: Duration,
        visit: &mut (dyn FnMut(tokio_postgres::Row) + Send),
    ) -> Result<(), Fault> {
        let connection = self.connection().await?;
        let work = async {
            let rows =
                connection.bounded(timeout, connection.client().query_typed_raw(content, parameters.to_vec())).await?;
            let mut rows = std::pin::pin!(rows);
            while let Some(row) = connection.bounded(timeout, rows.try_next()).await? {
                visit(row);
            }
            Ok::<(), Fault>(())
        };
        let outcome = work.await;
        if outcome.as_ref().is_err_and(|fault| fault.kind != FaultKind::Conflict) {
            self.connection.lock().await.take_if(|known| Arc::ptr_eq(known, &connection));
        }
        outcome
    }

    pub(super) async fn connection(&self) -> Result<Arc<Connection>, Fault> {
        let waiting = tokio::time::timeout(CONNECT_TIMEOUT, self.connection.lock());
        let mut known = waiting.await.map_err(|_| Fault::refused("it does not answer"))?;
        match known.as_ref().filter(|known| known.is_usable()) {
            Some(open) => Ok(open.clone()),
            None => Ok(known.insert(Connection::open(&self.url).await?.into()).clone()),
        }
    }

    pub(super) fn column<'a, T: tokio_postgres::types::FromSql<'a>>(
        &self,
        row: &'a tokio_postgres::Row,
        index: usize,
    ) -> Result<T, StoreError> {
        row.try_get(index).map_err(|error| self.failed(error))
    }

    pub(super) fn failed(&self, cause: impl std::fmt::Display) -> StoreError {
        StoreError::Unreachable { store: self.url.to_string(), cause: cause.to_string() }
    }

    /// Encrypts a value, bound to the `label` of its row.
    pub(super) fn wrap(&self, label: &str, value: &[u8]) -> Vec<u8> {
        // The buffer has room for the tag, so that growing it leaves no copy behind in the clear.
        let mut data = Vec::with_capacity(value.len() + 16);
        data.extend_from_slice(value);
        self.envelope.seal(data, label.as_bytes()).into()
    }

    pub(super) fn unwrap(&self, label: &str, wrapped: &[u8]) -> Result<Zeroizing<Vec<u8>>, StoredError> {
        self.envelope.open(wrapped, label.as_bytes()).map_err(|_| StoredError::Damaged)
    }

    fn wrap_rows<'a>(&self, rows: &'a [Row]) -> (Vec<&'a str>, Vec<Option<Vec<u8>>>) {
        let wrap = |Row { key, value }: &'a Row| {
            (key.as_str(), value.as_ref().map(|value| self.wrap(&format!("record/{key}"), value)))
        };
        rows.iter().map(wrap).unzip()
    }

    /// The record whose key and value are in the first two columns, unless the key is null.
    fn open_row(&self, row: &tokio_postgres::Row) -> Result<Option<Row>, StoreError> {
        let Some(key) = self.column::<Option<String>>(row, 0)? else { return Ok(None) };
        let value = self.column::<Option<&[u8]>>(row, 1)?.map(|value| self.unwrap(&format!("record/{key}"), value));
        Ok(Some(Row { value: value.transpose()?, key }))
    }

    /// The present revision, and the rows that changed after `revision`, apart from those whose keys begin with
    /// `except`. Each is opened and given to `add` as it comes, so that a large domain is not held twice.
    async fn fold_rows<T: Default + Send>(
        &self,
        revision: u64,
        except: Option<&str>,
        add: fn(&mut T, Row) -> Result<(), StoredError>,
    ) -> Result<(u64, T), StoreError> {
        let content = "
            SELECT key, value, head.revision, (extract(epoch FROM pg_postmaster_start_time()) * 1e6)::int8
            FROM sealbus_head head LEFT JOIN sealbus_records records
            ON head.revision > $1 AND records.revision > $1 AND starts_with(key, $2) IS NOT TRUE";
        let read = |all: &mut T, row: tokio_postgres::Row| {
            self.started_at.store(self.column(&row, 3)?, Relaxed);
            self.open_row(&row)?.map_or(Ok(()), |row| add(all, row))?;
            Ok(self.column::<i64>(&row, 2)?.cast_unsigned())
        };
        // The first error stands.
        let take = |(all, head): &mut (T, Option<Result<u64, StoreError>>), row| {
            if head.as_ref().is_none_or(Result::is_ok) {
                *head = Some(read(all, row));
            }
        };
        let parameters: Parameters<'_> = &[(&revision.cast_signed(), Type::INT8), (&except, Type::TEXT)];
        let (all, head) = self.fold(content, parameters, take).await?;
        Ok((head.ok_or_else(|| StoreError::Empty(self.url.to_string()))??, all))
    }
}

fn keep_row(rows: &mut Vec<Row>, row: Row) -> Result<(), StoredError> {
    rows.push(row);
    Ok(())
}

fn entry_label(revision: i64, at: i64) -> String {
    format!("change/{revision}/{at}")
}

#[async_trait]
impl Store for PostgresStore {
    async fn changes_since(&self, revision: u64) -> Result<(u64, Vec<Row>), StoreError> {
        self.fold_rows(revision, Some(Row::PADS), keep_row).await
    }

    async fn load(&self) -> Result<State, StoreError> {
        let (revision, loader) = self.fold_rows(0, Some(Row::PADS), StateLoader::push).await?;
        Ok(loader.finish(revision)?)
    }

    async fn all_rows(&self) -> Result<(u64, Vec<Row>), StoreError> {
        self.fold_rows(0, None, keep_row).await
    }

    async fn rows_at(&self, keys: Vec<String>) -> Result<Vec<Row>, StoreError> {
        let content = "SELECT key, value FROM sealbus_records WHERE key = ANY ($1)";
        let rows = self.query(content, &[(&keys, Type::TEXT_ARRAY)]).await?;
        rows.iter().filter_map(|row| self.open_row(row).transpose()).collect()
    }

    async fn commit(&self, commit: &Commit) -> Result<bool, StoreError> {
        let (revision, at) = (commit.state.revision().cast_signed(), commit.at.unix_nanos());
        let (keys, values) = self.wrap_rows(&commit.rows);
        let changes: Vec<_> =
            commit.entries.iter().map(|line| self.wrap(&entry_label(revision, at), line.as_bytes())).collect();
        let parameters: Parameters<'_> = &[
            (&revision, Type::INT8),
            (&keys, Type::TEXT_ARRAY),
            (&values, Type::BYTEA_ARRAY),
            (&at, Type::INT8),
            (&changes, Type::BYTEA_ARRAY),
            (&self.started_at(), Type::INT8),
            (&(revision - TOMBSTONE_REVISIONS.cast_signed()), Type::INT8),
        ];
        let bytes: usize = values.iter().flatten().chain(&changes).map(Vec::len).sum();
        let timeout = STATEMENT_TIMEOUT + Duration::from_secs((bytes >> 18) as u64);
        let attempt = async || {
            let mut has_won = false;
            self.run(COMMIT, parameters, timeout, &mut |_| has_won = true).await.map(|()| has_won)
        };
        let has_won = match attempt().await {
            Ok(has_won) => has_won,
            Err(Fault { kind: FaultKind::Conflict, .. }) => false,
            Err(Fault { kind: FaultKind::Refused, cause }) => return Err(self.failed(cause)),
            // At most one attempt can win. If the second does not, the first may have.
            Err(Fault { cause, .. }) => match attempt().await {
                Ok(true) => true,
                _ => return Err(StoreError::OutcomeUnknown { store: self.url.to_string(), cause }),
            },
        };
        if has_won {
            self.notify().await;
        }
        Ok(has_won)
    }

    async fn entries_after(&self, id: i64) -> Result<Vec<(i64, StoredEntry)>, StoreError> {
        let content = "SELECT id, revision, at, change FROM sealbus_changes WHERE id > $1 ORDER BY id LIMIT $2";
        let read = |row: &tokio_postgres::Row| {
            let (revision, at) = (self.column(row, 1)?, self.column(row, 2)?);
            let line = self.unwrap(&entry_label(revision, at), self.column(row, 3)?).unwrap_or_default();
            Ok((self.column(row, 0)?, StoredEntry { revision, at, line: line.to_vec().into() }))
        };
        self.query(content, &[(&id, Type::INT8), (&ENTRIES_AT_ONCE, Type::INT8)]).await?.iter().map(read).collect()
    }

    async fn presence(&self) -> Result<Vec<(SessionId, Presence)>, StoreError> {
        self.presence_except(None).await
    }

    async fn put_presence(&self, entries: Vec<(SessionId, Option<Presence>)>) -> Result<(), StoreError> {
        // It does not wait for a standby, which may be down.
        let content = "
            WITH new AS (
                SELECT *, set_config('synchronous_commit', 'off', true) FROM unnest($2, $3) AS new (session, value)),
            gone AS (DELETE FROM sealbus_presence WHERE session IN (SELECT session FROM new WHERE value IS NULL))
            INSERT INTO sealbus_presence SELECT session, $1, value FROM new WHERE value IS NOT NULL
            ON CONFLICT (session) DO UPDATE SET server = excluded.server, value = excluded.value";
        let wrap = |(session, presence): (SessionId, Option<Presence>)| {
            (
                session.cast_signed(),
                presence.map(|one| self.wrap(&format!("presence/{session}"), &codec::encode_presence(&one))),
            )
        };
        let (sessions, values): (Vec<_>, Vec<_>) = entries.into_iter().map(wrap).unzip();
        let parameters: Parameters<'_> =
            &[(&self.server, Type::INT8), (&sessions, Type::INT8_ARRAY), (&values, Type::BYTEA_ARRAY)];
        self.query(content, parameters).await.map(drop)
    }
}
