//! A relay's folder: a checkpoint, and then segments. Whatever it holds, the relay refuses it or goes on from it.

#![no_main]

use sealbus_crypto::batch::Batch;
use sealbus_fuzz::{FIXTURE, checksummed, pieces};
use sealbus_model::Time;
use sealbus_proto::log::Disk;
use sealbus_proto::wire::data::SubscribeRequest;
use sealbus_sim::MemoryDisk;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (fixture, disk, mut pieces, mut base) = (&*FIXTURE, MemoryDisk::default(), pieces(input), 0);
    if let Some(checkpoint) = pieces.next().filter(|piece| !piece.is_empty()) {
        disk.replace("checkpoint", &checksummed(checkpoint)).unwrap();
    }
    for segment in pieces {
        disk.replace(&format!("{base:016x}.log"), &with_most_checksums(segment.to_vec())).unwrap();
        base += segment.len().saturating_sub(8);
    }
    let Some(mut relay) = fixture.relay(disk.clone()) else { return };
    let mut ingress = relay.accept_publisher(fixture.node("meter"), fixture.now).unwrap();
    let _ = relay.ingest(&mut ingress, Batch::decode(fixture.batches.last().unwrap().clone()).unwrap(), fixture.now);
    fixture.write(&mut relay, fixture.now);
    fixture.serve(&mut relay, fixture.node("reader"), SubscribeRequest::since(Time::MIN));
    fixture.relay(disk).expect("it opened before");
});

/// Corrects the checksum of each record in a segment. A checksum whose first byte is zero stays wrong.
fn with_most_checksums(mut segment: Vec<u8>) -> Vec<u8> {
    let mut at = 8;
    while let Some(length) = segment.get(at..).and_then(<[u8]>::first_chunk).map(|length| u32::from_be_bytes(*length)) {
        let end = at + 24 + length as usize;
        let Some(checksum) = segment.get(at + 8..end).map(crc32fast::hash) else { break };
        if segment[at + 4] != 0 {
            segment[at + 4..at + 8].copy_from_slice(&checksum.to_be_bytes());
        }
        at = end;
    }
    segment
}
