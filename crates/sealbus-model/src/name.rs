//! Names. Each carries the domain that issued it, so a name from one domain never equals one from another.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use crate::limits::MAX_LABEL_BYTES;

/// The name of one organisation, which issues the names of its members, roles and streams.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Domain(Arc<str>);

impl FromStr for Domain {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        check_label("domain", text)?;
        Ok(Self(text.into()))
    }
}

impl fmt::Display for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

serde_as_text!(Domain);

macro_rules! qualified_name {
    ($(#[$doc:meta])* $name:ident, $what:literal) => {
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name {
            local: Arc<str>,
            domain: Domain,
        }

        impl $name {
            /// Reads `name@domain`, or a bare `name` as one that `home` issued.
            pub fn parse_in(text: &str, home: &Domain) -> Result<Self, NameError> {
                let (local, domain) = match text.split_once('@') {
                    Some((local, domain)) => (local, domain.parse()?),
                    None => (text, home.clone()),
                };
                check_label($what, local)?;
                Ok(Self { local: local.into(), domain })
            }

            pub fn local(&self) -> &str {
                &self.local
            }

            pub fn domain(&self) -> &Domain {
                &self.domain
            }

            /// The name as people in `home` write it: bare if it is local.
            pub fn seen_from(&self, home: &Domain) -> String {
                if self.domain == *home { self.local.to_string() } else { self.to_string() }
            }
        }

        impl FromStr for $name {
            type Err = NameError;

            fn from_str(text: &str) -> Result<Self, NameError> {
                let (_, domain) = text.split_once('@').ok_or_else(|| NameError::new("domain", ""))?;
                Self::parse_in(text, &domain.parse()?)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}@{}", self.local, self.domain)
            }
        }

        serde_as_text!($name);
    };
}

qualified_name!(
    /// The name of a member or a relay, such as `alice@clinic`.
    NodeName,
    "member"
);
qualified_name!(
    /// The name of a role: a group of members that can be granted access together.
    RoleName,
    "role"
);
qualified_name!(
    /// The name of a stream, which is the unit of policy, keys and routing.
    StreamName,
    "stream"
);

/// The error for text that is not a valid name.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error(
    "{text:?} is not a valid {what} name: use 1 to {MAX_LABEL_BYTES} ASCII letters, digits, '-', '_' or '.', \
     starting with a letter or digit"
)]
pub struct NameError {
    what: &'static str,
    text: String,
}

impl NameError {
    fn new(what: &'static str, text: &str) -> Self {
        Self { what, text: text.chars().take(80).collect() }
    }
}

/// Checks one part of a name; `what` is its kind, for the error. A label that passes is safe in a file name, a log line
/// and a shell command.
pub fn check_label(what: &'static str, text: &str) -> Result<(), NameError> {
    let valid = text.len() <= MAX_LABEL_BYTES
        && text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    if valid { Ok(()) } else { Err(NameError::new(what, text)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_bound_to_its_domain() {
        let acme: Domain = "acme".parse().unwrap();
        let local = NodeName::parse_in("alice", &acme).unwrap();
        assert_eq!(local, "alice@acme".parse().unwrap());
        assert_ne!(local, NodeName::parse_in("alice@clinic", &acme).unwrap());
        assert!("alice".parse::<NodeName>().is_err());
    }

    #[test]
    fn unsafe_labels_are_refused() {
        for text in ["", "..", "a/b", "a b", "-a", "a\n", "é", "a@b@c", &"a".repeat(64)] {
            assert!(StreamName::parse_in(text, &"acme".parse().unwrap()).is_err(), "{text:?}");
        }
    }
}
