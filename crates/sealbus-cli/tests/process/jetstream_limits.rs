//! JetStream with its operator's limits and settings, and after it has lost data.

use std::fs;
use std::net::TcpListener;

use rustix::process::Signal;
use serde_json::json;

use crate::carrier_servers::{JETSTREAM, Server, Tenant, is_nats_recent};
use crate::carriers::domain;
use crate::harness::{Domain, eventually, files_under, numbered};

/// A server whose anonymous clients are in an account with these settings.
fn with_account(settings: &str) -> Server {
    Server::nats(&format!(
        "{JETSTREAM}\naccounts {{ A {{ {settings}, users: [{{ user: u, password: u }}] }} }}\nno_auth_user: u"
    ))
}

#[test]
#[ignore = "needs nats-server"]
fn an_accounts_max_payload_limits_batches() {
    let server = with_account("jetstream: enabled, limits { max_payload: 65536 }");
    let domain = domain(&format!("--via {}", server.url()), &["bob"]);
    // The account's limit comes a moment after the server's own, so one try could be lucky.
    (0..5).for_each(|number| _ = domain.admin(&format!("stream add t{number} --via {}", server.url())));
    let streams = domain.admin("streams --json").json();
    assert!(streams.as_array().unwrap().iter().all(|one| one["carrier"]["max_message_bytes"] == 65536), "{streams}");
    domain.publish("alice", &numbered(0..30_000));
    assert!(domain.history("bob") == numbered(0..30_000));
}

#[test]
#[ignore = "needs nats-server"]
fn a_log_is_the_same_after_a_restart_an_update_and_a_restart() {
    let mut server = Server::nats(JETSTREAM);
    let domain = domain(&format!("--via {}", server.url()), &["bob"]);
    domain.publish("alice", &numbered(0..5));
    domain.run("bob", "sub s --durable d --from start --no-follow", 0);
    // A log's time of creation counts in seconds.
    std::thread::sleep(std::time::Duration::from_millis(1100));
    for change in ["stream set s --retain 2d", "rotate s"] {
        server.stop();
        server = server.started();
        domain.admin(change);
    }
    domain.publish("alice", &numbered(5..10));
    assert_eq!(domain.run("bob", "sub s --durable d --no-follow", 0).stdout, numbered(5..10));
}

#[test]
#[ignore = "needs nats-server"]
fn events_under_reused_sequence_numbers_are_delivered() {
    let server = Server::nats(JETSTREAM);
    let domain = domain(&format!("--via {}", server.url()), &["bob"]);
    let read = |flags| domain.run("bob", &format!("sub s --durable d --no-follow {flags}"), 0).stdout;
    let _server = lose_the_tail(server, &domain, || assert_eq!(read("--from start"), numbered(0..10)));
    (10..14).for_each(|number| domain.publish("alice", &numbered(number..number + 1)));
    assert_eq!(read(""), numbered(10..14));
}

#[test]
#[ignore = "needs nats-server"]
fn reused_sequence_numbers_are_noticed_through_another_domains_relay() {
    let (server, clinic) = (Server::nats(JETSTREAM), Domain::named("clinic", ""));
    let mut acme = domain(&format!("--via {}", server.url()), &[]);
    acme.add_relays("gate");
    acme.invite_peer(&clinic, "clinic", "");
    clinic.enrol("carol", "");
    acme.admin("grant carol@clinic subscribe s");
    let durable = "sub s@acme --durable d --from start";
    let _server = lose_the_tail(server, &acme, || clinic.start("carol", durable).assert_got_all(10));
    // This subscriber has the relay keep the new events, from before the durable one's place.
    let live = clinic.start("carol", "sub s@acme");
    (10..14).for_each(|number| acme.publish("alice", &numbered(number..number + 1)));
    live.await_lines(4);
    assert_eq!(clinic.run("carol", &format!("{durable} --count 4 --idle 20s"), 0).stdout, numbered(10..14));
}

/// Publishes ten events, calls `read`, and then has the server lose the last five.
fn lose_the_tail(mut server: Server, domain: &Domain, read: impl FnOnce()) -> Server {
    domain.publish("alice", &numbered(0..5));
    server.stop();
    let store = server.folder.path("store");
    let earlier: Vec<_> = files_under(&store).into_iter().map(|path| (fs::read(&path).unwrap(), path)).collect();
    server = server.started();
    domain.publish("alice", &numbered(5..10));
    read();
    server.stop();
    files_under(&store).iter().for_each(|path| fs::remove_file(path).unwrap());
    earlier.iter().for_each(|(bytes, path)| fs::write(path, bytes).unwrap());
    server.started()
}

#[test]
#[ignore = "needs nats-server"]
fn subscribers_that_have_ended_leave_room_under_max_consumers() {
    let server = with_account("jetstream { max_consumers: 5 }");
    let (tenant, domain) = (Tenant::of(&server), domain(&format!("--via {}", server.url()), &["bob"]));
    domain.publish("alice", &numbered(0..5));
    let consumers = || tenant.api(&format!("CONSUMER.NAMES.{}", tenant.log_name()), "")["total"].take();
    for _ in 0..7 {
        assert_eq!(domain.history("bob"), numbered(0..5));
        assert_eq!(consumers(), 0);
    }
    (0..7).for_each(|_| _ = domain.start("bob", "sub s").kill());
    eventually(|| "their consumers to expire".into(), || consumers() == 0);
    let config = json!({ "ack_policy": "none", "inactive_threshold": 1_u64 << 40 });
    let lasting = json!({ "stream_name": tenant.log_name(), "config": config });
    eventually(
        || "others to take all the room".into(),
        || {
            tenant.send(&format!("$JS.API.CONSUMER.CREATE.{} made", tenant.log_name()), lasting.to_string().as_bytes());
            consumers() == 5
        },
    );
    domain.run("bob", "sub s", 4).says("max_consumers");
}

#[test]
#[ignore = "needs nats-server"]
fn a_subscriber_that_pauses_for_longer_than_its_consumer_lasts_goes_on() {
    let server = Server::nats(JETSTREAM);
    let (tenant, domain) = (Tenant::of(&server), domain(&format!("--via {}", server.url()), &["bob"]));
    let subscriber = domain.start("bob", "sub s");
    domain.publish("alice", &numbered(0..5));
    subscriber.await_lines(5);
    subscriber.signal(Signal::STOP);
    let names = format!("CONSUMER.NAMES.{}", tenant.log_name());
    eventually(|| "the consumer to expire".into(), || tenant.api(&names, "")["total"] == 0);
    domain.publish("alice", &numbered(5..10));
    subscriber.signal(Signal::CONT);
    subscriber.await_lines(10);
    assert!(!subscriber.stderr().contains("no longer has"), "{}", subscriber.stderr());
    subscriber.assert_got_all(10);
}

#[test]
#[ignore = "needs nats-server"]
fn stream_set_keeps_the_operators_own_settings() {
    let server = Server::nats(JETSTREAM);
    let (tenant, domain) = (Tenant::of(&server), domain(&format!("--via {}", server.url()), &[]));
    let name = tenant.log_name();
    let settings = || tenant.api(&format!("STREAM.INFO.{name}"), "")["config"].take();
    let mut own = settings();
    (own["description"], own["max_msgs"]) = ("ours".into(), 1_000_000.into());
    if is_nats_recent() {
        (own["compression"], own["metadata"]["team"]) = ("s2".into(), "grid".into());
    }
    let mut expected = tenant.api(&format!("STREAM.UPDATE.{name}"), &own.to_string())["config"].take();
    domain.admin("stream set s --retain 2d");
    expected["max_age"] = json!(2 * 86_400 * 1_000_000_000_u64);
    assert_eq!((settings(), &expected["description"]), (expected.clone(), &json!("ours")));
}

#[test]
#[ignore = "needs nats-server"]
fn a_small_max_request_batch_is_kept_to() {
    let server = Server::nats("jetstream { store_dir: store, limits { max_request_batch: 2 } }");
    let domain = domain(&format!("--via {}", server.url()), &["bob"]);
    (0..4).for_each(|number| domain.publish("alice", &numbered(number..number + 1)));
    let read = domain.run("bob", "sub s --from start --no-follow", 0);
    assert!(read.stdout == numbered(0..4) && !read.stderr.contains("reconnecting"), "{}", read.stderr);
}

#[test]
#[ignore = "needs nats-server"]
fn a_limit_that_would_break_a_stream_is_named_and_leaves_nothing_behind() {
    let admin = Domain::serving("");
    for (settings, words) in [
        ("jetstream { max_streams: 1 }", "each stream needs two"),
        ("jetstream { max_bytes_required: true }", "give --retain-size"),
        ("jetstream: enabled, limits { max_connections: 3 }", "connections at once"),
        ("jetstream: enabled, limits { max_payload: 1000 }", "at least 64KiB"),
    ] {
        let server = with_account(settings);
        admin.run("admin", &format!("stream add s --via {}", server.url()), 4).says(words);
        assert_eq!(Tenant::of(&server).api("STREAM.NAMES", "")["total"], 0);
    }
    let server = with_account("jetstream { max_bytes_required: true }");
    admin.admin(&format!("stream add s --via {} --retain-size 1MiB", server.url()));
    assert_eq!(Tenant::of(&server).api("STREAM.NAMES", "")["total"], 2);
}

#[test]
#[ignore = "needs nats-server"]
fn a_leaf_node_reaches_the_log_in_its_hubs_domain() {
    let mut leaves = String::new();
    let hub = Server::configured(true, |folder| {
        leaves = format!("{}:{}", folder.host, sealbus_sim::servers::free_port(&folder.host));
        format!("jetstream {{ store_dir: store, domain: hub }}\nleafnodes {{ listen: \"{leaves}\" }}")
    });
    let hub = hub.started();
    let leaf = Server::nats(&format!(
        "jetstream {{ store_dir: store, domain: leaf }}\nleafnodes {{ remotes: [{{ url: \"nats://{leaves}\" }}] }}"
    ));
    let at_leaf = Tenant::of(&leaf);
    at_leaf.ask("$JS.hub.API.INFO", "");
    let domain = domain(&format!("--via {} --via-domain hub", leaf.url()), &["bob"]);
    domain.publish("alice", &numbered(0..5));
    assert_eq!(domain.history("bob"), numbered(0..5));
    assert_eq!([&at_leaf, &Tenant::of(&hub)].map(|one| one.api("STREAM.NAMES", "")["total"].take()), [0, 2]);
    domain.run("admin", "stream set s --via-domain leaf", 2).says("--discard");
    assert!(domain.admin("export").stdout.contains("via-domain = \"hub\""));
}

#[test]
#[ignore = "needs nats-server"]
fn an_apply_that_fails_leaves_every_log_as_it_was() {
    let server = Server::nats(JETSTREAM);
    let (tenant, domain) = (Tenant::of(&server), domain(&format!("--via {}", server.url()), &["bob"]));
    domain.publish("alice", &numbered(0..5));
    let name = tenant.log_name();
    let max_age =
        || tenant.api(&format!("STREAM.INFO.{name}"), "")["config"]["max_age"].as_u64().unwrap() / 1_000_000_000;
    let stream = |name, more| format!("[streams.{name}]\nvia = '{}'\n{more}\n", server.url());
    let grants = "[[grants]]\nwho = 'bob'\naction = 'subscribe'\nstream = 's'\n";
    let apply = |retain, replicas, code| {
        let streams = [stream("s", retain), stream("t", ""), stream("u", replicas)];
        fs::write(domain.path("policy.toml"), format!("version = 1\ndomain = 'acme'\n{}{grants}", streams.concat()))
            .unwrap();
        domain.run("admin", "apply policy.toml --discard", code)
    };
    for retain in ["retain = '1s'", "retain = '3d'", "retain-size = '100MB'"] {
        apply(retain, "replicas = 3", 4).says("replicas");
        assert_eq!((max_age(), tenant.api("STREAM.NAMES", "")["total"].take()), (86_400, json!(2)));
        assert_eq!(tenant.api(&format!("STREAM.INFO.{name}"), "")["config"]["max_bytes"], -1);
    }
    assert_eq!(domain.history("bob"), numbered(0..5));
    apply("retain = '1h'", "", 0);
    assert_eq!(max_age(), 3600);
}

#[test]
#[ignore = "needs nats-server"]
fn an_apply_that_fails_keeps_what_another_command_has_committed_meanwhile() {
    let server = Server::nats(JETSTREAM);
    let (tenant, domain) = (Tenant::of(&server), domain(&format!("--via {}", server.url()), &[]));
    let settings = || tenant.api(&format!("STREAM.INFO.{}", tenant.log_name()), "")["config"].take();
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let streams = format!(
        "[streams.s]\nvia = '{}'\nretain = '3d'\n[streams.t]\nvia = 'nats://{}'\n",
        server.url(),
        silent.local_addr().unwrap()
    );
    fs::write(domain.path("policy.toml"), format!("version = 1\ndomain = 'acme'\n{streams}")).unwrap();
    // Without the socket, `apply` runs in its own process, which can be stopped.
    fs::remove_file(domain.path("admin/serve.sock")).unwrap();
    let apply = domain.spawn("admin", "apply policy.toml --discard");
    silent.set_nonblocking(true).unwrap();
    let mut held = None;
    let is_reached = || {
        held = silent.accept().ok();
        held.is_some()
    };
    eventually(|| "`apply` to reach the second stream".into(), is_reached);
    apply.signal(Signal::STOP);
    drop((silent, held));
    domain.admin("stream set s --retain 3d --retain-size 100MB --discard");
    let committed = settings();
    apply.signal(Signal::CONT);
    assert_eq!(apply.exit_code(), 4);
    assert_eq!((settings(), &committed["max_age"]), (committed.clone(), &json!(3 * 86_400 * 1_000_000_000_u64)));
}

#[test]
#[ignore = "needs nats-server"]
fn a_log_whose_storage_is_full_is_read_whole() {
    let server = with_account("jetstream { max_file: 1MB }");
    let domain = domain(&format!("--via {}", server.url()), &["bob"]);
    domain.publish("alice", &numbered(0..5));
    let mut publisher = domain.spawn("alice", "pub s");
    publisher.feed(&format!("{}\n", json!({ "text": "x".repeat(100_000) })).repeat(15));
    eventually(|| "the storage to fill".into(), || publisher.stderr().contains("storage is full"));
    drop(publisher);
    let reader = domain.spawn("bob", "sub s --from start --no-follow");
    reader.await_lines(5);
    assert!(reader.exit_code() == 0);
}
