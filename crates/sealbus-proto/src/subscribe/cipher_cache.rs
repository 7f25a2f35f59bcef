//! The modules that a subscriber has loaded and keyed, kept for the next batch.

use std::collections::BTreeMap;

use sealbus_crypto::builtin::pairwise::{PairKey, ReaderKey};
use sealbus_crypto::stack::{Authenticators, Modules, Transforms, Unusable};
use sealbus_crypto::{ChunkCipher, Stack, ViewKey};
use sealbus_model::{NodeId, RunId, ViewId};

use crate::wire::snapshot::HeldKey;

/// The most ciphers, and the most pair keys, in the cache. Past it, all are dropped and made again as needed.
const MAX_CIPHERS: usize = 4096;
/// The most instances of added modules in those ciphers. Past it too, all ciphers are dropped.
const MAX_SANDBOXES: usize = 64;
const MAX_STACKS: usize = 8;

/// A subscription's cache of authenticators, ciphers and pairwise MAC keys.
pub(super) struct CipherCache {
    pub(super) modules: Modules,
    authenticators: Vec<(Stack, Authenticators)>,
    /// The transforms of the stack under which a partitioned chunk was last opened.
    transforms: Option<(Stack, Transforms)>,
    ciphers: BTreeMap<(NodeId, RunId, ViewId, u32), ChunkCipher>,
    sandboxes: usize,
    pair_keys: BTreeMap<(NodeId, ViewId, u32), (ReaderKey, PairKey)>,
}

impl CipherCache {
    pub(super) fn new(modules: Modules) -> Self {
        Self {
            modules,
            authenticators: Vec::new(),
            transforms: None,
            ciphers: BTreeMap::new(),
            sandboxes: 0,
            pair_keys: BTreeMap::new(),
        }
    }

    pub(super) fn authenticators(&mut self, stack: &Stack) -> Result<&Authenticators, Unusable> {
        let known = self.authenticators.iter().position(|(loaded, _)| loaded == stack);
        if known.is_none() {
            self.authenticators.truncate(MAX_STACKS - 1);
            self.authenticators.insert(0, (stack.clone(), self.modules.authenticators(stack)?));
        }
        Ok(&self.authenticators[known.unwrap_or(0)].1)
    }

    pub(super) fn transforms(&mut self, stack: &Stack) -> Result<&Transforms, Unusable> {
        if self.transforms.as_ref().is_none_or(|(loaded, _)| loaded != stack) {
            self.transforms = Some((stack.clone(), self.modules.transforms(stack)?));
        }
        Ok(&self.transforms.as_ref().expect("it was just loaded").1)
    }

    /// The MAC key shared with this publisher. `None` unless the stack has `pairwise-mac`.
    pub(super) fn pair_key(&mut self, signer: NodeId, held: &HeldKey) -> Option<PairKey> {
        let (name, own) = ((signer, held.view, held.version), held.reader_key.as_ref()?);
        if self.pair_keys.get(&name).is_none_or(|(source, _)| source != own) {
            if self.pair_keys.len() >= MAX_CIPHERS {
                self.pair_keys.clear();
            }
            self.pair_keys.insert(name, (own.clone(), own.for_publisher(signer)));
        }
        self.pair_keys.get(&name).map(|(_, key)| key.clone())
    }

    pub(super) fn cipher(
        &mut self,
        signer: NodeId,
        run: RunId,
        held: &HeldKey,
        key: &ViewKey,
    ) -> Result<&mut ChunkCipher, Unusable> {
        let name = (signer, run, held.view, held.version);
        if !self.ciphers.contains_key(&name) {
            let transforms = self.modules.transforms(&held.stack)?;
            if self.ciphers.len() >= MAX_CIPHERS || self.sandboxes >= MAX_SANDBOXES {
                (self.ciphers, self.sandboxes) = Default::default();
            }
            self.sandboxes += held.stack.layers().iter().filter(|layer| layer.hash.is_some()).count();
            self.ciphers.insert(name, key.for_publisher(signer).for_run(run, &transforms));
        }
        Ok(self.ciphers.get_mut(&name).expect("it was just made"))
    }
}
