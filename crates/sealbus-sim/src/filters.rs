//! Random events and filters, with a model of what each filter passes. It shares no code with the evaluator: every
//! value is listed here with what it means, so nothing is parsed.

use std::cmp::Ordering;
use std::fmt;

use fastrand::Rng;

/// A JSON value, with what it means when compared with each kind of literal.
#[derive(Debug, Clone, Copy)]
struct Scalar {
    json: &'static str,
    /// Twice its value as a number, or `None` if it is not one.
    number: Option<i32>,
    /// The span that it covers as a time, or `None` if it is not one. The first pair is its first and last day of March
    /// 2024, in its own time zone. The second is its first and last possible hour in UTC, counted from the start of
    /// that month.
    time: Option<([i32; 2], [i32; 2])>,
}

const fn plain(json: &'static str, number: Option<i32>) -> Scalar {
    Scalar { json, number, time: None }
}

const fn timed(json: &'static str, days: [i32; 2], hours: [i32; 2]) -> Scalar {
    Scalar { json, number: None, time: Some((days, hours)) }
}

const NULL: Scalar = plain("null", None);
const SCALARS: [Scalar; 17] = [
    NULL,
    plain("true", None),
    plain("7", Some(14)),
    plain("7.0", Some(14)),
    plain("2.5", Some(5)),
    plain("\"7\"", Some(14)),
    plain("\"25e-1\"", Some(5)),
    plain("\"70\"", Some(140)),
    plain("\"007\"", None),
    plain("\"a\"", None),
    plain("\"ab\"", None),
    plain("\"3/2/2024\"", None),
    timed("\"2024-03-02T01:00:00+02:00\"", [2, 2], [23, 23]),
    timed("\"2024-03-01T20:00:00-05:00\"", [1, 1], [25, 25]),
    timed("\"2024-03-04 12:00:00\"", [4, 4], [70, 96]),
    timed("\"2024-03-02\"", [2, 2], [10, 59]),
    timed("\"2024-03\"", [1, 31], [-14, 755]),
];

/// A constant in a filter.
#[derive(Debug, Clone, Copy)]
enum Literal {
    /// Twice the number's value.
    Number(i32),
    Text(&'static str),
    /// A day of March 2024.
    Day(i32),
    /// An hour in UTC, counted from the start of March 2024.
    Hour(i32),
}

/// A JSON value inside a random event.
#[derive(Debug, Clone)]
enum JsonValue {
    Scalar(Scalar),
    Array(Vec<JsonValue>),
    Object(Vec<(&'static str, JsonValue)>),
}

/// A nested event with arrays, mixed types and times. It displays as JSON.
#[derive(Debug, Clone)]
pub struct Record {
    id: usize,
    fields: JsonValue,
    /// The field `k`, which a mesh can index: a number from 0 to 7, and whether it is written as text. `None` if the
    /// event lacks it.
    k: Option<(u8, bool)>,
}

/// A test of one field's value.
#[derive(Debug, Clone)]
enum Predicate {
    /// An operator, the orderings for which it holds, and its right side.
    Compare(&'static str, &'static [Ordering], Literal),
    Between(Literal, Literal),
    In(Vec<Literal>),
    StartsWith(&'static str),
    IsThere,
}

/// A random filter, which the model can evaluate. It displays as SQL.
#[derive(Debug, Clone)]
pub struct Condition(Expression);

/// A node in the syntax tree of a random filter.
#[derive(Debug, Clone)]
enum Expression {
    And(Box<[Expression; 2]>),
    Or(Box<[Expression; 2]>),
    Not(Box<Expression>),
    /// A condition on some element of the array `c`.
    Any(Box<Expression>),
    /// A path, its test, and whether the test is written in its negative form, such as `NOT IN`.
    Predicate(&'static str, Predicate, bool),
}

fn pick<T: Copy>(rng: &mut Rng, from: &[T]) -> T {
    from[rng.usize(..from.len())]
}

impl Record {
    pub fn random(rng: &mut Rng, id: usize) -> Self {
        Self {
            id,
            fields: JsonValue::object(rng, &["x", "y", "c"]),
            k: (rng.u8(..8) > 0).then(|| (rng.u8(..8), rng.bool())),
        }
    }

    pub fn k(&self) -> Option<u8> {
        self.k.map(|(k, _)| k)
    }
}

impl JsonValue {
    fn object(rng: &mut Rng, names: &[&'static str]) -> Self {
        let mut member = |name: &&'static str| (rng.u8(..8) > 0).then(|| (*name, Self::random(rng, name)));
        Self::Object(names.iter().filter_map(&mut member).collect())
    }

    fn random(rng: &mut Rng, name: &str) -> Self {
        match (rng.u8(..20), name) {
            (0..7, _) => Self::Array((0..pick(rng, &[0, 1, 2, 2, 2])).map(|_| Self::random(rng, name)).collect()),
            (7..19, "c") => Self::object(rng, &["x", "y", "d"]),
            (7..19, "d") => Self::object(rng, &["x"]),
            _ => Self::Scalar(pick(rng, &SCALARS)),
        }
    }

    /// Returns every value at the path, passing through arrays. With `counts_empty`, an empty array gives a null.
    fn at(&self, path: &[&str], counts_empty: bool) -> Vec<&Self> {
        const ABSENT: &JsonValue = &JsonValue::Scalar(NULL);
        match (self, path) {
            (Self::Array(elements), _) if elements.is_empty() && counts_empty => vec![ABSENT],
            (Self::Array(elements), _) => elements.iter().flat_map(|one| one.at(path, counts_empty)).collect(),
            (_, []) => vec![self],
            (Self::Object(members), [name, rest @ ..]) => {
                members.iter().find(|(own, _)| own == name).map_or(ABSENT, |(_, one)| one).at(rest, counts_empty)
            }
            (Self::Scalar(_), _) => vec![ABSENT],
        }
    }
}

impl Condition {
    pub fn random(rng: &mut Rng, depth: u8) -> Self {
        Self(Expression::random(rng, depth, &["x", "x", "y", "c.x", "c.x", "c.d.x"]))
    }

    /// The filter's value when a subscriber or a subscribe grant uses it. `None` is unknown.
    pub fn truth(&self, record: &Record) -> Option<bool> {
        let holds = |negated| self.0.holds(&record.fields, negated, false);
        (holds(false) || holds(true)).then(|| holds(false))
    }

    /// Whether a publish grant with this filter allows the event.
    pub fn admits(&self, record: &Record) -> bool {
        self.0.holds(&record.fields, false, true)
    }
}

impl Expression {
    fn random(rng: &mut Rng, depth: u8, paths: &[&'static str]) -> Self {
        let two = |rng: &mut Rng| Box::new([(); 2].map(|()| Self::random(rng, depth - 1, paths)));
        match if depth == 0 { 9 } else { rng.u8(..10) } {
            0 | 1 => Self::And(two(rng)),
            2 | 3 => Self::Or(two(rng)),
            4 | 5 => Self::Not(Self::random(rng, depth - 1, paths).into()),
            6 if paths.contains(&"c.x") => Self::Any(Self::random(rng, depth - 1, &["x", "y", "d.x"]).into()),
            _ => {
                let test = Predicate::random(rng);
                let has_negative_form = !matches!(test, Predicate::Compare(symbol, ..) if symbol != "=");
                Self::Predicate(pick(rng, paths), test, has_negative_form && rng.u8(..5) < 2)
            }
        }
    }

    /// Whether the expression is true of `object`. With `negated`, whether it is false.
    fn holds(&self, object: &JsonValue, negated: bool, is_publishing: bool) -> bool {
        let holds = |expression: &Self| expression.holds(object, negated, is_publishing);
        match self {
            Self::And(both) | Self::Or(both) if matches!(self, Self::And(_)) != negated => both.iter().all(holds),
            Self::And(both) | Self::Or(both) => both.iter().any(holds),
            Self::Not(inner) => inner.holds(object, !negated, is_publishing),
            Self::Any(inner) => {
                let holds =
                    |one: &JsonValue| matches!(one, JsonValue::Object(_)) && inner.holds(one, negated, is_publishing);
                let mut elements = object.at(&["c"], false).into_iter();
                if negated { elements.all(holds) } else { elements.any(holds) }
            }
            Self::Predicate(path, test, is_negative) => {
                let (path, is_denied) = (path.split('.').collect::<Vec<_>>(), negated != *is_negative);
                let mut elements = object.at(&path, is_publishing && !is_denied).into_iter();
                let gives =
                    |one: &JsonValue| matches!(one, JsonValue::Scalar(value) if test.of(value) == Some(!is_denied));
                if is_denied || is_publishing { elements.all(gives) } else { elements.any(gives) }
            }
        }
    }
}

impl Predicate {
    fn random(rng: &mut Rng) -> Self {
        use Ordering::{Equal, Greater, Less};
        let listed = |rng: &mut Rng| match rng.bool() {
            true => Literal::Number(pick(rng, &[5, 14, 15])),
            false => Literal::Text(pick(rng, &["7", "7.0", "a", "ab", "007"])),
        };
        let (scale, at) = (rng.u8(..4), |rng: &mut Rng, scale| match scale {
            0 => Literal::Day(rng.i32(1..5)),
            1 => Literal::Hour(pick(rng, &[0, 23, 24, 25, 60, 80, 97])),
            2 => Literal::Number(pick(rng, &[2, 5, 14, 15])),
            _ => Literal::Text(pick(rng, &["7", "a", "b"])),
        });
        let orders: [(_, &[Ordering]); 4] =
            [("<", &[Less]), ("<=", &[Less, Equal]), (">", &[Greater]), (">=", &[Greater, Equal])];
        match (rng.u8(..8), pick(rng, &orders)) {
            (0 | 1, _) => Self::Compare("=", &[Equal], listed(rng)),
            (2 | 3, (symbol, orders)) => Self::Compare(symbol, orders, at(rng, scale)),
            (4, _) => Self::Between(at(rng, scale), at(rng, scale)),
            (5, _) => Self::In(vec![listed(rng), listed(rng)]),
            (6, _) => Self::StartsWith(pick(rng, &["7", "a", "2", "7."])),
            _ => Self::IsThere,
        }
    }

    /// The value of the test's positive form. `None` is unknown.
    fn of(&self, value: &Scalar) -> Option<bool> {
        use Ordering::{Equal, Greater, Less};
        // Three-valued AND and OR: any value equal to `decisive` settles the result.
        let combine = |truths: Vec<Option<bool>>, decisive| match truths.contains(&Some(decisive)) {
            true => Some(decisive),
            false => (!truths.contains(&None)).then_some(!decisive),
        };
        match self {
            Self::Compare(_, orders, literal) => value.compare(orders, literal),
            Self::Between(low, high) => {
                combine(vec![value.compare(&[Greater, Equal], low), value.compare(&[Less, Equal], high)], false)
            }
            Self::In(list) => combine(list.iter().map(|one| value.compare(&[Equal], one)).collect(), true),
            Self::StartsWith(start) => value.text().map(|text| text.starts_with(start)),
            Self::IsThere => Some(value.json != "null"),
        }
    }
}

impl Scalar {
    fn text(&self) -> Option<&str> {
        (!matches!(self.json, "null" | "true")).then(|| self.json.trim_matches('"'))
    }

    fn compare(&self, orders: &[Ordering], literal: &Literal) -> Option<bool> {
        let within = |[first, last]: [i32; 2], at: &i32| {
            let answers: Vec<bool> = (first..=last).map(|one| orders.contains(&one.cmp(at))).collect();
            answers.iter().all(|answer| *answer == answers[0]).then_some(answers[0])
        };
        match literal {
            Literal::Number(halves) => Some(orders.contains(&self.number?.cmp(halves))),
            Literal::Text(_) if orders != [Ordering::Equal] && !self.json.starts_with('"') => None,
            Literal::Text(text) => Some(orders.contains(&self.text()?.cmp(text))),
            Literal::Day(day) => within(self.time?.0, day),
            Literal::Hour(hour) => within(self.time?.1, hour),
        }
    }
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let k = self.k.map(|(k, is_text)| if is_text { format!(",\"k\":\"{k}\"") } else { format!(",\"k\":{k}") });
        let rest = self.fields.to_string();
        write!(f, "{{\"id\":{}{}{}{}", self.id, k.unwrap_or_default(), if rest == "{}" { "" } else { "," }, &rest[1..])
    }
}

impl fmt::Display for JsonValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Scalar(value) => f.write_str(value.json),
            Self::Array(elements) => write!(f, "[{}]", Vec::from_iter(elements.iter().map(Self::to_string)).join(",")),
            Self::Object(members) => {
                write!(
                    f,
                    "{{{}}}",
                    Vec::from_iter(members.iter().map(|(name, one)| format!("{name:?}:{one}"))).join(",")
                )
            }
        }
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for Expression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (path, test, is_negative) = match self {
            Self::And(both) => return write!(f, "({} AND {})", both[0], both[1]),
            Self::Or(both) => return write!(f, "({} OR {})", both[0], both[1]),
            Self::Not(inner) => return write!(f, "NOT {inner}"),
            Self::Any(inner) => return write!(f, "ANY(c, {inner})"),
            Self::Predicate(path, test, is_negative) => (path, test, *is_negative),
        };
        let not = if is_negative { "NOT " } else { "" };
        match test {
            Predicate::Compare(symbol, _, literal) => {
                write!(f, "{path} {} {literal}", if is_negative { "<>" } else { symbol })
            }
            Predicate::Between(low, high) => write!(f, "{path} {not}BETWEEN {low} AND {high}"),
            Predicate::In(list) => write!(f, "{path} {not}IN ({}, {})", list[0], list[1]),
            Predicate::StartsWith(start) => write!(f, "{path} {not}LIKE '{start}%'"),
            Predicate::IsThere => write!(f, "{path} IS {}NULL", if is_negative { "" } else { "NOT " }),
        }
    }
}

impl fmt::Display for Literal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(halves) => write!(f, "{}", f64::from(*halves) / 2.0),
            Self::Text(text) => write!(f, "'{text}'"),
            Self::Day(day) => write!(f, "'2024-03-{day:02}'"),
            Self::Hour(hour) => write!(f, "'2024-03-{:02}T{:02}:00:00Z'", hour / 24 + 1, hour % 24),
        }
    }
}
