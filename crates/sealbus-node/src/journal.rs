//! Saving a lease as the deltas that changed it, so that a renewal or a small change does not rewrite a large file.
//!
//! The journal lies beside the lease. Each record is its length in four bytes, and then a stored [`Record`].
//! Only the process that wrote the lease appends, and writing the lease removes the journal. A third file holds the
//! journal's [`Mark`].

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::Arc;

use sealbus_model::Time;
use sealbus_net::files;
use sealbus_proto::link::Lease;
use sealbus_proto::wire::snapshot::{Delta, PolicyHead};
use sealbus_proto::wire::stored::{Stored, StoredError};
use serde::{Deserialize, Serialize};

/// The deltas of one save, and the clock at that time.
#[derive(Serialize, Deserialize)]
struct Record {
    deltas: Vec<Delta>,
    clock_offset: i64,
    booted_at: Option<Time>,
}

impl Stored for Record {
    const KIND: [u8; 4] = *b"ldlt";
}

/// How far the journal reached at its last change that was more than a renewal. Without it, damage to the journal's end
/// would pass for a torn append, and could undo a revocation.
#[derive(PartialEq, PartialOrd, Serialize, Deserialize)]
pub(crate) struct Mark {
    epoch: Time,
    revision: u64,
}

impl Stored for Mark {
    const KIND: [u8; 4] = *b"lmrk";
}

impl Mark {
    fn of(Lease { snapshot, .. }: &Lease) -> Self {
        Self { epoch: PolicyHead::rank_of(&snapshot.head).epoch, revision: snapshot.revision }
    }
}

/// What one process has saved. It may append for as long as the files are as it left them.
pub(crate) struct Journal {
    saved: Lease,
    /// The length and the checksum of the lease's file.
    base: (u64, [u8; 4]),
    length: u64,
}

impl Journal {
    /// Begins the journal of a lease that has just been written to `base`.
    pub(crate) fn begin(saved: &Lease, base: &Path) -> io::Result<Self> {
        Ok(Self { saved: saved.clone(), base: length_and_checksum(base)?, length: 0 })
    }

    /// Appends the deltas that lead to `lease`, durably. Returns `None` if the whole lease must be written.
    pub(crate) fn append(self, lease: &Lease, deltas: Vec<Delta>, [base, path, mark]: [&Path; 3]) -> Option<Self> {
        let earlier = &self.saved.snapshot;
        let follows = deltas.first()?.base == (earlier.revision, earlier.issued_at) && lease.supersedes(&self.saved);
        (follows && deltas.iter().all(|delta| delta.leaves_secrets_of(earlier))).then_some(())?;
        let is_relay = !earlier.config.carried.is_empty();
        let is_change = deltas.iter().any(|delta| !delta.is_renewal() || (is_relay && delta.head.is_some()));
        let record = Record { deltas, clock_offset: lease.clock_offset, booted_at: lease.booted_at }.to_stored();
        let framed = [&u32::try_from(record.len()).ok()?.to_be_bytes(), record.as_slice()].concat();
        let length = self.length + framed.len() as u64;
        let is_untouched = length_and_checksum(base).ok()? == self.base
            && fs::metadata(path).map_or(0, |file| file.len()) == self.length;
        (is_untouched && length <= self.base.0).then_some(())?;
        let written = match self.length {
            0 => files::replace(path, &framed),
            _ => files::private().append(true).open(path).and_then(|mut file| {
                file.write_all(&framed)?;
                file.sync_data()
            }),
        };
        let marked =
            written.and_then(|()| if is_change { files::replace(mark, &Mark::of(lease).to_stored()) } else { Ok(()) });
        if marked.is_err() {
            // The lease would otherwise seem to have been saved.
            let _ = files::private().write(true).open(path).and_then(|file| file.set_len(self.length));
        }
        marked.ok().map(|()| Self { saved: lease.clone(), length, ..self })
    }
}

/// Brings a lease up to date. It stops at a record that is damaged or is of another lease, and fails if that is short
/// of the mark.
pub(crate) fn replay(mut lease: Lease, mut journal: &[u8], mark: Option<Mark>) -> Result<Lease, StoredError> {
    while let Some((length, rest)) = journal.split_first_chunk() {
        let (stored, later) = rest.split_at(rest.len().min(u32::from_be_bytes(*length) as usize));
        let Record { deltas, clock_offset, booted_at } = match Record::from_stored(stored) {
            Ok(record) => record,
            Err(newer @ StoredError::Newer(_)) => return Err(newer),
            Err(_) => break,
        };
        let applied =
            deltas.into_iter().try_fold(lease.snapshot.clone(), |base, delta| delta.apply(&base).map(Arc::new));
        let Ok(snapshot) = applied else { break };
        (lease, journal) = (Lease { snapshot, clock_offset, booted_at, is_behind: false }, later);
    }
    if mark.is_some_and(|mark| Mark::of(&lease) < mark) { Err(StoredError::Damaged) } else { Ok(lease) }
}

fn length_and_checksum(path: &Path) -> io::Result<(u64, [u8; 4])> {
    let (mut file, mut checksum) = (File::open(path)?, [0; 4]);
    let length = file.seek(SeekFrom::End(-4))? + 4;
    file.read_exact(&mut checksum).map(|()| (length, checksum))
}
