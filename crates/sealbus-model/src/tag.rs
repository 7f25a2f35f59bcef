//! Tags: the blind names of a partitioned stream's prefixes.

use std::cmp::Ordering;
use std::fmt;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::FixedBytes;

/// The most fields by which a stream is partitioned.
pub const MAX_LEVELS: usize = 3;

/// The name of one prefix in one view. Only the holder of a tag key can tell which.
pub type Tag = FixedBytes<16>;

/// The tags of a prefix and of its ancestors, outermost first. It sorts just before the paths below it.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "Vec<Tag>", into = "Vec<Tag>")]
pub struct TagPath {
    /// Zeros past `depth`.
    tags: [Tag; MAX_LEVELS],
    depth: u8,
}

impl TagPath {
    /// The path of the empty prefix, which is the whole view.
    pub const EMPTY: Self = Self { tags: [FixedBytes([0; 16]); MAX_LEVELS], depth: 0 };

    pub fn tags(&self) -> &[Tag] {
        &self.tags[..self.depth()]
    }

    pub fn depth(&self) -> usize {
        self.depth.into()
    }

    pub fn is_empty(&self) -> bool {
        self.depth == 0
    }

    /// The path one level down. It panics past [`MAX_LEVELS`].
    #[must_use]
    pub fn child(mut self, tag: Tag) -> Self {
        self.tags[self.depth()] = tag;
        Self { depth: self.depth + 1, ..self }
    }

    /// Its ancestor of this depth, or itself if it is no deeper.
    #[must_use]
    pub fn truncated(&self, depth: usize) -> Self {
        self.tags().iter().copied().take(depth).collect()
    }

    /// Whether `other` is this path, or below it.
    pub fn contains(&self, other: &Self) -> bool {
        other.tags().starts_with(self.tags())
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.contains(other) || other.contains(self)
    }

    /// A number that all but names the path, for indexes. It has 32 bits of the first tag and 16 of each other.
    pub fn key(&self) -> u64 {
        let [FixedBytes(one), FixedBytes(two), FixedBytes(three)] = self.tags;
        u64::from_be_bytes([one[0], one[1], one[2], one[3], two[0], two[1], three[0], three[1]])
    }

    /// The keys of the paths that it contains.
    pub fn keys(&self) -> RangeInclusive<u64> {
        self.key()..=self.key() | [u64::MAX, u32::MAX.into(), u16::MAX.into(), 0][self.depth()]
    }
}

impl Default for TagPath {
    fn default() -> Self {
        Self::EMPTY
    }
}

impl FromIterator<Tag> for TagPath {
    fn from_iter<I: IntoIterator<Item = Tag>>(tags: I) -> Self {
        tags.into_iter().fold(Self::EMPTY, Self::child)
    }
}

impl TryFrom<Vec<Tag>> for TagPath {
    type Error = &'static str;

    fn try_from(tags: Vec<Tag>) -> Result<Self, Self::Error> {
        (tags.len() <= MAX_LEVELS).then(|| tags.into_iter().collect()).ok_or("a path has at most three tags")
    }
}

impl From<TagPath> for Vec<Tag> {
    fn from(path: TagPath) -> Self {
        path.tags().to_vec()
    }
}

impl Ord for TagPath {
    fn cmp(&self, other: &Self) -> Ordering {
        self.tags().cmp(other.tags())
    }
}

impl PartialOrd for TagPath {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Debug for TagPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.tags().iter().map(|tag| format!("{tag:.8}"))).finish()
    }
}
