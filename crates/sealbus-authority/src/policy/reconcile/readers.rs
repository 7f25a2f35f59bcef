//! Giving each member the view that its grants add up to.

use std::collections::BTreeSet;

use sealbus_crypto::builtin::pairwise;
use sealbus_model::{Action, View, ViewId};
use sealbus_proto::wire::snapshot::AccessInterval;

use super::Visit;
use super::views::Reconciler;
use crate::policy::access::StreamGrants;
use crate::policy::tables::{IntervalRecord, ReaderRecord, ReaderTag};
use crate::state::State;

impl Reconciler {
    /// Rebuilds the visited members' records as readers. The views that they join or leave become stale.
    pub(super) fn reconcile_readers(&mut self, state: &State, visit: &Visit<'_>, grants: &StreamGrants<'_>) {
        let former = self.stream.readers.clone();
        let has_other_reader =
            |view: &ViewId| former.tagged(ReaderTag::Reads(*view)).any(|(id, _)| !visit.ids.contains(id));
        self.wanted.extend(self.live.values().copied().filter(has_other_reader));
        let granted: Vec<_> = visit.present.iter().filter_map(|node| Some((node, grants.access(*node)?))).collect();
        let mut kept = BTreeSet::new();
        // Another domain's new members cannot be refused. Past the limit they wait, and displace nobody.
        let limit = if self.stream.settings.stack.is_pairwise() { pairwise::MAX_READERS } else { usize::MAX };
        let mut room = limit.saturating_sub(granted.iter().filter(|(node, _)| former.contains_key(&node.id)).count());
        for (node, access) in granted {
            if !former.contains_key(&node.id) {
                let Some(left) = room.checked_sub(1) else { continue };
                room = left;
            }
            let wanted = match node.name.domain() {
                home if home == state.domain() => self.want(&self.stream.settings.sealed_view(&access.view)),
                partner => self.want_for(partner, &access.view),
            };
            let Some(id) = wanted else { continue };
            let mut reader = former.get(&node.id).map(|reader| ReaderRecord::clone(reader)).unwrap_or(ReaderRecord {
                granted_since: self.stamp.policy,
                granted_at: Some(self.stamp.at),
                ..ReaderRecord::default()
            });
            self.move_reader(&mut reader, id, self.stream.settings.mesh.is_some().then(|| access.view.clone()));
            self.reconcile_past(&mut reader, id, &access);
            self.stream.readers.insert(node.id, ReaderRecord { until: access.until, ..reader });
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
