//! The encodings of what a driver sends, receives and stores for its sessions.
//!
//! Generic code is compiled in the crate that calls it. These functions are not generic, so the code for their large
//! types is compiled here, and not in a driver's crate, where full optimisation makes that take four times as long.

use sealbus_proto::wire::management::{FromAuthority, ToAuthority};
use sealbus_proto::wire::stored::{Stored, StoredError};
use sealbus_proto::wire::{self, BadMessage};
use zeroize::Zeroizing;

use super::presence::{Presence, SessionId};

/// Encodes a message for a node.
pub fn encode_message(message: &FromAuthority) -> Zeroizing<Vec<u8>> {
    Zeroizing::new(wire::encode(message))
}

/// Decodes a message from a node.
pub fn decode_message(bytes: &[u8]) -> Result<ToAuthority, BadMessage> {
    wire::decode(bytes)
}

/// Encodes one process's presence for the store.
pub fn encode_presence(presence: &Presence) -> Zeroizing<Vec<u8>> {
    presence.to_stored()
}

/// Decodes what [`encode_presence`] made.
pub fn decode_presence(bytes: &[u8]) -> Result<Presence, StoredError> {
    Presence::from_stored(bytes)
}

/// Encodes what one server tells the others on its store about its sessions.
pub fn encode_sessions(sessions: &[(SessionId, Presence)]) -> Vec<u8> {
    wire::encode(&sessions)
}

/// Decodes what [`encode_sessions`] made.
pub fn decode_sessions(bytes: &[u8]) -> Result<Vec<(SessionId, Presence)>, StoredError> {
    wire::decode(bytes).map_err(|_| StoredError::Damaged)
}
