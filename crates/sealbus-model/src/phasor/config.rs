//! Configuration frames: CFG-2 and CFG-3 (IEEE C37.118.2-2011, 6.4).

use bytes::Bytes;

use super::header::{CHECKSUM_BYTES, FrameKind, HEADER_BYTES, Header};
use super::layout::{Layout, Station};

/// The most bytes that the fragments of one CFG-3 may add up to.
pub const MAX_CONFIG_BYTES: usize = 128 << 10;
const MAX_BODY_BYTES: usize = u16::MAX as usize - HEADER_BYTES - CHECKSUM_BYTES;

/// A well-formed configuration, which says how to read the data frames of one source.
#[derive(Clone)]
pub struct Config {
    /// The header, whose size field is unused, then the body. A CFG-3's fragments are joined, and have no CONT_IDX.
    encoded: Bytes,
    header: Header,
    time_base: u32,
    /// The size of each of its data frames.
    data_bytes: usize,
}

impl Config {
    /// Makes a configuration from a header and a body, with any fragments joined. `None` if it is malformed, or is not
    /// a CFG-2 or a CFG-3.
    pub fn new(header: Header, body: &[u8]) -> Option<Self> {
        let mut encoded = Vec::with_capacity(HEADER_BYTES + body.len());
        header.write(u16::MAX, &mut encoded);
        encoded.extend_from_slice(body);
        Self::decode(encoded.into())
    }

    pub(super) fn decode(encoded: Bytes) -> Option<Self> {
        let (header, _) = Header::read(&encoded)?;
        let body = &encoded[HEADER_BYTES..];
        let limit = match header.kind {
            FrameKind::Config2 => MAX_BODY_BYTES,
            FrameKind::Config3 => MAX_CONFIG_BYTES,
            _ => return None,
        };
        let layout = Layout::parse(header.kind, Some(body).filter(|body| body.len() <= limit)?)?;
        let time_base = Some(layout.time_base & 0xFF_FFFF).filter(|base| *base > 0)?;
        let data_bytes = HEADER_BYTES + layout.stations.iter().map(Station::data_bytes).sum::<usize>() + CHECKSUM_BYTES;
        Some(Self { encoded, header, time_base, data_bytes })
    }

    pub fn header(&self) -> Header {
        self.header
    }

    /// Whether a frame with this header and size can be a data frame of this configuration.
    pub fn describes(&self, header: Header, size: usize) -> bool {
        header.kind == FrameKind::Data && header.idcode == self.header.idcode && size == self.data_bytes
    }

    /// Whether the two differ at most in when they were sent.
    pub fn is_same_as(&self, other: &Self) -> bool {
        (self.header.kind, self.header.idcode, self.body()) == (other.header.kind, other.header.idcode, other.body())
    }

    /// Appends the configuration as one frame, or a long CFG-3 as several fragments.
    pub fn write(&self, out: &mut Vec<u8>) {
        if self.header.kind == FrameKind::Config2 {
            return out.extend(self.header.frame(self.body()).into_iter().flatten());
        }
        let fragments = self.body().chunks(MAX_BODY_BYTES - 2);
        let count = fragments.len();
        for (number, fragment) in (1..).zip(fragments) {
            let index = if count == 1 {
                0
            } else if usize::from(number) == count {
                u16::MAX
            } else {
                number
            };
            out.extend(self.header.frame(&[&index.to_be_bytes(), fragment].concat()).into_iter().flatten());
        }
    }

    /// The seconds between data frames, rounded up.
    pub fn period_seconds(&self) -> u16 {
        self.layout().data_rate.min(-1).unsigned_abs()
    }

    pub fn body(&self) -> &[u8] {
        &self.encoded[HEADER_BYTES..]
    }

    /// A copy that does not keep alive the buffer from which this was read.
    #[must_use]
    pub fn detached(&self) -> Self {
        Self { encoded: Bytes::copy_from_slice(&self.encoded), ..*self }
    }

    pub(super) fn encoded(&self) -> &[u8] {
        &self.encoded
    }

    pub(super) fn time_base(&self) -> u32 {
        self.time_base
    }

    pub(super) fn layout(&self) -> Layout<'_> {
        Layout::parse(self.header.kind, self.body()).expect("it was parsed when it was made")
    }
}
