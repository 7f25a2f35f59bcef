//! Streams whose stack has `pairwise-mac`, under which a batch convinces only those who were readers when it was sealed.

use sealbus_crypto::builtin::pairwise::{MAX_READERS, PairKey, ReaderKey};
use sealbus_model::{Grant, NodeId, ViewId};

use super::draft::Draft;
use super::reconcile::readers_wanted;
use super::records::{KeyVersion, Stream, ViewRecord};
use super::refused::{PolicyError, require};

impl Stream {
    pub(super) fn reader_key(&self, key: &KeyVersion, reader: NodeId) -> Option<ReaderKey> {
        key.stack.is_pairwise().then(|| ReaderKey::derive(&self.pseudonym_seed, &key.key, reader))
    }

    /// For each reader, under the present key of the view that it reads.
    pub(super) fn pair_keys(&self, publisher: NodeId) -> Vec<PairKey> {
        if !self.settings.stack.is_pairwise() {
            return Vec::new();
        }
        let present = |view: ViewId| self.views.get(&view)?.keys.last();
        let reader_keys = self
            .readers
            .iter()
            .filter_map(|(id, reader)| self.reader_key(present(reader.present()?.interval.view)?, *id));
        reader_keys.map(|key| key.for_publisher(publisher)).collect()
    }
}

impl ViewRecord {
    /// The oldest key from which on a newcomer can verify all that was sealed.
    pub(super) fn first_provable_key(&self) -> Option<&KeyVersion> {
        self.keys.iter().rev().take_while(|key| !key.stack.is_pairwise()).last()
    }
}

impl Draft<'_> {
    /// Only steps that give access, or change a stream, check this.
    pub(super) fn require_fit_for_pairwise(&self, stream: &Stream) -> Result<(), PolicyError> {
        if !stream.settings.stack.is_pairwise() {
            return Ok(());
        }
        require(
            stream.settings.is_relayed(),
            "pairwise-mac is for streams on relays: a broker, a mesh and a carrier each need a signature",
        )?;
        let has_history = |grant: &Grant| grant.history && grant.stream == stream.name;
        require(
            !self.state.grants(self.now).any(has_history),
            "under pairwise-mac a new reader cannot verify earlier events, so no grant on the stream can have --history; \
             `sealbus grants` shows any that has, and --replace gives it again without",
        )?;
        // Another domain can take the count past the limit. That must not stop steps which add no reader.
        let earlier = self.before.stream(stream.id).filter(|earlier| earlier.settings.stack.is_pairwise());
        let limit = earlier.map_or(0, |earlier| readers_wanted(&self.before, earlier, self.now)).max(MAX_READERS);
        match readers_wanted(&self.state, stream, self.now) > limit {
            true => Err(PolicyError::TooManyReaders(stream.name.clone())),
            false => Ok(()),
        }
    }
}
