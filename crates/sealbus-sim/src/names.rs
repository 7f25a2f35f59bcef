//! Scopes and node names, from the short text that tests write.

use sealbus_model::{Filter, NodeName, Scope};

/// Parses a filter and a field list. Empty text stands for no limit.
pub fn scope(filter: &str, fields: &str) -> Scope {
    Scope {
        filter: (!filter.is_empty()).then(|| Filter::parse_template(filter).expect("a valid filter")),
        fields: (!fields.is_empty()).then(|| fields.parse().expect("a valid field list")),
        ..Scope::default()
    }
}

/// Parses a node's name, which is in the domain `sim` unless it gives another. `ada#2` is a further node of `ada`.
pub(crate) fn name(text: &str) -> NodeName {
    NodeName::parse_in(&member_of(text), &"sim".parse().expect("a valid name")).expect("a valid name")
}

/// The member of a node: its name without `#` and the digit after that.
pub(crate) fn member_of(node: &str) -> String {
    node.split_once('#').map_or(node.into(), |(name, rest)| format!("{name}{}", &rest[1..]))
}

/// Whether a member belongs to the peer domain.
pub(crate) fn is_foreign(member: &str) -> bool {
    member.ends_with("@clinic")
}
