//! Verifying and opening one batch. Nothing here changes the subscriber's position, which must not move before a batch
//! is known to be authentic.

use std::ops::Range;
use std::sync::Arc;

use sealbus_crypto::batch::{Batch, BatchHeader, BatchKind, Chunk, Keep, RunLink, VerifiedBatch};
use sealbus_crypto::module::{Failure, LoadError};
use sealbus_crypto::stack::Unusable;
use sealbus_model::{Event, FilterRules, NodeId, ParsedEvent, Rate, Time, View};

use super::cipher_cache::CipherCache;
use super::rights::SubscriberRights;
use crate::wire::notice::{Fault, Notice};
use crate::wire::position::{Absence, Position, RunHistory, RunPosition, RunState};
use crate::wire::snapshot::{AccessInterval, FormerKeys};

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
    is_incomplete: Option<bool>,
    /// The run's position before the first of `events`.
    pub(super) before: RunPosition,
    /// The run's position after the whole batch.
    pub(super) after: RunPosition,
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

impl BatchChecker<'_> {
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
        let unless_ahead = |declined| if is_ahead { Declined::NeedsAuthority } else { declined };
        let known = self.position.run(header.signer_id(), header.run);
        if self.position.is_past(&header, self.rate) {
            return Err(Declined::Irrelevant);
        }

        let policy_before = if let BatchKind::Switch { previous } = header.kind { previous } else { header.policy };
        let interval_before = rights.interval_at(policy_before, known.map(|run| run.interval));
        // At a switch the run can leave an interval that this subscriber cannot read.
        let reading =
            interval_before.filter(|interval| policy_before == header.policy || !rights.is_unreadable(interval));
        let interval = rights.interval_at(header.policy, reading).ok_or(Declined::Irrelevant)?;
        let claimed = batch.chunks().find(|chunk| chunk.header().view == interval.view);
        let key_version = claimed.ok_or(unless_ahead(Declined::Irrelevant))?.header().key_version;
        let newest_key = rights.newest_key(interval.view).ok_or(Declined::Rejected(Fault::NoKey))?;
        // Leaving a view always changes its key. So if the key is the same, the newer policy did not move this member,
        // and there is no need to wait for an authority that may be away. A broker must always know who else has moved.
        if is_ahead && (key_version != newest_key.version || rights.broker_access.is_some()) {
            return Err(Declined::NeedsAuthority);
        }

        let not_authentic = || unless_ahead(Declined::Rejected(Fault::NotAuthentic));
        let signer = rights.signers.get(&header.signer).ok_or_else(not_authentic)?;
        let held = rights.key(interval.view, key_version);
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
        let verified = verified.map_err(|_| Declined::Rejected(Fault::ModuleFailed))?;
        let chunk = verified.chunk(interval.view).ok_or(Declined::Irrelevant)?;
        let grants = signer.grants_for(&header, chunk, self.arrived_at);
        let may_learn_more = is_ahead || signer.awaits_cutoff(self.origin);
        if grants.is_empty() {
            return Err(if may_learn_more {
                Declined::NeedsAuthority
            } else {
                Declined::Rejected(Fault::AfterRevocation)
            });
        }

        let mut admitted = AdmittedBatch::new(header, signer.label.clone(), known, interval, chunk);
        if !self.position.is_placed() || (self.rate.is_some() && header.sealed_at < self.position.accept_from) {
            return Ok(admitted);
        }
        if known.is_none() {
            self.check_new_run(&mut admitted);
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
        if !grants.iter().any(|(grant, _)| grant.is_full()) {
            let numbered = (admitted.before.next_seq..).zip(&events);
            admitted.ungranted =
                numbered.filter(|(_, event)| !is_granted(event, &grants)).map(|(seq, _)| seq).collect();
            if may_learn_more && !admitted.ungranted.is_empty() {
                return Err(Declined::NeedsAuthority);
            }
        }
        admitted.events = events.into_iter();
        Ok(admitted)
    }

    /// Checks the first batch that is seen of a run against the publisher's other runs.
    fn check_new_run(&self, admitted: &mut AdmittedBatch) {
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
        let is_owed = history.is_some_and(|history| history.follows_read_run(serial))
            || (previous.at >= position.runs_owed_since(header.signer_id())
                && self.rights.is_owed(previous.policy, first_policy, previous.at));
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
    fn is_owed_whole(&self, header: &BatchHeader, interval: AccessInterval) -> bool {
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
        Self {
            header,
            publisher,
            key_version: chunk.header().key_version,
            notices: Vec::new(),
            run_notices: Vec::new(),
            absence: Absence::Excused,
            events: Vec::new().into_iter(),
            ungranted: Vec::new(),
            lost_to_narrowing: None,
            is_incomplete: None,
            before,
            after,
        }
    }

    /// Whether something is missing that another route could bring.
    pub(super) fn has_gap(&self) -> bool {
        self.is_incomplete.unwrap_or_else(|| self.notices.iter().any(|notice| matches!(notice, Notice::Gap { .. })))
    }

    /// Adds a gap notice, joined to the last one if they touch. `None` is a gap of unknown size, and an empty range is
    /// no gap.
    fn gap(&mut self, missing: Option<Range<u64>>) {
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

fn is_granted(event: &Event, grants: &[(&View, FilterRules)]) -> bool {
    let parsed = ParsedEvent::new(event);
    grants.iter().any(|(grant, rules)| grant.admitted_under(*rules, &parsed))
}
