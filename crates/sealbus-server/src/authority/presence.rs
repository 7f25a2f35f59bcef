//! Which disconnected publishers may still be publishing on their leases.

use std::collections::BTreeMap;

use sealbus_authority::{Presence, State};
use sealbus_model::{RunId, Time};
use sealbus_net::system_time;

/// For each run, the latest time at which a process that reports it was given a lease.
pub(super) fn newest_leases(all: &[Presence]) -> BTreeMap<RunId, Time> {
    let mut each: Vec<_> =
        all.iter().flat_map(|one| one.report.publishing.iter().map(|run| (run.run, one.leased_at))).collect();
    each.sort_unstable();
    each.into_iter().collect()
}

/// Whether a disconnected process has a run that may still be going on its lease.
pub(super) fn may_be_cut_off(gone: &Presence, newest_leases: &BTreeMap<RunId, Time>, state: &State) -> bool {
    gone.report.publishing.iter().any(|run| {
        let is_leased =
            state.stream(run.stream).is_some_and(|stream| gone.leased_at + stream.settings.lease > system_time());
        let is_back = newest_leases.get(&run.run).is_some_and(|newest| *newest > gone.leased_at);
        !run.stage.is_finished() && is_leased && !is_back && !state.is_finished(run.stream, run.run)
    })
}
