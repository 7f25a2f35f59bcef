//! The rows of a CSV file, without its heading: any preamble, the header, and the rows skipped under that.

use std::sync::Arc;

use super::header::{self, HeaderGuess};
use super::preamble::{self, Preamble, TOA5_ROWS};
use super::split::{Cell, split_row};
use crate::read::error::ReadError;
use crate::read::input::PushbackReader;
use crate::read::lines::{TextLines, without_ending};
use crate::read::options::ReadOptions;
use crate::read::record::Record;
use crate::read::warnings::{InputWarning, Warnings};

/// A reader of a table's rows, which skips empty rows and repeats of the heading.
pub(super) struct RowReader {
    lines: TextLines,
    pub(super) delimiter: u8,
    pub(super) preamble: Option<Preamble>,
    /// The cells of the row that was last read.
    pub(super) cells: Vec<Cell>,
    /// How many rows have been read below the header, empty and skipped ones too.
    pub(super) depth: u64,
    /// Whether an empty row came just before the one that was last read.
    pub(super) follows_blank: bool,
    /// The lines to put above bad rows, so that they read the same with the same options.
    pub(super) heading: Arc<[u8]>,
    /// The text of the header.
    header: Vec<u8>,
    /// The number of cells in the header.
    width: usize,
    /// The first rows that were skipped. In files that were joined, they come again under each header.
    skipped: Vec<Vec<u8>>,
}

impl RowReader {
    /// Reads as far as the header.
    pub(super) fn begin(input: &mut PushbackReader, options: &ReadOptions) -> Result<(Self, HeaderGuess), ReadError> {
        let (mut lines, mut first, mut options) = (TextLines::default(), Record::default(), options.clone());
        let preamble = match options.header_line {
            Some(1) => None,
            _ => Preamble::take(&mut lines, input, &mut first)?,
        };
        match preamble {
            Some(Preamble::Separator(declared)) if options.delimiter.is_none() => {
                let cause = || format!("line {}: the delimiter is not ASCII; save the file with commas", first.line);
                let delimiter = u8::try_from(declared).ok().filter(u8::is_ascii);
                options.delimiter = Some(delimiter.ok_or_else(|| ReadError::Unusable(cause().into()))?);
            }
            Some(Preamble::Toa5) => _ = options.header_line.get_or_insert(first.line + 1),
            _ => {}
        }
        let guess = header::find(&mut lines, input, &options)?;
        let heading = preamble.map_or(Vec::new(), |_| [without_ending(&first.text), b"\n"].concat()).into();
        let (cells, depth, follows_blank, header, width, skipped) = Default::default();
        let delimiter = guess.delimiter;
        Ok((Self { lines, delimiter, preamble, cells, depth, follows_blank, heading, header, width, skipped }, guess))
    }

    /// Takes the row that was last read as the header, and skips `count` rows under it.
    pub(super) fn enter_table(
        &mut self,
        input: &mut PushbackReader,
        header: Vec<u8>,
        count: u64,
    ) -> Result<(), ReadError> {
        (self.width, self.header, self.depth) = (self.cells.len(), header, 0);
        let skipped = self.skip(input, count)?;
        // Rows of empty cells stand in for those that were skipped, since they do no harm if they are not.
        let empty_rows = [b'\n', self.delimiter].repeat(skipped);
        self.heading = [&self.heading, &self.header[..], &empty_rows].concat().into();
        Ok(())
    }

    /// Reads the next row that has anything in it and is no part of a repeated heading, if there is one.
    pub(super) fn next(
        &mut self,
        input: &mut PushbackReader,
        record: &mut Record,
        warnings: &mut Warnings,
    ) -> Result<bool, ReadError> {
        let mut follows_header = false;
        self.follows_blank = false;
        while self.split_next(input, record)? {
            let line = record.line;
            if self.preamble.is_some() && Preamble::of(&record.text) == self.preamble {
                if self.preamble == Some(Preamble::Toa5) {
                    self.skip_toa5_heading(input, record)?;
                }
            } else if self.width > 1 && record.text == self.header {
                warnings.once("header", || {
                    InputWarning::Other(format!("line {line} repeats the header; such lines are skipped"))
                });
                follows_header = true;
            // In a file of one column, a quoted empty cell is the only way to write a null.
            } else if self.cells.iter().all(Cell::is_empty) && !(self.width == 1 && record.text == b"\"\"") {
                self.follows_blank = true;
            } else if !(follows_header && self.skipped.contains(&record.text)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Skips the heading of a further table in the file, whose preamble is `record`.
    fn skip_toa5_heading(&mut self, input: &mut PushbackReader, record: &mut Record) -> Result<(), ReadError> {
        let line = record.line;
        while self.split_next(input, record)? && record.text.is_empty() {}
        if !record.text.is_empty() && record.text != self.header {
            let cause = format!("line {line} begins a table with other columns; publish it from a file of its own");
            return Err(ReadError::Unusable(cause.into()));
        }
        self.skip(input, 0).map(drop)
    }

    /// Skips `count` rows, or a TOA5 table's own if they are more, and returns how many there were.
    fn skip(&mut self, input: &mut PushbackReader, count: u64) -> Result<usize, ReadError> {
        let is_toa5 = self.preamble == Some(Preamble::Toa5);
        let (mut row, mut skipped) = (Record::default(), 0);
        while (skipped as u64) < count.max(if is_toa5 { TOA5_ROWS } else { 0 }) {
            match self.split_next(input, &mut row) {
                Ok(false) => break,
                Ok(true) if is_toa5 && row.text.is_empty() => continue,
                Ok(true) if is_toa5 && skipped as u64 >= count && preamble::is_toa5_record(&row.text) => {
                    let cause = format!(
                        "line {} is a record, where TOA5 has its rows of units; restore those, or remove the TOA5 line",
                        row.line
                    );
                    return Err(ReadError::Unusable(cause.into()));
                }
                Ok(true) if self.skipped.len() < header::MAX_LINES => self.skipped.push(row.text.clone()),
                Ok(true) | Err(ReadError::Bad(_)) => {}
                Err(error) => return Err(error),
            }
            skipped += 1;
        }
        Ok(skipped)
    }

    /// Reads the next row of any kind, if there is one.
    fn split_next(&mut self, input: &mut PushbackReader, record: &mut Record) -> Result<bool, ReadError> {
        record.text.clear();
        record.line = self.lines.number();
        if !self.lines.append(input, &mut record.text)? {
            return Ok(false);
        }
        self.depth += 1;
        let extend = |text: &mut Vec<u8>| self.lines.append(input, text);
        if let Err(cause) = split_row(&mut record.text, self.delimiter, &mut self.cells, extend)? {
            // The lines that an open quote swallowed are read again, as rows.
            self.lines.keep_first_line(input, &mut record.text, record.line);
            return Err(record.bad(cause));
        }
        Ok(true)
    }
}
