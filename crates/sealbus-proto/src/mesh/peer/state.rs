//! The state of a mesh subscription's peer, and the calls that its application makes.

use std::collections::BTreeMap;

use sealbus_model::mesh::Credential;
use sealbus_model::{Filter, Time};

use super::arrivals::Arrival;
use super::intake::Intake;
use super::keyring::PeerKeys;
use super::run::FollowedRun;
use super::upstream::Upstream;
use super::virtual_peer::VirtualPeer;
use crate::mesh::base::PeerCore;
use crate::mesh::links::LinkId;
use crate::mesh::rate_limit::RateLimiter;
use crate::wire::mesh::VirtualPeerReport;
use crate::wire::snapshot::ListedRun;

/// The state machine that joins a mesh for one subscription, and receives and forwards its events.
pub struct Peer {
    pub(super) base: PeerCore,
    pub(super) keyring: PeerKeys,
    pub(super) intake: Intake,
    pub(super) upstream: Upstream,
    /// One virtual peer for each of the keyring's credentials, in the same order. Other parts name one by its index
    /// here.
    pub(super) virtual_peers: Vec<VirtualPeer>,
    pub(super) reported_virtual_peers: Vec<VirtualPeerReport>,
    /// The links of joiners that were told that they are covered, each with the virtual peer that covers it.
    pub(super) applicants: BTreeMap<LinkId, usize>,
    /// The limit on the pairings that joiners cost.
    pub(super) join_quota: RateLimiter,
    /// When the last directory came. `None` until one has come for the present virtual peers.
    pub(super) directory_at: Option<Time>,
    pub(super) granted_since: u64,
    /// The recent runs that the snapshot lists.
    pub(super) listed: Vec<ListedRun>,
    /// When those were last compared with the runs that have come.
    pub(super) accounted_at: Time,
    /// Since when it has been dropping frames for want of something from the authority, and whether a notice has said
    /// so.
    pub(super) waiting_for_authority: Option<(Time, bool)>,
    pub(super) is_ready: bool,
    pub(super) first_ready_at: Option<Time>,
}

impl Peer {
    /// Whether it has its places in the trees, so that no later event can be missed without a notice.
    pub fn is_ready(&self) -> bool {
        self.is_ready
    }

    /// Whether nothing is known to be on its way to the reader.
    pub fn is_caught_up(&self, now: Time) -> bool {
        self.is_ready
            && self.waiting_for_authority.is_none()
            && self.intake.arrivals.is_empty()
            && self.intake.runs.values().all(|run| run.is_whole(now))
            && !self.intake.has_unheard
    }

    pub fn credentials(&self) -> &[Credential] {
        &self.keyring.credentials
    }

    /// Replaces the filters. If they need other credentials, the peer is not ready until it has places for those.
    pub fn set_filters(&mut self, filters: Vec<Filter>, now: Time) {
        self.keyring.filters = filters;
        self.review_credentials(now);
    }

    /// Returns the next item for the reader.
    pub fn poll_arrival(&mut self) -> Option<Arrival> {
        self.intake.arrivals.pop()
    }

    /// Chooses the credentials again, and joins anew if they have changed. The peer keeps its count of rounds, so its
    /// new parents resend what it lacks.
    pub(super) fn review_credentials(&mut self, now: Time) {
        if !self.keyring.choose_credentials(&self.base.member, now) {
            return;
        }
        self.base.links.close_all(now);
        self.base.downstream = Default::default();
        self.intake.runs.values_mut().for_each(FollowedRun::forget_substreams);
        self.virtual_peers = self.keyring.credentials.iter().map(|_| VirtualPeer::default()).collect();
        (self.upstream, self.applicants, self.directory_at, self.is_ready) = Default::default();
    }
}
