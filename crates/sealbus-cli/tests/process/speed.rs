//! `bench` and `pairwise-mac`. Nothing here depends on how fast they are.

use crate::harness::{Domain, numbered};

#[test]
fn bench_reports_what_really_passed_and_keeps_off_other_streams() {
    let domain = Domain::new("", &["bob"]);
    domain.run("admin", "bench s", 2).says("begins with `bench`");
    domain.admin("stream add bench --retain-size 64MiB");
    domain.run("admin", "bench --size 8", 2).says("from 16 bytes");
    domain.run("bob", "bench", 3);
    let report = domain.admin("bench --time 1s --rate 50 --size 64 --json").json();
    let count = |part: &str| report[part]["events"].as_u64().unwrap();
    let stored = domain.admin("sub bench --from start --no-follow").stdout.lines().count() as u64;
    assert_eq!(count("latency") + count("throughput"), stored);
    assert!(report["latency"]["median_us"].as_u64() <= report["latency"]["worst_us"].as_u64());
    assert_eq!(domain.history("bob"), "");
    domain.admin("stream set bench --bandwidth 1MB/s");
    domain.admin("bench --time 1s --rate 100000 --size 64KiB").says("lower --rate");
}

#[test]
fn pairwise_mac_carries_views_and_resumes_and_says_where_it_cannot_serve() {
    let domain = Domain::new("--stack pairwise-mac", &["bob", "eve"]);
    domain.admin("grant eve subscribe s --where n<3 --replace");
    domain.write("in.jsonl", numbered(0..5));
    domain.run("alice", "pub s in.jsonl", 0);
    domain.write("in.jsonl", numbered(0..8));
    domain.run("alice", "pub s in.jsonl --resume", 0).says("resuming after 5 events");
    assert_eq!((domain.history("bob"), domain.history("eve")), (numbered(0..8), numbered(0..3)));
    domain.run("admin", "grant bob subscribe s --history", 2).says("cannot verify earlier events");
    domain.run("admin", "stream add b --mode broker --stack pairwise-mac", 2).says("streams on relays");
}

#[test]
fn pub_warns_when_it_has_published_more_than_the_log_keeps() {
    let domain = Domain::new("--retain-size 4KiB", &[]);
    domain.write("in.jsonl", numbered(0..1000));
    domain.run("alice", "pub s in.jsonl", 0).says("more than the 4KiB that s retains");
}
