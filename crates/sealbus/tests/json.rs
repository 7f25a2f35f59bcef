//! Events from and to Rust values.

use std::collections::BTreeMap;
use std::error::Error;

use sealbus::json::{JsonError, from_event, to_event};
use sealbus::{Event, EventError};
use serde::{Deserialize, Serialize};

/// A type with a borrowed field, an enum and a small number.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Reading<'a> {
    site: &'a str,
    unit: Option<Unit>,
    count: Option<u8>,
}

/// An enum, whose unknown variants serde would quote.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Unit {
    Celsius,
}

#[test]
fn a_value_comes_back_as_it_was() {
    let reading = Reading { site: "north", unit: Some(Unit::Celsius), count: None };
    assert_eq!(from_event(&to_event(&reading).unwrap()), Ok(reading));
}

#[test]
fn only_an_object_becomes_an_event() {
    assert_eq!(to_event(&[1, 2]), Err(JsonError::Event(EventError::NotAnObject)));
    assert_eq!(to_event(&BTreeMap::from([((1, 2), 3)])), Err(JsonError::Unserializable));
}

#[test]
fn no_error_quotes_the_event() {
    for json in [
        r#"{"site": "a", "count": "secret"}"#,
        r#"{"site": "a", "count": 31337}"#,
        r#"{"site": "a", "unit": "secret"}"#,
        r#"{"site": "a", "missing field `secret`": 1}"#,
    ] {
        let error = from_event::<Reading>(&Event::json(json).unwrap()).unwrap_err();
        let shown = format!("{error} {error:?} {:?}", error.source());
        assert!(matches!(error, JsonError::Mismatch { line: 1, .. }), "{shown}");
        assert!(!shown.contains("secret") && !shown.contains("31337"), "{shown}");
    }
}

#[test]
fn a_missing_field_is_named_and_an_opaque_event_is_refused() {
    let error = from_event::<Reading>(&Event::json("{}").unwrap()).unwrap_err();
    assert!(matches!(error, JsonError::MissingField { field, .. } if field == "site"));
    assert_eq!(from_event::<Reading>(&Event::opaque(r#"{"site": "a"}"#).unwrap()), Err(JsonError::Opaque));
}
