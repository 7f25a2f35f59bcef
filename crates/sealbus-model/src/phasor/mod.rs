//! Events that are IEEE C37.118 data frames. docs/phasors.md describes their fields.
//!
//! Such an event travels as the frame and its configuration, so each can be read alone. Its JSON is made from those
//! bytes, which leaves no way for the two to disagree.

mod config;
mod measure;
mod reduce;

use std::sync::{Arc, OnceLock};

use bytes::{BufMut, Bytes};
use config::Layout;
pub use config::{Config, MAX_CONFIG_BYTES};
pub(crate) use reduce::{names_header, with_context};

use crate::{ContentType, Event, Time};

/// SYNC, FRAMESIZE, IDCODE, SOC and FRACSEC.
pub const HEADER_BYTES: usize = 14;
pub const CHECKSUM_BYTES: usize = 2;
pub const SYNC: u8 = 0xAA;

static CHECKSUM: crc::Crc<u16, crc::Table<16>> = crc::Crc::<u16, crc::Table<16>>::new(&crc::CRC_16_IBM_3740);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Data,
    Text,
    Config1,
    Config2,
    Command,
    Config3,
}

/// What every frame begins with.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Header {
    pub kind: Kind,
    /// 1 for the standard of 2005, and 2 for that of 2011.
    pub version: u8,
    pub idcode: u16,
    pub soc: u32,
    pub time_quality: u8,
    pub fracsec: u32,
}

impl Header {
    /// With the size that the frame declares. `None` if no frame begins so.
    pub fn read(bytes: &[u8]) -> Option<(Self, usize)> {
        let &[SYNC, sync, z0, z1, i0, i1, s0, s1, s2, s3, time_quality, f0, f1, f2] = bytes.first_chunk()? else {
            return None;
        };
        let kinds = [Kind::Data, Kind::Text, Kind::Config1, Kind::Config2, Kind::Command, Kind::Config3];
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

    /// `None` if the body is too long for one frame.
    pub fn frame(self, body: &[u8]) -> Option<Vec<u8>> {
        let size = u16::try_from(HEADER_BYTES + body.len() + CHECKSUM_BYTES).ok()?;
        let mut out = Vec::with_capacity(size.into());
        self.write(size, &mut out);
        out.extend_from_slice(body);
        out.put_u16(CHECKSUM.checksum(&out));
        Some(out)
    }

    fn write(self, size: u16, out: &mut Vec<u8>) {
        out.extend([SYNC, (self.kind as u8) << 4 | self.version]);
        out.put_u16(size);
        out.put_u16(self.idcode);
        out.put_u32(self.soc);
        out.put_u8(self.time_quality);
        out.put_uint(self.fracsec.into(), 3);
    }
}

pub fn has_good_checksum(frame: &[u8]) -> bool {
    frame.split_last_chunk().is_some_and(|(rest, checksum)| CHECKSUM.checksum(rest).to_be_bytes() == *checksum)
}

/// What lies between a whole frame's header and its checksum.
pub fn body_of(frame: &[u8]) -> &[u8] {
    frame.get(HEADER_BYTES..frame.len().saturating_sub(CHECKSUM_BYTES)).unwrap_or_default()
}

/// A data frame, with a configuration that it fits.
#[derive(Clone)]
pub struct Frame {
    config: Config,
    header: Header,
    data: Bytes,
    json: OnceLock<Bytes>,
}

impl Frame {
    /// `None` unless `data` is a whole, sound data frame of this configuration.
    pub fn new(config: Config, data: Bytes) -> Option<Self> {
        let (header, size) = Header::read(&data)?;
        let is_sound = size == data.len() && config.describes(header, size) && has_good_checksum(&data);
        is_sound.then(|| Self { config, header, data, json: OnceLock::new() })
    }

    pub fn of(event: &Event) -> Option<&Self> {
        event.frame.as_deref()
    }

    /// A copy whose data does not keep alive the buffer from which this was read.
    #[must_use]
    pub fn detached(self) -> Self {
        Self { data: Bytes::copy_from_slice(&self.data), ..self }
    }

    pub fn into_event(self) -> Event {
        let time = Some(self.time());
        let (content_type, content, frame) = (ContentType::Json, Bytes::new(), Some(Arc::new(self)));
        Event { content_type, content, frame, time, labels: None }
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn header(&self) -> Header {
        self.header
    }

    /// The whole data frame.
    pub fn data(&self) -> &Bytes {
        &self.data
    }

    pub fn time(&self) -> Time {
        let base = i64::from(self.config.time_base());
        let fraction = (i64::from(self.header.fracsec) * 1_000_000_000 + base / 2) / base;
        Time::from_unix_nanos(i64::from(self.header.soc) * 1_000_000_000 + fraction)
    }

    /// Whether a station's STAT says that the configuration is about to change, or just has.
    pub fn flags_change(&self) -> bool {
        self.blocks(&self.config.layout()).any(|block| block.stat & 1 << 10 != 0)
    }

    /// The form in which it is sealed: the data frame, then its configuration.
    pub fn encoded(&self) -> [&[u8]; 2] {
        [&self.data, self.config.encoded()]
    }

    pub fn decode(mut bytes: Bytes) -> Option<Self> {
        let (_, size) = Header::read(&bytes).filter(|(_, size)| *size <= bytes.len())?;
        let data = bytes.split_to(size);
        Self::new(Config::decode(bytes)?, data)
    }

    pub(crate) fn json(&self) -> &Bytes {
        self.json.get_or_init(|| measure::to_json(self).into())
    }

    /// Each station of `layout`, which is this frame's, with its part of the data.
    fn blocks<'a>(&'a self, layout: &'a Layout<'a>) -> impl Iterator<Item = measure::Block<'a>> {
        let mut rest = body_of(&self.data);
        layout.stations.iter().map_while(move |station| measure::Block::take(station, &mut rest))
    }
}

impl PartialEq for Frame {
    fn eq(&self, other: &Self) -> bool {
        self.encoded() == other.encoded()
    }
}

impl Eq for Frame {}
