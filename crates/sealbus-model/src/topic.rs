//! Topic filters, with MQTT's wildcards (MQTT 5.0, 4.7).

use std::fmt;
use std::str::FromStr;

use crate::limits::MAX_TOPIC_BYTES;

/// A pattern of topics, in which `+` stands for one level, and a last `#` for zero or more.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TopicFilter(Box<str>);

/// The reason that text is not a topic filter.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum TopicFilterError {
    #[error("a topic filter is 1 to {MAX_TOPIC_BYTES} bytes, without NUL")]
    Length,
    #[error("'+' must be a whole level, and '#' the whole last level, as in plant/+/boiler/#")]
    Wildcard,
}

impl TopicFilter {
    /// One level, counted from 1, unless it is a wildcard.
    pub(crate) fn literal_level(&self, level: u16) -> Option<&str> {
        self.0.split('/').nth(usize::from(level).checked_sub(1)?).filter(|text| !["+", "#"].contains(text))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn matches(&self, topic: &str) -> bool {
        self.matches_levels(topic, |_| false)
    }

    /// Whether some topic matches both.
    pub fn overlaps(&self, other: &Self) -> bool {
        !other.skips_system_topic(&self.0) && self.matches_levels(&other.0, |level| matches!(level, "+" | "#"))
    }

    /// Whether this filter matches every topic that `other` does.
    pub(crate) fn includes(&self, other: &Self) -> bool {
        let mut theirs = other.0.split('/');
        for own in self.0.split('/') {
            match theirs.next() {
                _ if own == "#" => break,
                Some(level) if own == level || (own == "+" && level != "#") => {}
                _ => return false,
            }
        }
        !self.skips_system_topic(&other.0) && (self.0.ends_with('#') || theirs.next().is_none())
    }

    /// All that comes before the first wildcard.
    pub fn literal_start(&self) -> &str {
        self.0.split(['+', '#']).next().unwrap_or_default()
    }

    /// Matches level by level. `is_wildcard` says which levels of `other` are wildcards too.
    fn matches_levels(&self, other: &str, is_wildcard: impl Fn(&str) -> bool) -> bool {
        let (mut ours, mut theirs) = (self.0.split('/'), other.split('/'));
        !self.skips_system_topic(other)
            && loop {
                match (ours.next(), theirs.next()) {
                    (Some("#"), _) | (None, None) => break true,
                    (_, Some("#")) => break is_wildcard("#"),
                    (Some(own), Some(level)) if own == "+" || own == level || is_wildcard(level) => {}
                    _ => break false,
                }
            }
    }

    /// Whether MQTT's rule for `$` excludes the topic: a leading wildcard never matches a topic that starts with `$`.
    fn skips_system_topic(&self, topic: &str) -> bool {
        topic.starts_with('$') && self.0.starts_with(['+', '#'])
    }
}

impl FromStr for TopicFilter {
    type Err = TopicFilterError;

    fn from_str(text: &str) -> Result<Self, TopicFilterError> {
        if text.is_empty() || text.len() > MAX_TOPIC_BYTES || text.contains('\0') {
            return Err(TopicFilterError::Length);
        }
        let mut levels = text.split('/');
        let is_plain = |level: &str| level == "+" || !level.contains(['+', '#']);
        let is_valid = levels.next_back().is_some_and(|last| last == "#" || is_plain(last)) && levels.all(is_plain);
        is_valid.then(|| Self(text.into())).ok_or(TopicFilterError::Wildcard)
    }
}

impl fmt::Display for TopicFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

serde_as_text!(TopicFilter);

#[cfg(test)]
mod tests {
    use super::*;

    fn filter(text: &str) -> TopicFilter {
        text.parse().unwrap()
    }

    fn all_of(levels: &[&str], depth: usize) -> Vec<String> {
        let shorter = if depth > 1 { all_of(levels, depth - 1) } else { Vec::new() };
        let longer = shorter.iter().flat_map(|start| levels.iter().map(move |level| format!("{start}/{level}")));
        levels.iter().map(ToString::to_string).chain(longer).collect()
    }

    #[test]
    fn wildcards_stand_for_levels() {
        for (text, matching, others) in [
            ("a/#", "a a/ a/b/c", "ab b/a"),
            ("a/+", "a/ a/b", "a a/b/c"),
            ("+/+", "/a a/b", "a $a/b"),
            ("#", "a / a/$b", "$SYS/a"),
            ("$SYS/#", "$SYS/a", "SYS/a"),
        ] {
            assert!(matching.split(' ').all(|topic| filter(text).matches(topic)), "{text}");
            assert!(!others.split(' ').any(|topic| filter(text).matches(topic)), "{text}");
        }
        assert!(["", "a+", "a/#/b", "a#", "#/", "a\0"].iter().all(|text| text.parse::<TopicFilter>().is_err()));
    }

    #[test]
    fn filters_overlap_when_a_topic_matches_both() {
        let filters: Vec<TopicFilter> = all_of(&["a", "$b", "+", "#"], 3).iter().flat_map(|one| one.parse()).collect();
        let topics = all_of(&["a", "$b", "c"], 4);
        for (one, other) in filters.iter().flat_map(|one| filters.iter().map(move |other| (one, other))) {
            let shared = topics.iter().any(|topic| one.matches(topic) && other.matches(topic));
            assert_eq!(one.overlaps(other), shared, "{one} and {other}");
            let is_within = topics.iter().all(|topic| one.matches(topic) || !other.matches(topic));
            assert!(is_within || !one.includes(other), "{one} and {other}");
        }
    }
}
