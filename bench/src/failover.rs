//! How long `revoke` takes when PostgreSQL's primary is frozen and its standby has been promoted.

use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use sealbus_sim::servers::Postgres;

use crate::sealed::Homes;

/// The most that `revoke` may take, as a multiple of the time that `psql` takes to connect.
const MAX_RATIO: f64 = 3.0;

/// Prints both times for each round, and returns whether every ratio is within the bound.
pub fn measure(binary: &Path, rounds: u8) -> Result<bool> {
    println!("`revoke` just after a frozen primary's standby is promoted (target: at most {MAX_RATIO} times psql):");
    let mut worst = 0.0_f64;
    for _ in 0..rounds {
        let primary = Postgres::start("127.0.0.1");
        let (standby, (homes, first)) = (primary.standby(), Homes::serving(binary)?);
        // Two seconds is the least that libpq waits for a host.
        let url = format!("{}?target_session_attrs=read-write&connect_timeout=2", primary.url_with(&standby));
        homes.enrol("member", "")?;
        drop(first);
        let _server = homes.start("authority", &format!("serve --no-relay --store {url}"))?;
        primary.signal("STOP");
        standby.promote();
        let began_at = Instant::now();
        homes.run("authority", "revoke member")?;
        let (revoking, began_at) = (began_at.elapsed().as_secs_f64(), Instant::now());
        ensure!(primary.psql(&url).args(["-c", "SELECT"]).output()?.status.success(), "psql did not connect");
        let connecting = began_at.elapsed().as_secs_f64();
        println!("  revoke {revoking:.2} s, psql {connecting:.2} s, ratio {:.2}", revoking / connecting);
        worst = worst.max(revoking / connecting);
    }
    Ok(worst <= MAX_RATIO)
}
