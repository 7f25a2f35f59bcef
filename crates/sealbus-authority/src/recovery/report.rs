//! Telling the operator what a restore has lost.

use std::collections::BTreeSet;

use sealbus_model::Time;

use crate::audit::tables::AlarmCause;
use crate::state::Draft;

/// The most names in one alarm.
const MAX_NAMED: usize = 20;

/// Raises an alarm, on `admin`, about something that the restore lacks.
pub(super) fn report_loss(draft: &mut Draft<'_>, lack: String) {
    let admin = draft.state.members().find(|node| node.is_admin()).expect("admin cannot be revoked").id;
    draft.raise(admin, AlarmCause::BackupLacks(lack));
}

/// The names, sorted and with commas between them, and cut short if they are many. `None` if there are none.
pub(super) fn name_all<'a>(names: impl Iterator<Item = &'a str>) -> Option<String> {
    let names: Vec<&str> = names.collect::<BTreeSet<_>>().into_iter().collect();
    let more = names.get(MAX_NAMED..).filter(|rest| !rest.is_empty()).map(|rest| format!(" and {} more", rest.len()));
    (!names.is_empty()).then(|| names[..names.len().min(MAX_NAMED)].join(", ") + &more.unwrap_or_default())
}

/// The time without its fraction of a second.
pub(super) fn to_the_second(time: Time) -> Time {
    Time::from_unix_nanos(time.unix_nanos() / 1_000_000_000 * 1_000_000_000)
}
