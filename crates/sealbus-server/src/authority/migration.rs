//! Moving a domain from its SQLite file to PostgreSQL.

use sealbus_crypto::{Secret, SystemEntropy};
use sealbus_node::Home;
use sealbus_proto::wire::stored::StoredError;
use sealbus_relay::ServiceError;

use super::handle::{Authority, DATABASE, take_lock};
use crate::ServerError;
use crate::store::{PostgresStore, STORE_KEY, SqliteStore, Store, StoreError, StoreLocation, StoreUrl};

/// The file with the key of a move that has not finished, so that running it again can replace what it left in the
/// database.
const PENDING_KEY: &str = "store.pending";

impl Authority {
    /// Makes `url` the home's store, and returns whether the domain had to be moved there. It can be run again if it is
    /// interrupted. The SQLite file is wiped only once the copy has been read back.
    pub async fn use_store(home: &Home, url: StoreUrl, allows_plaintext: bool) -> Result<bool, ServerError> {
        let known = home.read::<StoreLocation>(STORE_KEY)?;
        let earlier = known.as_ref().map(|known| &known.url);
        let url = earlier.into_iter().fold(url, StoreUrl::in_place_of);
        if url.newly_exposes_password(earlier) && !allows_plaintext {
            return Err(StoreError::Plaintext(url.to_string()).into());
        }
        if let Some(known) = known {
            let location = StoreLocation { url, key: known.key };
            PostgresStore::new(&location).check().await?;
            home.write(STORE_KEY, &location)?;
            return remove_leftovers(home).map(|()| false);
        }
        if !Self::is_in(home) {
            return Err(ServerError::NoStoreKey(home.path().to_owned()));
        }
        let _lock = take_lock(home).await?.ok_or_else(|| ServiceError::AlreadyRunning(home.path().to_owned()))?;
        let pending = home.read::<StoreLocation>(PENDING_KEY)?.map(|earlier| earlier.key);
        let location = StoreLocation { url, key: pending.unwrap_or_else(|| Secret::generate(&mut SystemEntropy)) };
        home.write(PENDING_KEY, &location)?;
        let (old, new) = (SqliteStore::open(&home.path().join(DATABASE))?, PostgresStore::new(&location));
        let mut contents = old.begin_export().await?;
        new.import(&contents).await?;
        let (revision, mut copied) = new.all_rows().await?;
        for rows in [&mut contents.rows, &mut copied] {
            rows.sort_by(|one, other| one.key.cmp(&other.key));
        }
        if revision != contents.revision || copied != contents.rows {
            return Err(StoreError::from(StoredError::Damaged).into());
        }
        home.write(STORE_KEY, &location)?;
        old.finish_export().await?;
        drop(old);
        remove_leftovers(home).map(|()| true)
    }
}

fn remove_leftovers(home: &Home) -> Result<(), ServerError> {
    // Only a move that began in this home has made the file redundant.
    if home.path().join(PENDING_KEY).exists() {
        for name in [DATABASE, &format!("{DATABASE}-wal"), &format!("{DATABASE}-shm"), PENDING_KEY] {
            home.with_file(name, |path| if path.exists() { std::fs::remove_file(path) } else { Ok(()) })?;
        }
    }
    Ok(())
}
