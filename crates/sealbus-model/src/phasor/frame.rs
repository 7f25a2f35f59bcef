//! A C37.118 data frame together with its configuration.

use std::sync::OnceLock;

use bytes::Bytes;

use super::config::Config;
use super::header::{Header, has_good_checksum};
use super::measure;
use crate::Time;

/// A valid data frame, with the configuration that describes it.
#[derive(Clone)]
pub struct Frame {
    config: Config,
    header: Header,
    data: Bytes,
    /// The frame's values as JSON, made on first use.
    json: OnceLock<Bytes>,
}

impl Frame {
    /// Joins a data frame to its configuration. `None` unless `data` is a whole data frame of this configuration with a
    /// good checksum.
    pub fn new(config: Config, data: Bytes) -> Option<Self> {
        let (header, size) = Header::read(&data)?;
        let is_valid = size == data.len() && config.describes(header, size) && has_good_checksum(&data);
        is_valid.then(|| Self { config, header, data, json: OnceLock::new() })
    }

    /// A copy whose data does not keep alive the buffer from which this was read.
    #[must_use]
    pub fn detached(self) -> Self {
        Self { data: Bytes::copy_from_slice(&self.data), ..self }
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

    /// The time of the measurement, rounded to the nanosecond.
    pub fn time(&self) -> Time {
        let base = i64::from(self.config.time_base());
        let fraction = (i64::from(self.header.fracsec) * 1_000_000_000 + base / 2) / base;
        Time::from_unix_nanos(i64::from(self.header.soc) * 1_000_000_000 + fraction)
    }

    /// Whether a station's STAT says that the configuration is about to change, or just has.
    pub fn flags_change(&self) -> bool {
        measure::blocks(&self.config.layout(), &self.data).any(|block| block.stat & 1 << 10 != 0)
    }

    /// The form in which the frame is sealed: the data frame, then its configuration.
    pub fn encoded(&self) -> [&[u8]; 2] {
        [&self.data, self.config.encoded()]
    }

    /// Reads the two parts of `encoded`, joined. `None` if they are not valid.
    pub fn decode(mut bytes: Bytes) -> Option<Self> {
        let (_, size) = Header::read(&bytes).filter(|(_, size)| *size <= bytes.len())?;
        let data = bytes.split_to(size);
        Self::new(Config::decode(bytes)?, data)
    }

    pub(crate) fn json(&self) -> &Bytes {
        self.json.get_or_init(|| measure::to_json(&self.config, self.header, &self.data).into())
    }
}

impl PartialEq for Frame {
    fn eq(&self, other: &Self) -> bool {
        self.encoded() == other.encoded()
    }
}

impl Eq for Frame {}
