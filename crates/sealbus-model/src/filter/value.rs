//! Single values, and how one compares with another.

use std::borrow::Cow;
use std::cmp::Ordering;

use serde::de::IgnoredAny;

use super::Comparison;
use super::time::TimeLiteral;
use crate::Time;
use crate::json::{Json, Object, Raw};

/// SQL's three-valued logic, with the reason for an unknown.
pub(super) type Truth = Result<bool, Unknown>;

/// Why a test is neither true nor false. Where several reasons apply, the last listed is given.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unknown {
    Absent,
    /// It is compared with the literal `NULL`.
    NullLiteral,
    /// Two values have types that do not compare.
    Types,
    NotBoolean,
    NotText,
    NotNumber,
    NotTime,
    /// The time is a whole day or month, or has no offset, and the literal lies within what it could mean.
    CoarseTime,
    /// Two arrays have more pairs of elements than the limit.
    TooManyPairs,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Number {
    Integer(i128),
    Real(f64),
}

/// One value of an event, or a literal.
pub(crate) enum Value<'a> {
    Null,
    Bool(bool),
    /// With its text as written.
    Number(Number, &'a str),
    Text(Cow<'a, str>),
    /// `$time`, or a literal that is compared with it.
    Instant(Time),
    /// Only ever a literal.
    Time(&'a TimeLiteral),
    Object(Object<'a>),
}

impl Number {
    pub(super) fn parse(text: &str) -> Option<Self> {
        text.parse().map(Self::Integer).or_else(|_| text.parse().map(Self::Real)).ok()
    }

    /// The number that text is, if it is wholly a JSON number. So `007` and `+7` are none.
    fn in_text(text: &str) -> Option<Self> {
        Self::parse(text).filter(|_| serde_json::from_str::<IgnoredAny>(text).is_ok())
    }

    /// The nearest double.
    pub(super) fn rounded(self) -> f64 {
        match self {
            Self::Integer(integer) => integer as f64,
            Self::Real(real) => real,
        }
    }

    /// `None` for two numbers that both overflow a double.
    pub(crate) fn compare(self, other: Self) -> Option<Ordering> {
        match (self, other) {
            (Self::Integer(left), Self::Integer(right)) => Some(left.cmp(&right)),
            (Self::Real(left), Self::Real(right)) if left.is_infinite() && left == right => None,
            (Self::Real(left), Self::Real(right)) => left.partial_cmp(&right),
            // Rounding the integer can only turn a difference into a tie, and a tie is then settled among integers.
            (Self::Integer(left), Self::Real(right)) => {
                (left as f64).partial_cmp(&right).map(|order| order.then_with(|| left.cmp(&(right as i128))))
            }
            (Self::Real(_), Self::Integer(_)) => other.compare(self).map(Ordering::reverse),
        }
    }
}

impl<'a> Value<'a> {
    /// An array is no value. Callers take it apart first.
    pub(crate) fn of(json: Json<'a>) -> Self {
        match json {
            Json::Null | Json::Array(_) => Self::Null,
            Json::Bool(value) => Self::Bool(value),
            Json::Number(text) => Self::number(text),
            Json::Text(text) => Self::Text(text),
            Json::Object(object) => Self::Object(object),
        }
    }

    pub(super) fn number(text: &'a str) -> Self {
        Number::parse(text).map_or(Self::Null, |number| Self::Number(number, text))
    }

    /// What it is against a number literal.
    pub(crate) fn as_number(&self) -> Option<Number> {
        match self {
            Self::Number(number, _) => Some(*number),
            Self::Text(text) => Number::in_text(text),
            _ => None,
        }
    }

    /// What it is in `=`, `IN` and `LIKE` against a text literal.
    pub(crate) fn as_text(&self) -> Option<&str> {
        match self {
            Self::Number(_, written) => Some(written),
            Self::Text(text) => Some(text),
            _ => None,
        }
    }

    /// Compares with a literal, which decides the type.
    pub(super) fn test(&self, comparison: Comparison, literal: &Value<'_>) -> Truth {
        let order = match (self, literal) {
            (_, Value::Null) => return Err(Unknown::NullLiteral),
            (Self::Null, _) => return Err(Unknown::Absent),
            (Self::Text(text), Value::Time(time)) => return time.test(text, comparison),
            (_, Value::Time(_)) => Err(Unknown::NotTime),
            (_, Value::Number(number, _)) => {
                self.as_number().and_then(|own| own.compare(*number)).ok_or(Unknown::NotNumber)
            }
            (_, Value::Text(text)) if comparison.is_equality() => {
                self.as_text().map(|own| own.cmp(text)).ok_or(Unknown::NotText)
            }
            (_, Value::Text(_)) => self.compare(literal).ok_or(Unknown::NotText),
            (_, Value::Bool(_)) => self.compare(literal).ok_or(Unknown::NotBoolean),
            _ => self.compare(literal).ok_or(Unknown::Types),
        };
        order.map(|order| comparison.holds(order))
    }

    /// The order of two values of one type.
    pub(super) fn compare(&self, other: &Value<'_>) -> Option<Ordering> {
        match (self, other) {
            (Self::Bool(left), Value::Bool(right)) => Some(left.cmp(right)),
            (Self::Number(left, _), Value::Number(right, _)) => left.compare(*right),
            (Self::Text(left), Value::Text(right)) => Some(left.cmp(right)),
            (Self::Instant(left), Value::Instant(right)) => Some(left.cmp(right)),
            (Self::Time(left), Value::Time(right)) => left.compare(right),
            _ => None,
        }
    }

    /// `otherwise`, unless the reason is that this is null.
    pub(super) fn unknown(&self, otherwise: Unknown) -> Unknown {
        if matches!(self, Self::Null) { Unknown::Absent } else { otherwise }
    }
}

/// The values, with arrays replaced by their elements, in no particular order.
pub(crate) fn elements<'a>(mut pending: Vec<Option<Raw<'a>>>) -> Vec<Value<'a>> {
    let mut values = Vec::with_capacity(pending.len());
    while let Some(next) = pending.pop() {
        match next.map_or(Json::Null, Raw::open) {
            Json::Array(elements) => pending.extend(elements.into_iter().map(Some)),
            single => values.push(Value::of(single)),
        }
    }
    values
}

pub(super) fn not(truth: Truth) -> Truth {
    truth.map(|truth| !truth)
}

pub(super) fn any(truths: impl IntoIterator<Item = Truth>) -> Truth {
    let mut result = Ok(false);
    for truth in truths {
        match truth {
            Ok(true) => return truth,
            Ok(false) => {}
            Err(cause) => result = Err(result.err().map_or(cause, |earlier: Unknown| earlier.max(cause))),
        }
    }
    result
}

pub(super) fn all(truths: impl IntoIterator<Item = Truth>) -> Truth {
    not(any(truths.into_iter().map(not)))
}
