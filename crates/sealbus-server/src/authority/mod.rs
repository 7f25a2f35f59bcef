//! The authority: its database, which any command in its home may change, and the server that tells nodes of changes.

mod effect;
mod link;
mod serve;
mod store;
mod switch;
mod uplink;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

pub use effect::{Effect, Straggler};
use sealbus_crypto::SystemEntropy;
use sealbus_crypto::module::{ApprovalKey, Approver};
use sealbus_net::{Home, HomeError, files, system_time};
use sealbus_proto::authority::{Draft, Founding, Presence, State};
pub use serve::{ServeOptions, Server};
pub use store::StoreError;
use store::{SqliteStore, Store};
use tokio::sync::Mutex;

use crate::ServerError;

/// A file of its own, which the server never reads, so that it can be moved elsewhere.
pub const APPROVAL_KEY: &str = "approval.key";
const DATABASE: &str = "authority.db";
/// How often a change is decided afresh when another process has committed first.
const MAX_ATTEMPTS: u32 = 200;

pub struct Authority {
    home: Home,
    store: Box<dyn Store>,
    state: Mutex<Arc<State>>,
}

/// A change that is in the database.
#[derive(Debug)]
pub struct Committed<T> {
    pub outcome: T,
    pub before: Arc<State>,
    pub after: Arc<State>,
}

impl Authority {
    /// Makes a new domain in a home that holds no keys. Without an `approver`, it makes an approval key there too.
    pub async fn found(home: &Home, founding: Founding, approver: Option<Approver>) -> Result<Self, ServerError> {
        let _lock = home.lock("identity")?;
        if Self::is_in(home) || !matches!(home.identity(), Err(HomeError::NotJoined(_))) {
            return Err(ServerError::Occupied(home.path().to_owned()));
        }
        let approver = match approver {
            Some(approver) => approver,
            None => {
                let key = home.read(APPROVAL_KEY)?.unwrap_or_else(|| ApprovalKey::generate(&mut SystemEntropy));
                home.write(APPROVAL_KEY, &key).map(|()| key.approver())?
            }
        };
        let (residents, commit) = {
            let mut entropy = SystemEntropy;
            let mut draft = Draft::found(founding, approver, system_time(), &mut entropy);
            (draft.enrol_residents(), draft.finish().expect("a new domain has rows"))
        };
        home.with_file(DATABASE, |path| files::private().create_new(true).open(path))?;
        let store = SqliteStore::open(&home.path().join(DATABASE))?;
        store.commit(&commit).await?;
        for (home, (identity, pad)) in [home.clone(), Self::relay_home(home)].iter().zip(&residents) {
            home.save_identity(identity, pad)?;
        }
        Ok(Self { home: home.clone(), store: Box::new(store), state: Mutex::new(commit.state.into()) })
    }

    pub async fn open(home: &Home) -> Result<Self, ServerError> {
        if !Self::is_in(home) {
            return Err(ServerError::NotAnAuthority(home.path().to_owned()));
        }
        let store = SqliteStore::open(&home.path().join(DATABASE))?;
        let (revision, rows) = store.changes_since(0).await?;
        let state = State::load(revision, &rows).map_err(StoreError::from)?;
        Ok(Self { home: home.clone(), store: Box::new(store), state: Mutex::new(state.into()) })
    }

    pub fn is_in(home: &Home) -> bool {
        home.path().join(DATABASE).exists()
    }

    /// The built-in relay is a node like any other, with a home of its own inside the authority's.
    pub fn relay_home(home: &Home) -> Home {
        Home::new(home.path().join("relay"))
    }

    /// The domain as the database has it now.
    pub async fn state(&self) -> Result<Arc<State>, StoreError> {
        let mut state = self.state.lock().await;
        self.catch_up(&mut state).await?;
        Ok(state.clone())
    }

    /// Makes one change, in one transaction. `decide` runs again if another process commits first.
    pub async fn change<T, E>(
        &self,
        decide: impl Fn(&mut Draft<'_>) -> Result<T, E>,
    ) -> Result<Result<Committed<T>, E>, StoreError> {
        let mut state = self.state.lock().await;
        for attempt in 0..MAX_ATTEMPTS {
            self.catch_up(&mut state).await?;
            let before = state.clone();
            let (outcome, commit) = {
                let mut entropy = SystemEntropy;
                let mut draft = Draft::new(&before, system_time(), &mut entropy);
                match decide(&mut draft) {
                    Ok(outcome) => (outcome, draft.finish()),
                    Err(refusal) => return Ok(Err(refusal)),
                }
            };
            match commit {
                Some(commit) if self.store.commit(&commit).await? => *state = commit.state.into(),
                Some(_) => {
                    tokio::time::sleep(Duration::from_millis(u64::from(attempt % 10))).await;
                    continue;
                }
                None => {}
            }
            return Ok(Ok(Committed { outcome, before, after: state.clone() }));
        }
        Err(StoreError::Contended)
    }

    /// A change that cannot be refused.
    pub async fn always(&self, decide: impl Fn(&mut Draft<'_>)) -> Result<Committed<()>, StoreError> {
        let decide = |draft: &mut Draft<'_>| {
            decide(draft);
            Ok::<(), Infallible>(())
        };
        let Ok(committed) = self.change(decide).await?;
        Ok(committed)
    }

    /// Whether `serve` is running in this home.
    pub fn is_serving(&self) -> Result<bool, HomeError> {
        self.home.try_lock(serve::LOCK).map(|lock| lock.is_none())
    }

    /// The processes that are connected, and those that were publishing when they were last heard from.
    pub async fn presence(&self) -> Result<Vec<Presence>, ServerError> {
        let is_serving = self.is_serving()?;
        let stored = self.store.presence().await?.into_iter();
        let all: Vec<Presence> =
            stored.map(|(_, one)| Presence { is_connected: one.is_connected && is_serving, ..one }).collect();
        let state = self.state().await?;
        Ok(all.iter().filter(|one| one.is_connected || effect::may_be_cut_off(one, &all, &state)).cloned().collect())
    }

    async fn catch_up(&self, state: &mut Arc<State>) -> Result<(), StoreError> {
        let (revision, rows) = self.store.changes_since(state.revision()).await?;
        if revision != state.revision() {
            Arc::make_mut(state).apply(revision, &rows)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use sealbus_model::StreamName;
    use sealbus_proto::authority::StreamOptions;

    use super::*;

    async fn founded(folder: &tempfile::TempDir) -> (Home, Authority) {
        let home = Home::new(folder.path());
        let founding = Founding { domain: "acme".parse().unwrap(), listen: "127.0.0.1:1".into(), advertise: None };
        let authority = Authority::found(&home, founding, None).await.unwrap();
        (home, authority)
    }

    #[tokio::test]
    async fn processes_that_share_a_store_lose_none_of_each_others_changes() {
        let folder = tempfile::tempdir().unwrap();
        let (home, first) = founded(&folder).await;
        let second = Authority::open(&home).await.unwrap();
        let add_ten = async |authority: &Authority, prefix: &str| {
            for number in 0..10 {
                let name: StreamName = format!("{prefix}{number}@acme").parse().unwrap();
                authority.change(|draft| draft.add_stream(&name, &StreamOptions::default())).await.unwrap().unwrap();
            }
        };
        tokio::join!(add_ten(&first, "a"), add_ten(&second, "b"));
        let state = Authority::open(&home).await.unwrap().state().await.unwrap();
        assert_eq!((state.streams().count(), state.revision()), (20, 21));
        let database = rusqlite::Connection::open(folder.path().join(DATABASE)).unwrap();
        let audited: i64 =
            database.query_row("SELECT count(DISTINCT revision) FROM changes", [], |row| row.get(0)).unwrap();
        assert_eq!(audited, 21);
    }

    #[tokio::test]
    async fn a_database_from_a_later_release_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let (home, _) = founded(&folder).await;
        rusqlite::Connection::open(folder.path().join(DATABASE))
            .unwrap()
            .pragma_update(None, "user_version", 2)
            .unwrap();
        let error = Authority::open(&home).await.err().unwrap();
        assert!(error.to_string().contains("later release"), "{error}");
    }
}
