//! Networks of relays: routes, redundant paths, admission and policing.

use std::time::Instant;

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{Domain, Flow, Process, eventually, numbered};
use crate::rogue::{Misbehaviour, Rogue};

const LADDER: &str = "a1 m1 b1 a2 m2 b2";

/// Adds the stream `s`, its publisher `alice` and its subscriber `bob`, each attached at these relays.
fn attach_members(domain: &Domain, stream_flags: &str, alice: &str, bob: &str) {
    domain.admin(&format!("stream add s {stream_flags}"));
    for (member, at, action) in [("alice", alice, "publish"), ("bob", bob, "subscribe")] {
        domain.enrol(member, &format!("--at {at}"));
        domain.admin(&format!("grant {member} {action} s"));
    }
}

pub(crate) fn network(relays: &str, links: &str, stream_flags: &str, alice: &str, bob: &str) -> Domain {
    let mut domain = Domain::serving("");
    domain.add_relays(relays);
    domain.link(links);
    attach_members(&domain, stream_flags, alice, bob);
    domain
}

/// Two paths of three relays, with nothing between them.
fn ladder() -> Domain {
    network(LADDER, "a1-m1 m1-b1 a2-m2 m2-b2", "", "a1,a2", "b1,b2")
}

/// Ends the flow, and checks that the subscriber got every event once and reported no loss.
fn assert_whole(subscriber: Process, flow: Flow) {
    subscriber.await_progress();
    subscriber.assert_got_all(flow.finish());
}

#[test]
fn killing_any_relay_on_either_of_two_paths_loses_and_doubles_nothing() {
    let mut domain = ladder();
    let (subscriber, flow) = (domain.start("bob", "sub s --paths 2"), Flow::start(&domain, "alice"));
    // With no authority to plan around it, only the second path can account for what arrives.
    domain.await_paths("bob", &["a1 m1 b1: up", "a2 m2 b2: up"]);
    domain.authority = None;
    for relay in LADDER.split(' ') {
        subscriber.await_progress();
        let recoveries = subscriber.stderr().matches("reconnected").count();
        domain.relays.remove(relay);
        subscriber.await_lines(subscriber.lines() + 500);
        domain.start_relay(relay, "");
        eventually(|| subscriber.stderr(), || subscriber.stderr().matches("reconnected").count() > recoveries);
    }
    let total = flow.finish();
    subscriber.assert_got_all(total);
    let again = domain.run("bob", "sub s --paths 2 --from start --no-follow", 0);
    assert!(again.stdout == numbered(0..total), "its routes must outlast the authority and its own restart");
    domain.run("bob", "sub s --paths 2 --max-latency 1s", 4).says("only the authority");
}

#[test]
fn a_relay_that_is_stopped_or_slow_does_no_more_harm() {
    let domain = ladder();
    let (subscriber, flow) = (domain.start("bob", "sub s --paths 2"), Flow::start(&domain, "alice"));
    for relay in ["a1", "m1", "b1"] {
        subscriber.await_progress();
        domain.relays[relay].signal(Signal::STOP);
        subscriber.await_lines(subscriber.lines() + 1500);
        domain.relays[relay].signal(Signal::CONT);
    }
    domain.await_paths("bob", &["a1 m1 b1: up", "a2 m2 b2: up"]);
    domain.admin("link add m2 b2 --bandwidth 10kbit");
    subscriber.await_lines(subscriber.lines() + 3000);
    let completeness = |origin: &str| {
        let paths = domain.admin("status --json").json()["paths"].clone();
        paths.as_array().unwrap().iter().find(|path| path["relays"][0] == origin).unwrap()["completeness"]
            .as_f64()
            .unwrap()
    };
    eventually(|| "the slow path to fall behind".into(), || completeness("a2") < 0.9);
    domain.relays["a2"].signal(Signal::STOP);
    assert_whole(subscriber, flow);
}

#[test]
fn a_relay_that_lies_to_the_subscriber_or_the_publisher_does_no_more_harm() {
    let mut domain = Domain::serving("");
    let rogues =
        [("a1", Misbehaviour::AcknowledgesAndDiscards), ("b1", Misbehaviour::Tampers)].map(|(relay, misbehaviour)| {
            domain.enrol(relay, "--kind relay");
            Rogue::before(&mut domain, relay, misbehaviour)
        });
    domain.add_relays("a2 a3 b2");
    domain.link("a2-b1 a3-b2 a1-b1");
    domain.admin("link add a2 b1 --latency 5ms");
    attach_members(&domain, "", "a2,a3", "b1,b2");
    let (subscriber, flow) = (domain.start("bob", "sub s --paths 2"), Flow::start(&domain, "alice"));
    eventually(|| "every kind of tampering".into(), || rogues[1].tampered_batches() > 60);
    domain.await_paths("bob", &["a2 b1: faulty", "a3 b2: up"]);
    assert!(subscriber.stderr().contains("faulty path: a batch that came by a2 > b1"), "{}", subscriber.stderr());

    domain.admin("attach alice --at a1 --at a3");
    eventually(|| "false acknowledgements".into(), || rogues[0].tampered_batches() > 60);
    assert_whole(subscriber, flow);
}

#[test]
fn one_path_moves_to_a_new_route_fills_the_gap_from_the_log_and_moves_back() {
    let mut domain = network("a quick slow b", "a-quick quick-b a-slow", "", "a", "b");
    domain.admin("link add slow b --latency 20ms");
    let (subscriber, flow) = (domain.start("bob", "sub s"), Flow::start(&domain, "alice"));
    domain.await_paths("bob", &["a quick b: up"]);
    domain.relays.remove("quick");
    domain.await_paths("bob", &["a slow b: up"]);
    assert!(domain.admin("link list").stdout.lines().any(|line| line.contains("a - quick") && line.contains("down")));
    subscriber.await_progress();
    domain.start_relay("quick", "--no-listen");
    domain.await_paths("bob", &["a quick b: up"]);
    domain.admin("link remove quick b");
    domain.await_paths("bob", &["a slow b: up"]);
    assert_whole(subscriber, flow);
    assert!(["quick", "slow", "b"].iter().all(|relay| !domain.path(relay).join("logs").exists()));
}

#[test]
fn what_only_another_of_the_publishers_relays_has_is_fetched_from_there() {
    let mut domain = network("near far b", "near-b", "", "near,far", "b");
    domain.admin("link add far b --latency 20ms");
    domain.publish("alice", &numbered(0..10));
    domain.relays.remove("near");
    domain.publish("alice", &numbered(10..20));
    domain.start_relay("near", "");
    let routes = || domain.admin("status --json").json()["routes"].as_array().unwrap().clone();
    let is_back =
        |route: &serde_json::Value| route["relays"] == serde_json::json!(["near", "b"]) && route["duty"] == "active";
    eventually(|| format!("{:?}", routes()), || routes().iter().any(is_back));
    assert_eq!(domain.history("bob"), numbered(0..20));

    // With the authority gone too, the subscriber turns to its spare route by itself.
    let (subscriber, flow) = (domain.start("bob", "sub s"), Flow::start(&domain, "alice"));
    subscriber.await_progress();
    domain.authority = None;
    domain.relays.remove("near");
    subscriber.await_lines(subscriber.lines() + 500);
    domain.start_relay("near", "");
    assert_whole(subscriber, flow);
}

#[test]
fn a_log_stays_readable_when_its_publisher_moves_and_revocation_pins_it_there() {
    let domain = network("old new b", "old-b new-b", "", "old", "b");
    let flow = Flow::start(&domain, "alice");
    let subscriber = domain.start("bob", "sub s --from start");
    subscriber.await_progress();
    domain.admin("attach alice --at new");
    subscriber.await_lines(subscriber.lines() + 500);
    let total = flow.finish();
    subscriber.assert_got_all(total);
    domain.admin("revoke alice");
    assert!(domain.history("bob") == numbered(0..total));
}

#[test]
fn a_chunk_crosses_each_link_once_and_only_toward_those_who_need_it() {
    let domain = network("a m x y idle", "a-m m-x m-y m-idle x-y idle-x", "", "a", "x");
    for (member, at, limits) in
        [("carol", "x", ""), ("dave", "x", ""), ("erin", "y", "--fields n"), ("absent", "idle", "--fields pad")]
    {
        domain.enrol(member, &format!("--at {at}"));
        domain.admin(&format!("grant {member} subscribe s {limits}"));
    }
    let subscribers = ["bob", "carol", "dave", "erin"].map(|member| domain.start(member, "sub s"));
    let lines: String =
        (0..200).map(|number| format!("{{\"n\":{number},\"pad\":\"{}\"}}\n", "x".repeat(5000))).collect();
    domain.publish("alice", &lines);
    subscribers.iter().for_each(|subscriber| subscriber.await_lines(200));
    let copies = |link: &str| domain.bytes_on(link) as f64 / lines.len() as f64;
    eventually(
        || domain.admin("link list --json").stdout,
        || copies("a-m") >= 1.0 && copies("m-x") >= 1.0 && copies("m-y") > 0.0,
    );
    assert!(
        copies("a-m") < 1.2 && copies("m-x") < 1.2 && copies("m-y") < 0.1,
        "{}",
        domain.admin("link list --json").stdout
    );
    assert_eq!(["idle-m", "idle-x", "x-y"].map(|link| domain.bytes_on(link)), [0; 3]);
}

#[test]
fn an_impossible_request_is_refused_with_what_would_make_it_possible() {
    let mut domain = network("west east", "", "--rate 100 --bandwidth 1Mbit", "west", "east");
    let refusal = |domain: &Domain, flags: &str| domain.run("bob", &format!("sub s --no-follow {flags}"), 2);
    refusal(&domain, "").says("no path exists between west and east; a link must join them");
    domain.admin("link add west east --latency 12ms --bandwidth 1.2Mbit");
    refusal(&domain, "--paths 2").says("only one path exists between west and east").says("must attach at 2 relays");
    refusal(&domain, "--max-latency 5ms").says("west > east takes 12ms").says("allow 12ms");
    refusal(&domain, "--rate 200").says("s has 100 Hz");
    domain.run("bob", "sub s --no-follow --max-latency 12ms", 0);

    domain.admin("stream add t --rate 100 --bandwidth 1Mbit");
    domain.admin("grant alice publish t");
    domain.admin("grant bob subscribe t");
    let holder = domain.start("bob", "sub t --rate 100");
    refusal(&domain, "--rate 50").says("from west to east has 200kbit/s to spare, and this needs 500kbit/s");
    domain.run("bob", "sub s --no-follow --rate 20", 0);
    holder.terminate();
    eventually(
        || "the capacity to be free".into(),
        || domain.spawn("bob", "sub s --no-follow --rate 50").exit_code() == 0,
    );

    domain.add_relays("west2 east2");
    domain.link("west2-west east-east2");
    domain.admin("attach alice --at west,west2");
    domain.admin("attach bob --at east,east2");
    refusal(&domain, "--paths 2").says("only one path exists").says("more links are needed");
    domain.link("west2-east2");
    domain.run("bob", "sub s --no-follow --paths 2", 0);

    domain.run("admin", "link add west west", 2).says("two different relays");
    domain.run("admin", "link add west nowhere", 2).says("no relay named nowhere");
    domain.run("admin", "link add west alice", 2).says("no relay named alice");
    domain.run("admin", "link add west r@stranger", 2).says("stranger is not a peer");
    domain.run("admin", "invite carol --out carol.invite --at nowhere", 2).says("no relay named nowhere");
    assert!(!domain.path("carol.invite").exists());
}

#[test]
fn a_publisher_over_its_bandwidth_is_slowed_loses_nothing_and_holds_up_no_other() {
    let domain = Domain::new("--bandwidth 400kbit", &["bob"]);
    domain.enrol("modest", "");
    domain.admin("grant modest publish s");
    let flood: String =
        (0..300).map(|number| format!("{{\"n\":{number},\"pad\":\"{}\"}}\n", "x".repeat(1000))).collect();
    domain.write("flood.jsonl", &flood);
    let (subscriber, began) = (domain.start("bob", "sub s"), Instant::now());
    let mut modest = domain.start("modest", "pub s");
    let flooding = domain.spawn("alice", "pub s flood.jsonl");
    subscriber.await_lines(1);
    modest.feed("{\"modest\":1}\n");
    flooding.exits(0);
    // Only the least time is checked, which no slow machine can fail.
    assert!(began.elapsed().as_secs_f64() > 0.9 * flood.len() as f64 / 50_000.0);
    subscriber.await_lines(301);
    modest.exits(0);
    let received = subscriber.terminate().stdout;
    assert!(received.replace("{\"modest\":1}\n", "") == flood && !received.ends_with("{\"modest\":1}\n"));
}

#[test]
fn a_stream_with_no_log_that_blocks_loses_nothing_across_relays() {
    let domain = network("a m b", "a-m m-b", "--retain 0 --overflow block", "a", "b");
    let subscriber = domain.start("bob", "sub s");
    domain.publish("alice", &numbered(0..1));
    subscriber.await_lines(1);
    let line = format!("{}\n", "x".repeat(100_000));
    // This is more than the queues of three relays and all the sockets between them can hold.
    domain.write("large.txt", line.repeat(1200));
    subscriber.signal(Signal::STOP);
    let mut publisher = domain.spawn("alice", "pub s large.txt");
    eventually(|| "the queues to fill".into(), || domain.bytes_on("a-m") > 8 << 20);
    assert!(publisher.is_running());
    subscriber.signal(Signal::CONT);
    publisher.exits(0);
    subscriber.await_lines(1201);
    assert_eq!(subscriber.terminate().stdout.lines().count(), 1201);
}

impl Domain {
    /// Waits for the paths that a member's subscription is reading, each as `a b c: health`.
    #[track_caller]
    pub(crate) fn await_paths(&self, member: &str, expected: &[&str]) {
        let paths = || {
            let describe = |path: &Value| {
                let relays: Vec<&str> = path["relays"].as_array().unwrap().iter().filter_map(Value::as_str).collect();
                format!("{}: {}", relays.join(" "), path["health"].as_str().unwrap())
            };
            let status = self.admin("status --json").json();
            let own = status["paths"]
                .as_array()
                .unwrap()
                .iter()
                .filter(|path| path["name"] == member && path["duty"] == "active");
            let mut all: Vec<String> = own.map(describe).collect();
            all.sort();
            all
        };
        eventually(|| format!("{expected:?} in {:?}", paths()), || paths() == expected);
    }

    /// The bytes sent on a link in both directions, as its relays last reported. Name its ends in alphabetical order.
    pub(crate) fn bytes_on(&self, link: &str) -> u64 {
        let (links, ends): (_, Vec<&str>) = (self.admin("link list --json").json(), link.split('-').collect());
        let link = links.as_array().unwrap().iter().find(|link| link["relays"] == Value::from(ends.clone())).unwrap();
        link["bytes_sent"].as_array().unwrap().iter().filter_map(Value::as_u64).sum()
    }
}
