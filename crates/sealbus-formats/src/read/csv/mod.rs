//! CSV rows to JSON objects.
//!
//! `header` finds the header and the delimiter, `rows` and `split` give each row's cells, and `column` turns each cell
//! into a value.

mod cells;
mod column;
mod header;
mod non_data;
mod notation;
mod number;
mod preamble;
mod rows;
mod split;

use std::sync::Arc;

use self::column::{CellMode, Column};
pub(super) use self::header::looks_like_csv;
use self::non_data::NonDataDetector;
use self::notation::Notation;
use self::preamble::Preamble;
use self::rows::RowReader;
use self::split::Cell;
pub use self::split::split_csv_line;
use super::encoding::Encoding;
use super::error::ReadError;
use super::fault::InputFault;
use super::input::PushbackReader;
use super::options::ReadOptions;
use super::path::path_of;
use super::record::Record;
use super::warnings::{InputWarning, Warnings};

/// A reader of a CSV table, which turns each row into a JSON object.
pub(super) struct CsvRecords {
    rows: RowReader,
    columns: Vec<Column>,
    /// The fewest cells that a row may have. Columns at the end that have no name may be left out of a row.
    least_cells: usize,
    /// The JSON of the last row.
    json: Vec<u8>,
    non_data: NonDataDetector,
    /// Whether the header was a guess that could still prove to be a title, and has drawn no warning yet.
    may_be_title: bool,
}

impl CsvRecords {
    /// Reads the header, and the rows that are skipped under it.
    pub(super) fn begin(
        input: &mut PushbackReader,
        encoding: Encoding,
        options: &ReadOptions,
        warnings: &mut Warnings,
    ) -> Result<Self, ReadError> {
        let (rows, guess) = RowReader::begin(input, options)?;
        let (columns, least_cells, json, non_data, may_be_title) = Default::default();
        let mut csv = Self { rows, columns, least_cells, json, non_data, may_be_title };
        let unusable = |line, cause| ReadError::Unusable(InputFault::BadHeader { line, cause: Box::new(cause) });
        let mut header = Record::default();
        let outcome = csv.rows.next(input, &mut header, warnings);
        let Record { line, text } = header;
        if text.iter().any(|byte| *byte < b'\t') {
            return Err(unusable(line, InputFault::HeaderNotText));
        } else if let Some(invalid) = encoding.find_invalid(&text) {
            return Err(unusable(line, invalid.cause));
        }
        match (outcome, options.header_line) {
            (Ok(true), _) => {}
            (Ok(false), None) => return Ok(csv),
            (Ok(false), Some(line)) => return Err(unusable(line, InputFault::HeaderPastEnd)),
            (Err(ReadError::Bad(bad)), _) => return Err(unusable(bad.line, *bad.cause)),
            (Err(error), _) => return Err(error),
        }
        let row = String::from_utf8_lossy(&text);
        let texts: Vec<_> = csv.rows.cells.iter().map(|cell| cell.text(&row)).collect();
        let names: Vec<&str> = texts.iter().map(|name| name.trim()).collect();
        csv.name_columns(&names, options)?;
        if options.header_line.is_none() && csv.rows.preamble != Some(Preamble::Toa5) {
            let warning = guess.warning.or_else(|| header::warning_for(&names));
            csv.may_be_title = warning.is_none() && names.len() > 1;
            if let Some(doubt) = warning {
                warnings.add(InputWarning::DoubtfulHeader { line, doubt });
            }
        }
        if guess.has_other_delimiter {
            warnings.add(InputWarning::SeveralDelimiters { chosen: guess.delimiter.into() });
        }
        csv.rows.enter_table(input, text, options.skip_rows)?;
        Ok(csv)
    }

    /// Makes the columns, and checks that those which the options name are among them.
    fn name_columns(&mut self, names: &[&str], options: &ReadOptions) -> Result<(), ReadError> {
        let mode = if self.rows.preamble == Some(Preamble::Toa5) { CellMode::Toa5 } else { CellMode::Inferred };
        for (name, written) in header::distinct(names).into_iter().zip(names) {
            let notation = Notation::new(options.decimal, self.rows.delimiter);
            self.columns.push(Column::new(name, written.is_empty(), mode, notation));
        }
        self.least_cells = self.columns.iter().rposition(|column| !column.is_unnamed).map_or(1, |last| last + 1);
        for name in &options.text_columns {
            self.column(name, "to keep as text")?.mode = CellMode::Text;
        }
        options.time_field.iter().try_for_each(|name| self.column(name, "to take times from").map(drop))
    }

    /// The column that has this name, written plainly or quoted as in a path.
    fn column(&mut self, name: &str, purpose: &'static str) -> Result<&mut Column, ReadError> {
        let position = |name: &str| self.columns.iter().position(|column| column.name == name);
        let as_path =
            || path_of(name).filter(|path| path.names().len() == 1).and_then(|path| position(&path.names()[0]));
        let Some(index) = position(name).or_else(as_path) else {
            let columns = self.columns.iter().map(|column| column.name.clone()).collect();
            return Err(ReadError::Unusable(InputFault::NoSuchColumn { name: name.into(), purpose, columns }));
        };
        Ok(&mut self.columns[index])
    }

    /// The lines to put above bad rows, so that they read the same with the same options.
    pub(super) fn heading(&self) -> Arc<[u8]> {
        self.rows.heading.clone()
    }

    /// How far below the header the last row is. `None` unless it could be a row of units.
    pub(super) fn unit_rows(&self) -> Option<u64> {
        self.non_data.unit_rows()
    }

    /// Reads the next row, if there is one.
    pub(super) fn next(
        &mut self,
        input: &mut PushbackReader,
        record: &mut Record,
        warnings: &mut Warnings,
    ) -> Result<bool, ReadError> {
        let is_there = self.rows.next(input, record, warnings)?;
        if !is_there {
            self.non_data.end_table(warnings);
        } else if self.may_be_title {
            self.warn_if_header(record, warnings);
        }
        Ok(is_there)
    }

    /// Warns if a row looks like the real header. A title as wide as its table shows only when the real header comes,
    /// and a pipe cannot wait for that.
    fn warn_if_header(&mut self, Record { line, text }: &Record, warnings: &mut Warnings) {
        let are_names = |row| self.rows.cells.iter().all(|cell| cell.text(row).starts_with(char::is_alphabetic));
        let is_like_header = self.rows.follows_blank && str::from_utf8(text).is_ok_and(are_names);
        if is_like_header {
            warnings.add(InputWarning::RowLikeHeader { line: *line });
        }
        self.may_be_title = !is_like_header && *line < header::MAX_LINES as u64;
    }

    /// Converts `record`, which is what `next` last read, to a JSON object.
    pub(super) fn row_as_json(&mut self, record: &Record, warnings: &mut Warnings) -> Result<&[u8], ReadError> {
        let cells = &self.rows.cells;
        let (width, count) = (self.columns.len(), cells.len());
        if count < self.least_cells || !cells.iter().skip(width).all(Cell::is_empty) {
            let may_be_title = width == 1 || (self.may_be_title && count > width);
            return Err(record.bad(InputFault::WrongWidth { header: width, row: count, may_be_title }));
        }
        let row = str::from_utf8(&record.text).map_err(|error| record.bad(error.to_string()))?;
        self.json.clear();
        for (index, (column, cell)) in self.columns.iter_mut().zip(cells).enumerate() {
            if !(column.is_unnamed && cell.is_empty()) {
                self.non_data.add_cell(index, column.write(&mut self.json, &cell.text(row), warnings));
            }
        }
        let label = cells.iter().find(|cell| !cell.is_empty()).map(|cell| cell.text(row)).unwrap_or_default();
        self.non_data.end_row(record.line, self.rows.depth, &label, &mut self.columns, warnings);
        self.columns.iter_mut().for_each(|column| column.warn_if_mixed(warnings));
        match self.json.first_mut() {
            Some(comma) => *comma = b'{',
            None => self.json.push(b'{'),
        }
        self.json.push(b'}');
        Ok(&self.json)
    }
}
