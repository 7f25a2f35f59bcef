//! Making recovery copies, and taking in those that nodes bring.

use std::collections::BTreeMap;

use bytes::Bytes;
use sealbus_crypto::backup::SealedBackup;
use sealbus_crypto::exchange::Envelope;
use sealbus_crypto::{PublicKeys, Secret};
use sealbus_model::{NodeId, NodeName, Time};
use sealbus_proto::wire;
use sealbus_proto::wire::snapshot::PolicyHead;
use sealbus_proto::wire::stored::Stored;
use serde::{Deserialize, Serialize};

use super::heads::recovery_keys;
use super::merge::merge_recovery_copy;
use super::narrowings::apply_narrowings;
use super::report::report_loss;
use super::tables::RecoveryCopy;
use crate::audit::tables::Narrowings;
use crate::audit::{ended_grants, open_head, root_summary};
use crate::identity::tables::Node;
use crate::policy::tables::Stream;
use crate::state::{Draft, State};

const COPY_LABEL: &str = "sealbus/v1/keepsake";
const KEY_LABEL: &str = "sealbus/v1/recovery-key";
/// The most publishers whose keys a copy holds. Each takes 2 KB.
const MAX_PUBLISHERS: usize = 2048;

/// A recovery copy as a node holds it.
#[derive(Serialize, Deserialize)]
struct SealedCopy {
    /// The copy, encrypted under the root's recovery key.
    content: Bytes,
    /// That key, sealed as backups are, for a backup from before this root. `None` if there is no backup key.
    key: Option<SealedBackup>,
}

impl Stored for SealedCopy {
    const KIND: [u8; 4] = *b"copy";
}

/// An encrypted recovery copy of the state.
pub(crate) fn seal_recovery_copy(state: &State, now: Time) -> Bytes {
    let settings = &state.settings;
    let ended = state.all_partners().filter(|partner| partner.ended_at.is_some()).map(|partner| partner.link);
    let dialled = state.partners().filter(|partner| partner.is_uplink).map(|one| (one.link, one.name.clone()));
    let invited = state.nodes().filter(|node| node.revoked_at.is_none() && !node.has_joined());
    let recovery_copy = RecoveryCopy {
        revision: state.revision(),
        made_at: now,
        head: state.head().clone(),
        publishers: latest_publishers(state),
        streams: state.streams().cloned().collect(),
        removed_streams: settings.removed_streams.clone(),
        runs: BTreeMap::clone(&state.runs),
        partners: BTreeMap::clone(&state.partners),
        last_contact: BTreeMap::clone(&state.last_contact),
        foreign_members: BTreeMap::clone(&state.foreign_members),
        grants: state.grants(now).map(|grant| (grant.id, grant.clone())).collect(),
        grants_made: settings.grants_made,
        revoked: state.nodes().filter(|node| node.revoked_at.is_some()).map(|node| node.id).chain(ended).collect(),
        joined: state.linked_nodes().map(|node| (node.id, node.name.clone())).chain(dialled).collect(),
        invited: invited.map(|node| (node.id, node.name.clone())).collect(),
        root: root_summary(state),
        successions: settings.successions.clone(),
        banned: settings.banned.clone(),
        links: settings.links.clone(),
        allowances: settings.allowances.clone(),
    };
    let key = settings.root.recovery_key();
    let sealed = SealedCopy {
        content: Envelope::new(&key).seal(recovery_copy.to_stored().to_vec(), COPY_LABEL.as_bytes()),
        key: state.backup_sealing_key().map(|lock| lock.seal(wire::encode(&key), KEY_LABEL)),
    };
    sealed.to_stored().to_vec().into()
}

/// Takes in a copy that `node` has brought. During a recovery, one that is later than the policy in hand replaces that.
pub(crate) fn take_recovery_copy(draft: &mut Draft<'_>, node: NodeId, sealed: &[u8]) -> Option<()> {
    let policy_of = draft.state.backups.recovery()?.policy_of;
    let Some((recovery_copy, key)) = open(&draft.state, sealed) else {
        let lack = "a node has a recovery copy that cannot be opened. It is damaged, or both the root and the backup \
                    key have changed; in that case restore a later backup";
        report_loss(draft, lack.into());
        return None;
    };
    let rank = PolicyHead::rank_of(&recovery_copy.head);
    let content = recovery_copy.head.as_ref().zip(key).and_then(|(head, key)| open_head(head, &key));
    let is_own = content.as_ref().is_some_and(|content| draft.state.has_in_history(rank, content.nonce));
    let is_later = Some((rank.epoch, recovery_copy.revision)) > policy_of;
    match content {
        _ if is_own || !is_later => return None,
        Some(content) => apply_narrowings(draft, node, Some(rank), &content.narrowings),
        None => apply_narrowings(draft, node, None, &narrowings_of(&recovery_copy)),
    }
    merge_recovery_copy(draft, &recovery_copy);
    Some(())
}

/// Decrypts a copy, and returns it with the recovery key that opened it. One of version 1 or 2 was sealed as backups
/// are, and has no such key.
fn open(state: &State, sealed: &[u8]) -> Option<(RecoveryCopy, Option<Secret>)> {
    let backup_key = state.backups.restore.as_ref()?.key.as_ref();
    let Ok(SealedCopy { content, key }) = SealedCopy::from_stored(sealed) else {
        let stored = backup_key?.open(&SealedBackup::from_stored(sealed).ok()?, COPY_LABEL).ok()?;
        return Some((RecoveryCopy::from_stored(&stored).ok()?, None));
    };
    let given = || wire::decode(&backup_key?.open(key.as_ref()?, KEY_LABEL).ok()?).ok();
    recovery_keys(state).chain(given()).find_map(|key| {
        let stored = Envelope::new(&key).open(&content, COPY_LABEL.as_bytes()).ok()?;
        Some((RecoveryCopy::from_stored(&stored).ok()?, Some(key)))
    })
}

/// The narrowings that a copy without a head shows.
fn narrowings_of(copy: &RecoveryCopy) -> Narrowings {
    let partners = copy.partners.values().filter(|partner| partner.ended_at.is_none());
    Narrowings {
        revoked: copy.revoked.clone(),
        ended_grants: ended_grants(copy.grants.keys().map(|id| *id..id + 1), copy.grants_made),
        partners: partners.map(|one| (one.domain.clone(), (one.link, one.excluded.clone()))).collect(),
        banned: copy.banned.clone(),
        allowances: copy.allowances.clone(),
        successions: copy.successions.clone(),
        root: copy.root,
        highest_counter: copy.streams.iter().map(Stream::highest_counter).fold(copy.grants_made, u64::max),
    }
}

fn latest_publishers(state: &State) -> BTreeMap<NodeId, (NodeName, PublicKeys)> {
    let mut all = Vec::new();
    for stream in state.streams() {
        all.extend(
            stream.publishers.iter().map(|(id, publisher)| (stream.policy.saturating_sub(publisher.since), *id)),
        );
    }
    all.sort_unstable();
    let mut latest = BTreeMap::new();
    // Every backup has the first keys of `admin`.
    let may_be_unknown = |node: &&Node| !node.is_admin() || node.key_history.replaced_at.is_some();
    for node in all.into_iter().filter_map(|(_, id)| state.node(id)).filter(may_be_unknown) {
        if let Some(keys) = node.keys().filter(|_| latest.len() < MAX_PUBLISHERS) {
            latest.entry(node.id).or_insert_with(|| (node.name.clone(), keys.signing.clone()));
        }
    }
    latest
}
