//! Serving one downstream connection of a stream that comes from upstream: live from a mirror, and anything older by a
//! replay from the origin.
//!
//! A driver calls [`Forwarding::step`] and does what it says. It passes each frame of a replay to
//! [`Forwarding::handle_replayed`].

use std::sync::Arc;

use sealbus_model::Time;

use super::mirror::{FollowerStep, Mirror, MirroredBatch};
use crate::carrier::LogPlace;
use crate::wire::data::{Bookmark, LogId, RelayError, RelayFrame, Signal, SubscribeRequest};
use crate::wire::demand::Demand;

/// The state of one downstream connection.
#[derive(Debug)]
pub struct Forwarding {
    /// The request, with its bookmark moved past what has been sent.
    start: SubscribeRequest,
    /// The log of which the requester has been told. `None` until its request has been answered.
    told: Option<LogId>,
    /// Whether the requester has yet to hear that it has caught up.
    is_catching_up: bool,
    /// The offset at which the last batch that was sent ends.
    sent_to: u64,
    /// Where to resume, if the origin has nothing more.
    idle_resume: Option<u64>,
}

/// The driver's next step for one downstream connection.
#[derive(Debug)]
pub enum ForwardingStep {
    /// Send these signals, and then what [`Forwarding::frames`] makes of these batches. That can be done with the mirror
    /// unlocked.
    Send(Vec<Signal>, Vec<Arc<MirroredBatch>>),
    /// Make [`Forwarding::replay_request`] of the relay upstream, and step again when that has ended.
    Replay,
    /// Wait until the mirror changes.
    Wait,
}

impl Forwarding {
    pub fn new(start: SubscribeRequest) -> Self {
        Self { start, told: None, is_catching_up: false, sent_to: 0, idle_resume: None }
    }

    /// Whether the request has been answered.
    pub fn is_answered(&self) -> bool {
        self.told.is_some()
    }

    /// Decides what to do next for the mirror's follower of this number.
    pub fn step(&mut self, mirror: &mut Mirror, follower: u64) -> ForwardingStep {
        let mut resume = self.start.bookmark;
        if self.told.is_none() && self.start.since == Time::MAX {
            let Some((bookmark, from)) = mirror.present(follower) else { return ForwardingStep::Wait };
            (resume, self.start.bookmark) = (Some(bookmark), Some(Bookmark { offset: from, ..bookmark }));
        }
        // JetStream may have given a bookmark's number to another message, which only a replay can find out.
        let is_unproven = |bookmark: &Bookmark| {
            self.told.is_none() && self.start.since != Time::MAX && LogPlace::from_offset(bookmark.offset).has_check()
        };
        let (step, mut signals) =
            (mirror.step(follower, self.start.bookmark.filter(|one| !is_unproven(one))), Vec::new());
        if let (None, FollowerStep::Send(_) | FollowerStep::CaughtUp { .. }, Some(start), Some(from)) =
            (self.told, &step, resume, self.start.bookmark)
        {
            signals.push(Signal::Subscribed { start, from: from.offset, has_earlier: false });
            (self.told, self.is_catching_up) = (Some(start.log), true);
        }
        match step {
            FollowerStep::Send(batches) => ForwardingStep::Send(signals, batches),
            FollowerStep::Replay => ForwardingStep::Replay,
            FollowerStep::CaughtUp { resume, .. } if std::mem::take(&mut self.is_catching_up) => {
                signals.extend([Signal::Idle { resume: Some(resume.offset) }, Signal::CaughtUp]);
                ForwardingStep::Send(signals, Vec::new())
            }
            FollowerStep::CaughtUp { resume, is_idle } => {
                self.move_bookmark(resume.offset);
                self.idle_resume = is_idle.then_some(resume.offset);
                ForwardingStep::Wait
            }
            FollowerStep::AwaitUpstream => ForwardingStep::Wait,
        }
    }

    /// The frames to send for a [`ForwardingStep::Send`].
    pub fn frames(&mut self, signals: Vec<Signal>, batches: &[Arc<MirroredBatch>], demand: &Demand) -> Vec<RelayFrame> {
        let mut frames: Vec<RelayFrame> = signals.into_iter().map(RelayFrame::Signal).collect();
        for (resume, frame) in batches.iter().map(|batch| batch.frame(demand)) {
            self.move_bookmark(resume);
            self.idle_resume = None;
            frames.extend(frame.inspect(|frame| self.note_sent(frame)));
        }
        frames
    }

    /// The request for all that the origin has after the bookmark.
    pub fn replay_request(&self, demand: &Demand) -> SubscribeRequest {
        SubscribeRequest { follow: false, demand: Some(Demand::union([demand].into_iter())), ..self.start.clone() }
    }

    /// Takes a frame of a replay, which ends with `CaughtUp`. Returns whether to pass it on.
    pub fn handle_replayed(&mut self, frame: &RelayFrame) -> Result<bool, RelayError> {
        match *frame {
            RelayFrame::Signal(Signal::Subscribed { start, .. }) => {
                let is_news = self.told.replace(start.log) != Some(start.log);
                (self.start.bookmark, self.is_catching_up) = (Some(start), self.is_catching_up || is_news);
                return Ok(is_news);
            }
            RelayFrame::Batch { resume, .. } | RelayFrame::Signal(Signal::Idle { resume: Some(resume) }) => {
                self.move_bookmark(resume);
                self.note_sent(frame);
            }
            RelayFrame::Signal(Signal::CaughtUp) => return Ok(std::mem::take(&mut self.is_catching_up)),
            RelayFrame::Signal(Signal::Idle { .. } | Signal::Expired | Signal::Unchecked) => {}
            RelayFrame::Signal(Signal::Refused(refusal)) => return Err(refusal),
            RelayFrame::Signal(_) | RelayFrame::Policy(_) | RelayFrame::Cell(_) => return Err(RelayError::Malformed),
        }
        Ok(true)
    }

    /// The answer to a downstream relay's new demand.
    pub fn adjusted_signal(&self) -> Signal {
        Signal::Adjusted { from: self.sent_to.max(self.start.bookmark.map_or(0, |bookmark| bookmark.offset)) }
    }

    /// A sign of life for a requester that has been sent nothing for a while. `None` until it has been answered.
    pub fn idle_signal(&self) -> Option<Signal> {
        self.told.map(|_| Signal::Idle { resume: self.idle_resume })
    }

    fn note_sent(&mut self, frame: &RelayFrame) {
        if let RelayFrame::Batch { end, .. } = frame {
            self.sent_to = self.sent_to.max(*end);
        }
    }

    fn move_bookmark(&mut self, offset: u64) {
        self.start.bookmark.iter_mut().for_each(|bookmark| bookmark.offset = bookmark.offset.max(offset));
    }
}
