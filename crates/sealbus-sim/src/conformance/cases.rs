//! The cases. Expected deliveries are written out, so that they do not depend on the code under test.

use sealbus_model::Event;

use super::{Case, Step};

pub(super) fn all() -> Vec<Case> {
    vec![
        rows_and_fields(),
        hidden_is_absent(),
        overlapping_grants(),
        grants_that_change(),
        nested_records(),
        beyond_fields(),
    ]
}

fn rows_and_fields() -> Case {
    const A: &str = r#"{"site":"north","t":1509950000799999969,"kv":399.50,"ok":true}"#;
    const B: &str = r#"{"site":"south","t":1509950000799999970,"kv":null}"#;
    let steps = vec![
        grant("full", "", ""),
        grant("rows", "t > 1509950000799999969", ""),
        grant("columns", "", "kv,site"),
        grant("both", "site LIKE 'n%'", "kv"),
        subscribe("full", ""),
        subscribe("rows", ""),
        subscribe("columns", "kv IS NOT NULL"),
        subscribe("both", ""),
        publish(&[A, B]),
        expect("full", &[A, B]),
        expect("rows", &[B]),
        expect("columns", &[r#"{"site":"north","kv":399.50}"#]),
        expect("both", &[r#"{"kv":399.50}"#]),
    ];
    Case { name: "grants limit rows and fields, and values keep their spelling", steps }
}

fn hidden_is_absent() -> Case {
    let probes = [
        ("equal", "name = 'Ada'"),
        ("negated", "NOT name = 'Ada'"),
        ("exists", "name IS NOT NULL"),
        ("absent", "name IS NULL"),
    ];
    let mut steps: Vec<Step> =
        probes.into_iter().flat_map(|(reader, probe)| [grant(reader, "", "age"), subscribe(reader, probe)]).collect();
    steps.extend([
        publish(&[r#"{"name":"Ada","age":36}"#, r#"{"name":"Bo","age":36}"#, r#"{"age":36}"#]),
        expect("absent", &[r#"{"age":36}"#; 3]),
        expect("equal", &[]),
        expect("negated", &[]),
        expect("exists", &[]),
    ]);
    Case { name: "a hidden field cannot be probed", steps }
}

fn overlapping_grants() -> Case {
    let steps = vec![
        grant("reader", "a > 0", "n,a"),
        grant("reader", "b > 0", "n,b"),
        subscribe("reader", ""),
        publish(&[
            r#"{"n":1,"a":1,"b":1,"c":1}"#,
            r#"{"n":2,"a":0,"b":0}"#,
            r#"{"n":3,"a":1,"b":0}"#,
            r#"{"n":4,"a":0,"b":1}"#,
        ]),
        expect("reader", &[r#"{"n":1,"a":1,"b":1}"#, r#"{"n":3,"a":1}"#, r#"{"n":4,"b":1}"#]),
    ];
    Case { name: "overlapping grants give each event once, with the fields of all that match", steps }
}

fn grants_that_change() -> Case {
    let steps = vec![
        grant("reader", "", "n"),
        subscribe("reader", ""),
        publish(&[r#"{"n":1,"a":1}"#]),
        grant("reader", "", "a"),
        publish(&[r#"{"n":2,"a":2,"b":2}"#]),
        grant("reader", "", ""),
        grant("late", "", ""),
        subscribe("late", ""),
        publish(&[r#"{"n":3,"b":3}"#]),
        Step::Grant { reader: "reader", filter: "n > 4", fields: "n", replace: true },
        publish(&[r#"{"n":4}"#, r#"{"n":5,"b":5}"#]),
        expect("reader", &[r#"{"n":1}"#, r#"{"n":2,"a":2}"#, r#"{"n":3,"b":3}"#, r#"{"n":5}"#]),
        expect("late", &[r#"{"n":3,"b":3}"#, r#"{"n":4}"#, r#"{"n":5,"b":5}"#]),
    ];
    Case { name: "a grant that changes in mid-stream gives each event once", steps }
}

fn nested_records() -> Case {
    let steps = vec![
        grant("reader", "ANY(component, code = 'sys' AND value > 140)", r#"component.value,meta."Unit [x]""#),
        subscribe("reader", "component.value < 100"),
        publish(&[
            r#"{"meta":{"Unit [x]":"mmHg","by":"Ada"},"component":[{"code":"sys","value":150},{"code":"dia","value":95}]}"#,
            r#"{"component":[{"code":"sys","value":90},{"code":"dia","value":150}]}"#,
            r#"{"component":[{"code":"sys","value":160}]}"#,
        ]),
        expect("reader", &[r#"{"meta":{"Unit [x]":"mmHg"},"component":[{"value":150},{"value":95}]}"#]),
    ];
    Case { name: "filters and field lists pass through objects and arrays", steps }
}

fn beyond_fields() -> Case {
    let dressed = |event: Event| {
        let event = event.with_time("1999-12-31".parse().expect("a date")).with_topic("plant/7").expect("a topic");
        event.with_metadata("by", "Ada").expect("metadata")
    };
    let steps = vec![
        grant("whole", "$topic LIKE 'plant/%' AND $time < '2000-01-01'", ""),
        grant("bare", "", "n"),
        grant("named", "", "n,$topic,$time"),
        subscribe("whole", ""),
        subscribe("bare", "$topic IS NULL AND $time IS NULL"),
        subscribe("named", "$topic = 'plant/7'"),
        Step::Publish(vec![
            dressed(json(r#"{"n":1}"#)),
            dressed(Event::opaque("bytes").expect("small")),
            json(r#"{"n":2}"#),
        ]),
        expect(
            "whole",
            &[
                r#"{"n":1} | plant/7 | 1999-12-31T00:00:00Z | by=Ada"#,
                "bytes | plant/7 | 1999-12-31T00:00:00Z | by=Ada",
            ],
        ),
        expect("bare", &[r#"{"n":1}"#, r#"{"n":2}"#]),
        expect("named", &[r#"{"n":1} | plant/7 | 1999-12-31T00:00:00Z"#]),
    ];
    Case { name: "a field list hides topic, time, metadata and opaque events", steps }
}

fn grant(reader: &'static str, filter: &'static str, fields: &'static str) -> Step {
    Step::Grant { reader, filter, fields, replace: false }
}

fn subscribe(reader: &'static str, filter: &'static str) -> Step {
    Step::Subscribe { reader, filter }
}

fn publish(events: &[&'static str]) -> Step {
    Step::Publish(events.iter().copied().map(json).collect())
}

fn expect(reader: &'static str, events: &'static [&'static str]) -> Step {
    Step::Expect { reader, events }
}

fn json(text: &'static str) -> Event {
    Event::json(text).expect("valid JSON")
}
