//! Issuing a key, and sealing, routing and opening a capsule, each against the primitives that it needs.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use sealbus_crypto::mesh::{Capsule, Master, Tags};
use sealbus_crypto::{Secret, SystemEntropy, digest};
use sealbus_model::mesh::{Credential, DEFAULT_DEPTH, Label, Schema};
use sealbus_model::{Event, Filter, ParsedEvent, StreamId, ViewId};
use sealbus_proto::mesh::Labelling;
use sealbus_proto::wire::mesh::{Epoch, KeyTerm};

use super::primitives::{Primitives, micros};

const CELLS: u32 = 256;
const ROUNDS: usize = 15;
const MAX_RATIO: f64 = 1.5;
/// The size of the advertisement of a publisher with one short grant.
const ADVERTISEMENT_BYTES: usize = 256;
const TERM: KeyTerm = KeyTerm { epoch: Epoch { generation: 1, number: 1 }, view: ViewId::FULL, key_version: 1 };

/// An operation's time in microseconds, and its ratio to the sum of its primitives.
type Timing = (f64, f64);

pub fn measure() -> Result<bool> {
    println!(
        "capsules, with attributes of {CELLS} cells: median ms (and ratio to blst's primitives; \
         target: at most {MAX_RATIO})"
    );
    println!(
        "  {:<10}{:<8}{:>7}{:>15}{:>15}{:>15}{:>15}",
        "attributes", " ranges", "bytes", "issue", "seal", "route", "open"
    );
    let (mut random, mut is_met) = (fastrand::Rng::with_seed(1), true);
    for (attributes, is_random) in (1..=8).map(|count| (count, false)).chain((1..=4).map(|count| (count, true))) {
        let mut range = || match (random.u32(..CELLS), random.u32(..CELLS)) {
            (one, other) if is_random => one.min(other)..one.max(other) + 1,
            (one, _) => one / 16 * 16..one / 16 * 16 + 16,
        };
        let ranges: Vec<Vec<Range<u32>>> = (0..ROUNDS).map(|_| (0..attributes).map(|_| range()).collect()).collect();
        let rounds = ranges.iter().map(|ranges| round(ranges, &mut random)).collect::<Result<Vec<_>>>()?;
        print!("  {attributes:<11}{:<8}{:>6}", if is_random { "random" } else { "1 node" }, rounds[0].0);
        for step in 0..4 {
            let (time, ratio) =
                (median(rounds.iter().map(|(_, all)| all[step].0)), median(rounds.iter().map(|(_, all)| all[step].1)));
            print!("{:>8.1} ({ratio:.2})", time / 1000.0);
            is_met &= ratio <= MAX_RATIO;
        }
        println!();
    }
    Ok(is_met)
}

/// Returns the size of a capsule with its tags, and the timings of issuing, sealing, routing and opening.
fn round(ranges: &[Range<u32>], random: &mut fastrand::Rng) -> Result<(usize, [Timing; 4])> {
    let specs = (0..ranges.len()).map(|place| format!("a{place}=int:0..{CELLS}").parse());
    let schema = Schema::new(specs.collect::<Result<_, _>>()?, DEFAULT_DEPTH)?;
    let labelling = Labelling::new(StreamId::from_bytes([1; 16]), &schema);
    let tests = ranges
        .iter()
        .enumerate()
        .map(|(place, range)| format!("a{place} >= {} AND a{place} < {}", range.start, range.end));
    let filter: Filter = tests.collect::<Vec<_>>().join(" AND ").parse()?;
    let fields = ranges.iter().enumerate().map(|(place, range)| format!("\"a{place}\":{}", random.u32(range.clone())));
    let event = Event::json(format!("{{{}}}", fields.collect::<Vec<_>>().join(",")))?;
    let (cell, region) = (schema.cell_of(&ParsedEvent::new(&event))?, &schema.covering_regions(&[filter])[0]);
    let (master, context) = (Master::from_seed(&Secret::generate(&mut SystemEntropy)), digest(&[]));
    let parameters = master.publish().decode().context("the parameters")?;
    let content = [schema.encode_cell(&cell), vec![0; ADVERTISEMENT_BYTES]].concat();
    let node: Credential = schema.route_of(&cell)[0].clone().context("a value that is present")?;
    let route_key = master.route_key(&labelling.node(TERM.epoch, Some(&node)));

    let (costs, mut key, mut sealed, mut matches, mut opened) = (Primitives::time(), None, None, None, None);
    let issue = micros(1, || key = Some(master.subscription_key(&labelling.clauses(TERM, region), &mut SystemEntropy)));
    let seal = micros(1, || {
        let (capsule, _) =
            Capsule::seal(&parameters, &context, &labelling.labels(TERM, &cell), &content, &mut SystemEntropy);
        sealed =
            Some((capsule, Tags::seal(&parameters, &context, &labelling.route(TERM.epoch, &cell), &mut SystemEntropy)));
    });
    let (key, (capsule, tags)) = key.zip(sealed).context("both were made")?;
    let route = micros(2, || matches = tags.test(&context, [(0, &route_key)]));
    let labels_of = |content: &[u8]| Some(labelling.labels(TERM, &schema.decode_cell(content)?.0));
    let open = micros(1, || opened = capsule.open(&key, &parameters, &context, labels_of));
    ensure!(matches == Some(vec![true]) && opened.is_some_and(|(opened, _)| *opened == content), "it did not match");

    let needs = needs(&labelling.clauses(TERM, region), &labelling.labels(TERM, &cell), schema.route_of(&cell).len());
    let timings = std::array::from_fn(|step| ([issue, seal, route, open][step], needs[step].total(&costs)));
    Ok((sealbus_proto::wire::encode(&(capsule, tags)).len(), timings.map(|(own, least)| (own, own / least))))
}

/// Counts the primitives that each of the four operations needs, from the construction's equations.
fn needs(clauses: &[Vec<Label>], labels: &[Vec<u8>], tags: usize) -> [Primitives; 4] {
    let (rows, slots, tags) = (clauses.iter().map(Vec::len).sum::<usize>() as f64, labels.len() as f64, tags as f64);
    let choices = || clauses.iter().filter(|clause| clause.len() > 1);
    let place = |clause: &[Label]| clause.iter().position(|label| labels[label.slot] == label.value).unwrap_or(0);
    let tried = 1 + choices().fold(0, |before, clause| before * clause.len() + place(clause));
    let none = Primitives::default();
    [
        Primitives { hashes: rows, g1_products: 3.0 * rows + clauses.len() as f64, g2_products: 1.0, ..none },
        Primitives { hashes: slots + tags, g1_products: slots, g2_products: 4.0, powers: 1.0, pairings: tags, ..none },
        Primitives { g1_decodings: 1.0, g2_decodings: 1.0, pairings: 1.0, ..none },
        Primitives {
            g1_decodings: 3.0 * rows,
            g2_decodings: 3.0,
            triple_pairings: 1.0 + choices().map(Vec::len).sum::<usize>() as f64,
            candidates: tried as f64,
            hashes: slots,
            g1_products: slots,
            g2_products: 2.0,
            ..none
        },
    ]
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
