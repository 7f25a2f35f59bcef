//! What the parent remembers of a link's pads, so that the two ends can meet again when a refill lies between them.
//!
//! A refill leaves nothing in common with the pad before it. So the child keeps the new pad's tail in *escrow*:
//! encrypted under a key that only the parent has, and that every backup of the parent has too. A parent that does not
//! know the child's pad opens the escrow, and refills the link from that tail.

use std::ops::RangeInclusive;

use bytes::Bytes;
use sealbus_crypto::exchange::Envelope;
use sealbus_crypto::{Pad, Secret};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::wire;
use crate::wire::pad::PadState;

const ESCROW_LABEL: &str = "sealbus/v1/pad-escrow";
/// The most roots under which a tail is encrypted.
const MAX_ROOTS: usize = 5;

/// The parent's record of the pads that a link has had.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct PadHistory {
    /// The tail of the enrolment's pad, which has no escrow. It also goes into each escrow's key, so that a stolen root
    /// alone can neither open nor forge one.
    first_tail: Pad,
    /// The last generation of the latest pad.
    highest: u32,
    /// The pads that end before this generation are no longer accepted.
    floor: u32,
}

impl PadHistory {
    /// The history of a link that still has the pad of its enrolment.
    pub(super) fn new(first: &Pad) -> Self {
        Self { first_tail: first.tail(), highest: first.last_generation(), floor: 0 }
    }

    /// Records a pad that the link has moved to. Returns whether it is later than all that were known.
    pub(super) fn note(&mut self, pad: &Pad) -> bool {
        let is_later = pad.last_generation() > self.highest;
        self.highest = self.highest.max(pad.last_generation());
        is_later
    }

    /// Stops accepting the pads before this one.
    pub(super) fn retire_before(&mut self, pad: &Pad) {
        self.floor = self.floor.max(pad.generation());
    }

    /// The generations of the next pad, which has the size of the first. `None` if the numbers have run out.
    pub(super) fn next_generations(&self) -> Option<RangeInclusive<u32>> {
        // The slice after a pad's last generation is that pad's too.
        let first = self.highest.checked_add(2)?;
        Some(first..=first.checked_add(self.first_tail.generation()).filter(|last| *last < u32::MAX)?)
    }

    /// The escrow of a new pad.
    pub(super) fn escrow(&self, pad: &Pad, root_keys: &[Secret]) -> Vec<Bytes> {
        let tail = Zeroizing::new(wire::encode(&pad.tail()));
        self.envelopes(root_keys).map(|envelope| envelope.seal(tail.to_vec(), &[])).collect()
    }

    /// The tail of the pad that a child in this state claims to have. `None` if that is unknown, or no longer accepted.
    pub(super) fn tail_of(&self, state: &PadState, root_keys: &[Secret]) -> Option<Pad> {
        let tail = match &state.refill {
            None => self.first_tail.clone(),
            Some(refill) => self.envelopes(root_keys).find_map(|envelope| {
                let opened = refill.escrow.iter().take(MAX_ROOTS).find_map(|sealed| envelope.open(sealed, &[]).ok());
                wire::decode(&opened?).ok()
            })?,
        };
        (tail.last_generation() >= self.floor).then_some(tail)
    }

    fn envelopes(&self, root_keys: &[Secret]) -> impl Iterator<Item = Envelope> {
        let own = self.first_tail.module_key();
        root_keys.iter().take(MAX_ROOTS).map(move |root| Envelope::new(&own.derive(ESCROW_LABEL, &[root.expose()])))
    }
}
