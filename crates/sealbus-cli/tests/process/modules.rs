//! The repository of modules: adding, approving and banning, and modules that misbehave.

use std::fs;

use serde_json::Value;

use crate::harness::{Domain, numbered};

fn listed(domain: &Domain, name: &str) -> Vec<Value> {
    let all = domain.admin("module list --json").json();
    all.as_array().unwrap().iter().filter(|module| module["name"] == name).cloned().collect()
}

fn rewrite(domain: &Domain, file: &str, from: &str, to: &str) {
    domain.write(file, fs::read_to_string(domain.path(file)).unwrap().replace(from, to));
}

#[test]
fn a_bad_module_or_stack_is_refused_with_the_reason_and_changes_nothing() {
    let domain = Domain::new("", &[]);
    let standing = || [domain.admin("module list --json").stdout, domain.admin("streams --json").stdout];
    let before = standing();
    let importing = wat::parse_str(r#"(module (import "wasi" "fd_write" (func)))"#).unwrap();
    for (code, reason) in
        [(b"\0asm\x01".to_vec(), "malformed"), (vec![0; 2 << 20], "too large"), (importing, "imports")]
    {
        domain.write_faulty("bad", "");
        domain.write("bad.wasm", code);
        domain.run("admin", "module add bad.wasm", 2).says(reason);
    }
    domain.write_faulty("wrong", "");
    rewrite(&domain, "wrong.toml", "output = \"0102\"", "output = \"01\"");
    domain.run("admin", "module add wrong.toml", 2).says("fails test vector 1");
    domain.write_faulty("ed25519", "");
    domain.run("admin", "module add ed25519.wasm", 2).says("name of a built-in");
    domain.write_faulty("good", "");
    domain.admin("module keygen stranger.key");
    domain.run("admin", "module add good.wasm --key stranger.key", 2).says("not approved");
    fs::remove_file(domain.path("good.toml")).unwrap();
    domain.run("admin", "module add good.wasm", 2).says("--policy");

    domain.run("admin", "stream set s --stack good", 2).says("no module \"good\"").says("module list");
    domain.run("admin", "stream set s --stack ed25519,pad", 2).says("must come before");
    domain.run("admin", "stream add t --stack pad:to=0", 2).says("from 2 to");
    assert_eq!(standing(), before);
}

#[test]
fn approval_takes_a_key_that_need_never_be_on_the_authority_and_can_be_replaced() {
    let mut domain = Domain::empty();
    let fingerprint = domain.run("elsewhere", "module keygen first.key", 0).stdout;
    domain.admin(&format!("init acme --listen {}:0 --approver {fingerprint}", domain.host));
    domain.authority = Some(domain.start("admin", "serve --no-relay"));
    let domain = domain.with_stream("", &["bob"]);
    assert!(!domain.path("admin/approval.key").exists() && !domain.path("elsewhere").exists());

    domain.write_faulty("one", "");
    domain.run("admin", "module add one.wasm", 2).says("module approve one.wasm");
    domain.run("elsewhere", "module approve one.wasm --key first.key", 0);
    rewrite(&domain, "one.toml", "version = 1", "version = 2");
    domain.run("admin", "module add one.wasm", 2).says("is for other files");
    rewrite(&domain, "one.toml", "version = 2", "version = 1");
    domain.admin("module add one.wasm");

    // Both members are away while the key changes twice.
    for (old, new) in [("first", "second"), ("second", "third")] {
        domain.admin(&format!("module keygen {new}.key"));
        domain.run("admin", &format!("module rekey {old}.key --key {new}.key"), 2).says("not this domain's");
        domain.admin(&format!("module rekey {new}.key --key {old}.key"));
    }
    domain.write_faulty("two", "(drop (i32.const 2))");
    domain.run("admin", "module add two.wasm --key first.key", 2).says("not approved");
    domain.admin("module add two.wasm --key third.key");
    domain.admin("stream set s --stack one,two");
    domain.publish("alice", &numbered(0..3));
    assert_eq!(domain.history("bob"), numbered(0..3));
}

/// The test changes which key the node trusts. To the node, that is the same as an authority that serves an unapproved
/// module.
#[test]
fn a_node_runs_no_module_that_its_approval_key_did_not_sign() {
    let domain = Domain::new("", &["bob"]);
    let stranger = sealbus_crypto::module::ApprovalKey::generate(&mut sealbus_crypto::SystemEntropy).approver();
    sealbus_node::Home::new(domain.path("bob")).write("approver", &stranger).unwrap();
    domain.admin("grant bob publish s");
    domain.write_faulty("plain", "");
    domain.admin("module add plain.wasm");
    domain.admin("stream set s --stack plain");
    domain.publish("alice", &numbered(0..3));
    assert_eq!(domain.run("bob", "sub s --from start --no-follow", 5).says("not approved").stdout, "");
    domain.run("bob", "pub s", 1).says("not signed by the domain's approval key");
    domain.await_status("alarms", "bob", "/kind", "module");

    domain.admin("pad remodule bob plain");
    domain.run("bob", "status", 0).says("refused the link module plain");
    let pad = domain.status_of("pads", "bob");
    assert_eq!((&pad["generation"], &pad["module"]), (&1.into(), &"aes-256-gcm".into()));
    assert!(domain.admin("status").stdout.contains("it refused the link module plain"));
    assert!(!domain.path("bob/modules").exists());
}

#[test]
fn versions_only_rise_and_a_banned_module_is_neither_used_nor_run() {
    let domain = Domain::new("", &["bob"]);
    domain.write_faulty("old", "");
    domain.admin("module add old.wasm");
    domain.admin("stream set s --stack old");
    domain.publish("alice", &numbered(0..2));
    rewrite(&domain, "old.toml", "abi = 1", "abi = 1 # changed");
    domain.run("admin", "module add old.wasm", 2).says("versions only rise");
    rewrite(&domain, "old.toml", "version = 1", "version = 2");
    domain.admin("module add old.wasm").says("earlier version stays in use");
    let versions = listed(&domain, "old");
    assert_eq!(
        [&versions[0]["standing"], &versions[1]["standing"], &versions[1]["origin"]],
        ["superseded", "approved", "added"]
    );

    domain.write_faulty("twin", "");
    domain.admin("module add twin.wasm");
    domain.run("admin", "module ban old", 2).says("sealbus stream set s --stack");
    domain.admin("stream set s --stack ed25519");
    domain.publish("alice", &numbered(2..4));
    assert_eq!(domain.history("bob"), numbered(0..4));
    domain.admin("module ban old");
    assert_eq!(listed(&domain, "old")[1]["standing"], "banned");
    domain.run("admin", "stream set s --stack old", 2).says("banned");
    domain.run("admin", "pad remodule bob twin", 2).says("banned");
    domain.write_faulty("renamed", "");
    domain.run("admin", "module add renamed.wasm", 2).says("which is banned");
    let read = domain.run("bob", "sub s --from start --no-follow", 5).says("now banned");
    // There is a notice for each batch, and the two events may or may not have shared one.
    let named = |ranges: &[&str]| ranges.iter().all(|range| read.stderr.contains(range));
    assert!(named(&["(seq 0 to 1)"]) || named(&["(seq 0)", "(seq 1)"]), "{}", read.stderr);
    assert_eq!(read.stdout, numbered(2..4));
    domain.admin("module unban old");
    assert_eq!(domain.history("bob"), numbered(0..4));

    domain.admin("stream set s --stack ml-dsa-65");
    domain.admin("module ban ed25519").says("certificates still use ed25519");
    domain.admin("stream add t").says("aes-256-gcm,ml-dsa-65");
    assert_eq!(domain.run("bob", "sub s --from start --no-follow", 5).stdout, "");
}

/// A chunk ends with its last event's topic, so the topic `!!` triggers the module's fault.
#[test]
fn a_module_that_loops_traps_or_overruns_costs_a_notice_and_an_alarm() {
    let domain = Domain::new("", &["bob"]);
    let mut subscriber = domain.start("bob", "sub s");
    let on_reverse = "(if (i32.eq (local.get $operation) (i32.const 2)) (then (unreachable)))";
    for (index, (name, fault, culprit, cause)) in (0..).zip([
        ("loops", "(loop (br 0))", "alice", "ran out of fuel"),
        (
            "overruns",
            "(local.set $length (i32.add (local.get $length) (i32.const 1)))",
            "alice",
            "gave a reply that is malformed, or larger than its policy allows",
        ),
        ("traps", on_reverse, "bob", "trapped"),
    ]) {
        domain.write_faulty(name, fault);
        domain.admin(&format!("module add {name}.wasm"));
        domain.admin(&format!("stream set s --stack {name}"));
        domain.write("poison.jsonl", "{\"n\":-1}\n");
        let poisoned = domain.run("alice", "pub s poison.jsonl --topic !!", if culprit == "alice" { 5 } else { 0 });
        assert_eq!(poisoned.stderr.contains("at least 1 of the events were lost"), culprit == "alice");
        domain.await_status("alarms", culprit, "/message", format!("the module {name} {cause}"));
        domain.publish("alice", &numbered(index..index + 1));
        subscriber.await_lines(index + 1);
    }
    assert!(subscriber.is_running() && subscriber.stdout() == numbered(0..3));
    assert_eq!(subscriber.stderr().matches("cannot open 1 event (seq 0) from alice").count(), 3);
    assert!(domain.authority.as_ref().unwrap().stderr().contains("alarm at bob: the module traps trapped"));
    domain.admin("status --clear-alarms").says("cleared 3 alarms");
    assert_eq!(domain.status_of("alarms", "alice"), Value::Null);
}

#[test]
fn resume_goes_back_to_the_events_that_a_module_lost() {
    let domain = Domain::new("", &["bob"]);
    domain.write_faulty("traps", "(unreachable)");
    domain.admin("module add traps.wasm");
    domain.admin("stream set s --stack traps");
    domain.write("in.jsonl", numbered(0..5));
    domain.run("alice", "pub s in.jsonl --topic !!", 5).says("stream set s --stack").says("--resume");
    domain.admin("stream set s --stack ed25519");
    domain.run("alice", "pub s in.jsonl --resume", 0).says("published 5 events");
    assert_eq!(domain.run("bob", "sub s --from start --no-follow", 5).stdout, numbered(0..5));
}
