//! Noticing what does not arrive: the tail of a run, or the whole of one.

use std::collections::BTreeSet;
use std::time::Duration;

use sealbus_model::{RunId, Time};

use super::Notice;
use super::position::{Position, RunPosition, RunState};
use super::rights::{KnownSigner, Rights};
use crate::publish::HEARTBEAT_INTERVAL;
use crate::wire::snapshot::ListedRun;

/// A run is silent after three heartbeats have failed to come.
pub const SILENCE: Duration = HEARTBEAT_INTERVAL.saturating_mul(3);

/// Notices for the runs that should have been heard from after `due`, each given once. `has_all` says that the
/// transport has claimed to have sent everything; without that, what is missing may only be late, and is no gap.
pub(super) fn overdue(position: &mut Position, rights: &Rights, due: Time, has_all: bool) -> Vec<Notice> {
    let mut notices = absent_runs(position, rights, due, has_all);
    let finished: BTreeSet<RunId> = rights.runs.iter().filter(|run| finished_by(run, due)).map(|run| run.run).collect();
    for (publisher, known) in &mut position.publishers {
        let Some(signer) = rights.signers.get(publisher) else { continue };
        for (run, at) in &mut known.runs {
            if at.sealed_at < due && matches!(at.state, RunState::Open | RunState::Silent) {
                let closing = has_all.then(|| close_run(signer, rights, *run, at, finished.contains(run))).flatten();
                if let Some(closing) = closing {
                    notices.extend(closing);
                    at.state = RunState::CutShort;
                } else if std::mem::replace(&mut at.state, RunState::Silent) == RunState::Open {
                    let (publisher, last_heard) = (signer.label.clone(), Some(at.sealed_at));
                    notices.push(Notice::PublisherSilent { publisher, run: *run, last_heard });
                }
            }
        }
    }
    notices
}

/// How the run ended, if the authority knows that it has.
fn close_run(
    signer: &KnownSigner,
    rights: &Rights,
    run: RunId,
    at: &RunPosition,
    is_finished: bool,
) -> Option<Vec<Notice>> {
    let publisher = signer.label.clone();
    let gap = |missing| Notice::Gap { publisher: Some(signer.label.clone()), run: Some(run), missing };
    let mut notices = Vec::new();
    if let Some(end) = signer.pinned_end(run) {
        let in_same_hold = rights.hold_at(end.policy, Some(at.hold)).is_some_and(|hold| hold.is(&at.hold));
        match end.views.iter().find(|view| view.view == at.hold.view).filter(|_| in_same_hold) {
            None => notices.push(gap(None)),
            Some(view) if view.next > at.next_seq => notices.push(gap(Some(at.next_seq..view.next))),
            Some(view) if view.link != at.link => notices.push(Notice::Rewritten { publisher: publisher.clone(), run }),
            Some(_) => {}
        }
        notices.push(Notice::PublisherRevoked { publisher, run });
    } else if is_finished {
        // The publisher told the authority that its end was acknowledged, so the relay is holding it back.
        notices.push(gap(None));
    }
    (!notices.is_empty()).then_some(notices)
}

fn absent_runs(position: &mut Position, rights: &Rights, due: Time, has_all: bool) -> Vec<Notice> {
    let listed: BTreeSet<RunId> = rights.runs.iter().map(|listed| listed.run).collect();
    position.reported_absent.retain(|(run, _)| listed.contains(run));
    let mut notices = Vec::new();
    for listed in &rights.runs {
        let Some(signer) = rights.signers.get(&listed.publisher) else { continue };
        let (since, _) = position.bounds(listed.publisher);
        let alive_until = listed.ended_at.unwrap_or(rights.issued_at).min(due);
        let is_expected = rights.hold_at(listed.policy, None).is_some()
            && listed.began_at < due
            && (listed.began_at >= since || alive_until >= since + SILENCE);
        let is_lost = has_all && finished_by(listed, due);
        if is_expected
            && position.run(listed.publisher, listed.run).is_none()
            && position.reported_absent.insert((listed.run, is_lost))
        {
            let (publisher, run) = (signer.label.clone(), listed.run);
            notices.push(match is_lost {
                true => Notice::Gap { publisher: Some(publisher), run: Some(run), missing: None },
                false => Notice::PublisherSilent { publisher, run, last_heard: None },
            });
        }
    }
    notices
}

fn finished_by(run: &ListedRun, time: Time) -> bool {
    run.finished && run.ended_at.is_some_and(|ended_at| ended_at < time)
}
