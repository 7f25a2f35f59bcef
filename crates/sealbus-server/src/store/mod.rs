//! The authority's storage: an SQLite file in its home, or a PostgreSQL database that several servers share.

mod backend;
mod connection;
mod error;
mod libpq;
mod location;
mod notifications;
mod postgres;
mod roster;
mod sqlite;
mod tls;

pub(crate) use backend::{MAX_COMMIT_ATTEMPTS, Store, StoreContents, TOMBSTONE_REVISIONS};
pub use error::StoreError;
pub(crate) use location::StoreLocation;
pub use location::{STORE_KEY, StoreUrl};
pub(crate) use postgres::{HEARTBEAT_TIMEOUT, PostgresStore};
pub(crate) use roster::{LiveServer, Roster};
pub(crate) use sqlite::SqliteStore;
