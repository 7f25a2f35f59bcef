//! A stack made ready for publishing, and what a publisher must do first if it has added modules.

use std::sync::Arc;

use sealbus_crypto::batch::MAX_SEALED_BYTES;
use sealbus_crypto::module::{Library, Obstacle};
use sealbus_crypto::stack::{Filters, Modules, Signers, Transforms, Unusable};
use sealbus_crypto::{SigningKeys, Stack, digest};
use sealbus_model::StreamId;
use sealbus_model::limits::MAX_EVENT_BYTES;

use super::FULL_BATCH_BYTES;
use crate::wire::management::ToAuthority;
use crate::wire::snapshot::{PublishRights, Snapshot};

/// The most that an event's time, topic, metadata and framing add to its content.
const EVENT_OVERHEAD_BYTES: usize = 20 << 10;
/// What a chunk's header and framing take in a batch.
pub(super) const CHUNK_OVERHEAD_BYTES: usize = 128;

/// What a publisher brings to every stack.
#[derive(Clone)]
pub struct Equipment {
    pub keys: SigningKeys,
    pub library: Option<Arc<dyn Library>>,
}

pub(super) struct Sealer {
    pub(super) stack: Stack,
    pub(super) transforms: Transforms,
    pub(super) signers: Signers,
    /// The largest event that still fits a batch once the transforms have made it longer.
    pub(super) max_content_bytes: usize,
}

impl Equipment {
    /// Does the slow part of taking up a stack, which is compiling added modules and making their keys, so that the
    /// run need not. Returns the keys that the authority has yet to be given.
    pub fn prepare(&self, snapshot: &Snapshot, stream: StreamId) -> Vec<ToAuthority> {
        let rights = snapshot.stream(stream).and_then(|access| access.publish.as_ref());
        let rights = rights.filter(|rights| rights.stack.layers().iter().any(|layer| layer.hash.is_some()));
        let Some(rights) = rights else { return Vec::new() };
        let Ok((sealer, _)) = self.load(&snapshot.modules(self.library.clone()), stream, &rights.stack) else {
            return Vec::new();
        };
        let missing = sealer.signers.added_keys().filter(|(_, name, _)| !rights.registered_keys.contains_key(name));
        missing.map(|(_, name, key)| ToAuthority::ModuleKey { stream, name, key }).collect()
    }

    /// With a set of filters for each view.
    pub(super) fn sealer(
        &self,
        snapshot: &Snapshot,
        stream: StreamId,
        rights: &PublishRights,
    ) -> Result<(Sealer, Vec<Filters>), Unusable> {
        let modules = snapshot.modules(self.library.clone());
        let (sealer, _) = self.load(&modules, stream, &rights.stack)?;
        // Nothing is signed with a key until subscribers can get it.
        for (layer, name, key) in sealer.signers.added_keys() {
            let obstacle = match rights.registered_keys.get(&name) {
                Some(registered) if *registered == digest(&[&key]) => continue,
                Some(_) => Obstacle::Unsupported,
                None => Obstacle::Awaited,
            };
            return Err(Unusable { module: layer.name.clone(), obstacle });
        }
        Ok((sealer, rights.views.iter().map(|_| modules.filters(&rights.stack)).collect::<Result<_, _>>()?))
    }

    fn load(&self, modules: &Modules, stream: StreamId, stack: &Stack) -> Result<(Sealer, Filters), Unusable> {
        let (filters, transforms) = (modules.filters(stack)?, modules.transforms(stack)?);
        let signers = modules.authenticators(stack)?.signers(&self.keys, stream)?;
        let fits = |content: &usize| {
            transforms.max_output(FULL_BATCH_BYTES + EVENT_OVERHEAD_BYTES + content) + CHUNK_OVERHEAD_BYTES
                <= MAX_SEALED_BYTES
        };
        let max_content_bytes = (0..=MAX_EVENT_BYTES).rev().step_by(16 << 10).find(fits).unwrap_or(0);
        Ok((Sealer { stack: stack.clone(), transforms, signers, max_content_bytes }, filters))
    }
}
