//! One process's management link. It keeps the node's snapshot fresh, saves it, and says when it is in effect.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use sealbus_model::Time;
use sealbus_proto::link::{Lease, Uplink};
use sealbus_proto::wire::enrol::Identity;
use sealbus_proto::wire::management::{MAX_MESSAGE_BYTES, Purpose, Report, ToAuthority};
use sealbus_proto::wire::snapshot::Snapshot;
use sealbus_proto::wire::stored::StoredError;
use tokio::sync::{Notify, oneshot, watch};

use crate::noise::{self, DialError};
use crate::{Backoff, Clock, Home, HomeError, OwnedTask, blocking, system_time};

/// How long a starting process waits for the authority before it goes on with the snapshot in its home.
const START_TIMEOUT: Duration = Duration::from_secs(2);

/// Something in the process that acts on snapshots: a publisher, a subscription or a relay.
pub trait Participant: Send + Sync {
    /// When this returns, the snapshot is in effect. It may block. The result is for the authority.
    fn apply(&self, snapshot: &Snapshot, now: Time) -> Vec<ToAuthority>;
    fn describe(&self, report: &mut Report);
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
    clock: Arc<Clock>,
    /// `None` only until `Agent::start` returns.
    snapshot: watch::Sender<Option<Arc<Snapshot>>>,
    /// Locked while a snapshot is applied, so that a newcomer gets either that one or the next.
    participants: Mutex<Vec<Weak<dyn Participant>>>,
    pending: Mutex<Pending>,
    wake: Notify,
}

#[derive(Default)]
struct Pending {
    messages: Vec<ToAuthority>,
    refreshes: Vec<oneshot::Sender<()>>,
    /// Why the link is down, if it is.
    failure: Option<String>,
}

impl Agent {
    pub async fn start(home: Home) -> Result<Self, AgentError> {
        let identity = home.identity()?;
        home.pad()?;
        let lease = match home.lease() {
            // It is only a copy of what the authority holds.
            Err(HomeError::Unreadable { source: StoredError::Damaged, .. }) => None,
            lease => lease?,
        };
        let clock = Arc::new(Clock::default());
        lease.iter().for_each(|lease| clock.restore(lease));
        let timeout = if lease.is_some() { START_TIMEOUT } else { 5 * START_TIMEOUT };
        let snapshot = watch::Sender::new(lease.map(|lease| lease.snapshot));
        let (participants, pending, wake) = Default::default();
        let shared = Arc::new(Shared { home, identity, clock, snapshot, participants, pending, wake });
        let first_answer = shared.ask();
        let agent = Self { _task: OwnedTask::spawn(shared.clone().run()).into(), shared };
        let outcome = agent.await_answer(first_answer, timeout).await;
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

    /// Changes whenever a snapshot has been put into effect.
    pub fn watch(&self) -> watch::Receiver<Option<Arc<Snapshot>>> {
        self.shared.snapshot.subscribe()
    }

    pub fn authority_addresses(&self) -> Vec<String> {
        self.shared.addresses()
    }

    /// Fails if the link is known to be down.
    pub fn check_link(&self) -> Result<(), AgentError> {
        self.shared.pending.lock().failure.clone().map_or(Ok(()), |cause| Err(self.unreachable(cause)))
    }

    /// Returns once the authority has all that this process had to tell it, and its answer is in effect.
    pub async fn refresh(&self) -> Result<(), AgentError> {
        self.check_link()?;
        self.await_answer(self.shared.ask(), START_TIMEOUT).await
    }

    /// Applies the present snapshot to `participant`, and every later one until the attachment is dropped.
    pub fn attach(&self, participant: Arc<dyn Participant>) -> Attachment {
        let mut participants = self.shared.participants.lock();
        let messages = participant.apply(&self.snapshot(), self.clock().now());
        participants.push(Arc::downgrade(&participant));
        self.shared.pending.lock().messages.extend(messages);
        self.report_soon();
        Attachment { agent: self.clone(), participant: Some(participant) }
    }

    /// Call this when a participant would describe itself differently.
    pub fn report_soon(&self) {
        self.shared.wake.notify_one();
    }

    async fn await_answer(&self, answer: oneshot::Receiver<()>, timeout: Duration) -> Result<(), AgentError> {
        if let Ok(Ok(())) = tokio::time::timeout(timeout, answer).await {
            return Ok(());
        }
        let cause =
            self.shared.pending.lock().failure.get_or_insert_with(|| format!("no answer within {timeout:?}")).clone();
        Err(self.unreachable(cause))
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
        let told = self.snapshot.borrow().as_ref().map(|snapshot| snapshot.holdings.authority.clone());
        all.extend(told.into_iter().flatten().filter(|address| !self.identity.authority.contains(address)));
        all
    }

    async fn run(self: Arc<Self>) {
        let mut backoff = Backoff::default();
        loop {
            let Err(error) = self.converse(&mut backoff).await;
            let earlier = std::mem::replace(
                &mut *self.pending.lock(),
                Pending { failure: Some(error.to_string()), ..Pending::default() },
            );
            if earlier.failure.is_none() {
                tracing::debug!("cannot reach the authority: {error}");
            }
            drop(earlier);
            tokio::time::sleep(backoff.next_pause()).await;
        }
    }

    async fn converse(self: &Arc<Self>, backoff: &mut Backoff) -> Result<std::convert::Infallible, DialError> {
        let pad = self.home.pad().map_err(io::Error::other)?;
        let (mut reader, mut writer) = noise::dial(&self.addresses(), Purpose::Link, self.identity.id, &pad).await?;
        let mut uplink = Uplink::new(self.clock.offset());
        let mut waiting: BTreeMap<u64, Vec<oneshot::Sender<()>>> = BTreeMap::new();
        let mut reported = None;
        loop {
            // Taken before the report is made, so that the report covers all that happened before they were asked for.
            let (messages, refreshes) = {
                let mut pending = self.pending.lock();
                (std::mem::take(&mut pending.messages), std::mem::take(&mut pending.refreshes))
            };
            let report = self.report();
            if reported.as_ref() != Some(&report) {
                writer.send(&ToAuthority::Report(reported.insert(report).clone())).await?;
            }
            if !refreshes.is_empty() {
                waiting.entry(uplink.want_refresh()).or_default().extend(refreshes);
            }
            for message in messages.into_iter().chain(uplink.poll_send(system_time())) {
                writer.send(&message).await?;
            }
            let wait = uplink.poll_wait(system_time()).ok_or(io::Error::from(io::ErrorKind::TimedOut))?;
            tokio::select! {
                message = reader.read(MAX_MESSAGE_BYTES) => {
                    let (lease, answers) = uplink.handle(message?, system_time());
                    let shared = self.clone();
                    blocking(move || shared.adopt(&lease)).await;
                    backoff.reset();
                    answers.and_then(|request| waiting.remove(&request)).into_iter().flatten().for_each(|asker| _ = asker.send(()));
                }
                () = self.wake.notified() => {}
                () = tokio::time::sleep(wait) => {}
            }
        }
    }

    fn adopt(&self, lease: &Lease) {
        self.clock.set_offset(lease.clock_offset);
        let participants = self.participants.lock();
        let messages =
            participants.iter().filter_map(Weak::upgrade).flat_map(|one| one.apply(&lease.snapshot, self.clock.now()));
        let messages: Vec<ToAuthority> = messages.collect();
        self.snapshot.send_replace(Some(lease.snapshot.clone()));
        drop(participants);
        let mut pending = self.pending.lock();
        pending.failure = None;
        pending.messages.extend(messages);
        drop(pending);
        if let Err(error) = self.home.save_lease(lease) {
            tracing::warn!("{error}; after a restart this node will need its authority");
        }
    }

    fn report(&self) -> Report {
        let participants = self.participants.lock();
        let revision = self.snapshot.borrow().as_ref().map_or(0, |snapshot| snapshot.revision);
        let mut report = Report { revision, ..Report::default() };
        participants.iter().filter_map(Weak::upgrade).for_each(|one| one.describe(&mut report));
        report
    }
}
