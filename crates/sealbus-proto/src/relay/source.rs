//! Answering a relay that copies from this one's log.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use sealbus_crypto::batch::BatchHeader;
use sealbus_model::{NodeId, RunId};

use crate::log::{COPIES_START, Disk, ErasedPaths, Log, SegmentReader, union};
use crate::wire::copy::{CopyFrame, CopyMark, CopySignal, MAX_SPANS, Span};

/// The answer to one request of a copying relay. It borrows nothing, and uses the disk as its frames are taken.
#[derive(Debug)]
pub struct CopyJob<D> {
    log: Log<D>,
    /// `None` once the answer is complete.
    task: Option<Task>,
    /// The segment in which it found damage, if it did.
    pub(super) suspect: Option<u64>,
}

/// What is left to answer.
#[derive(Debug)]
enum Task {
    List(CopyMark, Option<Bytes>),
    Fetch { wanted: WantedBatches, stretches: VecDeque<Range<u64>>, erased: Arc<ErasedPaths> },
}

/// The numbers of some runs' batches.
#[derive(Debug, Default)]
pub(super) struct WantedBatches(BTreeMap<(NodeId, RunId), Vec<Range<u64>>>);

/// The spans of one segment, the mark after them, and how much of the log comes after that.
#[derive(Debug)]
pub(super) struct Listing {
    pub(super) spans: Vec<Span>,
    pub(super) mark: CopyMark,
    pub(super) bytes_left: u64,
}

impl<D: Disk> CopyJob<D> {
    pub(super) fn list(log: Log<D>, after: CopyMark, erasures: Option<Bytes>) -> Self {
        Self { log, task: Some(Task::List(after, erasures)), suspect: None }
    }

    pub(super) fn fetch(log: Log<D>, spans: &[Span], erased: Arc<ErasedPaths>) -> Self {
        let stretches = union(spans.iter().map(|span| span.offsets.clone())).into();
        Self { log, task: Some(Task::Fetch { wanted: WantedBatches::of(spans), stretches, erased }), suspect: None }
    }

    /// The next frames to send, which may be none. `None` once the answer is complete.
    pub fn next_frames(&mut self) -> io::Result<Option<Vec<CopyFrame>>> {
        let frames = match self.task.take() {
            None => return Ok(None),
            Some(Task::List(after, erasures)) => {
                let Listing { spans, mark, bytes_left } = list(&self.log, after)?;
                let pages = spans.chunks(MAX_SPANS).map(|page| CopySignal::Spans(page.to_vec()));
                erasures
                    .map(CopySignal::Erasures)
                    .into_iter()
                    .chain(pages)
                    .chain([CopySignal::Listed { mark, bytes_left }])
                    .map(CopyFrame::Signal)
                    .collect()
            }
            Some(Task::Fetch { stretches, .. }) if stretches.is_empty() => vec![CopyFrame::Signal(CopySignal::Fetched)],
            Some(Task::Fetch { wanted, mut stretches, erased }) => {
                let mut frames = Vec::new();
                stretches[0].start = match self.log.reader(stretches[0].clone()) {
                    Some(reader) => self.read(&reader, stretches[0].clone(), (&wanted, &erased), &mut frames)?,
                    None => u64::MAX,
                };
                stretches.pop_front_if(|stretch| stretch.is_empty());
                self.task = Some(Task::Fetch { wanted, stretches, erased });
                frames
            }
        };
        Ok(Some(frames))
    }

    /// Adds a frame for some of the wanted records among these offsets, and returns the offset to go on from.
    fn read(
        &mut self,
        reader: &SegmentReader<D>,
        offsets: Range<u64>,
        (wanted, erased): (&WantedBatches, &ErasedPaths),
        frames: &mut Vec<CopyFrame>,
    ) -> io::Result<u64> {
        let fetched = match reader.read(offsets.start.max(reader.segment.base)..offsets.end.min(reader.segment.end)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(reader.segment.end),
            fetched => fetched?,
        };
        self.suspect = self.suspect.or(fetched.has_skipped.then_some(reader.segment.base));
        let records = fetched.records.iter().filter(|record| wanted.contains(record.batch.header()));
        // The log may not have been rewritten yet.
        frames.extend(records.map(|one| {
            let batch = erased.apply(&one.batch).as_ref().unwrap_or(&one.batch).encoded().clone();
            CopyFrame::Batch { stored_at: one.stored_at, batch }
        }));
        Ok(fetched.next)
    }
}

impl WantedBatches {
    pub(super) fn of(spans: &[Span]) -> Self {
        let mut wanted = Self::default();
        spans.iter().for_each(|span| wanted.0.entry((span.signer, span.run)).or_default().push(span.numbers.clone()));
        wanted
    }

    pub(super) fn contains(&self, header: &BatchHeader) -> bool {
        self.0.get(&(header.signer, header.run)).is_some_and(|all| all.iter().any(|one| one.contains(&header.number)))
    }

    /// Like [`Self::contains`], but the batch and those before it in its run are then no longer wanted.
    pub(super) fn take(&mut self, header: &BatchHeader) -> bool {
        let is_wanted = self.contains(header);
        let all = self.0.get_mut(&(header.signer, header.run)).filter(|_| is_wanted).into_iter().flatten();
        all.for_each(|numbers| numbers.start = numbers.start.max(header.number + 1));
        is_wanted
    }
}

/// Lists the first segment after a mark. Copies come first, since they are mostly older.
pub(super) fn list<D: Disk>(log: &Log<D>, after: CopyMark) -> io::Result<Listing> {
    let (mut mark, mut spans) = (after, Vec::new());
    let copied = log.reader(after.copied.max(COPIES_START)..u64::MAX);
    if let Some(reader) = copied.or_else(|| log.reader(after.received..COPIES_START)) {
        let (reached, end) = (
            if reader.segment.base < COPIES_START { &mut mark.received } else { &mut mark.copied },
            reader.segment.end,
        );
        let from = std::mem::replace(reached, end);
        let is_new = |span: &&Span| span.offsets.end > from && span.offsets.start < end;
        spans = reader.with_rebuilt_index(|index| index.spans.iter().filter(is_new).cloned().collect())?;
    }
    let bytes_left = bytes_after(log, mark);
    Ok(Listing { spans, mark, bytes_left })
}

/// How much of a log comes after a mark.
pub(super) fn bytes_after<D: Disk>(log: &Log<D>, mark: CopyMark) -> u64 {
    let reached = |base: u64| if base < COPIES_START { mark.received } else { mark.copied };
    let later = log.segments_after(mark.received.min(log.end()));
    later.map(|segment| segment.end.saturating_sub(segment.base.max(reached(segment.base)))).sum()
}
