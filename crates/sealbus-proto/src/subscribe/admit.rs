//! Verifying and opening one batch. Nothing here changes the subscriber's position, which must not move before a batch
//! is known to be authentic.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use sealbus_crypto::batch::{Batch, BatchHeader, BatchKind, Chunk, Keep, LaneState, NO_PRIOR, RunLink, VerifiedBatch};
use sealbus_crypto::module::{Failure, LoadError};
use sealbus_crypto::stack::Unusable;
use sealbus_model::{Event, FilterRules, NodeId, ParsedEvent, Rate, TagPath, Time, View, ViewId};

use super::cipher_cache::CipherCache;
use super::partitions::ErasureId;
use super::rights::{KnownSigner, SubscriberRights, is_within};
use crate::wire::demand::Lane;
use crate::wire::notice::{Fault, Notice};
use crate::wire::position::{Absence, Position, RunHistory, RunLanes, RunPosition, RunState};
use crate::wire::snapshot::{AccessInterval, FormerKeys, RunEnd};

/// The reason why a batch is not admitted.
pub(super) enum Declined {
    /// The batch is a repeat, or has nothing for this subscriber.
    Irrelevant,
    /// The batch can be checked only with a newer snapshot, or with a module that is on its way.
    NeedsAuthority,
    Rejected(Fault),
}

impl From<Unusable> for Declined {
    fn from(unusable: Unusable) -> Self {
        match unusable.obstacle {
            LoadError::Awaited => Self::NeedsAuthority,
            LoadError::Banned => Self::Rejected(Fault::ModuleBanned),
            LoadError::Unapproved | LoadError::Unsupported => Self::Rejected(Fault::ModuleUnusable),
        }
    }
}

/// An authentic batch, opened, with its effect on its run's position.
pub(super) struct AdmittedBatch {
    pub(super) header: BatchHeader,
    pub(super) publisher: Arc<str>,
    pub(super) key_version: u32,
    pub(super) notices: Vec<Notice>,
    /// Notices about the publisher's other runs, which no other route could make needless.
    pub(super) run_notices: Vec<Notice>,
    /// What it means if the runs before this one are missing.
    pub(super) absence: Absence,
    pub(super) events: std::vec::IntoIter<Event>,
    /// The sequence numbers, in order, of the events that are outside their publisher's grant.
    pub(super) ungranted: Vec<u64>,
    /// The policy version of the narrowing that has cost the subscription some of this batch's events. `None` if it
    /// loses none that way.
    pub(super) lost_to_narrowing: Option<u64>,
    /// Whether another route could bring something that is missing, where the notices do not show that: the batch may
    /// lack ciphertext that the subscription could have opened, or its gap may be signed.
    pub(super) is_incomplete: Option<bool>,
    /// Whether it shows that the subscriber has had all that the run has sealed for it.
    pub(super) is_heard: bool,
    /// In a partitioned stream: the chunks that are left, of which the first has given its events to `events`, the
    /// run's lanes after them all, and the erasures that the batch has met.
    pub(super) chunks: VecDeque<OpenedChunk>,
    pub(super) lanes: Option<RunLanes>,
    pub(super) erasures: Vec<ErasureId>,
    /// The run's position before the first of `events`.
    pub(super) before: RunPosition,
    /// The run's position after the whole batch.
    pub(super) after: RunPosition,
}

/// The events of one partition's chunk that have yet to be delivered.
pub(super) struct OpenedChunk {
    pub(super) events: Vec<Event>,
    pub(super) ungranted: Vec<u64>,
    /// The first one's number in the view, and under the prefix that is granted.
    pub(super) number: u64,
    pub(super) seq: u64,
    /// The lane in which it is read, with the state of that before the first event.
    pub(super) lane: Lane,
    pub(super) state: LaneState,
    pub(super) path: TagPath,
}

/// The context in which one batch is checked: the subscriber's rights, position and ciphers.
pub(super) struct BatchChecker<'a> {
    pub(super) rights: &'a SubscriberRights,
    pub(super) position: &'a Position,
    pub(super) ciphers: &'a mut CipherCache,
    pub(super) rate: Option<Rate>,
    /// Whether the authority has answered since the batch arrived, so that no real policy is newer than the
    /// subscriber's.
    pub(super) is_current: bool,
    pub(super) arrived_at: Time,
    /// The relay in whose log the batch is.
    pub(super) origin: Option<NodeId>,
}

impl<'a> BatchChecker<'a> {
    /// Checks that a batch is new, authentic and within its publisher's rights, and opens the subscriber's chunk of it.
    pub(super) fn admit(&mut self, batch: &Batch) -> Result<AdmittedBatch, Declined> {
        let (header, rights) = (*batch.header(), self.rights);
        if header.stream != rights.stream.id {
            return Err(Declined::Rejected(Fault::Malformed));
        }
        let is_ahead = header.policy > rights.stream.policy;
        if is_ahead && self.is_current {
            return Err(Declined::Rejected(Fault::NotAuthentic));
        }
        let known = self.position.run(header.signer_id(), header.run);
        if self.position.is_past(&header, self.rate) {
            return Err(Declined::Irrelevant);
        }

        if header.partitioned.is_some() {
            return self.admit_partitioned(batch, known);
        }
        if batch.is_summary() && batch.chunks().next().is_none() {
            return self.admit_unproved(batch, known);
        }
        let policy_before = if let BatchKind::Switch { previous } = header.kind { previous } else { header.policy };
        let interval_before = rights.interval_at(policy_before, known.map(|run| run.interval));
        // At a switch the run can leave an interval that this subscriber cannot read.
        let reading =
            interval_before.filter(|interval| policy_before == header.policy || !rights.is_unreadable(interval));
        let interval = rights.interval_at(header.policy, reading).ok_or(Declined::Irrelevant)?;
        let claimed = batch.chunks().find(|chunk| chunk.header().view == interval.view);
        let unclaimed = if is_ahead { Declined::NeedsAuthority } else { Declined::Irrelevant };
        let key_version = claimed.ok_or(unclaimed)?.header().key_version;
        let (verified, signer, _) = self.authenticate(batch, (interval.view, Some(key_version)), known)?;
        let held = rights.key(interval.view, key_version);
        let chunk = verified.chunk(interval.view).ok_or(Declined::Irrelevant)?;
        let grants = self.grants(signer, &header, interval.view, |end| is_within(end, &header, chunk))?;

        let mut admitted = AdmittedBatch::new(header, signer.label.clone(), known, interval, chunk);
        if !self.position.is_placed() || (self.rate.is_some() && header.sealed_at < self.position.accept_from) {
            return Ok(admitted);
        }
        if known.is_none() {
            self.check_new_run(&mut admitted, signer);
        }
        self.check_continuity(&mut admitted, known, interval_before, &verified);
        if self.rate.zip(chunk.header().ticks).is_some_and(|(rate, ticks)| ticks.needed_at(rate) != Keep::All) {
            return Ok(admitted);
        }
        let began_policy = self.position.access.map_or(0, |access| access.began_policy);
        // A relay sends only the outline of what was stored under an old policy after a narrowing.
        let has_key = held.is_some_and(|held| held.key.is_some());
        if let Some(withdrawal) = rights.withdrawal_of(&interval).filter(|_| !has_key || chunk.ciphertext().is_none()) {
            let has_events = admitted.before.next_seq < admitted.after.next_seq;
            admitted.lost_to_narrowing =
                (has_events && withdrawal.is_loss(began_policy, &header)).then_some(withdrawal.policy);
            admitted.is_incomplete = (has_events && has_key).then_some(true);
            return Ok(admitted);
        }
        admitted.lost_to_narrowing =
            rights.shortfall_of(&interval, began_policy, &header).map(|withdrawal| withdrawal.policy);
        let events = self.open(&mut admitted, &verified, chunk)?;
        admitted.ungranted = ungranted(admitted.before.next_seq, &events, &grants);
        if !admitted.ungranted.is_empty() && self.may_learn_more(signer, &header) {
            return Err(Declined::NeedsAuthority);
        }
        admitted.events = events.into_iter();
        Ok(admitted)
    }

    /// Verifies a batch under the stack of a view's key, whose version a chunk may claim. Returns that version too.
    pub(super) fn authenticate<'b>(
        &mut self,
        batch: &'b Batch,
        (view, claimed): (ViewId, Option<u32>),
        known: Option<RunPosition>,
    ) -> Result<(VerifiedBatch<'b>, &'a KnownSigner, u32), Declined> {
        let (header, rights) = (batch.header(), self.rights);
        let is_ahead = header.policy > rights.stream.policy;
        let newest_key = rights.newest_key(view).ok_or(Declined::Rejected(Fault::NoKey))?;
        let key_version = claimed.unwrap_or_else(|| rights.key_at(view, header.policy).unwrap_or(newest_key).version);
        // Leaving a view always changes its key. So if the key is the same, the newer policy did not move this member,
        // and there is no need to wait for an authority that may be away. A broker must always know who else has moved.
        if is_ahead && (key_version != newest_key.version || rights.broker_access.is_some()) {
            return Err(Declined::NeedsAuthority);
        }
        let not_authentic =
            || if is_ahead { Declined::NeedsAuthority } else { Declined::Rejected(Fault::NotAuthentic) };
        let signer = rights.signers.get(&header.signer).ok_or_else(not_authentic)?;
        let held = rights.key(view, key_version);
        // A key counts only under its own policy versions, and a run's version never falls. Otherwise an attacker who
        // had broken an old stack's authenticator could name its key, and go on forging.
        if held.is_some_and(|key| !key.covers(header.policy)) || known.is_some_and(|run| header.policy < run.policy) {
            return Err(not_authentic());
        }
        if held.is_none() && newest_key.stack.is_pairwise() {
            return Err(Declined::Rejected(Fault::NoKey));
        }
        let pair_key = held.and_then(|key| self.ciphers.pair_key(header.signer, key));
        let authenticators = self.ciphers.authenticators(&held.unwrap_or(newest_key).stack)?;
        let mut keys = FormerKeys::valid_at(&signer.signer.former_keys, &signer.signer.keys, header.policy).peekable();
        if !self.is_current && keys.peek().is_some_and(|keys| !authenticators.can_check(keys)) {
            return Err(Declined::NeedsAuthority);
        }
        let mut outcomes = keys.map(|keys| batch.verify_as_reader(keys, pair_key.as_ref(), authenticators));
        let verified =
            outcomes.find(|outcome| !matches!(outcome, Err(Failure::NotAuthentic))).ok_or_else(not_authentic)?;
        Ok((verified.map_err(|_| Declined::Rejected(Fault::ModuleFailed))?, signer, key_version))
    }

    /// The grants under which a batch may have been published. It is declined if there are none.
    pub(super) fn grants<'s>(
        &self,
        signer: &'s KnownSigner,
        header: &BatchHeader,
        view: ViewId,
        is_within: impl Fn(&RunEnd) -> bool,
    ) -> Result<Vec<(&'s View, FilterRules)>, Declined> {
        match signer.grants_for((header, self.arrived_at), view, is_within) {
            grants if !grants.is_empty() => Ok(grants),
            _ if self.may_learn_more(signer, header) => Err(Declined::NeedsAuthority),
            _ => Err(Declined::Rejected(Fault::AfterRevocation)),
        }
    }

    /// Whether a later snapshot may show that the publisher had more of a right.
    pub(super) fn may_learn_more(&self, signer: &KnownSigner, header: &BatchHeader) -> bool {
        header.policy > self.rights.stream.policy || signer.awaits_cutoff(self.origin)
    }

    /// Takes a heartbeat that its relay could not fill in. The first since the run was heard excuses its silence so far,
    /// and nothing else changes.
    pub(super) fn admit_unproved(
        &mut self,
        batch: &Batch,
        known: Option<RunPosition>,
    ) -> Result<AdmittedBatch, Declined> {
        let header = *batch.header();
        let run = known.filter(|run| run.excused_at.is_none()).ok_or(Declined::Irrelevant)?;
        let view = self.rights.interval_at(header.policy, Some(run.interval)).ok_or(Declined::Irrelevant)?.view;
        let (_, signer, _) = self.authenticate(batch, (view, None), known)?;
        let excused = RunPosition { excused_at: Some(self.arrived_at), ..run };
        Ok(AdmittedBatch { is_heard: false, ..AdmittedBatch::between(header, signer.label.clone(), excused, excused) })
    }

    /// Checks the first batch that is seen of a run against the publisher's other runs.
    pub(super) fn check_new_run(&self, admitted: &mut AdmittedBatch, signer: &KnownSigner) {
        let (header, position, publisher) = (admitted.header, self.position, admitted.publisher.clone());
        if position.is_backdated(&header) {
            admitted.notices.push(Notice::Backdated { publisher: publisher.clone(), run: header.run });
        }
        let Some(RunLink { serial, previous, .. }) = header.link else { return };
        let history = position.history(header.signer_id());
        let history = history.as_deref();
        // Two runs with one number show that the publisher lost count, so others may be hidden behind them.
        let is_later = |history: &RunHistory| {
            history.evicted.is_some_and(|(highest, latest)| serial <= highest && header.began_at > latest)
        };
        let is_second = history.is_some_and(|history| !history.is_unseen(serial) && is_later(history))
            || position.has_other_run(header.signer_id(), serial, header.run);
        admitted.run_notices.extend(is_second.then(|| Notice::Gap {
            publisher: Some(publisher.clone()),
            run: None,
            missing: None,
        }));
        let Some(previous) = previous else { return };
        let first_policy = position.access.map_or(0, |access| access.first_policy);
        let is_owed = history
            .is_some_and(|history| history.follows_read_run(serial) && signer.reaches(previous.policy))
            || (previous.at >= position.runs_owed_since(header.signer_id())
                && self.rights.is_owed(signer, previous.policy, first_policy, previous.at));
        if is_owed {
            admitted.absence = Absence::Owed { found_at: self.arrived_at, run: Some(previous.run) };
        }
        if is_owed && position.has_other_run(header.signer_id(), previous.serial, previous.run) {
            admitted.run_notices.push(Notice::Gap { publisher: Some(publisher), run: None, missing: None });
        }
    }

    /// Adds a notice if events are missing before this batch, or were rewritten. `interval` is the one in which the run
    /// was being read until now.
    fn check_continuity(
        &self,
        admitted: &mut AdmittedBatch,
        known: Option<RunPosition>,
        interval: Option<AccessInterval>,
        batch: &VerifiedBatch<'_>,
    ) {
        let Some((interval, chunk)) =
            interval.and_then(|interval| Some((interval, batch.chunk(interval.view)?.header())))
        else {
            // With neither an interval nor a position, the grant begins at this switch. That is a loss only if the run
            // had events after the grant was made.
            let (kind, signer) = (admitted.header.kind, admitted.header.signer_id());
            let last_events_at =
                batch.chunk(admitted.after.interval.view).map_or(Time::MIN, |mark| mark.header().prior_at);
            let was_stale =
                matches!(kind, BatchKind::Switch { previous } if self.rights.is_stale(previous, last_events_at));
            if interval.is_some()
                || known.is_some()
                || (was_stale && last_events_at >= self.position.owed_since(signer))
            {
                admitted.gap(None);
            }
            return;
        };
        let since = self.position.owed_since(admitted.header.signer_id());
        match known {
            Some(run) if !run.interval.is(&interval) => admitted.gap(None),
            Some(run) if chunk.first > run.next_seq && run.wants_none_before(chunk.ticks, self.rate) => {}
            Some(run) if chunk.first > run.next_seq => admitted.gap(self.countable(run.next_seq..chunk.first)),
            Some(run) if run.link != chunk.prior => {
                admitted
                    .notices
                    .push(Notice::Rewritten { publisher: admitted.publisher.clone(), run: admitted.header.run });
            }
            Some(_) => {}
            // The first batch that is seen must show that nothing after the start was skipped. Where every run is owed
            // whole, no clock can excuse it.
            None if chunk.first > 0 && self.is_owed_whole(&admitted.header, interval) => {
                admitted.gap(self.countable(0..chunk.first))
            }
            None if chunk.prior_at < since => {}
            None if interval.covers(admitted.header.began_policy) && admitted.header.began_at >= since => {
                admitted.gap(self.countable(0..chunk.first));
            }
            None => admitted.gap(None),
        }
    }

    /// Whether the run began after one that was read from its beginning, and in this interval.
    pub(super) fn is_owed_whole(&self, header: &BatchHeader, interval: AccessInterval) -> bool {
        let is_later = |history: &RunHistory| history.followed_from.is_some() && header.serial() > history.highest;
        interval.covers(header.began_policy)
            && self.position.history(header.signer_id()).as_deref().is_some_and(is_later)
    }

    /// The range to put in a gap notice. `None` at a lower rate, where it is not known how many of the missing events
    /// were wanted.
    fn countable(&self, missing: Range<u64>) -> Option<Range<u64>> {
        (self.rate.is_none() || missing.is_empty()).then_some(missing)
    }

    /// Decrypts the chunk's events that are still to be delivered. If there are some but they cannot be had, it adds a
    /// notice.
    fn open(
        &mut self,
        admitted: &mut AdmittedBatch,
        batch: &VerifiedBatch<'_>,
        chunk: &Chunk,
    ) -> Result<Vec<Event>, Declined> {
        let wanted = admitted.before.next_seq..admitted.after.next_seq;
        if wanted.is_empty() || chunk.ciphertext().is_none() {
            admitted.gap(Some(wanted));
            return Ok(Vec::new());
        }
        if let Some(is_counted) = chunk.is_counted_gap() {
            admitted.is_incomplete = Some(admitted.has_gap());
            admitted.gap(self.countable(wanted).filter(|_| is_counted));
            return Ok(Vec::new());
        }
        match self.decrypt(batch, chunk) {
            Ok(mut events) => {
                events.drain(..(wanted.start - chunk.header().first) as usize);
                Ok(events)
            }
            Err(Declined::Rejected(fault)) => {
                let (publisher, run) = (admitted.publisher.clone(), admitted.header.run);
                admitted.notices.push(Notice::CannotOpen { publisher, run, events: wanted, fault });
                Ok(Vec::new())
            }
            Err(declined) => Err(declined),
        }
    }

    fn decrypt(&mut self, batch: &VerifiedBatch<'_>, chunk: &Chunk) -> Result<Vec<Event>, Declined> {
        let BatchHeader { signer, run, .. } = *batch.header();
        let held =
            self.rights.key(chunk.header().view, chunk.header().key_version).ok_or(Declined::Rejected(Fault::NoKey))?;
        let key = held.key.as_ref().ok_or(Declined::Rejected(Fault::NoKey))?;
        batch.open(held.view, self.ciphers.cipher(signer, run, held, key)?).map_err(|failure| match failure {
            Failure::NotAuthentic => Declined::Rejected(Fault::Undecryptable),
            Failure::Module => Declined::Rejected(Fault::ModuleFailed),
        })
    }
}

impl AdmittedBatch {
    fn new(
        header: BatchHeader,
        publisher: Arc<str>,
        known: Option<RunPosition>,
        interval: AccessInterval,
        chunk: &Chunk,
    ) -> Self {
        // A durable subscriber may have stopped in the middle of this chunk.
        let delivered = known.filter(|run| run.interval.is(&interval)).map_or(0, |run| run.next_seq);
        let before = RunPosition {
            interval,
            next_seq: chunk.header().first.max(delivered),
            next_batch: header.number,
            policy: header.policy,
            link: chunk.header().prior,
            tick: chunk.header().ticks.map(|ticks| ticks.prior),
            sealed_at: known.map_or(header.sealed_at, |run| run.sealed_at.max(header.sealed_at)),
            heard_at: None,
            excused_at: None,
            serial: header.serial(),
            has_finished: known.is_some_and(|run| run.has_finished),
            state: RunState::Open,
        };
        let after = RunPosition {
            next_seq: chunk.header().end().max(delivered),
            next_batch: header.number.saturating_add(1),
            link: chunk.link(),
            tick: chunk.header().ticks.map(|ticks| ticks.own),
            state: if header.kind == BatchKind::End { RunState::Ended } else { RunState::Open },
            ..before
        };
        Self { key_version: chunk.header().key_version, ..Self::between(header, publisher, before, after) }
    }

    /// Begins the admission of a partitioned batch. The run stays at its number, since another copy may have more of it.
    pub(super) fn of_lanes(
        header: BatchHeader,
        publisher: Arc<str>,
        known: Option<RunPosition>,
        interval: AccessInterval,
    ) -> Self {
        let before = RunPosition {
            interval,
            next_seq: known.filter(|run| run.interval.view == interval.view).map_or(0, |run| run.next_seq),
            next_batch: header.number,
            policy: header.policy,
            link: NO_PRIOR,
            tick: None,
            sealed_at: known.map_or(header.sealed_at, |run| run.sealed_at.max(header.sealed_at)),
            heard_at: known.map(|run| run.heard_at()),
            excused_at: known.and_then(|run| run.excused_at),
            serial: header.serial(),
            has_finished: known.is_some_and(|run| run.has_finished),
            state: known.map(|run| run.state).filter(|state| *state == RunState::Silent).unwrap_or(RunState::Open),
        };
        let after =
            if header.kind == BatchKind::End { RunPosition { state: RunState::Ended, ..before } } else { before };
        Self { is_heard: false, ..Self::between(header, publisher, before, after) }
    }

    fn between(header: BatchHeader, publisher: Arc<str>, before: RunPosition, after: RunPosition) -> Self {
        Self {
            header,
            publisher,
            key_version: 0,
            notices: Vec::new(),
            run_notices: Vec::new(),
            absence: Absence::Excused,
            events: Vec::new().into_iter(),
            ungranted: Vec::new(),
            lost_to_narrowing: None,
            is_incomplete: None,
            is_heard: true,
            chunks: VecDeque::new(),
            lanes: None,
            erasures: Vec::new(),
            before,
            after,
        }
    }

    /// Makes the first of `chunks` the one whose events are handed out.
    pub(super) fn begin_chunk(&mut self) {
        if let Some(chunk) = self.chunks.front_mut() {
            (self.events, self.ungranted) =
                (std::mem::take(&mut chunk.events).into_iter(), std::mem::take(&mut chunk.ungranted));
            self.before.next_seq = chunk.number;
        }
    }

    /// The run's lanes before the next event.
    pub(super) fn lanes_so_far(&self) -> Option<RunLanes> {
        let mut place = self.lanes.clone()?;
        for OpenedChunk { number, lane, state, .. } in self.chunks.iter().rev() {
            let at = place.index_of(lane).ok()?;
            let next = state.next + self.before.next_seq.saturating_sub(*number);
            (place.lanes[at].next, place.lanes[at].link) = (next, state.prior);
        }
        Some(place)
    }

    /// Whether something is missing that another route could bring.
    pub(super) fn has_gap(&self) -> bool {
        self.is_incomplete.unwrap_or_else(|| self.notices.iter().any(|notice| matches!(notice, Notice::Gap { .. })))
    }

    /// Adds a gap notice, joined to the last one if they touch. `None` is a gap of unknown size, and an empty range is
    /// no gap.
    pub(super) fn gap(&mut self, missing: Option<Range<u64>>) {
        match (self.notices.last_mut(), &missing) {
            (_, Some(range)) if range.is_empty() => {}
            (Some(Notice::Gap { missing: Some(earlier), .. }), Some(range)) if earlier.end == range.start => {
                earlier.end = range.end;
            }
            _ => self.notices.push(Notice::Gap {
                publisher: Some(self.publisher.clone()),
                run: Some(self.header.run),
                missing,
            }),
        }
    }
}

/// The numbers of those events, counted from `first`, that none of their publisher's grants covers.
pub(super) fn ungranted(first: u64, events: &[Event], grants: &[(&View, FilterRules)]) -> Vec<u64> {
    let is_granted = |event: &Event| {
        let parsed = ParsedEvent::new(event);
        grants.iter().any(|(grant, rules)| grant.admitted_under(*rules, &parsed))
    };
    match grants.iter().any(|(grant, _)| grant.is_full()) {
        true => Vec::new(),
        false => (first..).zip(events).filter(|(_, event)| !is_granted(event)).map(|(number, _)| number).collect(),
    }
}
