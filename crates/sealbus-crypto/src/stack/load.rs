//! Loading the layers of a stack as modules that run.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;
use sealbus_model::{Event, SignerId, StreamId};

use super::{Layer, Stack, Transforms};
use crate::builtin::pairwise::{self, PairKey};
use crate::builtin::{self, Signature};
use crate::instance::{InstanceCertificates, certified_key};
use crate::module::{
    Authenticator, Failure, Filter, Library, LoadError, Module, ModuleId, RunningFilter, Signer, Stage, Transform,
};
use crate::{Digest, PublicKeys, SigningKeys, digest};

/// The proof type of an added authenticator is this plus its place among the stack's authenticators.
const FIRST_ADDED_CODE: u16 = 0x8000;
/// The proof type of an instance's certificate is this plus that of the signature which it is for.
const FIRST_CERTIFICATE_CODE: u16 = 0x4000;

/// The modules that a node can use. The default has the built-in ones, and no bans.
#[derive(Clone, Default)]
pub struct Modules {
    pub library: Option<Arc<dyn Library>>,
    pub banned: BTreeSet<ModuleId>,
}

/// A module that cannot be loaded, and the reason.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("the module {module} {obstacle}")]
pub struct Unusable {
    pub module: String,
    pub obstacle: LoadError,
}

impl Modules {
    pub fn filters(&self, stack: &Stack) -> Result<Filters, Unusable> {
        let load = |layer| match self.load(layer)? {
            Module::Filter(filter) => Ok(filter),
            _ => Err(unusable(layer, LoadError::Unsupported)),
        };
        let filters: Vec<Arc<dyn Filter>> = stack.at(Stage::Events).map(load).collect::<Result<_, _>>()?;
        Ok(Filters(filters.iter().map(|filter| filter.start()).collect()))
    }

    pub fn transform(&self, layer: &Layer) -> Result<Arc<dyn Transform>, Unusable> {
        match self.load(layer)? {
            Module::Transform(transform) => Ok(transform),
            _ => Err(unusable(layer, LoadError::Unsupported)),
        }
    }

    pub fn transforms(&self, stack: &Stack) -> Result<Transforms, Unusable> {
        let modules = stack.at(Stage::Chunks).map(|layer| self.transform(layer)).collect::<Result<_, _>>()?;
        let stack = format!("{:#}", stack.without_filters());
        Ok(Transforms { stack_hash: crate::digest(&[stack.as_bytes()]), stack, modules })
    }

    pub fn authenticators(&self, stack: &Stack) -> Result<Authenticators, Unusable> {
        let load = |(code, layer): (u16, &Layer)| match self.load(layer)? {
            Module::Authenticator(module) => {
                let built_in = Signature::named(&layer.name).filter(|_| layer.hash.is_none());
                let built_in =
                    built_in.map(|algorithm| algorithm as u16).or(layer.is_pairwise().then_some(pairwise::CODE));
                Ok(LoadedAuthenticator { code: built_in.unwrap_or(code), layer: layer.clone(), module })
            }
            _ => Err(unusable(layer, LoadError::Unsupported)),
        };
        let numbered = (FIRST_ADDED_CODE..).zip(stack.at(Stage::Batches));
        let mut authenticators: Vec<LoadedAuthenticator> = numbered.map(load).collect::<Result<_, _>>()?;
        // Built-in ones are checked first, and cover the others' proofs, so an outsider's bytes never reach an added
        // module.
        authenticators.sort_by_key(|loaded| loaded.code);
        Ok(Authenticators(authenticators))
    }

    fn load(&self, layer: &Layer) -> Result<Module, Unusable> {
        let loaded = match (&layer.hash, &self.library) {
            _ if self.banned.contains(&layer.id()) => Err(LoadError::Banned),
            (Some(hash), Some(library)) => library.load(hash, &layer.parameters),
            (Some(_), None) => Err(LoadError::Unsupported),
            (None, _) => (builtin::named(&layer.name).filter(|module| module.kind == layer.kind))
                .and_then(|module| module.with(&layer.parameters).ok())
                .ok_or(LoadError::Unsupported),
        };
        loaded.map_err(|obstacle| unusable(layer, obstacle))
    }
}

fn unusable(layer: &Layer, obstacle: LoadError) -> Unusable {
    Unusable { module: layer.name.clone(), obstacle }
}

/// A stack's filters, with what they remember of one view.
pub struct Filters(Vec<Box<dyn RunningFilter>>);

impl Filters {
    /// Whether every filter passes the event. Filters after one that drops it do not see it.
    pub fn pass(&mut self, event: &Event) -> Result<bool, Failure> {
        for filter in &mut self.0 {
            if !filter.passes(event)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// The loaded authenticators of a stack, the built-in ones first.
pub struct Authenticators(Vec<LoadedAuthenticator>);

/// One authenticator, with its layer and the code of its proof in a batch.
struct LoadedAuthenticator {
    code: u16,
    layer: Layer,
    module: Arc<dyn Authenticator>,
}

impl Authenticators {
    /// Derives a publisher's private keys. This may take seconds, if an added module has a key generator.
    pub fn signers(&self, keys: &SigningKeys, stream: StreamId) -> Result<Signers, Unusable> {
        self.signers_from([keys, keys], stream)
    }

    /// The same for a node of a reusable invite. Its keys for added modules are `shared` with the invite's other nodes.
    pub fn instance_signers(
        &self,
        [own, shared]: [&SigningKeys; 2],
        certificates: &InstanceCertificates,
        stream: StreamId,
    ) -> Result<Signers, Unusable> {
        let certificate = |loaded: &LoadedAuthenticator| {
            let certificate = certificates.get(&loaded.layer.name).filter(|_| loaded.code < FIRST_ADDED_CODE)?;
            Some((FIRST_CERTIFICATE_CODE + loaded.code, certificate.clone()))
        };
        let Signers(signers, _) = self.signers_from([own, shared], stream)?;
        Ok(Signers(signers, self.0.iter().filter_map(certificate).collect()))
    }

    fn signers_from(&self, [built_in, added]: [&SigningKeys; 2], stream: StreamId) -> Result<Signers, Unusable> {
        let signer = |loaded: &LoadedAuthenticator| {
            let keys = if loaded.code < FIRST_ADDED_CODE { built_in } else { added };
            let signer = loaded.module.with_seed(&keys.seed_for(&loaded.layer, stream));
            Ok((
                loaded.code,
                loaded.layer.clone(),
                signer.map_err(|_| unusable(&loaded.layer, LoadError::Unsupported))?,
            ))
        };
        self.0.iter().map(signer).collect::<Result<_, _>>().map(|signers| Signers(signers, Vec::new()))
    }

    /// Whether `keys` has a key for each authenticator that needs a public one.
    pub fn can_check(&self, keys: &PublicKeys) -> bool {
        self.0.iter().all(|loaded| loaded.code == pairwise::CODE || keys.get(&loaded.layer).is_some())
    }

    pub(crate) fn verify(
        &self,
        (signer, keys): (SignerId, &PublicKeys),
        pair_key: Option<&PairKey>,
        statement: &[u8],
        proofs: &[(u16, Bytes)],
    ) -> Result<(), Failure> {
        let outer = statement_with_added_proofs(statement, proofs);
        self.0.iter().try_for_each(|loaded| {
            let key = match loaded.code {
                pairwise::CODE => pair_key.map(|key| &key.0.expose()[..]),
                _ => keys.get(&loaded.layer).map(|key| &key[..]),
            };
            let key = key.ok_or(Failure::NotAuthentic)?;
            let proof_of = |wanted| proofs.iter().find(|(code, _)| *code == wanted).ok_or(Failure::NotAuthentic);
            match proof_of(loaded.code)? {
                (FIRST_ADDED_CODE.., proof) if proof.is_empty() => Err(Failure::Module),
                (FIRST_ADDED_CODE.., proof) => loaded.module.verify(key, statement, proof),
                (code, proof) if signer.instance > 0 && *code != pairwise::CODE => {
                    let (_, certificate) = proof_of(FIRST_CERTIFICATE_CODE + code)?;
                    loaded.module.verify(certified_key(&*loaded.module, key, signer, certificate)?, &outer, proof)
                }
                (_, proof) => loaded.module.verify(key, &outer, proof),
            }
        })
    }
}

/// A stack's authenticators, with one publisher's private keys, and the certificates that an instance adds to its
/// proofs.
pub struct Signers(Vec<(u16, Layer, Box<dyn Signer>)>, Vec<(u16, Bytes)>);

impl Signers {
    /// Sets the keys under which `pairwise-mac` makes its tags. Does nothing if the stack lacks that module.
    pub fn tag_for<'a>(&mut self, keys: impl Iterator<Item = &'a PairKey>) {
        if let Some((.., signer)) = self.0.iter_mut().find(|(code, ..)| *code == pairwise::CODE) {
            *signer = pairwise::tagger(keys.map(|key| &key.0));
        }
    }

    /// Each added authenticator's layer, with the id and the public key that subscribers need to check its proofs.
    pub fn added_keys(&self) -> impl Iterator<Item = (&Layer, Digest, Bytes)> {
        let added = self.0.iter().filter(|(_, layer, _)| layer.hash.is_some());
        added.map(|(_, layer, signer)| (layer, PublicKeys::name_of_added(layer), signer.public_key().into()))
    }

    /// Makes every proof. A module that fails gives an empty one.
    pub(crate) fn sign(&self, statement: &[u8]) -> Vec<(u16, Bytes)> {
        let sign_all = |are_added: bool, statement: &[u8]| -> Vec<(u16, Bytes)> {
            let signers = self.0.iter().filter(|(_, layer, _)| layer.hash.is_some() == are_added);
            signers.map(|(code, _, signer)| (*code, signer.sign(statement).unwrap_or_default().into())).collect()
        };
        let added = sign_all(true, statement);
        [sign_all(false, &statement_with_added_proofs(statement, &added)), self.1.clone(), added].concat()
    }
}

/// What the built-in authenticators sign: the statement, then the type and hash of each added proof.
fn statement_with_added_proofs(statement: &[u8], proofs: &[(u16, Bytes)]) -> Vec<u8> {
    let mut outer = statement.to_vec();
    for (code, proof) in proofs.iter().filter(|(code, _)| *code >= FIRST_ADDED_CODE) {
        outer.extend(code.to_be_bytes().into_iter().chain(digest(&[proof]).0));
    }
    outer
}
