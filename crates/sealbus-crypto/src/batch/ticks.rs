//! Thinning a stream to a lower rate. Each chunk states its tick, so that a forwarder can drop chunks and a subscriber
//! can check that none that it wanted was dropped.

use sealbus_model::Rate;
use sealbus_model::rate::Thinning;
use serde::{Deserialize, Serialize};

/// The part of a chunk that a forwarder passes on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Keep {
    Nothing,
    Header,
    All,
}

/// A chunk's tick at the stream's declared rate, and how it follows from the chunks before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ticks {
    /// The stream's declared rate.
    pub rate: Rate,
    /// The tick of every event in the chunk. A mark repeats `prior`.
    pub own: i64,
    /// The tick of the view's previous chunk at this rate, or [`Ticks::NONE`].
    pub prior: i64,
    /// From this sequence number through that previous chunk, each chunk had a later tick than the one before.
    pub rising_from: u64,
}

impl Ticks {
    /// The value of `prior` when there is no previous chunk.
    pub const NONE: i64 = i64::MAX;

    /// What a subscriber at `wanted` needs of a chunk with events. A header is needed wherever ticks do not rise, and
    /// wherever the source skipped a selected tick, since it alone can prove that nothing was withheld there.
    pub fn needed_at(&self, wanted: Rate) -> Keep {
        let thinning = Thinning::new(self.rate, wanted);
        if thinning.selects(self.own) {
            Keep::All
        } else if self.own <= self.prior || thinning.selects_any(self.prior, self.own) {
            Keep::Header
        } else {
            Keep::Nothing
        }
    }

    /// Whether this chunk proves that `wanted` selects none of the chunks between it and an earlier one, which had
    /// `last_tick` and ended before `next_seq`.
    pub fn excuses(&self, wanted: Rate, last_tick: i64, next_seq: u64) -> bool {
        self.rising_from < next_seq
            && last_tick < self.prior
            && !Thinning::new(self.rate, wanted).selects_any(last_tick, self.prior)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every sequence of six ticks out of seven, and every choice of chunks to withhold.
    #[test]
    fn fair_thinning_is_always_excused_and_withholding_never_is() {
        let (rate, wanted) = (Rate::new(3, 1).unwrap(), Rate::new(1, 1).unwrap());
        for code in 0..7_i64.pow(6) {
            let (mut prior, mut rising_from, mut chunks) = (Ticks::NONE, 0, Vec::new());
            for seq in 0..6 {
                let own = code / 7_i64.pow(seq) % 7;
                chunks.push(Ticks { rate, own, prior, rising_from });
                (rising_from, prior) = (if own > prior { rising_from } else { seq.into() }, own);
            }
            for (last, next) in (0..6).flat_map(|last| (last + 2..6).map(move |next| (last, next))) {
                let most_needed = chunks[last + 1..next].iter().map(|chunk| chunk.needed_at(wanted)).max().unwrap();
                let is_excused = chunks[next].excuses(wanted, chunks[last].own, last as u64 + 1);
                assert!(is_excused || most_needed != Keep::Nothing, "{chunks:?}");
                assert!(!is_excused || most_needed != Keep::All, "{chunks:?}");
            }
        }
    }
}
