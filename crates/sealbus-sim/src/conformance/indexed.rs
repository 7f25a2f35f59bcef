//! Random indexes, events that fit them and filters on them, with a model of what each filter passes.
//!
//! The model shares no code with the evaluator or with the index, and parses nothing. Numbers are in hundredths.

use std::cmp::Ordering::{self, Equal, Greater, Less};
use std::fmt;

use fastrand::Rng;

/// A field or the topic, with one way of indexing it.
#[derive(Debug, Clone, Copy)]
pub(super) struct Attribute {
    pub(super) name: &'static str,
    /// How `--index` declares it.
    pub(super) spec: &'static str,
    kind: Kind,
}

#[derive(Debug, Clone, Copy)]
enum Kind {
    /// From `low` to below `high`, in cells of `width`. Values are multiples of `step`.
    Number {
        low: i64,
        high: i64,
        width: i64,
        step: i64,
    },
    Whole,
    Prefix(usize),
    Suffix(usize),
}

const WHOLE_NUMBER: i64 = 100;

const fn number(name: &'static str, spec: &'static str, [low, high, width, step]: [i64; 4]) -> Attribute {
    Attribute { name, spec, kind: Kind::Number { low, high, width, step } }
}

/// Among the numbers are a last cell that is narrower, a single cell, and more levels than peers route on.
pub(super) const ATTRIBUTES: [Attribute; 13] = [
    number("kv", "kv=-5..10/2.5", [-500, 1000, 250, 1]),
    number("m.t", "m.t=0..1/0.1", [0, 100, 10, 1]),
    number("one", "one=0..1/1", [0, 100, 100, 1]),
    number("bay", "bay=int:0..8", [0, 800, 100, WHOLE_NUMBER]),
    number("bed", "bed=int:-7..30/4", [-700, 3000, 400, WHOLE_NUMBER]),
    number("far", "far=int:0..100", [0, 10_000, 100, WHOLE_NUMBER]),
    Attribute { name: "site", spec: "site", kind: Kind::Whole },
    Attribute { name: "code", spec: "code", kind: Kind::Whole },
    Attribute { name: "code", spec: "code=prefix:3", kind: Kind::Prefix(3) },
    Attribute { name: "code", spec: "code=suffix:2", kind: Kind::Suffix(2) },
    Attribute { name: "host", spec: "host=suffix:5", kind: Kind::Suffix(5) },
    Attribute { name: "$topic", spec: "$topic=prefix:6", kind: Kind::Prefix(6) },
    Attribute { name: "$topic", spec: "$topic", kind: Kind::Whole },
];

/// Strings that begin and end with one another, some with a character of two bytes where an affix is cut.
const TEXTS: [&str; 10] = ["", "a", "ab", "aba", "abé", "éab", "b/ab", "abab/ab", "abab/aé", "7"];

/// The value of a field.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Value {
    Null,
    Number(i64),
    Text(&'static str),
}

/// A filter. It displays as SQL.
#[derive(Debug, Clone)]
pub(super) enum Test {
    And(Box<[Test; 2]>),
    Or(Box<[Test; 2]>),
    Not(Box<Test>),
    Compare(&'static str, Operator, i64),
    Between(&'static str, i64, i64),
    In(&'static str, Vec<Value>),
    StartsWith(&'static str, &'static str),
    EndsWith(&'static str, &'static str),
    IsNull(&'static str),
}

/// A comparison's symbol, and the orderings for which it holds.
type Operator = (&'static str, &'static [Ordering]);

const BELOW: Operator = ("<", &[Less]);
const FROM: Operator = (">=", &[Greater, Equal]);
const UP_TO: Operator = ("<=", &[Less, Equal]);
const ABOVE: Operator = (">", &[Greater]);
const EQUAL: Operator = ("=", &[Equal]);
const UNEQUAL: Operator = ("<>", &[Less, Greater]);

pub(super) fn pick<T: Copy>(rng: &mut Rng, from: &[T]) -> T {
    from[rng.usize(..from.len())]
}

impl Attribute {
    /// A value that fits. A number is at an edge of a cell, or next to one.
    pub(super) fn value(&self, rng: &mut Rng) -> Value {
        match self.kind {
            Kind::Number { low, high, step, .. } => {
                Value::Number((self.edge(rng) + step * rng.i64(-1..=1)).clamp(low, high - step))
            }
            _ => Value::Text(pick(rng, &TEXTS[usize::from(self.name == "$topic")..])),
        }
    }

    /// One of a few edges, the two ends among them, so that tests and values often meet.
    fn edge(&self, rng: &mut Rng) -> i64 {
        let Kind::Number { low, high, width, .. } = self.kind else { unreachable!("only a number has edges") };
        let cells = (high - low + width - 1) / width;
        high.min(low + width * (cells * rng.i64(0..=7) / 7))
    }

    /// A test that the index can express exactly.
    fn exact_test(&self, rng: &mut Rng) -> Test {
        let name = self.name;
        match (self.kind, rng.u8(..6)) {
            (Kind::Number { width: WHOLE_NUMBER, step: WHOLE_NUMBER, .. }, 0) => match rng.bool() {
                true => Test::In(name, vec![self.value(rng), self.value(rng)]),
                false => Test::Compare(name, pick(rng, &[EQUAL, UNEQUAL]), self.edge(rng)),
            },
            (Kind::Number { step: WHOLE_NUMBER, .. }, 1) => {
                let (one, other) = (self.edge(rng), self.edge(rng));
                Test::Between(name, one.min(other), one.max(other) - WHOLE_NUMBER)
            }
            (Kind::Number { step: WHOLE_NUMBER, .. }, 2) => {
                Test::Compare(name, pick(rng, &[UP_TO, ABOVE]), self.edge(rng) - pick(rng, &[WHOLE_NUMBER, 50]))
            }
            (Kind::Number { .. }, _) => Test::Compare(name, pick(rng, &[BELOW, FROM]), self.edge(rng)),
            (Kind::Whole, count) => Test::In(name, (0..=count % 2).map(|_| self.value(rng)).collect()),
            (Kind::Prefix(bytes) | Kind::Suffix(bytes), 0) => {
                Test::In(name, vec![Value::Text(text(rng, 0, bytes - 1))])
            }
            (Kind::Prefix(bytes), _) => Test::StartsWith(name, text(rng, 1, bytes)),
            (Kind::Suffix(bytes), _) => Test::EndsWith(name, text(rng, 1, bytes)),
        }
    }

    /// A test of the right type, which may cut through cells or be unknown to the index.
    fn any_test(&self, rng: &mut Rng) -> Test {
        match (self.value(rng), rng.u8(..8)) {
            (_, 0) => Test::IsNull(self.name),
            (_, 1..4) => self.exact_test(rng),
            (Value::Number(at), _) => {
                let operator = pick(rng, &[BELOW, FROM, UP_TO, ABOVE, EQUAL, UNEQUAL]);
                Test::Compare(self.name, operator, at + pick(rng, &[0, 0, 0, 30, -20_000, 20_000]))
            }
            (_, 4) => Test::StartsWith(self.name, pick(rng, &TEXTS)),
            (_, 5) => Test::EndsWith(self.name, pick(rng, &TEXTS)),
            (value, _) => Test::In(self.name, vec![value]),
        }
    }
}

fn text(rng: &mut Rng, least_bytes: usize, most_bytes: usize) -> &'static str {
    pick(rng, &Vec::from_iter(TEXTS.into_iter().filter(|text| (least_bytes..=most_bytes).contains(&text.len()))))
}

impl Test {
    /// A filter of this many tests that a grant can have: the index expresses it exactly.
    pub(super) fn for_grant(rng: &mut Rng, index: &[Attribute], tests: usize) -> Self {
        let is_number = |one: &Attribute| matches!(one.kind, Kind::Number { .. });
        let numbers: Vec<Attribute> = index.iter().copied().filter(is_number).collect();
        match rng.u8(..6) {
            0 if !numbers.is_empty() => Self::Not(Self::for_grant(rng, &numbers, tests).into()),
            _ if tests == 1 => pick(rng, index).exact_test(rng),
            _ => Self::join([1, tests - 1].map(|tests| Self::for_grant(rng, index, tests)), rng),
        }
    }

    /// Any filter of this many tests on these attributes.
    pub(super) fn for_subscriber(rng: &mut Rng, attributes: &[Attribute], tests: usize) -> Self {
        match rng.u8(..6) {
            0 => Self::Not(Self::for_subscriber(rng, attributes, tests).into()),
            _ if tests == 1 => pick(rng, attributes).any_test(rng),
            _ => Self::join([1, tests - 1].map(|tests| Self::for_subscriber(rng, attributes, tests)), rng),
        }
    }

    fn join(both: [Self; 2], rng: &mut Rng) -> Self {
        if rng.bool() { Self::And(both.into()) } else { Self::Or(both.into()) }
    }

    /// The filter's value for an event with these fields. `None` is unknown.
    pub(super) fn truth(&self, fields: &[(&str, Value)]) -> Option<bool> {
        let value = |name: &str| fields.iter().find(|(own, _)| *own == name).map_or(Value::Null, |(_, value)| *value);
        let number = |name| if let Value::Number(number) = value(name) { Some(number) } else { None };
        let text = |name| if let Value::Text(text) = value(name) { Some(text) } else { None };
        match self {
            Self::And(both) | Self::Or(both) => {
                let (truths, decisive) = (both.each_ref().map(|one| one.truth(fields)), matches!(self, Self::Or(_)));
                if truths.contains(&Some(decisive)) { Some(decisive) } else { truths[0].and(truths[1]) }
            }
            Self::Not(inner) => inner.truth(fields).map(|truth| !truth),
            Self::Compare(name, (_, orders), other) => Some(orders.contains(&number(name)?.cmp(other))),
            Self::Between(name, low, high) => Some((*low..=*high).contains(&number(name)?)),
            Self::In(name, list) => (value(name) != Value::Null).then(|| list.contains(&value(name))),
            Self::StartsWith(name, start) => Some(text(name)?.starts_with(start)),
            Self::EndsWith(name, end) => Some(text(name)?.ends_with(end)),
            Self::IsNull(name) => Some(value(name) == Value::Null),
        }
    }
}

impl Value {
    /// The value as JSON, in one of the spellings that mean the same.
    pub(super) fn spell(self, rng: &mut Rng) -> String {
        match (self, rng.u8(..6)) {
            (Self::Null, _) => "null".into(),
            (Self::Number(_), 0) => format!("\"{self}\""),
            (Self::Number(hundredths), 1) => format!("{hundredths}e-2"),
            (Self::Number(_), _) => self.to_string(),
            (Self::Text("7"), 0..3) => "7".into(),
            (Self::Text(text), 0) => format!("\"{}\"", text.replace('é', "\\u00e9")),
            (Self::Text(text), _) => format!("\"{text}\""),
        }
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => f.write_str("NULL"),
            Self::Number(hundredths) => write!(f, "{}", *hundredths as f64 / 100.0),
            Self::Text(text) => write!(f, "'{text}'"),
        }
    }
}

impl fmt::Display for Test {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::And(both) => write!(f, "({} AND {})", both[0], both[1]),
            Self::Or(both) => write!(f, "({} OR {})", both[0], both[1]),
            Self::Not(inner) => write!(f, "NOT ({inner})"),
            Self::Compare(name, (symbol, _), other) => write!(f, "{name} {symbol} {}", Value::Number(*other)),
            Self::Between(name, low, high) => {
                write!(f, "{name} BETWEEN {} AND {}", Value::Number(*low), Value::Number(*high))
            }
            Self::In(name, list) if list.len() == 1 => write!(f, "{name} = {}", list[0]),
            Self::In(name, list) => {
                write!(f, "{name} IN ({})", Vec::from_iter(list.iter().map(Value::to_string)).join(", "))
            }
            Self::StartsWith(name, start) => write!(f, "{name} LIKE '{start}%'"),
            Self::EndsWith(name, end) => write!(f, "{name} LIKE '%{end}'"),
            Self::IsNull(name) => write!(f, "{name} IS NULL"),
        }
    }
}

/// Fields that no index here has.
pub(super) const UNINDEXED: [Attribute; 2] =
    [number("p", "", [0, 400, 100, WHOLE_NUMBER]), Attribute { name: "q", spec: "", kind: Kind::Whole }];
