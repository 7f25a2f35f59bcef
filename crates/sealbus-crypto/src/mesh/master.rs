//! One generation's master secret, and its public parameters.

use sealbus_model::FixedBytes;

use super::curve::{G1, G2, Gt, Scalar};
use super::encoded::PublishedParameters;
use crate::Secret;

/// The master secret of one generation, from which every key is issued. The names are those of docs/wire-format.md.
pub struct Master {
    pub(super) alpha: Scalar,
    pub(super) b1: Scalar,
    pub(super) b2: Scalar,
    pub(super) phi: Scalar,
}

/// The public parameters of one generation, decoded and checked. Decoding takes about as long as a pairing.
pub struct Parameters {
    pub(super) y: Gt,
    pub(super) b1: G2,
    pub(super) b2: G2,
    pub(super) p: G2,
}

impl Master {
    pub fn from_seed(seed: &Secret) -> Self {
        let scalar = |name: &str| Scalar::derive(seed.expose(), "sealbus/v1/mesh/master", &[name.as_bytes()]);
        Self { alpha: scalar("alpha"), b1: scalar("b1"), b2: scalar("b2"), phi: scalar("phi") }
    }

    /// Computes the public parameters.
    pub fn publish(&self) -> PublishedParameters {
        let y = FixedBytes(*Gt::pair([(&G1::generator().times(&self.alpha), &G2::generator())]).encode());
        let [b1, b2, p] = [&self.b1, &self.b2, &self.phi].map(|secret| G2::generator().times(secret).encode());
        PublishedParameters { y, b1, b2, p }
    }
}

impl PublishedParameters {
    /// Returns `None` if any element is the identity, or is outside its group.
    pub fn decode(&self) -> Option<Parameters> {
        let [b1, b2, p] = [&self.b1, &self.b2, &self.p].map(G2::decode);
        Some(Parameters { y: Gt::decode(&self.y)?, b1: b1?, b2: b2?, p: p? })
    }
}
