//! A stream's ordered security modules, and the traits that they implement.

mod builtin;

use std::fmt;
use std::str::FromStr;

pub(crate) use builtin::AUTHENTICATORS;
use builtin::TRANSFORMS;

use crate::{NotAuthentic, Secret};

/// A module that sees chunks.
pub trait Transform: Sync {
    fn name(&self) -> &'static str;
    fn with_key(&self, key: &Secret) -> Box<dyn KeyedTransform>;
}

/// The host never passes one `nonce` twice to `forward` under one key.
pub trait KeyedTransform: Send + Sync {
    fn forward(&self, nonce: u64, context: &[u8], data: &mut Vec<u8>);
    fn reverse(&self, nonce: u64, context: &[u8], data: &mut Vec<u8>) -> Result<(), NotAuthentic>;
}

/// A module that sees batches.
pub trait Authenticator: Sync {
    fn name(&self) -> &'static str;
    /// Its type in a batch's list of proofs.
    fn code(&self) -> u16;
    fn with_seed(&self, seed: &Secret) -> Box<dyn Signer>;
    fn verify(&self, public_key: &[u8], statement: &[u8], proof: &[u8]) -> Result<(), NotAuthentic>;
}

pub trait Signer: Send + Sync {
    fn public_key(&self) -> Vec<u8>;
    fn sign(&self, statement: &[u8]) -> Vec<u8>;
}

/// Transforms in the order in which a publisher applies them, then authenticators. It has at least one of each.
#[derive(Clone)]
pub struct Stack {
    pub(crate) transforms: Vec<&'static dyn Transform>,
    pub(crate) authenticators: Vec<&'static dyn Authenticator>,
}

impl Stack {
    fn names(&self) -> impl Iterator<Item = &'static str> {
        let transforms = self.transforms.iter().map(|module| module.name());
        transforms.chain(self.authenticators.iter().map(|module| module.name()))
    }

    fn completed(mut self) -> Self {
        if self.transforms.is_empty() {
            self.transforms.push(TRANSFORMS[0]);
        }
        if self.authenticators.is_empty() {
            self.authenticators.push(AUTHENTICATORS[0]);
        }
        self
    }
}

impl Default for Stack {
    fn default() -> Self {
        Self { transforms: Vec::new(), authenticators: Vec::new() }.completed()
    }
}

impl FromStr for Stack {
    type Err = StackError;

    /// Reads names separated by commas, and adds the default cipher or authenticator where none is named.
    fn from_str(text: &str) -> Result<Self, StackError> {
        let mut stack = Self { transforms: Vec::new(), authenticators: Vec::new() };
        for name in text.split(',').map(str::trim) {
            if stack.names().any(|earlier| earlier == name) {
                return Err(StackError::Repeated(name.into()));
            } else if let Some(module) = TRANSFORMS.iter().find(|module| module.name() == name) {
                if !stack.authenticators.is_empty() {
                    return Err(StackError::Order(name.into()));
                }
                stack.transforms.push(*module);
            } else if let Some(module) = AUTHENTICATORS.iter().find(|module| module.name() == name) {
                stack.authenticators.push(*module);
            } else {
                return Err(StackError::Unknown(name.into()));
            }
        }
        Ok(stack.completed())
    }
}

impl fmt::Display for Stack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.names().collect::<Vec<_>>().join(","))
    }
}

impl fmt::Debug for Stack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl PartialEq for Stack {
    fn eq(&self, other: &Self) -> bool {
        self.names().eq(other.names())
    }
}

impl Eq for Stack {}

sealbus_model::serde_as_text!(Stack);

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum StackError {
    #[error("there is no module {0:?}; the modules are {known}", known = every_module())]
    Unknown(String),
    #[error("the module {0} is named twice")]
    Repeated(String),
    #[error("the cipher {0} must come before the authenticator")]
    Order(String),
}

fn every_module() -> Stack {
    Stack { transforms: TRANSFORMS.to_vec(), authenticators: AUTHENTICATORS.to_vec() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_stack_ends_in_a_cipher_and_an_authenticator() {
        let completed = |text: &str| text.parse::<Stack>().map(|stack| stack.to_string());
        assert_eq!(completed("ed25519").unwrap(), "aes-256-gcm,ed25519");
        assert_eq!(completed("chacha20-poly1305").unwrap(), "chacha20-poly1305,ed25519");
        assert_eq!(completed("none"), Err(StackError::Unknown("none".into())));
        assert_eq!(completed("ed25519,aes-256-gcm"), Err(StackError::Order("aes-256-gcm".into())));
    }
}
