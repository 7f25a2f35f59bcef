//! Domains that share streams, each with its own keys.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use sealbus_crypto::certificate::Subject;
use sealbus_net::tls::Credentials;
use sealbus_net::{Clock, data, socket, system_time};
use sealbus_node::Home;
use sealbus_proto::wire::data::{Intent, Request, Signal, SubscribeRequest};
use sealbus_server::authority::Authority;
use serde_json::{Value, json};

use crate::harness::{Domain, Flow, eventually, files_under, numbered};
use crate::real_data::data;

/// `acme`, with the stream `s` and its publisher `alice`, and its peer `clinic`, whose member `alice` is a nurse.
fn peered() -> (Domain, Domain) {
    let (acme, clinic) = (Domain::named("acme", "").with_publisher(), Domain::named("clinic", ""));
    acme.invite_peer(&clinic, "clinic", "");
    clinic.enrol("alice", "--role nurse");
    (acme, clinic)
}

fn foreign_history(domain: &Domain, home: &str) -> String {
    domain.run(home, "sub s@acme --from start --no-follow", 0).stdout
}

fn holds(domain: &Domain, home: &str, secret: &[u8]) -> bool {
    let contains = |bytes: Vec<u8>| bytes.windows(secret.len()).any(|window| window == secret);
    files_under(&domain.path(home)).iter().filter_map(|path| fs::read(path).ok()).any(contains)
}

/// Shares records under a grant of three fields, then the other way. Members with the same role or name, in a third
/// domain and at home, must get nothing.
fn exchange(records: &str) {
    let (acme, clinic) = peered();
    let other = Domain::named("other", "");
    acme.invite_peer(&other, "other", "");
    other.enrol("alice", "--role nurse");
    acme.enrol("local", "--role nurse");
    acme.admin("grant role:nurse@clinic subscribe s --fields id,code.text,subject.reference")
        .says("trusts the authority of clinic");
    acme.admin("grant role:porter@other subscribe s");
    let subscriber = clinic.start("alice", "sub s@acme --meta");
    acme.publish("alice", records);
    subscriber.await_lines(records.lines().count() as u64);
    for (record, line) in records.lines().zip(subscriber.terminate().stdout.lines()) {
        let [record, received]: [Value; 2] = [record, line].map(|text| serde_json::from_str(text).unwrap());
        let granted = json!({
            "id": record["id"], "code": { "text": record["code"]["text"] },
            "subject": { "reference": record["subject"]["reference"] },
        });
        assert_eq!((&received["data"], &received["publisher"]), (&granted, &json!("alice@acme")));
    }
    other.run("alice", "sub s@acme --from start --no-follow", 3).says("may not subscribe to s@acme");
    other.run("admin", "sub s@acme --from start --no-follow", 3);
    clinic.run("admin", "sub s@acme --from start --no-follow", 3);
    acme.run("local", "sub s --from start --no-follow", 3);
    clinic.run("alice", "pub s@acme", 3);

    clinic.admin("stream add back");
    clinic.admin("grant local@acme subscribe back --history");
    clinic.write("back.jsonl", records);
    clinic.admin("pub back back.jsonl");
    assert!(acme.run("local", "sub back@clinic --from start --no-follow", 0).stdout == records);
    let content =
        serde_json::from_str::<Value>(records.lines().next().unwrap()).unwrap()["id"].as_str().unwrap().to_owned();
    assert!(!holds(&clinic, "admin", content.as_bytes()) && !holds(&acme, "admin", content.as_bytes()));
}

#[test]
#[ignore = "needs SEALBUS_TEST_DATA"]
fn two_domains_exchange_fhir_records_under_a_grant_of_three_fields() {
    exchange(&fs::read_to_string(data("health/smart_Condition.ndjson")).unwrap());
}

#[test]
fn a_foreign_role_gets_its_fields_and_its_look_alikes_get_nothing() {
    exchange(
        "{\"id\":\"condition-0001\",\"code\":{\"text\":\"Asthma\",\"rank\":2},\"subject\":{\"reference\":\"Patient/7\"},\"note\":\"x\"}\n",
    );
}

#[test]
fn revoking_the_member_the_grant_or_the_peering_from_either_side_ends_the_flow() {
    let (acme, clinic) = peered();
    let flow = Flow::at(100, &acme, "alice");
    let full_view_key = || acme.admin("streams --json").json()[0]["views"][0]["key_version"].clone();
    let steps = [
        (&clinic, "revoke first"),
        (&acme, "revoke role:nurse@clinic"),
        (&acme, "revoke clinic"),
        (&clinic, "revoke acme"),
    ];
    for (member, (domain, command)) in ["first", "second", "third", "fourth"].into_iter().zip(steps) {
        if member == "fourth" {
            acme.invite_peer(&clinic, "clinic", "");
            assert_eq!(
                acme.admin("grants --json").json().as_array().unwrap().len(),
                1,
                "nothing passes to a later peer"
            );
        }
        clinic.enrol(member, "--role nurse");
        acme.admin("grant role:nurse@clinic subscribe s");
        let subscriber = clinic.start(member, "sub s@acme");
        subscriber.await_lines(5);
        let key = full_view_key();
        domain.admin(command);
        subscriber.exits_unprompted(3);
        eventually(|| format!("a new key after {command}"), || full_view_key() != key);
        clinic.run(member, "sub s@acme", 3);
    }
    for domain in [&acme, &clinic] {
        assert_eq!(domain.admin("peers --json").json()[0]["state"], "ended");
        assert_eq!(domain.admin("link list --json").json(), json!([]));
    }
    flow.finish();
}

#[test]
fn an_invite_fits_one_domain_and_both_sides_show_one_fingerprint() {
    let (acme, clinic, other) = (Domain::named("acme", ""), Domain::named("clinic", ""), Domain::named("other", ""));
    let invited = acme.admin("invite clinic --kind peer --out peer.invite").stderr;
    let join = format!("join {}", acme.path("peer.invite").display());
    other.run("admin", &join, 2).says("the invite is for the domain clinic");
    clinic.run("empty", &join, 2).says("not an authority's home");
    let joined = clinic.admin(&join).stderr;
    clinic.run("admin", &join, 3).says("already been used");
    let fingerprint = acme.admin("peers --json").json()[0]["fingerprint"].as_str().unwrap().to_owned();
    assert!(joined.contains(&fingerprint) && clinic.admin("peers").stdout.contains(&fingerprint), "{joined}");
    assert!(joined.contains(invited.lines().find(|line| line.starts_with("fingerprint")).unwrap()));
    acme.run("admin", "invite acme --kind peer --out self.invite", 2).says("its own name");
    clinic.run("admin", "invite acme --kind peer --out twice.invite", 2);
    acme.admin("stream add s");
    acme.run("admin", "grant alice@stranger subscribe s", 2).says("stranger is not a peer");
    clinic.run("admin", "stream set s@acme --lease 1h", 2).says("another domain");
    clinic.run("admin", "grant role:nurse subscribe s@acme", 3).says("has not let this domain");
}

#[test]
fn a_pin_admits_only_those_keys_and_the_members_authority_holds_no_key_of_the_stream() {
    let (acme, clinic) = peered();
    let fingerprint = clinic.run("alice", "status --json", 0).json()["fingerprint"].as_str().unwrap().to_owned();
    acme.run("admin", &format!("grant role:nurse@clinic subscribe s --pin {fingerprint}"), 2).says("one member");
    acme.admin(&format!("grant alice@clinic subscribe s --pin {fingerprint} --history"));
    acme.publish("alice", &numbered(0..5));
    assert_eq!(foreign_history(&clinic, "alice"), numbered(0..5));
    let snapshot = Home::new(clinic.path("alice")).lease().unwrap().unwrap().snapshot;
    for held in &snapshot.config.streams[0].read.as_ref().unwrap().keys {
        let key = sealbus_proto::wire::encode(&held.key);
        assert!(holds(&clinic, "alice", &key) && holds(&acme, "admin", &key) && !holds(&clinic, "admin", &key));
    }

    // The clinic's authority gives the name to keys of its own choosing.
    clinic.admin("revoke alice");
    clinic.admin("invite alice --out impostor.invite");
    clinic.run("impostor", "join impostor.invite", 0);
    clinic.run("impostor", "sub s@acme --from start --no-follow", 3);
    acme.admin("grant alice@clinic subscribe s --history");
    assert_eq!(foreign_history(&clinic, "impostor"), numbered(0..5));
}

#[test]
fn pseudonyms_are_stable_within_a_grant_and_differ_between_grants() {
    let (acme, clinic) = peered();
    clinic.enrol("carol", "");
    for who in ["alice", "carol"] {
        acme.admin(&format!("grant {who}@clinic subscribe s --fields n --pseudonym patient.id --history"));
    }
    let event = |number, id: &str| format!("{{\"n\":{number},\"patient\":{{\"id\":\"{id}\",\"name\":\"Ada\"}}}}\n");
    acme.write("in.jsonl", [event(0, "p-17"), event(1, "p-18"), event(2, "p-1\\u0037")].concat());
    acme.run("alice", "pub s in.jsonl", 0);
    acme.admin("rotate s");
    acme.admin("pub s in.jsonl");
    let [first, second] = ["alice", "carol"].map(|member| {
        let received = foreign_history(&clinic, member);
        assert!(!received.contains("p-1") && !received.contains("Ada"), "{received}");
        assert_eq!(acme.admin(&format!("preview {member}@clinic s in.jsonl")).stdout.repeat(2), received);
        received
            .lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap()["patient"]["id"].to_string())
            .collect::<Vec<_>>()
    });
    assert!(first[0] == first[2] && first[0] != first[1] && first.iter().all(|pseudonym| !second.contains(pseudonym)));
    assert_eq!(clinic.run("alice", "sub s@acme --from start --no-follow --where `patient.id = 'p-17'`", 0).stdout, "");
}

#[test]
fn a_foreign_member_publishes_and_its_revocation_at_home_pins_its_runs() {
    let (acme, clinic) = peered();
    acme.enrol("bob", "");
    acme.admin("grant bob subscribe s");
    acme.admin("grant role:nurse@clinic publish s");
    let mut publisher = clinic.start("alice", "pub s@acme");
    let subscriber = acme.start("bob", "sub s --meta");
    publisher.feed(&numbered(0..5));
    subscriber.await_lines(5);
    assert!(subscriber.stdout().contains("alice@clinic"));
    clinic.admin("revoke alice");
    publisher.exits_unprompted(3);
    assert_eq!(acme.run("bob", "sub s --from start --no-follow", 0).says("publisher revoked").stdout, numbered(0..5));
}

#[test]
fn links_end_only_at_relays_that_their_domain_has_opened() {
    let (mut acme, mut clinic) = (Domain::named("acme", "--no-relay"), Domain::named("clinic", "--no-relay"));
    acme.add_relays("core gate");
    clinic.add_relays("edge");
    acme.link("core-gate");
    let acme = acme.with_publisher();
    acme.invite_peer(&clinic, "clinic", "--at gate");
    clinic.run("admin", "link add edge core@acme", 2).says("acme allows no link to core@acme").says("gate@acme");
    acme.run("admin", "link add core edge@clinic", 2).says("sealbus attach clinic --at");
    clinic.admin("link add edge gate@acme --latency 30ms");
    clinic.enrol("bob", "");
    acme.admin("grant bob@clinic subscribe s");
    let (subscriber, flow) = (clinic.start("bob", "sub s@acme --max-latency 31ms"), Flow::start(&acme, "alice"));
    clinic.await_paths("bob", &["core@acme gate@acme edge: up"]);
    clinic.run("bob", "sub s@acme --max-latency 30ms", 2).says("takes 31ms");
    for domain in [&acme, &clinic] {
        domain.admin("root rotate --overlap 0");
        subscriber.await_lines(subscriber.lines() + 1000);
    }
    acme.admin("pad rekey clinic");
    acme.admin("rotate s");
    subscriber.await_progress();
    subscriber.assert_got_all(flow.finish());
}

#[test]
fn a_foreign_stream_lasts_as_long_as_its_owners_lease_and_no_longer() {
    let (mut acme, clinic) = peered();
    acme.admin("stream set s --lease 4s");
    acme.admin("grant alice@clinic subscribe s");
    let (subscriber, flow) = (clinic.start("alice", "sub s@acme"), Flow::at(100, &acme, "alice"));
    subscriber.await_lines(900);
    flow.finish();
    acme.authority = None;
    subscriber.exits_unprompted(4).says("lease on s@acme ended");
}

/// The peer's root is trusted for its relays, and here it certifies the id of one of the owner's own members.
#[tokio::test(flavor = "multi_thread")]
async fn a_peers_root_cannot_vouch_for_a_local_member() {
    let (acme, clinic) = peered();
    acme.enrol("bob", "");
    acme.admin("grant bob subscribe s");
    let relay_home = Authority::relay_home(&Home::new(acme.path("admin")));
    eventually(
        || "the peer's root".into(),
        || !relay_home.lease().unwrap().unwrap().snapshot.config.foreign_roots.is_empty(),
    );
    acme.run("bob", "status", 0);
    let home = Home::new(acme.path("bob"));
    let (identity, mut config) = (home.identity().unwrap(), home.lease().unwrap().unwrap().snapshot.config.clone());
    let (stream, relay) = (config.streams[0].stream.id, config.streams[0].plans[0].routes[0].origin());
    for (issuer, is_accepted) in [(&acme, true), (&clinic, false)] {
        let state = Authority::open(&Home::new(issuer.path("admin"))).await.unwrap().state().await.unwrap();
        let subject =
            Subject { node: identity.id, keys: &identity.public_keys().certified, is_server: false, unit: None };
        config.certificate =
            state.settings().root.issue(&subject, system_time()..system_time() + Duration::from_secs(60));
        let clock = Arc::new(Clock::default());
        let credentials = Credentials::of_node(&identity, &config, &clock);
        let (reader, writer) =
            data::split(credentials.connect(socket::connect(&config.authority).await.unwrap(), relay).await.unwrap());
        let answer = data::request(
            reader,
            writer,
            &Request::Stream { stream, intent: Intent::Subscribe(SubscribeRequest::since(system_time())) },
        )
        .await;
        assert_eq!(matches!(answer, Ok((Signal::Subscribed { .. }, ..))), is_accepted);
    }
}
