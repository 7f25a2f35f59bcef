//! The audit log: lines of JSON, each with the SHA-256 of the one before, and a signed head.
//!
//! A line is stored and exported as it was first written, so that anyone can check the chain with ordinary tools.

mod readers;
mod verify;

use std::fmt::Display;
use std::str::FromStr;

pub use readers::{Readers, Reading};
use sealbus_crypto::audit::{AuditKey, AuditSignature};
use sealbus_crypto::{Digest, digest};
use sealbus_model::{Domain, FixedBytes, StreamName, Time, View};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
pub use verify::{Breach, Verifier};

use sealbus_proto::wire::stored::Stored;

const VERSION: u16 = 1;
const NOTHING: Digest = FixedBytes([0; 32]);

/// The kinds of entry that programs here read back.
pub(crate) mod kind {
    pub(crate) const ACCESS: &str = "access";
    pub(crate) const HISTORY: &str = "history";
    pub(crate) const STREAM: &str = "stream";
    pub(crate) const RESTORE: &str = "restore";
    pub(crate) const RECOVERY: &str = "recovery";
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub version: u16,
    /// Counts from 1.
    #[serde(rename = "entry")]
    pub number: u64,
    pub time: Text<Time>,
    #[serde(flatten)]
    pub fact: Fact,
    pub prior: Text<Digest>,
}

/// What happened. It holds no secret and no event content.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Fact {
    pub kind: String,
    /// The node, role or domain that it concerns.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub who: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stream: Option<StreamName>,
    pub text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub view: Option<View>,
    /// How far back history reaches, or when a restored backup was made.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<Text<Time>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub share_per_event: Option<bool>,
    /// The fingerprint of the key that signs heads from here on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<Text<Digest>>,
    /// The earlier key's word for that one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub handover: Option<Text<AuditSignature>>,
}

/// The authority's word that its log had these entries.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Head {
    pub version: u16,
    pub domain: Domain,
    pub entries: u64,
    /// Of the last.
    pub hash: Text<Digest>,
    pub time: Text<Time>,
    signature: Text<AuditSignature>,
}

impl Stored for Head {
    const KIND: [u8; 4] = *b"head";
}

impl Head {
    /// The lines for `facts`, and the head after them. `retired` is the key until now, if `key` is a new one.
    pub(crate) fn append(
        earlier: Option<&Self>,
        facts: impl Iterator<Item = Fact>,
        domain: &Domain,
        (key, retired): (AuditKey, Option<AuditKey>),
        now: Time,
    ) -> (Vec<String>, Self) {
        let (mut entries, mut hash) = earlier.map_or((0, NOTHING), |head| (head.entries, head.hash.0));
        let introduction = (earlier.is_none() || retired.is_some()).then(|| {
            let fingerprint = key.fingerprint();
            Fact {
                kind: "audit-key".into(),
                text: format!("the log's head is signed from here on by the key {fingerprint:.16}"),
                key: Some(Text(fingerprint)),
                handover: retired.map(|old| Text(old.sign(&handover_statement(hash, fingerprint)))),
                ..Fact::default()
            }
        });
        let write = |fact| {
            entries += 1;
            let entry = Entry { version: VERSION, number: entries, time: Text(now), fact, prior: Text(hash) };
            let line = serde_json::to_string(&entry).expect("our own types always encode");
            hash = digest(&[line.as_bytes()]);
            line
        };
        let lines = introduction.into_iter().chain(facts).map(write).collect();
        let signature = Text(key.sign(&head_statement(domain, entries, hash, now)));
        (
            lines,
            Self { version: VERSION, domain: domain.clone(), entries, hash: Text(hash), time: Text(now), signature },
        )
    }

    fn is_signed_by(&self, key: Digest) -> bool {
        self.signature.0.signs(&head_statement(&self.domain, self.entries, self.hash.0, self.time.0), key)
    }
}

fn head_statement(domain: &Domain, entries: u64, hash: Digest, time: Time) -> String {
    format!("head {domain} {entries} {hash} {time}")
}

fn handover_statement(prior: Digest, key: Digest) -> String {
    format!("handover {prior} {key}")
}

/// A value that is written as people read it.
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
