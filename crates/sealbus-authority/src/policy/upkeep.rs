//! What time does to streams: scheduled rotation, and forgetting what nothing retained can need.

use std::collections::BTreeSet;
use std::time::Duration;

use sealbus_crypto::Digest;
use sealbus_model::{StreamId, Time};

use super::runs::added_key_names;
use super::signing_keys::make_foreign_rotation;
use super::tables::{GrantTag, IntervalRecord, NARROWING_GRACE, OWNER, PrefixRecord, Stream, StreamTag};
use crate::audit::tables::AlarmCause;
use crate::state::{Change, Draft, State};

/// The least time for which a run stays listed after it has ended.
const MIN_LISTING: Duration = Duration::from_secs(60);

/// When a grant, and when a stream, next needs attention.
pub(crate) fn policy_deadlines(state: &State) -> impl Iterator<Item = Time> {
    let grant = state.grants.tagged_between(GrantTag::Until(Time::MIN), GrantTag::Until(Time::MAX)).next();
    let stream = state.streams.tagged_between(StreamTag::Due(Time::MIN), StreamTag::Due(Time::MAX)).next();
    grant.and_then(|(.., grant)| grant.until).into_iter().chain(stream.and_then(|(.., stream)| stream.next_deadline()))
}

/// Rotates the keys that are due, and ends the crossings whose time is up. The end of the draft sees to expired rights
/// and late cutoffs.
pub(crate) fn meet_stream_deadlines(draft: &mut Draft<'_>) {
    let (state, now) = (draft.state.clone(), draft.now);
    for stream in state.streams_due(now) {
        if stream.rotation_time().is_some_and(|due| due <= now) {
            draft.streams_to_rotate.insert(stream.id);
            draft.changes.push(Change::Rotated { stream: stream.name.clone() });
        }
        make_foreign_rotation(draft, stream.id);
        draft.state.streams.edit(OWNER).update(&stream.id, |changed| {
            for id in stream.members_due(now) {
                changed.readers.update(&id, |reader| {
                    let withdrawals = reader.intervals.iter_mut().flat_map(|held| &mut held.withdrawal);
                    withdrawals.for_each(|one| one.is_crossing &= now < one.at + NARROWING_GRACE);
                });
            }
        });
    }
}

/// Forgets old keys, readers and runs. It looks at every stream.
pub(crate) fn sweep_streams(draft: &mut Draft<'_>) {
    let (ids, now): (Vec<StreamId>, _) = (draft.state.streams.keys().copied().collect(), draft.now);
    ids.iter().for_each(|id| make_foreign_rotation(draft, *id));
    // Forgetting cannot be undone, so it waits while the clock is in doubt.
    if draft.state.alarms().any(|(_, alarm)| alarm.cause == AlarmCause::ClockJumped { is_forward: true }) {
        return;
    }
    for id in ids {
        draft.state.streams.edit(OWNER).update(&id, |stream| forget_unneeded(stream, now));
        let stream = &draft.state.streams[&id];
        let listed_since = now - stream.settings.retention.time.max(MIN_LISTING);
        draft.state.runs.edit(OWNER).update(&id, |runs| runs.forget(listed_since, stream));
    }
    draft.state.runs.edit(OWNER).retain(|_, runs| !runs.0.is_empty());
}

/// Drops the keys, views, intervals, lost rights, former leases and former relays that no retained event can need.
fn forget_unneeded(stream: &mut Stream, now: Time) {
    let (horizon, expired) = (now - stream.key_memory(), now - stream.facts().late_arrival_window());
    stream.key_server.iter_mut().for_each(|server| server.forget_expired(now));
    stream.former_leases.retain(|(shortened_at, _)| *shortened_at >= horizon);
    stream.former_relays.retain(|_, left_at| *left_at >= expired);
    stream.views.update_where(
        |record| record.keys.values().any(|key| key.end.is_some_and(|end| end.at < horizon)),
        |_, record| record.keys.retain(|_, key| key.end.is_none_or(|end| end.at >= horizon)),
    );
    stream.views.retain(|_, record| !record.keys.is_empty());
    let is_spent = |record: &PrefixRecord| record.raises.get(1).is_some_and(|next| next.at < horizon);
    stream.prefixes.update_where(is_spent, |_, record| {
        while is_spent(record) {
            record.raises.remove(0);
            record.known_from = record.raises[0].policy;
        }
    });
    // A new key of its view starts a prefix at zero again.
    let first_key = |view| stream.views.get(&view)?.keys.values().next().map(|key| key.from_policy);
    stream.prefixes.retain(|_, record| {
        record.erased.is_some() || first_key(record.view).is_some_and(|first| first < record.raised_by(u64::MAX))
    });
    let is_needed = |held: &IntervalRecord| {
        held.closed_at.is_none_or(|at| at >= horizon) && stream.views.contains_key(&held.interval.view)
    };
    stream.readers.update_where(|one| !one.intervals.iter().all(is_needed), |_, one| one.intervals.retain(is_needed));
    let needed: BTreeSet<Digest> = stream.keys().flat_map(|key| added_key_names(&key.stack)).collect();
    stream.publishers.update_where(
        |one| {
            !(one.module_keys.is_empty()
                && one.replaced_keys.is_empty()
                && one.former.is_empty()
                && one.reach.len() < 2)
        },
        |_, publisher| {
            publisher.module_keys.retain(|name, _| needed.contains(name));
            publisher.replaced_keys.retain(|replaced| replaced.at >= horizon);
            publisher.former.retain(|right| right.closed.at >= horizon);
            publisher.reach.retain(|reach| reach.end.is_none_or(|end| end.at >= horizon));
        },
    );
    stream.publishers.retain(|_, publisher| publisher.current.is_some() || !publisher.former.is_empty());
}
