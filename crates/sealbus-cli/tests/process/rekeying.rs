//! Nodes that replace their own keys and refill their pads, with no invite.

use std::fs;
use std::sync::Arc;

use sealbus_net::tls::Credentials;
use sealbus_net::{Clock, data, socket};
use sealbus_node::Home;
use sealbus_proto::wire;
use sealbus_proto::wire::data::{Intent, Request};
use serde_json::Value;

use crate::harness::{Domain, Flow, eventually, listening_address, numbered};
use crate::pads::{copy_files, is_stored, restore};

impl Domain {
    fn member(&self, name: &str) -> Value {
        let members = self.admin("members --json").json();
        members.as_array().unwrap().iter().find(|member| member["name"] == name).unwrap().clone()
    }

    fn await_new_keys(&self, name: &str) {
        eventually(|| self.member(name).to_string(), || self.member(name)["keys"]["replacing"] == false);
    }

    /// Replaces the keys of a node that has no process.
    fn rekey_idle(&self, name: &str) {
        self.admin(&format!("rekey {name}"));
        self.await_idle_keys(name);
    }

    fn await_idle_keys(&self, name: &str) {
        let command = if name == "admin" { "sub s --no-follow" } else { "status" };
        let is_done = || (self.run(name, command, 0), self.member(name)["keys"]["replacing"] == false).1;
        eventually(|| self.member(name).to_string(), is_done);
    }

    /// Copies the files that make a home `admin`'s, without the authority's own.
    fn copy_admin(&self, from: &str, to: &str) {
        fs::create_dir_all(self.path(to)).unwrap();
        for file in ["identity", "pad", "lease"] {
            fs::copy(self.path(from).join(file), self.path(to).join(file)).unwrap();
        }
    }

    /// Checks that a copy of `admin`'s home from before its next keys is refused, and raises the alarm.
    fn assert_old_admin_is_refused(&self, copy: &str) {
        self.history("admin");
        self.copy_admin("admin", copy);
        self.rekey_idle("admin");
        let present = self.member("admin")["fingerprint"].clone();
        self.admin("status --clear-alarms");
        self.run(copy, "sub s --no-follow", 4).says("before the node's keys were replaced");
        self.await_status("alarms", "admin", "/kind", "keys-lost");
        assert_eq!(self.member("admin")["fingerprint"], present);
    }
}

#[test]
fn every_node_replaces_its_keys_and_refills_its_pad_in_mid_stream_and_earlier_events_still_verify() {
    let domain = Domain::new("", &["bob", "late"]);
    let (subscriber, flow) = (domain.start("bob", "sub s"), Flow::at(200, &domain, "alice"));
    let (second_in_home, _own) = (domain.start("bob", "sub s"), domain.start("admin", "sub s"));
    let nodes = ["admin", "alice", "bob", "relay"];
    let old_key = wire::encode(&Home::new(domain.path("alice")).identity().unwrap().signing_keys);
    assert!(is_stored(&domain, "alice", &old_key));
    for (round, stack) in (1..).zip(["pad,aes-256-gcm,ml-dsa-65", "pad,aes-256-gcm,ed25519"]) {
        subscriber.await_progress();
        let before = nodes.map(|node| domain.member(node)["fingerprint"].clone());
        domain.admin("rekey *").says("late will replace its keys when it next connects");
        domain.admin("pad refill * --deadline 10m");
        for (node, before) in nodes.into_iter().zip(before) {
            domain.await_status("pads", node, "/generation", 64 * round);
            domain.await_new_keys(node);
            assert_ne!(domain.member(node)["fingerprint"], before, "{node}");
        }
        subscriber.await_progress();
        domain.admin(&format!("stream set s --stack {stack}"));
    }
    second_in_home.await_progress();
    let total = flow.finish();
    subscriber.assert_got_all(total);
    assert!(!second_in_home.terminate().stderr.contains("gap"));
    assert!(!is_stored(&domain, "alice", &old_key));
    domain.admin("status").says("late has yet to replace its keys");
    assert_eq!(domain.history("late"), numbered(0..total));
    assert!(domain.member("late")["keys"]["replaced"].is_string());
    assert_eq!(domain.admin("status --json").json()["alarms"].as_array().unwrap().len(), 0);
    let entry =
        format!("alice@acme has the keys {}, signed by", domain.member("alice")["fingerprint"].as_str().unwrap());
    assert!(domain.admin("audit log").stdout.contains(&entry));
    domain.admin("audit verify");
}

#[tokio::test]
async fn a_certificate_for_replaced_keys_is_refused_in_both_directions() {
    let domain = Domain::new("", &["bob"]);
    domain.publish("alice", &numbered(0..1));
    copy_files(&domain, "alice", "old-alice");
    copy_files(&domain, "relay", "old-relay");
    let relay = Home::new(domain.path("relay")).identity().unwrap().id;
    let (address, clock) = (listening_address(domain.relay.as_ref().unwrap()), Arc::new(Clock::default()));
    let load = |home| {
        let home = Home::new(domain.path(home));
        (home.identity().unwrap(), home.lease().unwrap().unwrap().snapshot)
    };
    let connect = async |home, address: &str| {
        let ((identity, snapshot), stream) = (load(home), socket::connect(&[address.to_owned()]).await?);
        let (reader, writer) =
            data::split(Credentials::of_node(&identity, &snapshot.config, &clock).connect(stream, relay).await?);
        let request = Request::Stream { stream: snapshot.config.streams[0].stream.id, intent: Intent::Publish };
        data::request(reader, writer, &request).await
    };
    let (_, mut open, _writer) = connect("old-alice", &address).await.unwrap();
    domain.rekey_idle("alice");
    let closed = async { while open.read(1 << 20).await.is_ok() {} };
    tokio::time::timeout(std::time::Duration::from_secs(60), closed).await.unwrap();
    assert!(connect("old-alice", &address).await.is_err() && connect("alice", &address).await.is_ok());

    domain.admin("rekey relay");
    domain.await_new_keys("relay");
    domain.run("alice", "status", 0);
    let (identity, snapshot) = load("old-relay");
    let acceptor = Credentials::of_node(&identity, &snapshot.config, &clock).acceptor().unwrap();
    let listener = tokio::net::TcpListener::bind((domain.host.as_str(), 0)).await.unwrap();
    let impostor = listener.local_addr().unwrap().to_string();
    let (refused, _) = tokio::join!(connect("alice", &impostor), async {
        acceptor.accept(listener.accept().await?.0).await.map(drop)
    });
    assert!(refused.err().unwrap().to_string().contains("has been replaced"));
}

#[test]
fn a_spool_a_pin_and_an_added_authenticator_outlast_the_keys() {
    let mut domain = Domain::new("", &["bob"]);
    domain.enrol("carol", "");
    domain.admin(&format!("grant carol subscribe s --pin {}", domain.member("carol")["fingerprint"].as_str().unwrap()));
    domain.add_shipped("simple-auth");
    domain.admin("stream set s --stack simple-auth");
    domain.publish("alice", &numbered(0..3));
    domain.relay = None;
    domain.write("more.jsonl", numbered(3..6));
    domain.run("alice", "pub s more.jsonl --spool 1MiB", 0).says("has 3 to deliver");
    fs::rename(domain.path("alice/spools"), domain.path("aside")).unwrap();
    ["alice", "alice", "carol"].into_iter().for_each(|node| domain.rekey_idle(node));
    fs::rename(domain.path("aside"), domain.path("alice/spools")).unwrap();
    domain.relay = Some(domain.start("relay", "relay"));
    domain.run("alice", "pub s --spool 1MiB", 0);
    domain.publish("alice", &numbered(6..9));
    assert_eq!((domain.history("bob"), domain.history("carol")), (numbered(0..9), numbered(0..9)));
}

#[test]
fn a_process_that_missed_the_new_keys_takes_them_from_its_home_while_the_authority_is_down() {
    let mut domain = Domain::new("", &["bob"]);
    let mut publisher = domain.start("alice", "pub s");
    let subscriber = domain.start("bob", "sub s");
    publisher.feed(&numbered(0..3));
    subscriber.await_lines(3);
    publisher.signal(rustix::process::Signal::STOP);
    // This ends the stopped process's link, so that no snapshot waits in its socket.
    domain.authority = None;
    domain.serve_again();
    domain.rekey_idle("alice");
    let policy = |home| Home::new(domain.path(home)).lease().unwrap().unwrap().snapshot.config.streams[0].stream.policy;
    let is_refused =
        || !Home::new(domain.path("relay")).lease().unwrap().unwrap().snapshot.config.refused_keys.is_empty();
    eventually(|| "everyone to hear".into(), || is_refused() && policy("bob") == policy("alice"));
    domain.authority = None;
    publisher.signal(rustix::process::Signal::CONT);
    publisher.feed(&numbered(3..6));
    publisher.exits(0);
    subscriber.assert_got_all(6);
}

#[test]
fn a_copy_of_a_home_from_before_new_keys_is_kept_out_until_the_operator_admits_it() {
    let domain = Domain::new("", &["bob"]);
    domain.run("alice", "status", 0);
    copy_files(&domain, "alice", "backup");
    domain.rekey_idle("alice");
    domain.publish("alice", &numbered(0..3));
    restore(&domain, "backup", "alice");
    let status = domain.run("alice", "status", 0);
    assert!((status.stdout + &status.stderr).contains("before the node's keys were replaced"));
    domain.await_status("alarms", "alice", "/kind", "keys-lost");
    assert!(domain.admin("status").stdout.contains("--admit-copy"));

    let present = domain.member("alice")["fingerprint"].clone();
    domain.admin("status --clear-alarms");
    domain.admin("rekey alice");
    domain.write("one.jsonl", numbered(3..4));
    domain.run("alice", "pub s one.jsonl", 4).says("before the node's keys were replaced").says("--admit-copy");
    domain.await_status("alarms", "alice", "/kind", "keys-lost");
    assert_eq!(domain.member("alice")["fingerprint"], present);

    domain.run("admin", "rekey * --admit-copy", 2).says("for one node");
    domain.admin("rekey alice --admit-copy").says("locked out").says("pinned");
    domain.await_idle_keys("alice");
    domain.publish("alice", &numbered(3..6));
    assert_eq!(domain.history("bob"), numbered(0..6));
    assert!(domain.admin("audit log").stdout.contains("not signed by its earlier ones"));
}

#[test]
fn an_old_copy_of_the_admins_home_is_admitted_only_by_a_restore_and_only_once() {
    let mut domain = Domain::new("", &["bob"]);
    domain.assert_old_admin_is_refused("first");
    domain.admin("pad refill admin --deadline 10m");
    domain.history("admin");
    domain.await_status("pads", "admin", "/generation", 64);
    assert!(domain.run("first", "status", 0).stdout.contains("is shut out"));

    domain.copy_admin("first", "admin");
    domain.back_up();
    domain.lose_authority();
    domain.restore();
    domain.recover();
    domain.publish("admin", &numbered(0..3));
    assert_eq!(domain.history("bob"), numbered(0..3));
    domain.assert_old_admin_is_refused("second");
}

#[test]
fn a_backup_from_before_new_keys_a_new_root_and_new_pads_brings_every_node_back() {
    let mut domain = Domain::new("", &["bob"]);
    domain.back_up();
    domain.publish("alice", &numbered(0..3));
    domain.admin("root rotate --overlap 1h");
    domain.admin("pad refill * --deadline 10m");
    domain.admin("rekey *");
    ["alice", "bob", "admin"].into_iter().for_each(|node| domain.rekey_idle(node));
    domain.await_new_keys("relay");
    domain.publish("alice", &numbered(3..6));
    domain.publish("admin", &numbered(6..9));
    domain.lose_authority();
    domain.restore();
    domain.recover();
    domain.await_new_keys("relay");
    assert_eq!(domain.history("bob"), numbered(0..9));
    domain.publish("alice", &numbered(9..12));
    domain.publish("admin", &numbered(12..15));
    assert_eq!(domain.history("bob"), numbered(0..15));
}

#[test]
fn a_pinned_foreign_reader_and_the_link_between_authorities_get_new_secrets_in_mid_stream() {
    let (acme, clinic) = (Domain::named("acme", "").with_publisher(), Domain::named("clinic", ""));
    acme.invite_peer(&clinic, "clinic", "");
    clinic.enrol("nurse", "");
    acme.admin(&format!(
        "grant nurse@clinic subscribe s --pin {}",
        clinic.member("nurse")["fingerprint"].as_str().unwrap()
    ));
    let (subscriber, flow) = (clinic.start("nurse", "sub s@acme"), Flow::at(200, &acme, "alice"));
    acme.run("admin", "rekey clinic", 2).says("root rotate");
    acme.admin("pad refill clinic --deadline 10m");
    clinic.admin("rekey *");
    acme.admin("rekey *");
    acme.await_status("pads", "clinic", "/generation", 64);
    eventually(
        || "the owner to follow".into(),
        || acme.admin("audit log").stdout.contains("nurse@clinic has the keys"),
    );
    let held = || Home::new(clinic.path("nurse")).identity().unwrap().held_signing_keys().count();
    eventually(|| "the old keys to be erased".into(), || held() == 1);
    subscriber.await_progress();
    subscriber.assert_got_all(flow.finish());
}
