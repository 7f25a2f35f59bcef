//! The store as one SQLite file in the authority's home.

use std::any::Any;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use rusqlite::{Connection, OpenFlags, OptionalExtension, TransactionBehavior, params};
use sealbus_authority::{Commit, Presence, Row, SessionId, State, StateLoader, StoredEntry, codec};
use sealbus_net::blocking;
use sealbus_proto::wire::stored::StoredError;

use super::backend::{ENTRIES_AT_ONCE, Store, StoreContents, TOMBSTONE_REVISIONS};
use super::error::StoreError;

const SCHEMA_VERSION: u16 = 1;
const SCHEMA: &str = "
    CREATE TABLE head (revision INTEGER NOT NULL) STRICT;
    INSERT INTO head VALUES (0);
    CREATE TABLE records (key TEXT PRIMARY KEY, revision INTEGER NOT NULL, value BLOB) STRICT;
    CREATE INDEX records_by_revision ON records (revision);
    CREATE TABLE changes (id INTEGER PRIMARY KEY, revision INTEGER NOT NULL, at INTEGER NOT NULL, change BLOB NOT NULL) STRICT;
    CREATE TABLE presence (session INTEGER PRIMARY KEY, value BLOB NOT NULL) STRICT;
";

/// Work on the connection, with its types erased so that the code which spawns it is compiled once.
type Job = Box<dyn FnOnce(&mut Connection) -> Result<Box<dyn Any + Send>, StoreError> + Send>;

/// A store in one SQLite file.
pub(crate) struct SqliteStore(Arc<Mutex<Connection>>);

impl SqliteStore {
    /// Opens the file, and gives an empty one the schema. The file must exist, so that its mode is the caller's choice.
    pub(crate) fn open(path: &Path) -> Result<Self, StoreError> {
        let connection =
            Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
        connection.busy_timeout(Duration::from_secs(10))?;
        let version: u16 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
        if version > SCHEMA_VERSION {
            return Err(StoredError::Newer(version).into());
        }
        // Spent pads and retired keys must not linger in free pages.
        connection.execute_batch("PRAGMA secure_delete = ON")?;
        if version == 0 {
            connection.execute_batch(&format!(
                "PRAGMA journal_mode = WAL; BEGIN; {SCHEMA} PRAGMA user_version = {SCHEMA_VERSION}; COMMIT"
            ))?;
        }
        Ok(Self(Arc::new(Mutex::new(connection))))
    }

    /// Reads everything, and keeps all others from writing until this store is dropped.
    pub(crate) async fn begin_export(&self) -> Result<StoreContents, StoreError> {
        self.with(|connection| {
            connection.execute_batch("BEGIN IMMEDIATE")?;
            let (revision, rows) = rows_since(connection, 0, None)?;
            let entries = entries_after(connection, 0, i64::MAX)?.into_iter().map(|(_, entry)| entry).collect();
            Ok(StoreContents { revision, rows, entries })
        })
        .await
    }

    /// Fills a store that is new.
    pub(crate) async fn import(
        &self,
        StoreContents { revision, rows, entries }: StoreContents,
    ) -> Result<(), StoreError> {
        self.with(move |connection| {
            let transaction = connection.transaction()?;
            transaction.execute("UPDATE head SET revision = ?", [revision.cast_signed()])?;
            write(&transaction, revision.cast_signed(), &rows, &entries)?;
            Ok(transaction.commit()?)
        })
        .await
    }

    /// Wipes the store, so that a command which was waiting to write fails instead of having its change lost.
    pub(crate) async fn finish_export(&self) -> Result<(), StoreError> {
        let wipe = "DROP TABLE head; DROP TABLE records; DROP TABLE changes; DROP TABLE presence; COMMIT;
                    PRAGMA wal_checkpoint(TRUNCATE)";
        self.with(|connection| Ok(connection.execute_batch(wipe)?)).await
    }

    /// Runs `work` on a thread that may block.
    async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Connection) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, StoreError> {
        let outcome = self.run(Box::new(|connection| Ok(Box::new(work(connection)?)))).await?;
        Ok(*outcome.downcast().expect("`work` returns this type"))
    }

    async fn run(&self, job: Job) -> Result<Box<dyn Any + Send>, StoreError> {
        let connection = self.0.clone();
        blocking(move || job(&mut connection.lock())).await
    }
}

#[async_trait]
impl Store for SqliteStore {
    async fn changes_since(&self, revision: u64) -> Result<(u64, Vec<Row>), StoreError> {
        self.with(move |connection| rows_since(&*connection.transaction()?, revision, Some(Row::PADS))).await
    }

    async fn load(&self) -> Result<State, StoreError> {
        self.with(|connection| {
            let mut loader = StateLoader::default();
            let revision = visit_rows(&*connection.transaction()?, 0, Some(Row::PADS), |row| Ok(loader.push(row)?))?;
            Ok(loader.finish(revision)?)
        })
        .await
    }

    async fn all_rows(&self) -> Result<(u64, Vec<Row>), StoreError> {
        self.with(move |connection| rows_since(&*connection.transaction()?, 0, None)).await
    }

    async fn rows_at(&self, keys: Vec<String>) -> Result<Vec<Row>, StoreError> {
        self.with(move |connection| {
            let transaction = connection.transaction()?;
            let mut select = transaction.prepare_cached("SELECT key, value FROM records WHERE key = ?")?;
            let each = keys.iter().filter_map(|key| select.query_row([key], read_row).optional().transpose());
            Ok(each.collect::<Result<_, _>>()?)
        })
        .await
    }

    async fn commit(&self, commit: &Commit) -> Result<bool, StoreError> {
        let (revision, at, rows) = (commit.state.revision().cast_signed(), commit.at.unix_nanos(), commit.rows.clone());
        let entry = |line: &String| StoredEntry { revision, at, line: line.clone().into() };
        let (entries, erases_secrets): (Vec<_>, _) =
            (commit.entries.iter().map(entry).collect(), commit.erases_secrets);
        self.with(move |connection| {
            connection.pragma_update(None, "synchronous", "FULL")?;
            let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            if transaction.execute("UPDATE head SET revision = ?1 WHERE revision = ?1 - 1", [revision])? == 0 {
                return Ok(false);
            }
            write(&transaction, revision, &rows, &entries)?;
            let purge = "DELETE FROM records WHERE revision = ? AND value IS NULL";
            transaction.prepare_cached(purge)?.execute([revision - TOMBSTONE_REVISIONS.cast_signed()])?;
            transaction.commit()?;
            // The old pages are still in the database or its log. The change stands even if this cannot be done now.
            if erases_secrets && let Err(error) = connection.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)") {
                tracing::warn!("cannot erase old secrets from the database's log yet: {error}");
            }
            Ok(true)
        })
        .await
    }

    async fn entries_after(&self, id: i64) -> Result<Vec<(i64, StoredEntry)>, StoreError> {
        self.with(move |connection| entries_after(connection, id, ENTRIES_AT_ONCE)).await
    }

    async fn presence(&self) -> Result<Vec<(SessionId, Presence)>, StoreError> {
        self.with(|connection| {
            let mut select = connection.prepare_cached("SELECT session, value FROM presence")?;
            let rows = select.query_map([], |row| Ok((row.get::<_, i64>(0)?, row.get::<_, Vec<u8>>(1)?)))?;
            let decode = |row: rusqlite::Result<(i64, Vec<u8>)>| {
                let (session, value) = row?;
                Ok((session.cast_unsigned(), codec::decode_presence(&value)?))
            };
            rows.map(decode).collect()
        })
        .await
    }

    async fn put_presence(&self, entries: Vec<(SessionId, Option<Presence>)>) -> Result<(), StoreError> {
        self.with(move |connection| {
            connection.pragma_update(None, "synchronous", "NORMAL")?;
            let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            for (session, presence) in entries {
                let session = session.cast_signed();
                match presence {
                    Some(presence) => transaction.execute(
                        "INSERT OR REPLACE INTO presence VALUES (?, ?)",
                        params![session, *codec::encode_presence(&presence)],
                    ),
                    None => transaction.execute("DELETE FROM presence WHERE session = ?", [session]),
                }?;
            }
            Ok(transaction.commit()?)
        })
        .await
    }
}

fn write(transaction: &Connection, revision: i64, rows: &[Row], entries: &[StoredEntry]) -> Result<(), StoreError> {
    let mut put = transaction.prepare_cached("INSERT OR REPLACE INTO records VALUES (?, ?, ?)")?;
    rows.iter().try_for_each(|Row { key, value }| put.execute(params![key, revision, value.as_deref()]).map(drop))?;
    let mut append = transaction.prepare_cached("INSERT INTO changes VALUES (NULL, ?, ?, ?)")?;
    Ok(entries.iter().try_for_each(|one| append.execute(params![one.revision, one.at, &one.line[..]]).map(drop))?)
}

fn entries_after(connection: &Connection, id: i64, limit: i64) -> Result<Vec<(i64, StoredEntry)>, StoreError> {
    let mut select =
        connection.prepare_cached("SELECT id, revision, at, change FROM changes WHERE id > ? ORDER BY id LIMIT ?")?;
    let entry = |row: &rusqlite::Row<'_>| {
        Ok((
            row.get(0)?,
            StoredEntry { revision: row.get(1)?, at: row.get(2)?, line: row.get::<_, Vec<u8>>(3)?.into() },
        ))
    };
    Ok(select.query_map([id, limit], entry)?.collect::<Result<_, _>>()?)
}

/// The present revision, and the rows that changed after `revision`, apart from those whose keys begin with `except`.
fn rows_since(transaction: &Connection, revision: u64, except: Option<&str>) -> Result<(u64, Vec<Row>), StoreError> {
    let mut rows = Vec::new();
    let head = visit_rows(transaction, revision, except, |row| {
        rows.push(row);
        Ok(())
    })?;
    Ok((head, rows))
}

/// The same, but it hands over each row as it is read.
fn visit_rows(
    transaction: &Connection,
    revision: u64,
    except: Option<&str>,
    mut visit: impl FnMut(Row) -> Result<(), StoreError>,
) -> Result<u64, StoreError> {
    let head: i64 = transaction.prepare_cached("SELECT revision FROM head")?.query_row([], |row| row.get(0))?;
    let mut select =
        transaction.prepare_cached("SELECT key, value FROM records WHERE revision > ? AND instr(key, ?) IS NOT 1")?;
    select.query_map(params![revision.cast_signed(), except], read_row)?.try_for_each(|row| visit(row?))?;
    Ok(head.cast_unsigned())
}

fn read_row(row: &rusqlite::Row<'_>) -> rusqlite::Result<Row> {
    Ok(Row { key: row.get(0)?, value: row.get::<_, Option<Vec<u8>>>(1)?.map(Into::into) })
}
