//! Running a simulation from several seeds, on all cores.

use std::sync::Mutex;

use super::primitives::Primitives;
use super::stand_in;

pub const SEEDS: u64 = 5;

/// Returns the result for each seed, in order. The simulation runs on the stand-in for the curve.
pub fn each<T: Send>(costs: Primitives, simulate: impl Fn(u64) -> T + Sync) -> Vec<T> {
    let seeds = Mutex::new(1..=SEEDS);
    let next = || seeds.lock().expect("nothing panics with the lock").next();
    let work = || Vec::from_iter(std::iter::from_fn(next).map(|seed| (seed, stand_in::with(costs, || simulate(seed)))));
    let mut results: Vec<(u64, T)> = std::thread::scope(|scope| {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads: Vec<_> = (0..cores).map(|_| scope.spawn(work)).collect();
        threads.into_iter().flat_map(|thread| thread.join().expect("a simulation panicked")).collect()
    });
    results.sort_by_key(|(seed, _)| *seed);
    results.into_iter().map(|(_, result)| result).collect()
}

/// The mean and the range of one figure over the seeds.
#[derive(Debug, Clone, Copy)]
pub struct Spread {
    pub mean: f64,
    pub least: f64,
    pub most: f64,
}

impl Spread {
    pub fn of<T>(results: &[T], figure: impl Fn(&T) -> f64) -> Self {
        let all = || results.iter().map(&figure);
        let mean = all().sum::<f64>() / results.len() as f64;
        Self { mean, least: all().fold(f64::MAX, f64::min), most: all().fold(f64::MIN, f64::max) }
    }
}

impl std::fmt::Display for Spread {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (Self { mean, least, most }, digits) = (self, f.precision().unwrap_or(0));
        write!(f, "{mean:.digits$} ({least:.digits$} to {most:.digits$})")
    }
}
