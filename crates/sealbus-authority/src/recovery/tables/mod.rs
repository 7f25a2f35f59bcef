//! The record that `recovery/` owns: what the authority remembers of backups, and of history that it lost.

mod recovery_copy;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use sealbus_crypto::backup::{BackupKey, BackupSealingKey};
use sealbus_crypto::{Digest, Secret};
use sealbus_model::{NodeId, Principal, StreamName, Time};
use sealbus_proto::wire::snapshot::HeadRank;
use sealbus_proto::wire::stored::Stored;
use serde::{Deserialize, Serialize};

use crate::modes::tables::Allowance;
use crate::state::Singleton;

pub(crate) use recovery_copy::RecoveryCopy;

/// The token that lets `recovery/`, and no other folder, write its record.
#[derive(Debug, Clone, Copy)]
pub(crate) struct RecoveryOwner(());

pub(super) const OWNER: RecoveryOwner = RecoveryOwner(());

/// The domain's one record of backups.
pub(crate) type BackupsRecord = Singleton<Backups, RecoveryOwner>;

impl BackupsRecord {
    /// Records that a holder has lost its grants on a stream, or on all, so that no recovery copy gives it others.
    pub(crate) fn note_revoked(&mut self, who: &Principal, stream: Option<&StreamName>) {
        self.recovery_mut().into_iter().for_each(|recovery| recovery.revoked.push((who.clone(), stream.cloned())));
    }

    /// The recovery that is under way, if any.
    pub(super) fn recovery_mut(&mut self) -> Option<&mut Recovery> {
        self.is_recovering().then(|| self.edit(OWNER).restore.as_mut()?.recovery.as_mut())?
    }
}

/// What the authority remembers of its backups and recoveries.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Backups {
    /// The key to which backups are sealed. `None` until one is set.
    pub(crate) lock: Option<BackupSealingKey>,
    pub(crate) first_at: Option<Time>,
    pub(crate) last_at: Option<Time>,
    /// The restore or rollback that has yet to be confirmed.
    pub(super) restore: Option<Restore>,
    /// The epoch that the last confirmation began. `None` if there has been none.
    #[serde(default)]
    pub(super) confirmed_at: Option<Time>,
    #[serde(default)]
    pub(crate) lost: LostHistory,
}

impl Stored for Backups {
    const KIND: [u8; 4] = *b"bkps";
    const VERSION: u16 = 2;
}

impl Backups {
    /// The epoch of the heads that the authority makes.
    pub(crate) fn epoch(&self) -> Time {
        self.confirmed_at.unwrap_or(HeadRank::default().epoch)
    }

    /// When the authority last found that it had lost history, or confirmed that.
    pub(crate) fn history_lost_at(&self) -> Time {
        self.restore.as_ref().map_or(self.epoch(), |restore| restore.at)
    }

    /// Whether the authority has the private backup key, which it keeps from a restore until the confirmation.
    pub(crate) fn holds_key(&self) -> bool {
        self.restore.as_ref().is_some_and(|restore| restore.key.is_some())
    }

    pub(crate) fn is_recovering(&self) -> bool {
        self.recovery().is_some()
    }

    pub(super) fn recovery(&self) -> Option<&Recovery> {
        self.restore.as_ref()?.recovery.as_ref()
    }
}

/// A restore from a backup, or a rollback that was noticed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Restore {
    pub(super) at: Time,
    /// The backup key, which opens recovery copies that were made under a later root. `None` after a rollback.
    pub(super) key: Option<BackupKey>,
    /// `None` only in a record of version 1, whose recovery had ended.
    #[serde(rename = "waiting")]
    pub(super) recovery: Option<Recovery>,
}

/// What nodes have brought during a recovery.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Recovery {
    /// The nodes that have shown their heads.
    pub(super) heard_from: BTreeSet<NodeId>,
    /// The epoch and the revision of the policy in hand: at first the authority's own, and then the last merged copy's.
    pub(super) policy_of: Option<(Time, u64)>,
    /// When the last merged copy was made.
    pub(super) copy_made_at: Option<Time>,
    /// The holders whose grants the operator has revoked meanwhile, on one stream or on all.
    pub(super) revoked: Vec<(Principal, Option<StreamName>)>,
    /// What narrowed members still had, by the latest head of each epoch that has been shown.
    pub(super) narrowed_members: BTreeMap<Time, BTreeMap<NodeId, BTreeSet<u64>>>,
    /// The names of the nodes that joined, or were invited, in the history that was lost.
    pub(super) unknown_nodes: BTreeSet<String>,
    /// The publishers that joined in the history that was lost.
    pub(super) lost_publishers: BTreeSet<NodeId>,
    /// The allowances that the authority has had. A copy does not bring these back, since they may have been denied.
    pub(super) known_allowances: Vec<Allowance>,
}

/// What the authority has learnt of history that it lost. It outlasts the recovery, since nodes may come late.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct LostHistory {
    /// For each epoch, the highest number of a lost head that has been shown.
    pub(super) heads: BTreeMap<Time, u64>,
    /// The nodes that were revoked in it, and that this authority has no record of.
    pub(crate) revoked: BTreeSet<NodeId>,
    /// The same, of members that stayed.
    #[serde(default)]
    pub(crate) revoked_alone: BTreeSet<NodeId>,
    pub(crate) ended_grants: Vec<Range<u64>>,
    /// The grant numbers that confirmations have skipped.
    pub(crate) skipped_grants: Vec<Range<u64>>,
    pub(super) highest_counter: u64,
    /// The recovery keys of the last confirmations. Until the time with each, it checks late heads even if its root has been
    /// replaced.
    pub(super) late_keys: Vec<(Secret, Time)>,
    /// Like `heads`, for those that only such a key has opened.
    pub(super) late_heads: BTreeMap<Time, u64>,
    /// The partners' links and the allowances at the last confirmation. No lost head can know of later ones.
    pub(super) confirmed_links: BTreeSet<NodeId>,
    pub(super) confirmed_allowances: Vec<Allowance>,
    /// If the last recovery has replaced the root: the old root's recovery key, and the new root's fingerprint.
    pub(super) replaced_root: Option<(Secret, Digest)>,
}

impl LostHistory {
    /// How many keys, and how many epochs, are kept for late heads.
    const MAX_LATE: usize = 8;
    /// How long after a confirmation a root that has been replaced can still bring back narrowings.
    const LATE_KEY_LIFETIME: Duration = Duration::from_secs(30 * 86_400);

    pub(super) fn add_late_key(&mut self, key: Secret, now: Time) {
        self.late_keys.retain(|(other, _)| *other != key);
        self.late_keys.insert(0, (key, now + Self::LATE_KEY_LIFETIME));
        self.late_keys.truncate(Self::MAX_LATE);
    }

    pub(super) fn late_keys_at(&self, now: Time) -> impl Iterator<Item = Secret> {
        self.late_keys.iter().filter(move |(_, until)| now < *until).map(|(key, _)| key.clone())
    }

    /// Records a head that a late key has opened, and returns whether it is the latest of its epoch.
    pub(super) fn note_late_head(&mut self, rank: HeadRank) -> bool {
        let is_latest = self.heads.get(&rank.epoch).max(self.late_heads.get(&rank.epoch)) < Some(&rank.number);
        is_latest.then(|| self.late_heads.insert(rank.epoch, rank.number));
        (self.late_heads.len() > Self::MAX_LATE).then(|| self.late_heads.pop_first());
        is_latest
    }
}
