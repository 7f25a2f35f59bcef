//! The batches that a publisher keeps for subscribers that missed them, on a carrier with no log.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use sealbus_crypto::batch::Batch;
use sealbus_model::Time;

use super::codec::copy_for;
use crate::wire::carrier::ResendRequest;
use crate::wire::data::CallbackToken;

const MAX_BYTES: usize = 16 << 20;
const MAX_AGE: Duration = Duration::from_secs(60);
/// The most requests that are answered within one [`ResendRequest::LIFETIME`]. Each is remembered for that long, so
/// none is answered twice.
const MAX_ANSWERED: usize = 4096;

/// A bounded buffer of one run's newest batches.
#[derive(Default)]
pub struct ResendBuffer {
    batches: VecDeque<Batch>,
    bytes: usize,
    answered: VecDeque<(CallbackToken, Time)>,
}

impl ResendBuffer {
    /// Adds a batch. One that is sent again after a reconnection is kept once.
    pub fn keep(&mut self, batch: &Batch) {
        if self.batches.back().is_some_and(|newest| batch.header().number <= newest.header().number) {
            return;
        }
        self.bytes += cost(batch);
        self.batches.push_back(batch.clone());
        let horizon = batch.header().sealed_at - MAX_AGE;
        while let Some(old) =
            self.batches.pop_front_if(|old| self.bytes > MAX_BYTES || old.header().sealed_at < horizon)
        {
            self.bytes -= cost(&old);
        }
    }

    /// Returns the batches that the request lacks, in order and pruned to its view. A stale or repeated request gets
    /// none.
    pub fn answer(&mut self, ask: &ResendRequest, now: Time) -> Vec<Bytes> {
        self.answered.retain(|(_, asked_at)| now.distance(*asked_at) <= ResendRequest::LIFETIME);
        let is_fresh = now.distance(ask.asked_at) <= ResendRequest::LIFETIME
            && self.answered.len() < MAX_ANSWERED
            && self.answered.iter().all(|(token, _)| *token != ask.token);
        let Some(run) = self.batches.front().filter(|_| is_fresh).map(|batch| batch.header().run) else {
            return Vec::new();
        };
        let had = ask.have.iter().find(|(known, _)| *known == run).map(|(_, batches)| *batches);
        let is_wanted = |batch: &&Batch| {
            had.map_or(batch.header().sealed_at >= ask.since, |had| batch.header().number >= had)
                && batch.chunks().any(|chunk| chunk.header().view == ask.view)
        };
        let copies: Vec<Bytes> = self.batches.iter().filter(is_wanted).map(|batch| copy_for(ask.view, batch)).collect();
        self.answered.extend((!copies.is_empty()).then_some((ask.token, ask.asked_at)));
        copies
    }
}

/// The memory that a batch takes, with an allowance for bookkeeping.
fn cost(batch: &Batch) -> usize {
    batch.encoded().len() + 256 + 256 * batch.chunks().count()
}
