//! Tests of sealing, pruning and verifying batches.

use sealbus_model::{NodeId, RunId, StreamId, Time};

use super::*;
use crate::module::Failure::NotAuthentic;
use crate::stack::{Modules, StackRequest};
use crate::{Entropy, SigningKeys, Stack, ViewKey};

/// A source that repeats one byte.
struct ConstantEntropy(u8);

impl Entropy for ConstantEntropy {
    fn fill(&mut self, bytes: &mut [u8]) {
        bytes.fill(self.0);
    }
}

const SIGNER: NodeId = NodeId::from_bytes([2; 16]);
const RUN: RunId = RunId::from_bytes([3; 16]);

fn keys() -> SigningKeys {
    SigningKeys::generate(&mut ConstantEntropy(9))
}

fn stack_of(text: &str) -> Stack {
    text.parse::<StackRequest>().unwrap().resolve(&()).unwrap()
}

fn authenticators(stack: &Stack) -> Authenticators {
    Modules::default().authenticators(stack).unwrap()
}

fn cipher(view: u8, signer: NodeId, run: RunId, stack: &Stack) -> ChunkCipher {
    ViewKey::generate(&mut ConstantEntropy(view))
        .for_publisher(signer)
        .for_run(run, &Modules::default().transforms(stack).unwrap())
}

fn events() -> Vec<Event> {
    let full = Event::json(r#"{"a":1}"#).unwrap().with_time(Time::from_unix_nanos(7)).with_topic("t").unwrap();
    vec![full.with_metadata("k", "v").unwrap(), Event::opaque("").unwrap()]
}

fn sample(views: u8, stack: &Stack) -> Batch {
    let header = BatchHeader {
        link: None,
        partitioned: None,
        kind: BatchKind::Events,
        stream: StreamId::from_bytes([1; 16]),
        signer: SIGNER,
        run: RUN,
        number: 4,
        sealed_at: Time::from_unix_nanos(6),
        policy: 2,
        began_at: Time::from_unix_nanos(5),
        began_policy: 1,
    };
    let chunks = (0..views).map(|view| {
        let mut payload = Payload::default();
        events().iter().for_each(|event| payload.push(event));
        let chunk = ChunkHeader {
            view: ViewId(view.into()),
            key_version: 1,
            first: 0,
            count: 2,
            ticks: None,
            prior_at: Time::MIN,
            prior: NO_PRIOR,
        };
        Chunk::seal(&header, chunk, payload, &mut cipher(view, SIGNER, RUN, stack))
    });
    Batch::decode(
        Batch::sign(header, chunks.collect(), &authenticators(stack).signers(&keys(), header.stream).unwrap()).unwrap(),
    )
    .unwrap()
}

#[test]
fn a_chunk_opens_only_with_the_key_of_its_view_publisher_run_and_stack() {
    for stack in ["aes-256-gcm", "chacha20-poly1305", "chacha20-poly1305,aes-256-gcm", "pad,aes-256-gcm-siv,ml-dsa-65"]
    {
        let stack = stack_of(stack);
        let batch = sample(2, &stack);
        let verified = batch.verify(&keys().public(), &authenticators(&stack)).unwrap();
        let open = |mut cipher| verified.open(ViewId(1), &mut cipher);
        assert_eq!(open(cipher(1, SIGNER, RUN, &stack)), Ok(events()));
        assert_eq!(open(cipher(0, SIGNER, RUN, &stack)), Err(NotAuthentic));
        assert_eq!(open(cipher(1, NodeId::from_bytes([8; 16]), RUN, &stack)), Err(NotAuthentic));
        assert_eq!(open(cipher(1, SIGNER, RunId::from_bytes([8; 16]), &stack)), Err(NotAuthentic));
        assert_eq!(open(cipher(1, SIGNER, RUN, &stack_of("aes-256-gcm,chacha20-poly1305"))), Err(NotAuthentic));
    }
}

#[test]
fn every_way_of_pruning_still_verifies() {
    let (stack, public) = (Stack::default(), keys().public());
    for views in 1..=7 {
        let whole = sample(views, &stack);
        for kept in 0..1_u32 << views {
            let pruned = Batch::decode(whole.pruned(|chunk| kept >> chunk.view.0 & 1 == 1)).unwrap();
            assert_eq!(pruned.chunks().map(|chunk| 1 << chunk.header.view.0).sum::<u32>(), kept);
            let again = Batch::decode(pruned.pruned(|chunk| chunk.view.0 % 2 == 0)).unwrap();
            for batch in [&pruned, &again, &Batch::decode(pruned.outline()).unwrap()] {
                assert!(batch.verify(&public, &authenticators(&stack)).is_ok(), "{views} views, kept {kept:b}");
            }
        }
    }
}

#[test]
fn no_changed_or_shortened_batch_verifies() {
    let (stack, public) = (Stack::default(), keys().public());
    let encoded = sample(3, &stack).pruned(|chunk| chunk.view.0 == 1);
    let verifies =
        |bytes: Bytes| Batch::decode(bytes).is_ok_and(|batch| batch.verify(&public, &authenticators(&stack)).is_ok());
    assert!(verifies(encoded.clone()));
    for index in 0..encoded.len() {
        assert!(!verifies(encoded.slice(..index)), "cut at {index}");
        for bit in [0x01, 0x02, 0x80] {
            let mut changed = encoded.to_vec();
            changed[index] ^= bit;
            assert!(!verifies(changed.into()), "byte {index}");
        }
    }
}

#[test]
fn a_later_format_is_named_as_such() {
    assert_eq!(Batch::decode(Bytes::from_static(&[5, 0])).unwrap_err(), Malformed::Version(5));
}

#[test]
fn a_batch_verifies_only_under_all_the_authenticators_that_signed_it() {
    let names = ["ed25519", "ml-dsa-65", "ed25519-ml-dsa-65"];
    for (signed, required) in names.iter().flat_map(|signed| names.iter().map(move |required| (signed, required))) {
        let verifies =
            sample(1, &stack_of(signed)).verify(&keys().public(), &authenticators(&stack_of(required))).is_ok();
        assert_eq!(verifies, signed == required, "{signed} as {required}");
    }
    let hybrid = stack_of("ed25519-ml-dsa-65");
    for index in [0, 64] {
        let mut batch = sample(1, &hybrid);
        let mut proof = batch.proofs[0].1.to_vec();
        proof[index] ^= 1;
        batch.proofs[0].1 = proof.into();
        assert!(batch.verify(&keys().public(), &authenticators(&hybrid)).is_err(), "each half is required");
    }
}
