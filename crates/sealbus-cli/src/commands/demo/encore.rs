//! `demo --console`: the same system goes on, so that there is something to watch.

use std::io::{self, IsTerminal};
use std::process::{Command, Stdio};
use std::time::Duration;

use sealbus::{Client, SubscribeOptions};
use sealbus_net::Listener;
use tokio::time::sleep;

use super::system::{DOOMED_RELAY, STREAM, System};
use super::{reading, show};
use crate::commands::console;
use crate::failure::Failure;

const PACE: Duration = Duration::from_millis(20);
const ACT: Duration = Duration::from_secs(15);

pub(super) async fn run(mut system: System, listener: Listener, asked_for: &str) -> Result<(), Failure> {
    system.mend_relay().await?;
    system.grant_neighbour().await?;
    let (link, _console) = console::serve(listener, asked_for, system.authority(), system.traffic());
    show(&format!("\nIt goes on until Ctrl-C. In turn the keys change, {DOOMED_RELAY} fails, and it comes back."))?;
    say!("console: {link}");
    if io::stdout().is_terminal() && ["DISPLAY", "WAYLAND_DISPLAY"].iter().any(|name| std::env::var_os(name).is_some())
    {
        // Without a browser there is still the link.
        let _ = Command::new("xdg-open").arg(&link).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
    }
    let (meter, operator, neighbour) = (system.meter.clone(), system.operator.clone(), system.neighbour.clone());
    tokio::try_join!(publish(meter), read(operator), read(neighbour), meddle(system)).map(drop)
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

async fn meddle(mut system: System) -> Result<(), Failure> {
    loop {
        sleep(ACT).await;
        system.rotate().await?;
        sleep(ACT).await;
        system.fail_relay();
        sleep(ACT).await;
        system.mend_relay().await?;
    }
}
