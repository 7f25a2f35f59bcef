//! A storm in relay mode, across two domains.

mod checks;
mod faults;
mod state;
mod upkeep;

use self::state::RelayStorm;
use super::report::StormReport;

const ROUNDS: usize = 40;

pub(super) fn run(seed: u64, report: &mut StormReport) -> Result<(), String> {
    let mut storm = RelayStorm::begin(seed, report);
    for _ in 0..ROUNDS {
        storm.publish_burst();
        match storm.world.rng().u8(..10) {
            0..3 => storm.do_upkeep(),
            3..8 => storm.inject_lossless_fault(),
            _ => storm.inject_lossy_fault(),
        }
    }
    storm.quiesce();
    storm.check()
}
