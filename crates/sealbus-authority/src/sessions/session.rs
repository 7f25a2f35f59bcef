//! One management connection: what its process has been sent, and what it has reported.

use std::sync::Arc;

use sealbus_crypto::Digest;
use sealbus_model::{NodeId, StreamId, Time};
use sealbus_proto::wire::enrol::NodeKind;
use sealbus_proto::wire::management::{FromAuthority, MAX_RECOVERY_COPIES, MAX_REPORTED, Report, RunReport, RunStage};
use sealbus_proto::wire::partner::{ReportContent, StreamReport};
use sealbus_proto::wire::snapshot::{PolicyHead, Snapshot};

use super::observation::Observation;
use super::presence::Presence;
use super::storage::StorageWatch;
use crate::policy::module_piece;
use crate::recovery::lacks_revocations;
use crate::state::State;

/// The most observations that are held for one link between two polls.
const MAX_OBSERVATIONS: usize = 4 * MAX_REPORTED;

/// The authority's state for one management connection.
#[derive(Debug)]
pub(super) struct ManagementSession {
    pub(super) presence: Presence,
    /// The generation of the pad that keys it. `None` once the node has been told to switch, after which it is neither
    /// heard nor told more.
    pub(super) generation: Option<u32>,
    /// The module and the offset that the process has asked for, until it is answered.
    pub(super) fetch: Option<(Digest, u64)>,
    /// The latest head that the process is known to hold. `None` until it has shown one, and it is sent nothing before.
    pub(super) head: Option<Option<PolicyHead>>,
    /// Whether that head has been looked for in the history.
    pub(super) is_head_checked: bool,
    /// Whether it has been told of a recovery, and so is owed a snapshot when that ends.
    is_owed: bool,
    /// How many more recovery copies it may hand in. `None` until it has been asked for them.
    pub(super) recovery_copies_allowed: Option<usize>,
    pub(super) is_presence_stored: bool,
    /// The number of its request for a fresh snapshot, until it is answered.
    pub(super) request: Option<u64>,
    /// The last snapshot that it was sent.
    sent: Option<Arc<Snapshot>>,
    /// The last revision at which `sent` was found still to be what the node should hold.
    pub(super) checked: u64,
    /// The revision that the process last reported as its own.
    pub(super) confirmed: u64,
    pub(super) observations: Vec<Observation>,
    pub(super) storage: StorageWatch,
}

impl ManagementSession {
    pub(super) fn new(node: NodeId, generation: u32, now: Time) -> Self {
        Self {
            presence: Presence { node, is_connected: true, leased_at: now, report: Report::default() },
            generation: Some(generation),
            fetch: None,
            head: None,
            is_head_checked: false,
            is_owed: false,
            recovery_copies_allowed: None,
            is_presence_stored: false,
            request: None,
            sent: None,
            checked: 0,
            confirmed: 0,
            observations: Vec::new(),
            storage: StorageWatch::default(),
        }
    }

    /// Whether the process is connected, or has left observations that have yet to be taken.
    pub(super) fn is_needed(&self) -> bool {
        self.presence.is_connected || !self.observations.is_empty()
    }

    pub(super) fn is_publishing(&self) -> bool {
        !self.presence.report.publishing.is_empty()
    }

    /// Whether the process has taken up the last snapshot that it was sent.
    pub(super) fn has_confirmed(&self) -> bool {
        self.sent.as_ref().is_none_or(|sent| self.confirmed >= sent.revision)
    }

    /// The next message that is due and is not a snapshot.
    pub(super) fn poll_link(&mut self, state: &State) -> Option<FromAuthority> {
        let node = state.node(self.presence.node)?;
        if !node.link.admits(self.generation?) {
            self.generation = None;
            return Some(FromAuthority::Switch);
        }
        if state.is_recovering() && self.recovery_copies_allowed.is_none() {
            self.recovery_copies_allowed = Some(MAX_RECOVERY_COPIES);
            return Some(FromAuthority::Recall);
        }
        let (hash, offset) = self.fetch.take().filter(|_| node.revoked_at.is_none())?;
        Some(module_piece(state, hash, offset))
    }

    /// Whether the head that the process holds has been looked for in the history, so that it may be sent a snapshot.
    pub(super) fn is_checked(&self) -> bool {
        self.head.is_some() && self.is_head_checked
    }

    /// The answer to a request for a snapshot during a recovery. Only a revoked member gets one, which has no key.
    pub(super) fn poll_in_recovery(&mut self, state: &State, now: Time) -> Option<FromAuthority> {
        let node = state.node(self.presence.node)?;
        let has_later_head = self.head.iter().any(|held| PolicyHead::rank_of(held) > PolicyHead::rank_of(state.head()));
        if node.revoked_at.is_some() && node.kind == NodeKind::Member && !has_later_head {
            return self.poll(state, now);
        }
        self.generation.filter(|_| self.is_checked())?;
        self.request.take()?;
        self.is_owed = true;
        Some(FromAuthority::Recovering { is_behind: lacks_revocations(state, self.head.as_ref()?) })
    }

    /// A snapshot, if the process has asked for one or its node's config has changed.
    pub(super) fn poll(&mut self, state: &State, now: Time) -> Option<FromAuthority> {
        self.generation.filter(|_| self.is_checked())?;
        // A partner or a broker needs the lists of runs for others, who cannot ask for them here.
        let due = |sent: &Arc<Snapshot>| {
            if sent.config.federation.is_some() || sent.config.provisioning.is_some() {
                state.revision()
            } else {
                state.urgent_revision()
            }
        };
        let is_behind = self.is_owed || self.sent.as_ref().is_some_and(|sent| self.checked < due(sent));
        if !self.presence.is_connected || (self.request.is_none() && !is_behind) {
            return None;
        }
        let snapshot = Arc::new(state.snapshot(self.presence.node, now)?);
        self.checked = state.revision();
        // Commands wait only for those who seal or relay.
        self.is_presence_stored &= !self.presence.may_be_publishing();
        let answers = self.request.take();
        let is_same = self.sent.as_ref().is_some_and(|sent| sent.config == snapshot.config);
        if !std::mem::take(&mut self.is_owed) && answers.is_none() && is_same {
            return None;
        }
        self.head = Some(snapshot.head.clone());
        (self.sent, self.presence.leased_at, self.is_presence_stored) = (Some(snapshot.clone()), now, false);
        Some(FromAuthority::Snapshot { snapshot, answers })
    }

    /// The presence to store, if it has changed. `Some(None)` deletes it: a process that has gone is remembered only if
    /// it may still be publishing on its lease.
    pub(super) fn poll_presence(&mut self) -> Option<Option<Presence>> {
        if self.has_confirmed() {
            self.presence.report.revision = self.checked;
        }
        let is_worth_keeping = self.presence.is_connected || self.presence.may_be_publishing();
        (!std::mem::replace(&mut self.is_presence_stored, true))
            .then(|| is_worth_keeping.then(|| self.presence.clone()))
    }

    /// Reports each run that has changed, or gone, since the process's last report.
    pub(super) fn observe_runs(&mut self, now_running: &[RunReport]) {
        let before = self.presence.report.publishing.clone();
        let changed = now_running.iter().filter(|run| !before.contains(run)).map(|run| (run, true));
        let gone =
            before.iter().filter(|run| !now_running.iter().any(|other| other.run == run.run)).map(|run| (run, false));
        for (report, is_connected) in changed.chain(gone).filter(|(run, _)| run.stage != RunStage::Starting) {
            self.observe_statement(report.stream, ReportContent::Run { report: report.clone(), is_connected });
        }
    }

    pub(super) fn observe_statement(&mut self, stream: StreamId, content: ReportContent) {
        self.observe(Observation::StreamReport(StreamReport { reporter: self.presence.node, stream, content }));
    }

    pub(super) fn observe(&mut self, observation: Observation) {
        if self.observations.len() < MAX_OBSERVATIONS {
            self.observations.push(observation);
        }
    }
}
