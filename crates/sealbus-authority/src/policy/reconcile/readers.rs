//! Giving each member the view that its grants add up to.

use std::collections::BTreeSet;

use sealbus_crypto::builtin::pairwise;
use sealbus_model::{Action, NodeId, Principal, SplitView, View, ViewId};

use super::Visit;
use super::views::{Reconciler, Slice};
use crate::policy::access::StreamGrants;
use crate::policy::tables::{ReaderRecord, ReaderTag};
use crate::state::{Member, Records, State};

impl Reconciler {
    /// Rebuilds the visited members' records as readers. The views that they join or leave become stale.
    pub(super) fn reconcile_readers(&mut self, state: &State, visit: &Visit<'_>, grants: &StreamGrants<'_>) {
        let former = self.stream.readers.clone();
        let has_other_reader =
            |view: &ViewId| former.tagged(ReaderTag::Reads(*view)).any(|(id, _)| !visit.ids.contains(id));
        self.wanted.extend(self.live.values().copied().filter(has_other_reader));
        let granted: Vec<_> = visit.present.iter().filter_map(|node| Some((node, grants.access(*node)?))).collect();
        let mut kept = BTreeSet::new();
        let departed = visit.ids.iter().filter(|id| state.present_member(**id).is_none());
        let departed: BTreeSet<_> = departed.filter_map(|id| Some((state.member(*id)?.member_id, *id))).collect();
        // Another domain's new members cannot be refused. Past the limit they wait, and displace nobody.
        let limit = if self.stream.settings.stack.is_pairwise() { pairwise::MAX_READERS } else { usize::MAX };
        let mut room = limit.saturating_sub(granted.iter().filter(|(node, _)| former.contains_key(&node.id)).count());
        for (node, access) in granted {
            if !former.contains_key(&node.id) {
                let Some(left) = room.checked_sub(1) else { continue };
                room = left;
            }
            let own_views = Vec::from_iter(access.own_views(&self.stream.settings));
            let mut want = |granted: &View| {
                let SplitView { view, prefixes } = self.stream.settings.split(granted);
                let view = match node.name.domain() {
                    home if home == state.domain() => self.want(&view),
                    partner => self.want_for(partner, &view),
                };
                Some(Slice { view: view?, prefixes })
            };
            let Some(slice) = want(&access.view) else { continue };
            let filled_views =
                own_views.iter().filter_map(want).map(|own| own.view).filter(|own| *own != slice.view).collect();
            let earlier =
                former.get(&node.id).or_else(|| former.get(&self.sibling_to_follow(state, node, &former, &departed)?));
            let mut reader = earlier.map(|reader| ReaderRecord::clone(reader)).unwrap_or(ReaderRecord {
                granted_since: self.stamp.policy,
                granted_at: Some(self.stamp.at),
                ..ReaderRecord::default()
            });
            reader.was_pinned |= access.grants.iter().any(|grant| grant.pin.is_some());
            self.move_reader(&mut reader, &slice, &access.view);
            self.reconcile_past(&mut reader, &slice, &access);
            self.stream.readers.insert(node.id, ReaderRecord { until: access.until, filled_views, ..reader });
            kept.insert(node.id);
        }
        for id in visit.ids.difference(&kept) {
            let Some(reader) = self.stream.readers.remove(id) else { continue };
            reader.current_interval().inspect(|held| self.make_stale(held.interval.view, &held.prefixes));
            if let Some(server) = &mut self.stream.key_server {
                server.deny(*id, Action::Subscribe, reader.granted_since, self.stamp.at);
            }
        }
    }

    /// The node of the same member whose record a new reader begins with, so that it has the same past and no key
    /// changes. `departed` has the nodes that this change has ended, each after its member's id.
    fn sibling_to_follow(
        &self,
        state: &State,
        node: &Member<'_>,
        former: &Records<NodeId, ReaderRecord>,
        departed: &BTreeSet<(NodeId, NodeId)>,
    ) -> Option<NodeId> {
        let [first, last] = [0, u8::MAX].map(|byte| (node.member_id, NodeId::from_bytes([byte; 16])));
        let gone = departed.range(first..=last).filter_map(|(_, id)| state.member(*id));
        let siblings = state.members_with(&Principal::Member(node.name.clone())).chain(gone);
        let siblings = siblings.filter(|other| (other.member_id, other.name) == (node.member_id, node.name));
        let sibling =
            siblings.map(|other| other.id).filter(|id| former.get(id).is_some_and(|one| !one.was_pinned)).min()?;
        // A batch under `pairwise-mac` convinces only the nodes that were readers then.
        let has_tags = self.stream.views.values().any(|record| record.last_pairwise_version().is_some());
        (!has_tags).then_some(sibling)
    }

    /// Closes the reader's present interval and opens one on `slice`, unless it is already there.
    fn move_reader(&mut self, reader: &mut ReaderRecord, slice: &Slice, granted: &View) {
        let mut next = self.interval_on(slice, granted, self.stamp.policy, None);
        self.stream.settings.mesh.is_some().then(|| next.granted = Some(granted.clone()));
        match reader.intervals.iter_mut().find(|held| held.interval.to.is_none()) {
            // Other grants that come to the same prefixes need no other keys.
            Some(open)
                if open.interval.view == slice.view
                    && open.prefixes == slice.prefixes
                    && !slice.prefixes.is_empty() =>
            {
                return open.granted = next.granted;
            }
            Some(open) if open.interval.view == slice.view && open.granted == next.granted => return,
            Some(open) => {
                (open.interval.to, open.closed_at) = (Some(self.stamp.policy), Some(self.stamp.at));
                self.make_stale(open.interval.view, &open.prefixes);
            }
            None => {}
        }
        // Most readers never have a second.
        reader.intervals.reserve_exact(1);
        reader.intervals.push(next);
        self.make_stale(slice.view, &slice.prefixes);
    }
}
