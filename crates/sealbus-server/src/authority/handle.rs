//! The handle through which commands and servers read and change a domain, and the layout of an authority's home.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::BoxFuture;
use sealbus_authority::{Draft, NewDomain, Pads, State};
use sealbus_crypto::SystemEntropy;
use sealbus_crypto::module::{ApprovalKey, Approver};
use sealbus_model::NodeId;
use sealbus_net::files::{self, Lock};
use sealbus_net::system_time;
use sealbus_node::{Home, HomeError};
use sealbus_proto::wire::snapshot::{HeadRank, PolicyHead};
use sealbus_proto::wire::stored::{Stored, StoredError};
use tokio::sync::{Mutex, watch};

use super::operator;
use super::own_presence::OwnPresence;
use super::requests::nudge;
use super::rollback;
use crate::ServerError;
use crate::store::{
    MAX_COMMIT_ATTEMPTS, PostgresStore, STORE_KEY, SqliteStore, Store, StoreError, StoreLocation, StoreUrl,
    TOMBSTONE_REVISIONS,
};

/// The file that holds the key which approves modules. The server never reads it, so it can be moved elsewhere.
pub const APPROVAL_KEY: &str = "approval.key";
/// The SQLite file in an authority's home.
pub(super) const DATABASE: &str = "authority.db";
/// The lock that a running server holds in its home.
const SERVE_LOCK: &str = "serve";

/// A handle on a domain's store, with a cached copy of its state. Several processes may each have one.
pub struct Authority {
    pub(super) home: Home,
    pub(super) store: Arc<dyn Store>,
    /// The same store, if it is PostgreSQL, which several servers can share.
    pub(super) shared: Option<Arc<PostgresStore>>,
    state: Mutex<Arc<State>>,
    /// The same state, for the server's loop to wait on.
    pub(super) latest: watch::Sender<Arc<State>>,
    /// The presence of this process's own sessions, once it serves.
    pub(super) own_presence: OnceLock<OwnPresence>,
    /// Whether another process has made a change since the server's loop last looked.
    pub(super) has_caught_up: AtomicBool,
    /// When the PostgreSQL server started from which `state` was loaded.
    store_started_at: AtomicI64,
    /// Whether the store has gone back since the server's loop last looked.
    pub(super) has_gone_back: AtomicBool,
}

/// A change that is in the store: what its closure returned, and the state on each side of it.
#[derive(Debug)]
pub struct Committed<T> {
    pub outcome: T,
    pub before: Arc<State>,
    pub after: Arc<State>,
}

impl Authority {
    /// Makes a new domain in a home that holds no keys. Without an `approver`, it makes an approval key there too.
    pub async fn create(home: &Home, new_domain: NewDomain, approver: Option<Approver>) -> Result<Self, ServerError> {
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
        let (local_nodes, commit) = {
            let mut entropy = SystemEntropy;
            let mut draft = Draft::create_domain(new_domain, approver, system_time(), &mut entropy);
            let local_nodes = draft.enrol_built_in_nodes();
            draft.set_operator(local_nodes[0].0.id.into());
            (local_nodes, draft.finish().expect("a new domain has rows"))
        };
        home.with_file(DATABASE, |path| files::private().create_new(true).open(path))?;
        let store = SqliteStore::open(&home.path().join(DATABASE))?;
        store.commit(&commit).await?;
        for (home, (identity, pad)) in [home.clone(), Self::relay_home(home)].iter().zip(&local_nodes) {
            home.save_identity(identity, pad)?;
        }
        Ok(Self::new(home, Arc::new(store), None, commit.state.into()))
    }

    /// Opens the authority in `home`, and loads its state. No server need be running.
    pub async fn open(home: &Home) -> Result<Self, ServerError> {
        if !Self::is_in(home) {
            return Err(ServerError::NotAnAuthority(home.path().to_owned()));
        }
        let shared = home.read::<StoreLocation>(STORE_KEY)?.map(|location| Arc::new(PostgresStore::new(&location)));
        let store: Arc<dyn Store> = match &shared {
            Some(shared) => shared.check().await.map(|()| shared.clone())?,
            None => Arc::new(SqliteStore::open(&home.path().join(DATABASE))?),
        };
        let state = rollback::load(&*store, home, shared.is_some(), None).await?;
        Ok(Self::new(home, store, shared, state))
    }

    fn new(home: &Home, store: Arc<dyn Store>, shared: Option<Arc<PostgresStore>>, state: Arc<State>) -> Self {
        Self {
            home: home.clone(),
            store,
            store_started_at: shared.as_ref().map_or(0, |shared| shared.started_at()).into(),
            shared,
            latest: watch::Sender::new(state.clone()),
            state: Mutex::new(state),
            own_presence: OnceLock::new(),
            has_caught_up: false.into(),
            has_gone_back: false.into(),
        }
    }

    /// The home in which this handle was opened.
    pub fn home(&self) -> &Home {
        &self.home
    }

    /// Whether `home` is an authority's.
    pub fn is_in(home: &Home) -> bool {
        [DATABASE, STORE_KEY].iter().any(|name| home.path().join(name).exists())
    }

    /// The home of the built-in relay, inside the authority's. That relay is a node like any other.
    pub fn relay_home(home: &Home) -> Home {
        Home::new(home.path().join("relay"))
    }

    /// The home with which this authority dials a partner, in whose domain it is a node like any other.
    pub fn uplink_home(home: &Home, link: NodeId) -> Home {
        Home::new(home.path().join("uplinks").join(link.to_string()))
    }

    /// The domain as the database has it now.
    pub async fn state(&self) -> Result<Arc<State>, StoreError> {
        let mut state = self.state.lock().await;
        self.catch_up(&mut state).await?;
        Ok(state.clone())
    }

    /// Makes one change, in one transaction. `decide` runs again if another process commits first, and an error from it
    /// leaves the domain as it was.
    pub async fn change<T: Send, E: Send>(
        &self,
        decide: impl Fn(&mut Draft<'_>) -> Result<T, E> + Sync,
    ) -> Result<Result<Committed<T>, E>, StoreError> {
        self.change_with_pads(&[], decide).await
    }

    /// The same, for steps that change the links of these nodes, and so need their pads.
    pub async fn change_with_pads<T: Send, E: Send>(
        &self,
        nodes: &[NodeId],
        decide: impl Fn(&mut Draft<'_>) -> Result<T, E> + Sync,
    ) -> Result<Result<Committed<T>, E>, StoreError> {
        let mut outcome = None;
        let [before, after] = self.transact(nodes, &mut |draft| outcome.insert(decide(draft)).is_ok()).await?;
        Ok(outcome.expect("a transaction decides at least once").map(|outcome| Committed { outcome, before, after }))
    }

    /// Makes a change that policy cannot refuse, as [`Self::change`] does.
    pub async fn change_infallible(&self, decide: impl Fn(&mut Draft<'_>) + Sync) -> Result<Committed<()>, StoreError> {
        let mut accept = |draft: &mut Draft<'_>| {
            decide(draft);
            true
        };
        let [before, after] = self.transact(&[], &mut accept).await?;
        Ok(Committed { outcome: (), before, after })
    }

    /// Where the PostgreSQL database is, or `None` while the domain is in the home's own SQLite file.
    pub fn store_url(&self) -> Option<&StoreUrl> {
        self.shared.as_ref().map(|shared| &shared.url)
    }

    /// The addresses of the servers that are running.
    pub async fn running_servers(&self) -> Result<Vec<String>, ServerError> {
        Ok(match &self.shared {
            Some(shared) => shared.servers().await?.into_iter().map(|entry| entry.address).collect(),
            None if !self.is_serving_here()? => Vec::new(),
            None => vec![self.latest.borrow().settings().address().to_owned()],
        })
    }

    /// Whether a server is running in this home.
    pub(super) fn is_serving_here(&self) -> Result<bool, ServerError> {
        Ok(self.home.try_lock(SERVE_LOCK)?.is_none())
    }

    /// Whether any server is running.
    pub async fn is_serving(&self) -> Result<bool, ServerError> {
        Ok(self.own_presence.get().is_some() || !self.running_servers().await?.is_empty())
    }

    /// Commits the draft that `decide` fills in, unless it returns false. Returns the state before and after.
    ///
    /// It is boxed and not generic, so that it is compiled once for all the kinds of change.
    fn transact<'a>(
        &'a self,
        with_pads: &'a [NodeId],
        decide: &'a mut (dyn FnMut(&mut Draft<'_>) -> bool + Send),
    ) -> BoxFuture<'a, Result<[Arc<State>; 2], StoreError>> {
        Box::pin(async move {
            let mut state = self.state.lock().await;
            for attempt in 0..MAX_COMMIT_ATTEMPTS {
                self.catch_up(&mut state).await?;
                let before = state.clone();
                let pads = self.pads(&before, with_pads).await?;
                let operator = operator::current(&before, self.own_presence.get().is_some())?;
                let commit = {
                    let mut entropy = SystemEntropy;
                    let mut draft = Draft::new(&before, system_time(), &mut entropy);
                    operator.into_iter().for_each(|node| draft.set_operator(node));
                    pads.into_iter().for_each(|(id, pads)| draft.load_pads(id, pads));
                    if decide(&mut draft) { draft.finish() } else { None }
                };
                match commit {
                    Some(commit) if self.store.commit(&commit).await? => {
                        *state = commit.state.into();
                        self.latest.send_replace(state.clone());
                        if self.own_presence.get().is_none() {
                            nudge(&self.home).await;
                        }
                    }
                    Some(_) => {
                        tokio::time::sleep(Duration::from_millis(u64::from(attempt % 10))).await;
                        continue;
                    }
                    None => {}
                }
                self.keep_head(PolicyHead::rank_of(before.head()), &state).await;
                return Ok([before, state.clone()]);
            }
            Err(StoreError::Contended)
        })
    }

    /// The pads of those of these nodes that exist. They may be later than `state`, whose commit then fails.
    pub(super) async fn pads(&self, state: &State, nodes: &[NodeId]) -> Result<Vec<(NodeId, Pads)>, StoreError> {
        let (mut all, mut stored) = (Vec::new(), BTreeMap::new());
        for id in nodes.iter().filter(|id| state.node(**id).is_some()) {
            match state.unsplit_pads(*id) {
                Some(pads) => all.push((*id, pads.clone())),
                None => _ = stored.insert(Pads::key(*id), *id),
            }
        }
        if !stored.is_empty() {
            for row in self.store.rows_at(stored.keys().cloned().collect()).await? {
                let (id, value) = stored.remove(&row.key).zip(row.value).ok_or(StoredError::Damaged)?;
                all.push((id, Pads::from_stored(&value)?));
            }
        }
        if stored.is_empty() { Ok(all) } else { Err(StoredError::Damaged.into()) }
    }

    async fn catch_up(&self, state: &mut Arc<State>) -> Result<(), StoreError> {
        let (revision, rows) = self.store.changes_since(state.revision()).await?;
        // Another server may have as many revisions as the last one, and different ones.
        let started_at = self.shared.as_ref().map_or(0, |shared| shared.started_at());
        let rank = PolicyHead::rank_of(state.head());
        let is_near = (state.revision()..state.revision() + TOMBSTONE_REVISIONS).contains(&revision);
        if !is_near || started_at != self.store_started_at.load(Relaxed) {
            let loaded = rollback::load(&*self.store, &self.home, self.shared.is_some(), state.head().clone()).await?;
            let has_lost = revision < state.revision() || state.head().iter().any(|head| loaded.lacks(head));
            self.has_gone_back.fetch_or(has_lost, Relaxed);
            *state = loaded;
            self.store_started_at.store(started_at, Relaxed);
        } else if revision > state.revision() {
            Arc::make_mut(state).apply(revision, &rows)?;
        } else {
            return Ok(());
        }
        // The loop is told before the next wait, in which the caller may be cancelled.
        self.has_caught_up.store(true, Relaxed);
        self.latest.send_replace(state.clone());
        self.keep_head(rank, state).await;
        Ok(())
    }

    async fn keep_head(&self, before: HeadRank, state: &Arc<State>) {
        if self.shared.is_some() && PolicyHead::rank_of(state.head()) != before {
            rollback::keep_head(&self.home, state, None).await;
        }
    }
}

/// Takes the lock of a running server, or returns `None` if a server has it.
///
/// It tries for a while, because commands take the lock for an instant to see whether a server is running.
pub(super) async fn take_lock(home: &Home) -> Result<Option<Lock>, ServerError> {
    for _ in 0..20 {
        if let Some(lock) = home.try_lock(SERVE_LOCK)? {
            return Ok(Some(lock));
        }
        tokio::time::sleep(Duration::from_millis(13)).await;
    }
    Ok(None)
}
