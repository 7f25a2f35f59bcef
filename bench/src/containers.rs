//! How long a process takes to join in memory and publish one event, against a `pub` from a home.

use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::report::summarise;
use crate::sealed::Homes;

const TURNS: usize = 200;
const MAX_RATIO: f64 = 2.0;

/// Prints both medians, and returns whether their ratio is within the bound.
pub fn measure(binary: &Path) -> Result<bool> {
    let homes = Homes::new(binary)?;
    homes.run("authority", "init bench --listen 127.0.0.1:0")?;
    let _authority = homes.start("authority", "serve")?;
    homes.run("authority", "stream add s")?;
    homes.enrol("settled", "--role writer")?;
    homes.run("authority", "invite fleet --role writer --reusable --out fleet.invite")?;
    homes.run("authority", "grant role:writer publish s")?;
    std::fs::write(homes.folder().join("event.jsonl"), "{\"n\":1}\n")?;
    // Standard input, since a home would also record how far a file has been published.
    let time = |home: &str, invite: &str| {
        let (mut command, input) =
            (homes.command(home, "pub s"), std::fs::File::open(homes.folder().join("event.jsonl"))?);
        let began_at = Instant::now();
        let output = command.env("SEALBUS_INVITE", invite).stdin(input).output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(began_at.elapsed().as_secs_f64() * 1e6)
    };
    let turns = (0..TURNS).map(|_| Ok((time("settled", "")?, time("none", "fleet.invite")?)));
    let (from_home, in_memory) = turns.collect::<Result<(Vec<f64>, Vec<f64>)>>()?;
    let stored = homes.run("authority", "sub s --from start --no-follow")?.lines().count();
    ensure!(stored == 2 * TURNS, "events were lost");
    println!("one `pub` of one event, in microseconds (target: in memory at most {MAX_RATIO} times as long):");
    let ratio = summarise("joining in memory", in_memory) / summarise("from a home", from_home);
    println!("  ratio {ratio:.2}");
    Ok(ratio <= MAX_RATIO)
}
