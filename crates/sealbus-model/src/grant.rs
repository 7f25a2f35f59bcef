//! Grants: who may do what on a stream.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Domain, Fields, Filter, NameError, NodeName, Path, RoleName, StreamName, Time};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub id: u64,
    pub who: Principal,
    pub action: Action,
    pub stream: StreamName,
    pub scope: Scope,
    pub until: Option<Time>,
    /// Whether it reaches back to events sealed before it was made.
    pub history: bool,
}

/// The holder of a grant.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Principal {
    Member(NodeName),
    Role(RoleName),
}

impl Principal {
    /// Reads `alice`, `alice@clinic`, `role:nurse` or `role:nurse@clinic`.
    pub fn parse_in(text: &str, home: &Domain) -> Result<Self, NameError> {
        match text.strip_prefix("role:") {
            Some(role) => RoleName::parse_in(role, home).map(Self::Role),
            None => NodeName::parse_in(text, home).map(Self::Member),
        }
    }

    pub fn domain(&self) -> &Domain {
        match self {
            Self::Member(name) => name.domain(),
            Self::Role(name) => name.domain(),
        }
    }

    pub fn seen_from(&self, home: &Domain) -> String {
        match self {
            Self::Member(name) => name.seen_from(home),
            Self::Role(name) => format!("role:{}", name.seen_from(home)),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Action {
    Publish,
    Subscribe,
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Publish => "publish",
            Self::Subscribe => "subscribe",
        })
    }
}

/// Which events a grant covers, and which of their fields. The default covers everything.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
// A node that skipped a limit which it does not know would let too much through.
#[serde(deny_unknown_fields)]
pub struct Scope {
    pub filter: Option<Filter>,
    pub fields: Option<Fields>,
}

impl Scope {
    pub fn is_unlimited(&self) -> bool {
        self.filter.is_none() && self.fields.is_none()
    }

    /// Every field that it tests or lists.
    pub fn paths(&self) -> impl Iterator<Item = Path> {
        let listed = self.fields.iter().flat_map(|fields| fields.paths().cloned());
        listed.chain(self.filter.iter().flat_map(Filter::paths))
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.fields, &self.filter) {
            (None, None) => f.write_str("everything"),
            (None, Some(filter)) => write!(f, "all fields where {filter}"),
            (Some(fields), None) => write!(f, "fields {fields}"),
            (Some(fields), Some(filter)) => write!(f, "fields {fields} where {filter}"),
        }
    }
}
