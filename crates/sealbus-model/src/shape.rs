//! Traffic shapes: padding a link to a constant rate.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use crate::Rate;

const CELL_BYTES: RangeInclusive<usize> = 256..=256 << 10;
const INTERVALS: RangeInclusive<Duration> = Duration::from_millis(2)..=Duration::from_secs(1);

/// A link's traffic shape: one cell of a fixed size on each tick, whether or not there is anything to send.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TrafficShape {
    cell_bytes: usize,
    rate: Rate,
}

/// The error for text that is not a traffic shape, or is outside the limits.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("write a shape as 1KiB@20Hz, with a cell of 256B to 256KiB, at 1 to 500 Hz")]
pub struct TrafficShapeError;

impl TrafficShape {
    pub fn cell_bytes(self) -> usize {
        self.cell_bytes
    }

    /// The time from one cell to the next.
    pub fn interval(self) -> Duration {
        self.rate.time_for(1)
    }

    /// The bytes that one shaped connection carries in `time`.
    pub fn bytes_in(self, time: Duration) -> usize {
        self.cell_bytes * (time.as_micros() / self.interval().as_micros()) as usize
    }
}

impl FromStr for TrafficShape {
    type Err = TrafficShapeError;

    fn from_str(text: &str) -> Result<Self, TrafficShapeError> {
        let (size, rate) = text.split_once('@').ok_or(TrafficShapeError)?;
        let size = size.trim().to_ascii_lowercase();
        let (count, unit) = size.split_at(size.find(|letter: char| !letter.is_ascii_digit()).unwrap_or(size.len()));
        let unit = match unit.trim() {
            "" | "b" => 1,
            "kb" => 1000,
            "k" | "kib" => 1024,
            _ => return Err(TrafficShapeError),
        };
        let cell_bytes = count.parse::<usize>().map_err(|_| TrafficShapeError)?.saturating_mul(unit);
        let shape = Self { cell_bytes, rate: rate.trim().parse().map_err(|_| TrafficShapeError)? };
        (CELL_BYTES.contains(&cell_bytes) && INTERVALS.contains(&shape.interval()))
            .then_some(shape)
            .ok_or(TrafficShapeError)
    }
}

impl fmt::Display for TrafficShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.cell_bytes {
            bytes if bytes % 1024 == 0 => write!(f, "{}KiB@{}Hz", bytes / 1024, self.rate),
            bytes => write!(f, "{bytes}B@{}Hz", self.rate),
        }
    }
}

serde_as_text!(TrafficShape);
