//! `pairwise-mac`: a tag for each reader in place of a signature (Canetti et al., 1999).
//!
//! Each tag is under a key that only the publisher and that reader hold, so no reader can forge to another. A proof
//! convinces nobody else.

use aws_lc_rs::hmac;
use sealbus_model::NodeId;
use serde::{Deserialize, Serialize};
use subtle::{Choice, ConstantTimeEq};

use crate::module::{Authenticator, Failure, Signer};
use crate::{Secret, ViewKey};

pub const NAME: &str = "pairwise-mac";
/// The most readers under `pairwise-mac`. Each one adds a tag to every batch.
pub const MAX_READERS: usize = 64;
/// The type of its proof in a batch.
pub(crate) const CODE: u16 = 4;
const TAG_BYTES: usize = 16;

/// One reader's key for one version of one view, from which its [`PairKey`] with each publisher is derived.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ReaderKey(Secret);

/// The MAC key that one publisher shares with one reader.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct PairKey(pub(crate) Secret);

impl ReaderKey {
    /// Derives a reader's key. Only the authority may hold `seed`, since every reader of the view has `view_key`.
    pub fn derive(seed: &Secret, view_key: &ViewKey, reader: NodeId) -> Self {
        Self(seed.derive("sealbus/v1/reader-key", &[view_key.0.expose(), reader.as_bytes()]))
    }

    pub fn for_publisher(&self, publisher: NodeId) -> PairKey {
        PairKey(self.0.derive("sealbus/v1/pair-key", &[publisher.as_bytes()]))
    }
}

/// The `pairwise-mac` authenticator.
pub(super) struct PairwiseMac;

impl Authenticator for PairwiseMac {
    fn with_seed(&self, seed: &Secret) -> Result<Box<dyn Signer>, Failure> {
        Ok(tagger([seed].into_iter()))
    }

    /// Looks for the reader's own tag among all of them, since tags do not say whose they are.
    fn verify(&self, key: &[u8], statement: &[u8], proof: &[u8]) -> Result<(), Failure> {
        let (tags, []) = proof.as_chunks::<TAG_BYTES>() else { return Err(Failure::NotAuthentic) };
        let own = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), statement);
        let is_there = tags.iter().fold(Choice::from(0), |found, tag| found | tag.ct_eq(&own.as_ref()[..TAG_BYTES]));
        (tags.len() <= MAX_READERS + 1 && is_there.into()).then_some(()).ok_or(Failure::NotAuthentic)
    }
}

pub(crate) fn tagger<'a>(keys: impl Iterator<Item = &'a Secret>) -> Box<dyn Signer> {
    Box::new(Tagger(keys.map(|key| hmac::Key::new(hmac::HMAC_SHA256, key.expose())).collect()))
}

/// A signer whose proof is one truncated HMAC under each of its keys.
struct Tagger(Vec<hmac::Key>);

impl Signer for Tagger {
    /// Empty, since a MAC has no public key.
    fn public_key(&self) -> Vec<u8> {
        Vec::new()
    }

    fn sign(&self, statement: &[u8]) -> Result<Vec<u8>, Failure> {
        let mut proof = Vec::with_capacity(self.0.len() * TAG_BYTES);
        self.0.iter().for_each(|key| proof.extend_from_slice(&hmac::sign(key, statement).as_ref()[..TAG_BYTES]));
        Ok(proof)
    }
}
