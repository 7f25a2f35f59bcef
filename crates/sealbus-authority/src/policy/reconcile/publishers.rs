//! Giving each member the right to publish that its grants add up to.

use sealbus_model::{Action, FilterRules, NodeId, NodeName, View};
use sealbus_proto::carrier::CutoffScan;

use super::Visit;
use super::views::Reconciler;
use crate::policy::access::{EffectiveAccess, StreamGrants};
use crate::policy::tables::{LostRight, PublisherRecord, Reach};
use crate::state::State;

impl Reconciler {
    /// Updates what each visited member may publish.
    pub(super) fn reconcile_publishers(&mut self, state: &State, visit: &Visit<'_>, grants: &StreamGrants<'_>) {
        for id in &visit.ids {
            let access =
                state.present_member(*id).filter(|node| node.keys.is_some()).and_then(|node| grants.access(node));
            let known = self.stream.publishers.get(id).map(|publisher| PublisherRecord::clone(publisher));
            if let Some(mut publisher) = known.or_else(|| access.is_some().then(PublisherRecord::default)) {
                self.reconcile_publisher(state, *id, &mut publisher, access);
                self.stream.publishers.insert(*id, publisher);
            }
        }
    }

    /// Gives a publisher its access, and records any right that it loses, so that its runs get a cutoff.
    fn reconcile_publisher(
        &mut self,
        state: &State,
        id: NodeId,
        publisher: &mut PublisherRecord,
        access: Option<EffectiveAccess<'_>>,
    ) {
        let (allowed, until) = access.map(|access| (access.view, access.until)).unzip();
        publisher.until = until.flatten();
        let split = self.stream.settings.partition_by.as_ref().zip(allowed.as_ref());
        let prefixes = split.map(|(fields, allowed)| fields.split(allowed).prefixes).unwrap_or_default();
        if prefixes != publisher.prefixes() {
            publisher.reach.last_mut().map(|reach| reach.end.get_or_insert(self.stamp));
            publisher.reach.extend((!prefixes.is_empty()).then_some(Reach {
                prefixes,
                from: self.stamp.policy,
                end: None,
            }));
        }
        let earlier = std::mem::replace(&mut publisher.current, allowed.clone());
        if earlier.is_none() && allowed.is_some() {
            publisher.since = self.stamp.policy;
        }
        // New rules can narrow any filter, so what was stored under the old ones gets a cutoff, as for a lost right.
        let has_new_rules = self.stream.rules != FilterRules::V2 && self.stream.key_server.is_none();
        let is_lost = |earlier: &View| {
            !allowed.is_some_and(|allowed| allowed.includes(earlier))
                || (has_new_rules && earlier.scopes().iter().any(|scope| scope.filter.is_some()))
        };
        let Some(lost) = earlier.filter(is_lost) else { return };
        let since = std::mem::replace(&mut publisher.since, self.stamp.policy);
        // A mesh has no log in which to find a cutoff. Its peers drop all that comes after the denial.
        if let Some(server) = &mut self.stream.key_server {
            return server.deny(id, Action::Publish, since, self.stamp.at);
        }
        // A publisher can have reached only its own domain's relays, so no other relay has a say in where it stopped.
        let home = state.member(id).map(|member| member.name.domain());
        let is_at_home = |relay: &NodeId| {
            self.stream.settings.broker.is_some() || state.relay_name(*relay).map(NodeName::domain) == home
        };
        let relays = publisher.origins.iter().chain(self.stream.former_relays.keys()).chain(&self.stream.copy_relays);
        let finished = state.all_runs_of(self.stream.id, id).filter(|run| run.end_sealed_at.is_some());
        publisher.former.push(LostRight {
            allowed: lost,
            rules: self.stream.rules,
            closed: self.stamp,
            was_revoked: publisher.current.is_none(),
            cutoff: None,
            awaited_relays: match self.stream.is_in_jetstream() && state.node(id).is_some() {
                true => [CutoffScan::id(self.stream.id)].into(),
                false => relays.copied().filter(is_at_home).collect(),
            },
            last_finished: finished.max_by_key(|run| (run.ended_at, run.serial)).map(|run| run.run),
            has_told_runs: false,
            reported: None,
        });
    }
}
