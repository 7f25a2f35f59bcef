//! Scans: passes over the broker's log that verify and open each batch.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sealbus_crypto::batch::{Batch, BatchHeader};
use sealbus_crypto::exchange::Envelope;
use sealbus_crypto::module::Library;
use sealbus_model::{NodeId, Time};

use crate::relay::Cursor;
use crate::relay::LogHandle;
use crate::subscribe::{Delivery, PollResult, RouteAction, RouteId, SubscriberState};
use crate::wire::broker::{BrokerPolicy, ControlMessage, Progress};
use crate::wire::data::{RelayError, RelayFrame, Signal, SubscribeRequest};
use crate::wire::position::{InitialAccess, Position};
use crate::wire::routing::{Route, RouteRole};
use crate::wire::snapshot::{Path, Snapshot};

/// The only route of a scan's subscription, which is the broker's own log.
const ROUTE: RouteId = 0;
/// How often a scan that could not merge into the shared one tries again. The check costs as much as the scan has runs.
const MERGE_INTERVAL: Duration = Duration::from_millis(500);

/// The policy and keys that all the scans of one stream use.
pub(super) struct ScanContext {
    own: NodeId,
    pub(super) bundle: Arc<Snapshot>,
    pub(super) policy: Arc<BrokerPolicy>,
    /// The cipher for the runs in subscribers' saved places.
    pub(super) envelope: Envelope,
    library: Option<Arc<dyn Library>>,
}

/// One pass over the log: a relay's cursor that feeds a subscriber's state machine.
pub(super) struct Scan {
    machine: SubscriberState,
    cursor: Cursor,
    frames: VecDeque<RelayFrame>,
    /// All of the log before this has been dealt with.
    pub(super) read_to: u64,
    is_caught_up: bool,
    /// Whether it goes on past the end of the log.
    follows: bool,
    /// Whether the machine may have a delivery without another frame.
    may_have_output: bool,
    /// The position that its subscribers were last told of.
    reported: Position,
    /// When it last checked whether it could merge.
    declined_at: Option<Time>,
}

/// The deliveries from one step of a scan: one batch, or time passing.
#[derive(Default)]
pub(super) struct ScanOutput {
    /// The batch's header. It is always set if there are events.
    pub(super) header: Option<BatchHeader>,
    pub(super) deliveries: Vec<Delivery>,
    /// The batch as the log has it, unless it lies before a start from "now".
    pub(super) sealed: Option<Bytes>,
    /// `CaughtUp` or `End`, if the scan has just reached that point.
    pub(super) milestone: Option<ControlMessage>,
}

impl ScanContext {
    pub(super) fn new(
        own: NodeId,
        bundle: &Arc<Snapshot>,
        policy: &Arc<BrokerPolicy>,
        library: Option<Arc<dyn Library>>,
    ) -> Self {
        Self {
            own,
            bundle: bundle.clone(),
            policy: policy.clone(),
            envelope: Envelope::new(&policy.position_key),
            library,
        }
    }
}

impl ScanOutput {
    pub(super) fn has_notice(&self) -> bool {
        self.deliveries.iter().any(|delivery| matches!(delivery, Delivery::Notice(_)))
    }
}

impl Scan {
    /// Begins the shared scan, at the end of the log.
    pub(super) fn shared(context: &ScanContext, log: &impl LogHandle, now: Time) -> Result<Self, RelayError> {
        let from = (Position::for_all_from(now), InitialAccess { granted_since: 0, first_policy: 0, began_policy: 0 });
        Self::begin(
            context,
            from,
            true,
            |start| SubscribeRequest { bookmark: Some(log.lock().end()), ..start },
            log,
            now,
        )
    }

    /// Begins a scan for one subscriber, and says whether the log holds events from before its start. `parent` is the
    /// scan that has served the subscriber until now, if any.
    pub(super) fn own(
        context: &ScanContext,
        (position, access): (Position, InitialAccess),
        follows: bool,
        parent: Option<&Self>,
        log: &impl LogHandle,
        now: Time,
    ) -> Result<(Self, bool), RelayError> {
        let mut since = Time::MIN;
        let mut scan = Self::begin(
            context,
            (position, access),
            follows,
            |start| {
                since = start.since;
                start
            },
            log,
            now,
        )?;
        if let Some(parent) = parent {
            (scan.reported, scan.machine.ended_runs) = (parent.reported.clone(), parent.machine.ended_runs.clone());
        }
        Ok((scan, parent.is_none() && log.lock().has_events_before(since, |_, policy| policy >= access.first_policy)))
    }

    fn begin(
        context: &ScanContext,
        from: (Position, InitialAccess),
        follows: bool,
        adjust: impl FnOnce(SubscribeRequest) -> SubscribeRequest,
        log: &impl LogHandle,
        now: Time,
    ) -> Result<Self, RelayError> {
        let (stream, reported) = (&context.policy.stream, from.0.clone());
        let begun =
            SubscriberState::begin_in_broker(stream, &context.bundle, from, follows, context.library.clone(), now);
        let mut machine = begun.map_err(|_| RelayError::NotCarried)?;
        let name = format!("broker@{}", stream.name.domain()).parse().expect("a valid name in a valid domain");
        let path = Path::Relay { id: context.own, name, address: None, process: None };
        machine.set_routes(&[Route {
            path,
            upstream: Vec::new(),
            duty: RouteRole::Active,
            sources: vec![0],
            is_former: false,
            has_copies: false,
            view: None,
            latency: Duration::ZERO,
        }]);
        let Some(RouteAction::Open { start, .. }) = machine.poll_route_action() else {
            unreachable!("a new route is opened")
        };
        // With every batch passing through, two scans at one offset have seen the same.
        let start = adjust(SubscribeRequest { have: Vec::new(), ..*start });
        let (cursor, accepted) = log.lock().accept_subscriber(context.own, start, now)?;
        machine.handle(ROUTE, RelayFrame::Signal(accepted), now);
        Ok(Self {
            machine,
            read_to: cursor.position(),
            cursor,
            frames: VecDeque::new(),
            is_caught_up: false,
            follows,
            may_have_output: true,
            reported,
            declined_at: None,
        })
    }

    pub(super) fn close(self, log: &impl LogHandle) {
        log.lock().close_cursor(&self.cursor);
    }

    pub(super) fn update(&mut self, bundle: &Snapshot, is_answer: bool) {
        self.machine.update(bundle, is_answer);
        self.may_have_output = true;
    }

    pub(super) fn needs_new_snapshot(&mut self) -> bool {
        self.machine.needs_new_snapshot()
    }

    /// Whether a batch holds it up.
    pub(super) fn is_held_up(&self) -> bool {
        !self.machine.accepts(ROUTE)
    }

    /// Reads more frames if they are needed, perhaps from disk. Returns whether `advance` has anything to do.
    pub(super) fn fetch(&mut self, log: &impl LogHandle, now: Time) -> Result<bool, RelayError> {
        if self.may_have_output || !self.machine.accepts(ROUTE) {
            return Ok(self.may_have_output);
        }
        if self.frames.is_empty() {
            let Some(reading) = log.lock().poll_read(&mut self.cursor, now)? else { return Ok(false) };
            self.frames = self.cursor.advance(reading)?.into();
        }
        Ok(true)
    }

    /// Passes at most one frame to the machine, and returns all that comes out.
    pub(super) fn advance(&mut self, now: Time) -> ScanOutput {
        let mut output = ScanOutput::default();
        if !std::mem::take(&mut self.may_have_output)
            && let Some(frame) = self.frames.pop_front()
        {
            match &frame {
                RelayFrame::Batch { end, batch, .. } => {
                    self.read_to = *end;
                    output.sealed = self.machine.settled_position().is_placed().then(|| batch.clone());
                }
                RelayFrame::Signal(Signal::CaughtUp) => {
                    (self.is_caught_up, output.milestone) = (true, Some(ControlMessage::CaughtUp))
                }
                _ => {}
            }
            self.machine.handle(ROUTE, frame, now);
        }
        if self.frames.is_empty() {
            self.read_to = self.cursor.position();
        }
        if self.is_caught_up && !self.follows {
            self.machine.handle_end();
            output.milestone = Some(ControlMessage::End);
        }
        while let PollResult::Delivery(delivery) = self.machine.poll() {
            output.header = output.header.or(self.machine.current_batch());
            output.deliveries.push(delivery);
        }
        output
    }

    /// Notices silence. Only a scan that has read all that there is can tell silence from a backlog.
    pub(super) fn handle_tick(&mut self, log: &impl LogHandle, now: Time) {
        let idle = log.lock().idle_signal(&self.cursor);
        let is_up_to_date =
            self.is_caught_up && self.frames.is_empty() && matches!(idle, Signal::Idle { resume: Some(_) });
        if is_up_to_date && self.machine.accepts(ROUTE) {
            self.machine.handle(ROUTE, RelayFrame::Signal(idle), now);
        }
        if is_up_to_date || !self.machine.accepts(ROUTE) {
            self.machine.handle_waiting(now);
            self.may_have_output = true;
        }
    }

    /// The update for subscribers' saved places, if the position has moved. `is_own` says that it is for one
    /// subscriber.
    pub(super) fn progress(&mut self, context: &ScanContext, is_own: bool, now: Time) -> Option<ControlMessage> {
        // A notice that is waiting has already moved the position.
        (!self.machine.has_notices()).then_some(())?;
        let ended = std::mem::take(&mut self.machine.ended_runs);
        let position = self.machine.settled_position();
        // The host could set the clock forward, and have subscribers forget what they have yet to read.
        let (as_of, late_arrival_window) =
            (now.min(context.bundle.issued_at), context.policy.stream.late_arrival_window());
        let progress = Progress::between(
            &self.reported,
            (position, ended),
            is_own,
            &context.envelope,
            as_of,
            late_arrival_window * 2,
        )?;
        self.reported = position.clone();
        Some(ControlMessage::Progress(progress))
    }

    /// Whether the next batch would take this scan beyond the shared one.
    pub(super) fn would_pass(&self, shared: &Self) -> bool {
        let is_beyond = matches!(self.frames.front(), Some(RelayFrame::Batch { end, .. }) if *end > shared.read_to);
        is_beyond && self.is_caught_up && !self.may_have_output
    }

    pub(super) fn may_merge_into(&mut self, shared: &Self, now: Time) -> bool {
        let is_up_to_date =
            self.is_caught_up && self.read_to == shared.read_to && !self.may_have_output && !shared.may_have_output;
        if !is_up_to_date || self.declined_at.is_some_and(|at| now.distance(at) < MERGE_INTERVAL) {
            return false;
        }
        self.declined_at = Some(now);
        self.machine.can_merge_into(&shared.machine)
    }

    pub(super) fn merge_into(self, shared: &Self, log: &impl LogHandle) -> Position {
        log.lock().close_cursor(&self.cursor);
        self.machine.merge_into(&shared.machine)
    }

    pub(super) fn split_off(&self, own: Position, access: InitialAccess) -> Position {
        self.machine.split_off(own, access)
    }

    /// The unverified header of the next batch, if this scan has seen nothing of that run.
    pub(super) fn next_of_unknown_run(&self) -> Option<BatchHeader> {
        let RelayFrame::Batch { batch, .. } = self.frames.front()? else { return None };
        Some(*Batch::decode(batch.clone()).ok()?.header())
            .filter(|header| !self.machine.settled_position().knows(header))
    }
}
