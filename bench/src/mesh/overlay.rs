//! The simulated overlay, at three sizes and under both strategies: its shape, and what colluders learn. Its times are
//! virtual, so the machine does not matter.

use std::time::Duration;

use anyhow::{Result, ensure};
use sealbus_proto::wire::mesh::Strategy;
use sealbus_sim::mesh::{Collusion, Findings, Knowledge, Subscribing, study};

use super::primitives::Primitives;
use super::seeds::{self, SEEDS, Spread};
use super::stand_in;

const SIZES: [usize; 3] = [62, 250, 1000];
const EVENTS: u32 = 64;
/// The most depth that the second fourfold growth may add, relative to the first. Logarithmic depth gives 1, and depth
/// that grew with the square root of the size would give 2.
const MAX_STEP_RATIO: f64 = 1.5;

/// Returns whether nothing was lost, and depth grew with the logarithm.
pub fn measure() -> Result<bool> {
    let small = || study(1, 20, 32, Strategy::MultiCredential, Subscribing::Whole);
    ensure!(small() == stand_in::with(Primitives::default(), small), "the stand-in for the curve changes the outcome");
    println!("the overlay, as the mean and the range of {SEEDS} seeds:");
    let mut is_met = true;
    for strategy in [Strategy::Flooding, Strategy::MultiCredential] {
        let all = SIZES.map(|peers| report(peers, strategy, Subscribing::Whole));
        let [small, middle, large] = all.each_ref().map(|runs| Spread::of(runs, mean_depth).mean);
        let step_ratio = (large - middle) / (middle - small);
        println!(
            "mean depth {small:.1}, {middle:.1}, {large:.1}: the second step is \
             {step_ratio:.2} of the first (target: at most {MAX_STEP_RATIO})"
        );
        is_met &= step_ratio <= MAX_STEP_RATIO && all.iter().flatten().all(|one| one.lost_events + one.notices == 0);
    }
    report(SIZES[1], Strategy::MultiCredential, Subscribing::CellByCell);
    Ok(is_met)
}

fn report(peers: usize, strategy: Strategy, subscribing: Subscribing) -> Vec<Findings> {
    let runs = seeds::each(Primitives::default(), |seed| study(seed, peers, EVENTS, strategy, subscribing));
    let manner = if subscribing == Subscribing::CellByCell { ", with a subscription for each cell" } else { "" };
    let over = |figure: fn(&Findings) -> f64| Spread::of(&runs, figure);
    println!(
        "{peers} hosts, {strategy}{manner}:\n  \
         joining, in ms: median {}, 99th percentile {}\n  \
         delivery, in ms: median {}, 99th percentile {}\n  \
         virtual peers {}, roots {}, mean depth {:.1}, greatest {}, most children {}\n  \
         false positives {:.1}%, events lost {}, notices {}, pairings at a peer {}\n  \
         an insider finds {}% of ranges by joins, and {}% of credentials by events",
        over(|run| percentile(&run.join_delays, 50)),
        over(|run| percentile(&run.join_delays, 99)),
        over(|run| percentile(&run.delivery_delays, 50)),
        over(|run| percentile(&run.delivery_delays, 99)),
        over(|run| run.depths.len() as f64),
        over(|run| run.roots as f64),
        over(mean_depth),
        over(|run| run.depths[run.depths.len() - 1].into()),
        over(|run| run.most_children.into()),
        over(|run| 100.0 * run.false_positives),
        over(|run| run.lost_events as f64),
        over(|run| run.notices as f64),
        Spread::of(&runs, |run| run.pairings as f64 / peers as f64),
        over(|run| 100.0 * run.probing.ranges_by_joins),
        over(|run| 100.0 * run.probing.credentials_by_events),
    );
    for (place, Collusion { one_in, .. }) in runs[0].collusion.iter().enumerate() {
        let known = |pick: fn(&Collusion) -> Knowledge| runs.iter().map(|run| pick(&run.collusion[place])).collect();
        let views: [(_, Vec<_>); 2] =
            [("as parents", known(|one| one.as_parents)), ("in all", known(|one| one.in_all))];
        for (view, known) in views {
            println!(
                "  1 in {one_in} colluding, {view}: subscriptions reconstructed {:.1}%, \
                 with a credential known {:.1}%; cells certain {:.1}%",
                Spread::of(&known, |one| 100.0 * one.reconstructed),
                Spread::of(&known, |one| 100.0 * one.exposed),
                Spread::of(&known, |one| 100.0 * one.cells),
            );
        }
    }
    runs
}

fn percentile(sorted: &[Duration], percent: usize) -> f64 {
    sorted[(sorted.len() - 1) * percent / 100].as_secs_f64() * 1e3
}

fn mean_depth(findings: &Findings) -> f64 {
    f64::from(findings.depths.iter().sum::<u32>()) / findings.depths.len() as f64
}
