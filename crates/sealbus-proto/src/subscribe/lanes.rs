//! Checking a batch of a partitioned stream against the subscriber's place in each of its lanes.
//!
//! A reader of a whole view has one lane, with the empty path. docs/partition-format.md has the rules.

use std::ops::Range;

use sealbus_crypto::batch::{Batch, BatchHeader, BatchKind, Chunk, LaneState, VerifiedBatch};
use sealbus_model::{TagPath, Time, ViewId};

use super::admit::{AdmittedBatch, BatchChecker, Declined};
use super::rights::{KnownSigner, SubscriberRights, is_within};
use crate::wire::demand::Lane;
use crate::wire::notice::Notice;
use crate::wire::position::{LanePosition, RunLanes, RunPosition, RunState};
use crate::wire::snapshot::{AccessInterval, LaneEnd, RunEnd, Tail};

/// How a lane's signed state differs from what was read of it.
pub(super) enum Difference {
    /// Events are missing. Their numbers are given if they are known.
    Missing(Option<Range<u64>>),
    Rewritten,
}

/// One batch on its way through the checks.
pub(super) struct LaneCheck<'a> {
    pub(super) batch: VerifiedBatch<'a>,
    pub(super) interval: AccessInterval,
    pub(super) wanted: Vec<Lane>,
    pub(super) place: RunLanes,
    pub(super) admitted: AdmittedBatch,
    /// Whether the subscription has begun to deliver. Before that, batches only show where each lane stands.
    pub(super) is_delivering: bool,
    /// Whether the run has been followed to where its publisher lost the subscriber's prefixes.
    was_left: bool,
}

impl BatchChecker<'_> {
    /// Does for a partitioned batch what [`Self::admit`] does, once that knows it not to be past.
    pub(super) fn admit_partitioned(
        &mut self,
        batch: &Batch,
        known: Option<RunPosition>,
    ) -> Result<AdmittedBatch, Declined> {
        let (header, rights) = (*batch.header(), self.rights);
        let policy_before = if let BatchKind::Switch { previous } = header.kind { previous } else { header.policy };
        let reading = known.map(|run| run.interval).filter(|interval| !rights.is_unreadable(interval));
        let before = rights.interval_at(policy_before, reading);
        let after = rights.interval_at(header.policy, before.filter(|_| reading.is_some()));
        let interval = before.or(after).ok_or(Declined::Irrelevant)?;
        let wanted = rights.partitions.lanes_of(&interval);
        let place = self.position.lanes(header.signer_id(), header.run);
        let chunks = Vec::from_iter(batch.chunks().filter_map(|chunk| Some((find_lane(&wanted, chunk)?, chunk))));
        let is_read = |(lane, chunk): &(Lane, &Chunk)| {
            let end = chunk.lane_before(lane.path.depth(), &header).next.saturating_add(chunk.header().count.into());
            place.and_then(|place| place.get(lane)).is_some_and(|at| end <= at.next)
        };
        let is_shown = |lane: &Lane| !chunks.is_empty() || batch.lanes().any(|one| one.state_of(&lane.path).is_some());
        let is_ahead = header.policy > rights.stream.policy;
        match header.kind {
            BatchKind::Events if chunks.is_empty() && is_ahead => return Err(Declined::NeedsAuthority),
            BatchKind::Events if chunks.iter().all(is_read) => return Err(Declined::Irrelevant),
            // A reader of some prefixes is sent only the switches that concern it.
            BatchKind::Switch { .. } if is_ahead && chunks.is_empty() => return Err(Declined::NeedsAuthority),
            BatchKind::Heartbeat if !wanted.iter().any(is_shown) => return self.admit_unproved(batch, known),
            _ => {}
        }
        let view = after.unwrap_or(interval).view;
        let claimed = batch.chunks().find(|chunk| chunk.header().view == view);
        let key_version = claimed.map(|chunk| chunk.header().key_version).filter(|version| *version > 0);
        let (verified, signer, key_version) = self.authenticate(batch, (view, key_version), known)?;
        let grants = self.grants(signer, &header, view, |end| is_before_cutoff(end, &verified, &chunks))?;

        let mut check = self.begin_check(verified, signer, (interval, wanted), known);
        check.admitted.key_version = key_version;
        if check.is_delivering {
            known.is_none().then(|| self.check_new_run(&mut check.admitted, signer));
            self.check_run(&mut check, signer, known, policy_before);
        }
        match header.kind {
            BatchKind::Events => self.open_chunks(&mut check, signer, &chunks, &grants)?,
            _ => self.check_proofs(&mut check, signer, before.is_some(), after),
        }
        let LaneCheck { mut admitted, place, .. } = check;
        admitted.lanes = Some(place);
        Ok(admitted)
    }

    /// Takes the run's place as it is before the batch, moved to the batch's interval.
    fn begin_check<'a>(
        &self,
        batch: VerifiedBatch<'a>,
        signer: &KnownSigner,
        (interval, wanted): (AccessInterval, Vec<Lane>),
        known: Option<RunPosition>,
    ) -> LaneCheck<'a> {
        let (header, position) = (*batch.header(), self.position);
        let is_delivering = position.is_placed() && (self.rate.is_none() || header.sealed_at >= position.accept_from);
        let fresh = || {
            let is_whole = self.is_owed_whole(&header, interval);
            RunLanes {
                lanes: Vec::new(),
                heard_through: 0,
                owed_since: if is_whole { Time::MIN } else { position.owed_since(header.signer_id()) },
            }
        };
        let mut place = position.lanes(header.signer_id(), header.run).cloned().unwrap_or_else(fresh);
        let mut admitted = AdmittedBatch::of_lanes(header, signer.label.clone(), known, interval);
        if let Some(left) = known.map(|run| run.interval).filter(|left| !left.is(&interval)) {
            let had_end = left.to.is_some_and(|to| to <= header.policy && signer.reaches(to - 1));
            let is_open = |lane: &Lane| !wanted.iter().any(|own| id(own) == id(lane)) && !place.is_closed(lane);
            (is_delivering && had_end && self.rights.partitions.lanes_of(&left).iter().any(is_open))
                .then(|| admitted.gap(None));
            place.lanes.retain(|at| wanted.iter().any(|lane| id(lane) == at.lane));
            place.reopen();
            place.owed_since = if is_delivering { Time::MIN } else { place.owed_since };
        }
        let has_returned = known.is_some_and(|run| signer.has_returned(run.policy, header.policy));
        has_returned.then(|| place.reopen());
        let was_left = !has_returned && known.is_some_and(|run| run.state == RunState::CutShort);
        LaneCheck { batch, interval, wanted, place, admitted, is_delivering, was_left }
    }

    /// Adds a gap if the header shows a loss that is in no lane, or an interval of which nothing has been seen.
    fn check_run(
        &self,
        check: &mut LaneCheck<'_>,
        signer: &KnownSigner,
        known: Option<RunPosition>,
        policy_before: u64,
    ) {
        let (header, rights) = (check.admitted.header, self.rights);
        let since = self.position.runs_owed_since(header.signer_id());
        let Some(activity) = header.partitioned else { return };
        let is_new = |(batch, at): (u64, Time)| {
            let is_owed = at >= since.max(rights.earliest_time()) || self.is_owed_whole(&header, check.interval);
            known.map_or(is_owed, |run| batch >= run.next_batch)
        };
        let has_loss = check.wanted.iter().any(|lane| !lane.path.is_empty()) && activity.last_loss.is_some_and(is_new);
        let is_skipped = |other: &AccessInterval| {
            let Some(last) = other.to.filter(|to| *to <= policy_before).map(|to| to - 1) else { return false };
            let is_unseen = match known {
                Some(run) => run.policy <= last && !run.interval.covers(last),
                None => header.began_policy <= last && rights.partitions.closed_at(last + 1) >= Some(since),
            };
            let first_policy = self.position.access.map_or(0, |access| access.first_policy);
            is_unseen
                && !check.interval.covers(last)
                && last >= first_policy
                && signer.reaches(last)
                && !rights.is_unreadable(other)
        };
        let was_stale = policy_before < header.policy
            && known.is_none()
            && activity.active_at >= since
            && rights.is_stale(policy_before, activity.active_at);
        if has_loss || was_stale || rights.all_intervals().any(is_skipped) {
            check.admitted.gap(None);
        }
    }

    /// Checks a batch without events. `is_in_interval` is false for a switch to the subscriber's first interval, and `next`
    /// is the interval that is read after the batch.
    fn check_proofs(
        &self,
        check: &mut LaneCheck<'_>,
        signer: &KnownSigner,
        is_in_interval: bool,
        next: Option<AccessInterval>,
    ) {
        let header = check.admitted.header;
        let is_left = !signer.reaches(header.policy);
        let closes = match header.kind {
            BatchKind::Switch { .. } => {
                is_in_interval && (is_left || !next.is_some_and(|next| next.is(&check.interval)))
            }
            kind => kind != BatchKind::Heartbeat,
        };
        // A relay could repeat one batch for ever.
        let is_new = header.number >= check.place.heard_through;
        for lane in check.wanted.clone().into_iter().filter(|_| is_in_interval) {
            if let Some(state) = check.batch.lane(lane.view, &lane.path) {
                self.check_lane(check, &lane, state);
                check.place.set(&lane, state, |at| (at.is_proved, at.is_closed) = (is_new, closes));
            }
        }
        let LaneCheck { wanted, place, admitted, .. } = check;
        if wanted.iter().all(|lane| place.get(lane).is_some_and(|at| at.is_proved)) {
            (admitted.is_heard, place.heard_through) = (true, header.number.saturating_add(1));
            place.lanes.iter_mut().for_each(|at| at.is_proved = false);
        }
        let is_closed = wanted.iter().all(|lane| place.is_closed(lane));
        // A reader from the start is not owed a run that had expired by then.
        let since = self.position.runs_owed_since(header.signer_id());
        let is_owed = match is_left {
            false => header.sealed_at >= since || !place.lanes.is_empty(),
            // The switch at which the publisher left should have closed the lanes.
            true => {
                let began_in_reach = header.began_at >= since && signer.reaches(header.began_policy);
                !check.was_left && (began_in_reach || !place.lanes.is_empty())
            }
        };
        (header.kind == BatchKind::End && !is_closed && is_owed && check.is_delivering).then(|| admitted.gap(None));
        if is_left && header.kind != BatchKind::End && (is_closed || !is_in_interval) {
            admitted.after.state = RunState::CutShort;
        }
        // A view's header cannot say that its last chunk came before the interval, so its mark here is the start.
        let begun = next.filter(|next| !is_in_interval || !next.is(&check.interval));
        for lane in
            begun.iter().flat_map(|next| self.rights.partitions.lanes_of(next)).filter(|lane| lane.path.is_empty())
        {
            check.batch.lane(lane.view, &lane.path).into_iter().for_each(|state| place.set(&lane, state, |_| {}));
        }
    }

    /// Adds a notice if a lane's signed state is not where the subscriber has come to.
    pub(super) fn check_lane(&self, check: &mut LaneCheck<'_>, lane: &Lane, state: LaneState) {
        let header = check.admitted.header;
        let is_from_start = check.interval.covers(header.began_policy) && header.began_at >= check.place.owed_since;
        match check.place.compare(lane, state, &check.interval, self.rights).filter(|_| check.is_delivering) {
            Some(Difference::Missing(missing)) => {
                let missing =
                    missing.or((is_from_start && state.prior_policy >= check.interval.from).then_some(0..state.next));
                check.admitted.gap(missing.filter(|_| self.rate.is_none() && lane.path == lane.granted));
            }
            Some(Difference::Rewritten) => {
                check
                    .admitted
                    .notices
                    .push(Notice::Rewritten { publisher: check.admitted.publisher.clone(), run: header.run });
            }
            None => {}
        }
    }
}

impl RunLanes {
    pub(super) fn get(&self, lane: &Lane) -> Option<&LanePosition> {
        self.index_of(lane).ok().map(|at| &self.lanes[at])
    }

    pub(super) fn index_of(&self, lane: &Lane) -> Result<usize, usize> {
        self.lanes.binary_search_by_key(&id(lane), |at| at.lane)
    }

    /// Moves a lane to this state, unless it has come further, and then makes any other change to it.
    pub(super) fn set(&mut self, lane: &Lane, state: LaneState, change: impl FnOnce(&mut LanePosition)) {
        let at = self.index_of(lane).unwrap_or_else(|at| {
            self.lanes.insert(
                at,
                LanePosition { lane: id(lane), next: 0, link: state.prior, is_proved: false, is_closed: false },
            );
            at
        });
        let known = &mut self.lanes[at];
        if state.next >= known.next {
            (known.next, known.link, known.is_closed) = (state.next, state.prior, false);
        }
        change(known);
    }

    /// Opens the lanes that were closed. Returns whether there were any.
    pub(super) fn reopen(&mut self) -> bool {
        self.lanes.iter_mut().map(|at| std::mem::take(&mut at.is_closed)).fold(false, |any, was| any | was)
    }

    fn is_closed(&self, lane: &Lane) -> bool {
        self.get(lane).is_some_and(|at| at.is_closed)
    }

    /// How a signed state differs from the place in its lane. Of a lane that has not been seen, nothing may be owed yet.
    fn compare(
        &self,
        lane: &Lane,
        state: LaneState,
        interval: &AccessInterval,
        rights: &SubscriberRights,
    ) -> Option<Difference> {
        match self.get(lane) {
            Some(at) if state.next > at.next => Some(Difference::Missing(Some(at.next..state.next))),
            Some(at) => (state.prior != at.link).then_some(Difference::Rewritten),
            None => {
                let is_for_reader =
                    state.prior_policy >= interval.from || rights.is_stale(state.prior_policy, state.prior_at);
                (state.next > 0 && state.prior_at >= self.owed_since && is_for_reader)
                    .then_some(Difference::Missing(None))
            }
        }
    }

    /// How what was read of a run differs from its cutoff, if it does.
    pub(super) fn shortfall(&self, at: &RunPosition, end: &RunEnd, rights: &SubscriberRights) -> Option<Difference> {
        let unknown = Some(Difference::Missing(None));
        let Some(interval) = rights.interval_at(end.policy, Some(at.interval)) else { return unknown };
        let is_left_open = !interval.is(&at.interval)
            && !rights.partitions.lanes_of(&at.interval).iter().all(|lane| self.is_closed(lane));
        let view = end.views.iter().find(|view| view.view == interval.view);
        let of_lane = |lane: &Lane| match &end.tail {
            _ if lane.path.is_empty() => {
                let Some(view) = view else { return Some(Difference::Missing(None)) };
                let state =
                    LaneState { next: view.next, prior_at: Time::MAX, prior_policy: end.policy, prior: view.link };
                self.compare(lane, state, &interval, rights)
            }
            Some(Tail::Lanes { lanes, last_loss }) if last_loss.is_none_or(|(batch, _)| batch < at.next_batch) => {
                // Lanes below the prefix that is granted are left out if there are many.
                let has_any = lanes.iter().any(|one| one.path == lane.granted)
                    || (lane.granted.is_empty() && view.is_some_and(|view| view.next > 0));
                let is_below = |one: &LaneEnd| lane.granted.contains(&one.path) && one.path != lane.granted;
                match lanes.iter().find(|one| one.path == lane.path) {
                    Some(&LaneEnd { next, link: prior, last: (prior_at, prior_policy), .. }) => {
                        let found =
                            self.compare(lane, LaneState { next, prior_at, prior_policy, prior }, &interval, rights);
                        found.map(|found| if lane.path == lane.granted { found } else { Difference::Missing(None) })
                    }
                    None => (has_any && !lanes.iter().any(is_below)).then_some(Difference::Missing(None)),
                }
            }
            _ => Some(Difference::Missing(None)),
        };
        if is_left_open { unknown } else { rights.partitions.lanes_of(&interval).iter().find_map(of_lane) }
    }
}

fn id(lane: &Lane) -> (ViewId, TagPath) {
    (lane.view, lane.path)
}

/// The lane, among some in order, that a chunk or a mark is in.
fn find_lane(lanes: &[Lane], chunk: &Chunk) -> Option<Lane> {
    let last = *lanes[..lanes.partition_point(|lane| lane.path <= *chunk.path())].last()?;
    (last.view == chunk.header().view && last.path.contains(chunk.path())).then_some(last)
}

/// Whether a batch, with these chunks of it, lies at or before its run's cutoff.
fn is_before_cutoff(end: &RunEnd, batch: &VerifiedBatch<'_>, chunks: &[(Lane, &Chunk)]) -> bool {
    let header: &BatchHeader = batch.header();
    let is_listed = |(lane, chunk): &(Lane, &Chunk)| match &end.tail {
        Some(Tail::Lanes { lanes, .. }) if !lane.granted.is_empty() => {
            let state = chunk.lane_after(lane.granted.depth(), header);
            let mut own = lanes.iter().filter(|one| one.path == lane.granted);
            own.any(|one| state.next < one.next || (state.next, state.prior) == (one.next, one.link))
        }
        _ => true,
    };
    let has_root = match (&end.tail, header.kind) {
        (Some(Tail::Ended(root)), BatchKind::Ending | BatchKind::End) => *root == batch.root(),
        (_, kind) => kind != BatchKind::End,
    };
    has_root && chunks.iter().all(|one| is_within(end, header, one.1) && is_listed(one))
}
