//! The state of a subscription, how snapshots change it, and what it reports about itself.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use sealbus_crypto::Stack;
use sealbus_crypto::module::Library;
use sealbus_model::{Domain, Filter, Rate, RunId, StreamId, Time, ViewId};

use super::admit::AdmittedBatch;
use super::cipher_cache::CipherCache;
use super::keyring::Keyring;
use super::last::LastValues;
use super::partitions::ErasureId;
use super::rights::SubscriberRights;
use super::route_readers::{HeldFrame, RouteChange, RouteId, RouteReader, RouteReaders, RouteState, WaitReason};
use crate::wire::demand::Lane;
use crate::wire::management::PathReport;
use crate::wire::notice::{Notice, StoredNotice};
use crate::wire::position::{InitialAccess, Position};
use crate::wire::routing::RouteRole;
use crate::wire::snapshot::{Expiry, HeldKey, Snapshot};

/// A subscriber's choice among the events that it is granted.
#[derive(Debug, Clone, Default)]
pub struct Selection {
    /// The filters. An event is wanted if any matches, or if there are none.
    pub filters: Vec<Filter>,
    /// A lower rate to thin the stream to. `None` for every event.
    pub rate: Option<Rate>,
    /// Whether to read only what is stored already.
    pub stops_at_end: bool,
}

/// The state machine of one subscription that reads sealed batches from relays or a carrier.
pub struct SubscriberState {
    /// The member's own domain, from which publishers are named.
    pub(super) home: Domain,
    pub(super) rights: SubscriberRights,
    pub(super) is_revoked: bool,
    pub(super) filters: Vec<Filter>,
    /// The lanes that its routes were asked for, and whether its rights or its filters have changed since.
    pub(super) asked: Vec<Lane>,
    are_lanes_stale: bool,
    /// `None` unless it is starting from the last values.
    pub(super) last: Option<LastValues>,
    /// The erasures that a notice has named since it began.
    erasures_told: BTreeSet<ErasureId>,
    pub(super) rate: Option<Rate>,
    /// Whether it goes on past what is stored already.
    pub(super) follows: bool,
    /// When it began, if it stops at the end of the log.
    pub(super) ends_as_of: Option<Time>,
    pub(super) has_ended: bool,
    /// When a start from "now" had first read all that every publisher's relay had.
    pub(super) sources_heard_at: Option<Time>,
    /// The start of the present wait for a frame. `None` while frames flow.
    pub(super) quiet_since: Option<Time>,
    pub(super) ticked_at: Time,
    /// The latest time of any tick, which stays when the clock is set back.
    pub(super) latest_tick_at: Time,
    /// When a route last went on after a long wait for the authority. Its backlog is then still to come.
    pub(super) resumed_at: Time,
    /// In a broker, the numbered runs that have ended since subscribers were last told.
    pub(crate) ended_runs: Vec<RunId>,
    pub(super) position: Position,
    pub(super) ciphers: CipherCache,
    /// The newest key under which a batch has been accepted: the policy version that brought it, its stack, and its
    /// view and version.
    pub(super) key_in_use: Option<(u64, Stack, (ViewId, u32))>,
    pub(super) notices: VecDeque<Notice>,
    /// The policy version of the last narrowing that a notice has reported. One notice stands for all its batches.
    pub(super) reported_narrowing: Option<u64>,
    pub(super) readers: RouteReaders,
    /// The routes to open or close, which `poll_route_action` has yet to return.
    pub(super) changes: VecDeque<RouteChange>,
    /// The batch whose events are being handed out, its route, and the offset at which that route resumes after it.
    pub(super) draining: Option<(AdmittedBatch, RouteId, u64)>,
    /// How far the stream has been read, in sealing time. Silence is measured against this and not the present, so that
    /// a backlog does not look like silence.
    pub(super) read_through: Time,
    /// The value of `read_through` when runs were last checked for silence.
    pub(super) reviewed_at: Time,
    /// When a batch last came that no other route had brought.
    pub(super) last_first_copy_at: Time,
    /// The same, moved on by the pauses since then in which the subscription was not read. The end of the reading waits
    /// by this, since it drops whatever is queued.
    pub(super) waiting_since: Time,
    /// When there was last a reason to read the spare routes.
    pub(super) loss_suspected_at: Option<Time>,
}

impl SubscriberState {
    /// Begins a subscription at `position`, if the snapshot allows it. It has no routes until `set_routes`.
    pub fn begin(
        home: Domain,
        stream: StreamId,
        snapshot: &Snapshot,
        mut position: Position,
        selection: Selection,
        library: Option<Arc<dyn Library>>,
        now: Time,
    ) -> Result<Self, Expiry> {
        let mut subscription = Self {
            rights: SubscriberRights::new(snapshot, stream, &home, Keyring::default()).ok_or(Expiry::Revoked)?,
            home,
            is_revoked: false,
            filters: selection.filters,
            asked: Vec::new(),
            are_lanes_stale: true,
            last: None,
            erasures_told: BTreeSet::new(),
            rate: selection.rate,
            follows: !selection.stops_at_end,
            ends_as_of: selection.stops_at_end.then_some(now),
            has_ended: false,
            sources_heard_at: None,
            quiet_since: None,
            ticked_at: now,
            latest_tick_at: now,
            resumed_at: Time::MIN,
            ended_runs: Vec::new(),
            notices: position.unreported.drain(..).map(|kept| kept.0).collect(),
            position,
            ciphers: CipherCache::new(snapshot.modules(library)),
            key_in_use: None,
            reported_narrowing: None,
            readers: RouteReaders::default(),
            changes: VecDeque::new(),
            draining: None,
            read_through: Time::MIN,
            reviewed_at: Time::MIN,
            last_first_copy_at: now,
            waiting_since: now,
            loss_suspected_at: None,
        };
        let SubscriberRights { stream, issued_at, runs, .. } = &subscription.rights;
        subscription.position.begin(stream, *issued_at, runs);
        subscription.position.correct_start(snapshot.issued_at, now);
        let runs = subscription.position.publishers.values_mut().flat_map(|known| known.runs.values_mut());
        runs.for_each(|run| run.excused_at = None);
        subscription.note_access();
        subscription.note_erasures();
        subscription.follow_lanes();
        subscription.last = LastValues::begin(&mut subscription.position, now);
        Ok(subscription)
    }

    /// Whether a batch has begun to wait for the authority since this was last called. If so, ask for a new snapshot.
    pub fn needs_new_snapshot(&mut self) -> bool {
        self.awaiting_authority()
            .map(|held| !std::mem::replace(&mut held.is_asked, true))
            .fold(false, |any, new| any | new)
    }

    /// Adds, for the next `update`, the keys of snapshots that came and went while the application was not reading.
    pub fn add_keys(&mut self, keyring: Keyring) {
        self.rights.keyring.extend(keyring);
    }

    /// Applies a new snapshot. `is_answer` says that it was asked for after `needs_new_snapshot` was last true.
    pub fn update(&mut self, snapshot: &Snapshot, is_answer: bool) {
        match SubscriberRights::new(
            snapshot,
            self.rights.stream.id,
            &self.home,
            std::mem::take(&mut self.rights.keyring),
        ) {
            Some(mut rights) => {
                self.rights.broker_access.into_iter().for_each(|broker_access| rights.confine(broker_access));
                rights.partitions.narrow(&self.filters);
                (self.rights, self.are_lanes_stale) = (rights, true);
            }
            None => self.is_revoked = true,
        }
        if self.ciphers.modules.banned != snapshot.config.banned {
            self.ciphers = CipherCache::new(snapshot.modules(self.ciphers.modules.library.clone()));
        }
        self.position.correct_start(snapshot.issued_at, self.latest_tick_at);
        self.note_access();
        self.note_erasures();
        self.follow_lanes();
        if self.awaiting_authority().any(|held| held.is_reported) {
            self.resumed_at = self.ticked_at;
        }
        for held in self.awaiting_authority() {
            held.wait = WaitReason::Recheck;
            held.answered_at = held.answered_at.or((is_answer && held.is_asked).then_some(snapshot.issued_at));
        }
    }

    pub fn set_filters(&mut self, filters: Vec<Filter>) {
        (self.filters, self.are_lanes_stale) = (filters, true);
        self.follow_lanes();
    }

    /// Brings the position and the routes into line with the lanes that are to be read, once no batch is being handed out.
    pub(super) fn follow_lanes(&mut self) {
        if self.draining.is_some() || !std::mem::take(&mut self.are_lanes_stale) {
            return;
        }
        self.rights.partitions.narrow(&self.filters);
        let (rights, narrowed) = (&self.rights, self.rights.partitions.narrowed());
        let earlier = std::mem::replace(&mut self.position.narrowed, narrowed);
        if earlier != self.position.narrowed {
            for known in self.position.publishers.values_mut() {
                for (at, place) in known.lanes.iter_mut().filter_map(|(run, place)| Some((known.runs.get(run)?, place)))
                {
                    let (wanted, before) = (rights.partitions.lanes_of(&at.interval), place.lanes.len());
                    let was_whole =
                        |lane: &Lane| !earlier.iter().any(|old| (old.view, old.granted) == (lane.view, lane.granted));
                    let is_new =
                        |lane: &Lane| !(earlier.contains(lane) || (lane.path == lane.granted && was_whole(lane)));
                    place.lanes.retain(|one| {
                        one.lane.0 != at.interval.view || wanted.iter().any(|lane| lane.path == one.lane.1)
                    });
                    if wanted.iter().any(is_new) || place.lanes.len() < before {
                        place.owed_since = place.owed_since.max(at.sealed_at + Duration::from_nanos(1));
                    }
                }
            }
            // Relays have passed over what only other filters want, so they must go back to each run's last batch.
            (!earlier.is_empty()).then(|| self.position.bookmarks.clear());
        }
        let asked = rights.partitions.to_ask_for(rights.all_intervals());
        if std::mem::replace(&mut self.asked, asked) != self.asked {
            let open = self.readers.all.values_mut().filter(|reader| reader.state != RouteState::Closed);
            self.changes.extend(open.flat_map(RouteReader::reopen));
        }
    }

    /// Gives a notice of each erasure that has come since the subscription began.
    fn note_erasures(&mut self) {
        let policy = self.rights.stream.policy;
        let told = self.position.erasures_told.filter(|_| self.rights.partitions.fields().is_some());
        Vec::from_iter(self.rights.partitions.erasures_after(told.unwrap_or(u64::MAX)))
            .into_iter()
            .for_each(|order| self.tell_of_erasure(order));
        self.position.erasures_told = self.rights.partitions.fields().map(|_| policy.max(told.unwrap_or(0)));
    }

    pub(super) fn tell_of_erasure(&mut self, order: ErasureId) {
        if self.erasures_told.insert(order) {
            self.notices.extend(self.rights.partitions.notice_of(order));
        }
    }

    /// Fails if the member may not read at this time.
    pub fn check(&self, now: Time) -> Result<(), Expiry> {
        if self.is_revoked { Err(self.rights.validity.cause_of_removal(now)) } else { self.rights.validity.check(now) }
    }

    /// Whether the routes have given all that they had, in a subscription that stops at the end.
    pub(super) fn has_read_all(&self, now: Time) -> bool {
        let is_read = |reader: &RouteReader| {
            reader.state == RouteState::Closed && (reader.route.duty != RouteRole::Spare || reader.asked_at.is_some())
        };
        self.draining.is_none()
            && self.readers.each_source(is_read)
            && !self.readers.may_bring_more(self.waiting_since, now)
    }

    /// Where to resume so as to get exactly the events and notices that `poll` has not yet returned.
    pub fn position(&self) -> Position {
        let unreported = self.notices.iter().cloned().map(StoredNotice).collect();
        let position = self.last.as_ref().map_or_else(|| self.read_position(), |last| last.start.clone());
        Position { unreported, erasures_told: self.position.erasures_told, ..position }
    }

    /// How far the stream has been read.
    pub(super) fn read_position(&self) -> Position {
        let mut position = self.position.clone();
        if let Some((admitted, ..)) = &self.draining {
            position.set_run(admitted.header.signer_id(), admitted.header.run, admitted.before);
            position.set_lanes(admitted.header.signer_id(), admitted.header.run, admitted.lanes_so_far());
        }
        position
    }

    /// Whether all that was stored when the routes last connected has been passed in.
    pub fn is_caught_up(&self, now: Time) -> bool {
        self.last.is_none() && self.has_read_backlog(now)
    }

    pub(super) fn has_read_backlog(&self, now: Time) -> bool {
        let has_all = |reader: &RouteReader| {
            reader.state == RouteState::CaughtUp || (!self.follows && reader.state == RouteState::Closed)
        };
        self.readers.each_source(has_all) && !self.readers.may_bring_more(self.waiting_since, now)
    }

    /// Whether every source of publishers can be reached by a route for which `is_up` is true.
    pub fn is_served(&self, is_up: impl Fn(RouteId) -> bool) -> bool {
        let is_read = |reader: &RouteReader| !self.follows && reader.has_whole_log;
        self.readers.each_source(|reader| is_read(reader) || (reader.state != RouteState::Closed && is_up(reader.id)))
    }

    /// The health of each route.
    pub fn paths(&self) -> Vec<PathReport> {
        self.readers.report()
    }

    pub(super) fn needs_authority(&self) -> bool {
        self.readers.all.values().any(RouteReader::awaits_authority)
    }

    pub(super) fn awaiting_authority(&mut self) -> impl Iterator<Item = &mut HeldFrame> {
        self.readers
            .all
            .values_mut()
            .filter_map(|reader| reader.held.as_mut())
            .filter(|held| held.wait == WaitReason::Authority)
    }

    /// The stack of the newest key under which a batch has been accepted.
    pub fn stack_in_use(&self) -> Option<&Stack> {
        self.key_in_use.as_ref().map(|(_, stack, _)| stack)
    }

    /// The view and version of the newest key under which a batch has been accepted.
    pub fn key_in_use(&self) -> Option<(ViewId, u32)> {
        self.key_in_use.as_ref().map(|(.., key)| *key)
    }

    pub(super) fn note_stack(&mut self, admitted: &AdmittedBatch) {
        let key = self.rights.key(admitted.after.interval.view, admitted.key_version);
        let is_newer = |key: &&HeldKey| self.key_in_use.as_ref().is_none_or(|(policy, ..)| *policy < key.from_policy);
        if let Some(key) = key.filter(is_newer) {
            self.key_in_use = Some((key.from_policy, key.stack.clone(), (key.view, key.version)));
        }
    }

    /// Records the member's access in the position, with a notice if it was interrupted. Losing its last grant ends all
    /// of a member's access intervals, so whatever it had not read by then is gone.
    pub(super) fn note_access(&mut self) {
        let granted_since = self.rights.granted_since;
        if self.position.access.is_none_or(|access| access.granted_since != granted_since) {
            let (first_policy, began_policy) = (self.rights.first_policy(), self.rights.stream.policy);
            let earlier = self.position.access.replace(InitialAccess { granted_since, first_policy, began_policy });
            self.notices.extend(earlier.map(|_| Notice::AccessInterrupted {}));
        }
    }
}
