//! A storm in relay mode, across two domains.

mod checks;
mod faults;
mod state;
mod upkeep;

use self::state::Storm;
use super::report::Record;

const ROUNDS: usize = 40;

pub(super) fn run(seed: u64, record: &mut Record) -> Result<(), String> {
    let mut storm = Storm::begin(seed, record);
    for _ in 0..ROUNDS {
        storm.flow();
        match storm.world.rng().u8(..10) {
            0..3 => storm.do_upkeep(),
            3..8 => storm.strike(),
            _ => storm.betray(),
        }
    }
    storm.calm();
    storm.judge()
}
