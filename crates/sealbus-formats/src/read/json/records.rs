//! Finding each object in JSON text: one to a line, laid out over several, or in arrays.
//!
//! `serde_json`'s stream reader is not used: it has no limit on a value's size, does not enter an array, and cannot go
//! on after an error.

use std::io::{self, BufRead};

use sealbus_model::limits::MAX_EVENT_BYTES;

use crate::read::error::ReadError;
use crate::read::fault::InputFault;
use crate::read::input::PushbackReader;
use crate::read::lines::{TextLines, without_ending};
use crate::read::record::Record;

/// The most bytes in a document whose elements are the events. Such a document is held in memory whole.
const MAX_DOCUMENT_BYTES: usize = 256 << 20;

/// A splitter of JSON text into the text of each top-level object.
pub(super) struct JsonRecords {
    lines: TextLines,
    /// Whether each object is a document whose elements are the events, and not itself an event.
    is_document: bool,
    /// The column of the next byte, counted from 0.
    column: usize,
    /// The line on which the array that is being read began. `None` outside an array.
    array: Option<u64>,
    /// The line and column of an object that broke off, while its remaining lines are being refused. Only an object in
    /// that column is known not to be a part of it.
    broken: Option<(u64, usize)>,
    /// Whether the last record spanned lines or was in an array, and so may need compacting.
    pub(super) is_laid_out: bool,
}

impl JsonRecords {
    pub(super) fn new(is_document: bool) -> Self {
        let lines = TextLines::with_limit(if is_document { MAX_DOCUMENT_BYTES } else { MAX_EVENT_BYTES });
        Self { lines, is_document, column: 0, array: None, broken: None, is_laid_out: false }
    }

    /// Reads the text of the next object, if there is one. The caller checks that it is valid.
    pub(super) fn next(&mut self, input: &mut PushbackReader, record: &mut Record) -> Result<bool, ReadError> {
        loop {
            record.text.clear();
            if let (Some(line), None) = (self.array, self.broken) {
                match self.skip_separators(input)? {
                    Some(b']') => self.take(input, b']'),
                    Some(_) => return self.scan(input, record),
                    None => {
                        self.array = None;
                        record.line = line;
                        return Err(record.bad("the array that begins here is never closed"));
                    }
                }
                self.array = None;
            }
            record.line = self.lines.number();
            if !self.lines.append(input, &mut record.text)? {
                return Ok(false);
            }
            let (content, is_cut) = (record.text.trim_ascii(), self.lines.is_over_limit(&record.text));
            let indent = record.text.len() - record.text.trim_ascii_start().len();
            let is_laid_out = match (content, self.broken) {
                ([], _) if !is_cut => continue,
                ([b']', ..], Some((_, column))) if self.array.is_some() && indent < column.max(1) => true,
                (_, Some((line, column))) if indent != column || !content.starts_with(b"{") => {
                    record.text.truncate(without_ending(&record.text).len());
                    return Err(record.bad(format!("this is part of the broken object that began on line {line}")));
                }
                _ if self.array.is_some() => true,
                ([b'{', ..], _) => !is_cut && !content.ends_with(b"}"),
                ([b'[', rest @ ..], _) => matches!(rest.trim_ascii_start(), [] | [b'{' | b']', ..]),
                _ => false,
            };
            (self.broken, self.is_laid_out) = (None, is_laid_out);
            if !is_laid_out {
                record.text.truncate(without_ending(&record.text).len());
                return if is_cut { Err(record.bad(self.too_large(false))) } else { Ok(true) };
            }
            self.lines.unread(input, &record.text[indent..], record.line);
            self.column = indent;
            match record.text[indent] {
                _ if self.array.is_some() => {}
                b'[' => {
                    self.take(input, b'[');
                    self.array = Some(record.line);
                }
                _ => return self.scan(input, record),
            }
        }
    }

    /// Reads to the end of one value, by following only quotes and brackets.
    fn scan(&mut self, input: &mut PushbackReader, record: &mut Record) -> Result<bool, ReadError> {
        record.text.clear();
        record.line = self.lines.number();
        let (column, mut depth, mut previous) = (self.column, 0, b',');
        let (mut is_quoted, mut is_escaped) = (false, false);
        let unclosed = || InputFault::from("the object that begins here is never closed");
        let cause = loop {
            let Some(&byte) = input.fill_buf()?.first() else { break unclosed() };
            match byte {
                _ if self.lines.is_over_limit(&record.text) => break self.too_large(true),
                b'\r' | b'\n' if is_quoted => break "a quote in the object that begins here is never closed".into(),
                _ if is_escaped => is_escaped = false,
                b'"' => is_quoted = !is_quoted,
                _ if is_quoted => is_escaped = byte == b'\\',
                b'{' if !matches!(previous, b':' | b',' | b'[') => break unclosed(),
                b',' | b']' if depth == 0 => return Ok(true),
                b'{' | b'[' => depth += 1,
                b'}' | b']' => depth -= 1,
                _ => {}
            }
            previous = if byte.is_ascii_whitespace() { previous } else { byte };
            record.text.push(byte);
            self.take(input, byte);
            if depth <= 0 && !is_quoted && matches!(byte, b'}' | b']') {
                return Ok(self.finish(input, record).map(|()| true)?);
            }
        };
        self.broken = Some((record.line, column));
        if memchr::memchr2(b'\n', b'\r', &record.text).is_none() {
            self.lines.append(input, &mut record.text)?;
        }
        self.lines.keep_first_line(input, &mut record.text, record.line);
        Err(record.bad(if record.text.contains(&0) { InputFault::NulBytes } else { cause }))
    }

    fn too_large(&self, may_be_unclosed: bool) -> InputFault {
        InputFault::ObjectTooLarge { limit_bytes: self.lines.limit(), may_be_unclosed, is_document: self.is_document }
    }

    /// Adds the rest of the object's last line to the record, outside an array. Anything there but a comma then makes
    /// the record invalid.
    fn finish(&mut self, input: &mut PushbackReader, record: &mut Record) -> io::Result<()> {
        let mut rest = Vec::new();
        if self.array.is_none() && self.lines.append(input, &mut rest)? && !matches!(rest.trim_ascii(), b"" | b",") {
            record.text.extend_from_slice(without_ending(&rest));
        }
        Ok(())
    }

    fn skip_separators(&mut self, input: &mut PushbackReader) -> io::Result<Option<u8>> {
        loop {
            match input.fill_buf()?.first().copied() {
                Some(byte) if byte == b',' || byte.is_ascii_whitespace() => self.take(input, byte),
                next => return Ok(next),
            }
        }
    }

    fn take(&mut self, input: &mut PushbackReader, byte: u8) {
        self.column = if matches!(byte, b'\r' | b'\n') { 0 } else { self.column + 1 };
        self.lines.take(input, byte);
    }
}
