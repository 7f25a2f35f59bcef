//! The filter language and views, against SQLite and against their stated properties.

use fastrand::Rng;
use sealbus_model::{Event, Filter, MatchIndex, ParsedEvent, Pseudonyms, Scope, View};

fn event(json: &str) -> Event {
    Event::json(json.to_owned()).unwrap()
}

fn matches(filter: &str, json: &str) -> bool {
    filter.parse::<Filter>().unwrap().matches(&event(json))
}

fn scope(filter: &str, fields: &str) -> Scope {
    Scope {
        filter: (!filter.is_empty()).then(|| filter.parse().unwrap()),
        fields: (!fields.is_empty()).then(|| fields.parse().unwrap()),
        ..Scope::default()
    }
}

fn project(view: &View, event: &Event) -> Option<Event> {
    view.project(&ParsedEvent::new(event)).map(|seen| seen.into_owned())
}

fn projected_text(scopes: &[(&str, &str)], json: &str) -> Option<String> {
    let view = View::new(scopes.iter().map(|(filter, fields)| scope(filter, fields)));
    project(&view, &event(json)).map(|seen| String::from_utf8(seen.content().to_vec()).unwrap())
}

const NUMBERS: [&str; 12] = [
    "0",
    "-0.0",
    "1",
    "1.0",
    "-3",
    "2.5",
    "1e2",
    "100",
    "9007199254740992.0",
    "9007199254740993",
    "1509950000799999969",
    "1509950000799999968",
];
const TEXTS: [&str; 9] = ["", "a", "A", "ab", "abab", "a%b", "é", "it's", "10"];
const PATTERNS: [&str; 10] =
    ["'a%'", "'%b'", "'_'", "'%'", "''", "'a_a%'", "'%a%b'", "'A%'", "'%''%'", "'a#%_' ESCAPE '#'"];

fn pick<'a>(rng: &mut Rng, from: &[&'a str]) -> &'a str {
    from[rng.usize(..from.len())]
}

/// A random filter. Numbers are compared only with numbers, since SQLite has other rules for mixed types.
fn random_filter(rng: &mut Rng, numeric: &[&str], textual: &[&str], depth: u32) -> String {
    if depth > 0 && rng.u8(..3) > 0 {
        let [left, right] = [(); 2].map(|()| random_filter(rng, numeric, textual, depth - 1));
        return match rng.u8(..5) {
            0 => format!("NOT {left}"),
            1 => format!("{left} AND {right}"),
            2 => format!("{left} or {right}"),
            3 => format!("({left} OR {right})"),
            _ => format!("NOT ({left} AND {right})"),
        };
    }
    let is_number = rng.bool();
    let columns = if is_number { numeric } else { textual };
    let [a, b, c] = [(); 3].map(|()| match rng.u8(..8) {
        0 => "NULL".to_owned(),
        1 => pick(rng, columns).to_owned(),
        _ if is_number => pick(rng, &NUMBERS).to_owned(),
        _ => format!("'{}'", pick(rng, &TEXTS).replace('\'', "''")),
    });
    let (column, not) = (pick(rng, columns), pick(rng, &["", "NOT "]));
    let comparison = pick(rng, &["=", "<>", "!=", "<", "<=", ">", ">="]);
    match rng.u8(..7) {
        0 => format!("{column} {not}BETWEEN {a} AND {b}"),
        1 => format!("{column} {not}IN ({a}, {b}, {c})"),
        2 => format!("{column} IS {not}NULL"),
        3 if !is_number => format!("{column} {not}LIKE {}", pick(rng, &PATTERNS)),
        4 => format!("{a} {comparison} {column}"),
        _ => format!("{column} {comparison} {a}"),
    }
}

/// Members with these names: some absent, some null. Names that start with `n` or `value` hold numbers.
fn random_members(rng: &mut Rng, names: &[&str]) -> Vec<String> {
    let mut member = |name: &&str| match rng.u8(..6) {
        0 => None,
        1 => Some(format!("\"{name}\":null")),
        _ if name.starts_with(['n', 'v']) => Some(format!("\"{name}\":{}", pick(rng, &NUMBERS))),
        _ => Some(format!("\"{name}\":\"{}\"", pick(rng, &TEXTS))),
    };
    names.iter().filter_map(&mut member).collect()
}

#[test]
fn filters_agree_with_sqlite() {
    let (mut matched, mut tried) = (0, 0);
    for seed in 0..20 {
        let mut rng = Rng::with_seed(seed);
        let names = ["n", "value", "date", "t [C]"];
        let rows: Vec<String> =
            (0..40).map(|_| format!("{{{}}}", random_members(&mut rng, &names).join(","))).collect();
        let sqlite = rusqlite::Connection::open_in_memory().unwrap();
        sqlite
            .execute_batch(r#"PRAGMA case_sensitive_like = ON; CREATE TABLE events (n, value, date, "t [C]")"#)
            .unwrap();
        for row in &rows {
            let insert = r#"INSERT INTO events VALUES (?1 ->> 'n', ?1 ->> 'value', ?1 ->> 'date', ?1 ->> '$."t [C]"')"#;
            sqlite.execute(insert, [row]).unwrap();
        }
        let events: Vec<Event> = rows.iter().map(|row| event(row)).collect();
        for _ in 0..250 {
            let text = random_filter(&mut rng, &["n", "value"], &["date", "\"t [C]\""], 3);
            let filter: Filter = text.parse().unwrap_or_else(|error| panic!("seed {seed}: {text}: {error}"));
            let mut query =
                sqlite.prepare(&format!("SELECT rowid - 1 FROM events WHERE {text} ORDER BY rowid")).unwrap();
            let expected: Vec<u32> = query.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect();
            let actual: Vec<u32> =
                (0..).zip(&events).filter(|(_, event)| filter.matches(event)).map(|(n, _)| n).collect();
            assert_eq!(actual, expected, "seed {seed}: {text}");
            assert_eq!(filter.to_string().parse(), Ok(filter), "seed {seed}: {text}");
            matched += actual.len();
            tried += events.len();
        }
    }
    assert!(matched > tried / 10 && matched < tried * 9 / 10, "the filters must discriminate: {matched} of {tried}");
}

#[test]
fn paths_pass_through_arrays() {
    let json = r#"{"c":[{"code":"x","v":120},{"code":"y","v":80}],"tags":["a","b"],"none":[],"ok":true}"#;
    let cases = [
        ("c.code = 'x' AND c.v < 90", true),
        ("ANY(c, code = 'x' AND v < 90)", false),
        ("ok AND any(c, code = 'y' AND v < 90)", true),
        ("c.v BETWEEN 90 AND 110", false),
        ("tags = 'b'", true),
        ("tags <> 'b'", false),
        ("tags <> 'z'", true),
        ("tags NOT IN ('a', 'z')", false),
        ("none IS NULL", true),
        ("none.x IS NULL", true),
        ("NOT ANY(missing, v = 1)", false),
    ];
    for (filter, expected) in cases {
        assert_eq!(matches(filter, json), expected, "{filter}");
    }
}

#[test]
fn topic_and_time_can_be_tested() {
    let event = event("{}").with_time("2024-05-01T12:00:00Z".parse().unwrap()).with_topic("plant/7").unwrap();
    for (filter, expected) in [
        ("$topic LIKE 'plant/%' AND $time >= '2024-05-01'", true),
        ("'2024-05-02' < $time", false),
        ("$time BETWEEN 1714564799 AND 1714564801", true),
        ("\"$topic\" IS NULL AND \"\" IS NULL", true),
    ] {
        assert_eq!(filter.parse::<Filter>().unwrap().matches(&event), expected, "{filter}");
    }
}

#[test]
fn errors_point_at_their_column() {
    let cases = [
        ("a = ", 5),
        ("a = 1 AND", 10),
        ("a = 1 b", 7),
        ("a + 1 > 2", 3),
        ("é = 'open", 5),
        ("a = 1 AND\nlower(b) = 'x'", 11),
        ("a = 1; DROP TABLE x", 6),
        ("a = 1 -- b", 7),
        ("$time > 'soon'", 9),
        ("$other = 1", 1),
        ("a LIKE b", 8),
        ("", 1),
    ];
    for (text, column) in cases {
        let error = text.parse::<Filter>().unwrap_err();
        assert_eq!(error.column(), column, "{text}: {error}");
    }
}

#[test]
fn oversized_filters_are_refused() {
    let too_big = [
        format!("a IN ({})", vec!["1"; 5000].join(",")),
        format!("{}a{}", "(".repeat(2000), ")".repeat(2000)),
        format!("{}a", "NOT ".repeat(2000)),
        format!("a LIKE '{}'", "%a".repeat(200)),
    ];
    for text in too_big {
        let error = text.parse::<Filter>().unwrap_err().to_string();
        assert!(error.contains("limit"), "{error}");
    }
    assert!("a=".repeat(4000).trim_end_matches('=').parse::<Filter>().is_err());
    assert!(vec!["a = 1"; 900].join(" OR ").parse::<Filter>().is_ok());
    assert!(format!("{}a{}", "ANY(a, ".repeat(16), ")".repeat(16)).parse::<Filter>().is_ok());
}

#[test]
fn projection_keeps_order_and_precision_and_leaves_no_trace() {
    let json = r#"{"z":1.50,"c":[{"v":1,"s":2},{"s":3},7],"a":{"s":1},"o":{ "p": [] }}"#;
    let seen = projected_text(&[("", "o,a.b,c.v,z")], json);
    assert_eq!(seen.unwrap(), r#"{"z":1.50,"c":[{"v":1}],"o":{"p":[]}}"#);
}

#[test]
fn overlapping_grants_give_the_fields_of_all_that_match() {
    let grants = [("a > 0", "a"), ("b > 0", "b"), ("c = 1", "")];
    assert_eq!(projected_text(&grants, r#"{"a":1,"b":1,"c":0}"#).unwrap(), r#"{"a":1,"b":1}"#);
    assert_eq!(projected_text(&grants, r#"{"a":0,"b":1,"c":0}"#).unwrap(), r#"{"b":1}"#);
    assert_eq!(projected_text(&grants, r#"{"a":0,"b":1,"c":1}"#).unwrap(), r#"{"a":0,"b":1,"c":1}"#);
    assert_eq!(projected_text(&grants, r#"{"a":0,"b":0,"c":0}"#), None);
}

#[test]
fn a_field_list_hides_topic_time_metadata_and_opaque_events() {
    let time = "2024-05-01".parse().unwrap();
    let whole = event(r#"{"a":1}"#).with_time(time).with_topic("t").unwrap().with_metadata("k", "v").unwrap();
    assert_eq!(project(&View::new([scope("", "a")]), &whole), Some(event(r#"{"a":1}"#)));
    assert_eq!(project(&View::new([scope("", "$time")]), &whole), Some(event("{}").with_time(time)));
    assert_eq!(project(&View::new([scope("", "a")]), &Event::opaque("a").unwrap()), None);
}

#[test]
fn a_publisher_is_held_to_its_filter_and_fields() {
    let allowed = View::new([scope("site = 'north'", "site,m.v")]);
    let admits = |json| allowed.admits(&ParsedEvent::new(&event(json)));
    assert!(admits(r#"{"site":"north","m":[{"v":1}]}"#));
    assert!(!admits(r#"{"site":"south"}"#));
    assert!(!admits(r#"{"site":"north","m":[{"w":1}]}"#));
}

#[test]
fn a_subscriber_checks_what_it_can_see_of_a_publishers_grant_and_learns_no_more() {
    let allowed = View::new([scope("site = 'north' AND ward = 'secret'", "")]);
    let check = allowed.checkable_in(&View::new([scope("", "site")]));
    assert_eq!(check.to_string(), "all fields where site = 'north'");
    assert_eq!(allowed.checkable_in(&View::full()), allowed);
}

#[test]
fn the_subscribers_check_never_rejects_an_honest_event() {
    let (numeric, textual) = (["n", "c.n", "c.value"], ["s", "c.s"]);
    let mut with_a_filter_left = 0;
    for seed in 0..4000 {
        let mut rng = Rng::with_seed(seed);
        let mut random_fields =
            || (0..3).map(|_| pick(&mut rng, &["n", "s", "c", "c.n", "c.s"])).collect::<Vec<_>>().join(",");
        let reader = View::new([scope("", &random_fields()), scope("n > 0", &random_fields())]);
        let mut filter = random_filter(&mut rng, &numeric, &textual, 2);
        if rng.u8(..3) == 0 {
            filter = format!("{}ANY(c, {})", pick(&mut rng, &["", "NOT "]), random_filter(&mut rng, &["n"], &["s"], 1));
        }
        let allowed = View::new([scope(&filter, pick(&mut rng, &["", "", "n,s,c.n,c.s,c.value"]))]);
        let check = allowed.checkable_in(&reader);
        with_a_filter_left += usize::from(check.scopes()[0].filter.is_some());
        for _ in 0..10 {
            let mut members = random_members(&mut rng, &["n", "s"]);
            let element = |_| format!("{{{}}}", random_members(&mut rng, &["n", "value", "s"]).join(","));
            let elements: Vec<String> = (0..seed % 3).map(element).collect();
            members.push(format!("\"c\":[{}]", elements.join(",")));
            let json = format!("{{{}}}", members.join(","));
            if allowed.admits(&ParsedEvent::new(&event(&json))) {
                let seen = project(&reader, &event(&json)).unwrap();
                assert!(check.admits(&ParsedEvent::new(&seen)), "seed {seed}: {allowed} | {reader} | {check} | {json}");
            }
        }
    }
    assert!(with_a_filter_left > 500);
}

#[test]
fn comparing_two_huge_arrays_is_unknown() {
    let arrays = |length| format!(r#"{{"a":[{0}1],"b":[{0}1]}}"#, "0,".repeat(length));
    assert!(matches("a = b", &arrays(1000)));
    assert!(!matches("a = b OR NOT a = b", &arrays(2000)));
}

#[test]
fn a_narrower_scope_cannot_probe_what_the_wider_one_hides() {
    let pseudonyms = Some(Pseudonyms::new("subject".parse().unwrap()));
    let outer = Scope { pseudonyms, ..scope("", "id,subject,meds.name") };
    for (filter, fields) in [("id <> 3", "subject"), ("meds.name = 'x'", ""), ("ANY(meds, name LIKE 'x%')", "id")] {
        assert!(outer.narrowed_by(&scope(filter, fields)).is_some(), "{filter}");
    }
    for filter in ["ANY(meds, name IS NULL)", "meds.name IS NULL", "meds.name <> 'x'", "subject.born > 1", "dose = 1"] {
        assert_eq!(outer.narrowed_by(&scope(filter, "")), None, "{filter}");
    }
    assert_eq!(outer.narrowed_by(&scope("", "subject.born")), None);
}

fn found(index: &mut MatchIndex<usize>, event: &Event) -> Vec<usize> {
    let (mut found, mut scanned) = (Vec::new(), Vec::new());
    index.find(&ParsedEvent::new(event), |owner| found.push(*owner));
    index.scan(&ParsedEvent::new(event), |owner| scanned.push(*owner));
    [&mut found, &mut scanned].into_iter().for_each(|owners| owners.sort_unstable());
    assert_eq!(found, scanned);
    found
}

#[test]
fn the_index_agrees_with_the_filters_themselves_as_they_come_and_go() {
    for seed in 0..4 {
        let (mut rng, mut index, mut indexed) =
            (Rng::with_seed(seed), MatchIndex::default(), std::collections::BTreeMap::new());
        let inner = |rng: &mut Rng| format!("{{{}}}", random_members(rng, &["n", "s"]).join(","));
        for owner in 0..3000 {
            let mut part =
                |depth| random_filter(&mut rng, &["n", "value", "c.n", "ns"], &["date", "c.s", "$topic"], depth);
            let text = match owner % 4 {
                0 => part(3),
                1 => format!("{} AND {} AND {}", part(0), part(0), part(1)),
                2 => format!("n = {} AND date = 'a' AND {}", owner % 3, part(0)),
                _ => format!("ANY(c, {})", random_filter(&mut rng, &["n"], &["s"], 1)),
            };
            let filter: Filter = text.parse().unwrap();
            indexed.insert(owner, (index.insert(Some(&filter), owner), filter));
            if let Some((slot, _)) = indexed.remove(&rng.usize(..=2 * owner)) {
                index.remove(slot);
            }
            if owner % 30 == 0 {
                let mut members = random_members(&mut rng, &["n", "value", "date"]);
                let objects: Vec<String> = (0..rng.u8(..4)).map(|_| inner(&mut rng)).collect();
                let numbers: Vec<&str> = (0..rng.u8(..3)).map(|_| pick(&mut rng, &NUMBERS)).collect();
                members.push(format!(r#""c":[{}],"ns":[{}]"#, objects.join(","), numbers.join(",")));
                let event =
                    event(&format!("{{{}}}", members.join(","))).with_topic(pick(&mut rng, &TEXTS[1..])).unwrap();
                let expected: Vec<usize> =
                    indexed.iter().filter(|(_, (_, filter))| filter.matches(&event)).map(|(owner, _)| *owner).collect();
                assert_eq!(found(&mut index, &event), expected, "seed {seed}");
                assert!(owner < 1000 || (expected.len() > 50 && expected.len() < indexed.len() * 3 / 4));
            }
        }
        indexed.into_values().for_each(|(slot, _)| _ = index.remove(slot));
        assert!(index.is_empty() && found(&mut index, &event(r#"{"n":1}"#)).is_empty());
    }
}

#[test]
fn the_index_runs_no_more_filters_when_there_are_more_that_do_not_match() {
    let shapes = [
        "id = #",
        "kind = 'meter' AND id = #",
        "id BETWEEN # AND #.5",
        "kind = 'meter' AND id >= # AND id < #.5",
        "id > #",
        "id <= -#",
        "site LIKE 'plant/#/%'",
        "(id = # OR site IN ('plant/#/a', 'x')) AND kind <> 'pump'",
        "NOT (NOT id = # OR kind = 'pump')",
        "ANY(parts, id = # AND kind IS NULL)",
    ];
    let event = event(r#"{"kind":"meter","id":7,"site":"plant/7/a","parts":[{"id":7}]}"#);
    for shape in shapes {
        let (mut index, mut matches) = (MatchIndex::default(), 0);
        for number in 0..2000 {
            index.insert(Some(&shape.replace('#', &number.to_string()).parse().unwrap()), ());
        }
        index.find(&ParsedEvent::new(&event), |()| matches += 1);
        assert!(index.tried() <= matches + 1 && (matches > 0 || shape.contains('-')), "{shape}: {}", index.tried());
    }
}
