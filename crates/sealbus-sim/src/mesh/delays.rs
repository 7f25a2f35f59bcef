//! One experiment on a growing overlay: the delays of joining and of delivery, with and without security.
//!
//! Each attribute has 256 cells. Events fall on a few points of the index. A reader is granted a box around one of
//! them, which takes in a half, a quarter, an eighth or a sixteenth of each attribute.

use std::time::Duration;

use sealbus_model::{Action, Event};
use sealbus_proto::subscribe::Delivery;

use super::network::Mesh;
use super::process::ProcessId;
use super::timing::{Costs, Timing};

const CELLS: u32 = 256;
const POINTS: usize = 8;
/// The members whose grants the peers have.
const READERS: usize = 64;
/// The joins that are timed at each size.
const JOINS: usize = 10;
const JOIN_GAP: Duration = Duration::from_millis(20);
/// The time after each timed join or event, in which every core finishes its work.
const PAUSE: Duration = Duration::from_millis(300);
/// The time in which roots find the peers that cover them, after the overlay has grown.
const SETTLING: Duration = Duration::from_secs(4);
/// The part that each timed joiner and publisher has in a link's delay, so that chance does not tell them apart.
const MEAN_DISTANCE: Duration = Duration::from_micros(7500);

/// The mean delays in one overlay.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Delays {
    /// From a subscription's start until it is ready.
    pub join: Duration,
    /// From publishing to delivery, for an event that needs a new capsule.
    pub first_event: Duration,
    /// The same for a later event in the same cell.
    pub later_event: Duration,
}

/// The delays of one overlay, as if it had no cryptography and as it is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DelayPair {
    pub plain: Delays,
    pub secure: Delays,
}

/// An overlay, with the points that its events fall on.
struct Overlay {
    mesh: Mesh,
    points: Vec<Vec<u32>>,
    /// Each peer, with the points that its grant takes in.
    peers: Vec<(ProcessId, Vec<usize>)>,
    /// The points that each reader's grant takes in.
    readers: Vec<Vec<usize>>,
}

/// Grows an overlay through these numbers of peers, and measures it at each. Panics if an event is lost.
pub fn delays(seed: u64, attributes: usize, sizes: &[usize], costs: Costs) -> Vec<DelayPair> {
    let mut overlay = Overlay::new(seed, attributes);
    let measure = |size: &usize| {
        overlay.grow_to(*size);
        let joiners: Vec<usize> = (0..JOINS).map(|_| overlay.mesh.rng().usize(..READERS)).collect();
        let [plain, secure] = [Timing::Plain, Timing::Charged(costs)].map(|timing| {
            // What was computed while the overlay grew is charged to nobody.
            (costs.curve)();
            (overlay.mesh.timing, overlay.mesh.distance) = (timing, Some(MEAN_DISTANCE));
            let [first_event, later_event] = overlay.time_events();
            Delays { join: mean(joiners.iter().map(|reader| overlay.time_join(*reader))), first_event, later_event }
        });
        DelayPair { plain, secure }
    };
    sizes.iter().map(measure).collect()
}

impl Overlay {
    fn new(seed: u64, attributes: usize) -> Self {
        let index: Vec<String> = (0..attributes).map(|place| format!("a{place}=int:0..{CELLS}")).collect();
        let index: Vec<&str> = index.iter().map(String::as_str).collect();
        let mut mesh = Mesh::new(seed, &index, |options| options.mesh.epoch = Some(Duration::from_secs(86_400)));
        mesh.authority.is_checked = false;
        let mut points: Vec<Vec<u32>> = Vec::new();
        while points.len() < POINTS {
            let point = (0..attributes).map(|_| mesh.rng().u32(..CELLS)).collect();
            points.extend(Some(point).filter(|point| !points.contains(point)));
        }
        mesh.grant("source", Action::Publish, "");
        let grant = |reader: usize| {
            let around = |value: &u32| {
                let width = CELLS >> mesh.rng().u32(1..=4);
                value / width * width..value / width * width + width
            };
            let ranges: Vec<_> = points[reader % POINTS].iter().map(around).collect();
            let tests = ranges.iter().enumerate();
            let tests = tests.map(|(place, range)| format!("a{place} >= {} AND a{place} < {}", range.start, range.end));
            mesh.grant(&format!("reader{reader}"), Action::Subscribe, &tests.collect::<Vec<_>>().join(" AND "));
            let is_inside = |point: &usize| ranges.iter().zip(&points[*point]).all(|(range, at)| range.contains(at));
            (0..POINTS).filter(is_inside).collect()
        };
        let readers = (0..READERS).map(grant).collect();
        Self { mesh, points, peers: Vec::new(), readers }
    }

    fn grow_to(&mut self, size: usize) {
        (self.mesh.timing, self.mesh.distance) = (Timing::RoundTrips, None);
        while self.peers.len() < size {
            let reader = self.mesh.rng().usize(..READERS);
            self.peers.push((self.mesh.start_subscriber(&format!("reader{reader}"), ""), self.readers[reader].clone()));
            self.mesh.run_for(JOIN_GAP);
        }
        self.mesh.run_until(|mesh| self.peers.iter().all(|(peer, _)| mesh.peer(*peer).is_ready()));
        self.mesh.run_for(SETTLING);
    }

    /// Times one more peer's join. The peer then leaves, so that the overlay keeps its size.
    fn time_join(&mut self, reader: usize) -> Duration {
        let peer = self.mesh.subscribe(&format!("reader{reader}"), "");
        self.mesh.kill(peer);
        self.mesh.run_for(PAUSE);
        let process = &self.mesh.processes[peer];
        process.ready_at.expect("it has joined").since(process.started_at)
    }

    /// Publishes twice on every point, in a new run. Returns the mean delay of the first events, and of the second.
    fn time_events(&mut self) -> [Duration; 2] {
        let (source, mut sent_at) = (self.mesh.begin_run("source"), Vec::new());
        self.mesh.run_for(Duration::from_secs(1));
        for point in self.points.iter().chain(&self.points) {
            let fields: Vec<String> =
                point.iter().enumerate().map(|(place, at)| format!("\"a{place}\":{at}")).collect();
            sent_at.push(self.mesh.now());
            let event = Event::json(format!("{{{}}}", fields.join(","))).expect("valid JSON");
            self.mesh.publish(source, event).expect("it is within the index");
            self.mesh.run_for(PAUSE);
        }
        self.mesh.finish(source);
        let mut delays = [Vec::new(), Vec::new()];
        for (peer, points) in &self.peers {
            let deliveries = std::mem::take(&mut self.mesh.processes[*peer].deliveries);
            assert_eq!(deliveries.len(), 2 * points.len(), "peer {peer}");
            for (at, delivery) in deliveries {
                let Delivery::Event(received) = delivery else { panic!("peer {peer} got {delivery:?}") };
                delays[received.seq as usize / POINTS].push(at.since(sent_at[received.seq as usize]));
            }
        }
        delays.map(|delays| mean(delays.into_iter()))
    }
}

fn mean(all: impl ExactSizeIterator<Item = Duration>) -> Duration {
    let count = all.len() as u32;
    all.sum::<Duration>() / count
}
