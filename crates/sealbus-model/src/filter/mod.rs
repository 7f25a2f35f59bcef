//! Filters: SQL `WHERE` expressions over an event's fields, topic and time. docs/policy.md defines the language.

pub(crate) mod cells;
mod diagnosis;
mod eval;
mod expr;
mod hint;
mod index;
mod parse;
mod print;
mod relate;
mod time;
mod value;
mod weaken;

use std::collections::BTreeSet;
use std::str::FromStr;
use std::sync::Arc;

pub use diagnosis::{Diagnosis, Finding};
use eval::Context;
pub(crate) use eval::Purpose;
use expr::{Comparison, Expr, Glyph, Operand, Test, literal_start, lowered};
pub use index::{Index, Slot};
pub(crate) use parse::is_reserved;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
pub use value::Unknown;
pub(crate) use value::{Number, Value, elements};

use crate::mesh::Schema;
use crate::{Event, Fields, Parsed, Path, TopicFilter};

/// A SQL `WHERE` expression, such as `location = 'Seattle' AND temp_max > 30`. Make one with [`str::parse`].
#[derive(Debug, Clone)]
pub struct Filter {
    expr: Arc<Expr>,
    /// The text as its author wrote it, so that a later refusal can name a column of it.
    written: Option<Arc<str>>,
}

impl Filter {
    /// Events whose topic matches, where `+` stands for one level and a last `#` for any number, as in MQTT.
    pub fn topic(pattern: &str) -> Result<Self, FilterError> {
        let pattern = pattern.parse::<TopicFilter>().map_err(|error| FilterError::new(1, error.to_string()))?;
        Ok(Self::of(Expr::Test(Operand::Topic, Test::Topic(pattern))))
    }

    /// Events that match both. It fails if the two together are past the limits of one filter.
    pub fn and(&self, other: &Self) -> Result<Self, FilterError> {
        let both = Self::reread(Expr::And(vec![(*self.expr).clone(), (*other.expr).clone()]))?;
        let written = match (&self.written, &other.written) {
            (Some(only), None) | (None, Some(only)) => Some(only.clone()),
            _ => None,
        };
        Ok(Self { written, ..both })
    }

    /// Whether the expression is true of the event. Unknown, as with an absent field, counts as not true.
    pub fn matches(&self, event: &Event) -> bool {
        self.passes(&Parsed::new(event), Purpose::Selecting)
    }

    fn of(expr: Expr) -> Self {
        Self { expr: expr.into(), written: None }
    }

    /// Filters are stored and sent as they print, so the printed form must be within the limits too.
    fn reread(expr: Expr) -> Result<Self, FilterError> {
        parse::parse_stored(&expr.to_string()).map(Self::of).map_err(|error| FilterError::new(1, error.cause))
    }

    /// The fields that the filter reads.
    pub(crate) fn paths(&self) -> Vec<Path> {
        self.reads().paths.into_iter().collect()
    }

    pub(crate) fn reads(&self) -> Fields {
        let mut read = Fields::default();
        self.expr.collect_reads(&[], &mut read);
        read
    }

    /// Each constant, with what it is compared with.
    pub(crate) fn constants(&self) -> BTreeSet<(String, String)> {
        let mut constants = BTreeSet::new();
        self.expr.collect_constants(&mut constants);
        constants
    }

    pub(crate) fn has_negation(&self) -> bool {
        self.expr.has_negation()
    }

    pub(crate) fn passes(&self, parsed: &Parsed<'_>, purpose: Purpose) -> bool {
        self.truth(parsed, purpose) == Some(true)
    }

    /// `None` is unknown.
    pub(crate) fn truth(&self, parsed: &Parsed<'_>, purpose: Purpose) -> Option<bool> {
        Context::new(parsed, purpose).truth(&self.expr, false).ok()
    }

    /// Whether `wider` is known to pass every event that this one does.
    pub(crate) fn implies(&self, wider: &Self) -> bool {
        self == wider || relate::implies((&self.expr, false), (&wider.expr, false))
    }

    /// The part that events can satisfy which a publish grant with this filter and these fields admits.
    pub(crate) fn pruned_to(&self, filter: Option<&Self>, fields: Option<&Fields>) -> Option<Self> {
        relate::Limit { filter: filter.map(|filter| &*filter.expr), fields }.prune(&self.expr, false).map(Self::of)
    }

    /// A filter that this one implies, and that reads only what every one of `lists` shows. `None` is "always true".
    pub(crate) fn weakened_to(&self, lists: &[&Fields]) -> Option<Self> {
        weaken::weaken(&self.expr, false, lists).map(Self::of)
    }

    /// Refuses a literal whose type is not that of the indexed attribute that it is compared with.
    pub(crate) fn check_against(&self, schema: &Schema) -> Result<(), FilterError> {
        let text = self.written.clone().unwrap_or_else(|| self.to_string().into());
        parse::parse(&text, Some(schema)).map(drop)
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
        Ok(Self { written: Some(text.into()), ..Self::reread(expr)? })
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
            .and_then(Self::reread)
            .map_err(serde::de::Error::custom)
    }
}

/// Why text is not a filter or a field list, and where.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("at column {column}: {cause}")]
pub struct FilterError {
    column: usize,
    cause: String,
}

impl FilterError {
    pub(crate) fn new(column: usize, cause: impl Into<String>) -> Self {
        Self { column, cause: cause.into() }
    }

    /// The position of the fault, in characters from the start of the text, counted from 1.
    pub fn column(&self) -> usize {
        self.column
    }
}
