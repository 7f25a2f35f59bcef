//! Idle publishers, lost logs, sleeping processes and wrong clocks, mostly while the authority is down.

use std::fs;
use std::time::Duration;

use rustix::process::Signal;

use crate::harness::{Domain, eventually, numbered};

#[test]
fn an_idle_publisher_hears_of_a_narrowing_from_its_relay() {
    let mut domain = Domain::new("", &["bob"]);
    domain.run("alice", "status", 0);
    domain.admin("grant bob subscribe s --fields n --replace").says("yet to hear of this on s: alice");
    domain.run("bob", "status", 0);
    domain.authority = None;
    domain.publish("alice", "{\"n\":0,\"ssn\":\"hidden\"}\n");
    assert_eq!(domain.history("bob"), numbered(0..1));
}

#[test]
fn an_idle_publisher_seals_for_a_new_reader_and_not_for_a_revoked_one() {
    let mut domain = Domain::new("", &["eve"]);
    domain.enrol("carol", "");
    domain.run("alice", "status", 0);
    domain.admin("grant carol subscribe s");
    domain.admin("revoke eve").says("yet to hear of this on s: alice");
    let carol = domain.start("carol", "sub s");
    domain.authority = None;
    domain.publish("alice", &numbered(0..1));
    carol.assert_got_all(1);
}

#[test]
fn a_run_that_the_authority_never_heard_of_is_missed_when_its_log_is_lost() {
    let mut domain = Domain::new("", &["bob"]);
    domain.publish("alice", &numbered(0..1));
    domain.run("bob", "sub s --from start --durable place --no-follow", 0);
    domain.authority = None;
    domain.publish("alice", &numbered(1..2));
    domain.relay = None;
    fs::remove_dir_all(domain.path("relay/logs")).unwrap();
    domain.relay = Some(domain.start("relay", "relay"));
    domain.publish("alice", &numbered(2..3));
    assert_eq!(domain.run("bob", "sub s --durable place --no-follow", 5).says("gap").stdout, numbered(2..3));
}

#[test]
fn a_stream_that_moves_keeps_the_runs_that_the_authority_never_heard_of() {
    let mut domain = Domain::new("", &["bob"]);
    domain.add_relays("second");
    domain.link("relay-second");
    domain.run("alice", "status", 0);
    domain.authority = None;
    domain.publish("alice", &numbered(0..1));
    domain.serve_again();
    domain.await_status("processes", "second", "/connected", true);
    domain.admin("stream set s --relay second");
    eventually(|| "the earlier log".into(), || domain.history("bob") == numbered(0..1));
}

#[test]
fn a_cutoff_covers_what_a_relay_holds_that_was_away_at_the_revocation() {
    let mut domain = Domain::new("", &["bob"]);
    domain.add_relays("second");
    domain.link("relay-second");
    domain.admin("attach alice --at relay --at second");
    domain.relays.clear();
    domain.publish("alice", &numbered(0..1));
    domain.start_relay("second", "");
    domain.relay = None;
    domain.admin("revoke alice");
    domain.relay = Some(domain.start("relay", "relay"));
    let bob = domain.start("bob", "sub s --from start");
    bob.assert_got_all(1);
}

#[test]
fn processes_that_wake_after_their_lease_ask_the_authority_and_keep_their_input() {
    let domain = Domain::new("--lease 2s", &["bob"]);
    let (bob, mut alice) = (domain.start("bob", "sub s"), domain.start("alice", "pub s"));
    alice.feed(&numbered(0..10));
    bob.await_lines(10);
    [&bob, &alice].iter().for_each(|process| process.signal(Signal::STOP));
    alice.feed(&numbered(10..20));
    std::thread::sleep(Duration::from_secs(3));
    [&bob, &alice].iter().for_each(|process| process.signal(Signal::CONT));
    alice.exits(0);
    bob.assert_got_all(20);
}

#[test]
#[ignore = "needs faketime"]
fn a_durable_subscription_outlives_a_correction_of_the_authoritys_clock() {
    let mut domain = Domain::new("", &["bob"]);
    domain.set_clock("admin", "+1h");
    domain.authority = None;
    domain.serve_again();
    domain.run("bob", "sub s --durable place --no-follow", 0);
    domain.set_clock("admin", "+0");
    eventually(|| domain.alarms(), || domain.alarms().contains("clock jumped back"));
    domain.publish("alice", &numbered(0..5));
    assert_eq!(domain.run("bob", "sub s --durable place --no-follow", 0).stdout, numbered(0..5));
}

#[test]
#[ignore = "needs faketime"]
fn a_fast_subscriber_and_a_slow_publisher_lose_nothing_while_the_authority_is_down() {
    let mut domain = Domain::new("", &["bob"]);
    domain.publish("alice", "{}\n");
    domain.run("bob", "status", 0);
    domain.authority = None;
    domain.set_clock("bob", "+1h");
    domain.set_clock("alice", "-3650d");
    let bob = domain.start("bob", "sub s --durable place");
    domain.publish("alice", &numbered(0..5));
    bob.await_words("backdated");
    bob.assert_got_all(5);
    domain.serve_again();
    domain.set_clock("bob", "+0");
    domain.publish("alice", &numbered(5..10));
    assert_eq!(domain.run("bob", "sub s --durable place --no-follow", 0).stdout, numbered(5..10));
}

#[test]
#[ignore = "needs faketime"]
fn a_publisher_goes_on_when_its_slow_clock_is_corrected() {
    let domain = Domain::new("", &["bob"]);
    domain.set_clock("alice", "-1h");
    let (bob, mut alice) = (domain.start("bob", "sub s"), domain.start("alice", "pub s"));
    alice.feed(&numbered(0..5));
    bob.await_lines(5);
    domain.set_clock("alice", "+0");
    alice.feed(&numbered(5..10));
    alice.exits(0);
    bob.assert_got_all(10);
}

#[test]
#[ignore = "needs faketime"]
fn certificates_from_a_fast_authority_are_replaced_once_its_clock_is_corrected() {
    let mut domain = Domain::new("", &["bob"]);
    domain.set_clock("admin", "+5d");
    domain.authority = None;
    domain.serve_again();
    let renewals = |domain: &Domain| domain.admin("audit log").stdout.matches("relay@acme was certified until").count();
    eventually(|| domain.admin("audit log").stdout, || renewals(&domain) == 1);
    domain.set_clock("admin", "+0");
    eventually(|| domain.admin("audit log").stdout, || renewals(&domain) == 2);
    eventually(|| "the relay's new certificate".into(), || domain.spawn("alice", "doctor s").exit_code() == 0);
    domain.publish("alice", &numbered(0..5));
    assert_eq!(domain.history("bob"), numbered(0..5));
}

#[test]
#[ignore = "needs faketime"]
fn a_slow_clock_that_is_corrected_during_an_outage_does_not_end_the_lease() {
    let mut domain = Domain::new("", &["bob"]);
    domain.set_clock("alice", "-3d");
    domain.publish("alice", &numbered(0..1));
    domain.run("bob", "status", 0);
    domain.authority = None;
    domain.set_clock("alice", "+0");
    domain.publish("alice", &numbered(1..2));
    assert_eq!(domain.history("bob"), numbered(0..2));
}

#[test]
fn resuming_repeats_nothing_that_a_killed_publisher_left_waiting_at_a_relay() {
    let domain = Domain::new("--bandwidth 100KB/s", &["bob"]);
    domain.write("in.jsonl", numbered(0..20_000));
    let (bob, alice) = (domain.start("bob", "sub s"), domain.spawn("alice", "pub s in.jsonl"));
    bob.await_lines(1);
    drop(alice);
    domain.run("alice", "pub s in.jsonl --resume", 0);
    bob.assert_got_all(20_000);
}
