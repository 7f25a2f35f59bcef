//! Loading a stream's stack of modules for publishing, and preparing added modules ahead of that.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use sealbus_crypto::module::{Library, LoadError};
use sealbus_crypto::stack::{Filters, Modules, Signers, Transforms, Unusable};
use sealbus_crypto::{KeyId, SigningKeys, Stack, digest};
use sealbus_model::StreamId;

use super::keys::PublisherKeys;
use super::limits::{EVENT_OVERHEAD_BYTES, max_content_bytes};
use crate::wire::management::ToAuthority;
use crate::wire::snapshot::{PublishRights, Snapshot, StreamAccess};

/// The room for the header, the proofs and the hashes of other views, in one view's copy of a batch.
const COPY_OVERHEAD_BYTES: usize = 8 << 10;
/// The most stacks whose preparation is remembered.
const MAX_PREPARED: usize = 8;

/// A publisher's signing keys and module library, from which it loads each stack. Clones share the keys, and
/// what has been prepared.
#[derive(Clone)]
pub struct SigningContext {
    keys: Arc<Mutex<PublisherKeys>>,
    library: Option<Arc<dyn Library>>,
    prepared: Arc<Mutex<Vec<(Setup, Preparation)>>>,
}

/// A stack, with the signing keys for which it was prepared.
type Setup = (Stack, Option<KeyId>);

/// The outcome of preparing one stack.
type Preparation = Result<(), Unusable>;

/// A loaded stack: the transforms that encrypt chunks, and the signers of batches.
pub(super) struct Sealer {
    pub(super) stack: Stack,
    pub(super) transforms: Transforms,
    pub(super) signers: Signers,
}

impl SigningContext {
    pub fn new(keys: impl Into<PublisherKeys>, library: Option<Arc<dyn Library>>) -> Self {
        Self { keys: Arc::new(Mutex::new(keys.into())), library, prepared: Arc::default() }
    }

    /// Takes the node's keys as they are now. Call this before a run is given a snapshot, which may name new ones.
    pub fn set_keys(&self, keys: PublisherKeys) {
        *self.keys() = keys;
    }

    pub(super) fn keys(&self) -> MutexGuard<'_, PublisherKeys> {
        self.keys.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether a run would have to wait for `prepare` before it could use this snapshot's stack.
    pub fn needs_preparing(&self, snapshot: &Snapshot, stream: StreamId) -> bool {
        with_added_modules(snapshot, stream).is_some_and(|rights| self.preparation(rights) != Some(Ok(())))
    }

    /// Compiles added modules and makes their keys, which can take seconds. A run never does that itself, so that it
    /// can always stop at once. Returns whether the outcome is new, so that runs should be updated.
    pub fn prepare(&self, snapshot: &Snapshot, stream: StreamId) -> bool {
        let Some(rights) = with_added_modules(snapshot, stream) else { return false };
        let outcome = self.load(&snapshot.modules(self.library.clone()), stream, rights).map(drop);
        let (mut prepared, setup) = (self.prepared(), setup_of(rights));
        let is_stale =
            |(known, earlier): &(Setup, Preparation)| *known == setup && (earlier.is_ok() || *earlier == outcome);
        if prepared.iter().any(is_stale) {
            return false;
        }
        prepared.retain(|(known, _)| *known != setup);
        prepared.truncate(MAX_PREPARED - 1);
        prepared.insert(0, (setup, outcome));
        true
    }

    /// The keys of added authenticators that the authority has yet to be given.
    pub fn keys_to_register(&self, snapshot: &Snapshot, stream: StreamId) -> Vec<ToAuthority> {
        let rights = with_added_modules(snapshot, stream).filter(|_| !self.needs_preparing(snapshot, stream));
        let Some(rights) = rights else { return Vec::new() };
        let sealer = self.load(&snapshot.modules(self.library.clone()), stream, rights);
        let keys = sealer.iter().flat_map(|sealer| sealer.signers.added_keys());
        let missing = keys.filter(|(_, name, _)| !rights.registered_keys.contains_key(name));
        missing
            .map(|(_, name, key)| ToAuthority::ModuleKey { stream, name, key, made_from: rights.signing_keys })
            .collect()
    }

    /// Loads the stack of these rights, with a set of filter modules for each view.
    pub(super) fn sealer(
        &self,
        snapshot: &Snapshot,
        stream: StreamId,
        rights: &PublishRights,
    ) -> Result<(Sealer, Vec<Filters>), Unusable> {
        let modules = snapshot.modules(self.library.clone());
        if let Some(added) = rights.stack.first_added() {
            let awaited = Unusable { module: added.name.clone(), obstacle: LoadError::Awaited };
            self.preparation(rights).unwrap_or(Err(awaited))?;
        }
        let mut sealer = self.load(&modules, stream, rights)?;
        sealer.signers.tag_for(rights.pair_keys.iter().chain([&self.named_keys(rights)?.own_pair_key()]));
        // Nothing is signed with a key until subscribers can get it.
        for (layer, name, key) in sealer.signers.added_keys() {
            let obstacle = match rights.registered_keys.get(&name) {
                Some(registered) if *registered == digest(&[&key]) => continue,
                Some(_) => LoadError::Unsupported,
                None => LoadError::Awaited,
            };
            return Err(Unusable { module: layer.name.clone(), obstacle });
        }
        Ok((sealer, rights.views.iter().map(|_| modules.filters(&rights.stack)).collect::<Result<_, _>>()?))
    }

    fn preparation(&self, rights: &PublishRights) -> Option<Preparation> {
        let setup = setup_of(rights);
        self.prepared().iter().find(|(known, _)| *known == setup).map(|(_, outcome)| outcome.clone())
    }

    fn prepared(&self) -> MutexGuard<'_, Vec<(Setup, Preparation)>> {
        self.prepared.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The keys to sign with. A run waits for ones that it lacks, since another process in the home may have made them.
    fn named_keys(&self, rights: &PublishRights) -> Result<SigningKeys, Unusable> {
        let awaited =
            || Unusable { module: "that signs with this node's new keys".into(), obstacle: LoadError::Awaited };
        self.keys().named_by(rights).cloned().ok_or_else(awaited)
    }

    fn load(&self, modules: &Modules, stream: StreamId, rights: &PublishRights) -> Result<Sealer, Unusable> {
        let stack = &rights.stack;
        let (_, transforms) = (modules.filters(stack)?, modules.transforms(stack)?);
        let (authenticators, keys) = (modules.authenticators(stack)?, self.named_keys(rights)?);
        let instance = self.keys().instance().cloned();
        let signers = match instance {
            Some(one) => {
                authenticators.instance_signers([&keys, &one.shared.module_keys], &one.certificates, stream)?
            }
            None => authenticators.signers(&keys, stream)?,
        };
        Ok(Sealer { stack: stack.clone(), transforms, signers })
    }
}

/// How much content one batch may hold. On a carrier, one view's copy of it must fit in a message.
pub(super) fn content_limit(transforms: &Transforms, access: &StreamAccess) -> usize {
    let most = max_content_bytes(transforms);
    let Some(batch_bytes) = access.via.as_ref().map(|via| via.carrier.max_batch_bytes()) else { return most };
    let fits =
        |content: &usize| transforms.max_output(EVENT_OVERHEAD_BYTES + content) + COPY_OVERHEAD_BYTES <= batch_bytes;
    (0..=most).rev().step_by(1 << 10).find(fits).unwrap_or(0)
}

/// The largest event that a run would take. `None` if only a run can tell, since the stack has an added module.
pub fn max_event_bytes(access: &StreamAccess) -> Option<usize> {
    Some(content_limit(&Modules::default().transforms(&access.publish.as_ref()?.stack).ok()?, access))
}

fn setup_of(rights: &PublishRights) -> Setup {
    (rights.stack.clone(), rights.signing_keys)
}

fn with_added_modules(snapshot: &Snapshot, stream: StreamId) -> Option<&PublishRights> {
    snapshot.stream(stream)?.publish.as_ref().filter(|rights| rights.stack.first_added().is_some())
}
