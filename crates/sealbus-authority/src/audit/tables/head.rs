//! The signed head of the audit log.

use std::fmt::Display;
use std::str::FromStr;

use sealbus_crypto::Digest;
use sealbus_crypto::audit::AuditSignature;
use sealbus_model::{Domain, Time};
use sealbus_proto::wire::stored::Stored;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The authority's signed statement that its log had these entries.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Head {
    pub version: u16,
    pub domain: Domain,
    /// How many entries the log had.
    pub entries: u64,
    /// The hash of the last entry.
    pub hash: Text<Digest>,
    pub time: Text<Time>,
    pub(in crate::audit) signature: Text<AuditSignature>,
}

impl Stored for Head {
    const KIND: [u8; 4] = *b"head";
}

/// A value that is serialised as the text that people read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Text<T>(pub T);

impl<T: Display> Serialize for Text<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for Text<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map(Self).map_err(serde::de::Error::custom)
    }
}
