//! Instants and durations, and how people write them.

use std::fmt;
use std::ops::{Add, Sub};
use std::str::FromStr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use jiff::{Span, SpanRelativeTo, Timestamp, civil, tz::TimeZone};
use serde::{Deserialize, Serialize};

/// An instant between the years 1678 and 2262, to the nanosecond. Arithmetic saturates.
///
/// It parses from RFC 3339, from a date or a date and time without an offset (taken as UTC), and from a Unix time in
/// seconds, milliseconds, microseconds or nanoseconds, told apart by size. It prints as RFC 3339.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Time(i64);

impl Time {
    /// The earliest instant.
    pub const MIN: Self = Self(i64::MIN);
    /// The latest instant.
    pub const MAX: Self = Self(i64::MAX);

    /// The instant this many nanoseconds after the start of 1970.
    pub const fn from_unix_nanos(nanos: i64) -> Self {
        Self(nanos)
    }

    /// Nanoseconds since the start of 1970.
    pub const fn unix_nanos(self) -> i64 {
        self.0
    }

    /// How long after `earlier` this is; zero if it is not later.
    pub fn since(self, earlier: Self) -> Duration {
        if self > earlier { self.distance(earlier) } else { Duration::ZERO }
    }

    /// How far apart two instants are. A timer that uses this fires, not hangs, when the clock steps back.
    pub fn distance(self, other: Self) -> Duration {
        Duration::from_nanos(self.0.abs_diff(other.0))
    }

    fn saturating(nanos: i128) -> Self {
        Self(nanos.clamp(i64::MIN.into(), i64::MAX.into()) as i64)
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self::saturating(i128::from(self.0) + duration.as_nanos() as i128)
    }
}

impl Sub<Duration> for Time {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self::saturating(i128::from(self.0) - duration.as_nanos() as i128)
    }
}

impl From<SystemTime> for Time {
    fn from(time: SystemTime) -> Self {
        match time.duration_since(UNIX_EPOCH) {
            Ok(after) => Self(0) + after,
            Err(before) => Self(0) - before.duration(),
        }
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Timestamp::from_nanosecond(self.0.into()).map_err(|_| fmt::Error)?.fmt(f)
    }
}

impl FromStr for Time {
    type Err = TimeError;

    fn from_str(text: &str) -> Result<Self, TimeError> {
        let text = text.trim();
        let nanos = if text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') {
            unix_time(text)?
        } else if let Ok(instant) = text.parse::<Timestamp>() {
            instant.as_nanosecond()
        } else if text.contains('[') {
            // A zone's name in brackets is refused, since the parser of local times would ignore it.
            return Err(TimeError::NotATime);
        } else {
            let civil = text.parse::<civil::DateTime>().map_err(|_| TimeError::NotATime)?;
            TimeZone::UTC.to_timestamp(civil).map_err(|_| TimeError::OutOfRange)?.as_nanosecond()
        };
        nanos.try_into().map(Self).map_err(|_| TimeError::OutOfRange)
    }
}

/// Reads a Unix time as nanoseconds. Its number of digits decides its unit.
fn unix_time(text: &str) -> Result<i128, TimeError> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let digits_in_unit = match whole.len() {
        0 => return Err(TimeError::NotATime),
        // 20240131, and 20240131120000 with or without its seconds, read as a date just as well.
        8 | 12 | 14 if fraction.is_empty() && (whole.starts_with("19") || whole.starts_with("20")) => {
            return Err(TimeError::Ambiguous);
        }
        1..=11 => 9,
        12..=14 => 6,
        15..=17 => 3,
        _ => 0,
    };
    let fraction = fraction.chars().chain(std::iter::repeat('0')).take(digits_in_unit);
    whole.chars().chain(fraction).collect::<String>().parse().map_err(|_| TimeError::NotATime)
}

/// The reason that text is not a time or a duration.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TimeError {
    /// No known form of an instant.
    #[error("not a time: write it as 2024-01-31T12:00:00Z, 2024-01-31 or a Unix time")]
    NotATime,
    /// Digits that could be a date or a Unix time.
    #[error("could be a date or a Unix time: write a date with dashes, as 2024-01-31")]
    Ambiguous,
    /// Before 1678 or after 2262.
    #[error("outside the years 1678 to 2262")]
    OutOfRange,
    /// No known form of a duration.
    #[error("not a duration: write it with a unit, as 500ms, 30s, 15m, 24h or 7d")]
    NotADuration,
}

/// Reads `90s`, `1h30m`, `7d` and the like. Only zero may go without a unit.
pub fn parse_duration(text: &str) -> Result<Duration, TimeError> {
    if text == "0" {
        return Ok(Duration::ZERO);
    }
    text.parse::<Span>()
        .and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()))
        .and_then(Duration::try_from)
        .map_err(|_| TimeError::NotADuration)
}

/// The duration in the largest unit that divides it, as `parse_duration` reads it.
pub fn describe_duration(duration: Duration) -> String {
    let micros = duration.as_micros();
    [(86_400_000_000, "d"), (3_600_000_000, "h"), (60_000_000, "m"), (1_000_000, "s"), (1000, "ms")]
        .iter()
        .find(|(unit, _)| micros.max(1000) >= *unit && micros.is_multiple_of(*unit))
        .map_or_else(|| format!("{micros}us"), |(unit, suffix)| format!("{}{suffix}", micros / unit))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_spellings_name_one_instant() {
        let spellings = [
            "2017-11-06T06:33:20Z",
            "2017-11-06 06:33:20",
            "2017-11-05T22:33:20-08:00",
            "1509950000",
            "1509950000.0",
            "1509950000000",
            "1509950000000000",
            "1509950000000000000",
        ];
        for text in spellings {
            assert_eq!(text.parse(), Ok(Time(1_509_950_000_000_000_000)), "{text}");
        }
    }

    #[test]
    fn nanoseconds_survive() {
        let time: Time = "1509950000799999969".parse().unwrap();
        assert_eq!(time.to_string(), "2017-11-06T06:33:20.799999969Z");
        assert_eq!("1509950000.799999969".parse(), Ok(time));
    }

    #[test]
    fn doubtful_times_are_refused() {
        assert_eq!("20240131".parse::<Time>(), Err(TimeError::Ambiguous));
        assert_eq!("1/2/2020".parse::<Time>(), Err(TimeError::NotATime));
        assert_eq!("1.2.2020".parse::<Time>(), Err(TimeError::NotATime));
        assert_eq!("9999-01-01".parse::<Time>(), Err(TimeError::OutOfRange));
    }

    #[test]
    fn durations_round_trip() {
        for text in ["1500us", "0ms", "250ms", "90s", "15m", "36h", "7d"] {
            assert_eq!(describe_duration(parse_duration(text).unwrap()), text);
        }
        assert!(parse_duration("10").is_err());
        assert!(parse_duration("-5s").is_err());
    }
}
