//! What more views, a large file, more subscribers and more events cost.

use anyhow::Result;
use tokio::task::block_in_place;

use crate::compare::{Comparison, ONE_TO_ONE};
use crate::drive::Workload;
use crate::pipes;
use crate::report::{Check, Figure, Row};
use crate::round::bounded;
use crate::sealed::NO_LOG;
use crate::views::ViewDeployment;

const PROCESSES: [&str; 3] = ["pub", "relay", "sub"];
const PROCESS_LIMIT_MIB: f64 = 150.0;
const RELAY_LIMIT_MIB: f64 = 64.0;
const VIEW_EVENTS: u64 = 500_000;
const CROWD: Workload = Workload { subscribers: 1000, events: 30_000, ..ONE_TO_ONE };
const FEW_EVENTS: u64 = 2_000_000;
/// The ratio of peak memory that still counts as no growth. Queues fill to different depths from one run to the next.
const MEMORY_NOISE: f64 = 1.1;

impl Comparison<'_> {
    pub async fn views(&self) -> Result<Row> {
        let (one, eight) = (ViewDeployment::start(self.binary, 1)?, ViewDeployment::start(self.binary, 8)?);
        let mut samples = [Vec::new(), Vec::new()];
        for _ in 0..self.rounds {
            samples[0].push(bounded(one.round(4 * VIEW_EVENTS)).await?);
            samples[1].push(bounded(eight.round(VIEW_EVENTS)).await?);
        }
        let figures = figures(["one view", "eight views"], samples);
        let checks = vec![Check::at_least("ratio", figures[1].median / figures[0].median, 1.0 / 6.0)];
        Ok(Row {
            work: "JSON of 200 bytes, to a subscriber in each view".into(),
            unit: "events a second",
            figures,
            checks,
        })
    }

    pub fn csv(&self, megabytes: usize) -> Result<Row> {
        let sealbus = self.sealbus(NO_LOG)?;
        let (file, mut samples, mut peak) = (sealbus.homes.folder().join("rows.csv"), [Vec::new(), Vec::new()], 0.0);
        pipes::write_csv(&file, megabytes * 1_000_000)?;
        for _ in 0..self.rounds {
            let (converting, expected) = pipes::convert(&file)?;
            let (publishing, peaks) = pipes::publish_csv(&sealbus, &file, expected)?;
            samples[0].push(megabytes as f64 / publishing);
            samples[1].push(megabytes as f64 / converting);
            peak = peaks.into_iter().fold(peak, f64::max);
        }
        let figures = figures(["Sealbus, pub to sub", "csv and serde_json alone"], samples);
        let checks = vec![
            Check::at_least("ratio", figures[0].median / figures[1].median, 0.5),
            Check::at_most("peak MiB of any process", peak, PROCESS_LIMIT_MIB),
        ];
        Ok(Row { work: format!("{megabytes} MB of CSV to JSON Lines"), unit: "MB of CSV a second", figures, checks })
    }

    pub async fn crowd(&self) -> Result<Row> {
        let sealbus = self.sealbus(NO_LOG)?;
        let figures = figures(["Sealbus"], [vec![sealbus.round(CROWD).await?.deliveries_per_second]]);
        let checks = vec![Check::at_most("peak MiB of the relay", sealbus.relay.peak_memory_mib()?, PROCESS_LIMIT_MIB)];
        Ok(Row { work: "200 bytes to 1,000 subscribers".into(), unit: "deliveries a second", figures, checks })
    }

    pub async fn growth(&self) -> Result<Vec<Row>> {
        Ok(vec![self.tenfold("with no log", NO_LOG).await?, self.tenfold("with the default log", "").await?])
    }

    /// Compares the time and memory for some events and for ten times as many. Each round has new processes.
    async fn tenfold(&self, name: &str, stream_flags: &str) -> Result<Row> {
        let (mut samples, mut peaks) = ([Vec::new(), Vec::new()], [[0.0; 3]; 2]);
        for _ in 0..self.rounds {
            for (size, events) in [FEW_EVENTS, 10 * FEW_EVENTS].into_iter().enumerate() {
                let sealbus = block_in_place(|| self.sealbus(stream_flags))?;
                let (outcome, reached) = pipes::lines_round(&sealbus, Workload { events, ..ONE_TO_ONE }).await?;
                samples[size].push(1000.0 * events as f64 / outcome.deliveries_per_second);
                peaks[size] = std::array::from_fn(|process| f64::max(peaks[size][process], reached[process]));
            }
        }
        let (figures, [few, many]) = (figures(["2 million", "20 million"], samples), peaks);
        let mut checks = vec![Check::at_most("ratio of times", figures[1].median / figures[0].median, 11.0)];
        checks.extend((0..PROCESSES.len()).map(|process| {
            let what = format!("ratio of peak memory in {}, from {:.1} MiB", PROCESSES[process], few[process]);
            Check::at_most(what, many[process] / few[process], MEMORY_NOISE)
        }));
        checks.push(Check::at_most("peak MiB of the relay", many[1], RELAY_LIMIT_MIB));
        Ok(Row { work: format!("Lines of 200 bytes {name}"), unit: "milliseconds", figures, checks })
    }
}

fn figures<const N: usize>(names: [&str; N], samples: [Vec<f64>; N]) -> Vec<Figure> {
    names.into_iter().zip(samples).map(|(name, samples)| Figure::new(name, samples)).collect()
}
