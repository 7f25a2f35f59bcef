//! One process's management link. It keeps the node's snapshot fresh, saves it, and says when it is in effect.

mod link;
mod meters;
mod stock;
mod switch;

use std::sync::{Arc, Weak};
use std::time::Duration;

use meters::Meters;
pub use meters::{Meter, Totals};
use parking_lot::Mutex;
use sealbus_crypto::SystemEntropy;
use sealbus_crypto::module::Library;
use sealbus_model::{StreamId, Time};
use sealbus_proto::broker::Enclave;
use sealbus_proto::link::Lease;
use sealbus_proto::wire::attest::{Claim, Platform, Provisioning};
use sealbus_proto::wire::enrol::Identity;
use sealbus_proto::wire::management::{Report, ToAuthority};
use sealbus_proto::wire::mesh::Answer;
use sealbus_proto::wire::snapshot::Snapshot;
use sealbus_proto::wire::stored::StoredError;
use stock::Stock;
use tokio::sync::{Notify, oneshot, watch};

use crate::{Home, HomeError};
use sealbus_net::{Clock, OwnedTask, blocking};

/// How long a starting process waits for the authority before it goes on with the snapshot in its home.
const START_TIMEOUT: Duration = Duration::from_secs(2);

/// Something in the process that acts on snapshots: a publisher, a subscription or a relay.
pub trait Participant: Send + Sync {
    /// When this returns, the snapshot is in effect. It may block. The result is for the authority.
    fn apply(&self, snapshot: &Snapshot, now: Time) -> Vec<ToAuthority>;
    fn describe(&self, report: &mut Report);

    /// Every participant hears the answer to any one's question about a mesh.
    fn hear(&self, _: &Answer) {}
}

#[derive(Debug, thiserror::Error)]
pub enum AgentError {
    #[error(transparent)]
    Home(#[from] HomeError),
    #[error("cannot reach the authority at {address}: {cause}")]
    Unreachable { address: String, cause: String },
}

/// Clones share one link, which ends when the last is dropped.
#[derive(Clone)]
pub struct Agent {
    shared: Arc<Shared>,
    _task: Arc<OwnedTask>,
}

struct Shared {
    home: Home,
    identity: Identity,
    /// In a broker. Its snapshots then come only through this, and are never stored.
    enclave: Option<Mutex<Enclave>>,
    clock: Arc<Clock>,
    /// `None` only until `Agent::start` returns.
    snapshot: watch::Sender<Option<Arc<Snapshot>>>,
    /// Locked while a snapshot is applied, so that a newcomer gets either that one or the next.
    participants: Mutex<Vec<Weak<dyn Participant>>>,
    pending: Mutex<Pending>,
    stock: Stock,
    meters: Meters,
    wake: Arc<Notify>,
}

#[derive(Default)]
struct Pending {
    messages: Vec<ToAuthority>,
    refreshes: Vec<oneshot::Sender<()>>,
    /// Why the link is down, if it is.
    failure: Option<String>,
    is_disowned: bool,
    /// The authority has made a good offer, and the link has not been up since.
    is_switching: bool,
}

impl Agent {
    pub async fn start(home: Home) -> Result<Self, AgentError> {
        Self::start_with(home, None).await
    }

    pub async fn start_broker(home: Home, platform: Platform) -> Result<Self, AgentError> {
        let enclave = Enclave::new(home.identity()?, platform, &mut SystemEntropy);
        Self::start_with(home, Some(enclave)).await
    }

    async fn start_with(home: Home, enclave: Option<Enclave>) -> Result<Self, AgentError> {
        let identity = enclave.as_ref().map_or_else(|| home.identity(), |enclave| Ok(enclave.identity().clone()))?;
        let (link_module, enclave) = (home.pad()?.module, enclave.map(Mutex::new));
        let lease = match home.lease() {
            _ if enclave.is_some() => None,
            // It is only a copy of what the authority holds.
            Err(HomeError::Unreadable { source: StoredError::Damaged, .. }) => None,
            lease => lease?,
        };
        let clock = Arc::new(Clock::default());
        lease.iter().for_each(|lease| clock.restore(lease));
        let timeout = if lease.is_some() { START_TIMEOUT } else { 5 * START_TIMEOUT };
        let (participants, pending, wake): (_, _, Arc<Notify>) = Default::default();
        let stock = Stock::new(home.clone(), identity.approver, wake.clone());
        lease.iter().for_each(|lease| drop(stock.missing(&lease.snapshot)));
        let snapshot = watch::Sender::new(lease.map(|lease| lease.snapshot));
        let meters = Meters::default();
        let shared =
            Arc::new(Shared { home, identity, enclave, clock, snapshot, participants, pending, stock, meters, wake });
        // Compiling it must not count as waiting for the authority.
        if link_module.hash.is_some() {
            let shared = shared.clone();
            blocking(move || drop(shared.stock.link_module(&link_module))).await;
        }
        let mut first_answer = shared.ask();
        let agent = Self { _task: OwnedTask::spawn(shared.clone().run()).into(), shared };
        // A command that always left in the middle of a slow switch would never get through it.
        let outcome = loop {
            match tokio::time::timeout(timeout, &mut first_answer).await {
                Ok(Ok(())) => break Ok(()),
                Err(_) if agent.shared.pending.lock().is_switching => {}
                _ => break Err(agent.no_answer(timeout)),
            }
        };
        if agent.shared.snapshot.borrow().is_none() {
            outcome?;
        }
        Ok(agent)
    }

    pub fn home(&self) -> &Home {
        &self.shared.home
    }

    pub fn identity(&self) -> &Identity {
        &self.shared.identity
    }

    pub fn clock(&self) -> &Arc<Clock> {
        &self.shared.clock
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.shared.snapshot.borrow().clone().expect("`start` fails without one")
    }

    /// The added modules that snapshots call for. When one arrives late, the snapshot is put into effect again.
    pub fn library(&self) -> Arc<dyn Library> {
        self.shared.stock.module_cache.clone()
    }

    /// Changes whenever a snapshot has been put into effect.
    pub fn watch(&self) -> watch::Receiver<Option<Arc<Snapshot>>> {
        self.shared.snapshot.subscribe()
    }

    pub fn meter(&self, stream: StreamId) -> Arc<Meter> {
        self.shared.meters.of(stream)
    }

    /// Since this process started.
    pub fn totals(&self) -> Vec<(StreamId, Totals)> {
        self.shared.meters.totals()
    }

    pub fn authority_addresses(&self) -> Vec<String> {
        self.shared.addresses()
    }

    /// Fails if the link is known to be down.
    pub fn check_link(&self) -> Result<(), AgentError> {
        self.shared.pending.lock().failure.clone().map_or(Ok(()), |cause| Err(self.unreachable(cause)))
    }

    /// Whether the link is down because the authority that answers does not know this node.
    pub fn is_disowned(&self) -> bool {
        let pending = self.shared.pending.lock();
        pending.failure.is_some() && pending.is_disowned
    }

    /// Returns once the authority has all that this process had to tell it, and its answer is in effect.
    pub async fn refresh(&self) -> Result<(), AgentError> {
        self.check_link()?;
        match tokio::time::timeout(START_TIMEOUT, self.shared.ask()).await {
            Ok(Ok(())) => Ok(()),
            _ => Err(self.no_answer(START_TIMEOUT)),
        }
    }

    /// Like `refresh`, without waiting.
    pub fn refresh_soon(&self) {
        drop(self.shared.ask());
    }

    /// Applies the present snapshot to `participant`, and every later one until the attachment is dropped.
    pub fn attach(&self, participant: Arc<dyn Participant>) -> Attachment {
        let mut participants = self.shared.participants.lock();
        let messages = participant.apply(&self.snapshot(), self.clock().now());
        participants.push(Arc::downgrade(&participant));
        self.tell(messages);
        Attachment { agent: self.clone(), participant: Some(participant) }
    }

    /// For a participant that would now act differently on the same snapshot. It may block.
    pub fn reapply(&self) {
        let participants = self.shared.participants.lock();
        self.tell(self.shared.apply(&participants, &self.snapshot()));
    }

    /// In a broker: what to bind into its evidence.
    pub fn claim(&self, provisioning: &Provisioning) -> Option<Claim> {
        self.shared.enclave.as_ref()?.lock().claim(provisioning)
    }

    /// In a broker: drops its charter if that has run out. It may block.
    pub fn expire_bundle(&self) {
        let (participants, snapshot) = (self.shared.participants.lock(), self.snapshot());
        if snapshot.config.broker_assignment.as_ref().is_some_and(|bundle| bundle.attested_until <= self.clock().now())
        {
            let disarmed = Arc::new(snapshot.disarmed());
            self.shared.apply(&participants, &disarmed);
            self.shared.snapshot.send_replace(Some(disarmed));
        }
    }

    /// It is lost if the link is down.
    pub fn tell(&self, messages: Vec<ToAuthority>) {
        self.shared.pending.lock().messages.extend(messages);
        self.report_soon();
    }

    /// Call this when a participant would describe itself differently.
    pub fn report_soon(&self) {
        self.shared.wake.notify_one();
    }

    fn no_answer(&self, timeout: Duration) -> AgentError {
        let cause =
            self.shared.pending.lock().failure.get_or_insert_with(|| format!("no answer within {timeout:?}")).clone();
        self.unreachable(cause)
    }

    fn unreachable(&self, cause: String) -> AgentError {
        AgentError::Unreachable { address: self.authority_addresses().join(", "), cause }
    }
}

impl std::fmt::Debug for Agent {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Agent({})", self.identity().name)
    }
}

pub struct Attachment {
    agent: Agent,
    participant: Option<Arc<dyn Participant>>,
}

impl Drop for Attachment {
    fn drop(&mut self) {
        if let Some(own) = self.participant.take().as_ref().map(Arc::downgrade) {
            self.agent.shared.participants.lock().retain(|other| !other.ptr_eq(&own));
        }
        self.agent.report_soon();
    }
}

impl Shared {
    fn ask(&self) -> oneshot::Receiver<()> {
        let (sender, receiver) = oneshot::channel();
        self.pending.lock().refreshes.push(sender);
        self.wake.notify_one();
        receiver
    }

    fn addresses(&self) -> Vec<String> {
        let mut all = self.identity.authority.clone();
        let told = self.snapshot.borrow().as_ref().map(|snapshot| snapshot.config.authority.clone());
        all.extend(told.into_iter().flatten().filter(|address| !self.identity.authority.contains(address)));
        all
    }

    fn adopt(&self, lease: &Lease) {
        self.clock.set_offset(lease.clock_offset);
        let participants = self.participants.lock();
        let messages = self.apply(&participants, &lease.snapshot);
        self.snapshot.send_replace(Some(lease.snapshot.clone()));
        drop(participants);
        let mut pending = self.pending.lock();
        (pending.failure, pending.is_switching) = (None, false);
        pending.messages.extend(messages);
        drop(pending);
        let saved = if self.enclave.is_some() { Ok(()) } else { self.home.save_lease(lease) };
        if let Err(error) = self.stock.approver(&lease.snapshot.config.successions).and(saved) {
            tracing::warn!("{error}; after a restart this node will need its authority");
        }
    }

    fn apply(&self, participants: &[Weak<dyn Participant>], snapshot: &Snapshot) -> Vec<ToAuthority> {
        let now = self.clock.now();
        participants.iter().filter_map(Weak::upgrade).flat_map(|one| one.apply(snapshot, now)).collect()
    }

    fn hear(&self, answer: &Answer) {
        self.participants.lock().iter().filter_map(Weak::upgrade).for_each(|one| one.hear(answer));
    }

    fn report(&self) -> Report {
        let participants = self.participants.lock();
        let revision = self.snapshot.borrow().as_ref().map_or(0, |snapshot| snapshot.revision);
        let mut report = Report { revision, ..Report::default() };
        participants.iter().filter_map(Weak::upgrade).for_each(|one| one.describe(&mut report));
        report
    }
}
