//! Publishers that keep events on their own disk while they cannot deliver them.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use sealbus_sim::phasors::Pmu;
use serde_json::Value;

use crate::harness::{Domain, eventually, files_under, numbered};
use crate::logs::{SmallDisk, flip_bit, large};
use crate::pmu::{Device, data_frames};
use crate::real_data::data;

/// Stops the authority and the relay, once `alice` has had a snapshot.
fn cut_off(domain: &mut Domain) {
    domain.publish("alice", "");
    (domain.authority, domain.relay) = (None, None);
}

fn reconnect(domain: &mut Domain) {
    domain.serve_again();
    domain.relay = Some(domain.start("relay", "relay"));
}

#[test]
fn a_spool_takes_events_past_the_lease_and_delivers_them_once_in_order() {
    let mut domain = Domain::new("--lease 5s", &["bob"]);
    domain.publish("alice", &numbered(0..10));
    cut_off(&mut domain);
    sleep(Duration::from_secs(6));
    domain.run("alice", "pub s", 4).says("lease");
    domain.write("one.jsonl", numbered(10..20) + "{\"n\":\"in plain sight\"}\n");
    domain.run("alice", "pub s one.jsonl --spool 1MiB", 0).says("has 11 to deliver");
    let holds_plaintext = |file| String::from_utf8_lossy(&fs::read(file).unwrap()).contains("plain sight");
    assert!(!files_under(&domain.path("alice/spools")).into_iter().any(holds_plaintext));

    let mut publisher = domain.start("alice", "pub s --spool 1MiB");
    publisher.feed(&numbered(20..30));
    reconnect(&mut domain);
    let subscriber = domain.start("bob", "sub s --from start");
    subscriber.await_lines(31);
    publisher.exits(0).says("it delivered 21");
    domain.run("alice", "pub s --spool 1MiB", 0).says("published 0 events");
    assert_eq!(domain.history("bob"), numbered(0..20) + "{\"n\":\"in plain sight\"}\n" + &numbered(20..30));
}

#[test]
fn a_full_spool_stops_a_file_and_counts_what_a_pipe_loses_as_a_gap() {
    let mut domain = Domain::new("", &["bob"]);
    cut_off(&mut domain);
    let mut publisher = domain.start("alice", "pub s --spool 100KiB");
    publisher.feed(&large(0..500));
    let said = publisher.exits(5).says("is full").says("subscribers get a gap").stderr;
    reconnect(&mut domain);
    domain.run("alice", "pub s --spool 100KiB", 0);
    let read = domain.run("bob", "sub s --from start --no-follow", 5);
    let kept = read.stdout.lines().count() as u64;
    assert!((50..100).contains(&kept) && read.stdout == large(0..kept), "{kept}");
    assert!(said.contains(&format!("{} events dropped", 500 - kept)), "{said}");
    read.says(&format!("{} events", 500 - kept));

    cut_off(&mut domain);
    domain.write("rows.jsonl", large(0..500));
    domain.run("alice", "pub s rows.jsonl --spool 100KiB", 5).says("is full").says("add --resume");
    assert_eq!(domain.run("alice", "status --json", 0).json()["spools"][0]["events"], kept);
    reconnect(&mut domain);
    domain.run("alice", "pub s", 0).says("this overtakes");
    let subscriber = domain.start("bob", "sub s");
    domain.run("alice", "pub s rows.jsonl --spool 100KiB --resume", 0);
    subscriber.await_lines(500);
    assert!(subscriber.terminate().stdout == large(0..500));
}

#[test]
fn a_small_spool_waits_for_a_relay_that_works() {
    let domain = Domain::new("", &["bob"]);
    domain.write("rows.jsonl", large(0..1000) + "bad\n");
    for _ in 0..2 {
        domain.run("alice", "pub s rows.jsonl --spool 64KiB --skip-bad", 0).says("published 1000 events");
    }
    assert!(domain.history("bob") == large(0..1000).repeat(2));
}

#[test]
fn damage_to_a_spool_costs_only_a_few_events() {
    let mut domain = Domain::new("", &["bob"]);
    cut_off(&mut domain);
    domain.write("rows.jsonl", large(0..1000));
    domain.run("alice", "pub s rows.jsonl --spool 100MiB", 0);
    let largest =
        files_under(&domain.path("alice/spools")).into_iter().max_by_key(|file| file.metadata().unwrap().len());
    flip_bit(&largest.unwrap(), |length| length / 2);
    reconnect(&mut domain);
    domain.run("alice", "pub s --spool 100MiB", 1).says("16 events were lost to damage");
    assert_eq!(domain.run("bob", "sub s --from start --no-follow", 5).says("16 events").stdout.lines().count(), 984);
}

#[test]
fn another_homes_spool_is_refused_and_kept() {
    let mut domain = Domain::new("", &["bob"]);
    domain.admin("grant bob publish s");
    cut_off(&mut domain);
    domain.write("rows.jsonl", numbered(0..10));
    domain.run("alice", "pub s rows.jsonl --spool 1MiB", 0);
    reconnect(&mut domain);
    let (own, other) = (domain.path("alice/spools"), domain.path("bob/spools"));
    std::fs::rename(&own, &other).unwrap();
    for (command, code) in [("pub s --spool 1MiB", 1), ("pub s", 0)] {
        domain.run("bob", command, code).says("nothing in this spool decrypts");
    }
    for (command, code) in [("doctor", 1), ("status", 0), ("status --json", 0)] {
        assert!(domain.run("bob", command, code).stdout.contains("nothing in this spool decrypts"), "{command}");
    }
    std::fs::rename(other, own).unwrap();
    domain.run("alice", "pub s --spool 1MiB", 0);
    assert_eq!(domain.history("bob"), numbered(0..10));
}

#[test]
fn one_process_delivers_what_several_have_left() {
    let mut domain = Domain::new("", &["bob"]);
    cut_off(&mut domain);
    let mut publishers = [0, 1].map(|_| domain.start("alice", "pub s --spool 1MiB"));
    publishers.iter_mut().for_each(|publisher| publisher.feed(&numbered(0..1)));
    let waiting = || domain.run("alice", "status --json", 0).json()["spools"][0]["events"].clone();
    eventually(|| waiting().to_string(), || waiting() == 2);
    publishers.into_iter().for_each(|publisher| _ = publisher.terminate());
    reconnect(&mut domain);
    domain.run("alice", "pub s --spool 1MiB", 0);
    assert_eq!(domain.history("bob"), numbered(0..1).repeat(2));
}

#[test]
fn spooled_events_that_a_narrower_grant_refuses_are_one_gap() {
    let mut domain = Domain::new("", &["bob"]);
    cut_off(&mut domain);
    domain.write("rows.jsonl", numbered(0..100));
    domain.run("alice", "pub s rows.jsonl --spool 1MiB", 0);
    domain.admin("grant alice publish s --replace --where `n < 10 OR n >= 90`");
    reconnect(&mut domain);
    domain.run("alice", "pub s --spool 1MiB", 5).says("80 spooled events were refused");
    assert_eq!(
        domain.run("bob", "sub s --from start --no-follow", 5).says("80 events").stdout,
        numbered(0..10) + &numbered(90..100)
    );
}

#[test]
#[ignore = "needs root, to mount a small disk"]
fn a_spool_on_a_full_disk_says_so_and_goes_on_once_there_is_room() {
    let mut domain = Domain::new("", &["bob"]);
    cut_off(&mut domain);
    let disk = SmallDisk::at(domain.path("alice/spools"), "256k");
    let mut publisher = domain.start("alice", "pub s --spool 100MiB");
    publisher.feed(&large(0..1000));
    publisher.await_words("No space left");
    disk.resize("10m");
    publisher.exits(0).says("has 1000 to deliver");
    reconnect(&mut domain);
    domain.run("alice", "pub s --spool 100MiB", 0);
    assert!(domain.history("bob") == large(0..1000));
}

#[test]
#[ignore = "needs root, to mount a small disk"]
fn a_spool_is_delivered_from_a_disk_that_stays_full() {
    let mut domain = Domain::new("", &["bob"]);
    cut_off(&mut domain);
    let _disk = SmallDisk::at(domain.path("alice/spools"), "2m");
    domain.write("rows.jsonl", large(0..1000));
    domain.run("alice", "pub s rows.jsonl --spool 100MiB", 0);
    fs::write(domain.path("alice/spools/filler"), vec![0; 2 << 20]).unwrap_err();
    reconnect(&mut domain);
    domain.run("alice", "pub s --spool 100MiB", 0);
    assert!(domain.history("bob") == large(0..1000));
}

/// Replays a capture to a gateway that is cut off, killed, restarted offline, and reconnected after a grant has changed.
fn outlast_a_kill(capture: &[u8]) {
    let mut domain = Domain::new("", &["bob", "dave"]);
    let (config, all) = (sealbus_sim::phasors::frames(capture).next().unwrap(), data_frames(capture));
    let (idcode, fifth) = (u16::from_be_bytes([config[4], config[5]]), all.len() / 5);
    let device = Device::tcp(&format!("{}:0", domain.host), config);
    let command = format!("gateway c37118 s --connect {}/{idcode}", device.address);
    let (gateway, live) = (domain.start("alice", &command), domain.start("bob", "sub s"));
    let send = |part: usize| all[part * fifth..(part + 1) * fifth].iter().for_each(|frame| device.send(*frame));
    let spooled_bytes = |domain: &Domain| {
        files_under(&domain.path("alice/spools"))
            .iter()
            .filter_map(|file| file.metadata().ok())
            .map(|one| one.len())
            .sum::<u64>()
    };
    // The device has sent all, and the gateway has had over a second since.
    let settle = |domain: &Domain, before: u64| {
        eventually(|| "the frames to be spooled".into(), || device.is_idle() && spooled_bytes(domain) > before);
        sleep(Duration::from_secs(2));
    };
    let stored = |domain: &Domain, is_meant: &dyn Fn(&Value) -> bool| {
        let batches = domain.run("relay", "inspect s --json --count 10000", 0).json()["batches"].take();
        let chunks = batches.as_array().unwrap().iter().flat_map(|batch| batch["chunks"].as_array().unwrap());
        let meant = chunks.filter(|chunk| chunk["view"] == 0 && is_meant(chunk));
        meant.filter_map(|chunk| chunk["count"].as_u64()).sum::<u64>()
    };
    send(0);
    live.await_lines(fifth as u64);
    // A relay passes a batch on before it has written it.
    eventually(|| "the frames to be stored".into(), || stored(&domain, &|_| true) == fifth as u64);
    drop(live);

    (domain.authority, domain.relay) = (None, None);
    let before = spooled_bytes(&domain);
    send(1);
    settle(&domain, before);
    gateway.kill();
    let gateway = domain.start("alice", &command);
    eventually(
        || "the device to be started again".into(),
        || device.commands.lock().iter().filter(|code| **code == 2).count() == 2,
    );
    let before = spooled_bytes(&domain);
    send(2);
    settle(&domain, before);

    let old_key = domain.admin("streams --json").json()[0]["views"][0]["key_version"].take();
    domain.admin("revoke dave s");
    domain.admin("grant role:study subscribe s --fields idcode");
    domain.admin("invite carol --role study --out carol.invite");
    reconnect(&mut domain);
    domain.run("carol", "join carol.invite", 0);
    send(3);
    let reader = domain.start("bob", "sub s --from start");
    reader.await_lines(4 * fifth as u64);
    gateway.terminate();

    let whole = domain.run("bob", "sub s --from start --no-follow --format c37118", 5).says("missing");
    assert!(data_frames(&whole.bytes) == all[..4 * fifth], "frames were lost, repeated or reordered");
    let narrow = domain.run("carol", "sub s --from start --no-follow", 5).stdout;
    assert_eq!(narrow, format!("{{\"idcode\":{idcode}}}\n").repeat(3 * fifth));
    assert_eq!(stored(&domain, &|chunk| chunk["key_version"] == old_key), fifth as u64);
}

#[test]
fn a_gateway_that_is_killed_offline_delivers_every_frame_under_the_new_policy() {
    outlast_a_kill(&Pmu::new(60, &["North", "South"]).capture(0..500));
}

#[test]
#[ignore = "needs SEALBUS_TEST_DATA"]
fn a_replayed_device_outlasts_its_gateways_kill() {
    outlast_a_kill(&fs::read(data("pmu/ge_4in1_tcp.bin")).unwrap());
}
