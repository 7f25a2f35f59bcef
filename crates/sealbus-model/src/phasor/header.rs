//! The header and the checksum that every C37.118 frame has (IEEE C37.118.2-2011, 6.2).

use bytes::BufMut;

/// The length of the header: SYNC, FRAMESIZE, IDCODE, SOC and FRACSEC.
pub const HEADER_BYTES: usize = 14;
pub const CHECKSUM_BYTES: usize = 2;
/// The first byte of every frame.
pub const SYNC: u8 = 0xAA;

static CHECKSUM: crc::Crc<u16, crc::Table<16>> = crc::Crc::<u16, crc::Table<16>>::new(&crc::CRC_16_IBM_3740);

/// The type of a frame. The variants are in the order of their codes on the wire.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FrameKind {
    Data,
    /// Free text, which the standard calls a header frame.
    Text,
    Config1,
    Config2,
    Command,
    Config3,
}

/// The fields that every frame begins with, apart from its size.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Header {
    pub kind: FrameKind,
    /// 1 for the standard of 2005, and 2 for that of 2011.
    pub version: u8,
    /// The id of the source that sent the frame.
    pub idcode: u16,
    /// Second of century: the time in whole seconds since 1970.
    pub soc: u32,
    pub time_quality: u8,
    /// The fraction of the second, in units of the configuration's time base.
    pub fracsec: u32,
}

impl Header {
    /// Reads a header, and the size that it declares for its frame. `None` if `bytes` do not begin with a valid header.
    pub fn read(bytes: &[u8]) -> Option<(Self, usize)> {
        let &[SYNC, sync, z0, z1, i0, i1, s0, s1, s2, s3, time_quality, f0, f1, f2] = bytes.first_chunk()? else {
            return None;
        };
        let kinds = [
            FrameKind::Data,
            FrameKind::Text,
            FrameKind::Config1,
            FrameKind::Config2,
            FrameKind::Command,
            FrameKind::Config3,
        ];
        let header = Self {
            kind: *kinds.get(usize::from(sync >> 4))?,
            version: Some(sync & 0xF).filter(|version| matches!(version, 1 | 2))?,
            idcode: u16::from_be_bytes([i0, i1]),
            soc: u32::from_be_bytes([s0, s1, s2, s3]),
            time_quality,
            fracsec: u32::from_be_bytes([0, f0, f1, f2]),
        };
        Some((header, u16::from_be_bytes([z0, z1]).into())).filter(|(_, size)| *size >= HEADER_BYTES + CHECKSUM_BYTES)
    }

    /// Builds a whole frame with this header, `body` and a checksum. `None` if the body is too long for one frame.
    pub fn frame(self, body: &[u8]) -> Option<Vec<u8>> {
        let size = u16::try_from(HEADER_BYTES + body.len() + CHECKSUM_BYTES).ok()?;
        let mut out = Vec::with_capacity(size.into());
        self.write(size, &mut out);
        out.extend_from_slice(body);
        out.put_u16(CHECKSUM.checksum(&out));
        Some(out)
    }

    pub(super) fn write(self, size: u16, out: &mut Vec<u8>) {
        out.extend([SYNC, (self.kind as u8) << 4 | self.version]);
        out.put_u16(size);
        out.put_u16(self.idcode);
        out.put_u32(self.soc);
        out.put_u8(self.time_quality);
        out.put_uint(self.fracsec.into(), 3);
    }
}

/// Whether a whole frame ends in the CRC of the rest of it.
pub fn has_good_checksum(frame: &[u8]) -> bool {
    frame.split_last_chunk().is_some_and(|(rest, checksum)| CHECKSUM.checksum(rest).to_be_bytes() == *checksum)
}

/// What lies between a whole frame's header and its checksum.
pub fn body_of(frame: &[u8]) -> &[u8] {
    frame.get(HEADER_BYTES..frame.len().saturating_sub(CHECKSUM_BYTES)).unwrap_or_default()
}
