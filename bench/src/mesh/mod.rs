//! The mesh: its cryptography beside blst's primitives, its rate beside relay mode's, and its overlay in simulation.

mod capsules;
pub mod delays;
pub mod overlay;
mod plot;
mod primitives;
mod rate;
mod seeds;
mod stand_in;

use std::path::Path;

use anyhow::Result;

/// Returns whether the targets were met.
pub async fn measure(sealbus: &Path, rounds: u8) -> Result<bool> {
    Ok(capsules::measure()? & rate::measure(sealbus, rounds).await?)
}
