//! `demo --console`: keeps the demo's system running, so that the console has something to show.

use std::io::{self, IsTerminal};
use std::time::Duration;

use sealbus::{Client, SubscribeOptions};
use tokio::time::sleep;

use super::system::{DemoSystem, FAILING_RELAY, STREAM, reading};
use super::tour::show;
use crate::commands::shared::monitoring::ConsolePort;
use crate::failure::Failure;

const PACE: Duration = Duration::from_millis(20);
const STEP_INTERVAL: Duration = Duration::from_secs(15);

pub(super) async fn run(mut system: DemoSystem, port: ConsolePort) -> Result<(), Failure> {
    system.restart_relay().await?;
    system.grant_neighbour().await?;
    let (link, _console) = port.serve(system.authority(), system.traffic());
    show(&format!("\nIt goes on until Ctrl-C. In turn the keys change, {FAILING_RELAY} fails, and it comes back."))?;
    say!("console: {link}");
    if io::stdout().is_terminal() {
        sealbus_net::sys::open_in_browser(&link);
    }
    let (meter, operator, neighbour) = (system.meter.clone(), system.operator.clone(), system.neighbour.clone());
    tokio::try_join!(publish(meter), read(operator), read(neighbour), disrupt(system)).map(drop)
}

async fn publish(meter: Client) -> Result<(), Failure> {
    let publisher = meter.publisher(STREAM).await?;
    for number in (0..u32::MAX).cycle() {
        publisher.publish(reading(number)?).await?;
        sleep(PACE).await;
    }
    Ok(())
}

async fn read(member: Client) -> Result<(), Failure> {
    let mut subscription = member.subscribe(STREAM, SubscribeOptions::default().paths(2)).await?;
    while subscription.recv().await?.is_some() {}
    Ok(())
}

/// Rotates the keys, stops a relay and starts it again, in turn and without end.
async fn disrupt(mut system: DemoSystem) -> Result<(), Failure> {
    loop {
        sleep(STEP_INTERVAL).await;
        system.rotate().await?;
        sleep(STEP_INTERVAL).await;
        system.fail_relay();
        sleep(STEP_INTERVAL).await;
        system.restart_relay().await?;
    }
}
