//! Trying the keys of a partitioned stream on chunks, whatever view, partition or generation those claim.

use sealbus_crypto::batch::{Chunk, VerifiedBatch};
use sealbus_crypto::stack::Modules;
use sealbus_crypto::{PrefixKey, Stack};
use sealbus_model::Event;
use sealbus_proto::wire::snapshot::Snapshot;

/// One key from which the keys of chunks can be derived.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct HeldSecret {
    key: PrefixKey,
    pub(crate) stack: Stack,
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
