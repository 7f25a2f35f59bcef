//! Grants: who may do what on a stream.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{FieldList, Fields, Filter, FixedBytes, Path, Principal, Pseudonyms, Rate, StreamName, Time, phasor, rate};

/// A permission for a member or role to publish to a stream or subscribe to it, within a scope.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub id: u64,
    pub who: Principal,
    pub action: Action,
    pub stream: StreamName,
    pub scope: Scope,
    /// When the grant expires. `None` if it never does.
    pub until: Option<Time>,
    /// Whether the grant also covers events that were sealed before it was made.
    pub history: bool,
    /// The fingerprint of the only keys with which the named member can use the grant. `None` if it is not pinned to
    /// keys.
    pub pin: Option<FixedBytes<32>>,
}

/// The operation that a grant permits on its stream.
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

/// The limits of a grant: which events it covers, and which of their fields. The default covers everything.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
// Unknown fields are refused: a node that skipped a limit which it does not know would let too much through.
#[serde(deny_unknown_fields)]
pub struct Scope {
    /// The events that are covered. `None` covers all.
    pub filter: Option<Filter>,
    /// The fields that are covered. `None` covers all.
    pub fields: Option<Fields>,
    /// The rate to which the stream is thinned. `None` keeps every event.
    pub rate: Option<Rate>,
    /// The fields that are replaced by pseudonyms. `None` replaces none.
    pub pseudonyms: Option<Pseudonyms>,
}

/// The degree to which a grant reveals a field, from least to most.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Exposure {
    /// The field is hidden, but each event that arrives has passed a test of it.
    Tested,
    /// The field is replaced by a pseudonym.
    Pseudonym,
    /// Some of what is under the field is shown.
    Part,
    /// The field is shown as it was published.
    Whole,
}

impl Scope {
    /// How much the scope reveals of the fields in `asked`. `None` if it reveals nothing of them.
    pub fn exposure_of(&self, asked: &Fields) -> Option<Exposure> {
        let shown = self.fields.as_ref().map(phasor::with_implied_fields);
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

    /// Whether its filter has `$member` in it, and so has to be filled in for each holder.
    pub fn is_template(&self) -> bool {
        self.filter.as_ref().is_some_and(Filter::is_template)
    }

    pub fn is_unlimited(&self) -> bool {
        *self == Self::default()
    }

    /// Whether this scope is known to show all that `other` does. False where that cannot be proved.
    pub fn includes(&self, other: &Self) -> bool {
        let has_events = match (&self.filter, &other.filter) {
            (Some(own), Some(filter)) => filter.implies(own),
            (own, _) => own.is_none(),
        };
        let has_fields = match (&self.fields, &other.fields) {
            (Some(own), listed) => listed.as_ref().is_some_and(|listed| own.includes(listed)),
            // A scope with pseudonyms shows the topic only if its field list names it.
            (None, listed) => self.pseudonyms.is_none() || !listed.as_ref().is_some_and(Fields::has_topic),
        };
        let hides_no_more = self
            .pseudonyms
            .as_ref()
            .is_none_or(|own| other.pseudonyms.as_ref().is_some_and(|list| list.fields.includes(&own.fields)));
        has_events && has_fields && hides_no_more && (self.rate == other.rate || rate::includes(self.rate, other.rate))
    }

    /// The scope's field list as its author would write it. `None` if it has neither a field list nor pseudonyms.
    pub fn field_list(&self) -> Option<FieldList> {
        let has_publisher = self.pseudonyms.as_ref().is_some_and(|list| list.shows_publisher);
        let list = FieldList { fields: self.fields.clone(), has_publisher };
        (self.fields.is_some() || self.pseudonyms.is_some()).then_some(list)
    }

    /// Every field that the scope tests, lists or replaces by a pseudonym.
    pub fn paths(&self) -> impl Iterator<Item = Path> {
        let lists = self.fields.iter().chain(self.pseudonyms.iter().map(|pseudonyms| &pseudonyms.fields));
        lists.flat_map(|fields| fields.paths().cloned()).chain(self.filter.iter().flat_map(Filter::paths))
    }

    /// The scope that results from applying `inner` within this one. `None` if `inner` lists or tests something that
    /// this scope does not show, or leaves nothing.
    pub fn narrowed_by(&self, inner: &Self) -> Option<Self> {
        let shows = |list: &Fields| self.fields.as_ref().is_none_or(|own| own.includes(list));
        let tested = inner.filter.as_ref().map(Filter::reads).unwrap_or_default();
        let probes_pseudonym = self.pseudonyms.is_some()
            && (tested.topic || tested.paths().any(|path| self.overlaps_pseudonym(path.names())));
        // A test for absence would find the elements of an array that projection drops.
        let probes_hidden = (self.fields.as_ref().zip(inner.filter.as_ref()))
            .is_some_and(|(own, filter)| filter.weakened_to(&[own]).as_ref() != Some(filter));
        let splits_pseudonym = inner.fields.iter().flat_map(Fields::paths).any(|path| self.is_inside_pseudonym(path));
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
        // An outer scope with pseudonyms and no field list hides the topic, and the inner list cannot bring it back.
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

    /// Whether the scope shows all that is under `names`, as it was published.
    pub(crate) fn shows_unchanged(&self, names: &[String]) -> bool {
        self.fields.as_ref().is_none_or(|fields| fields.covers(names)) && !self.overlaps_pseudonym(names)
    }

    /// Whether `path` lies strictly under a field that is replaced by a pseudonym.
    fn is_inside_pseudonym(&self, path: &Path) -> bool {
        let above = path.names().split_last().map_or(&[][..], |(_, above)| above);
        self.pseudonyms.as_ref().is_some_and(|pseudonyms| pseudonyms.fields.covers(above))
    }

    /// Whether a pseudonym replaces the field at `names`, a part of it, or an object that contains it.
    fn overlaps_pseudonym(&self, names: &[String]) -> bool {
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
