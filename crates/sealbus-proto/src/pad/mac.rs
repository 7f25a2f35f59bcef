//! The MACs on the messages of a pad exchange.

use sealbus_crypto::pad::{Mac, MacKey};
use sealbus_crypto::{Digest, NotAuthentic, Pad};
use sealbus_model::NodeId;

use crate::wire;
use crate::wire::pad::{Nonce, Place};

/// The content that one MAC covers. Its label gives both the direction and the type of the message.
#[derive(Clone, Copy)]
pub(super) enum MacInput<'a> {
    State { probed: u32, place: &'a Place },
    Offer { generation: u32, body: &'a Digest },
    Accept { generation: u32, body: &'a Digest, child_nonce: &'a Nonce },
    Commit { generation: u32, body: &'a Digest, child_nonce: &'a Nonce },
    Done { place: &'a Place },
}

/// The maker and checker of the MACs in one exchange, keyed by one end's pad.
pub(super) struct Authenticator<'a> {
    pub(super) pad: &'a Pad,
    pub(super) node: NodeId,
    pub(super) parent_nonce: Nonce,
}

impl Authenticator<'_> {
    pub(super) fn sign(&self, input: MacInput<'_>) -> Result<Mac, NotAuthentic> {
        self.with_parts(input, MacKey::sign)
    }

    pub(super) fn check(&self, input: MacInput<'_>, mac: &Mac) -> Result<(), NotAuthentic> {
        self.with_parts(input, |key, parts| key.verifies(parts, &mac.0))?.then_some(()).ok_or(NotAuthentic)
    }

    fn with_parts<T>(&self, input: MacInput<'_>, finish: impl Fn(&MacKey, &[&[u8]]) -> T) -> Result<T, NotAuthentic> {
        let (label, generation, subject) = match input {
            MacInput::State { probed, place } => ("standing", probed, wire::encode(place)),
            MacInput::Offer { generation, body } => ("offer", generation, body.0.to_vec()),
            MacInput::Accept { generation, body, child_nonce } => {
                ("accept", generation, [&body.0[..], &child_nonce.0].concat())
            }
            MacInput::Commit { generation, body, child_nonce } => {
                ("commit", generation, [&body.0[..], &child_nonce.0].concat())
            }
            MacInput::Done { place } => ("done", place.generation, wire::encode(place)),
        };
        let key = match input {
            // The key is that of the later of the two generations, since the end that is there has erased the other.
            MacInput::State { place, .. } => (self.pad.voucher(generation.max(place.generation)))
                .map(|voucher| MacKey::new(&voucher.derive("sealbus/v1/probe-key", &[]))),
            _ => self.pad.switch_key(generation),
        };
        let parts = [label.as_bytes(), self.node.as_bytes(), &generation.to_be_bytes(), &self.parent_nonce.0, &subject];
        Ok(finish(&key.ok_or(NotAuthentic)?, &parts))
    }
}
