//! Key switch, module switch, refill and resynchronisation, on real links.

use std::fs;

use rustix::process::Signal;
use sealbus_crypto::Pad;
use sealbus_node::Home;
use sealbus_proto::wire;

use crate::harness::{Domain, Flow, files_under, numbered};

pub(crate) fn first_slice(domain: &Domain, node: &str) -> Vec<u8> {
    let pad = Home::new(domain.path(node)).pad().unwrap().pad;
    let encoded = wire::encode(&pad);
    encoded[encoded.len() - Pad::DEFAULT_BYTES + 256 * pad.generation() as usize..][..256].to_vec()
}

/// Whether a file in this home holds the slice. Any part counts, because a database splits long values across pages.
pub(crate) fn is_stored(domain: &Domain, home: &str, slice: &[u8]) -> bool {
    let holds = |bytes: Vec<u8>| slice.chunks(64).any(|part| bytes.windows(part.len()).any(|window| window == part));
    files_under(&domain.path(home)).iter().filter_map(|file| fs::read(file).ok()).any(holds)
}

pub(crate) fn copy_files(domain: &Domain, from: &str, to: &str) {
    fs::create_dir_all(domain.path(to)).unwrap();
    for file in files_under(&domain.path(from)).into_iter().filter(|file| file.is_file()) {
        let target = domain.path(to).join(file.strip_prefix(domain.path(from)).unwrap());
        fs::create_dir_all(target.parent().unwrap()).unwrap();
        fs::copy(file, target).unwrap();
    }
}

pub(crate) fn restore(domain: &Domain, backup: &str, home: &str) {
    fs::remove_dir_all(domain.path(home)).unwrap();
    copy_files(domain, backup, home);
}

#[test]
fn every_link_switches_key_and_module_under_a_running_stream_and_erases_what_it_used() {
    let domain = Domain::new("", &["bob"]);
    let (subscriber, flow) = (domain.start("bob", "sub s"), Flow::at(200, &domain, "alice"));
    let second_in_home = domain.start("bob", "sub s");
    let _own = domain.start("admin", "sub s");
    let used = first_slice(&domain, "alice");
    assert!(is_stored(&domain, "alice", &used) && is_stored(&domain, "admin", &used));
    domain.add_shipped("example-chacha");
    for (generation, (command, module)) in (1..).zip([
        ("rekey *", "aes-256-gcm"),
        ("remodule * example-chacha", "example-chacha"),
        ("rekey *", "example-chacha"),
        ("remodule * aes-256-gcm-siv", "aes-256-gcm-siv"),
    ]) {
        domain.admin(&format!("pad {command} --deadline 10m"));
        for node in ["admin", "alice", "bob", "relay"] {
            domain.await_status("pads", node, "/generation", generation);
            assert_eq!(domain.status_of("pads", node)["module"], module);
        }
        domain.admin("rotate s");
        domain.await_status("processes", "alice", "/publishing/0/views/0/key_version", generation + 2);
    }
    let own = domain.run("bob", "status --json", 0).json();
    assert_eq!((&own["pad"]["generation"], &own["pad"]["switches_left"]), (&4.into(), &55.into()));
    assert!(!is_stored(&domain, "alice", &used) && !is_stored(&domain, "admin", &used));
    assert_eq!(domain.admin("status --json").json()["alarms"].as_array().unwrap().len(), 0);
    subscriber.assert_got_all(flow.finish());
    second_in_home.terminate();
}

#[test]
fn a_switch_that_misses_its_deadline_raises_an_alarm_and_is_still_made() {
    let domain = Domain::new("", &["bob"]);
    let subscriber = domain.start("bob", "sub s");
    subscriber.signal(Signal::STOP);
    domain.admin("pad remodule bob chacha20-poly1305 --deadline 1s").says("has not confirmed");
    domain.await_status("alarms", "bob", "/kind", "switch-late");
    assert_eq!(domain.status_of("pads", "bob")["switching_to"], "chacha20-poly1305");
    subscriber.signal(Signal::CONT);
    domain.await_status("pads", "bob", "/module", "chacha20-poly1305");
    domain.run("admin", "pad remodule bob ed25519", 2).says("needs an encryption module");
    domain.run("admin", "pad rekey nobody", 2).says("no member named nobody");
}

#[test]
fn a_link_whose_module_has_broken_is_mended_over_the_wire() {
    let domain = Domain::new("", &["bob"]);
    // This module passes every test, but traps on messages the size of a snapshot.
    let code = include_str!("../../../sealbus-wasm/tests/faulty.wat").replace(
        "(local.set $end",
        "(if (i32.and (i32.gt_u (local.get $length) (i32.const 1000)) (i32.lt_u (local.get $length) (i32.const 30000))) \
         (then (unreachable))) (local.set $end",
    );
    domain.write_faulty("brittle", "");
    domain.write("brittle.wasm", wat::parse_str(code).unwrap());
    domain.admin("module add brittle.wasm");
    domain.admin("pad remodule bob brittle");
    assert_eq!(domain.run("bob", "status --json", 0).json()["authority_reached"], false);
    domain.await_status("alarms", "bob", "/kind", "link-module");
    domain.admin("pad remodule bob aes-256-gcm");
    assert_eq!(domain.run("bob", "status --json", 0).json()["authority_reached"], true);
}

#[test]
fn a_node_restored_from_a_backup_finds_its_way_back() {
    let domain = Domain::new("", &["bob"]);
    copy_files(&domain, "bob", "backup");
    domain.add_shipped("example-chacha");
    for command in ["rekey bob", "remodule bob example-chacha"] {
        domain.admin(&format!("pad {command} --deadline 10m")).says("when it next connects");
        domain.run("bob", "status", 0);
    }
    domain.await_status("pads", "bob", "/generation", 2);
    restore(&domain, "backup", "bob");
    domain.admin("rotate s");
    domain.publish("alice", &numbered(0..3));
    assert_eq!(domain.history("bob"), numbered(0..3));
    let pad = domain.status_of("pads", "bob");
    assert_eq!((&pad["generation"], &pad["module"]), (&3.into(), &"example-chacha".into()));
    assert_eq!(domain.status_of("alarms", "bob")["kind"], "node-restored");
}

#[test]
fn a_restored_authority_skips_slices_and_keeps_the_nodes_newer_module() {
    let mut domain = Domain::new("", &["bob"]);
    domain.authority = None;
    copy_files(&domain, "admin", "backup");
    domain.authority = Some(domain.start("admin", "serve --no-relay"));
    domain.admin("pad remodule bob chacha20-poly1305");
    domain.run("bob", "status", 0);
    domain.await_status("pads", "bob", "/generation", 1);
    domain.authority = None;
    restore(&domain, "backup", "admin");
    domain.authority = Some(domain.start("admin", "serve --no-relay"));
    domain.run("bob", "status", 0);
    domain.await_status("pads", "bob", "/generation", 4);
    assert_eq!(domain.status_of("pads", "bob")["module"], "chacha20-poly1305");
    assert_eq!(domain.status_of("alarms", "bob")["kind"], "authority-restored");
}

#[test]
fn a_pad_refills_itself_before_it_runs_low_and_an_old_copy_of_the_home_still_comes_back() {
    let domain = Domain::serving("");
    domain.run("admin", "invite tiny --out x --pad 1KiB", 2).says("from 4KiB");
    domain.enrol("small", "--pad 4KiB");
    copy_files(&domain, "small", "backup");
    for left in (4..11).rev().chain([11, 10]) {
        domain.admin("pad rekey small --deadline 10m");
        assert!(!domain.run("small", "status", 0).stderr.contains("running out"));
        domain.await_status("pads", "small", "/switches_left", left);
    }
    domain.admin("audit log").stdout.find("small@acme has refilled its pad").unwrap();
    restore(&domain, "backup", "small");
    assert_eq!(domain.run("small", "status --json", 0).json()["authority_reached"], true);
    assert_eq!(domain.status_of("alarms", "small")["kind"], "node-restored");
}

#[test]
fn an_ordered_refill_waits_for_its_node_erases_the_old_pad_and_shuts_out_old_copies() {
    let domain = Domain::new("", &["bob"]);
    copy_files(&domain, "bob", "copy");
    let used = first_slice(&domain, "bob");
    domain.admin("pad refill bob --deadline 10m").says("will refill its pad when it next connects");
    assert_eq!(domain.status_of("pads", "bob")["refilling"], true);
    let reaches = |home| domain.run(home, "status --json", 0).json()["authority_reached"] == true;
    assert_eq!(["bob", "copy", "bob"].map(reaches), [true, false, true]);
    let pad = domain.status_of("pads", "bob");
    assert_eq!((&pad["generation"], &pad["switches_left"], &pad["refilling"]), (&64.into(), &59.into(), &false.into()));
    assert!(!is_stored(&domain, "bob", &used) && !is_stored(&domain, "admin", &used));
}

#[test]
fn two_copies_of_a_home_cannot_use_up_its_pad() {
    let domain = Domain::new("", &["bob"]);
    copy_files(&domain, "bob", "copy");
    domain.admin("pad rekey bob --deadline 10m");
    let reaches = |home| domain.run(home, "status --json", 0).json()["authority_reached"] == true;
    assert_eq!(["bob", "copy", "bob", "copy", "bob", "bob"].map(reaches), [true, true, true, true, false, false]);
    assert_eq!(domain.status_of("pads", "bob")["generation"], 4);
    assert_eq!(domain.status_of("alarms", "bob")["kind"], "home-copied");
    domain.admin("pad rekey bob");
    assert!(reaches("bob"));
}
