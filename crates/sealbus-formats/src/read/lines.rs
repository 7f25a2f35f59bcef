//! Reading lines of bounded length.

use std::io::{self, BufRead, Read};

use sealbus_model::limits::MAX_EVENT_BYTES;

use super::input::PushbackReader;
use crate::bom;

/// A reader of lines of opaque bytes, in which a lone carriage return is content.
#[derive(Default)]
pub(super) struct OpaqueLines {
    /// Whether the rest of an oversized line is still unread. It is skipped only when the next line is wanted, so that
    /// the long one is refused at once.
    is_mid_line: bool,
}

impl OpaqueLines {
    /// Reads one line, if there is one, without its ending. A line over the limit is cut short, but to a length that is
    /// still over it.
    pub(super) fn next(&mut self, input: &mut impl BufRead, line: &mut Vec<u8>) -> io::Result<bool> {
        if self.is_mid_line {
            input.skip_until(b'\n')?;
        }
        line.clear();
        if input.take(MAX_EVENT_BYTES as u64 + 2).read_until(b'\n', line)? == 0 {
            return Ok(false);
        }
        let is_whole = line.pop_if(|last| *last == b'\n').is_some();
        line.pop_if(|last| is_whole && *last == b'\r');
        self.is_mid_line = !is_whole && line.len() > MAX_EVENT_BYTES;
        Ok(true)
    }
}

/// A reader of lines of text that end in LF, CR or CRLF, which also counts them.
pub(super) struct TextLines {
    /// The most bytes in a record.
    limit: usize,
    /// How many line ends have been read.
    ended: u64,
    /// Whether the last byte was a carriage return, so that a line feed that comes next belongs to the line before.
    /// Waiting to see would hold up a pipe.
    is_after_return: bool,
    /// Whether the rest of an oversized line is still to be skipped.
    is_mid_line: bool,
}

impl Default for TextLines {
    fn default() -> Self {
        Self::with_limit(MAX_EVENT_BYTES)
    }
}

impl TextLines {
    pub(super) fn with_limit(limit: usize) -> Self {
        Self { limit, ended: 0, is_after_return: false, is_mid_line: false }
    }

    pub(super) fn limit(&self) -> usize {
        self.limit
    }

    pub(super) fn is_over_limit(&self, text: &[u8]) -> bool {
        without_ending(text).len() > self.limit
    }

    /// The number of the line that comes next, counted from 1.
    pub(super) fn number(&self) -> u64 {
        self.ended + 1 + u64::from(self.is_mid_line)
    }

    /// Appends the next line with the byte that ends it, and returns whether there was a line. It stops once `text` is
    /// over the limit, and the next call skips the rest of that line.
    pub(super) fn append(&mut self, input: &mut PushbackReader, text: &mut Vec<u8>) -> io::Result<bool> {
        let begins_record = text.is_empty();
        let is_there = self.append_whole(input, text)?;
        // Files that were joined have a byte-order mark where each began.
        if begins_record
            && let mark @ 1.. = text.len() - bom::strip(text).len()
            && !self.is_over_limit(text)
        {
            text.drain(..mark);
        }
        Ok(is_there)
    }

    fn append_whole(&mut self, input: &mut PushbackReader, text: &mut Vec<u8>) -> io::Result<bool> {
        let mut is_there = false;
        loop {
            let available = input.fill_buf()?;
            if available.is_empty() {
                return Ok(is_there);
            }
            if std::mem::take(&mut self.is_after_return) && available[0] == b'\n' {
                text.extend(if text.is_empty() { None } else { Some(b'\n') });
                input.consume(1);
                continue;
            }
            let end = memchr::memchr2(b'\n', b'\r', available);
            let (length, is_kept) = (end.map_or(available.len(), |end| end + 1), !self.is_mid_line);
            if is_kept {
                text.extend_from_slice(&available[..length]);
                is_there = true;
            }
            self.is_after_return = available[length - 1] == b'\r';
            self.ended += u64::from(end.is_some());
            self.is_mid_line = end.is_none() && (!is_kept || self.is_over_limit(text));
            input.consume(length);
            if is_kept && (end.is_some() || self.is_mid_line) {
                return Ok(true);
            }
        }
    }

    /// Takes the next byte, which the caller has seen to be `byte`.
    pub(super) fn take(&mut self, input: &mut PushbackReader, byte: u8) {
        self.ended += u64::from(byte == b'\r' || (byte == b'\n' && !self.is_after_return));
        self.is_after_return = byte == b'\r';
        input.consume(1);
    }

    /// Pushes `text` back, to be read again as beginning on line `number`.
    pub(super) fn unread(&mut self, input: &mut PushbackReader, text: &[u8], number: u64) {
        input.unread(text);
        *self = Self { ended: number - 1, ..Self::with_limit(self.limit) };
    }

    /// Cuts `text`, which began on line `number`, to that line. The rest will be read again.
    pub(super) fn keep_first_line(&mut self, input: &mut PushbackReader, text: &mut Vec<u8>, number: u64) {
        if let Some(end) = memchr::memchr2(b'\n', b'\r', text) {
            self.unread(input, &text[end + 1..], number + 1);
            self.is_after_return = text[end] == b'\r';
            text.truncate(end);
        }
    }
}

pub(super) fn without_ending(line: &[u8]) -> &[u8] {
    line.strip_suffix(b"\n").or(line.strip_suffix(b"\r")).unwrap_or(line)
}

/// How many lines end in `text`.
pub(super) fn count_endings(text: &[u8]) -> u64 {
    let ends_line = |at: &usize| text[*at] == b'\r' || !text[..*at].ends_with(b"\r");
    memchr::memchr2_iter(b'\n', b'\r', text).filter(ends_line).count() as u64
}

/// Whether `text` is too large to be an event.
pub(super) fn is_oversized(text: &[u8]) -> bool {
    without_ending(text).len() > MAX_EVENT_BYTES
}

/// Returns everything up to the end of the first line that is not blank, without consuming it. It waits for no byte
/// beyond that.
pub(super) fn peek_first(input: &mut PushbackReader) -> io::Result<Vec<u8>> {
    let (mut head, mut has_text) = (Vec::new(), false);
    for byte in input.take(MAX_EVENT_BYTES as u64).bytes() {
        let byte = byte?;
        head.push(byte);
        has_text |= !byte.is_ascii_whitespace();
        if has_text && matches!(byte, b'\n' | b'\r') {
            break;
        }
    }
    input.unread(&head);
    Ok(head)
}
