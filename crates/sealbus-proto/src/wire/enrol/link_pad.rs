//! One end's copy of a link's pad.

use std::sync::Arc;

use sealbus_crypto::stack::Layer;
use sealbus_crypto::{Digest, Pad, digest};
use sealbus_model::NodeName;
use serde::{Deserialize, Serialize};

use crate::wire::pad::{ChannelKeys, PadState, Receipt, Refill};
use crate::wire::stored::Stored;

/// A hash for people to compare. Both ends of a link get the same one only if they hold the same pad, and it shows
/// nothing of the pad.
pub fn pad_fingerprint(name: &NodeName, pad: &Pad) -> Digest {
    digest(&[pad.module_key().derive("sealbus/v1/pad-fingerprint", &[name.to_string().as_bytes()]).expose()])
}

/// One end's copy of a link's pad, with the link's module. They are saved together, so they change together.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LinkPad {
    pub pad: Pad,
    pub module: Layer,
    /// The outcome of the last switch. `None` until the first.
    pub receipt: Option<Receipt>,
    /// The refill that made the pad. `None` for the pad of the enrolment.
    #[serde(default)]
    pub refill: Option<Arc<Refill>>,
}

impl Stored for LinkPad {
    const KIND: [u8; 4] = *b"lpad";
    const VERSION: u16 = 2;
}

impl LinkPad {
    pub fn new(pad: Pad) -> Self {
        Self { pad, module: Layer::default_cipher(), receipt: None, refill: None }
    }

    /// The state that this end reports in a pad exchange.
    pub fn state(&self) -> PadState {
        let Self { pad, module, receipt, refill } = self;
        PadState { generation: pad.generation(), module: module.clone(), receipt: *receipt, refill: refill.clone() }
    }

    /// The generation with which the pad began.
    pub fn first_generation(&self) -> u32 {
        self.refill.as_ref().map_or(0, |refill| refill.first_generation)
    }

    /// The keys for connections in the present generation.
    pub fn keys(&self) -> ChannelKeys {
        ChannelKeys {
            handshake: self.pad.link_key(&format!("{:#}", self.module)),
            module: self.module.clone(),
            module_key: self.pad.module_key(),
            voucher: self.pad.voucher(self.pad.generation()).expect("a pad has at least two slices"),
        }
    }
}
