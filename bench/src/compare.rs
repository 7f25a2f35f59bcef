//! Sealbus beside its peers. The systems take turns, so that a busy moment of the machine falls on all of them.

use std::path::Path;

use anyhow::{Context, Result};
use tokio::task::block_in_place;

use crate::drive::{Outcome, Workload};
use crate::report::{Check, Figure, Row};
use crate::round::EVENT_BYTES;
use crate::sealed::NO_LOG;
use crate::{ceiling, nats, outside, pipes, sealed};

pub const CEILING: &str = "Copying bytes, no TLS";
pub const ONE_TO_ONE: Workload = Workload { bytes: EVENT_BYTES, events: 20_000, subscribers: 1, per_second: None };
const RATE: &str = "deliveries a second";
/// The time that IEC 61850 allows for a trip message.
const TRIP_MICROS: f64 = 4000.0;

/// The settings of a comparison: the programs to run, and the number and length of the rounds.
pub struct Comparison<'a> {
    pub binary: &'a Path,
    pub peers: &'a Path,
    pub rounds: u8,
    pub seconds: f64,
}

/// A running system, and the client through which it is measured.
#[derive(Clone, Copy)]
enum System<'a> {
    /// Sealbus, through its client library.
    Library(&'a sealed::Deployment),
    /// Sealbus, through `sealbus pub` and `sealbus sub`.
    Commands(&'a sealed::Deployment),
    Nats(&'a nats::Deployment),
    RawNats(&'a nats::Deployment),
    JetStream(&'a nats::Deployment),
    /// Zenoh or Mosquitto.
    Outside(&'a outside::Deployment),
    /// A server that only copies bytes.
    Ceiling,
}

impl System<'_> {
    async fn round(self, work: Workload) -> Result<Outcome> {
        match self {
            Self::Library(sealbus) => sealbus.round(work).await,
            Self::Commands(sealbus) => Ok(pipes::lines_round(sealbus, work).await?.0),
            Self::Nats(server) => server.core_round(work).await,
            Self::RawNats(server) => server.raw_round(work).await,
            Self::JetStream(server) => server.jetstream_round(work).await,
            Self::Outside(peer) => block_in_place(|| peer.round(work)),
            Self::Ceiling => ceiling::round(work).await,
        }
    }
}

/// The running servers of the systems that Sealbus is compared with.
struct Peers {
    nats: nats::Deployment,
    zenoh: outside::Deployment,
    mosquitto: outside::Deployment,
}

impl Peers {
    fn start(program: &Path) -> Result<Self> {
        let (zenoh, mosquitto) = (outside::Deployment::zenoh(program)?, outside::Deployment::mosquitto(program)?);
        Ok(Self { nats: nats::Deployment::start()?, zenoh, mosquitto })
    }

    /// Lists `ours`, and then the other systems.
    fn after<'a>(&'a self, ours: &[(&'a str, System<'a>)]) -> Vec<(&'a str, System<'a>)> {
        let theirs = [
            ("Zenoh", System::Outside(&self.zenoh)),
            ("NATS", System::Nats(&self.nats)),
            ("Mosquitto", System::Outside(&self.mosquitto)),
            (CEILING, System::Ceiling),
        ];
        [ours, &theirs].concat()
    }
}

impl Comparison<'_> {
    pub async fn throughput(&self) -> Result<Vec<Row>> {
        let (sealbus, peers, mut rows) = (self.sealbus(NO_LOG)?, Peers::start(self.peers)?, Vec::new());
        for (name, bytes, subscribers, target) in [
            ("200 bytes to one subscriber", EVENT_BYTES, 1, 1.5),
            ("200 bytes to eight subscribers", EVENT_BYTES, 8, 1.5),
            ("16 bytes to one subscriber", 16, 1, 2.0),
            ("16 KiB to one subscriber", 16 << 10, 1, 0.5),
        ] {
            let systems = peers.after(&[("Sealbus", System::Library(&sealbus))]);
            rows.push(self.rates(name, &systems, Workload { bytes, subscribers, ..ONE_TO_ONE }, target).await?);
        }
        Ok(rows)
    }

    pub async fn lines(&self) -> Result<Row> {
        let (sealbus, nats) = (self.sealbus(NO_LOG)?, nats::Deployment::start()?);
        let systems =
            [("Sealbus, pub to sub", System::Commands(&sealbus)), ("NATS, raw socket", System::RawNats(&nats))];
        self.rates("Lines of 200 bytes", &systems, ONE_TO_ONE, 1.5).await
    }

    pub async fn durable(&self) -> Result<Row> {
        let (sealbus, nats) = (self.sealbus("")?, nats::Deployment::start()?);
        let systems = [("Sealbus", System::Library(&sealbus)), ("JetStream", System::JetStream(&nats))];
        self.rates("200 bytes, stored and acknowledged", &systems, ONE_TO_ONE, 3.0).await
    }

    pub async fn carrier(&self) -> Result<Row> {
        let nats = nats::Deployment::start()?;
        let (core, logged) = (self.sealbus(&format!("{} --retain 0", nats.via()?))?, self.sealbus(&nats.via()?)?);
        let systems = [
            ("Sealbus on core NATS", System::Library(&core)),
            ("Sealbus on JetStream", System::Library(&logged)),
            ("NATS", System::Nats(&nats)),
        ];
        self.rates("200 bytes through one NATS server", &systems, ONE_TO_ONE, 1.0).await
    }

    pub async fn latency(&self) -> Result<Vec<Row>> {
        let (signed, pairwise) = (self.sealbus(NO_LOG)?, self.sealbus(&format!("{NO_LOG} --stack pairwise-mac"))?);
        let peers = Peers::start(self.peers)?;
        let systems = peers
            .after(&[("Sealbus", System::Library(&signed)), ("Sealbus, pairwise-mac", System::Library(&pairwise))]);
        let paced =
            |rate| Workload { per_second: Some(rate), events: (f64::from(rate) * self.seconds) as u64, ..ONE_TO_ONE };

        let figures = self.take_turns(&systems, |_| paced(1000), |outcome| outcome.median_micros).await?;
        let best = least(figures.iter().filter(|figure| ["Zenoh", "NATS"].contains(&&*figure.system)))?;
        let checks = vec![
            Check::at_most(format!("Sealbus to {}", best.system), figures[0].median / best.median, 1.35),
            Check::at_most(format!("pairwise-mac to {}", best.system), figures[1].median / best.median, 1.0),
        ];
        let slow = Row { work: "Median delay at 1,000 events a second".into(), unit: "microseconds", figures, checks };

        let figures = self.take_turns(&systems, |_| paced(100_000), |outcome| outcome.p99_micros).await?;
        let best = least(figures.iter().filter(is_peer))?;
        let checks = vec![
            Check::at_most(format!("Sealbus to {}", best.system), figures[0].median / best.median, 2.0),
            Check::at_most("Sealbus to the 4 ms of IEC 61850", figures[0].median / TRIP_MICROS, 1.0),
        ];
        let work = "99th percentile of delay at 100,000 events a second".into();
        Ok(vec![slow, Row { work, unit: "microseconds", figures, checks }])
    }

    pub fn sealbus(&self, stream_flags: &str) -> Result<sealed::Deployment> {
        sealed::Deployment::start(self.binary, stream_flags)
    }

    /// Measures each system's throughput, and checks that the first reaches `target` times that of the fastest peer.
    async fn rates(&self, name: &str, systems: &[(&str, System<'_>)], trial: Workload, target: f64) -> Result<Row> {
        let mut works = Vec::new();
        // Two trials warm each system up, and find how many events fill a round.
        for (name, system) in systems {
            let mut work = trial;
            for share in [0.2, 1.0] {
                let rate = system.round(work).await.context(name.to_string())?.deliveries_per_second;
                work.events = (rate * self.seconds * share) as u64 / work.subscribers as u64 + 1;
            }
            works.push(work);
        }
        let figures = self.take_turns(systems, |index| works[index], |outcome| outcome.deliveries_per_second).await?;
        let best = figures.iter().filter(is_peer).max_by(|one, other| one.median.total_cmp(&other.median));
        let (ours, best) = (&figures[0], best.context("there is no peer")?);
        let checks = vec![Check::at_least(format!("ratio to {}", best.system), ours.median / best.median, target)];
        Ok(Row { work: name.into(), unit: RATE, figures, checks })
    }

    async fn take_turns(
        &self,
        systems: &[(&str, System<'_>)],
        work_for: impl Fn(usize) -> Workload,
        measure: fn(Outcome) -> f64,
    ) -> Result<Vec<Figure>> {
        let mut samples = vec![Vec::new(); systems.len()];
        for _ in 0..self.rounds {
            for (index, (name, system)) in systems.iter().enumerate() {
                samples[index].push(measure(system.round(work_for(index)).await.context(name.to_string())?));
            }
        }
        Ok(systems.iter().zip(samples).map(|((name, _), samples)| Figure::new(name, samples)).collect())
    }
}

fn is_peer(figure: &&Figure) -> bool {
    !figure.system.starts_with("Sealbus") && figure.system != CEILING
}

fn least<'a>(figures: impl Iterator<Item = &'a Figure>) -> Result<&'a Figure> {
    figures.min_by(|one, other| one.median.total_cmp(&other.median)).context("there is no peer")
}
