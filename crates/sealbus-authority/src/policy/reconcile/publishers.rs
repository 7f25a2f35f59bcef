//! Giving each member the right to publish that its grants add up to.

use std::collections::BTreeMap;

use sealbus_model::{Action, FilterRules, NodeId, NodeName, View};
use sealbus_proto::carrier::CutoffScan;

use super::views::Reconciler;
use crate::policy::access::{EffectiveAccess, GrantsByHolder};
use crate::policy::tables::LostRight;
use crate::state::State;

impl Reconciler {
    /// Updates what each publisher may publish, and records each right that one loses, so that its runs get a cutoff.
    pub(super) fn reconcile_publishers(&mut self, state: &State, grants: &GrantsByHolder<'_>) {
        let joined = state.everyone().filter(|node| node.keys.is_some());
        let mut current: BTreeMap<NodeId, EffectiveAccess<'_>> =
            joined.filter_map(|node| Some((node.id, grants.access(node)?))).collect();
        let cutoff_scan = self.stream.is_in_jetstream().then(|| CutoffScan::id(self.stream.id));
        current.keys().for_each(|id| _ = self.stream.publishers.entry(*id).or_default());
        for (id, publisher) in &mut self.stream.publishers {
            let (allowed, until) = current.remove(id).map(|access| (access.view, access.until)).unzip();
            publisher.until = until.flatten();
            let earlier = std::mem::replace(&mut publisher.current, allowed.clone());
            if earlier.is_none() && allowed.is_some() {
                publisher.since = self.stamp.policy;
            }
            // New rules can narrow any filter, so what was stored under the old ones gets a cutoff, as for a lost
            // right.
            let has_new_rules = self.stream.rules != FilterRules::V2 && self.stream.key_server.is_none();
            let is_lost = |earlier: &View| {
                !allowed.is_some_and(|allowed| allowed.includes(earlier))
                    || (has_new_rules && earlier.scopes().iter().any(|scope| scope.filter.is_some()))
            };
            if let Some(lost) = earlier.filter(is_lost) {
                let since = std::mem::replace(&mut publisher.since, self.stamp.policy);
                // A mesh has no log in which to find a cutoff. Its peers drop all that comes after the denial.
                if let Some(server) = &mut self.stream.key_server {
                    server.deny(*id, Action::Publish, since, self.stamp.at);
                    continue;
                }
                // A publisher can have reached only its own domain's relays, so no other relay has a say in where it
                // stopped.
                let home = state.member(*id).map(|member| member.name.domain());
                let is_at_home = |relay: &NodeId| {
                    self.stream.settings.broker.is_some() || state.relay_name(*relay).map(NodeName::domain) == home
                };
                let relays =
                    publisher.origins.iter().chain(self.stream.former_relays.keys()).chain(&self.stream.copy_relays);
                publisher.former.push(LostRight {
                    allowed: lost,
                    rules: self.stream.rules,
                    closed: self.stamp,
                    was_revoked: publisher.current.is_none(),
                    cutoff: None,
                    awaited_relays: match cutoff_scan.filter(|_| state.node(*id).is_some()) {
                        Some(scan) => [scan].into(),
                        None => relays.copied().filter(is_at_home).collect(),
                    },
                    last_finished: state
                        .runs_of(self.stream.id, *id)
                        .filter(|run| run.end_sealed_at.is_some())
                        .max_by_key(|run| run.ended_at)
                        .map(|run| run.run),
                    has_told_runs: false,
                    reported: None,
                });
            }
        }
    }
}
