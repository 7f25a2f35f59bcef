//! The built-in filters, which drop events that repeat an earlier reading. An event that a filter cannot judge passes.

use std::collections::BTreeMap;
use std::sync::Arc;

use sealbus_model::json::{self, Json, Raw};
use sealbus_model::{Event, Fields, ParsedEvent, Path};

use crate::module::{Failure, Filter, Module, Parameters, RunningFilter};
use crate::{Digest, digest};

/// The most series that one view remembers. Events of any further series all pass.
const MAX_SERIES: usize = 4096;

/// A filter that passes an event when its reading differs from the last one passed in its series. Each topic, and each
/// value of `per` within it, is a series.
#[derive(Clone)]
struct ChangeFilter {
    rule: ChangeRule,
    per: Option<Path>,
    last_passed: BTreeMap<Digest, Reading>,
}

/// The test of whether a reading has changed.
#[derive(Clone)]
enum ChangeRule {
    Deadband { field: Path, by: f64 },
    OnChange { field: Option<Path> },
}

/// The part of an event that is compared: a number for `deadband`, or a hash for `on-change`.
#[derive(Clone, PartialEq)]
enum Reading {
    Number(f64),
    Hash(Digest),
}

pub(super) fn deadband(parameters: &Parameters) -> Result<Module, String> {
    let by = parameters.get("by").and_then(|by| by.parse::<f64>().ok()).filter(|by| by.is_finite() && *by > 0.0);
    let (field, by) = (path(parameters, "field")?.zip(by))
        .ok_or("it needs a field and a positive step, as in deadband:field=temp:by=0.5")?;
    change_filter(ChangeRule::Deadband { field, by }, parameters)
}

pub(super) fn on_change(parameters: &Parameters) -> Result<Module, String> {
    change_filter(ChangeRule::OnChange { field: path(parameters, "field")? }, parameters)
}

fn change_filter(rule: ChangeRule, parameters: &Parameters) -> Result<Module, String> {
    Ok(Module::Filter(Arc::new(ChangeFilter { rule, per: path(parameters, "per")?, last_passed: BTreeMap::new() })))
}

fn path(parameters: &Parameters, name: &str) -> Result<Option<Path>, String> {
    let read = |text: &str| {
        let first = text.parse::<Fields>().ok().and_then(|fields| fields.paths().next().cloned());
        first.ok_or_else(|| format!("`{name}` is the path of one field, such as temp or a.\"Temp [C]\""))
    };
    parameters.get(name).map(read).transpose()
}

impl Filter for ChangeFilter {
    fn start(&self) -> Box<dyn RunningFilter> {
        Box::new(self.clone())
    }
}

impl RunningFilter for ChangeFilter {
    fn passes(&mut self, event: &Event) -> Result<bool, Failure> {
        let parsed = ParsedEvent::new(event);
        let Some(series) = self.series(event, &parsed) else { return Ok(true) };
        let Some(reading) = self.reading(event, &parsed) else {
            // The subscriber's last event lacks the value, so the next event that has it must pass.
            self.last_passed.remove(&series);
            return Ok(true);
        };
        let last = self.last_passed.get(&series);
        let has_changed = match (&self.rule, last, &reading) {
            (ChangeRule::Deadband { by, .. }, Some(Reading::Number(last)), Reading::Number(now)) => {
                // 0.3 - 0.2 is a little less than 0.1 in binary.
                (now - last).abs() + 2.0 * f64::EPSILON * now.abs().max(last.abs()) >= *by
            }
            _ => last != Some(&reading),
        };
        if has_changed && (last.is_some() || self.last_passed.len() < MAX_SERIES) {
            self.last_passed.insert(series, reading);
        }
        Ok(has_changed)
    }
}

impl ChangeFilter {
    fn series(&self, event: &Event, parsed: &ParsedEvent<'_>) -> Option<Digest> {
        let mut name = [event.topic().unwrap_or_default().as_bytes(), b"\0"].concat();
        if let Some(per) = &self.per {
            json::write_compact(&mut name, only_value(per, parsed)?.text().as_bytes());
        }
        Some(digest(&[&name]))
    }

    fn reading(&self, event: &Event, parsed: &ParsedEvent<'_>) -> Option<Reading> {
        match &self.rule {
            ChangeRule::Deadband { field, .. } => match only_value(field, parsed)?.open() {
                Json::Number(text) => text.parse().ok().filter(|number: &f64| number.is_finite()).map(Reading::Number),
                _ => None,
            },
            ChangeRule::OnChange { field: Some(field) } => {
                Some(Reading::Hash(digest(&[only_value(field, parsed)?.text().as_bytes()])))
            }
            ChangeRule::OnChange { field: None } => Some(Reading::Hash(digest(&[event.content()]))),
        }
    }
}

/// The value at `path`, or `None` unless there is exactly one.
fn only_value<'a>(path: &Path, parsed: &ParsedEvent<'a>) -> Option<Raw<'a>> {
    match path.values(parsed.fields())[..] {
        [value] => value,
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::builtin;

    /// The indexes of the events that pass.
    fn passed(name: &str, parameters: &str, events: &[&str]) -> Vec<usize> {
        let Ok(Module::Filter(filter)) = builtin::named(name).unwrap().with(&parameters.parse().unwrap()) else {
            panic!("{name}:{parameters} is not a filter")
        };
        let mut running = filter.start();
        let mut passes = |text: &str| running.passes(&Event::json(text.to_owned()).unwrap()).unwrap();
        (0..events.len()).filter(|index| passes(events[*index])).collect()
    }

    #[test]
    fn a_deadband_measures_from_the_last_event_that_passed() {
        let drift = [r#"{"t":0.2}"#, r#"{"t":0.25}"#, r#"{"t":0.3}"#, r#"{"t":0.39}"#, r#"{"t":0.1}"#];
        assert_eq!(passed("deadband", "field=t:by=0.1", &drift), [0, 2, 4]);
        let broken = [r#"{"t":1}"#, r#"{"t":null}"#, r#"{"t":1}"#, r#"{"t":1}"#, "{}", "{}"];
        assert_eq!(passed("deadband", "field=t:by=1", &broken), [0, 1, 2, 4, 5]);
    }

    #[test]
    fn each_series_is_compared_with_itself() {
        let events = [r#"{"a:b":1,"v":5}"#, r#"{"a:b":2,"v":5}"#, r#"{"a:b":1,"v":5}"#, r#"{"a:b":2,"v":6}"#];
        assert_eq!(passed("on-change", r#"field=v:per="a:b""#, &events), [0, 1, 3]);
        assert_eq!(passed("on-change", "field=v", &events), [0, 3]);
        assert_eq!(passed("on-change", "", &[events[0], events[0], events[1]]), [0, 2]);
    }

    #[test]
    fn series_past_the_limit_lose_nothing() {
        let events: Vec<String> = (0..=MAX_SERIES).map(|id| format!(r#"{{"id":{id}}}"#)).collect();
        let twice: Vec<&str> = events.iter().chain(&events).map(String::as_str).collect();
        assert_eq!(passed("on-change", "per=id", &twice)[events.len()..], [twice.len() - 1]);
    }
}
