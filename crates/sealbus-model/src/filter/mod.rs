//! Filters: SQL `WHERE` expressions over an event's fields, topic and time. docs/policy.md defines the language.

pub(crate) mod cells;
mod eval;
mod index;
mod parse;
mod print;
mod weaken;

use std::str::FromStr;
use std::sync::Arc;

pub(crate) use eval::{Value, elements};
pub use index::{Index, Slot};
pub(crate) use parse::is_reserved;

use crate::{Event, Fields, Parsed, Path, TopicFilter};

/// A SQL `WHERE` expression, such as `location = 'Seattle' AND temp_max > 30`. Make one with [`str::parse`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Filter(Arc<Expr>);

impl Filter {
    /// Events whose topic matches, where `+` stands for one level and a last `#` for any number, as in MQTT.
    pub fn topic(pattern: &str) -> Result<Self, FilterError> {
        let pattern = pattern.parse::<TopicFilter>().map_err(|error| FilterError::new(1, error.to_string()))?;
        Ok(Self(Arc::new(Expr::Test(Operand::Topic, Test::Topic(pattern)))))
    }

    /// Events that match both. It fails if the two together are past the limits of one filter.
    pub fn and(&self, other: &Self) -> Result<Self, FilterError> {
        Self(Arc::new(Expr::And(vec![(*self.0).clone(), (*other.0).clone()]))).to_string().parse()
    }

    /// Whether the expression is true of the event. Unknown, as with an absent field, counts as not true.
    pub fn matches(&self, event: &Event) -> bool {
        self.accepts(&Parsed::new(event))
    }

    /// The fields that the filter reads.
    pub(crate) fn paths(&self) -> Vec<Path> {
        self.reads().paths.into_iter().collect()
    }

    pub(crate) fn reads(&self) -> Fields {
        let mut read = Fields::default();
        self.0.collect_reads(&[], &mut read);
        read
    }

    pub(crate) fn accepts(&self, parsed: &Parsed<'_>) -> bool {
        eval::truth(&self.0, parsed, false) == Some(true)
    }

    /// In a grant, an opaque event passes only if it would whatever its fields. Otherwise JSON with one flaw, which
    /// its reader may well forgive, would pass a test for absence.
    pub(crate) fn grants(&self, parsed: &Parsed<'_>) -> bool {
        eval::truth(&self.0, parsed, parsed.event.content_type == crate::ContentType::Opaque) == Some(true)
    }

    /// A filter that this one implies, and that reads only what every one of `lists` shows. `None` is "always true".
    pub(crate) fn weakened_to(&self, lists: &[&Fields]) -> Option<Self> {
        weaken::weaken(&self.0, false, lists).map(|expr| Self(Arc::new(expr)))
    }
}

impl FromStr for Filter {
    type Err = FilterError;

    fn from_str(text: &str) -> Result<Self, FilterError> {
        // Filters are stored and sent as they print, so the printed form must be within the limits too.
        let printed = Self(Arc::new(parse::parse(text)?)).to_string();
        let expr = parse::parse(&printed).map_err(|error| FilterError::new(1, error.cause))?;
        Ok(Self(Arc::new(expr)))
    }
}

serde_as_text!(Filter);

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

#[derive(Debug, Clone, PartialEq, Eq)]
enum Expr {
    And(Vec<Expr>),
    Or(Vec<Expr>),
    Not(Box<Expr>),
    Test(Operand, Test),
    /// Some object at the path satisfies the expression, whose paths start at that object.
    Any(Path, Box<Expr>),
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum Test {
    Compare(Comparison, Operand),
    Between {
        negated: bool,
        low: Operand,
        high: Operand,
    },
    In {
        negated: bool,
        list: Vec<Operand>,
    },
    Like {
        negated: bool,
        pattern: Vec<Glyph>,
    },
    Null {
        negated: bool,
    },
    /// Its subject is always the topic.
    Topic(TopicFilter),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Comparison {
    Eq,
    Ne,
    Lt,
    Le,
    Gt,
    Ge,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Glyph {
    Exactly(char),
    AnyOne,
    AnyRun,
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum Operand {
    Field(Path),
    Topic,
    Time,
    Null,
    Bool(bool),
    /// As written, which keeps 64-bit integers exact.
    Number(String),
    Text(String),
    /// A literal that is compared with `$time`.
    Instant(crate::Time),
}

impl Test {
    fn operands(&self) -> Vec<&Operand> {
        match self {
            Self::Compare(_, other) => vec![other],
            Self::Between { low, high, .. } => vec![low, high],
            Self::In { list, .. } => list.iter().collect(),
            Self::Like { .. } | Self::Null { .. } | Self::Topic(_) => Vec::new(),
        }
    }

    /// On a path through an array, `<>` and `NOT IN` must hold for every element; all others for any.
    fn needs_every_element(&self) -> bool {
        matches!(self, Self::Compare(Comparison::Ne, _) | Self::In { negated: true, .. })
    }
}

/// A topic filter in terms that an index knows: something that it implies, and whether that is all it says.
fn lowered(pattern: &TopicFilter) -> (Expr, bool) {
    let is = |text: &str| Expr::Test(Operand::Topic, Test::Compare(Comparison::Eq, Operand::Text(text.into())));
    let start = pattern.literal_start();
    let glyphs = start.chars().map(Glyph::Exactly).chain([Glyph::AnyRun]).collect();
    let begins = Expr::Test(Operand::Topic, Test::Like { negated: false, pattern: glyphs });
    match (&pattern.as_str()[start.len()..], start.strip_suffix('/')) {
        ("", _) => (is(start), true),
        ("#", Some(parent)) => (Expr::Or(vec![is(parent), begins]), true),
        _ => (begins, false),
    }
}

impl Expr {
    fn collect_reads(&self, base: &[String], read: &mut Fields) {
        match self {
            Self::And(terms) | Self::Or(terms) => terms.iter().for_each(|term| term.collect_reads(base, read)),
            Self::Not(inner) => inner.collect_reads(base, read),
            Self::Any(path, inner) => inner.collect_reads(&[base, &path.0].concat(), read),
            Self::Test(subject, test) => {
                let operands: Vec<&Operand> = [subject].into_iter().chain(test.operands()).collect();
                // Inside ANY, even a test that reads no field shows whether there is an element.
                if !base.is_empty() && !operands.iter().any(|operand| matches!(operand, Operand::Field(_))) {
                    read.paths.insert(Path(base.to_vec()));
                }
                for operand in operands {
                    match operand {
                        Operand::Field(path) => _ = read.paths.insert(Path([base, &path.0].concat())),
                        Operand::Topic => read.topic = true,
                        Operand::Time => read.time = true,
                        _ => {}
                    }
                }
            }
        }
    }
}
