//! Principals: the members and roles to which access is given.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Domain, NameError, NodeName, RoleName};

/// The member or role that a grant or a share names.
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

    /// The principal as people in `home` write it: without the domain if it is local.
    pub fn seen_from(&self, home: &Domain) -> String {
        match self {
            Self::Member(name) => name.seen_from(home),
            Self::Role(name) => format!("role:{}", name.seen_from(home)),
        }
    }
}

impl fmt::Display for Principal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Member(name) => write!(f, "{name}"),
            Self::Role(name) => write!(f, "role:{name}"),
        }
    }
}
