//! `kill -9`, stopped readers and expired logs.

use rustix::process::Signal;

use crate::harness::{Domain, Flow, eventually, files_under, numbered};

#[test]
fn killing_the_relay_loses_and_repeats_nothing() {
    let mut domain = Domain::new("", &["bob"]);
    let (subscriber, flow) = (domain.start("bob", "sub s"), Flow::start(&domain, "alice"));
    for _ in 0..3 {
        subscriber.await_progress();
        domain.relay = None;
        domain.relay = Some(domain.start("relay", "relay"));
    }
    subscriber.await_progress();
    let total = flow.finish();
    subscriber.assert_got_all(total);
    domain.relay = None;
    domain.run("bob", "sub s", 4).says("cannot use the relay");
    domain.relay = Some(domain.start("relay", "relay"));
    assert!(domain.history("bob") == numbered(0..total));
}

#[test]
fn killing_the_authority_stops_nothing_and_it_forgets_nothing() {
    let mut domain = Domain::new("", &["bob", "eve"]);
    let (subscriber, flow) = (domain.start("bob", "sub s"), Flow::start(&domain, "alice"));
    subscriber.await_progress();
    domain.authority = None;
    subscriber.await_progress();
    domain.admin("revoke eve").says("alice is not connected").says("not running");
    domain.authority = Some(domain.start("admin", "serve --no-relay"));
    domain.run("eve", "sub s", 3);
    domain.admin("rotate s");
    subscriber.await_progress();
    subscriber.assert_got_all(flow.finish());
}

#[test]
fn killing_an_authority_with_its_built_in_relay_loses_nothing() {
    let domain = Domain::empty();
    domain.admin(&format!("init acme --listen {}:0", domain.host));
    let server = domain.start("admin", "serve");
    domain.admin("stream add s");
    let (subscriber, flow) = (domain.start("admin", "sub s"), Flow::start(&domain, "admin"));
    subscriber.await_progress();
    drop(server);
    let _server = domain.start("admin", "serve");
    subscriber.await_progress();
    subscriber.assert_got_all(flow.finish());
}

#[test]
fn a_killed_durable_subscriber_misses_nothing_and_a_stopped_one_repeats_nothing() {
    let domain = Domain::new("", &["bob"]);
    let (mut subscriber, flow) = (domain.start("bob", "sub s --durable d"), Flow::start(&domain, "alice"));
    domain.run("bob", "sub s --durable d", 1).says("already running");
    let mut outputs = Vec::new();
    for _ in 0..3 {
        subscriber.await_lines(600);
        subscriber.signal(Signal::KILL);
        eventually(String::new, || !subscriber.is_running());
        outputs.push(subscriber.stdout());
        subscriber = domain.start("bob", "sub s --durable d");
    }
    subscriber.await_progress();
    let mut last = subscriber.terminate().stdout;
    let total = flow.finish();
    last += &domain.run("bob", "sub s --durable d --no-follow", 0).stdout;
    outputs.push(last);

    let mut next = 0;
    for (index, output) in outputs.iter().enumerate() {
        let whole_lines = &output[..=output.rfind('\n').unwrap()];
        let first: u64 = whole_lines[5..whole_lines.find('}').unwrap()].parse().unwrap();
        assert!(first <= next && (index == 0 || first > 0), "run {index} began at {first}, after {next}");
        next = first + whole_lines.lines().count() as u64;
        assert!(whole_lines == numbered(first..next));
    }
    assert_eq!(next, total);
}

#[test]
fn a_durable_subscriber_resumes_in_the_middle_of_a_chunk() {
    let domain = Domain::new("", &["bob"]);
    domain.publish("alice", &numbered(0..300));
    let parts = (0..3).map(|_| domain.run("bob", "sub s --durable d --from start --count 100", 0).stdout);
    assert_eq!(parts.collect::<String>(), numbered(0..300));
}

#[test]
fn one_damaged_record_in_a_synced_log_costs_only_its_own_events() {
    let mut domain = Domain::new("", &["bob"]);
    for events in [0..1, 1..2] {
        domain.publish("alice", &numbered(events));
    }
    domain.relay = None;
    let segment = files_under(&domain.path("relay/logs")).into_iter().find(|path| path.extension().is_some()).unwrap();
    let mut bytes = std::fs::read(&segment).unwrap();
    // This byte is past the run's opening heartbeat, and inside its batch of events.
    bytes[400] ^= 1;
    std::fs::write(segment, bytes).unwrap();
    domain.relay = Some(domain.start("relay", "relay"));
    let output = domain.run("bob", "sub s --from start --no-follow", 5).says("gap: 1 event (seq 0)");
    assert_eq!(output.stdout, numbered(1..2));
}

#[test]
fn a_killed_pub_resumes_its_file_exactly() {
    let domain = Domain::new("", &["bob"]);
    domain.write("f.jsonl", numbered(0..150_000));
    let (subscriber, publisher) = (domain.start("bob", "sub s"), domain.spawn("alice", "pub s f.jsonl"));
    subscriber.await_lines(1000);
    publisher.signal(Signal::STOP);
    domain.run("alice", "pub s f.jsonl --resume", 1).says("another `pub`");
    drop(publisher);
    let resumed = domain.run("alice", "pub s f.jsonl --resume --json", 0).json()["events"].as_u64().unwrap();
    assert!((1..150_000).contains(&resumed), "{resumed}");
    subscriber.assert_got_all(150_000);
    domain.run("bob", "sub s --from start --no-follow --where `n < 0`", 0).says("publisher silent");
}

/// 40 MiB of lines: more than sockets, queues and caches hold.
fn bulk() -> String {
    let padding = "0".repeat(16_379);
    (0..2560).map(|number| format!("{padding}{number:04}\n")).collect()
}

#[test]
fn a_stopped_subscriber_delays_no_other_and_catches_up() {
    let domain = Domain::new("", &["bob", "slow"]);
    let [bob, slow] = ["bob", "slow"].map(|home| domain.start(home, "sub s --format lines --count 2560"));
    slow.signal(Signal::STOP);
    domain.write("bulk.log", bulk());
    domain.run("alice", "pub s bulk.log", 0);
    assert!(bob.exits(0).stdout == bulk());
    slow.signal(Signal::CONT);
    assert!(slow.exits(0).stdout == bulk());
}

#[test]
fn without_a_log_a_stopped_subscriber_gets_a_gap_or_holds_up_the_publisher() {
    let domain = Domain::new("--retain 0", &["slow"]);
    domain.write("bulk.log", bulk());
    let slow = domain.start("slow", "sub s --format lines");
    slow.signal(Signal::STOP);
    domain.run("alice", "pub s bulk.log", 0);
    slow.signal(Signal::CONT);
    slow.await_ending("2559\n");
    slow.signal(Signal::TERM);
    let output = slow.exits(5);
    let missing = 2560 - output.stdout.lines().count();
    output.says(&format!("gap: {missing} events"));

    domain.admin("stream set s --overflow block");
    let [slow, quick] = [(); 2].map(|()| domain.start("slow", "sub s --format lines --count 2560"));
    slow.signal(Signal::STOP);
    let mut publisher = domain.spawn("alice", "pub s bulk.log");
    quick.await_lines(800);
    // This is longer than a client waits for a silent relay. The stopped subscriber must not mistake it for one.
    std::thread::sleep(std::time::Duration::from_secs(11));
    assert!(publisher.is_running());
    slow.signal(Signal::CONT);
    publisher.exits(0);
    assert!(slow.exits(0).stdout == bulk() && quick.exits(0).stdout == bulk());
}

#[test]
fn expired_retention_gives_an_exact_gap() {
    let domain = Domain::new("", &["bob"]);
    domain.publish("alice", &numbered(0..100));
    domain.run("bob", "sub s --durable d --from start --count 40", 0);
    domain.admin("stream set s --retain 1s --discard");
    let log_bytes = || {
        files_under(&domain.path("relay/logs"))
            .iter()
            .filter(|path| path.extension().is_some_and(|extension| extension == "log"))
            .filter_map(|path| path.metadata().ok())
            .map(|file| file.len())
            .sum::<u64>()
    };
    eventually(|| "the log to expire".into(), || log_bytes() <= 8);
    domain.admin("stream set s --retain 1h");
    domain.publish("alice", &numbered(100..110));
    let resumed =
        domain.run("bob", "sub s --durable d --no-follow", 5).says("gap: 60 events (seq 40 to 99) from alice");
    assert_eq!(resumed.stdout, numbered(100..110));
    assert_eq!(domain.run("bob", "sub s --durable d --no-follow", 0).stdout, "");
}
