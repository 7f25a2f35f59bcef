//! Deciding what a spool writes, and when.

use std::io;
use std::time::Duration;

use sealbus_model::Time;

use super::block::{Block, Entry, Marks, count_within};
use super::files::{SpoolFile, SpoolWrite, SpoolWritten};
use super::{MEMORY_BYTES, Recent, Spool};
use crate::log::Disk;

/// How long an event waits in memory for its acknowledgement, before it is written.
const WRITE_DELAY: Duration = Duration::from_millis(250);
/// The least time between two writes that are not urgent. Call `poll_write` at least this often.
pub const WRITE_INTERVAL: Duration = Duration::from_millis(100);
/// How often the marks are written if nothing else is, and a failed write is tried again.
const MARK_INTERVAL: Duration = Duration::from_secs(1);
/// The size of a file, and of a write, unless the spool is small.
const FILE_BYTES: u64 = 2 << 20;

impl<D: Disk> Spool<D> {
    /// Returns the next write, if one is due and none is under way.
    pub fn poll_write(&mut self, now: Time) -> Option<SpoolWrite<D>> {
        let waited = now.distance(self.written_at);
        // A count of dropped events that is still growing waits. If the process is killed, a gap covers it anyway.
        let is_old = |Recent { entry, at, .. }: &Recent| {
            now.distance(*at) >= WRITE_DELAY && (self.recent.len() > 1 || !matches!(entry, Entry::Dropped(_)))
        };
        let is_urgent = self.safe_to < self.urgent_to
            || Marks { done: self.saved.done, ..self.marks } != self.saved
            || self.is_closing
            || (self.recent_bytes >= MEMORY_BYTES && !self.is_draining())
            || (self.is_full() && self.has_spent_files());
        let is_late = self.recent.front().is_some_and(is_old)
            && (waited >= WRITE_INTERVAL || self.recent_bytes >= self.file_bytes());
        let is_due = match self.has_failed {
            true => waited >= MARK_INTERVAL,
            false => is_urgent || is_late || (self.marks != self.saved && waited >= MARK_INTERVAL),
        };
        let takes_entries =
            is_late || self.has_failed || self.safe_to < self.urgent_to || self.recent_bytes >= MEMORY_BYTES;
        (is_due && self.writing_to.is_none()).then(|| self.write(now, takes_entries))
    }

    /// Takes the result of a write. After an error the entries stay in memory, and the write is tried again.
    pub fn handle_written(&mut self, SpoolWritten { file, block, spent, outcome }: SpoolWritten) -> io::Result<()> {
        self.files.drain(..spent);
        (self.writing_to, self.has_failed, self.needs_file) = (None, outcome.is_err(), outcome.is_err());
        if let Ok(bytes) = outcome {
            self.files.pop_back_if(|last| last.number == file.number);
            self.files.push_back(SpoolFile { bytes: file.bytes + bytes, ..file });
            self.saved = block.marks;
            self.forget_before(block.end());
        }
        self.disk_bytes = self.files.iter().map(|file| file.bytes).sum();
        outcome.map(drop)
    }

    /// Whether some file holds only what has been acknowledged, so that the next write frees room.
    pub(super) fn has_spent_files(&self) -> bool {
        !self.has_failed && self.spent_files(self.needs_new_file().then_some(self.safe_to)) > 0
    }

    /// Makes the job that writes the marks, and with `takes_entries` the oldest entries in memory.
    pub(super) fn write(&mut self, now: Time, takes_entries: bool) -> SpoolWrite<D> {
        let waiting = || self.recent.iter().map(|one| &one.entry);
        let count = count_within(waiting(), if takes_entries { self.file_bytes() } else { 0 });
        let entries: Vec<Entry> = waiting().take(count).cloned().collect();
        let marks = Marks { is_closed: self.marks.is_closed && entries.len() == self.recent.len(), ..self.marks };
        self.is_closing &= !marks.is_closed;
        self.gaps.retain(|gap| gap.end > marks.done);
        let block = Block { marks, gaps: self.gaps.clone(), first: self.safe_to, entries };
        let last = self.files.back().copied();
        let new = SpoolFile { number: last.map_or(0, |last| last.number + 1), first: block.first, bytes: 0 };
        let file = last.filter(|_| !self.needs_new_file()).unwrap_or(new);
        // The last file has the only marks, until the new one is safe.
        let spent = self.files.iter().take(self.spent_files(None)).copied().collect();
        (self.writing_to, self.written_at) = (Some(block.end()), now);
        SpoolWrite { folder: self.folder.clone(), file, block, spent, appended: None }
    }

    /// How many of the files hold nothing that is needed. `next_first` is where a further file would begin.
    fn spent_files(&self, next_first: Option<u64>) -> usize {
        let ends =
            self.files.iter().skip(1).map(|next| next.first).chain(next_first.filter(|_| !self.files.is_empty()));
        ends.take_while(|end| *end <= self.marks.done).count()
    }

    fn needs_new_file(&self) -> bool {
        self.needs_file || self.files.back().is_none_or(|last| last.bytes >= self.file_bytes())
    }

    fn file_bytes(&self) -> u64 {
        (self.limit_bytes / 8).min(FILE_BYTES)
    }
}
