//! Telling the operator what a restore has lost.

use std::collections::BTreeSet;

use crate::audit::tables::AlarmCause;
use crate::state::Draft;

/// The most names in one alarm.
const MAX_NAMED: usize = 20;

/// Raises an alarm about something that the recovery lacks.
pub(super) fn report_loss(draft: &mut Draft<'_>, lack: String) {
    draft.raise_at_authority(AlarmCause::BackupLacks(lack));
}

/// The names, sorted and with commas between them, and cut short if they are many. `None` if there are none.
pub(super) fn name_all<'a>(names: impl Iterator<Item = &'a str>) -> Option<String> {
    let names: Vec<&str> = names.collect::<BTreeSet<_>>().into_iter().collect();
    let more = names.get(MAX_NAMED..).filter(|rest| !rest.is_empty()).map(|rest| format!(" and {} more", rest.len()));
    (!names.is_empty()).then(|| names[..names.len().min(MAX_NAMED)].join(", ") + &more.unwrap_or_default())
}
