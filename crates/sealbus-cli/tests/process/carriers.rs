//! Streams on NATS and on Mosquitto.

use std::io::Write;

use rustix::process::Signal;
use sealbus_node::Home;
use sealbus_proto::carrier::{CarrierCodec, Topic};
use sealbus_sim::servers::free_port;

use crate::carrier_servers::{JETSTREAM, Server, Tenant, write_certificates};
use crate::grants::{WITH_AND_WITHOUT_A_LOG, conform_via};
use crate::harness::{Domain, Flow, Tap, eventually, numbered};
use crate::secrecy::{SECRETS, found_in};

/// The stream `s`, its publisher `alice` and these subscribers, with no relay anywhere.
pub(crate) fn domain(flags: &str, subscribers: &[&str]) -> Domain {
    let domain = Domain::serving("");
    domain.admin(&format!("stream add s {flags}"));
    for (member, action) in
        [("alice", "publish")].into_iter().chain(subscribers.iter().map(|name| (*name, "subscribe")))
    {
        domain.enrol(member, "");
        domain.admin(&format!("grant {member} {action} s"));
    }
    domain
}

fn on_each_carrier(test: impl Fn(Server, &str)) {
    test(Server::nats(JETSTREAM), "");
    on_each_without_a_log(test);
}

fn on_each_without_a_log(test: impl Fn(Server, &str)) {
    test(Server::nats(""), "--retain 0");
    test(Server::mosquitto(""), "--retain 0");
}

#[test]
#[ignore = "needs nats-server"]
fn nats_conforms_with_and_without_jetstream() {
    let server = Server::nats(JETSTREAM);
    conform_via(&format!("{} --retain-size 16MiB", server.url()), "relay", &WITH_AND_WITHOUT_A_LOG);
}

#[test]
#[ignore = "needs mosquitto"]
fn mosquitto_conforms() {
    let server = Server::mosquitto("");
    conform_via(&server.url(), "relay", &[&["--retain", "0"]]);
}

#[test]
#[ignore = "needs nats-server and mosquitto"]
fn another_tenant_sees_no_plaintext_and_gets_nothing_delivered() {
    on_each_carrier(|server, flags| {
        let (tenant, mut domain) = (Tenant::of(&server), domain(&format!("--via {} {flags}", server.url()), &["bob"]));
        domain.admin("grant role:study subscribe s --where `unit = 'cardiology'` --fields diagnosis");
        let (subscriber, mut publisher) =
            (domain.start("bob", "sub s --meta"), domain.start("alice", "pub s --topic ward/seven"));
        let event = "{\"patient_name\":\"Lovelace\",\"diagnosis\":\"hypertension\",\"unit\":\"cardiology\",\"dose\":8675309.125}\n";
        publisher.feed(&event.repeat(200));
        subscriber.await_lines(200);
        assert_eq!(found_in(subscriber.stdout().as_bytes()), SECRETS);
        let of_view = |view| {
            let is_of_it = |topic: &str| topic.starts_with("sealbus") && topic.split(['.', '/']).nth(3) == Some(view);
            tenant.received().into_iter().filter(|(topic, _)| is_of_it(topic)).collect::<Vec<_>>()
        };
        let bytes = |view| of_view(view).iter().map(|(_, payload)| payload.len()).sum::<usize>();
        eventually(|| "the tenant to hear it all".into(), || bytes("0") > 200 * event.len() && bytes("1") > 200 * 20);
        let all: Vec<u8> =
            tenant.received().into_iter().flat_map(|(topic, payload)| [topic.into_bytes(), payload].concat()).collect();
        assert_eq!(found_in(&all), [""; 0]);

        let (real, other_view) = (of_view("0"), of_view("1"));
        let (topic, payload) = real.last().unwrap();
        let mut altered = payload.clone();
        altered[20] ^= 1;
        let foreign: [&[u8]; 4] = [event.as_bytes(), &altered, &payload[..payload.len() / 2], &other_view[0].1];
        foreign.iter().for_each(|payload| tenant.send(topic, payload));
        domain.await_status("processes", "bob", "/opening/0/foreign_messages", 4);
        // Nothing that a tenant sends may make a subscriber wait for its authority.
        domain.authority = None;
        foreign.iter().for_each(|payload| tenant.send(topic, payload));
        real.iter().rev().take(8).for_each(|(topic, payload)| tenant.send(topic, payload));
        publisher.feed(event);
        publisher.exits(0);
        subscriber.await_lines(201);
        let output = subscriber.terminate().says("dropped a foreign or garbled message");
        let numbers =
            output.stdout.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap()["seq"].as_u64());
        assert!(numbers.eq((0..201).map(Some)), "{}", output.stderr);
    });
}

#[test]
#[ignore = "needs nats-server"]
fn a_member_with_the_carrier_key_still_cannot_alter_a_batch() {
    let server = Server::nats(JETSTREAM);
    let (tenant, domain) = (Tenant::of(&server), domain(&format!("--via {}", server.url()), &["bob", "eve"]));
    let mut publisher = domain.start("alice", "pub s");
    publisher.feed(&numbered(0..1));
    domain.run("eve", "sub s --from start --count 1", 0);
    let access = Home::new(domain.path("eve")).lease().unwrap().unwrap().snapshot.config.streams[0].clone();
    let wrapping = CarrierCodec::new(access.stream.id, access.via.as_ref().unwrap());
    let real = tenant
        .received()
        .into_iter()
        .rev()
        .find_map(|(topic, payload)| wrapping.unpack(&topic, &payload)?.pop())
        .unwrap();
    let header = *sealbus_crypto::batch::Batch::decode(real.clone()).unwrap().header();
    let mut forged = real.to_vec();
    // This is the high byte of the batch's number. If accepted, it would put the run beyond every batch to come.
    forged[50] = 1;
    let topic =
        Topic::Batches { view: Some(sealbus_model::ViewId::FULL), signer: Some(header.signer), run: Some(header.run) };
    let message = wrapping.pack(topic, &[forged.into()]).unwrap().remove(0);
    tenant.send(&format!("{} stored", message.topic), &message.payload);
    eventually(|| "it to be stored".into(), || tenant.received().iter().any(|(topic, _)| topic == "stored"));
    publisher.feed(&numbered(1..3));
    publisher.exits(0);
    assert_eq!(domain.run("bob", "sub s --from start --no-follow", 5).says("altered or forged").stdout, numbered(0..3));
}

#[test]
#[ignore = "needs nats-server and mosquitto"]
fn a_subscriber_is_sent_only_its_own_view() {
    on_each_carrier(|server, flags| {
        let tap = Tap::new(&server.folder.host);
        tap.forward_to(&server.address);
        let domain =
            domain(&format!("--via {} {flags}", server.url().replace(&server.address, &tap.address)), &["bob"]);
        domain.admin("grant bob subscribe s --fields n --replace");
        domain.admin("revoke bob s");
        domain.admin("grant bob subscribe s --fields n");
        let subscriber = domain.start("bob", "sub s");
        tap.recorded.lock().unwrap().clear();
        let padding = "x".repeat(10_000);
        domain
            .publish("alice", &(0..100).map(|n| format!("{{\"n\":{n},\"wide\":\"{padding}\"}}\n")).collect::<String>());
        subscriber.assert_got_all(100);
        // The full view crossed the tap once, on its way up.
        let crossed = tap.recorded.lock().unwrap().len();
        assert!((1_000_000..1_300_000).contains(&crossed), "{crossed}");
    });
}

#[test]
#[ignore = "needs nats-server and mosquitto"]
fn grants_keys_and_revocation_change_under_a_running_stream() {
    on_each_carrier(|server, flags| {
        let domain = domain(&format!("--via {} {flags}", server.url()), &["bob", "eve"]);
        let (bob, eve, flow) =
            (domain.start("bob", "sub s"), domain.start("eve", "sub s"), Flow::start(&domain, "alice"));
        for change in [
            "grant bob subscribe s --fields n --replace",
            "rotate s",
            "grant bob subscribe s --where `n >= 0`",
            "revoke eve",
            "grant bob subscribe s",
            "stream set s --stack chacha20-poly1305,ml-dsa-65",
        ] {
            bob.await_progress();
            domain.admin(change);
        }
        eve.exits(3).says("revoked");
        bob.await_progress();
        bob.assert_got_all(flow.finish());
    });
}

#[test]
#[ignore = "needs nats-server"]
fn a_read_that_stalls_while_a_grant_changes_costs_no_event() {
    let server = Server::nats(JETSTREAM);
    let tap = Tap::new(&server.folder.host);
    tap.forward_to(&server.address);
    let domain = domain(&format!("--via {}", server.url().replace(&server.address, &tap.address)), &["bob"]);
    let subscriber = domain.start("bob", "sub s");
    domain.publish("alice", &numbered(0..10));
    subscriber.await_lines(10);
    tap.stall();
    let mut publisher = domain.start("alice", "pub s");
    publisher.feed(&numbered(10..20));
    domain.run("admin", "sub s --from start --count 20", 0);
    domain.admin("grant bob subscribe s --fields n --replace");
    publisher.feed(&numbered(20..30));
    publisher.exits(0);
    subscriber.assert_got_all(30);
}

#[test]
#[ignore = "needs nats-server and mosquitto"]
fn publishers_resend_what_a_restart_of_the_carrier_lost() {
    on_each_without_a_log(|mut server, flags| {
        let domain = domain(&format!("--via {} {flags}", server.url()), &["bob"]);
        let (subscriber, flow) = (domain.start("bob", "sub s"), Flow::start(&domain, "alice"));
        subscriber.await_progress();
        subscriber.signal(Signal::STOP);
        server.process = None;
        flow.publisher.await_words("reconnecting");
        let _server = server.started();
        // The publisher returns first, so the carrier acknowledges batches that it has nobody to give to.
        flow.publisher.await_words("reconnected");
        subscriber.signal(Signal::CONT);
        subscriber.await_words("reconnected");
        subscriber.await_lines(subscriber.lines() + 2000);
        subscriber.assert_got_all(flow.finish());
    });
}

#[test]
#[ignore = "needs mosquitto"]
fn what_nobody_can_resend_is_a_gap_and_a_revoked_publisher_adds_nothing() {
    let server = Server::mosquitto("");
    let mut domain = domain(&format!("--via {} --retain 0", server.url()), &["bob"]);
    domain.run("bob", "sub s --durable d --idle 1s", 0);
    domain.publish("alice", &numbered(0..5));
    assert_eq!(domain.run("bob", "sub s --durable d --no-follow", 5).says("gap").stdout, "");

    let (subscriber, old_lease) = (domain.start("bob", "sub s"), std::fs::read(domain.path("alice/lease")).unwrap());
    domain.publish("alice", &numbered(0..5));
    subscriber.await_lines(5);
    domain.admin("revoke alice");
    domain.run("bob", "status", 0);
    // What arrives within a second of the revocation may have been sent before it.
    std::thread::sleep(std::time::Duration::from_secs(2));
    domain.authority = None;
    domain.write("alice/lease", old_lease);
    domain.publish("alice", &numbered(5..10));
    subscriber.await_words("lost its grant");
    subscriber.signal(Signal::TERM);
    assert_eq!(subscriber.exits_unprompted(5).stdout, numbered(0..5));
}

#[test]
#[ignore = "needs nats-server and mosquitto"]
fn batches_fit_the_carriers_limit_and_a_larger_event_is_refused() {
    let servers = [
        Server::nats("max_payload: 65536"),
        Server::mosquitto("max_packet_size 65536"),
        Server::mosquitto("message_size_limit 65536"),
    ];
    for (server, limit) in servers.iter().zip(["", "", "--via-limit 64KiB"]) {
        let domain = domain(&format!("--via {} --retain 0 {limit}", server.url()), &["bob"]);
        let (subscriber, lines) =
            (domain.start("bob", "sub s --format lines"), format!("{}\n", "x".repeat(30_000)).repeat(50));
        domain.write("fits.txt", &lines);
        domain.run("alice", "pub s fits.txt --format lines", 0);
        domain.write("large.txt", "x".repeat(60_000));
        domain.run("alice", "pub s large.txt --format lines", 2).says("events are limited to");
        subscriber.await_lines(50);
        assert!(subscriber.terminate().stdout == lines);
        if !limit.is_empty() {
            domain.run("admin", &format!("stream add t --via {} --retain 0", server.url()), 4).says("--via-limit");
        }
    }
}

#[test]
#[ignore = "needs nats-server, mosquitto and openssl"]
fn tls_and_credentials_work_and_stay_out_of_what_is_shown() {
    let nats = Server::configured(true, |folder| {
        write_certificates(folder);
        let tls = "tls { cert_file: cert.pem, key_file: key.pem, ca_file: ca.pem, verify: true }";
        format!("{JETSTREAM}\n{tls}\nauthorization {{ user: acme, password: hunter2 }}")
    });
    let mosquitto = Server::configured(false, |folder| {
        write_certificates(folder);
        let arguments = ["-b", "-c", "passwords", "acme", "hunter2"];
        folder
            .launch(std::process::Command::new("mosquitto_passwd").args(arguments), "mosquitto_passwd".into())
            .exits(0);
        "cafile ca.pem\ncertfile cert.pem\nkeyfile key.pem\nrequire_certificate true\npassword_file passwords".into()
    });
    for (server, scheme, flags) in
        [(nats.started(), "tls", "--danger-share-setup"), (mosquitto.started(), "mqtts", "--retain 0")]
    {
        let good = "user = 'acme'\npassword = 'hunter2'\nca = 'ca.pem'\ncertificate = 'cert.pem'\nkey = 'key.pem'\n";
        let via = |name: &str, text: &str| {
            server.folder.write(name, text);
            format!(
                "--via {scheme}://{} {flags} --via-credentials {}",
                server.address,
                server.folder.path(name).display()
            )
        };
        let domain = domain(&via("good", good), &["bob"]);
        let subscriber = domain.start("bob", "sub s -v");
        domain.publish("alice", &numbered(0..3));
        subscriber.await_lines(3);
        let mut shown = subscriber.terminate().stderr;
        for (text, code, words) in [
            (good.replace("hunter2", "hunter3"), 4, "refused the credentials"),
            (good.replace("ca = 'ca.pem'\n", ""), 4, "certificate"),
            (good.replace("'hunter2'", "hunter2"), 2, "line 2"),
            (good.replace("key = 'key.pem'", "key = 'none.pem'"), 2, "none.pem"),
        ] {
            shown += &domain.run("admin", &format!("stream add t {}", via("bad", &text)), code).says(words).stderr;
        }
        shown +=
            &domain.run("admin", &format!("stream add t --via {scheme}://acme:hunter2@{}", server.address), 2).stderr;
        domain
            .run("admin", &format!("stream set s --via {scheme}://elsewhere.invalid"), 2)
            .says("credentials for the new servers");
        let in_the_clear = format!("stream set s --via {}", server.url());
        domain.run("admin", &in_the_clear, 2).says("credentials for the new servers");
        shown.extend(
            [("admin", "streams --json"), ("admin", "status"), ("bob", "status --json")]
                .map(|(home, command)| domain.run(home, command, 0).stdout),
        );
        assert!(shown.contains(&server.address) && !shown.contains("hunter"), "{shown}");
        assert_eq!(domain.admin("streams --json").json().as_array().unwrap().len(), 1);
    }
}

#[test]
#[ignore = "needs nats-server and mosquitto"]
fn a_carrier_that_will_not_do_is_named_and_no_stream_is_added() {
    let (plain, mosquitto, domain) = (Server::nats(""), Server::mosquitto(""), Domain::serving(""));
    let small = Server::nats("jetstream { store_dir: store, max_file_store: 1MB }");
    let denying = Server::nats(
        "authorization { users = [{ user: u, password: p, permissions: { publish: other } }] }\nno_auth_user: u",
    );
    let listed = Server::configured(false, |folder| {
        folder.write("acl", "topic read #\n");
        "acl_file acl".into()
    });
    let (listed, nobody) = (listed.started(), format!("{}:{}", domain.host, free_port(&domain.host)));
    for (flags, code, words) in [
        (format!("nats://{nobody}"), 4, "refused"),
        (format!("mqtt://{nobody} --retain 0"), 4, "refused"),
        (format!("kafka://{nobody}"), 4, "begins with nats://"),
        (format!("mqtt://{} --retain 0", plain.address), 4, "does not answer as an MQTT broker"),
        (plain.url(), 4, "JetStream is not enabled"),
        (format!("{} --retain-size 1GiB", small.url()), 4, "reserves the whole --retain-size"),
        (format!("tls://{}", plain.address), 4, "it does not offer TLS"),
        (denying.url(), 4, "iolation"),
        (format!("{} --retain-size 100KiB --replicas 3", small.url()), 4, "replicas"),
        (format!("{} --retain 0", denying.url()), 4, "iolation"),
        (format!("{} --retain 0", listed.url()), 4, "NotAuthorized"),
        (mosquitto.url(), 2, "--retain 0"),
        (format!("{} --retain 0 --overflow block", mosquitto.url()), 2, "cannot make publishers wait"),
        (format!("{} --mode mesh", plain.url()), 2, "relay mode"),
    ] {
        domain.run("admin", &format!("stream add s --via {flags}"), code).says(words);
    }
    assert_eq!(domain.admin("streams --json").stdout, "[]\n");
    let forgetful = Server::mosquitto("retain_available false");
    domain.admin(&format!("stream add s --via {} --retain 0", forgetful.url())).says("no retained messages");
}

#[test]
#[ignore = "needs nats-server"]
fn a_carried_stream_stays_within_its_domain() {
    let (server, clinic) = (Server::nats(""), Domain::named("clinic", ""));
    let domain = domain(&format!("--via {} --retain 0", server.url()), &[]);
    domain.invite_peer(&clinic, "clinic", "");
    domain.admin("stream add shared");
    domain.admin("grant clinic subscribe shared");
    let moving = format!("stream set shared --via {} --retain 0", server.url());
    for command in ["grant clinic subscribe s", "grant role:nurse@clinic subscribe s", &moving] {
        domain.run("admin", command, 2).says("its own domain's members");
    }
}

#[test]
fn a_server_that_announces_an_endless_message_is_cut_off() {
    let domain = Domain::serving("");
    let listener = std::net::TcpListener::bind((domain.host.as_str(), 0)).unwrap();
    let add = format!("stream add s --via nats://{} --retain 0", listener.local_addr().unwrap());
    let server = std::thread::spawn(move || {
        let mut stream = listener.accept().unwrap().0;
        drop(listener);
        stream.write_all(b"INFO {\"max_payload\":1048576}\r\nPONG\r\nMSG x 1 9000000000\r\n").unwrap();
        (0..1000).take_while(|_| stream.write_all(&vec![0; 1 << 20]).is_ok()).count()
    });
    domain.run("admin", &add, 4).says("far more than any message can hold");
    assert!(server.join().unwrap() < 1000);
}

#[test]
#[ignore = "needs nats-server and mosquitto"]
fn an_idle_publisher_hears_of_a_narrowing_from_a_carrier_that_stores_it() {
    for (server, flags) in [(Server::nats(JETSTREAM), ""), (Server::mosquitto(""), "--retain 0")] {
        let mut domain = domain(&format!("--via {} {flags}", server.url()), &["bob"]);
        domain.run("alice", "status", 0);
        domain.admin("grant bob subscribe s --fields n --replace").says("yet to hear of this on s: alice");
        let bob = domain.start("bob", "sub s");
        domain.authority = None;
        domain.publish("alice", "{\"n\":0,\"ssn\":\"hidden\"}\n");
        bob.assert_got_all(1);
    }
}
