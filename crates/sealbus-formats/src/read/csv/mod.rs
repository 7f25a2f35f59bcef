//! CSV rows to JSON objects.

mod cells;
mod header;
mod notation;
mod row;

use sealbus_model::{Path, json};

pub(super) use self::header::looks_like_header;
pub use self::notation::Decimal;
use self::notation::Notation;
use self::row::Cell;
use super::lines::TextLines;
use super::{BadRecord, Input, ReadError, ReadOptions, Record};

const MIXED: &str = "has both numbers and text, and filters do not compare text with numbers";

pub(super) struct CsvRecords {
    lines: TextLines,
    delimiter: u8,
    header_text: Vec<u8>,
    columns: Vec<Column>,
    /// Columns at the end that have no name may be left out of a row.
    least_cells: usize,
    /// The present row's.
    cells: Vec<Cell>,
    json: Vec<u8>,
    has_repeated_header: bool,
    /// The header was a guess, and has drawn no warning yet.
    may_be_title: bool,
    pub(super) warnings: Vec<String>,
}

struct Column {
    name: String,
    /// What comes before its value in a row's JSON.
    prefix: Vec<u8>,
    is_unnamed: bool,
    notation: Notation,
    /// Whether it has had a number, and whether text.
    kinds: [bool; 2],
    warned_of: Vec<&'static str>,
}

impl CsvRecords {
    /// Reads as far as the header.
    pub(super) fn begin(input: &mut Input, options: &ReadOptions) -> Result<Self, ReadError> {
        let mut lines = TextLines::default();
        let header::Found { delimiter, has_rival, doubt } = header::find(&mut lines, input, options)?;
        let (header_text, columns, least_cells, cells, json, has_repeated_header, warnings) = Default::default();
        let mut csv = Self {
            lines,
            delimiter,
            header_text,
            columns,
            least_cells,
            cells,
            json,
            has_repeated_header,
            may_be_title: false,
            warnings,
        };
        let unusable =
            |line, cause: &str| ReadError::Unusable(format!("line {line}: the header cannot be read: {cause}"));
        let mut header = Record::default();
        match (csv.next(input, &mut header), options.header_line) {
            (Ok(true), _) => {}
            (Ok(false), None) => return Ok(csv),
            (Ok(false), Some(line)) => return Err(unusable(line, "the input ends before it; check --header-line")),
            (Err(ReadError::Bad(bad)), _) => return Err(unusable(bad.line, &bad.cause)),
            (Err(error), _) => return Err(error),
        }
        let Record { line, text } = header;
        if text.iter().any(|byte| *byte < b'\t') {
            return Err(unusable(line, "it is not text; save a spreadsheet as CSV, or name the --encoding"));
        }
        let row = text_of(&text).map_err(|cause| unusable(line, &cause))?;
        let texts: Vec<_> = csv.cells.iter().map(|cell| cell.text(row)).collect();
        let names: Vec<&str> = texts.iter().map(|name| name.trim()).collect();
        for (name, written) in header::distinct(&names).into_iter().zip(&names) {
            let mut prefix = vec![b','];
            json::write_string(&mut prefix, &name);
            prefix.push(b':');
            let (is_unnamed, notation) = (written.is_empty(), Notation::new(options.decimal, delimiter));
            csv.columns.push(Column { name, prefix, is_unnamed, notation, kinds: [false; 2], warned_of: Vec::new() });
        }
        csv.least_cells = csv.columns.iter().rposition(|column| !column.is_unnamed).map_or(1, |last| last + 1);
        let doubt = match csv.columns.iter().filter(|column| column.is_unnamed).count() {
            _ if options.header_line.is_some() => None,
            _ if doubt.is_some() => doubt,
            _ if names.iter().any(|name| cells::is_number(name)) => Some("but it has numbers, as a row of data would"),
            unnamed => (2 * unnamed > names.len()).then_some("but most of its cells are empty"),
        };
        let warning =
            |doubt| format!("line {line} is taken as the header, {doubt}; name another with --header-line, or add one");
        csv.warnings.extend(doubt.map(warning));
        csv.may_be_title = options.header_line.is_none() && doubt.is_none() && names.len() > 1;
        if has_rival {
            let chosen = char::from(delimiter);
            csv.warnings.push(format!(
                "the header is split at {chosen:?}, but has another delimiter too; --delimiter overrides that"
            ));
        }
        csv.header_text = text;
        Ok(csv)
    }

    pub(super) fn header_text(&self) -> &[u8] {
        &self.header_text
    }

    pub(super) fn require_column(&self, name: &str, path: Option<&Path>) -> Result<(), ReadError> {
        let names: Vec<&String> = self.columns.iter().map(|column| &column.name).collect();
        let is_named = |column: &&String| {
            *column == name || path.is_some_and(|path| path.names() == std::slice::from_ref(*column))
        };
        if names.is_empty() || names.iter().any(is_named) {
            return Ok(());
        }
        let names = format!("{names:?}");
        Err(ReadError::Unusable(format!(
            "there is no column {name:?} to take times from; the columns are {names:.500}, unless --header-line names another line"
        )))
    }

    /// Reads the next row that has anything in it, if there is one.
    pub(super) fn next(&mut self, input: &mut Input, record: &mut Record) -> Result<bool, ReadError> {
        let mut follows_blank = false;
        loop {
            record.text.clear();
            record.line = self.lines.number();
            if !self.lines.append(input, &mut record.text)? {
                return Ok(false);
            }
            let extend = |text: &mut Vec<u8>| self.lines.append(input, text);
            if let Err(cause) = row::split(&mut record.text, self.delimiter, &mut self.cells, extend)? {
                // The lines that an open quote swallowed are read again, as rows.
                self.lines.keep_first(input, &mut record.text, record.line);
                let Record { line, text } = std::mem::take(record);
                return Err(ReadError::Bad(BadRecord { line, cause: cause.into(), text }));
            }
            if self.columns.len() > 1 && record.text == self.header_text {
                if !std::mem::replace(&mut self.has_repeated_header, true) {
                    self.warnings.push(format!("line {} repeats the header; such lines are skipped", record.line));
                }
            // In a file of one column, a quoted empty cell is the only way to write a null.
            } else if !self.cells.iter().all(Cell::is_empty) || (self.columns.len() == 1 && record.text == b"\"\"") {
                if self.may_be_title {
                    self.warn_if_header(record, follows_blank);
                }
                return Ok(true);
            } else {
                follows_blank = true;
            }
        }
    }

    /// A title as wide as its table shows only when the real header comes, and a pipe cannot wait for that.
    fn warn_if_header(&mut self, Record { line, text }: &Record, follows_blank: bool) {
        let are_names = |row| self.cells.iter().all(|cell| cell.text(row).starts_with(char::is_alphabetic));
        let is_like_header = follows_blank && str::from_utf8(text).is_ok_and(are_names);
        if is_like_header {
            self.warnings.push(format!(
                "line {line} is taken as a row, but looks like a header below a title; if it is, use --header-line {line}"
            ));
        }
        self.may_be_title = !is_like_header && *line < header::MAX_LINES as u64;
    }

    /// `row` is what `next` last read.
    pub(super) fn row_as_json(&mut self, row: &[u8]) -> Result<&[u8], String> {
        let (width, count) = (self.columns.len(), self.cells.len());
        if count < self.least_cells || !self.cells.iter().skip(width).all(Cell::is_empty) {
            let (noun, hint) = match width {
                1 => {
                    ("cell", "; if it has a title above it, name its line with --header-line, or else the --delimiter")
                }
                _ if self.may_be_title && count > width => ("cells", "; if that is a title, use --header-line"),
                _ => ("cells", ""),
            };
            return Err(format!("the header has {width} {noun}, but this row has {count}{hint}"));
        }
        let row = text_of(row)?;
        self.json.clear();
        for (column, cell) in self.columns.iter_mut().zip(&self.cells) {
            if column.is_unnamed && cell.is_empty() {
                continue;
            }
            self.json.extend_from_slice(&column.prefix);
            let doubt = cells::write_value(&mut self.json, &cell.text(row), &mut column.notation);
            match self.json.last() {
                Some(b'0'..=b'9') => column.kinds[0] = true,
                Some(b'"') => column.kinds[1] = true,
                _ => {}
            }
            if let Some(doubt) = doubt.or((column.kinds == [true; 2] && column.warned_of.is_empty()).then_some(MIXED))
                && !column.warned_of.contains(&doubt)
            {
                column.warned_of.push(doubt);
                self.warnings.push(format!("column {:?} {doubt}", column.name));
            }
        }
        match self.json.first_mut() {
            Some(comma) => *comma = b'{',
            None => self.json.push(b'{'),
        }
        self.json.push(b'}');
        Ok(&self.json)
    }
}

fn text_of(row: &[u8]) -> Result<&str, String> {
    str::from_utf8(row).map_err(|error| {
        format!("byte {} is not UTF-8; save the file as UTF-8, or name its --encoding", error.valid_up_to() + 1)
    })
}
