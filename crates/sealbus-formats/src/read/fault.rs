//! What can be wrong with an input, or with one of its records.

use sealbus_model::{EventError, Path, TimeError};

/// The reason that an input or a record cannot be read.
///
/// A fault has a variant of its own where one of the [`ReadOptions`](crate::ReadOptions) causes or cures it. Its text
/// names no option, since only the caller knows how a user sets them.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum InputFault {
    #[error("one of the options is only for CSV")]
    OnlyForCsv(CsvOption),
    #[error("a path to the events is only for JSON")]
    OnlyForJson,
    /// An encoding was named for a format that is not decoded.
    #[error("opaque events pass byte for byte")]
    NotDecoded,
    #[error("it is UTF-16, and lines pass byte for byte")]
    Utf16Lines,
    /// The line from which the format would be guessed has control characters.
    #[error("line {line} is not text")]
    FirstLineNotText { line: u64 },
    #[error("it has bytes that are not {encoding}")]
    InvalidBytes { encoding: &'static str },
    /// JSON has a NUL in it, as UTF-16 with no byte-order mark does.
    #[error("it has NUL bytes, which JSON cannot")]
    NulBytes,
    #[error("line {line}: the header cannot be read: {cause}")]
    BadHeader { line: u64, cause: Box<Self> },
    /// A cause of [`Self::BadHeader`]: the header has control characters.
    #[error("it is not text")]
    HeaderNotText,
    /// A cause of [`Self::BadHeader`]: the line that was named as the header's does not exist.
    #[error("the input ends before it")]
    HeaderPastEnd,
    #[error("there is no column {name:?} {purpose}; the columns are {:.500}", format!("{columns:?}"))]
    NoSuchColumn { name: String, purpose: &'static str, columns: Box<[String]> },
    /// A row has too few or too many cells. With `may_be_title`, the line that was taken as the header may be a title.
    #[error("the header has {header} {}, but this row has {row}", if *.header == 1 { "cell" } else { "cells" })]
    WrongWidth { header: usize, row: usize, may_be_title: bool },
    /// A fault in what may be a row of units, which is this many `rows` below the header.
    #[error("{cause}")]
    MayBeUnits { rows: u64, cause: Box<Self> },
    /// A JSON object is over its limit. With `is_document`, its elements were to be the events.
    #[error(
        "the object is larger than the limit of {} MiB{}",
        .limit_bytes >> 20,
        if *.may_be_unclosed { ", or never closed" } else { "" }
    )]
    ObjectTooLarge { limit_bytes: usize, may_be_unclosed: bool, is_document: bool },
    #[error("there is nothing at {path}: {cause}")]
    NothingAtPath { path: Path, cause: String },
    #[error("the time field {field:?} is {cause}")]
    BadTime { field: String, cause: TimeFault },
    /// Local times need a zone. `zone` is the one in the field's name, or `None` if that is only an abbreviation.
    #[error("the times in {field:?} have no offset, and its name shows that they are not UTC")]
    NeedsZone { field: String, zone: Option<String> },
    /// A fault that no option bears on.
    #[error("{0}")]
    Other(String),
}

/// One of the options that only CSV takes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CsvOption {
    Delimiter,
    Decimal,
    HeaderLine,
    SkipRows,
    TextColumns,
}

/// The reason that a field's value cannot be read as a time. Its text is worded to follow "the time is".
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum TimeFault {
    #[error("digits that could be a date or a Unix time")]
    AmbiguousDigits,
    #[error("a date whose order is not certain")]
    UnknownOrder,
    /// The date exists only in another order than the one that was named, or that earlier dates showed.
    #[error("a date whose day and month are the other way round")]
    SwappedOrder,
    /// `offset` is the zone's before the change.
    #[error("a local time that the zone skipped when its clocks went forward")]
    Skipped { offset: String },
    /// A fault that no option bears on.
    #[error("{0}")]
    Other(String),
}

impl From<String> for InputFault {
    fn from(cause: String) -> Self {
        Self::Other(cause)
    }
}

impl From<&str> for InputFault {
    fn from(cause: &str) -> Self {
        Self::Other(cause.into())
    }
}

impl From<EventError> for InputFault {
    fn from(error: EventError) -> Self {
        Self::Other(error.to_string())
    }
}

impl From<TimeError> for TimeFault {
    fn from(error: TimeError) -> Self {
        match error {
            TimeError::Ambiguous => Self::AmbiguousDigits,
            _ => Self::Other(error.to_string()),
        }
    }
}
