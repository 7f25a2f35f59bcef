//! Signed statements, and the passes, tickets and tokens that the key server signs.

use std::marker::PhantomData;

use bytes::Bytes;
use sealbus_crypto::mesh::{JoinToken, Signature, Signer, Verifier};
use sealbus_crypto::pad::MacKey;
use sealbus_crypto::{Digest, Secret};
use sealbus_model::{Action, NodeId, StreamId, Time};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Contact, Epoch, MeshInfo};
use crate::wire;

/// A type that can be signed.
pub trait Signable: Serialize + DeserializeOwned {
    /// The label that keeps its signatures apart from those of other types.
    const PURPOSE: &str;
}

/// An encoded statement with its signature, which may not have been verified.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(bound = "")]
pub struct Signed<T> {
    body: Bytes,
    signature: Signature,
    #[serde(skip)]
    of: PhantomData<T>,
}

impl<T: Signable> Signed<T> {
    pub fn new(statement: &T, signer: &Signer) -> Self {
        let body = Bytes::from(wire::encode(statement));
        Self { signature: signer.sign(T::PURPOSE, &body), body, of: PhantomData }
    }

    /// Decodes the statement without checking the signature. Use it only to find the key to check with, or to drop it
    /// early.
    pub fn unverified(&self) -> Option<T> {
        wire::decode(&self.body).ok()
    }

    pub(crate) fn is_by(&self, verifier: &Verifier) -> bool {
        verifier.verify(T::PURPOSE, &self.body, &self.signature).is_ok()
    }
}

/// The key server's statement about one peer. It names no member.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeerClaim<T> {
    pub stream: StreamId,
    pub holder: Contact,
    pub epoch: Epoch,
    pub expires_at: Time,
    /// The tag by which the claim is revoked. Only the key server can tell whose right it stems from, until that right
    /// is denied.
    pub mark: Digest,
    pub what: T,
}

/// A claim that admits its holder to links, as a publisher or as a subscriber.
pub type Pass = PeerClaim<Action>;
/// A claim that lets its holder publish during one epoch.
pub type Ticket = PeerClaim<PublishPermission>;
/// A claim that lets its holder ask for a place in one tree.
pub type Token = PeerClaim<JoinPermission>;

/// The content of a [`Ticket`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PublishPermission {
    /// The key that checks the run's capsules, batches and ledgers.
    pub key: Verifier,
    /// The hash of the salted advertisement, which only those who open a capsule see.
    pub commitment: Digest,
}

/// The content of a [`Token`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct JoinPermission {
    pub tree: u8,
    pub token: JoinToken,
}

impl Signable for Pass {
    const PURPOSE: &str = "pass";
}

impl Signable for Ticket {
    const PURPOSE: &str = "ticket";
}

impl Signable for Token {
    const PURPOSE: &str = "token";
}

/// The reason why a peer does not accept a claim or a frame.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rejection {
    /// No honest peer would have sent the claim or frame.
    Forged,
    /// The claim has expired or is denied, or the frame is over one of the peer's limits.
    Ended,
    /// The check needs something that has yet to come from the authority.
    Early,
}

/// The mark of a claim: a MAC of the peer's pseudonym, under the secret that stands for the member's right.
pub fn mark(right: &Secret, peer: NodeId) -> Digest {
    MacKey::new(right).sign(&[b"sealbus/v1/mesh/mark", peer.as_bytes()])
}

impl MeshInfo {
    /// Returns the claim if the key server signed it for this stream, and it has neither expired nor been denied.
    pub fn check<T>(
        &self,
        signed: &Signed<PeerClaim<T>>,
        stream: StreamId,
        now: Time,
    ) -> Result<PeerClaim<T>, Rejection>
    where
        PeerClaim<T>: Signable,
    {
        let claim = signed.unverified().filter(|claim| claim.stream == stream).ok_or(Rejection::Forged)?;
        let is_later = self.generations.last().is_none_or(|newest| newest.number < claim.epoch.generation);
        match self.generation(claim.epoch.generation) {
            None if is_later => Err(Rejection::Early),
            Some(generation) if !signed.is_by(&generation.verifier) => Err(Rejection::Forged),
            Some(_) if now < claim.expires_at && !self.denies(&claim) => Ok(claim),
            _ => Err(Rejection::Ended),
        }
    }

    pub(crate) fn denies<T>(&self, claim: &PeerClaim<T>) -> bool {
        self.denied.iter().any(|right| mark(right, claim.holder.id) == claim.mark)
    }
}
