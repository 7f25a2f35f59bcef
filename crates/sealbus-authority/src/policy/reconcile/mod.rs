//! Reconciling: from grants to views, keys and access intervals.
//!
//! Two rules keep readers apart. The key of a view, or of a prefix, changes whenever a reader joins it or leaves it. And a reader is given
//! exactly the key versions that overlap the access intervals that its grants still cover.
//!
//! One member's record never depends on another member's, unless the stream is at a limit. So it is enough to visit the
//! members that a change has touched.

mod history;
mod intervals;
mod publishers;
mod readers;
mod views;

use std::collections::BTreeSet;

use sealbus_crypto::Entropy;
use sealbus_model::{Action, FilterRules, Grant, NodeId, Time, View};
use sealbus_proto::wire::snapshot::PolicyHead;
use views::{Reconciler, hard_max_views};

use crate::modes::hash_broker_policy;
use crate::policy::access::{StreamGrants, distinct_grants, holders_of, in_order, standing_view};
use crate::policy::tables::{OWNER, PolicyMark, PolicyStamp, Stream, differs_for_all};
use crate::state::{Draft, Extent, Member, State, Touched};

/// The members at which one reconciliation looks.
struct Visit<'a> {
    /// Those that are present, in the order of [`State::everyone`].
    present: Vec<Member<'a>>,
    /// Those, and any that have been revoked or have left.
    ids: BTreeSet<NodeId>,
}

/// Brings the touched streams' views, keys, readers and publishers into line with the grants and the members.
pub(crate) fn reconcile_streams(draft: &mut Draft<'_>, touched: &Touched) {
    for (id, extent) in touched.iter() {
        let rotate_all = draft.streams_to_rotate.contains(&id);
        let stream = &draft.state.streams[&id];
        let added =
            draft.state.grant_changes(&draft.before).filter(|(grant, is_new)| *is_new && grant.stream == stream.name);
        let added = Vec::from_iter(added.filter(|_| stream.settings.partition_by.is_some()).map(|(grant, _)| grant));
        let stream = reconcile(&draft.state, stream, (extent, &added), rotate_all, draft.now, draft.entropy);
        draft.state.streams.edit(OWNER).insert(id, stream);
    }
}

/// Records that the next head brings each policy version that is new.
pub(crate) fn date_new_policies(draft: &mut Draft<'_>) {
    let (state, head) = (draft.state.clone(), next_head(&draft.state));
    for (old, new) in state.stream_changes(&draft.before) {
        if let Some(new) = new.filter(|new| old.is_none_or(|old| old.policy != new.policy)) {
            draft.state.streams.edit(OWNER).update(&new.id, |stream| {
                stream.policy_head = head;
                let mark = stream.settings.partition_by.as_ref().map(|_| PolicyMark { policy: new.policy, head });
                let Some(old) = old.filter(|old| !differs_for_all(old, new)) else {
                    return stream.changed_for_all = mark;
                };
                for (id, ..) in new.publishers.changes_since(&old.publishers) {
                    stream.publishers.update(id, |publisher| publisher.changed = mark);
                }
            });
        }
    }
}

/// The number of the head that will bring the draft's changes.
pub(super) fn next_head(state: &State) -> u64 {
    PolicyHead::rank_of(state.head()).number + 1
}

/// The stream as its grants and the members require it to be. Its policy version rises if anything has changed.
/// If it is partitioned, `added` has the grants on it that are new.
fn reconcile(
    state: &State,
    before: &Stream,
    (extent, added): (&Extent, &[&Grant]),
    rotate_all: bool,
    now: Time,
    entropy: &mut dyn Entropy,
) -> Stream {
    let (stamp, subgrants) =
        (PolicyStamp { policy: before.policy + 1, at: now }, state.subgrants_on(&before.name, now));
    // The limit of `pairwise-mac` makes readers depend on each other, and a new generation cannot be made twice.
    let must_visit_all = before.settings.stack.is_pairwise()
        || (before.settings.mesh.is_some() && (rotate_all || before.key_server.is_none()))
        || before.live().count() >= hard_max_views(before);
    let extent = if must_visit_all && matches!(extent, Extent::Members(_)) { &Extent::Holders } else { extent };
    let visit = Visit::new(state, before, &subgrants, extent, now);

    let mut work = Reconciler::new(before, stamp);
    work.want(&View::full());
    work.reconcile_generation(rotate_all, entropy);
    // A partitioned stream may have a grant for each of very many members. Their holders keep those views alive.
    let takes_holders_word = before.settings.partition_by.is_some() && matches!(extent, Extent::Members(_));
    let grants = if takes_holders_word { added.to_vec() } else { distinct_grants(state, before) };
    grants.into_iter().filter_map(|grant| standing_view(&before.settings, grant)).for_each(|view| _ = work.want(&view));
    let subscribe = StreamGrants::new(state, &subgrants, &before.name, Action::Subscribe, now);
    work.reconcile_readers(state, &visit, &subscribe);
    for grant in subscribe.subgrants() {
        standing_view(&before.settings, grant).map(|view| work.want_for(grant.who.domain(), &view));
    }
    let mut grants = state.grants_on(&before.name, Time::MIN);
    while takes_holders_word
        && work.wanted.len() < work.live.len()
        && let Some(grant) = grants.next()
    {
        standing_view(&before.settings, grant).map(|view| work.want(&view));
    }
    if work.wanted.len() >= hard_max_views(before) && matches!(extent, Extent::Members(_)) {
        return reconcile(state, before, (&Extent::Holders, added), rotate_all, now, entropy);
    }
    work.reconcile_publishers(state, &visit, &StreamGrants::new(state, &subgrants, &before.name, Action::Publish, now));
    work.reconcile_keys(rotate_all, entropy);
    work.reconcile_generations(next_head(state));

    let mut stream = work.stream;
    stream.rules = FilterRules::V2;
    stream.broker_policy_hash = hash_broker_policy(state, &stream);
    if stream != *before {
        stream.policy = stamp.policy;
        // A prefix's generation shows publishers by itself that a policy has lost a narrowing.
        let concerns_all = stream.settings.partition_by.is_none() || stream.views != before.views;
        if rotate_all || (concerns_all && stream.is_narrower_than(before)) {
            let mut id = [0; 8];
            entropy.fill(&mut id);
            stream.lineage.push(u64::from_be_bytes(id));
        }
    }
    stream
}

impl<'a> Visit<'a> {
    fn new(state: &'a State, stream: &Stream, subgrants: &[Grant], extent: &Extent, now: Time) -> Self {
        let (known, named): (BTreeSet<NodeId>, Vec<Member<'_>>) = match extent {
            // Other domains' members share a limit on views, so they are always visited together.
            Extent::Members(ids) => (
                ids.clone(),
                holders_of(state, state.foreign_grants_on(&stream.name, now).into_iter().chain(subgrants)),
            ),
            Extent::Holders => (
                stream.members().chain(state.admin().map(|admin| admin.id)).collect(),
                holders_of(state, state.grants_on(&stream.name, now).chain(subgrants)),
            ),
            Extent::Everyone => (stream.members().collect(), state.everyone().collect()),
        };
        let present = in_order(state, known.iter().filter_map(|id| state.present_member(*id)).chain(named));
        Self { ids: present.iter().map(|member| member.id).chain(known).collect(), present }
    }
}
