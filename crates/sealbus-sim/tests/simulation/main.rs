//! The promises, in simulation. A failure names its seed; `SEALBUS_SEEDS=N` tries N seeds where a test has several.

mod added_modules;
mod attestation;
mod brokered;
mod changes;
mod conformance;
mod cutoffs;
mod fairness;
mod faults;
mod filters;
mod frozen;
mod grants;
mod hostile;
mod keys;
mod leases;
mod members;
mod mesh;
mod narrowing;
mod outages;
mod pads;
mod pairwise;
mod partitions;
mod partners;
mod paths;
mod retention;
mod rollbacks;
mod routes;
mod shaping;
mod stacks;
mod storms;
mod views;

use std::ops::Range;
use std::time::Duration;

use sealbus_authority::StreamOptions;
use sealbus_model::{Action, Event};
use sealbus_proto::subscribe::{Delivery, Notice, Position, SILENCE};
use sealbus_sim::{DeliveryStats, World, scope};

const PUBLISHERS: [&str; 2] = ["meter", "gauge"];
const READERS: [&str; 3] = ["full", "north", "moving"];
/// Filters and field lists for grants. Every field list has `id`, so no two events look alike in any view.
const SCOPES: [(&str, &str); 5] =
    [("", ""), ("site = 'north'", "id,site"), ("kv > 50", "id,kv"), ("", "id"), ("site <> 'north'", "")];

/// The seeds to try: `usual` of them, unless `SEALBUS_SEEDS` gives another number.
fn seeds(usual: u64) -> Range<u64> {
    0..std::env::var("SEALBUS_SEEDS").map_or(usual, |count| count.parse().unwrap())
}

fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// Makes a world with two publishers, and three readers in three views that subscribe from the start.
fn populated(seed: u64, options: &StreamOptions) -> World {
    let mut world = World::new(seed, options);
    PUBLISHERS.iter().for_each(|member| world.grant(member, Action::Publish, scope("", "")));
    for (reader, (filter, fields)) in READERS.iter().zip(SCOPES) {
        world.grant(reader, Action::Subscribe, scope(filter, fields));
    }
    world.settle();
    READERS.iter().for_each(|reader| world.subscribe(reader, Position::from_start(), None));
    world
}

fn reading(world: &mut World) -> Event {
    let rng = world.rng();
    let site = if rng.bool() { "north" } else { "south" };
    Event::json(format!(r#"{{"id":{},"site":"{site}","kv":{}}}"#, rng.u64(..), rng.u8(..100))).unwrap()
}

/// Publishes `bursts` bursts. Each has a few events from each publisher, and a moment for them to travel.
fn publish_bursts(world: &mut World, publishers: &[&str], bursts: u32) {
    for _ in 0..bursts {
        for publisher in publishers {
            for _ in 0..world.rng().u8(1..6) {
                let event = reading(world);
                world.publish(publisher, event).unwrap();
            }
        }
        let pause = world.rng().u64(1..40);
        world.run_for(Duration::from_millis(pause));
    }
}

/// Gives the reader `moving` a random grant, which may replace its others.
fn change_the_moving_grant(world: &mut World) {
    let ((filter, fields), replace) = (SCOPES[world.rng().usize(..SCOPES.len())], world.rng().u8(..3) > 0);
    world.grant_with("moving", Action::Subscribe, scope(filter, fields), |grant| grant.replace = replace);
}

/// Ends the runs, and waits until anything that has not arrived is overdue.
fn wind_down(world: &mut World) {
    PUBLISHERS.iter().for_each(|publisher| world.end_run(publisher));
    world.run_for(SILENCE + seconds(25));
}

fn assert_complete(world: &World, reader: &str, seed: u64) {
    let stats = world.check_deliveries(reader);
    let context = format!("seed {seed}: {reader}: {:?}", notices(world, reader));
    assert_eq!(stats, DeliveryStats { delivered: stats.delivered, ..DeliveryStats::default() }, "{context}");
    assert!(stats.delivered > 0, "{context}");
}

fn notices<'a>(world: &'a World, reader: &str) -> Vec<&'a Notice> {
    let notice = |delivery: &'a Delivery| if let Delivery::Notice(notice) = delivery { Some(notice) } else { None };
    world.deliveries(reader).iter().filter_map(notice).collect()
}

fn contents(world: &World, reader: &str) -> Vec<String> {
    let content = |delivery: &Delivery| match delivery {
        Delivery::Event(received) => Some(String::from_utf8(received.event.content().to_vec()).unwrap()),
        Delivery::Notice(_) => None,
    };
    world.deliveries(reader).iter().filter_map(content).collect()
}
