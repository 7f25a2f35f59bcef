//! What a log in JetStream adds: replicas, history, resuming and pins.

use std::fs;

use sealbus_sim::servers::free_port;

use crate::carrier_servers::{JETSTREAM, Server, Tenant};
use crate::carriers::domain;
use crate::harness::{Domain, Flow, eventually, files_under, numbered};

fn cluster() -> Vec<Server> {
    let host = Domain::empty().host.clone();
    let ports: Vec<String> = (0..3).map(|_| format!("{host}:{}", free_port(&host))).collect();
    let routes = ports.iter().map(|port| format!("\"nats://{port}\"")).collect::<Vec<_>>().join(",");
    let settings = |(name, port)| {
        format!("{JETSTREAM}\nserver_name: n{name}\ncluster {{ name: c, listen: \"{port}\", routes: [{routes}] }}")
    };
    ports.iter().enumerate().map(|one| Server::nats(&settings(one))).collect()
}

#[test]
#[ignore = "needs nats-server"]
fn killing_the_leader_loses_and_doubles_nothing() {
    let (mut servers, domain) = (cluster(), Domain::serving(""));
    // Members learn of the other two servers from the one that is named.
    let add = format!("stream add s --via {} --replicas 3 --retain-size 64MiB", servers[0].url());
    eventually(|| "the cluster to form".into(), || domain.spawn("admin", &add).exit_code() == 0);
    for (member, action) in [("alice", "publish"), ("bob", "subscribe")] {
        domain.enrol(member, "");
        domain.admin(&format!("grant {member} {action} s"));
    }
    domain.enrol("carol", "");
    domain.admin("grant carol subscribe s --fields n");
    let (subscribers, flow) =
        (["bob", "carol"].map(|home| domain.start(home, "sub s")), Flow::at(200, &domain, "alice"));
    let mut killed = Vec::new();
    // The named server goes too, whether or not it leads.
    while killed.len() < 2 || !killed.contains(&0) {
        let mut victim = None;
        eventually(
            || "every replica to be current".into(),
            || {
                let tenant = Tenant::of(&servers[0]);
                let cluster = tenant.api(&format!("STREAM.INFO.{}", tenant.log_name()), "")["cluster"].take();
                let is_whole =
                    cluster["replicas"].as_array().unwrap().iter().filter(|one| one["current"] == true).count() == 2;
                victim =
                    cluster["leader"].as_str().filter(|_| is_whole).map(|name| name[1..].parse::<usize>().unwrap());
                victim.is_some()
            },
        );
        let victim = if killed.len() < 2 { victim.unwrap() } else { 0 };
        subscribers.iter().for_each(|subscriber| subscriber.await_progress());
        servers[victim].process = None;
        subscribers.iter().for_each(|subscriber| subscriber.await_lines(subscriber.lines() + 200));
        let stopped = servers.remove(victim);
        servers.insert(victim, stopped.started());
        killed.push(victim);
    }
    let total = flow.finish();
    subscribers.into_iter().for_each(|subscriber| subscriber.assert_got_all(total));
    assert!(domain.history("bob") == numbered(0..total));
}

#[test]
#[ignore = "needs nats-server"]
fn history_durable_names_and_a_killed_publisher_resume_across_views_and_restarts() {
    let mut server = Server::nats(JETSTREAM);
    let (tenant, domain) = (Tenant::of(&server), domain(&format!("--via {}", server.url()), &["bob"]));
    domain.admin("grant bob subscribe s --fields n --replace");
    domain.publish("alice", &numbered(0..10));
    assert_eq!(domain.run("bob", "sub s --from start --durable d --count 4", 0).stdout, numbered(0..4));
    domain.admin("grant bob subscribe s --fields n,other --replace");
    domain.write(
        "rest.jsonl",
        (10..200)
            .map(|n| format!("{{\"n\":{n},\"t\":\"2020-01-01T00:00:{:02}.{}Z\"}}\n", n / 10, n % 10))
            .collect::<String>(),
    );
    let (watcher, publisher) =
        (domain.start("bob", "sub s"), domain.spawn("alice", "pub s rest.jsonl --time-field t --realtime"));
    watcher.await_lines(5);
    drop((publisher, watcher));
    // What another tenant writes last must not decide where the run is resumed.
    let of_full_view =
        tenant.received().into_iter().filter(|(topic, _)| topic.starts_with("sealbus") && topic.contains(".log.0."));
    let newest = of_full_view.map(|(topic, _)| topic).next_back().unwrap();
    let (_, earliest) = tenant.received().into_iter().find(|(topic, _)| *topic == newest).unwrap();
    tenant.send(&newest, &earliest);
    tenant.send(&format!("{newest} stored"), b"junk");
    eventually(|| "it to be stored".into(), || tenant.received().iter().any(|(topic, _)| topic == "stored"));
    server.process.take().unwrap().signal(rustix::process::Signal::TERM);
    domain.run("alice", "pub s rest.jsonl", 4).says("cannot use the carrier").says(&server.address);
    let _server = server.started();
    domain.run("alice", "pub s rest.jsonl --resume", 0);
    // The kill may have come between the two views of one batch, which this subscriber is then sent again.
    let distinct =
        |text: String| text.split_inclusive('\n').map(str::to_owned).collect::<std::collections::BTreeSet<_>>();
    assert_eq!(distinct(domain.run("bob", "sub s --durable d --no-follow", 0).stdout), distinct(numbered(4..200)));
    assert_eq!(domain.history("admin").lines().count(), 200);
    assert!(domain.history("bob").starts_with(&numbered(0..15)), "the earlier view is read first");
    domain.publish("alice", &numbered(200..201));
    domain.admin("grant bob subscribe s --where `n < 0` --replace");
    assert_eq!(domain.run("bob", "sub s --durable d --no-follow", 5).says("narrowed").stdout, "");
    domain.run("bob", "sub s --paths 2", 2).says("on a carrier");
    domain.run("admin", "stream set s --retain 0", 2).says("lose its log");
}

#[test]
#[ignore = "needs nats-server"]
fn revocation_pins_a_run_where_the_log_had_it() {
    let server = Server::nats(JETSTREAM);
    let mut domain = domain(&format!("--via {}", server.url()), &["bob"]);
    let (subscriber, mut publisher) = (domain.start("bob", "sub s"), domain.start("alice", "pub s"));
    publisher.feed(&numbered(0..5));
    subscriber.assert_got_all(5);
    let old_lease = fs::read(domain.path("alice/lease")).unwrap();
    domain.admin("revoke alice");
    publisher.exits_unprompted(3).says("revoked");
    assert_eq!(domain.run("bob", "sub s --from start --no-follow", 0).says("publisher revoked").stdout, numbered(0..5));

    domain.authority = None;
    domain.write("alice/lease", old_lease);
    domain.publish("alice", &numbered(5..10));
    assert_eq!(domain.run("bob", "sub s --from start --no-follow", 5).says("lost its grant").stdout, numbered(0..5));
}

#[test]
#[ignore = "needs nats-server"]
fn a_log_that_is_cut_full_or_gone_is_never_silent() {
    let server = Server::nats(JETSTREAM);
    let (tenant, domain) = (Tenant::of(&server), domain(&format!("--via {}", server.url()), &["bob"]));
    let name = tenant.log_name();
    domain.run("bob", "sub s --durable d --no-follow", 0);
    domain.publish("alice", &numbered(0..5));
    tenant.api(&format!("STREAM.PURGE.{name}"), "");
    assert_eq!(domain.run("bob", "sub s --durable d --no-follow", 5).says("gap").stdout, "");
    assert_eq!(domain.run("bob", "sub s --from start --no-follow", 5).says("gap").stdout, "");

    let mut config = tenant.api(&format!("STREAM.INFO.{name}"), "")["config"].take();
    (config["discard"], config["max_bytes"]) = ("new".into(), 100.into());
    tenant.api(&format!("STREAM.UPDATE.{name}"), &config.to_string());
    domain.write("more.jsonl", numbered(5..10));
    let refused = domain.run("alice", "pub s more.jsonl", 4).says("maximum bytes exceeded");
    assert!(!refused.stderr.contains("published 5"));

    tenant.api(&format!("STREAM.DELETE.{name}"), "");
    domain.run("alice", "pub s more.jsonl", 4).says("has no stream");
    domain.admin(&format!("stream set s --via {}", server.url()));
    domain.run("alice", "pub s more.jsonl", 0);
    assert_eq!(domain.run("bob", "sub s --durable d --no-follow", 5).stdout, numbered(5..10));
}

#[test]
#[ignore = "needs nats-server"]
fn a_peer_shares_a_stream_on_jetstream_through_one_of_the_owners_relays() {
    let (server, clinic) = (Server::nats(JETSTREAM), Domain::named("clinic", ""));
    let mut acme = domain(&format!("--via {} --retain-size 16MiB", server.url()), &["bob"]);
    acme.add_relays("gate");
    acme.invite_peer(&clinic, "clinic", "");
    ["carol", "dave"].iter().for_each(|member| clinic.enrol(member, ""));
    acme.admin("grant carol@clinic subscribe s --fields n --where `n >= 0`");
    let subscriber = clinic.start("carol", "sub s@acme");
    acme.publish("alice", "{\"n\":0,\"name\":\"Lovelace\"}\n{\"n\":-1}\n");
    subscriber.await_lines(1);
    acme.relays.remove("gate");
    acme.admin("rotate s");
    acme.publish("alice", &numbered(1..100));
    acme.start_relay("gate", "");
    subscriber.await_lines(100);

    acme.admin("stream set s --trust-foreign-publishers");
    acme.admin("grant dave@clinic publish s");
    clinic.write("rows.jsonl", numbered(100..110));
    clinic.run("dave", "pub s@acme rows.jsonl", 0);
    subscriber.await_lines(110);
    let sorted = |text: String| {
        let mut lines: Vec<String> = text.lines().map(String::from).collect();
        lines.sort();
        lines
    };
    assert_eq!(sorted(clinic.run("carol", "sub s@acme --from start --no-follow", 0).stdout), sorted(numbered(0..110)));
    assert_eq!(acme.history("bob").lines().count(), 111);
    let address = server.address.as_bytes();
    let names_server =
        |file| fs::read(file).is_ok_and(|bytes| bytes.windows(address.len()).any(|part| part == address));
    assert!(
        !files_under(&clinic.path("carol")).into_iter().chain(files_under(&clinic.path("admin"))).any(names_server)
    );

    acme.admin("stream remove s --discard");
    assert_eq!(subscriber.exits_unprompted(3).stdout, numbered(0..110));
    assert_eq!(Tenant::of(&server).api("STREAM.NAMES", "")["total"], 0);
}
