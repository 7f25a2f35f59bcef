//! The errors for invalid events, filters and field lists.

use crate::limits::{MAX_JSON_DEPTH, MAX_METADATA_ENTRIES, MAX_TOPIC_BYTES};

/// The reason that something cannot be an event. It never quotes a value.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum EventError {
    /// More than 1 MiB of content.
    #[error("the event is larger than the limit of 1 MiB")]
    TooLarge,
    /// More than 64 levels of objects and arrays.
    #[error("the JSON is nested deeper than the limit of {MAX_JSON_DEPTH} levels")]
    TooDeep,
    /// JSON, but not an object.
    #[error("a JSON event must be an object, in braces")]
    NotAnObject,
    /// Not JSON.
    #[error("invalid JSON at column {column}: {cause}")]
    Malformed {
        /// What the parser expected.
        cause: String,
        /// Where, counted in bytes from 1.
        column: usize,
    },
    /// One object has this name twice.
    #[error("the field {0:?} appears twice in one object")]
    RepeatedField(String),
    /// Empty, too long, or holding a wildcard.
    #[error("a topic is 1 to {MAX_TOPIC_BYTES} bytes, without '+', '#' or NUL")]
    BadTopic,
    /// More than 16 KiB or 256 entries.
    #[error("metadata is limited to 16 KiB and {MAX_METADATA_ENTRIES} entries")]
    TooMuchMetadata,
}

/// An error in the text of a filter or a field list, with its position.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("at column {column}: {cause}")]
pub struct FilterError {
    column: usize,
    pub(crate) cause: String,
}

impl FilterError {
    pub(crate) fn new(column: usize, cause: impl Into<String>) -> Self {
        Self { column, cause: cause.into() }
    }

    /// The position of the fault, in characters from the start of the text, counted from 1.
    pub fn column(&self) -> usize {
        self.column
    }
}
