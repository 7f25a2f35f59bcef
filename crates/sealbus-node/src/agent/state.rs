//! The state that an agent shares with the task of its link.

use std::collections::BTreeSet;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use sealbus_model::Time;
use sealbus_net::Clock;
use sealbus_proto::broker::Enclave;
use sealbus_proto::link::{Lease, Reprieve, Uplink};
#[cfg(feature = "full")]
use sealbus_proto::publish::RunLedger;
use sealbus_proto::wire::enrol::Identity;
use sealbus_proto::wire::management::{Report, ToAuthority};
#[cfg(feature = "full")]
use sealbus_proto::wire::mesh::KeyServerReply;
#[cfg(feature = "full")]
use sealbus_proto::wire::snapshot::Delta;
use sealbus_proto::wire::snapshot::{PolicyHead, Snapshot};
use tokio::sync::{Notify, oneshot, watch};

use super::meters::Meters;
#[cfg(feature = "full")]
use crate::journal::Journal;
use crate::modules::ModuleStore;
use crate::{Home, HomeError};

/// A part of the process that acts on snapshots: a publisher, a subscription or a relay.
pub trait Participant: Send + Sync {
    /// Puts a snapshot into effect before it returns, and may block. Returns any messages for the authority.
    fn apply(&self, snapshot: &Snapshot, now: Time) -> Vec<ToAuthority>;
    /// Adds this participant's state to the process's report to the authority.
    fn describe(&self, report: &mut Report);

    /// Whether `describe` may say something new. It is worth answering for a participant whose part is large.
    fn has_news(&self) -> bool {
        true
    }

    /// Handles the authority's answer about a mesh. Every participant gets it, whichever one asked.
    #[cfg(feature = "full")]
    fn handle_answer(&self, _: &KeyServerReply) {}
}

/// Everything that an agent and the task of its link both use.
pub(super) struct AgentState {
    pub(super) home: Home,
    /// The identity as it was when the process started.
    pub(super) identity: Identity,
    /// The identity with the keys that it has now.
    pub(super) keys: Mutex<Arc<Identity>>,
    /// The one address to try, while it is being tested.
    pub(super) only_address: Option<String>,
    /// `None` except in a broker, whose snapshots come only through its enclave and are never stored.
    pub(super) enclave: Option<Mutex<Enclave>>,
    pub(super) clock: Arc<Clock>,
    /// The snapshot in effect. `None` only until `Agent::start` returns.
    pub(super) snapshot: watch::Sender<Option<Arc<Snapshot>>>,
    /// The attached participants. Locked while a snapshot is applied, so that a new one gets either that or the next.
    pub(super) participants: Mutex<Vec<Weak<dyn Participant>>>,
    pub(super) status: Mutex<LinkStatus>,
    /// Whether an authority in recovery has said that the snapshot lacks a revocation.
    pub(super) is_behind: AtomicBool,
    pub(super) modules: ModuleStore,
    pub(super) meters: Meters,
    pub(super) reprieve: Mutex<Reprieve>,
    pub(super) whole_snapshots: AtomicU64,
    /// The deltas that have come since the last save or whole snapshot, and the journal that may take them.
    #[cfg(feature = "full")]
    pub(super) journal: Mutex<(Vec<Delta>, Option<Journal>)>,
    /// Wakes the link's task when there may be something to send.
    pub(super) wake: Arc<Notify>,
}

/// The health of the management link, and what waits to be sent on it.
#[derive(Default)]
pub(super) struct LinkStatus {
    pub(super) messages: Vec<ToAuthority>,
    /// The callers that wait for a fresh snapshot.
    pub(super) refreshes: Vec<oneshot::Sender<()>>,
    /// The kind and the text of the error that took the link down. `None` while it is not known to be down.
    pub(super) failure: Option<(io::ErrorKind, String)>,
    /// Whether that error was that the authority does not know this node.
    pub(super) is_unknown_to_authority: bool,
    /// Whether the node has accepted a new pad, and the link has not been up since.
    pub(super) is_switching: bool,
}

impl AgentState {
    /// Asks for a fresh snapshot. The receiver completes when that is in effect, and fails if the link goes down.
    pub(super) fn request_refresh(&self) -> oneshot::Receiver<()> {
        let (sender, receiver) = oneshot::channel();
        self.status.lock().refreshes.push(sender);
        self.wake.notify_one();
        receiver
    }

    /// The authority's addresses: any that it was located at, those from the invite, then those in the snapshot.
    pub(super) fn addresses(&self) -> Vec<String> {
        if let Some(address) = &self.only_address {
            return vec![address.clone()];
        }
        let reported = self.snapshot.borrow().as_ref().map(|snapshot| snapshot.config.authority.clone());
        let known = self.home.located_authority().into_iter().chain(self.identity.authority.clone());
        let mut seen = BTreeSet::new();
        known.chain(reported.into_iter().flatten()).filter(|address| seen.insert(address.clone())).collect()
    }

    /// Makes the state machine of a new connection, with the messages that open it. It reads the home, since another
    /// process may have heard more.
    pub(super) fn open_uplink(&self) -> (Uplink, Vec<ToAuthority>) {
        let own = self.snapshot.borrow().clone();
        let mut head = own.as_ref().and_then(|snapshot| snapshot.head.clone());
        self.home.lease().iter().flatten().for_each(|lease| PolicyHead::raise(&mut head, &lease.snapshot.head));
        let publishing =
            own.iter().flat_map(|snapshot| &snapshot.config.streams).filter(|access| access.publish.is_some());
        let heard = publishing.filter_map(|access| self.home.heard_policy(access.stream.id));
        heard.for_each(|policy| PolicyHead::raise(&mut head, &policy.head));
        let reports = own.iter().flat_map(|snapshot| self.run_reports(snapshot, None));
        let (uplink, opening) = Uplink::open(self.clock.offset(), head);
        (uplink, [opening].into_iter().chain(reports).collect())
    }

    #[cfg(feature = "full")]
    fn run_reports(&self, snapshot: &Snapshot, earlier: Option<&Snapshot>) -> Vec<ToAuthority> {
        RunLedger::reports(snapshot, earlier, |stream| self.home.ledger(stream).unwrap_or_default())
    }

    #[cfg(not(feature = "full"))]
    fn run_reports(&self, _: &Snapshot, _: Option<&Snapshot>) -> Vec<ToAuthority> {
        Vec::new()
    }

    /// Puts a lease's snapshot into effect, marks the link as up, and saves the lease. Returns whether that worked. It
    /// may block.
    pub(super) fn apply_lease(&self, lease: &Lease) -> bool {
        self.clock.set_offset(lease.clock_offset);
        let participants = self.participants.lock();
        let mut messages = self.apply(&participants, &lease.snapshot);
        let earlier = self.snapshot.send_replace(Some(lease.snapshot.clone()));
        drop(participants);
        messages.extend(self.run_reports(&lease.snapshot, earlier.as_deref()));
        let mut status = self.status.lock();
        (status.failure, status.is_switching) = (None, false);
        self.is_behind.store(false, Relaxed);
        status.messages.extend(messages);
        drop(status);
        let (clock_offset, booted_at) = (self.clock.system_offset(), Some(self.clock.booted_at()));
        let stored = Lease { clock_offset, booted_at, ..lease.clone() };
        let saved =
            if self.enclave.is_some() || self.home.is_in_memory() { Ok(()) } else { self.save_lease(&stored, earlier) };
        let is_saved = saved.is_ok();
        if let Err(error) = self.modules.approver(&lease.snapshot.config.successions).and(saved) {
            tracing::warn!("{error}; after a restart this node will need its authority");
        }
        is_saved
    }

    #[cfg(feature = "full")]
    fn save_lease(&self, lease: &Lease, before: Option<Arc<Snapshot>>) -> Result<(), HomeError> {
        let (deltas, journal) = &mut *self.journal.lock();
        let saved = self.home.save_changed_lease(lease, std::mem::take(deltas), journal);
        saved.inspect_err(|_| self.home.remove_outdated_lease(before, lease))
    }

    #[cfg(not(feature = "full"))]
    fn save_lease(&self, lease: &Lease, _: Option<Arc<Snapshot>>) -> Result<(), HomeError> {
        self.home.save_lease(lease)
    }

    pub(super) fn apply(&self, participants: &[Weak<dyn Participant>], snapshot: &Snapshot) -> Vec<ToAuthority> {
        let now = self.clock.now();
        participants.iter().filter_map(Weak::upgrade).flat_map(|one| one.apply(snapshot, now)).collect()
    }

    #[cfg(feature = "full")]
    pub(super) fn handle_answer(&self, answer: &KeyServerReply) {
        self.participants.lock().iter().filter_map(Weak::upgrade).for_each(|one| one.handle_answer(answer));
    }

    /// Brings the last report up to date. Returns the message that does the same for the authority, if one is needed.
    pub(super) fn report(&self, last: &mut Option<Report>) -> Option<ToAuthority> {
        let participants = self.participants.lock();
        let revision = self.snapshot.borrow().as_ref().map_or(0, |snapshot| snapshot.revision);
        let all = || participants.iter().filter_map(Weak::upgrade);
        let has_moved = last.as_mut().is_some_and(|last| std::mem::replace(&mut last.revision, revision) != revision);
        if last.is_none() || all().count() != 1 || all().any(|one| one.has_news()) {
            let mut report = Report { revision, ..Report::default() };
            all().for_each(|one| one.describe(&mut report));
            if last.as_ref() != Some(&report) {
                return Some(ToAuthority::Report(last.insert(report).clone()));
            }
        }
        has_moved.then_some(ToAuthority::Confirm { revision })
    }
}
