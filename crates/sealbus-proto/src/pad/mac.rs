//! The MACs on the messages of a pad exchange.

use bytes::Bytes;
use sealbus_crypto::exchange::KeyShare;
use sealbus_crypto::pad::{Mac, MacKey};
use sealbus_crypto::{Digest, NotAuthentic, Pad};
use sealbus_model::NodeId;

use crate::wire;
use crate::wire::pad::{PadNonce, PadState};

/// The content that one MAC covers. Its label gives both the direction and the type of the message.
#[derive(Clone, Copy)]
pub(super) enum MacInput<'a> {
    State {
        probed: u32,
        state: &'a PadState,
    },
    /// It covers the probe and the first MAC, so that nobody can spoil that one and make the child look restored.
    TailState {
        probed: u32,
        state: &'a PadState,
        mac: &'a Mac,
    },
    Offer {
        generation: u32,
        body: &'a Digest,
    },
    Accept {
        generation: u32,
        body: &'a Digest,
        child_nonce: &'a PadNonce,
        share: Option<&'a KeyShare>,
    },
    Commit {
        generation: u32,
        body: &'a Digest,
        child_nonce: &'a PadNonce,
        share: Option<&'a KeyShare>,
        escrow: &'a [Bytes],
    },
    Done {
        state: &'a PadState,
    },
}

/// The maker and checker of the MACs in one exchange, keyed by one end's pad.
pub(super) struct Authenticator<'a> {
    pub(super) pad: &'a Pad,
    pub(super) node: NodeId,
    pub(super) parent_nonce: PadNonce,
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
            MacInput::State { probed, state } => ("standing", probed, wire::encode(state)),
            MacInput::TailState { probed, state, mac } => {
                ("tail", self.pad.last_generation(), wire::encode(&(probed, state, mac)))
            }
            MacInput::Offer { generation, body } => ("offer", generation, body.0.to_vec()),
            MacInput::Accept { generation, body, child_nonce, share } => {
                ("accept", generation, wire::encode(&(body, child_nonce, share)))
            }
            MacInput::Commit { generation, body, child_nonce, share, escrow } => {
                ("commit", generation, wire::encode(&(body, child_nonce, share, escrow)))
            }
            MacInput::Done { state } => ("done", state.generation, wire::encode(state)),
        };
        let probe_key = |generation: u32| {
            let voucher = self.pad.voucher(generation.min(self.pad.last_generation()))?;
            Some(MacKey::new(&voucher.derive("sealbus/v1/probe-key", &[])))
        };
        let key = match input {
            // The key is that of the later of the two generations, since the end that is there has erased the other.
            MacInput::State { state, .. } => probe_key(generation.max(state.generation)),
            MacInput::TailState { .. } => probe_key(generation),
            _ => self.pad.switch_key(generation),
        };
        let parts = [label.as_bytes(), self.node.as_bytes(), &generation.to_be_bytes(), &self.parent_nonce.0, &subject];
        Ok(finish(&key.ok_or(NotAuthentic)?, &parts))
    }
}
