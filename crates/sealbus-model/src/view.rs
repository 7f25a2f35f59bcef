//! Views: what a set of grants lets through.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::json::Object;
use crate::{ContentType, Event, Fields, Scope, fields};

/// An event whose fields are parsed at most once, however many filters and views look at it.
#[derive(Debug)]
pub struct Parsed<'a> {
    pub(crate) event: &'a Event,
    fields: OnceCell<Object<'a>>,
}

impl<'a> Parsed<'a> {
    pub fn new(event: &'a Event) -> Self {
        Self { event, fields: OnceCell::new() }
    }

    /// Empty for an opaque event.
    pub fn fields(&self) -> &Object<'a> {
        self.fields.get_or_init(|| match self.event.content_type {
            ContentType::Json => Object::parse(&self.event.content).unwrap_or_default(),
            ContentType::Opaque => Object::default(),
        })
    }
}

/// A set of scopes, in one spelling, so that members with equal grants share a view.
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

    pub fn full() -> Self {
        Self(vec![Scope::default()])
    }

    pub fn is_full(&self) -> bool {
        self.0.iter().any(Scope::is_unlimited)
    }

    pub fn scopes(&self) -> &[Scope] {
        &self.0
    }

    /// Whether this view is known to let through all that `other` does.
    pub fn includes(&self, other: &Self) -> bool {
        self.is_full() || other.0.iter().all(|scope| self.0.contains(scope))
    }

    /// What a subscriber in this view gets of the event: the fields of every scope that matches, or nothing.
    pub fn project<'a>(&self, parsed: &Parsed<'a>) -> Option<Cow<'a, Event>> {
        let event = parsed.event;
        let mut lists = Vec::new();
        for scope in self.matching(parsed) {
            match &scope.fields {
                None => return Some(Cow::Borrowed(event)),
                Some(fields) => lists.push(fields),
            }
        }
        // Opaque bytes cannot be cut down to fields, so a field list withholds them.
        if lists.is_empty() || event.content_type == ContentType::Opaque {
            return None;
        }
        Some(Cow::Owned(Event {
            content_type: ContentType::Json,
            content: fields::project(parsed.fields(), &paths_of(&lists)).into(),
            time: event.time.filter(|_| lists.iter().any(|list| list.time)),
            topic: event.topic.clone().filter(|_| lists.iter().any(|list| list.topic)),
            metadata: Vec::new(),
        }))
    }

    /// Whether a publisher with these scopes may publish the event: some match, and they allow every field in it.
    pub fn admits(&self, parsed: &Parsed<'_>) -> bool {
        let lists: Option<Vec<&Fields>> = self.matching(parsed).map(|scope| scope.fields.as_ref()).collect();
        lists.is_none_or(|lists| {
            !lists.is_empty()
                && parsed.event.content_type == ContentType::Json
                && fields::contains_only(parsed.fields(), &paths_of(&lists))
        })
    }

    /// The part of a publisher's scopes that a subscriber in `reader` can check. It admits the projection of every
    /// event that `self` admits, and says nothing about fields that `reader` never sees.
    pub fn checkable_in(&self, reader: &Self) -> Self {
        let lists: Vec<&Fields> = reader.0.iter().filter_map(|scope| scope.fields.as_ref()).collect();
        let reader_may_see_all = lists.len() < reader.0.len();
        Self::new(self.0.iter().map(|scope| {
            let fields = scope.fields.as_ref().map(|allowed| {
                if reader_may_see_all {
                    return allowed.clone();
                }
                // `$time` keeps the list from being empty, and means nothing to `admits`.
                let paths = lists.iter().flat_map(|list| list.shared_paths(allowed)).collect();
                Fields { paths, topic: false, time: true }
            });
            Scope { filter: scope.filter.as_ref().and_then(|filter| filter.weakened_to(&lists)), fields }
        }))
    }

    fn matching(&self, parsed: &Parsed<'_>) -> impl Iterator<Item = &Scope> {
        self.0.iter().filter(move |scope| scope.filter.as_ref().is_none_or(|filter| filter.accepts(parsed)))
    }
}

fn paths_of<'a>(lists: &[&'a Fields]) -> Vec<&'a [String]> {
    lists.iter().flat_map(|list| list.paths()).map(|path| path.names()).collect()
}

impl fmt::Display for View {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(Scope::to_string).collect::<Vec<_>>().join("; and "))
    }
}
