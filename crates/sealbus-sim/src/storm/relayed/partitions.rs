//! What a storm adds for a partitioned stream: publishers of prefixes, erasures, and the checks of keys.

use std::collections::BTreeMap;

use sealbus_crypto::batch::{Batch, Chunk};
use sealbus_model::Prefix;

use super::state::{PUBLISHERS, RelayStorm, Revoked};
use crate::names::is_foreign;
use crate::prefix_keys::HeldSecret;
use crate::storm::model::{KV, ModelFilter, Published, require_sealed};

impl RelayStorm<'_> {
    /// The prefixes to which a publisher is limited, if it is.
    pub(super) fn prefixes_of(&self, publisher: &str) -> Option<ModelFilter> {
        match PUBLISHERS.iter().position(|one| *one == publisher).filter(|_| self.model.is_partitioned)? {
            1 => Some(ModelFilter::of_prefixes(1..3, None)),
            3 => Some(ModelFilter::of_prefixes(0..4, Some(0))),
            _ => None,
        }
    }

    /// Erases a random prefix.
    pub(super) fn erase(&mut self) {
        let (kv, unit) = (self.world.rng().u8(KV), Some(self.world.rng().u8(..4)).filter(|unit| *unit < 3));
        if self.lost_state.is_some() || self.world.state().is_recovering() || self.is_erased(kv, unit) {
            return;
        }
        let erased = ModelFilter::of_prefixes(kv..kv + 1, unit);
        let filter = crate::scope(&erased.text(), "").filter.expect("it tests something");
        self.world.change(|draft, stream| draft.erase(stream, &filter).map(drop));
        self.model.erased.push(erased);
        self.note_revoked(Revoked::Prefix(kv, unit));
        self.note("erasure", (kv, unit, self.policy()));
    }

    /// Whether the authority has an order that covers this prefix.
    pub(super) fn is_erased(&self, kv: u8, unit: Option<u8>) -> bool {
        let prefix =
            [kv].into_iter().chain(unit).fold(Prefix::default(), |prefix, value| prefix.child(&value.to_string()));
        self.world.state().stream(self.world.stream.0).expect("the stream").erased_by(&prefix).is_some()
    }

    /// Tries every key that each member has ever held on every chunk that a relay was ever sent. Also checks that no
    /// nonce is used twice, and that no disk has what has been erased.
    pub(super) fn check_partitions(&self) -> Result<(), String> {
        let seen = self.world.relays.values().flat_map(|relay| &relay.seen);
        let batches = BTreeMap::from_iter(seen.map(|batch| (batch.encoded(), batch)));
        let (stacks, mut nonces) = (self.world.stacks_used(), BTreeMap::new());
        let members = Vec::from_iter(self.world.members.iter().map(|(name, member)| {
            // A node that joined after a backup is handed nothing once that has been restored.
            let is_lost = !is_foreign(name) && self.world.state().node(member.agent.identity.id).is_none();
            (
                name,
                member,
                member.agent.snapshot().filter(|_| !is_lost).map(|own| HeldSecret::all_in(own)).unwrap_or_default(),
            )
        }));
        for batch in batches.into_values().filter(|batch| batch.chunks().any(|chunk| chunk.levels().is_some())) {
            require_sealed(batch.encoded())?;
            let verified = self.world.verify(batch, &stacks).ok_or("a batch does not verify")?;
            for chunk in batch.chunks().filter(|chunk| chunk.levels().is_some()) {
                let nonce = (batch.header().run, chunk.header().view, chunk.header().first);
                if nonces.insert(nonce, chunk.ciphertext()).is_some_and(|earlier| earlier != chunk.ciphertext()) {
                    return Err(format!("two chunks were sealed as {nonce:?}"));
                }
                let mut last = None;
                for (name, member, current) in &members {
                    for secret in &member.prefix_keys {
                        let Some(events) = secret.open(&verified, chunk) else { continue };
                        if secret.is_for_sealing {
                            let is_own = member.agent.identity.id == batch.header().signer;
                            is_own
                                .then_some(())
                                .ok_or_else(|| format!("{name} can open what another has published"))?;
                            continue;
                        }
                        for event in &events {
                            let permitted = self.model.identify_opened(name, event);
                            let published =
                                permitted.map_err(|failure| format!("{name} holds a key to too much: {failure}"))?;
                            if current.contains(secret) && !self.model.is_still_granted(name, published, event) {
                                return Err(format!("{name} is still handed the key to {published:?}"));
                            }
                            last = Some(published);
                        }
                    }
                }
                last.map_or(Ok(()), |published| self.check_erased(batch, chunk, published))?;
            }
        }
        Ok(())
    }

    fn check_erased(&self, batch: &Batch, chunk: &Chunk, published: &Published) -> Result<(), String> {
        let is_erased = self.is_erased(published.reading.kv, published.reading.unit);
        match chunk.ciphertext().filter(|bytes| is_erased && self.world.is_on_a_disk(bytes)) {
            Some(_) => {
                Err(format!("{published:?}, in batch {}, was erased and is still on a disk", batch.header().number))
            }
            None => Ok(()),
        }
    }
}
