//! What time does to streams: scheduled rotation, and forgetting what nothing retained can need.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use sealbus_crypto::Digest;
use sealbus_model::Time;

use super::runs::{added_key_names, cutoff_deadlines};
use super::signing_keys::{foreign_rotation_time, make_foreign_rotations};
use super::tables::{NARROWING_GRACE, OWNER, Stream};
use crate::audit::tables::AlarmCause;
use crate::state::{Change, Draft, State};

/// The least time for which a run stays listed after it has ended.
const MIN_LISTING: Duration = Duration::from_secs(60);
/// The number of keys in one view at which scheduled rotation waits. Subscribers hold every key that retained data
/// needs.
pub const MAX_SCHEDULED_KEYS: usize = 1024;

/// The times at which a grant or a stream next needs attention.
pub(crate) fn policy_deadlines(state: &State) -> impl Iterator<Item = Time> {
    (state.grants.values().filter_map(|grant| grant.until))
        .chain(state.streams().flat_map(access_expiries))
        .chain(state.streams().flat_map(cutoff_deadlines))
        .chain(state.streams().flat_map(crossing_deadlines))
        .chain(state.streams().filter_map(rotation_time))
        .chain(state.streams().filter_map(foreign_rotation_time))
}

/// Rotates the keys that are due, notices expired rights and late cutoffs, and forgets old keys, readers and runs.
pub(crate) fn maintain_streams(draft: &mut Draft<'_>) {
    let now = draft.now;
    for stream in draft.state.streams().filter(|stream| rotation_time(stream).is_some_and(|due| due <= now)) {
        draft.streams_to_rotate.insert(stream.id);
        draft.changes.push(Change::Rotated { stream: stream.name.clone() });
    }
    make_foreign_rotations(draft);
    // A partner's grant may run out while that partner is away.
    draft.needs_reconcile |= draft.state.streams().flat_map(access_expiries).any(|until| until <= now);
    draft.needs_reconcile |= draft.state.streams().flat_map(cutoff_deadlines).any(|due| due <= now);
    // Forgetting cannot be undone, so it waits while the clock is in doubt.
    let may_forget = draft.state.alarms().all(|(_, alarm)| alarm.cause != AlarmCause::ClockJumped { is_forward: true });
    for (id, stream) in draft.state.streams.edit(OWNER) {
        end_crossings(Arc::make_mut(stream), now);
        if !may_forget {
            continue;
        }
        let extent = |stream: &Stream| (stream.former_relays.len(), stream.publishers.len(), stream.readers.len());
        let before = extent(stream);
        forget_unneeded(Arc::make_mut(stream), now);
        draft.needs_reconcile |= extent(stream) != before;
        let listed_since = now - stream.settings.retention.time.max(MIN_LISTING);
        if let Some(runs) = draft.state.runs.edit(OWNER).get_mut(id) {
            Arc::make_mut(runs).forget(listed_since, stream);
        }
    }
}

/// When the oldest key in use reaches the age that the stream allows. `None` if no rotation is scheduled.
fn rotation_time(stream: &Stream) -> Option<Time> {
    let interval = stream.settings.rotate_every?;
    let has_room = stream.live().all(|(_, record, _)| record.keys.len() < MAX_SCHEDULED_KEYS);
    stream.live().map(|(.., key)| key.made_at + interval).min().filter(|_| has_room)
}

/// When each member's right next runs out.
fn access_expiries(stream: &Stream) -> impl Iterator<Item = Time> {
    let publishers = stream.publishers.values().filter_map(|publisher| publisher.until);
    stream.readers.values().filter_map(|reader| reader.until).chain(publishers)
}

/// When each narrowed reader's time to cross over from its wider view ends.
fn crossing_deadlines(stream: &Stream) -> impl Iterator<Item = Time> {
    let withdrawals = stream.readers.values().flat_map(|reader| &reader.intervals).filter_map(|held| held.withdrawal);
    withdrawals.filter(|one| one.is_crossing).map(|one| one.at + NARROWING_GRACE)
}

fn end_crossings(stream: &mut Stream, now: Time) {
    let intervals = stream.readers.values_mut().flat_map(|reader| &mut reader.intervals);
    intervals.flat_map(|held| &mut held.withdrawal).for_each(|one| one.is_crossing &= now < one.at + NARROWING_GRACE);
}

/// Drops the keys, views, intervals, lost rights and former relays that no retained event can need.
fn forget_unneeded(stream: &mut Stream, now: Time) {
    let (horizon, expired) = (now - stream.key_memory(), now - stream.facts().late_arrival_window());
    stream.key_server.iter_mut().for_each(|server| server.forget_expired(now));
    stream.former_relays.retain(|_, left_at| *left_at >= expired);
    for record in stream.views.values_mut() {
        record.keys.retain(|key| key.end.is_none_or(|end| end.at >= horizon));
    }
    stream.views.retain(|_, record| !record.keys.is_empty());
    for reader in stream.readers.values_mut() {
        reader.intervals.retain(|held| {
            held.closed_at.is_none_or(|at| at >= horizon) && stream.views.contains_key(&held.interval.view)
        });
    }
    let keys = stream.views.values().flat_map(|record| &record.keys);
    let needed: BTreeSet<Digest> = keys.flat_map(|key| added_key_names(&key.stack)).collect();
    for publisher in stream.publishers.values_mut() {
        publisher.module_keys.retain(|name, _| needed.contains(name));
        publisher.replaced_keys.retain(|replaced| replaced.at >= horizon);
        publisher.former.retain(|right| right.closed.at >= horizon);
    }
    stream.publishers.retain(|_, publisher| publisher.current.is_some() || !publisher.former.is_empty());
}
