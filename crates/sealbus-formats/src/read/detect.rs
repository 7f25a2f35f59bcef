//! Deciding the input's format and encoding, and checking that the options fit them.

use std::io::BufRead;

use super::encoding::{self, Encoding};
use super::error::ReadError;
use super::fault::{CsvOption, InputFault};
use super::input::PushbackReader;
use super::options::{InputFormat, ReadOptions};
use super::{csv, lines};
use crate::c37118::begins_with_frame;

impl ReadOptions {
    /// Decides the format, and refuses options that do not apply to it. Text input comes back decoded, with its
    /// encoding.
    pub(super) fn prepare(
        &self,
        mut input: PushbackReader,
    ) -> Result<(PushbackReader, InputFormat, Option<Encoding>), ReadError> {
        let start = input.fill_buf()?;
        let known = self.format.or(begins_with_frame(start).then_some(InputFormat::C37118));
        if known == Some(InputFormat::C37118) && is_packet_capture(start) {
            return refuse(
                "it is a packet capture; save the bytes that the device sent, as Wireshark's Follow Stream does",
            );
        } else if known == Some(InputFormat::Lines) && encoding::is_marked_as_utf16(start) {
            return refuse(InputFault::Utf16Lines);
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
            (_, Some(option)) if format != InputFormat::Csv => refuse(InputFault::OnlyForCsv(option)),
            _ if self.each.is_some() && format != InputFormat::JsonLines => refuse(InputFault::OnlyForJson),
            _ if self.encoding.is_some() && encoding.is_none() => refuse(InputFault::NotDecoded),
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
    fn csv_option(&self) -> Option<CsvOption> {
        let options = [
            (CsvOption::Delimiter, self.delimiter.is_some()),
            (CsvOption::Decimal, self.decimal.is_some()),
            (CsvOption::HeaderLine, self.header_line.is_some()),
            (CsvOption::SkipRows, self.skip_rows > 0),
            (CsvOption::TextColumns, !self.text_columns.is_empty()),
        ];
        options.into_iter().find_map(|(option, is_given)| is_given.then_some(option))
    }
}

fn refuse<T>(cause: impl Into<InputFault>) -> Result<T, ReadError> {
    Err(ReadError::Unusable(cause.into()))
}

/// Guesses the format from `head`, which is the input up to the end of its first line that is not blank.
fn guess(head: &[u8]) -> Result<InputFormat, ReadError> {
    let first_line = head.trim_ascii();
    let is_text = !first_line.iter().any(|byte| byte.is_ascii_control() && *byte != b'\t');
    match first_line {
        [] | [b'{', ..] => Ok(InputFormat::JsonLines),
        [b'[', rest @ ..] if matches!(rest.trim_ascii_start(), [] | [b']'] | [b'{', ..]) => Ok(InputFormat::JsonLines),
        _ if !is_text => refuse(InputFault::FirstLineNotText { line: 1 + lines::count_endings(head.trim_ascii_end()) }),
        _ if csv::looks_like_csv(lines::without_ending(head.trim_ascii_start())) => Ok(InputFormat::Csv),
        _ => Ok(InputFormat::Lines),
    }
}

/// Whether the input starts with a magic number of pcap, in either byte order and resolution, or of pcapng.
fn is_packet_capture(start: &[u8]) -> bool {
    let mut magics =
        start.first_chunk().into_iter().flat_map(|bytes| [u32::from_be_bytes(*bytes), u32::from_le_bytes(*bytes)]);
    magics.any(|magic| matches!(magic, 0xA1B2_C3D4 | 0xA1B2_3C4D | 0x0A0D_0D0A))
}
