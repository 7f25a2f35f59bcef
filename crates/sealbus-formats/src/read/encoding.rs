//! Bytes to UTF-8.

use std::io::{self, BufRead, Read};
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use encoding_rs::{UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::{Input, lines};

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

impl Encoding {
    /// Decoding puts U+FFFD in the place of bytes that mean nothing.
    pub(super) fn require_decoded(self, text: &[u8]) -> Result<(), String> {
        if self.0 == UTF_8 || memchr::memmem::find(text, "\u{fffd}".as_bytes()).is_none() {
            return Ok(());
        }
        Err(format!("it has bytes that are not {}; save the file as UTF-8, or name its --encoding", self.0.name()))
    }
}

pub(super) fn is_marked_as_utf16(start: &[u8]) -> bool {
    encoding_rs::Encoding::for_bom(start).is_some_and(|(encoding, _)| encoding != UTF_8)
}

/// Decodes what was named, or what the first bytes show. Returns the encoding, if either settled it.
pub(super) fn decode_known(mut input: Input, named: Option<Encoding>) -> io::Result<(Input, Option<Encoding>)> {
    // Plain text waits for no byte beyond its first line, however short.
    let is_plain = input.peek(2)?.iter().all(|byte| (1..0x80).contains(byte));
    let start = if is_plain { Vec::new() } else { input.peek(4)? };
    let shown = match start[..] {
        [1..0x80, 0, 1..0x80, 0] => Some(UTF_16LE),
        [0, 1..0x80, 0, 1..0x80] => Some(UTF_16BE),
        _ => None,
    };
    let marked = encoding_rs::Encoding::for_bom(&start).inspect(|(_, length)| input.consume(*length));
    Ok(match marked.map(|(encoding, _)| encoding).or(named.map(|named| named.0)).or(shown) {
        Some(encoding) if encoding != UTF_8 => (transcode(input, encoding), Some(Encoding(encoding))),
        known => (input, known.map(Encoding)),
    })
}

fn transcode(input: Input, from: &'static encoding_rs::Encoding) -> Input {
    Input::new(DecodeReaderBytesBuilder::new().encoding(Some(from)).bom_sniffing(false).build(input))
}

/// Text that is UTF-8, or else Windows-1252, as its first character that is not ASCII shows.
pub(super) struct Unlabelled {
    input: Input,
    is_settled: bool,
    is_windows: Arc<AtomicBool>,
}

impl Unlabelled {
    /// Sets `is_windows` if it turns out to be that.
    pub(super) fn new(input: Input, is_windows: Arc<AtomicBool>) -> Self {
        Self { input, is_settled: false, is_windows }
    }

    fn settle(&mut self) -> io::Result<()> {
        self.is_settled = true;
        let line = lines::peek_first(&mut self.input)?;
        if line.utf8_chunks().next().is_some_and(|chunk| chunk.valid().is_empty()) {
            self.input = transcode(std::mem::replace(&mut self.input, Input::new(io::empty())), WINDOWS_1252);
            self.is_windows.store(true, Relaxed);
        }
        Ok(())
    }
}

impl Read for Unlabelled {
    fn read(&mut self, mut buffer: &mut [u8]) -> io::Result<usize> {
        if !self.is_settled {
            let available = self.input.fill_buf()?;
            match encoding_rs::Encoding::ascii_valid_up_to(available) {
                0 if !available.is_empty() => self.settle()?,
                ascii => buffer = buffer.split_at_mut(ascii.min(buffer.len())).0,
            }
        }
        self.input.read(buffer)
    }
}
