//! One pass over the broker's log, verified and opened.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use sealbus_crypto::batch::{Batch, BatchHeader};
use sealbus_crypto::exchange::Envelope;
use sealbus_crypto::module::Library;
use sealbus_model::{NodeId, Time};

use super::log::Log;
use crate::relay::Cursor;
use crate::subscribe::{Delivery, Order, Polled, RouteId, Subscribing};
use crate::wire::broker::{BrokerPolicy, ControlMessage, Progress};
use crate::wire::data::{Down, RelayError, Signal, Start};
use crate::wire::position::{Access, Position};
use crate::wire::routing::{Duty, Route};
use crate::wire::snapshot::{Path, Snapshot};

const LANE: RouteId = 0;
/// Asking whether a scan can yield costs as much as its runs, so one that could not is asked again only this often.
const YIELD_INTERVAL: Duration = Duration::from_millis(500);

/// What every scan of one stream begins from.
pub(super) struct Sources {
    own: NodeId,
    pub(super) bundle: Arc<Snapshot>,
    pub(super) broker_policy: Arc<BrokerPolicy>,
    pub(super) envelope: Envelope,
    library: Option<Arc<dyn Library>>,
}

pub(super) struct Scan {
    machine: Subscribing,
    cursor: Cursor,
    frames: VecDeque<Down>,
    /// All of the log before this has been dealt with.
    read_to: u64,
    is_caught_up: bool,
    /// For one that does not follow: when it began.
    ends_as_of: Option<Time>,
    /// Whether the machine may have something to say without another frame.
    is_stirred: bool,
    /// What its subscribers were last told.
    reported: Position,
    declined_at: Option<Time>,
}

/// What came of one batch, or of time passing.
#[derive(Default)]
pub(super) struct Portion {
    /// There is one if there are events.
    pub(super) header: Option<BatchHeader>,
    pub(super) deliveries: Vec<Delivery>,
    pub(super) milestone: Option<ControlMessage>,
}

impl Sources {
    pub(super) fn new(
        own: NodeId,
        bundle: &Arc<Snapshot>,
        broker_policy: &Arc<BrokerPolicy>,
        library: Option<Arc<dyn Library>>,
    ) -> Self {
        Self {
            own,
            bundle: bundle.clone(),
            broker_policy: broker_policy.clone(),
            envelope: Envelope::new(&broker_policy.place_key),
            library,
        }
    }
}

impl Portion {
    pub(super) fn has_notice(&self) -> bool {
        self.deliveries.iter().any(|delivery| matches!(delivery, Delivery::Notice(_)))
    }
}

impl Scan {
    pub(super) fn shared(sources: &Sources, log: &impl Log, now: Time) -> Result<Self, RelayError> {
        let from = (Position::for_all_from(now), Access { granted_since: 0, first_policy: 0, began_policy: 0 });
        Self::begin(sources, from, true, |start| Start { bookmark: Some(log.hold().end()), ..start }, log, now)
    }

    /// With whether the log holds something earlier. `parent` is the scan that has served the subscriber until now.
    pub(super) fn own(
        sources: &Sources,
        (position, window): (Position, Access),
        follows: bool,
        parent: Option<&Self>,
        log: &impl Log,
        now: Time,
    ) -> Result<(Self, bool), RelayError> {
        let mut since = Time::MIN;
        let mut scan = Self::begin(
            sources,
            (position, window),
            follows,
            |start| {
                since = start.since;
                start
            },
            log,
            now,
        )?;
        parent.into_iter().for_each(|parent| scan.reported = parent.reported.clone());
        Ok((scan, parent.is_none() && log.hold().has_events_before(since, |_, policy| policy >= window.first_policy)))
    }

    fn begin(
        sources: &Sources,
        from: (Position, Access),
        follows: bool,
        adjust: impl FnOnce(Start) -> Start,
        log: &impl Log,
        now: Time,
    ) -> Result<Self, RelayError> {
        let (stream, reported) = (&sources.broker_policy.stream, from.0.clone());
        let begun = Subscribing::begin_in_broker(stream, &sources.bundle, from, follows, sources.library.clone(), now);
        let mut machine = begun.map_err(|_| RelayError::NotCarried)?;
        let name = format!("broker@{}", stream.name.domain()).parse().expect("a valid name in a valid domain");
        let path = Path::Relay { id: sources.own, name, address: None, process: None };
        machine.set_routes(&[Route {
            path,
            upstream: Vec::new(),
            duty: Duty::Active,
            sources: vec![0],
            latency: Duration::ZERO,
        }]);
        let Some(Order::Open { start, .. }) = machine.poll_order() else { unreachable!("a new route is opened") };
        // With every batch passing through, two scans at one offset have seen the same.
        let start = adjust(Start { have: Vec::new(), ..*start });
        let (cursor, accepted) = log.hold().accept_subscriber(sources.own, start, now)?;
        machine.handle(LANE, Down::Signal(accepted), now);
        Ok(Self {
            machine,
            read_to: cursor.offset(),
            cursor,
            frames: VecDeque::new(),
            is_caught_up: false,
            ends_as_of: (!follows).then_some(now),
            is_stirred: true,
            reported,
            declined_at: None,
        })
    }

    pub(super) fn close(self, log: &impl Log) {
        log.hold().close_cursor(&self.cursor);
    }

    pub(super) fn update(&mut self, bundle: &Snapshot, is_answer: bool) {
        self.machine.update(bundle, is_answer);
        self.is_stirred = true;
    }

    pub(super) fn has_new_question(&mut self) -> bool {
        self.machine.has_new_question()
    }

    /// Whether `advance` has anything to do. It may read the disk.
    pub(super) fn fetch(&mut self, log: &impl Log, now: Time) -> Result<bool, RelayError> {
        if self.is_stirred || !self.machine.accepts(LANE) {
            return Ok(self.is_stirred);
        }
        if self.frames.is_empty() {
            let Some(reading) = log.hold().poll_reading(&mut self.cursor, now)? else { return Ok(false) };
            self.frames = self.cursor.advance(reading)?.into();
        }
        Ok(true)
    }

    pub(super) fn advance(&mut self, now: Time) -> Portion {
        let mut portion = Portion::default();
        if !std::mem::take(&mut self.is_stirred)
            && let Some(frame) = self.frames.pop_front()
        {
            match frame {
                Down::Batch { end, .. } => self.read_to = end,
                Down::Signal(Signal::CaughtUp) => {
                    (self.is_caught_up, portion.milestone) = (true, Some(ControlMessage::CaughtUp))
                }
                _ => {}
            }
            self.machine.handle(LANE, frame, now);
        }
        if self.frames.is_empty() {
            self.read_to = self.cursor.offset();
        }
        if let Some(as_of) = self.ends_as_of.filter(|_| self.is_caught_up) {
            self.machine.handle_end(as_of);
            portion.milestone = Some(ControlMessage::End);
        }
        while let Polled::Delivery(delivery) = self.machine.poll() {
            portion.header = portion.header.or(self.machine.batch_in_hand());
            portion.deliveries.push(delivery);
        }
        portion
    }

    /// Notices silence. Only a scan that has read all that there is can tell silence from a backlog.
    pub(super) fn handle_tick(&mut self, log: &impl Log, now: Time) {
        let idle = log.hold().idle_signal(&self.cursor);
        let is_level = self.is_caught_up && self.frames.is_empty() && matches!(idle, Signal::Idle { resume: Some(_) });
        if is_level && self.machine.accepts(LANE) {
            self.machine.handle(LANE, Down::Signal(idle), now);
        }
        if is_level || !self.machine.accepts(LANE) {
            self.machine.handle_waiting(now);
            self.is_stirred = true;
        }
    }

    pub(super) fn progress(&mut self, sources: &Sources, is_own: bool, now: Time) -> Option<ControlMessage> {
        // A notice that is waiting has already moved the position.
        let position = Some(self.machine.settled_position()).filter(|_| !self.machine.has_notices())?;
        // The host could set the clock forward, and have subscribers forget what they have yet to read.
        let (as_of, afterlife) = (now.min(sources.bundle.issued_at), sources.broker_policy.stream.afterlife());
        let progress = Progress::between(&self.reported, position, is_own, &sources.envelope, as_of, afterlife * 2)?;
        self.reported = position.clone();
        Some(ControlMessage::Progress(progress))
    }

    pub(super) fn would_pass(&self, shared: &Self) -> bool {
        let is_beyond = matches!(self.frames.front(), Some(Down::Batch { end, .. }) if *end > shared.read_to);
        is_beyond && self.is_caught_up && !self.is_stirred
    }

    pub(super) fn may_yield_to(&mut self, shared: &Self, now: Time) -> bool {
        let is_level = self.is_caught_up && self.read_to == shared.read_to && !self.is_stirred && !shared.is_stirred;
        if !is_level || self.declined_at.is_some_and(|at| now.distance(at) < YIELD_INTERVAL) {
            return false;
        }
        self.declined_at = Some(now);
        self.machine.can_yield_to(&shared.machine)
    }

    pub(super) fn yield_to(self, shared: &Self, log: &impl Log) -> Position {
        log.hold().close_cursor(&self.cursor);
        self.machine.yield_to(&shared.machine)
    }

    pub(super) fn hand_back(&self, own: Position, window: Access) -> Position {
        self.machine.hand_back(own, window)
    }

    /// What the next batch claims to be, if this scan has seen nothing of that run.
    pub(super) fn next_of_unknown_run(&self) -> Option<BatchHeader> {
        let Down::Batch { batch, .. } = self.frames.front()? else { return None };
        Some(*Batch::decode(batch.clone()).ok()?.header())
            .filter(|header| !self.machine.settled_position().knows(header))
    }
}
