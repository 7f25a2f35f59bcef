//! Stacks, changed and used on running streams.

use serde_json::Value;

use crate::harness::{Domain, Flow, eventually, numbered};

#[test]
fn the_stack_changes_under_ten_thousand_events_a_second_and_the_backlog_still_opens() {
    let domain = Domain::new("", &["bob", "carol"]);
    let (subscriber, flow) = (domain.start("bob", "sub s"), Flow::at(10_000, &domain, "alice"));
    subscriber.await_progress();
    domain.add_shipped("example-chacha");
    for (asked, used) in [
        ("example-chacha", "example-chacha,pad,aes-256-gcm,ed25519"),
        ("ml-dsa-65", "pad,aes-256-gcm,ml-dsa-65"),
        ("pad:to=256,aes-256-gcm-siv,ed25519-ml-dsa-65", "pad:to=256,aes-256-gcm-siv,ed25519-ml-dsa-65"),
        ("aes-256-gcm,ed25519", "aes-256-gcm,ed25519"),
    ] {
        domain.admin(&format!("stream set s --stack {asked}"));
        domain.await_status("processes", "alice", "/publishing/0/stack", used);
        domain.await_status("processes", "bob", "/opening/0/stack", used);
        subscriber.await_lines(subscriber.lines() + 5000);
    }
    let total = flow.finish();
    subscriber.assert_got_all(total);
    assert!(domain.history("carol") == numbered(0..total), "a member that was away must open every stack");
}

#[test]
fn the_papers_modules_carry_events_and_go_on_without_the_authority() {
    let mut domain = Domain::new("", &["bob"]);
    let stacks = [
        "md5,blowfish,crc",
        "one-time-pad-obf,aes,sha-1,simple-auth",
        "aes-obfuscation,triple-des,des,sha-512,simple-auth,rsa",
    ];
    for (index, stack) in (0..).zip(stacks) {
        stack.split(',').for_each(|name| domain.add_shipped(name));
        domain.admin(&format!("stream set s --stack {stack}")).says("legacy modules add no security");
        domain.publish("alice", &numbered(index * 100..index * 100 + 100));
    }
    assert_eq!(domain.history("bob"), numbered(0..300));
    domain.authority = None;
    domain.publish("alice", &numbered(300..400));
    assert_eq!(domain.history("bob"), numbered(0..400));
}

#[test]
fn an_event_that_a_stack_would_make_too_long_is_refused() {
    let domain = Domain::new("", &["bob"]);
    domain.add_shipped("one-time-pad-obf");
    domain.admin("stream set s --stack one-time-pad-obf");
    domain.write("huge", vec![b'x'; 1 << 20]);
    domain.run("alice", "pub s huge --format raw", 2).says("limited to 786432 bytes");
    domain.write("large", vec![b'x'; 786_432]);
    domain.run("alice", "pub s large --format raw", 0);
    assert_eq!(domain.run("bob", "sub s --from start --no-follow --format lines", 0).stdout.len(), 786_433);
}

#[test]
fn filters_see_only_their_view_and_preview_agrees() {
    let domain = Domain::new("--stack deadband:field=t:by=1", &["bob", "eve"]);
    domain.admin("grant eve subscribe s --fields n --replace");
    let lines: Vec<String> =
        [0.0, 0.5, 1.0, 1.2, 1.9].iter().zip(0..).map(|(t, n)| format!("{{\"n\":{n},\"t\":{t}}}\n")).collect();
    domain.write("in.jsonl", lines.concat());
    domain.run("alice", "pub s in.jsonl", 0).says("published 5 events").says("2 to view 0");
    assert_eq!(domain.history("bob"), [&*lines[0], &lines[2]].concat());
    assert_eq!(domain.history("eve"), numbered(0..5), "a hidden field must not decide what arrives");
    assert_eq!(domain.run("eve", "status --json", 0).json()["streams"][0]["stack"], "pad,aes-256-gcm,ed25519");
    assert_eq!(domain.admin("preview bob s in.jsonl").stdout, domain.history("bob"));

    domain.add_shipped("example-sample");
    domain.run("admin", "stream set s --stack example-sample:every=0", 2).says("refused a valid request");
    domain.admin("stream set s --stack example-sample:every=3");
    domain.run("alice", "pub s in.jsonl", 0);
    assert_eq!(domain.history("eve"), [numbered(0..5), numbered(0..1), numbered(3..4)].concat());
    assert_eq!(domain.admin("preview eve s in.jsonl").stdout, numbered(0..1) + &numbered(3..4));
}

#[test]
fn padding_gives_the_relay_one_length_for_many() {
    let domain = Domain::new("--stack pad:to=256", &[]);
    ["{}\n".to_owned(), format!("{{\"a\":\"{}\"}}\n", "x".repeat(200))]
        .iter()
        .for_each(|line| domain.publish("alice", line));
    let seen = domain.admin("inspect s --json").json();
    let chunks = seen["batches"].as_array().unwrap().iter().flat_map(|batch| batch["chunks"].as_array().unwrap());
    let lengths: Vec<&Value> = chunks.map(|chunk| &chunk["bytes"]).filter(|bytes| **bytes != 0).collect();
    assert_eq!(lengths, [256 + 16; 2]);
}

#[test]
fn keys_rotate_on_schedule_until_told_not_to() {
    let domain = Domain::new("", &["bob"]);
    let (subscriber, flow) = (domain.start("bob", "sub s"), Flow::at(200, &domain, "alice"));
    let version = || domain.status_of("processes", "alice")["publishing"][0]["views"][0]["key_version"].as_u64();
    domain.admin("stream set s --rotate-every 1s").says("rotation will pause at 1024 keys");
    eventually(|| "three rotations".into(), || version() >= Some(5));
    domain.admin("stream set s --rotate-every 0");
    assert_eq!(domain.admin("streams --json").json()[0]["rotate_seconds"], Value::Null);
    subscriber.assert_got_all(flow.finish());
}
