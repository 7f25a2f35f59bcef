//! First lines by which a program says how the rest of its file is laid out.

use std::io;

use crate::read::input::PushbackReader;
use crate::read::lines::{TextLines, without_ending};
use crate::read::record::Record;

/// The rows under a TOA5 header: one of units, and one of how each value was processed.
pub(super) const TOA5_ROWS: u64 = 2;

/// A first line that declares the layout of a CSV file, and is no part of its table.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Preamble {
    /// Excel's `sep=;`, with the delimiter that it names.
    Separator(char),
    /// The first line of a table from a Campbell Scientific logger. The header is the next.
    Toa5,
}

impl Preamble {
    /// Recognises a preamble in a line without its ending.
    pub(super) fn of(line: &[u8]) -> Option<Self> {
        if let [b',' | b';' | b'\t', ..] = line.strip_prefix(b"\"TOA5\"").or(line.strip_prefix(b"TOA5")).unwrap_or(&[])
        {
            return Some(Self::Toa5);
        }
        let unquoted = line.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\"")).unwrap_or(line);
        let (_, rest) = unquoted.split_at_checked(4).filter(|(start, _)| start.eq_ignore_ascii_case(b"sep="))?;
        let mut rest = str::from_utf8(rest).ok()?.chars();
        let delimiter = rest.next().filter(|first| !first.is_alphanumeric() && *first != '"')?;
        // A spreadsheet pads the line to the width of its table.
        rest.all(|next| next == delimiter || next == ' ').then_some(Self::Separator(delimiter))
    }

    /// Reads the first line that is not blank into `record`, and returns its preamble. A line that is none is pushed
    /// back.
    pub(super) fn take(
        lines: &mut TextLines,
        input: &mut PushbackReader,
        record: &mut Record,
    ) -> io::Result<Option<Self>> {
        while record.text.trim_ascii().is_empty() {
            (record.line, record.text) = (lines.number(), Vec::new());
            if !lines.append(input, &mut record.text)? {
                return Ok(None);
            }
        }
        let preamble = Self::of(without_ending(&record.text));
        if preamble.is_none() {
            lines.unread(input, &record.text, record.line);
        }
        Ok(preamble)
    }
}

/// Whether a TOA5 row holds data. Such a row begins with a time or a number, as the rows of units do not.
pub(super) fn is_toa5_record(row: &[u8]) -> bool {
    row.strip_prefix(b"\"").unwrap_or(row).first().is_some_and(u8::is_ascii_digit)
}

/// Whether a TOA5 cell stands for a reading that failed or was out of range.
pub(super) fn is_toa5_null(cell: &str) -> bool {
    ["NAN", "INF", "+INF", "-INF"].iter().any(|word| cell.eq_ignore_ascii_case(word))
}
