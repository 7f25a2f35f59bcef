//! Making a backup of a running authority, and restoring one.

use std::collections::BTreeMap;
use std::path::{Component, Path};
use std::sync::Arc;
use std::{fs, io};

use bytes::Bytes;
use sealbus_authority::{Backup, Draft, Pads, PolicyError, Row, State, revision_after_restore};
use sealbus_crypto::SystemEntropy;
use sealbus_crypto::backup::{BackupKey, BackupSealingKey, SealedBackup};
use sealbus_model::Time;
use sealbus_net::{files, system_time};
use sealbus_node::{Home, HomeError};
use sealbus_proto::link::Lease;
use sealbus_proto::wire::stored::{Stored, StoredError};

use super::handle::{APPROVAL_KEY, Authority, Committed, DATABASE};
use crate::ServerError;
use crate::store::{SqliteStore, Store, StoreContents, StoreError};

/// The database's name until a restore has finished, so that an interrupted one leaves nothing that could be served.
const PENDING_DATABASE: &str = "restoring.db";

impl Authority {
    /// Makes a backup, encrypted to `new`, or else to the same key as the last one. Also returns when it was made.
    pub async fn back_up(&self, new: Option<&BackupSealingKey>) -> Result<(SealedBackup, Time), ServerError> {
        if matches!(self.home.identity(), Err(HomeError::NotJoined(_))) {
            return Err(ServerError::NotFirstHome(self.home.path().to_owned()));
        }
        let (made_at, (revision, rows)) = (system_time(), self.store.all_rows().await?);
        let state = State::load(revision, &rows).map_err(StoreError::from)?;
        state.require_recovered()?;
        let lock = new.or(state.backup_sealing_key()).ok_or(PolicyError::NoBackupKey)?;
        let (mut log, mut entries) = (self.audit_log(&state), Vec::new());
        while let Some(entry) = log.next().await? {
            entries.push(entry);
        }
        let rows = rows.into_iter().filter_map(|Row { key, value }| Some((key, value?.to_vec().into()))).collect();
        Ok((Backup { made_at, revision, rows, entries, files: self.backed_up_files(&state)? }.seal(lock), made_at))
    }

    /// Restores a backup into a home that has no database, and no other node's keys. Files that are still there are
    /// kept. The outcome is when the backup was made.
    pub async fn restore(home: &Home, sealed: &SealedBackup, key: BackupKey) -> Result<Committed<Time>, ServerError> {
        let backup = Backup::open(sealed, &key).ok_or(ServerError::OtherBackupKey)?.map_err(StoreError::from)?;
        let Backup { made_at, revision, rows, entries, files } = backup;
        let rows: Vec<Row> =
            rows.into_iter().map(|(key, value)| Row { key, value: Some(value.to_vec().into()) }).collect();
        let now = system_time();
        let before = State::load(revision_after_restore(revision, now), &rows).map_err(StoreError::from)?;
        let _lock = home.lock("identity")?;
        let is_anothers = match home.identity() {
            Err(HomeError::NotJoined(_)) => false,
            identity => !identity.is_ok_and(|own| before.node(own.id).is_some_and(|node| node.is_admin())),
        };
        if Self::is_in(home) || is_anothers {
            return Err(ServerError::Occupied(home.path().to_owned()));
        }
        let (pads, commit) = {
            let mut entropy = SystemEntropy;
            let mut draft = Draft::new(&before, now, &mut entropy);
            before.admin().into_iter().for_each(|admin| draft.set_operator(admin.id.into()));
            for Row { key, value } in &rows {
                if let Some((id, value)) =
                    key.strip_prefix(Row::PADS).and_then(|id| id.parse().ok()).zip(value.as_ref())
                {
                    draft.load_pads(id, Pads::from_stored(value).map_err(StoreError::from)?);
                }
            }
            (draft.restore((revision, made_at), key), draft.finish().expect("a restore is recorded"))
        };
        for (name, content) in &files {
            if !Path::new(name).components().all(|part| matches!(part, Component::Normal(_))) {
                return Err(StoreError::from(StoredError::Damaged).into());
            }
            home.with_file(name, |path| if path.exists() { Ok(()) } else { files::replace(path, content) })?;
        }
        for (home, pad) in [home.clone(), Self::relay_home(home)].iter().zip(&pads) {
            home.save_identity(&home.identity()?, pad)?;
        }
        // The built-in relay needs a lease in order to start, and is given none during the recovery.
        let relay_home = Self::relay_home(home);
        if let Some(snapshot) =
            before.snapshot(relay_home.identity()?.id, made_at).filter(|_| !matches!(relay_home.lease(), Ok(Some(_))))
        {
            relay_home.save_lease(&Lease {
                snapshot: snapshot.without_rights().into(),
                clock_offset: 0,
                booted_at: None,
                is_behind: false,
            })?;
        }
        // SQLite would otherwise apply the write-ahead log of a lost database to this one.
        for name in
            [PENDING_DATABASE, DATABASE].iter().flat_map(|name| ["", "-wal", "-shm"].map(|end| format!("{name}{end}")))
        {
            home.with_file(&name, |path| if path.exists() { fs::remove_file(path) } else { Ok(()) })?;
        }
        home.with_file(PENDING_DATABASE, |path| files::private().create_new(true).open(path))?;
        let store = SqliteStore::open(&home.path().join(PENDING_DATABASE))?;
        store.import(StoreContents { revision: before.revision(), rows, entries }).await?;
        store.commit(&commit).await?;
        // Closing the database merges its write-ahead log into the file.
        drop(store);
        home.with_file(PENDING_DATABASE, |path| files::rename(path, &path.with_file_name(DATABASE)))?;
        Ok(Committed { outcome: made_at, before: Arc::new(before), after: Arc::new(commit.state) })
    }

    /// The files that a backup holds beside the database, by their paths within the home.
    fn backed_up_files(&self, state: &State) -> Result<BTreeMap<String, Bytes>, HomeError> {
        let uplinks = state.partners().filter(|one| one.is_uplink).map(|one| Self::uplink_home(&self.home, one.link));
        let homes = [self.home.clone(), Self::relay_home(&self.home)].into_iter().chain(uplinks);
        let paths = homes.flat_map(|home| Home::IDENTITY_FILES.map(|name| home.path().join(name)));
        let mut found = BTreeMap::new();
        for path in paths.chain([self.home.path().join(APPROVAL_KEY)]) {
            let name = path.strip_prefix(self.home.path()).expect("it is in the home").to_string_lossy().into_owned();
            match fs::read(&path) {
                Ok(content) => _ = found.insert(name, content.into()),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(source) => return Err(HomeError::Io { path, source }),
            }
        }
        Ok(found)
    }
}
