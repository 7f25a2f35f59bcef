//! Making and opening recovery copies.

use std::collections::BTreeMap;

use sealbus_crypto::Digest;
use sealbus_crypto::backup::{BackupKey, SealedBackup};
use sealbus_crypto::certificate::{Algorithm, fingerprint};
use sealbus_model::Time;
use sealbus_proto::wire::stored::Stored;

use super::tables::RecoveryCopy;
use crate::identity::tables::Node;
use crate::state::State;

const RECOVERY_COPY_LABEL: &str = "sealbus/v1/keepsake";

/// A sealed recovery copy of the state, with its size. `None` until the domain has a backup key.
pub(crate) fn seal_recovery_copy(state: &State, now: Time) -> Option<(SealedBackup, usize)> {
    let (lock, settings) = (state.backup_sealing_key()?, &state.settings);
    let ended = state.all_partners().filter(|partner| partner.ended_at.is_some()).map(|partner| partner.link);
    let dialled = state.partners().filter(|partner| partner.is_uplink).map(|one| (one.link, one.name.clone()));
    let restore = state.backups.restore.as_ref();
    let ended = ended.chain(restore.into_iter().flat_map(|restore| restore.revoked.iter().copied()));
    let invited = state.nodes().filter(|node| node.revoked_at.is_none() && !node.has_joined());
    let is_revoked_since = |node: &&Node| restore.is_some_and(|restore| node.revoked_at >= Some(restore.at));
    let recovery_copy = RecoveryCopy {
        revision: state.revision(),
        made_at: now,
        incarnation: state.backups.incarnation(),
        earlier_incarnations: restore.map(|restore| restore.incarnations.clone()).unwrap_or_default(),
        streams: state.streams().cloned().collect(),
        runs: BTreeMap::clone(&state.runs),
        partners: BTreeMap::clone(&state.partners),
        last_contact: BTreeMap::clone(&state.last_contact),
        foreign_members: BTreeMap::clone(&state.foreign_members),
        grants: state.grants(now).map(|grant| (grant.id, grant.clone())).collect(),
        grants_made: settings.grants_made,
        revoked: state.nodes().filter(|node| node.revoked_at.is_some()).map(|node| node.id).chain(ended).collect(),
        revoked_names: state.nodes().filter(is_revoked_since).map(|node| node.name.clone()).collect(),
        joined: state.linked_nodes().map(|node| (node.id, node.name.clone())).chain(dialled).collect(),
        invited: invited.map(|node| (node.id, node.name.clone())).collect(),
        root: root_summary(state),
        approver: settings.approver,
        successions: settings.successions.clone(),
        banned: settings.banned.clone(),
        links: settings.links.clone(),
        allowances: settings.allowances.clone(),
    };
    let stored = recovery_copy.to_stored();
    Some((lock.seal(stored.to_vec(), RECOVERY_COPY_LABEL), stored.len()))
}

/// Decrypts a recovery copy. `None` if it is for another key, or does not decode.
pub(super) fn open_recovery_copy(sealed: &SealedBackup, key: &BackupKey) -> Option<RecoveryCopy> {
    RecoveryCopy::from_stored(&key.open(sealed, RECOVERY_COPY_LABEL).ok()?).ok()
}

/// The root's algorithm and fingerprint.
pub(super) fn root_summary(state: &State) -> (Algorithm, Digest) {
    let certificate = &state.settings.root.certificate;
    (certificate.algorithm, fingerprint(&certificate.der))
}
