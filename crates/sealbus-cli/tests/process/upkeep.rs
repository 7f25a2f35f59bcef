//! Rotation and revocation, on a running stream.

use std::fs;

use rustix::process::Signal;
use sealbus_crypto::batch::Batch;
use sealbus_crypto::stack::Modules;
use sealbus_node::Home;
use sealbus_proto::log::Log;
use sealbus_proto::wire::snapshot::ReadRights;

use crate::harness::{Domain, Flow, numbered};

fn read_rights(domain: &Domain, member: &str) -> ReadRights {
    Home::new(domain.path(member)).lease().unwrap().unwrap().snapshot.config.streams[0].read.clone().unwrap()
}

fn logged_batches(domain: &Domain) -> Vec<Batch> {
    let relay = Home::new(domain.path("relay"));
    let stream = relay.lease().unwrap().unwrap().snapshot.config.carried[0].stream.id;
    Log::find(relay.log_disk(stream), &[]).unwrap().scan().flat_map(Result::unwrap).map(|record| record.batch).collect()
}

/// Tries every key on every chunk. Returns the views in which any opened, with the events that they held.
fn opened(rights: &ReadRights, batches: &[Batch]) -> Vec<(u32, sealbus::Event)> {
    let mut events = Vec::new();
    for batch in batches {
        let header = batch.header();
        let signer = rights.signers.iter().find(|signer| signer.id == header.signer).unwrap();
        let verified =
            batch.verify(&signer.keys, &Modules::default().authenticators(&Default::default()).unwrap()).unwrap();
        for (view, key) in batch.chunks().flat_map(|chunk| rights.keys.iter().map(|key| (chunk.header().view, key))) {
            let transforms = Modules::default().transforms(&key.stack).unwrap();
            let Some(secret) = &key.key else { continue };
            let opened = verified.open(view, &mut secret.for_publisher(header.signer).for_run(header.run, &transforms));
            events.extend(opened.into_iter().flatten().map(|event| (view.0, event)));
        }
    }
    events
}

#[test]
fn twenty_rotations_and_a_new_cipher_lose_nothing() {
    let domain = Domain::new("", &["bob"]);
    let (subscriber, flow) = (domain.start("bob", "sub s"), Flow::start(&domain, "alice"));
    for _ in 0..20 {
        subscriber.await_progress();
        domain.admin("rotate s");
    }
    domain.admin("stream set s --stack chacha20-poly1305");
    subscriber.await_progress();
    let status = domain.admin("status --json").json();
    let run = &status["processes"].as_array().unwrap().iter().find(|process| process["name"] == "alice").unwrap()["publishing"]
        [0];
    assert_eq!((&run["views"][0]["key_version"], &run["stack"]), (&23.into(), &"chacha20-poly1305,ed25519".into()));
    let total = flow.finish();
    subscriber.assert_got_all(total);
    assert!(domain.history("bob") == numbered(0..total), "the backlog must open under its old keys");
}

#[test]
fn a_subscribers_keys_open_no_other_view() {
    let domain = Domain::new("", &["bob"]);
    domain.admin("grant bob subscribe s --fields n --replace");
    domain.admin("grant role:other subscribe s --fields secret");
    domain.publish("alice", "{\"n\":0,\"secret\":1}\n");
    assert_eq!(domain.history("bob"), numbered(0..1));
    let batches = logged_batches(&domain);
    assert_eq!(batches[1].chunks().count(), 3);
    assert_eq!(opened(&read_rights(&domain, "bob"), &batches), [(1, sealbus::Event::json(r#"{"n":0}"#).unwrap())]);
}

#[test]
fn revoke_ends_a_live_subscriber_whose_keys_open_nothing_later_and_the_others_lose_nothing() {
    let domain = Domain::new("", &["bob", "eve"]);
    let (bob, eve, flow) =
        (domain.start("bob", "sub s"), domain.start("eve", "sub s --durable d"), Flow::start(&domain, "alice"));
    eve.await_progress();
    let stolen = read_rights(&domain, "eve");
    assert!(!domain.admin("revoke eve").stderr.contains("warning"));
    eve.exits(3).says("revoked");
    domain.run("eve", "sub s --durable d", 3);
    bob.await_progress();
    let sealed_before = logged_batches(&domain).len();
    bob.await_progress();
    bob.assert_got_all(flow.finish());

    let batches = logged_batches(&domain);
    let (before, after) = batches.split_at(sealed_before);
    assert!(!opened(&stolen, before).is_empty() && !opened(&read_rights(&domain, "bob"), after).is_empty());
    assert!(opened(&stolen, after).is_empty());
}

#[test]
fn a_revoked_publisher_cannot_add_to_the_stream_even_with_its_old_keys() {
    let mut domain = Domain::new("", &["bob"]);
    let (subscriber, mut publisher) = (domain.start("bob", "sub s"), domain.start("alice", "pub s"));
    publisher.feed(&numbered(0..5));
    subscriber.await_lines(5);
    let old_lease = fs::read(domain.path("alice/lease")).unwrap();
    assert!(!domain.admin("revoke alice").stderr.contains("warning"));
    publisher.exits_unprompted(3).says("revoked");
    domain.run("alice", "pub s", 3);

    domain.run("bob", "status", 0);
    domain.authority = None;
    domain.write("alice/lease", old_lease);
    domain.write("more.jsonl", numbered(5..10));
    domain.run("alice", "pub s more.jsonl", 3);
    assert_eq!(domain.run("bob", "sub s --from start --no-follow", 0).says("publisher revoked").stdout, numbered(0..5));
    subscriber.assert_got_all(5);
}

#[test]
fn a_policy_command_names_a_publisher_that_does_not_confirm() {
    let domain = Domain::new("", &["bob"]);
    let publisher = domain.start("alice", "pub s");
    publisher.signal(Signal::STOP);
    domain.admin("revoke bob").says("alice has not confirmed").says("until its lease ends, by 20");
    publisher.signal(Signal::CONT);
    publisher.exits(0);
}
