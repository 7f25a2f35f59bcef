//! The syntax tree of a filter.

use std::cmp::Ordering;
use std::collections::BTreeSet;

use super::time::TimeLiteral;
use super::value::Value;
use crate::{Fields, Path, TopicFilter};

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Expr {
    And(Vec<Expr>),
    Or(Vec<Expr>),
    Not(Box<Expr>),
    Test(Operand, Test),
    /// Some object at the path satisfies the expression, whose paths start at that object.
    Any(Path, Box<Expr>),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Test {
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
pub(super) enum Comparison {
    Eq,
    Ne,
    Lt,
    Le,
    Gt,
    Ge,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Glyph {
    Exactly(char),
    AnyOne,
    AnyRun,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Operand {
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
    /// A date or a time that a field is ordered against.
    TimeText(Box<TimeLiteral>),
}

impl Operand {
    pub(super) fn is_literal(&self) -> bool {
        !matches!(self, Self::Field(_) | Self::Topic | Self::Time)
    }

    pub(super) fn literal(&self) -> Option<Value<'_>> {
        Some(match self {
            Self::Field(_) | Self::Topic | Self::Time => return None,
            Self::Null => Value::Null,
            Self::Bool(value) => Value::Bool(*value),
            Self::Number(text) => Value::number(text),
            Self::Text(text) => Value::Text(text.into()),
            Self::Instant(time) => Value::Instant(*time),
            Self::TimeText(time) => Value::Time(time),
        })
    }

    pub(super) fn path(&self) -> Option<&Path> {
        if let Self::Field(path) = self { Some(path) } else { None }
    }
}

impl Comparison {
    pub(super) fn holds(self, order: Ordering) -> bool {
        match self {
            Self::Eq => order.is_eq(),
            Self::Ne => order.is_ne(),
            Self::Lt => order.is_lt(),
            Self::Le => order.is_le(),
            Self::Gt => order.is_gt(),
            Self::Ge => order.is_ge(),
        }
    }

    pub(super) fn is_equality(self) -> bool {
        matches!(self, Self::Eq | Self::Ne)
    }

    /// `<>` is the negation of `=`.
    pub(super) fn positive(self) -> Self {
        if self == Self::Ne { Self::Eq } else { self }
    }

    /// With its operands exchanged.
    pub(super) fn mirrored(self) -> Self {
        match self {
            Self::Eq | Self::Ne => self,
            Self::Lt => Self::Gt,
            Self::Le => Self::Ge,
            Self::Gt => Self::Lt,
            Self::Ge => Self::Le,
        }
    }
}

impl Test {
    pub(super) fn operands(&self) -> Vec<&Operand> {
        match self {
            Self::Compare(_, other) => vec![other],
            Self::Between { low, high, .. } => vec![low, high],
            Self::In { list, .. } => list.iter().collect(),
            Self::Like { .. } | Self::Null { .. } | Self::Topic(_) => Vec::new(),
        }
    }

    /// Whether it is the negation of a positive test. On a path through an array it then must hold for every element.
    pub(super) fn is_negative(&self) -> bool {
        match self {
            Self::Compare(comparison, _) => *comparison == Comparison::Ne,
            Self::Between { negated, .. } | Self::In { negated, .. } | Self::Like { negated, .. } => *negated,
            Self::Null { negated } => !negated,
            Self::Topic(_) => false,
        }
    }
}

/// What a pattern says before its first wildcard.
pub(super) fn literal_start(pattern: &[Glyph]) -> String {
    pattern.iter().map_while(|glyph| if let Glyph::Exactly(letter) = glyph { Some(*letter) } else { None }).collect()
}

/// A topic filter in terms that an index knows: something that it implies, and whether that is all it says.
pub(super) fn lowered(pattern: &TopicFilter) -> (Expr, bool) {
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
    pub(super) fn has_negation(&self) -> bool {
        match self {
            Self::And(terms) | Self::Or(terms) => terms.iter().any(Self::has_negation),
            Self::Not(_) => true,
            Self::Any(_, inner) => inner.has_negation(),
            Self::Test(_, test) => test.is_negative(),
        }
    }

    pub(super) fn collect_constants(&self, constants: &mut BTreeSet<(String, String)>) {
        match self {
            Self::And(terms) | Self::Or(terms) => terms.iter().for_each(|term| term.collect_constants(constants)),
            Self::Not(inner) | Self::Any(_, inner) => inner.collect_constants(constants),
            Self::Test(subject, test @ (Test::Like { .. } | Test::Topic(_))) => {
                constants.insert((subject.to_string(), test.to_string()));
            }
            Self::Test(subject, test) => {
                let literals = [subject].into_iter().chain(test.operands()).filter(|one| one.is_literal());
                constants.extend(literals.map(|literal| (subject.to_string(), literal.to_string())));
            }
        }
    }

    pub(super) fn collect_reads(&self, base: &[String], read: &mut Fields) {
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
