//! Trying the prefix keys that members have held on all that relays have seen.

use std::collections::BTreeMap;

use sealbus_crypto::Stack;
use sealbus_crypto::batch::{Batch, Chunk, VerifiedBatch};
use sealbus_crypto::stack::Modules;
use sealbus_model::Event;

use crate::World;

impl World {
    /// Verifies a batch that one of the members has signed, under one of these stacks.
    pub(crate) fn verify<'a>(&self, batch: &'a Batch, stacks: &[Stack]) -> Option<VerifiedBatch<'a>> {
        let signer = self.members.values().find(|member| member.agent.identity.id == batch.header().signer)?;
        stacks.iter().find_map(|stack| signer.verify(batch, &Modules::default().authenticators(stack).ok()?))
    }

    /// The stacks of all the keys of partitions that any member has held.
    pub(crate) fn stacks_used(&self) -> Vec<Stack> {
        let mut stacks = Vec::<Stack>::new();
        for secret in self.members.values().flat_map(|member| &member.prefix_keys) {
            (!stacks.contains(&secret.stack)).then(|| stacks.push(secret.stack.clone()));
        }
        stacks
    }

    /// The events of a partitioned stream that some key opens which a member has ever held, as reader or publisher.
    pub fn events_opened_by(&self, member: &str) -> Vec<Event> {
        self.open_all(member, |_| true)
    }

    /// Those of them whose ciphertext is on some relay's disk.
    pub fn events_on_disks(&self, member: &str) -> Vec<Event> {
        self.open_all(member, |chunk| {
            chunk.ciphertext().is_some_and(|bytes| self.is_on_a_disk(&bytes[..bytes.len().min(24)]))
        })
    }

    fn open_all(&self, member: &str, is_wanted: impl Fn(&Chunk) -> bool) -> Vec<Event> {
        let (stacks, secrets) = (self.stacks_used(), &self.members[member].prefix_keys);
        let opened = |batch: &Batch| {
            let verified = self.verify(batch, &stacks).expect("a real batch");
            let opened = batch
                .chunks()
                .filter(|chunk| is_wanted(chunk))
                .filter_map(|chunk| secrets.iter().find_map(|secret| secret.open(&verified, chunk)));
            Vec::from_iter(opened.flatten())
        };
        let seen = self
            .relays
            .values()
            .flat_map(|relay| &relay.seen)
            .filter(|batch| batch.chunks().any(|chunk| chunk.levels().is_some()));
        let batches = BTreeMap::from_iter(seen.map(|batch| ((batch.header().run, batch.header().number), batch)));
        batches.into_values().flat_map(opened).collect()
    }

    /// Whether any relay's disk has these bytes.
    pub(crate) fn is_on_a_disk(&self, bytes: &[u8]) -> bool {
        let holds =
            |(file, _): &(Vec<u8>, _)| file.windows(bytes.len()).any(|window| window[0] == bytes[0] && window == bytes);
        self.relays.values().any(|relay| relay.disk.0.borrow().files.values().any(holds))
    }
}
