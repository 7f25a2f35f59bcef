//! What publishers and subscriptions have in common, and how a driver runs either.

use std::time::Duration;

use bytes::Bytes;
use sealbus_crypto::certificate::Certificate;
use sealbus_model::{Action, NodeId, Time};

use super::downstream::Downstream;
use super::links::{CloseReason, Incoming, LinkId, Links};
use super::membership::{Halt, Membership};
use crate::wire::management::Report;
use crate::wire::mesh::{Contact, Counters, KeyServerReply, KeyServerRequest, PeerReport, VirtualPeerReport};
use crate::wire::snapshot::Snapshot;

/// Counters are reported no more often than this.
const REPORT_INTERVAL: Duration = Duration::from_secs(2);
/// The time between two polls from which the process is taken not to have been running.
const SUSPENSION: Duration = Duration::from_secs(2);

/// The interface by which a driver runs a publisher or a subscription.
///
/// After any call but `describe`, the driver calls `poll`, carries out [`PeerCore::take_actions`], and sends what
/// [`PeerCore::poll_send`] has for each link.
pub trait MeshMachine: Send {
    /// The machine's links and membership.
    fn base(&mut self) -> &mut PeerCore;
    /// Applies a new snapshot.
    fn update(&mut self, snapshot: &Snapshot, now: Time);
    /// Takes an answer from the key server. One that is for another peer is ignored.
    fn handle_answer(&mut self, answer: &KeyServerReply, now: Time);
    fn handle_frame(&mut self, link: LinkId, frame: Bytes, now: Time);
    /// Does what is due, and returns how soon to call it again.
    fn poll(&mut self, now: Time) -> Duration;
    /// Adds this machine's state to its process's report.
    fn describe(&self, report: &mut Report);
}

/// A piece of I/O that a machine asks its driver to do.
#[derive(Debug, Clone)]
pub enum DriverAction {
    /// Connect this link. The certificate at the far end must name the contact.
    Dial(LinkId, Contact),
    /// Send the key server this request, after the process's report.
    Ask(KeyServerRequest),
    /// Send the authority the process's report.
    Report,
    /// Ask for a new snapshot, for its list of runs.
    Refresh,
    /// Tell the operator that this peer cannot be dialled, or has stopped answering.
    Unreachable(Contact),
}

/// The driver's next step on one link.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum SendStep {
    Frame(Bytes),
    Nothing,
    Close,
}

/// The state that a publisher and a subscription both have: membership, links, and the events to send downstream.
pub struct PeerCore {
    pub(super) member: Membership,
    pub(super) links: Links,
    pub(super) downstream: Downstream,
    pub(super) counters: Counters,
    pub(super) actions: Vec<DriverAction>,
    /// The counters as they were last reported, and when.
    reported: (Counters, Time),
    polled_at: Time,
}

impl PeerCore {
    pub(super) fn new(member: Membership, now: Time) -> Self {
        let (links, downstream, counters, actions) = Default::default();
        Self { member, links, downstream, counters, actions, reported: (counters, now), polled_at: now }
    }

    /// The peer's pseudonym.
    pub fn id(&self) -> NodeId {
        self.member.id
    }

    pub fn counters(&self) -> Counters {
        self.counters
    }

    /// Fails if the peer cannot go on.
    pub fn check(&self, now: Time) -> Result<(), Halt> {
        self.member.check(now)
    }

    /// The certificate that its links present. `None` until the key server has answered.
    pub fn certificate(&self) -> Option<&Certificate> {
        self.member.pass.as_ref().map(|(_, certificate)| certificate)
    }

    /// Adds an incoming connection whose certificate named `peer`. `None` if it is to be closed.
    pub fn accept(&mut self, peer: NodeId, now: Time) -> Option<LinkId> {
        self.member.pass.as_ref().filter(|_| self.member.halt.is_none())?;
        self.links.add(peer, None, now)
    }

    pub fn handle_closed(&mut self, link: LinkId) {
        self.links.cut(link, CloseReason::Broken);
    }

    pub fn has_link(&self, link: LinkId) -> bool {
        self.links.exists(link)
    }

    pub fn take_actions(&mut self) -> Vec<DriverAction> {
        std::mem::take(&mut self.actions)
    }

    /// Returns the link's next frame. Call it only while the connection has room, so that a slow link costs no memory.
    pub fn poll_send(&mut self, link: LinkId, now: Time) -> SendStep {
        match self.links.poll_send(link, || self.downstream.poll_send(link, &mut self.counters, now), now) {
            Some(frame) => SendStep::Frame(frame),
            None if self.links.exists(link) => SendStep::Nothing,
            None => SendStep::Close,
        }
    }

    pub(super) fn dial(&mut self, contact: &Contact, now: Time) -> Option<LinkId> {
        let link = self.links.add(contact.id, Some(self.member.pass.as_ref()?.0.clone()), now)?;
        self.actions.push(DriverAction::Dial(link, contact.clone()));
        Some(link)
    }

    pub(super) fn receive(&mut self, link: LinkId, frame: Bytes, now: Time) -> Incoming {
        let incoming = self.links.receive(link, frame, &self.member, now);
        self.counters.rejected += u64::from(matches!(incoming, Incoming::Rejected));
        incoming
    }

    /// Cuts a link that has sent a frame which no honest peer sends.
    pub(super) fn reject(&mut self, link: LinkId) {
        self.counters.rejected += 1;
        self.links.cut(link, CloseReason::Broken);
    }

    pub(super) fn send_new_pass(&mut self) {
        self.member.pass.iter().for_each(|(greeting, _)| self.links.greet_again(greeting));
    }

    pub(super) fn was_suspended(&self, now: Time) -> bool {
        now.distance(self.polled_at) >= SUSPENSION
    }

    /// Runs the timers. Returns the links that have ended, or `None` if the peer has halted.
    pub(super) fn review(&mut self, now: Time) -> Option<Vec<(LinkId, CloseReason)>> {
        if self.member.halt.is_some() {
            self.links.cut_all();
            return None;
        }
        self.links.review(self.was_suspended(now), now);
        self.polled_at = now;
        self.downstream.review(now);
        if self.reported.0 != self.counters && now.distance(self.reported.1) >= REPORT_INTERVAL {
            self.reported = (self.counters, now);
            self.actions.push(DriverAction::Report);
        }
        let ended = std::mem::take(&mut self.links.ended);
        ended.iter().for_each(|(link, reason)| self.downstream.remove(*link, *reason, now));
        Some(ended)
    }

    pub(super) fn describe(&self, action: Action, virtual_peers: Vec<VirtualPeerReport>) -> Option<PeerReport> {
        let own = self.member.halt.is_none().then_some(&self.member.introduction)?;
        let (address, children) = (own.address.clone(), self.downstream.len() as u32);
        Some(PeerReport {
            stream: own.stream,
            nonce: own.nonce,
            address,
            action,
            virtual_peers,
            children,
            counters: self.reported.0,
        })
    }
}
