//! The syntax tree of a filter.

use super::comparison::Comparison;
use super::time::TimeLiteral;
use super::value::Value;
use crate::{Path, Time, TopicFilter};

/// A condition on an event: a node of a filter's syntax tree.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Expr {
    And(Vec<Expr>),
    Or(Vec<Expr>),
    Not(Box<Expr>),
    /// A subject, and a test of it.
    Test(Operand, Test),
    /// `ANY(path, expr)`: some object at the path satisfies the expression, whose paths start at that object.
    Any(Path, Box<Expr>),
}

/// A predicate on a subject, such as `> 30` or `IS NULL`. Its positive form is the test with any negation removed: `=`
/// for `<>`, `IN` for `NOT IN`, and `IS NOT NULL` for `IS NULL`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Test {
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
        pattern: Vec<LikeToken>,
    },
    Null {
        negated: bool,
    },
    /// `TOPIC('a/+')`, whose subject is always the topic.
    Topic(TopicFilter),
    /// `TOPIC('a', $member, '#')`: a topic filter whose parts, with slashes between them, are filled in for each
    /// holder.
    TopicTemplate(Vec<Operand>),
}

/// One element of a `LIKE` pattern: a character, `_` or `%`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum LikeToken {
    Literal(char),
    AnyChar,
    AnyString,
}

/// A value in a test: a field, `$topic`, `$time` or a literal.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Operand {
    Field(Path),
    Topic,
    /// `$topic.N`: the topic's Nth level, counted from 1.
    TopicLevel(u16),
    Time,
    /// `$member`, or with a key `$member.KEY`. It has no value until it is filled in.
    Member(Option<String>),
    Null,
    Bool(bool),
    /// A number as it was written, which keeps 64-bit integers exact.
    Number(String),
    Text(String),
    /// A literal that is compared with `$time`.
    Instant(Time),
    /// A date or a time that a field is ordered against.
    TimeText(Box<TimeLiteral>),
}

impl Operand {
    /// Reads `$member` or `$member.KEY`. `None` for any other text.
    pub(super) fn member(text: &str) -> Option<Self> {
        let rest = text.strip_prefix("$member")?;
        let key = rest.strip_prefix('.').filter(|key| crate::is_attribute_key(key));
        (rest.is_empty() || key.is_some()).then(|| Self::Member(key.map(String::from)))
    }

    /// Reads `$topic.N`. `None` for any other text.
    pub(crate) fn topic_level(text: &str) -> Option<Self> {
        let digits = text.strip_prefix("$topic.").filter(|digits| !digits.starts_with(['0', '+']))?;
        digits.parse().ok().map(Self::TopicLevel)
    }

    pub(crate) fn is_literal(&self) -> bool {
        !matches!(self, Self::Field(_) | Self::Topic | Self::TopicLevel(_) | Self::Time | Self::Member(_))
    }

    /// The operand's value if it is a literal, and otherwise `None`.
    pub(crate) fn literal(&self) -> Option<Value<'_>> {
        Some(match self {
            Self::Field(_) | Self::Topic | Self::TopicLevel(_) | Self::Time | Self::Member(_) => return None,
            Self::Null => Value::Null,
            Self::Bool(value) => Value::Bool(*value),
            Self::Number(text) => Value::number(text),
            Self::Text(text) => Value::Text(text.into()),
            Self::Instant(time) => Value::Instant(*time),
            Self::TimeText(time) => Value::Time(time),
        })
    }

    pub(crate) fn path(&self) -> Option<&Path> {
        if let Self::Field(path) = self { Some(path) } else { None }
    }
}

impl Test {
    /// The operands that the subject is compared with.
    pub(crate) fn operands(&self) -> Vec<&Operand> {
        match self {
            Self::Compare(_, other) => vec![other],
            Self::Between { low, high, .. } => vec![low, high],
            Self::In { list, .. } | Self::TopicTemplate(list) => list.iter().collect(),
            Self::Like { .. } | Self::Null { .. } | Self::Topic(_) => Vec::new(),
        }
    }

    /// Whether the test is the negation of its positive form. On a path through an array, such a test must hold for
    /// every element.
    pub(crate) fn is_negative(&self) -> bool {
        match self {
            Self::Compare(comparison, _) => *comparison == Comparison::Ne,
            Self::Between { negated, .. } | Self::In { negated, .. } | Self::Like { negated, .. } => *negated,
            Self::Null { negated } => !negated,
            Self::Topic(_) | Self::TopicTemplate(_) => false,
        }
    }
}

/// What a pattern says before its first wildcard.
pub(crate) fn literal_start(pattern: &[LikeToken]) -> String {
    pattern
        .iter()
        .map_while(|token| if let LikeToken::Literal(letter) = token { Some(*letter) } else { None })
        .collect()
}

/// Rewrites a topic filter with `=` and `LIKE`, which indexes understand. Returns an expression that the topic filter
/// implies, and whether the two are equivalent.
pub(crate) fn lower_topic_filter(pattern: &TopicFilter) -> (Expr, bool) {
    let is = |text: &str| Expr::Test(Operand::Topic, Test::Compare(Comparison::Eq, Operand::Text(text.into())));
    let start = pattern.literal_start();
    let tokens = start.chars().map(LikeToken::Literal).chain([LikeToken::AnyString]).collect();
    let begins = Expr::Test(Operand::Topic, Test::Like { negated: false, pattern: tokens });
    match (&pattern.as_str()[start.len()..], start.strip_suffix('/')) {
        ("", _) => (is(start), true),
        ("#", Some(parent)) => (Expr::Or(vec![is(parent), begins]), true),
        _ => (begins, false),
    }
}
