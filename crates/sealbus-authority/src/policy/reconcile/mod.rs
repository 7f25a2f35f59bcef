//! Reconciling: from grants to views, keys and access intervals.
//!
//! Two rules keep views apart. A view's key changes whenever a reader joins it or leaves it. And a reader is given
//! exactly the key versions that overlap the access intervals that its grants still cover.

mod history;
mod intervals;
mod publishers;
mod readers;
mod views;

use sealbus_crypto::Entropy;
use sealbus_model::{Action, FilterRules, Grant, StreamId, Time, View};
use views::Reconciler;

use crate::modes::hash_broker_policy;
use crate::policy::access::{GrantsByHolder, own_view};
use crate::policy::tables::{OWNER, PolicyStamp, Stream, is_subgrant};
use crate::state::{Draft, State};

/// Brings every stream's views, keys, readers and publishers into line with the grants and the members.
pub(crate) fn reconcile_streams(draft: &mut Draft<'_>) {
    let subgrants = draft.state.subgrants(draft.now);
    for id in draft.state.streams.keys().copied().collect::<Vec<_>>() {
        let rotate_all = draft.streams_to_rotate.contains(&id);
        let stream = reconcile(&draft.state, &subgrants, id, rotate_all, draft.now, draft.entropy);
        draft.state.streams.edit(OWNER).insert(id, stream.into());
    }
}

/// The stream as its grants and the members require it to be. Its policy version rises if anything has changed.
fn reconcile(
    state: &State,
    subgrants: &[Grant],
    id: StreamId,
    rotate_all: bool,
    now: Time,
    entropy: &mut dyn Entropy,
) -> Stream {
    let before = &state.streams[&id];
    let stamp = PolicyStamp { policy: before.policy + 1, at: now };
    let live = before.live().map(|(id, record, _)| (record.view.to_string(), id)).collect();
    let (wanted, stale, partners_views) = Default::default();
    let mut work = Reconciler { stream: Stream::clone(before), stamp, live, wanted, stale, partners_views };
    work.want(&View::full());
    work.reconcile_generation(rotate_all, entropy);

    let subscribe = GrantsByHolder::on(state, subgrants, before, Action::Subscribe, now);
    subscribe
        .all()
        .filter(|grant| !is_subgrant(grant))
        .for_each(|grant| _ = work.want(&before.settings.sealed_view(&own_view(grant))));
    work.reconcile_readers(state, &subscribe);
    for grant in subscribe.all().filter(|grant| is_subgrant(grant)) {
        work.want_for(grant.who.domain(), &own_view(grant));
    }
    work.reconcile_publishers(state, &GrantsByHolder::on(state, subgrants, before, Action::Publish, now));
    work.reconcile_keys(rotate_all, entropy);

    let mut stream = work.stream;
    stream.rules = FilterRules::V2;
    stream.broker_policy_hash = hash_broker_policy(state, &stream);
    if stream != **before {
        stream.policy = stamp.policy;
        if rotate_all || stream.is_narrower_than(before) {
            let mut id = [0; 8];
            entropy.fill(&mut id);
            stream.lineage.push(u64::from_be_bytes(id));
        }
    }
    stream
}
