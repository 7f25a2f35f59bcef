//! Subscriptions, found by topic.

use std::collections::{BTreeMap, HashMap};
use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use rmqtt_codec::types::QoS;
use sealbus_model::TopicFilter;
use serde::{Deserialize, Serialize};

use super::ids::SessionId;
use crate::mqtt::message::qos_as_number;

/// One topic filter of a session, with its options.
#[derive(Serialize, Deserialize)]
pub(super) struct Subscription {
    /// The filter as the client wrote it, with any `$share/NAME/`.
    pub(super) text: Arc<str>,
    pub(super) filter: TopicFilter,
    #[serde(with = "qos_as_number")]
    pub(super) qos: QoS,
    pub(super) no_local: bool,
    /// The Retain As Published option.
    pub(super) keeps_retain: bool,
    pub(super) id: Option<NonZeroU32>,
    /// Its place in the round robin of a shared subscription: higher if it was chosen more recently.
    #[serde(skip)]
    pub(super) last_turn: AtomicU64,
}

impl Subscription {
    pub(super) fn is_shared(&self) -> bool {
        self.text.len() != self.filter.as_str().len()
    }
}

/// A subscription, with the session that it belongs to.
pub(super) type Route = (SessionId, Arc<Subscription>);
/// The subscriptions that have one prefix, by session and text.
type RouteBucket = BTreeMap<(SessionId, Arc<str>), Arc<Subscription>>;

/// The index of all subscriptions. Each is filed under what comes before its first wildcard, so a topic costs one
/// lookup for each of its levels.
#[derive(Default)]
pub(super) struct Routes {
    by_prefix: HashMap<Box<str>, RouteBucket>,
    count: usize,
}

impl Routes {
    pub(super) fn len(&self) -> usize {
        self.count
    }

    pub(super) fn insert(&mut self, session: SessionId, subscription: Arc<Subscription>) {
        let bucket = self.by_prefix.entry(prefix_of(&subscription.filter).into()).or_default();
        self.count += usize::from(bucket.insert((session, subscription.text.clone()), subscription).is_none());
    }

    pub(super) fn remove(&mut self, session: SessionId, subscription: &Subscription) {
        let start = prefix_of(&subscription.filter);
        if let Some(bucket) = self.by_prefix.get_mut(start) {
            self.count -= usize::from(bucket.remove(&(session, subscription.text.clone())).is_some());
            if bucket.is_empty() {
                self.by_prefix.remove(start);
            }
        }
    }

    pub(super) fn matching(&self, topic: &str) -> Vec<Route> {
        let ends = topic.match_indices('/').map(|(at, _)| at).filter(|at| *at > 0).chain([0, topic.len()]);
        let all = ends.filter_map(|end| self.by_prefix.get(&topic[..end])).flatten();
        all.filter(|(_, one)| one.filter.matches(topic)).map(|((session, _), one)| (*session, one.clone())).collect()
    }
}

/// The part of a filter before its first wildcard, without the last slash, since `a/#` matches `a`.
pub(super) fn prefix_of(filter: &TopicFilter) -> &str {
    let start = filter.literal_start();
    start.strip_suffix('/').filter(|_| start != filter.as_str()).unwrap_or(start)
}
