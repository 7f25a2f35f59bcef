//! Taking frames from several routes, and deciding which copy of each batch counts.

use sealbus_crypto::batch::Batch;
use sealbus_model::Time;

use super::admit::{Admitted, Declined, Judge};
use super::route_readers::{Change, GRACE, Held, LaneState, RouteId, Wait};
use super::subscriber::Subscribing;
use crate::wire::data::{Down, Signal, Start};
use crate::wire::notice::{Fault, Notice};
use crate::wire::routing::{Duty, Route};

/// What the driver is to do. A lane that is open reconnects by itself until it is closed or has sent all that it was
/// asked for.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Order {
    Open { lane: RouteId, route: Route, start: Box<Start> },
    Close { lane: RouteId },
}

impl Subscribing {
    pub fn set_routes(&mut self, routes: &[Route]) {
        let changes = self.lanes.set_routes(routes, self.follows);
        self.changes.extend(changes);
        self.position
            .bookmarks
            .retain(|origin, _| routes.is_empty() || routes.iter().any(|route| route.origin() == *origin));
    }

    pub fn poll_order(&mut self) -> Option<Order> {
        loop {
            match self.changes.pop_front()? {
                Change::Close(lane) => return Some(Order::Close { lane }),
                Change::Open(id) => {
                    let Some(lane) = self.lanes.all.get(&id) else { continue };
                    let start = Start { follow: lane.follows, ..self.position().start_on(&lane.route, self.rate) };
                    return Some(Order::Open { lane: id, route: lane.route.clone(), start: start.into() });
                }
            }
        }
    }

    /// Whether the lane's next frame may be passed in.
    pub fn accepts(&self, lane: RouteId) -> bool {
        self.draining.is_none()
            && self.lanes.all.get(&lane).is_some_and(|lane| {
                lane.held.is_none() && lane.state != LaneState::Closed && !self.lanes.has_earlier_backlog(lane)
            })
    }

    pub fn handle(&mut self, id: RouteId, frame: Down, now: Time) {
        assert!(self.accepts(id), "a frame was passed in before it was needed");
        let Some(lane) = self.lanes.all.get_mut(&id) else { return };
        lane.idle_at = matches!(frame, Down::Signal(Signal::Idle { resume: Some(_) })).then_some(now);
        let held = |batch, resume| Held {
            batch,
            resume,
            arrived_at: now,
            since: now,
            wait: Wait::Turn,
            is_asked: false,
            answered_at: None,
            is_reported: false,
        };
        match frame {
            Down::Batch { resume, batch, .. } => match Batch::decode(batch) {
                Ok(batch) => {
                    lane.note_latency(batch.header().sealed_at, now);
                    self.judge(id, held(Some(batch), resume), false, now);
                }
                Err(_) => self.reject(id, Fault::Malformed),
            },
            Down::Signal(Signal::Subscribed { start, .. }) => {
                self.position.bookmarks.insert(lane.route.origin(), start);
                lane.state = LaneState::CatchingUp;
            }
            Down::Signal(Signal::CaughtUp) => {
                // This origin may have been away for the end of a run, or for the whole of one.
                if lane.route.duty != Duty::Spare && lane.state == LaneState::CatchingUp {
                    self.doubted_at = Some(now);
                }
                (lane.has_whole_log, lane.has_caught_up) = (!lane.has_expired, true);
                lane.state = if lane.follows { LaneState::CaughtUp } else { LaneState::Closed };
                self.changes.extend((!lane.follows).then_some(Change::Close(id)));
                self.review_routes(now);
            }
            Down::Signal(Signal::Idle { resume: Some(resume) }) => self.move_bookmark(id, resume),
            Down::Signal(Signal::Expired) => {
                (lane.has_whole_log, lane.has_expired) = (false, true);
                lane.held = Some(Held { wait: Wait::OtherLanes, ..held(None, 0) });
                self.review_routes(now);
            }
            Down::Signal(_) | Down::Cell(_) => {}
        }
    }

    pub fn handle_down(&mut self, id: RouteId, now: Time) {
        if let Some(lane) = self.lanes.all.get_mut(&id).filter(|lane| !matches!(lane.state, LaneState::Down { .. })) {
            (lane.state, lane.idle_at) = (LaneState::Down { since: now }, None);
            self.review_routes(now);
        }
    }

    /// Call this a few times a second, whether or not frames are arriving.
    pub fn review_routes(&mut self, now: Time) {
        self.changes.extend(self.lanes.manage_spares(self.doubted_at, self.follows, now));
        self.changes.extend(self.lanes.hurry_laggards(now));
        if self.draining.is_some() || self.has_turn() {
            return;
        }
        let Some(id) = self.lanes.due_for_release(now) else { return };
        match self.lanes.all.get_mut(&id).and_then(|lane| lane.held.take()) {
            Some(held @ Held { batch: Some(_), .. }) => self.judge(id, held, true, now),
            _ if self.lanes.covers_expiry(id) => {}
            _ => self.notices.push_back(Notice::Gap { publisher: None, run: None, missing: None }),
        }
    }

    fn has_turn(&self) -> bool {
        self.lanes.all.values().any(|lane| lane.held.as_ref().is_some_and(|held| held.wait == Wait::Turn))
    }

    /// Judges one held batch whose run or whose rights have moved on. Returns whether there was one.
    pub(super) fn take_turn(&mut self) -> bool {
        let mut lanes = self.lanes.all.iter_mut();
        let Some((id, held)) =
            lanes.find_map(|(id, lane)| Some((*id, lane.held.take_if(|held| held.wait == Wait::Turn)?)))
        else {
            return false;
        };
        self.judge(id, held, false, self.news_at);
        true
    }

    /// With `is_last_resort`, a batch is taken even though it leaves a gap.
    fn judge(&mut self, id: RouteId, mut held: Held, is_last_resort: bool, now: Time) {
        let Some(batch) = &held.batch else { return };
        // Another domain's policy reaches this member's authority a moment after it has reached publishers.
        let has_heard_since =
            |answered_at: Time| self.rights.stream.leased_at.is_none_or(|at| at > answered_at + GRACE);
        let is_current = held.answered_at.is_some_and(has_heard_since);
        let (rights, position, rate, arrived_at) = (&self.rights, &self.position, self.rate, held.arrived_at);
        let verdict = Judge { rights, position, openers: &mut self.openers, rate, is_current, arrived_at }.admit(batch);
        let has_others = self.lanes.others(id).next().is_some();
        let Some(lane) = self.lanes.all.get_mut(&id) else { return };
        match verdict {
            Ok(admitted) if admitted.has_gap() && has_others && !is_last_resort => {
                lane.held = Some(Held { wait: Wait::OtherLanes, ..held });
                self.changes.extend(self.lanes.manage_spares(self.doubted_at, self.follows, now));
            }
            Ok(admitted) => self.take(id, admitted, &held, now),
            Err(Declined::NeedsAuthority) => {
                held.wait = Wait::Authority;
                lane.held = Some(held);
            }
            Err(Declined::Irrelevant) => {
                (lane.tally.brought, lane.behind_at) = (lane.tally.brought + 1, Some(now));
                self.move_bookmark(id, held.resume);
            }
            Err(Declined::Rejected(fault)) => {
                self.reject(id, fault);
                self.move_bookmark(id, held.resume);
            }
        }
    }

    fn take(&mut self, id: RouteId, mut admitted: Admitted, held: &Held, now: Time) {
        if let Some(lane) = self.lanes.all.get_mut(&id) {
            lane.tally.brought += 1;
        }
        self.lanes.count_due(id, 1 + u64::from(admitted.has_gap()));
        self.notices.extend(admitted.notices.drain(..));
        if let Some(policy) = admitted.lost_to_narrowing.filter(|policy| self.told_of_narrowing != Some(*policy)) {
            self.told_of_narrowing = Some(policy);
            self.notices.push_back(Notice::AccessInterrupted {});
        }
        self.note_stack(&admitted);
        // A publisher's clock must not be able to make the others look silent.
        self.read_through = self.read_through.max(admitted.header.sealed_at.min(held.arrived_at));
        self.news_at = now;
        if admitted.events.len() == 0 {
            admitted.before = admitted.after;
        }
        for other in self.lanes.all.values_mut().filter_map(|lane| lane.held.as_mut()) {
            let held = other.batch.as_ref().map(Batch::header);
            let sealed_at = held.map_or(other.arrived_at, |held| held.sealed_at.min(other.arrived_at + GRACE));
            if held.is_some_and(|held| held.run == admitted.header.run) {
                (other.wait, other.since) = (Wait::Turn, now);
            } else if admitted.header.sealed_at <= sealed_at {
                // This lane is still working through what came before, so it may yet bring what is missing.
                other.since = now;
            }
        }
        self.draining = Some((admitted, id, held.resume));
    }

    /// What one route has spoiled is no loss while another is read. If it is, a gap follows.
    fn reject(&mut self, id: RouteId, fault: Fault) {
        let covering = || self.lanes.others(id).filter(|other| other.route.duty != Duty::Optional);
        let has_cover = match fault {
            Fault::Malformed | Fault::NotAuthentic => covering().next().is_some(),
            // A spoiled proof can make a module fail, and a spoiled header can name a key that nobody has. If that is
            // so on every route, no route is at fault.
            Fault::ModuleFailed | Fault::NoKey => covering().any(|other| !other.has_lied),
            _ => false,
        };
        match self.lanes.all.get_mut(&id) {
            Some(lane) if has_cover => {
                if !std::mem::replace(&mut lane.has_lied, true) {
                    let relays = lane.route.relays().map(|(_, name)| name.seen_from(&self.home)).collect();
                    self.notices.push_back(Notice::PathFaulty { relays, fault });
                }
            }
            _ => self.notices.push_back(Notice::Rejected { fault }),
        }
    }

    pub(super) fn move_bookmark(&mut self, id: RouteId, offset: u64) {
        let origin = self.lanes.all.get(&id).map(|lane| lane.route.origin());
        if let Some(bookmark) = origin.and_then(|origin| self.position.bookmarks.get_mut(&origin)) {
            bookmark.offset = offset;
        }
    }
}
