//! The subscription table, and the matcher over it.
//!
//! Filters are indexed by the view that their subscriber reads, since each view has its own projection of an event.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use sealbus_model::{Filter, MatchIndex, NodeId, ParsedEvent, Time, TrafficShape, ViewId};

use super::Outbox;
use super::load;
use super::project::{Projector, label, without_numbers};
use super::scan::ScanOutput;
use super::subscription::{ServedSubscription, SubscriptionId};
use crate::subscribe::Delivery;
use crate::wire::broker::{
    BrokerPolicy, BrokerReader, ControlMessage, Load, MAX_SUBSCRIPTIONS, WithdrawnBatch, filters_fit,
};
use crate::wire::data::RelayError;
use crate::wire::position::InitialAccess;
use crate::wire::snapshot::WithdrawnInterval;

/// All the subscriptions to one stream, with an index of their filters for each view.
pub struct SubscriptionTable {
    policy: Arc<BrokerPolicy>,
    subscriptions: HashMap<SubscriptionId, ServedSubscription>,
    indexes: BTreeMap<ViewId, MatchIndex<SubscriptionId>>,
    /// The subscriptions of other domains' members. Their own brokers match for them, so each is sent all that it may
    /// see.
    foreign: BTreeSet<SubscriptionId>,
    /// How many subscriptions each member has.
    counts: HashMap<NodeId, usize>,
    /// The policy version from which every subscription reads the view that it is indexed under.
    settled_from: u64,
    /// The most withdrawn intervals that any reader has.
    most_withdrawn: usize,
}

impl SubscriptionTable {
    pub fn new(policy: Arc<BrokerPolicy>) -> Self {
        let (subscriptions, indexes, foreign, counts) = Default::default();
        Self {
            most_withdrawn: most_withdrawn(&policy),
            policy,
            subscriptions,
            indexes,
            foreign,
            counts,
            settled_from: 0,
        }
    }

    pub(super) fn shape(&self) -> Option<TrafficShape> {
        self.policy.stream.broker.and_then(|mode| mode.shape)
    }

    /// Returns the member's rights, if `peer` may use them now and knows the stream's shape.
    pub fn reader(
        &self,
        [peer, member]: [NodeId; 2],
        shape: Option<TrafficShape>,
        now: Time,
    ) -> Result<Arc<BrokerReader>, RelayError> {
        let is_proxied = peer == *self.policy.proxies.get(&member).unwrap_or(&member);
        let holds = |reader: &&Arc<BrokerReader>| {
            is_proxied && reader.foreign.is_some() == (peer != member) && reader.until.is_none_or(|until| now < until)
        };
        let denied = RelayError::Denied { policy: self.policy.stream.policy };
        let reader = self.policy.readers.get(&member).filter(holds).ok_or(denied)?;
        if shape == self.shape() { Ok(reader.clone()) } else { Err(RelayError::Changed) }
    }

    /// Adds a subscription. It has no filters, and matches nothing, until `change`.
    pub fn add(&mut self, id: SubscriptionId, mut subscription: ServedSubscription) -> Result<(), RelayError> {
        subscription.opened_policy = self.policy.stream.policy;
        let count = self.counts.entry(subscription.parties[1]).or_default();
        (*count < MAX_SUBSCRIPTIONS + subscription.reader.max_nodes as usize)
            .then(|| *count += 1)
            .ok_or(RelayError::TooMany)?;
        self.settled_from = self.settled_from.max(subscription.index_view().1);
        self.foreign.extend(subscription.reader.foreign.as_ref().map(|_| id));
        self.subscriptions.insert(id, subscription);
        Ok(())
    }

    /// Adds, replaces and deletes filters. If that would leave too many, nothing changes.
    pub fn change(&mut self, id: SubscriptionId, changes: BTreeMap<u32, Option<Filter>>) -> Result<(), RelayError> {
        let Some(subscription) = self.subscriptions.get_mut(&id).filter(|one| one.reader.foreign.is_none()) else {
            return Ok(());
        };
        let put = changes.iter().filter_map(|(number, filter)| Some((*number, filter.as_ref()?)));
        let put: Vec<_> = put.map(|(number, filter)| (number, filter, filter.to_string())).collect();
        let kept = subscription
            .filters
            .iter()
            .filter(|(number, _)| number.is_some_and(|number| !changes.contains_key(&number)));
        if !filters_fit(kept.map(|(_, (text, _))| text.len()).chain(put.iter().map(|(.., text)| text.len()))) {
            return Err(RelayError::TooMany);
        }
        let (index, filters) =
            (self.indexes.entry(subscription.index_view().0).or_default(), &mut subscription.filters);
        for (_, slot) in changes.keys().copied().map(Some).chain([None]).filter_map(|number| filters.remove(&number)) {
            index.remove(slot);
        }
        filters.extend(
            put.into_iter().map(|(number, filter, text)| (Some(number), (text.into(), index.insert(Some(filter), id)))),
        );
        if filters.is_empty() {
            filters.insert(None, ("".into(), index.insert(None, id)));
        }
        Ok(())
    }

    pub fn remove(&mut self, id: SubscriptionId) {
        let Some(subscription) = self.subscriptions.remove(&id) else { return };
        remove_from_index(&mut self.indexes, &subscription);
        self.foreign.remove(&id);
        let member = subscription.parties[1];
        if *self.counts.entry(member).and_modify(|count| *count -= 1).or_default() == 0 {
            self.counts.remove(&member);
        }
    }

    /// Applies a new policy, and moves filters to their new views. Call `expired` next, before anything is delivered.
    pub(super) fn set_policy(&mut self, policy: Arc<BrokerPolicy>) {
        for (id, subscription) in &mut self.subscriptions {
            let Some(reader) = policy.readers.get(&subscription.parties[1]) else { continue };
            let moves = reader.view_at(u64::MAX) != subscription.reader.view_at(u64::MAX);
            if moves {
                remove_from_index(&mut self.indexes, subscription);
            }
            subscription.reader = reader.clone();
            let (view, from) = subscription.index_view();
            self.settled_from = self.settled_from.max(from);
            for (number, (text, slot)) in subscription.filters.iter_mut().filter(|_| moves) {
                let filter: Option<Filter> = number.map(|_| text.parse().expect("a filter's text is a filter"));
                *slot = self.indexes.entry(view).or_default().insert(filter.as_ref(), *id);
            }
        }
        (self.most_withdrawn, self.policy) = (most_withdrawn(&policy), policy);
    }

    /// The subscriptions that may not go on, each with its refusal. One whose grant was interrupted is told so when it
    /// has begun again.
    pub(super) fn expired(&self, now: Time) -> Vec<(SubscriptionId, RelayError)> {
        let check = |one: &ServedSubscription| {
            let reader = self.reader(one.parties, one.shape, now)?;
            if reader.granted_since == one.access.granted_since { Ok(()) } else { Err(RelayError::Changed) }
        };
        self.subscriptions.iter().filter_map(|(id, one)| Some((*id, check(one).err()?))).collect()
    }

    pub(super) fn ids(&self) -> Vec<SubscriptionId> {
        self.subscriptions.keys().copied().collect()
    }

    pub(super) fn outbox(&self, id: SubscriptionId) -> Option<&Outbox> {
        self.subscriptions.get(&id).map(|one| &one.outbox)
    }

    pub(super) fn access(&self, id: SubscriptionId) -> Option<InitialAccess> {
        self.subscriptions.get(&id).map(|one| one.access)
    }

    pub(super) fn set_live(&mut self, id: SubscriptionId, is_live: bool) {
        self.subscriptions.entry(id).and_modify(|one| one.is_live = is_live);
    }

    /// Tells the outboxes of these subscriptions the most that `output` can have given them, if there is a shape.
    pub(super) fn expect<'a>(&self, ids: impl IntoIterator<Item = &'a SubscriptionId>, output: &ScanOutput) {
        let mut load = None::<Load>;
        for outbox in ids.into_iter().take_while(|_| self.shape().is_some()).filter_map(|id| self.outbox(*id)) {
            outbox.expect(*load.get_or_insert_with(|| load::worst_case(&self.policy, self.most_withdrawn, output)));
        }
    }

    /// Serves every live subscription. Returns those that can take no more.
    pub(super) fn deliver_live(&mut self, output: &ScanOutput) -> BTreeSet<SubscriptionId> {
        let mut served = BTreeSet::new();
        if output.has_notice() {
            // Notices are rare, and each subscription must have its notices and its events in their order, so each is
            // served alone.
            served.extend(self.subscriptions.iter().filter(|(_, one)| one.is_live).map(|(id, _)| *id));
        } else if let Some(header) = &output.header {
            served.extend(self.foreign.iter().filter(|id| self.subscriptions[id].is_live));
            if header.policy < self.settled_from {
                let losing = self
                    .subscriptions
                    .iter()
                    .filter(|(_, one)| one.is_live && one.withdrawn_intervals(header).any(|(_, is_loss)| is_loss));
                served.extend(losing.map(|(id, _)| *id));
            }
            served.iter().for_each(|id| self.deliver_to(*id, output));
            self.pairings(header.policy)
                .into_iter()
                .for_each(|pairing| self.deliver_matches(pairing, output, &mut served));
        }
        if output.has_notice() {
            served.iter().for_each(|id| self.deliver_to(*id, output));
        }
        served.retain(|id| self.subscriptions[id].outbox.is_overfull());
        served
    }

    /// Serves one subscription, by running each of its filters.
    pub(super) fn deliver_to(&mut self, id: SubscriptionId, output: &ScanOutput) {
        let Some(one) = self.subscriptions.get(&id) else { return };
        self.report_narrowing(one, output);
        let (present, _) = one.index_view();
        let mut projector = output.header.and_then(|header| {
            Projector::new(&self.policy, header, (present, one.view_at(header.policy)?), one.reader.foreign.as_ref())
        });
        let is_granted_all = one.reader.foreign.is_none()
            && one.reader.withdrawn.is_empty()
            && one.reader.intervals.iter().all(|interval| interval.view == ViewId::FULL);
        for delivery in &output.deliveries {
            match delivery {
                Delivery::Notice(notice) => {
                    let mut notice = if is_granted_all { notice.clone() } else { without_numbers(notice) };
                    notice.publisher_mut().into_iter().for_each(|name| *name = label(&self.policy, present, name));
                    one.outbox.offer(ControlMessage::Notice(notice).encode());
                }
                Delivery::Event(received) => {
                    let Some(granted) = projector.as_mut().and_then(|projector| projector.project(received)) else {
                        continue;
                    };
                    let slots = one.filters.values().map(|(_, slot)| *slot);
                    let mut index = self.indexes.get_mut(&one.index_view().0);
                    if one.reader.foreign.is_some()
                        || index.as_mut().is_some_and(|index| index.any_of(slots, &ParsedEvent::new(&granted.event)))
                    {
                        one.send(&granted, &mut None);
                    }
                }
            }
        }
    }

    /// Tells a subscription if the batch had events for it under a grant that has since been narrowed.
    fn report_narrowing(&self, one: &ServedSubscription, output: &ScanOutput) {
        let Some(header) = output.header else { return };
        let report = |(WithdrawnInterval { interval, withdrawal }, is_loss): (WithdrawnInterval, bool)| {
            let mut projector =
                Projector::new(&self.policy, header, (interval.view, interval.view), one.reader.foreign.as_ref())?;
            let granted = output.deliveries.iter().filter_map(|delivery| match delivery {
                Delivery::Event(received) => projector.project(received),
                Delivery::Notice(_) => None,
            });
            let (last, lost_to) = (granted.last()?.order, is_loss.then_some(withdrawal.policy));
            Some(ControlMessage::Withdrawn(WithdrawnBatch { run: header.run, view: interval.view, last, lost_to }))
        };
        one.withdrawn_intervals(&header).filter_map(report).for_each(|message| one.outbox.offer(message.encode()));
    }

    /// The pairs of views to match under this policy version: the view of an index, and a view that some of its
    /// subscriptions read.
    fn pairings(&self, policy: u64) -> BTreeSet<(ViewId, ViewId)> {
        if policy >= self.settled_from {
            return self.indexes.keys().map(|view| (*view, *view)).collect();
        }
        let live = self.subscriptions.values().filter(|one| one.is_live && one.reader.foreign.is_none());
        live.filter_map(|one| Some((one.index_view().0, one.view_at(policy)?))).collect()
    }

    /// Projects each event into `view`, and sends it to the live subscriptions that match it in the index of `indexed`.
    fn deliver_matches(
        &mut self,
        (indexed, view): (ViewId, ViewId),
        output: &ScanOutput,
        served: &mut BTreeSet<SubscriptionId>,
    ) {
        let is_shaped = self.shape().is_some();
        let (Some(index), Some(header)) = (self.indexes.get_mut(&indexed), output.header) else { return };
        let Some(mut projector) = Projector::new(&self.policy, header, (indexed, view), None) else { return };
        let mut matched = Vec::new();
        for delivery in &output.deliveries {
            let Delivery::Event(received) = delivery else { continue };
            let Some(granted) = projector.project(received) else { continue };
            let (parsed, found) = (ParsedEvent::new(&granted.event), |id: &SubscriptionId| matched.push(*id));
            if is_shaped {
                index.scan(&parsed, found)
            } else {
                index.find(&parsed, found)
            }
            matched.sort_unstable();
            matched.dedup();
            let mut message = None;
            for (id, one) in matched.drain(..).map(|id| (id, &self.subscriptions[&id])) {
                if one.is_live && one.view_at(header.policy) == Some(view) {
                    one.send(&granted, &mut message);
                    served.insert(id);
                }
            }
        }
    }
}

fn most_withdrawn(policy: &BrokerPolicy) -> usize {
    policy.readers.values().map(|reader| reader.withdrawn.len()).max().unwrap_or(0)
}

fn remove_from_index(indexes: &mut BTreeMap<ViewId, MatchIndex<SubscriptionId>>, subscription: &ServedSubscription) {
    let view = subscription.index_view().0;
    let Some(index) = indexes.get_mut(&view) else { return };
    subscription.filters.values().for_each(|(_, slot)| _ = index.remove(*slot));
    if index.is_empty() {
        indexes.remove(&view);
    }
}
