//! Parsing the many ways in which files write a time.

use std::time::Duration;

use sealbus_model::{Time, TimeError};

use crate::read::fault::TimeFault;
use crate::read::warnings::{InputWarning, Warnings};

const MONTHS: [&str; 12] = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
];
const WEEKDAYS: [&str; 7] = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];
/// The day that a spreadsheet gives to the start of 1970.
const SPREADSHEET_EPOCH: f64 = 25_569.0;
/// The fewest digits in a Unix time that draws no warning. One with fewer is before 1973.
const USUAL_UNIX_DIGITS: usize = 9;

const UNKNOWN_ZONE: &str = "followed by a word that is not understood; write a zone as UTC or as +01:00";

/// The user's choice of how to read a time that could be read in more than one way.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TimeFormat {
    DayFirst,
    MonthFirst,
    YearFirst,
    Unix,
    /// Days since 30 December 1899.
    Spreadsheet,
}

/// A time as it was written: an instant, or a local time whose zone is yet to be applied.
pub(super) enum ParsedTime {
    Instant(Time),
    /// A time with no offset. The value is what it would be in UTC.
    Local(Time),
}

/// A parser of the times in one field, which learns the order of day and month from earlier ones.
pub(super) struct TimeParser {
    /// The format that the user named, if any.
    named: Option<TimeFormat>,
    /// The order that an earlier date left no doubt of, if any did.
    inferred: Option<TimeFormat>,
    has_read_number: bool,
}

impl TimeParser {
    pub(super) fn new(named: Option<TimeFormat>) -> Self {
        Self { named, inferred: None, has_read_number: false }
    }

    /// Parses one time.
    pub(super) fn read(&mut self, text: &str, warnings: &mut Warnings) -> Result<ParsedTime, TimeFault> {
        let text = text.trim();
        match text.parse::<f64>() {
            Ok(number) if number.is_finite() => self.read_number(text, number, warnings),
            _ => read_iso(text).or_else(|_| self.read_words(&text.to_ascii_lowercase())),
        }
    }

    fn read_number(&mut self, text: &str, number: f64, warnings: &mut Warnings) -> Result<ParsedTime, TimeFault> {
        let is_digits = text.bytes().all(|byte| byte.is_ascii_digit());
        match self.named {
            Some(TimeFormat::Spreadsheet) => {
                // A spreadsheet's float is no finer than this.
                let millis = ((number - SPREADSHEET_EPOCH) * 86_400_000.0).round() as i64;
                let nanos = millis.checked_mul(1_000_000).ok_or(TimeError::OutOfRange)?;
                Ok(ParsedTime::Local(Time::from_unix_nanos(nanos)))
            }
            Some(order) if order != TimeFormat::Unix && is_digits && [8, 10, 12, 14].contains(&text.len()) => {
                read_compact(text, order).map(ParsedTime::Local)
            }
            None if is_digits && [12, 14].contains(&text.len()) && is_compact_date(text) => {
                Err(TimeFault::AmbiguousDigits)
            }
            named => {
                // One Unix time in a hundred also reads as a date and an hour. Only the first time in a field therefore
                // draws a warning, and none is refused.
                let is_first = !std::mem::replace(&mut self.has_read_number, true);
                if is_first && named.is_none() && is_digits && text.len() == 10 && is_compact_date(text) {
                    warnings.once("unix", || InputWarning::UnixTimeLikeDate);
                }
                let plain = if text.contains(['e', 'E']) { &number.to_string() } else { text };
                let unsigned = plain.trim_start_matches(['-', '+']);
                let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, "0"));
                let time = if named.is_some() { format!("{whole}.{fraction}").parse() } else { unsigned.parse() };
                let time: Time = time?;
                if named != Some(TimeFormat::Unix) && whole.len() < USUAL_UNIX_DIGITS {
                    warnings.once("unix", || InputWarning::SmallUnixTime);
                }
                let before_1970 = Time::from_unix_nanos(0) - Duration::from_nanos(time.unix_nanos().unsigned_abs());
                Ok(ParsedTime::Instant(if number < 0.0 { before_1970 } else { time }))
            }
        }
    }

    /// Reads a time in any other form, such as `31 Jan 2024 1:05 pm`, by rewriting it as RFC 3339, whose parser then
    /// checks every part.
    fn read_words(&mut self, text: &str) -> Result<ParsedTime, TimeFault> {
        let (date, rest) = text.split_at(text.find(':').map_or(text.len(), |colon| {
            let hour = text[..colon].trim_end_matches(|last: char| last.is_ascii_digit()).len();
            // A web server's log has a colon after the year too.
            if colon - hour > 2 { colon + 1 } else { hour }
        }));
        let is_in_clock = |next: char| matches!(next, '0'..='9' | ':' | '.' | ',');
        let (clock, rest) = rest.split_at(rest.find(|next| !is_in_clock(next)).unwrap_or(rest.len()));
        let (hour, minutes) = clock.split_once(':').unwrap_or(("0", "00"));
        let (mut hour, mut offset) = (hour.parse::<u8>().map_err(|_| TimeError::NotATime)?, "");
        let date =
            date.strip_suffix('t').filter(|date| date.ends_with(|last: char| last.is_ascii_digit())).unwrap_or(date);
        let is_noise = |word: &str| ["", "at", "of"].contains(&word) || position_in(&WEEKDAYS, word).is_some();
        let mut words: Vec<&str> =
            date.split(|next: char| !next.is_alphanumeric()).filter(|word| !is_noise(word)).collect();
        let rest = match rest.split_once('(') {
            None => rest,
            Some((before, "utc)" | "gmt)")) => {
                offset = "Z";
                before
            }
            Some((before, _)) if before.contains(['+', '-']) => before,
            Some(_) => return Err(TimeFault::Other(UNKNOWN_ZONE.into())),
        };
        for word in rest.split_whitespace() {
            match word.trim_start_matches("utc").trim_start_matches("gmt") {
                "" | "z" if offset.is_empty() => offset = "Z",
                "" | "z" => {}
                "am" | "a.m." if (1..=12).contains(&hour) => hour %= 12,
                "pm" | "p.m." if (1..=12).contains(&hour) => hour = hour % 12 + 12,
                signed if signed.starts_with(['+', '-']) => offset = signed,
                year if year.parse::<u16>().is_ok() => words.push(year),
                _ if words.len() < 2 => return Err(TimeError::NotATime.into()),
                _ => return Err(TimeFault::Other(UNKNOWN_ZONE.into())),
            }
        }
        let offset = if offset.len() == 2 { format!("{}0{}", &offset[..1], &offset[1..]) } else { offset.into() };
        read_iso(&format!("{}T{hour:02}:{minutes}{offset}", self.date(&words)?)).map_err(Into::into)
    }

    /// Rewrites a date's three words as `YYYY-MM-DD`.
    fn date(&mut self, words: &[&str]) -> Result<String, TimeFault> {
        use TimeFormat::{DayFirst, MonthFirst, YearFirst};

        let not_a_time = || TimeFault::from(TimeError::NotATime);
        let &[first, _, last] = words else { return Err(not_a_time()) };
        let number = |word: &str| {
            let digits = ["st", "nd", "rd", "th"].iter().find_map(|suffix| word.strip_suffix(suffix)).unwrap_or(word);
            digits.parse::<usize>().ok().or_else(|| Some(position_in(&MONTHS, word)? + 1)).ok_or_else(not_a_time)
        };
        let numbers = [number(first)?, number(words[1])?, number(last)?];
        let is_year = |word: &str| word.len() == 4 && word.bytes().all(|byte| byte.is_ascii_digit());
        let named = self.named.filter(|named| matches!(named, DayFirst | MonthFirst | YearFirst));
        let order = match words.iter().position(|word| position_in(&MONTHS, word).is_some()) {
            _ if is_year(first) => YearFirst,
            Some(0) => MonthFirst,
            Some(_) if is_year(last) => DayFirst,
            Some(_) => named.filter(|named| *named != MonthFirst).ok_or(TimeFault::UnknownOrder)?,
            None if !is_year(last) => named.ok_or(TimeFault::UnknownOrder)?,
            None => match (named.or(self.inferred), numbers) {
                (Some(order), _) => order,
                (None, [(13..), ..]) => *self.inferred.insert(DayFirst),
                (None, [_, (13..), _]) => *self.inferred.insert(MonthFirst),
                (None, [one, other, _]) if one == other => DayFirst,
                (None, _) => return Err(TimeFault::UnknownOrder),
            },
        };
        let ([year, month, day], written_year) = match (order, numbers) {
            (DayFirst, [day, month, year]) | (MonthFirst, [month, day, year]) => ([year, month, day], last),
            _ => (numbers, first),
        };
        // A year of two digits is read as POSIX reads it: from 1969 to 2068.
        let year = if written_year.len() != 2 { year } else { year + if year < 69 { 2000 } else { 1900 } };
        let date = format!("{year:04}-{month:02}-{day:02}");
        match date.parse::<Time>() {
            Err(TimeError::NotATime) if month > 12 && day <= 12 && order != YearFirst => Err(TimeFault::SwappedOrder),
            Err(TimeError::NotATime) => Err(TimeFault::Other("a day that does not exist".into())),
            _ => Ok(date),
        }
    }
}

/// Reads an ISO 8601 date, or a date and time with or without an offset.
fn read_iso(text: &str) -> Result<ParsedTime, TimeError> {
    let has_offset = text.split_once(['T', 't', ' ']).is_some_and(|(_, clock)| clock.contains(['Z', 'z', '+', '-']));
    text.parse().map(if has_offset { ParsedTime::Instant } else { ParsedTime::Local })
}

/// Reads eight digits of a date, and two each of any hour, minute and second.
fn read_compact(digits: &str, order: TimeFormat) -> Result<Time, TimeFault> {
    let (one, other) = if order == TimeFormat::YearFirst { (4, 6) } else { (2, 4) };
    let clock = if digits.len() > 8 { &digits[8..] } else { "00" };
    let date = TimeParser::new(Some(order)).date(&[&digits[..one], &digits[one..other], &digits[other..8]])?;
    format!("{date}T{clock}").parse().map_err(Into::into)
}

fn is_compact_date(digits: &str) -> bool {
    [(TimeFormat::YearFirst, 0), (TimeFormat::DayFirst, 4), (TimeFormat::MonthFirst, 4)]
        .into_iter()
        .any(|(order, year)| ["19", "20"].contains(&&digits[year..year + 2]) && read_compact(digits, order).is_ok())
}

/// The position of the name that begins with `word`. A word of fewer than three letters matches none.
fn position_in(names: &[&str], word: &str) -> Option<usize> {
    names.iter().position(|name| word.len() >= 3 && name.starts_with(word))
}
