//! Sealing and opening capsules, and issuing the keys that open them.

use aws_lc_rs::constant_time::verify_slices_are_equal;
use bytes::Bytes;
use sealbus_model::FixedBytes;
use sealbus_model::mesh::Label;
use zeroize::Zeroizing;

use super::curve::{G1, G2, Gt, Scalar};
use super::encoded::{Capsule, MAX_CONTENT_BYTES, Row, SEED_BYTES, SubscriptionKey};
use super::master::{Master, Parameters};
use crate::secret::expand;
use crate::{Digest, Entropy, PublisherKey, Secret, digest};

const LABEL_DOMAIN: &str = "SEALBUS-V1-MESH-LABEL_BLS12381G1_XMD:SHA-256_SSWU_RO_";

impl Master {
    /// Issues a key that opens a capsule which has one label of every clause. A clause's labels must exclude one
    /// another, or even an expired key could test for two of them together.
    pub fn subscription_key(&self, clauses: &[Vec<Label>], entropy: &mut dyn Entropy) -> SubscriptionKey {
        let (r, inverses) = (Scalar::random(entropy), [self.b1.inverse(), self.b2.inverse()]);
        let mut shares: Vec<Scalar> = (1..clauses.len()).map(|_| Scalar::random(entropy)).collect();
        shares.push(shares.iter().fold(self.alpha.clone(), |rest, share| rest.minus(share)));
        let rows = |(labels, share): (&Vec<Label>, &Scalar)| {
            let base = Zeroizing::new(G1::generator().times(share));
            let row = |label: &Label| {
                let bound = Zeroizing::new(hash(label.slot, &label.value).times(&r).plus(&base));
                let [e, f] = inverses.each_ref().map(|inverse| bound.times(inverse).encode());
                Row { slot: label.slot, e, f }
            };
            labels.iter().map(row).collect()
        };
        SubscriptionKey {
            d: G2::generator().times(&r).encode(),
            clauses: clauses.iter().zip(&shares).map(rows).collect(),
        }
    }
}

impl Capsule {
    /// Seals up to [`MAX_CONTENT_BYTES`] of `content`, and returns the capsule with the key that it carries. `labels`
    /// has the value of each slot, and must follow from `content`.
    pub fn seal(
        parameters: &Parameters,
        context: &Digest,
        labels: &[Vec<u8>],
        content: &[u8],
        entropy: &mut dyn Entropy,
    ) -> (Self, PublisherKey) {
        let mut message = Zeroizing::new([Secret::generate(entropy).expose(), content].concat());
        let (mut capsule, s) = Self::points(parameters, context, labels, &message);
        let (shared, binding) = (parameters.y.power(&s), capsule.binding(context));
        let key = events_key(&message, &binding);
        mask(&shared, &binding, &mut message);
        (capsule.check, capsule.body) = (check(&shared, &binding), Bytes::copy_from_slice(&message));
        (capsule, key)
    }

    /// Returns the content and the key, or `None` if `key` does not match or the capsule is malformed. `labels_of` says
    /// what a capsule with that content must have been sealed under.
    pub fn open(
        &self,
        key: &SubscriptionKey,
        parameters: &Parameters,
        context: &Digest,
        labels_of: impl FnOnce(&[u8]) -> Option<Vec<Vec<u8>>>,
    ) -> Option<(Zeroizing<Vec<u8>>, PublisherKey)> {
        (SEED_BYTES..=SEED_BYTES + MAX_CONTENT_BYTES).contains(&self.body.len()).then_some(())?;
        let binding = self.binding(context);
        let is_right = |shared: &Gt| verify_slices_are_equal(&check(shared, &binding).0, &self.check.0).is_ok();
        let shared = search(&self.row_values(key)?, Gt::default(), &is_right)?;
        let mut message = Zeroizing::new(self.body.to_vec());
        mask(&shared, &binding, &mut message);
        // Without this re-encryption check, a sender could make a capsule that opens for some keys only, and watch who
        // reacts.
        let (again, _) = Self::points(parameters, context, &labels_of(&message[SEED_BYTES..])?, &message);
        (again.binding(context) == binding)
            .then(|| (Zeroizing::new(message[SEED_BYTES..].to_vec()), events_key(&message, &binding)))
    }

    /// Computes a capsule without its check and body, and its exponent. The randomness comes from `message`, so that a
    /// subscriber who opens the capsule can repeat this.
    fn points(parameters: &Parameters, context: &Digest, labels: &[Vec<u8>], message: &[u8]) -> (Self, Scalar) {
        let [s1, s2] = [1, 2].map(|half| Scalar::derive(message, "sealbus/v1/mesh/exponent", &[&context.0, &[half]]));
        let s = s1.plus(&s2);
        let slots = labels.iter().enumerate().map(|(slot, value)| hash(slot, value).times(&s).encode()).collect();
        let (c2, c3) = (parameters.b1.times(&s1).encode(), parameters.b2.times(&s2).encode());
        (Self { slots, c2, c3, check: FixedBytes([0; 16]), body: Bytes::new() }, s)
    }

    /// The hash of the context and of all the capsule's points.
    fn binding(&self, context: &Digest) -> Digest {
        let head: [&[u8]; 4] = [b"sealbus/v1/mesh/capsule", &context.0, &self.c2.0, &self.c3.0];
        digest(&head.into_iter().chain(self.slots.iter().map(|slot| &slot.0[..])).collect::<Vec<_>>())
    }

    /// The pairing of each row of `key` with the capsule, by clause. A row that matches gives its clause's share of the
    /// secret. Clauses that have a single row are merged into one, since their points can be added first.
    fn row_values(&self, key: &SubscriptionKey) -> Option<Vec<Vec<Gt>>> {
        let (c2, c3, d) = (G2::decode(&self.c2)?, G2::decode(&self.c3)?, G2::decode(&key.d)?);
        let points = |row: &Row| {
            let slot = G1::decode(self.slots.get(row.slot)?)?;
            Some(Zeroizing::new([G1::decode(&row.e)?, G1::decode(&row.f)?, slot]))
        };
        let rows = |clause: &Vec<Row>| clause.iter().map(points).collect::<Option<Vec<_>>>();
        let (single, mut clauses): (Vec<_>, Vec<_>) =
            key.clauses.iter().map(rows).collect::<Option<Vec<_>>>()?.into_iter().partition(|rows| rows.len() == 1);
        let merged = single.into_iter().flatten().reduce(|sum, row| [0, 1, 2].map(|at| sum[at].plus(&row[at])).into());
        clauses.extend(merged.map(|row| vec![row]));
        let value = |row: &Zeroizing<[G1; 3]>| Gt::pair([(&row[0], &c2), (&row[1], &c3), (&row[2].negated(), &d)]);
        Some(clauses.iter().map(|rows| rows.iter().map(value).collect()).collect())
    }
}

/// Finds a product of one value from each clause that satisfies `is_right`.
fn search(clauses: &[Vec<Gt>], so_far: Gt, is_right: &impl Fn(&Gt) -> bool) -> Option<Gt> {
    match clauses.split_first() {
        Some((values, rest)) => values.iter().find_map(|value| search(rest, so_far.times(value), is_right)),
        None => Some(so_far).filter(is_right),
    }
}

fn hash(slot: usize, value: &[u8]) -> G1 {
    G1::hash(LABEL_DOMAIN, &[&(slot as u32).to_be_bytes(), value].concat())
}

fn check(shared: &Gt, binding: &Digest) -> FixedBytes<16> {
    let whole = digest(&[b"sealbus/v1/mesh/check", &binding.0, &*shared.encode()]);
    FixedBytes(*whole.0.first_chunk().expect("a digest has 32 bytes"))
}

fn mask(shared: &Gt, binding: &Digest, message: &mut [u8]) {
    let mut stream = Zeroizing::new(vec![0; message.len()]);
    expand(&*shared.encode(), "sealbus/v1/mesh/mask", &[&binding.0], &mut stream);
    message.iter_mut().zip(stream.iter()).for_each(|(byte, mask)| *byte ^= mask);
}

fn events_key(message: &[u8], binding: &Digest) -> PublisherKey {
    PublisherKey(Secret::from_material(&message[..SEED_BYTES], "sealbus/v1/mesh/events", &[&binding.0]))
}
