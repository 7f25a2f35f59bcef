//! The traits that every module implements, whether it is built in or added.

use std::sync::Arc;

use sealbus_model::Event;
use serde::{Deserialize, Serialize};

use super::{Failure, LoadError, Parameters};
use crate::{Digest, Secret};

/// The identity of a module: a built-in one's name, or the hash of an added one's package.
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

/// A source of added modules.
pub trait Library: Send + Sync {
    /// Loads the module with that hash. This may block, to compile it.
    fn load(&self, hash: &Digest, parameters: &Parameters) -> Result<Module, LoadError>;
}

/// A module that decides which of a view's events are published.
pub trait Filter: Send + Sync {
    /// Makes a filter with fresh state, for one view.
    fn start(&self) -> Box<dyn RunningFilter>;
}

/// A filter with its state for one view.
pub trait RunningFilter: Send {
    fn passes(&mut self, event: &Event) -> Result<bool, Failure>;
}

/// A module that reversibly changes the bytes of chunks, such as a cipher or padding.
pub trait Transform: Send + Sync {
    /// The greatest length that `forward` makes of `length` bytes.
    fn max_output(&self, length: usize) -> usize;
    fn with_key(&self, key: &Secret) -> Box<dyn KeyedTransform>;

    /// Like `with_key`, for a key that is seldom used. The result may take less memory, and longer for each call.
    fn with_idle_key(&self, key: &Secret) -> Box<dyn KeyedTransform> {
        self.with_key(key)
    }
}

/// A transform with its key. The host never passes one `nonce` twice to `forward` under one key.
pub trait KeyedTransform: Send {
    fn forward(&mut self, nonce: u64, context: &[u8], data: &mut Vec<u8>) -> Result<(), Failure>;
    fn reverse(&mut self, nonce: u64, context: &[u8], data: &mut Vec<u8>) -> Result<(), Failure>;
}

/// A module that proves who made a batch, such as a signature algorithm.
pub trait Authenticator: Send + Sync {
    /// Derives a private key from `seed`.
    fn with_seed(&self, seed: &Secret) -> Result<Box<dyn Signer>, Failure>;
    fn verify(&self, public_key: &[u8], statement: &[u8], proof: &[u8]) -> Result<(), Failure>;
}

/// An authenticator with its private key.
pub trait Signer: Send + Sync {
    fn public_key(&self) -> Vec<u8>;
    fn sign(&self, statement: &[u8]) -> Result<Vec<u8>, Failure>;
}
