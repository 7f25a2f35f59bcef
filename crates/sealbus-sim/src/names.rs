//! Scopes and node names, from the short text that tests write.

use sealbus_model::{NodeName, Scope};

/// Parses a filter and a field list. Empty text stands for no limit.
pub fn scope(filter: &str, fields: &str) -> Scope {
    Scope {
        filter: (!filter.is_empty()).then(|| filter.parse().expect("a valid filter")),
        fields: (!fields.is_empty()).then(|| fields.parse().expect("a valid field list")),
        ..Scope::default()
    }
}

/// Parses a node's name, which is in the domain `sim` unless it gives another.
pub(crate) fn name(text: &str) -> NodeName {
    NodeName::parse_in(text, &"sim".parse().expect("a valid name")).expect("a valid name")
}

/// Whether a member belongs to the peer domain.
pub(crate) fn is_foreign(member: &str) -> bool {
    member.ends_with("@clinic")
}
