//! The sizes of a durable position and of a subscriber's snapshot, after few runs and after many.
//!
//! The simulator drives the real publisher, relay, authority and subscriber, and each run is a process of its own.

use std::time::Duration;

use anyhow::{Result, ensure};
use sealbus_authority::StreamOptions;
use sealbus_model::{Action, Event, Scope};
use sealbus_proto::subscribe::{Delivery, Position};
use sealbus_proto::wire::stored::Stored;
use sealbus_sim::World;

const FEW: usize = 20;
const MANY: usize = 20_000;
const MAX_RATIO: f64 = 2.0;

/// Prints both sizes, and returns whether neither has grown past its bound.
pub(crate) fn measure() -> Result<bool> {
    let mut world = World::new(1, &StreamOptions::default());
    world.grant("meter", Action::Publish, Scope::default());
    world.grant("reader", Action::Subscribe, Scope::default());
    world.settle();
    world.subscribe("reader", Position::from_start(), None);
    let (few, many) = (sizes_after(&mut world, FEW)?, sizes_after(&mut world, MANY)?);
    println!("bytes after {FEW} and after {MANY} one-event runs (target: at most {MAX_RATIO} times as many):");
    let mut is_met = true;
    for ((what, few), many) in ["position", "snapshot"].into_iter().zip(few).zip(many) {
        let ratio = many as f64 / few as f64;
        println!("  {what}  {few:>6}  {many:>6}  {ratio:.2}");
        is_met &= ratio <= MAX_RATIO;
    }
    Ok(is_met)
}

/// Publishes until there have been this many runs, and returns the two sizes.
fn sizes_after(world: &mut World, runs: usize) -> Result<[usize; 2]> {
    for _ in world.deliveries("reader").len()..runs {
        ensure!(world.publish("meter", Event::json("{}")?).is_ok(), "an event was refused");
        world.exit("meter");
    }
    // Long enough for the subscriber to renew its lease.
    world.run_for(Duration::from_secs(35));
    let deliveries = world.deliveries("reader");
    ensure!(
        deliveries.len() == runs && deliveries.iter().all(|one| matches!(one, Delivery::Event(_))),
        "events were lost"
    );
    Ok([world.position("reader").to_stored().len(), sealbus_proto::wire::encode(world.snapshot("reader")).len()])
}
