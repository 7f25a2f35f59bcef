//! One subscription: batches in from any transport, and each event out once and in order, or a notice.
//!
//! The transport is not trusted. Call [`Subscribing::poll`] until it says `NeedsInput`, then pass one frame to
//! [`Subscribing::handle`].

mod admit;
mod delivery;
mod openers;
mod position;
mod rights;
mod silence;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use admit::{Admitted, Declined, Judge};
pub use delivery::{Delivery, Fault, Notice, Received};
use openers::Openers;
use position::Access;
pub use position::Position;
use rights::Rights;
use sealbus_crypto::Stack;
use sealbus_crypto::batch::Batch;
use sealbus_crypto::module::Library;
use sealbus_model::{Domain, Filter, StreamId, Time};
pub use silence::SILENCE;

use crate::wire::data::{Down, Signal};
use crate::wire::snapshot::{HeldKey, Lapse, Snapshot};

/// How long a batch waits for the authority before a notice says so.
const PATIENCE: Duration = Duration::from_secs(3);
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);

pub struct Subscribing {
    home: Domain,
    rights: Rights,
    is_revoked: bool,
    filter: Option<Filter>,
    position: Position,
    openers: Openers,
    /// The newest stack under which a batch has been accepted, after the policy version that brought it.
    stack_in_use: Option<(u64, Stack)>,
    notices: VecDeque<Notice>,
    /// The batch whose events are being handed out, and where the log resumes after it.
    draining: Option<(Admitted, u64)>,
    stalled: Option<Stalled>,
    /// How far the stream has been read, in sealing time. Silence is measured against this and not the present, so
    /// that a backlog does not look like it.
    read_through: Time,
    reviewed_at: Time,
    /// When the transport said that it had nothing more, if no batch has come since.
    idle_at: Option<Time>,
    is_caught_up: bool,
}

struct Stalled {
    batch: Batch,
    resume: u64,
    since: Time,
    is_reported: bool,
    /// The authority has spoken since it arrived.
    is_answered: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Polled {
    Delivery(Delivery),
    NeedsInput,
    /// Ask the authority for a snapshot, and pass it to `update`.
    NeedsAuthority,
}

impl Subscribing {
    pub fn begin(
        home: Domain,
        stream: StreamId,
        snapshot: &Snapshot,
        position: Position,
        filter: Option<Filter>,
        library: Option<Arc<dyn Library>>,
    ) -> Result<Self, Lapse> {
        let mut subscription = Self {
            rights: Rights::new(snapshot, stream, &home).ok_or(Lapse::Revoked)?,
            home,
            is_revoked: false,
            filter,
            position,
            openers: Openers::new(snapshot.modules(library)),
            stack_in_use: None,
            notices: VecDeque::new(),
            draining: None,
            stalled: None,
            read_through: Time::MIN,
            reviewed_at: Time::MIN,
            idle_at: None,
            is_caught_up: false,
        };
        subscription.note_access();
        Ok(subscription)
    }

    /// Takes up a new snapshot. `is_answer` says that it was asked for after `poll` last began to need one.
    pub fn update(&mut self, snapshot: &Snapshot, is_answer: bool) {
        match Rights::new(snapshot, self.rights.stream.id, &self.home) {
            Some(rights) => self.rights = rights,
            None => self.is_revoked = true,
        }
        if self.openers.modules.banned != snapshot.holdings.banned {
            self.openers = Openers::new(snapshot.modules(self.openers.modules.library.clone()));
        }
        self.note_access();
        if let Some(stalled) = self.stalled.take() {
            self.judge(Stalled { is_answered: stalled.is_answered || is_answer, ..stalled });
        }
    }

    pub fn check(&self, now: Time) -> Result<(), Lapse> {
        if self.is_revoked { Err(Lapse::Revoked) } else { self.rights.tenure.check(now) }
    }

    pub fn handle(&mut self, frame: Down, now: Time) {
        assert!(self.draining.is_none() && self.stalled.is_none(), "a frame was passed in before it was needed");
        self.idle_at = matches!(frame, Down::Signal(Signal::Idle { resume: Some(_) })).then_some(now);
        match frame {
            Down::Batch { resume, batch } => match Batch::decode(batch) {
                Ok(batch) => self.judge(Stalled { batch, resume, since: now, is_reported: false, is_answered: false }),
                Err(_) => self.notices.push_back(Notice::Rejected { fault: Fault::Malformed }),
            },
            Down::Signal(Signal::Subscribed { start, .. }) => {
                (self.position.bookmark, self.is_caught_up) = (Some(start), false)
            }
            Down::Signal(Signal::CaughtUp) => self.is_caught_up = true,
            Down::Signal(Signal::Idle { resume: Some(resume) }) => self.move_bookmark(resume),
            Down::Signal(Signal::Expired) => {
                self.notices.push_back(Notice::Gap { publisher: None, run: None, missing: None })
            }
            Down::Signal(_) => {}
        }
    }

    /// Call this about once a second while waiting for input or for the authority.
    pub fn handle_waiting(&mut self, now: Time) {
        match &mut self.stalled {
            None => self.advance_to(now, self.idle_at.is_some_and(|at| now.distance(at) < PATIENCE)),
            Some(stalled) if !stalled.is_reported && now.distance(stalled.since) >= PATIENCE => {
                stalled.is_reported = true;
                self.notices.push_back(Notice::AwaitingAuthority {});
            }
            Some(_) => {}
        }
    }

    /// The transport has given all that it had at `asked_at`, and no more will be read. Accounts for unended runs.
    pub fn handle_end(&mut self, asked_at: Time) {
        self.notices.extend(silence::overdue(&mut self.position, &self.rights, asked_at, true));
    }

    pub fn poll(&mut self) -> Polled {
        if let Some(notice) = self.notices.pop_front() {
            return Polled::Delivery(Delivery::Notice(notice));
        }
        if let Some(delivery) = self.next_event() {
            return Polled::Delivery(delivery);
        }
        match self.notices.pop_front() {
            Some(notice) => Polled::Delivery(Delivery::Notice(notice)),
            None if self.stalled.is_some() => Polled::NeedsAuthority,
            None => Polled::NeedsInput,
        }
    }

    /// Where to resume so as to get exactly the events that `poll` has not yet returned.
    pub fn position(&self) -> Position {
        let mut position = self.position.clone();
        if let Some((admitted, _)) = &self.draining {
            position.set_run(admitted.header.signer, admitted.header.run, admitted.before);
        }
        position
    }

    /// Whether all that was stored when the transport last connected has been passed in.
    pub fn is_caught_up(&self) -> bool {
        self.is_caught_up
    }

    pub fn stack_in_use(&self) -> Option<&Stack> {
        self.stack_in_use.as_ref().map(|(_, stack)| stack)
    }

    fn note_stack(&mut self, admitted: &Admitted) {
        let key = self.rights.key(admitted.after.hold.view, admitted.key_version);
        let is_newer = |key: &&HeldKey| self.stack_in_use.as_ref().is_none_or(|(policy, _)| *policy < key.from_policy);
        if let Some(key) = key.filter(is_newer) {
            self.stack_in_use = Some((key.from_policy, key.stack.clone()));
        }
    }

    /// Losing its last grant ends all of a member's holds, so whatever it had not read by then is gone.
    fn note_access(&mut self) {
        let granted_since = self.rights.granted_since;
        if self.position.access.is_none_or(|access| access.granted_since != granted_since) {
            let earlier =
                self.position.access.replace(Access { granted_since, first_policy: self.rights.first_policy() });
            self.notices.extend(earlier.map(|_| Notice::AccessInterrupted {}));
        }
    }

    fn judge(&mut self, waiting: Stalled) {
        let is_current = waiting.is_answered;
        let mut judge =
            Judge { rights: &self.rights, position: &self.position, openers: &mut self.openers, is_current };
        match judge.admit(&waiting.batch) {
            Ok(mut admitted) => {
                self.notices.extend(admitted.notices.drain(..));
                self.note_stack(&admitted);
                // A publisher's clock must not be able to make the others look silent.
                self.read_through = self.read_through.max(admitted.header.sealed_at.min(waiting.since));
                if admitted.events.len() == 0 {
                    admitted.before = admitted.after;
                }
                self.draining = Some((admitted, waiting.resume));
            }
            Err(Declined::NeedsAuthority) => self.stalled = Some(waiting),
            Err(Declined::Irrelevant) => self.move_bookmark(waiting.resume),
            Err(Declined::Rejected(fault)) => {
                self.notices.push_back(Notice::Rejected { fault });
                self.move_bookmark(waiting.resume);
            }
        }
    }

    fn next_event(&mut self) -> Option<Delivery> {
        let (admitted, _) = self.draining.as_mut()?;
        for event in admitted.events.by_ref() {
            let (seq, run) = (admitted.before.next_seq, admitted.header.run);
            admitted.before.next_seq += 1;
            let publisher = || admitted.publisher.clone();
            match event {
                Some(event) if self.filter.as_ref().is_some_and(|filter| !filter.matches(&event)) => {}
                Some(event) => return Some(Delivery::Event(Received { publisher: publisher(), run, seq, event })),
                None => {
                    let (events, fault) = (seq..seq + 1, Fault::OutsideGrant);
                    return Some(Delivery::Notice(Notice::CannotOpen { publisher: publisher(), run, events, fault }));
                }
            }
        }
        let (done, resume) = self.draining.take()?;
        self.position.set_run(done.header.signer, done.header.run, done.after);
        self.move_bookmark(resume);
        // A run that is catching up after an outage is behind the others, but it is not silent.
        if done.header.sealed_at + REVIEW_INTERVAL >= self.read_through {
            self.advance_to(self.read_through, true);
        }
        None
    }

    fn advance_to(&mut self, time: Time, has_all: bool) {
        self.read_through = self.read_through.max(time);
        if self.draining.is_none() && self.read_through.distance(self.reviewed_at) >= REVIEW_INTERVAL {
            self.reviewed_at = self.read_through;
            self.notices.extend(silence::overdue(
                &mut self.position,
                &self.rights,
                self.read_through - SILENCE,
                has_all,
            ));
            if has_all {
                self.position.forget_through(self.read_through - self.rights.stream.afterlife() * 2);
            }
        }
    }

    fn move_bookmark(&mut self, offset: u64) {
        if let Some(bookmark) = &mut self.position.bookmark {
            bookmark.offset = offset;
        }
    }
}
