//! The demo's script: the same readings as two subscribers and a relay see them, through a rotation, a failure and a
//! revocation.

use std::io::{self, Write};
use std::time::Duration;

use sealbus::{Delivery, Error, Publisher, SubscribeOptions, Subscription};
use sealbus_crypto::batch::BatchKind;

use super::system::{DemoSystem, FAILING_RELAY, FIELDS, FILTER, NEIGHBOUR, STREAM, reading};
use crate::commands::data::inspect;
use crate::failure::Failure;

const READINGS_PER_STEP: u32 = 4;
/// The pace of the readings, and so how long a subscriber is given to receive each.
const PACE: Duration = Duration::from_millis(300);

/// Runs the script, and returns the system still running.
pub(super) async fn play(folder: &std::path::Path) -> Result<DemoSystem, Failure> {
    let system = DemoSystem::start(folder).await?;
    let mut tour = Tour {
        operator: system.operator.subscribe(STREAM, SubscribeOptions::default().paths(2)).await?,
        neighbour: system.neighbour.subscribe(STREAM, SubscribeOptions::default().paths(2)).await?,
        meter: system.meter.publisher(STREAM).await?,
        system,
        published: 0,
        operator_got: 0,
    };
    say!("ready: two domains, each with an authority and two relays, are running on loopback");
    show(&format!(
        "\nA meter publishes grid measurements through two relays in somebody else's cloud.\n\
         The neighbour is another organisation, with its own keys. Both subscribers read with --paths 2.\n\n  \
         $ sealbus grant meter publish grid\n  $ sealbus grant operator subscribe grid\n  \
         $ sealbus grant {NEIGHBOUR} subscribe grid --where \"{FILTER}\" --fields {FIELDS}\n"
    ))?;
    show(&row("THE OPERATOR SEES", "THE NEIGHBOUR SEES", "THE RELAY SEES"))?;
    tour.show_readings().await?;

    show("\n  $ sealbus rotate grid                 the keys change, and the stream does not stop\n")?;
    tour.system.rotate().await?;
    tour.show_readings().await?;

    show(&format!("\n  the relay {FAILING_RELAY} fails               the other path has every event\n"))?;
    tour.system.fail_relay();
    tour.show_readings().await?;
    show(&format!("\n  $ sealbus revoke {NEIGHBOUR}    nothing more is sealed for its view\n"))?;
    tour.system.revoke_neighbour().await?;
    tour.show_readings().await?;

    let Tour { meter, published, operator_got, system, .. } = tour;
    meter.finish().await?;
    show(&format!(
        "\nThe operator got {operator_got} of {published} readings. To build this yourself, begin with `sealbus init`."
    ))?;
    Ok(system)
}

/// The publisher and the two subscribers whose events the demo prints.
struct Tour {
    meter: Publisher,
    operator: Subscription,
    neighbour: Subscription,
    published: u32,
    operator_got: u32,
    system: DemoSystem,
}

impl Tour {
    async fn show_readings(&mut self) -> Result<(), Failure> {
        for _ in 0..READINGS_PER_STEP {
            self.meter.publish(reading(self.published)?).await?;
            self.meter.flush().await?;
            self.published += 1;
            let full = next(&mut self.operator).await?;
            self.operator_got += u32::from(full.starts_with('{'));
            let (limited, ()) =
                tokio::join!(tokio::time::timeout(PACE, next(&mut self.neighbour)), tokio::time::sleep(PACE));
            show(&row(&full, &limited.unwrap_or(Ok("-".into()))?, &self.on_the_relays_disk()?))?;
        }
        Ok(())
    }

    fn on_the_relays_disk(&self) -> io::Result<String> {
        let mut newest = String::new();
        inspect::read_log(&self.system.relay_home, self.system.stream, |batch| {
            if let Some(chunk) = batch.chunks().last().filter(|_| batch.header().kind == BatchKind::Events) {
                newest = format!("key {}: {:.20}..", chunk.header().key_version, inspect::sample(chunk));
            }
        })?;
        Ok(newest)
    }
}

async fn next(subscription: &mut Subscription) -> Result<String, Failure> {
    match subscription.recv().await {
        Ok(Some(Delivery::Event(received))) => Ok(String::from_utf8_lossy(received.event.content()).into_owned()),
        Ok(Some(Delivery::Notice(notice))) => Ok(notice.to_string()),
        Err(Error::Revoked(_)) => Ok("(revoked)".into()),
        Ok(None) => Ok("-".into()),
        Err(error) => Err(error.into()),
    }
}

fn row(operator: &str, neighbour: &str, relay: &str) -> String {
    format!("{operator:<51} | {neighbour:<31} | {relay}")
}

pub(super) fn show(text: &str) -> Result<(), Failure> {
    Ok(writeln!(io::stdout(), "{text}")?)
}
