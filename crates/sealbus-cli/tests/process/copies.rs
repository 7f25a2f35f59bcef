//! Streams with several copies, and logs that move from one relay to another.

use std::fs;

use serde_json::Value;

use crate::harness::{Domain, Flow, eventually, numbered};
use crate::logs::{flip_bit, segments};

/// The stream `s` on these relays, with its publisher `alice` and its subscriber `bob`.
fn domain(relays: &str, stream_flags: &str) -> Domain {
    let mut domain = Domain::serving("");
    domain.add_relays(relays);
    domain.admin(&format!("stream add s {stream_flags}"));
    for (member, action) in [("alice", "publish"), ("bob", "subscribe")] {
        domain.enrol(member, "");
        domain.admin(&format!("grant {member} {action} s"));
    }
    domain
}

/// The relays that have a log of `s`, each with its state.
fn logs(domain: &Domain) -> Vec<String> {
    let status = domain.admin("status --json").json();
    let describe = |log: &Value| format!("{} {}", log["relay"].as_str().unwrap(), log["state"].as_str().unwrap());
    status["logs"].as_array().unwrap().iter().map(describe).collect()
}

#[track_caller]
fn await_logs(domain: &Domain, expected: &[&str]) {
    eventually(
        || format!("{expected:?} and no lack of copies in:\n{}", domain.admin("status").stdout),
        || logs(domain) == expected && !domain.alarms().contains("few-copies"),
    );
}

/// Kills a relay, and waits for the authority to miss its copy.
fn lose(domain: &mut Domain, relay: &str) {
    domain.relays.remove(relay);
    // The other copy may have the same alarm, so the relay's name is part of the wait.
    let is_missed = |alarm: &Value| alarm["name"] == relay && alarm["kind"] == "few-copies";
    eventually(
        || domain.alarms(),
        || domain.admin("status --json").json()["alarms"].as_array().unwrap().iter().any(is_missed),
    );
}

fn wipe(domain: &mut Domain, relay: &str) {
    lose(domain, relay);
    fs::remove_dir_all(domain.path(relay).join("logs")).unwrap();
    domain.start_relay(relay, "");
}

#[test]
fn with_two_copies_each_disk_can_be_wiped_in_turn_during_a_stream() {
    let mut domain = domain("east west", "--copies 2");
    let (subscriber, flow) = (domain.start("bob", "sub s"), Flow::at(500, &domain, "alice"));
    for relay in ["east", "west", "east"] {
        subscriber.await_progress();
        wipe(&mut domain, relay);
        await_logs(&domain, &["east ok", "west ok"]);
    }
    subscriber.await_progress();
    let total = flow.finish();
    subscriber.assert_got_all(total);
    assert!(domain.history("bob") == numbered(0..total));
    for relay in ["east", "west"] {
        await_logs(&domain, &["east ok", "west ok"]);
        lose(&mut domain, relay);
        assert!(domain.history("bob") == numbered(0..total), "without {relay}");
        domain.start_relay(relay, "");
    }
}

#[test]
fn a_relay_that_was_away_catches_up_with_the_authority_down() {
    let mut domain = domain("east west", "--copies 2");
    domain.publish("alice", &numbered(0..100));
    assert_eq!(domain.history("bob"), numbered(0..100));
    domain.authority = None;
    domain.relays.remove("east");
    domain.publish("alice", &numbered(100..200));
    domain.start_relay("east", "");
    domain.publish("alice", &numbered(200..300));
    let bytes = |relay| segments(&domain, relay).iter().map(|file| file.metadata().unwrap().len() - 8).sum::<u64>();
    eventually(|| "east to have all that west has".into(), || bytes("east") >= bytes("west"));
    domain.serve_again();
    await_logs(&domain, &["east ok", "west ok"]);
    domain.relays.remove("west");
    assert_eq!(domain.history("bob"), numbered(0..300));
}

#[test]
fn a_read_of_a_copy_that_may_be_behind_says_so() {
    let mut domain = domain("east west", "--copies 2");
    domain.publish("alice", &numbered(0..10));
    assert_eq!(domain.history("bob"), numbered(0..10));
    domain.authority = None;
    domain.relays.remove("east");
    domain.publish("alice", &numbered(10..20));
    domain.relays.remove("west");
    domain.start_relay("east", "");
    assert_eq!(domain.run("bob", "sub s --from start --no-follow", 5).stdout, numbered(0..10));
    domain.serve_again();
    eventually(|| format!("{:?}", logs(&domain)), || logs(&domain) == ["east unchecked", "west away"]);
    domain.run("admin", "revoke west", 2).says("--discard");
    domain.run("admin", "stream set s --copies 1 --relay west", 4).says("not running").says("nothing was changed");
}

#[test]
fn a_spool_that_is_killed_with_one_copy_goes_on_with_the_other() {
    let mut domain = domain("east west", "--copies 2");
    let (subscriber, mut publisher) = (domain.start("bob", "sub s"), domain.start("alice", "pub s --spool 1MiB"));
    publisher.feed(&numbered(0..10));
    subscriber.await_lines(10);
    await_logs(&domain, &["east ok", "west ok"]);
    publisher.kill();
    domain.relays.remove("west");
    domain.write("rest.jsonl", numbered(10..20));
    domain.run("alice", "pub s rest.jsonl --spool 1MiB", 0).says("published 10 events");
    subscriber.await_lines(20);
    assert_eq!(subscriber.kill(), numbered(0..20));
}

#[test]
fn another_copy_mends_damage() {
    let mut domain = domain("east west", "--copies 2");
    (0..5).for_each(|run| domain.publish("alice", &numbered(1000 * run..1000 * (run + 1))));
    await_logs(&domain, &["east ok", "west ok"]);
    lose(&mut domain, "east");
    flip_bit(&segments(&domain, "east")[0], |length| length / 2);
    domain.start_relay("east", "");
    domain.relays["east"].await_words("another copy mends that");
    eventually(|| domain.alarms(), || domain.alarms().contains("log-damaged"));
    await_logs(&domain, &["east ok", "west ok"]);
    domain.relays.remove("west");
    assert!(domain.history("bob") == numbered(0..5000));
}

#[test]
fn a_copy_that_is_added_later_gets_the_past() {
    let mut domain = domain("east west", "--relay east");
    domain.publish("alice", &numbered(0..100));
    domain.admin("stream set s --copies 2");
    await_logs(&domain, &["east ok", "west ok"]);
    domain.relays.remove("east");
    domain.admin("revoke east");
    assert_eq!(domain.history("bob"), numbered(0..100));
    assert!(domain.alarms().contains("too few relays"));
    domain.add_relays("north");
    await_logs(&domain, &["north ok", "west ok"]);
    domain.relays.remove("west");
    assert_eq!(domain.history("bob"), numbered(0..100));
}

#[test]
fn a_relay_that_may_hold_the_only_copy_of_something_needs_discard() {
    let mut domain = domain("east west", "--copies 2");
    domain.add_relays("far");
    domain.admin("attach alice --at far");
    domain.publish("alice", &numbered(0..10));
    await_logs(&domain, &["east ok", "far ok", "west ok"]);
    domain.run("admin", "revoke far", 2).says("--discard");
    domain.authority = None;
    domain.run("admin", "revoke west", 2).says("--discard");
}

#[test]
fn more_copies_than_relays_are_refused_with_the_remedy() {
    let domain = domain("east west", "");
    domain.run("admin", "stream set s --copies 3", 2).says("add 1 more relay").says("--copies 2");
    domain.run("admin", "stream add t --copies 0", 2).says("from 1 to 8 copies");
    domain.run("admin", "stream add t --copies 2 --retain 0", 2).says("give --retain a time");
    domain.admin("stream set s --copies 2");
    domain.run("admin", "drain east", 2).says("add 1 more relay");
}

#[test]
fn a_log_moves_with_its_stream_while_that_runs() {
    let mut domain = domain("east west", "--relay east");
    let (subscriber, flow) = (domain.start("bob", "sub s"), Flow::at(500, &domain, "alice"));
    subscriber.await_progress();
    let first = domain.run("bob", "sub s --durable d --from start --count 20", 0).stdout;
    domain.admin("stream set s --relay west").says("moved the log of s from east to west");
    eventually(|| "east to delete its log".into(), || segments(&domain, "east").is_empty());
    domain.relays.remove("east");
    domain.admin("revoke east");
    subscriber.await_progress();
    let total = flow.finish();
    subscriber.assert_got_all(total);
    assert!(domain.history("bob") == numbered(0..total));
    assert!(first + &domain.run("bob", "sub s --durable d --no-follow", 0).stdout == numbered(0..total));
}

#[test]
fn a_move_waits_for_an_old_relay_that_is_away() {
    let mut domain = domain("east west", "--relay east");
    domain.publish("alice", &numbered(0..10));
    domain.relays.remove("east");
    domain.run("admin", "stream set s --relay west", 4).says("east is not running");
    domain.run("admin", "revoke east", 2).says("--discard");
    domain.start_relay("east", "");
    await_logs(&domain, &["west ok"]);
    domain.publish("alice", &numbered(10..20));
    assert_eq!(domain.history("bob"), numbered(0..20));
}

#[test]
fn a_drained_relay_hands_over_its_links_attachments_and_logs() {
    let mut domain = domain("east hub new west", "");
    domain.link("west-hub hub-east");
    domain.admin("attach alice --at west");
    domain.admin("attach bob --at east");
    let (subscriber, flow) = (domain.start("bob", "sub s"), Flow::at(500, &domain, "alice"));
    subscriber.await_progress();
    domain.admin("drain west --to new").says("moved the log of s from west to new").says("sealbus revoke west");
    domain.relays.remove("west");
    domain.admin("revoke west");
    subscriber.await_progress();
    let total = flow.finish();
    subscriber.assert_got_all(total);
    assert!(domain.history("bob") == numbered(0..total));
    let links = domain.admin("link list").stdout;
    assert!(
        links.lines().any(|line| line.contains("new") && line.contains("hub")) && !links.contains("west"),
        "{links}"
    );
}

#[test]
fn a_peer_reads_the_past_from_the_relay_that_took_over() {
    let (mut acme, clinic) = (domain("east west", "--relay east"), Domain::named("clinic", ""));
    acme.invite_peer(&clinic, "clinic", "");
    clinic.enrol("carol", "");
    acme.admin("grant carol@clinic subscribe s");
    let subscriber = clinic.start("carol", "sub s@acme");
    acme.publish("alice", &numbered(0..10));
    acme.admin("drain east").says("west takes over");
    acme.relays.remove("east");
    acme.admin("revoke east");
    acme.publish("alice", &numbered(10..20));
    subscriber.assert_got_all(20);
    assert_eq!(clinic.run("carol", "sub s@acme --from start --no-follow", 0).stdout, numbered(0..20));
}

#[test]
fn removing_a_stream_deletes_its_grants_and_every_copy() {
    let mut domain = domain("east west", "--copies 2");
    domain.publish("alice", &numbered(0..10));
    let subscriber = domain.start("bob", "sub s");
    await_logs(&domain, &["east ok", "west ok"]);
    lose(&mut domain, "west");
    domain.run("admin", "stream remove s", 2).says("--discard");
    domain.admin("stream remove s --discard").says("removed s with 2 grants").says("west is away");
    subscriber.exits_unprompted(3);
    domain.start_relay("west", "");
    let is_empty = |relay| fs::read_dir(domain.path(relay).join("logs")).unwrap().next().is_none();
    eventually(|| "the logs to be deleted".into(), || is_empty("east") && is_empty("west"));
    await_logs(&domain, &[]);
    domain.admin("stream add s");
    domain.run("bob", "sub s --from start --no-follow", 3);
    assert_eq!(domain.history("admin"), "");
    domain.admin("audit verify");
}
