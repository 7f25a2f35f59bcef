//! The simulated overlay, at three sizes and under both strategies. Its times are virtual, so the machine does not
//! matter.

use std::time::Duration;

use sealbus_proto::wire::mesh::Strategy;
use sealbus_sim::mesh::{Findings, study};

const SIZES: [usize; 3] = [62, 250, 1000];
const EVENTS: u32 = 320;
/// The most depth that the second fourfold growth may add, relative to the first. Logarithmic depth gives 1, and depth
/// that grew with the square root of the size would give 2.
const MAX_STEP_RATIO: f64 = 1.5;

/// Returns whether nothing was lost, and depth grew with the logarithm.
pub fn measure() -> bool {
    let strategies = [Strategy::Flooding, Strategy::MultiCredential];
    let threads = strategies.map(|strategy| std::thread::spawn(move || SIZES.map(|peers| report(peers, strategy))));
    threads.into_iter().map(|thread| thread.join().expect("a study panicked")).fold(true, |is_met, all| {
        let [small, middle, large] = all.each_ref().map(mean_depth);
        let step_ratio = (large - middle) / (middle - small);
        println!(
            "mean depth {small:.1}, {middle:.1}, {large:.1}: the second step is \
         {step_ratio:.2} of the first (target: at most {MAX_STEP_RATIO})"
        );
        is_met && step_ratio <= MAX_STEP_RATIO && all.iter().all(|one| one.lost_events + one.notices == 0)
    })
}

fn report(peers: usize, strategy: Strategy) -> Findings {
    let findings = study(1, peers, EVENTS, strategy);
    let Findings {
        join_delays,
        delivery_delays,
        depths,
        most_children,
        roots,
        lost_events,
        notices,
        collusion,
        probing,
        ..
    } = &findings;
    let spread = |all: &[Duration]| [50, 99].map(|percent| all[(all.len() - 1) * percent / 100].as_millis());
    let percent = |share: f64| format!("{:.1}%", 100.0 * share);
    println!(
        "{peers} peers, {strategy}:\n  \
         median and 99th percentile, in ms: joining {:?}, delivery {:?}\n  \
         {} virtual peers, {roots} roots, mean depth {:.1}, greatest {}, most children {most_children}\n  \
         false positives {}, events lost {lost_events}, notices {notices}, pairings at a peer {}\n  \
         colluding parents: have {} of peers as children, know {:.1} of those credentials' {:.1} levels, \
         and are certain of {} of wanted cells\n  \
         an insider: finds {} of ranges by joins, and {} of credentials by events",
        spread(join_delays),
        spread(delivery_delays),
        depths.len(),
        mean_depth(&findings),
        depths[depths.len() - 1],
        percent(findings.false_positives),
        findings.pairings / peers as u64,
        percent(collusion.exposed),
        collusion.levels_known,
        collusion.levels,
        percent(collusion.cells_certain),
        percent(probing.ranges_by_joins),
        percent(probing.credentials_by_events),
    );
    findings
}

fn mean_depth(findings: &Findings) -> f64 {
    f64::from(findings.depths.iter().sum::<u32>()) / findings.depths.len() as f64
}
