//! Copying between relays: each piece is a request to a source, and a frame to a relay that repairs its log.

#![no_main]

use std::cell::RefCell;
use std::ops::DerefMut;

use bytes::Bytes;
use sealbus_fuzz::{FIXTURE, pieces};
use sealbus_model::Time;
use sealbus_proto::relay::{LogHandle, Repair, RepairStep, StreamRelay};
use sealbus_proto::wire;
use sealbus_proto::wire::data::SubscribeRequest;
use sealbus_sim::MemoryDisk;

/// A relay that a repair can borrow.
struct Shared(RefCell<StreamRelay<MemoryDisk>>);

impl LogHandle for Shared {
    type Disk = MemoryDisk;

    fn lock(&self) -> impl DerefMut<Target = StreamRelay<MemoryDisk>> {
        self.0.borrow_mut()
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (fixture, disk, mut repair) = (&*FIXTURE, MemoryDisk::default(), Repair::default());
    let (relay, mut now) = (Shared(fixture.relay(disk.clone()).unwrap().into()), fixture.now);
    fixture.store(&mut relay.lock(), fixture.batches.iter().step_by(3));
    let mut frames = pieces(input);
    for _ in 0..200 {
        let handled = repair.poll(&relay, now).and_then(|step| match step {
            RepairStep::Receive(_) => {
                let frame = frames.next().ok_or(std::io::ErrorKind::UnexpectedEof)?;
                repair.handle_frames(vec![Bytes::copy_from_slice(frame)], &relay, now)
            }
            RepairStep::Wait(wait) => {
                now = now + wait;
                Ok(())
            }
            RepairStep::Send(..) => Ok(()),
        });
        handled.is_err().then(|| repair.handle_failure(&relay));
        fixture.write(&mut relay.lock(), now);
    }
    for request in pieces(input).filter_map(|piece| wire::decode(piece).ok()) {
        fixture.answer(&mut relay.lock(), &request);
    }
    fixture.serve(&mut relay.lock(), fixture.node("reader"), SubscribeRequest::since(Time::MIN));
    fixture.relay(disk).expect("it opened before");
});
