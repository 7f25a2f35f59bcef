//! Taking in the heads that nodes show.

use sealbus_crypto::Secret;
use sealbus_model::NodeId;
use sealbus_proto::wire::snapshot::PolicyHead;

use super::narrowings::apply_narrowings;
use super::restore::begin_recovery;
use crate::audit::tables::{AlarmCause, HeadContent};
use crate::audit::{open_head, root_summary};
use crate::state::{Change, Draft, State};

/// Whether [`take_head`] could change anything. It is false for nearly every connection, which then costs no commit.
pub(crate) fn is_news(state: &State, head: &Option<PolicyHead>) -> bool {
    state.is_recovering() || head.as_ref().is_some_and(|head| open_if_lost(state, head).is_some())
}

/// Takes in the head that `node` holds. One that is genuine, and that the history lacks, begins a recovery unless a
/// confirmation outranks it. Its narrowings apply either way.
pub(crate) fn take_head(draft: &mut Draft<'_>, node: NodeId, head: &Option<PolicyHead>) {
    if let Some((rank, content)) = head.as_ref().and_then(|head| Some((head.rank, open_if_lost(&draft.state, head)?))) {
        if rank.epoch >= draft.state.backups.epoch() && !draft.state.is_recovering() {
            let revision = draft.state.revision();
            draft.changes.push(Change::RollbackFound);
            draft.raise_at_authority(AlarmCause::RolledBack);
            begin_recovery(draft, revision, None);
        }
        apply_narrowings(draft, node, Some(rank), &content.narrowings);
    }
    draft.state.backups.recovery_mut().into_iter().for_each(|recovery| _ = recovery.heard_from.insert(node));
}

/// The keys under which a head or a copy counts as genuine.
pub(super) fn recovery_keys(state: &State) -> impl Iterator<Item = Secret> {
    let replaced = state.backups.lost.replaced_root.as_ref().filter(|(_, new)| *new == root_summary(state).1);
    [state.settings.root.recovery_key()].into_iter().chain(replaced.map(|(key, _)| key.clone()))
}

/// The content of a head that is genuine, and that the history lacks.
fn open_if_lost(state: &State, head: &PolicyHead) -> Option<HeadContent> {
    let content = recovery_keys(state).find_map(|key| open_head(head, &key))?;
    (!state.has_in_history(head.rank, content.nonce)).then_some(content)
}
