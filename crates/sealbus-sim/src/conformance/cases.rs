//! The fixed cases. Expected deliveries are written out, so that they do not depend on the code under test.

use sealbus_model::Event;

/// One conformance test: a name, and steps to run on a new deployment.
pub(super) struct Case {
    pub(super) name: String,
    /// The index with which a mesh runs the case. `None` if no index can express its grants.
    pub(super) index: Option<Vec<&'static str>>,
    pub(super) steps: Vec<Step>,
}

/// One action or check in a case.
#[derive(Debug)]
pub(super) enum Step {
    Grant {
        reader: &'static str,
        filter: String,
        fields: String,
        replace: bool,
    },
    Subscribe {
        reader: &'static str,
        filter: String,
    },
    Publish(Vec<Event>),
    /// Checks all that a reader has got. Each event is written as `describe` writes it.
    Expect {
        reader: &'static str,
        events: Vec<String>,
    },
}

pub(super) fn all() -> Vec<Case> {
    vec![
        rows_and_fields(),
        hidden_is_absent(),
        overlapping_grants(),
        grants_that_change(),
        nested_records(),
        beyond_fields(),
        flawed_json(),
        ranges_and_strings(),
        indexed_grants_that_overlap_and_change(),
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
    Case { name: "grants limit rows and fields, and values keep their spelling".into(), index: None, steps }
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
    Case { name: "a hidden field cannot be probed".into(), index: Some(vec!["age=int:0..128/16"]), steps }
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
    Case {
        name: "overlapping grants give each event once, with the fields of all that match".into(),
        index: None,
        steps,
    }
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
        replace("reader", "n > 4", "n"),
        publish(&[r#"{"n":4}"#, r#"{"n":5,"b":5}"#]),
        expect("reader", &[r#"{"n":1}"#, r#"{"n":2,"a":2}"#, r#"{"n":3,"b":3}"#, r#"{"n":5}"#]),
        expect("late", &[r#"{"n":3,"b":3}"#, r#"{"n":4}"#, r#"{"n":5,"b":5}"#]),
    ];
    Case { name: "a grant that changes in mid-stream gives each event once".into(), index: None, steps }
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
    Case { name: "filters and field lists pass through objects and arrays".into(), index: None, steps }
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
    Case { name: "a field list hides topic, time, metadata and opaque events".into(), index: None, steps }
}

fn flawed_json() -> Case {
    let flawed = |text: &'static str| Event::opaque(text).expect("small").with_topic("open").expect("a topic");
    let steps = vec![
        grant("absent", "restricted IS NULL", ""),
        grant("negated", "NOT restricted IS NOT NULL AND NOT ANY(tags, kind = 'secret')", ""),
        grant("either", "restricted IS NULL OR $topic = 'open'", ""),
        subscribe("absent", ""),
        subscribe("negated", ""),
        subscribe("either", "restricted IS NULL"),
        Step::Publish(vec![flawed(r#"{"restricted":NaN}"#).with_time("1999-12-31".parse().expect("a date"))]),
        publish(&[r#"{"tags":[]}"#]),
        expect("absent", &[r#"{"tags":[]}"#]),
        expect("negated", &[r#"{"tags":[]}"#]),
        expect("either", &[r#"{"restricted":NaN} | open | 1999-12-31T00:00:00Z"#, r#"{"tags":[]}"#]),
    ];
    Case { name: "an opaque event passes no grant's test for an absent field".into(), index: None, steps }
}

fn ranges_and_strings() -> Case {
    const A: &str = r#"{"kv":399.50,"bay":3,"code":"I10.1","host":"a.north","note":"x"}"#;
    const B: &str = r#"{"kv":400,"bay":4,"code":"I1","host":"north","note":"y"}"#;
    const C: &str = r#"{"kv":null,"code":"E11","host":"b.south"}"#;
    let steps = vec![
        grant("range", "kv >= 380 AND kv < 400", ""),
        grant("whole", "bay = 4 OR code = 'E11'", ""),
        grant("affixes", "code LIKE 'I1%' AND host LIKE '%.north'", "kv,bay,code,host"),
        grant("any", "", ""),
        subscribe("range", ""),
        subscribe("whole", ""),
        subscribe("affixes", "note IS NULL"),
        subscribe("any", "kv > 399.7 OR kv IS NULL OR note = 'z'"),
        publish(&[A, B, C]),
        Step::Publish(vec![Event::opaque("bytes").expect("small")]),
        expect("range", &[A]),
        expect("whole", &[B, C]),
        expect("affixes", &[r#"{"kv":399.50,"bay":3,"code":"I10.1","host":"a.north"}"#]),
        expect("any", &[B, C, "bytes"]),
    ];
    let index = Some(vec!["kv=360..420/2.5", "bay=int:0..8", "code=prefix:4", "host=suffix:6"]);
    Case {
        name: "ranges, equality, prefixes and suffixes are exact, and a reader's own filter is free".into(),
        index,
        steps,
    }
}

fn indexed_grants_that_overlap_and_change() -> Case {
    let on = |topic, text| json(text).with_topic(topic).expect("a topic");
    let steps = vec![
        grant("reader", "n < 2", "n,a,$topic"),
        grant("reader", "$topic LIKE 'b/%'", "n,b,$topic"),
        subscribe("reader", ""),
        Step::Publish(vec![
            on("b/1", r#"{"n":0,"a":0,"b":0,"c":0}"#),
            on("a/1", r#"{"n":1,"a":1,"b":1}"#),
            on("b/1", r#"{"n":2,"a":2,"b":2}"#),
            on("a/1", r#"{"n":3,"a":3,"b":3}"#),
        ]),
        replace("reader", "n >= 5", ""),
        grant("late", "n <= 5", ""),
        subscribe("late", ""),
        publish(&[r#"{"n":4}"#, r#"{"n":5,"c":5}"#, r#"{"n":6}"#]),
        expect(
            "reader",
            &[
                r#"{"n":0,"a":0,"b":0} | b/1"#,
                r#"{"n":1,"a":1} | a/1"#,
                r#"{"n":2,"b":2} | b/1"#,
                r#"{"n":5,"c":5}"#,
                r#"{"n":6}"#,
            ],
        ),
        expect("late", &[r#"{"n":4}"#, r#"{"n":5,"c":5}"#]),
    ];
    let index = Some(vec!["n=int:0..8", "$topic=prefix:2"]);
    Case { name: "grants on indexed attributes add up, and change in mid-stream".into(), index, steps }
}

fn grant(reader: &'static str, filter: &'static str, fields: &'static str) -> Step {
    Step::Grant { reader, filter: filter.into(), fields: fields.into(), replace: false }
}

fn replace(reader: &'static str, filter: &'static str, fields: &'static str) -> Step {
    Step::Grant { reader, filter: filter.into(), fields: fields.into(), replace: true }
}

fn subscribe(reader: &'static str, filter: &'static str) -> Step {
    Step::Subscribe { reader, filter: filter.into() }
}

fn publish(events: &[&'static str]) -> Step {
    Step::Publish(events.iter().copied().map(json).collect())
}

fn expect(reader: &'static str, events: &'static [&'static str]) -> Step {
    Step::Expect { reader, events: events.iter().copied().map(String::from).collect() }
}

fn json(text: &'static str) -> Event {
    Event::json(text).expect("valid JSON")
}
