//! The resend buffer: what a peer has lately taken in, in that order.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use sealbus_crypto::batch::Batch;
use sealbus_model::{RunId, Time};

use super::substream::Substream;
use crate::wire::mesh::GRACE;

const MAX_BYTES: usize = 32 << 20;
const MAX_LEDGERS: usize = 1 << 16;
const MAX_AGE: Duration = GRACE;

/// A bounded queue of recent batches and ledgers, from which a peer sends to all its children.
#[derive(Default)]
pub(super) struct ResendBuffer {
    items: VecDeque<(BufferedItem, usize)>,
    /// The index of the oldest item, counted from the first that was ever pushed.
    first: u64,
    bytes: usize,
    /// For each recent round: when its ledger was sealed, and when that was buffered. An entry outlasts items that were
    /// pushed out, since a child can still have those from the publisher.
    ledgers: BTreeMap<(RunId, u64), (Time, Time)>,
    ledger_ages: VecDeque<((RunId, u64), Time)>,
}

/// A batch or a ledger in the resend buffer.
pub(super) struct BufferedItem {
    pub(super) run: RunId,
    pub(super) round: u64,
    pub(super) buffered_at: Time,
    /// The substreams of a batch's chunks that were new here, or those that a ledger names, by rising number.
    pub(super) substreams: Vec<Arc<Substream>>,
    pub(super) body: BufferedContent,
}

/// The payload of a [`BufferedItem`].
pub(super) enum BufferedContent {
    Batch(Arc<Batch>),
    /// An encoded ledger. It is buffered only after all of its round, so sending it claims that the round has been
    /// sent.
    Ledger {
        frame: Bytes,
        sealed_at: Time,
    },
}

impl ResendBuffer {
    pub(super) fn push(&mut self, item: BufferedItem) {
        let new_substreams = item.substreams.iter().filter(|substream| !substream.is_buffered.swap(true, Relaxed));
        let mut size =
            256 + 8 * item.substreams.len() + new_substreams.map(|substream| 2 * substream.frame.len()).sum::<usize>();
        match &item.body {
            BufferedContent::Batch(batch) => size += batch.encoded().len() + 192 * batch.chunks().count(),
            BufferedContent::Ledger { frame, sealed_at } => {
                size += frame.len();
                self.ledgers.insert((item.run, item.round), (*sealed_at, item.buffered_at));
                self.ledger_ages.push_back(((item.run, item.round), item.buffered_at));
            }
        }
        let now = item.buffered_at;
        self.bytes += size;
        self.items.push_back((item, size));
        self.trim(now);
    }

    pub(super) fn trim(&mut self, now: Time) {
        while let Some((_, size)) =
            self.items.pop_front_if(|(item, _)| self.bytes > MAX_BYTES || now.since(item.buffered_at) > MAX_AGE)
        {
            (self.first, self.bytes) = (self.first + 1, self.bytes - size);
        }
        while let Some((key, _)) =
            self.ledger_ages.pop_front_if(|(_, at)| self.ledgers.len() > MAX_LEDGERS || now.since(*at) > MAX_AGE)
        {
            self.ledgers.remove(&key);
        }
    }

    /// The item at the cursor, or the oldest if that has gone. The cursor moves past it.
    pub(super) fn next(&self, cursor: &mut u64) -> Option<&BufferedItem> {
        let index = self.first.max(*cursor);
        let (item, _) = self.items.get((index - self.first) as usize)?;
        *cursor = index + 1;
        Some(item)
    }

    /// For each run, how many rounds had ended before this time.
    pub(super) fn rounds_before(&self, time: Time) -> BTreeMap<RunId, u64> {
        let earlier = self.ledgers.iter().filter(|(_, (sealed_at, _))| *sealed_at < time);
        earlier.map(|((run, round), _)| (*run, round.saturating_add(1))).collect()
    }

    /// When this peer had all of that round, if that was lately.
    pub(super) fn completed_at(&self, run: RunId, round: u64) -> Option<Time> {
        self.ledgers.get(&(run, round)).map(|(_, buffered_at)| *buffered_at)
    }
}
