//! The resend buffer: what a peer has lately taken in, in that order.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use sealbus_crypto::batch::Batch;
use sealbus_model::{RunId, Time};

use super::substream::Lane;
use crate::wire::mesh::GRACE;

const MAX_BYTES: usize = 32 << 20;
const MAX_LEDGERS: usize = 1 << 16;
const MAX_AGE: Duration = GRACE;

#[derive(Default)]
pub(super) struct Stock {
    items: VecDeque<(Item, usize)>,
    /// The place of the oldest.
    first: u64,
    bytes: usize,
    /// For each recent round: when its ledger was sealed, and when that was stocked. It outlasts items that were pushed
    /// out, since a child can still have those from the publisher.
    ledgers: BTreeMap<(RunId, u64), (Time, Time)>,
    ledger_ages: VecDeque<((RunId, u64), Time)>,
}

pub(super) struct Item {
    pub(super) run: RunId,
    pub(super) round: u64,
    pub(super) stocked_at: Time,
    /// By rising number. Those of a batch's chunks that were new here, or those that a ledger names.
    pub(super) lanes: Vec<Arc<Lane>>,
    pub(super) body: Body,
}

pub(super) enum Body {
    Batch(Arc<Batch>),
    /// It is stocked only after all of its round, so that it vouches for what was sent before it.
    Ledger {
        frame: Bytes,
        sealed_at: Time,
    },
}

impl Stock {
    pub(super) fn push(&mut self, item: Item) {
        let new_lanes = item.lanes.iter().filter(|lane| !lane.is_stocked.swap(true, Relaxed));
        let mut size = 256 + 8 * item.lanes.len() + new_lanes.map(|lane| 2 * lane.frame.len()).sum::<usize>();
        match &item.body {
            Body::Batch(batch) => size += batch.encoded().len() + 192 * batch.chunks().count(),
            Body::Ledger { frame, sealed_at } => {
                size += frame.len();
                self.ledgers.insert((item.run, item.round), (*sealed_at, item.stocked_at));
                self.ledger_ages.push_back(((item.run, item.round), item.stocked_at));
            }
        }
        let now = item.stocked_at;
        self.bytes += size;
        self.items.push_back((item, size));
        self.trim(now);
    }

    pub(super) fn trim(&mut self, now: Time) {
        while let Some((_, size)) =
            self.items.pop_front_if(|(item, _)| self.bytes > MAX_BYTES || now.since(item.stocked_at) > MAX_AGE)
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
    pub(super) fn next(&self, cursor: &mut u64) -> Option<&Item> {
        let place = self.first.max(*cursor);
        let (item, _) = self.items.get((place - self.first) as usize)?;
        *cursor = place + 1;
        Some(item)
    }

    /// For each run, how many rounds had ended before then.
    pub(super) fn rounds_before(&self, time: Time) -> BTreeMap<RunId, u64> {
        let earlier = self.ledgers.iter().filter(|(_, (sealed_at, _))| *sealed_at < time);
        earlier.map(|((run, round), _)| (*run, round.saturating_add(1))).collect()
    }

    /// When this peer had all of that round, if that was lately.
    pub(super) fn completed_at(&self, run: RunId, round: u64) -> Option<Time> {
        self.ledgers.get(&(run, round)).map(|(_, stocked_at)| *stocked_at)
    }
}
