//! One subscription in a broker's table, and the view that it reads under each policy version.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use sealbus_crypto::batch::BatchHeader;
use sealbus_model::{FilterSlot, NodeId, Rate, RunId, Time, TrafficShape, ViewId};

use super::Outbox;
use super::project::ProjectedEvent;
use crate::wire::broker::{BrokerReader, LastEvent};
use crate::wire::position::InitialAccess;
use crate::wire::snapshot::WithdrawnInterval;

/// The number by which a broker's driver names one subscription.
pub type SubscriptionId = u64;

/// A broker's record of one subscription: its member's rights, its filters and its outbox.
pub struct ServedSubscription {
    /// The connection's peer, and the member for which it subscribes.
    pub(super) parties: [NodeId; 2],
    pub(super) reader: Arc<BrokerReader>,
    pub(super) access: InitialAccess,
    pub(super) outbox: Outbox,
    pub(super) shape: Option<TrafficShape>,
    pub(super) rate: Option<Rate>,
    /// Events sealed before this are not sent.
    pub(super) accept_from: Time,
    /// The policy version when this connection was opened.
    pub(super) opened_policy: u64,
    /// The policy version when the subscription first began, if that was on an earlier connection.
    pub(super) began_policy: Option<u64>,
    /// The last events that it got on earlier connections, where those lie beyond its place.
    ahead: BTreeMap<RunId, LastEvent>,
    /// Whether the shared scan serves it.
    pub(super) is_live: bool,
    /// Each filter's text and its slot in the index, by its number. A subscription with no filters has one entry under
    /// `None`, which matches everything. The text is kept for when the view changes.
    pub(super) filters: BTreeMap<Option<u32>, (Box<str>, FilterSlot)>,
}

impl ServedSubscription {
    pub fn new(
        parties: [NodeId; 2],
        reader: Arc<BrokerReader>,
        outbox: Outbox,
        shape: Option<TrafficShape>,
        rate: Option<Rate>,
        accept_from: Time,
    ) -> Self {
        Self {
            parties,
            access: InitialAccess::of(&reader),
            reader,
            outbox,
            shape,
            rate,
            accept_from,
            opened_policy: 0,
            began_policy: None,
            ahead: BTreeMap::new(),
            is_live: false,
            filters: BTreeMap::new(),
        }
    }

    pub(super) fn resumed_from(self, began_policy: Option<u64>, ahead: BTreeMap<RunId, LastEvent>) -> Self {
        Self { began_policy, ahead, ..self }
    }

    /// The view that it reads under this policy version. It keeps a withdrawn view only during the crossing, and only
    /// if the connection is older than the withdrawal.
    pub(super) fn view_at(&self, policy: u64) -> Option<ViewId> {
        let is_crossing =
            |one: &&WithdrawnInterval| one.withdrawal.is_crossing && self.opened_policy < one.withdrawal.policy;
        let crossing = self.reader.withdrawn.iter().filter(is_crossing).find(|one| one.interval.covers(policy));
        crossing.map(|one| one.interval.view).or_else(|| self.reader.view_at(policy))
    }

    /// The withdrawn intervals in which it may have begun this batch, or would have read it. Each comes with whether
    /// the events that it has not had are a loss.
    pub(super) fn withdrawn_intervals(&self, header: &BatchHeader) -> impl Iterator<Item = (WithdrawnInterval, bool)> {
        let covering = self.reader.withdrawn.iter().filter(|one| one.interval.covers(header.policy));
        covering.filter_map(|one| {
            let (view, began_policy) = (self.view_at(header.policy), self.began_policy.unwrap_or(self.opened_policy));
            let is_loss = match view {
                None => one.withdrawal.is_loss(began_policy, header),
                Some(view) => {
                    view != ViewId::FULL
                        && self.reader.view_at(header.policy) == Some(view)
                        && one.withdrawal.is_partial_loss(began_policy, header)
                }
            };
            let may_have_begun = began_policy < one.withdrawal.policy && view != Some(one.interval.view);
            (header.sealed_at >= self.accept_from && (is_loss || may_have_begun)).then_some((*one, is_loss))
        })
    }

    /// The view under which its filters are indexed, which is the one that it reads now, and since which policy
    /// version. History that ends after that began does not count.
    pub(super) fn index_view(&self) -> (ViewId, u64) {
        let last_change =
            self.reader.intervals.iter().map(|interval| interval.to.unwrap_or(interval.from)).max().unwrap_or(0);
        (self.reader.view_at(u64::MAX).unwrap_or(ViewId::FULL), last_change)
    }

    /// Queues an event, unless it is too early, or a repeat, or the rate leaves it out. `message` caches the encoding
    /// for other subscriptions.
    pub(super) fn send(&self, granted: &ProjectedEvent<'_>, message: &mut Option<Bytes>) {
        let is_repeat = self.ahead.get(&granted.original.run).is_some_and(|(last, view)| {
            granted.order.0 < last.0 || (granted.order <= *last && granted.numbering.view() == *view)
        });
        if granted.sealed_at >= self.accept_from
            && !is_repeat
            && self.rate.is_none_or(|rate| granted.is_selected_at(rate))
        {
            self.outbox.offer(message.get_or_insert_with(|| granted.encode()).clone());
        }
    }
}
