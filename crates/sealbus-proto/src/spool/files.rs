//! A spool's files, and the jobs that write and read them.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use sealbus_crypto::exchange::Envelope;

use super::block::{Block, Entry};
use crate::log::Disk;

/// One file of a spool. Its entries have indexes from `first` to before the next file's `first`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SpoolFile {
    pub(super) number: u64,
    pub(super) first: u64,
    pub(super) bytes: u64,
}

/// A spool's folder, with its key.
#[derive(Clone)]
pub(super) struct Folder<D> {
    pub(super) disk: D,
    pub(super) key: Arc<Envelope>,
}

/// A write of one block. It borrows nothing, so the spool takes events while it runs.
pub struct SpoolWrite<D> {
    pub(super) folder: Folder<D>,
    /// The file to append to, which is made if it has no bytes.
    pub(super) file: SpoolFile,
    pub(super) block: Block,
    /// The files of which all has been acknowledged.
    pub(super) spent: Vec<SpoolFile>,
    /// The outcome of `append`, once that has run.
    pub(super) appended: Option<io::Result<u64>>,
}

/// What a [`SpoolWrite`] has done.
pub struct SpoolWritten {
    pub(super) file: SpoolFile,
    pub(super) block: Block,
    pub(super) spent: usize,
    /// How many bytes it has added durably.
    pub(super) outcome: io::Result<u64>,
}

/// A read of the entries with some indexes, from one file.
pub struct SpoolRead<D> {
    pub(super) folder: Folder<D>,
    pub(super) file: SpoolFile,
    pub(super) indexes: Range<u64>,
}

/// The entries that a [`SpoolRead`] has found, from the index `first` on.
pub struct SpoolEntries {
    pub(super) first: u64,
    pub(super) entries: Vec<Entry>,
    /// How many are missing from the file, and so are given as dropped.
    pub(super) damaged: u64,
}

impl SpoolFile {
    pub(super) fn name(&self) -> String {
        format!("{:016x}-{:016x}.spool", self.number, self.first)
    }

    pub(super) fn parse((name, bytes): (String, u64)) -> Option<Self> {
        let (number, first) = name.strip_suffix(".spool")?.split_once('-')?;
        let parse = |hex| u64::from_str_radix(hex, 16).ok().filter(|value| *value < 1 << 62);
        Some(Self { number: parse(number)?, first: parse(first)?, bytes })
    }
}

impl<D: Disk> Folder<D> {
    /// The blocks of a file that can be read. It fails for a file that a later release wrote.
    pub(super) fn read(&self, file: &SpoolFile) -> io::Result<Vec<Block>> {
        let bytes = match self.disk.read(&file.name(), 0, usize::MAX) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            bytes => bytes?,
        };
        let blocks = Block::decode_all(&bytes, &self.key);
        match blocks.is_empty() && Block::is_newer(&bytes) {
            true => Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "a later release of Sealbus wrote it; upgrade to read it",
            )),
            false => Ok(blocks),
        }
    }
}

impl<D: Disk> SpoolWrite<D> {
    /// Does the first part of the job: it writes the block, and does not make it durable.
    pub fn append(&mut self) {
        let (Folder { disk, key }, name) = (&self.folder, self.file.name());
        self.appended.get_or_insert_with(|| {
            let encoded = self.block.encode(key);
            let written =
                if self.file.bytes == 0 { disk.replace(&name, &encoded) } else { disk.append(&name, &[&encoded]) };
            written.map(|()| encoded.len() as u64)
        });
    }

    /// Does the job, or the rest of it. Pass the result to [`super::Spool::handle_written`].
    pub fn run(mut self) -> SpoolWritten {
        self.append();
        let disk = &self.folder.disk;
        let outcome = self.appended.unwrap_or(Ok(0)).and_then(|bytes| disk.sync(&self.file.name()).map(|()| bytes));
        // They go after a failure too, since that frees space on a full disk.
        let is_gone = |file: &&SpoolFile| {
            disk.remove(&file.name()).err().is_none_or(|error| error.kind() == io::ErrorKind::NotFound)
        };
        SpoolWritten {
            file: self.file,
            block: self.block,
            spent: self.spent.iter().take_while(is_gone).count(),
            outcome,
        }
    }
}

impl<D: Disk> SpoolRead<D> {
    /// Does the job. Pass the result to [`super::Spool::handle_read`].
    pub fn run(self) -> io::Result<SpoolEntries> {
        let (mut found, mut next) =
            (SpoolEntries { first: self.indexes.start, entries: Vec::new(), damaged: 0 }, self.indexes.start);
        for block in self.folder.read(&self.file)? {
            let mut index = block.first;
            for entry in block.entries {
                let (start, end) = (index, (index + entry.width()).min(self.indexes.end));
                index += entry.width();
                if end > next.max(start) {
                    found.add_missing(next..start);
                    let left = (end - next.max(start)) as u32;
                    found.entries.push(if let Entry::Dropped(_) = entry { Entry::Dropped(left) } else { entry });
                    next = end;
                }
            }
        }
        found.add_missing(next..self.indexes.end);
        Ok(found)
    }
}

impl SpoolEntries {
    fn add_missing(&mut self, indexes: Range<u64>) {
        let count = indexes.end.saturating_sub(indexes.start);
        self.damaged += count;
        let piece = |start: u64| Entry::Dropped((count - start).min(u32::MAX.into()) as u32);
        self.entries.extend((0..count).step_by(u32::MAX as usize).map(piece));
    }
}
