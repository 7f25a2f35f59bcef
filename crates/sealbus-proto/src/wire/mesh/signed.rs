//! Signed statements, and those that the key server makes.

use std::marker::PhantomData;

use bytes::Bytes;
use sealbus_crypto::mesh::{JoinToken, Signature, Signer, Verifier};
use sealbus_crypto::pad::MacKey;
use sealbus_crypto::{Digest, Secret};
use sealbus_model::{Action, NodeId, StreamId, Time};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Contact, Epoch, MeshFacts};
use crate::wire;

pub trait Statement: Serialize + DeserializeOwned {
    const PURPOSE: &str;
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(bound = "")]
pub struct Signed<T> {
    body: Bytes,
    signature: Signature,
    #[serde(skip)]
    of: PhantomData<T>,
}

impl<T: Statement> Signed<T> {
    pub fn new(statement: &T, signer: &Signer) -> Self {
        let body = Bytes::from(wire::encode(statement));
        Self { signature: signer.sign(T::PURPOSE, &body), body, of: PhantomData }
    }

    /// Good only for finding the key to check it with, and for dropping it early.
    pub fn unverified(&self) -> Option<T> {
        wire::decode(&self.body).ok()
    }

    pub(crate) fn is_by(&self, verifier: &Verifier) -> bool {
        verifier.verify(T::PURPOSE, &self.body, &self.signature).is_ok()
    }
}

/// What the key server says of one peer. It names no member.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim<T> {
    pub stream: StreamId,
    pub holder: Contact,
    pub epoch: Epoch,
    pub expires_at: Time,
    /// Only the key server can tell whose right it stems from, until that is denied.
    pub mark: Digest,
    pub what: T,
}

/// Admits its holder to links.
pub type Pass = Claim<Action>;
/// Lets its holder publish during one epoch.
pub type Ticket = Claim<Licence>;
/// Lets its holder ask for a place in one tree.
pub type Token = Claim<Application>;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Licence {
    pub key: Verifier,
    /// The hash of the salted advertisement, which only those who open a capsule see.
    pub commitment: Digest,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Application {
    pub tree: u8,
    pub token: JoinToken,
}

impl Statement for Pass {
    const PURPOSE: &str = "pass";
}

impl Statement for Ticket {
    const PURPOSE: &str = "ticket";
}

impl Statement for Token {
    const PURPOSE: &str = "token";
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rejection {
    /// No honest peer would have sent it.
    Forged,
    /// It has expired, or is denied.
    Ended,
    /// It depends on something that has yet to come from the authority.
    Early,
}

pub fn mark(right: &Secret, peer: NodeId) -> Digest {
    MacKey::new(right).sign(&[b"sealbus/v1/mesh/mark", peer.as_bytes()])
}

impl MeshFacts {
    pub fn check<T>(&self, signed: &Signed<Claim<T>>, stream: StreamId, now: Time) -> Result<Claim<T>, Rejection>
    where
        Claim<T>: Statement,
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

    pub(crate) fn denies<T>(&self, claim: &Claim<T>) -> bool {
        self.denied.iter().any(|right| mark(right, claim.holder.id) == claim.mark)
    }
}
