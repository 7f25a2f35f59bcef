//! The delay that security adds to joining and to delivery, in a simulated overlay that is charged this machine's
//! computing times.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sealbus_crypto::mesh::{Master, Signer};
use sealbus_crypto::{Secret, SigningKeys, SystemEntropy};
use sealbus_sim::mesh::{Costs, DelayPair, Delays, delays};
use tokio_rustls::rustls::crypto::aws_lc_rs::kx_group::X25519MLKEM768;

use super::plot::{self, Panel};
use super::primitives::{Primitives, micros};
use super::seeds::{self, SEEDS, Spread};
use super::stand_in;

const SIZES: [usize; 5] = [62, 125, 250, 500, 1000];
const MAX_ATTRIBUTES: usize = 8;
/// How many of the sizes are run with every number of attributes. The larger ones take minutes.
const COMMON_SIZES: usize = 3;
/// The numbers of attributes that are run at every size.
const AT_EVERY_SIZE: [usize; 3] = [1, 4, MAX_ATTRIBUTES];
const ROUNDS: usize = 15;

/// A delay's name, and how to get it from the three.
type Kind = (&'static str, fn(Delays) -> Duration);

const KINDS: [Kind; 3] = [
    ("Joining", |all| all.join),
    ("An event with a new capsule", |all| all.first_event),
    ("A later event in its cell", |all| all.later_event),
];

/// Prints the delays, and draws them in the folder `plots`.
pub fn measure(plots: Option<&Path>) -> Result<()> {
    let (primitives, costs) = time_primitives()?;
    println!(
        "charged, in microseconds: a pairing {:.0}, signing {}, verifying {}, one end of a key exchange {}\n\
         delays in virtual ms, as the mean and the range of {SEEDS} seeds: \
         with no cryptography; secure; the difference",
        primitives.pairings,
        costs.sign.as_micros(),
        costs.verify.as_micros(),
        costs.key_exchange.as_micros(),
    );
    let mut all = Vec::new();
    for attributes in 1..=MAX_ATTRIBUTES {
        let sizes = if AT_EVERY_SIZE.contains(&attributes) { &SIZES[..] } else { &SIZES[..COMMON_SIZES] };
        let runs = seeds::each(primitives, |seed| delays(seed, attributes, sizes, costs));
        for (place, peers) in sizes.iter().copied().enumerate() {
            let pairs: Vec<DelayPair> = runs.iter().map(|run| run[place]).collect();
            println!("{attributes} attributes, {peers} peers:");
            for kind @ (name, delay) in KINDS {
                let [plain, secure] = spreads(&pairs, kind);
                let added = Spread::of(&pairs, |pair| millis(delay(pair.secure)) - millis(delay(pair.plain)));
                println!("  {name:<30}{plain:.1}; {secure:.1}; {added:.1}");
            }
            all.push((attributes, peers, pairs));
        }
    }
    plots.map_or(Ok(()), |folder| plot::draw(&folder.join("mesh-delays.svg"), &panels(&all), KINDS.len()))
}

/// A row of panels by attributes at the largest size that all have, and one by size with the most attributes.
fn panels(all: &[(usize, usize, Vec<DelayPair>)]) -> Vec<Panel> {
    let largest = SIZES[COMMON_SIZES - 1];
    let by_attributes = all.iter().filter(|(_, peers, _)| *peers == largest).map(|(count, _, pairs)| (*count, pairs));
    let by_size = all.iter().filter(|(count, ..)| *count == MAX_ATTRIBUTES).map(|(_, peers, pairs)| (*peers, pairs));
    let rows: [(_, Vec<_>); 2] = [
        (format!("attributes, with {largest} peers"), by_attributes.collect()),
        (format!("peers, with {MAX_ATTRIBUTES} attributes"), by_size.collect()),
    ];
    let panels = rows.iter().flat_map(|(axis, points)| {
        KINDS.map(|kind| Panel {
            title: kind.0,
            axis: axis.clone(),
            points: points.iter().map(|(at, pairs)| (*at, spreads(pairs, kind))).collect(),
        })
    });
    panels.collect()
}

/// One kind of delay in milliseconds: with no cryptography, and secure.
fn spreads(pairs: &[DelayPair], (_, delay): Kind) -> [Spread; 2] {
    [Spread::of(pairs, |pair| millis(delay(pair.plain))), Spread::of(pairs, |pair| millis(delay(pair.secure)))]
}

/// Times what the simulation charges for, as the median of several rounds.
fn time_primitives() -> Result<(Primitives, Costs)> {
    let mut rounds: Vec<Primitives> = (0..ROUNDS).map(|_| Primitives::time()).collect();
    rounds.sort_by(|one, other| one.pairings.total_cmp(&other.pairings));
    let primitives = rounds[ROUNDS / 2];
    stand_in::with(primitives, || Master::from_seed(&Secret::generate(&mut SystemEntropy)).publish());
    ensure!(!stand_in::take_time().is_zero(), "computing is charged only on Linux, whose linkers can wrap blst");

    let (signer, message) = (Signer::new(&SigningKeys::generate(&mut SystemEntropy)), [0; 256]);
    let (signature, verifier) = (signer.sign("pass", &message), signer.verifier());
    let exchange = || {
        let client = X25519MLKEM768.start()?;
        let server = X25519MLKEM768.start_and_complete(client.pub_key())?;
        client.complete(&server.pub_key)
    };
    exchange().context("a key exchange")?;
    let costs = Costs {
        sign: median(|| signer.sign("pass", &message)),
        verify: median(|| verifier.verify("pass", &message, &signature)),
        key_exchange: median(exchange) / 2,
        curve: stand_in::take_time,
    };
    Ok((primitives, costs))
}

fn median<T>(mut work: impl FnMut() -> T) -> Duration {
    let mut times: Vec<Duration> = (0..ROUNDS).map(|_| Duration::from_secs_f64(micros(16, &mut work) / 1e6)).collect();
    times.sort();
    times[ROUNDS / 2]
}

fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}
