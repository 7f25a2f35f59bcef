//! The cache of a stream that passes through a relay: fetched once from upstream, for everyone downstream.
//!
//! A mirror holds only the last moments, and of those only what was wanted. Its offsets are the origin's. A *follower*
//! is a subscriber or a relay that reads it. One that needs anything else gets its own connection upstream, and joins
//! the mirror once it has caught up.
//!
//! A driver passes frames from upstream to [`Mirror::handle`], sends upstream what [`Mirror::poll_demand`] returns, and
//! steps a [`super::Forwarding`] for each follower.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use sealbus_crypto::batch::Batch;
use sealbus_model::Time;

use super::tail::{self, CACHE_BYTES, LINGER};
use crate::wire::data::{Bookmark, LogId, RelayError, RelayFrame, Signal};
use crate::wire::demand::Demand;

/// The most changes of demand that are remembered. A follower from before those is served from upstream.
const MAX_DEMANDS: usize = 16;
/// Most bytes handed to one follower at a time, beyond the first batch.
const READ_BYTES: usize = 256 << 10;

/// The recent batches of one stream from one upstream route, and the followers that read them.
#[derive(Debug)]
pub struct Mirror {
    /// The origin's log. `None` until upstream has answered.
    log: Option<LogId>,
    entries: VecDeque<Arc<MirroredBatch>>,
    /// How many entries came before those in `entries`.
    evicted: u64,
    bytes: usize,
    /// Nothing is held of the records that end at or before this offset.
    start: u64,
    /// The offset from which upstream last said to resume.
    resume: u64,
    /// Whether upstream has said, since the last batch, that it has no more.
    is_idle: bool,
    /// The demands that upstream has confirmed, each with the offset from which it applies.
    demands: VecDeque<(u64, Demand)>,
    /// The demand that upstream has been asked for, and has not confirmed.
    asked: Option<Demand>,
    is_demand_stale: bool,
    followers: BTreeMap<u64, Follower>,
    followers_made: u64,
}

/// A batch in a mirror, with its offsets in the origin's log.
#[derive(Debug)]
pub struct MirroredBatch {
    resume: u64,
    end: u64,
    arrived_at: Time,
    batch: Batch,
}

/// A mirror's state for one follower.
#[derive(Debug)]
struct Follower {
    demand: Arc<Demand>,
    /// The offset since which upstream has been sending all that the follower wants. `None` if it is not doing so.
    covered_from: Option<u64>,
    /// The number of its next entry, once it has joined.
    next: Option<u64>,
}

/// The next step for one follower of a mirror.
#[derive(Debug)]
pub(super) enum FollowerStep {
    /// Upstream has yet to confirm what the follower wants.
    AwaitUpstream,
    /// Fetch from upstream all that follows the follower's bookmark, and ask again.
    Replay,
    Send(Vec<Arc<MirroredBatch>>),
    /// The follower has had all that the mirror has. With `is_idle`, the mirror has had all that the origin has.
    CaughtUp {
        resume: Bookmark,
        is_idle: bool,
    },
}

impl MirroredBatch {
    /// Returns the offset to resume from, and the batch pruned to `demand`. The frame is `None` if nothing in it is
    /// wanted.
    pub(super) fn frame(&self, demand: &Demand) -> (u64, Option<RelayFrame>) {
        (
            self.resume,
            demand.reduce(&self.batch, self.arrived_at).map(|batch| RelayFrame::Batch {
                resume: self.resume,
                end: self.end,
                batch,
            }),
        )
    }
}

impl Mirror {
    /// Makes an empty mirror. `demand` is what upstream is first asked for.
    pub fn new(demand: Demand) -> Self {
        Self {
            log: None,
            entries: VecDeque::new(),
            evicted: 0,
            bytes: 0,
            start: 0,
            resume: 0,
            is_idle: false,
            demands: VecDeque::new(),
            asked: Some(demand),
            is_demand_stale: false,
            followers: BTreeMap::new(),
            followers_made: 0,
        }
    }

    /// Takes a frame from upstream. After an error, the mirror is of no more use.
    pub fn handle(&mut self, frame: RelayFrame, now: Time) -> Result<(), RelayError> {
        match (frame, self.log) {
            (RelayFrame::Signal(Signal::Refused(refusal)), _) => return Err(refusal),
            (RelayFrame::Signal(Signal::Subscribed { start, from, .. }), None) => {
                (self.log, self.start, self.resume) = (Some(start.log), from, start.offset);
                self.confirm_demand(from)?;
            }
            (RelayFrame::Signal(Signal::Adjusted { from }), Some(_)) => self.confirm_demand(from)?,
            (RelayFrame::Signal(Signal::Idle { resume }), _) => {
                (self.resume, self.is_idle) = (resume.unwrap_or(self.resume), resume.is_some());
                let passed = self.follower_positions().min().unwrap_or(u64::MAX);
                self.evict_while(|entry, number, _| number < passed && now.distance(entry.arrived_at) >= LINGER);
            }
            (RelayFrame::Signal(Signal::CaughtUp), Some(_)) => {}
            (RelayFrame::Batch { resume, end, batch }, Some(_)) => {
                let batch = Batch::decode(batch).map_err(|_| RelayError::Malformed)?;

                (self.bytes, self.resume, self.is_idle) = (self.bytes + tail::cost(&batch), resume, false);
                self.entries.push_back(MirroredBatch { resume, end, arrived_at: now, batch }.into());
            }
            // Anything else ends the mirror. That includes `Expired`, which each follower then hears from the origin
            // itself.
            _ => return Err(RelayError::Malformed),
        }
        Ok(())
    }

    /// Evicts old batches, and returns whether to read on from upstream. The mirror keeps pace with its quickest
    /// follower, so a slow one delays nobody. On a stream that `blocks`, it keeps pace with the slowest.
    pub fn make_room(&mut self, blocks: bool) -> bool {
        if self.is_full() {
            let passed = if blocks { self.follower_positions().min() } else { self.follower_positions().max() }
                .unwrap_or(u64::MAX);
            self.evict_while(|_, number, bytes| bytes >= CACHE_BYTES && number < passed);
        }
        !self.is_full()
    }

    /// Drops all that it holds, after an erasure. Followers that lacked some of that get it from the origin.
    pub fn clear(&mut self) {
        self.evict_while(|_, _, _| true);
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= CACHE_BYTES
    }

    fn follower_positions(&self) -> impl Iterator<Item = u64> {
        self.followers.values().filter_map(|follower| follower.next)
    }

    /// What to ask upstream for now, if that has changed.
    pub fn poll_demand(&mut self) -> Option<Demand> {
        if self.asked.is_some() || !std::mem::take(&mut self.is_demand_stale) {
            return None;
        }
        let wanted = Demand::union(self.followers.values().map(|follower| &*follower.demand));
        self.asked = Some(wanted).filter(|wanted| self.demands.back().is_none_or(|(_, sent)| sent != wanted));
        self.asked.clone()
    }

    /// Adds a follower, and returns its id.
    pub fn add_follower(&mut self, demand: Arc<Demand>) -> u64 {
        self.followers_made += 1;
        self.set_demand(self.followers_made, demand);
        self.followers_made
    }

    pub fn set_demand(&mut self, follower: u64, demand: Arc<Demand>) {
        let covered_from = covered_from(&self.demands, &demand);
        self.followers.insert(follower, Follower { demand, covered_from, next: None });
        self.is_demand_stale = true;
    }

    pub fn remove_follower(&mut self, follower: u64) {
        self.followers.remove(&follower);
        self.is_demand_stale = true;
    }

    /// Where a follower that wants only what is to come begins, and the offset from which it will get all of that.
    pub(super) fn present(&self, follower: u64) -> Option<(Bookmark, u64)> {
        let from = self.followers.get(&follower)?.covered_from?.max(self.start).max(self.resume);
        Some((Bookmark { log: self.log?, offset: self.resume }, from))
    }

    /// Decides what to do next for a follower that has been sent all before `bookmark`.
    pub(super) fn step(&mut self, follower: u64, bookmark: Option<Bookmark>) -> FollowerStep {
        let (Some(log), Some(Follower { covered_from: Some(covered_from), next, .. })) =
            (self.log, self.followers.get_mut(&follower))
        else {
            return FollowerStep::AwaitUpstream;
        };
        let may_join = bookmark.filter(|mark| mark.log == log && mark.offset >= self.start.max(*covered_from));
        let join = || may_join.map(|mark| self.entries.iter().take_while(|entry| entry.end <= mark.offset).count());
        let Some(index) = next.take().and_then(|next| Some(next.checked_sub(self.evicted)? as usize)).or_else(join)
        else {
            return FollowerStep::Replay;
        };
        let mut bytes = 0;
        let fits = |entry: &&Arc<MirroredBatch>| {
            let before = bytes;
            bytes += entry.batch.encoded().len();
            before < READ_BYTES
        };
        let entries: Vec<_> = self.entries.range(index..).take_while(fits).cloned().collect();
        *next = Some(self.evicted + (index + entries.len()) as u64);
        match entries.is_empty() {
            true => FollowerStep::CaughtUp { resume: Bookmark { log, offset: self.resume }, is_idle: self.is_idle },
            false => FollowerStep::Send(entries),
        }
    }

    /// Records that upstream sends what it was last asked for, from this offset on.
    fn confirm_demand(&mut self, from: u64) -> Result<(), RelayError> {
        self.demands.push_back((from, self.asked.take().ok_or(RelayError::Malformed)?));
        self.demands.drain(..self.demands.len().saturating_sub(MAX_DEMANDS));
        let (_, newest) = &self.demands[self.demands.len() - 1];
        for follower in self.followers.values_mut() {
            match newest.covers(&follower.demand) {
                true => _ = follower.covered_from.get_or_insert(from),
                false => (follower.covered_from, follower.next) = (None, None),
            }
        }
        Ok(())
    }

    fn evict_while(&mut self, should: impl Fn(&MirroredBatch, u64, usize) -> bool) {
        while let Some(entry) = self.entries.pop_front_if(|entry| should(entry, self.evicted, self.bytes)) {
            self.bytes -= tail::cost(&entry.batch);
            (self.evicted, self.start) = (self.evicted + 1, self.start.max(entry.end));
        }
    }
}

fn covered_from(demands: &VecDeque<(u64, Demand)>, demand: &Demand) -> Option<u64> {
    demands.iter().rev().take_while(|(_, sent)| sent.covers(demand)).last().map(|(from, _)| *from)
}
