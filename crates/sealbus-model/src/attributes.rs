//! Attributes: what a domain records about a member, for `$member.KEY` in grants.

use std::collections::BTreeMap;

/// A member's attributes, by their keys.
pub type Attributes = BTreeMap<String, String>;

/// Whether this can follow `$member.` in a filter.
pub fn is_attribute_key(key: &str) -> bool {
    key.len() < 64
        && key.starts_with(|first: char| first.is_ascii_alphabetic())
        && key.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}
