//! The entries of the audit log, and how they are chained and signed.

use sealbus_crypto::audit::{AuditKey, AuditSignature};
use sealbus_crypto::{Digest, digest};
use sealbus_model::{Domain, FixedBytes, NodeId, StreamName, Time, View};
use serde::{Deserialize, Serialize};

use super::tables::{Head, Text};

pub(super) const VERSION: u16 = 1;
/// What the first entry has in place of the hash of an earlier one.
pub(super) const ZERO_HASH: Digest = FixedBytes([0; 32]);

/// The kinds of entry that programs here read back.
pub(super) mod kind {
    pub(crate) const ACCESS: &str = "access";
    pub(crate) const HISTORY: &str = "history";
    pub(crate) const STREAM: &str = "stream";
    pub(crate) const RESTORE: &str = "restore";
    pub(crate) const RECOVERY: &str = "recovery";
}

/// One line of the audit log.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AuditEntry {
    pub version: u16,
    /// The entry's place in the log, counted from 1.
    #[serde(rename = "entry")]
    pub number: u64,
    pub time: Text<Time>,
    #[serde(flatten)]
    pub fact: Fact,
    /// The hash of the line before.
    pub prior: Text<Digest>,
}

/// What an entry says happened. It holds no secret and no event content.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Fact {
    pub kind: String,
    /// Who made it: the member whose command or whose node it came from, or the domain if its authority acted by
    /// itself. `None` in an entry of an earlier release.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub by: Option<String>,
    /// The node from which the command came.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub by_node: Option<Text<NodeId>>,
    /// The node, role or domain that it concerns.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub who: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stream: Option<StreamName>,
    pub text: String,
    /// The view that was granted, read or keyed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub view: Option<View>,
    /// How far back history reaches, or when a restored backup was made.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<Text<Time>>,
    /// For a stream in broker mode, whether its publishers choose what each event shows to other domains.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub share_per_event: Option<bool>,
    /// The fingerprint of the key that signs heads from here on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<Text<Digest>>,
    /// The earlier key's signature over `key`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub handover: Option<Text<AuditSignature>>,
}

impl Head {
    /// The lines for `facts`, and the head after them. `retired` is the key until now, if `key` is a new one.
    pub(super) fn append(
        earlier: Option<&Self>,
        facts: impl Iterator<Item = Fact>,
        domain: &Domain,
        (key, retired): (AuditKey, Option<AuditKey>),
        now: Time,
    ) -> (Vec<String>, Self) {
        let (mut entries, mut hash) = earlier.map_or((0, ZERO_HASH), |head| (head.entries, head.hash.0));
        let introduction = (earlier.is_none() || retired.is_some()).then(|| {
            let fingerprint = key.fingerprint();
            Fact {
                kind: "audit-key".into(),
                by: Some(domain.to_string()),
                text: format!("the log's head is signed from here on by the key {fingerprint:.16}"),
                key: Some(Text(fingerprint)),
                handover: retired.map(|old| Text(old.sign(&handover_statement(hash, fingerprint)))),
                ..Fact::default()
            }
        });
        let write = |fact| {
            entries += 1;
            let entry = AuditEntry { version: VERSION, number: entries, time: Text(now), fact, prior: Text(hash) };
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

    pub(super) fn is_signed_by(&self, key: Digest) -> bool {
        self.signature.0.signs(&head_statement(&self.domain, self.entries, self.hash.0, self.time.0), key)
    }
}

fn head_statement(domain: &Domain, entries: u64, hash: Digest, time: Time) -> String {
    format!("head {domain} {entries} {hash} {time}")
}

pub(super) fn handover_statement(prior: Digest, key: Digest) -> String {
    format!("handover {prior} {key}")
}
