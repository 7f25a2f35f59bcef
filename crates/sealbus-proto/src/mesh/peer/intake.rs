//! Checking capsules, batches and ledgers, and keeping the runs that they belong to. The cheap checks come first, and
//! a pairing last.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use sealbus_crypto::Stack;
use sealbus_crypto::batch::{Batch, BatchKind};
use sealbus_crypto::stack::{Authenticators, Modules};
use sealbus_model::{RunId, Time};

use super::arrivals::{Arrival, ArrivalQueue};
use super::keyring::PeerKeys;
use super::run::{FollowedRun, RunOutputs};
use crate::mesh::base::PeerCore;
use crate::mesh::downstream::MAX_ACKED_RUNS;
use crate::mesh::labelling::context;
use crate::mesh::limits::{MAX_RUNS, MAX_SUBSTREAMS};
use crate::mesh::membership::Membership;
use crate::mesh::pseudonym::{pseudonym, run_of};
use crate::mesh::rate_limit::RateLimiter;
use crate::mesh::resend::{BufferedContent, BufferedItem};
use crate::mesh::substream::Substream;
use crate::subscribe::Notice;
use crate::wire::mesh::{Announcement, GRACE, KeyTerm, Ledger, Rejection, Signed, Ticket};
use crate::wire::snapshot::ListedRun;

const MAX_CAPSULE_BYTES: usize = 32 << 10;
/// The most bytes of capsules and ledgers that are kept, for all runs together.
const MAX_KEPT_BYTES: usize = 256 << 20;
/// The most ended runs that are remembered so that they cannot be replayed.
const MAX_ENDED: usize = 1 << 16;
/// How long after a listed run has ended it must have been heard of.
const OVERDUE: Duration = Duration::from_secs(10);

/// The receiving side of a peer: the runs that it follows, and its queue for the reader.
pub(super) struct Intake {
    pub(super) started_at: Time,
    pub(super) runs: BTreeMap<RunId, FollowedRun>,
    pub(super) arrivals: ArrivalQueue,
    ended: BTreeMap<RunId, EndedRun>,
    /// The ended runs whose acknowledgement parents may still be waiting for, by when they ended.
    lately_ended: BTreeSet<(Time, RunId)>,
    /// Listed runs that have been heard of or reported.
    accounted: BTreeSet<RunId>,
    /// Whether some listed run has been neither heard of nor reported.
    pub(super) has_unheard: bool,
    authenticators: Authenticators,
    /// The limit on notices about runs that there is no room for.
    refusals: RateLimiter,
}

/// The record of a run that is over, kept until its last ticket expires.
struct EndedRun {
    rounds: u64,
    expires_at: Time,
}

impl Intake {
    pub(super) fn new(started_at: Time) -> Self {
        let authenticators = Modules::default().authenticators(&Stack::default()).expect("it is built in");
        let (runs, arrivals, ended, lately_ended, accounted) = Default::default();
        Self {
            started_at,
            runs,
            arrivals,
            ended,
            lately_ended,
            accounted,
            has_unheard: false,
            authenticators,
            refusals: RateLimiter::new(1, 1),
        }
    }

    pub(super) fn knows(&self, run: RunId) -> bool {
        self.runs.contains_key(&run) || self.ended.contains_key(&run)
    }

    /// How many rounds this peer has whole, of each run that matters to its parents.
    pub(super) fn complete_rounds(&self) -> impl Iterator<Item = (RunId, u64)> {
        let live = self.runs.iter().filter_map(|(id, run)| Some((*id, run.rounds?)));
        let ended = self.lately_ended.iter().rev().filter_map(|(_, id)| Some((*id, self.ended.get(id)?.rounds)));
        live.chain(ended).take(MAX_ACKED_RUNS)
    }

    /// Verifies a capsule, finds the virtual peers that it matches, and adds its substream to its run.
    pub(super) fn capsule(
        &mut self,
        signed: &Signed<Announcement>,
        frame: Bytes,
        keyring: &mut PeerKeys,
        base: &mut PeerCore,
        now: Time,
    ) -> Result<(), Rejection> {
        let announcement = signed.unverified().filter(|_| frame.len() <= MAX_CAPSULE_BYTES).ok_or(Rejection::Forged)?;
        let has_room = self.runs.values().map(|run| run.bytes).sum::<usize>() < MAX_KEPT_BYTES;
        let Some(run) = self
            .admit(&announcement.ticket, &base.member, now)?
            .filter(|run| run.needs_substream(announcement.substream))
        else {
            return Ok(());
        };
        let ticket = run.verified.1.clone();
        signed.is_by(&ticket.what.key).then_some(()).ok_or(Rejection::Forged)?;
        let has_begun = base.member.facts.span(ticket.epoch).is_some_and(|span| span.start <= now + GRACE);
        (has_begun && has_room && run.has_room()).then_some(()).ok_or(Rejection::Ended)?;
        (announcement.policy <= base.member.policy).then_some(()).ok_or(Rejection::Early)?;
        let term = KeyTerm { epoch: ticket.epoch, view: announcement.view, key_version: announcement.key_version };
        let term_keys = keyring.term_keys(term, &mut base.member)?;
        run.quota.take(1, now).then_some(()).ok_or(Rejection::Ended)?;

        let (context, schema) = (context(&announcement.ticket), &base.member.labelling.schema);
        let keys = keyring.credentials.iter().zip(keyring.virtual_peer_keys(term.epoch).unwrap_or_default());
        let keys = keys.map(|(credential, keys)| schema.tag_of(credential).zip(keys.route.as_ref()));
        // A root credential is a subscription's only one, and needs no test.
        let virtual_peers = keys.collect::<Option<Vec<_>>>().map_or(1, |keys| {
            let matches = announcement.tags.test(&context, keys);
            base.counters.rejected += u64::from(matches.is_none());
            base.counters.pairings += matches.as_ref().map_or(0, Vec::len) as u64;
            matches.iter().flatten().rev().fold(0, |mask, matches| mask << 1 | u64::from(*matches))
        });
        let substream = Substream {
            announcement,
            ticket,
            context,
            frame,
            virtual_peers,
            term_keys,
            is_buffered: false.into(),
            is_queued: false.into(),
        };
        run.add_substream(substream, &mut base.counters, now);
        Ok(())
    }

    /// Verifies a batch that has new chunks for this peer, and passes it to the resend buffer and the reader.
    pub(super) fn batch(&mut self, encoded: Bytes, base: &mut PeerCore, now: Time) -> Result<(), Rejection> {
        let batch = Batch::decode(encoded).map_err(|_| Rejection::Forged)?;
        let header = *batch.header();
        (header.stream == base.member.introduction.stream && header.kind == BatchKind::Events)
            .then_some(())
            .ok_or(Rejection::Forged)?;
        let Some(run) = self.runs.get_mut(&header.run).filter(|run| !run.has_ended) else { return Ok(()) };
        let mut fresh = Vec::new();
        for chunk in batch.chunks().filter(|chunk| chunk.ciphertext().is_some()).map(|chunk| *chunk.header()) {
            let counter = match run.substream(chunk.view.0).filter(|substream| now < substream.ticket.expires_at) {
                None => continue,
                Some(substream) if substream.virtual_peers == 0 => &mut base.counters.false_positives,
                Some(_) if run.has_seen(header.number, &chunk) => &mut base.counters.duplicates,
                Some(substream) => {
                    fresh.push((substream.clone(), chunk));
                    continue;
                }
            };
            *counter = counter.saturating_add(chunk.count.into());
        }
        if fresh.is_empty() {
            return Ok(());
        }
        run.has_room_for_chunks(header.number).then_some(()).ok_or(Rejection::Ended)?;
        let batch = batch
            .into_verified(&run.ticket.what.key.for_batches(), &self.authenticators)
            .map_err(|_| Rejection::Forged)?;
        fresh.sort_by_key(|(substream, _)| substream.number());
        for (_, chunk) in &fresh {
            run.note_chunk(header.number, chunk, now);
            base.counters.received = base.counters.received.saturating_add(chunk.count.into());
        }
        let substreams: Vec<_> = fresh.into_iter().map(|(substream, _)| substream).collect();
        let own: Vec<_> = substreams.iter().filter(|substream| substream.term_keys.is_some()).cloned().collect();
        let body = BufferedContent::Batch(batch.batch().clone());
        base.downstream.buffer.push(BufferedItem {
            run: header.run,
            round: header.number,
            buffered_at: now,
            substreams,
            body,
        });
        if !own.is_empty() {
            self.arrivals.push(Arrival::Batch(batch, own));
        }
        Ok(())
    }

    /// Verifies a ledger, and adds it to its run. Returns the run and the round that the sender thus claims to have
    /// sent, unless that run is over.
    pub(super) fn ledger(
        &mut self,
        signed: &Signed<Ledger>,
        frame: Bytes,
        member: &Membership,
        now: Time,
    ) -> Result<Option<(RunId, u64)>, Rejection> {
        let ledger = signed.unverified().ok_or(Rejection::Forged)?;
        let Some(id) = self.admit(&ledger.ticket, member, now)?.map(|run| run.id()) else { return Ok(None) };
        let has_room = self.runs.values().map(|run| run.bytes).sum::<usize>() < MAX_KEPT_BYTES;
        let (round, Some(run)) = (ledger.round, self.runs.get_mut(&id)) else { return Ok(None) };
        if run.needs_ledger(round) && (has_room || run.rounds == Some(round)) {
            let is_sound =
                ledger.counts.len() <= MAX_SUBSTREAMS && ledger.counts.is_sorted_by(|one, next| one.0 < next.0);
            (is_sound && signed.is_by(&run.ticket.what.key)).then_some(()).ok_or(Rejection::Forged)?;
            run.add_ledger(ledger, frame, self.started_at, &mut self.arrivals, now);
        }
        Ok(Some((id, round)))
    }

    /// Passes on each run's whole rounds, and retires the runs that are over. Returns false if some run waits for a
    /// later policy.
    pub(super) fn advance(&mut self, base: &mut PeerCore, now: Time) -> bool {
        let mut out = RunOutputs {
            buffer: &mut base.downstream.buffer,
            arrivals: &mut self.arrivals,
            counters: &mut base.counters,
        };
        let mut is_up_to_date = true;
        for run in self.runs.values_mut() {
            is_up_to_date &= run.advance(base.member.policy, &mut out, now);
            if !run.has_ended {
                run.report_silence(out.arrivals, now);
            }
        }
        self.retire(now, |run| (run.has_ended || run.ticket.expires_at <= now).then_some(false));
        while self.lately_ended.first().is_some_and(|(at, _)| now.distance(*at) > GRACE) {
            self.lately_ended.pop_first();
        }
        is_up_to_date
    }

    pub(super) fn drop_denied(&mut self, member: &Membership, now: Time) {
        self.retire(now, |run| member.facts.denies(&run.ticket).then_some(true));
    }

    /// Reports the runs that the authority lists as having ended since `ready_at`, but whose ends never came.
    /// Returns whether a listed run that may be live is unknown here.
    pub(super) fn account_for(&mut self, listed: &[ListedRun], ready_at: Time, now: Time) -> bool {
        let (accounted, mut has_unknown_runs) = (std::mem::take(&mut self.accounted), false);
        self.has_unheard = false;
        for ListedRun { run, ended_at, end_sealed_at, .. } in listed.iter().cloned() {
            let (publisher, is_overdue) = (pseudonym(run), end_sealed_at.is_some_and(|at| now.since(at) >= OVERDUE));
            if let Some(short) =
                self.runs.get_mut(&run).filter(|known| is_overdue && known.is_quiet(now) && !known.has_ended)
            {
                short.give_up(&mut self.arrivals);
            }
            let notice = match (end_sealed_at.or(ended_at), end_sealed_at) {
                _ if self.knows(run) || accounted.contains(&run) => None,
                (Some(at), _) if at < ready_at => None,
                (Some(at), Some(_)) if now.since(at) >= OVERDUE => {
                    Some(Notice::Gap { publisher: Some(publisher), run: Some(run), missing: None })
                }
                (Some(at), None) if now.since(at) >= OVERDUE => {
                    Some(Notice::PublisherSilent { publisher, run, last_heard: None })
                }
                _ => {
                    (has_unknown_runs, self.has_unheard) = (has_unknown_runs || ended_at.is_none(), true);
                    continue;
                }
            };
            notice.into_iter().for_each(|notice| self.arrivals.push(Arrival::Notice(notice)));
            self.accounted.insert(run);
        }
        self.ended.retain(|_, ended| now < ended.expires_at);
        has_unknown_runs
    }

    /// Removes the runs that are over. `reason` returns `None` for a run that goes on, and otherwise whether it was
    /// revoked.
    fn retire(&mut self, now: Time, reason: impl Fn(&FollowedRun) -> Option<bool>) {
        for (id, mut run) in self.runs.extract_if(.., |_, run| reason(run).is_some()) {
            let is_revoked = reason(&run) == Some(true);
            if !run.has_ended {
                run.abandon(is_revoked, &mut self.arrivals);
            }
            // A run whose tickets ran out may come back with new ones, and what it sent meanwhile is then a gap.
            if (run.has_ended || is_revoked) && self.ended.len() < MAX_ENDED {
                self.ended.insert(id, EndedRun { rounds: run.rounds.unwrap_or(0), expires_at: run.ticket.expires_at });
                self.lately_ended.insert((now, id));
            }
            self.accounted.extend((self.accounted.len() < MAX_ENDED).then_some(id));
        }
    }

    /// Evicts a silent run, or fails if there is none. An evicted run stays out, or it could be replayed.
    fn make_room(&mut self, now: Time) -> Result<(), Rejection> {
        let Some((id, mut silent)) = self.runs.extract_if(.., |_, run| run.is_silent(now)).next() else {
            if self.refusals.take(1, now) {
                self.arrivals.push(Arrival::Notice(Notice::Gap { publisher: None, run: None, missing: None }));
            }
            return Err(Rejection::Ended);
        };
        self.arrivals.push(silent.gap());
        silent.abandon(false, &mut self.arrivals);
        self.ended.insert(id, EndedRun { rounds: 0, expires_at: silent.ticket.expires_at });
        Ok(())
    }

    /// Verifies a ticket, and returns its run, with the ticket as its `verified`. `None` if that run is over.
    fn admit(
        &mut self,
        signed: &Signed<Ticket>,
        member: &Membership,
        now: Time,
    ) -> Result<Option<&mut FollowedRun>, Rejection> {
        let id = run_of(signed.unverified().ok_or(Rejection::Forged)?.holder.id);
        if self.ended.contains_key(&id) || self.runs.get(&id).is_some_and(|run| run.has_ended) {
            return Ok(None);
        }
        if self.runs.get(&id).is_none_or(|run| run.verified.0 != *signed || run.verified.1.expires_at <= now) {
            let ticket = member.verify(signed, now)?;
            // Runs whose publishers were killed must not keep new ones out.
            if self.runs.len() >= MAX_RUNS && !self.runs.contains_key(&id) {
                self.make_room(now)?;
            }
            (self.ended.len() < MAX_ENDED).then_some(()).ok_or(Rejection::Ended)?;
            let run = self.runs.entry(id).or_insert_with(|| FollowedRun::new(signed.clone(), ticket.clone(), now));
            (run.ticket.what.key == ticket.what.key).then_some(()).ok_or(Rejection::Ended)?;
            if ticket.expires_at > run.ticket.expires_at {
                run.ticket = ticket.clone();
            }
            run.verified = (signed.clone(), ticket);
        }
        Ok(self.runs.get_mut(&id))
    }
}
