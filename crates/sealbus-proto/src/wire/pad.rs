//! The messages of the pad exchange, which moves a management link to new keys, and the keys that result.
//!
//! The exchange travels in clear. It needs neither the link's key nor its module, since it replaces them. The *parent*
//! is the authority, and the *child* is the node that joined it.

use std::ops::RangeInclusive;
use std::sync::Arc;

use bytes::Bytes;
use sealbus_crypto::exchange::KeyShare;
use sealbus_crypto::module::{SignedPackage, Succession};
use sealbus_crypto::pad::{Mac, OneTimeTag};
use sealbus_crypto::stack::Layer;
use sealbus_crypto::{Digest, Secret};
use sealbus_model::{FixedBytes, NodeId};
use serde::{Deserialize, Serialize};

/// The largest message from the parent.
pub const MAX_DOWN_BYTES: usize = SignedPackage::MAX_BYTES + (1 << 20);
/// The largest message from the child.
pub const MAX_UP_BYTES: usize = 8 << 10;

/// A random value with which one end makes a pad exchange unique.
pub type PadNonce = FixedBytes<16>;

/// A message from the parent in a pad exchange.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ToChild {
    /// Asks for the child's state. `generation` is the parent's own.
    Probe { generation: u32, nonce: PadNonce },
    /// Proposes the next generation.
    Offer { offer: Offer, nonce: PadNonce, mac: Mac },
    /// Tells the child to switch to the offer that it has accepted. `escrow` is that of a [`Refill`], and is empty in
    /// any other switch.
    Commit {
        mac: Mac,
        #[serde(default)]
        escrow: Vec<Bytes>,
    },
}

/// A message from the child in a pad exchange.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ToParent {
    /// The child's state, in answer to a probe.
    #[serde(rename = "Standing")]
    State {
        #[serde(rename = "place")]
        state: PadState,
        mac: Mac,
        /// A second MAC, under the tail of the child's pad, for a parent that has no more of that pad.
        #[serde(default)]
        tail_mac: Option<Mac>,
    },
    /// The child has verified the offer, and saved nothing yet. `share` is its half of a refill's key exchange.
    Accept {
        nonce: PadNonce,
        mac: Mac,
        #[serde(default)]
        share: Option<KeyShare>,
    },
    /// The child's state after it has switched and saved.
    Done {
        #[serde(rename = "place")]
        state: PadState,
        mac: Mac,
    },
}

/// The parent's proposal to move to a later generation. Once it is made it never changes, so that its one-time key tags
/// nothing else.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Offer {
    /// The generation whose slice the offer spends. A switch moves to that generation, and a refill to a new pad.
    pub generation: u32,
    /// An encoded [`OfferBody`].
    pub body: Bytes,
    pub tag: OneTimeTag,
}

/// The content of an [`Offer`]. It has all that a link needs in one generation, so that a child can switch to it from
/// any earlier one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct OfferBody {
    pub node: NodeId,
    pub generation: u32,
    pub module: Layer,
    /// An added module's encoded [`SignedPackage`], so that the one-time tag covers the code itself and not a hash of
    /// it. `None` for a built-in module.
    #[serde(rename = "parcel")]
    pub signed_package: Option<Bytes>,
    /// The changes of the approval key, by which the child checks the module's approval.
    pub successions: Vec<Succession>,
    /// The new pad, if this offers one. The link then keeps its module, whatever `module` says.
    #[serde(default)]
    pub refill: Option<RefillOffer>,
}

/// The parent's proposal of a new pad.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RefillOffer {
    /// The parent's half of the key exchange.
    pub share: KeyShare,
    /// The generations of the new pad. They lie beyond those of every earlier one.
    pub generations: RangeInclusive<u32>,
}

/// The record of the refill that made a pad. Nothing in it is secret.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Refill {
    pub first_generation: u32,
    /// The child's half of the key exchange, for a parent that has not heard the outcome.
    pub share: KeyShare,
    /// The pad's tail, encrypted under each of the parent's last few roots. Only the parent can open it, and so can any
    /// backup of the parent from before the refill.
    pub escrow: Vec<Bytes>,
}

/// The state of one end of a link: its generation, its module and the outcome of its last switch.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PadState {
    pub generation: u32,
    pub module: Layer,
    pub receipt: Option<Receipt>,
    #[serde(default)]
    pub refill: Option<Arc<Refill>>,
}

/// The outcome of the offer that began a generation.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Receipt {
    /// The hash of the offer's body.
    pub body: Digest,
    /// Why the child refused the module, if it did. It then moved to the new key with the old module.
    pub refusal: Option<ModuleRefusal>,
}

/// The reason why a child refused the link module in an offer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, thiserror::Error)]
pub enum ModuleRefusal {
    #[error("it is not signed by the approval key that the node trusts")]
    Unapproved,
    #[error("it failed its tests on the node, or the node's release cannot run it")]
    Unusable,
}

/// The keys and the module that one generation of a pad gives a connection.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChannelKeys {
    /// The pre-shared key of the Noise handshake.
    pub handshake: Secret,
    pub module: Layer,
    pub module_key: Secret,
    /// The source of the MAC keys, from the pad's next slice. Without it, the two keys above let no one impersonate
    /// either end.
    pub voucher: Secret,
}
