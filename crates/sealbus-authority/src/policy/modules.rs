//! The domain's repository of modules, its bans, and its approval key.

use std::sync::Arc;

use bytes::Bytes;
use sealbus_crypto::module::{ApprovalKey, Approver, ModuleId, ModuleSummary, SignedPackage, Succession};
use sealbus_crypto::stack::{Catalogue, Layer};
use sealbus_crypto::{Digest, builtin, digest};
use sealbus_proto::wire;
use sealbus_proto::wire::management::{FromAuthority, MODULE_PIECE_BYTES};

use super::tables::{AddedModule, MAX_MODULES, OWNER, Stream};
use crate::identity::tables::Node;
use crate::state::{Change, Draft, PolicyError, State};

/// How many times the approval key can be replaced. Every node is sent all the handovers, so that one which has been
/// away can follow from the key that it knows.
const MAX_SUCCESSIONS: usize = 64;
/// The fewest hexadecimal digits of a hash that may stand for it.
const MIN_HASH_PREFIX: usize = 8;

impl State {
    pub fn modules(&self) -> impl Iterator<Item = (Digest, &AddedModule)> {
        self.modules.iter().map(|(hash, module)| (*hash, module.as_ref()))
    }

    pub fn module(&self, hash: &Digest) -> Option<&AddedModule> {
        self.modules.get(hash).map(Arc::as_ref)
    }

    /// Whether the present approval key has signed the module. It has not if the module was banned when the key was
    /// replaced, until the module is added again.
    pub fn is_approved(&self, hash: &Digest) -> bool {
        self.module(hash).is_some_and(|module| module.approver == self.settings.approver)
    }

    pub fn streams_using(&self, module: &ModuleId) -> impl Iterator<Item = &Stream> {
        self.streams().filter(move |stream| stream.settings.stack.layers().iter().any(|layer| layer.id() == *module))
    }

    /// The nodes whose management link will have this module once any switch is done.
    pub fn links_using(&self, module: &ModuleId) -> impl Iterator<Item = &Node> {
        self.nodes().filter(move |node| node.revoked_at.is_none() && node.link.intended_module.id() == *module)
    }
}

impl Catalogue for State {
    fn added(&self, name: &str) -> Option<(Digest, &ModuleSummary)> {
        let versions = self.modules().filter(|(_, module)| module.summary.name == name);
        // A banned version is still the answer. An older one never takes its place, since versions only rise.
        versions.max_by_key(|(_, module)| module.summary.version).map(|(hash, module)| (hash, &module.summary))
    }

    fn is_banned(&self, module: &ModuleId) -> bool {
        self.settings.banned.contains(module)
    }

    fn lacks_approval(&self, hash: &Digest) -> bool {
        !self.is_approved(hash)
    }
}

impl Draft<'_> {
    /// Adds an approved module, and returns false if the domain already has it. `summary` comes from vetting the
    /// package.
    pub fn add_module(&mut self, signed_package: &SignedPackage, summary: &ModuleSummary) -> Result<bool, PolicyError> {
        let (state, hash, name) = (&self.state, signed_package.package.hash(), summary.name.clone());
        let [code, key_generator] = code_hashes(signed_package);
        if !signed_package.approval.approves(&hash, state.settings.approver) {
            return Err(PolicyError::Unapproved(name));
        }
        let is_banned = |(hash, module): &(Digest, &AddedModule)| {
            [code, key_generator].contains(&module.code) && state.is_banned(&ModuleId::Added(*hash))
        };
        if let Some((_, banned)) = state.modules().find(is_banned) {
            return Err(PolicyError::BannedCode(banned.summary.name.clone()));
        }
        match state.added(&name) {
            _ if state.is_approved(&hash) => return Ok(false),
            _ if state.modules.contains_key(&hash) => {}
            Some((_, newest)) if newest.version >= summary.version => {
                return Err(PolicyError::StaleVersion { name, version: newest.version });
            }
            None if builtin::named(&name).is_some() => return Err(PolicyError::BuiltInName(name)),
            _ if state.modules.len() >= MAX_MODULES => return Err(PolicyError::TooManyModules),
            _ => {}
        }
        store_module(self, signed_package, summary);
        Ok(true)
    }

    /// Bans or allows the modules that `text` names, and returns them.
    ///
    /// A module in use is refused, since nothing may choose another in the operator's place. A link's built-in module
    /// is not counted: it only adds to the channel's own cipher.
    pub fn set_banned(&mut self, text: &str, is_banned: bool) -> Result<Vec<(ModuleId, String)>, PolicyError> {
        let meant = modules_called(&self.state, text);
        if meant.is_empty() {
            return Err(sealbus_crypto::stack::StackError::Unknown(text.into()).into());
        }
        for (module, name) in meant.clone() {
            let streams: Vec<_> = self.state.streams_using(&module).map(|stream| stream.name.clone()).collect();
            let links = self.state.links_using(&module).filter(|_| matches!(module, ModuleId::Added(_)));
            let links: Vec<_> = links.map(|node| node.name.clone()).collect();
            let is_inherited =
                self.state.settings.inherited.as_ref().is_some_and(|inherited| inherited.banned.contains(&module));
            if is_inherited && !is_banned {
                return Err(PolicyError::BeyondLimit(format!("to use the module {name}")));
            }
            if is_banned && !(streams.is_empty() && links.is_empty()) {
                return Err(PolicyError::ModuleInUse { name, streams, links });
            }
            if set_ban(&mut self.state, &module, is_banned) {
                self.changes.push(Change::ModuleBanSet { name, module, is_banned });
            }
        }
        Ok(meant)
    }

    /// Hands approval over to `next`, which signs afresh every module that is not banned.
    pub fn replace_approver(&mut self, present: &ApprovalKey, next: &ApprovalKey) -> Result<(), PolicyError> {
        let settings = &self.state.settings;
        if settings.is_child() {
            return Err(PolicyError::BeyondLimit("an approval key of its own".into()));
        }
        if present.approver() != settings.approver {
            return Err(PolicyError::WrongApprovalKey);
        }
        if settings.successions.len() >= MAX_SUCCESSIONS {
            return Err(PolicyError::Invalid("a domain can replace its approval key at most 64 times"));
        }
        let (approver, successions) = self.state.settings.edit_approver(OWNER);
        *approver = next.approver();
        successions.push(present.hand_over_to(*approver));
        let settings = &self.state.settings;
        self.changes.push(Change::ApproverReplaced(settings.approver));
        self.state.modules.edit(OWNER).update_where(
            |_| true,
            |hash, module| {
                let old = wire::decode::<SignedPackage>(&module.signed_package)
                    .ok()
                    .and_then(|signed_package| signed_package.open(hash, present.approver()));
                // Sign only what the old key had signed, or a tampered database would get the new key's signature.
                if let Some(package) = old.filter(|_| !settings.banned.contains(&ModuleId::Added(*hash))) {
                    module.approver = settings.approver;
                    module.signed_package =
                        wire::encode(&SignedPackage { package, approval: next.approve(hash) }).into();
                }
            },
        );
        Ok(())
    }
}

/// Stores a module whose approval the caller has checked.
pub(crate) fn store_module(draft: &mut Draft<'_>, signed_package: &SignedPackage, summary: &ModuleSummary) {
    let (hash, [code, key_generator]) = (signed_package.package.hash(), code_hashes(signed_package));
    let module = AddedModule {
        summary: summary.clone(),
        code,
        key_generator,
        approver: draft.state.settings.approver,
        signed_package: wire::encode(signed_package).into(),
        added_at: draft.now,
    };
    draft.state.modules.edit(OWNER).insert(hash, module);
    draft.changes.push(Change::ModuleAdded { name: summary.name.clone(), version: summary.version, hash });
}

/// Bans a module or lifts its ban, and returns whether that changed anything. The caller records the step.
pub(crate) fn set_ban(state: &mut State, module: &ModuleId, is_banned: bool) -> bool {
    let banned = state.settings.edit_bans(OWNER);
    if is_banned { banned.insert(module.clone()) } else { banned.remove(module) }
}

/// Takes over an approval key, and the handovers that led to it, from the parent or from a recovery copy.
pub(crate) fn follow_approver(draft: &mut Draft<'_>, approver: Approver, successions: &[Succession]) {
    let (own_approver, own_successions) = draft.state.settings.edit_approver(OWNER);
    (*own_approver, *own_successions) = (approver, successions.to_vec());
    draft.changes.push(Change::ApproverReplaced(approver));
}

/// The encoded parcel that a node needs for this layer, which is `Some(None)` for a built-in module. `None` if the
/// domain cannot give it.
pub(crate) fn parcel_for(state: &State, layer: &Layer) -> Option<Option<Bytes>> {
    let Some(hash) = layer.hash else { return builtin::named(&layer.name).map(|_| None) };
    state.module(&hash).filter(|_| !state.is_banned(&layer.id())).map(|module| Some(module.signed_package.clone()))
}

/// The part of a module's parcel that begins at `offset`. An empty piece says that there is no such module.
pub(crate) fn module_piece(state: &State, hash: Digest, offset: u64) -> FromAuthority {
    let module = state.module(&hash).filter(|_| !state.is_banned(&ModuleId::Added(hash)));
    let signed_package = module.map(|module| module.signed_package.clone()).unwrap_or_default();
    let start = offset.min(signed_package.len() as u64) as usize;
    let end = signed_package.len().min(start + MODULE_PIECE_BYTES);
    FromAuthority::ModulePiece {
        hash,
        offset,
        piece: signed_package.slice(start..end),
        is_last: end == signed_package.len(),
    }
}

/// The modules with this name, or whose hash begins so, and any others that hold the same code.
fn modules_called(state: &State, text: &str) -> Vec<(ModuleId, String)> {
    let is_meant = |(hash, module): &(Digest, &AddedModule)| {
        module.summary.name == text || (text.len() >= MIN_HASH_PREFIX && hash.to_string().starts_with(text))
    };
    let codes: Vec<Digest> = state.modules().filter(is_meant).map(|(_, module)| module.code).collect();
    let sharing =
        state.modules().filter(|(_, module)| codes.contains(&module.code) || codes.contains(&module.key_generator));
    let added = sharing.map(|(hash, module)| (ModuleId::Added(hash), module.summary.name.clone()));
    added.chain(builtin::named(text).map(|_| (ModuleId::BuiltIn(text.into()), text.into()))).collect()
}

fn code_hashes(signed_package: &SignedPackage) -> [Digest; 2] {
    [&signed_package.package.code, &signed_package.package.key_generator].map(|part| digest(&[part]))
}
