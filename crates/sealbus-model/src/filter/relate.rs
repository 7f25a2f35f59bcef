//! How two filters relate, whatever the event: whether one implies the other, or rules it out.
//!
//! The answers are conservative. What cannot be proved is taken not to be implied, and not to be ruled out.

use std::cmp::Ordering;

use super::comparison::Comparison;
use super::expr::{Expr, LikeToken, Operand, Test, literal_start};
use super::truth::{Truth, UnknownCause};
use super::value::Value;
use crate::{Fields, TopicFilter};

/// An expression, and whether it is negated.
type MaybeNegated<'a> = (&'a Expr, bool);

/// The top node of an expression, with negation pushed down to its terms.
enum NormalForm<'a> {
    All(Vec<MaybeNegated<'a>>),
    Either(Vec<MaybeNegated<'a>>),
    /// The positive form of the test holds.
    Positive(&'a Operand, &'a Test),
    /// The positive form of the test is false of every element.
    Negative(&'a Operand, &'a Test),
    /// An `ANY`, which is not looked into.
    Other(MaybeNegated<'a>),
}

/// One end of a range, and whether it is included. `None` is unbounded.
type RangeEnd<'a> = Option<(Value<'a>, bool)>;

impl<'a> NormalForm<'a> {
    fn of((expr, negated): MaybeNegated<'a>) -> Self {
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
pub(super) fn implies(narrow: MaybeNegated<'_>, wide: MaybeNegated<'_>) -> bool {
    match (NormalForm::of(narrow), NormalForm::of(wide)) {
        (NormalForm::Either(terms), _) => terms.into_iter().all(|term| implies(term, wide)),
        (_, NormalForm::All(terms)) => terms.into_iter().all(|term| implies(narrow, term)),
        // Trying every way to split both would take exponential time.
        (NormalForm::All(own), NormalForm::Either(terms)) => {
            let is_list = |term: &MaybeNegated<'_>| matches!(NormalForm::of(*term), NormalForm::Either(_));
            terms.into_iter().any(|term| implies(narrow, term))
                || own.into_iter().filter(is_list).any(|term| has_same_alternatives(term, wide))
        }
        (NormalForm::All(terms), _) => terms.into_iter().any(|term| implies(term, wide)),
        (_, NormalForm::Either(terms)) => terms.into_iter().any(|term| implies(narrow, term)),
        (NormalForm::Positive(Operand::Topic, Test::Topic(pattern)), NormalForm::Positive(level, outer))
            if let Some(inner) = level_test(pattern, level) =>
        {
            is_subset(&inner, outer)
        }
        (NormalForm::Positive(one, inner), NormalForm::Positive(other, outer)) => {
            one == other && is_subset(inner, outer)
        }
        (NormalForm::Negative(one, longer), NormalForm::Negative(other, shorter)) => {
            let is_sublist = |(longer, shorter): (Vec<_>, Vec<_>)| shorter.iter().all(|one| longer.contains(one));
            one == other && (is_same(longer, shorter) || listed(longer).zip(listed(shorter)).is_some_and(is_sublist))
        }
        (NormalForm::Other(one), NormalForm::Other(other)) => one == other,
        _ => false,
    }
}

/// Whether each alternative of `narrow` is, as written, one of `wide`.
fn has_same_alternatives(narrow: MaybeNegated<'_>, wide: MaybeNegated<'_>) -> bool {
    matches!((NormalForm::of(narrow), NormalForm::of(wide)), (NormalForm::Either(own), NormalForm::Either(all)) if own.iter().all(|one| all.contains(one)))
}

/// The filter and the field list of a publisher's grant, which limit the events that a reader's filter can meet.
pub(super) struct PublishLimits<'a> {
    pub(super) filter: Option<&'a Expr>,
    pub(super) fields: Option<&'a Fields>,
}

impl PublishLimits<'_> {
    /// A reader's expression without the alternatives that no event within these limits can satisfy. `None` if none is
    /// left.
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

    /// Whether no event within these limits can satisfy a reader's expression.
    fn rules_out(&self, reader: MaybeNegated<'_>) -> bool {
        let needed = match NormalForm::of(reader) {
            NormalForm::Positive(Operand::Field(path), _) | NormalForm::Other((Expr::Any(path, _), false)) => {
                Some(path)
            }
            _ => None,
        };
        self.fields.zip(needed).is_some_and(|(fields, path)| !fields.touches(path.names()))
            || self.filter.is_some_and(|filter| excludes((filter, false), reader))
    }
}

/// Whether no event that a publish grant's filter admits satisfies a reader's. In that grant a positive test holds for
/// every element, and there is at least one.
fn excludes(grant: MaybeNegated<'_>, reader: MaybeNegated<'_>) -> bool {
    match (NormalForm::of(grant), NormalForm::of(reader)) {
        (NormalForm::Either(terms), _) => terms.into_iter().all(|term| excludes(term, reader)),
        (_, NormalForm::Either(terms)) => terms.into_iter().all(|term| excludes(grant, term)),
        (NormalForm::All(terms), _) => terms.into_iter().any(|term| excludes(term, reader)),
        (_, NormalForm::All(terms)) => terms.into_iter().any(|term| excludes(grant, term)),
        (NormalForm::Positive(Operand::Topic, Test::Topic(pattern)), NormalForm::Positive(level, test))
        | (NormalForm::Positive(level, test), NormalForm::Positive(Operand::Topic, Test::Topic(pattern)))
            if let Some(own) = level_test(pattern, level) =>
        {
            is_disjoint(&own, test)
        }
        (NormalForm::Positive(one, own), NormalForm::Positive(other, test)) => {
            one == other && (is_disjoint(own, test) || is_disjoint(test, own))
        }
        (NormalForm::Positive(one, asserted), NormalForm::Negative(other, denied))
        | (NormalForm::Negative(one, denied), NormalForm::Positive(other, asserted)) => {
            let is_never_false = |truths: Vec<Truth>| !truths.contains(&Ok(false));
            one == other && (is_subset(asserted, denied) || outcomes(asserted, denied).is_some_and(is_never_false))
        }
        _ => false,
    }
}

/// The test of `$topic.N` that a topic filter implies. `None` for any other subject, or a level with a wildcard.
fn level_test(pattern: &TopicFilter, subject: &Operand) -> Option<Test> {
    let Operand::TopicLevel(level) = subject else { return None };
    Some(Test::Compare(Comparison::Eq, Operand::Text(pattern.literal_level(*level)?.into())))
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
            outer.strip_suffix(&[LikeToken::AnyString]).is_some_and(|start| inner.starts_with(start))
        }
        _ => range(inner).zip(range(outer)).is_some_and(|((low, high), (least, most))| {
            is_inside(&low, &least, Ordering::Greater) && is_inside(&high, &most, Ordering::Less)
        }),
    }
}

/// Whether no value satisfies the positive forms of both. It checks one direction only, so callers try both orders.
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

/// Whether two tests have the same positive form.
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

/// The operands of `=`, `<>` and `IN`. `None` for any other test.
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
        None => Err(UnknownCause::Absent),
    };
    Some(
        values
            .iter()
            .map(|value| test.of_value(value, |comparison, index| against(value, comparison, index)))
            .collect(),
    )
}

/// The low and high ends of a test that orders against literals. `None` for any other test.
fn range(test: &Test) -> Option<(RangeEnd<'_>, RangeEnd<'_>)> {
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

/// Whether `end` is at `bound`, or lies on the given side of it.
fn is_inside(end: &RangeEnd<'_>, bound: &RangeEnd<'_>, side: Ordering) -> bool {
    let Some((bound, has_bound)) = bound else { return true };
    let Some((end, has_end)) = end else { return false };
    end.compare(bound).is_some_and(|order| order == side || (order.is_eq() && (*has_bound || !has_end)))
}
