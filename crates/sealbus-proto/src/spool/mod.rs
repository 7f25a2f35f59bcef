//! The spool's state machine: events wait on a publisher's disk until some run has had them acknowledged.
//!
//! Events are kept as they were given, so each is sealed under the policy in force when it is sent. Every entry has an
//! index, and a run numbers them in the same order. So a relay's proof of how far a run came says where to go on.
//!
//! Events stay in memory for a moment first. Those that are acknowledged within it are never written.
//!
//! A driver passes events to [`Spool::push`], and runs each job from [`Spool::poll_write`]. Meanwhile it:
//!
//! 1. Asks every relay about [`Spool::unsettled_run`], and passes the answers to [`Spool::handle_proof`], until
//!    [`Spool::settle`] succeeds.
//! 2. Starts a run, and names it to [`Spool::begin_run`].
//! 3. Gives the run all of [`Spool::next_entries`], with the jobs of [`Spool::poll_read`], and passes on its
//!    acknowledgements. If the run cannot go on, it calls [`Spool::abandon_run`] and begins again.

mod block;
mod delivery;
mod erasing;
mod files;
mod writes;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::ops::Range;

use block::Marks;
use files::{Folder, SpoolFile};
use sealbus_crypto::Secret;
use sealbus_crypto::exchange::Envelope;
use sealbus_model::{Event, NodeId, Time};

use crate::log::Disk;
use crate::wire::snapshot::{Generation, SortedList};

pub use block::Entry;
pub use erasing::{SpoolErased, SpoolErasure};
pub use files::{SpoolEntries, SpoolRead, SpoolWrite, SpoolWritten};
pub use writes::WRITE_INTERVAL;

/// The most that waits in memory.
const MEMORY_BYTES: u64 = 16 << 20;
/// The most gaps that are left out of the count of pending events.
const MAX_GAPS: usize = 256;
const UNREADABLE: &str = "nothing in this spool decrypts, so it is another home's, or is damaged throughout; move \
                          the folder back to that home, or out of this one";

/// The events that one publisher has taken for one stream, and has yet to get acknowledged.
pub struct Spool<D> {
    folder: Folder<D>,
    limit_bytes: u64,
    files: VecDeque<SpoolFile>,
    disk_bytes: u64,
    /// Whether the next block needs a new file, since the last may end in part of one.
    needs_file: bool,
    /// The entries that are neither written nor acknowledged. The first has the index `safe_to`.
    recent: VecDeque<Recent>,
    recent_bytes: u64,
    safe_to: u64,
    end: u64,
    /// The indexes of the pending entries that are not events.
    gaps: Vec<Range<u64>>,
    /// The index after all that any run has been given.
    given_to: u64,
    /// Whether the last attempt to deliver failed, or the run has no relay.
    is_offline: bool,
    marks: Marks,
    /// Whether the closing of the spool has yet to be written.
    is_closing: bool,
    /// The marks that are on disk, and when a write last began.
    saved: Marks,
    written_at: Time,
    /// The index after the entries that are being written, if a job is under way.
    writing_to: Option<u64>,
    has_failed: bool,
    /// The index before which a caller waits for entries to be safe.
    urgent_to: u64,
    delivery: Delivery,
    /// How many events have been dropped for lack of room since it was opened, and how many found damaged.
    dropped: u64,
    damaged: u64,
    /// The generations whose erasures it has carried out.
    erased: SortedList<Generation>,
}

/// An entry in memory, with its index and when it came.
struct Recent {
    entry: Entry,
    index: u64,
    at: Time,
}

/// The stage that delivery has reached.
enum Delivery {
    /// An earlier run may have stored entries. These relays have said how many, the first of them at this time.
    Unsettled(BTreeMap<NodeId, u64>, Option<Time>),
    AwaitingRun,
    /// A run is being given the entries from the index `next` on. `loaded` has the first, if they are not in memory.
    Running {
        next: u64,
        loaded: VecDeque<Entry>,
    },
}

/// The error for an event for which the spool had no room. It has been counted, and subscribers will get a gap.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Overflow;

impl<D: Disk> Spool<D> {
    /// Opens a spool, or makes one, and records on disk that it is in use.
    pub fn open(disk: D, key: &Secret, limit_bytes: u64, now: Time) -> io::Result<Self> {
        let mut spool = Self::load(disk, key, limit_bytes, now)?;
        let job = spool.write(now, true);
        let name = job.file.name();
        // A full disk may still take an empty file, which shows as well that the spool was not closed.
        spool.handle_written(job.run()).or_else(|_| spool.folder.disk.replace(&name, &[])).map(|()| spool)
    }

    /// How many events a spool's files have yet to deliver. It changes nothing, so another process may be using them.
    pub fn count_pending(disk: D, key: &Secret) -> io::Result<u64> {
        Self::load(disk, key, 0, Time::MIN).map(|spool| spool.pending_events(0))
    }

    /// Fails if nothing decrypts. Those files would be removed, and the home that wrote them may still deliver them.
    fn load(disk: D, key: &Secret, limit_bytes: u64, now: Time) -> io::Result<Self> {
        let folder = Folder { disk, key: Envelope::new(key).into() };
        let mut files: Vec<SpoolFile> = folder.disk.list()?.into_iter().filter_map(SpoolFile::parse).collect();
        files.sort_unstable();
        let (mut marks, mut end, mut gaps) = (Marks { is_closed: true, ..Marks::default() }, 0, Vec::new());
        let mut has_block = false;
        for (later, file) in files.iter().rev().enumerate() {
            (marks.is_closed, end) = (false, end.max(file.first));
            if let Some(last) = folder.read(file)?.pop() {
                (marks, end) =
                    (Marks { is_closed: last.marks.is_closed && later == 0, ..last.marks }, end.max(last.end()));
                gaps = last.gaps.iter().map(|gap| gap.start..gap.end.min(end)).filter(|gap| !gap.is_empty()).collect();
                has_block = true;
                break;
            }
        }
        // The folder is listed again, since a process that is using it may have removed what was not found.
        let is_unread = |file: SpoolFile| file.bytes > 0 && files.contains(&file);
        if !has_block && folder.disk.list()?.into_iter().filter_map(SpoolFile::parse).any(is_unread) {
            return Err(io::Error::new(io::ErrorKind::InvalidData, UNREADABLE));
        }
        let mut spool = Self {
            folder,
            limit_bytes,
            files: files.into(),
            disk_bytes: 0,
            needs_file: true,
            recent: VecDeque::new(),
            recent_bytes: 0,
            safe_to: end.max(marks.done),
            end: end.max(marks.done),
            gaps,
            given_to: 0,
            is_offline: false,
            marks: Marks { is_closed: false, ..marks },
            is_closing: false,
            saved: Marks { is_closed: true, ..marks },
            written_at: now,
            writing_to: None,
            has_failed: false,
            urgent_to: 0,
            delivery: Delivery::AwaitingRun,
            dropped: 0,
            damaged: 0,
            erased: SortedList::default(),
        };
        spool.abandon_run();
        // The run may have had entries that were never written, whose indexes are now given to others.
        spool.marks.run.iter_mut().for_each(|run| run.end = run.end.min(spool.end));
        if !marks.is_closed {
            spool.add(Entry::Interrupted, now);
        }
        Ok(spool)
    }

    /// Whether `push` may be called. A full spool makes its publisher wait only while it [`Self::is_draining`].
    pub fn is_ready(&self) -> bool {
        let is_writing_out = self.recent_bytes >= MEMORY_BYTES && !self.has_failed;
        !self.is_full() || !(is_writing_out || self.is_draining() || self.has_spent_files())
    }

    /// Takes an event, which must have its time. If the spool is full, it counts the event and drops it.
    pub fn push(&mut self, event: Event, now: Time) -> Result<(), Overflow> {
        if !self.is_full() {
            self.add(Entry::Event(event), now);
            return Ok(());
        }
        let is_open = self.given_to.max(self.writing_to.unwrap_or(0)) < self.end;
        match self.recent.back_mut() {
            Some(Recent { entry: Entry::Dropped(count), .. }) if is_open && *count < u32::MAX => {
                *count += 1;
                self.add_gap(self.end..self.end + 1);
                self.end += 1;
            }
            _ => self.add(Entry::Dropped(1), now),
        }
        self.dropped += 1;
        Err(Overflow)
    }

    /// Takes up the index of an event whose partition has been erased.
    pub fn push_erased(&mut self, now: Time) {
        self.add(Entry::Erased, now);
    }

    /// Has all that was pushed written without delay. It is safe once [`Self::safe_to`] reaches the index returned.
    pub fn hurry(&mut self) -> u64 {
        self.urgent_to = self.end;
        self.end
    }

    /// Notes that nothing more will be pushed. It is on disk once [`Self::is_closed`].
    pub fn close(&mut self) {
        (self.marks.is_closed, self.is_closing, self.urgent_to) = (true, true, self.end);
    }

    pub fn is_closed(&self) -> bool {
        self.saved == self.marks && self.saved.is_closed && self.writing_to.is_none()
    }

    /// Removes the files of a spool that takes no more, if all in it has been delivered.
    pub fn remove_if_empty(&mut self) -> io::Result<()> {
        if self.pending() == 0 && self.marks.is_closed && self.writing_to.is_none() {
            self.folder.disk.remove_all()
        } else {
            Ok(())
        }
    }

    /// The index before which every entry is on disk or acknowledged.
    pub fn safe_to(&self) -> u64 {
        self.safe_to
    }

    /// The index before which every entry is acknowledged.
    pub fn done(&self) -> u64 {
        self.marks.done
    }

    /// The index of the next entry to be pushed.
    pub fn end(&self) -> u64 {
        self.end
    }

    /// How many entries have yet to be acknowledged.
    pub fn pending(&self) -> u64 {
        self.end - self.marks.done
    }

    /// How many events from this index on have yet to be acknowledged.
    pub fn pending_events(&self, from: u64) -> u64 {
        let from = from.max(self.marks.done);
        let gaps = self.gaps.iter().map(|gap| gap.end.saturating_sub(gap.start.max(from)));
        gaps.fold(self.end.saturating_sub(from), u64::saturating_sub)
    }

    pub fn dropped(&self) -> u64 {
        self.dropped
    }

    pub fn damaged(&self) -> u64 {
        self.damaged
    }

    /// Whether `push` would drop an event.
    pub fn is_full(&self) -> bool {
        self.recent_bytes >= MEMORY_BYTES
            || (self.disk_bytes + self.recent_bytes >= self.limit_bytes && self.pending() > 0)
    }

    fn add(&mut self, entry: Entry, now: Time) {
        let index = self.end;
        let is_gap = !entry.is_event() && entry != Entry::Erased;
        is_gap.then(|| self.add_gap(index..index + entry.width()));
        (self.recent_bytes, self.end) = (self.recent_bytes + entry.weight(), index + entry.width());
        self.recent.push_back(Recent { entry, index, at: now });
    }

    fn add_gap(&mut self, indexes: Range<u64>) {
        self.gaps.retain(|gap| gap.end > self.marks.done);
        let start = self.gaps.pop_if(|last| last.end == indexes.start).map_or(indexes.start, |last| last.start);
        self.gaps.extend((self.gaps.len() < MAX_GAPS).then_some(start..indexes.end));
    }

    /// Drops the entries before this index from memory, since they are written or acknowledged.
    fn forget_before(&mut self, index: u64) {
        while let Some(safe) = self.recent.pop_front_if(|one| one.index + one.entry.width() <= index) {
            self.recent_bytes -= safe.entry.weight();
        }
        self.safe_to = self.recent.front().map_or(self.end, |one| one.index);
    }
}
