//! Taking in the recovery copies that nodes bring.

use sealbus_crypto::Secret;
use sealbus_crypto::backup::SealedBackup;
use sealbus_model::NodeId;
use sealbus_proto::wire::snapshot::PolicyHead;
use sealbus_proto::wire::stored::Stored;

use super::merge::merge_recovery_copy;
use super::narrowings::apply_narrowings;
use super::parts::{COPY_LABEL, open_parts};
use super::report::report_loss;
use super::tables::RecoveryCopy;
use crate::audit::tables::Narrowings;
use crate::audit::{ended_grants, open_head};
use crate::policy::tables::Stream;
use crate::state::{Draft, State};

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
    let Ok(whole) = SealedBackup::from_stored(sealed) else {
        return open_parts(state, backup_key, sealed).map(|(copy, key)| (copy, Some(key)));
    };
    Some((RecoveryCopy::from_stored(&backup_key?.open(&whole, COPY_LABEL).ok()?).ok()?, None))
}

/// The narrowings that a copy without a head shows.
fn narrowings_of(copy: &RecoveryCopy) -> Narrowings {
    let partners = copy.partners.values().filter(|partner| partner.ended_at.is_none());
    Narrowings {
        revoked: copy.revoked.clone(),
        revoked_alone: Default::default(),
        narrowed_members: Default::default(),
        ended_grants: ended_grants(copy.grants.keys().map(|id| *id..id + 1), copy.grants_made),
        partners: partners.map(|one| (one.domain.clone(), (one.link, one.excluded.clone()))).collect(),
        erased: Vec::new(),
        banned: copy.banned.clone(),
        allowances: copy.allowances.clone(),
        successions: copy.successions.clone(),
        root: copy.root,
        highest_counter: copy.streams.iter().map(Stream::highest_counter).fold(copy.grants_made, u64::max),
    }
}
