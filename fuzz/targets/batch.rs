//! Batches as a relay could alter them, and as a publisher with real keys could sign them; and what chunks decrypt to.

#![no_main]

use bytes::Bytes;
use sealbus_crypto::Stack;
use sealbus_crypto::batch::{Batch, Payload};
use sealbus_crypto::stack::Modules;
use sealbus_fuzz::{FIXTURE, frame_of, pieces};
use sealbus_model::{Event, Time};
use sealbus_proto::subscribe::Position;
use sealbus_proto::wire::data::SubscribeRequest;
use sealbus_sim::samples;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let fixture = &*FIXTURE;
    if let Some((count, payload)) = input.split_first() {
        Payload::decode(Bytes::copy_from_slice(payload), u32::from(*count));
    }
    let batches: Vec<Batch> = pieces(input).filter_map(|piece| Batch::decode(piece.to_vec().into()).ok()).collect();
    if batches.is_empty() {
        return;
    }
    for batch in &batches {
        for reduced in [batch.outline(), batch.pruned(|chunk| chunk.view.0 % 2 == 0)] {
            assert_eq!(Batch::decode(reduced).expect("a relay's own output").header(), batch.header());
        }
    }
    let altered = batches.iter().map(|batch| frame_of(batch.encoded().clone())).collect();
    let events = fixture.read(&fixture.reader, Position::from_start(), None, altered);
    let mut published = (0..4).map(samples::event);
    let is_next = |event: &Event| published.any(|real| real.content() == event.content());
    assert!(events.expect("a subscription").iter().all(is_next), "an event is false, repeated or out of order");

    let authenticators = Modules::default().authenticators(&Stack::default()).unwrap();
    let signers = authenticators.signers(&fixture.publisher_keys, fixture.stream).unwrap();
    let sign = |batch: &Batch| Batch::sign(*batch.header(), batch.chunks().cloned().collect(), &signers).ok();
    let signed: Vec<Bytes> = batches.iter().filter(|batch| batch.is_whole()).filter_map(sign).collect();
    let rate = input.len().is_multiple_of(2).then(|| "3".parse().unwrap());
    fixture.read(&fixture.reader, Position::from_start(), rate, signed.into_iter().map(frame_of).collect());

    let mut relay = fixture.relay(Default::default()).unwrap();
    for batch in batches {
        let mut ingress = relay.accept_publisher(fixture.node("meter"), fixture.now).unwrap();
        let _ = relay.ingest(&mut ingress, batch, fixture.now);
    }
    fixture.serve(&mut relay, fixture.node("reader"), SubscribeRequest { rate, ..SubscribeRequest::since(Time::MIN) });
});
