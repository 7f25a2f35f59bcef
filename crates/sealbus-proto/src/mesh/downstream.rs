//! The links on which a peer sends events, and how far those beyond them have come.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use sealbus_model::{RunId, Time};

use super::limits::{MAX_ASKED, MAX_LANES};
use super::links::{Ending, LinkId};
use super::rate_limit::Quota;
use super::resend::{Body, Item, Stock};
use super::substream::Lane;
use crate::wire::mesh::{Counters, Frame, Sieve, Want};

/// A child that lacks a round which its parent has had for this long is not waited for, unless the stream blocks.
pub(super) const MAX_LAG: Duration = Duration::from_secs(10);
/// How long the orphans of a lost child have, to find other parents and say there what they lack.
const REGROUPING: Duration = Duration::from_secs(5);
/// Runs in one child's standing.
pub(super) const MAX_STANDING: usize = 2048;
/// Capsules that a link remembers having sent. Past it, they are sent again as they are needed.
const MAX_SENT: usize = 4 * MAX_LANES;
const MAX_ABSENT: usize = 256;

pub(super) struct Feeds {
    pub(super) stock: Stock,
    feeds: BTreeMap<LinkId, Feed>,
    /// Those who are gone but still waited for, and until when.
    absent: VecDeque<(Standing, Time)>,
    /// For the pairings that sieves cost. Past it, a child is sent more than it asked for.
    sifting: Quota,
}

impl Default for Feeds {
    fn default() -> Self {
        Self { stock: Stock::default(), feeds: BTreeMap::new(), absent: VecDeque::new(), sifting: Quota::new(100, 800) }
    }
}

#[derive(Default)]
struct Feed {
    standing: Standing,
    /// `None` until the other end has said what it wants.
    cursor: Option<u64>,
    skipped_rounds: BTreeMap<RunId, u64>,
    sieves: Vec<Sieve>,
    /// The lanes whose capsules it has been sent, and whether each passes its sieves, once that is known.
    sent: BTreeMap<(RunId, u32), Option<bool>>,
    ready: VecDeque<Bytes>,
}

#[derive(Default)]
struct Standing {
    /// The seat whose child it is. A publisher has none.
    seat: Option<usize>,
    weight: u32,
    rounds: BTreeMap<RunId, u64>,
}

impl Feeds {
    /// From now on it is waited for.
    pub(super) fn add(&mut self, link: LinkId, seat: Option<usize>) {
        self.feeds
            .insert(link, Feed { standing: Standing { seat, weight: 1, ..Standing::default() }, ..Feed::default() });
    }

    pub(super) fn has(&self, link: LinkId) -> bool {
        self.feeds.contains_key(&link)
    }

    pub(super) fn len(&self) -> usize {
        self.feeds.len()
    }

    /// Each with how many peers it speaks for.
    pub(super) fn children(&self, seat: usize) -> impl Iterator<Item = (LinkId, u32)> {
        let own = self.feeds.iter().filter(move |(_, feed)| feed.standing.seat == Some(seat));
        own.map(|(link, feed)| (*link, feed.standing.weight))
    }

    pub(super) fn weight(&self, seat: usize) -> u32 {
        self.children(seat).fold(1, |sum, (_, weight)| sum.saturating_add(weight))
    }

    /// Begins again from the oldest in stock. Each sieve costs a pairing for a capsule, so too many count as none.
    pub(super) fn want(&mut self, link: LinkId, want: Want, max_sieves: usize) {
        let Some(feed) = self.feeds.get_mut(&link) else { return };
        feed.skipped_rounds = self.stock.rounds_before(want.since);
        feed.skipped_rounds.extend(want.have.into_iter().take(MAX_STANDING));
        for (run, rounds) in &feed.skipped_rounds {
            if feed.standing.rounds.len() < 2 * MAX_STANDING {
                feed.standing.rounds.entry(*run).or_insert(*rounds);
            }
        }
        let in_epoch = |sieve: &Sieve| want.sieves.iter().filter(|other| other.epoch == sieve.epoch).count();
        let are_few =
            want.sieves.len() <= MAX_ASKED * max_sieves && want.sieves.iter().all(|one| in_epoch(one) <= max_sieves);
        feed.sieves = if are_few { want.sieves } else { Vec::new() };
        (feed.cursor, feed.sent, feed.ready) = (Some(0), BTreeMap::new(), VecDeque::new());
    }

    pub(super) fn note_standing(&mut self, link: LinkId, weight: u32, rounds: Vec<(RunId, u64)>) {
        if let Some(Feed { standing, .. }) = self.feeds.get_mut(&link) {
            if standing.rounds.len() >= 2 * MAX_STANDING {
                standing.rounds.clear();
            }
            standing.rounds.extend(rounds.into_iter().take(MAX_STANDING));
            standing.weight = weight;
        }
    }

    pub(super) fn remove(&mut self, link: LinkId, ending: Ending, now: Time) {
        let Some(Feed { standing, .. }) = self.feeds.remove(&link) else { return };
        if matches!(ending, Ending::Interrupted | Ending::Silent) || (ending == Ending::Broken && standing.weight > 1) {
            self.absent.truncate(MAX_ABSENT - 1);
            self.absent.push_front((standing, now + REGROUPING));
        }
    }

    /// For a publisher that knows of subscribers which it has not reached.
    pub(super) fn await_strangers(&mut self, now: Time) {
        self.absent.truncate(MAX_ABSENT - 1);
        self.absent.push_front((Standing::default(), now + REGROUPING));
    }

    pub(super) fn review(&mut self, now: Time) {
        self.absent.retain(|(_, until)| now < *until && *until <= now + REGROUPING);
        self.stock.trim(now);
    }

    /// How many of the `own` rounds of a run all have, under one seat or under all.
    pub(super) fn rounds_everywhere(&self, run: RunId, own: u64, seat: Option<usize>, blocks: bool, now: Time) -> u64 {
        let rounds_of = |standing: &Standing| {
            (seat.is_none() || seat == standing.seat).then(|| standing.rounds.get(&run).copied().unwrap_or(0))
        };
        let keeps_up =
            |rounds: &u64| blocks || self.stock.completed_at(run, *rounds).is_some_and(|at| now.since(at) < MAX_LAG);
        let present = self.feeds.values().filter_map(|feed| rounds_of(&feed.standing)).filter(keeps_up);
        let absent = self.absent.iter().filter_map(|(standing, _)| rounds_of(standing));
        present
            .chain(absent.filter(|rounds| blocks || self.stock.completed_at(run, *rounds).is_some()))
            .fold(own, u64::min)
    }

    pub(super) fn poll_send(&mut self, link: LinkId, counters: &mut Counters, now: Time) -> Option<Bytes> {
        let feed = self.feeds.get_mut(&link)?;
        while feed.ready.is_empty() {
            let item = self.stock.next(feed.cursor.as_mut()?)?;
            if feed.skipped_rounds.get(&item.run).is_none_or(|skipped| item.round >= *skipped) {
                feed.prepare(item, counters, &mut |pairings| self.sifting.take(pairings, now));
            }
        }
        feed.ready.pop_front()
    }
}

impl Feed {
    fn prepare(&mut self, item: &Item, counters: &mut Counters, may_pair: &mut impl FnMut(u32) -> bool) {
        if self.sent.len() > MAX_SENT {
            self.sent.clear();
        }
        let mut kept = Vec::new();
        for lane in &item.lanes {
            let is_batch = matches!(item.body, Body::Batch(_));
            if is_batch && self.standing.seat.is_some_and(|seat| lane.virtual_peers >> seat & 1 == 0) {
                continue;
            }
            let passes = self.sent.entry((item.run, lane.number())).or_insert_with(|| {
                self.ready.push_back(lane.frame.clone());
                None
            });
            if is_batch && *passes.get_or_insert_with(|| sift(&self.sieves, lane, counters, &mut *may_pair)) {
                kept.push(lane.number());
            }
        }
        match &item.body {
            Body::Ledger { frame, .. } => self.ready.push_back(frame.clone()),
            Body::Batch(_) if kept.is_empty() => {}
            Body::Batch(batch) => {
                let is_kept = |lane: u32| kept.binary_search(&lane).is_ok();
                let headers = batch.chunks().map(|chunk| chunk.header()).filter(|header| is_kept(header.view.0));
                counters.forwarded += headers.map(|header| u64::from(header.count)).sum::<u64>();
                self.ready.push_back(Frame::of_batch(&batch.pruned(|header| is_kept(header.view.0))));
            }
        }
    }
}

fn sift(sieves: &[Sieve], lane: &Lane, counters: &mut Counters, may_pair: impl FnOnce(u32) -> bool) -> bool {
    let keys = sieves.iter().filter(|sieve| sieve.epoch == lane.ticket.epoch).map(|sieve| (sieve.tag, &sieve.key));
    let count = keys.clone().count() as u32;
    if count == 0 || !may_pair(count) {
        return true;
    }
    let matches = lane.announcement.tags.test(&lane.context, keys).unwrap_or_default();
    counters.pairings += matches.len() as u64;
    matches.contains(&true)
}
