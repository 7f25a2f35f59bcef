//! Staged faults, and the cause that `doctor` names for each.

use std::process::Command;

use serde_json::Value;

use crate::harness::{Domain, Output, eventually};

fn published() -> Domain {
    let domain = Domain::new("", &["bob"]);
    domain.publish("alice", "{\"city\":\"Oslo\",\"temp\":4}\n");
    domain
}

#[track_caller]
fn assert_cause(output: Output, cause: &str, words: &str) {
    assert_eq!(output.json()["cause"], cause, "{}", output.stdout);
    assert!(!output.stdout.contains("Oslo") && output.stderr.contains("help: "), "{}", output.stdout);
    output.says(words);
}

#[test]
fn a_sound_system_has_no_fault_in_any_home() {
    let domain = published();
    for home in ["admin", "alice", "bob", "relay"] {
        assert_eq!(domain.run(home, "doctor s --json", 0).json()["cause"], Value::Null);
    }
    domain.run("bob", "doctor s --where `temp < 5`", 0).says("no fault");
}

#[test]
fn a_publisher_that_is_running_draws_no_warning() {
    let domain = Domain::new("", &["bob"]);
    let (bob, mut alice) = (domain.start("bob", "sub s"), domain.start("alice", "pub s"));
    alice.feed("{}\n");
    bob.await_lines(1);
    for home in ["alice", "bob"] {
        let report = domain.run(home, "doctor s", 0).stdout;
        assert!(!report.contains("warning"), "{report}");
    }
}

#[test]
fn a_relay_or_an_authority_that_cannot_be_reached() {
    let mut domain = published();
    domain.relay = None;
    for home in ["alice", "bob"] {
        assert_cause(domain.run(home, "doctor s --json", 4), "reachability", &domain.host);
    }
    domain.authority = None;
    assert_cause(domain.run("bob", "doctor --json", 4), "reachability", "sealbus serve");
}

#[test]
fn a_lease_that_has_ended() {
    let mut domain = Domain::new("--lease 1s", &["bob"]);
    domain.run("bob", "status", 0);
    domain.authority = None;
    eventually(|| "the lease to end".into(), || domain.run("bob", "status", 0).stdout.contains("(ended)"));
    assert_cause(domain.run("bob", "doctor s --json", 4), "lease", "ended at");
}

#[test]
fn a_grant_that_is_missing_or_came_too_late() {
    let domain = published();
    domain.enrol("carol", "");
    assert_cause(domain.run("carol", "doctor s --json", 3), "grant", "sealbus grant carol subscribe s");
    domain.admin("grant carol subscribe s");
    assert_cause(domain.run("carol", "doctor s --json", 3), "grant", "--history");
    domain.admin("revoke carol");
    assert_cause(domain.run("carol", "doctor --json", 3), "grant", "revoked");
}

#[test]
fn two_relays_with_no_link_between_them() {
    let mut domain = published();
    domain.add_relays("island");
    domain.admin("attach bob --at island");
    assert_cause(domain.run("bob", "doctor s --json", 4), "route", "a link must join them");
}

#[test]
fn a_key_that_has_not_arrived() {
    let mut domain = published();
    domain.run("bob", "status", 0);
    domain.admin("rotate s");
    domain.publish("alice", "{}\n");
    domain.authority = None;
    // The first event still opens, and must not pass for proof that all is well.
    assert_cause(domain.run("bob", "doctor s --json", 1), "key", "key 2 of view 0");
}

#[test]
fn a_filter_that_matches_nothing() {
    let domain = published();
    assert_cause(domain.run("bob", "doctor s --json --where `temp > 30`", 1), "filter", "none of 1 event");
    assert_cause(domain.run("bob", "doctor s --json --where `tmep > 3`", 1), "filter", "the field tmep");
    domain.enrol("carol", "");
    domain.admin("grant carol subscribe s --where `temp > 30`");
    domain.publish("alice", "{\"temp\":4}\n");
    assert_cause(domain.run("carol", "doctor s --json", 1), "filter", "sealbus doctor s");
}

#[test]
fn a_stream_on_which_nobody_has_published() {
    assert_cause(Domain::new("", &["bob"]).run("bob", "doctor s --json", 1), "events", "nobody has published");
}

#[test]
#[ignore = "needs faketime"]
fn a_clock_that_is_wrong() {
    let domain = published();
    let mut command = Command::new("faketime");
    command.args([
        "--exclude-monotonic",
        "-f",
        "+3h",
        env!("CARGO_BIN_EXE_sealbus"),
        "--home",
        "bob",
        "doctor",
        "s",
        "--json",
    ]);
    assert_cause(domain.launch(&mut command, "doctor".into()).exits(1), "clock", "3h ahead of");
}
