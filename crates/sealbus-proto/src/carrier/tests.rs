//! Tests of wrapping, resending and the cutoff scan.

use std::time::Duration;

use bytes::Bytes;
use sealbus_crypto::batch::{Batch, BatchHeader, BatchKind, Chunk, ChunkHeader, NO_PRIOR};
use sealbus_crypto::stack::Modules;
use sealbus_crypto::{Secret, SigningKeys, Stack, SystemEntropy};
use sealbus_model::{FixedBytes, NodeId, RunId, StreamId, Time, ViewId};

use super::codec::{LENGTH_BYTES, MESSAGE_OVERHEAD_BYTES};
use super::*;
use crate::wire::carrier::{Carrier, CarrierAccess, MIN_MESSAGE_BYTES, ResendRequest};
use crate::wire::partner::ReportContent;
use crate::wire::snapshot::CutoffRequest;

const STREAM: StreamId = StreamId::from_bytes([1; 16]);
const SIGNER: NodeId = NodeId::from_bytes([2; 16]);
const RUN: RunId = RunId::from_bytes([3; 16]);

fn second(count: u64) -> Time {
    Time::from_unix_nanos(0) + Duration::from_secs(count)
}

fn wrapping() -> CarrierCodec {
    let url = "mqtt://a".parse().unwrap();
    let carrier = Carrier { max_message_bytes: MIN_MESSAGE_BYTES, ..Carrier::new(url) };
    let key = Secret::generate(&mut SystemEntropy);
    CarrierCodec::new(STREAM, &CarrierAccess { carrier, credentials: Default::default(), has_log: false, key })
}

/// One event in each of these views, sealed `number` seconds in.
fn batch(number: u64, views: &[u32]) -> Batch {
    signed(&SigningKeys::generate(&mut SystemEntropy), number, views)
}

fn signed(keys: &SigningKeys, number: u64, views: &[u32]) -> Batch {
    let (kind, sealed_at, began_at) = (BatchKind::Events, second(number), second(0));
    let header = BatchHeader {
        link: None,
        partitioned: None,
        kind,
        stream: STREAM,
        signer: SIGNER,
        run: RUN,
        number,
        sealed_at,
        policy: 1,
        began_at,
        began_policy: 1,
    };
    let chunk = |view: &u32| {
        let (view, prior_at, prior) = (ViewId(*view), Time::MIN, NO_PRIOR);
        Chunk::lost(ChunkHeader { view, key_version: 1, first: number, count: 1, ticks: None, prior_at, prior }, None)
    };
    let authenticators = Modules::default().authenticators(&Stack::default()).unwrap();
    let signers = authenticators.signers(keys, STREAM).unwrap();
    Batch::decode(Batch::sign(header, views.iter().map(chunk).collect(), &signers).unwrap()).unwrap()
}

fn contents(copies: Vec<Bytes>) -> Vec<(u64, Vec<u32>)> {
    let describe = |batch: Batch| (batch.header().number, batch.chunks().map(|chunk| chunk.header().view.0).collect());
    copies.into_iter().map(|copy| describe(Batch::decode(copy).unwrap())).collect()
}

#[test]
fn each_view_gets_only_its_own_chunks() {
    let wrapping = wrapping();
    let views = wrapping.split(&[batch(0, &[2, 1, 0]), batch(1, &[2, 0])]).unwrap();
    let of = |view| {
        let [message] = &views[&ViewId(view)][..] else { panic!("they fit one message") };
        contents(wrapping.unpack(&message.topic, &message.payload).unwrap())
    };
    assert_eq!([of(1), of(2)], [vec![(0, vec![1])], vec![(0, vec![2]), (1, vec![2])]]);
}

#[test]
fn messages_keep_to_the_limit_and_open_only_unchanged_on_their_own_topic() {
    let (own, largest) = (wrapping(), MIN_MESSAGE_BYTES as usize - MESSAGE_OVERHEAD_BYTES - LENGTH_BYTES);
    let parts = [9, largest, 30_000, 30_000, 30_000].map(|size| Bytes::from(vec![7; size]));
    let topic = Topic::Batches { view: Some(ViewId(u32::MAX)), signer: Some(SIGNER), run: Some(RUN) };
    let messages = own.pack(topic, &parts).unwrap();
    assert!(messages.iter().all(|one| one.topic.len() + one.payload.len() + 64 <= MIN_MESSAGE_BYTES as usize));
    let opened: Vec<_> = messages.iter().map(|one| own.unpack(&one.topic, &one.payload).unwrap()).collect();
    assert_eq!((opened.len(), opened.concat()), (4, parts.to_vec()));
    assert_eq!(own.pack(topic, &[vec![7; largest + 1].into()]), Err(Oversized(largest + 1)));

    let CarrierMessage { topic, payload, .. } = &messages[0];
    assert_eq!([own.unpack("elsewhere", payload), wrapping().unpack(topic, payload)], [None, None]);
    for index in 0..payload.len() {
        let mut changed = payload.to_vec();
        changed[index] ^= 1;
        assert_eq!([own.unpack(topic, &changed), own.unpack(topic, &payload[..index])], [None, None]);
    }
}

#[test]
fn a_publisher_resends_what_is_lacking_and_recent_once_for_each_ask() {
    let mut buffer = ResendBuffer::default();
    [0, 70, 71, 71, 72].into_iter().for_each(|number| buffer.keep(&batch(number, &[1, 0])));
    let ask = |token, since, have: &[u64]| ResendRequest {
        token: FixedBytes([token; 16]),
        asked_at: second(80),
        view: ViewId(1),
        since: second(since),
        have: have.iter().map(|batches| (RUN, *batches)).collect(),
    };
    let mut numbers = |ask: ResendRequest, now| {
        contents(buffer.answer(&ask, second(now))).into_iter().map(|(number, _)| number).collect::<Vec<_>>()
    };
    assert_eq!(numbers(ask(1, 0, &[]), 80), [70, 71, 72]);
    assert_eq!([numbers(ask(2, 72, &[]), 80), numbers(ask(3, 72, &[71]), 80)], [vec![72], vec![71, 72]]);
    assert!(numbers(ask(1, 0, &[]), 81).is_empty() && numbers(ask(1, 0, &[]), 111).is_empty());
}

#[test]
fn a_pin_is_not_moved_by_a_replay_a_forgery_or_what_came_late_or_out_of_sight() {
    let (keys, awaited) = (
        SigningKeys::generate(&mut SystemEntropy),
        CutoffRequest { publisher: SIGNER, closed_policy: 2, closed_at: second(10), last_finished: None },
    );
    let mut scan = CutoffScan::new(STREAM, awaited, keys.public(), Modules::default());
    for (view, number, stored_at) in [(0, 4, 4), (0, 5, 5), (0, 4, 9), (0, 6, 12), (999, 7, 9)] {
        scan.note(ViewId(view), &signed(&keys, number, &[0]), second(stored_at));
    }
    scan.note(ViewId::FULL, &batch(8, &[0]), second(9));
    let ReportContent::Ends { ends, .. } = scan.report_cutoff().content else { panic!() };
    assert_eq!((ends.len(), ends[0].last_batch, ends[0].views[0].next), (1, 5, 6));
}

#[test]
fn a_batch_that_comes_early_waits_for_the_others_and_then_goes_on() {
    let mut buffer = ReorderBuffer::new(ViewId(0));
    let mut arrive = |numbers: &[u64], now| {
        numbers.iter().for_each(|number| buffer.push(batch(*number, &[0]), second(now)));
        let passed = contents(std::iter::from_fn(|| buffer.pop(second(now))).collect());
        passed.into_iter().map(|(number, _)| number).collect::<Vec<_>>()
    };
    assert_eq!(arrive(&[2, 1], 0), [0; 0]);
    assert_eq!(arrive(&[0, 5], 0), [0, 1, 2]);
    assert_eq!(arrive(&[4, 1], 0), [1]);
    assert_eq!(arrive(&[6], 1), [4, 5, 6]);
    assert_eq!(arrive(&[3, 7], 1), [3, 7]);
}
