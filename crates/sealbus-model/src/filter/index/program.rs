//! A filter in a compact form, with negation pushed down to its tests. It says only whether the filter is true.

use std::borrow::Cow;
use std::cmp::Ordering;

use super::attributes::{Attribute, Attributes, TOPIC, Values};
use crate::filter::eval::{self, Value, all, any};
use crate::filter::{Comparison, Expr, Glyph, Operand, Test, lowered};
use crate::{Filter, Parsed, Path};

/// Bytes of a prefix that the tree looks at.
pub(super) const MAX_PREFIX_BYTES: usize = 64;

pub(super) enum Program {
    All(Box<[Program]>),
    Any(Box<[Program]>),
    /// Some value of the attribute passes, or with `is_negated` every value fails.
    Check {
        attribute: Attribute,
        is_negated: bool,
        check: Check,
    },
    /// What has no compact form is left to the evaluator.
    Other(Box<Expr>),
}

pub(super) enum Check {
    Equals(Constant),
    OneOf(Box<[Constant]>),
    /// The value stands in this order to the constant, or if `true` is equal to it.
    Beyond(Ordering, bool, Constant),
    Between(Box<[Constant; 2]>),
    StartsWith(Box<str>),
}

pub(super) enum Constant {
    Bool(bool),
    Integer(i64),
    Real(f64),
    Text(Box<str>),
}

impl Program {
    pub(super) fn compile(filter: Option<&Filter>, attributes: &mut Attributes) -> Self {
        filter.map_or(Self::All([].into()), |filter| compile(&filter.0, false, attributes))
    }

    pub(super) fn holds(&self, values: &Values<'_>, event: &Parsed<'_>) -> bool {
        match self {
            Self::All(parts) => parts.iter().all(|part| part.holds(values, event)),
            Self::Any(parts) => parts.iter().any(|part| part.holds(values, event)),
            Self::Check { attribute, is_negated, check } => {
                any(values.at(*attribute).iter().map(|value| check.truth(value))) == Some(!is_negated)
            }
            Self::Other(expr) => eval::truth(expr, event, false) == Some(true),
        }
    }

    pub(super) fn release(&self, attributes: &mut Attributes) {
        match self {
            Self::All(parts) | Self::Any(parts) => parts.iter().for_each(|part| part.release(attributes)),
            Self::Check { attribute, .. } => attributes.release(*attribute),
            Self::Other(_) => {}
        }
    }
}

impl Check {
    fn truth(&self, value: &Value<'_>) -> Option<bool> {
        let order = |constant: &Constant| value.compare(&constant.value());
        match self {
            Self::Equals(constant) => order(constant).map(Ordering::is_eq),
            Self::OneOf(list) => any(list.iter().map(|constant| order(constant).map(Ordering::is_eq))),
            Self::Beyond(side, or_equal, bound) => {
                order(bound).map(|order| order == *side || (*or_equal && order.is_eq()))
            }
            Self::Between(ends) => all([order(&ends[0]).map(Ordering::is_ge), order(&ends[1]).map(Ordering::is_le)]),
            Self::StartsWith(prefix) => {
                if let Value::Text(text) = value {
                    Some(text.starts_with(&**prefix))
                } else {
                    None
                }
            }
        }
    }
}

impl Constant {
    fn of(operand: &Operand) -> Option<Self> {
        match operand {
            Operand::Bool(value) => Some(Self::Bool(*value)),
            Operand::Text(text) => Some(Self::Text(text.as_str().into())),
            Operand::Number(text) => match Value::number(text) {
                Value::Integer(integer) => integer.try_into().ok().map(Self::Integer),
                Value::Real(real) => Some(Self::Real(real)),
                _ => None,
            },
            _ => None,
        }
    }

    pub(super) fn value(&self) -> Value<'_> {
        match self {
            Self::Bool(value) => Value::Bool(*value),
            Self::Integer(integer) => Value::Integer((*integer).into()),
            Self::Real(real) => Value::Real(*real),
            Self::Text(text) => Value::Text(Cow::Borrowed(text)),
        }
    }
}

fn compile(expr: &Expr, is_negated: bool, attributes: &mut Attributes) -> Program {
    match expr {
        Expr::And(terms) | Expr::Or(terms) => {
            let parts = terms.iter().map(|term| compile(term, is_negated, attributes)).collect();
            if matches!(expr, Expr::And(_)) == is_negated { Program::Any(parts) } else { Program::All(parts) }
        }
        Expr::Not(inner) => compile(inner, !is_negated, attributes),
        Expr::Test(subject @ (Operand::Field(_) | Operand::Topic), test)
            if let Some((check, is_denied)) = exactly(test) =>
        {
            checking(&[], subject, check, is_negated != is_denied, attributes)
        }
        _ if is_negated => Program::Other(Expr::Not(expr.clone().into()).into()),
        _ => Program::All([implied(expr, &[], attributes), Program::Other(expr.clone().into())].into()),
    }
}

/// The check that is the same as `test`, or if `true` its negation.
fn exactly(test: &Test) -> Option<(Check, bool)> {
    let beyond = |side, or_equal, bound| Some((Check::Beyond(side, or_equal, Constant::of(bound)?), false));
    match test {
        Test::Compare(Comparison::Eq, other) => Some((Check::Equals(Constant::of(other)?), false)),
        Test::Compare(Comparison::Ne, other) => Some((Check::Equals(Constant::of(other)?), true)),
        Test::Compare(Comparison::Lt, bound) => beyond(Ordering::Less, false, bound),
        Test::Compare(Comparison::Le, bound) => beyond(Ordering::Less, true, bound),
        Test::Compare(Comparison::Gt, bound) => beyond(Ordering::Greater, false, bound),
        Test::Compare(Comparison::Ge, bound) => beyond(Ordering::Greater, true, bound),
        Test::In { negated, list } => {
            Some((Check::OneOf(list.iter().map(Constant::of).collect::<Option<_>>()?), *negated))
        }
        Test::Between { negated: false, low, high } => {
            Some((Check::Between([Constant::of(low)?, Constant::of(high)?].into()), false))
        }
        Test::Like { negated: false, pattern } => {
            let prefix = literal_start(pattern);
            (pattern[prefix.chars().count()..] == [Glyph::AnyRun]).then(|| (Check::StartsWith(prefix.into()), false))
        }
        _ => None,
    }
}

/// Something that holds whenever `expr` does, and that the tree can use. Its paths start at `base`.
fn implied(expr: &Expr, base: &[String], attributes: &mut Attributes) -> Program {
    match expr {
        Expr::And(terms) => Program::All(terms.iter().map(|term| implied(term, base, attributes)).collect()),
        Expr::Or(terms) => Program::Any(terms.iter().map(|term| implied(term, base, attributes)).collect()),
        Expr::Test(_, Test::Topic(pattern)) => implied(&lowered(pattern).0, base, attributes),
        Expr::Any(path, inner) => implied(inner, &[base, &path.0].concat(), attributes),
        Expr::Test(subject @ (Operand::Field(_) | Operand::Topic), test) => match (exactly(test), test) {
            (Some((check, false)), _) => checking(base, subject, check, false, attributes),
            (_, Test::Like { negated: false, pattern }) => {
                checking(base, subject, Check::StartsWith(literal_start(pattern).into()), false, attributes)
            }
            _ => Program::All([].into()),
        },
        _ => Program::All([].into()),
    }
}

fn checking(
    base: &[String],
    subject: &Operand,
    check: Check,
    is_negated: bool,
    attributes: &mut Attributes,
) -> Program {
    let attribute = match subject {
        Operand::Field(path) => attributes.claim(Path([base, &path.0].concat())),
        _ => TOPIC,
    };
    if let Check::StartsWith(prefix) = &check
        && !prefix.is_empty()
    {
        attributes.note_prefix(attribute, prefix.len().min(MAX_PREFIX_BYTES));
    }
    Program::Check { attribute, is_negated, check }
}

fn literal_start(pattern: &[Glyph]) -> String {
    pattern.iter().map_while(|glyph| if let Glyph::Exactly(letter) = glyph { Some(*letter) } else { None }).collect()
}
