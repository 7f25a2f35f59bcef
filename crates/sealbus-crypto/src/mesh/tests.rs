//! Tests of the curve's wrappers, and of what capsules, tags and tokens give to whom.

use sealbus_model::FixedBytes;
use sealbus_model::mesh::Label;

use super::curve::{G1, G2, Gt, Scalar};
use super::encoded::Row;
use super::*;
use crate::{Digest, Entropy, Secret, digest};

/// A repeatable source of random bytes.
struct SeededEntropy(fastrand::Rng);

impl Entropy for SeededEntropy {
    fn fill(&mut self, bytes: &mut [u8]) {
        self.0.fill(bytes);
    }
}

/// A master secret and its parameters, for capsules that have three slots of one byte each.
struct Fixture {
    entropy: SeededEntropy,
    master: Master,
    parameters: Parameters,
    context: Digest,
}

impl Fixture {
    fn new(seed: u64) -> Self {
        let mut entropy = SeededEntropy(fastrand::Rng::with_seed(seed));
        let master = Master::from_seed(&Secret::generate(&mut entropy));
        Self { entropy, parameters: master.publish().decode().unwrap(), master, context: digest(&[b"ticket"]) }
    }

    fn key(&mut self, allowed: [&[u8]; 3]) -> SubscriptionKey {
        let clause =
            |(slot, values): (usize, &&[u8])| values.iter().map(|one| Label { slot, value: vec![*one] }).collect();
        self.master.subscription_key(&allowed.iter().enumerate().map(clause).collect::<Vec<_>>(), &mut self.entropy)
    }

    fn seal(&mut self, values: [u8; 3]) -> Capsule {
        Capsule::seal(&self.parameters, &self.context, &labels(&values).unwrap(), &values, &mut self.entropy).0
    }

    fn opens(&self, key: &SubscriptionKey, capsule: &Capsule) -> bool {
        capsule.open(key, &self.parameters, &self.context, labels).is_some()
    }
}

fn labels(content: &[u8]) -> Option<Vec<Vec<u8>>> {
    Some(content.iter().map(|value| vec![*value]).collect())
}

#[test]
fn hashing_to_the_curve_gives_the_vector_of_rfc_9380() {
    let point = G1::hash("QUUX-V01-CS02-with-BLS12381G1_XMD:SHA-256_SSWU_RO_", b"abc").encode();
    // Section J.9.1 gives x. Its first byte, 03, carries the flag for a compressed point here.
    let x = "83567bc5ef9c690c2ab2ecdf6a96ef1c139cc0b2f284dca0a9a7943388a49a3aee664ba5379a7655d3c68900be2f6903";
    assert_eq!(point.to_string(), x);
}

#[test]
fn a_power_in_the_target_group_agrees_with_the_pairing() {
    let (mut entropy, one, two) = (SeededEntropy(fastrand::Rng::with_seed(1)), G1::generator(), G2::generator());
    let base = Gt::decode(&FixedBytes(*Gt::pair([(&one, &two)]).encode())).unwrap();
    for _ in 0..8 {
        let exponent = Scalar::random(&mut entropy);
        assert_eq!(base.power(&exponent).encode(), Gt::pair([(&one.times(&exponent), &two)]).encode());
    }
}

#[test]
fn the_identity_and_points_outside_the_groups_are_refused() {
    fn compressed<const N: usize>(flags: u8, x: u8) -> FixedBytes<N> {
        let mut bytes = [0; N];
        (bytes[0], bytes[N - 1]) = (flags, x);
        FixedBytes(bytes)
    }
    assert!(G1::decode(&compressed(0xc0, 0)).is_none() && G2::decode(&compressed(0xc0, 0)).is_none());
    // About half of these are on the curve.
    assert!((0..32).all(|x| G1::decode(&compressed(0x80, x)).is_none() && G2::decode(&compressed(0x80, x)).is_none()));
    assert!(Gt::decode(&FixedBytes(*Gt::default().encode())).is_none() && Gt::decode(&compressed(0, 2)).is_none());
}

#[test]
fn no_mixture_of_two_keys_opens_more_than_each_does() {
    for seed in 0..3 {
        let mut fixture = Fixture::new(seed);
        // The first slot is the epoch, so the second key has expired.
        let keys = [fixture.key([&[1], &[1, 2], &[1]]), fixture.key([&[0], &[3], &[2, 3]])];
        let (own, beyond) = (fixture.seal([1, 2, 1]), [[1, 1, 2], [1, 3, 1], [1, 3, 3]].map(|cell| fixture.seal(cell)));
        for choice in 0..16 {
            let from = |part: usize| &keys[choice >> part & 1];
            let clauses = (0..3).map(|clause| from(clause).clauses[clause].clone()).collect();
            let mixed = SubscriptionKey { d: from(3).d, clauses };
            assert_eq!(fixture.opens(&mixed, &own), choice == 0, "seed {seed}");
            assert!(beyond.iter().all(|capsule| !fixture.opens(&mixed, capsule)), "seed {seed}, mixture {choice}");
        }
    }
}

#[test]
fn a_route_key_or_a_join_key_in_the_place_of_a_row_opens_nothing() {
    let mut fixture = Fixture::new(1);
    let (key, capsule) = (fixture.key([&[1], &[1], &[9]]), fixture.seal([1, 1, 1]));
    for point in [fixture.master.route_key(&[1]).0, fixture.master.join_key(&[1]).0] {
        let mut forged = key.clone();
        forged.clauses[2] = vec![Row { slot: 2, e: point, f: point }];
        assert!(!fixture.opens(&forged, &capsule));
        forged.clauses.drain(..2);
        assert!(!fixture.opens(&forged, &capsule));
    }
}

#[test]
fn a_capsule_opens_only_as_it_was_sealed_and_only_if_it_tells_the_truth() {
    let mut fixture = Fixture::new(2);
    let (mut key, capsule, other) = (fixture.key([&[1], &[2], &[3]]), fixture.seal([1, 2, 3]), fixture.seal([1, 2, 3]));
    assert!(fixture.opens(&key, &capsule));
    assert!(capsule.open(&key, &fixture.parameters, &digest(&[b"another ticket"]), labels).is_none());
    let mut body = capsule.body.to_vec();
    body[0] ^= 1;
    let altered = [
        Capsule { body: body.into(), ..capsule.clone() },
        Capsule { body: vec![0; 9000].into(), ..capsule.clone() },
        Capsule { c2: other.c2, ..capsule.clone() },
        Capsule { slots: other.slots, ..capsule.clone() },
        Capsule { slots: Vec::new(), ..capsule.clone() },
    ];
    assert!(altered.iter().all(|capsule| !fixture.opens(&key, capsule)));
    let lying = Capsule::seal(
        &fixture.parameters,
        &fixture.context,
        &labels(&[1, 2, 3]).unwrap(),
        &[1, 2, 4],
        &mut fixture.entropy,
    );
    assert!(!fixture.opens(&key, &lying.0));
    key.clauses.pop();
    assert!(!fixture.opens(&key, &capsule));
}

#[test]
fn tags_and_tokens_answer_only_their_own_nodes() {
    let mut fixture = Fixture::new(3);
    let tags = Tags::seal(&fixture.parameters, &fixture.context, &[vec![1], vec![1, 0]], &mut fixture.entropy);
    let keys = [&[1][..], &[0], &[1, 0]].map(|node| fixture.master.route_key(node));
    let (join, tried) = (fixture.master.join_key(&[1]), [(0, &keys[0]), (0, &keys[1]), (1, &keys[2]), (1, &keys[0])]);
    assert_eq!(
        tags.test(&fixture.context, tried.into_iter().chain([(0, &join)])).unwrap(),
        [true, false, true, false, false]
    );
    assert_eq!(tags.test(&digest(&[]), [(0, &keys[0])]).unwrap(), [false]);
    assert_eq!(tags.test(&fixture.context, [(2, &keys[0])]), None);

    let (token, secret) = fixture.master.join_token(&[Some(vec![]), Some(vec![1]), None], &mut fixture.entropy);
    let opened = |node: &[u8]| token.open(node.len(), &fixture.master.join_key(node));
    assert_eq!([&[][..], &[1], &[0], &[1, 0]].map(opened), [Some(secret.clone()), Some(secret), None, None]);
    assert_eq!(token.open(1, &keys[0]), None);
}
