//! Parsers for the values of flags.

use std::str::FromStr;
use std::time::Duration;

use sealbus::StartAt;
use sealbus_crypto::Digest;
use sealbus_model::{Filter, FilterError, Partitioning, Time, TimeError, TopicFilter, parse_duration};
use sealbus_net::system_time;
pub(crate) use sealbus_program::flags::{address, advertised_address};
use sealbus_proto::wire::attest::{Measurement, PatchLevel};

use crate::failure::{Exit, Failure};

/// Characters shown on each side of a fault in a filter.
const CONTEXT: usize = 50;
const SIZE_UNITS: [(&str, u64); 9] = [
    ("TiB", 1 << 40),
    ("GiB", 1 << 30),
    ("MiB", 1 << 20),
    ("KiB", 1 << 10),
    ("TB", 1_000_000_000_000),
    ("GB", 1_000_000_000),
    ("MB", 1_000_000),
    ("KB", 1000),
    ("B", 1),
];

pub(crate) fn fingerprint(text: &str) -> Result<Digest, &'static str> {
    text.parse().map_err(|_| "give all 64 hexadecimal digits of the fingerprint")
}

pub(crate) fn measurement(text: &str) -> Result<Measurement, String> {
    text.parse().map_err(|cause| format!("{cause}, as `sealbus attest measure` prints it"))
}

pub(crate) fn patch_level(text: &str) -> Result<PatchLevel, &'static str> {
    text.parse().map_err(|_| "a patch level is as `sealbus attest verify` prints it, such as 17 or 3.0.8.115")
}

/// A limit on a count, which is `None` for `any`.
#[derive(Clone, Copy)]
pub(crate) struct CountLimit(pub(crate) Option<u32>);

pub(crate) fn count_limit(text: &str) -> Result<CountLimit, &'static str> {
    if text == "any" {
        Ok(CountLimit(None))
    } else {
        text.parse().map(|most| CountLimit(Some(most))).map_err(|_| "give a whole number, or `any`")
    }
}

pub(crate) fn at_least<const SECONDS: u64>(text: &str) -> Result<Duration, String> {
    let duration = parse_duration(text).map_err(|error| error.to_string())?;
    if duration.as_secs() >= SECONDS { Ok(duration) } else { Err(format!("it must be at least {SECONDS}s")) }
}

pub(crate) fn size(text: &str) -> Result<u64, &'static str> {
    let (digits, unit) = text.split_at(text.find(|next: char| !next.is_ascii_digit()).unwrap_or(text.len()));
    let is_unit = |name: &str| {
        name.eq_ignore_ascii_case(unit.trim())
            || name.strip_suffix("iB").is_some_and(|short| short.eq_ignore_ascii_case(unit))
    };
    let scale = if unit.is_empty() {
        Some(1)
    } else {
        SIZE_UNITS.iter().find(|(name, _)| is_unit(name)).map(|(_, scale)| *scale)
    };
    scale
        .and_then(|scale| digits.parse::<u64>().ok()?.checked_mul(scale))
        .ok_or("write it as a whole number with a unit, such as 500MiB or 2GiB")
}

pub(crate) fn describe_size(bytes: u64) -> String {
    let (name, scale) = SIZE_UNITS.iter().find(|(_, scale)| bytes.is_multiple_of(*scale)).unwrap_or(&("B", 1));
    format!("{}{name}", bytes / scale)
}

/// A time, or a duration from now.
pub(crate) fn future_time(text: &str) -> Result<Time, String> {
    parse_duration(text).map(|duration| system_time() + duration).or_else(|_| text.parse()).map_err(or_a_duration)
}

/// A time, or a duration ago.
pub(crate) fn past_time(text: &str) -> Result<Time, String> {
    text.parse().or_else(|error| parse_duration(text).map(|ago| system_time() - ago).map_err(|_| or_a_duration(error)))
}

pub(crate) fn start(text: &str) -> Result<StartAt, String> {
    match text {
        "start" => Ok(StartAt::Beginning),
        "last" => Ok(StartAt::Last),
        "now" => Ok(StartAt::Now),
        _ => past_time(text).map(StartAt::Time),
    }
}

/// A value of `--partition-by`, which may be `none`.
#[derive(Clone)]
pub(crate) struct PartitionBy(pub(crate) Option<Partitioning>);

pub(crate) fn partition_by(text: &str) -> Result<PartitionBy, FilterError> {
    Some(text).filter(|text| *text != "none").map(str::parse).transpose().map(PartitionBy)
}

fn or_a_duration(error: TimeError) -> String {
    format!("{error}; or as a duration, such as 15m or 30d")
}

/// Reads a filter or a field list, and draws a caret under any fault.
pub(crate) fn expression<T: FromStr<Err = FilterError>>(flag: &str, text: Option<&str>) -> Result<Option<T>, Failure> {
    read_with(str::parse, flag, text)
}

fn read_with<T>(
    parse: fn(&str) -> Result<T, FilterError>,
    flag: &str,
    text: Option<&str>,
) -> Result<Option<T>, Failure> {
    let Some(text) = text else { return Ok(None) };
    if flag == "--where" && text.split('\'').step_by(2).any(|unquoted| unquoted.replace(' ', "").contains("=\"")) {
        say!("warning: in a filter, double quotes name a field; text takes single quotes, as in city = 'Oslo'");
    }
    parse(text).map(Some).map_err(|error: FilterError| {
        let skipped = error.column().saturating_sub(CONTEXT + 1);
        let shown: String = text
            .chars()
            .skip(skipped)
            .take(2 * CONTEXT)
            .map(|next| if next.is_control() { ' ' } else { next })
            .collect();
        Failure::new(Exit::BadInput, format!("{flag}, {error}\n    {shown}\n    {:>1$}", "^", error.column() - skipped))
    })
}

pub(crate) fn topic_filter(text: &str) -> Result<Filter, String> {
    text.parse::<TopicFilter>().map_err(|error| error.to_string())?;
    Filter::topic(text).map_err(|error| error.to_string())
}

pub(crate) fn topic_template(text: &str) -> Result<Filter, String> {
    topic_filter(text)?;
    Filter::topic_template(text).map_err(|error| error.to_string())
}

pub(crate) fn attribute(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("write it as KEY=VALUE")
}

/// What `--where` and `--topic` let through together.
pub(crate) fn filter(text: Option<&str>, topic: Option<&Filter>) -> Result<Option<Filter>, Failure> {
    both(expression("--where", text)?, topic)
}

/// The same for a grant, in which `$member` may stand.
pub(crate) fn template(text: Option<&str>, topic: Option<&Filter>) -> Result<Option<Filter>, Failure> {
    if text.is_some_and(|text| text.contains("='$member") || text.contains("= '$member")) {
        say!("warning: in quotes, $member is only that text; for the holder's name, leave them out");
    }
    both(read_with(Filter::parse_template, "--where", text)?, topic)
}

fn both(filter: Option<Filter>, topic: Option<&Filter>) -> Result<Option<Filter>, Failure> {
    match (topic, filter) {
        (Some(topic), Some(filter)) => {
            topic.and(&filter).map(Some).map_err(|error| Failure::new(Exit::BadInput, error).at("--topic with --where"))
        }
        (topic, filter) => Ok(filter.or(topic.cloned())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_people_write_them() {
        assert_eq!(["64KiB", "64k", "64 kib", "65536"].map(size), [Ok(65_536); 4]);
        assert_eq!(size("2GB"), Ok(2_000_000_000));
        assert!(["", "GiB", "1.5GiB", "-1", "99999999999TiB"].iter().all(|text| size(text).is_err()));
    }

    #[test]
    fn a_bad_measurement_or_patch_level_names_the_command_that_prints_one() {
        let expected = "a measurement is 64 or 96 hexadecimal digits, as `sealbus attest measure` prints it";
        assert_eq!(measurement("ab"), Err(expected.into()));
        let expected = "a patch level is as `sealbus attest verify` prints it, such as 17 or 3.0.8.115";
        assert_eq!(patch_level("1.2"), Err(expected));
    }
}
