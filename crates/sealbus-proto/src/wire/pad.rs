//! The pad conversation. It travels in clear, and needs neither the link's key nor its module, since it replaces them.

use bytes::Bytes;
use sealbus_crypto::module::{Parcel, Succession};
use sealbus_crypto::pad::{Mac, OneTimeTag};
use sealbus_crypto::stack::Layer;
use sealbus_crypto::{Digest, Secret};
use sealbus_model::{FixedBytes, NodeId};
use serde::{Deserialize, Serialize};

/// Bytes in one message from the parent, and in one from the child.
pub const MAX_DOWN_BYTES: usize = Parcel::MAX_BYTES + (1 << 20);
pub const MAX_UP_BYTES: usize = 4 << 10;

pub type Nonce = FixedBytes<16>;

#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ToChild {
    /// Asks where the child stands. `generation` is the parent's own.
    Probe {
        generation: u32,
        nonce: Nonce,
    },
    Offer {
        offer: Offer,
        nonce: Nonce,
        mac: Mac,
    },
    Commit {
        mac: Mac,
    },
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ToParent {
    Standing { place: Place, mac: Mac },
    Accept { nonce: Nonce, mac: Mac },
    Done { place: Place, mac: Mac },
}

/// Once it is made it never changes, so that its one-time key tags nothing else.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Offer {
    pub generation: u32,
    /// An encoded [`Body`].
    pub body: Bytes,
    pub tag: OneTimeTag,
}

/// All that a link needs in one generation, so that a child can come to it from any earlier one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Body {
    pub node: NodeId,
    pub generation: u32,
    pub module: Layer,
    /// An added module's encoded [`Parcel`]. The one-time tag thus covers the code itself, and not a hash of it.
    pub parcel: Option<Bytes>,
    pub successions: Vec<Succession>,
}

/// Where one end of a link stands.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Place {
    pub generation: u32,
    pub module: Layer,
    pub receipt: Option<Receipt>,
}

/// What came of the offer that began a generation.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Receipt {
    pub body: Digest,
    /// If the child refused the module, it moved to the new key with the old module.
    pub refusal: Option<ModuleRefusal>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, thiserror::Error)]
pub enum ModuleRefusal {
    #[error("it is not signed by the approval key that the node trusts")]
    Unapproved,
    #[error("it failed its tests on the node, or the node's release cannot run it")]
    Unusable,
}

/// All that one generation of a pad gives a connection.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ChannelKeys {
    pub handshake: Secret,
    pub module: Layer,
    pub module_key: Secret,
    /// From the next slice. Without it, the two keys above let no one speak for either end.
    pub voucher: Secret,
}
