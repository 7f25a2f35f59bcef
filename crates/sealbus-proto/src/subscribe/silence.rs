//! Noticing what does not arrive: the tail of a run, or the whole of one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use sealbus_model::{Rate, RunId, Time};

use super::lanes::Difference;
use super::rights::SubscriberRights;
use crate::wire::data::HEARTBEAT_INTERVAL;
use crate::wire::notice::Notice;
use crate::wire::position::{Position, RunHistory, RunLanes, RunPosition, RunState};
use crate::wire::snapshot::{ListedRun, RunEnd};

/// A run is silent after three heartbeats have failed to come.
pub const SILENCE: Duration = HEARTBEAT_INTERVAL.saturating_mul(3);

/// Returns notices for the runs that should have been heard from after `due`, and for those that were found missing
/// before `found_by`, each given once. `has_all` says that the transport has claimed to have sent everything. Without
/// that, what is missing may only be late, and is no gap.
pub(super) fn overdue(
    position: &mut Position,
    rights: &SubscriberRights,
    rate: Option<Rate>,
    (due, found_by): (Time, Time),
    has_all: bool,
) -> Vec<Notice> {
    let mut notices = absent_runs(position, rights, due, has_all);
    has_all.then(|| follow_returned_runs(position, rights, due + SILENCE));
    let finished: BTreeSet<RunId> = rights
        .runs
        .iter()
        .filter(|run| finished_by(run, due) && run.end_sealed_at >= Some(position.since))
        .map(|run| run.run)
        .collect();
    for (publisher, known) in &mut position.publishers {
        let Some(signer) = rights.signers.get(&publisher.node) else { continue };
        notices.extend(missing_runs(&mut known.history, &signer.label, if has_all { found_by } else { Time::MIN }));
        let unended = known.runs.iter_mut().filter(|(_, at)| matches!(at.state, RunState::Open | RunState::Silent));
        for (&run, at) in unended {
            let (publisher, lanes) = (signer.label.clone(), known.lanes.get(&run));
            // An unproved heartbeat excuses nothing at the end of the reading.
            let is_excused = found_by < Time::MAX && at.excused_at >= Some(due);
            // A run that is beyond its cutoff was granted again before it heard that it had been revoked.
            let cutoff =
                signer.revocation_cutoff(run).filter(|(end, _)| at.next_batch.saturating_sub(1) <= end.last_batch);
            // The authority's time decides that the rest is not coming, since the publisher's could put that off.
            let is_over = |(end, recorded_at): &(&RunEnd, Time)| {
                (has_all && *recorded_at < due)
                    || (at.heard_at() < due && shortfall(&publisher, rights, rate, end, (at, lanes)).is_none())
            };
            if let Some((end, recorded_at)) = cutoff.filter(is_over) {
                // A run that had already finished has a signed end, so a cutoff without one shows that the relay lost
                // it.
                let had_finished = at.has_finished
                    || rights.runs.iter().any(|listed| listed.run == run && finished_by(listed, recorded_at));
                let lost_end = || Notice::Gap { publisher: Some(publisher.clone()), run: Some(run), missing: None };
                notices.extend(
                    shortfall(&publisher, rights, rate, end, (at, lanes)).or_else(|| had_finished.then(lost_end)),
                );
                notices.push(Notice::PublisherRevoked { publisher, run });
                at.state = RunState::CutShort;
            } else if has_all && (finished.contains(&run) || (at.has_finished && at.heard_at() < due)) {
                // The publisher told the authority that its end was acknowledged, so the relay is holding it back.
                notices.push(Notice::Gap { publisher: Some(publisher), run: Some(run), missing: None });
                at.state = RunState::CutShort;
            } else if signer.revoked_without_cutoff().is_some_and(|revoked_at| revoked_at < due) {
                notices.push(Notice::PublisherRevoked { publisher, run });
                at.state = RunState::CutShort;
            } else if at.heard_at() < due && at.state == RunState::Open && !is_excused {
                notices.push(Notice::PublisherSilent { publisher, run, last_heard: Some(at.sealed_at) });
                at.state = RunState::Silent;
            }
        }
    }
    notices
}

/// Expects to hear again from each run that had lost the subscriber's prefixes, and now has one of them back.
fn follow_returned_runs(position: &mut Position, rights: &SubscriberRights, now: Time) {
    for listed in &rights.runs {
        let Some(known) = position.publishers.get_mut(&listed.publisher) else { continue };
        let Some((at, lanes)) = known.runs.get_mut(&listed.run).zip(known.lanes.get_mut(&listed.run)) else { continue };
        let signer = rights.signers.get(&listed.publisher.node);
        let has_returned =
            signer.is_some_and(|signer| signer.reaches(listed.policy) && signer.has_returned(at.policy, listed.policy));
        if at.state == RunState::CutShort && has_returned && lanes.reopen() {
            (at.state, at.heard_at) = (RunState::Open, Some(now));
        }
    }
}

/// The notice, if any, for how what was read of a run differs from its cutoff.
fn shortfall(
    publisher: &Arc<str>,
    rights: &SubscriberRights,
    rate: Option<Rate>,
    end: &RunEnd,
    (at, lanes): (&RunPosition, Option<&RunLanes>),
) -> Option<Notice> {
    let gap = |missing| Notice::Gap { publisher: Some(publisher.clone()), run: Some(end.run), missing };
    if let Some(lanes) = lanes {
        return lanes.shortfall(at, end, rights).map(|difference| match difference {
            Difference::Missing(missing) => gap(missing.filter(|_| rate.is_none())),
            Difference::Rewritten => Notice::Rewritten { publisher: publisher.clone(), run: end.run },
        });
    }
    let in_same_interval =
        rights.interval_at(end.policy, Some(at.interval)).is_some_and(|interval| interval.is(&at.interval));
    match end.views.iter().find(|view| view.view == at.interval.view).filter(|_| in_same_interval) {
        None => Some(gap(None)),
        Some(view) if view.next > at.next_seq && at.wants_none_before(view.ticks, rate) => None,
        Some(view) if view.next > at.next_seq => Some(gap(rate.is_none().then_some(at.next_seq..view.next))),
        Some(view) => (view.link != at.link).then(|| Notice::Rewritten { publisher: publisher.clone(), run: end.run }),
    }
}

/// Returns notices for the runs that the authority lists, and of which nothing has arrived.
fn absent_runs(position: &mut Position, rights: &SubscriberRights, due: Time, has_all: bool) -> Vec<Notice> {
    let listed: BTreeSet<RunId> = rights.runs.iter().map(|listed| listed.run).collect();
    position.reported_absent.retain(|(run, _)| listed.contains(run));
    // The list lacks old runs, and those that never reached the authority. Any after the last excused one may be owed.
    let (mut notices, mut last_excused) = (Vec::new(), BTreeMap::new());
    for listed in &rights.runs {
        let Some(signer) = rights.signers.get(&listed.publisher.node) else { continue };
        let (since, history) = (position.runs_owed_since(listed.publisher), position.history(listed.publisher));
        let alive_until = listed.ended_at.unwrap_or(rights.issued_at).min(due);
        let last_at = listed.end_sealed_at.unwrap_or(listed.began_at);
        let has_sealed_since = last_at >= since || (listed.end_sealed_at.is_none() && alive_until >= since);
        let first_policy = position.access.map_or(0, |access| access.first_policy);
        let follows_known =
            history.is_some_and(|history| history.followed_from.is_some() && listed.serial > history.highest);
        let is_owed = (follows_known && signer.reaches(listed.policy))
            || (has_sealed_since && rights.is_owed(signer, listed.policy, first_policy, last_at));
        let is_expected =
            is_owed && listed.began_at.min(listed.ended_at.unwrap_or(Time::MAX)) < due && position.lacks(listed);
        let is_lost = has_all && finished_by(listed, due);
        last_excused.extend((!is_owed).then_some((listed.publisher, listed.serial)));
        let excused_through = last_excused.get(&listed.publisher).copied().unwrap_or(0);
        if is_expected && position.note_absent(listed, is_lost, excused_through) {
            let (publisher, run) = (signer.label.clone(), listed.run);
            notices.push(match is_lost {
                true => Notice::Gap { publisher: Some(publisher), run: Some(run), missing: None },
                false => Notice::PublisherSilent { publisher, run, last_heard: None },
            });
        }
    }
    notices
}

/// Returns a gap for each range of one publisher's runs that was found missing before `due`.
pub(super) fn missing_runs(history: &mut RunHistory, publisher: &Arc<str>, due: Time) -> Vec<Notice> {
    let gap = |run| Notice::Gap { publisher: Some(publisher.clone()), run, missing: None };
    history.take_owed(due).into_iter().map(gap).collect()
}

fn finished_by(run: &ListedRun, time: Time) -> bool {
    run.end_sealed_at.is_some() && run.ended_at.is_some_and(|ended_at| ended_at < time)
}
