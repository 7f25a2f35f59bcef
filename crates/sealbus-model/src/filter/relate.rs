//! How two filters relate, whatever the event: whether one implies the other, or rules it out.
//!
//! Each answer errs on one side only. What cannot be shown is taken not to be implied, and not to be ruled out.

use std::cmp::Ordering;

use super::value::{Truth, Unknown, Value};
use super::{Comparison, Expr, Glyph, Operand, Test, literal_start};
use crate::Fields;

/// An expression, or if `true` its negation.
type Signed<'a> = (&'a Expr, bool);

/// The top of an expression, with negation pushed down.
enum Form<'a> {
    All(Vec<Signed<'a>>),
    Either(Vec<Signed<'a>>),
    Positive(&'a Operand, &'a Test),
    /// The positive form of the test is false of every element.
    Negative(&'a Operand, &'a Test),
    /// `ANY`.
    Other(Signed<'a>),
}

/// One end of a range, and whether it is included. `None` is no end.
type End<'a> = Option<(Value<'a>, bool)>;

impl<'a> Form<'a> {
    fn of((expr, negated): Signed<'a>) -> Self {
        match expr {
            Expr::And(terms) | Expr::Or(terms) => {
                let terms = terms.iter().map(|term| (term, negated)).collect();
                if matches!(expr, Expr::And(_)) == negated { Self::Either(terms) } else { Self::All(terms) }
            }
            Expr::Not(inner) => Self::of((inner, !negated)),
            Expr::Test(subject, test) if test.is_negative() == negated => Self::Positive(subject, test),
            Expr::Test(subject, test) => Self::Negative(subject, test),
            Expr::Any(..) => Self::Other((expr, negated)),
        }
    }
}

/// Whether `wide` holds for every event for which `narrow` does.
pub(super) fn implies(narrow: Signed<'_>, wide: Signed<'_>) -> bool {
    match (Form::of(narrow), Form::of(wide)) {
        (Form::Either(terms), _) => terms.into_iter().all(|term| implies(term, wide)),
        (_, Form::All(terms)) => terms.into_iter().all(|term| implies(narrow, term)),
        // Trying every way to split both would take exponential time.
        (Form::All(own), Form::Either(terms)) => {
            let is_list = |term: &Signed<'_>| matches!(Form::of(*term), Form::Either(_));
            terms.into_iter().any(|term| implies(narrow, term))
                || own.into_iter().filter(is_list).any(|term| has_same_alternatives(term, wide))
        }
        (Form::All(terms), _) => terms.into_iter().any(|term| implies(term, wide)),
        (_, Form::Either(terms)) => terms.into_iter().any(|term| implies(narrow, term)),
        (Form::Positive(one, inner), Form::Positive(other, outer)) => one == other && is_subset(inner, outer),
        (Form::Negative(one, longer), Form::Negative(other, shorter)) => {
            let is_sublist = |(longer, shorter): (Vec<_>, Vec<_>)| shorter.iter().all(|one| longer.contains(one));
            one == other && (is_same(longer, shorter) || listed(longer).zip(listed(shorter)).is_some_and(is_sublist))
        }
        (Form::Other(one), Form::Other(other)) => one == other,
        _ => false,
    }
}

/// Whether each alternative of `narrow` is, as written, one of `wide`.
fn has_same_alternatives(narrow: Signed<'_>, wide: Signed<'_>) -> bool {
    matches!((Form::of(narrow), Form::of(wide)), (Form::Either(own), Form::Either(all)) if own.iter().all(|one| all.contains(one)))
}

/// A publisher's grant, as far as it limits what a reader's filter can meet.
pub(super) struct Limit<'a> {
    pub(super) filter: Option<&'a Expr>,
    pub(super) fields: Option<&'a Fields>,
}

impl Limit<'_> {
    /// The reader's expression without the alternatives that no such event can satisfy. `None` if none is left.
    pub(super) fn prune(&self, expr: &Expr, negated: bool) -> Option<Expr> {
        if self.rules_out((expr, negated)) {
            return None;
        }
        let (terms, join): (_, fn(Vec<Expr>) -> Expr) = match expr {
            Expr::And(terms) => (terms, Expr::And),
            Expr::Or(terms) => (terms, Expr::Or),
            Expr::Not(inner) => return self.prune(inner, !negated).map(|inner| Expr::Not(inner.into())),
            Expr::Test(subject, Test::In { negated: own, list }) if *own == negated => {
                let is_possible = |one: &&Operand| {
                    let alone = Expr::Test(subject.clone(), Test::Compare(Comparison::Eq, (*one).clone()));
                    !self.rules_out((&alone, false))
                };
                let list: Vec<Operand> = list.iter().filter(is_possible).cloned().collect();
                return (!list.is_empty()).then(|| Expr::Test(subject.clone(), Test::In { negated, list }));
            }
            leaf => return Some(leaf.clone()),
        };
        let pruned = terms.iter().map(|term| self.prune(term, negated));
        let needs_all = matches!(expr, Expr::And(_)) != negated;
        let mut kept: Vec<Expr> = if needs_all { pruned.collect::<Option<_>>()? } else { pruned.flatten().collect() };
        if kept.len() > 1 { Some(join(kept)) } else { kept.pop() }
    }

    fn rules_out(&self, reader: Signed<'_>) -> bool {
        let needed = match Form::of(reader) {
            Form::Positive(Operand::Field(path), _) | Form::Other((Expr::Any(path, _), false)) => Some(path),
            _ => None,
        };
        self.fields.zip(needed).is_some_and(|(fields, path)| !fields.touches(path.names()))
            || self.filter.is_some_and(|filter| excludes((filter, false), reader))
    }
}

/// Whether no event that a publish grant's filter admits satisfies a reader's. In that grant a positive test holds for
/// every element, and there is at least one.
fn excludes(grant: Signed<'_>, reader: Signed<'_>) -> bool {
    match (Form::of(grant), Form::of(reader)) {
        (Form::Either(terms), _) => terms.into_iter().all(|term| excludes(term, reader)),
        (_, Form::Either(terms)) => terms.into_iter().all(|term| excludes(grant, term)),
        (Form::All(terms), _) => terms.into_iter().any(|term| excludes(term, reader)),
        (_, Form::All(terms)) => terms.into_iter().any(|term| excludes(grant, term)),
        (Form::Positive(one, own), Form::Positive(other, test)) => {
            one == other && (is_disjoint(own, test) || is_disjoint(test, own))
        }
        (Form::Positive(one, asserted), Form::Negative(other, denied))
        | (Form::Negative(one, denied), Form::Positive(other, asserted)) => {
            let is_never_false = |truths: Vec<Truth>| !truths.contains(&Ok(false));
            one == other && (is_subset(asserted, denied) || outcomes(asserted, denied).is_some_and(is_never_false))
        }
        _ => false,
    }
}

/// Whether every value that satisfies the positive form of `inner` satisfies that of `outer`.
fn is_subset(inner: &Test, outer: &Test) -> bool {
    if is_same(inner, outer) || matches!(outer, Test::Null { .. }) {
        return true;
    }
    if let Some(truths) = outcomes(inner, outer) {
        return truths.iter().all(|truth| *truth == Ok(true));
    }
    match (inner, outer) {
        (Test::Topic(inner), Test::Topic(outer)) => outer.includes(inner),
        (Test::Like { pattern: inner, .. }, Test::Like { pattern: outer, .. }) => {
            outer.strip_suffix(&[Glyph::AnyRun]).is_some_and(|start| inner.starts_with(start))
        }
        _ => range(inner).zip(range(outer)).is_some_and(|((low, high), (least, most))| {
            is_inside(&low, &least, Ordering::Greater) && is_inside(&high, &most, Ordering::Less)
        }),
    }
}

/// Whether no value satisfies the positive forms of both. Ask with either one first.
fn is_disjoint(one: &Test, other: &Test) -> bool {
    if let Some(truths) = outcomes(one, other) {
        return !truths.contains(&Ok(true));
    }
    match (one, other) {
        (Test::Topic(one), Test::Topic(other)) => !one.overlaps(other),
        (Test::Like { pattern: one, .. }, Test::Like { pattern: other, .. }) => {
            literal_start(one).chars().zip(literal_start(other).chars()).any(|(one, other)| one != other)
        }
        _ => match range(one).zip(range(other)) {
            Some(((_, Some((high, has_high))), (Some((low, has_low)), _))) => {
                high.compare(&low).is_some_and(|order| order.is_lt() || (order.is_eq() && !(has_high && has_low)))
            }
            _ => false,
        },
    }
}

/// Whether they have one positive form.
fn is_same(one: &Test, other: &Test) -> bool {
    match (one, other) {
        (Test::Compare(own, left), Test::Compare(comparison, right)) => {
            (own.positive(), left) == (comparison.positive(), right)
        }
        (Test::Between { .. }, Test::Between { .. }) | (Test::In { .. }, Test::In { .. }) => {
            one.operands() == other.operands()
        }
        (Test::Like { pattern: left, .. }, Test::Like { pattern: right, .. }) => left == right,
        (Test::Null { .. }, Test::Null { .. }) => true,
        _ => one == other,
    }
}

/// The operands of `=`, `<>` and `IN`.
fn listed(test: &Test) -> Option<Vec<&Operand>> {
    matches!(test, Test::Compare(Comparison::Eq | Comparison::Ne, _) | Test::In { .. }).then(|| test.operands())
}

/// What `test` gives for each value that `list` allows. `None` if those values cannot be listed.
fn outcomes(list: &Test, test: &Test) -> Option<Vec<Truth>> {
    let literals: Vec<Value<'_>> = test.operands().into_iter().map(Operand::literal).collect::<Option<_>>()?;
    // One number has endless spellings, which a test of its text would tell apart.
    let ignores_spelling = !matches!(test, Test::Like { .. } | Test::Topic(_))
        && literals.iter().all(|literal| matches!(literal, Value::Number(..) | Value::Null));
    let mut values = Vec::new();
    for one in listed(list)? {
        let literal = one.literal().filter(|literal| ignores_spelling || !matches!(literal, Value::Number(..)))?;
        if let (Operand::Text(text), Some(number)) = (one, literal.as_number()) {
            values.push(Value::Number(number, text));
        }
        values.extend((!matches!(literal, Value::Null)).then_some(literal));
    }
    let against = |value: &Value<'_>, comparison, index: usize| match literals.get(index) {
        Some(literal) => value.test(comparison, literal),
        None => Err(Unknown::Absent),
    };
    Some(
        values
            .iter()
            .map(|value| test.of_value(value, |comparison, index| against(value, comparison, index)))
            .collect(),
    )
}

/// Its low and high ends, if it is an ordering against literals.
fn range(test: &Test) -> Option<(End<'_>, End<'_>)> {
    Some(match test {
        Test::Compare(side @ (Comparison::Lt | Comparison::Le), high) => {
            (None, Some((high.literal()?, *side == Comparison::Le)))
        }
        Test::Compare(side @ (Comparison::Gt | Comparison::Ge), low) => {
            (Some((low.literal()?, *side == Comparison::Ge)), None)
        }
        Test::Between { low, high, .. } => (Some((low.literal()?, true)), Some((high.literal()?, true))),
        _ => return None,
    })
}

/// Whether `end` is at `bound`, or lies on this side of it.
fn is_inside(end: &End<'_>, bound: &End<'_>, side: Ordering) -> bool {
    let Some((bound, has_bound)) = bound else { return true };
    let Some((end, has_end)) = end else { return false };
    end.compare(bound).is_some_and(|order| order == side || (order.is_eq() && (*has_bound || !has_end)))
}
