//! One publisher's run, as a peer follows it: which chunks have come, and which rounds are whole.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sealbus_crypto::batch::ChunkHeader;
use sealbus_model::{RunId, Time};

use super::arrivals::{Arrival, ArrivalQueue};
use crate::mesh::limits::{CAPSULES_PER_SECOND, HEARTBEAT, MAX_SUBSTREAMS};
use crate::mesh::pseudonym::{pseudonym, run_of};
use crate::mesh::rate_limit::RateLimiter;
use crate::mesh::resend::{BufferedContent, BufferedItem, ResendBuffer};
use crate::mesh::substream::Substream;
use crate::subscribe::Notice;
use crate::wire::mesh::{Counters, Ledger, Signed, Ticket};

/// How long a round may be incomplete before the publisher is asked for it.
const REPAIR_AFTER: Duration = Duration::from_secs(2);
/// How long a round may be incomplete, with nothing more of it coming, before it is a gap.
const GIVE_UP_AFTER: Duration = Duration::from_secs(12);
/// How long a run may send no ledger before its publisher is asked.
const QUIET: Duration = HEARTBEAT.saturating_mul(3);
/// How long a run may send no ledger before it is reported silent.
const SILENT: Duration = Duration::from_secs(15);
/// The most ledgers that wait behind a round that is not whole.
const MAX_LEDGERS: usize = 1024;
const MAX_CHUNKS_SEEN: usize = 1 << 18;
const MAX_SUBSTREAM_BYTES: usize = 64 << 20;

/// A peer's state for one publisher's run.
pub(super) struct FollowedRun {
    /// The run's ticket that expires last.
    pub(super) ticket: Ticket,
    /// The ticket that was last verified, signed and decoded.
    pub(super) verified: (Signed<Ticket>, Ticket),
    /// How many rounds the peer has whole. `None` until it knows which one its subscription began in.
    pub(super) rounds: Option<u64>,
    /// The round in which its subscription began.
    pub(super) first_round: u64,
    /// The limit on the run's capsules, each of which costs pairings.
    pub(super) quota: RateLimiter,
    pub(super) has_ended: bool,
    /// The size of the capsules and ledgers that are kept.
    pub(super) bytes: usize,
    substreams: BTreeMap<u32, Arc<Substream>>,
    substreams_from: u32,
    /// The ledgers of the rounds that have yet to be passed on, each with its frame.
    ledgers: BTreeMap<u64, (Ledger, Bytes)>,
    /// By round and substream: where each chunk began, and how many events they had in all.
    seen: BTreeMap<(u64, u32), (BTreeSet<u64>, u64)>,
    chunks_seen: usize,
    heard_at: Time,
    last_sealed_at: Option<Time>,
    is_reported_silent: bool,
    /// Since when the oldest waiting round has been incomplete with no progress.
    stuck_since: Option<Time>,
    is_giving_up: bool,
}

/// The places to which a run passes its finished rounds.
pub(super) struct RunOutputs<'a> {
    pub(super) buffer: &'a mut ResendBuffer,
    pub(super) arrivals: &'a mut ArrivalQueue,
    pub(super) counters: &'a mut Counters,
}

impl FollowedRun {
    pub(super) fn new(signed: Signed<Ticket>, ticket: Ticket, now: Time) -> Self {
        Self {
            verified: (signed, ticket.clone()),
            ticket,
            rounds: None,
            first_round: 0,
            quota: RateLimiter::new(2 * CAPSULES_PER_SECOND, 3 * MAX_SUBSTREAMS as u32),
            has_ended: false,
            bytes: 0,
            substreams: BTreeMap::new(),
            substreams_from: 0,
            ledgers: BTreeMap::new(),
            seen: BTreeMap::new(),
            chunks_seen: 0,
            heard_at: now,
            last_sealed_at: None,
            is_reported_silent: false,
            stuck_since: None,
            is_giving_up: false,
        }
    }

    pub(super) fn id(&self) -> RunId {
        run_of(self.ticket.holder.id)
    }

    pub(super) fn substream(&self, number: u32) -> Option<&Arc<Substream>> {
        self.substreams.get(&number)
    }

    pub(super) fn needs_substream(&self, number: u32) -> bool {
        number >= self.substreams_from && !self.substreams.contains_key(&number)
    }

    pub(super) fn has_room(&self) -> bool {
        self.bytes < MAX_SUBSTREAM_BYTES
    }

    /// Whether more chunks of this round may be recorded. The round that all others wait for has twice the room, so
    /// that it can always come.
    pub(super) fn has_room_for_chunks(&self, round: u64) -> bool {
        self.chunks_seen < MAX_CHUNKS_SEEN * if self.rounds == Some(round) { 2 } else { 1 }
    }

    pub(super) fn add_substream(&mut self, substream: Substream, counters: &mut Counters, now: Time) {
        self.bytes += 2 * substream.frame.len();
        counters.capsules += 1;
        if self
            .ledgers
            .values()
            .next()
            .is_some_and(|(ledger, _)| ledger.counts.iter().any(|(one, _)| *one == substream.number()))
        {
            self.note_progress(now);
        }
        self.substreams.insert(substream.number(), substream.into());
    }

    /// Drops every substream, since they were matched against credentials that the peer no longer has.
    pub(super) fn forget_substreams(&mut self) {
        self.keep_substreams_from(u32::MAX);
    }

    pub(super) fn has_seen(&self, round: u64, chunk: &ChunkHeader) -> bool {
        self.rounds.is_some_and(|whole| round < whole)
            || self.seen.get(&(round, chunk.view.0)).is_some_and(|(firsts, _)| firsts.contains(&chunk.first))
    }

    pub(super) fn note_chunk(&mut self, round: u64, chunk: &ChunkHeader, now: Time) {
        let (firsts, events) = self.seen.entry((round, chunk.view.0)).or_default();
        firsts.insert(chunk.first);
        (*events, self.chunks_seen) = (events.saturating_add(chunk.count.into()), self.chunks_seen + 1);
        if self.rounds == Some(round) {
            self.note_progress(now);
        }
    }

    pub(super) fn needs_ledger(&self, round: u64) -> bool {
        let has_room = self.ledgers.len() < MAX_LEDGERS && self.has_room();
        let is_next = self.rounds == Some(round) || self.ledgers.is_empty();
        round < u64::MAX - 1
            && self.rounds.is_none_or(|whole| round >= whole)
            && !self.ledgers.contains_key(&round)
            && (has_room || is_next)
    }

    pub(super) fn add_ledger(
        &mut self,
        ledger: Ledger,
        frame: Bytes,
        started_at: Time,
        arrivals: &mut ArrivalQueue,
        now: Time,
    ) {
        (self.heard_at, self.is_reported_silent) = (now, false);
        self.last_sealed_at = self.last_sealed_at.max(Some(ledger.sealed_at));
        // Nothing before such a round is owed to this subscription, and nothing in it if it ended before then too.
        if ledger.opened_at <= started_at || ledger.round == 0 {
            let is_over = ledger.sealed_at < started_at;
            self.first_round = ledger.round + u64::from(is_over);
            self.has_ended = is_over && ledger.is_last;
            self.complete(self.first_round, ledger.substreams_from, arrivals);
            if is_over {
                return;
            }
        }
        self.bytes += 2 * frame.len();
        self.ledgers.insert(ledger.round, (ledger, frame));
    }

    /// Passes on each round that is whole, in order. It stops at one that was sealed under a later policy than
    /// `policy`, whose events might be for credentials that this peer does not have yet, and then returns false.
    pub(super) fn advance(&mut self, policy: u64, out: &mut RunOutputs<'_>, now: Time) -> bool {
        self.is_giving_up |= self.stuck_since.is_some_and(|since| now.since(since) >= GIVE_UP_AFTER);
        while let Some((&round, (ledger, _))) = self.ledgers.first_key_value().filter(|_| !self.has_ended) {
            if ledger.policy > policy {
                self.stuck_since = None;
                return false;
            }
            let short = self.incomplete_substreams(ledger);
            if self.rounds != Some(round) || !short.is_empty() {
                if !self.is_giving_up {
                    self.stuck_since.get_or_insert(now);
                    return true;
                }
                let known = short.into_iter().map(Option::<&Arc<Substream>>::cloned).collect::<Option<Vec<_>>>();
                out.arrivals
                    .push(known.filter(|_| self.rounds == Some(round)).map_or_else(|| self.gap(), Arrival::Missing));
            }
            self.release(out, now);
        }
        (self.stuck_since, self.is_giving_up) = (None, false);
        true
    }

    /// If the oldest waiting round has been incomplete for long enough to blame a parent: a bit for each virtual peer
    /// that lacks some of it, and that round.
    pub(super) fn shortfall(&self, now: Time) -> Option<(u64, u64)> {
        self.stuck_since.filter(|since| now.since(*since) >= REPAIR_AFTER)?;
        let (round, (ledger, _)) = self.ledgers.first_key_value()?;
        let virtual_peers = self
            .incomplete_substreams(ledger)
            .into_iter()
            .map(|substream| substream.map_or(u64::MAX, |substream| substream.virtual_peers));
        Some((if self.rounds == Some(*round) { virtual_peers.fold(0, |all, mask| all | mask) } else { 0 }, *round))
    }

    /// Whether to ask the publisher directly. Deeper peers wait longer, since an ancestor that asks the publisher mends
    /// it for them too.
    pub(super) fn needs_repair(&self, depth: u32, now: Time) -> bool {
        let (quiet, stagger) = (now.since(self.heard_at), Duration::from_millis(250) * depth.min(12));
        self.stuck_since.is_some_and(|since| now.since(since) >= REPAIR_AFTER)
            || (QUIET + stagger..2 * SILENT).contains(&quiet)
    }

    /// Whether the peer has all that there is, as far as a recent ledger shows, or has reported the run as silent.
    pub(super) fn is_whole(&self, now: Time) -> bool {
        let is_recent = self.last_sealed_at.is_some_and(|at| now.since(at) < 2 * HEARTBEAT);
        self.ledgers.is_empty() && (is_recent || self.is_reported_silent)
    }

    /// Whether it has been quiet for so long that the publisher has been asked.
    pub(super) fn is_quiet(&self, now: Time) -> bool {
        now.since(self.heard_at) >= QUIET
    }

    /// Ends the run with a gap, when it is known to have ended but its end has not come.
    pub(super) fn give_up(&mut self, arrivals: &mut ArrivalQueue) {
        arrivals.push(self.gap());
        arrivals.push(Arrival::Complete { run: self.id(), rounds: u64::MAX, substreams_from: 0 });
        self.has_ended = true;
    }

    pub(super) fn is_silent(&self, now: Time) -> bool {
        now.since(self.heard_at) >= 2 * SILENT
    }

    pub(super) fn report_silence(&mut self, arrivals: &mut ArrivalQueue, now: Time) {
        if now.since(self.heard_at) >= SILENT {
            self.say_silent(arrivals);
        }
    }

    fn say_silent(&mut self, arrivals: &mut ArrivalQueue) {
        if !std::mem::replace(&mut self.is_reported_silent, true) {
            let (publisher, run, last_heard) = (pseudonym(self.id()), self.id(), self.last_sealed_at);
            arrivals.push(Arrival::Notice(Notice::PublisherSilent { publisher, run, last_heard }));
        }
    }

    /// Restarts the run's timers, after a time in which it was not the overlay's fault that nothing came.
    pub(super) fn reset_timeouts(&mut self, now: Time) {
        self.note_progress(now);
        if !self.is_reported_silent {
            self.heard_at = now;
        }
    }

    /// Gives the last notices for a run of which nothing more will be accepted.
    pub(super) fn abandon(&mut self, is_revoked: bool, arrivals: &mut ArrivalQueue) {
        let (publisher, run) = (pseudonym(self.id()), self.id());
        if !self.ledgers.is_empty() {
            arrivals.push(self.gap());
        }
        arrivals.push(Arrival::Complete { run, rounds: u64::MAX, substreams_from: 0 });
        if is_revoked {
            arrivals.push(Arrival::Notice(Notice::PublisherRevoked { publisher, run }));
        } else {
            self.say_silent(arrivals);
        }
    }

    fn note_progress(&mut self, now: Time) {
        self.stuck_since = self.stuck_since.map(|_| now);
    }

    /// The substreams of a round that match this peer and lack events. `None` stands for one whose capsule has not
    /// come.
    fn incomplete_substreams(&self, ledger: &Ledger) -> Vec<Option<&Arc<Substream>>> {
        let short = |(number, count): &(u32, u32)| {
            let (substream, seen) =
                (self.substreams.get(number), self.seen.get(&(ledger.round, *number)).map_or(0, |(_, events)| *events));
            substream
                .is_none_or(|substream| substream.virtual_peers != 0 && seen < u64::from(*count))
                .then_some(substream)
        };
        ledger.counts.iter().filter_map(short).collect()
    }

    /// Passes the oldest waiting ledger on to the resend buffer, and completes its round.
    fn release(&mut self, out: &mut RunOutputs<'_>, now: Time) {
        let Some((round, (ledger, frame))) = self.ledgers.pop_first() else { return };
        self.bytes -= 2 * frame.len();
        let substreams = ledger.counts.iter().filter_map(|(number, _)| self.substreams.get(number).cloned()).collect();
        let events: u64 = ledger.counts.iter().map(|(_, count)| u64::from(*count)).sum();
        out.counters.events = out.counters.events.saturating_add(events);
        let body = BufferedContent::Ledger { frame, sealed_at: ledger.sealed_at };
        out.buffer.push(BufferedItem { run: self.id(), round, buffered_at: now, substreams, body });
        (self.has_ended, self.stuck_since) = (ledger.is_last, None);
        self.complete(round + 1, ledger.substreams_from, out.arrivals);
    }

    /// Records that this many rounds are done with, frees their state, and tells the reader.
    fn complete(&mut self, rounds: u64, substreams_from: u32, arrivals: &mut ArrivalQueue) {
        self.rounds = Some(rounds);
        let later = self.seen.split_off(&(rounds, 0));
        self.chunks_seen -=
            std::mem::replace(&mut self.seen, later).values().map(|(firsts, _)| firsts.len()).sum::<usize>();
        let later = self.ledgers.split_off(&rounds);
        self.bytes -=
            std::mem::replace(&mut self.ledgers, later).values().map(|(_, frame)| 2 * frame.len()).sum::<usize>();
        self.substreams_from = self.substreams_from.max(substreams_from);
        self.keep_substreams_from(self.substreams_from);
        arrivals.push(Arrival::Complete {
            run: self.id(),
            rounds: if self.has_ended { u64::MAX } else { rounds },
            substreams_from,
        });
    }

    fn keep_substreams_from(&mut self, first: u32) {
        let later = self.substreams.split_off(&first);
        self.bytes -= std::mem::replace(&mut self.substreams, later)
            .values()
            .map(|substream| 2 * substream.frame.len())
            .sum::<usize>();
    }

    pub(super) fn gap(&self) -> Arrival {
        Arrival::Notice(Notice::Gap { publisher: Some(pseudonym(self.id())), run: Some(self.id()), missing: None })
    }
}
