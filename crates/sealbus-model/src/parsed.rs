//! An event prepared for filters and views.

use std::cell::OnceCell;

use crate::json::Object;
use crate::rate::{Thinning, tick_at};
use crate::{Event, Pseudonymiser, Rate};

/// An event with a cache of its parsed fields, so that it is parsed at most once however many filters and views look at
/// it.
pub struct ParsedEvent<'a> {
    pub(crate) event: &'a Event,
    fields: OnceCell<Object<'a>>,
    /// The rate that the event's stream declares, if it declares one.
    declared_rate: Option<Rate>,
    /// The stream's pseudonym keys. `None` until `in_stream` gives them.
    pub(crate) pseudonyms: Option<&'a dyn Pseudonymiser>,
}

impl<'a> ParsedEvent<'a> {
    #[inline]
    pub fn new(event: &'a Event) -> Self {
        Self { event, fields: OnceCell::new(), declared_rate: None, pseudonyms: None }
    }

    /// Adds the declared rate and the pseudonym keys of the event's stream. Without them, a scope with a rate or with
    /// pseudonyms lets nothing through.
    #[inline]
    pub fn in_stream(self, declared_rate: Option<Rate>, pseudonyms: &'a dyn Pseudonymiser) -> Self {
        Self { declared_rate, pseudonyms: Some(pseudonyms), ..self }
    }

    #[inline]
    pub fn event(&self) -> &'a Event {
        self.event
    }

    /// Whether thinning the stream to `rate` keeps this event. False without a declared rate or an event time.
    pub(crate) fn is_selected_at(&self, rate: Rate) -> bool {
        let selects = |(declared, time)| Thinning::new(declared, rate).selects(tick_at(declared, time));
        self.declared_rate.zip(self.event.time).is_some_and(selects)
    }

    /// The event's top-level fields. An opaque event has none.
    pub fn fields(&self) -> &Object<'a> {
        self.fields
            .get_or_init(|| self.event.fields_json().and_then(|json| Object::parse(json).ok()).unwrap_or_default())
    }
}
