//! Views: what a set of grants lets through.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::event::EventExtras;
use crate::filter::eval::Purpose;
use crate::json::Object;
use crate::phasor::{self, Frame};
use crate::{ContentType, Event, Fields, Filter, ParsedEvent, Pseudonymiser, Rate, Scope, fields, pseudonym};

/// The version of the filter semantics under which a publisher's grant was applied.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum FilterRules {
    /// The rules of format version 1, which a stored record without this field has. Any element of an array satisfies a
    /// test, types never mix, and times are text.
    #[default]
    V1,
    /// The current rules, as docs/policy.md defines them.
    V2,
}

/// The union of a member's scopes on a stream. They are kept sorted and without repeats, so that members with equal
/// grants share a view.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct View(Vec<Scope>);

impl View {
    pub fn new(scopes: impl IntoIterator<Item = Scope>) -> Self {
        let mut scopes: Vec<Scope> = scopes.into_iter().collect();
        if scopes.iter().any(Scope::is_unlimited) {
            return Self::full();
        }
        scopes.sort_by_cached_key(Scope::to_string);
        scopes.dedup();
        Self(scopes)
    }

    /// The view that lets everything through.
    pub fn full() -> Self {
        Self(vec![Scope::default()])
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.0.iter().any(Scope::is_unlimited)
    }

    pub fn scopes(&self) -> &[Scope] {
        &self.0
    }

    /// Whether this view is known to let through all that `other` does.
    pub fn includes(&self, other: &Self) -> bool {
        other.0.iter().all(|scope| self.0.contains(scope) || self.0.iter().any(|own| own.includes(scope)))
    }

    /// Whether a reader of `wider` could make this view itself. Otherwise the choice of events, or a new pseudonym,
    /// would tell it something of a field that `wider` hides.
    pub fn follows_from(&self, wider: &Self) -> bool {
        let follows = |scope: &Scope, own: &Scope| {
            let shows_tests = || own.narrowed_by(&Scope { filter: scope.filter.clone(), ..Scope::default() }).is_some();
            own.includes(scope) && scope.pseudonyms.is_none() && (own.filter == scope.filter || shows_tests())
        };
        self.0.iter().all(|scope| wider.0.iter().any(|own| own == scope || follows(scope, own)))
    }

    /// The part of this view that can match events of a publisher with the grants `allowed`. It projects each of those
    /// events as the whole view does, and has no scopes if none of them can match.
    pub fn reachable_by(&self, allowed: &Self) -> Self {
        if allowed.is_full() {
            return self.clone();
        }
        // An event may hold the fields of all the grants that it matches.
        let lists: Option<Vec<&Fields>> = allowed.0.iter().map(|scope| scope.fields.as_ref()).collect();
        let fields = lists.map(|lists| {
            let mut all = Fields::default();
            lists.into_iter().for_each(|list| all.extend(list));
            all
        });
        let part = |scope: &Scope, own: &Scope| match &scope.filter {
            Some(filter) => {
                let filter = filter.pruned_to(own.filter.as_ref(), fields.as_ref())?;
                Some(Scope { filter: Some(filter), ..scope.clone() })
            }
            None => Some(scope.clone()),
        };
        Self::new(self.0.iter().flat_map(|scope| allowed.0.iter().filter_map(move |own| part(scope, own))))
    }

    /// Whether a publisher with the grants `allowed` would learn a pseudonym key by applying this view, or a filter's
    /// constant that is not in those grants too.
    pub fn leaks_secrets_to(&self, allowed: &Self) -> bool {
        let constants = |view: &Self| -> BTreeSet<_> {
            view.0.iter().flat_map(|scope| &scope.filter).flat_map(Filter::constants).collect()
        };
        let told = self.reachable_by(allowed);
        told.0.iter().any(|scope| scope.pseudonyms.is_some() || scope.is_template())
            || !constants(&told).is_subset(&constants(allowed))
    }

    /// The scopes that the view's own readers may be told: those without pseudonyms whose filters test only what they
    /// show, and exclude nothing by name.
    pub fn known_to_readers(&self) -> Self {
        let is_disclosable = |scope: &&Scope| {
            let shows_tested = |filter: &Filter| scope.fields.as_ref().is_none_or(|own| own.includes(&filter.reads()));
            scope.pseudonyms.is_none()
                && scope.filter.as_ref().is_none_or(|one| shows_tested(one) && !one.has_negation())
        };
        Self::new(self.0.iter().filter(is_disclosable).cloned())
    }

    /// Whether every scope lists or tests fields, so that the view lets no opaque event through.
    pub fn needs_fields(&self) -> bool {
        self.0.iter().all(|scope| scope.fields.is_some() || scope.paths().next().is_some())
    }

    /// The grant whose key makes the labels that the view's readers get in place of publishers' names. `None` if they
    /// get the names.
    pub fn labelling_grant(&self) -> Option<u64> {
        let hiding = self.0.iter().flat_map(|scope| &scope.pseudonyms).filter(|list| !list.shows_publisher);
        hiding.map(|list| list.grant).min()
    }

    /// The view that a mesh's publishers seal for these grants. If the scopes differ only in their filters, keys
    /// enforce those, and members with different filters share one copy.
    pub fn sealed_in_mesh(&self) -> Self {
        let unfiltered = Self::new(self.0.iter().map(|scope| Scope { filter: None, ..scope.clone() }));
        let is_uniform = self.0.iter().all(|scope| unfiltered.0 == [Scope { filter: None, ..scope.clone() }]);
        if is_uniform { unfiltered } else { self.clone() }
    }

    /// The highest rate that any scope lets through. `None` if some scope has no limit.
    pub fn rate(&self) -> Option<Rate> {
        self.0.iter().map(|scope| scope.rate).collect::<Option<Vec<_>>>()?.into_iter().max()
    }

    /// What a subscriber in this view gets of the event: the fields of every scope that matches, or nothing.
    pub fn project<'a>(&self, parsed: &ParsedEvent<'a>) -> Option<Cow<'a, Event>> {
        let mut seen = self.project_fields(parsed)?;
        if let Some((frame, rate)) = Frame::of(&seen).and_then(|frame| Some((frame, self.rate()?))) {
            seen.to_mut().frame = Some(Arc::new(frame.slowed_to(rate)));
        }
        Some(seen)
    }

    /// Whether an event for which `project` returned `None` may have been held back only because it has no fields, or
    /// lacks a field that is to get a pseudonym.
    pub fn withholds(&self, parsed: &ParsedEvent<'_>) -> bool {
        let truth = |scope: &Scope| scope.filter.as_ref().map_or(Some(true), |one| one.truth(parsed, Purpose::Reading));
        self.selected(parsed).any(|scope| match parsed.event.has_fields() {
            true => scope.pseudonyms.is_some() && truth(scope) == Some(true),
            false => truth(scope) != Some(false),
        })
    }

    fn project_fields<'a>(&self, parsed: &ParsedEvent<'a>) -> Option<Cow<'a, Event>> {
        let event = parsed.event;
        let mut scopes = Vec::new();
        for scope in self.matching(parsed, Purpose::Reading) {
            match (&scope.fields, &scope.pseudonyms) {
                (None, None) => return Some(Cow::Borrowed(event)),
                (shown, Some(pseudonyms)) if !pseudonyms.are_present(parsed.fields(), shown.as_ref()) => {}
                _ => scopes.push(scope),
            }
        }
        // Opaque bytes cannot be cut down to fields, so a field list withholds them.
        if scopes.is_empty() || !event.has_fields() {
            return None;
        }
        let lists: Vec<&Fields> = scopes.iter().filter_map(|scope| scope.fields.as_ref()).collect();
        let has_all_fields = lists.len() < scopes.len();
        let extras = event.topic().filter(|_| lists.iter().any(|list| list.topic)).map(EventExtras::of_topic);
        // A frame has no place for a pseudonym, so it then goes on as plain JSON.
        if let Some(frame) = Frame::of(event).filter(|_| scopes.iter().all(|scope| scope.pseudonyms.is_none())) {
            match frame.reduced(&paths_of(&lists)) {
                Some(reduced) => return Some(Cow::Owned(Event { extras, ..reduced.into_event() })),
                None if !lists.iter().any(|list| phasor::lists_header_field(list)) => return None,
                None => {}
            }
        }
        let content = if has_all_fields {
            event.fields_json()?.clone()
        } else {
            fields::project(parsed.fields(), &paths_of(&lists)).into()
        };
        Some(Cow::Owned(Event {
            content_type: ContentType::Json,
            content: with_pseudonyms(content, &scopes, parsed.pseudonyms)?,
            frame: None,
            time: event.time.filter(|_| has_all_fields || lists.iter().any(|list| list.time)),
            extras,
        }))
    }

    /// Whether a publisher with these scopes may publish the event: some match, and they allow every field in it.
    pub fn admits(&self, parsed: &ParsedEvent<'_>) -> bool {
        self.admits_for(parsed, Purpose::Publishing)
    }

    /// Like `admits`, for an event that a publisher may have sealed under earlier rules.
    pub fn admitted_under(&self, rules: FilterRules, parsed: &ParsedEvent<'_>) -> bool {
        self.admits(parsed) || (rules == FilterRules::V1 && self.admits_for(parsed, Purpose::PublishedUnderV1))
    }

    fn admits_for(&self, parsed: &ParsedEvent<'_>, purpose: Purpose) -> bool {
        let lists: Option<Vec<&Fields>> = self.matching(parsed, purpose).map(|scope| scope.fields.as_ref()).collect();
        lists.is_none_or(|lists| {
            !lists.is_empty() && parsed.event.has_fields() && fields::contains_only(parsed.fields(), &paths_of(&lists))
        })
    }

    /// The part of a publisher's scopes that a subscriber in `reader` can check. It admits the projection of every
    /// event that `self` admits, and says nothing about fields that `reader` never sees.
    pub fn checkable_in(&self, reader: &Self) -> Self {
        // A pseudonym has neither the value nor the shape of what it replaces.
        if reader.0.iter().any(|scope| scope.pseudonyms.is_some()) {
            return Self::full();
        }
        let lists: Vec<&Fields> = reader.0.iter().filter_map(|scope| scope.fields.as_ref()).collect();
        let shown: Vec<Fields> = lists.iter().map(|list| phasor::with_implied_fields(list)).collect();
        let reader_may_see_all = lists.len() < reader.0.len();
        Self::new(self.0.iter().map(|scope| {
            let fields = scope.fields.as_ref().map(|allowed| {
                if reader_may_see_all {
                    return allowed.clone();
                }
                // `$time` keeps the list from being empty, and means nothing to `admits`.
                let paths = shown.iter().flat_map(|list| list.shared_paths(allowed)).collect();
                Fields { paths, topic: false, time: true }
            });
            Scope {
                filter: scope.filter.as_ref().and_then(|filter| filter.weakened_to(&lists)),
                fields,
                ..Scope::default()
            }
        }))
    }

    /// The scopes whose rate selects the event and whose filter passes it.
    fn matching(&self, parsed: &ParsedEvent<'_>, purpose: Purpose) -> impl Iterator<Item = &Scope> {
        self.selected(parsed).filter(move |scope| scope.filter.as_ref().is_none_or(|one| one.passes(parsed, purpose)))
    }

    /// The scopes whose rate selects the event.
    fn selected(&self, parsed: &ParsedEvent<'_>) -> impl Iterator<Item = &Scope> {
        self.0.iter().filter(move |scope| scope.rate.is_none_or(|rate| parsed.is_selected_at(rate)))
    }
}

/// Replaces the fields for which the scopes have pseudonyms. Grants add up, so a field that any of the scopes shows
/// unchanged is left as it is. `None` if a key is missing.
fn with_pseudonyms(content: Bytes, scopes: &[&Scope], keys: Option<&dyn Pseudonymiser>) -> Option<Bytes> {
    let all = scopes.iter().flat_map(|scope| &scope.pseudonyms);
    let targets = all.flat_map(|list| list.fields.paths().map(|path| (path.names(), list.grant)));
    let targets: Vec<_> =
        targets.filter(|(names, _)| !scopes.iter().any(|scope| scope.shows_unchanged(names))).collect();
    if targets.is_empty() {
        return Some(content);
    }
    pseudonym::replace(&Object::parse(&content).ok()?, &targets, keys?).map(Bytes::from)
}

fn paths_of<'a>(lists: &[&'a Fields]) -> Vec<&'a [String]> {
    lists.iter().flat_map(|list| list.paths()).map(|path| path.names()).collect()
}

impl fmt::Display for View {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(Scope::to_string).collect::<Vec<_>>().join("; and "))
    }
}
