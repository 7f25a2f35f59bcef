//! Making, applying and opening the saved position of a broker's subscriber. `wire/broker/place.rs` defines its data.

use std::collections::BTreeMap;
use std::time::Duration;

use sealbus_crypto::exchange::Envelope;
use sealbus_model::{RunId, SignerId, Time};

use crate::wire;
use crate::wire::broker::{Beginning, BrokerPosition, DeliveredEvent, Progress, SealedRun};
use crate::wire::position::{InitialAccess, Position, RunPosition};
use crate::wire::snapshot::ListedRun;

/// The most runs in a place. Past this many the oldest is forgotten, and the place then begins after it.
const MAX_RUNS: usize = 16_384;
/// The age within which forgetting a run may skip events, since other publishers may well have some on their way from
/// then.
const RECENT: Duration = Duration::from_secs(3600);
const MAX_REPORTED_ABSENT: usize = 4096;
/// How many last events an opening has room for, beyond one for each run of its place, and the room for each.
const NEW_RUNS: usize = 128;
const LAST_EVENT_BYTES: usize = 64;

impl BrokerPosition {
    /// Makes a place from a position that has read nothing.
    pub fn new(start: Position) -> Self {
        Self { position: start, runs: BTreeMap::new(), ahead: BTreeMap::new() }
    }

    /// Records an event that has been delivered, so that the broker does not send it again.
    pub fn note_event(&mut self, event: &DeliveredEvent) {
        let (view, has_room) = (event.numbering.view(), self.ahead.len() < MAX_RUNS);
        match self.ahead.get_mut(&event.run) {
            Some(last) if event.order.0 > last.0.0 || (event.order > last.0 && view == last.1) => {
                *last = (event.order, view)
            }
            None if has_room => _ = self.ahead.insert(event.run, (event.order, view)),
            _ => {}
        }
    }

    /// Leaves out the last events that an opening has no room for, whose runs are then repeated to the subscriber.
    /// Returns the room that the place is given, which does not depend on what has been delivered.
    pub(super) fn fit_for_opening(&mut self) -> usize {
        let (ahead, room) = (std::mem::take(&mut self.ahead), self.runs.len() + NEW_RUNS);
        let length = wire::encode(self).len();
        self.ahead = ahead.into_iter().take(room).collect();
        length + room * LAST_EVENT_BYTES
    }

    /// Applies an update. Returns the runs of which nothing that was delivered can come again, and whether it has
    /// forgotten one so recent that other events may be skipped for it.
    pub fn apply(&mut self, progress: Progress) -> (Vec<RunId>, bool) {
        let position = &mut self.position;
        (position.bookmarks, position.access) = (progress.bookmarks, progress.access.or(position.access));
        if position.reported_absent.len() > MAX_REPORTED_ABSENT {
            position.reported_absent.clear();
        }
        position.reported_absent.extend(progress.reported_absent);
        position.merge_histories(progress.histories.iter().map(|(signer, history)| (*signer, history)));
        if let Some(Beginning { start, since, accept_from, forgotten_through }) = progress.beginning {
            (position.start, position.since, position.accept_from) = (start, since, accept_from);
            position.forgotten_through = forgotten_through;
        }
        for ((run, _), next_batch) in progress.runs.iter().zip(progress.next_batches) {
            if self.ahead.get(run).is_some_and(|((batch, _), _)| *batch < next_batch) {
                self.ahead.remove(run);
            }
        }
        self.runs.extend(progress.runs);
        progress.ended.iter().for_each(|run| _ = (self.runs.remove(run), self.ahead.remove(run)));
        let mut times: Vec<Time> = self.runs.values().map(|(at, _)| *at).collect();
        let crowded_out = times.len().checked_sub(MAX_RUNS + 1).map(|last| *times.select_nth_unstable(last).1);
        let through = progress.forget_through.max(crowded_out.unwrap_or(Time::MIN));
        let forgotten: Vec<_> = self.runs.extract_if(.., |_, (at, _)| *at <= through).collect();
        if let Some(last) = forgotten.iter().map(|(_, (at, _))| *at).max() {
            position.since = position.since.max(last + Duration::from_nanos(1));
            position.forgotten_through = position.forgotten_through.max(Some(last));
        }
        let is_recent = crowded_out.is_some_and(|at| at > progress.as_of - RECENT);
        let passed = forgotten.into_iter().map(|(run, _)| run).filter(|run| !self.ahead.contains_key(run));
        (passed.chain(progress.ended).collect(), is_recent)
    }

    /// Whether the run has finished, and should have been seen or accounted for by now.
    pub(super) fn lacks(&self, listed: &ListedRun) -> bool {
        let Position { access, reported_absent, .. } = &self.position;
        listed.end_sealed_at.is_some_and(|at| at >= self.position.runs_owed_since(listed.publisher))
            && self.position.lacks(listed)
            && access.is_some_and(|access| listed.policy >= access.first_policy)
            && !self.runs.contains_key(&listed.run)
            && !reported_absent.contains(&(listed.run, true))
    }

    /// Records that a notice names this run, as a gap if `is_lost`. Returns whether no such notice has been given
    /// before.
    pub(super) fn note_absent(&mut self, listed: &ListedRun, is_lost: bool) -> bool {
        self.position.note_absent(listed, is_lost, listed.serial)
    }

    /// Whether it has a place in the log, which one from "now" lacks until the broker has caught up.
    pub fn is_placed(&self) -> bool {
        self.position.is_placed()
    }

    pub(super) fn remembers(&self, run: RunId) -> bool {
        self.runs.contains_key(&run) || self.ahead.contains_key(&run)
    }

    /// Decrypts the place into a position. A run that does not open is left out, and so counts as never seen.
    pub(super) fn open(mut self, envelope: &Envelope, access: InitialAccess) -> Position {
        // The subscriber wrote these, so they are rebuilt within their limits.
        let given = std::mem::take(&mut self.position.publishers);
        let (homes, instances): (Vec<_>, Vec<_>) = given.iter().partition(|(signer, _)| signer.instance == 0);
        let given = homes.into_iter().chain(instances.into_iter().rev().take(MAX_RUNS));
        self.position.merge_histories(given.map(|(signer, known)| (*signer, &known.history)));
        self.position.unreported.clear();
        self.position.reported_absent =
            self.position.reported_absent.into_iter().take(2 * MAX_REPORTED_ABSENT).collect();
        let open = |(run, (_, sealed)): (&RunId, &SealedRun)| {
            let (signer, at): (SignerId, RunPosition) =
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
        (after, ended): (&Position, Vec<RunId>),
        is_own: bool,
        envelope: &Envelope,
        as_of: Time,
        memory: Duration,
    ) -> Option<Self> {
        let stage = |at: &RunPosition| (at.next_batch, at.state);
        let moved: Vec<_> = after
            .runs()
            .filter(|(signer, run, at)| before.run(*signer, *run).is_none_or(|old| stage(&old) != stage(at)))
            .collect();
        let seal = |(signer, run, at): (SignerId, RunId, RunPosition)| {
            (run, (at.sealed_at, envelope.seal(wire::encode(&(signer, at)), run.as_bytes())))
        };
        let changed =
            after.histories().filter(|(signer, history)| before.history(*signer).as_deref() != Some(*history));
        let progress = Self {
            bookmarks: after.bookmarks.clone(),
            access: after.access.filter(|_| is_own),
            reported_absent: &after.reported_absent - &before.reported_absent,
            next_batches: moved.iter().map(|(.., at)| at.next_batch).collect(),
            runs: moved.into_iter().map(seal).collect(),
            ended,
            histories: changed
                .map(|(signer, history)| (signer, history.since(before.history(signer).as_deref())))
                .collect(),
            beginning: is_own.then(|| Beginning::of(after)),
            as_of,
            forget_through: as_of - memory,
        };
        let place = |position: &Position| (position.bookmarks.clone(), position.access, Beginning::of(position));
        let is_empty = progress.runs.is_empty() && progress.reported_absent.is_empty();
        let is_empty = is_empty && progress.ended.is_empty() && progress.histories.is_empty();
        (place(before) != place(after) || !is_empty).then_some(progress)
    }
}

impl Beginning {
    fn of(&Position { start, since, accept_from, forgotten_through, .. }: &Position) -> Self {
        Self { start, since, accept_from, forgotten_through }
    }
}
