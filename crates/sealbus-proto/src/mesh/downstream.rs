//! The links on which a peer sends events, and how much the peers beyond them have acknowledged.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use sealbus_model::{RunId, Time};

use super::limits::{MAX_ASKED, MAX_SUBSTREAMS};
use super::links::{CloseReason, LinkId};
use super::rate_limit::RateLimiter;
use super::resend::{BufferedContent, BufferedItem, ResendBuffer};
use super::substream::Substream;
use crate::wire::mesh::{Counters, FeedRequest, Frame, RouteKey};

/// A child that lacks a round which its parent has had for this long is not waited for, unless the stream blocks.
pub(super) const MAX_LAG: Duration = Duration::from_secs(10);
/// How long the children of a lost child have to find other parents, and to say there what they lack.
const REJOIN_TIME: Duration = Duration::from_secs(5);
/// The most runs in one acknowledgement.
pub(super) const MAX_ACKED_RUNS: usize = 2048;
/// The most capsules that a link remembers having sent. Past it, they are sent again as they are needed.
const MAX_SENT: usize = 4 * MAX_SUBSTREAMS;
const MAX_ABSENT: usize = 256;

/// The sending side of a peer: its resend buffer, and each child's place in it. A publisher's children are the roots,
/// and any peer that asks it for repairs.
pub(super) struct Downstream {
    pub(super) buffer: ResendBuffer,
    links: BTreeMap<LinkId, DownstreamLink>,
    /// The children that are gone but still waited for, and until when.
    absent: VecDeque<(AckState, Time)>,
    /// The limit on the pairings that children's route keys cost. Past it, a child is sent more than it asked for.
    pairing_limit: RateLimiter,
}

impl Default for Downstream {
    fn default() -> Self {
        Self {
            buffer: ResendBuffer::default(),
            links: BTreeMap::new(),
            absent: VecDeque::new(),
            pairing_limit: RateLimiter::new(100, 800),
        }
    }
}

/// The state of sending to one child.
#[derive(Default)]
struct DownstreamLink {
    acked: AckState,
    /// The child's place in the resend buffer. `None` until it has said what it wants.
    cursor: Option<u64>,
    /// How many rounds of each run need not be sent.
    skipped_rounds: BTreeMap<RunId, u64>,
    route_keys: Vec<RouteKey>,
    /// The substreams whose capsules the child has been sent, and whether each matches its route keys, once that is
    /// known.
    sent: BTreeMap<(RunId, u32), Option<bool>>,
    ready: VecDeque<Bytes>,
}

/// The acknowledgements of one child, on behalf of its subtree.
#[derive(Default)]
struct AckState {
    /// The index of the virtual peer whose child it is. `None` at a publisher.
    virtual_peer: Option<usize>,
    /// How many peers are in the subtree.
    weight: u32,
    /// How many rounds of each run they all have.
    rounds: BTreeMap<RunId, u64>,
}

impl Downstream {
    /// Adds a child, whose acknowledgements are waited for from now on.
    pub(super) fn add(&mut self, link: LinkId, virtual_peer: Option<usize>) {
        self.links.insert(
            link,
            DownstreamLink {
                acked: AckState { virtual_peer, weight: 1, ..AckState::default() },
                ..DownstreamLink::default()
            },
        );
    }

    pub(super) fn has(&self, link: LinkId) -> bool {
        self.links.contains_key(&link)
    }

    pub(super) fn len(&self) -> usize {
        self.links.len()
    }

    /// The links to one virtual peer's children, each with how many peers are in that child's subtree.
    pub(super) fn children(&self, virtual_peer: usize) -> impl Iterator<Item = (LinkId, u32)> {
        let own = self.links.iter().filter(move |(_, child)| child.acked.virtual_peer == Some(virtual_peer));
        own.map(|(link, child)| (*link, child.acked.weight))
    }

    /// How many peers are in a virtual peer's subtree, counting itself.
    pub(super) fn weight(&self, virtual_peer: usize) -> u32 {
        self.children(virtual_peer).fold(1, |sum, (_, weight)| sum.saturating_add(weight))
    }

    /// Takes a child's request, and begins again from the oldest item in the buffer. Each route key costs a pairing for
    /// each capsule, so too many count as none.
    pub(super) fn want(&mut self, link: LinkId, want: FeedRequest, max_route_keys: usize) {
        let Some(child) = self.links.get_mut(&link) else { return };
        child.skipped_rounds = self.buffer.rounds_before(want.since);
        child.skipped_rounds.extend(want.have.into_iter().take(MAX_ACKED_RUNS));
        for (run, rounds) in &child.skipped_rounds {
            if child.acked.rounds.len() < 2 * MAX_ACKED_RUNS {
                child.acked.rounds.entry(*run).or_insert(*rounds);
            }
        }
        let in_epoch =
            |route_key: &RouteKey| want.route_keys.iter().filter(|other| other.epoch == route_key.epoch).count();
        let are_few = want.route_keys.len() <= MAX_ASKED * max_route_keys
            && want.route_keys.iter().all(|one| in_epoch(one) <= max_route_keys);
        child.route_keys = if are_few { want.route_keys } else { Vec::new() };
        (child.cursor, child.sent, child.ready) = (Some(0), BTreeMap::new(), VecDeque::new());
    }

    pub(super) fn handle_ack(&mut self, link: LinkId, weight: u32, rounds: Vec<(RunId, u64)>) {
        if let Some(DownstreamLink { acked, .. }) = self.links.get_mut(&link) {
            if acked.rounds.len() >= 2 * MAX_ACKED_RUNS {
                acked.rounds.clear();
            }
            acked.rounds.extend(rounds.into_iter().take(MAX_ACKED_RUNS));
            acked.weight = weight;
        }
    }

    /// Removes a child. It is waited for a little longer if it, or its subtree, may come back by another link.
    pub(super) fn remove(&mut self, link: LinkId, reason: CloseReason, now: Time) {
        let Some(DownstreamLink { acked, .. }) = self.links.remove(&link) else { return };
        if matches!(reason, CloseReason::Interrupted | CloseReason::Silent)
            || (reason == CloseReason::Broken && acked.weight > 1)
        {
            self.absent.truncate(MAX_ABSENT - 1);
            self.absent.push_front((acked, now + REJOIN_TIME));
        }
    }

    /// Holds acknowledgements back for a while, for a publisher that knows of subscribers which it has not reached.
    pub(super) fn await_unreached(&mut self, now: Time) {
        self.absent.truncate(MAX_ABSENT - 1);
        self.absent.push_front((AckState::default(), now + REJOIN_TIME));
    }

    pub(super) fn review(&mut self, now: Time) {
        self.absent.retain(|(_, until)| now < *until && *until <= now + REJOIN_TIME);
        self.buffer.trim(now);
    }

    /// How many of this peer's `own` rounds of a run everyone downstream has, under one virtual peer or with `None`
    /// under all.
    pub(super) fn rounds_everywhere(
        &self,
        run: RunId,
        own: u64,
        virtual_peer: Option<usize>,
        blocks: bool,
        now: Time,
    ) -> u64 {
        let rounds_of = |acked: &AckState| {
            (virtual_peer.is_none() || virtual_peer == acked.virtual_peer)
                .then(|| acked.rounds.get(&run).copied().unwrap_or(0))
        };
        let keeps_up =
            |rounds: &u64| blocks || self.buffer.completed_at(run, *rounds).is_some_and(|at| now.since(at) < MAX_LAG);
        let present = self.links.values().filter_map(|child| rounds_of(&child.acked)).filter(keeps_up);
        let absent = self.absent.iter().filter_map(|(acked, _)| rounds_of(acked));
        present
            .chain(absent.filter(|rounds| blocks || self.buffer.completed_at(run, *rounds).is_some()))
            .fold(own, u64::min)
    }

    pub(super) fn poll_send(&mut self, link: LinkId, counters: &mut Counters, now: Time) -> Option<Bytes> {
        let child = self.links.get_mut(&link)?;
        while child.ready.is_empty() {
            let item = self.buffer.next(child.cursor.as_mut()?)?;
            if child.skipped_rounds.get(&item.run).is_none_or(|skipped| item.round >= *skipped) {
                child.prepare(item, counters, &mut |pairings| self.pairing_limit.take(pairings, now));
            }
        }
        child.ready.pop_front()
    }
}

impl DownstreamLink {
    /// Queues what the child needs of one item, after any capsule that it has yet to be sent.
    fn prepare(&mut self, item: &BufferedItem, counters: &mut Counters, may_pair: &mut impl FnMut(u32) -> bool) {
        if self.sent.len() > MAX_SENT {
            self.sent.clear();
        }
        let mut kept = Vec::new();
        for substream in &item.substreams {
            let is_batch = matches!(item.body, BufferedContent::Batch(_));
            if is_batch
                && self.acked.virtual_peer.is_some_and(|virtual_peer| substream.virtual_peers >> virtual_peer & 1 == 0)
            {
                continue;
            }
            let passes = self.sent.entry((item.run, substream.number())).or_insert_with(|| {
                self.ready.push_back(substream.frame.clone());
                None
            });
            if is_batch
                && *passes
                    .get_or_insert_with(|| matches_route_keys(&self.route_keys, substream, counters, &mut *may_pair))
            {
                kept.push(substream.number());
            }
        }
        match &item.body {
            BufferedContent::Ledger { frame, .. } => self.ready.push_back(frame.clone()),
            BufferedContent::Batch(_) if kept.is_empty() => {}
            BufferedContent::Batch(batch) => {
                let is_kept = |substream: u32| kept.binary_search(&substream).is_ok();
                let headers = batch.chunks().map(|chunk| chunk.header()).filter(|header| is_kept(header.view.0));
                counters.forwarded += headers.map(|header| u64::from(header.count)).sum::<u64>();
                self.ready.push_back(Frame::of_batch(&batch.pruned(|header| is_kept(header.view.0))));
            }
        }
    }
}

/// Whether a substream matches one of a child's route keys. It is also true if there are none for its epoch, or if the
/// pairings are not allowed.
fn matches_route_keys(
    route_keys: &[RouteKey],
    substream: &Substream,
    counters: &mut Counters,
    may_pair: impl FnOnce(u32) -> bool,
) -> bool {
    let keys = route_keys
        .iter()
        .filter(|route_key| route_key.epoch == substream.ticket.epoch)
        .map(|route_key| (route_key.tag, &route_key.key));
    let count = keys.clone().count() as u32;
    if count == 0 || !may_pair(count) {
        return true;
    }
    let matches = substream.announcement.tags.test(&substream.context, keys).unwrap_or_default();
    counters.pairings += matches.len() as u64;
    matches.contains(&true)
}
