//! What flows down a hierarchy: modules, bans, the approval key, changes of root, and limits.

use sealbus_crypto::certificate::fingerprint;
use sealbus_crypto::module::{ModuleId, SignedPackage};
use sealbus_proto::wire;
use sealbus_proto::wire::partner::Inheritance;
use sealbus_proto::wire::snapshot::Roots;

use super::tables::{Inherited, OWNER, Partner};
use crate::audit::tables::AlarmCause;
use crate::identity::MAX_OVERLAP;
use crate::policy::tables::MAX_MODULES;
use crate::policy::{follow_approver, set_ban, store_module};
use crate::state::{Change, Draft, State};

/// The most modules in one federation update. The rest follow as the child confirms those.
const MODULES_AT_ONCE: usize = 4;

/// What this authority hands down to a child.
pub(super) fn inheritance_for(state: &State, child: &Partner) -> Inheritance {
    let is_lacking = |hash| child.last_update.as_ref().is_some_and(|update| !update.modules_held.contains(&hash));
    let usable = state
        .modules()
        .filter(|(hash, _)| state.is_approved(hash) && !state.settings.banned.contains(&ModuleId::Added(*hash)));
    let lacking = usable.filter(|(hash, _)| is_lacking(*hash)).take(MODULES_AT_ONCE);
    Inheritance {
        modules: lacking.map(|(hash, module)| (hash, module.summary.clone(), module.signed_package.clone())).collect(),
        banned: state.settings.banned.clone(),
        successions: state.settings.successions.clone(),
        root_algorithm: state.settings.root.certificate.algorithm,
        limits: child.limits.within(&state.limits()),
    }
}

/// Takes over what the parent has handed down.
pub(super) fn inherit(draft: &mut Draft<'_>, inheritance: &Inheritance, parents_roots: &Roots) {
    let Inheritance { modules, banned, successions, root_algorithm, limits } = inheritance;

    let root = parents_roots.certificates.first().map(|der| fingerprint(der));
    let earlier = draft.state.settings.edit_inherited(OWNER).take();
    let has_new_root = earlier.as_ref().is_some_and(|earlier| earlier.root != root);

    // A ban that this authority made itself outlasts the parent's.
    let (earlier_bans, mut parent_only) =
        earlier.map(|earlier| (earlier.banned, earlier.parent_only_bans)).unwrap_or_default();
    let lifted: Vec<ModuleId> = parent_only.extract_if(.., |module| !banned.contains(module)).collect();
    lifted.iter().for_each(|module| _ = set_ban(&mut draft.state, module, false));
    let fresh: Vec<ModuleId> =
        banned.difference(&earlier_bans).filter(|module| set_ban(&mut draft.state, module, true)).cloned().collect();
    parent_only.extend(fresh.iter().cloned());
    *draft.state.settings.edit_inherited(OWNER) =
        Some(Inherited { root, banned: banned.clone(), parent_only_bans: parent_only, limits: limits.clone() });

    let approver = draft.state.settings.approver.follow(successions);
    if approver != draft.state.settings.approver {
        follow_approver(draft, approver, successions);
    }
    // Each authority has a root key of its own, so that it can go on certifying while its parent is away.
    if has_new_root || draft.state.settings.root.certificate.algorithm != *root_algorithm {
        let overlap = parents_roots.overlap_until.map(|until| until.since(draft.now)).unwrap_or_default();
        draft.rotate_root(Some(*root_algorithm), overlap.min(MAX_OVERLAP));
    }
    for (hash, summary, signed_package) in modules {
        let signed_package = wire::decode::<SignedPackage>(signed_package)
            .ok()
            .filter(|signed_package| signed_package.package.hash() == *hash);
        let has_room = draft.state.modules.len() < MAX_MODULES || draft.state.modules.contains_key(hash);
        if let Some(signed_package) =
            signed_package.filter(|signed_package| has_room && signed_package.approval.approves(hash, approver))
        {
            store_module(draft, &signed_package, summary);
        }
    }
    for (module, is_banned) in
        lifted.into_iter().map(|module| (module, false)).chain(fresh.into_iter().map(|module| (module, true)))
    {
        follow_ban(draft, module, is_banned);
    }
}

/// Rotates the streams that use a module which the parent has banned or allowed again.
///
/// The parent cannot know what is in use here, and nothing may choose another module in the operator's place. A stream
/// that uses a banned module therefore stops, and an alarm says why.
fn follow_ban(draft: &mut Draft<'_>, module: ModuleId, is_banned: bool) {
    let name = match &module {
        ModuleId::BuiltIn(name) => name.clone(),
        ModuleId::Added(hash) => {
            draft.state.module(hash).map_or_else(|| hash.to_string(), |added| added.summary.name.clone())
        }
    };
    let streams: Vec<_> = draft.state.streams_using(&module).map(|stream| (stream.id, stream.name.clone())).collect();
    let admin = draft.state.admin().map(|node| node.id);
    for (id, stream) in streams {
        draft.streams_to_rotate.insert(id);
        admin.into_iter().filter(|_| is_banned).for_each(|admin| {
            draft.raise(admin, AlarmCause::BannedAbove { module: name.clone(), stream: stream.clone() })
        });
    }
    draft.changes.push(Change::ModuleBanSet { name, module, is_banned });
}
