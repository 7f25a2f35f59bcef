//! Filters: SQL `WHERE` expressions over an event's fields, topic and time. docs/policy.md defines the language.
//!
//! `sql` and `parse` turn text into the tree in `expr`, `print` turns it back, and `eval` runs it on an event.
//! `inspect`, `relate`, `split` and `weaken` reason about filters without an event.

pub(crate) mod comparison;
pub(crate) mod eval;
pub(crate) mod expr;
mod hint;
mod inspect;
mod parse;
mod print;
mod relate;
pub(crate) mod split;
mod sql;
#[cfg(feature = "full")]
mod template;
mod time;
pub(crate) mod truth;
pub(crate) mod value;
mod weaken;

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use self::eval::{Evaluator, Purpose};
use self::expr::{Expr, Operand, Test};
use self::parse::IndexedTypes;
use crate::{Event, Fields, FilterError, ParsedEvent, Path, TopicFilter};

/// A SQL `WHERE` expression, such as `location = 'Seattle' AND temp_max > 30`. Make one with [`str::parse`].
#[derive(Debug, Clone)]
pub struct Filter {
    pub(crate) expr: Arc<Expr>,
    /// The text as its author wrote it, so that a later error can name a column of it. `None` for a filter that was
    /// decoded or derived.
    written: Option<Arc<str>>,
}

impl Filter {
    /// A filter for events whose topic matches, where `+` stands for one level and a last `#` for any number, as in
    /// MQTT.
    pub fn topic(pattern: &str) -> Result<Self, FilterError> {
        let pattern = pattern.parse::<TopicFilter>().map_err(|error| FilterError::new(1, error.to_string()))?;
        Ok(Self::of(Expr::Test(Operand::Topic, Test::Topic(pattern))))
    }

    /// A filter for events that match both. Fails if the two together are past the limits of one filter.
    pub fn and(&self, other: &Self) -> Result<Self, FilterError> {
        let both = Self::reparse(Expr::And(vec![(*self.expr).clone(), (*other.expr).clone()]))?;
        let written = match (&self.written, &other.written) {
            (Some(only), None) | (None, Some(only)) => Some(only.clone()),
            _ => None,
        };
        Ok(Self { written, ..both })
    }

    /// Whether the expression is true of the event. Unknown, as with an absent field, counts as not true.
    pub fn matches(&self, event: &Event) -> bool {
        self.passes(&ParsedEvent::new(event), Purpose::Selecting)
    }

    /// Whether it has `$member` in it, which only a grant's filter can.
    #[doc(hidden)]
    pub fn is_template(&self) -> bool {
        self.expr.operands().iter().any(|operand| matches!(operand, Operand::Member(_)))
    }

    pub(crate) fn of(expr: Expr) -> Self {
        Self { expr: expr.into(), written: None }
    }

    /// Makes a filter by printing `expr` and parsing that. Filters are stored and sent as they print, so the printed
    /// form must be within the limits too.
    fn reparse(expr: Expr) -> Result<Self, FilterError> {
        parse::parse_stored(&expr.to_string()).map(Self::of).map_err(|error| FilterError::new(1, error.cause))
    }

    /// The fields that the filter reads.
    pub(crate) fn paths(&self) -> Vec<Path> {
        self.reads().paths.into_iter().collect()
    }

    /// The fields that the filter reads, and whether it reads the topic and the time.
    pub(crate) fn reads(&self) -> Fields {
        let mut read = Fields::default();
        self.expr.collect_reads(&[], &mut read);
        read
    }

    /// Each constant in the filter, as text, after the subject that it is compared with.
    pub(crate) fn constants(&self) -> BTreeSet<(String, String)> {
        let mut constants = BTreeSet::new();
        self.expr.collect_constants(&mut constants);
        constants
    }

    pub(crate) fn has_negation(&self) -> bool {
        self.expr.has_negation()
    }

    pub(crate) fn passes(&self, parsed: &ParsedEvent<'_>, purpose: Purpose) -> bool {
        self.truth(parsed, purpose) == Some(true)
    }

    /// Whether the filter is true or false of the event. `None` if it is unknown.
    pub(crate) fn truth(&self, parsed: &ParsedEvent<'_>, purpose: Purpose) -> Option<bool> {
        Evaluator::new(parsed, purpose).truth(&self.expr, false).ok()
    }

    /// Whether `wider` is known to pass every event that this one does.
    pub(crate) fn implies(&self, wider: &Self) -> bool {
        self == wider || relate::implies((&self.expr, false), (&wider.expr, false))
    }

    /// The part of this filter that an event can satisfy if it was published under a grant with `filter` and `fields`.
    /// `None` if no part can be.
    pub(crate) fn pruned_to(&self, filter: Option<&Self>, fields: Option<&Fields>) -> Option<Self> {
        relate::PublishLimits { filter: filter.map(|filter| &*filter.expr), fields }
            .prune(&self.expr, false)
            .map(Self::of)
    }

    /// A filter that this one implies, and that reads only what every one of `lists` shows. `None` is "always true".
    pub(crate) fn weakened_to(&self, lists: &[&Fields]) -> Option<Self> {
        weaken::weaken(&self.expr, false, lists).map(Self::of)
    }

    /// Refuses a literal whose type is not that of the indexed attribute that it is compared with.
    pub(crate) fn check_types(&self, indexed: IndexedTypes<'_>) -> Result<(), FilterError> {
        let text = self.written.clone().unwrap_or_else(|| self.to_string().into());
        parse::parse(&text, Some(indexed)).map(drop)
    }
}

impl ParsedEvent<'_> {
    /// Whether any of a subscriber's own filters is true of the event.
    pub fn matches_any(&self, filters: &[Filter]) -> bool {
        filters.iter().any(|filter| filter.passes(self, Purpose::Selecting))
    }
}

impl PartialEq for Filter {
    fn eq(&self, other: &Self) -> bool {
        self.expr == other.expr
    }
}

impl Eq for Filter {}

impl FromStr for Filter {
    type Err = FilterError;

    fn from_str(text: &str) -> Result<Self, FilterError> {
        let expr = parse::parse(text, None).map_err(|error| hint::with_quoted_form(text, error))?;
        let filter = Self { written: Some(text.into()), ..Self::reparse(expr)? };
        let column = || text.split("$member").next().unwrap_or_default().chars().count() + 1;
        if filter.is_template() {
            Err(FilterError::new(column(), "$member can stand only in a grant"))
        } else {
            Ok(filter)
        }
    }
}

impl fmt::Display for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.expr.fmt(f)
    }
}

impl Serialize for Filter {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Filter {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        parse::parse_stored(&String::deserialize(deserializer)?)
            .and_then(Self::reparse)
            .map_err(serde::de::Error::custom)
    }
}
