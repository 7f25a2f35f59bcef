//! What a subscriber's snapshot lets it read, arranged for looking up.

use std::collections::BTreeMap;
use std::sync::Arc;

use sealbus_crypto::batch::{BatchHeader, BatchKind, Chunk};
use sealbus_model::{Domain, FilterRules, NodeId, RunId, StreamId, Time, View, ViewId};

use super::Keyring;
use super::partitions::Partitions;
use crate::relay::CUTOFF_GRACE;
use crate::wire::position::InitialAccess;
use crate::wire::snapshot::{
    AccessInterval, Checks, Cutoff, FormerRight, HeldKey, KnownPublisher, ListedRun, RunEnd, Snapshot, StreamInfo,
    Validity, Withdrawal, WithdrawnInterval,
};

/// A subscriber's rights and keys on one stream, from its latest snapshot.
pub(super) struct SubscriberRights {
    pub(super) stream: StreamInfo,
    pub(super) validity: Validity,
    /// When the stream's own authority last vouched for these rights.
    pub(super) issued_at: Time,
    /// When the member's own authority issued the snapshot.
    pub(super) snapshot_at: Time,
    pub(super) granted_since: u64,
    granted_at: Option<Time>,
    pub(super) signers: BTreeMap<NodeId, KnownSigner>,
    pub(super) runs: Vec<ListedRun>,
    /// The access of the subscriber for whom a broker is reading the full view. `None` outside a broker.
    pub(super) broker_access: Option<InitialAccess>,
    intervals: Vec<AccessInterval>,
    withdrawn: Vec<WithdrawnInterval>,
    /// The withdrawn intervals whose keys this subscription had, and keeps in memory until their crossing ends.
    crossing: Vec<AccessInterval>,
    keys: BTreeMap<(ViewId, u32), HeldKey>,
    pub(super) keyring: Keyring,
    pub(super) partitions: Partitions,
}

/// A publisher in the subscriber's snapshot, with the name that deliveries give it.
pub(super) struct KnownSigner {
    pub(super) label: Arc<str>,
    pub(super) signer: KnownPublisher,
    /// Whether the stream is on a carrier with no log. Nobody can say there how far a run had come, so a cutoff holds
    /// only its time.
    has_no_cutoff: bool,
}

impl SubscriberRights {
    /// Takes the rights from a snapshot. `None` if it gives none. `keyring` has the keys that the subscription was
    /// given earlier.
    pub(super) fn new(snapshot: &Snapshot, stream: StreamId, home: &Domain, mut keyring: Keyring) -> Option<Self> {
        let access = snapshot.stream(stream)?;
        let read = access.read.as_ref()?;
        keyring.follow(read);
        let crossing = read.withdrawn.iter().filter(|one| one.withdrawal.is_crossing).map(|one| one.interval);
        let has_no_cutoff = access.via.as_ref().is_some_and(|via| !via.has_log);
        let known = |signer: &KnownPublisher| KnownSigner {
            label: signer.name.seen_from(home).into(),
            signer: signer.clone(),
            has_no_cutoff,
        };
        Some(Self {
            stream: access.stream.clone(),
            validity: Validity::new(snapshot, &access.stream, read.until),
            issued_at: access.stream.known_at(snapshot.issued_at),
            snapshot_at: snapshot.issued_at,
            granted_since: read.granted_since,
            granted_at: read.granted_at,
            signers: read.signers.iter().map(|signer| (signer.id, known(signer))).collect(),
            runs: read.runs.clone(),
            broker_access: None,
            intervals: read.intervals.clone(),
            withdrawn: read.withdrawn.clone(),
            crossing: crossing.filter(|interval| keyring.has(interval)).collect(),
            keys: read.keys.iter().map(|held| ((held.view, held.version), keyring.complete(held))).collect(),
            keyring,
            partitions: Partitions::new(read),
        })
    }

    /// Limits a broker's rights to the time that one subscriber's access covers.
    pub(super) fn confine(&mut self, broker_access: InitialAccess) {
        self.granted_at = None;
        (self.broker_access, self.granted_since, self.intervals) =
            (Some(broker_access), broker_access.granted_since, vec![broker_access.full_interval()]);
    }

    pub(super) fn withdrawal_of(&self, interval: &AccessInterval) -> Option<Withdrawal> {
        self.withdrawn.iter().find(|one| one.interval.is(interval)).map(|one| one.withdrawal)
    }

    /// The narrowing, if any, that has left `interval` to stand in for a wider one without showing all that is still
    /// granted.
    pub(super) fn shortfall_of(
        &self,
        interval: &AccessInterval,
        began_policy: u64,
        batch: &BatchHeader,
    ) -> Option<Withdrawal> {
        (interval.view != ViewId::FULL).then_some(())?;
        let covering = self.withdrawn.iter().filter(|one| one.interval.covers(batch.policy));
        let own = self.withdrawal_of(interval);
        covering.map(|one| one.withdrawal).find(|one| match own {
            None => one.is_partial_loss(began_policy, batch),
            // A stand-in that has been withdrawn in its turn still lacks what it did, while it is being crossed.
            Some(own) => one.policy < own.policy && one.is_partly_replaced && one.is_loss(began_policy, batch),
        })
    }

    /// The one interval to read under `policy`. Intervals overlap where history was granted later, or one was
    /// withdrawn. A run then stays in the one that it is `reading`, since sequence numbers mean nothing across views.
    pub(super) fn interval_at(&self, policy: u64, reading: Option<AccessInterval>) -> Option<AccessInterval> {
        let covering = self.ranked_intervals().filter(|(_, interval)| interval.covers(policy));
        let best = covering.min_by_key(|(rank, interval)| {
            (!reading.is_some_and(|reading| reading.is(interval)), *rank, interval.view)
        });
        best.map(|(_, interval)| *interval)
    }

    /// Whether a run that went on until `at` under `policy` had events for this member, or should have had. One that
    /// went on under an earlier policy after the member was granted had not heard of the grant.
    pub(super) fn is_owed(&self, signer: &KnownSigner, policy: u64, first_policy: u64, at: Time) -> bool {
        let is_readable = policy >= first_policy && self.interval_at(policy, None).is_some();
        (is_readable && signer.reaches(policy)) || self.is_stale(policy, at)
    }

    /// The time before which nothing was sealed for this member.
    pub(super) fn earliest_time(&self) -> Time {
        self.granted_at.filter(|_| self.first_policy() >= self.granted_since).unwrap_or(Time::MIN)
    }

    pub(super) fn all_intervals(&self) -> impl Iterator<Item = &AccessInterval> {
        self.intervals.iter().chain(self.withdrawn.iter().map(|one| &one.interval))
    }

    pub(super) fn is_stale(&self, policy: u64, at: Time) -> bool {
        policy < self.granted_since
            && self.granted_at.is_some_and(|granted_at| at > granted_at + Withdrawal::SWITCH_TIME)
    }

    pub(super) fn first_policy(&self) -> u64 {
        self.ranked_intervals().map(|(_, interval)| interval.from).min().unwrap_or(0)
    }

    /// Whether the interval has been withdrawn, and this subscription lacks its keys.
    pub(super) fn is_unreadable(&self, interval: &AccessInterval) -> bool {
        !self.intervals.iter().chain(&self.crossing).any(|own| own.is(interval))
    }

    /// Every interval with its rank, where the lowest is preferred. A crossing one ranks first, since it is what relays
    /// have been sending. Of those that cannot be read, the first to be withdrawn shows most of what is missing.
    fn ranked_intervals(&self) -> impl Iterator<Item = (u64, &AccessInterval)> {
        let (crossing, readable) =
            (self.crossing.iter().map(|interval| (0, interval)), self.intervals.iter().map(|interval| (1, interval)));
        crossing.chain(readable).chain(self.withdrawn.iter().map(|one| (one.withdrawal.policy.max(2), &one.interval)))
    }

    pub(super) fn key(&self, view: ViewId, version: u32) -> Option<&HeldKey> {
        self.keys.get(&(view, version))
    }

    /// The view's key under a policy version.
    pub(super) fn key_at(&self, view: ViewId, policy: u64) -> Option<&HeldKey> {
        self.keys.range((view, 0)..=(view, u32::MAX)).rev().map(|(_, key)| key).find(|key| key.covers(policy))
    }

    pub(super) fn newest_key(&self, view: ViewId) -> Option<&HeldKey> {
        self.keys.range((view, 0)..=(view, u32::MAX)).next_back().map(|(_, key)| key)
    }
}

impl KnownSigner {
    /// Whether the publisher's prefixes overlap the reader's under this policy version.
    pub(super) fn reaches(&self, policy: u64) -> bool {
        self.signer.periods.as_ref().is_none_or(|periods| periods.iter().any(|period| period.contains(&policy)))
    }

    /// Whether the publisher's prefixes came to overlap the reader's after one policy version, and by another.
    pub(super) fn has_returned(&self, after: u64, by: u64) -> bool {
        self.signer.periods.iter().flatten().any(|period| after < period.start && period.start <= by)
    }

    /// The grants under which a batch may have been published, as they show in a view. An event must satisfy one of
    /// them. `is_within` says whether the batch's content lies before a cutoff.
    pub(super) fn grants_for<'a>(
        &'a self,
        (batch, arrived_at): (&BatchHeader, Time),
        view: ViewId,
        is_within: impl Fn(&RunEnd) -> bool,
    ) -> Vec<(&'a View, FilterRules)> {
        let covers = |cutoff: &Cutoff| {
            (self.has_no_cutoff && arrived_at <= cutoff.at + CUTOFF_GRACE)
                || cutoff
                    .ends_of(batch.run)
                    .any(|end| batch.number <= end.last_batch && batch.policy <= end.policy && is_within(end))
        };
        let former = self.signer.former.iter().filter(|right| right.cutoff.as_ref().is_some_and(covers));
        let current = self.signer.current.iter().map(|checks| (checks, self.signer.rules));
        let all = current.chain(former.map(|right| (&right.checks, right.rules)));
        let in_view = |(checks, rules): (&'a Checks, FilterRules)| {
            checks.iter().find(|(id, _)| *id == view).map(|(_, check)| (check, rules))
        };
        all.filter_map(in_view).collect()
    }

    /// Whether the authority has yet to learn how far the publisher had come at `origin` when it lost a right.
    pub(super) fn awaits_cutoff(&self, origin: Option<NodeId>) -> bool {
        let is_awaited = |right: &FormerRight| origin.is_some_and(|origin| right.awaited_relays.contains(&origin));
        self.signer.former.iter().any(|right| right.cutoff.is_none() || is_awaited(right))
    }

    /// When the publisher was revoked, on a stream whose cutoffs hold only a time.
    pub(super) fn revoked_without_cutoff(&self) -> Option<Time> {
        let last = self.signer.former.last().filter(|_| self.has_no_cutoff && self.signer.current.is_none());
        Some(last?.cutoff.as_ref()?.at)
    }

    /// Where revocation cut this run off, if it did, and when that was recorded.
    pub(super) fn revocation_cutoff(&self, run: RunId) -> Option<(&RunEnd, Time)> {
        let cutoffs =
            self.signer.former.iter().filter(|right| right.was_revoked).filter_map(|right| right.cutoff.as_ref());
        cutoffs.rev().find_map(|cutoff| Some((cutoff.ends_of(run).next()?, cutoff.at)))
    }
}

/// Whether a chunk lies at or before its run's cutoff.
pub(super) fn is_within(end: &RunEnd, batch: &BatchHeader, chunk: &Chunk) -> bool {
    let header = chunk.header();
    end.views.iter().find(|view| view.view == header.view).is_some_and(|view| {
        // An end that came early would close a rewritten run before anything had exposed it.
        let is_before = header.end() < view.next && batch.kind != BatchKind::End;
        is_before || (header.end() == view.next && chunk.link() == view.link)
    })
}
