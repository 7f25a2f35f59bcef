//! Trying the keys of a partitioned stream on chunks, whatever view, partition or generation those claim.

use std::collections::BTreeMap;

use sealbus_crypto::batch::{Batch, Chunk, VerifiedBatch};
use sealbus_crypto::stack::Modules;
use sealbus_crypto::{PrefixKey, Stack};
use sealbus_model::Event;
use sealbus_proto::wire::snapshot::Snapshot;

use crate::World;

/// One key from which the keys of chunks can be derived.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct HeldSecret {
    key: PrefixKey,
    stack: Stack,
    /// The length of its prefix.
    depth: usize,
    /// Whether a publisher's id has gone into it.
    is_under_publisher: bool,
    /// Whether it was given for sealing, and not for reading.
    pub(crate) is_for_sealing: bool,
}

impl HeldSecret {
    /// All that a snapshot gives of partitioned streams.
    pub(crate) fn all_in(snapshot: &Snapshot) -> Vec<Self> {
        let mut all = Vec::new();
        for access in &snapshot.config.streams {
            let read = access.read.iter().filter(|read| read.partitions.is_some());
            for held in read.flat_map(|read| &read.keys) {
                let mut add = |key: &PrefixKey, depth, is_under_publisher| {
                    all.push(Self {
                        key: key.clone(),
                        stack: held.stack.clone(),
                        depth,
                        is_under_publisher,
                        is_for_sealing: false,
                    })
                };
                held.key.iter().for_each(|key| add(&key.prefix_key(), 0, false));
                for prefix in &held.prefixes {
                    add(&prefix.key, prefix.path.depth(), false);
                    prefix.of_publishers.iter().for_each(|(.., key)| add(key, prefix.path.depth(), true));
                }
            }
            let Some(rights) = &access.publish else { continue };
            for prefix in rights.views.iter().flat_map(|view| &view.prefixes) {
                let (stack, depth) = (rights.stack.without_filters(), prefix.path.depth());
                all.extend(prefix.key.clone().map(|key| Self {
                    key,
                    stack,
                    depth,
                    is_under_publisher: true,
                    is_for_sealing: true,
                }));
            }
        }
        all
    }

    /// The events of a chunk, if this opens it.
    pub(crate) fn open(&self, batch: &VerifiedBatch<'_>, chunk: &Chunk) -> Option<Vec<Event>> {
        let (header, levels) = (batch.header(), chunk.levels()?);
        let between = |from, to| levels.path.tags().iter().copied().zip(levels.generations).take(to).skip(from);
        let own = usize::from(levels.publisher_depth).max(self.depth);
        let key = match self.is_under_publisher {
            true => self.key.descend(between(self.depth, usize::MAX)),
            false => self
                .key
                .descend(between(self.depth, own))
                .for_publisher(header.signer)
                .descend(between(own, usize::MAX)),
        };
        let transforms = Modules::default().transforms(&self.stack).ok()?;
        batch.open_chunk(chunk, &mut key.cipher(header.run, chunk.header().first, &transforms)).ok()
    }
}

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
