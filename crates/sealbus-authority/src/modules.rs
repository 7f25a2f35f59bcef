//! The domain's repository of modules, its bans, and its approval key.

use std::sync::Arc;

use bytes::Bytes;
use sealbus_crypto::module::{ApprovalKey, ModuleId, Package, Parcel, Summary};
use sealbus_crypto::stack::{Catalogue, Layer};
use sealbus_crypto::{Digest, builtin, digest};

use super::change::Change;
use super::draft::Draft;
use super::records::{AddedModule, Node, Stream};
use super::refused::PolicyError;
use super::state::State;
use sealbus_proto::wire;
use sealbus_proto::wire::management::{FromAuthority, MODULE_PIECE_BYTES};

pub(super) const MAX_MODULES: usize = 256;
/// Every node is sent all of them, so that one which has been away can follow from the key that it knows.
const MAX_SUCCESSIONS: usize = 64;
/// Hexadecimal digits of a hash that may stand for it.
const MIN_HASH_PREFIX: usize = 8;

impl State {
    pub fn modules(&self) -> impl Iterator<Item = (Digest, &AddedModule)> {
        self.modules.iter().map(|(hash, module)| (*hash, module.as_ref()))
    }

    pub fn module(&self, hash: &Digest) -> Option<&AddedModule> {
        self.modules.get(hash).map(Arc::as_ref)
    }

    /// The modules with this name, or whose hash begins so, and any others that hold the same code.
    fn modules_called(&self, text: &str) -> Vec<(ModuleId, String)> {
        let is_meant = |(hash, module): &(Digest, &AddedModule)| {
            module.summary.name == text || (text.len() >= MIN_HASH_PREFIX && hash.to_string().starts_with(text))
        };
        let codes: Vec<Digest> = self.modules().filter(is_meant).map(|(_, module)| module.code).collect();
        let sharing =
            self.modules().filter(|(_, module)| codes.contains(&module.code) || codes.contains(&module.key_generator));
        let added = sharing.map(|(hash, module)| (ModuleId::Added(hash), module.summary.name.clone()));
        added.chain(builtin::named(text).map(|_| (ModuleId::BuiltIn(text.into()), text.into()))).collect()
    }

    /// False for a module that was banned when the approval key was replaced, until it is added again.
    pub fn is_approved(&self, hash: &Digest) -> bool {
        self.module(hash).is_some_and(|module| module.approver == self.settings.approver)
    }

    pub fn streams_using(&self, module: &ModuleId) -> impl Iterator<Item = &Stream> {
        self.streams().filter(move |stream| stream.settings.stack.layers().iter().any(|layer| layer.id() == *module))
    }

    /// Going by the module that each link will have once it is settled.
    pub fn links_using(&self, module: &ModuleId) -> impl Iterator<Item = &Node> {
        self.nodes().filter(move |node| node.revoked_at.is_none() && node.link.intended_module().id() == *module)
    }

    /// The encoded parcel that a node needs for this layer, if any. `None` if the domain cannot give it.
    pub(super) fn parcel_for(&self, layer: &Layer) -> Option<Option<Bytes>> {
        let Some(hash) = layer.hash else { return builtin::named(&layer.name).map(|_| None) };
        self.module(&hash).filter(|_| !self.is_banned(&layer.id())).map(|module| Some(module.parcel.clone()))
    }

    /// An empty piece says that there is no such module.
    pub(super) fn module_piece(&self, hash: Digest, offset: u64) -> FromAuthority {
        let module = self.module(&hash).filter(|_| !self.is_banned(&ModuleId::Added(hash)));
        let parcel = module.map(|module| module.parcel.clone()).unwrap_or_default();
        let start = offset.min(parcel.len() as u64) as usize;
        let end = parcel.len().min(start + MODULE_PIECE_BYTES);
        FromAuthority::ModulePiece { hash, offset, piece: parcel.slice(start..end), is_last: end == parcel.len() }
    }
}

impl Catalogue for State {
    fn added(&self, name: &str) -> Option<(Digest, &Summary)> {
        let versions = self.modules().filter(|(_, module)| module.summary.name == name);
        // Never an older version in place of one that is banned: versions only rise.
        versions.max_by_key(|(_, module)| module.summary.version).map(|(hash, module)| (hash, &module.summary))
    }

    fn is_banned(&self, module: &ModuleId) -> bool {
        self.settings.banned.contains(module)
    }

    fn lacks_approval(&self, hash: &Digest) -> bool {
        !self.is_approved(hash)
    }
}

impl AddedModule {
    pub fn package(&self) -> Option<Package> {
        wire::decode::<Parcel>(&self.parcel).ok().map(|parcel| parcel.package)
    }
}

impl Draft<'_> {
    /// `summary` comes from vetting the package. Returns false if the domain already has it.
    pub fn add_module(&mut self, parcel: &Parcel, summary: &Summary) -> Result<bool, PolicyError> {
        let (state, hash, name) = (&self.state, parcel.package.hash(), summary.name.clone());
        let [code, key_generator] = code_hashes(parcel);
        if !parcel.approval.approves(&hash, state.settings.approver) {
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
        self.store_module(parcel, summary);
        Ok(true)
    }

    /// Its approval has been checked.
    pub(super) fn store_module(&mut self, parcel: &Parcel, summary: &Summary) {
        let (hash, [code, key_generator]) = (parcel.package.hash(), code_hashes(parcel));
        let module = AddedModule {
            summary: summary.clone(),
            code,
            key_generator,
            approver: self.state.settings.approver,
            parcel: wire::encode(parcel).into(),
            added_at: self.now,
        };
        self.state.modules.insert(hash, module.into());
        self.changes.push(Change::ModuleAdded { name: summary.name.clone(), version: summary.version, hash });
    }

    /// A module in use is refused, since nothing may choose another in the operator's place. A link's built-in module
    /// is not counted: it only adds to the channel's own cipher.
    pub fn set_banned(&mut self, text: &str, is_banned: bool) -> Result<Vec<(ModuleId, String)>, PolicyError> {
        let meant = self.state.modules_called(text);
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
            let banned = &mut Arc::make_mut(&mut self.state.settings).banned;
            if if is_banned { banned.insert(module.clone()) } else { banned.remove(&module) } {
                self.changes.push(Change::ModuleStanding { name, module, is_banned });
            }
        }
        Ok(meant)
    }

    /// Hands approval over to `next`, which signs afresh every module that is not banned.
    pub fn replace_approver(&mut self, present: &ApprovalKey, next: &ApprovalKey) -> Result<(), PolicyError> {
        let settings = Arc::make_mut(&mut self.state.settings);
        if settings.is_child() {
            return Err(PolicyError::BeyondLimit("an approval key of its own".into()));
        }
        if present.approver() != settings.approver {
            return Err(PolicyError::WrongApprovalKey);
        }
        if settings.successions.len() >= MAX_SUCCESSIONS {
            return Err(PolicyError::Invalid("a domain can replace its approval key at most 64 times"));
        }
        settings.approver = next.approver();
        settings.successions.push(present.hand_over_to(settings.approver));
        self.changes.push(Change::ApproverReplaced(settings.approver));
        for (hash, module) in &mut self.state.modules {
            let old =
                wire::decode::<Parcel>(&module.parcel).ok().and_then(|parcel| parcel.open(hash, present.approver()));
            // Only what the old key had signed, or a tampered database would get the new key's signature.
            if let Some(package) = old.filter(|_| !settings.banned.contains(&ModuleId::Added(*hash))) {
                let module = Arc::make_mut(module);
                module.approver = settings.approver;
                module.parcel = wire::encode(&Parcel { package, approval: next.approve(hash) }).into();
            }
        }
        Ok(())
    }
}

fn code_hashes(parcel: &Parcel) -> [Digest; 2] {
    [&parcel.package.code, &parcel.package.key_generator].map(|part| digest(&[part]))
}
