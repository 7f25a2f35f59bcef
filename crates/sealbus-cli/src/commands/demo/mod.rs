//! `demo`. Every cell that it prints is what a subscriber really received, or what is really on the relay's disk.

mod encore;
mod system;

use std::io::{self, Write};
use std::time::Duration;

use sealbus::{Delivery, Error, Event, Publisher, SubscribeOptions, Subscription};
use sealbus_crypto::batch::BatchKind;
use system::{DOOMED_RELAY, FIELDS, FILTER, NEIGHBOUR, STREAM, System};

use super::{inspect, monitoring};
use crate::failure::{Exit, Failure};
use crate::stop::Stop;

const READINGS_PER_ACT: u32 = 4;
/// The pace of the readings, and so how long a subscriber is given to receive each.
const PACE: Duration = Duration::from_millis(300);
const TIME_LIMIT: Duration = Duration::from_secs(28);

pub(super) async fn run(console: Option<&str>) -> Result<(), Failure> {
    let (mut stop, folder) = (Stop::listen()?, tempfile::Builder::new().prefix("sealbus-demo-").tempdir()?);
    let listener = monitoring::bind("--console", console).await?;
    let whole = async {
        let played = tokio::time::timeout(TIME_LIMIT, play(folder.path())).await;
        let system = played
            .map_err(|_| Failure::new(Exit::Other, "the demo took too long; this machine may be overloaded"))??;
        match listener.zip(console) {
            Some((listener, asked_for)) => encore::run(system, listener, asked_for).await,
            None => Ok(()),
        }
    };
    tokio::select! {
        () = stop.requested() => Ok(()),
        outcome = whole => outcome,
    }
}

async fn play(folder: &std::path::Path) -> Result<System, Failure> {
    let system = System::start(folder).await?;
    let mut stage = Stage {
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
    stage.act().await?;

    show("\n  $ sealbus rotate grid                 the keys change, and the stream does not stop\n")?;
    stage.system.rotate().await?;
    stage.act().await?;

    show(&format!("\n  the relay {DOOMED_RELAY} fails               the other path has every event\n"))?;
    stage.system.fail_relay();
    stage.act().await?;
    show(&format!("\n  $ sealbus revoke {NEIGHBOUR}    nothing more is sealed for its view\n"))?;
    stage.system.revoke_neighbour().await?;
    stage.act().await?;

    let Stage { meter, published, operator_got, system, .. } = stage;
    meter.finish().await?;
    show(&format!(
        "\nThe operator got {operator_got} of {published} readings. To build this yourself, begin with `sealbus init`."
    ))?;
    Ok(system)
}

struct Stage {
    meter: Publisher,
    operator: Subscription,
    neighbour: Subscription,
    published: u32,
    operator_got: u32,
    system: System,
}

impl Stage {
    async fn act(&mut self) -> Result<(), Failure> {
        for _ in 0..READINGS_PER_ACT {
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

/// Two stations, with a slow swing around 50 Hz.
fn reading(number: u32) -> Result<Event, Failure> {
    let (station, swing) = (if number.is_multiple_of(2) { "north" } else { "south" }, (f64::from(number) * 0.7).sin());
    let (hz, kv, mw) = (50.0 + 0.02 * swing, 400.0 - 1.5 * swing, 620.0 - 35.0 * swing);
    Event::json(format!(r#"{{"station":"{station}","hz":{hz:.3},"kv":{kv:.1},"mw":{mw:.0}}}"#))
        .map_err(|error| Failure::new(Exit::Other, error))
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

fn show(text: &str) -> Result<(), Failure> {
    Ok(writeln!(io::stdout(), "{text}")?)
}
