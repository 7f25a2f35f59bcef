//! Limits on what users write. docs/limits.md lists them all.

/// The most bytes of content in one event.
pub const MAX_EVENT_BYTES: usize = 1 << 20;
/// The most levels of objects and arrays in one JSON event.
pub const MAX_JSON_DEPTH: usize = 64;
/// The most bytes in a topic.
pub const MAX_TOPIC_BYTES: usize = 1024;
/// The most bytes of names and values in one event's metadata.
pub const MAX_METADATA_BYTES: usize = 16 << 10;
/// The most entries in one event's metadata.
pub const MAX_METADATA_ENTRIES: usize = 256;
/// The most bytes in a filter or a field list.
pub const MAX_FILTER_BYTES: usize = 8 << 10;
/// The most levels of parentheses, `NOT` and `ANY` in a filter.
pub const MAX_FILTER_DEPTH: usize = 16;
/// The most characters in a `LIKE` pattern. Matching costs up to this times the length of the text.
pub const MAX_PATTERN_CHARS: usize = 256;
/// The most bytes in one part of a name.
pub const MAX_LABEL_BYTES: usize = 63;
/// The most pairs of elements in a comparison of one array with another. Past it the comparison is unknown.
pub const MAX_ARRAY_PAIRS: usize = 1 << 20;
