//! Handing out a subscription's events and notices, and checking for silent runs as time passes.

use std::time::Duration;

use sealbus_model::{Event, Filter, ParsedEvent, TagPath, Time};

use super::delivery::{Delivery, Received};
use super::last::{LastValue, LastValues};
use super::route_readers::{GRACE, RouteChange, RouteReader, RouteState};
use super::silence;
use super::silence::SILENCE;
use super::subscriber::SubscriberState;
use crate::wire::notice::{Fault, Notice};
use crate::wire::position::{EventOrder, RunState};
use crate::wire::routing::RouteRole;

/// How long a batch waits for the authority before a notice says so.
const AUTHORITY_WAIT: Duration = Duration::from_secs(3);
/// How long without a frame counts as having caught up with the present.
const QUIET: Duration = Duration::from_secs(1);
/// The longest time between readings of the spare routes while a run is silent.
const LONGEST_LOOK_INTERVAL: Duration = Duration::from_secs(300);
/// How often runs are checked for silence.
pub(super) const REVIEW_INTERVAL: Duration = Duration::from_secs(1);

/// The result of [`SubscriberState::poll`].
#[derive(Debug, PartialEq, Eq)]
pub enum PollResult {
    Delivery(Delivery),
    /// There is nothing to deliver until another frame is passed in.
    NeedsInput,
    /// A batch waits for a new snapshot: ask the authority, and pass it to `update`. Other routes may still take input.
    NeedsAuthority,
    /// The subscription stops at the end of the log, and has delivered everything.
    Ended,
}

impl SubscriberState {
    /// Looks after held batches and silent runs, and ends a subscription that has read all. Call this a few times a
    /// second, whether or not frames are arriving, and after a route has closed.
    pub fn handle_tick(&mut self, now: Time) {
        if now + QUIET < self.ticked_at {
            self.follow_clock_back(now);
        }
        self.latest_tick_at = self.latest_tick_at.max(now);
        // Time in which the process was stopped, or not being polled, says nothing about the stream.
        let was_awake = now.distance(std::mem::replace(&mut self.ticked_at, now)) < QUIET;
        self.quiet_since = self.quiet_since.filter(|_| was_awake).or(Some(now));
        self.review_routes(now);
        self.review_start(now);
        match self.ends_as_of {
            Some(_) if !self.has_ended && self.has_read_all(now) => {
                let may_lack = self.readers.may_lack_events();
                self.notices.extend(may_lack.then_some(Notice::Gap { publisher: None, run: None, missing: None }));
                self.handle_end();
            }
            _ if self.quiet_for(now) >= QUIET && !self.has_ended && self.is_placed() => self.handle_waiting(now),
            _ => {}
        }
    }

    /// Brings every recorded time back to a clock that has been corrected, since one that lay ahead would stop a wait
    /// from ending. The spare routes are read again.
    fn follow_clock_back(&mut self, now: Time) {
        for reader in self.readers.all.values_mut() {
            reader.asked_at = reader.asked_at.and(Some(Time::MIN));
            (reader.heard_at, reader.drained_through) = (reader.heard_at.min(now), Time::MIN);
            reader.held.iter_mut().for_each(|held| held.since = now);
        }
        let runs = self.position.publishers.values_mut().flat_map(|known| known.runs.values_mut());
        runs.for_each(|run| {
            (run.heard_at, run.excused_at) = (run.heard_at.min(Some(now)), run.excused_at.min(Some(now)))
        });
        (self.read_through, self.loss_suspected_at) = (self.read_through.min(now), Some(now));
    }

    /// How long the subscription has been waiting for a frame.
    pub fn quiet_for(&self, now: Time) -> Duration {
        self.quiet_since.map_or(Duration::ZERO, |since| now.since(since))
    }

    /// Gives notices of silent runs, and of a long wait for the authority. Call this about once a second while no batch
    /// is arriving.
    pub(crate) fn handle_waiting(&mut self, now: Time) {
        // A relay can make up a batch that seems to need the authority. So the wait counts only if no other route has
        // caught up without one.
        if self.readers.each_source(|reader| !reader.awaits_authority() && reader.state == RouteState::CaughtUp)
            || !self.needs_authority()
        {
            let is_idle = |reader: &RouteReader| reader.idle_at.is_some_and(|at| now.distance(at) < AUTHORITY_WAIT);
            return self.advance_to(now, self.readers.each_source(is_idle), now);
        }
        let overdue = self.awaiting_authority().filter(|held| now.distance(held.arrived_at) >= AUTHORITY_WAIT);
        if overdue.map(|held| !std::mem::replace(&mut held.is_reported, true)).fold(false, |any, new| any | new) {
            self.notices.push_back(Notice::AwaitingAuthority {});
        }
    }

    /// Ends the reading, and gives notices for the runs that have no end. The routes must have given all that they had
    /// when the subscription began.
    pub(crate) fn handle_end(&mut self) {
        let Some(asked_at) = self.ends_as_of else { return };
        self.changes.extend(std::mem::take(&mut self.readers).all.into_keys().map(RouteChange::Close));
        self.has_ended = true;
        self.notices.extend(silence::overdue(&mut self.position, &self.rights, self.rate, (asked_at, Time::MAX), true));
    }

    /// Returns the next notice or event, or says what the subscription is waiting for.
    pub fn poll(&mut self) -> PollResult {
        loop {
            if let Some(notice) = self.notices.pop_front() {
                return PollResult::Delivery(Delivery::Notice(notice));
            }
            if let Some(delivery) = self.next_last_value().or_else(|| self.next_event()) {
                return PollResult::Delivery(delivery);
            }
            if self.last.as_ref().is_some_and(|last| !last.is_gathering()) || self.finish_gathering() {
                continue;
            }
            self.follow_lanes();
            if self.notices.is_empty() && !self.recheck_one() {
                return match self.needs_authority() {
                    _ if self.has_ended => PollResult::Ended,
                    true => PollResult::NeedsAuthority,
                    false => PollResult::NeedsInput,
                };
            }
        }
    }

    /// Returns the next of the last values, once they are known.
    fn next_last_value(&mut self) -> Option<Delivery> {
        let last = self.last.as_mut()?;
        let is_due = |value: &LastValue| {
            self.rights.partitions.erasure_of(&value.path).is_none() && is_wanted(&self.filters, &value.received.event)
        };
        let next = std::iter::from_fn(|| last.pop()).find(is_due);
        self.last.take_if(|last| last.is_done());
        next.map(|value| Delivery::Event(value.received))
    }

    /// Ends the gathering of last values if all that was stored has been read. Returns whether it did so now.
    fn finish_gathering(&mut self) -> bool {
        let has_all = self.last.is_some() && (self.has_ended || self.has_read_backlog(self.ticked_at));
        self.last.as_mut().filter(|_| has_all).map(LastValues::finish).is_some()
    }

    /// Returns the current batch's next event that the filters want. After the last, it moves the position past the
    /// batch.
    fn next_event(&mut self) -> Option<Delivery> {
        let (admitted, ..) = self.draining.as_mut()?;
        while let Some(event) = admitted.events.next() {
            let (number, run, view) = (admitted.before.next_seq, admitted.header.run, admitted.before.interval.view);
            let place = admitted.chunks.front().map(|chunk| (chunk.seq + (number - chunk.number), chunk.path));
            let ((seq, path), is_granted) =
                (place.unwrap_or((number, TagPath::EMPTY)), admitted.ungranted.binary_search(&number).is_err());
            admitted.before.next_seq += 1;
            if admitted.events.len() == 0 && admitted.chunks.pop_front().is_some() {
                admitted.begin_chunk();
            }
            let publisher = || admitted.publisher.clone();
            if !is_granted {
                let (events, fault) = (seq..seq + 1, Fault::OutsideGrant);
                return Some(Delivery::Notice(Notice::CannotOpen { publisher: publisher(), run, events, fault }));
            }
            let received = |event| Received { publisher: publisher(), run, seq, event, view, order: None, number };
            match &mut self.last {
                None if is_wanted(&self.filters, &event) => return Some(Delivery::Event(received(event))),
                None => {}
                Some(last) => {
                    let header = &admitted.header;
                    let (signer, numbers) = (header.signer_id(), (header.serial(), header.number, number));
                    let value = LastValue {
                        received: received(event),
                        path,
                        order: EventOrder { signer, numbers, sealed_at: header.sealed_at },
                    };
                    match last.offer(value, self.rights.partitions.fields(), self.ticked_at) {
                        Some(LastValue { received, .. }) if is_wanted(&self.filters, &received.event) => {
                            return Some(Delivery::Event(received));
                        }
                        _ if !last.is_gathering() => return None,
                        _ => {}
                    }
                }
            }
        }
        let (done, route, resume) = self.draining.take()?;
        self.pass(&done, route, resume);
        // A run that is catching up after an outage is behind the others, but it is not silent.
        if done.header.sealed_at + REVIEW_INTERVAL >= self.read_through {
            // In a backlog, a publisher whose clock was ahead makes it seem that more has been read than has.
            let has_all = self.readers.each_source(|reader| reader.state == RouteState::CaughtUp);
            self.advance_to(self.read_through, has_all, self.last_first_copy_at);
        }
        None
    }

    /// How long to wait between readings of the spare routes, on which a silent run may be going on. The wait grows with
    /// the silence. `None` if no run is silent.
    fn next_look(&self, now: Time) -> Option<Duration> {
        let silent = self.position.runs().filter(|(.., run)| run.state == RunState::Silent);
        silent.map(|(.., run)| (now.since(run.heard_at()) / 4).min(LONGEST_LOOK_INTERVAL)).min()
    }

    /// Moves `read_through` on to `time`, and checks for silent runs if that is due. `has_all` says that the routes
    /// claim to have sent everything.
    fn advance_to(&mut self, time: Time, has_all: bool, now: Time) {
        self.read_through = self.read_through.max(time);
        let is_early = (self.readers.all.len() > 1 && self.readers.may_bring_more(self.last_first_copy_at, now))
            || self.ticked_at.distance(self.resumed_at) < GRACE;
        if self.draining.is_some() || is_early || self.read_through.distance(self.reviewed_at) < REVIEW_INTERVAL {
            return;
        }
        self.reviewed_at = self.read_through;
        let has_all = has_all && !self.readers.may_return(now);
        let due = (self.read_through - SILENCE, self.readers.waited_through(now));
        // What seems to be missing may have reached only another of its publisher's relays.
        let has_spare = self.readers.all.values().any(|reader| reader.route.duty == RouteRole::Spare);
        let since_look = self.loss_suspected_at.map_or(Duration::MAX, |at| now.distance(at));
        let is_overdue =
            || !silence::overdue(&mut self.position.clone(), &self.rights, self.rate, due, has_all).is_empty();
        if has_spare
            && since_look >= SILENCE
            && (self.next_look(now).is_some_and(|wait| since_look >= wait) || is_overdue())
        {
            self.loss_suspected_at = Some(now);
            return self.changes.extend(self.readers.manage_spares(self.loss_suspected_at, self.follows, now));
        }
        self.notices.extend(silence::overdue(&mut self.position, &self.rights, self.rate, due, has_all));
        if has_all {
            self.position.forget_through(
                self.read_through.min(self.rights.issued_at) - self.rights.stream.late_arrival_window() * 2,
            );
        }
    }
}

fn is_wanted(filters: &[Filter], event: &Event) -> bool {
    filters.is_empty() || ParsedEvent::new(event).matches_any(filters)
}
