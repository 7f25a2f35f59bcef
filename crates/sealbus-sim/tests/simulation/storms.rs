//! The whole system under every kind of fault at once.

use std::collections::BTreeSet;
use std::sync::Mutex;

use sealbus_sim::storm::{self, StormReport};

use super::seeds;

#[test]
fn the_promises_hold_in_every_storm() {
    if let Ok(seed) = std::env::var("SEALBUS_SEED") {
        return storm::run(seed.parse().unwrap()).map(drop).unwrap_or_else(|failure| panic!("{failure}"));
    }
    let first = std::env::var("SEALBUS_FIRST_SEED").map_or(0, |seed| seed.parse().unwrap());
    let (seeds, outcomes) = (Mutex::new(seeds(40).map(move |seed| first + seed)), Mutex::new(Vec::new()));
    let next = || seeds.lock().unwrap().next();
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            scope.spawn(|| {
                let own: Vec<_> = std::iter::from_fn(next).map(|seed| (seed, storm::run(seed))).collect();
                outcomes.lock().unwrap().extend(own);
            });
        }
    });
    let (mut all, mut failures) = (StormReport::default(), BTreeSet::new());
    for (seed, outcome) in outcomes.into_inner().unwrap() {
        match outcome {
            Ok(report) => {
                (all.delivered, all.missing) = (all.delivered + report.delivered, all.missing + report.missing);
                all.kinds.extend(report.kinds);
            }
            Err(failure) => _ = failures.insert(format!("SEALBUS_SEED={seed}: {}", failure.lines().last().unwrap())),
        }
    }
    assert!(failures.is_empty(), "{} storms failed:\n{}", failures.len(), Vec::from_iter(failures).join("\n"));
    println!("{} events were delivered and {} reported missing, under {:?}", all.delivered, all.missing, all.kinds);
    let kinds = [
        "relay mode",
        "partitions",
        "erasure",
        "erasure of copies",
        "broker mode",
        "mesh mode",
        "power cut",
        "full disk",
        "busy relay",
        "stalled disk",
        "stalled path",
        "restored log",
        "relay forges",
        "short runs",
        "outage after a change",
        "clock step",
        "restored authority",
        "rolled-back authority",
        "wiped disk",
        "damaged log",
        "power cut in a repair",
        "moved log",
        "drained relay",
        "spool offline",
        "spool power cut",
        "new keys",
        "refilled pad",
        "pad ran low",
        "lost delta",
        "reusable invite",
        "changed member",
        "new node",
        "revoked node",
    ];
    assert!(all.delivered > all.missing && all.missing > 0 && kinds.iter().all(|kind| all.kinds.contains(kind)));
}

#[test]
fn one_seed_gives_one_storm() {
    for seed in [1, 10, 30] {
        let first = storm::run(seed);
        assert_eq!(first, storm::run(seed));
        assert_ne!(first, storm::run(seed + 1));
    }
}
