//! The CBOR encoding of messages.

use serde::Serialize;
use serde::de::DeserializeOwned;

/// The deepest nesting that is decoded, so that input cannot overflow the stack.
const MAX_NESTING: usize = 32;

/// Encodes a message as CBOR.
pub fn encode<T: Serialize>(message: &T) -> Vec<u8> {
    let mut out = Vec::new();
    ciborium::into_writer(message, &mut out).expect("our own types always encode to memory");
    out
}

/// Decodes one CBOR message, which must fill `bytes` exactly.
pub fn decode<T: DeserializeOwned>(mut bytes: &[u8]) -> Result<T, BadMessage> {
    // The decoder's own errors may quote the input, which can hold keys.
    let message = ciborium::de::from_reader_with_recursion_limit(&mut bytes, MAX_NESTING).map_err(|_| BadMessage)?;
    if bytes.is_empty() { Ok(message) } else { Err(BadMessage) }
}

/// The error for bytes that do not decode as the expected message.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("the message is malformed, or from a later release of Sealbus")]
pub struct BadMessage;
