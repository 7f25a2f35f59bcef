//! A storm in relay mode, across two domains and up to four relays.

mod checks;
mod faults;
mod keys;
mod members;
mod outages;
mod partitions;
mod state;
mod upkeep;

use self::state::RelayStorm;
use crate::storm::report::StormReport;

const ROUNDS: usize = 40;

pub(super) fn run(seed: u64, report: &mut StormReport) -> Result<(), String> {
    weather(RelayStorm::begin(seed, false, report))
}

pub(super) fn run_partitioned(seed: u64, report: &mut StormReport) -> Result<(), String> {
    weather(RelayStorm::begin(seed, true, report))
}

fn weather(mut storm: RelayStorm<'_>) -> Result<(), String> {
    for _ in 0..ROUNDS {
        storm.publish_burst();
        match storm.world.rng().u8(..14) {
            0..3 => storm.do_upkeep(),
            3..8 => storm.inject_lossless_fault(),
            8 | 9 => storm.inject_lossy_fault(),
            _ => storm.inject_outage(),
        }
        (storm.world.rng().u8(..5) == 0).then(|| storm.replace_secrets());
        (storm.world.rng().u8(..5) == 0).then(|| storm.change_a_member());
        (storm.model.is_partitioned && storm.world.rng().u8(..20) == 0).then(|| storm.erase());
    }
    storm.quiesce();
    storm.check_orders()?;
    storm.check()
}
