//! The routes that one subscription reads, and when it is worth waiting for one of them.
//!
//! A batch that would leave a gap is held while another route may still bring what is missing. So the first verified
//! copy is delivered at once, and a relay that drops, alters or stalls costs nothing while one honest route remains.

use std::collections::BTreeMap;
use std::time::Duration;

use sealbus_crypto::batch::Batch;
use sealbus_model::Time;

use crate::wire::management::PathReport;
use crate::wire::routing::{Route, RouteRole};
use crate::wire::snapshot::Path;

/// How much later than the quickest route an honest one may be.
pub(super) const GRACE: Duration = Duration::from_secs(3);
/// How far into a wait a route must be heard from, to show that it has not stalled. An idle one speaks every two
/// seconds, so it does that within [`GRACE`].
const SIGN_OF_LIFE: Duration = Duration::from_secs(1);
/// How long a route that is down, is silent, or only sends what is already known, can put off a notice.
const LONGEST_WAIT: Duration = Duration::from_secs(30);
/// How much of a pause in which the subscription was not read counts towards a wait. It is not nothing, so that every
/// wait ends.
const COUNTED_PAUSE: Duration = Duration::from_secs(1);

/// The number that names one route for as long as the subscription keeps it.
pub type RouteId = u64;

/// The readers of all of a subscription's routes.
#[derive(Default)]
pub(super) struct RouteReaders {
    pub(super) all: BTreeMap<RouteId, RouteReader>,
    next_id: RouteId,
    /// When `discount_pause` was last called.
    awake_at: Option<Time>,
}

/// A subscription's state for one route.
pub(super) struct RouteReader {
    pub(super) id: RouteId,
    pub(super) route: Route,
    pub(super) state: RouteState,
    /// The frame that is being held back. Nothing more is read from the route until it has been dealt with.
    pub(super) held: Option<HeldFrame>,
    /// When the route last sent a frame.
    pub(super) heard_at: Time,
    /// The value of `heard_at` when it last had no frame ready. A frame with others queued behind it may be old.
    pub(super) drained_through: Time,
    /// When the route said that it had nothing more, if no batch has come since.
    pub(super) idle_at: Option<Time>,
    /// When the route last sent a batch that was not the first copy.
    pub(super) behind_at: Option<Time>,
    /// Whether the route has been reported as faulty.
    pub(super) is_faulty: bool,
    /// Whether the route has been read to its end, and nothing had expired.
    pub(super) has_whole_log: bool,
    /// Whether the route has said that part of its log expired unread.
    pub(super) has_expired: bool,
    /// Whether it has said that its log may lack some of what another copy has.
    pub(super) is_unchecked: bool,
    /// Since when every read of it has said so.
    pub(super) unchecked_since: Option<Time>,
    pub(super) has_caught_up: bool,
    /// Whether it is read past the end of its log.
    pub(super) follows: bool,
    /// When it was last opened in order to find something that was missing.
    pub(super) asked_at: Option<Time>,
    /// Since when it has waited, if it has been opened again for the gap that it is about to leave.
    pub(super) retried_since: Option<Time>,
    pub(super) stats: RouteStats,
}

/// The state of a route's connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum RouteState {
    Closed,
    Opening,
    CatchingUp,
    CaughtUp,
    Down { since: Time },
}

/// A frame that cannot be acted on yet, and what it is waiting for.
pub(super) struct HeldFrame {
    /// The batch. `None` for a signal that part of the log has expired.
    pub(super) batch: Option<Batch>,
    /// The offset at which the route resumes after the batch.
    pub(super) resume: u64,
    pub(super) arrived_at: Time,
    /// When the present wait began: at its arrival, or when the first copy of something earlier last came.
    pub(super) since: Time,
    pub(super) wait: WaitReason,
    /// Whether the authority has been asked for a snapshot since the frame arrived.
    pub(super) is_asked: bool,
    /// Whether a notice has said that the authority is slow.
    pub(super) is_reported: bool,
    /// When the authority answered, by its own clock, since this node's may have been wrong when the batch came.
    pub(super) answered_at: Option<Time>,
}

/// The thing that a held frame is waiting for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum WaitReason {
    /// Something has changed, and the next `poll` is to check the frame again.
    Recheck,
    /// The frame would leave a gap, which another route may fill.
    OtherRoutes,
    /// The frame needs a newer snapshot, or a module.
    Authority,
}

/// The measurements of one route.
#[derive(Default)]
pub(super) struct RouteStats {
    /// How many batches the route brought.
    pub(super) received: u64,
    /// How many batches any route from the same sources brought.
    pub(super) due: u64,
    /// The moving average of the time from sealing to arrival.
    pub(super) latency: Option<Duration>,
}

/// A route that the driver has yet to be told to open or close.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum RouteChange {
    Open(RouteId),
    Close(RouteId),
}

impl RouteReader {
    /// Whether the two routes may carry the same publishers.
    pub(super) fn is_related(&self, other: &Self) -> bool {
        let (own, other) = (&self.route, &other.route);
        [own, other].iter().any(|route| route.duty == RouteRole::Optional || route.is_former)
            || own.sources.iter().any(|source| other.sources.contains(source))
    }

    pub(super) fn note_latency(&mut self, sealed_at: Time, now: Time) {
        if self.state == RouteState::CaughtUp {
            let (sample, mean) = (now.since(sealed_at), &mut self.stats.latency);
            *mean = Some(mean.map_or(sample, |mean| mean - mean / 8 + sample / 8));
        }
    }

    /// Drops what the route has sent and is unread, and returns the changes that ask for it again from its bookmark.
    pub(super) fn reopen(&mut self) -> [RouteChange; 2] {
        (self.state, self.held, self.idle_at, self.has_whole_log) = (RouteState::Opening, None, None, false);
        [RouteChange::Close(self.id), RouteChange::Open(self.id)]
    }

    pub(super) fn awaits_authority(&self) -> bool {
        self.held.as_ref().is_some_and(|held| held.wait == WaitReason::Authority)
    }

    pub(super) fn is_down(&self) -> bool {
        matches!(self.state, RouteState::Down { .. })
    }

    fn is_behind(&self, now: Time) -> bool {
        self.behind_at.is_some_and(|at| now.distance(at) < GRACE)
    }

    /// Whether its log is being repaired, and so may soon have what it lacked.
    fn may_be_mended(&self, now: Time) -> bool {
        self.unchecked_since.is_some_and(|since| now.distance(since) < LONGEST_WAIT)
    }

    /// Whether there is no more point in waiting for this route to bring what was found missing at `since`.
    fn is_done_waiting_for(&self, since: Time, now: Time) -> bool {
        let waited = now.distance(since);
        match self.state {
            _ if self.held.as_ref().is_some_and(|held| held.wait == WaitReason::OtherRoutes)
                || waited >= LONGEST_WAIT =>
            {
                true
            }
            RouteState::Closed => {
                self.route.duty != RouteRole::Spare
                    || (!self.may_be_mended(now) && self.asked_at.is_some_and(|at| at >= since))
            }
            RouteState::Down { since } => now.distance(since) >= LONGEST_WAIT,
            RouteState::CaughtUp => {
                let has_sent_all = self.drained_through >= since + SIGN_OF_LIFE;
                waited >= GRACE && has_sent_all && !self.is_behind(now) && self.held.is_none()
            }
            RouteState::Opening | RouteState::CatchingUp => false,
        }
    }
}

impl RouteReaders {
    /// Replaces the routes, and returns those to open and close.
    pub(super) fn set_routes(&mut self, routes: &[Route], follows: bool) -> Vec<RouteChange> {
        let is_same = |reader: &RouteReader, route: &Route| {
            (&reader.route.path, &reader.route.upstream) == (&route.path, &route.upstream)
                && (reader.route.duty == RouteRole::Spare) == (route.duty == RouteRole::Spare)
        };
        let loses_log = self.all.values().any(|reader| routes.iter().all(|new| new.origin() != reader.route.origin()));
        let gone = self.all.extract_if(.., |_, reader| !routes.iter().any(|route| is_same(reader, route)));
        let mut changes: Vec<RouteChange> = gone.map(|(id, _)| RouteChange::Close(id)).collect();
        for route in routes {
            if let Some(reader) = self.all.values_mut().find(|reader| is_same(reader, route)) {
                reader.route = route.clone();
                // A log is dropped once another has taken it in, perhaps behind what that one has already sent.
                changes.extend((loses_log && route.has_copies).then(|| reader.reopen()).into_iter().flatten());
                continue;
            }
            let state = if route.duty == RouteRole::Spare { RouteState::Closed } else { RouteState::Opening };
            let (held, idle_at, behind_at, asked_at, stats) = Default::default();
            let reader = RouteReader {
                id: self.next_id,
                route: route.clone(),
                state,
                held,
                heard_at: Time::MIN,
                drained_through: Time::MIN,
                idle_at,
                behind_at,
                is_faulty: false,
                has_whole_log: false,
                has_expired: false,
                is_unchecked: false,
                unchecked_since: None,
                has_caught_up: false,
                follows,
                asked_at,
                retried_since: None,
                stats,
            };
            self.all.insert(self.next_id, reader);
            changes.extend((state == RouteState::Opening).then_some(RouteChange::Open(self.next_id)));
            self.next_id += 1;
        }
        changes
    }

    /// The other readers that may bring the same batches as this one.
    pub(super) fn others(&self, id: RouteId) -> impl Iterator<Item = &RouteReader> {
        let own = self.all.get(&id);
        let related = self
            .all
            .iter()
            .filter(move |(other, reader)| **other != id && own.is_some_and(|own| own.is_related(reader)));
        related.map(|(_, reader)| reader)
    }

    /// Whether the reader must wait for the backlog of an earlier view. On a carrier each view is a route, and reading
    /// earlier views first keeps a publisher's runs in the order of time.
    pub(super) fn has_earlier_backlog(&self, reader: &RouteReader) -> bool {
        let is_ahead = |other: &RouteReader| {
            (other.route.duty == RouteRole::Active && other.route.sources.first() < reader.route.sources.first())
                && (other.held.is_none() && matches!(other.state, RouteState::Opening | RouteState::CatchingUp))
        };
        reader.route.view.is_some() && self.all.values().any(is_ahead)
    }

    /// Takes out of each wait the time in which the application was busy or stopped, since no route was read then.
    /// Returns that time.
    pub(super) fn discount_pause(&mut self, now: Time) -> Duration {
        let pause = now.since(self.awake_at.replace(now).unwrap_or(now)).saturating_sub(COUNTED_PAUSE);
        for reader in self.all.values_mut().filter(|_| !pause.is_zero()) {
            let down_since = if let RouteState::Down { since } = &mut reader.state { Some(since) } else { None };
            let starts = reader.held.iter_mut().map(|held| &mut held.since).chain(&mut reader.retried_since);
            starts.chain(down_since).for_each(|since| *since = now.min(*since + pause));
        }
        pause
    }

    /// The route, if any, whose held frame has waited for every other route for long enough. The one sealed first goes
    /// first.
    pub(super) fn due_for_release(&self, now: Time) -> Option<RouteId> {
        let held = self.all.iter().filter_map(|(id, reader)| Some((*id, reader.held.as_ref()?)));
        let due = held.filter(|(id, held)| {
            held.wait == WaitReason::OtherRoutes
                && self.others(*id).all(|other| other.is_done_waiting_for(held.since, now))
        });
        let order =
            |held: &HeldFrame| held.batch.as_ref().map(|batch| (batch.header().sealed_at, batch.header().number));
        due.min_by_key(|(_, held)| order(held)).map(|(id, _)| id)
    }

    /// Opens and closes spare routes. A spare is followed while the routes that it stands in for are down. Otherwise it
    /// is read to its end once after each time that something may have been missed.
    pub(super) fn manage_spares(
        &mut self,
        loss_suspected_at: Option<Time>,
        may_follow: bool,
        now: Time,
    ) -> Vec<RouteChange> {
        let mut changes = Vec::new();
        let spares = self.all.iter().filter(|(_, reader)| reader.route.duty == RouteRole::Spare);
        for id in spares.map(|(id, _)| *id).collect::<Vec<_>>() {
            let stands_in = self.all[&id].route.sources.iter().any(|source| {
                let serving = self.all.values().filter(|reader| reader.route.sources.contains(source));
                serving.filter(|reader| reader.route.duty != RouteRole::Spare).all(RouteReader::is_down)
            });
            let awaited_since = self.awaited_since(id);
            let Some(reader) = self.all.get_mut(&id).filter(|reader| reader.held.is_none()) else { continue };
            let is_stale = reader.may_be_mended(now) && reader.asked_at.is_some_and(|at| now.distance(at) >= GRACE);
            let is_owed =
                awaited_since.max(loss_suspected_at) > reader.asked_at || (awaited_since.is_some() && is_stale);
            // A carrier's spare asks publishers for what is missing. Their answers must not queue behind a live batch
            // that waits for those answers.
            let may_follow = may_follow && !matches!(reader.route.path, Path::Carrier { .. });
            let is_open = reader.state != RouteState::Closed;
            if is_open && reader.follows != (stands_in && may_follow) {
                reader.state = RouteState::Closed;
                changes.push(RouteChange::Close(id));
            }
            if reader.state == RouteState::Closed
                && (is_owed || (stands_in && (may_follow || reader.asked_at.is_none())))
            {
                // What it said of itself long ago may concern an earlier repair.
                reader
                    .unchecked_since
                    .take_if(|_| reader.asked_at.is_some_and(|at| now.distance(at) >= 10 * LONGEST_WAIT));
                (reader.state, reader.follows, reader.asked_at) =
                    (RouteState::Opening, stands_in && may_follow, Some(now));
                changes.push(RouteChange::Open(id));
            }
        }
        changes
    }

    /// Reopens each route that is waited for but is far behind, so that its new request can say what need not be sent.
    pub(super) fn restart_lagging(&mut self, now: Time) -> Vec<RouteChange> {
        let mut changes = Vec::new();
        for id in self.all.keys().copied().collect::<Vec<_>>() {
            let wanted_since = self.awaited_since(id).filter(|since| now.distance(*since) >= GRACE);
            let Some(reader) = self.all.get_mut(&id).filter(|reader| reader.held.is_none()) else { continue };
            if wanted_since > reader.asked_at && reader.is_behind(now) && reader.state != RouteState::Closed {
                (reader.state, reader.asked_at) = (RouteState::Opening, Some(now));
                changes.extend([RouteChange::Close(id), RouteChange::Open(id)]);
            }
        }
        changes
    }

    /// When another route last began to wait for this one.
    fn awaited_since(&self, id: RouteId) -> Option<Time> {
        let held = self.others(id).filter_map(|reader| reader.held.as_ref());
        held.filter(|held| held.wait == WaitReason::OtherRoutes).map(|held| held.since).max()
    }

    /// Whether other routes have brought all that this one says has expired. Another origin's log may never have had
    /// the events, so it counts only for the time in which both have been followed.
    pub(super) fn covers_expiry(&self, id: RouteId) -> bool {
        let Some(own) = self.all.get(&id).filter(|reader| reader.has_caught_up) else { return false };
        let has_all = |source: &u16| {
            let mut serving = self.others(id).filter(|other| other.route.sources.contains(source));
            serving.any(|other| other.route.duty != RouteRole::Optional && other.has_whole_log)
        };
        own.route.sources.iter().all(has_all)
    }

    /// Whether the source of each active route has a reader for which `is_good` is true. With no active route, any one
    /// reader is enough.
    pub(super) fn each_source(&self, is_good: impl Fn(&RouteReader) -> bool) -> bool {
        let is_served =
            |source: &u16| self.all.values().any(|reader| reader.route.sources.contains(source) && is_good(reader));
        let active = || self.all.values().filter(|reader| reader.route.duty == RouteRole::Active);
        match active().next() {
            Some(_) => active().all(|reader| reader.route.sources.first().is_none_or(is_served)),
            None => self.all.values().any(&is_good),
        }
    }

    /// Whether a copy that is out of reach may have events that those which were read lack.
    pub(super) fn may_lack_events(&self) -> bool {
        let is_whole = |reader: &RouteReader| reader.has_caught_up && !reader.is_unchecked;
        self.all.values().any(|reader| reader.is_unchecked)
            && self.all.values().any(|reader| !reader.has_caught_up)
            && !self.each_source(is_whole)
    }

    /// Whether some route may be about to bring more. None can claim that for longer than [`LONGEST_WAIT`] after
    /// `waiting_since`.
    pub(super) fn may_bring_more(&self, waiting_since: Time, now: Time) -> bool {
        let quiet = now.distance(waiting_since);
        self.all.values().any(|reader| match reader.state {
            _ if reader.held.as_ref().is_some_and(|held| held.wait != WaitReason::Authority) => true,
            RouteState::Opening | RouteState::CatchingUp => quiet < LONGEST_WAIT,
            RouteState::Closed | RouteState::CaughtUp | RouteState::Down { .. } => false,
        })
    }

    /// Whether some route has been down for so short a time that what is missing may yet come by it.
    pub(super) fn may_return(&self, now: Time) -> bool {
        self.all
            .values()
            .any(|reader| matches!(reader.state, RouteState::Down { since } if now.distance(since) < LONGEST_WAIT))
    }

    /// The time before which a run must have been found missing, if every route is to have had its chance to bring it.
    pub(super) fn waited_through(&self, now: Time) -> Time {
        let following = self.all.values().filter(|reader| reader.state == RouteState::CaughtUp && self.all.len() > 1);
        following
            .map(|reader| reader.drained_through.max(now - LONGEST_WAIT) - SIGN_OF_LIFE)
            .fold(now - GRACE, Time::min)
    }

    /// Counts a first copy, or a gap, against every route that should have had it.
    pub(super) fn count_due(&mut self, id: RouteId, batches: u64) {
        let Some(own) = self.all.get(&id).map(|reader| reader.route.sources.first().copied()) else { return };
        for (other, reader) in &mut self.all {
            if *other == id || (reader.route.duty == RouteRole::Active && reader.route.sources.first().copied() == own)
            {
                reader.stats.due += batches;
            }
        }
    }

    pub(super) fn report(&self) -> Vec<PathReport> {
        let report = |reader: &RouteReader| PathReport {
            relays: reader.route.relays().map(|(_, name)| name.clone()).collect(),
            duty: reader.route.duty,
            is_up: (reader.state != RouteState::Closed)
                .then_some(matches!(reader.state, RouteState::CatchingUp | RouteState::CaughtUp)),
            is_faulty: reader.is_faulty,
            batches: reader.stats.received.min(reader.stats.due),
            batches_due: reader.stats.due,
            latency: reader.stats.latency,
        };
        self.all.values().map(report).collect()
    }
}
