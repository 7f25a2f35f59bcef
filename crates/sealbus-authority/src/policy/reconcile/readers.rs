//! Giving each member the view that its grants add up to.

use std::collections::BTreeSet;

use sealbus_crypto::builtin::pairwise;
use sealbus_model::{Action, NodeId, Principal, View, ViewId};
use sealbus_proto::wire::snapshot::AccessInterval;

use super::Visit;
use super::views::Reconciler;
use crate::policy::access::StreamGrants;
use crate::policy::tables::{IntervalRecord, ReaderRecord, ReaderTag};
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
            let mut want = |view: &View| match node.name.domain() {
                home if home == state.domain() => self.want(&self.stream.settings.sealed_view(view)),
                partner => self.want_for(partner, view),
            };
            let Some(id) = want(&access.view) else { continue };
            let filled_views = access.filled_views().filter_map(|view| want(&view)).filter(|own| *own != id).collect();
            let earlier =
                former.get(&node.id).or_else(|| former.get(&self.sibling_to_follow(state, node, &former, &departed)?));
            let mut reader = earlier.map(|reader| ReaderRecord::clone(reader)).unwrap_or(ReaderRecord {
                granted_since: self.stamp.policy,
                granted_at: Some(self.stamp.at),
                ..ReaderRecord::default()
            });
            reader.was_pinned |= access.grants.iter().any(|grant| grant.pin.is_some());
            self.move_reader(&mut reader, id, self.stream.settings.mesh.is_some().then(|| access.view.clone()));
            self.reconcile_past(&mut reader, id, &access);
            self.stream.readers.insert(node.id, ReaderRecord { until: access.until, filled_views, ..reader });
            kept.insert(node.id);
        }
        for id in visit.ids.difference(&kept) {
            let Some(reader) = self.stream.readers.remove(id) else { continue };
            self.stale.extend(reader.current_interval().map(|held| held.interval.view));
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

    /// Closes the reader's present interval and opens one on `view`, unless it is already there.
    fn move_reader(&mut self, reader: &mut ReaderRecord, view: ViewId, granted: Option<View>) {
        match reader.intervals.iter_mut().find(|held| held.interval.to.is_none()) {
            Some(open) if open.interval.view == view && open.granted == granted => return,
            Some(open) => {
                (open.interval.to, open.closed_at) = (Some(self.stamp.policy), Some(self.stamp.at));
                self.stale.insert(open.interval.view);
            }
            None => {}
        }
        let interval = AccessInterval { view, from: self.stamp.policy, to: None };
        // Most readers never have a second.
        reader.intervals.reserve_exact(1);
        reader.intervals.push(IntervalRecord {
            interval,
            closed_at: None,
            is_history: false,
            granted,
            withdrawal: None,
        });
        self.stale.insert(view);
    }
}
