//! Evaluation, in SQL's three-valued logic: `None` is unknown.

use std::borrow::Cow;
use std::cmp::Ordering;

use super::{Comparison, Expr, Glyph, Operand, Test};
use crate::json::{Json, Object, Raw};
use crate::limits::MAX_ARRAY_PAIRS;
use crate::{Event, Parsed, Time};

type Truth = Option<bool>;

/// With `is_unread`, nothing is known of any field, not even that it is absent.
pub(super) fn truth(expr: &Expr, parsed: &Parsed<'_>, is_unread: bool) -> Truth {
    Context { event: parsed.event, object: parsed.fields(), is_unread }.truth(expr)
}

struct Context<'a> {
    event: &'a Event,
    object: &'a Object<'a>,
    is_unread: bool,
}

impl<'a> Context<'a> {
    fn truth(&self, expr: &'a Expr) -> Truth {
        match expr {
            Expr::And(terms) => all(terms.iter().map(|term| self.truth(term))),
            Expr::Or(terms) => any(terms.iter().map(|term| self.truth(term))),
            Expr::Not(inner) => not(self.truth(inner)),
            Expr::Any(..) | Expr::Test(Operand::Field(_), Test::Null { .. }) if self.is_unread => None,
            Expr::Any(path, inner) => any(elements(path.values(self.object)).iter().map(|element| match element {
                Value::Object(object) => Context { object, ..*self }.truth(inner),
                _ => None,
            })),
            Expr::Test(subject, test) => self.test(subject, test),
        }
    }

    fn test(&self, subject: &'a Operand, test: &'a Test) -> Truth {
        if let (Operand::Field(path), Test::Null { negated }) = (subject, test) {
            // An array is itself a value, even an empty one, so it is not taken apart here.
            let found = path.values(self.object);
            let is_null = |value: &Option<Raw<'_>>| value.is_none_or(|value| value.text() == "null");
            return Some(if found.is_empty() {
                !negated
            } else {
                found.iter().any(|value| is_null(value) != *negated)
            });
        }
        if let Test::Compare(comparison, other) = test
            && let Some((value, other)) = self.single(subject).zip(self.single(other))
        {
            return value.compare(&other).map(|order| match comparison {
                Comparison::Eq => order.is_eq(),
                Comparison::Ne => order.is_ne(),
                Comparison::Lt => order.is_lt(),
                Comparison::Le => order.is_le(),
                Comparison::Gt => order.is_gt(),
                Comparison::Ge => order.is_ge(),
            });
        }
        let others: Vec<Vec<Value<'_>>> = test.operands().into_iter().map(|other| self.values(other)).collect();
        let against = |value: &Value<'_>, index: usize, holds: fn(Ordering) -> bool| {
            any(others[index].iter().map(|other| value.compare(other).map(holds)))
        };
        let negate_if = |negated: bool, truth: Truth| truth.map(|truth| truth != negated);
        let subjects = self.values(subject);
        if others.iter().any(|values| values.len() > 1 && values.len() * subjects.len() > MAX_ARRAY_PAIRS) {
            return None;
        }
        let truths = subjects.iter().map(|value| match test {
            Test::Compare(Comparison::Eq, _) => against(value, 0, Ordering::is_eq),
            Test::Compare(Comparison::Ne, _) => not(against(value, 0, Ordering::is_eq)),
            Test::Compare(Comparison::Lt, _) => against(value, 0, Ordering::is_lt),
            Test::Compare(Comparison::Le, _) => against(value, 0, Ordering::is_le),
            Test::Compare(Comparison::Gt, _) => against(value, 0, Ordering::is_gt),
            Test::Compare(Comparison::Ge, _) => against(value, 0, Ordering::is_ge),
            Test::Between { negated, .. } => {
                negate_if(*negated, all([against(value, 0, Ordering::is_ge), against(value, 1, Ordering::is_le)]))
            }
            Test::In { negated, list } => {
                negate_if(*negated, any((0..list.len()).map(|index| against(value, index, Ordering::is_eq))))
            }
            Test::Like { negated, pattern } => match value {
                Value::Text(text) => Some(like(text, pattern) != *negated),
                _ => None,
            },
            Test::Null { negated } => Some(matches!(value, Value::Null) != *negated),
            Test::Topic(pattern) => self.event.topic().map(|topic| pattern.matches(topic)),
        });
        if test.needs_every_element() { all(truths) } else { any(truths) }
    }

    fn values(&self, operand: &'a Operand) -> Vec<Value<'a>> {
        match operand {
            Operand::Field(path) => elements(path.values(self.object)),
            _ => self.single(operand).into_iter().collect(),
        }
    }

    /// Without allocating: the value of anything but a nested field or an array.
    fn single(&self, operand: &'a Operand) -> Option<Value<'a>> {
        Some(match operand {
            Operand::Field(path) => {
                let [name] = path.names() else { return None };
                let found = self.object.get(name);
                found.is_none_or(|value| !value.text().starts_with('[')).then_some(())?;
                Value::of(found.map_or(Json::Null, Raw::open))
            }
            Operand::Topic => self.event.topic().map_or(Value::Null, |topic| Value::Text(topic.into())),
            Operand::Time => self.event.time.map_or(Value::Null, Value::Instant),
            Operand::Null => Value::Null,
            Operand::Bool(value) => Value::Bool(*value),
            Operand::Number(text) => Value::number(text),
            Operand::Text(text) => Value::Text(text.into()),
            Operand::Instant(time) => Value::Instant(*time),
        })
    }
}

/// The values, with arrays replaced by their elements. Their order does not matter to `any` and `all`.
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

pub(crate) enum Value<'a> {
    Null,
    Bool(bool),
    Integer(i128),
    Real(f64),
    Text(Cow<'a, str>),
    Instant(Time),
    Object(Object<'a>),
}

impl<'a> Value<'a> {
    /// An array is no value. Callers take it apart first.
    fn of(json: Json<'a>) -> Self {
        match json {
            Json::Null | Json::Array(_) => Self::Null,
            Json::Bool(value) => Self::Bool(value),
            Json::Number(text) => Self::number(text),
            Json::Text(text) => Self::Text(text),
            Json::Object(object) => Self::Object(object),
        }
    }

    pub(crate) fn number(text: &str) -> Self {
        text.parse().map(Self::Integer).or_else(|_| text.parse().map(Self::Real)).unwrap_or(Self::Null)
    }

    pub(crate) fn compare(&self, other: &Value<'_>) -> Option<Ordering> {
        match (self, other) {
            (Self::Bool(left), Value::Bool(right)) => Some(left.cmp(right)),
            (Self::Integer(left), Value::Integer(right)) => Some(left.cmp(right)),
            (Self::Real(left), Value::Real(right)) => left.partial_cmp(right),
            (Self::Integer(left), Value::Real(right)) => compare_exactly(*left, *right),
            (Self::Real(left), Value::Integer(right)) => compare_exactly(*right, *left).map(Ordering::reverse),
            (Self::Text(left), Value::Text(right)) => Some(left.cmp(right)),
            (Self::Instant(left), Value::Instant(right)) => Some(left.cmp(right)),
            _ => None,
        }
    }
}

/// Rounding the integer can only turn a difference into a tie, and a tie is then settled among integers.
fn compare_exactly(integer: i128, real: f64) -> Option<Ordering> {
    (integer as f64).partial_cmp(&real).map(|order| order.then_with(|| integer.cmp(&(real as i128))))
}

/// On a mismatch only the latest `%` needs to grow, so the cost is at most text times pattern.
fn like(text: &str, pattern: &[Glyph]) -> bool {
    let (mut rest, mut at) = (text.chars(), 0);
    let mut latest_run = None;
    loop {
        if pattern.get(at) == Some(&Glyph::AnyRun) {
            at += 1;
            latest_run = Some((rest.clone(), at));
            continue;
        }
        match (rest.next(), pattern.get(at), &mut latest_run) {
            (None, glyph, _) => return glyph.is_none(),
            (Some(next), Some(glyph), _) if *glyph == Glyph::AnyOne || *glyph == Glyph::Exactly(next) => at += 1,
            (Some(_), _, None) => return false,
            (Some(_), _, Some((after_run, resume_at))) => {
                after_run.next();
                (rest, at) = (after_run.clone(), *resume_at);
            }
        }
    }
}

fn not(truth: Truth) -> Truth {
    truth.map(|truth| !truth)
}

pub(super) fn any(truths: impl IntoIterator<Item = Truth>) -> Truth {
    let mut result = Some(false);
    for truth in truths {
        match truth {
            Some(true) => return truth,
            Some(false) => {}
            None => result = None,
        }
    }
    result
}

pub(super) fn all(truths: impl IntoIterator<Item = Truth>) -> Truth {
    not(any(truths.into_iter().map(not)))
}
