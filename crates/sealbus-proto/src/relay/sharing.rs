//! How a relay shares its work among members: small work is done at once, and the rest in turns from a [`FairQueue`].
//!
//! [`FairQueue`]: super::FairQueue

use std::collections::BTreeMap;

use sealbus_model::{Bandwidth, NodeId, Time};

use super::bucket::TokenBucket;
use super::fair_queue::Capacity;

/// The most bytes that are sent in one turn. A turn cannot be interrupted, so this bounds the wait for one.
pub const TURN_BYTES: usize = 128 << 10;
/// How many times a publisher's bytes count, since they are stored as well as received. So a subscriber's share is
/// always enough to keep up with any one publisher.
pub const INGEST_WEIGHT: usize = 2;
/// What any piece of work costs besides its bytes.
const OVERHEAD_BYTES: usize = 2 << 10;
/// The largest piece of work that may be done without a turn.
pub const SMALL_BYTES: usize = 32 << 10;
/// How much of such work each member may have.
const ALLOWANCE: Bandwidth = Bandwidth(32_000_000);
/// The most allowances that are remembered. Past that, all start afresh.
const MAX_ALLOWANCES: usize = 16_384;

/// The limits of a queue for this many turns at once. A member has one at a time, as it would with one connection.
pub fn turn_capacity(slots: usize) -> Capacity {
    Capacity { slots, slots_each: 1, credit: 4 * TURN_BYTES as u64 }
}

/// How many of these bytes to send in the next turn. The parts are even, so that no turn is spent on a remainder.
pub fn turn_slice(bytes: usize) -> usize {
    bytes.div_ceil(bytes.div_ceil(TURN_BYTES).max(1))
}

/// What a turn for this many bytes is charged.
pub fn turn_cost(bytes: usize) -> u64 {
    (bytes + OVERHEAD_BYTES) as u64
}

/// The small work that each member may have done without waiting for a turn.
#[derive(Debug, Default)]
pub struct Allowances(BTreeMap<NodeId, TokenBucket>);

impl Allowances {
    /// Whether work on this many bytes may be done at once. If so, it is charged to the member.
    pub fn admit(&mut self, member: NodeId, bytes: usize, now: Time) -> bool {
        if self.0.len() >= MAX_ALLOWANCES {
            self.0.clear();
        }
        let bucket = self.0.entry(member).or_default();
        let is_admitted = bytes <= SMALL_BYTES && bucket.wait(now).is_zero();
        if is_admitted {
            bucket.charge(bytes + OVERHEAD_BYTES, ALLOWANCE, now);
        }
        is_admitted
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn only_small_work_skips_the_queue_and_a_flood_of_it_spends_only_its_own_allowance() {
        let (mut allowances, [calm, flooding]) = (Allowances::default(), [[1; 16], [2; 16]].map(NodeId::from_bytes));
        let mut admitted = 0;
        for tick in 0..1000 {
            let now = Time::from_unix_nanos(0) + Duration::from_millis(tick);
            admitted += (0..100).filter(|_| allowances.admit(flooding, 1, now)).count();
            assert!(!allowances.admit(calm, TURN_BYTES, now) && allowances.admit(calm, 500, now));
        }
        assert!((2000..2200).contains(&admitted), "{admitted}");
    }
}
