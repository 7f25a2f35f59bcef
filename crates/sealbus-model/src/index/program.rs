//! Compiling a filter to the compact form that the index stores and runs.

use std::borrow::Cow;

use super::attributes::{AttributeId, AttributeTable, AttributeValues, TOPIC};
use crate::filter::comparison::Comparison;
use crate::filter::eval::{Evaluator, Purpose};
use crate::filter::expr::{Expr, LikeToken, Operand, Test, literal_start, lower_topic_filter};
use crate::filter::truth::{Truth, UnknownCause, all, any};
use crate::filter::value::{Number, Value};
use crate::{Filter, ParsedEvent, Path};

/// The most bytes of a prefix that the tree looks at.
pub(super) const MAX_PREFIX_BYTES: usize = 64;

/// A compiled filter, with negation pushed down to its checks. It tells only whether the filter is true, not whether it
/// is false or unknown.
pub(super) enum Program {
    All(Box<[Program]>),
    Any(Box<[Program]>),
    /// Some value of the attribute passes, or with `is_negated` every value fails.
    Check {
        attribute: AttributeId,
        is_negated: bool,
        check: Check,
    },
    /// An expression that has no compact form, which is left to the evaluator.
    Other(Box<Expr>),
}

/// A test of one value against constants.
pub(super) enum Check {
    Equals(Constant),
    OneOf(Box<[Constant]>),
    /// `<`, `<=`, `>` or `>=`.
    Inequality(Comparison, Constant),
    Between(Box<[Constant; 2]>),
    StartsWith(Box<str>),
}

/// A literal, parsed ahead of time.
pub(super) enum Constant {
    Bool(bool),
    Integer(i64),
    Real(f64),
    Text(Box<str>),
}

impl Program {
    /// Compiles a filter, and acquires the attributes that it reads. `None` matches every event.
    pub(super) fn compile(filter: Option<&Filter>, attributes: &mut AttributeTable) -> Self {
        filter.map_or(Self::All([].into()), |filter| compile(&filter.expr, false, attributes))
    }

    /// Whether the filter is true of the event, whose attributes have `values`.
    pub(super) fn holds(&self, values: &AttributeValues<'_>, event: &ParsedEvent<'_>) -> bool {
        match self {
            Self::All(parts) => parts.iter().all(|part| part.holds(values, event)),
            Self::Any(parts) => parts.iter().any(|part| part.holds(values, event)),
            Self::Check { attribute, is_negated, check } => {
                any(values.at(*attribute).iter().map(|value| check.truth(value))) == Ok(!is_negated)
            }
            Self::Other(expr) => Evaluator::new(event, Purpose::Selecting).truth(expr, false) == Ok(true),
        }
    }

    /// Releases the attributes that `compile` acquired.
    pub(super) fn release(&self, attributes: &mut AttributeTable) {
        match self {
            Self::All(parts) | Self::Any(parts) => parts.iter().for_each(|part| part.release(attributes)),
            Self::Check { attribute, .. } => attributes.release(*attribute),
            Self::Other(_) => {}
        }
    }
}

impl Check {
    fn truth(&self, value: &Value<'_>) -> Truth {
        let test = |comparison, constant: &Constant| value.test(comparison, &constant.value());
        match self {
            Self::Equals(constant) => test(Comparison::Eq, constant),
            Self::OneOf(list) => any(list.iter().map(|constant| test(Comparison::Eq, constant))),
            Self::Inequality(side, bound) => test(*side, bound),
            Self::Between(ends) => all([test(Comparison::Ge, &ends[0]), test(Comparison::Le, &ends[1])]),
            Self::StartsWith(prefix) => {
                value.as_text().map(|text| text.starts_with(&**prefix)).ok_or(UnknownCause::NotText)
            }
        }
    }
}

impl Constant {
    fn of(operand: &Operand) -> Option<Self> {
        match operand.literal()? {
            Value::Bool(value) => Some(Self::Bool(value)),
            Value::Text(text) => Some(Self::Text(text.into())),
            Value::Number(Number::Integer(integer), _) => integer.try_into().ok().map(Self::Integer),
            Value::Number(Number::Real(real), _) => Some(Self::Real(real)),
            _ => None,
        }
    }

    /// The constant as a literal value. A number's text is left empty, since no test reads that of a literal.
    pub(super) fn value(&self) -> Value<'_> {
        match self {
            Self::Bool(value) => Value::Bool(*value),
            Self::Integer(integer) => Value::Number(Number::Integer((*integer).into()), ""),
            Self::Real(real) => Value::Number(Number::Real(*real), ""),
            Self::Text(text) => Value::Text(Cow::Borrowed(text)),
        }
    }
}

fn compile(expr: &Expr, is_negated: bool, attributes: &mut AttributeTable) -> Program {
    match expr {
        Expr::And(terms) | Expr::Or(terms) => {
            let parts = terms.iter().map(|term| compile(term, is_negated, attributes)).collect();
            if matches!(expr, Expr::And(_)) == is_negated { Program::Any(parts) } else { Program::All(parts) }
        }
        Expr::Not(inner) => compile(inner, !is_negated, attributes),
        Expr::Test(subject @ (Operand::Field(_) | Operand::Topic), test) if let Some(check) = exact_check(test) => {
            check_program(&[], subject, check, is_negated != test.is_negative(), attributes)
        }
        _ if is_negated => Program::Other(Expr::Not(expr.clone().into()).into()),
        _ => Program::All([implied(expr, &[], attributes), Program::Other(expr.clone().into())].into()),
    }
}

/// The check that is equivalent to the positive form of `test`, if there is one.
fn exact_check(test: &Test) -> Option<Check> {
    match test {
        Test::Compare(Comparison::Eq | Comparison::Ne, other) => Some(Check::Equals(Constant::of(other)?)),
        Test::Compare(side, bound) => Some(Check::Inequality(*side, Constant::of(bound)?)),
        Test::In { list, .. } => Some(Check::OneOf(list.iter().map(Constant::of).collect::<Option<_>>()?)),
        Test::Between { low, high, .. } => Some(Check::Between([Constant::of(low)?, Constant::of(high)?].into())),
        Test::Like { pattern, .. } => {
            let prefix = literal_start(pattern);
            (pattern[prefix.chars().count()..] == [LikeToken::AnyString]).then(|| Check::StartsWith(prefix.into()))
        }
        Test::Null { .. } | Test::Topic(_) | Test::TopicTemplate(_) => None,
    }
}

/// A program that holds whenever `expr` does, and that the tree can use. Its paths start at `base`.
fn implied(expr: &Expr, base: &[String], attributes: &mut AttributeTable) -> Program {
    match expr {
        Expr::And(terms) => Program::All(terms.iter().map(|term| implied(term, base, attributes)).collect()),
        Expr::Or(terms) => Program::Any(terms.iter().map(|term| implied(term, base, attributes)).collect()),
        Expr::Test(_, Test::Topic(pattern)) => implied(&lower_topic_filter(pattern).0, base, attributes),
        Expr::Any(path, inner) => implied(inner, &[base, &path.0].concat(), attributes),
        Expr::Test(subject @ (Operand::Field(_) | Operand::Topic), test) if !test.is_negative() => {
            match (exact_check(test), test) {
                (Some(check), _) => check_program(base, subject, check, false, attributes),
                (_, Test::Like { pattern, .. }) => {
                    check_program(base, subject, Check::StartsWith(literal_start(pattern).into()), false, attributes)
                }
                _ => Program::All([].into()),
            }
        }
        _ => Program::All([].into()),
    }
}

fn check_program(
    base: &[String],
    subject: &Operand,
    check: Check,
    is_negated: bool,
    attributes: &mut AttributeTable,
) -> Program {
    let attribute = match subject {
        Operand::Field(path) => attributes.acquire(Path([base, &path.0].concat())),
        _ => TOPIC,
    };
    if let Check::StartsWith(prefix) = &check
        && !prefix.is_empty()
    {
        attributes.note_prefix(attribute, prefix.len().min(MAX_PREFIX_BYTES));
    }
    Program::Check { attribute, is_negated, check }
}
