//! The record of a restore.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use sealbus_crypto::Digest;
use sealbus_crypto::backup::BackupKey;
use sealbus_model::{Grant, NodeId, Principal, StreamName, Time};
use sealbus_proto::wire::routing::Link;
use serde::{Deserialize, Serialize};

use super::incarnations::Incarnations;
use super::recovery_copy::RecoveryCopy;
use crate::modes::tables::Allowance;

/// One restore from a backup, and what has been learnt since of the time that it lost.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Restore {
    /// When it was made, which names the incarnation that it began.
    pub(in crate::recovery) at: Time,
    /// The backup key, which opens recovery copies. `None` once it has been dropped.
    pub(in crate::recovery) key: Option<BackupKey>,
    /// The incarnation in which the backup was made.
    pub(in crate::recovery) source: Time,
    #[serde(rename = "lives")]
    pub(in crate::recovery) incarnations: Incarnations,
    /// All the nodes that recovery copies have revoked. Another backup may know a node that this one does not.
    pub(in crate::recovery) revoked: BTreeSet<NodeId>,
    /// The fingerprint of the latest root that is known of the lost authority.
    pub(in crate::recovery) known_root: Digest,
    /// The links that the backup dialled.
    pub(in crate::recovery) uplinks: BTreeSet<NodeId>,
    /// `None` once the wait for recovery copies has ended.
    pub(in crate::recovery) waiting: Option<RecoveryWait>,
}

impl Restore {
    /// Whether the copy is from another incarnation, and later than all that is known of that one.
    pub(in crate::recovery) fn is_newer(&self, recovery_copy: &RecoveryCopy) -> bool {
        recovery_copy.incarnation != self.at
            && self.incarnations.is_newer(recovery_copy.incarnation, recovery_copy.revision)
    }
}

/// The wait after a restore, in which nodes bring their recovery copies.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct RecoveryWait {
    pub(in crate::recovery) lasts: Duration,
    /// When the wait ends. `None` until a server starts.
    pub(in crate::recovery) until: Option<Time>,
    /// The newest copy of each incarnation.
    #[serde(rename = "brought")]
    pub(in crate::recovery) copies: BTreeMap<Time, RecoveryCopy>,
    pub(in crate::recovery) baseline: RestoreBaseline,
}

/// What the backup had, so that a recovery copy undoes nothing that the operator has done since the restore.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct RestoreBaseline {
    pub(in crate::recovery) grants_made: u64,
    pub(in crate::recovery) allowances: Vec<Allowance>,
    pub(in crate::recovery) links: Vec<Link>,
    /// The holders whose grants have been revoked since, each on one stream or on all.
    pub(in crate::recovery) withdrawn: BTreeSet<(Principal, Option<StreamName>)>,
}

impl RestoreBaseline {
    pub(in crate::recovery) fn new(grants_made: u64, allowances: Vec<Allowance>, links: Vec<Link>) -> Self {
        Self { grants_made, allowances, links, withdrawn: BTreeSet::new() }
    }

    /// Whether the operator has revoked this grant's holder on its stream since the restore.
    pub(in crate::recovery) fn withdraws(&self, grant: &Grant) -> bool {
        [None, Some(grant.stream.clone())]
            .into_iter()
            .any(|stream| self.withdrawn.contains(&(grant.who.clone(), stream)))
    }
}
