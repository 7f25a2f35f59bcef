//! The options that say how input is to be read.

use std::path::Path;

use super::encoding::Encoding;
use super::path::EachPath;
use super::time::{TimeFormat, Zone};

/// A format from which events are read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum InputFormat {
    /// JSON objects: one on each line, laid out over several, or in arrays.
    JsonLines,
    /// A header, then one JSON event for each row.
    Csv,
    /// Each line is an opaque event.
    Lines,
    /// The whole input is one opaque event.
    Raw,
    /// Each C37.118 data frame is an event.
    C37118,
}

impl InputFormat {
    /// The format that a file's extension suggests, if any.
    pub fn from_extension(path: &Path) -> Option<Self> {
        match path.extension()?.to_str()?.to_ascii_lowercase().as_str() {
            "jsonl" | "ndjson" | "json" => Some(Self::JsonLines),
            "csv" | "tsv" => Some(Self::Csv),
            "log" => Some(Self::Lines),
            "bin" => Some(Self::Raw),
            "c37118" | "c37" => Some(Self::C37118),
            _ => None,
        }
    }

    /// Whether the format is decoded and parsed. The other formats pass byte for byte.
    pub(super) fn is_text(self) -> bool {
        matches!(self, Self::Csv | Self::JsonLines)
    }
}

/// The options for reading one input. The default takes all that it can from the input itself.
#[derive(Debug, Clone, Default)]
pub struct ReadOptions {
    /// The input's format. `None` takes it from the other options, or from the first line.
    pub format: Option<InputFormat>,
    /// The field that holds each event's time. `None` reads no time from a field.
    pub time_field: Option<String>,
    /// How ambiguous times are read. `None` takes that from the times themselves.
    pub time_format: Option<TimeFormat>,
    /// The zone of times that have no offset. `None` takes them as UTC, with a warning.
    pub time_zone: Option<Zone>,
    /// The encoding of CSV or JSON that has no byte-order mark. `None` is UTF-8.
    pub encoding: Option<Encoding>,
    /// Where in each JSON document the events are. `None` makes each document one event.
    pub each: Option<EachPath>,
    /// The byte between CSV cells. `None` takes it from the input.
    pub delimiter: Option<u8>,
    /// Whether a CSV header that has a tab in it is split at tabs, whatever else it has.
    pub prefers_tabs: bool,
    /// The decimal mark of numbers in CSV. `None` takes it from each column's cells.
    pub decimal: Option<Decimal>,
    /// The line of the CSV header, counted from 1. `None` looks for it.
    pub header_line: Option<u64>,
    /// How many rows under the header are not events. Empty rows count.
    pub skip_rows: u64,
    /// The columns whose cells never become numbers.
    pub text_columns: Vec<String>,
}

/// The mark that comes before a number's fraction.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Decimal {
    Point,
    Comma,
}
