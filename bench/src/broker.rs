//! The broker: what its security costs, its match index against the `a-tree` crate, and its memory.

use std::collections::{BTreeMap, BTreeSet};
use std::hint::black_box;
use std::path::Path;
use std::time::{Duration, Instant};

use a_tree::{ATree, AttributeDefinition};
use anyhow::{Context, Result, anyhow, bail, ensure};
use fastrand::Rng;
use sealbus::{Delivery, Event, Filter, SubscribeOptions};
use sealbus_authority::StreamOptions;
use sealbus_crypto::exchange::Envelope;
use sealbus_crypto::{Secret, SystemEntropy};
use sealbus_model::{Action, MatchIndex, ParsedEvent, Scope};
use sealbus_proto::subscribe::Position;
use sealbus_proto::wire::{self, broker::FilterChange};
use sealbus_sim::BrokerWorld;

use crate::sealed::Homes;

const ATTRIBUTES: usize = 20;
const RUNS: u32 = 1000;
const COMPARED_FILTERS: usize = 100_000;
const MIN_SPEEDUP: f64 = 2.0;
const STORED_FILTERS: usize = 1_000_000;
const FILTERS_PER_CONNECTION: usize = 500;
const MEMORY_LIMIT_MIB: f64 = 1024.0;

/// Returns whether the targets were met.
pub async fn measure(binary: &Path) -> Result<bool> {
    println!("microseconds at the broker, mean of {RUNS} (in brackets, the same matcher with no security):");
    println!("| Attributes | Match | Store | Update |\n|--:|--:|--:|--:|");
    [1, 2, 5, 10, 15, 20].into_iter().try_for_each(cost_of_security)?;
    Ok((against_a_tree()? >= MIN_SPEEDUP) & (memory(binary).await? < MEMORY_LIMIT_MIB))
}

/// Prints one row of the table, for a thousand filters that each test every attribute, and events that each match one.
fn cost_of_security(attributes: usize) -> Result<()> {
    let filter = |key: u32| {
        let test = |at| if at % 2 == 0 { format!("a{at} = {key}") } else { format!("a{at} >= {key}") };
        (0..attributes).map(test).collect::<Vec<_>>().join(" AND ")
    };
    let event = |key: u32| {
        format!("{{{}}}", (0..attributes).map(|at| format!("\"a{at}\":{key}")).collect::<Vec<_>>().join(","))
    };
    let mut world = BrokerWorld::new(1, &StreamOptions::default());
    world.add_member("reader@sim", &[]);
    world.grant("reader", Action::Subscribe, Scope::default(), false);
    (0..10).for_each(|_| _ = world.subscribe("reader@sim", Position::from_now(world.now()), "none = 0"));
    world.run_for(Duration::from_secs(1));
    // The envelope stands in for TLS, whose records also cost one pass of AES-256-GCM each way.
    let (link, mut index, mut slots) =
        (Envelope::new(&Secret::generate(&mut SystemEntropy)), MatchIndex::default(), BTreeMap::new());

    let [mut store, mut update, mut matching] = [[Duration::ZERO; 2]; 3];
    for (times, offset) in [(&mut store, 0), (&mut update, RUNS)] {
        for number in 0..RUNS {
            let (text, connection) = (filter(number + offset), number as usize % 10);
            let request = link.seal(
                wire::encode(&FilterChange { request: 0, filters: [(number + 1, Some(text.parse()?))].into() }),
                b"",
            );
            let began = Instant::now();
            world.request(connection, &link.open(&request, b"")?);
            black_box(link.seal(world.connections[connection].intercept().into(), b""));
            let between = Instant::now();
            slots.remove(&number).and_then(|slot| index.remove(slot));
            slots.insert(number, index.insert(Some(&text.parse()?), number));
            *times = [times[0] + (between - began), times[1] + between.elapsed()];
        }
    }
    for number in 0..RUNS {
        let text = event(number + RUNS);
        world.publish(Event::json(text.clone())?);
        let batches: Vec<_> = world.seal().into_iter().map(|batch| link.seal(batch.into(), b"")).collect();
        let (began, mut found) = (Instant::now(), Vec::new());
        world.serve(batches.iter().map(|batch| Ok(link.open(batch, b"")?.to_vec().into())).collect::<Result<_>>()?);
        let frame = world.connections[number as usize % 10].intercept();
        black_box(link.seal(frame.to_vec(), b""));
        let between = Instant::now();
        index.find(&ParsedEvent::new(&Event::json(text.clone())?), |owner| found.push(*owner));
        matching = [matching[0] + (between - began), matching[1] + between.elapsed()];
        ensure!(
            found == [number] && frame.windows(text.len()).any(|part| part == text.as_bytes()),
            "event {number} was missed"
        );
    }
    let cell = |[secure, plain]: [Duration; 2]| format!("{:.1} ({:.1})", micros(secure / RUNS), micros(plain / RUNS));
    println!("| {attributes} | {} | {} | {} |", cell(matching), cell(store), cell(update));
    Ok(())
}

/// Makes a filter that is valid for both Sealbus and `a-tree`. Attributes 0 to 9 are one of 100 words, and the rest a
/// number below 1,000.
fn random_filter(rng: &mut Rng) -> String {
    let mut attributes: [Vec<usize>; 2] = [(0..10).collect(), (10..ATTRIBUTES).collect()];
    attributes.iter_mut().for_each(|all| rng.shuffle(all));
    let [words, numbers] = attributes;
    let is = |rng: &mut Rng, at: usize| format!("a{} = 'w{}'", words[at], rng.u8(..100));
    let among = |rng: &mut Rng, at: usize| {
        format!("a{} in ({})", words[at], [(); 3].map(|()| format!("'w{}'", rng.u8(..100))).join(", "))
    };
    let beyond = |rng: &mut Rng, at: usize| {
        format!("a{} {} {}", numbers[at], ["<", "<=", ">", ">="][rng.usize(..4)], rng.u16(..1000))
    };
    let within = |rng: &mut Rng, at: usize| {
        let low = rng.u16(..950);
        format!("a{0} >= {low} and a{0} < {1}", numbers[at], low + rng.u16(1..50))
    };
    match rng.u8(..6) {
        0 => format!("{} and {}", is(rng, 0), is(rng, 1)),
        1 => format!("{} and {}", is(rng, 0), within(rng, 0)),
        2 => format!("{} and {} and {}", among(rng, 0), beyond(rng, 0), beyond(rng, 1)),
        3 => format!("({} or {}) and {} and {}", is(rng, 0), is(rng, 1), among(rng, 2), beyond(rng, 0)),
        4 => format!("{} and {}", within(rng, 0), within(rng, 1)),
        _ => format!("{} and a{} <> 'w{}' and not ({})", is(rng, 0), words[1], rng.u8(..100), beyond(rng, 0)),
    }
}

fn distinct_filters(rng: &mut Rng, count: usize) -> Vec<String> {
    let mut seen = BTreeSet::new();
    std::iter::repeat_with(|| random_filter(rng)).filter(|text| seen.insert(text.clone())).take(count).collect()
}

fn random_event(rng: &mut Rng) -> Result<(Vec<u16>, Event)> {
    let values: Vec<u16> = (0..ATTRIBUTES).map(|at| rng.u16(..if at < 10 { 100 } else { 1000 })).collect();
    let member = |(at, value)| if at < 10 { format!("\"a{at}\":\"w{value}\"") } else { format!("\"a{at}\":{value}") };
    let text = format!("{{{}}}", values.iter().enumerate().map(member).collect::<Vec<_>>().join(","));
    Ok((values, Event::json(text)?))
}

/// Returns how many times as fast as `a-tree` the match index is.
fn against_a_tree() -> Result<f64> {
    let names: Vec<String> = (0..ATTRIBUTES).map(|at| format!("a{at}")).collect();
    let define = |(at, name): (usize, &String)| {
        if at < 10 { AttributeDefinition::string(name) } else { AttributeDefinition::integer(name) }
    };
    let definitions: Vec<_> = names.iter().enumerate().map(define).collect();
    let mut theirs = ATree::<u64>::new(&definitions).map_err(|error| anyhow!("{error}"))?;
    let (mut rng, mut ours) = (Rng::with_seed(1), MatchIndex::default());
    for (id, text) in (0_u64..).zip(distinct_filters(&mut rng, COMPARED_FILTERS)) {
        theirs.insert(&id, &text).map_err(|error| anyhow!("{text}: {error}"))?;
        ours.insert(Some(&text.parse()?), id);
    }
    let (mut times, mut matches) = ([Vec::new(), Vec::new()], 0);
    for _ in 0..RUNS {
        let ((values, event), mut builder, mut found) = (random_event(&mut rng)?, theirs.make_event(), Vec::new());
        for (at, (name, value)) in names.iter().zip(values).enumerate() {
            if at < 10 {
                builder.with_string(name, &format!("w{value}"))?
            } else {
                builder.with_integer(name, value.into())?
            }
        }
        let (built, began) = (builder.build()?, Instant::now());
        let report = theirs.search(&built).map_err(|error| anyhow!("{error}"))?;
        let between = Instant::now();
        ours.find(&ParsedEvent::new(&event), |id| found.push(*id));
        times[0].push(between.elapsed());
        times[1].push(between - began);
        let expected: BTreeSet<u64> = report.matches().iter().map(|id| **id).collect();
        ensure!(found.len() == expected.len() && found.iter().all(|id| expected.contains(id)), "the two disagree");
        matches += found.len();
    }
    let [index, tree] = times.map(|mut times| micros(*times.select_nth_unstable(RUNS as usize / 2).1));
    let (each, tried) = (matches as f64 / f64::from(RUNS), ours.tried() / u64::from(RUNS));
    println!("one event against {COMPARED_FILTERS} distinct filters, of which {each:.0} match and {tried} are run:");
    println!("  median {index:.0} us, a-tree {tree:.0} us; ratio {:.1} (target: at least {MIN_SPEEDUP})", tree / index);
    Ok(tree / index)
}

/// Returns the peak memory of a real broker process that holds `STORED_FILTERS` filters, in MiB.
async fn memory(binary: &Path) -> Result<f64> {
    let (homes, _authority) = Homes::serving(binary)?;
    homes.enrol("broker", "--kind broker")?;
    let broker = homes.start("broker", "broker --listen 127.0.0.1:0 --platform trusted")?;
    homes.run("authority", "stream add load --mode broker --trust-broker")?;
    homes.run("authority", "grant role:reader subscribe load")?;
    let (mut rng, mut subscriptions, mut client) = (Rng::with_seed(2), Vec::new(), None);
    let (_, event) = random_event(&mut rng)?;
    for (number, texts) in distinct_filters(&mut rng, STORED_FILTERS).chunks(FILTERS_PER_CONNECTION).enumerate() {
        if number % 250 == 0 {
            homes.enrol(&format!("reader{number}"), "--role reader")?;
            client = Some(homes.open(&format!("reader{number}")).await?);
        }
        let filters = texts.iter().map(|text| text.parse()).collect::<Result<Vec<Filter>, _>>()?;
        let is_matched = filters.iter().any(|filter| filter.matches(&event));
        let mut subscription =
            client.as_ref().context("no member")?.subscribe("load", SubscribeOptions::default()).await?;
        subscription.set_filters(filters).await?;
        subscriptions.push((subscription, is_matched));
    }
    let publisher = homes.open("authority").await?.publisher("load").await?;
    publisher.publish(event.clone()).await?;
    publisher.finish().await?;
    for (subscription, is_matched) in &mut subscriptions {
        let wait = Duration::from_millis(if *is_matched { 30_000 } else { 2 });
        match (tokio::time::timeout(wait, subscription.recv()).await, *is_matched) {
            (Ok(Ok(Some(Delivery::Event(received)))), true) if received.event.content() == event.content() => {}
            (Err(_), false) => {}
            (other, _) => bail!("a subscription got {other:?}"),
        }
    }
    let (peak, connections) = (broker.peak_memory_mib()?, subscriptions.len());
    println!(
        "peak memory of a broker with {STORED_FILTERS} filters on {connections} connections: \
         {peak:.0} MiB (target: under {MEMORY_LIMIT_MIB})"
    );
    Ok(peak)
}

fn micros(time: Duration) -> f64 {
    time.as_secs_f64() * 1e6
}
