//! Subscriptions, found by topic.

use std::collections::{BTreeMap, HashMap};
use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use rmqtt_codec::types::QoS;
use sealbus_model::TopicFilter;
use serde::{Deserialize, Serialize};

use super::SessionId;
use crate::mqtt::message::qos_as_number;

#[derive(Serialize, Deserialize)]
pub(super) struct Subscription {
    /// As the client wrote it, with any `$share/NAME/`.
    pub(super) text: Arc<str>,
    pub(super) filter: TopicFilter,
    #[serde(with = "qos_as_number")]
    pub(super) qos: QoS,
    pub(super) no_local: bool,
    pub(super) keeps_retain: bool,
    pub(super) id: Option<NonZeroU32>,
    /// When it was last chosen from among those that share its text.
    #[serde(skip)]
    pub(super) last_turn: AtomicU64,
}

impl Subscription {
    pub(super) fn is_shared(&self) -> bool {
        self.text.len() != self.filter.as_str().len()
    }
}

pub(super) type Route = (SessionId, Arc<Subscription>);
type Bucket = BTreeMap<(SessionId, Arc<str>), Arc<Subscription>>;

/// Filed under what comes before their first wildcard, so a topic costs one lookup for each of its levels.
#[derive(Default)]
pub(super) struct Routes {
    by_start: HashMap<Box<str>, Bucket>,
    count: usize,
}

impl Routes {
    pub(super) fn len(&self) -> usize {
        self.count
    }

    pub(super) fn insert(&mut self, session: SessionId, subscription: Arc<Subscription>) {
        let bucket = self.by_start.entry(start_of(&subscription.filter).into()).or_default();
        self.count += usize::from(bucket.insert((session, subscription.text.clone()), subscription).is_none());
    }

    pub(super) fn remove(&mut self, session: SessionId, subscription: &Subscription) {
        let start = start_of(&subscription.filter);
        if let Some(bucket) = self.by_start.get_mut(start) {
            self.count -= usize::from(bucket.remove(&(session, subscription.text.clone())).is_some());
            if bucket.is_empty() {
                self.by_start.remove(start);
            }
        }
    }

    pub(super) fn matching(&self, topic: &str) -> Vec<Route> {
        let ends = topic.match_indices('/').map(|(at, _)| at).filter(|at| *at > 0).chain([0, topic.len()]);
        let all = ends.filter_map(|end| self.by_start.get(&topic[..end])).flatten();
        all.filter(|(_, one)| one.filter.matches(topic)).map(|((session, _), one)| (*session, one.clone())).collect()
    }
}

/// Without the slash before the wildcard, since `a/#` matches `a`.
pub(super) fn start_of(filter: &TopicFilter) -> &str {
    let start = filter.literal_start();
    start.strip_suffix('/').filter(|_| start != filter.as_str()).unwrap_or(start)
}
