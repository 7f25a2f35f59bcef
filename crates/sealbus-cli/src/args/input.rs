//! How `pub` and `preview` read their input.

use clap::{Args, ValueEnum};
use sealbus::Share;
use sealbus_formats::{self as formats, EachPath, Encoding, ReadOptions, Zone};

/// The flags that say how to read a file of events.
#[derive(Args)]
pub(crate) struct Input {
    /// [default: from the extension or the first line]
    #[arg(long, value_enum)]
    format: Option<InputFormat>,
    /// In JSON: make an event of each element at this path, such as entry.resource in a FHIR Bundle
    #[arg(long, value_name = "PATH")]
    each: Option<EachPath>,
    /// The field that holds each event's time [default: when it is published]
    #[arg(long, value_name = "FIELD")]
    pub(crate) time_field: Option<String>,
    /// A topic for every event, such as plant/7/boiler
    #[arg(long)]
    pub(crate) topic: Option<String>,
    /// In broker mode: who in another domain may have these events, and which fields, or * for all. May be repeated
    #[arg(long = "share", value_name = "WHO=A,B")]
    pub(crate) shares: Vec<Share>,
    /// Set bad lines aside and go on
    #[arg(long)]
    pub(crate) skip_bad: bool,
    /// How to read a time that could mean two things, such as 1/2/2020
    #[arg(long, value_enum, requires = "time_field")]
    time_format: Option<TimeFormat>,
    /// The zone of times that have no offset, such as -07:00 or Europe/Warsaw [default: UTC]
    #[arg(long, value_name = "ZONE", requires = "time_field", allow_hyphen_values = true)]
    time_zone: Option<Zone>,
    /// The encoding of CSV or JSON that has no byte-order mark, such as windows-1250 [default: UTF-8]
    #[arg(long, value_name = "NAME")]
    encoding: Option<Encoding>,
    /// In CSV: the character between cells, or `tab` [default: from the header]
    #[arg(long, value_name = "CHARACTER", value_parser = delimiter)]
    delimiter: Option<u8>,
    /// In CSV: what comes before a fraction. The other mark then groups thousands [default: as each column shows]
    #[arg(long, value_enum)]
    decimal: Option<Decimal>,
    /// In CSV: the header's line, from 1 [default: the first below any title]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    header_line: Option<u64>,
    /// In CSV: skip this many rows under the header, such as a row of units
    #[arg(long, value_name = "N")]
    skip_rows: Option<u64>,
    /// In CSV: keep this column's cells as text, even those that read as numbers. May be repeated
    #[arg(long = "text", value_name = "COLUMN")]
    text_columns: Vec<String>,
}

impl Input {
    pub(crate) fn read_options(&self) -> ReadOptions {
        ReadOptions {
            format: self.format.map(|format| match format {
                InputFormat::Jsonl => formats::InputFormat::JsonLines,
                InputFormat::Csv => formats::InputFormat::Csv,
                InputFormat::Lines => formats::InputFormat::Lines,
                InputFormat::Raw => formats::InputFormat::Raw,
                InputFormat::C37118 => formats::InputFormat::C37118,
            }),
            time_field: self.time_field.clone(),
            time_format: self.time_format.map(|format| match format {
                TimeFormat::Dmy => formats::TimeFormat::DayFirst,
                TimeFormat::Mdy => formats::TimeFormat::MonthFirst,
                TimeFormat::Ymd => formats::TimeFormat::YearFirst,
                TimeFormat::Unix => formats::TimeFormat::Unix,
                TimeFormat::Excel => formats::TimeFormat::Spreadsheet,
            }),
            time_zone: self.time_zone.clone(),
            encoding: self.encoding,
            each: self.each.clone(),
            delimiter: self.delimiter,
            prefers_tabs: false,
            decimal: self.decimal.map(|decimal| match decimal {
                Decimal::Point => formats::Decimal::Point,
                Decimal::Comma => formats::Decimal::Comma,
            }),
            header_line: self.header_line,
            skip_rows: self.skip_rows.unwrap_or(0),
            text_columns: self.text_columns.clone(),
        }
    }
}

/// A value of `--format`, for input.
#[derive(Clone, Copy, ValueEnum)]
enum InputFormat {
    /// JSON objects: one on each line, laid out over several, or in an array
    Jsonl,
    /// A header, then one event for each row
    Csv,
    /// Each line is an opaque event
    Lines,
    /// The whole input is one opaque event
    Raw,
    /// Each IEEE C37.118 data frame is an event
    C37118,
}

/// A value of `--time-format`.
#[derive(Clone, Copy, ValueEnum)]
enum TimeFormat {
    /// 31/01/2024, 31.1.24, 31012024
    Dmy,
    /// 01/31/2024, 1/31/24, 01312024
    Mdy,
    /// 24-01-31, 20240131, 20240131120000
    Ymd,
    /// Seconds, or a finer unit, since 1970
    Unix,
    /// A spreadsheet's count of days, such as 45322.5
    Excel,
}

/// A value of `--decimal`.
#[derive(Clone, Copy, ValueEnum)]
enum Decimal {
    /// 1,234.5
    Point,
    /// 1.234,5
    Comma,
}

fn delimiter(text: &str) -> Result<u8, &'static str> {
    match text.as_bytes() {
        b"tab" | b"\\t" | b"\t" => Ok(b'\t'),
        [byte] if *byte != b'"' && (byte.is_ascii_punctuation() || *byte == b' ') => Ok(*byte),
        _ => Err("write one punctuation mark, such as ';', or a space, or the word tab"),
    }
}
