//! Evaluating a filter on an event. Negations are pushed down to the tests, since how a test treats an array depends on
//! whether it is negated.

use super::comparison::Comparison;
use super::expr::{Expr, LikeToken, Operand, Test};
use super::truth::{Truth, UnknownCause, all, any, not};
use super::value::{Value, elements};
use crate::json::{Json, Object, Raw};
use crate::limits::MAX_ARRAY_PAIRS;
use crate::{Event, ParsedEvent};

/// The use that a filter is evaluated for, which decides how it treats opaque events and arrays.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// A subscriber's own filter. An opaque event has no fields.
    Selecting,
    /// A grant to subscribe. Nothing is known of an opaque event's fields, not even that one is absent. Otherwise JSON
    /// with one flaw, which its reader may well forgive, would pass a test for absence.
    Reading,
    /// A grant to publish. As for reading, but a positive test must hold for every element of an array.
    Publishing,
    /// A grant to publish, for what was stored under [`FilterRules::V1`](crate::FilterRules::V1).
    PublishedUnderV1,
}

/// An evaluator of expressions on one event.
#[derive(Clone, Copy)]
pub(crate) struct Evaluator<'a> {
    event: &'a Event,
    /// The object at which paths start: the event's fields, or an element inside `ANY`.
    object: &'a Object<'a>,
    purpose: Purpose,
}

impl<'a> Evaluator<'a> {
    pub(crate) fn new(parsed: &'a ParsedEvent<'_>, purpose: Purpose) -> Self {
        Self { event: parsed.event, object: parsed.fields(), purpose }
    }

    /// The same evaluator, with paths that start at `object`.
    pub(crate) fn within(self, object: &'a Object<'a>) -> Self {
        Self { object, ..self }
    }

    /// The truth of the expression, or with `negated` of its negation.
    pub(crate) fn truth(&self, expr: &'a Expr, negated: bool) -> Truth {
        match expr {
            Expr::And(terms) | Expr::Or(terms) => {
                let truths = terms.iter().map(|term| self.truth(term, negated));
                if matches!(expr, Expr::And(_)) == negated { any(truths) } else { all(truths) }
            }
            Expr::Not(inner) => self.truth(inner, !negated),
            Expr::Any(..) | Expr::Test(Operand::Field(_), Test::Null { .. })
                if self.purpose != Purpose::Selecting && !self.event.has_fields() =>
            {
                Err(UnknownCause::Absent)
            }
            Expr::Any(path, inner) => {
                let elements = elements(path.values(self.object));
                let truths = elements.iter().map(|element| match element {
                    Value::Object(object) => self.within(object).truth(inner, negated),
                    other => Err(other.unknown(UnknownCause::Types)),
                });
                if negated { all(truths) } else { any(truths) }
            }
            Expr::Test(subject, test) if let Some(truth) = self.as_under_v1(subject, test) => {
                truth.map(|truth| truth != negated)
            }
            Expr::Test(subject, test) if negated != test.is_negative() => not(self.positive(subject, test, false)),
            Expr::Test(subject, test) => self.positive(subject, test, self.purpose == Purpose::Publishing),
        }
    }

    /// Whether the test's positive form holds for some element, or with `for_all` for every one.
    fn positive(&self, subject: &'a Operand, test: &'a Test, for_all: bool) -> Truth {
        if let Test::Compare(comparison, other) = test
            && let Some((left, right)) = self.single(subject).zip(self.single(other))
        {
            return self.compare((subject, &left), comparison.positive(), (other, &right));
        }
        let truths = self.each(subject, test, for_all)?;
        if for_all { all(truths) } else { any(truths) }
    }

    /// The truth of the test's positive form for each element of its subject.
    fn each(&self, subject: &'a Operand, test: &'a Test, for_all: bool) -> Result<Vec<Truth>, UnknownCause> {
        let others: Vec<_> = test.operands().into_iter().map(|other| (other, self.values(other, for_all))).collect();
        let subjects = self.values(subject, for_all);
        if others.iter().any(|(_, values)| values.len() > 1 && values.len() * subjects.len() > MAX_ARRAY_PAIRS) {
            return Err(UnknownCause::TooManyPairs);
        }
        let against = |value: &Value<'_>, comparison: Comparison, index: usize| {
            let (operand, values) = &others[index];
            let truths = values.iter().map(|other| self.compare((subject, value), comparison, (operand, other)));
            if for_all { all(truths) } else { any(truths) }
        };
        let truths = subjects.iter().map(|value| match (test, value) {
            (Test::Like { .. }, Value::Number(..)) if self.purpose == Purpose::PublishedUnderV1 => {
                Err(UnknownCause::NotText)
            }
            _ => test.of_value(value, |comparison, index| against(value, comparison, index)),
        });
        Ok(truths.collect())
    }

    fn compare(&self, left: (&Operand, &Value<'_>), comparison: Comparison, right: (&Operand, &Value<'_>)) -> Truth {
        let literal_decides = self.purpose != Purpose::PublishedUnderV1;
        if literal_decides && right.0.is_literal() {
            left.1.test(comparison, right.1)
        } else if literal_decides && left.0.is_literal() {
            right.1.test(comparison.mirrored(), left.1)
        } else {
            let cause = || left.1.unknown(right.1.unknown(UnknownCause::Types));
            left.1.compare(right.1).map(|order| comparison.holds(order)).ok_or_else(cause)
        }
    }

    /// Evaluates the tests that treat arrays differently under the rules of version 1, where any one element satisfies
    /// them. `None` for any other test or purpose.
    fn as_under_v1(&self, subject: &'a Operand, test: &'a Test) -> Option<Truth> {
        match (subject, test) {
            _ if self.purpose != Purpose::PublishedUnderV1 => None,
            (Operand::Field(path), Test::Null { negated }) => {
                let found = path.values(self.object);
                let holds = |value: &Option<Raw<'_>>| value.is_none_or(|value| value.text() == "null") != *negated;
                Some(Ok(if found.is_empty() { !negated } else { found.iter().any(holds) }))
            }
            (_, Test::Like { negated: true, .. } | Test::Between { negated: true, .. }) => {
                Some(self.each(subject, test, false).and_then(|truths| any(truths.into_iter().map(not))))
            }
            _ => None,
        }
    }

    /// Every value of an operand, with arrays replaced by their elements. With `for_all`, an empty array counts as one
    /// null, so that it cannot satisfy a test by having no element.
    fn values(&self, operand: &'a Operand, for_all: bool) -> Vec<Value<'a>> {
        match operand {
            Operand::Field(path) if for_all => {
                path.leaves(self.object).into_iter().map(|leaf| Value::of(leaf.map_or(Json::Null, Raw::open))).collect()
            }
            Operand::Field(path) => elements(path.values(self.object)),
            _ => self.single(operand).into_iter().collect(),
        }
    }

    /// The operand's one value, found without allocating. `None` for a nested field or an array, which may have
    /// several.
    fn single(&self, operand: &'a Operand) -> Option<Value<'a>> {
        match operand {
            Operand::Field(path) => {
                let [name] = path.names() else { return None };
                let found = self.object.get(name);
                found.is_none_or(|value| !value.text().starts_with('[')).then_some(())?;
                Some(Value::of(found.map_or(Json::Null, Raw::open)))
            }
            Operand::Topic => Some(self.event.topic().map_or(Value::Null, |topic| Value::Text(topic.into()))),
            Operand::TopicLevel(level) => {
                Some(self.event.topic_level(*level).map_or(Value::Null, |text| Value::Text(text.into())))
            }
            Operand::Time => Some(self.event.time.map_or(Value::Null, Value::Instant)),
            Operand::TimeText(time) if self.purpose == Purpose::PublishedUnderV1 => {
                Some(Value::Text(time.text.as_str().into()))
            }
            literal => literal.literal(),
        }
    }
}

impl Test {
    /// The truth of the test's positive form for one value. `against` compares that value with the operand at an index.
    pub(super) fn of_value(&self, value: &Value<'_>, against: impl Fn(Comparison, usize) -> Truth) -> Truth {
        let text = || value.as_text().ok_or(value.unknown(UnknownCause::NotText));
        match self {
            Self::Compare(comparison, _) => against(comparison.positive(), 0),
            Self::Between { .. } => all([against(Comparison::Ge, 0), against(Comparison::Le, 1)]),
            Self::In { list, .. } => any((0..list.len()).map(|index| against(Comparison::Eq, index))),
            Self::Like { pattern, .. } => text().map(|text| like(text, pattern)),
            Self::Null { .. } => Ok(!matches!(value, Value::Null)),
            Self::Topic(pattern) => text().map(|topic| pattern.matches(topic)),
            Self::TopicTemplate(_) => Err(UnknownCause::Absent),
        }
    }
}

/// Whether `text` matches a `LIKE` pattern. On a mismatch only the latest `%` needs to grow, so the cost is at most
/// text times pattern.
fn like(text: &str, pattern: &[LikeToken]) -> bool {
    let (mut rest, mut at) = (text.chars(), 0);
    let mut latest_wildcard = None;
    loop {
        if pattern.get(at) == Some(&LikeToken::AnyString) {
            at += 1;
            latest_wildcard = Some((rest.clone(), at));
            continue;
        }
        match (rest.next(), pattern.get(at), &mut latest_wildcard) {
            (None, token, _) => return token.is_none(),
            (Some(next), Some(token), _) if *token == LikeToken::AnyChar || *token == LikeToken::Literal(next) => {
                at += 1
            }
            (Some(_), _, None) => return false,
            (Some(_), _, Some((after_wildcard, resume_at))) => {
                after_wildcard.next();
                (rest, at) = (after_wildcard.clone(), *resume_at);
            }
        }
    }
}
