//! Taking frames from several routes, and deciding which copy of each batch counts.

use sealbus_crypto::batch::Batch;
use sealbus_model::Time;

use super::admit::{AdmittedBatch, BatchChecker, Declined};
use super::route_readers::{GRACE, HeldFrame, RouteChange, RouteId, RouteState, WaitReason};
use super::silence;
use super::subscriber::SubscriberState;
use crate::wire::data::{RelayError, RelayFrame, Signal, SubscribeRequest};
use crate::wire::notice::{Fault, Notice};
use crate::wire::position::{RunPosition, RunState};
use crate::wire::routing::{Route, RouteRole};

/// An instruction to the driver to open or close a route. An open route reconnects by itself until it is closed or has
/// sent all that it was asked for.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum RouteAction {
    Open { id: RouteId, route: Route, start: Box<SubscribeRequest> },
    Close { id: RouteId },
}

impl SubscriberState {
    /// Sets the routes to read. Those that are unchanged go on undisturbed.
    pub fn set_routes(&mut self, routes: &[Route]) {
        let changes = self.readers.set_routes(routes, self.follows);
        self.changes.extend(changes);
        self.position
            .bookmarks
            .retain(|origin, _| routes.is_empty() || routes.iter().any(|route| route.origin() == *origin));
    }

    /// Returns the next route to open or close.
    pub fn poll_route_action(&mut self) -> Option<RouteAction> {
        loop {
            match self.changes.pop_front()? {
                RouteChange::Close(id) => return Some(RouteAction::Close { id }),
                RouteChange::Open(id) => {
                    let Some(reader) = self.readers.all.get(&id) else { continue };
                    let start = SubscribeRequest {
                        follow: reader.follows,
                        lanes: self.asked.clone(),
                        ..self.read_position().start_on(&reader.route, self.rate)
                    };
                    return Some(RouteAction::Open { id, route: reader.route.clone(), start: start.into() });
                }
            }
        }
    }

    /// Whether the route's next frame may be passed to `handle`.
    pub fn accepts(&self, id: RouteId) -> bool {
        self.draining.is_none()
            && self.readers.all.get(&id).is_some_and(|reader| {
                reader.held.is_none() && reader.state != RouteState::Closed && !self.readers.has_earlier_backlog(reader)
            })
    }

    /// Takes one frame from a route. It panics unless `accepts` is true for that route.
    pub fn handle(&mut self, id: RouteId, frame: RelayFrame, now: Time) {
        assert!(self.accepts(id), "a frame was passed in before it was needed");
        let Some(reader) = self.readers.all.get_mut(&id) else { return };
        reader.heard_at = now;
        reader.idle_at = matches!(frame, RelayFrame::Signal(Signal::Idle { resume: Some(_) })).then_some(now);
        // A relay that only says it is alive must not keep silence from being noticed.
        self.quiet_since.take_if(|_| !matches!(frame, RelayFrame::Signal(Signal::Idle { .. })));
        let held = |batch, resume| HeldFrame {
            batch,
            resume,
            arrived_at: now,
            since: now,
            wait: WaitReason::Recheck,
            is_asked: false,
            answered_at: None,
            is_reported: false,
        };
        match frame {
            RelayFrame::Batch { resume, batch, .. } => match Batch::decode(batch) {
                Ok(batch) => {
                    reader.note_latency(batch.header().sealed_at, now);
                    self.check_frame(id, held(Some(batch), resume), false, now);
                }
                Err(_) => self.reject(id, Fault::Malformed),
            },
            RelayFrame::Signal(Signal::Subscribed { start, .. }) => {
                self.position.bookmarks.insert(reader.route.origin(), start);
                (reader.state, reader.is_unchecked) = (RouteState::CatchingUp, false);
            }
            RelayFrame::Signal(Signal::Unchecked) => reader.is_unchecked = true,
            RelayFrame::Signal(Signal::CaughtUp) => {
                // This origin may have been away for the end of a run, or for the whole of one.
                if reader.route.duty != RouteRole::Spare && reader.state == RouteState::CatchingUp {
                    self.loss_suspected_at = Some(now);
                }
                (reader.has_whole_log, reader.has_caught_up) = (!reader.has_expired, true);
                reader.unchecked_since = reader.is_unchecked.then(|| reader.unchecked_since.unwrap_or(now));
                reader.state = if reader.follows { RouteState::CaughtUp } else { RouteState::Closed };
                self.changes.extend((!reader.follows).then_some(RouteChange::Close(id)));
                self.review_routes(now);
            }
            RelayFrame::Signal(Signal::Idle { resume: Some(resume) }) => self.move_bookmark(id, resume),
            RelayFrame::Signal(Signal::Expired) if self.position.is_placed() => {
                (reader.has_whole_log, reader.has_expired) = (false, true);
                reader.held = Some(HeldFrame { wait: WaitReason::OtherRoutes, ..held(None, 0) });
                self.review_routes(now);
            }
            RelayFrame::Signal(Signal::Refused(RelayError::Repaired)) => self.changes.extend(reader.reopen()),
            RelayFrame::Signal(_) | RelayFrame::Policy(_) | RelayFrame::Cell(_) => {}
        }
        self.review_start(now);
    }

    /// Records that a route which `accepts` a frame has none ready.
    pub fn handle_drained(&mut self, id: RouteId) {
        self.readers.all.entry(id).and_modify(|reader| reader.drained_through = reader.heard_at);
    }

    /// Records that a route has lost its connection.
    pub fn handle_down(&mut self, id: RouteId, now: Time) {
        if let Some(reader) =
            self.readers.all.get_mut(&id).filter(|reader| !matches!(reader.state, RouteState::Down { .. }))
        {
            (reader.state, reader.idle_at) = (RouteState::Down { since: now }, None);
            self.review_routes(now);
            self.review_start(now);
        }
    }

    /// Opens spare routes, and stops holding a batch that no other route will fill the gap before.
    pub(super) fn review_routes(&mut self, now: Time) {
        let pause = self.readers.discount_pause(now);
        self.waiting_since = now.min(self.waiting_since + pause);
        self.changes.extend(self.readers.manage_spares(self.loss_suspected_at, self.follows, now));
        self.changes.extend(self.readers.restart_lagging(now));
        if self.draining.is_some() || self.has_recheck() {
            return;
        }
        let Some(id) = self.readers.due_for_release(now) else { return };
        // While the frame was held, the relay may have copied what is missing.
        if let Some(reader) =
            self.readers.all.get_mut(&id).filter(|one| one.route.has_copies && one.retried_since.is_none())
        {
            reader.retried_since = reader.held.as_ref().map(|held| held.since);
            return self.changes.extend(reader.reopen());
        }
        match self.readers.all.get_mut(&id).and_then(|reader| reader.held.take()) {
            Some(held @ HeldFrame { batch: Some(_), .. }) => self.check_frame(id, held, true, now),
            _ if self.readers.covers_expiry(id) => {}
            _ => self.notices.push_back(Notice::Gap { publisher: None, run: None, missing: None }),
        }
    }

    fn has_recheck(&self) -> bool {
        self.readers
            .all
            .values()
            .any(|reader| reader.held.as_ref().is_some_and(|held| held.wait == WaitReason::Recheck))
    }

    /// Checks again one held batch whose run or whose rights have moved on. Returns whether there was one.
    pub(super) fn recheck_one(&mut self) -> bool {
        let mut readers = self.readers.all.iter_mut();
        let Some((id, held)) =
            readers.find_map(|(id, reader)| Some((*id, reader.held.take_if(|held| held.wait == WaitReason::Recheck)?)))
        else {
            return false;
        };
        self.check_frame(id, held, false, self.last_first_copy_at);
        true
    }

    /// Checks a batch, and then takes it, holds it or drops it. With `is_last_resort`, it is taken even though it
    /// leaves a gap.
    fn check_frame(&mut self, id: RouteId, mut held: HeldFrame, is_last_resort: bool, now: Time) {
        let Some(batch) = &held.batch else { return };
        // Another domain's policy reaches this member's authority a moment after it has reached publishers.
        let has_heard_since =
            |answered_at: Time| self.rights.stream.leased_at.is_none_or(|at| at > answered_at + GRACE);
        let is_current = held.answered_at.is_some_and(has_heard_since);
        let (rights, position, rate, arrived_at) = (&self.rights, &self.position, self.rate, held.arrived_at);
        let origin = self.readers.all.get(&id).map(|reader| reader.route.origin());
        let verdict =
            BatchChecker { rights, position, ciphers: &mut self.ciphers, rate, is_current, arrived_at, origin }
                .admit(batch);
        let has_others = self.readers.others(id).next().is_some();
        let Some(reader) = self.readers.all.get_mut(&id) else { return };
        match verdict {
            Ok(admitted) if admitted.has_gap() && has_others && !is_last_resort => {
                let since = reader.retried_since.unwrap_or(held.since);
                reader.held = Some(HeldFrame { wait: WaitReason::OtherRoutes, since, ..held });
                self.changes.extend(self.readers.manage_spares(self.loss_suspected_at, self.follows, now));
            }
            Ok(admitted) => self.take(id, admitted, &held, now),
            Err(Declined::NeedsAuthority) => {
                held.wait = WaitReason::Authority;
                reader.held = Some(held);
            }
            Err(Declined::Irrelevant) => {
                (reader.stats.received, reader.behind_at) = (reader.stats.received + 1, Some(now));
                self.move_bookmark(id, held.resume);
            }
            Err(Declined::Rejected(fault)) => {
                self.reject(id, fault);
                self.move_bookmark(id, held.resume);
            }
        }
    }

    /// Makes an admitted batch the one whose events are handed out.
    fn take(&mut self, id: RouteId, mut admitted: AdmittedBatch, held: &HeldFrame, now: Time) {
        let mut heard_at = admitted.header.sealed_at.min(held.arrived_at);
        if let Some(reader) = self.readers.all.get_mut(&id) {
            (reader.stats.received, reader.retried_since) = (reader.stats.received + 1, None);
            heard_at = if reader.state == RouteState::CaughtUp { held.arrived_at } else { heard_at };
        }
        for run in [&mut admitted.before, &mut admitted.after].into_iter().filter(|_| admitted.is_heard) {
            (run.heard_at, run.excused_at) = (Some(heard_at), None);
            run.state = if run.state == RunState::Silent { RunState::Open } else { run.state };
        }
        std::mem::take(&mut admitted.erasures).into_iter().for_each(|order| self.tell_of_erasure(order));
        admitted.begin_chunk();
        self.note_run(&mut admitted, now);
        self.readers.count_due(id, 1 + u64::from(admitted.has_gap()));
        self.notices.extend(admitted.notices.drain(..));
        if let Some(policy) = admitted.lost_to_narrowing.filter(|policy| self.reported_narrowing != Some(*policy)) {
            self.reported_narrowing = Some(policy);
            self.notices.push_back(Notice::AccessInterrupted {});
        }
        let is_whole = admitted.events.len() > 0 && admitted.lost_to_narrowing.is_none();
        if is_whole && self.rights.withdrawal_of(&admitted.after.interval).is_some() {
            self.reported_narrowing = None;
        }
        self.note_stack(&admitted);
        // A publisher's clock must not be able to make the others look silent.
        self.read_through = self.read_through.max(admitted.header.sealed_at.min(held.arrived_at));
        (self.last_first_copy_at, self.waiting_since) = (now, self.waiting_since.max(now));
        if admitted.events.len() == 0 {
            admitted.before = admitted.after;
        }
        for other in self.readers.all.values_mut().filter_map(|reader| reader.held.as_mut()) {
            let held = other.batch.as_ref().map(Batch::header);
            let sealed_at = held.map_or(other.arrived_at, |held| held.sealed_at.min(other.arrived_at + GRACE));
            if held.is_some_and(|held| held.run == admitted.header.run) {
                (other.wait, other.since) = (WaitReason::Recheck, now);
            } else if admitted.header.sealed_at <= sealed_at {
                // This route is still working through what came before, so it may yet bring what is missing.
                other.since = now;
            }
        }
        match self.position.is_placed() {
            true => self.draining = Some((admitted, id, held.resume)),
            false => self.pass(&admitted, id, held.resume),
        }
    }

    /// Records a numbered run that is seen for the first time. With one route, the runs that it shows to be missing are
    /// reported at once. With more, they may yet come.
    fn note_run(&mut self, admitted: &mut AdmittedBatch, now: Time) {
        let header = admitted.header;
        let Some(link) = header.link.filter(|_| !self.position.knows(&header)) else { return };
        self.notices.extend(admitted.run_notices.drain(..));
        // Those that were missing already may be on their way, from a log that has just taken them in.
        let was_whole = self.position.history(header.signer_id()).is_none_or(|history| !history.has_owed());
        self.position.see_run(&header, link, admitted.absence);
        let Some(known) = self.position.publishers.get_mut(&header.signer_id()) else { return };
        let lacks_end = |run: &RunPosition| run.has_finished && run.state != RunState::CutShort;
        if self.readers.all.len() == 1 && was_whole {
            self.notices.extend(silence::missing_runs(&mut known.history, &admitted.publisher, Time::MAX));
        } else if known.history.has_owed() || known.runs.values().any(lacks_end) {
            self.loss_suspected_at = Some(now);
            self.changes.extend(self.readers.manage_spares(self.loss_suspected_at, self.follows, now));
        }
    }

    /// Moves the position past a batch.
    pub(super) fn pass(&mut self, done: &AdmittedBatch, route: RouteId, resume: u64) {
        self.position.set_run(done.header.signer_id(), done.header.run, done.after);
        self.position.set_lanes(done.header.signer_id(), done.header.run, done.lanes.clone());
        self.move_bookmark(route, resume);
        if self.rights.broker_access.is_some() && !self.position.knows(&done.header) {
            self.ended_runs.push(done.header.run);
        }
    }

    /// Gives the notice for a bad batch. While another route can bring the real one, only this route is reported as
    /// faulty. If the real one never comes, a gap follows.
    fn reject(&mut self, id: RouteId, fault: Fault) {
        let covering = || self.readers.others(id).filter(|other| other.route.duty != RouteRole::Optional);
        let has_cover = match fault {
            Fault::Malformed | Fault::NotAuthentic => covering().next().is_some(),
            // A damaged proof can make a module fail, and a damaged header can name a key that nobody has. If that is
            // so on every route, no route is at fault.
            Fault::ModuleFailed | Fault::NoKey => covering().any(|other| !other.is_faulty),
            _ => false,
        };
        match self.readers.all.get_mut(&id) {
            Some(reader) if has_cover => {
                if !std::mem::replace(&mut reader.is_faulty, true) {
                    let relays = reader.route.relays().map(|(_, name)| name.seen_from(&self.home)).collect();
                    self.notices.push_back(Notice::PathFaulty { relays, fault });
                }
            }
            _ => self.notices.push_back(Notice::Rejected { fault }),
        }
    }

    pub(super) fn move_bookmark(&mut self, id: RouteId, offset: u64) {
        let origin = self.readers.all.get(&id).map(|reader| reader.route.origin());
        if let Some(bookmark) = origin.and_then(|origin| self.position.bookmarks.get_mut(&origin)) {
            bookmark.offset = offset;
        }
    }
}
