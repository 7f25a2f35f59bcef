//! Security modules: their five kinds, the three traits that serve them, and how added ones are packed and approved.

mod approval;
mod package;
mod parameters;

use std::fmt;
use std::sync::Arc;

pub use approval::{Approval, ApprovalKey, Approver, Succession};
pub use package::{Package, Parcel, Summary};
pub use parameters::Parameters;
use sealbus_model::Event;
use serde::{Deserialize, Serialize};

use crate::{Digest, Secret};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Filtering,
    Obfuscation,
    Integrity,
    Encryption,
    Authentication,
}

/// What a module sees, in the order in which a publisher comes to it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Events,
    Chunks,
    Batches,
}

impl Kind {
    pub fn stage(self) -> Stage {
        match self {
            Self::Filtering => Stage::Events,
            Self::Obfuscation | Self::Integrity | Self::Encryption => Stage::Chunks,
            Self::Authentication => Stage::Batches,
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Filtering => "filtering",
            Self::Obfuscation => "obfuscation",
            Self::Integrity => "integrity",
            Self::Encryption => "encryption",
            Self::Authentication => "authentication",
        })
    }
}

/// A built-in module by its name, or an added one by the hash of its package.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ModuleId {
    BuiltIn(String),
    Added(Digest),
}

/// A module with its parameters, ready for keys.
#[derive(Clone)]
pub enum Module {
    Filter(Arc<dyn Filter>),
    Transform(Arc<dyn Transform>),
    Authenticator(Arc<dyn Authenticator>),
}

/// Where added modules come from.
pub trait Library: Send + Sync {
    /// It may block, to compile the module.
    fn load(&self, hash: &Digest, parameters: &Parameters) -> Result<Module, Obstacle>;
}

/// A module that sees a view's events.
pub trait Filter: Send + Sync {
    fn start(&self) -> Box<dyn RunningFilter>;
}

pub trait RunningFilter: Send {
    fn passes(&mut self, event: &Event) -> Result<bool, Failure>;
}

/// A module that sees chunks.
pub trait Transform: Send + Sync {
    /// The most that `forward` makes of so many bytes.
    fn max_output(&self, length: usize) -> usize;
    fn with_key(&self, key: &Secret) -> Box<dyn KeyedTransform>;
}

/// The host never passes one `nonce` twice to `forward` under one key.
pub trait KeyedTransform: Send {
    fn forward(&mut self, nonce: u64, context: &[u8], data: &mut Vec<u8>) -> Result<(), Failure>;
    fn reverse(&mut self, nonce: u64, context: &[u8], data: &mut Vec<u8>) -> Result<(), Failure>;
}

/// A module that sees batches.
pub trait Authenticator: Send + Sync {
    fn with_seed(&self, seed: &Secret) -> Result<Box<dyn Signer>, Failure>;
    fn verify(&self, public_key: &[u8], statement: &[u8], proof: &[u8]) -> Result<(), Failure>;
}

pub trait Signer: Send + Sync {
    fn public_key(&self) -> Vec<u8>;
    fn sign(&self, statement: &[u8]) -> Result<Vec<u8>, Failure>;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error("not authentic")]
    NotAuthentic,
    /// Its library has been told why.
    #[error("a module failed")]
    Module,
}

/// Why a module cannot be used here.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Obstacle {
    /// The only one that passes by itself.
    #[error("has not come from the authority yet")]
    Awaited,
    #[error("is banned in this domain")]
    Banned,
    #[error("is not signed by the domain's approval key")]
    Unapproved,
    #[error("does not work on this machine, or in this release of Sealbus")]
    Unsupported,
}

/// What a module did wrong. None of these holds anything that the module chose.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, thiserror::Error)]
pub enum Misbehaviour {
    #[error("ran out of fuel")]
    OutOfFuel,
    #[error("trapped")]
    Trapped,
    #[error("asked for more memory than its policy allows")]
    OutOfMemory,
    #[error("gave a reply that is malformed, or larger than its policy allows")]
    BadReply,
    #[error("refused a valid request")]
    Refused,
    #[error("could not be loaded")]
    Unloadable,
    #[error("is not signed by the domain's approval key")]
    Unapproved,
}
