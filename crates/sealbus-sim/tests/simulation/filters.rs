//! Types, times and arrays in filters, and what grants make of them. The seeded tests use a model of their own.

use fastrand::Rng;
use sealbus_model::event::from_nearly_json;
use sealbus_model::mesh::Schema;
use sealbus_model::{
    Diagnosis, Event, FieldList, Filter, FilterRules, Finding, MatchIndex, ParsedEvent, Pseudonymiser, Pseudonyms,
    Scope, UnknownCause, View,
};
use sealbus_proto::wire;
use sealbus_sim::filters::{Condition, Record};
use sealbus_sim::scope;

fn event(json: &str) -> Event {
    Event::json(json.to_owned()).unwrap()
}

/// A filter, parsed once in each form that the seeded tests need.
struct ParsedFilter {
    filter: Filter,
    negation: Filter,
    grant: View,
}

impl ParsedFilter {
    fn new(text: &str) -> Self {
        let (filter, negation) = (text.parse().unwrap(), format!("NOT ({text})").parse().unwrap());
        Self { filter, negation, grant: view(text, "") }
    }

    /// The filter's value in three-valued logic, where `None` is unknown.
    fn truth(&self, event: &Event) -> Option<bool> {
        let (is_true, is_false) = (self.filter.matches(event), self.negation.matches(event));
        assert!(!(is_true && is_false), "{}", self.filter);
        (is_true || is_false).then_some(is_true)
    }
}

fn truth(filter: &str, json: &str) -> Option<bool> {
    ParsedFilter::new(filter).truth(&event(json))
}

fn view(filter: &str, fields: &str) -> View {
    View::new([scope(filter, fields)])
}

#[test]
fn the_literal_decides_the_type() {
    let json = r#"{"text":"100.2","code":"007","spaced":" 7","icd":250.00,"hex":12E345,"on":true}"#;
    for (filter, expected) in [
        ("text > 50", Some(true)),
        ("50 > text", Some(false)),
        ("text IN (1, 100.20)", Some(true)),
        ("code = 7", None),
        ("spaced = 7", None),
        ("icd = '250.00'", Some(true)),
        ("icd = '250'", Some(false)),
        ("icd LIKE '250%'", Some(true)),
        ("icd NOT IN ('250.0')", Some(true)),
        ("icd > '1'", None),
        ("hex = '12E345'", Some(true)),
        ("on = 'true'", None),
        ("on = 1", None),
        ("icd > text", None),
    ] {
        assert_eq!(truth(filter, json), expected, "{filter}");
    }
}

#[test]
fn times_order_as_times() {
    for (field, test, expected) in [
        ("2024-03-01T01:30:00+02:00", ">= '2024-03-01T00:00:00Z'", Some(false)),
        ("2024-02-29T20:30:00-05:00", ">= '2024-03-01T00:00:00Z'", Some(true)),
        ("2024-03-01", ">= '2024-03-01T00:00:00Z'", None),
        ("2024-03-03", ">= '2024-03-01T00:00:00Z'", Some(true)),
        ("2024-03-01 05:00:00", ">= '2024-03-01T00:00:00Z'", None),
        ("2024-03-01 05:00:00", ">= '2024-03-01T00:00'", Some(true)),
        ("2024-03-01T01:30:00+02:00", ">= '2024-03-01'", Some(true)),
        ("2024-03-31T23:59:59Z", "BETWEEN '2024-03-01' AND '2024-03-31'", Some(true)),
        ("2024-03-31T09:00:00Z", "> '2024-03-31'", Some(false)),
        ("2024-03", ">= '2024-03-01'", Some(true)),
        ("2024-03", ">= '2024-03-02'", None),
        ("2024-02-29T23:59:59-05:00", "<= '2024-02'", Some(true)),
        ("2024-02-29", "> '2024-02'", Some(false)),
        ("2024-03-01T00:00:00+02:00", "> '2024-02'", Some(true)),
        ("2024-02-01", "< '2024-02'", Some(false)),
        ("2024-02", "BETWEEN '2024-02' AND '2024-02'", Some(true)),
        ("2024", ">= '2024-02'", None),
        ("1500", "< '1600-01-01'", Some(true)),
        ("5/16/2024", ">= '2024-05-15'", None),
        ("2024-03-01T00:00:00+00:00", "= '2024-03-01T00:00:00Z'", Some(false)),
        ("2024-03-01-b", "> '2024-03-01-a'", Some(true)),
    ] {
        assert_eq!(truth(&format!("t {test}"), &format!(r#"{{"t":"{field}"}}"#)), expected, "{field} {test}");
    }
}

#[test]
fn a_negative_test_must_hold_for_every_element() {
    let json = r#"{"c":[{"code":"B20"},{"code":"8640"}],"age":[12,40],"labels":[{"code":"R"},{"text":"x"}],"none":[]}"#;
    for filter in ["c.code NOT LIKE 'B20%'", "age NOT BETWEEN 0 AND 17", "labels.code IS NULL", "NOT age < 18"] {
        assert_eq!(truth(filter, json), Some(false), "{filter}");
    }
    for filter in ["c.code NOT LIKE 'Z%'", "none IS NULL", "none <> 1", "NOT age <> 12"] {
        assert_eq!(truth(filter, json), Some(true), "{filter}");
    }
}

#[test]
fn a_publish_grant_needs_every_element_unless_it_says_any() {
    let admits = |filter, json| view(filter, "").admits(&ParsedEvent::new(&event(json)));
    for json in [r#"{"d":["m9","m7"]}"#, r#"{"d":[]}"#, r#"{"d":["m7",[]]}"#, r#"{"d":["m7",null]}"#] {
        assert!(
            ["d = 'm7'", "NOT d <> 'm7'", "'m7' = d", "d LIKE 'm7%'"].iter().all(|one| !admits(one, json)),
            "{json}"
        );
    }
    assert!(admits("d = 'm7'", r#"{"d":["m7","m7"]}"#));
    let mixed = r#"{"c":[{"d":"m9"},{"d":"m7"}]}"#;
    assert!(admits("ANY(c, d = 'm7')", mixed) && !admits("c.d = 'm7'", mixed));
}

#[test]
fn what_the_first_format_admitted_is_still_admitted_under_its_rules() {
    for (filter, json) in [
        ("d = 'm7'", r#"{"d":["m9","m7"]}"#),
        ("d NOT LIKE 'x%'", r#"{"d":["x","y"]}"#),
        ("d NOT BETWEEN 1 AND 2", r#"{"d":[1,3]}"#),
        ("d.e IS NULL", r#"{"d":[{"e":1},{}]}"#),
        ("d IS NOT NULL", r#"{"d":[]}"#),
        ("d >= '2024-05-15'", r#"{"d":"5/13/2024"}"#),
    ] {
        let event = event(json);
        let under = |rules| view(filter, "").admitted_under(rules, &ParsedEvent::new(&event));
        assert_eq!([FilterRules::V1, FilterRules::V2].map(under), [true, false], "{filter}");
    }
    assert!(!view("d = 'm7'", "").admitted_under(FilterRules::V1, &ParsedEvent::new(&event(r#"{"d":["m9"]}"#))));
}

#[test]
fn a_literal_that_cannot_mean_what_it_says_is_refused_at_its_column() {
    let huge = format!("a = {}", "9".repeat(40));
    for (text, column) in [("tag = 12E345", 7), ("a IN (1, -1e-999)", 10), (&huge, 5), ("d < '2023-02-29'", 5)] {
        assert_eq!(text.parse::<Filter>().unwrap_err().column(), column, "{text}");
        assert!(wire::decode::<Filter>(&wire::encode(&text)).is_ok(), "a stored grant must still open: {text}");
    }
    let schema = Schema::new(["n=int:0..8", "s"].map(|one| one.parse().unwrap()).into(), 2).unwrap();
    let column = |text: &str| schema.check_types(&text.parse().unwrap()).err().map(|error| error.column());
    let filters = ["n='1'", "n > 1 and s IN ('a',  2)", "n LIKE '1%'", "n = 1 AND s = '1' AND other = 1"];
    assert_eq!(filters.map(column), [Some(3), Some(23), Some(8), None]);
}

#[test]
fn a_syntax_error_shows_the_quoted_form() {
    for (text, form) in [
        ("DS18B20-1.Temperature > 10", r#""DS18B20-1".Temperature"#),
        ("a = 1 AND SDS0X1.PM2.5 > 10", r#"SDS0X1."PM2.5""#),
        ("params.switch:0.current IS NULL", r#"params."switch:0".current"#),
        ("(1.7.0 = '840')", r#""1.7.0""#),
        ("Air Temp [°C] BETWEEN 1 AND 2", r#""Air Temp [°C]""#),
        ("day >= 2024-05-01", "'2024-05-01'"),
    ] {
        let error = text.parse::<Filter>().unwrap_err().to_string();
        assert!(error.ends_with(&format!("write {form}")), "{text}: {error}");
    }
    assert!(!"a = 1 AND".parse::<Filter>().unwrap_err().to_string().contains("write"));
}

/// A pseudonymiser that turns every value into `#`.
struct FixedPseudonym;

impl Pseudonymiser for FixedPseudonym {
    fn pseudonym(&self, _: u64, _: &[u8]) -> Option<String> {
        Some("#".into())
    }
}

fn pseudonymous(fields: &str, path: &str) -> Scope {
    let fields = fields.parse::<FieldList>().unwrap().fields;
    Scope { fields, pseudonyms: Some(Pseudonyms::new(path.parse().unwrap())), ..Scope::default() }
}

fn seen(scope: &Scope, event: &Event) -> Option<String> {
    let (view, parsed) = (View::new([scope.clone()]), ParsedEvent::new(event).in_stream(None, &FixedPseudonym));
    let seen = view.project(&parsed).map(|seen| String::from_utf8(seen.content().to_vec()).unwrap());
    assert!(seen.is_some() || view.withholds(&parsed));
    seen
}

#[test]
fn a_pseudonym_that_misses_its_field_withholds_the_event() {
    let all = pseudonymous("*", "s.r");
    let within = all.narrowed_by(&scope("", r#"s,"s.r",v"#)).unwrap();
    for scope in [&all, &within, &pseudonymous("s,v", "s.r")] {
        assert_eq!(seen(scope, &event(r#"{"s":{"r":"ada"},"v":1}"#)).unwrap(), r##"{"s":{"r":"#"},"v":1}"##);
        for json in [r#"{"s":"ada"}"#, r#"{"s":{"R":"ada"}}"#, r#"{"s":[{"r":"bo"},"ada"]}"#] {
            assert_eq!(seen(scope, &event(json)), None, "{scope}: {json}");
        }
    }
    assert!([&all, &within].iter().all(|scope| seen(scope, &event(r#"{"s.r":"ada"}"#)).is_none()));
    assert_eq!(seen(&pseudonymous("s.r,v", "s.r"), &event(r#"{"s":"ada","v":1}"#)).unwrap(), r#"{"v":1}"#);
}

#[test]
fn nearly_json_has_fields_and_keeps_its_bytes() {
    let text = "{\"a\":18.5,\"b\":nan}\0";
    let event = from_nearly_json(text.into()).unwrap();
    assert_eq!(seen(&scope("a > 15", ""), &event).unwrap(), text);
    assert_eq!(seen(&scope("", "b"), &event).unwrap(), r#"{"b":null}"#);
    assert_eq!(from_nearly_json(r#"{"a":nan,"a":1}"#.into()), None);
    let (opaque, limited) =
        (Event::opaque(text).unwrap().with_topic("a").unwrap(), ["a > 15", "a IS NULL", "TOPIC('b') AND a > 1"]);
    assert_eq!(limited.map(|filter| view(filter, "").withholds(&ParsedEvent::new(&opaque))), [true, true, false]);
}

#[test]
fn a_publisher_is_told_only_the_part_of_a_view_that_it_can_reach() {
    for (grant, fields, reader, told) in [
        ("site = 'lab'", "", "site = 'ward' AND mrn = 'x'", ""),
        ("site = 'lab'", "", "site IN ('lab', 'ward') OR (site <> 'lab' AND mrn = 'x')", "site IN ('lab')"),
        ("site = 'lab'", "", "mrn = 'x'", "mrn = 'x'"),
        ("site = 'lab'", "site,v", "mrn = 'x'", ""),
        ("kv BETWEEN 1 AND 5", "", "kv > 5", ""),
        ("kv = 7", "", "kv = '7.0'", "kv = '7.0'"),
        ("site LIKE 'lab/%'", "", "site LIKE 'ward/%'", ""),
        ("TOPIC('plant/7/#')", "", "TOPIC('plant/8/+') OR TOPIC('+/7/a')", "TOPIC('+/7/a')"),
    ] {
        let part = view(reader, "").reachable_by(&view(grant, fields));
        assert_eq!(part, View::new((!told.is_empty()).then(|| scope(told, ""))), "{grant}; {reader}");
    }
    let tells = |reader: Scope| View::new([reader]).leaks_secrets_to(&view("site = 'lab'", ""));
    assert!(tells(scope("mrn = 'x'", "")) && tells(pseudonymous("v", "mrn")));
    assert!(!tells(scope("site IN ('lab', 'ward')", "v")) && !tells(scope("v IS NULL", "")));
}

#[test]
fn a_wider_grant_is_known_to_include_a_narrower_one() {
    for (wide, narrow) in [
        (scope("", "a,b"), scope("a > 1", "a.c")),
        (scope("a IN (1, 2)", ""), scope("a = 2 AND b = 1", "")),
        (scope("a = 1 OR b = 1", ""), scope("(a = 1 OR b = 1) AND c = 1", "")),
        (scope("d >= '2024-01-01'", ""), scope("d BETWEEN '2024-05-01' AND '2024-06-01'", "")),
        (scope("d <= '2024-06'", ""), scope("d <= '2024-03-01'", "")),
        (scope("a NOT IN ('x')", ""), scope("a NOT IN ('x', 'y')", "")),
        (scope("TOPIC('a/#')", ""), scope("TOPIC('a/+/b')", "")),
        (pseudonymous("id,a,b", "id"), pseudonymous("id,a", "id")),
        (scope("", "id,a"), pseudonymous("id,a", "id")),
    ] {
        assert!(wide.includes(&narrow) && !narrow.includes(&wide), "{wide}; {narrow}");
    }
    for (part, month) in [("d <= '2024-03-01'", "d <= '2024-03'"), ("d >= '2024-03-02'", "d >= '2024-03'")] {
        assert!(!scope(part, "").includes(&scope(month, "")), "{part}; {month}");
    }
}

#[test]
fn a_diagnosis_says_why_a_test_was_always_unknown() {
    let findings = |filter, fields, events: &[&str]| {
        let mut diagnosis = Diagnosis::new([&scope(filter, fields)]);
        events.iter().for_each(|json| diagnosis.observe(&ParsedEvent::new(&event(json))));
        Vec::from_iter(diagnosis.findings())
    };
    let unknown = |cause| vec![Finding::AlwaysUnknown { subject: "d".into(), cause }];
    assert_eq!(
        findings("d > '2024-01-01' OR n = 1", "", &["{}", r#"{"d":"5/1/2024","n":1}"#]),
        unknown(UnknownCause::NotTime)
    );
    assert_eq!(findings("d = 7", "", &[r#"{"d":"007"}"#]), unknown(UnknownCause::NotNumber));
    assert_eq!(findings("d = 7", "", &["{}"]), unknown(UnknownCause::Absent));
    assert_eq!(findings("d = 7", "", &["{}", r#"{"d":8}"#]), []);
    let dotted = findings("cpu.load > 1", "", &[r#"{"cpu.load":2}"#]);
    assert!(
        matches!(&dotted[..], [Finding::NoSuchField { quoted: Some(name), .. }] if name.to_string() == r#""cpu.load""#)
    );
    let bundle = [r#"{"e":[{"r":{"code":"a","v":1}},{"r":{"code":"b","v":2}}],"v":1}"#];
    assert!(
        matches!(&findings("e.r.code = 'a'", "e.r.v", &bundle)[..], [Finding::ShowsOtherElements(path)] if path.names() == ["e"])
    );
    assert_eq!(findings("e.r.code = 'a'", "v", &bundle), []);
}

#[test]
fn filters_the_index_and_publish_grants_agree_with_the_model() {
    let mut counts = [0; 4];
    for seed in 0..60 {
        let (rng, mut index) = (&mut Rng::with_seed(seed), MatchIndex::default());
        let conditions: Vec<Condition> = (0..60).map(|_| Condition::random(rng, 2)).collect();
        let filters: Vec<ParsedFilter> = conditions.iter().map(|one| ParsedFilter::new(&one.to_string())).collect();
        filters.iter().enumerate().for_each(|(number, one)| _ = index.insert(Some(&one.filter), number));
        for record in (0..25).map(|id| Record::random(rng, id)) {
            let (json, mut found) = (record.to_string(), Vec::new());
            let event = event(&json);
            index.find(&ParsedEvent::new(&event), |number| found.push(*number));
            for (number, (condition, filter)) in conditions.iter().zip(&filters).enumerate() {
                let (context, expected) =
                    (format_args!("seed {seed}: {condition} on {json}"), condition.truth(&record));
                // This also fails if the filter and its negation both pass.
                assert_eq!(filter.truth(&event), expected, "{context}");
                assert_eq!(found.contains(&number), expected == Some(true), "the index: {context}");
                let is_admitted = filter.grant.admits(&ParsedEvent::new(&event));
                assert_eq!(is_admitted, condition.admits(&record), "as a publish grant: {context}");
                counts[expected.map_or(2, usize::from)] += 1;
                counts[3] += usize::from(expected == Some(true) && !is_admitted);
            }
        }
    }
    assert!(counts.iter().all(|count| *count > 1500), "false, true, unknown, and true but not admitted: {counts:?}");
}

#[test]
fn a_negative_form_equals_the_negation_of_its_test() {
    let pairs = [
        ("LIKE '7%'", "NOT LIKE '7%'"),
        ("BETWEEN 1 AND 7", "NOT BETWEEN 1 AND 7"),
        ("IN ('a', 7)", "NOT IN ('a', 7)"),
        ("= 'a'", "<> 'a'"),
        ("IS NOT NULL", "IS NULL"),
    ];
    let forms = ["x", "c.x", "c.d.x"].map(|path| {
        pairs.map(|(positive, negative)| {
            [format!("{path} {negative}"), format!("NOT {path} {positive}")].map(|text| ParsedFilter::new(&text))
        })
    });
    let mut passed = 0;
    for seed in 0..400 {
        let json = Record::random(&mut Rng::with_seed(seed), 0).to_string();
        let event = event(&json);
        for [inner, outer] in forms.iter().flatten() {
            assert_eq!(inner.truth(&event), outer.truth(&event), "seed {seed}: {} on {json}", inner.filter);
            let [is_admitted, expected] = [inner, outer].map(|one| one.grant.admits(&ParsedEvent::new(&event)));
            assert_eq!(is_admitted, expected, "seed {seed}: {} on {json}", inner.filter);
            passed += usize::from(is_admitted);
        }
    }
    assert!(passed > 500, "{passed}");
}

#[test]
fn what_is_inferred_about_two_grants_holds_for_every_event() {
    let (mut pruned, mut included, mut checked) = (0, 0, 0);
    for seed in 0..3000 {
        let rng = &mut Rng::with_seed(seed);
        let (depth, fields) = (rng.u8(..2), ["", "", "id,x,c.x", "id,c.d.x,c.y"][rng.usize(..4)]);
        let [one, other] = [depth, 1].map(|depth| view(&Condition::random(rng, depth).to_string(), ""));
        let (field_view, is_included) = (view("", fields), other.includes(&one));
        let (part, check) = (other.reachable_by(&one), one.checkable_in(&field_view));
        (pruned, included) = (pruned + usize::from(part != other), included + usize::from(is_included));
        for record in (0..30).map(|id| Record::random(rng, id)) {
            let event = event(&record.to_string());
            let (parsed, context) = (ParsedEvent::new(&event), format_args!("seed {seed}: {one}; {other}; {record}"));
            if is_included {
                assert!(one.project(&parsed).is_none() || other.project(&parsed).is_some(), "{context}");
                assert!(!one.admits(&parsed) || other.admits(&parsed), "{context}");
            }
            if one.admits(&parsed) {
                assert_eq!(part.project(&parsed), other.project(&parsed), "{context}");
                let seen = field_view.project(&parsed).unwrap();
                assert!(check.admits(&ParsedEvent::new(&seen)), "{context}: {fields}");
                checked += 1;
            }
        }
    }
    assert!(pruned > 100 && included > 10 && checked > 5000, "{pruned}, {included}, {checked}");
}
