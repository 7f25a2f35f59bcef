//! Scopes and node names, from the short text that tests write.

use sealbus_model::{NodeName, Scope};

/// Empty text stands for no limit.
pub fn scope(filter: &str, fields: &str) -> Scope {
    Scope {
        filter: (!filter.is_empty()).then(|| filter.parse().expect("a valid filter")),
        fields: (!fields.is_empty()).then(|| fields.parse().expect("a valid field list")),
        ..Scope::default()
    }
}

/// It is of the domain `sim` unless it says otherwise.
pub(crate) fn name(text: &str) -> NodeName {
    NodeName::parse_in(text, &"sim".parse().expect("a valid name")).expect("a valid name")
}

pub(crate) fn is_foreign(member: &str) -> bool {
    member.ends_with("@clinic")
}
