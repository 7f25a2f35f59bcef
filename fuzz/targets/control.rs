//! Every control message, decoded and then given to the machine that would receive it.

#![no_main]

use bytes::Bytes;
use sealbus_authority::{Dispatch, Draft};
use sealbus_fuzz::{CountingEntropy, FIXTURE, Fixture};
use sealbus_model::{NodeId, RunId};
use sealbus_proto::broker::BrokerSubscriber;
use sealbus_proto::broker::cells::{self, CellDecoder};
use sealbus_proto::publish::{PublisherRun, SigningContext};
use sealbus_proto::subscribe::Position;
use sealbus_proto::wire;
use sealbus_proto::wire::broker::ToSubscriber;
use sealbus_proto::wire::data::{Intent, PolicyOffer, RelayFrame, Request};
use sealbus_proto::wire::management::{FromAuthority, ToAuthority};
use sealbus_proto::wire::snapshot::Snapshot;
use sealbus_sim::samples::{self, CODECS};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (fixture, bytes) = (&*FIXTURE, Bytes::copy_from_slice(input));
    for (name, codec) in CODECS {
        if let Some((_, encoded)) = codec(bytes.clone()) {
            assert!(codec(encoded.into()).is_some(), "{name} cannot read what it wrote");
        }
    }
    if let Ok(message) = wire::decode::<ToAuthority>(input) {
        ["meter", "relay", "clinic"]
            .iter()
            .for_each(|node| tell_authority(fixture, fixture.node(node), message.clone()));
    }
    if let Ok(FromAuthority::Snapshot { snapshot, .. }) = wire::decode(input) {
        fixture.read(&snapshot, Position::from_start(), None, fixture.real_frames());
        publish(fixture, &snapshot, PolicyOffer::default());
    }
    if let Ok(FromAuthority::Delta { delta, .. }) = wire::decode(input)
        && let Ok(snapshot) = delta.apply(&fixture.reader)
    {
        fixture.read(&snapshot, Position::from_start(), None, fixture.real_frames());
    }
    if let Ok(Request::Stream { intent: Intent::Subscribe(start), .. }) = wire::decode(input) {
        let mut relay = fixture.relay(Default::default()).unwrap();
        fixture.store(&mut relay, fixture.batches.iter());
        fixture.serve(&mut relay, fixture.node("reader"), start);
    }
    if let Ok(frame) = RelayFrame::decode(bytes.clone()) {
        let _ = CellDecoder::new(1 << 20).handle(frame.clone());
        if let RelayFrame::Policy(offer) = frame.clone() {
            publish(fixture, &fixture.state.snapshot(fixture.node("meter"), fixture.now).unwrap(), *offer);
        }
        fixture.read(&fixture.reader, Position::from_start(), None, vec![frame]);
    }
    if let Ok(message) = ToSubscriber::decode(bytes.clone()) {
        let home = "sim".parse().unwrap();
        let _ = BrokerSubscriber::new(Position::from_start()).handle(message, &home, &home);
    }
    let _ = cells::decode_opening(bytes);
});

fn tell_authority(fixture: &Fixture, node: NodeId, message: ToAuthority) {
    let (mut dispatch, mut entropy) = (Dispatch::default(), CountingEntropy(0));
    dispatch.open(1, node.into(), 0, fixture.now);
    dispatch.handle(1, ToAuthority::Head(None));
    dispatch.handle(1, message);
    let mut draft = Draft::new(&fixture.state, fixture.now, &mut entropy);
    dispatch.take_observations(&fixture.state, fixture.now).iter().for_each(|one| draft.observe(one));
    let Some(commit) = draft.finish() else { return };
    dispatch.poll(&commit.state, fixture.now);
    for node in ["reader", "relay"] {
        let snapshot = wire::encode(&commit.state.snapshot(fixture.node(node), fixture.now).unwrap());
        wire::decode::<Snapshot>(&snapshot).expect("no node can spoil another's snapshot");
    }
}

/// Publishes under a fuzzed snapshot or offer. A snapshot's rights are untrusted input, since another domain's authority writes those of
/// its own streams.
fn publish(fixture: &Fixture, snapshot: &Snapshot, offer: PolicyOffer) {
    let views = snapshot.stream(fixture.stream).and_then(|access| access.publish.as_ref()).map(|rights| &rights.views);
    if views.is_none_or(|views| views.is_empty() || !views.is_sorted_by(|one, next| one.id < next.id)) {
        return;
    }
    let (signer, signing_context) = (fixture.node("meter"), SigningContext::new(fixture.publisher_keys.clone(), None));
    let run = RunId::from_bytes([1; _]);
    if let Ok(mut machine) =
        PublisherRun::begin(signer, signing_context, run, fixture.stream, (snapshot, None), fixture.now)
    {
        let _ = machine.handle_offer(fixture.node("relay"), offer, snapshot, fixture.now);
        machine.start(&mut Default::default(), fixture.now);
        let _ = machine.publish(samples::event(2), fixture.now);
        machine.end(fixture.now);
    }
}
