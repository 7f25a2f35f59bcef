//! The root certificates that a node trusts.

use bytes::Bytes;
use sealbus_model::Time;
use serde::{Deserialize, Serialize};

/// A domain's root certificates. There are several while an old root overlaps the new.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Roots {
    /// The certificates, the present one first.
    pub certificates: Vec<Bytes>,
    /// When the overlap ends, if there is one. From then on only the first counts, whether or not the authority can be
    /// reached.
    pub overlap_until: Option<Time>,
}

impl Roots {
    pub fn trusted(&self, now: Time) -> &[Bytes] {
        if self.is_overlapping(now) { &self.certificates } else { self.certificates.get(..1).unwrap_or_default() }
    }

    pub(super) fn is_overlapping(&self, now: Time) -> bool {
        self.overlap_until.is_some_and(|until| now < until)
    }
}
