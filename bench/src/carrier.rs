//! Sealed events over a NATS server, beside plain messages over the same one.

use std::path::Path;

use anyhow::Result;

use crate::{bounded, load, nats, sealed, summarise};

pub async fn measure(binary: &Path, rounds: u8, events: u64) -> Result<bool> {
    let server = nats::Deployment::start()?;
    let core = sealed::Deployment::start(binary, &format!("{} --retain 0", server.via()?))?;
    let logged = sealed::Deployment::start(binary, &server.via()?)?;
    let (mut ours, mut stored, mut theirs) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..rounds {
        ours.push(bounded(core.measure_within(events, nats::WINDOW)).await?);
        stored.push(bounded(logged.measure_within(events, nats::WINDOW)).await?);
        theirs.push(bounded(server.measure(events)).await?);
    }
    println!(
        "{}-byte events a second over {} with TLS, {rounds} rounds of {events}:",
        load::EVENT_BYTES,
        nats::version()?
    );
    let plain = summarise("plain, core NATS", theirs);
    let ratios = [summarise("sealed, core NATS", ours) / plain, summarise("sealed, JetStream", stored) / plain];
    println!("  ratios of medians: {:.2} (target: at least 1), and {:.2}", ratios[0], ratios[1]);
    Ok(ratios[0] >= 1.0)
}
