//! Starting from the last values: keeping each partition's newest event until the subscription has caught up.

use std::collections::{BTreeMap, VecDeque};

use sealbus_crypto::digest;
use sealbus_model::event::sealed_size;
use sealbus_model::{FixedBytes, ParsedEvent, Partitioning, Tag, TagPath, Time};

use super::delivery::Received;
use super::silence::SILENCE;
use crate::wire::position::{EventOrder, Position};

/// The most memory for the values. Past it they are delivered, and so is all that follows them in the log.
const MAX_BYTES: usize = 256 << 20;
/// What a value is counted as beyond its content.
const OVERHEAD_BYTES: usize = 512;

/// The newest events so far, and then those that have yet to be delivered.
pub(super) struct LastValues {
    /// Where the subscription began, with the values that it has delivered. A restart reads from there again.
    pub(super) start: Position,
    began_at: Time,
    newest: BTreeMap<Tag, LastValue>,
    bytes: usize,
    /// `None` until the newest are known.
    ready: Option<VecDeque<(Tag, LastValue)>>,
}

/// An event, with its partition's path and its place among the others.
pub(super) struct LastValue {
    pub(super) received: Received,
    pub(super) path: TagPath,
    pub(super) order: EventOrder,
}

impl LastValues {
    /// `None` unless the position is one from the last values.
    pub(super) fn begin(position: &mut Position, now: Time) -> Option<Self> {
        let start = position.last_values.is_some().then(|| position.clone())?;
        position.last_values = None;
        Some(Self { start, began_at: now, newest: BTreeMap::new(), bytes: 0, ready: None })
    }

    /// Takes an event. It is returned if it is to be delivered at once, as one after a value that a restart has behind it.
    pub(super) fn offer(&mut self, value: LastValue, fields: Option<&Partitioning>, now: Time) -> Option<LastValue> {
        let key = key_of(&value, fields);
        if let Some(told) = self.start.last_values.as_mut().and_then(|told| told.get_mut(&key)) {
            return value.order.is_after(told).then(|| *told = value.order).map(|()| value);
        }
        let size = |value: &LastValue| sealed_size(&value.received.event) + OVERHEAD_BYTES;
        // A publisher's clock may be ahead, so the subscriber's own must agree.
        let sealed_at = value.order.sealed_at;
        let is_live = sealed_at.min(now) > self.began_at + SILENCE && sealed_at.distance(now) < SILENCE;
        if self.newest.get(&key).is_none_or(|known| value.order.is_after(&known.order)) {
            self.bytes += size(&value);
            self.bytes -= self.newest.insert(key, value).as_ref().map_or(0, size);
        }
        // A relay that never says it has sent all must not hold the values back.
        (is_live || self.bytes > MAX_BYTES).then(|| self.finish());
        None
    }

    pub(super) fn is_gathering(&self) -> bool {
        self.ready.is_none()
    }

    /// Ends the gathering. The values then come oldest first, and those of one publisher in its own order.
    pub(super) fn finish(&mut self) {
        let mut all = Vec::from_iter(std::mem::take(&mut self.newest));
        all.sort_by_key(|(_, value)| (value.order.signer, value.order.numbers));
        for own in all.chunk_by_mut(|(_, one), (_, next)| one.order.signer == next.order.signer) {
            let mut latest = Time::MIN;
            own.iter_mut().for_each(|(_, value)| {
                (latest, value.order.sealed_at) = (latest.max(value.order.sealed_at), latest.max(value.order.sealed_at))
            });
        }
        all.sort_by_key(|(_, value)| value.order.sealed_at);
        self.ready.get_or_insert(all.into());
    }

    /// The next value to deliver. `None` while it is gathering, and after the last.
    pub(super) fn pop(&mut self) -> Option<LastValue> {
        let (key, value) = self.ready.as_mut()?.pop_front()?;
        self.start.last_values.get_or_insert_default().insert(key, value.order);
        Some(value)
    }

    pub(super) fn is_done(&self) -> bool {
        self.ready.as_ref().is_some_and(VecDeque::is_empty)
    }
}

impl EventOrder {
    /// One publisher's events go by their numbers, so that its clock does not matter.
    fn is_after(&self, other: &Self) -> bool {
        match self.signer == other.signer && self.numbers.0 > 0 {
            true => self.numbers > other.numbers,
            false => (self.sealed_at, self.signer, self.numbers) > (other.sealed_at, other.signer, other.numbers),
        }
    }
}

/// The name of an event's partition. Tags differ between views, so it goes by the values where the reader sees them.
fn key_of(value: &LastValue, fields: Option<&Partitioning>) -> Tag {
    let parsed = ParsedEvent::new(&value.received.event);
    match fields.map(|fields| fields.values(&parsed)) {
        Some(Ok(values)) => {
            let hash = digest(&[&crate::wire::encode(&values)]);
            FixedBytes(*hash.0.first_chunk().expect("a digest has 32 bytes"))
        }
        _ => value.path.tags().last().copied().unwrap_or(FixedBytes([0; 16])),
    }
}
