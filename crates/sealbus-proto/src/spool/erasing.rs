//! Taking the events of erased partitions out of a spool.

use std::io;

use sealbus_model::Event;

use super::files::{Folder, SpoolFile};
use super::{Delivery, Spool};
use crate::log::Disk;
use crate::publish::is_erased;
use crate::wire::snapshot::{Generation, Keyed, PublishRights, SortedList};

/// A rewriting of a spool's files. No write may begin until the spool has been given its result.
pub struct SpoolErasure<D> {
    folder: Folder<D>,
    files: Vec<SpoolFile>,
    rights: PublishRights,
}

/// What a [`SpoolErasure`] has done.
pub struct SpoolErased {
    /// How many events it took out of the files.
    pub events: u64,
    files: Vec<SpoolFile>,
    outcome: io::Result<SortedList<Generation>>,
}

impl<D: Disk> Spool<D> {
    /// If these rights have an erasure that is new to it, drops those events from memory, and returns the job that
    /// drops them from its files. Call it before each [`Self::poll_write`].
    pub fn poll_erase(&mut self, rights: &PublishRights) -> Option<SpoolErasure<D>> {
        let generations = &rights.partitions.as_ref().filter(|_| self.writing_to.is_none())?.generations;
        let is_new =
            |one: &Generation| one.is_erased && !self.erased.get(one.key()).is_some_and(|known| known.is_erased);
        if !generations.not_shared_with(&self.erased).any(is_new) {
            self.erased = generations.clone();
            return None;
        }
        let is_erased = |event: &Event| is_erased(event, rights);
        self.recent.iter_mut().for_each(|one| _ = one.entry.erase_if(is_erased));
        self.recent_bytes = self.recent.iter().map(|one| one.entry.weight()).sum();
        if let Delivery::Running { loaded, .. } = &mut self.delivery {
            loaded.iter_mut().for_each(|entry| _ = entry.erase_if(is_erased));
        }
        Some(SpoolErasure {
            folder: self.folder.clone(),
            files: self.files.iter().copied().collect(),
            rights: rights.clone(),
        })
    }

    /// Takes the result of that job. After an error the job is given again.
    pub fn handle_erased(&mut self, SpoolErased { files, outcome, .. }: SpoolErased) -> io::Result<()> {
        (self.disk_bytes, self.files) = (files.iter().map(|file| file.bytes).sum(), files.into());
        outcome.map(|erased| self.erased = erased)
    }
}

impl<D: Disk> SpoolErasure<D> {
    /// Does the job. Pass the result to [`Spool::handle_erased`].
    pub fn run(self) -> SpoolErased {
        let (Self { folder, mut files, rights }, mut events) = (self, 0);
        let rewrite = |file: &mut SpoolFile| {
            let mut blocks = folder.read(file)?;
            let entries = blocks.iter_mut().flat_map(|block| &mut block.entries);
            let count: u64 = entries.map(|entry| u64::from(entry.erase_if(|event| is_erased(event, &rights)))).sum();
            if count > 0 {
                let encoded = Vec::from_iter(blocks.iter().flat_map(|block| block.encode(&folder.key)));
                folder.disk.replace(&file.name(), &encoded)?;
                (file.bytes, events) = (encoded.len() as u64, events + count);
            }
            Ok(())
        };
        let outcome = files.iter_mut().try_for_each(rewrite);
        SpoolErased {
            events,
            files,
            outcome: outcome.map(|()| rights.partitions.map(|own| own.generations).unwrap_or_default()),
        }
    }
}
