//! Making, applying and opening the saved position of a broker's subscriber. `wire/broker/place.rs` defines its data.

use std::collections::BTreeMap;
use std::time::Duration;

use sealbus_crypto::exchange::Envelope;
use sealbus_model::{NodeId, RunId, Time};

use crate::wire;
use crate::wire::broker::{BrokerPosition, Progress, SealedRun};
use crate::wire::position::{InitialAccess, Position, RunPosition};
use crate::wire::snapshot::ListedRun;

/// The most runs in a place. Past this many the oldest is forgotten, and the place then begins after it.
const MAX_RUNS: usize = 16_384;
/// The age within which forgetting a run may skip events, since other publishers may well have some on their way from
/// then.
const RECENT: Duration = Duration::from_secs(3600);
const MAX_REPORTED_ABSENT: usize = 4096;

impl BrokerPosition {
    /// Makes a place from a position that has read nothing.
    pub fn new(start: Position) -> Self {
        Self { position: start, runs: BTreeMap::new() }
    }

    /// Applies an update. Returns the runs that it has forgotten, and whether one was so recent that other events may
    /// be skipped for it.
    pub fn apply(&mut self, progress: Progress) -> (Vec<RunId>, bool) {
        let position = &mut self.position;
        (position.bookmarks, position.access) = (progress.bookmarks, progress.access.or(position.access));
        if position.reported_absent.len() > MAX_REPORTED_ABSENT {
            position.reported_absent.clear();
        }
        position.reported_absent.extend(progress.reported_absent);
        self.runs.extend(progress.runs);
        let mut times: Vec<Time> = self.runs.values().map(|(at, _)| *at).collect();
        let crowded_out = times.len().checked_sub(MAX_RUNS + 1).map(|last| *times.select_nth_unstable(last).1);
        let through = progress.forget_through.max(crowded_out.unwrap_or(Time::MIN));
        let forgotten: Vec<_> = self.runs.extract_if(.., |_, (at, _)| *at <= through).collect();
        if let Some(last) = forgotten.iter().map(|(_, (at, _))| *at).max() {
            let floor = last + Duration::from_nanos(1);
            (position.since, position.accept_from) = (position.since.max(floor), position.accept_from.max(floor));
        }
        let is_recent = crowded_out.is_some_and(|at| at > progress.as_of - RECENT);
        (forgotten.into_iter().map(|(run, _)| run).collect(), is_recent)
    }

    /// Whether the run has finished, and should have been seen or accounted for by now.
    pub(super) fn lacks(&self, listed: &ListedRun) -> bool {
        let Position { since, access, reported_absent, .. } = &self.position;
        listed.end_sealed_at.is_some_and(|at| at >= *since)
            && access.is_some_and(|access| listed.policy >= access.first_policy)
            && !self.remembers(listed.run)
            && !reported_absent.contains(&(listed.run, true))
    }

    /// Records that a notice names this run, as a gap if `is_lost`. Returns whether no such notice has been given
    /// before.
    pub(super) fn note_absent(&mut self, run: RunId, is_lost: bool) -> bool {
        self.position.reported_absent.insert((run, is_lost))
    }

    pub(super) fn remembers(&self, run: RunId) -> bool {
        self.runs.contains_key(&run)
    }

    /// Decrypts the place into a position. A run that does not open is left out, and so counts as never seen.
    pub(super) fn open(mut self, envelope: &Envelope, access: InitialAccess) -> Position {
        self.position.publishers.clear();
        self.position.unreported.clear();
        self.position.reported_absent =
            self.position.reported_absent.into_iter().take(2 * MAX_REPORTED_ABSENT).collect();
        let open = |(run, (_, sealed)): (&RunId, &SealedRun)| {
            let (signer, at): (NodeId, RunPosition) =
                wire::decode(&envelope.open(sealed, run.as_bytes()).ok()?).ok()?;
            Some((signer, *run, at))
        };
        self.position.adopt(self.runs.iter().take(MAX_RUNS).filter_map(open), access);
        self.position
    }
}

impl Progress {
    /// The update from `before` to `after`, or `None` if nothing has moved. `is_own` says that it is for one
    /// subscriber, and `memory` is how long runs are remembered.
    pub(super) fn between(
        before: &Position,
        after: &Position,
        is_own: bool,
        envelope: &Envelope,
        as_of: Time,
        memory: Duration,
    ) -> Option<Self> {
        let stage = |at: &RunPosition| (at.next_batch, at.state);
        let moved = after
            .runs()
            .filter(|(signer, run, at)| before.run(*signer, *run).is_none_or(|old| stage(&old) != stage(at)));
        let seal = |(signer, run, at): (NodeId, RunId, RunPosition)| {
            (run, (at.sealed_at, envelope.seal(wire::encode(&(signer, at)), run.as_bytes())))
        };
        let progress = Self {
            bookmarks: after.bookmarks.clone(),
            access: after.access.filter(|_| is_own),
            reported_absent: &after.reported_absent - &before.reported_absent,
            runs: moved.map(seal).collect(),
            as_of,
            forget_through: as_of - memory,
        };
        let is_still = (&before.bookmarks, before.access) == (&after.bookmarks, after.access);
        (!is_still || !progress.runs.is_empty() || !progress.reported_absent.is_empty()).then_some(progress)
    }
}
