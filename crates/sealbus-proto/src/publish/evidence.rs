//! Checking a batch without knowing the stack under which it was sealed.

use bytes::Bytes;
use sealbus_crypto::batch::{Batch, VerifiedBatch};
use sealbus_crypto::builtin::{self, pairwise::PairKey};
use sealbus_crypto::module::Kind;
use sealbus_crypto::stack::{Layer, Modules};
use sealbus_crypto::{PublicKeys, Stack};
use sealbus_model::{RunId, ViewId};

use super::keys::PublisherKeys;

/// How many events one of a member's own runs is proved to have, by a batch that a relay showed. `None` if the batch
/// proves nothing. A count without proof would let a relay make a publisher skip events that were never sealed. Events
/// that a filter dropped are not counted.
pub fn events_proved(evidence: Bytes, run: RunId, own_keys: &PublisherKeys, modules: &Modules) -> Option<u64> {
    let batch = Batch::decode(evidence).ok().filter(|batch| batch.header().run == run)?;
    let last = verify_own(&batch, own_keys, modules)?.chunks().rfind(|chunk| chunk.header().view == ViewId::FULL);
    Some(last?.header().end())
}

/// Verifies a batch as one of this publisher's own, which it may have signed with keys that it has since replaced.
pub(super) fn verify_own<'a>(batch: &'a Batch, keys: &PublisherKeys, modules: &Modules) -> Option<VerifiedBatch<'a>> {
    keys.verifiers(batch.header().policy)
        .find_map(|(public, pair_key)| verify_under_any_stack(batch, &public, Some(&pair_key), modules))
}

/// Verifies a batch with any built-in authenticator that is not banned, since the stream's stack may have changed after
/// it was sealed.
pub(crate) fn verify_under_any_stack<'a>(
    batch: &'a Batch,
    keys: &PublicKeys,
    pair_key: Option<&PairKey>,
    modules: &Modules,
) -> Option<VerifiedBatch<'a>> {
    builtin::ALL.iter().filter(|module| module.kind == Kind::Authentication).find_map(|module| {
        let stack = Stack::try_from(vec![Layer::default_cipher(), Layer::built_in(module.name, module.kind)]).ok()?;
        batch.verify_as_reader(keys, pair_key, &modules.authenticators(&stack).ok()?).ok()
    })
}
