//! One relay's log: its retention, its disk, and damage to it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::harness::{Domain, eventually, numbered};

/// The segment files in a relay's home, oldest first.
pub(crate) fn segments(domain: &Domain, relay: &str) -> Vec<PathBuf> {
    let entries = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut files: Vec<PathBuf> = entries(domain.path(relay).join("logs")).flat_map(entries).collect();
    files.retain(|path| path.extension().is_some_and(|extension| extension == "log"));
    files.sort();
    files
}

/// Flips a bit of the byte that `place` chooses, given the file's length.
pub(crate) fn flip_bit(file: &Path, place: impl FnOnce(usize) -> usize) {
    let mut bytes = fs::read(file).unwrap();
    let at = place(bytes.len());
    bytes[at] ^= 0x40;
    fs::write(file, bytes).unwrap();
}

/// Events of about a kilobyte each.
pub(crate) fn large(range: std::ops::Range<u64>) -> String {
    range.map(|number| format!("{{\"n\":{number},\"fill\":\"{}\"}}\n", "x".repeat(1000))).collect()
}

/// A small file system in memory. Dropping it unmounts it.
pub(crate) struct SmallDisk(PathBuf);

impl SmallDisk {
    pub(crate) fn at(folder: PathBuf, size: &str) -> Self {
        fs::create_dir_all(&folder).unwrap();
        let options = format!("size={size},mode=0700");
        assert!(
            Command::new("mount")
                .args(["-t", "tmpfs", "-o", &options, "tmpfs"])
                .arg(&folder)
                .status()
                .unwrap()
                .success()
        );
        Self(folder)
    }

    pub(crate) fn resize(&self, size: &str) {
        assert!(
            Command::new("mount")
                .args(["-o", &format!("remount,size={size}")])
                .arg(&self.0)
                .status()
                .unwrap()
                .success()
        );
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}

#[test]
fn a_stream_has_no_size_cap_until_one_is_set_and_then_its_cuts_are_an_alarm() {
    let domain = Domain::new("--retain 30d", &["bob"]);
    assert!(domain.admin("streams --json").json()[0]["retain_bytes"].is_null());
    domain.publish("alice", &large(0..3000));
    let status = || domain.admin("status --json").json();
    eventually(|| status().to_string(), || status()["logs"][0]["bytes"].as_u64() > Some(3_000_000));
    assert!(status()["logs"][0]["oldest"].is_string() && status()["disks"][0]["free_bytes"].is_u64());
    assert!(domain.admin("status").stdout.contains("FULL AT THIS RATE"));
    assert_eq!(domain.alarms(), "[]");

    domain.run("admin", "stream set s --retain-size 1MiB", 2).says("--discard");
    domain.admin("stream set s --retain-size 1MiB --discard");
    domain.publish("alice", &large(3000..6000));
    eventually(|| domain.alarms(), || domain.alarms().contains("retention-cut"));
    assert!(domain.admin("status").stdout.contains("cut short by its size cap"));
    domain.admin("stream set s --retain-size 0");
    assert!(domain.admin("streams --json").json()[0]["retain_bytes"].is_null());
}

#[test]
#[ignore = "needs faketime"]
fn a_relay_that_starts_with_a_fast_clock_and_no_authority_deletes_nothing() {
    let mut domain = Domain::new("--retain 1h", &["bob"]);
    domain.publish("alice", &numbered(0..10));
    assert_eq!(domain.history("bob"), numbered(0..10));
    (domain.authority, domain.relay) = (None, None);
    domain.set_clock("relay", "+2h");
    domain.start_relay("relay", "");
    // Retention is applied once a second.
    std::thread::sleep(std::time::Duration::from_secs(3));
    assert_eq!(domain.history("bob"), numbered(0..10));
}

#[test]
fn a_bad_length_costs_one_batch_and_is_reported() {
    let mut domain = Domain::new("", &["bob"]);
    (0..5).for_each(|run| domain.publish("alice", &numbered(run..run + 1)));
    domain.relay.take().unwrap().terminate();
    let file = &segments(&domain, "relay")[0];
    let first_length = u32::from_be_bytes(fs::read(file).unwrap()[8..12].try_into().unwrap()) as usize;
    flip_bit(file, |_| 8 + 24 + first_length + 2);
    domain.start_relay("relay", "");
    domain.relays["relay"].await_words("are damaged");
    domain.publish("alice", &numbered(5..6));
    assert_eq!(domain.run("bob", "sub s --from start --no-follow", 5).says("missing").stdout, numbered(1..6));
    eventually(|| domain.alarms(), || domain.alarms().contains("log-damaged"));
}

#[test]
#[ignore = "needs root, to mount a small disk"]
fn a_disk_that_is_nearly_full_refuses_its_largest_publisher_and_loses_nothing() {
    let mut domain = Domain::serving("");
    domain.enrol("relay", "--kind relay");
    let disk = SmallDisk::at(domain.path("relay/logs"), "40m");
    domain.relay = Some(domain.start("relay", &format!("relay --listen {}:0", domain.host)));
    let domain = domain.with_stream("", &["bob"]);
    domain.write("rows.jsonl", large(0..50_000));
    let mut publisher = domain.spawn("alice", "pub s rows.jsonl");
    publisher.await_words("disk is nearly full");
    eventually(|| domain.alarms(), || domain.alarms().contains("disk-low"));
    domain.admin("stream add small");
    domain.write("one.jsonl", numbered(0..1));
    domain.admin("pub small one.jsonl");
    let status = domain.admin("status --json").json();
    assert!(status["disks"][0]["free_bytes"].as_u64() >= status["disks"][0]["reserve_bytes"].as_u64(), "{status}");
    assert!(publisher.is_running());

    disk.resize("100m");
    publisher.exits(0);
    assert!(domain.history("bob") == large(0..50_000));
    eventually(|| domain.alarms(), || !domain.alarms().contains("disk-low"));
}
