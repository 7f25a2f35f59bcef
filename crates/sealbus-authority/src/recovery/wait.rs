//! The wait after a restore: collecting recovery copies, and choosing among them when it ends.

use std::time::Duration;

use sealbus_crypto::backup::SealedBackup;
use sealbus_model::Time;

use super::copies::open_recovery_copy;
use super::forks::{report_revoked_names, revoke_nodes_by_name};
use super::merge::merge_recovery_copy;
use super::report::{report_loss, to_the_second};
use super::restore::counter_margin;
use super::revocations::apply_revocations;
use super::tables::{RecoveryCopy, RecoveryWait};
use crate::state::{Change, Draft, State};

/// How long the authority keeps the backup key, for the recovery copies of nodes that were away.
const KEY_LIFETIME: Duration = Duration::from_secs(7 * 86_400);

/// When the wait ends, or after that when the backup key is dropped. `None` if neither is ahead, or the wait has not
/// begun.
pub(crate) fn recovery_deadline(state: &State) -> Option<Time> {
    let restore = state.backups.restore.as_ref().filter(|restore| restore.key.is_some())?;
    restore.waiting.as_ref().map_or(Some(restore.at + KEY_LIFETIME), |waiting| waiting.until)
}

/// Takes in a recovery copy that a node has brought. During the wait, the newest of each incarnation is kept for its
/// end.
pub(crate) fn take_recovery_copy(draft: &mut Draft<'_>, sealed: &SealedBackup) -> Option<()> {
    let restore = draft.state.backups.restore_mut()?;
    let Some(recovery_copy) = open_recovery_copy(sealed, restore.key.as_ref()?) else {
        report_loss(
            draft,
            "a node has a recovery copy for another backup key. If that key is later, restore a backup that it opens"
                .into(),
        );
        return None;
    };
    let is_newer = restore.is_newer(&recovery_copy);
    let Some(waiting) = &mut restore.waiting else {
        return take_late_copy(draft, &recovery_copy).map(|()| report_revoked_names(draft, &recovery_copy));
    };
    if is_newer
        && waiting.copies.get(&recovery_copy.incarnation).is_none_or(|other| other.revision < recovery_copy.revision)
    {
        waiting.copies.insert(recovery_copy.incarnation, recovery_copy);
    }
    Some(())
}

/// Ends the wait if its time is up, or later drops the backup key. The newest copy is merged, unless it is from before
/// the backup's incarnation, and the others can only revoke.
pub(crate) fn recover_if_due(draft: &mut Draft<'_>) -> Option<()> {
    recovery_deadline(&draft.state).filter(|due| *due <= draft.now)?;
    let restore = draft.state.backups.restore_mut()?;
    let Some(RecoveryWait { mut copies, baseline, .. }) = restore.waiting.take() else {
        return restore.key.take().map(drop);
    };
    let source = restore.source;
    copies.values().for_each(|recovery_copy| revoke_nodes_by_name(draft, recovery_copy));
    match copies.last_entry().filter(|newest| *newest.key() >= source).map(|newest| newest.remove()) {
        Some(recovery_copy) => {
            apply_revocations(draft, &recovery_copy);
            let margin = counter_margin(draft.state.backups.first_at?, draft.now);
            merge_recovery_copy(draft, &recovery_copy, &baseline, margin);
        }
        None => draft.changes.push(Change::Recovered { through: None }),
    }
    copies.values().rev().for_each(|recovery_copy| _ = take_late_copy(draft, recovery_copy));
    if let Some(since) = draft.state.backups.restore_mut()?.incarnations.in_doubt_since().map(to_the_second) {
        report_loss(
            draft,
            format!(
                "no recovery copy from after {since} came in time. Unless one comes later, whoever was revoked from then \
                 until the authority was lost is a member again. Events sealed under the keys of that time cannot \
                 be opened"
            ),
        );
    }
    draft.streams_to_rotate.extend(draft.state.streams.keys());
    Some(())
}

/// Applies only the revocations of a copy that missed a wait, this restore's or an earlier one's. `None` if it holds
/// nothing new.
fn take_late_copy(draft: &mut Draft<'_>, recovery_copy: &RecoveryCopy) -> Option<()> {
    draft.state.backups.restore_mut().filter(|restore| restore.is_newer(recovery_copy))?;
    apply_revocations(draft, recovery_copy);
    report_loss(
        draft,
        format!(
            "the policy changed until {}, but word of that came after the wait. Its revocations and bans now hold; its \
             grants, streams and keys are lost",
            to_the_second(recovery_copy.made_at)
        ),
    );
    Some(())
}
