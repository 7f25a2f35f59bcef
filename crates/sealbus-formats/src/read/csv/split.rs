//! Splitting one row into cells.
//!
//! This is not left to `csv` or `csv-core`. They share a parser that accepts any input, and no option changes this:
//!
//! - Text after a closing quote is added to the cell, and a quote that is open at the end of the input is closed. A
//!   stray quote would silently join rows, where here it is an error that costs only its own line.
//! - A quote opens a cell only as its first byte, so `a, "b, c"` would be three cells.
//! - It does not tell which cells were quoted, so it can trim the spaces around all cells or none.
//!
//! Making up for those would mean scanning each row's quotes again, which is all that this file does. The tests compare
//! the two on well-formed files.

use std::borrow::Cow;
use std::io;
use std::ops::Range;

use crate::read::lines::is_oversized;

const OVERSIZED: &str = "the row is larger than the limit of 1 MiB, or a quote in it is never closed";

/// The position of one cell's text in its row, without quotes or spaces around it.
pub(super) struct Cell {
    span: Range<usize>,
    is_quoted: bool,
}

impl Cell {
    pub(super) fn is_empty(&self) -> bool {
        self.span.is_empty()
    }

    /// The cell's text in `row`, with doubled quotes undone.
    #[inline]
    pub(super) fn text<'a>(&self, row: &'a str) -> Cow<'a, str> {
        let text = &row[self.span.clone()];
        if self.is_quoted && text.contains('"') { text.replace("\"\"", "\"").into() } else { text.into() }
    }
}

/// Splits one line, and returns each cell's text. The error is the cause of a malformed line.
pub fn split_csv_line(line: &str, delimiter: u8) -> Result<Vec<String>, &'static str> {
    let mut cells = Vec::new();
    split_row(&mut line.into(), delimiter, &mut cells, |_| Ok(false)).expect("nothing more is read")?;
    Ok(cells.iter().map(|cell| cell.text(line).into()).collect())
}

/// Splits a row into `cells`. The inner error is the cause of a malformed row.
///
/// `text` holds a line, and `extend` adds the next while a quote is open. On success `text` is left without its last
/// line end. Spaces around a cell are not part of it, unless they are inside its quotes.
pub(super) fn split_row(
    text: &mut Vec<u8>,
    delimiter: u8,
    cells: &mut Vec<Cell>,
    mut extend: impl FnMut(&mut Vec<u8>) -> io::Result<bool>,
) -> io::Result<Result<(), &'static str>> {
    let is_space = |byte: &&u8| matches!(byte, b' ' | b'\t') && **byte != delimiter;
    let mut at = 0;
    cells.clear();
    if is_oversized(text) {
        return Ok(Err(OVERSIZED));
    }
    loop {
        at += text[at..].iter().take_while(is_space).count();
        if text.get(at) == Some(&b'"') {
            at += 1;
            let start = at;
            let end = loop {
                match memchr::memchr(b'"', &text[at..]) {
                    Some(offset) if text.get(at + offset + 1) == Some(&b'"') => at += offset + 2,
                    Some(offset) => break at + offset,
                    None => {
                        at = text.len();
                        if !extend(text)? {
                            return Ok(Err("a quote is opened and never closed"));
                        } else if is_oversized(text) {
                            return Ok(Err(OVERSIZED));
                        }
                    }
                }
            };
            cells.push(Cell { span: start..end, is_quoted: true });
            at = end + 1 + text[end + 1..].iter().take_while(is_space).count();
        } else {
            let rest = &text[at..];
            let is_end = |byte: &u8| *byte == delimiter || matches!(byte, b'\r' | b'\n');
            let length = rest.iter().position(is_end).unwrap_or(rest.len());
            let spaces = rest[..length].iter().rev().take_while(is_space).count();
            cells.push(Cell { span: at..at + length - spaces, is_quoted: false });
            at += length;
        }
        match text.get(at) {
            Some(byte) if *byte == delimiter => at += 1,
            None | Some(b'\r' | b'\n') => break,
            Some(_) => return Ok(Err("a quote is not closed at the end of its cell")),
        }
    }
    text.truncate(at);
    Ok(Ok(()))
}
