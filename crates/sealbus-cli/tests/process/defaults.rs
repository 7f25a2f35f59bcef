//! Under default settings, a grant lets through only what its author meant.

use std::fs;

use sealbus::{Client, StartAt, SubscribeOptions};
use serde_json::Value;

use crate::brokers::SIMULATED;
use crate::harness::{Domain, eventually, files_under, numbered};

fn relayed_and_brokered() -> [Domain; 2] {
    let brokered = Domain::serving("").with_broker("trusted", "").with_stream("--mode broker --trust-broker", &[]);
    [Domain::new("", &[]), brokered]
}

/// `acme`, with the stream `s` and its publisher `alice`, and its peer `clinic`.
fn peered() -> (Domain, Domain) {
    let (acme, clinic) = (Domain::named("acme", "").with_publisher(), Domain::named("clinic", ""));
    acme.invite_peer(&clinic, "clinic", "");
    (acme, clinic)
}

/// Reads the history of `s@acme`, once a change has reached the member's domain and `sub` exits with this code.
fn foreign_history(domain: &Domain, home: &str, exit_code: i32) -> String {
    const READ: &str = "sub s@acme --from start --no-follow";
    eventually(|| format!("{home} to exit {exit_code}"), || domain.spawn(home, READ).exit_code() == exit_code);
    domain.run(home, READ, exit_code).stdout
}

fn with_meta(domain: &Domain, home: &str, flags: &str) -> Vec<Value> {
    let output = domain.run(home, &format!("sub s --no-follow --meta {flags}"), 0);
    output.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn holds(domain: &Domain, home: &str, text: &str) -> bool {
    let contains = |bytes: Vec<u8>| bytes.windows(text.len()).any(|window| window == text.as_bytes());
    files_under(&domain.path(home)).iter().filter_map(|path| fs::read(path).ok()).any(contains)
}

#[test]
fn a_device_cannot_speak_for_another_and_is_not_advised_to_lift_its_limit() {
    let domain = Domain::new("", &[]);
    domain.enrol("pump", "");
    domain.admin("grant pump publish s --where `unit = 'p-one'`");
    domain.write("both.jsonl", r#"{"unit":["p-two","p-one"]}"#);
    let refused = domain.run("pump", "pub s both.jsonl", 3).says("outside its grants");
    assert!(!refused.stderr.contains("sealbus grant") && !refused.stderr.contains("p-one"), "{}", refused.stderr);
    assert!(domain.run("pump", "doctor s", 0).stdout.contains("unit = 'p-one'"));
    assert_eq!(domain.history("admin"), "");
}

#[test]
fn pseudonyms_need_a_field_list_and_withhold_what_they_miss() {
    for domain in relayed_and_brokered() {
        domain.enrol("study", "");
        domain.run("admin", "grant study subscribe s --pseudonym who.id", 2).says("--fields '*'");
        assert_eq!(domain.admin("grants --json").json().as_array().unwrap().len(), 1);
        domain.admin("grant study subscribe s --fields * --pseudonym who.id");
        domain.publish("alice", "{\"who.id\":\"ada\"}\n{\"who\":\"ada\"}\n{\"who\":{\"id\":\"ada\"},\"v\":1}\n");
        domain.publish("alice", "{\"who\":{\"id\":null,\"ID\":\"ada\"}}\n");
        let seen = domain.history("study");
        assert!(seen.lines().count() == 1 && seen.contains("\"v\":1") && !seen.contains("ada\""), "{seen}");
        domain.write("policy.toml", domain.admin("export").stdout);
        domain.admin("apply policy.toml").says("already as the file says");
    }
}

#[test]
fn a_pseudonymous_reader_gets_a_stable_label_in_place_of_each_publishers_name() {
    for domain in relayed_and_brokered() {
        for (reader, fields) in [("one", "v"), ("other", "v"), ("trusted", "v,$publisher")] {
            domain.enrol(reader, "");
            domain.admin(&format!("grant {reader} subscribe s --fields {fields} --pseudonym who"));
        }
        for home in ["alice", "admin", "alice"] {
            domain.publish(home, "{\"who\":1,\"v\":1}\n");
            domain.admin("rotate s");
        }
        let names = |reader| {
            Vec::from_iter(with_meta(&domain, reader, "--from start").iter().map(|one| one["publisher"].to_string()))
        };
        let [one, other, trusted] = ["one", "other", "trusted"].map(names);
        assert!(one[0] == one[2] && one[0] != one[1] && one[0] != other[0] && one[0].contains("publisher-"), "{one:?}");
        assert_eq!(trusted, ["\"alice\"", "\"admin\"", "\"alice\""]);
        assert!(!holds(&domain, "one", "alice") && holds(&domain, "trusted", "alice"));
        // A later grant that shows names does not put them beside the earlier pseudonyms.
        domain.admin("grant one subscribe s --fields v,$publisher --pseudonym who --replace");
        domain.publish("alice", "{\"who\":2,\"v\":2}\n");
        let later = with_meta(&domain, "one", "--from start");
        assert!(later.len() == 1 && later[0]["publisher"] == "alice", "{later:?}");
    }
}

#[test]
fn an_event_has_one_id_on_every_delivery_and_no_other_has_it() {
    for domain in relayed_and_brokered() {
        domain.enrol("bob", "");
        domain.admin("grant bob subscribe s --where `n > 0`");
        (0..2).for_each(|_| domain.publish("alice", &numbered(0..4)));
        let ids = |home, flags| Vec::from_iter(with_meta(&domain, home, flags).iter().map(|one| one["id"].to_string()));
        let all = ids("bob", "--from start");
        assert_eq!(ids("bob", "--from start --where n=3"), [all[2].clone(), all[5].clone()]);
        let distinct: std::collections::BTreeSet<String> =
            all.into_iter().chain(ids("admin", "--from start")).collect();
        assert_eq!(distinct.len(), 6 + 8);
        let runs = Vec::from_iter(with_meta(&domain, "admin", "--from start").iter().map(|one| one["run"].to_string()));
        assert!(runs[0] == runs[3] && runs[3] != runs[4]);
    }
}

#[test]
fn a_publisher_is_told_no_view_that_it_cannot_reach_and_prints_no_filter() {
    let domain = Domain::new("", &["ward"]);
    domain.enrol("lab", "");
    domain.admin("grant lab publish s --where `site = 'lab'`");
    domain.admin("grant ward subscribe s --replace --where `site = 'ward' AND mrn = 'hidden-one'`");
    (0..12).for_each(|n| _ = domain.admin(&format!("grant role:r{n} subscribe s --where `mrn = 'tested-{n}'`")));
    domain.write("in.jsonl", r#"{"site":"lab","mrn":"tested-1"}"#);
    let said = domain.run("lab", "pub s in.jsonl --json", 0).says("1 to 12 other views, of which 11 got none");
    assert!(said.stderr.lines().count() < 6 && !(said.stderr + &said.stdout).contains("tested-"));
    assert!(!holds(&domain, "lab", "hidden-one") && holds(&domain, "lab", "tested-1"));
    // The run still accounts for itself in the view that it cannot reach.
    assert_eq!(domain.run("ward", "sub s --from start --no-follow", 0).stdout, "");
}

#[test]
fn no_change_tells_a_foreign_publisher_a_constant_or_a_key_unless_it_is_trusted() {
    let (acme, clinic) = peered();
    clinic.enrol("bot", "");
    let secret = "grant role:police subscribe s --where `mrn = 'M-1'`";
    acme.admin(secret);
    acme.run("admin", "grant bot@clinic publish s --where `site = 'lab'`", 2).says("--trust-foreign-publishers");
    acme.admin("revoke role:police");
    acme.admin("grant bot@clinic publish s --where `site = 'lab'`");
    acme.admin("grant role:police subscribe s --where `site = 'ward' AND mrn = 'M-1'`");
    let before = acme.admin("export").stdout;
    acme.run("admin", secret, 2).says("filter's constants");
    acme.run("admin", "grant role:study subscribe s --fields v --pseudonym mrn", 2).says("pseudonym key");
    acme.run("admin", "grant clinic publish s", 2);
    assert_eq!(acme.admin("export").stdout, before);
    acme.admin("stream set s --trust-foreign-publishers");
    acme.admin(secret);
    acme.run("admin", "stream set s --trust-foreign-publishers=no", 2).says("role:police");

    acme.admin(&format!("stream add b {SIMULATED}"));
    acme.admin("grant bot@clinic publish b");
    acme.admin("grant role:police subscribe b --where `mrn = 'M-1'`");
    acme.run("admin", "stream set b --mode relay", 2).says("role:police");
}

#[test]
fn a_partner_cannot_add_a_filter_that_a_third_domain_would_be_told() {
    let (acme, clinic) = peered();
    let lab = Domain::named("lab", "");
    acme.invite_peer(&lab, "lab", "");
    clinic.enrol("nurse", "");
    acme.admin("grant role:bots@lab publish s");
    acme.admin("grant clinic subscribe s");
    eventually(
        || "the grant".into(),
        || clinic.spawn("admin", "grant nurse subscribe s@acme --fields n").exit_code() == 0,
    );
    clinic.run("admin", "grant nurse subscribe s@acme --where `mrn = 'M-1'`", 2).says("a third domain");
}

#[test]
fn narrowing_takes_the_wider_past_back_and_tells_only_those_who_lose_by_it() {
    for domain in relayed_and_brokered() {
        domain.enrol("bob", "");
        domain.admin("grant bob subscribe s --fields n,ssn");
        domain.run("bob", "sub s --durable behind --no-follow", 0);
        domain.publish("alice", "{\"n\":0,\"ssn\":1}\n");
        domain.run("bob", "sub s --from start --durable level --no-follow", 0);
        domain.admin("grant bob subscribe s --fields n,ward --replace");
        domain.publish("alice", "{\"n\":1,\"ssn\":1}\n");
        assert_eq!(domain.history("bob"), numbered(1..2));
        assert_eq!(domain.run("bob", "sub s --durable level --no-follow", 0).stdout, numbered(1..2));
        assert_eq!(domain.run("bob", "sub s --durable behind --no-follow", 5).says("narrowed").stdout, numbered(1..2));

        // What a grant that stays has always covered is still there when an extra one goes.
        let extra = domain.admin("grant bob subscribe s --json").json()["grant"]["id"].clone();
        domain.publish("alice", "{\"n\":2,\"ssn\":1}\n");
        domain.admin(&format!("revoke --grant {extra}"));
        assert_eq!(domain.history("bob"), numbered(1..3));
    }
}

#[test]
fn a_grant_to_a_foreign_member_ends_with_that_member() {
    let (acme, clinic) = peered();
    clinic.enrol("eve", "");
    acme.admin("grant eve@clinic subscribe s --history");
    acme.publish("alice", &numbered(0..1));
    assert_eq!(foreign_history(&clinic, "eve", 0), numbered(0..1));
    clinic.admin("revoke eve");
    fs::remove_dir_all(clinic.path("eve")).unwrap();
    fs::remove_file(clinic.path("eve.invite")).unwrap();
    clinic.enrol("eve", "");
    eventually(|| "the grant to end".into(), || !acme.admin("grants").stdout.contains("eve@clinic"));
    foreign_history(&clinic, "eve", 3);
}

#[test]
fn revoking_a_foreign_member_ends_its_access_by_every_way() {
    let (acme, clinic) = peered();
    ["eve", "fay"].iter().for_each(|name| clinic.enrol(name, "--role nurse"));
    acme.admin("grant role:nurse@clinic subscribe s --fields n");
    acme.admin("grant clinic subscribe s");
    let direct = acme.admin("grant eve@clinic subscribe s --json").json()["grant"]["id"].clone();
    eventually(|| "the grant".into(), || clinic.spawn("admin", "grant eve subscribe s@acme").exit_code() == 0);
    eventually(|| "the grant to cross".into(), || acme.admin("grants").stdout.contains("by clinic"));
    let left = acme.admin(&format!("revoke --grant {direct}")).stdout;
    assert!(left.contains("now has 2 grants") && left.contains("by clinic") && left.contains("role:nurse"), "{left}");
    // A member's own domain can end only its own grants, and says so.
    clinic.admin("grant fay subscribe s@acme");
    let left = clinic.admin("revoke fay s@acme").stdout;
    assert!(!left.contains("no access") && left.contains("role:nurse"), "{left}");

    assert!(acme.admin("revoke eve@clinic").says("readmit").stdout.contains("now has no access"));
    acme.publish("alice", &numbered(0..1));
    foreign_history(&clinic, "eve", 3);
    assert_eq!(foreign_history(&clinic, "fay", 0), numbered(0..1));
    assert!(acme.admin("grants").stdout.contains("eve@clinic is excluded"));
    acme.run("admin", "revoke eev@clinic", 2);
    acme.admin("readmit eve@clinic");
    assert_eq!(foreign_history(&clinic, "eve", 0), "");
}

#[test]
fn a_relay_cannot_tell_two_small_values_apart_by_size() {
    let domain = Domain::new("", &[]);
    let stored = || {
        let logs = files_under(&domain.path("relay"))
            .into_iter()
            .filter(|path| path.extension().is_some_and(|one| one == "log"));
        logs.map(|path| fs::metadata(path).unwrap().len()).sum::<u64>()
    };
    let growth = |value: &str| {
        let before = stored();
        domain.publish("alice", &format!("{{\"result\":{value}}}\n"));
        stored() - before
    };
    growth("0");
    assert_eq!(growth("true"), growth("\"not detected\""));
    domain.admin("stream set s --stack ml-dsa-65").says("stack pad,aes-256-gcm,ml-dsa-65");
    domain.admin("stream set s --stack aes-256-gcm").says("exact size");
    assert_ne!(growth("true"), growth("false"));
}

#[test]
fn preview_pub_and_doctor_say_why_a_test_was_unknown_for_every_event() {
    let domain = Domain::new("", &["bob"]);
    let (filter, cause) = ("--where `day >= '2031-05-15'`", "a test of day was unknown for every event");
    domain.write("days.csv", "day,v\n5/14/2031,1\n5/16/2031,2\n");
    assert_eq!(
        domain.admin(&format!("preview admin s days.csv {filter}")).says(cause).says("--time-field day").stdout,
        ""
    );
    let advised =
        domain.admin("preview admin s days.csv --time-field day --time-format mdy --where `$time >= '2031-05-15'`");
    assert_eq!(advised.stdout.lines().count(), 1);
    domain.admin(&format!("grant role:late subscribe s {filter}"));
    domain.enrol("cy", "--role late");
    assert!(!domain.run("alice", "pub s days.csv", 0).says(cause).stderr.contains("2031-05-15"));
    domain.run("bob", &format!("doctor s {filter}"), 1).says(cause).says("no ISO 8601");
    assert!(domain.admin("doctor s").stdout.contains(cause));

    domain.write("bundle.json", r#"{"entry":[{"code":"a","v":1},{"code":"b","v":2}]}"#);
    let mixed = "--where `entry.code = 'a'` --fields entry.v";
    domain.admin(&format!("preview admin s bundle.json {mixed}")).says("--each entry");
    domain.admin(&format!("grant role:study subscribe s {mixed}"));
    domain.run("alice", "pub s bundle.json", 0).says("tests one element of the array entry");
}

#[test]
fn doctor_prescribes_history_only_where_it_would_help() {
    let domain = Domain::new("", &[]);
    domain.publish("alice", &numbered(0..1));
    ["whole", "part"].iter().for_each(|name| domain.enrol(name, ""));
    domain.admin("grant whole subscribe s");
    domain.admin("grant part subscribe s --fields n --history");
    domain.run("whole", "doctor s", 3).says("--history");
    assert!(!domain.run("part", "doctor s", 3).says("published again").stderr.contains("--history"));
}

#[test]
fn events_with_no_fields_are_counted_for_every_limited_view() {
    for domain in relayed_and_brokered() {
        domain.enrol("bob", "");
        domain.admin("grant bob subscribe s --where `t > 1`");
        domain.admin("grant role:some subscribe s --fields t");
        domain.write("lines.txt", "one\ntwo\n");
        domain.run("alice", "pub s lines.txt --format lines", 0);
        let status = domain.admin("status --json").json();
        let counts =
            Vec::from_iter(status["views"].as_array().unwrap().iter().map(|view| view["withheld"].as_u64().unwrap()));
        assert_eq!(counts, [0, 2, 2]);
        assert_eq!(domain.admin("doctor").stdout.matches("withheld 2 events").count(), 2);
    }
}

#[test]
fn a_mesh_refuses_a_literal_of_the_wrong_type_at_its_column() {
    let domain = crate::mesh::domain("--index kv=int:0..8");
    domain.run("admin", "grant role:r subscribe s --where `kv >= 1 and kv='2'`", 2).says("column 16");
    domain.run("admin", "sub s --where `kv = '2'`", 2).says("column 6");
}

#[test]
fn a_durable_subscriber_is_told_of_a_narrowing_only_if_it_had_events_unread() {
    for domain in relayed_and_brokered() {
        domain.publish("alice", &numbered(0..2));
        domain.enrol("bob", "");
        domain.admin("grant bob subscribe s --history");
        domain.run("bob", "sub s --durable read --from start --count 2", 0);
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            let options = SubscribeOptions::default().durable("unread").start_at(StartAt::Beginning);
            Client::open(domain.path("bob")).await.unwrap().subscribe("s", options).await.unwrap();
        });
        domain.admin("grant bob subscribe s --fields n --replace");
        domain.publish("alice", &numbered(2..3));
        assert_eq!(domain.run("bob", "sub s --durable read --no-follow", 0).stdout, numbered(2..3));
        assert_eq!(domain.run("bob", "sub s --durable unread --no-follow", 5).says("narrowed").stdout, numbered(2..3));
    }
}
