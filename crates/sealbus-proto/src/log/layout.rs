//! The order in which a log is read.
//!
//! Copied records lie in segments of their own, and are read in the place where they were missing. So a log is read as a
//! list of *extents*, each a range of offsets, and a reader's *position* counts the bytes before it in that order. Until
//! something is copied, a position is the same as an offset.
//!
//! Each repair makes a new *revision*, in which positions differ. A position of an earlier revision can be translated.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::segment::COPIES_START;

/// The most extents in one log. Repair stops there, until retention has removed some.
const MAX_EXTENTS: usize = 65_536;
/// How many extents a log has before expired ones are dropped. That costs readers their positions of old revisions.
const TIDY_EXTENTS: usize = 1024;

/// A log's extents, in the order of reading.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Layout {
    /// The last one reaches to [`COPIES_START`], and holds whatever is appended.
    extents: Vec<Extent>,
    /// The revision that readers see. Extents of the next one belong to a repair that is under way.
    revision: u64,
    /// The position of the first extent.
    start: u64,
    /// The earliest revision whose positions can still be translated.
    oldest_revision: u64,
    /// The offset after all that has ever been copied.
    copies_end: u64,
}

/// A range of offsets that is read as one, and the revision that added it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Extent {
    pub(crate) offsets: Range<u64>,
    pub(crate) revision: u64,
}

impl Default for Layout {
    fn default() -> Self {
        Self {
            extents: vec![Extent { offsets: 0..COPIES_START, revision: 0 }],
            revision: 0,
            start: 0,
            oldest_revision: 0,
            copies_end: COPIES_START,
        }
    }
}

impl Extent {
    pub(crate) fn bytes(&self) -> u64 {
        self.offsets.end - self.offsets.start
    }
}

impl Layout {
    pub(crate) fn revision(&self) -> u64 {
        self.revision
    }

    pub(crate) fn start(&self) -> u64 {
        self.start
    }

    /// Whether it could have been made by its own methods. One that is read from a disk may be anything.
    pub(crate) fn is_sound(&self) -> bool {
        let Some((last, earlier)) = self.extents.split_last() else { return false };
        let size = |extent: &Extent| extent.offsets.end.checked_sub(extent.offsets.start);
        let total = self.extents.iter().try_fold(self.start, |total, extent| total.checked_add(size(extent)?));
        (last.offsets.end, last.revision) == (COPIES_START, 0)
            && self.revision < COPIES_START
            && total.is_some_and(|total| total < 2 * COPIES_START)
            && (COPIES_START..COPIES_START + COPIES_START / 2).contains(&self.copies_end)
            && earlier.iter().all(|extent| extent.offsets.end <= self.copies_end)
    }

    /// The extents that readers see, each with its position.
    pub(crate) fn extents(&self) -> impl Iterator<Item = (u64, &Extent)> {
        self.extents_of(self.revision)
    }

    /// The position at which readers find an offset. It is the start for one that has been dropped.
    pub(crate) fn position_of(&self, offset: u64) -> u64 {
        self.position_in(self.revision, offset)
    }

    /// Like [`Self::position_of`], in the revision that is being made.
    pub(crate) fn next_position_of(&self, offset: u64) -> u64 {
        self.position_in(self.revision + 1, offset)
    }

    /// Where a position of an earlier revision is now. Of the extents before that, a reader has had only those of its
    /// own revision. `None` if the revision is unknown.
    pub(crate) fn translate(&self, revision: u64, position: u64) -> Option<u64> {
        (self.oldest_revision..=self.revision).contains(&revision).then_some(())?;
        if revision == self.revision {
            return Some(position);
        }
        let Some((at, extent)) = self.extents_of(revision).take_while(|(at, _)| *at <= position).last() else {
            return Some(position);
        };
        (position - at < extent.bytes()).then(|| self.position_of(extent.offsets.start + (position - at)))
    }

    pub(crate) fn has_room_for(&self, insertions: usize) -> bool {
        self.extents.len() + 2 * insertions <= MAX_EXTENTS
    }

    /// Adds copied offsets to the revision that is being made, at a position of that revision.
    pub(crate) fn insert(&mut self, position: u64, offsets: Range<u64>) {
        let revision = self.revision + 1;
        self.copies_end = self.copies_end.max(offsets.end);
        let before = self.extents_of(revision).take_while(|(at, _)| *at <= position).enumerate().last();
        let (mut index, into) = before.map_or((0, 0), |(index, (at, _))| (index, position - at));
        if into > 0 {
            let mut rest = self.extents[index].clone();
            rest.offsets.start += into;
            self.extents[index].offsets.end = rest.offsets.start;
            index += 1;
            self.extents.insert(index, rest);
        }
        let goes_on = |extent: &&mut Extent| (extent.revision, extent.offsets.end) == (revision, offsets.start);
        match self.extents[..index].last_mut().filter(goes_on) {
            Some(extent) => extent.offsets.end = offsets.end,
            None => self.extents.insert(index, Extent { offsets, revision }),
        }
    }

    /// Whether it has extents that readers do not see yet.
    pub(crate) fn has_unpublished(&self) -> bool {
        self.extents.iter().any(|extent| extent.revision > self.revision)
    }

    /// Makes the next revision the one that readers see.
    pub(crate) fn publish(&mut self) {
        self.revision += u64::from(self.has_unpublished());
    }

    /// Drops the leading extents of which nothing is left, if there are very many.
    pub(crate) fn tidy(&mut self, is_gone: impl Fn(&Range<u64>) -> bool) {
        let candidates = self.extents.iter().take(self.extents.len().saturating_sub(TIDY_EXTENTS));
        let count =
            candidates.take_while(|extent| extent.revision <= self.revision && is_gone(&extent.offsets)).count();
        for extent in self.extents.drain(..count) {
            (self.start, self.oldest_revision) =
                (self.start + extent.bytes(), self.oldest_revision.max(extent.revision));
        }
    }

    pub(crate) fn copies_end(&self) -> u64 {
        self.copies_end
    }

    fn position_in(&self, revision: u64, offset: u64) -> u64 {
        let holding = self.extents_of(revision).find(|(_, extent)| extent.offsets.contains(&offset));
        holding.map_or(self.start, |(at, extent)| at + (offset - extent.offsets.start))
    }

    fn extents_of(&self, revision: u64) -> impl Iterator<Item = (u64, &Extent)> {
        let seen = self.extents.iter().filter(move |extent| extent.revision <= revision);
        seen.scan(self.start, |next, extent| Some((std::mem::replace(next, *next + extent.bytes()), extent)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const COPY: u64 = COPIES_START;

    #[test]
    fn a_position_finds_its_record_again_after_each_repair() {
        let mut layout = Layout::default();
        layout.insert(100, COPY..COPY + 10);
        layout.insert(110, COPY + 10..COPY + 30);
        assert_eq!((layout.position_of(150), layout.next_position_of(150), layout.extents.len()), (150, 180, 3));
        layout.publish();
        layout.insert(105, COPY + 30..COPY + 37);
        layout.insert(0, COPY + 37..COPY + 40);
        layout.publish();
        let order: Vec<u64> = layout.extents().map(|(_, extent)| extent.offsets.start).collect();
        assert_eq!(order, [COPY + 37, 0, COPY, COPY + 30, COPY + 5, 100]);
        let translated =
            [(0, 50), (0, 100), (1, 102), (1, 105), (2, 7), (3, 7)].map(|(one, at)| layout.translate(one, at));
        assert_eq!(translated, [Some(53), Some(140), Some(105), Some(115), Some(7), None]);
        assert!(layout.is_sound());
    }

    #[test]
    fn dropping_expired_extents_moves_no_position() {
        let mut layout = Layout::default();
        for index in 0..TIDY_EXTENTS as u64 {
            layout.insert(layout.next_position_of(10 * (index + 1)), COPY + index..COPY + index + 1);
            layout.publish();
        }
        let before = layout.position_of(5000);
        layout.tidy(|offsets| offsets.end <= 30 || (COPY..COPY + 3).contains(&offsets.start));
        assert_eq!((layout.start(), layout.position_of(5000)), (33, before));
        assert_eq!((layout.translate(2, 40), layout.translate(3, 40)), (None, Some(40)));
    }
}
