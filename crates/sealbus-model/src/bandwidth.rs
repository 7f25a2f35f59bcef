//! Bandwidth, and how people write it.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

const PREFIXES: [(&str, f64); 9] = [
    ("T", 1e12),
    ("G", 1e9),
    ("M", 1e6),
    ("k", 1e3),
    ("", 1.0),
    ("Ti", (1_u64 << 40) as f64),
    ("Gi", (1 << 30) as f64),
    ("Mi", (1 << 20) as f64),
    ("Ki", (1 << 10) as f64),
];

/// A link's bandwidth, in bits per second.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Bandwidth(pub u64);

/// The error for text that is not a bandwidth.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("not a bandwidth: write it as 500kbit, 10Mbit or 2MB/s")]
pub struct BandwidthError;

impl Bandwidth {
    /// How long it takes to send `bytes` at this bandwidth.
    pub fn time_for(self, bytes: usize) -> Duration {
        Duration::from_secs_f64(8.0 * bytes as f64 / self.0.max(1) as f64)
    }
}

impl FromStr for Bandwidth {
    type Err = BandwidthError;

    /// Reads `500kbit`, `2MB/s` and the like. A capital B means bytes. Anything else means bits, as is usual for links.
    fn from_str(text: &str) -> Result<Self, BandwidthError> {
        let digits = text.find(|next: char| !next.is_ascii_digit() && next != '.').unwrap_or(text.len());
        let (number, unit) = text.split_at(digits);
        let unit = unit.trim().trim_end_matches("/s").trim_end_matches("ps");
        let (prefix, bits) = match unit.strip_suffix('B') {
            Some(prefix) => (prefix, 8.0),
            None => (unit.strip_suffix("bit").or(unit.strip_suffix('b')).unwrap_or(unit), 1.0),
        };
        let (_, scale) = PREFIXES.iter().find(|(name, _)| name.eq_ignore_ascii_case(prefix)).ok_or(BandwidthError)?;
        let value = number.parse::<f64>().map_err(|_| BandwidthError)? * scale * bits;
        if value < 1e18 { Ok(Self(value.round() as u64)) } else { Err(BandwidthError) }
    }
}

impl fmt::Display for Bandwidth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (prefix, scale) = PREFIXES.iter().find(|(_, scale)| self.0 as f64 >= *scale).unwrap_or(&("", 1.0));
        write!(f, "{}{prefix}bit/s", (self.0 as f64 / scale * 100.0).round() / 100.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bits_and_bytes_are_told_apart() {
        for text in ["8Mbit", "8Mbit/s", "8mbps", "8 Mb/s", "8M", "1MB/s", "1MBps", "0.008Gbit", "8000000"] {
            assert_eq!(text.parse(), Ok(Bandwidth(8_000_000)), "{text}");
        }
        assert_eq!("1KiB/s".parse(), Ok(Bandwidth(8192)));
        assert_eq!(Bandwidth(1_234_567).to_string(), "1.23Mbit/s");
        assert!(["", "fast", "-1M", "1Mbaud", "9999999T"].iter().all(|text| text.parse::<Bandwidth>().is_err()));
    }
}
