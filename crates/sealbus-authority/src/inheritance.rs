//! What flows down a hierarchy: modules, bans, the approval key, changes of root, and limits.

use std::sync::Arc;

use sealbus_crypto::certificate::fingerprint;
use sealbus_crypto::module::{ModuleId, Parcel};
use sealbus_model::RoleName;

use super::alarms::Trouble;
use super::change::Change;
use super::draft::Draft;
use super::modules::MAX_MODULES;
use super::partners::Partner;
use super::records::{Inherited, Node};
use super::refused::PolicyError;
use super::state::State;
use sealbus_proto::wire;
use sealbus_proto::wire::partner::{Inheritance, Limits};
use sealbus_proto::wire::snapshot::Roots;

/// Modules in one bulletin. The rest follow as the child confirms those.
const MODULES_AT_ONCE: usize = 4;

impl State {
    /// Those that this authority's parent has set. They stay after the parent has cut it off.
    pub fn limits(&self) -> Limits {
        self.settings.inherited.as_ref().map(|inherited| inherited.limits.clone()).unwrap_or_default()
    }

    pub(super) fn inheritance(&self, child: &Partner) -> Inheritance {
        let is_lacking = |hash| child.heard.as_ref().is_some_and(|heard| !heard.modules_held.contains(&hash));
        let usable = self
            .modules()
            .filter(|(hash, _)| self.is_approved(hash) && !self.settings.banned.contains(&ModuleId::Added(*hash)));
        let lacking = usable.filter(|(hash, _)| is_lacking(*hash)).take(MODULES_AT_ONCE);
        Inheritance {
            modules: lacking.map(|(hash, module)| (hash, module.summary.clone(), module.parcel.clone())).collect(),
            banned: self.settings.banned.clone(),
            successions: self.settings.successions.clone(),
            root_algorithm: self.settings.root.certificate.algorithm,
            limits: child.limits.within(&self.limits()),
        }
    }
}

impl Draft<'_> {
    pub(super) fn inherit(&mut self, inheritance: &Inheritance, parents_roots: &Roots) {
        let Inheritance { modules, banned, successions, root_algorithm, limits } = inheritance;
        let settings = Arc::make_mut(&mut self.state.settings);
        let root = parents_roots.certificates.first().map(|der| fingerprint(der));
        let earlier = settings.inherited.take();
        let has_new_root = earlier.as_ref().is_some_and(|earlier| earlier.root != root);

        // A ban that this authority made itself outlasts the parent's.
        let (earlier_bans, mut adopted) =
            earlier.map(|earlier| (earlier.banned, earlier.adopted_bans)).unwrap_or_default();
        let lifted: Vec<ModuleId> = adopted.extract_if(.., |module| !banned.contains(module)).collect();
        settings.banned.retain(|module| !lifted.contains(module));
        let fresh: Vec<ModuleId> = banned
            .difference(&earlier_bans)
            .filter(|module| settings.banned.insert((*module).clone()))
            .cloned()
            .collect();
        adopted.extend(fresh.iter().cloned());
        settings.inherited =
            Some(Inherited { root, banned: banned.clone(), adopted_bans: adopted, limits: limits.clone() });

        let approver = settings.approver.follow(successions);
        if approver != settings.approver {
            (settings.approver, settings.successions) = (approver, successions.clone());
            self.changes.push(Change::ApproverReplaced(approver));
        }
        // Each authority has a root key of its own, so that it can go on certifying while its parent is away.
        if has_new_root || settings.root.certificate.algorithm != *root_algorithm {
            let overlap = parents_roots.overlap_until.map(|until| until.since(self.now)).unwrap_or_default();
            self.rotate_root(Some(*root_algorithm), overlap.min(super::certificates::MAX_OVERLAP));
        }
        for (hash, summary, parcel) in modules {
            let parcel = wire::decode::<Parcel>(parcel).ok().filter(|parcel| parcel.package.hash() == *hash);
            let has_room = self.state.modules.len() < MAX_MODULES || self.state.modules.contains_key(hash);
            if let Some(parcel) = parcel.filter(|parcel| has_room && parcel.approval.approves(hash, approver)) {
                self.store_module(&parcel, summary);
            }
        }
        for (module, is_banned) in
            lifted.into_iter().map(|module| (module, false)).chain(fresh.into_iter().map(|module| (module, true)))
        {
            self.follow_ban(module, is_banned);
        }
    }

    /// The parent cannot know what is in use here, and nothing may choose another module in the operator's place. So
    /// what uses the module stops, and an alarm says why.
    fn follow_ban(&mut self, module: ModuleId, is_banned: bool) {
        let name = match &module {
            ModuleId::BuiltIn(name) => name.clone(),
            ModuleId::Added(hash) => {
                self.state.module(hash).map_or_else(|| hash.to_string(), |added| added.summary.name.clone())
            }
        };
        let streams: Vec<_> =
            self.state.streams_using(&module).map(|stream| (stream.id, stream.name.clone())).collect();
        let admin = self.state.members().find(|node| node.is_admin()).map(|node| node.id);
        for (id, stream) in streams {
            self.rotate.insert(id);
            admin.into_iter().filter(|_| is_banned).for_each(|admin| {
                self.raise(admin, Trouble::BannedAbove { module: name.clone(), stream: stream.clone() })
            });
        }
        self.changes.push(Change::ModuleStanding { name, module, is_banned });
    }

    pub(super) fn require_room_for_node<'a>(
        &self,
        mut roles: impl Iterator<Item = &'a RoleName>,
    ) -> Result<(), PolicyError> {
        let limits = self.state.limits();
        if let Some(role) = roles.find(|role| !limits.allows_role(role)) {
            return Err(PolicyError::BeyondLimit(format!("to give the role {}", role.local())));
        }
        let is_counted = |node: &&Node| node.revoked_at.is_none() && !node.is_admin() && !node.is_built_in_relay();
        match limits.nodes {
            Some(most) if self.state.nodes().filter(is_counted).count() > most as usize => {
                Err(PolicyError::BeyondLimit(format!("to have more members, relays and authorities than {most}")))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn require_room_for_stream(&self) -> Result<(), PolicyError> {
        match self.state.limits().streams {
            Some(most) if self.state.streams.len() >= most as usize => {
                Err(PolicyError::BeyondLimit(format!("to have more streams than {most}")))
            }
            _ => Ok(()),
        }
    }
}
