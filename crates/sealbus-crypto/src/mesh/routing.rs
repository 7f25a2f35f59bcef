//! Tags that tell the holder of a node's key whether a capsule, or a joining peer, lies within that node.

use std::fmt;

use sealbus_model::FixedBytes;
use serde::{Deserialize, Serialize};
use zeroize::{Zeroize, Zeroizing};

use super::curve::{G1, G1Bytes, G2, G2Bytes, Gt, Scalar};
use super::{Master, Parameters};
use crate::secret::expand;
use crate::{Digest, Entropy, Secret};

const ROUTE_DOMAIN: &str = "SEALBUS-V1-MESH-ROUTE_BLS12381G1_XMD:SHA-256_SSWU_RO_";
const JOIN_DOMAIN: &str = "SEALBUS-V1-MESH-JOIN_BLS12381G1_XMD:SHA-256_SSWU_RO_";

/// A route key or a join key. Neither opens a capsule, and anyone who has one can find its node by guessing.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct NodeKey(pub(super) G1Bytes);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tags {
    pub(super) u: G2Bytes,
    tags: Vec<FixedBytes<16>>,
}

/// One secret, masked for each level of a tree. Levels finer than the joiner's own hold random bytes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct JoinToken {
    u: G2Bytes,
    levels: Vec<FixedBytes<48>>,
}

impl Master {
    pub fn route_key(&self, node: &[u8]) -> NodeKey {
        NodeKey(G1::hash(ROUTE_DOMAIN, node).times(&self.phi).encode())
    }

    pub fn join_key(&self, node: &[u8]) -> NodeKey {
        NodeKey(G1::hash(JOIN_DOMAIN, node).times(&self.phi).encode())
    }

    /// `ancestors` names the joiner's node at each level from the root. Only they can learn the secret.
    pub fn join_token(&self, ancestors: &[Option<Vec<u8>>], entropy: &mut dyn Entropy) -> (JoinToken, Secret) {
        let (t, secret) = (Scalar::random(entropy), Secret::generate(entropy));
        let point = G2::generator().times(&t);
        let (u, w) = (point.encode(), point.times(&self.phi));
        let masked = |(level, node): (usize, &Option<Vec<u8>>)| {
            let mut bytes = [0; 48];
            match node {
                Some(node) => bytes = *join_mask(&Gt::pair([(&G1::hash(JOIN_DOMAIN, node), &w)]), &u, level),
                None => entropy.fill(&mut bytes),
            }
            bytes.iter_mut().zip(secret.expose()).for_each(|(mask, byte)| *mask ^= byte);
            FixedBytes(bytes)
        };
        (JoinToken { levels: ancestors.iter().enumerate().map(masked).collect(), u }, secret)
    }
}

impl Tags {
    /// One tag for each node. They cost the same and look alike whatever they stand for.
    pub fn seal(parameters: &Parameters, context: &Digest, nodes: &[Vec<u8>], entropy: &mut dyn Entropy) -> Self {
        let t = Scalar::random(entropy);
        let (u, w) = (G2::generator().times(&t).encode(), parameters.p.times(&t));
        let seal = |(place, node): (usize, &Vec<u8>)| {
            tag(&Gt::pair([(&G1::hash(ROUTE_DOMAIN, node), &w)]), &u, context, place)
        };
        Self { tags: nodes.iter().enumerate().map(seal).collect(), u }
    }

    /// Whether the tag at each place is for its key's node. `None`, before any pairing, if a point or a place is
    /// invalid.
    pub fn test<'a>(
        &self,
        context: &Digest,
        keys: impl IntoIterator<Item = (usize, &'a NodeKey)>,
    ) -> Option<Vec<bool>> {
        let decode = |(place, key): (usize, &NodeKey)| Some((place, self.tags.get(place)?, G1::decode(&key.0)?));
        let (u, keys) = (G2::decode(&self.u)?, keys.into_iter().map(decode).collect::<Option<Vec<_>>>()?);
        let test = |(place, sealed, key)| tag(&Gt::pair([(&key, &u)]), &self.u, context, place).eq(sealed);
        Some(keys.into_iter().map(test).collect())
    }
}

impl JoinToken {
    /// The secret, if the key's node, which is at `level`, covers the joiner's.
    pub fn open(&self, level: usize, key: &NodeKey) -> Option<Secret> {
        let (masked, u) = (self.levels.get(level)?, G2::decode(&self.u)?);
        let mut plain = join_mask(&Gt::pair([(&G1::decode(&key.0)?, &u)]), &self.u, level);
        plain.iter_mut().zip(masked.0).for_each(|(mask, byte)| *mask ^= byte);
        let (secret, zeros) = plain.split_first_chunk()?;
        (zeros == [0; 16]).then(|| Secret::from_bytes(secret))
    }
}

fn tag(shared: &Gt, u: &G2Bytes, context: &Digest, place: usize) -> FixedBytes<16> {
    let mut tag = [0; 16];
    expand(&*shared.encode(), "sealbus/v1/mesh/tag", &[&u.0, &context.0, &(place as u32).to_be_bytes()], &mut tag);
    FixedBytes(tag)
}

fn join_mask(shared: &Gt, u: &G2Bytes, level: usize) -> Zeroizing<[u8; 48]> {
    let mut mask = Zeroizing::new([0; 48]);
    expand(&*shared.encode(), "sealbus/v1/mesh/join", &[&u.0, &(level as u32).to_be_bytes()], &mut *mask);
    mask
}

impl Drop for NodeKey {
    fn drop(&mut self) {
        self.0.0.zeroize();
    }
}

impl fmt::Debug for NodeKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("NodeKey(..)")
    }
}
