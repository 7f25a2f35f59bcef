//! Write a Sealbus module: implement one trait, name it in [`export!`], and build for `wasm32-unknown-unknown`.
//!
//! The host owns keys, nonces, randomness, time and state, and may replace an instance at any moment. A panic is a
//! trap. `docs/writing-modules.md` is the guide.

#![warn(missing_docs)]

#[doc(hidden)]
pub mod abi;

/// Why a call gave no result.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Error {
    /// The data or proof is not authentic.
    Reject,
    /// A key, nonce or parameter is not what the module's policy promised. The host raises an alarm.
    BadRequest,
}

/// The values after the module's name in a stack, with the policy's defaults filled in.
#[derive(Debug, Clone, Copy)]
pub struct Parameters<'a>(&'a str);

impl<'a> Parameters<'a> {
    /// The value of a parameter that the policy declares.
    pub fn get(&self, name: &str) -> Result<&'a str, Error> {
        self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('=')).ok_or(Error::BadRequest)
    }
}

/// What comes with each chunk. Sizes are those in the policy.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Chunk<'a> {
    /// The same in both directions, and never repeated under one key.
    pub nonce: &'a [u8],
    /// Fresh for `forward`, and empty for `reverse`.
    pub random: &'a [u8],
    /// The chunk's clear header, to be authenticated with it.
    pub context: &'a [u8],
}

/// An obfuscation, integrity or encryption module. One value serves for as long as its key and parameters do.
pub trait Transform: Sized {
    /// The place for a key schedule.
    fn new(parameters: Parameters<'_>, key: &[u8]) -> Result<Self, Error>;
    /// May lengthen `data`, as far as the policy says, but not shorten it.
    fn forward(&self, chunk: Chunk<'_>, data: &mut Vec<u8>) -> Result<(), Error>;
    /// Undoes `forward`.
    fn reverse(&self, chunk: Chunk<'_>, data: &mut Vec<u8>) -> Result<(), Error>;
}

/// An authentication module. It is made from a sender's key to sign, and from a receiver's to verify.
pub trait Authenticator {
    /// The sender's key, ready for use.
    type Signer;
    /// The receiver's key, ready for use.
    type Verifier;

    /// Reads a sender's key.
    fn signer(parameters: Parameters<'_>, key: &[u8]) -> Result<Self::Signer, Error>;
    /// Reads a receiver's key.
    fn verifier(parameters: Parameters<'_>, key: &[u8]) -> Result<Self::Verifier, Error>;
    /// The proof for a batch's statement.
    fn sign(signer: &Self::Signer, random: &[u8], statement: &[u8]) -> Result<Vec<u8>, Error>;
    /// Whether the proof is good.
    fn verify(verifier: &Self::Verifier, statement: &[u8], proof: &[u8]) -> bool;
}

/// As much of an event as one view lets through.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Event<'a> {
    /// JSON, or any bytes.
    pub content: &'a [u8],
    /// Nanoseconds since 1970, unless the view hides it.
    pub time: Option<i64>,
    /// Empty if there is none, or the view hides it.
    pub topic: &'a [u8],
}

/// A filtering module.
pub trait Filter {
    /// `state` starts empty, and the host keeps it from one event of a view to the next.
    fn passes(parameters: Parameters<'_>, event: Event<'_>, state: &mut Vec<u8>) -> Result<bool, Error>;
}

/// The two halves of a key, which are equal if the algorithm is symmetric.
pub struct KeyPair {
    /// For `forward` or `sign`.
    pub sender: Vec<u8>,
    /// For `reverse` or `verify`.
    pub receiver: Vec<u8>,
}

/// For a module that cannot use random bytes as its key.
pub trait KeyGenerator {
    /// The same `seed` must always give the same pair.
    fn generate(parameters: Parameters<'_>, seed: &[u8]) -> Result<KeyPair, Error>;
}

/// Exports the module's functions. The roles are `transform`, `authenticator`, `filter` and `key_generator`, as in
/// `export!(transform: Cipher, key_generator: Cipher)`.
#[macro_export]
macro_rules! export {
    ($($role:ident: $module:ty),+) => {
        const _: () = {
            #[unsafe(no_mangle)]
            extern "C" fn abi() -> u32 {
                $crate::abi::VERSION
            }

            #[unsafe(no_mangle)]
            extern "C" fn arena(length: usize) -> usize {
                $crate::abi::arena(length)
            }

            #[unsafe(no_mangle)]
            extern "C" fn call(operation: u32, request: usize, length: usize, reply: usize, capacity: usize) -> i32 {
                $crate::abi::call(operation, request..request + length, reply..reply + capacity, |call| {
                    None$(.or_else(|| $crate::abi::$role::<$module>(call)))+
                })
            }
        };
    };
}
