//! Bytes to UTF-8: as a byte-order mark says, or as the encoding that was named, or else unchanged.

use std::io;
use std::str::FromStr;

use encoding_rs::{UTF_8, UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::fault::InputFault;
use super::input::PushbackReader;
use super::lines::is_oversized;

/// A character encoding, by any of the names that browsers know.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Encoding(&'static encoding_rs::Encoding);

impl FromStr for Encoding {
    type Err = &'static str;

    fn from_str(label: &str) -> Result<Self, Self::Err> {
        encoding_rs::Encoding::for_label_no_replacement(label.as_bytes()).map(Self).ok_or(
            "not an encoding that is supported; name one such as utf-8, utf-16le, windows-1250, latin1 or shift_jis",
        )
    }
}

/// A report of bytes in a record that are not valid in its encoding.
pub(super) struct InvalidBytes {
    /// The offset of the first such byte in the record.
    pub(super) offset: usize,
    pub(super) cause: InputFault,
}

impl Encoding {
    /// Whether text in this encoding goes through a decoder. UTF-8 does not, so the parsers meet its bad bytes
    /// themselves.
    pub(super) fn is_decoded(self) -> bool {
        self.0 != UTF_8
    }

    /// Looks for bad bytes in `text`, which came from [`decode`].
    pub(super) fn find_invalid(self, text: &[u8]) -> Option<InvalidBytes> {
        // The decoder puts U+FFFD for bad bytes, but a C1 control for a byte that a code page leaves unassigned.
        let is_unicode = [UTF_16LE, UTF_16BE].contains(&self.0);
        let is_substitute = |next: char| next == '\u{fffd}' || (!is_unicode && ('\u{80}'..='\u{9f}').contains(&next));
        let offset = match str::from_utf8(text) {
            Ok(text) => text.find(is_substitute).filter(|_| self.is_decoded())?,
            // A record that was cut at its limit may end within a character.
            Err(error) if error.error_len().is_none() && is_oversized(text) => return None,
            Err(error) => error.valid_up_to(),
        };
        Some(InvalidBytes { offset, cause: InputFault::InvalidBytes { encoding: self.0.name() } })
    }
}

pub(super) fn is_marked_as_utf16(start: &[u8]) -> bool {
    encoding_rs::Encoding::for_bom(start).is_some_and(|(encoding, _)| encoding != UTF_8)
}

/// The input as UTF-8 with no byte-order mark, and the encoding that it had.
pub(super) fn decode(mut input: PushbackReader, named: Option<Encoding>) -> io::Result<(PushbackReader, Encoding)> {
    // The decoder waits for three bytes, which would hold up a pipe whose first line is shorter.
    if named.is_none() && input.peek(1)?.is_ascii() {
        return Ok((input, Encoding(UTF_8)));
    }
    // Given both a UTF-8 mark and an encoding, the decoder's passthrough would apply the encoding. The mark must win.
    let marked = encoding_rs::Encoding::for_bom(&input.peek(3)?).map(|(encoding, _)| Encoding(encoding));
    let encoding = marked.or(named).unwrap_or(Encoding(UTF_8));
    let text = DecodeReaderBytesBuilder::new()
        .encoding(encoding.is_decoded().then_some(encoding.0))
        .utf8_passthru(true)
        .strip_bom(true)
        .build(input);
    Ok((PushbackReader::new(text), encoding))
}
