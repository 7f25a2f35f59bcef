//! Ordering a field that holds an ISO 8601 time against a literal date or time.

use std::cmp::Ordering;

use jiff::civil::{Date, DateTime};
use jiff::fmt::temporal::Pieces;

use super::comparison::Comparison;
use super::truth::{Truth, UnknownCause};

const SECOND: i128 = 1_000_000_000;
const HOUR: i128 = 3600 * SECOND;
const DAY: i128 = 24 * HOUR;
/// The offsets in use run from UTC-12 to UTC+14.
const OFFSETS: (i128, i128) = (-12 * HOUR, 14 * HOUR);

/// A text literal in `<`, `<=`, `>`, `>=` or `BETWEEN` that is a month, a date or a time.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct TimeLiteral {
    pub(super) text: String,
    scale: Scale,
    /// The literal's start since 1970: in days for a month or a date, and otherwise in nanoseconds.
    at: i128,
    /// The last day of a month, and otherwise `at`.
    last: i128,
}

/// The aspect of a field's time that a literal is compared with.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Scale {
    /// The field's own calendar date, also for a month.
    Date,
    /// The field's own date and time of day, since the literal has no offset.
    WallClock,
    /// The instant that the field names, since the literal has an offset.
    Instant,
}

/// The span of time that a field's text could mean, in nanoseconds on its own wall clock.
struct Period {
    first: i128,
    last: i128,
    /// The text's offset from UTC. `None` if it gives none.
    offset: Option<i128>,
}

impl TimeLiteral {
    /// Whether text is written like a date, in any usual order and whether or not there is such a day. Compared as
    /// text, it would not order as its author meant.
    pub(super) fn looks_like_date(text: &str) -> bool {
        let date = text.split(['T', 't', ' ']).next().unwrap_or(text);
        let lengths = |mark: char| -> Option<Vec<usize>> {
            date.split(mark).map(|part| part.bytes().all(|byte| byte.is_ascii_digit()).then_some(part.len())).collect()
        };
        let is_date = |mark: char| match lengths(mark).as_deref() {
            Some([4, 1..=2, 1..=2] | [1..=2, 1..=2, 4]) => true,
            Some([4, 1..=2]) => mark != '.',
            Some([1..=2, 1..=2, 2]) => mark == '/',
            _ => false,
        };
        ['-', '/', '.'].into_iter().any(is_date)
    }

    pub(super) fn parse(text: &str) -> Option<Self> {
        if let Some(month) = Period::of_month(text) {
            let [at, last] = [month.first, month.last].map(|end| end.div_euclid(DAY));
            return Some(Self { text: text.into(), scale: Scale::Date, at, last });
        }
        let pieces = Pieces::parse(text).ok()?;
        let Period { first, last, offset } = Period::of(&pieces);
        let (scale, at) = match offset {
            Some(offset) => (Scale::Instant, first - offset),
            // A zone's name without an offset is refused, since it would be ignored.
            None if pieces.time_zone_annotation().is_some() => return None,
            None if first == last => (Scale::WallClock, first),
            None => (Scale::Date, first.div_euclid(DAY)),
        };
        Some(Self { text: text.into(), scale, at, last: at })
    }

    /// Compares a field's text with this literal. The result is unknown unless every time that the text could mean
    /// gives the same answer.
    pub(super) fn test(&self, field: &str, comparison: Comparison) -> Truth {
        let Period { first, last, offset } = Period::parse(field).ok_or(UnknownCause::NotTime)?;
        let (least, most) = offset.map_or(OFFSETS, |offset| (offset, offset));
        let ends = match self.scale {
            Scale::Date => [first.div_euclid(DAY), last.div_euclid(DAY)],
            Scale::WallClock => [first, last],
            Scale::Instant => [first - most, last - least],
        };
        let [early, late] = ends.map(|end| comparison.holds(end.cmp(&end.clamp(self.at, self.last))));
        if early == late { Ok(early) } else { Err(UnknownCause::CoarseTime) }
    }

    /// The order of two literals. `None` if their scales differ, or one is a month and the other a date in it.
    pub(super) fn compare(&self, other: &Self) -> Option<Ordering> {
        let is_apart = self.last < other.at || other.last < self.at;
        let is_ordered = is_apart || (self.at, self.last) == (other.at, other.last);
        (self.scale == other.scale && is_ordered).then(|| self.at.cmp(&other.at))
    }
}

impl Period {
    /// Reads an ISO 8601 date or time, or a bare year or month as FHIR has them.
    fn parse(text: &str) -> Option<Self> {
        match text.len() {
            4 => format!("{text}-01-01").parse().ok().map(|first: Date| Self::of_days(first, first.last_of_year())),
            7 => Self::of_month(text),
            _ => Pieces::parse(text).ok().as_ref().map(Self::of),
        }
    }

    fn of(pieces: &Pieces<'_>) -> Self {
        let Some(time) = pieces.time() else { return Self::of_days(pieces.date(), pieces.date()) };
        let at = nanoseconds(pieces.date().to_datetime(time));
        let offset = pieces.to_numeric_offset().map(|offset| i128::from(offset.seconds()) * SECOND);
        Self { first: at, last: at, offset }
    }

    fn of_month(text: &str) -> Option<Self> {
        let first: Date = (text.len() == 7).then(|| format!("{text}-01"))?.parse().ok()?;
        Some(Self::of_days(first, first.last_of_month()))
    }

    fn of_days(first: Date, last: Date) -> Self {
        Self { first: nanoseconds(first.into()), last: nanoseconds(last.into()) + DAY - 1, offset: None }
    }
}

fn nanoseconds(time: DateTime) -> i128 {
    time.duration_since(DateTime::constant(1970, 1, 1, 0, 0, 0, 0)).as_nanos()
}
