//! CSV rows to JSON objects.
//!
//! This drives `csv_core` directly, because the `csv` reader has no limit on a row's size, does not keep a row's
//! text, and takes a quote that is never closed to be a very long cell.

use std::collections::{BTreeMap, BTreeSet};
use std::io::BufRead;

use csv_core::{ReadRecordResult, ReaderBuilder};
use sealbus_model::limits::MAX_EVENT_BYTES;
use sealbus_model::{Path, json};

use super::cells::Written;
use super::{BadRecord, Input, ReadError, Record, cells};

const DELIMITERS: [u8; 3] = *b",;\t";

pub(super) struct CsvRecords {
    parser: csv_core::Reader,
    delimiter: u8,
    header_text: Vec<u8>,
    names: Vec<String>,
    /// What comes before each cell in a row's JSON, and the last row's JSON.
    prefixes: Vec<Vec<u8>>,
    json: Vec<u8>,
    /// The header has a space after each delimiter, so such spaces are layout and not content.
    is_padded: bool,
    /// Columns that have been warned of, and warnings that have not been taken.
    doubted: BTreeSet<usize>,
    pub(super) warnings: Vec<String>,
    /// The present row's cells, end to end, and where each ends.
    cells: Vec<u8>,
    ends: Vec<usize>,
    cell_count: usize,
    lines_ended: u64,
    last_byte: u8,
    is_mid_line: bool,
}

impl CsvRecords {
    /// Reads the header. `head` is a copy of the input's first line.
    pub(super) fn begin(input: &mut Input, head: &[u8], usual: Option<u8>) -> Result<Self, ReadError> {
        let delimiter = usual.filter(|usual| head.contains(usual)).unwrap_or_else(|| delimiter_of(head));
        let mut csv = Self {
            parser: ReaderBuilder::new().delimiter(delimiter).build(),
            delimiter,
            header_text: Vec::new(),
            names: Vec::new(),
            prefixes: Vec::new(),
            json: Vec::new(),
            is_padded: false,
            doubted: BTreeSet::new(),
            warnings: Vec::new(),
            cells: vec![0; MAX_EVENT_BYTES + 2],
            ends: vec![0; 64],
            cell_count: 0,
            lines_ended: 0,
            last_byte: 0,
            is_mid_line: false,
        };
        let unusable = |line, cause| ReadError::Unusable(format!("line {line}: the header cannot be read: {cause}"));
        let mut header = Record::default();
        let has_header = match csv.next(input, &mut header) {
            Err(ReadError::Bad(bad)) => return Err(unusable(bad.line, bad.cause)),
            read => read?,
        };
        if has_header {
            let Record { line, text } = header;
            let names: Vec<&str> = csv.row().collect::<Result<_, _>>().map_err(|cause| unusable(line, cause))?;
            let is_padded = names.len() > 1 && names[1..].iter().all(|name| name.starts_with(' '));
            let unnamed = names.iter().filter(|name| name.trim().is_empty()).count();
            (csv.names, csv.header_text, csv.is_padded) = (distinct(&names), text, is_padded);
            for name in &csv.names {
                let mut prefix = vec![if csv.prefixes.is_empty() { b'{' } else { b',' }];
                json::write_string(&mut prefix, name);
                csv.prefixes.push([&prefix, &b":"[..]].concat());
            }
            if unnamed > 1 {
                csv.warnings.push(format!(
                    "line {line} is taken as the header, but {unnamed} of its \
                 cells are empty; remove any title above the real one"
                ));
            }
        }
        Ok(csv)
    }

    pub(super) fn header_text(&self) -> &[u8] {
        &self.header_text
    }

    pub(super) fn require_column(&self, name: &str, path: Option<&Path>) -> Result<(), ReadError> {
        let is_named =
            |column: &String| column == name || path.is_some_and(|path| path.names() == std::slice::from_ref(column));
        if self.names.is_empty() || self.names.iter().any(is_named) {
            return Ok(());
        }
        Err(ReadError::Unusable(format!(
            "there is no column {name:?} to take times from; the columns are {:?}",
            self.names
        )))
    }

    /// Reads the next row that has anything in it, if there is one.
    pub(super) fn next(&mut self, input: &mut Input, record: &mut Record) -> Result<bool, ReadError> {
        if std::mem::take(&mut self.is_mid_line) {
            self.lines_ended += u64::from(input.skip_until(b'\n')? > 0);
        }
        loop {
            let is_there = self.read_row(input, record)?;
            let cell_bytes = self.ends[..self.cell_count].last().map_or(0, |end| *end);
            // In a file of one column, a quoted empty cell is the only way to write a null.
            if !is_there || self.names.len() == 1 || !self.cells[..cell_bytes].trim_ascii().is_empty() {
                return Ok(is_there);
            }
        }
    }

    /// The row that `next` last returned.
    pub(super) fn row_as_json(&mut self) -> Result<&[u8], String> {
        if self.cell_count != self.names.len() {
            let hint = if self.names.len() == 1 {
                "; the first line must be the header, so remove any title above it"
            } else {
                ""
            };
            return Err(format!(
                "the header has {} {}, but this row has {}{hint}",
                self.names.len(),
                if self.names.len() == 1 { "cell" } else { "cells" },
                self.cell_count
            ));
        }
        let (mut json, mut doubtful) = (std::mem::take(&mut self.json), Vec::new());
        json.clear();
        for (column, (prefix, cell)) in self.prefixes.iter().zip(self.row()).enumerate() {
            let cell = if self.is_padded { cell?.trim() } else { cell? };
            json.extend_from_slice(prefix);
            if cells::write_value(&mut json, cell) == Written::Text && cells::resembles_number(cell) {
                doubtful.push(column);
            }
        }
        for column in doubtful.into_iter().filter(|column| self.doubted.insert(*column)) {
            self.warnings.push(format!(
                "column {:?} has values that stay text, which filters do not \
             compare with numbers; a number is written as -1234.5",
                self.names[column]
            ));
        }
        json.push(b'}');
        self.json = json;
        Ok(&self.json)
    }

    fn row(&self) -> impl Iterator<Item = Result<&str, String>> {
        let ends = &self.ends[..self.cell_count];
        let whole = str::from_utf8(&self.cells[..ends.last().map_or(0, |end| *end)]).ok();
        [0].iter().chain(ends).zip(ends).enumerate().map(move |(index, (start, end))| {
            let cell =
                whole.map_or_else(|| str::from_utf8(&self.cells[*start..*end]).ok(), |all| all.get(*start..*end));
            cell.ok_or_else(|| format!("cell {} is not UTF-8; save the file as UTF-8", index + 1))
        })
    }

    fn read_row(&mut self, input: &mut Input, record: &mut Record) -> Result<bool, ReadError> {
        record.text.clear();
        let mut filled = 0;
        self.cell_count = 0;
        loop {
            let available = input.fill_buf()?;
            let is_at_end = available.is_empty();
            if is_at_end && record.text.is_empty() {
                return Ok(false);
            }
            // A last row may lack its line end. One that a line end does not finish is inside quotes.
            let offered = if is_at_end { b"\n" } else { available };
            let (result, taken, written, ended) =
                self.parser.read_record(offered, &mut self.cells[filled..], &mut self.ends[self.cell_count..]);
            (filled, self.cell_count) = (filled + written, self.cell_count + ended);
            if !is_at_end {
                self.keep_text(record, &offered[..taken]);
                input.consume(taken);
            }
            let cause = match result {
                ReadRecordResult::Record if has_text_after_quote(&record.text, self.delimiter) => {
                    "a quote is not closed at the end of its cell"
                }
                ReadRecordResult::Record => {
                    record.text.pop_if(|last| matches!(last, b'\r' | b'\n'));
                    return Ok(true);
                }
                _ if record.text.len() > MAX_EVENT_BYTES => {
                    "the row is larger than the limit of 1 MiB, or a quote in it is never closed"
                }
                ReadRecordResult::OutputEndsFull => {
                    self.ends.resize(self.ends.len() * 2, 0);
                    continue;
                }
                _ if is_at_end => "a quote is opened and never closed",
                _ => continue,
            };
            return Err(self.reject(std::mem::take(record), cause, input));
        }
    }

    /// Gives up on the row's first line only. The lines that an open quote swallowed are read again, as rows.
    fn reject(&mut self, Record { line, mut text }: Record, cause: &str, input: &mut Input) -> ReadError {
        self.parser = ReaderBuilder::new().delimiter(self.delimiter).build();
        match text.iter().position(|byte| matches!(byte, b'\r' | b'\n')) {
            Some(line_end) => {
                input.unread(text.split_off(line_end));
                (self.lines_ended, self.last_byte) = (line - 1, 0);
            }
            None => self.is_mid_line = true,
        }
        ReadError::Bad(BadRecord { line, cause: cause.into(), text })
    }

    /// Counts lines however they end, and keeps all but the line ends that come before a row.
    fn keep_text(&mut self, record: &mut Record, bytes: &[u8]) {
        let (body, last) = bytes.split_at(bytes.len().saturating_sub(1));
        let is_one_line = !body.iter().fold(body.is_empty(), |found, byte| found | matches!(byte, b'\r' | b'\n'));
        if is_one_line {
            record.line = if record.text.is_empty() { self.lines_ended + 1 } else { record.line };
            record.text.extend_from_slice(body);
            self.last_byte = 0;
        }
        for &byte in if is_one_line { last } else { bytes } {
            if !record.text.is_empty() || !matches!(byte, b'\r' | b'\n') {
                record.line = if record.text.is_empty() { self.lines_ended + 1 } else { record.line };
                record.text.push(byte);
            }
            self.lines_ended += u64::from(byte == b'\r' || (byte == b'\n' && self.last_byte != b'\r'));
            self.last_byte = byte;
        }
    }
}

/// Whether a line is more likely a header than prose or a log: several cells, none a number, and no space after a
/// comma.
pub(super) fn looks_like_header(line: &[u8]) -> bool {
    let (text, delimiter) = (String::from_utf8_lossy(line), char::from(delimiter_of(line)));
    let cells: Vec<&str> = text.split(delimiter).collect();
    cells.len() > 1
        && cells.iter().all(|cell| {
            !cells::is_number(cell) && !cell.starts_with(|first: char| first == ' ' || first.is_ascii_digit())
        })
}

/// `csv_core` reads `"a"b` as `ab`, which would let a stray quote join two rows into one.
fn has_text_after_quote(row: &[u8], delimiter: u8) -> bool {
    if !row.contains(&b'"') {
        return false;
    }
    let (mut is_quoted, mut has_closed, mut is_at_start) = (false, false, true);
    for &byte in row {
        match byte {
            b'"' if is_quoted || has_closed || is_at_start => (is_quoted, has_closed) = (!is_quoted, is_quoted),
            _ if is_quoted => {}
            _ if byte == delimiter || byte.is_ascii_whitespace() => has_closed &= byte != delimiter,
            _ if has_closed => return true,
            _ => {}
        }
        is_at_start = byte == delimiter && !is_quoted;
    }
    false
}

/// The commonest delimiter outside quotes, and the comma if there is a tie.
fn delimiter_of(header: &[u8]) -> u8 {
    let unquoted = || header.split(|byte| *byte == b'"').step_by(2).flatten();
    DELIMITERS
        .into_iter()
        .rev()
        .max_by_key(|delimiter| unquoted().filter(|byte| *byte == delimiter).count())
        .unwrap_or(b',')
}

/// A name that comes again gets `_2`, `_3` and so on, since an event cannot have two fields of one name.
fn distinct(names: &[&str]) -> Vec<String> {
    let mut taken: BTreeSet<String> = names.iter().map(|name| name.trim().to_owned()).collect();
    let mut next_suffix = BTreeMap::new();
    let name_for = |name: &str| {
        let Some(suffix) = next_suffix.insert(name.to_owned(), 2) else { return name.to_owned() };
        let free = (suffix..).find(|suffix| taken.insert(format!("{name}_{suffix}"))).unwrap_or(suffix);
        next_suffix.insert(name.to_owned(), free + 1);
        format!("{name}_{free}")
    };
    names.iter().map(|name| name.trim()).map(name_for).collect()
}
