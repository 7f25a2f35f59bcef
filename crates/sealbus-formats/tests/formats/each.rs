//! Documents whose elements are the events.

use std::io::{self, Cursor, Read};

use sealbus_formats::{EachPath, EventReader, InputFault, ReadError, ReadOptions};
use serde_json::{Value, json};

use crate::dialects::{csv, diagnose, fault_of, read};

fn each(path: &str) -> ReadOptions {
    ReadOptions { each: Some(path.parse().unwrap()), ..ReadOptions::default() }
}

fn bundle(numbers: impl Iterator<Item = usize>) -> Value {
    json!({ "entry": numbers.map(|n| json!({ "url": "x".repeat(100), "resource": { "n": n } })).collect::<Vec<_>>() })
}

#[test]
fn bundles_read_the_same_however_large_and_however_laid_out() {
    let (one, other) = (bundle(0..20_000), bundle(20_000..20_003));
    for layout in [
        format!("{one}\n{other}\n"),
        format!("{one:#}\n{other:#}").replace('\n', "\r\n"),
        format!("[{one},{other}]"),
        format!("{:#}", json!([one, other])),
    ] {
        assert!(layout.len() > 2 << 20);
        let events = EventReader::new(Cursor::new(layout), each("entry.resource")).unwrap();
        let contents = events.map(|event| event.unwrap().content().clone());
        assert!(contents.eq((0..20_003).map(|n| format!("{{\"n\":{n}}}"))));
    }
}

#[test]
fn a_path_passes_through_arrays_and_elements_keep_their_digits() {
    let text = r#"{"a": [{"b.c": [{"v": 1.50}, [{"v": NaN}]]}, {"b.c": []}, {"b.c": {"v": 3}}]}"#;
    let (events, warnings) = read(text, each(r#"a."b.c""#));
    assert_eq!(events, [r#"{"v":1.50}"#, r#"{"v":null}"#, r#"{"v":3}"#]);
    assert!(warnings.contains("NaN") && warnings.lines().count() == 1, "{warnings}");
    assert_eq!(read("{\"a\":[]}\n", each("a.b")), (vec![], String::new()));
}

#[test]
fn a_bad_element_costs_only_itself_and_is_set_aside_at_its_path() {
    let large = format!("{{\"t\": \"{}\"}}", "x".repeat(1 << 20));
    let elements = ["{\"t\": 1706706300}", "5", "{\"u\": 1}", &large, "{\"t\": 1, \"t\": 2}", "{\"t\": 1706706301}"];
    let text = format!("\n{{\"a\": {{\"b\": [\r\n{}\r\n]}}}}", elements.join(",\r\n"));
    let options = ReadOptions { time_field: Some("t".into()), ..each("a.b") };
    let expected = [
        "2024-01-31T13:05:00Z",
        "line 4: an element at a.b is not an object, as an event must be",
        "line 5: the time field \"t\" is absent or empty",
        "line 6: the event is larger than the limit of 1 MiB",
        "line 7: the field \"t\" appears twice in one object",
        "2024-01-31T13:05:01Z",
    ];
    assert_eq!(read(text.clone(), options.clone()).0, expected);
    let third = EventReader::new(Cursor::new(text), options).unwrap().nth(2);
    assert!(matches!(third, Some(Err(ReadError::Bad(bad))) if bad.text == br#"{"a":{"b":{"u":1}}}"#));
}

#[test]
fn a_document_with_nothing_at_the_path_is_bad_and_a_part_with_nothing_is_told_of() {
    let text = "{\"a\":[{\"c\":1}]}\n{\"a\":5}\n{\"a\":[{\"b\":{}},\n{\"c\":1},{\"d\":1}]\n}\n";
    let (events, warnings) = read(text, each("a.b"));
    let expected = [
        r#"line 1: there is nothing at a.b: there is no field "b" among ["c"]"#,
        r#"line 2: there is nothing at a.b: what should have the field "b" is not an object"#,
        "{}",
    ];
    assert_eq!(events, expected);
    let faults = diagnose(text, each("a.b")).0;
    assert!(matches!(faults[..], [InputFault::NothingAtPath { .. }, InputFault::NothingAtPath { .. }]), "{faults:?}");
    assert!(warnings.starts_with("line 4: a part with nothing at a.b") && warnings.lines().count() == 1, "{warnings}");
}

#[test]
fn no_element_of_a_malformed_document_is_an_event() {
    let deep = format!("{{\"a\":{}{}}}", "[".repeat(100_000), "]".repeat(100_000));
    for (text, cause) in [
        ("{\n\"a\": [{\"n\": 1}],\n\"z\": oops\n}", "line 3: invalid JSON"),
        (r#"{"a":[{"n":1}],"a":[{"n":2}]}"#, "line 1: the field \"a\" appears twice"),
        (r#"{"a":[{"n":1},"#, "line 1: the object that begins here is never closed"),
        (&deep, "line 1: the JSON is nested deeper"),
    ] {
        let items = read(format!("{text}\n{{\"a\":{{\"n\":9}}}}\n"), each("a")).0;
        assert!(items[0].starts_with(cause) && items[1..] == [r#"{"n":9}"#], "{items:?}");
    }
}

#[test]
fn a_document_past_its_limit_is_refused() {
    let first_error = |options| {
        let endless = b"{\"a\":\"".chain(io::repeat(b'x'));
        fault_of(EventReader::new(endless, options).unwrap().next().unwrap().unwrap_err())
    };
    let too_large =
        |limit_bytes, is_document| InputFault::ObjectTooLarge { limit_bytes, may_be_unclosed: false, is_document };
    assert_eq!(first_error(each("a")), too_large(256 << 20, true));
    assert_eq!(first_error(ReadOptions::default()), too_large(1 << 20, false));
}

#[test]
fn it_takes_one_path_and_only_json() {
    assert!(["a,b", "", ".a", "a..b", "$time"].iter().all(|path| path.parse::<EachPath>().is_err()));
    assert_eq!(diagnose("a\n1\n", ReadOptions { each: "a".parse().ok(), ..csv() }).0, [InputFault::OnlyForJson]);
}
