//! One management connection: what its process has been sent, and what it has reported.

use std::sync::Arc;
use std::time::Duration;

use sealbus_crypto::Digest;
use sealbus_model::{SignerId, StreamId, Time};
use sealbus_proto::link::REFRESH_INTERVAL;
use sealbus_proto::wire::enrol::NodeKind;
use sealbus_proto::wire::management::{FromAuthority, MAX_RECOVERY_COPIES, MAX_REPORTED, RunReport, RunStage};
use sealbus_proto::wire::partner::{ReportContent, StreamReport};
use sealbus_proto::wire::snapshot::{Delta, PolicyHead};

use super::observation::Observation;
use super::outbox::PresenceChange;
use super::presence::Presence;
use super::provisioning::is_provisioned_alike;
use super::storage::StorageWatch;
use crate::policy::module_piece;
use crate::recovery::lacks_revocations;
use crate::state::State;

/// The most observations that are held for one link between two polls.
const MAX_OBSERVATIONS: usize = 4 * MAX_REPORTED;
/// How long an earlier state is kept for a process that does not renew its lease.
const MAX_BASE_AGE: Duration = REFRESH_INTERVAL.saturating_mul(2);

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
    /// Whether it is owed a renewal for which it has not asked, as at the end of a recovery.
    pub(super) is_owed: bool,
    /// How many more recovery copies it may hand in. `None` until it has been asked for them.
    pub(super) recovery_copies_allowed: Option<usize>,
    /// How its presence has changed since that was last given out, if it has.
    presence_change: Option<PresenceChange>,
    /// The number of its request to renew its lease, until it is answered.
    pub(super) request: Option<u64>,
    /// Whether a change has been made that may concern it.
    pub(super) is_stale: bool,
    /// The revision and the time of the last snapshot or delta that it was sent.
    sent: Option<(u64, Time)>,
    /// The head in that. The process may since have shown a later one, which it had from a relay.
    sent_head: Option<PolicyHead>,
    /// A state and a time whose snapshot has the config that it holds. Without one, it is sent a whole snapshot.
    base: Option<(Arc<State>, Time)>,
    /// The last revision at which it was found to have been sent all that it should hold.
    checked: u64,
    /// The revision that the process last reported as its own.
    confirmed: u64,
    pub(super) observations: Vec<Observation>,
    pub(super) storage: StorageWatch,
}

impl ManagementSession {
    pub(super) fn new(SignerId { node, instance }: SignerId, generation: u32, now: Time) -> Self {
        Self {
            presence: Presence {
                node,
                instance,
                is_connected: true,
                leased_at: now,
                confirmed: 0,
                report: Arc::default(),
            },
            generation: Some(generation),
            fetch: None,
            head: None,
            is_head_checked: false,
            is_owed: false,
            recovery_copies_allowed: None,
            presence_change: Some(PresenceChange::Reported),
            request: None,
            is_stale: false,
            sent: None,
            sent_head: None,
            base: None,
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

    /// Whether the process has taken up the last that it was sent.
    pub(super) fn has_confirmed(&self) -> bool {
        self.sent.is_none_or(|(revision, _)| self.confirmed >= revision)
    }

    pub(super) fn confirm(&mut self, revision: u64) {
        self.confirmed = revision;
    }

    pub(super) fn note_presence(&mut self, change: PresenceChange) {
        self.presence_change = self.presence_change.max(Some(change));
    }

    /// Lets go of a state that is old, so that a process which renews nothing cannot keep it in memory.
    pub(super) fn forget_old_base(&mut self, state: &State, now: Time) {
        self.base.take_if(|(base, at)| base.revision() != state.revision() && now.distance(*at) > MAX_BASE_AGE);
    }

    /// The next message that is due and is not a snapshot or a delta.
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
    pub(super) fn poll_in_recovery(&mut self, state: &Arc<State>, now: Time) -> Option<FromAuthority> {
        let node = state.node(self.presence.node)?;
        // A recovery replaces records wholesale.
        self.base.take_if(|_| node.revoked_at.is_none());
        let has_later_head = self.head.iter().any(|held| PolicyHead::rank_of(held) > PolicyHead::rank_of(state.head()));
        if node.revoked_at.is_some() && node.kind == NodeKind::Member && !has_later_head {
            return self.poll(state, now);
        }
        self.generation.filter(|_| self.is_checked())?;
        self.request.take()?;
        self.is_owed = true;
        Some(FromAuthority::Recovering { is_behind: lacks_revocations(state, self.head.as_ref()?) })
    }

    /// What the process lacks, if it has asked for a renewal or its node's config has changed.
    pub(super) fn poll(&mut self, state: &Arc<State>, now: Time) -> Option<FromAuthority> {
        self.generation.filter(|_| self.is_checked() && self.presence.is_connected)?;
        let is_asked = self.request.is_some() || self.is_owed;
        (is_asked || (self.is_stale && self.sent.is_some())).then_some(())?;
        let node = state.node(self.presence.node).filter(|node| node.has_joined())?;
        let earlier = self.base.replace((state.clone(), now));
        let earlier = earlier.as_ref().map(|(before, then)| (&**before, *then));
        let delta = earlier.and_then(|earlier| state.delta(earlier, node.id, now));
        let is_same = match &delta {
            Some(delta) => delta.is_renewal(),
            None => earlier.is_some_and(|earlier| is_provisioned_alike(earlier, (state, now), node.id)),
        };
        (self.checked, self.is_stale, self.is_owed) = (state.revision(), false, false);
        if is_same && !is_asked {
            return None;
        }
        let (answers, held) = (self.request.take(), std::mem::replace(&mut self.sent_head, state.head().clone()));
        self.head = Some(state.head().clone());
        let has_logs = self.presence.report.storage.is_some();
        self.note_presence(if has_logs && answers.is_none() {
            PresenceChange::Confirmed
        } else {
            PresenceChange::Leased
        });
        self.presence.leased_at = now;
        Some(match delta.zip(self.sent.replace((state.revision(), now))) {
            Some((delta, base)) => {
                let head = state.head().clone().filter(|head| Some(head) != held.as_ref());
                FromAuthority::Delta { delta: Delta { base, head, ..delta }.into(), answers }
            }
            None => FromAuthority::Snapshot { snapshot: state.snapshot(node.id, now)?.into(), answers },
        })
    }

    /// Its presence, if that has changed.
    pub(super) fn poll_presence(&mut self) -> Option<(Presence, PresenceChange)> {
        if self.has_confirmed() && std::mem::replace(&mut self.presence.confirmed, self.checked) != self.checked {
            self.note_presence(PresenceChange::Confirmed);
        }
        self.presence_change.take().map(|change| (self.presence.clone(), change))
    }

    /// Reports each run that has changed, or gone, since the process's last report.
    pub(super) fn observe_runs(&mut self, now_running: &[RunReport]) {
        let report = self.presence.report.clone();
        let before = &report.publishing;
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
