//! The state machine that keeps one stream's log whole, by copying what it lacks from other relays.
//!
//! Batches are signed and never change, so copies need no consensus. Once a second the relay makes a *pass* over each
//! source: it asks which batches the source has gained, and fetches those that it lacks. It verifies none of them.
//!
//! A driver calls [`Repair::poll`] and does what it says. Every method may use the disk, so run them off the threads
//! that move events. After any call, the stream may have a new job for its disk, and new records for its readers.

mod inventory;
mod pass;
mod stage;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::time::Duration;

use bytes::Bytes;
use inventory::Inventory;
use sealbus_crypto::batch::Batch;
use sealbus_model::{NodeId, Time};
use stage::Stage;

use super::copying::Appended;
use super::erasing::for_storing;
use super::handle::LogHandle;
use super::source::{Listing, WantedBatches};
use crate::log::Disk;
use crate::wire::copy::{CopyFrame, CopyMark, CopyRequest, CopySignal, Span};
use crate::wire::management::CopyProgress;
use crate::wire::snapshot::CopySource;

/// The pause between two rounds of passes.
const ROUND_INTERVAL: Duration = Duration::from_secs(1);
/// How long after a complete pass the next may still append what it lacks, as if that had just been published.
const FOLLOWING_TIME: Duration = Duration::from_secs(30);
/// How often everything is compared afresh, which lets go of expired runs.
const RESET_INTERVAL: Duration = Duration::from_secs(86_400);
/// The pause while the stream's disk has to catch up.
const DISK_PAUSE: Duration = Duration::from_millis(5);
/// The most spans that one segment can have.
const MAX_LISTED_SPANS: usize = 1 << 18;

/// The repair of one stream's log at one relay.
#[derive(Debug)]
pub struct Repair<D> {
    /// The sources that have yet to have their pass in this round. The first one's is under way, unless `state` is idle.
    round: VecDeque<CopySource>,
    round_at: Time,
    state: State<D>,
    /// The frames that have come, and wait for the disk.
    frames: VecDeque<Bytes>,
    sources: BTreeMap<NodeId, SourceState>,
    /// The inventory, when it was begun, and how much damage the log had then.
    inventory: Option<(Inventory, Time, u64)>,
}

/// How far one source's log has been compared.
#[derive(Debug, Default)]
struct SourceState {
    mark: Option<CopyMark>,
    /// When the last pass was completed, unless the mark has moved since.
    completed_at: Option<Time>,
    /// Whether this pass closely follows a complete one.
    is_following: bool,
    /// Whether batches have been asked for since the last complete pass.
    is_lacking: bool,
    copied_bytes: u64,
}

/// The stage of a pass.
#[derive(Debug)]
enum State<D> {
    Idle,
    Listing(Vec<Span>),
    /// The listing is being compared with the inventory, as it has been since this time.
    Comparing(Listing, Time),
    /// The listing has only the spans that are lacking, and have yet to be asked for.
    Lacking(Listing),
    Fetching(Listing, Box<Fetch<D>>),
    /// The stream has yet to commit the segment of copies that ends at this offset.
    Committing(Listing, u64),
    /// The pass is over once the stream has shown its readers the copies, and is durable up to this offset.
    Ending(u64),
}

/// The batches that have been asked for, and where they go.
#[derive(Debug)]
struct Fetch<D> {
    wanted: WantedBatches,
    /// `None` if they go at the end of the log.
    stage: Option<Stage<D>>,
    /// A batch for the end of the log, for which there was no room.
    waiting: Option<(Box<Batch>, Time)>,
    /// Whether one came too late for the end of the log, so that the listing must be compared again.
    is_overtaken: bool,
}

/// What the driver of a [`Repair`] is to do next.
#[derive(Debug)]
pub enum RepairStep {
    /// Send this request. Connect first, if there is no connection to the source.
    Send(CopySource, CopyRequest),
    /// Pass one or more of the source's frames to [`Repair::handle_frames`].
    Receive(NodeId),
    Wait(Duration),
}

impl<D> Default for Repair<D> {
    fn default() -> Self {
        Self {
            round: VecDeque::new(),
            round_at: Time::MIN,
            state: State::Idle,
            frames: VecDeque::new(),
            sources: BTreeMap::new(),
            inventory: None,
        }
    }
}

impl<D: Disk> Repair<D> {
    /// The source whose pass is under way.
    pub fn source(&self) -> Option<&CopySource> {
        self.round.front()
    }

    /// Whether it has no source, so that it need not be polled until the stream's assignment changes.
    pub fn is_dormant(&self, log: &impl LogHandle<Disk = D>) -> bool {
        self.round.is_empty() && self.sources.is_empty() && log.lock().copying.sources.is_empty()
    }

    /// How long there is nothing to do, if that is so. Unlike the other methods, this never uses the disk.
    pub fn poll_idle(&mut self, log: &impl LogHandle<Disk = D>, now: Time) -> Option<Duration> {
        if self.round.is_empty() && now.distance(self.round_at) >= ROUND_INTERVAL {
            self.begin_round(log, now);
        }
        self.round.is_empty().then(|| ROUND_INTERVAL.saturating_sub(now.distance(self.round_at)))
    }

    /// Decides what to do next. After an error here or in the step, close the connection and call `handle_failure`.
    pub fn poll(&mut self, log: &impl LogHandle<Disk = D>, now: Time) -> io::Result<RepairStep> {
        loop {
            if let Some(wait) = self.poll_idle(log, now) {
                return Ok(RepairStep::Wait(wait));
            }
            self.handle_queued(log, now)?;
            // While one source holds up the round, nothing is known of the others.
            if now.distance(self.round_at) >= FOLLOWING_TIME {
                log.lock().progress.retain(|_, progress| *progress != CopyProgress::Complete);
            }
            let source = self.round[0].clone();
            let step;
            (self.state, step) = match std::mem::replace(&mut self.state, State::Idle) {
                State::Idle => {
                    let known = self.sources.entry(source.id).or_default();
                    let request = CopyRequest::List {
                        after: known.mark,
                        is_kept: source.is_whole && known.completed_at.is_some(),
                        erasure: log.lock().latest_erasure_heard(),
                    };
                    (State::Listing(Vec::new()), Some(RepairStep::Send(source, request)))
                }
                State::Comparing(listing, since) => self.compare(&source, listing, since, log, now)?,
                State::Lacking(listing) => self.request(source, listing, log)?,
                State::Fetching(listing, mut fetch) => {
                    let step = match fetch.waiting.take() {
                        Some((batch, stored_at)) => {
                            append(&mut fetch, *batch, stored_at, (source.id, log), now)?;
                            fetch.waiting.is_some().then_some(RepairStep::Wait(DISK_PAUSE))
                        }
                        None => Some(RepairStep::Receive(source.id)),
                    };
                    (State::Fetching(listing, fetch), step)
                }
                State::Committing(listing, end) => {
                    let relay = log.lock();
                    match relay.staged.is_some() {
                        true => (State::Committing(listing, end), Some(RepairStep::Wait(DISK_PAUSE))),
                        false if relay.store.layout.copies_end() < end => return Err(no_room()),
                        false => (State::Lacking(listing), None),
                    }
                }
                State::Ending(end) => self.end_pass(source.id, end, log, now)?,
                listing @ State::Listing(_) => (listing, Some(RepairStep::Receive(source.id))),
            };
            if let Some(step) = step {
                return Ok(step);
            }
        }
    }

    /// Takes frames that [`RepairStep::Receive`] asked for.
    pub fn handle_frames(&mut self, frames: Vec<Bytes>, log: &impl LogHandle<Disk = D>, now: Time) -> io::Result<()> {
        self.frames.extend(frames);
        self.handle_queued(log, now)
    }

    /// Handles the frames that have come, until one has to wait for the disk.
    fn handle_queued(&mut self, log: &impl LogHandle<Disk = D>, now: Time) -> io::Result<()> {
        let is_waiting = |state: &State<D>| matches!(state, State::Fetching(_, fetch) if fetch.waiting.is_some());
        while let Some(frame) = self.frames.pop_front_if(|_| !is_waiting(&self.state)) {
            self.handle_frame(frame, log, now)?;
        }
        Ok(())
    }

    fn handle_frame(&mut self, frame: Bytes, log: &impl LogHandle<Disk = D>, now: Time) -> io::Result<()> {
        let source = self.source().map(|source| source.id).ok_or_else(malformed)?;
        let frame = CopyFrame::decode(frame).map_err(|_| malformed())?;
        self.state = match (std::mem::replace(&mut self.state, State::Idle), frame) {
            (State::Listing(mut spans), CopyFrame::Signal(CopySignal::Spans(more)))
                if spans.len() < MAX_LISTED_SPANS =>
            {
                spans.extend(more);
                State::Listing(spans)
            }
            (State::Listing(spans), CopyFrame::Signal(CopySignal::Erasures(sealed))) => {
                log.lock().handle_erasures(&sealed);
                State::Listing(spans)
            }
            (State::Listing(spans), CopyFrame::Signal(CopySignal::Listed { mark, bytes_left })) => {
                State::Comparing(Listing { spans, mark, bytes_left }, now)
            }
            (State::Fetching(listing, mut fetch), CopyFrame::Batch { stored_at, batch }) => {
                let batch = Batch::decode(batch).map_err(|_| malformed())?;
                let (stream, erased) = {
                    let relay = log.lock();
                    (relay.stream, relay.erasing.all.clone())
                };
                // A source that stored a batch twice sends it twice.
                if batch.header().stream == stream && batch.is_storable() && fetch.wanted.take(batch.header()) {
                    self.sources.entry(source).or_default().copied_bytes += batch.encoded().len() as u64;
                    match &mut fetch.stage {
                        Some(stage) => stage.add(for_storing(batch, &erased), stored_at.min(now))?,
                        None => append(
                            &mut fetch,
                            batch,
                            stored_at.clamp(now - 2 * FOLLOWING_TIME, now),
                            (source, log),
                            now,
                        )?,
                    }
                }
                State::Fetching(listing, fetch)
            }
            (State::Fetching(listing, fetch), CopyFrame::Signal(CopySignal::Fetched)) => {
                match self.hand_over(source, fetch.stage, log)? {
                    _ if fetch.is_overtaken => State::Idle,
                    Some(end) => State::Committing(listing, end),
                    None => State::Lacking(listing),
                }
            }
            _ => return Err(malformed()),
        };
        Ok(())
    }

    /// Gives up the pass that is under way. What it has copied is kept, and the next goes on from there.
    pub fn handle_failure(&mut self, log: &impl LogHandle<Disk = D>) {
        self.frames.clear();
        let Some(source) = self.round.pop_front() else { return };
        if let State::Fetching(_, fetch) = std::mem::replace(&mut self.state, State::Idle) {
            // If that fails too, the batches are copied again.
            let _ = self.hand_over(source.id, fetch.stage, log);
        }
        let mut relay = log.lock();
        relay.end_repair();
        let was_complete = matches!(relay.progress_of(source.id), CopyProgress::Complete | CopyProgress::Unreachable);
        let is_lacking = self.sources.get(&source.id).is_some_and(|known| known.is_lacking);
        let is_unreachable = was_complete && !is_lacking && relay.takes_copies_from(source.id);
        relay.progress.insert(source.id, if is_unreachable { CopyProgress::Unreachable } else { CopyProgress::Failed });
        let round = relay.rounds;
        relay.failing_since.entry(source.id).or_insert(round);
    }

    fn begin_round(&mut self, log: &impl LogHandle<Disk = D>, now: Time) {
        let mut relay = log.lock();
        let sources = relay.copying.sources.iter().filter(|source| !source.is_paused && relay.store.log.is_some());
        (self.round, self.round_at) = (sources.cloned().collect(), now);
        relay.rounds += 1;
        let is_current = |(_, at, damaged): &(_, Time, u64)| {
            now.distance(*at) < RESET_INTERVAL && *damaged == relay.store.damaged_bytes && relay.store.is_logged
        };
        if self.round.is_empty() || !self.inventory.as_ref().is_some_and(is_current) {
            self.inventory = Some((Inventory::new(relay.first_mark()), now, relay.store.damaged_bytes));
            self.sources.clear();
        }
        if std::mem::take(&mut relay.wants_more_copies) {
            self.sources.clear();
        }
        self.sources.retain(|id, _| self.round.iter().any(|source| source.id == *id));
        for known in self.sources.values_mut() {
            known.is_following = known.completed_at.is_some_and(|at| now.distance(at) < FOLLOWING_TIME);
        }
    }
}

/// Puts a batch at the end of the log, or keeps it until there is room.
fn append<D: Disk>(
    fetch: &mut Fetch<D>,
    batch: Batch,
    stored_at: Time,
    (source, log): (NodeId, &impl LogHandle<Disk = D>),
    now: Time,
) -> io::Result<()> {
    // The table of runs needs each chunk's link, so compute those before the stream is locked.
    batch.chunks().for_each(|chunk| _ = chunk.link());
    let mut relay = log.lock();
    relay.takes_copies_from(source).then_some(()).ok_or_else(no_room)?;
    match relay.append_copy(batch, stored_at, now) {
        Appended::Taken => {}
        Appended::NoRoom(batch) => fetch.waiting = Some((batch, stored_at)),
        Appended::Overtaken => fetch.is_overtaken = true,
    }
    Ok(())
}

fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "it sent something that is not part of a log")
}

fn no_room() -> io::Error {
    io::Error::other("this relay's log cannot take copies now; its disk may be nearly full")
}
