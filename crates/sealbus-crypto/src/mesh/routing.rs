//! Tags and join tokens, which tell the holder of a tree node's key whether a capsule, or a joining peer, lies within
//! that node.

use sealbus_model::FixedBytes;
use zeroize::Zeroizing;

use super::curve::{G1, G2, Gt, Scalar};
use super::encoded::{G2Bytes, JoinToken, NodeKey, Tags};
use super::master::{Master, Parameters};
use crate::secret::expand;
use crate::{Digest, Entropy, Secret};

const ROUTE_DOMAIN: &str = "SEALBUS-V1-MESH-ROUTE_BLS12381G1_XMD:SHA-256_SSWU_RO_";
const JOIN_DOMAIN: &str = "SEALBUS-V1-MESH-JOIN_BLS12381G1_XMD:SHA-256_SSWU_RO_";

impl Master {
    /// Issues the key that tests capsules' tags for `node`.
    pub fn route_key(&self, node: &[u8]) -> NodeKey {
        NodeKey(G1::hash(ROUTE_DOMAIN, node).times(&self.phi).encode())
    }

    /// Issues the key that opens the join tokens of peers within `node`.
    pub fn join_key(&self, node: &[u8]) -> NodeKey {
        NodeKey(G1::hash(JOIN_DOMAIN, node).times(&self.phi).encode())
    }

    /// Makes a token and its secret. `ancestors` names the joiner's node at each level from the root, and only the join
    /// keys of those nodes open it.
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
    /// Makes one tag for each node. Tags cost the same and look alike whatever they stand for.
    pub fn seal(parameters: &Parameters, context: &Digest, nodes: &[Vec<u8>], entropy: &mut dyn Entropy) -> Self {
        let t = Scalar::random(entropy);
        let (u, w) = (G2::generator().times(&t).encode(), parameters.p.times(&t));
        let seal = |(index, node): (usize, &Vec<u8>)| {
            tag(&Gt::pair([(&G1::hash(ROUTE_DOMAIN, node), &w)]), &u, context, index)
        };
        Self { tags: nodes.iter().enumerate().map(seal).collect(), u }
    }

    /// Tests the tag at each index against the key that comes with it. Returns `None`, before any pairing, if a point
    /// or an index is invalid.
    pub fn test<'a>(
        &self,
        context: &Digest,
        keys: impl IntoIterator<Item = (usize, &'a NodeKey)>,
    ) -> Option<Vec<bool>> {
        let decode = |(index, key): (usize, &NodeKey)| Some((index, self.tags.get(index)?, G1::decode(&key.0)?));
        let (u, keys) = (G2::decode(&self.u)?, keys.into_iter().map(decode).collect::<Option<Vec<_>>>()?);
        let test = |(index, sealed, key)| tag(&Gt::pair([(&key, &u)]), &self.u, context, index).eq(sealed);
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

fn tag(shared: &Gt, u: &G2Bytes, context: &Digest, index: usize) -> FixedBytes<16> {
    let mut tag = [0; 16];
    expand(&*shared.encode(), "sealbus/v1/mesh/tag", &[&u.0, &context.0, &(index as u32).to_be_bytes()], &mut tag);
    FixedBytes(tag)
}

fn join_mask(shared: &Gt, u: &G2Bytes, level: usize) -> Zeroizing<[u8; 48]> {
    let mut mask = Zeroizing::new([0; 48]);
    expand(&*shared.encode(), "sealbus/v1/mesh/join", &[&u.0, &(level as u32).to_be_bytes()], &mut *mask);
    mask
}
