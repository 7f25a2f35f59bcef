//! What the targets share: a small domain with fixed keys, so that inputs get past decoding to what acts on them.

use std::sync::LazyLock;

use bytes::Bytes;
use sealbus_authority::State;
use sealbus_crypto::batch::Batch;
use sealbus_crypto::mesh::{Master, Parameters};
use sealbus_crypto::{Entropy, Secret, SigningKeys};
use sealbus_model::{Event, FixedBytes, NodeId, Rate, StreamId, Time};
use sealbus_proto::relay::{Requester, StreamRelay};
use sealbus_proto::subscribe::{Delivery, PollResult, Position, RouteAction, Selection, SubscriberState};
use sealbus_proto::wire::copy::{CopyFrame, CopyRequest};
use sealbus_proto::wire::data::{RelayFrame, SubscribeRequest};
use sealbus_proto::wire::enrol::LinkPad;
use sealbus_proto::wire::snapshot::{CopySource, Copying, Snapshot};
use sealbus_sim::{MemoryDisk, samples};

/// The state of the sample domain, with real snapshots, keys and batches for the targets to use.
pub struct Fixture {
    pub state: State,
    pub now: Time,
    pub stream: StreamId,
    pub reader: Snapshot,
    pub reader_pad: LinkPad,
    pub publisher_keys: SigningKeys,
    pub batches: Vec<Bytes>,
    relay: Snapshot,
}

pub static FIXTURE: LazyLock<Fixture> = LazyLock::new(|| {
    let world = samples::world();
    let (state, now, reader) = (world.state().clone(), world.now(), world.snapshot("reader").clone());
    let (id, name) = state.relays().next().map(|relay| (relay.id, relay.name.clone())).unwrap();
    let mut relay = state.snapshot(id, now).unwrap();
    // The relay stands for another copy of its own log.
    let sources = vec![CopySource { id, name, path: None, is_whole: true, is_moving: false, is_paused: false }];
    let mut assignment = relay.config.carried[0].clone();
    assignment.copying = Copying { sources, copiers: [id].into(), ..Copying::default() };
    relay.config.carried.insert(assignment);
    Fixture {
        relay,
        stream: reader.config.streams[0].stream.id,
        reader_pad: world.pad_of("reader").unwrap(),
        publisher_keys: world.forger("reader", "meter").signing,
        batches: world.relayed().iter().map(|batch| batch.encoded().clone()).collect(),
        state,
        now,
        reader,
    }
});

/// A mesh's master key and public parameters, which are always the same.
pub static MESH: LazyLock<(Master, Parameters)> = LazyLock::new(|| {
    let master = Master::from_seed(&Secret::generate(&mut CountingEntropy(0)));
    let parameters = master.publish().decode().unwrap();
    (master, parameters)
});

/// Entropy from a counter, so that an input does the same each time.
pub struct CountingEntropy(pub u64);

impl Entropy for CountingEntropy {
    fn fill(&mut self, bytes: &mut [u8]) {
        for part in bytes.chunks_mut(8) {
            self.0 += 1;
            part.copy_from_slice(&self.0.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_be_bytes()[..part.len()]);
        }
    }
}

/// The bytes that separate the pieces of an input.
pub const SEPARATOR: &[u8; 4] = b"\n--\n";

/// Splits an input at each `SEPARATOR`, and yields at most 16 pieces.
pub fn pieces(mut input: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let end = input.windows(SEPARATOR.len()).position(|window| window == SEPARATOR).unwrap_or(input.len());
        let piece = (!input.is_empty()).then_some(&input[..end]);
        input = input.get(end + SEPARATOR.len()..).unwrap_or_default();
        piece
    })
    .take(16)
}

/// Appends the checksum of a stored record, which a fuzzer would never get right.
pub fn checksummed(bytes: &[u8]) -> Vec<u8> {
    [bytes, &crc32fast::hash(bytes).to_be_bytes()].concat()
}

impl Fixture {
    pub fn node(&self, name: &str) -> NodeId {
        self.state.node_named(&format!("{name}@sim").parse().unwrap()).unwrap().id
    }

    pub fn relay(&self, disk: MemoryDisk) -> Option<StreamRelay<MemoryDisk>> {
        let mut relay = StreamRelay::open(disk, FixedBytes([1; _]), self.stream).ok()?;
        relay.update(&self.relay.config.carried[0], &self.relay);
        Some(relay)
    }

    /// Has the publisher send these batches, and the relay write them.
    pub fn store<'a>(&self, relay: &mut StreamRelay<MemoryDisk>, batches: impl Iterator<Item = &'a Bytes>) {
        let mut ingress = relay.accept_publisher(self.node("meter"), self.now).unwrap();
        for batch in batches {
            relay.ingest(&mut ingress, Batch::decode(batch.clone()).unwrap(), self.now).unwrap();
        }
        self.write(relay, self.now);
    }

    /// The frames with which the relay answers one that copies from it.
    pub fn answer(&self, relay: &mut StreamRelay<MemoryDisk>, request: &CopyRequest) -> Vec<CopyFrame> {
        let Ok(mut job) = relay.serve_copy(self.node("relay"), request, self.now) else { return Vec::new() };
        std::iter::from_fn(|| job.next_frames().unwrap()).flatten().collect()
    }

    /// Does all the work that a relay has for its disk.
    pub fn write(&self, relay: &mut StreamRelay<MemoryDisk>, now: Time) {
        relay.handle_tick(now);
        while let Some(job) = relay.poll_write(now) {
            let _ = relay.handle_written(job.run());
        }
        while let Some(job) = relay.poll_check(now) {
            let _ = relay.handle_checked(job.run());
        }
    }

    /// Has the relay serve a subscription to the end of its log. Panics if it would go on for ever.
    pub fn serve(&self, relay: &mut StreamRelay<MemoryDisk>, asker: NodeId, start: SubscribeRequest) {
        let _ = relay.check_requester(&mut Requester::new(asker, &start), self.now);
        let Ok((mut cursor, _)) = relay.accept_subscriber(asker, start, self.now) else { return };
        let mut turns = 0..10_000;
        while let Ok(Some(reading)) = relay.poll_read(&mut cursor, self.now) {
            turns.next().expect("the cursor never reached the end");
            let _ = cursor.advance(reading);
        }
    }

    /// Feeds frames to a new subscriber, and returns the events that it delivers. Returns `None` if it cannot begin.
    pub fn read(
        &self,
        snapshot: &Snapshot,
        position: Position,
        rate: Option<Rate>,
        frames: Vec<RelayFrame>,
    ) -> Option<Vec<Event>> {
        let (home, selection) = ("sim".parse().unwrap(), Selection { rate, ..Selection::default() });
        let mut machine =
            SubscriberState::begin(home, self.stream, snapshot, position, selection, None, self.now).ok()?;
        machine.set_routes(&snapshot.stream(self.stream)?.plans.first()?.routes);
        let RouteAction::Open { id: route_id, .. } = machine.poll_route_action()? else { return None };
        let mut events = Vec::new();
        let mut drain = |machine: &mut SubscriberState| {
            while let PollResult::Delivery(delivery) = machine.poll() {
                match delivery {
                    Delivery::Event(received) => events.push(received.event),
                    Delivery::Notice(notice) => drop(notice.to_string()),
                }
            }
        };
        for frame in frames {
            if machine.accepts(route_id) {
                machine.handle(route_id, frame, self.now);
            }
            drain(&mut machine);
            machine.needs_new_snapshot();
            machine.update(snapshot, true);
            drain(&mut machine);
        }
        (0..4).for_each(|tick| machine.handle_tick(self.now + std::time::Duration::from_millis(60_000 + 600 * tick)));
        drain(&mut machine);
        Some(events)
    }

    pub fn real_frames(&self) -> Vec<RelayFrame> {
        self.batches.iter().cloned().map(frame_of).collect()
    }
}

pub fn frame_of(batch: Bytes) -> RelayFrame {
    RelayFrame::Batch { resume: 0, end: 0, batch }
}
