//! Opaque identifiers. Sealed batches carry these in place of names.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// An array that is encoded as one byte string, and shown as hex.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FixedBytes<const N: usize>(pub [u8; N]);

impl<const N: usize> fmt::Display for FixedBytes<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&hex::encode(self.0))
    }
}

impl<const N: usize> fmt::Debug for FixedBytes<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl<const N: usize> FromStr for FixedBytes<N> {
    type Err = hex::FromHexError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut bytes = [0; N];
        hex::decode_to_slice(text, &mut bytes).map(|()| Self(bytes))
    }
}

impl<const N: usize> Serialize for FixedBytes<N> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0)
    }
}

impl<'de, const N: usize> Deserialize<'de> for FixedBytes<N> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        /// A serde visitor that accepts a byte string of exactly `N` bytes.
        struct FixedBytesVisitor<const N: usize>;

        impl<const N: usize> de::Visitor<'_> for FixedBytesVisitor<N> {
            type Value = FixedBytes<N>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{N} bytes")
            }

            fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<Self::Value, E> {
                bytes.try_into().map(FixedBytes).map_err(|_| E::invalid_length(bytes.len(), &self))
            }
        }

        deserializer.deserialize_bytes(FixedBytesVisitor)
    }
}

/// The error for text that is not an id.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("an id is 32 hexadecimal digits")]
#[non_exhaustive]
pub struct IdError;

macro_rules! random_id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(FixedBytes<16>);

        impl $name {
            /// The id with these bytes.
            pub const fn from_bytes(bytes: [u8; 16]) -> Self {
                Self(FixedBytes(bytes))
            }

            /// The id as it travels.
            pub const fn as_bytes(&self) -> &[u8; 16] {
                &self.0.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }

        impl FromStr for $name {
            type Err = IdError;

            fn from_str(text: &str) -> Result<Self, IdError> {
                text.parse().map(Self).map_err(|_| IdError)
            }
        }
    };
}

random_id!(
    /// The id of one enrolment of a member or relay. A name that is revoked and invited again gets a new id.
    NodeId
);
random_id!(
    /// The id of a stream.
    StreamId
);
random_id!(
    /// The id of a run: the events that one publisher sends from its start to its end.
    RunId
);

/// A node that signs runs and numbers them: a home, or one of the nodes that have joined with a reusable invite.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SignerId {
    /// The home, or the invite.
    pub node: NodeId,
    /// Which of the invite's nodes it is. Zero for a home.
    pub instance: u64,
}

impl From<NodeId> for SignerId {
    fn from(node: NodeId) -> Self {
        Self { node, instance: 0 }
    }
}

impl SignerId {
    /// The id of one of its runs. An instance's ends in its number, so that no other instance can use it.
    pub fn run_id(self, mut random: [u8; 16]) -> RunId {
        if self.instance > 0 {
            random[8..].copy_from_slice(&self.instance.to_be_bytes());
        }
        RunId::from_bytes(random)
    }

    /// The id by which the node is known. An instance's begins as its invite's does.
    pub fn id(self) -> NodeId {
        let first_half = u128::from_be_bytes(*self.node.as_bytes()) >> 64 << 64;
        if self.instance == 0 {
            self.node
        } else {
            NodeId::from_bytes((first_half | u128::from(self.instance)).to_be_bytes())
        }
    }
}

/// The encoding of a [`SignerId`]. A home's is that of its [`NodeId`].
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum EncodedSigner {
    Home(NodeId),
    Instance(NodeId, u64),
}

impl Serialize for SignerId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { node, instance } = *self;
        if instance == 0 { EncodedSigner::Home(node) } else { EncodedSigner::Instance(node, instance) }
            .serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for SignerId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(match EncodedSigner::deserialize(deserializer)? {
            EncodedSigner::Home(node) => node.into(),
            EncodedSigner::Instance(node, instance) => Self { node, instance },
        })
    }
}

/// A view's number within its stream. Numbers are never used twice.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ViewId(pub u32);

impl ViewId {
    /// The view that lets everything through. Every stream has it.
    pub const FULL: Self = Self(0);
}

impl fmt::Display for ViewId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
