//! The leading values of a partition.

use std::borrow::Cow;
use std::fmt;

use serde::{Deserialize, Serialize};

/// The first none, some or all of a partition's values. It sorts just before the prefixes below it.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Prefix(pub(crate) Vec<String>);

impl Prefix {
    pub fn empty() -> &'static Self {
        const { &Self(Vec::new()) }
    }

    pub fn values(&self) -> &[String] {
        &self.0
    }

    pub fn depth(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[must_use]
    pub fn child(&self, value: &str) -> Self {
        Self(self.0.iter().cloned().chain([value.into()]).collect())
    }

    /// Its ancestors, from the empty prefix down, and then itself.
    pub fn lineage(&self) -> impl Iterator<Item = Self> {
        (0..=self.depth()).map(|depth| Self(self.0[..depth].to_vec()))
    }

    /// Whether `other` is this prefix, or below it.
    pub fn contains(&self, other: &Self) -> bool {
        other.0.starts_with(&self.0)
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.contains(other) || other.contains(self)
    }

    /// Compares it with the first values of a partition.
    pub fn compare_with(&self, values: &[Cow<'_, str>]) -> std::cmp::Ordering {
        self.0.iter().map(String::as_str).cmp(values.iter().take(self.depth()).map(|value| &**value))
    }
}

/// Its values are event content, and stay out of logs.
impl fmt::Debug for Prefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Prefix({} values)", self.depth())
    }
}
