//! Single values, and how one compares with another.

use std::borrow::Cow;
use std::cmp::Ordering;

use serde::de::IgnoredAny;

use super::comparison::Comparison;
use super::time::TimeLiteral;
use super::truth::{Truth, UnknownCause};
use crate::Time;
use crate::json::{Json, Object, Raw};

/// A number, kept as an integer where it is one so that it compares exactly.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Number {
    Integer(i128),
    Real(f64),
}

/// One value of an event, or a literal.
pub(crate) enum Value<'a> {
    Null,
    Bool(bool),
    /// A number, with its text as written.
    Number(Number, &'a str),
    Text(Cow<'a, str>),
    /// `$time`, or a literal that is compared with it.
    Instant(Time),
    /// A date or a time that a field is ordered against. Only a literal is ever one.
    Time(&'a TimeLiteral),
    Object(Object<'a>),
}

impl Number {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        text.parse().map(Self::Integer).or_else(|_| text.parse().map(Self::Real)).ok()
    }

    /// Reads text that is wholly a JSON number. `None` for any other, such as `007` or `+7`.
    fn in_text(text: &str) -> Option<Self> {
        Self::parse(text).filter(|_| serde_json::from_str::<IgnoredAny>(text).is_ok())
    }

    /// The nearest double.
    pub(crate) fn rounded(self) -> f64 {
        match self {
            Self::Integer(integer) => integer as f64,
            Self::Real(real) => real,
        }
    }

    /// The exact order of two numbers. `None` if both overflow a double in the same direction.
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
    /// Converts a JSON value. An array becomes null, so callers take it apart first.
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

    /// The value as it compares with a number literal: a number, or text that is one. Otherwise `None`.
    pub(crate) fn as_number(&self) -> Option<Number> {
        match self {
            Self::Number(number, _) => Some(*number),
            Self::Text(text) => Number::in_text(text),
            _ => None,
        }
    }

    /// The value as `=`, `IN` and `LIKE` compare it with a text literal: text, or a number as it was written. Otherwise
    /// `None`.
    pub(crate) fn as_text(&self) -> Option<&str> {
        match self {
            Self::Number(_, written) => Some(written),
            Self::Text(text) => Some(text),
            _ => None,
        }
    }

    /// Compares with a literal, which decides the type.
    pub(crate) fn test(&self, comparison: Comparison, literal: &Value<'_>) -> Truth {
        let order = match (self, literal) {
            (_, Value::Null) => return Err(UnknownCause::NullLiteral),
            (Self::Null, _) => return Err(UnknownCause::Absent),
            (Self::Text(text), Value::Time(time)) => return time.test(text, comparison),
            (_, Value::Time(_)) => Err(UnknownCause::NotTime),
            (_, Value::Number(number, _)) => {
                self.as_number().and_then(|own| own.compare(*number)).ok_or(UnknownCause::NotNumber)
            }
            (_, Value::Text(text)) if comparison.is_equality() => {
                self.as_text().map(|own| own.cmp(text)).ok_or(UnknownCause::NotText)
            }
            (_, Value::Text(_)) => self.compare(literal).ok_or(UnknownCause::NotText),
            (_, Value::Bool(_)) => self.compare(literal).ok_or(UnknownCause::NotBoolean),
            _ => self.compare(literal).ok_or(UnknownCause::Types),
        };
        order.map(|order| comparison.holds(order))
    }

    /// The order of two values of one type. `None` if their types differ or have no order.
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

    /// The reason to give when a test of this value is unknown: `Absent` if the value is null, or else `otherwise`.
    pub(super) fn unknown(&self, otherwise: UnknownCause) -> UnknownCause {
        if matches!(self, Self::Null) { UnknownCause::Absent } else { otherwise }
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
