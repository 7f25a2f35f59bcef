//! The lists in a snapshot that grow with a stream, of which a delta has only the changes.

use std::collections::BTreeMap;

use sealbus_proto::wire::snapshot::Edits;

/// Which of those lists are filled in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lists {
    Whole,
    /// A reader's are, and a publisher's are not.
    ForReading,
    Empty,
}

/// What turns one list into another.
pub(crate) fn edits_between<K: Ord, T: PartialEq>(
    had: impl IntoIterator<Item = T>,
    has: impl IntoIterator<Item = T>,
    key: impl Fn(&T) -> K,
) -> Edits<K, T> {
    let mut had = BTreeMap::from_iter(had.into_iter().map(|old| (key(&old), old)));
    let changed = has.into_iter().filter(|new| had.remove(&key(new)).as_ref() != Some(new));
    let mut edits = Edits::from_iter(changed.map(|new| (key(&new), Some(new))));
    edits.extend(had.into_keys().map(|gone| (gone, None)));
    edits
}
