//! An event's own policy: who in other domains may have it, and which of its fields.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use crate::{Domain, Event, Fields, NodeName, Parsed, Path, Principal, RoleName, Scope, View};

/// Bytes of all the shares of one event.
const MAX_BYTES: usize = 2048;

/// Who in another domain may have an event, and which of its fields. Make one with [`str::parse`], from
/// `role:nurse@clinic=name,injury`, `alice@clinic=*` or `clinic=injury`. It can only narrow what grants give.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Share {
    who: Recipient,
    /// `None` for all.
    fields: Option<Fields>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum Recipient {
    Everyone(Domain),
    Holder(Principal),
}

/// Why text is not a share, or an event cannot have another.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ShareError(String);

impl Share {
    fn names(&self, reader: &NodeName, roles: &BTreeSet<RoleName>) -> bool {
        match &self.who {
            Recipient::Everyone(domain) => reader.domain() == domain,
            Recipient::Holder(Principal::Member(name)) => name == reader,
            Recipient::Holder(Principal::Role(role)) => roles.contains(role),
        }
    }
}

/// The domain that a share lets an event into.
pub fn domain_of(share: &Share) -> &Domain {
    match &share.who {
        Recipient::Everyone(domain) => domain,
        Recipient::Holder(holder) => holder.domain(),
    }
}

pub fn paths_of(share: &Share) -> Vec<Path> {
    share.fields.iter().flat_map(Fields::paths).cloned().collect()
}

impl Event {
    /// Adds a share. Once it has any, readers in other domains get only what their shares name. Only a stream in
    /// broker mode takes such an event, and no subscriber is shown its shares.
    pub fn with_share(mut self, share: Share) -> Result<Self, ShareError> {
        let all: Vec<Share> = shares(&self).iter().cloned().chain([share]).collect();
        if all.iter().map(|share| share.to_string().len() + 2).sum::<usize>() > MAX_BYTES {
            return Err(ShareError("an event's shares are limited to 2 KiB".into()));
        }
        self.labels.get_or_insert_default().shares = all;
        Ok(self)
    }
}

#[inline]
pub fn shares(event: &Event) -> &[Share] {
    event.labels.as_ref().map_or(&[], |labels| &labels.shares)
}

/// What a reader is sent of `granted`, which its grants left of `original`. `foreign` names a reader in another domain.
pub fn apply<'a>(
    original: &Event,
    mut granted: Cow<'a, Event>,
    foreign: Option<(&NodeName, &BTreeSet<RoleName>)>,
    needs_share: bool,
) -> Option<Cow<'a, Event>> {
    if !shares(&granted).is_empty() {
        let labels = &mut granted.to_mut().labels;
        labels.iter_mut().for_each(|labels| labels.shares.clear());
        labels.take_if(|labels| *labels == Box::default());
    }
    let Some((reader, roles)) = foreign.filter(|_| needs_share || !shares(original).is_empty()) else {
        return Some(granted);
    };
    let own = shares(original).iter().filter(|share| share.names(reader, roles));
    let view = View::new(own.map(|share| Scope { fields: share.fields.clone(), ..Scope::default() }));
    view.project(&Parsed::new(&granted)).map(|narrowed| Cow::Owned(narrowed.into_owned()))
}

impl FromStr for Share {
    type Err = ShareError;

    fn from_str(text: &str) -> Result<Self, ShareError> {
        let error = |cause: &dyn fmt::Display| ShareError(cause.to_string());
        let form = "write a share as WHO=A,B or WHO=*, where WHO is role:NAME@DOMAIN, NAME@DOMAIN or DOMAIN";
        let (who, fields) = text.split_once('=').ok_or_else(|| error(&form))?;
        let who = match (who.trim(), who.split_once('@')) {
            (who, Some((_, domain))) => {
                domain.trim().parse().and_then(|domain| Principal::parse_in(who, &domain)).map(Recipient::Holder)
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
            Recipient::Holder(Principal::Member(name)) => write!(f, "{name}="),
            Recipient::Holder(Principal::Role(role)) => write!(f, "role:{role}="),
        }?;
        f.write_str(&self.fields.as_ref().map_or("*".into(), Fields::to_string))
    }
}
