//! Repeating the revocations that a recovery copy shows.

use std::collections::BTreeSet;
use std::time::Duration;

use sealbus_crypto::certificate::Algorithm;
use sealbus_crypto::module::ModuleId;

use super::forks::report_lost_grants;
use super::report::report_loss;
use super::tables::RecoveryCopy;
use crate::federation::{end_partnership, exclude_member};
use crate::identity::tables::Node;
use crate::modes::deny_all_but;
use crate::policy::{follow_approver, revoke_grants, set_ban};
use crate::state::{Change, Draft};

/// Ends the partnerships, nodes, grants and allowances that the copy shows to have ended, and repeats its exclusions,
/// its bans and its changes of approval key and root.
pub(super) fn apply_revocations(draft: &mut Draft<'_>, recovery_copy: &RecoveryCopy) {
    draft.changes.push(Change::Recovered { through: Some(recovery_copy.made_at) });
    let Some(restore) = draft.state.backups.restore_mut() else { return };
    restore.incarnations.see_in_recovery_copy(
        recovery_copy.incarnation,
        recovery_copy.revision,
        recovery_copy.made_at,
        &recovery_copy.earlier_incarnations,
    );
    restore.revoked.extend(&recovery_copy.revoked);
    // The record of an ended link is gone if the same domain was joined again.
    let source = restore.source;
    let dialled = if recovery_copy.incarnation >= source { restore.uplinks.clone() } else { BTreeSet::new() };
    let has_ended = |link| {
        recovery_copy.revoked.contains(link) || (dialled.contains(link) && !recovery_copy.joined.contains_key(link))
    };
    let ended: Vec<_> = draft.state.partners().filter(|partner| has_ended(&partner.link)).cloned().collect();
    ended.iter().for_each(|partner| _ = end_partnership(draft, partner));
    let is_revoked = |node: &&Node| node.revoked_at.is_none() && recovery_copy.revoked.contains(&node.id);
    for name in draft.state.nodes().filter(is_revoked).map(|node| node.name.clone()).collect::<Vec<_>>() {
        let _ = draft.revoke_node(&name);
    }
    for (name, streams) in recovery_copy.partners.values().flat_map(|partner| &partner.excluded) {
        streams.iter().for_each(|stream| _ = exclude_member(draft, name, stream.clone()));
    }
    let lacked = revoke_grants(draft, |grant| {
        grant.id <= recovery_copy.grants_made && !recovery_copy.grants.contains_key(&grant.id)
    });
    if recovery_copy.incarnation != source {
        report_lost_grants(draft, &lacked);
    }
    for module in recovery_copy.banned.iter().filter(|module| set_ban(&mut draft.state, module, true)) {
        let name = if let ModuleId::BuiltIn(name) = module { name.clone() } else { "that was added".into() };
        draft.changes.push(Change::ModuleBanSet { name, module: module.clone(), is_banned: true });
    }
    let has_denied = deny_all_but(draft, &recovery_copy.allowances);
    if recovery_copy.successions.len() > draft.state.settings.successions.len() {
        follow_approver(draft, recovery_copy.approver, &recovery_copy.successions);
    }
    if has_denied {
        report_loss(
            draft,
            "measurements that a recovery copy lacked were denied. `sealbus audit log` names them; allow any again that \
             is still wanted"
                .into(),
        );
    }
    if recovery_copy.incarnation >= source || recovery_copy.made_at >= draft.state.settings.root.certificate.issued_at {
        replace_root_if_retired(draft, recovery_copy);
    }
}

/// Replaces the root if the copy shows that it had been replaced. The key of the later root is lost, so a new one is
/// made, which is never weaker than either.
fn replace_root_if_retired(draft: &mut Draft<'_>, recovery_copy: &RecoveryCopy) {
    let (algorithm, root) = recovery_copy.root;
    if draft.state.backups.restore_mut().is_some_and(|restore| std::mem::replace(&mut restore.known_root, root) != root)
    {
        draft.rotate_root(Some(algorithm).filter(|algorithm| *algorithm != Algorithm::Ed25519), Duration::ZERO);
    }
}
