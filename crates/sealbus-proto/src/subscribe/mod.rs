//! One subscription: batches in from any transport, and each event out once and in order, or a notice.
//!
//! The transport is not trusted. Carry out what [`Subscribing::poll_order`] says, call [`Subscribing::poll`] until it
//! has no delivery, and then pass one frame to [`Subscribing::handle`].

mod admit;
mod delivery;
mod handover;
mod keyring;
mod lanes;
mod merge;
mod openers;
mod place;
mod position;
mod rights;
mod silence;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use admit::Admitted;
pub use delivery::{Delivery, Fault, Notice, Received};
pub use keyring::Keyring;
pub use lanes::RouteId;
use lanes::{Change, Held, Lane, LaneState, Lanes, Wait};
pub use merge::Order;
use openers::Openers;
pub use place::{Place, Progress};
pub(crate) use position::Access;
pub use position::Position;
use rights::Rights;
use sealbus_crypto::Stack;
use sealbus_crypto::module::Library;
use sealbus_model::{Domain, Filter, Parsed, Rate, StreamId, Time, ViewId};
pub use silence::SILENCE;

use crate::wire::management::PathReport;
use crate::wire::notice::KeptNotice;
use crate::wire::routing::Duty;
use crate::wire::snapshot::{Expiry, HeldKey, Snapshot};

/// How long a batch waits for the authority before a notice says so.
const PATIENCE: Duration = Duration::from_secs(3);
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);

/// Which of the granted events are wanted.
#[derive(Debug, Clone, Default)]
pub struct Selection {
    /// An event is wanted if any matches, or if there are none.
    pub filters: Vec<Filter>,
    pub rate: Option<Rate>,
    /// Only what is stored already.
    pub stops_at_end: bool,
}

pub struct Subscribing {
    home: Domain,
    rights: Rights,
    is_revoked: bool,
    filters: Vec<Filter>,
    rate: Option<Rate>,
    follows: bool,
    position: Position,
    openers: Openers,
    /// The newest key under which a batch has been accepted: the policy version that brought it, its stack, and its name.
    key_in_use: Option<(u64, Stack, (ViewId, u32))>,
    notices: VecDeque<Notice>,
    /// The policy version of the last narrowing that a notice has told of. One notice stands for all its batches.
    told_of_narrowing: Option<u64>,
    lanes: Lanes,
    changes: VecDeque<Change>,
    /// The batch whose events are being handed out, its lane, and where that resumes after it.
    draining: Option<(Admitted, RouteId, u64)>,
    /// How far the stream has been read, in sealing time. Silence is measured against this and not the present, so
    /// that a backlog does not look like it.
    read_through: Time,
    reviewed_at: Time,
    /// When the last first copy of a batch came.
    news_at: Time,
    /// When there was last a reason to look at what the spare routes have.
    doubted_at: Option<Time>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Polled {
    Delivery(Delivery),
    NeedsInput,
    /// Ask the authority for a snapshot, and pass it to `update`. Other lanes may still take input.
    NeedsAuthority,
}

impl Subscribing {
    /// It has no routes until `set_routes`.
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
            rights: Rights::new(snapshot, stream, &home, Keyring::default()).ok_or(Expiry::Revoked)?,
            home,
            is_revoked: false,
            filters: selection.filters,
            rate: selection.rate,
            follows: !selection.stops_at_end,
            notices: position.unreported.drain(..).map(|kept| kept.0).collect(),
            position,
            openers: Openers::new(snapshot.modules(library)),
            key_in_use: None,
            told_of_narrowing: None,
            lanes: Lanes::default(),
            changes: VecDeque::new(),
            draining: None,
            read_through: Time::MIN,
            reviewed_at: Time::MIN,
            news_at: now,
            doubted_at: None,
        };
        subscription.note_access();
        Ok(subscription)
    }

    /// Whether a batch has begun to wait for the authority since this was last called. If so, ask it afresh.
    pub fn has_new_question(&mut self) -> bool {
        self.awaiting_authority()
            .map(|held| !std::mem::replace(&mut held.is_asked, true))
            .fold(false, |any, new| any | new)
    }

    /// Adds, for the next `update`, the keys of snapshots that came and went while the application was not reading.
    pub fn add_keys(&mut self, keyring: Keyring) {
        self.rights.keyring.extend(keyring);
    }

    /// Takes up a new snapshot. `is_answer` says that it was asked for after `has_new_question` was last true.
    pub fn update(&mut self, snapshot: &Snapshot, is_answer: bool) {
        match Rights::new(snapshot, self.rights.stream.id, &self.home, std::mem::take(&mut self.rights.keyring)) {
            Some(mut rights) => {
                self.rights.window.into_iter().for_each(|window| rights.confine(window));
                self.rights = rights;
            }
            None => self.is_revoked = true,
        }
        if self.openers.modules.banned != snapshot.config.banned {
            self.openers = Openers::new(snapshot.modules(self.openers.modules.library.clone()));
        }
        self.note_access();
        for held in self.awaiting_authority() {
            held.wait = Wait::Turn;
            held.answered_at = held.answered_at.or((is_answer && held.is_asked).then_some(snapshot.issued_at));
        }
    }

    pub fn set_filters(&mut self, filters: Vec<Filter>) {
        self.filters = filters;
    }

    pub fn check(&self, now: Time) -> Result<(), Expiry> {
        if self.is_revoked { Err(Expiry::Revoked) } else { self.rights.validity.check(now) }
    }

    /// Call this about once a second while no batch is arriving.
    pub fn handle_waiting(&mut self, now: Time) {
        // A relay can make up a batch that seems to need the authority, so it counts only if no route does without.
        if self.lanes.each_source(|lane| !lane.awaits_authority() && lane.state == LaneState::CaughtUp)
            || !self.needs_authority()
        {
            let is_idle = |lane: &Lane| lane.idle_at.is_some_and(|at| now.distance(at) < PATIENCE);
            return self.advance_to(now, self.lanes.each_source(is_idle), now);
        }
        let overdue = self.awaiting_authority().filter(|held| now.distance(held.arrived_at) >= PATIENCE);
        if overdue.map(|held| !std::mem::replace(&mut held.is_reported, true)).fold(false, |any, new| any | new) {
            self.notices.push_back(Notice::AwaitingAuthority {});
        }
    }

    /// For a subscription that stops at the end: whether the routes have given all that they had.
    pub fn has_read_all(&self, now: Time) -> bool {
        let is_read = |lane: &Lane| {
            lane.state == LaneState::Closed && (lane.route.duty != Duty::Spare || lane.asked_at.is_some())
        };
        self.draining.is_none() && self.lanes.each_source(is_read) && !self.lanes.is_unsettled(self.news_at, now)
    }

    /// The routes have given all that they had at `asked_at`, and no more will be read. Accounts for unended runs.
    pub fn handle_end(&mut self, asked_at: Time) {
        self.lanes = Lanes::default();
        self.notices.extend(silence::overdue(&mut self.position, &self.rights, self.rate, asked_at, true));
    }

    pub fn poll(&mut self) -> Polled {
        loop {
            if let Some(notice) = self.notices.pop_front() {
                return Polled::Delivery(Delivery::Notice(notice));
            }
            if let Some(delivery) = self.next_event() {
                return Polled::Delivery(delivery);
            }
            if self.notices.is_empty() && !self.take_turn() {
                return if self.needs_authority() { Polled::NeedsAuthority } else { Polled::NeedsInput };
            }
        }
    }

    /// Where to resume so as to get exactly the events and notices that `poll` has not yet returned.
    pub fn position(&self) -> Position {
        let mut position = self.position.clone();
        position.unreported = self.notices.iter().cloned().map(KeptNotice).collect();
        if let Some((admitted, ..)) = &self.draining {
            position.set_run(admitted.header.signer, admitted.header.run, admitted.before);
        }
        position
    }

    /// Whether all that was stored when the routes last connected has been passed in.
    pub fn is_caught_up(&self, now: Time) -> bool {
        let has_all =
            |lane: &Lane| lane.state == LaneState::CaughtUp || (!self.follows && lane.state == LaneState::Closed);
        self.lanes.each_source(has_all) && !self.lanes.is_unsettled(self.news_at, now)
    }

    /// Whether every source can be reached by one of the lanes of which `is_up` holds.
    pub fn is_served(&self, is_up: impl Fn(RouteId) -> bool) -> bool {
        let is_read = |lane: &Lane| !self.follows && lane.has_whole_log;
        self.lanes.each_source(|lane| is_read(lane) || (lane.state != LaneState::Closed && is_up(lane.id)))
    }

    pub fn paths(&self) -> Vec<PathReport> {
        self.lanes.report()
    }

    fn needs_authority(&self) -> bool {
        self.lanes.all.values().any(Lane::awaits_authority)
    }

    fn awaiting_authority(&mut self) -> impl Iterator<Item = &mut Held> {
        self.lanes.all.values_mut().filter_map(|lane| lane.held.as_mut()).filter(|held| held.wait == Wait::Authority)
    }

    pub fn stack_in_use(&self) -> Option<&Stack> {
        self.key_in_use.as_ref().map(|(_, stack, _)| stack)
    }

    pub fn key_in_use(&self) -> Option<(ViewId, u32)> {
        self.key_in_use.as_ref().map(|(.., key)| *key)
    }

    fn note_stack(&mut self, admitted: &Admitted) {
        let key = self.rights.key(admitted.after.interval.view, admitted.key_version);
        let is_newer = |key: &&HeldKey| self.key_in_use.as_ref().is_none_or(|(policy, ..)| *policy < key.from_policy);
        if let Some(key) = key.filter(is_newer) {
            self.key_in_use = Some((key.from_policy, key.stack.clone(), (key.view, key.version)));
        }
    }

    /// Losing its last grant ends all of a member's holds, so whatever it had not read by then is gone.
    fn note_access(&mut self) {
        let granted_since = self.rights.granted_since;
        if self.position.access.is_none_or(|access| access.granted_since != granted_since) {
            let (first_policy, began_policy) = (self.rights.first_policy(), self.rights.stream.policy);
            let earlier = self.position.access.replace(Access { granted_since, first_policy, began_policy });
            self.notices.extend(earlier.map(|_| Notice::AccessInterrupted {}));
        }
    }

    fn next_event(&mut self) -> Option<Delivery> {
        let (admitted, ..) = self.draining.as_mut()?;
        for event in admitted.events.by_ref() {
            let (seq, run) = (admitted.before.next_seq, admitted.header.run);
            admitted.before.next_seq += 1;
            let publisher = || admitted.publisher.clone();
            if admitted.ungranted.binary_search(&seq).is_ok() {
                let (events, fault) = (seq..seq + 1, Fault::OutsideGrant);
                return Some(Delivery::Notice(Notice::CannotOpen { publisher: publisher(), run, events, fault }));
            }
            if self.filters.is_empty() || Parsed::new(&event).matches_any(&self.filters) {
                let view = admitted.before.interval.view;
                return Some(Delivery::Event(Received { publisher: publisher(), run, seq, event, view, order: None }));
            }
        }
        let (done, lane, resume) = self.draining.take()?;
        self.position.set_run(done.header.signer, done.header.run, done.after);
        self.move_bookmark(lane, resume);
        // A run that is catching up after an outage is behind the others, but it is not silent.
        if done.header.sealed_at + REVIEW_INTERVAL >= self.read_through {
            // In a backlog, a publisher whose clock was ahead makes it seem that more has been read than has.
            let has_all = self.lanes.each_source(|lane| lane.state == LaneState::CaughtUp);
            self.advance_to(self.read_through, has_all, self.news_at);
        }
        None
    }

    fn advance_to(&mut self, time: Time, has_all: bool, now: Time) {
        self.read_through = self.read_through.max(time);
        let is_early = self.lanes.all.len() > 1 && self.lanes.is_unsettled(self.news_at, now);
        if self.draining.is_some() || is_early || self.read_through.distance(self.reviewed_at) < REVIEW_INTERVAL {
            return;
        }
        self.reviewed_at = self.read_through;
        let due = self.read_through - SILENCE;
        // What seems to be missing may have reached only another of its publisher's relays.
        let has_spare = self.lanes.all.values().any(|lane| lane.route.duty == Duty::Spare);
        let may_look = has_spare && self.doubted_at.is_none_or(|at| now.distance(at) >= SILENCE);
        if may_look && !silence::overdue(&mut self.position.clone(), &self.rights, self.rate, due, has_all).is_empty() {
            self.doubted_at = Some(now);
            return self.changes.extend(self.lanes.manage_spares(self.doubted_at, self.follows, now));
        }
        self.notices.extend(silence::overdue(&mut self.position, &self.rights, self.rate, due, has_all));
        if has_all {
            self.position.forget_through(self.read_through - self.rights.stream.afterlife() * 2);
        }
    }
}
