//! Partitions: the fields by which a stream's keys follow its data, and how grants split along them.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;

use crate::filter::comparison::Comparison;
use crate::filter::expr::{Expr, Operand, Test};
use crate::filter::split::{fixes, split};
use crate::json::Json;
use crate::{Exposure, Fields, Filter, FilterError, MAX_LEVELS, ParsedEvent, Prefix, Pseudonymiser, Scope, View};

/// The most prefixes of one member. Grants that list more are split at fewer levels, and the view tests the rest.
pub const MAX_PREFIXES: usize = 256;
/// The most bytes in one value of a partition.
const MAX_VALUE_BYTES: usize = 1024;

/// The one to three fields, or levels of the topic, by which a stream is partitioned.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Partitioning(Vec<Operand>);

/// An event's value for each field of its stream's partitioning.
pub type PartitionValues<'a> = Vec<Cow<'a, str>>;

/// Some grants as a partitioned stream serves them: the events of `view` that lie under one of `prefixes`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SplitView {
    pub view: View,
    /// In order, and with none below another.
    pub prefixes: Vec<Prefix>,
}

/// The error for an event that has no partition. It names the field, and not the value.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("its {field} {flaw}, and the stream is partitioned by that; give each event one text or integer there")]
pub struct UnusableValue {
    field: String,
    flaw: &'static str,
}

impl Partitioning {
    pub fn depth(&self) -> usize {
        self.0.len()
    }

    /// The fields, as a filter writes them.
    pub fn names(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(Operand::to_string)
    }

    /// The partition of an event.
    pub fn values<'a>(&self, event: &ParsedEvent<'a>) -> Result<PartitionValues<'a>, UnusableValue> {
        let value = |field| value_of(field, event).map_err(|flaw| UnusableValue { field: field.to_string(), flaw });
        self.0.iter().map(value).collect()
    }

    /// Whether an event, as a reader sees it, may lie under one of these prefixes. A value that it lacks may be any.
    pub fn may_lie_under(&self, prefixes: &BTreeSet<Prefix>, event: &ParsedEvent<'_>) -> bool {
        let values = Vec::from_iter(self.0.iter().map(|field| value_of(field, event).ok()));
        let known = Prefix(values.iter().map_while(|value| value.as_deref().map(str::to_owned)).collect());
        let agrees = |prefix: &Prefix| {
            prefix.0.iter().zip(&values).all(|(own, value)| value.as_ref().is_none_or(|value| value == own))
        };
        let mut below = prefixes.range(&known..).take_while(|prefix| known.contains(prefix));
        known.lineage().any(|prefix| prefixes.contains(&prefix)) || below.any(agrees)
    }

    /// Splits grants into prefixes and a view. If the prefixes would need different views, the view is the whole of them.
    pub fn split(&self, granted: &View) -> SplitView {
        let at_depth = |depth: usize| {
            let mut groups = BTreeMap::<Prefix, Vec<Scope>>::new();
            for scope in granted.scopes() {
                let parts = scope.filter.as_ref().map(|filter| split(&filter.expr, &self.0[..depth], MAX_PREFIXES));
                for (prefix, rest) in parts.unwrap_or_else(|| vec![(Prefix::default(), None)]) {
                    groups.entry(prefix).or_default().push(Scope { filter: rest.map(Filter::of), ..scope.clone() });
                }
            }
            Some(groups).filter(|groups| groups.len() <= MAX_PREFIXES)
        };
        let groups = (0..=self.depth()).rev().find_map(at_depth).unwrap_or_default();
        let mut prefixes: Vec<Prefix> = groups.keys().cloned().collect();
        prefixes.dedup_by(|next, kept| kept.contains(next));
        let mut views = groups.into_values().map(View::new);
        let shared = views.next().filter(|first| views.all(|other| other == *first));
        SplitView { view: shared.unwrap_or_else(|| granted.clone()), prefixes }
    }

    /// The prefixes that a filter names. `None` if it tests anything else.
    pub fn exact_prefixes(&self, filter: &Filter) -> Option<BTreeSet<Prefix>> {
        let parts = split(&filter.expr, &self.0, usize::from(u16::MAX)).into_iter();
        parts.map(|(prefix, rest)| (rest.is_none() && !prefix.is_empty()).then_some(prefix)).collect()
    }

    /// The filter for the events under a prefix. `None` for the empty one.
    pub fn filter_of(&self, prefix: &Prefix) -> Option<Filter> {
        let is = |(field, value): (&Operand, &String)| {
            Expr::Test(field.clone(), Test::Compare(Comparison::Eq, Operand::Text(value.clone())))
        };
        let mut tests: Vec<Expr> = self.0.iter().zip(&prefix.0).map(is).collect();
        (if tests.len() > 1 { Some(Expr::And(tests)) } else { tests.pop() }).map(Filter::of)
    }

    /// The view of all that is under these prefixes.
    pub fn view_of<'a>(&self, prefixes: impl IntoIterator<Item = &'a Prefix>) -> View {
        View::new(prefixes.into_iter().map(|prefix| Scope { filter: self.filter_of(prefix), ..Scope::default() }))
    }

    /// The first field that a scope neither shows, fixes nor pseudonymises. Tags would tell its reader which events
    /// agree in that.
    pub fn hidden_by(&self, scope: &Scope) -> Option<String> {
        let is_fixed = |field: &Operand| scope.filter.as_ref().is_some_and(|filter| fixes(&filter.expr, field));
        let is_hidden = |field: &&Operand| exposure(scope, field) < Some(Exposure::Pseudonym) && !is_fixed(field);
        self.0.iter().find(is_hidden).map(Operand::to_string)
    }

    /// Whether a reader of the view sees each field from this level on as it was published.
    pub fn is_plain_from(&self, level: usize, view: &View) -> bool {
        let is_plain = |field| view.scopes().iter().all(|scope| exposure(scope, field) == Some(Exposure::Whole));
        self.0.iter().skip(level).all(is_plain)
    }

    /// A prefix as the readers of a view see it. A value is its pseudonym where they see that, and empty where they see
    /// nothing. `None` if the view has nothing under it.
    pub fn seen_in(&self, prefix: &Prefix, view: &View, keys: &dyn Pseudonymiser) -> Option<Prefix> {
        let reached = Some(view.reachable_by(&self.view_of([prefix]))).filter(|part| !part.scopes().is_empty())?;
        let seen = |(field, value): (&Operand, &String)| {
            let hides = |scope: &&Scope| exposure(scope, field) == Some(Exposure::Pseudonym);
            match reached.scopes().iter().find(hides).and_then(|scope| scope.pseudonyms.as_ref()) {
                Some(list) => keys.pseudonym(list.grant, value.as_bytes()),
                None if reached.scopes().iter().all(|scope| exposure(scope, field).is_none()) => Some(String::new()),
                None => Some(value.clone()),
            }
        };
        self.0.iter().zip(&prefix.0).map(seen).collect::<Option<_>>().map(Prefix)
    }
}

impl FromStr for Partitioning {
    type Err = FilterError;

    /// Reads `customer,device.id` or `$topic.2`. Names are quoted as in a list of fields.
    fn from_str(text: &str) -> Result<Self, FilterError> {
        let (mut is_quoted, mut fields) = (false, Vec::new());
        let is_separator = |letter: char| {
            is_quoted ^= letter == '"';
            letter == ',' && !is_quoted
        };
        for name in text.split(is_separator).map(str::trim) {
            let field = match name.starts_with('$') {
                true => Operand::topic_level(name),
                false => name.parse::<Fields>()?.paths.pop_first().map(Operand::Field),
            };
            let field =
                field.ok_or(FilterError::new(1, "a stream is partitioned by fields, or by $topic.N with N from 1"))?;
            if fields.contains(&field) || fields.len() == MAX_LEVELS {
                return Err(FilterError::new(1, "a stream is partitioned by one to three different fields"));
            }
            fields.push(field);
        }
        Ok(Self(fields))
    }
}

impl fmt::Display for Partitioning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.names().collect::<Vec<_>>().join(","))
    }
}

serde_as_text!(Partitioning);

/// An event's value for one field, or what is wrong with it.
fn value_of<'a>(field: &Operand, event: &ParsedEvent<'a>) -> Result<Cow<'a, str>, &'static str> {
    let found = match field {
        Operand::Field(path) => {
            let (first, rest) = path.names().split_first().ok_or("is missing")?;
            let open = |raw: Option<crate::json::Raw<'a>>| raw.map_or(Json::Null, crate::json::Raw::open);
            rest.iter().fold(open(event.fields().get(first)), |outer, name| match outer {
                Json::Object(object) => open(object.get(name)),
                array @ Json::Array(_) => array,
                _ => Json::Null,
            })
        }
        Operand::TopicLevel(level) => {
            event.event.topic_level(*level).map_or(Json::Null, |text| Json::Text(text.into()))
        }
        _ => Json::Null,
    };
    match found {
        Json::Null => Err("is missing"),
        Json::Text(text) if text.is_empty() => Err("is empty"),
        Json::Text(text) if text.len() <= MAX_VALUE_BYTES => Ok(text),
        Json::Number(digits) if digits.contains(['.', 'e', 'E']) => Err("is a number but no integer"),
        Json::Number(digits) if digits.len() <= MAX_VALUE_BYTES => Ok(digits.into()),
        Json::Text(_) | Json::Number(_) => Err("is longer than 1,024 bytes"),
        Json::Array(_) => Err("is an array, or is inside one"),
        Json::Object(_) => Err("is an object"),
        Json::Bool(_) => Err("is true or false"),
    }
}

/// How much a scope shows of a partition field.
fn exposure(scope: &Scope, field: &Operand) -> Option<Exposure> {
    match field.path() {
        Some(path) => scope.exposure_of(&Fields { paths: [path.clone()].into(), ..Fields::default() }),
        None => scope.fields.as_ref().map_or(scope.pseudonyms.is_none(), Fields::has_topic).then_some(Exposure::Whole),
    }
    // A value has no parts, so a list that names one shows nothing of it.
    .filter(|exposure| *exposure != Exposure::Part)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Event;

    fn scope(filter: &str) -> Scope {
        Scope { filter: Some(Filter::parse_template(filter).unwrap()), ..Scope::default() }
    }

    fn split_text(by: &str, filters: &[&str]) -> (String, String) {
        let SplitView { view, prefixes } =
            by.parse::<Partitioning>().unwrap().split(&View::new(filters.iter().map(|filter| scope(filter))));
        (prefixes.iter().map(|prefix| prefix.0.join("/")).collect::<Vec<_>>().join(" "), view.to_string())
    }

    #[test]
    fn grants_split_into_prefixes_and_what_is_left() {
        let cases: [(&str, &[&str], &str, &str); 11] = [
            ("c,d", &["c = 'a'"], "a", "everything"),
            ("c,d", &["x > 1 AND d = 7 AND c IN ('a', 'b')"], "a/7 b/7", "all fields where x > 1"),
            ("c,d", &["d = 'x'"], "", "all fields where d = 'x'"),
            ("c,d", &["c = 'a' AND d = 'x' OR c = 'b'"], "a/x b", "everything"),
            ("c,d", &["c = 'a' OR x = 1"], "", "all fields where c = 'a' OR x = 1"),
            ("c,d", &["c <> 'a'"], "", "all fields where c <> 'a'"),
            ("c,d", &["c = 'a'", "c = 'a' AND d = 'x'"], "a", "everything"),
            (
                "c",
                &["c = 'a'", "c = 'b' AND x = 1"],
                "a b",
                "all fields where c = 'a'; and all fields where c = 'b' AND x = 1",
            ),
            ("$topic.2", &["TOPIC('dev/7/#')"], "7", "all fields where TOPIC('dev/+/#')"),
            ("$topic.2", &["$topic.2 = 'x'"], "x", "everything"),
            ("$topic.1", &["$topic = '$SYS/a'"], "$SYS", "all fields where TOPIC('$SYS/a')"),
        ];
        for (by, filters, prefixes, view) in cases {
            assert_eq!(split_text(by, filters), (prefixes.into(), view.into()), "{filters:?}");
        }
    }

    #[test]
    fn too_many_prefixes_are_split_at_fewer_levels() {
        let list = (0..200).map(|n| n.to_string()).collect::<Vec<_>>().join(", ");
        let (prefixes, view) = split_text("c,d", &[&format!("c IN ('a', 'b') AND d IN ({list})")]);
        assert_eq!((prefixes.as_str(), view), ("a b", format!("all fields where d IN ({list})")));
    }

    #[test]
    fn an_event_needs_one_text_or_integer_in_each_field() {
        let by: Partitioning = "a.b,$topic.2".parse().unwrap();
        let values = |json: &'static str| {
            let event = Event::json(json).unwrap().with_topic("x/y").unwrap();
            by.values(&ParsedEvent::new(&event)).map(|values| values.join("/")).map_err(|error| error.flaw)
        };
        assert_eq!(values(r#"{"a":{"b":-7}}"#), Ok("-7/y".into()));
        assert_eq!(values(r#"{"a":{"b":"\u0041"}}"#), Ok("A/y".into()));
        assert_eq!(values(r#"{"a":{"b":7.0}}"#), Err("is a number but no integer"));
        assert_eq!(values(r#"{"a":[{"b":1}]}"#), Err("is an array, or is inside one"));
        assert_eq!(values(r#"{"a":{"b":""}}"#), Err("is empty"));
        assert_eq!(values(r#"{"a":1}"#), Err("is missing"));
    }

    #[test]
    fn a_grant_must_show_fix_or_pseudonymise_each_field() {
        let hidden = |by: &str, filter| {
            let scope = Scope { fields: Some("x".parse().unwrap()), ..scope(filter) };
            by.parse::<Partitioning>().unwrap().hidden_by(&scope)
        };
        assert_eq!(hidden("c,x", "c = $member"), None);
        assert_eq!(hidden("$topic.2", "TOPIC('a/$member/#')"), None);
        assert_eq!(hidden("c", "c IN ('a', 'b')").as_deref(), Some("c"));
        assert_eq!(hidden("c,d", "c = 'a'").as_deref(), Some("d"));
    }
}
