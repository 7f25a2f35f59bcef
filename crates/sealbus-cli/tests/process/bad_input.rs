//! Mistakes, and what is said about them.

use crate::harness::{Domain, numbered};

#[test]
fn a_bad_row_stops_pub_with_its_place_and_resume_goes_on_once_it_is_corrected() {
    let domain = Domain::new("", &["bob"]);
    domain.write("f.csv", "n\n0\n1\n2,extra\n3\n");
    let refused = domain.run("alice", "pub s f.csv", 2);
    refused
        .says("f.csv, line 4: the header has 1 cell, but this row has 2")
        .says("2 events published before")
        .says("--skip-bad");

    domain.write("f.csv", "n\n0\n9\n2\n3\n");
    domain.run("alice", "pub s f.csv --resume", 2).says("no longer begins with");
    domain.write("f.csv", "n\n0\n1\n2\n3\n");
    domain.run("alice", "pub s f.csv --resume", 0).says("resuming after 2 events");
    domain.run("alice", "pub s f.csv --resume", 0).says("published 0 events");
    assert_eq!(domain.history("bob"), numbered(0..4));
}

#[test]
fn skip_bad_sets_bad_lines_aside() {
    let domain = Domain::new("", &["bob"]);
    let deep = format!("{}1{}", "{\"a\":".repeat(65), "}".repeat(65));
    let large = format!("{{\"a\":\"{}\"}}", "x".repeat(1 << 20));
    domain.write("f.jsonl", format!("{{\"n\":0}}\n{{\"n\":oops}}\n{deep}\n[1]\n{large}\n{{\"n\":1}}\n"));
    let output = domain.run("alice", "pub s f.jsonl --skip-bad", 0).says("line 2: invalid JSON at column 6");
    let output =
        output.says("line 3: the JSON is nested deeper").says("line 5: the object is larger than the limit of 1 MiB");
    let aside = output.stderr.lines().find_map(|line| line.strip_prefix("set 4 bad lines aside in ")).unwrap();
    assert!(
        std::fs::read_to_string(domain.path(aside)).unwrap().starts_with(&format!("{{\"n\":oops}}\n{deep}\n[1]\n"))
    );
    assert!(!output.stderr.contains("oops"));
    assert_eq!(domain.history("bob"), numbered(0..2));
}

#[test]
fn an_event_of_exactly_the_limit_reaches_every_view() {
    let domain = Domain::new("", &[]);
    for number in 0..3 {
        domain.admin(&format!("grant role:r{number} subscribe s --where `a <> '{number}'`"));
    }
    domain.enrol("bob", "--role r2");
    let largest = format!("{{\"a\":\"{}\"}}\n", "x".repeat((1 << 20) - 8));
    domain.publish("alice", &largest);
    assert!(domain.history("bob") == largest && domain.history("admin") == largest);
}

#[test]
fn wrong_usage_exits_2_and_says_what_to_do() {
    let domain = Domain::new("", &["bob"]);
    let oversized = format!("sub s --where `a IN ({}1)`", "1,".repeat(9000));
    for (home, arguments, message) in [
        ("bob", "sub s --where `a = = 1`", "at column 5: expected an expression, found: =\n    a = = 1\n        ^"),
        ("bob", &oversized, "limit of 8 KiB"),
        ("bob", "sub s --durable ../x", "not a valid durable name"),
        ("relay", "grants", "not an authority's home"),
        ("bob", "relay", "--kind relay"),
        ("nobody", "sub s", "sealbus join"),
        ("alice", "pub s missing.csv", "cannot read missing.csv"),
        ("admin", "grant bob subscribe s --fields a,,b", "--fields, at column 3"),
        ("admin", "grant bob subscribe s --where `day >= '2024-5'`", "column 8"),
        ("admin", "grant bbo subscribe s", "sealbus invite bbo"),
        ("admin", "grant bob subscribe t", "sealbus stream add t"),
        ("admin", "grant bob@clinic subscribe s", "clinic is not a peer"),
        ("admin", "grant relay subscribe s", "is a relay"),
        ("admin", "grant bob subscribe s --until 2001-01-01", "already have expired"),
        ("admin", "revoke admin", "cannot be"),
        ("admin", "stream add s", "already exists"),
        ("admin", "stream add t --stack none", "`sealbus module list` lists them"),
        ("admin", "stream add t --retain 10", "with a unit"),
        ("admin", "sub t", "no stream named t"),
    ] {
        domain.run(home, arguments, 2).says(message);
    }
}

#[test]
fn a_denied_action_exits_3_and_names_the_grant_that_would_allow_it() {
    let domain = Domain::new("", &["bob"]);
    domain.run("bob", "pub s", 3).says("sealbus grant bob publish s");
    domain.run("alice", "sub s", 3).says("sealbus grant alice subscribe s");
    domain.admin("grant alice publish s --where `n < 2` --replace");
    domain.write("f.jsonl", numbered(0..4));
    let refusal = domain.run("alice", "pub s f.jsonl", 3).says("line 3").says("2 events published").stderr;
    assert!(refusal.contains("sealbus doctor s") && !refusal.contains("sealbus grant"), "{refusal}");
    assert_eq!(domain.history("bob"), numbered(0..2));
}

#[test]
fn text_that_looks_like_sql_stays_text() {
    let (domain, text) = (Domain::new("", &["bob"]), "x'); DROP TABLE records; --");
    let filter = format!("note = '{}'", text.replace('\'', "''"));
    domain.admin(&format!("grant bob subscribe s --replace --where `{filter}`"));
    let event = format!("{{\"note\":\"{text}\"}}\n");
    domain.publish("alice", &format!("{event}{{\"note\":\"x\"}}\n"));
    assert_eq!(domain.history("bob"), event);
    assert_eq!(domain.admin("grants s --json").json()[1]["where"], filter);
}
