//! How input is to be read, and which format it has when none is named.

use std::io::BufRead;
use std::path::Path;

use sealbus_model::phasor::Header;

use super::{Decimal, EachPath, Encoding, Input, ReadError, TimeFormat, Zone, csv, encoding, lines};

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

    /// Whether it is decoded and parsed. The other formats pass byte for byte.
    pub(super) fn is_text(self) -> bool {
        matches!(self, Self::Csv | Self::JsonLines)
    }
}

#[derive(Debug, Clone, Default)]
pub struct ReadOptions {
    /// `None` takes it from the other options, or from the first line.
    pub format: Option<InputFormat>,
    /// The field that holds each event's time.
    pub time_field: Option<String>,
    pub time_format: Option<TimeFormat>,
    /// The zone of times that have no offset. `None` takes them as UTC, with a warning.
    pub time_zone: Option<Zone>,
    /// The encoding of CSV or JSON that has no byte-order mark. `None` is UTF-8.
    pub encoding: Option<Encoding>,
    /// For JSON: where in each document the events are. `None` makes each document one event.
    pub each: Option<EachPath>,
    /// The rest are for CSV. What is `None` is taken from the input.
    pub delimiter: Option<u8>,
    pub prefers_tabs: bool,
    pub decimal: Option<Decimal>,
    /// Counted from 1.
    pub header_line: Option<u64>,
    /// How many rows under the header are not events. Empty rows count.
    pub skip_rows: u64,
    /// The columns whose cells never become numbers.
    pub text_columns: Vec<String>,
}

impl ReadOptions {
    /// Settles the format, and refuses options that do not apply to it. Text comes back decoded, with its encoding.
    pub(super) fn prepare(&self, mut input: Input) -> Result<(Input, InputFormat, Option<Encoding>), ReadError> {
        let start = input.fill_buf()?;
        let known = self.format.or(Header::read(start).map(|_| InputFormat::C37118));
        if known == Some(InputFormat::C37118) && is_packet_capture(start) {
            return refuse(
                "it is a packet capture; save the bytes that the device sent, as Wireshark's Follow Stream does",
            );
        } else if known == Some(InputFormat::Lines) && encoding::is_marked_as_utf16(start) {
            return refuse(
                "it is UTF-16, and lines pass byte for byte; save it as UTF-8, or send it whole with --format raw",
            );
        }
        let (mut input, encoding) = match known.is_none_or(InputFormat::is_text) {
            true => encoding::decode(input, self.encoding).map(|(input, encoding)| (input, Some(encoding)))?,
            false => (input, None),
        };
        let format = match known {
            Some(format) => format,
            None if self.each.is_some() => InputFormat::JsonLines,
            None if self.csv_option().is_some() => InputFormat::Csv,
            None => guess(&lines::peek_first(&mut input)?)?,
        };
        match (format, self.csv_option()) {
            (_, Some(option)) if format != InputFormat::Csv => refuse(&format!("{option} is only for CSV")),
            _ if self.each.is_some() && format != InputFormat::JsonLines => refuse("--each is only for JSON"),
            _ if self.encoding.is_some() && encoding.is_none() => {
                refuse("opaque events pass byte for byte, so they take no --encoding")
            }
            (InputFormat::Lines | InputFormat::Raw, _) if self.time_field.is_some() => {
                refuse("opaque events have no field to take a time from")
            }
            (InputFormat::C37118, _) if self.time_field.is_some() => {
                refuse("a C37.118 frame has its own time, so it takes no time field")
            }
            // Lines that were not decoded may hold any bytes.
            _ => Ok((input, format, encoding.filter(|encoding| format.is_text() || encoding.is_decoded()))),
        }
    }

    /// The first option that was given and that only CSV takes.
    fn csv_option(&self) -> Option<&'static str> {
        let options = [
            ("--delimiter", self.delimiter.is_some()),
            ("--decimal", self.decimal.is_some()),
            ("--header-line", self.header_line.is_some()),
            ("--skip-rows", self.skip_rows > 0),
            ("--text", !self.text_columns.is_empty()),
        ];
        options.into_iter().find_map(|(name, is_given)| is_given.then_some(name))
    }
}

fn refuse<T>(cause: &str) -> Result<T, ReadError> {
    Err(ReadError::Unusable(cause.into()))
}

/// `head` is the input up to the end of its first line that is not blank.
fn guess(head: &[u8]) -> Result<InputFormat, ReadError> {
    let first_line = head.trim_ascii();
    let is_text = !first_line.iter().any(|byte| byte.is_ascii_control() && *byte != b'\t');
    match first_line {
        [] | [b'{', ..] => Ok(InputFormat::JsonLines),
        [b'[', rest @ ..] if matches!(rest.trim_ascii_start(), [] | [b']'] | [b'{', ..]) => Ok(InputFormat::JsonLines),
        _ if !is_text => {
            let line = 1 + lines::count_endings(head.trim_ascii_end());
            refuse(&format!("line {line} is not text; save a spreadsheet as CSV, or name the --encoding"))
        }
        _ if csv::looks_like_csv(lines::without_ending(head.trim_ascii_start())) => Ok(InputFormat::Csv),
        _ => Ok(InputFormat::Lines),
    }
}

/// By the magic numbers of pcap, in either byte order and resolution, and of pcapng.
fn is_packet_capture(start: &[u8]) -> bool {
    let mut magics =
        start.first_chunk().into_iter().flat_map(|bytes| [u32::from_be_bytes(*bytes), u32::from_le_bytes(*bytes)]);
    magics.any(|magic| matches!(magic, 0xA1B2_C3D4 | 0xA1B2_3C4D | 0x0A0D_0D0A))
}
