//! Checking a batch without knowing the stack under which it was sealed.

use bytes::Bytes;
use sealbus_crypto::batch::{Batch, VerifiedBatch};
use sealbus_crypto::builtin::{self, pairwise::PairKey};
use sealbus_crypto::module::Kind;
use sealbus_crypto::stack::{Layer, Modules};
use sealbus_crypto::{PublicKeys, SigningKeys, Stack};
use sealbus_model::{RunId, ViewId};

/// How many events one of a member's own runs is proved to have, by a batch that a relay showed. `None` if the batch
/// proves nothing. A count without proof would let a relay make a publisher skip events that were never sealed. Events
/// that a filter dropped are not counted.
pub fn events_proved(evidence: Bytes, run: RunId, own_keys: &SigningKeys, modules: &Modules) -> Option<u64> {
    let batch = Batch::decode(evidence).ok().filter(|batch| batch.header().run == run)?;
    let verified = verify_under_any_stack(&batch, &own_keys.public(), Some(&own_keys.own_pair_key()), modules)?;
    Some(verified.chunk(ViewId::FULL)?.header().end())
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
