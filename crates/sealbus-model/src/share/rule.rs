//! One share, and its text form.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use crate::{Domain, Fields, NodeName, Path, Principal, RoleName};

/// A rule on an event that says who in another domain may have it, and which of its fields. Make one with
/// [`str::parse`], from `role:nurse@clinic=name,injury`, `alice@clinic=*` or `clinic=injury`. It can only narrow what
/// grants give.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Share {
    who: Recipient,
    /// The fields that are shared. `None` shares all.
    pub(super) fields: Option<Fields>,
}

/// The readers that a share is for: a whole domain, or one member or role.
#[derive(Debug, Clone, PartialEq, Eq)]
enum Recipient {
    Everyone(Domain),
    Principal(Principal),
}

/// The error for text that is not a share, or for a share that does not fit on an event.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ShareError(pub(super) String);

impl Share {
    /// Whether the share names this reader, its domain or one of its roles.
    pub(super) fn is_for(&self, reader: &NodeName, roles: &BTreeSet<RoleName>) -> bool {
        match &self.who {
            Recipient::Everyone(domain) => reader.domain() == domain,
            Recipient::Principal(Principal::Member(name)) => name == reader,
            Recipient::Principal(Principal::Role(role)) => roles.contains(role),
        }
    }
}

/// The domain that a share lets an event into.
pub fn domain_of(share: &Share) -> &Domain {
    match &share.who {
        Recipient::Everyone(domain) => domain,
        Recipient::Principal(principal) => principal.domain(),
    }
}

/// The fields that a share lists. Empty for `*`.
pub fn paths_of(share: &Share) -> Vec<Path> {
    share.fields.iter().flat_map(Fields::paths).cloned().collect()
}

impl FromStr for Share {
    type Err = ShareError;

    fn from_str(text: &str) -> Result<Self, ShareError> {
        let error = |cause: &dyn fmt::Display| ShareError(cause.to_string());
        let form = "write a share as WHO=A,B or WHO=*, where WHO is role:NAME@DOMAIN, NAME@DOMAIN or DOMAIN";
        let (who, fields) = text.split_once('=').ok_or_else(|| error(&form))?;
        let who = match (who.trim(), who.split_once('@')) {
            (who, Some((_, domain))) => {
                domain.trim().parse().and_then(|domain| Principal::parse_in(who, &domain)).map(Recipient::Principal)
            }
            (who, None) if who.starts_with("role:") => return Err(error(&form)),
            (who, None) => who.parse().map(Recipient::Everyone),
        };
        let fields = (fields.trim() != "*")
            .then(|| fields.parse())
            .transpose()
            .map_err(|cause| error(&format_args!("in its fields, {cause}")))?;
        Ok(Self { who: who.map_err(|cause| error(&cause))?, fields })
    }
}

impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.who {
            Recipient::Everyone(domain) => write!(f, "{domain}="),
            Recipient::Principal(Principal::Member(name)) => write!(f, "{name}="),
            Recipient::Principal(Principal::Role(role)) => write!(f, "role:{role}="),
        }?;
        f.write_str(&self.fields.as_ref().map_or("*".into(), Fields::to_string))
    }
}
