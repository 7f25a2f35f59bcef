//! Grants: who may do what on a stream.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{
    Domain, FieldList, Fields, Filter, FixedBytes, NameError, NodeName, Path, Pseudonyms, Rate, RoleName, StreamName,
    Time, phasor, rate,
};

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
    /// The fingerprint of the only keys with which the member that it names can use it.
    pub pin: Option<FixedBytes<32>>,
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

impl fmt::Display for Principal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Member(name) => write!(f, "{name}"),
            Self::Role(name) => write!(f, "role:{name}"),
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
    pub rate: Option<Rate>,
    pub pseudonyms: Option<Pseudonyms>,
}

/// How much a grant's holder learns of a field, from least to most.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Exposure {
    /// It is hidden, but each event that arrives has passed a test of it.
    Tested,
    Pseudonym,
    /// Some of what is under it.
    Part,
    Whole,
}

impl Scope {
    pub fn exposure_of(&self, asked: &Fields) -> Option<Exposure> {
        let shown = self.fields.as_ref().map(phasor::with_context);
        let replaced = self.pseudonyms.as_ref().map(|pseudonyms| &pseudonyms.fields);
        if replaced.is_some_and(|list| list.includes(asked)) {
            Some(Exposure::Pseudonym)
        } else if shown.as_ref().is_none_or(|list| list.includes(asked)) {
            Some(if replaced.is_some_and(|list| list.overlaps(asked)) { Exposure::Part } else { Exposure::Whole })
        } else if shown.is_some_and(|list| list.overlaps(asked)) {
            Some(Exposure::Part)
        } else {
            self.filter.as_ref().filter(|filter| filter.reads().overlaps(asked)).map(|_| Exposure::Tested)
        }
    }

    pub fn is_unlimited(&self) -> bool {
        *self == Self::default()
    }

    /// Whether it is known to show all that `other` does.
    pub fn includes(&self, other: &Self) -> bool {
        let has_events = match (&self.filter, &other.filter) {
            (Some(own), Some(filter)) => filter.implies(own),
            (own, _) => own.is_none(),
        };
        let has_fields = match (&self.fields, &other.fields) {
            (Some(own), listed) => listed.as_ref().is_some_and(|listed| own.includes(listed)),
            // With pseudonyms, only a list shows the topic.
            (None, listed) => self.pseudonyms.is_none() || !listed.as_ref().is_some_and(Fields::has_topic),
        };
        let hides_no_more = self
            .pseudonyms
            .as_ref()
            .is_none_or(|own| other.pseudonyms.as_ref().is_some_and(|list| list.fields.includes(&own.fields)));
        has_events && has_fields && hides_no_more && (self.rate == other.rate || rate::includes(self.rate, other.rate))
    }

    /// Its field list as its author would write it. `None` if it needs none.
    pub fn field_list(&self) -> Option<FieldList> {
        let has_publisher = self.pseudonyms.as_ref().is_some_and(|list| list.shows_publisher);
        let list = FieldList { fields: self.fields.clone(), has_publisher };
        (self.fields.is_some() || self.pseudonyms.is_some()).then_some(list)
    }

    /// Every field that it tests or lists.
    pub fn paths(&self) -> impl Iterator<Item = Path> {
        let lists = self.fields.iter().chain(self.pseudonyms.iter().map(|pseudonyms| &pseudonyms.fields));
        lists.flat_map(|fields| fields.paths().cloned()).chain(self.filter.iter().flat_map(Filter::paths))
    }

    /// What `inner` leaves of this scope. `None` if it lists or tests something that this one does not show.
    pub fn narrowed_by(&self, inner: &Self) -> Option<Self> {
        let shows = |list: &Fields| self.fields.as_ref().is_none_or(|own| own.includes(list));
        let tested = inner.filter.as_ref().map(Filter::reads).unwrap_or_default();
        let probes_pseudonym = self.pseudonyms.is_some()
            && (tested.topic || tested.paths().any(|path| self.has_pseudonym_near(path.names())));
        // A test for absence would find the elements of an array that projection drops.
        let probes_hidden = (self.fields.as_ref().zip(inner.filter.as_ref()))
            .is_some_and(|(own, filter)| filter.weakened_to(&[own]).as_ref() != Some(filter));
        let splits_pseudonym = inner.fields.iter().flat_map(Fields::paths).any(|path| self.has_pseudonym_above(path));
        let is_within = shows(&tested)
            && !(probes_pseudonym || probes_hidden || splits_pseudonym)
            && inner.fields.as_ref().is_none_or(shows)
            && inner.pseudonyms.is_none()
            && (inner.rate.is_none() || rate::includes(self.rate, inner.rate));
        let filter = match (&self.filter, &inner.filter) {
            (Some(outer), Some(inner)) => Some(outer.and(inner).ok()?),
            (outer, inner) => outer.clone().or(inner.clone()),
        };
        let mut fields = inner.fields.clone().or(self.fields.clone());
        // With pseudonyms, only the outer scope's own list can bring the topic back.
        if let (Some(fields), None, Some(_)) = (&mut fields, &self.fields, &self.pseudonyms) {
            fields.topic = false;
        }
        let is_empty = fields.as_ref().is_some_and(|fields| *fields == Fields::default());
        // A shorter list must not let through an event that this scope withholds.
        let pseudonyms = self.pseudonyms.clone().map(|list| {
            let encloses = |own: &Fields| own.paths().any(|outer| list.fields.paths().any(|path| outer.encloses(path)));
            Pseudonyms { are_required: inner.fields.is_some() && self.fields.as_ref().is_none_or(encloses), ..list }
        });
        (is_within && !is_empty).then(|| Self { filter, fields, rate: inner.rate.or(self.rate), pseudonyms })
    }

    /// Whether it shows all that is under `names`, as it was published.
    pub(crate) fn shows_plainly(&self, names: &[String]) -> bool {
        self.fields.as_ref().is_none_or(|fields| fields.covers(names)) && !self.has_pseudonym_near(names)
    }

    fn has_pseudonym_above(&self, path: &Path) -> bool {
        let above = path.names().split_last().map_or(&[][..], |(_, above)| above);
        self.pseudonyms.as_ref().is_some_and(|pseudonyms| pseudonyms.fields.covers(above))
    }

    fn has_pseudonym_near(&self, names: &[String]) -> bool {
        self.pseudonyms.as_ref().is_some_and(|pseudonyms| pseudonyms.fields.touches(names))
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.fields, &self.filter) {
            (None, None) => f.write_str("everything"),
            (None, Some(filter)) => write!(f, "all fields where {filter}"),
            (Some(fields), None) => write!(f, "fields {fields}"),
            (Some(fields), Some(filter)) => write!(f, "fields {fields} where {filter}"),
        }?;
        self.rate.iter().try_for_each(|rate| write!(f, ", at {rate} Hz"))?;
        let Some(Pseudonyms { fields, grant, shows_publisher, are_required }) = &self.pseudonyms else { return Ok(()) };
        write!(f, ", with pseudonyms of grant {grant} for {fields}")?;
        f.write_str(if *are_required { ", which an event must have" } else { "" })?;
        f.write_str(if *shows_publisher { ", and with publishers' names" } else { "" })
    }
}
