//! One process's management link. It keeps the node's snapshot fresh, saves it, and reports when it is in effect.

mod keys;
mod link;
mod meters;
mod pad;
mod state;

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_core::future::BoxFuture;
use meters::Meters;
use parking_lot::Mutex;
use sealbus_crypto::SystemEntropy;
use sealbus_crypto::module::Library;
use sealbus_model::StreamId;
use sealbus_net::{Backoff, Clock, OwnedTask, blocking, noise, steady_time};
use sealbus_proto::broker::Enclave;
use sealbus_proto::link::ReprieveStep;
use sealbus_proto::wire::attest::{AttestationClaim, Platform, Provisioning};
use sealbus_proto::wire::enrol::Identity;
use sealbus_proto::wire::management::ToAuthority;
use sealbus_proto::wire::snapshot::{Expiry, Snapshot};
use sealbus_proto::wire::stored::StoredError;
use state::AgentState;
use tokio::sync::{Notify, watch};

use crate::modules::ModuleStore;
use crate::{Home, HomeError};

pub use keys::KEYS_LOST;
pub use link::IN_RECOVERY;
pub use meters::{Meter, Totals};
pub use state::Participant;

/// How long a process waits for the authority before it goes on with the snapshot that it has. A starting process that
/// has none waits five times as long.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(2);

/// The reason why an agent could not start, or could not hear from its authority.
#[derive(Debug, thiserror::Error)]
pub enum AgentError {
    #[error(transparent)]
    Home(#[from] HomeError),
    #[error("cannot reach the authority at {address}: {cause}")]
    Unreachable {
        address: String,
        #[source]
        cause: Box<dyn std::error::Error + Send + Sync>,
    },
}

/// A handle to one process's management link. Clones share the link, which ends when the last is dropped.
#[derive(Clone)]
pub struct Agent {
    state: Arc<AgentState>,
    /// How long to wait for one answer from the authority.
    timeout: Duration,
    _task: Arc<OwnedTask>,
}

impl Agent {
    /// Opens the link and waits for a first snapshot. Without the authority, the one saved in the home will do.
    pub async fn start(home: Home) -> Result<Self, AgentError> {
        Self::start_with_timeout(home, DEFAULT_TIMEOUT).await
    }

    /// Like `start`, with another limit than [`DEFAULT_TIMEOUT`] on each wait for the authority.
    pub async fn start_with_timeout(home: Home, timeout: Duration) -> Result<Self, AgentError> {
        Self::start_with(home, None, None, timeout).await
    }

    /// Checks that the node's own authority answers at this address, and then has every process in the home try it first.
    pub async fn locate(home: Home, address: &str) -> Result<(), AgentError> {
        let agent = Self::start_with(home, None, Some(address.into()), 5 * DEFAULT_TIMEOUT).await?;
        // An authority in recovery has proved who it is, though it hands out no snapshot.
        agent
            .check_link()
            .or_else(|error| if error.to_string().contains(IN_RECOVERY) { Ok(()) } else { Err(error) })?;
        Ok(agent.home().save_located_authority(address)?)
    }

    /// Like `start`, for a broker. It keeps its snapshots in its enclave, so it always needs the authority.
    pub async fn start_broker(home: Home, platform: Platform) -> Result<Self, AgentError> {
        let enclave = Enclave::new(home.identity()?, platform, &mut SystemEntropy);
        Self::start_with(home, Some(enclave), None, DEFAULT_TIMEOUT).await
    }

    fn start_with(
        home: Home,
        enclave: Option<Enclave>,
        only_address: Option<String>,
        timeout: Duration,
    ) -> BoxFuture<'static, Result<Self, AgentError>> {
        Box::pin(async move {
            let identity =
                enclave.as_ref().map_or_else(|| home.identity(), |enclave| Ok(enclave.identity().clone()))?;
            let (link_module, enclave) = (home.pad()?.module, enclave.map(Mutex::new));
            let lease = match home.lease() {
                _ if enclave.is_some() => None,
                // A lease is only a copy of what the authority holds.
                Err(error @ HomeError::Unreadable { source: StoredError::Damaged, .. }) => {
                    tracing::warn!("{error}; so this node needs its authority, which will replace its lease");
                    None
                }
                lease => lease?,
            };
            let clock = Arc::new(Clock::default());
            lease.iter().for_each(|lease| clock.restore(lease));
            let first_timeout = if lease.is_some() { timeout } else { 5 * timeout };
            let (participants, status, wake): (_, _, Arc<Notify>) = Default::default();
            let modules = ModuleStore::new(home.clone(), identity.approver, wake.clone());
            lease.iter().for_each(|lease| drop(modules.missing(&lease.snapshot)));
            let is_behind = lease.as_ref().is_some_and(|lease| lease.is_behind).into();
            let snapshot = watch::Sender::new(lease.map(|lease| lease.snapshot));
            let meters = Meters::default();
            let state = Arc::new(AgentState {
                home,
                keys: Mutex::new(identity.clone().into()),
                identity,
                only_address,
                enclave,
                clock,
                snapshot,
                participants,
                status,
                is_behind,
                modules,
                meters,
                reprieve: Mutex::default(),
                whole_snapshots: 0.into(),
                #[cfg(feature = "full")]
                journal: Mutex::default(),
                wake,
            });
            // Compiling the link's module must not count as waiting for the authority.
            if link_module.hash.is_some() {
                let state = state.clone();
                blocking(move || drop(state.modules.link_module(&link_module))).await;
            }
            let mut first_answer = state.request_refresh();
            let agent = Self { _task: OwnedTask::spawn(link::run(state.clone())).into(), state, timeout };
            // A command that always left in the middle of a slow switch would never get through it.
            let outcome = loop {
                match tokio::time::timeout(first_timeout, &mut first_answer).await {
                    Ok(Ok(())) => break Ok(()),
                    Err(_) if agent.state.status.lock().is_switching => {}
                    _ => break Err(agent.no_answer(first_timeout)),
                }
            };
            if agent.state.snapshot.borrow().is_none() {
                outcome?;
            }
            Ok(agent)
        })
    }

    pub fn home(&self) -> &Home {
        &self.state.home
    }

    /// The node's name, id and kind. Its keys may have been replaced since, so take those from `keys`.
    pub fn identity(&self) -> &Identity {
        &self.state.identity
    }

    /// The node's identity with the keys that it has now. Call this after `snapshot`, which may name new ones.
    pub fn keys(&self) -> Arc<Identity> {
        self.state.keys()
    }

    pub fn clock(&self) -> &Arc<Clock> {
        &self.state.clock
    }

    /// The snapshot that is in effect.
    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.state.snapshot.borrow().clone().expect("`start` fails without one")
    }

    /// How many snapshots have come whole. Each connection begins with one.
    pub fn whole_snapshots(&self) -> u64 {
        self.state.whole_snapshots.load(Relaxed)
    }

    /// The added modules that snapshots call for. When one arrives late, the snapshot is put into effect again.
    pub fn library(&self) -> Arc<dyn Library> {
        self.state.modules.library()
    }

    /// A receiver that changes whenever a snapshot has been put into effect.
    pub fn watch(&self) -> watch::Receiver<Option<Arc<Snapshot>>> {
        self.state.snapshot.subscribe()
    }

    /// The counters for this process's use of a stream.
    pub fn meter(&self, stream: StreamId) -> Arc<Meter> {
        self.state.meters.of(stream)
    }

    /// The counts for each stream since this process started.
    pub fn totals(&self) -> Vec<(StreamId, Totals)> {
        self.state.meters.totals()
    }

    /// Every address at which the authority may be found.
    pub fn authority_addresses(&self) -> Vec<String> {
        self.state.addresses()
    }

    /// Opens another link to the authority.
    pub(crate) async fn dial_authority(&self) -> Result<(noise::Reader, noise::Writer), noise::DialError> {
        link::dial(&self.state).await
    }

    /// Fails if the link is known to be down.
    pub fn check_link(&self) -> Result<(), AgentError> {
        self.state.status.lock().failure.clone().map_or(Ok(()), |failure| Err(self.unreachable(failure)))
    }

    /// Whether the link is down because the authority that answers does not know this node.
    pub fn is_unknown_to_authority(&self) -> bool {
        let status = self.state.status.lock();
        status.failure.is_some() && status.is_unknown_to_authority
    }

    /// Whether the link is down because the home lacks the keys that the authority knows. Relays refuse such a node.
    #[cfg(feature = "full")]
    pub fn has_lost_keys(&self) -> bool {
        self.state.status.lock().failure.as_ref().is_some_and(|(_, cause)| cause == KEYS_LOST)
    }

    /// Whether an authority in recovery has said that the snapshot lacks a revocation.
    pub fn is_behind_recovery(&self) -> bool {
        self.state.is_behind.load(Relaxed)
    }

    /// Returns once the authority has all that this process had to tell it, and its answer is in effect.
    pub async fn refresh(&self) -> Result<(), AgentError> {
        self.check_link()?;
        match tokio::time::timeout(self.timeout, self.state.request_refresh()).await {
            Ok(Ok(())) => Ok(()),
            _ => Err(self.no_answer(self.timeout)),
        }
    }

    /// Whether to wait before giving up on a right that has ended, because the authority may yet renew it. It is asked
    /// the first time. Nothing may be done under that right meanwhile.
    pub fn may_renew(&self, expiry: Expiry) -> bool {
        // The link may first have to be made again.
        let step = self.state.reprieve.lock().step(expiry, self.timeout + Backoff::LONGEST_PAUSE, steady_time());
        (step == ReprieveStep::Ask).then(|| self.refresh_soon());
        step != ReprieveStep::GiveUp
    }

    /// Like `refresh`, without waiting.
    pub fn refresh_soon(&self) {
        drop(self.state.request_refresh());
    }

    /// Applies the present snapshot to `participant`, and every later one until the attachment is dropped.
    pub fn attach(&self, participant: Arc<dyn Participant>) -> Attachment {
        let mut participants = self.state.participants.lock();
        let messages = participant.apply(&self.snapshot(), self.clock().now());
        participants.push(Arc::downgrade(&participant));
        self.send(messages);
        Attachment { agent: self.clone(), participant: Some(participant) }
    }

    /// Applies the present snapshot again, for a participant that would now act on it differently. It may block.
    pub fn reapply(&self) {
        let participants = self.state.participants.lock();
        self.send(self.state.apply(&participants, &self.snapshot()));
    }

    /// What a broker binds into its attestation evidence. `None` in any other node.
    pub fn claim(&self, provisioning: &Provisioning) -> Option<AttestationClaim> {
        self.state.enclave.as_ref()?.lock().claim(provisioning)
    }

    /// Drops a broker's provisioning bundle if its attestation has expired. It may block.
    pub fn expire_bundle(&self) {
        let (participants, snapshot) = (self.state.participants.lock(), self.snapshot());
        if snapshot.config.broker_assignment.as_ref().is_some_and(|bundle| bundle.attested_until <= self.clock().now())
        {
            let without_keys = Arc::new(snapshot.without_rights());
            self.state.apply(&participants, &without_keys);
            self.state.snapshot.send_replace(Some(without_keys));
        }
    }

    /// Queues messages for the authority. They are lost if the link is down.
    pub fn send(&self, messages: Vec<ToAuthority>) {
        self.state.status.lock().messages.extend(messages);
        self.report_soon();
    }

    /// Has the process's report sent again if it has changed. Call this when a participant would describe itself
    /// differently.
    pub fn report_soon(&self) {
        self.state.wake.notify_one();
    }

    fn no_answer(&self, timeout: Duration) -> AgentError {
        let timed_out = || (io::ErrorKind::TimedOut, format!("no answer within {timeout:?}"));
        let failure = self.state.status.lock().failure.get_or_insert_with(timed_out).clone();
        self.unreachable(failure)
    }

    fn unreachable(&self, (kind, message): (io::ErrorKind, String)) -> AgentError {
        let cause = io::Error::new(kind, message).into();
        AgentError::Unreachable { address: self.authority_addresses().join(", "), cause }
    }
}

impl std::fmt::Debug for Agent {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Agent({})", self.identity().name)
    }
}

/// A guard that keeps a [`Participant`] attached to its agent until it is dropped.
pub struct Attachment {
    agent: Agent,
    participant: Option<Arc<dyn Participant>>,
}

impl Drop for Attachment {
    fn drop(&mut self) {
        if let Some(own) = self.participant.take().as_ref().map(Arc::downgrade) {
            self.agent.state.participants.lock().retain(|other| !other.ptr_eq(&own));
        }
        self.agent.report_soon();
    }
}
