//! Finding frames in a stream of bytes that may be damaged.

use std::fmt;

use bytes::{Buf, Bytes, BytesMut};
use sealbus_model::phasor::{FrameKind, HEADER_BYTES, Header, SYNC, has_good_checksum};

/// The most bytes of wasted checksum work that may be outstanding. Each false header could cost a checksum of 64 KiB.
/// Failed checksums therefore add to a debt, each byte that is passed pays some back, and past this limit only expected
/// frames are checked.
const MAX_DEBT_BYTES: usize = 4 << 20;
const REPAID_PER_BYTE: usize = 64;

/// A stretch of input that gave no event.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Damage {
    pub offset: u64,
    pub length: u64,
    pub cause: DamageCause,
}

/// The reason that a stretch of input gave no event.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum DamageCause {
    #[error("a frame with a bad checksum")]
    BadChecksum,
    #[error("a truncated frame")]
    Truncated,
    #[error("noise, which is no frame")]
    Noise,
    #[error("a frame of version 3 (IEEE C37.118.2-2024), and only versions 1 and 2 can be read")]
    Version3,
    #[error("a data frame that no configuration before it describes")]
    NoConfig,
    #[error("a malformed configuration")]
    BadConfig,
    #[error("a configuration past the limit of 4,096 sources and 16 MiB")]
    TooManySources,
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes from byte {}: {}", self.length, self.offset, self.cause)
    }
}

/// A stretch of input: a frame with a good checksum, or damage.
pub(super) enum Segment {
    /// A frame's offset in the input, its header and all its bytes.
    Frame(u64, Header, Bytes),
    Damage(Damage),
}

/// A splitter of a byte stream into frames, which finds the next frame again after damage.
#[derive(Default)]
pub(super) struct Splitter {
    buffer: BytesMut,
    /// The offset in the input of the buffer's first byte.
    offset: u64,
    is_at_end: bool,
    /// Where the bytes that are being skipped began, and the size that a header there declared. `None` outside damage.
    skipping: Option<(u64, Option<usize>)>,
    /// How far `has_frame_ahead` has looked: no expected frame begins between the buffer's first byte and this offset.
    searched_to: u64,
    /// The wasted checksum work that is outstanding, in bytes.
    debt: usize,
}

impl Splitter {
    pub(super) fn push(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
        self.is_at_end = false;
    }

    pub(super) fn mark_end(&mut self) {
        self.is_at_end = true;
    }

    /// The next frame or stretch of damage. `None` if more input is needed. `is_expected` knows the data frames of the
    /// configurations so far, by header and size.
    pub(super) fn poll(&mut self, is_expected: impl Fn(Header, usize) -> bool) -> Option<Segment> {
        loop {
            if self.buffer.is_empty() && self.is_at_end {
                return self.end_damage();
            }
            if self.buffer.len() < HEADER_BYTES && !self.is_at_end {
                return None;
            }
            let Some((header, size)) = Header::read(&self.buffer).or_else(|| outline_of_version3(&self.buffer)) else {
                let is_cut_header = self.buffer[0] == SYNC && self.buffer.len() < HEADER_BYTES;
                self.skip(is_cut_header.then_some(HEADER_BYTES));
                continue;
            };
            let (is_known, is_whole) = (is_expected(header, size), size <= self.buffer.len());
            // Noise that looks like the start of a long frame must not hold up the real ones behind it.
            if !is_whole && !self.is_at_end && (is_known || !self.has_frame_ahead(&is_expected)) {
                return None;
            }
            let is_checked = is_whole && (is_known || self.debt + size <= MAX_DEBT_BYTES);
            let is_valid = is_checked && has_good_checksum(&self.buffer[..size]);
            if (is_valid || is_known) && self.skipping.is_some() {
                return self.end_damage();
            }
            if is_valid && header.version == 3 {
                self.buffer.advance(size);
                let (offset, length) = (self.pass(size), size as u64);
                return Some(Segment::Damage(Damage { offset, length, cause: DamageCause::Version3 }));
            }
            if is_valid {
                return Some(Segment::Frame(self.pass(size), header, self.buffer.split_to(size).freeze()));
            }
            self.debt += if is_checked && !is_known { size } else { 0 };
            self.skip(Some(size));
        }
    }

    /// Whether a whole, expected frame with a good checksum begins later in the buffer.
    fn has_frame_ahead(&mut self, is_expected: impl Fn(Header, usize) -> bool) -> bool {
        self.searched_to = self.searched_to.max(self.offset + 1);
        loop {
            let rest = &self.buffer[(self.searched_to - self.offset) as usize..];
            match Header::read(rest).filter(|(header, size)| is_expected(*header, *size)).map(|(_, size)| size) {
                size if rest.len() < size.unwrap_or(HEADER_BYTES) => return false,
                Some(size) if has_good_checksum(&rest[..size]) => return true,
                _ => self.searched_to += 1,
            }
        }
    }

    /// Skips to the next byte that could begin a frame.
    fn skip(&mut self, declared_size: Option<usize>) {
        let count = 1 + self.buffer[1..].iter().take_while(|byte| **byte != SYNC).count();
        let start = self.pass(count);
        self.skipping.get_or_insert((start, declared_size));
        self.buffer.advance(count);
    }

    /// Counts `count` bytes as passed, and returns the offset at which they began.
    fn pass(&mut self, count: usize) -> u64 {
        self.debt = self.debt.saturating_sub(count * REPAID_PER_BYTE);
        self.offset += count as u64;
        self.offset - count as u64
    }

    /// Ends the stretch that is being skipped, and returns it. `None` if there is none.
    fn end_damage(&mut self) -> Option<Segment> {
        let (offset, declared_size) = self.skipping.take()?;
        let length = self.offset - offset;
        let cause = match declared_size {
            None => DamageCause::Noise,
            Some(size) if length < size as u64 => DamageCause::Truncated,
            Some(_) => DamageCause::BadChecksum,
        };
        Some(Segment::Damage(Damage { offset, length, cause }))
    }
}

/// Whether the bytes begin with the header of a frame, of any version of the standard.
pub fn begins_with_frame(bytes: &[u8]) -> bool {
    Header::read(bytes).or_else(|| outline_of_version3(bytes)).is_some()
}

/// The size of a frame of version 3, with a header that no configuration expects. Such a frame is found only so that it
/// can be named.
fn outline_of_version3(bytes: &[u8]) -> Option<(Header, usize)> {
    let mut header: [u8; HEADER_BYTES] =
        *bytes.first_chunk().filter(|header: &&[u8; HEADER_BYTES]| header[1] & 0xF == 3)?;
    header[1] = (FrameKind::Text as u8) << 4 | 2;
    Header::read(&header).map(|(header, size)| (Header { version: 3, ..header }, size))
}
