//! Retained messages.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use sealbus_model::{Time, TopicFilter};

use super::outbox::MAX_SESSION_BYTES;
use super::routes::prefix_of;
use crate::mqtt::message::Message;

/// The greatest weight of retained messages. It is that of one session's queue, so a subscription to everything can get
/// them all.
const MAX_RETAINED_BYTES: usize = MAX_SESSION_BYTES;

/// The last retained message of each topic.
#[derive(Default)]
pub(super) struct Retained {
    by_topic: BTreeMap<Box<str>, Arc<Message>>,
    bytes: usize,
}

impl Retained {
    /// Makes this its topic's retained message, or clears the topic if the payload is empty. Returns false if there is
    /// no room. The older message goes either way, since it is out of date.
    pub(super) fn replace(&mut self, message: &Arc<Message>) -> bool {
        self.bytes -= self.by_topic.remove(&*message.topic).map_or(0, |older| older.weight());
        let fits = self.bytes + message.weight() <= MAX_RETAINED_BYTES;
        if fits && !message.payload.is_empty() {
            self.bytes += message.weight();
            self.by_topic.insert((*message.topic).into(), message.clone());
        }
        fits || message.payload.is_empty()
    }

    pub(super) fn matching<'a>(&'a self, filter: &'a TopicFilter) -> impl Iterator<Item = &'a Arc<Message>> {
        let start = prefix_of(filter);
        let near = self.by_topic.range::<str, _>((Bound::Included(start), Bound::Unbounded));
        let near = near.take_while(move |(topic, _)| topic.starts_with(start));
        near.filter(|(topic, _)| filter.matches(topic)).map(|(_, message)| message)
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Arc<Message>> {
        self.by_topic.values()
    }

    pub(super) fn sweep(&mut self, now: Time) {
        self.discard(|message| message.has_expired(now));
    }

    /// Drops the unwanted messages, and returns whether there were any.
    pub(super) fn discard(&mut self, is_unwanted: impl Fn(&Message) -> bool) -> bool {
        let before = self.by_topic.len();
        self.by_topic.retain(|_, message| !is_unwanted(message));
        self.bytes = self.all().map(|message| message.weight()).sum();
        self.by_topic.len() < before
    }
}
