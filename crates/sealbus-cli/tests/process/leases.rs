//! Certificates that renew, and leases that end.

use sealbus_net::system_time;
use sealbus_node::Home;

use crate::harness::{Domain, Flow, eventually, numbered};

#[test]
fn streams_go_on_through_certificate_renewal() {
    let mut domain = Domain::serving("--certificate-lifetime 6s").with_stream("", &["bob"]);
    let (subscriber, flow) = (domain.start("bob", "sub s"), Flow::at(200, &domain, "alice"));
    let expiry = |home| Home::new(domain.path(home)).lease().unwrap().unwrap().snapshot.config.certificate.expires_at;
    let first_expiry = ["relay", "alice", "bob"].map(expiry).into_iter().max().unwrap();
    eventually(String::new, || system_time().since(first_expiry).as_secs() >= 2);
    // The relay serves its new certificate without a restart, and running members present theirs after one.
    assert!(!domain.history("bob").is_empty());
    domain.relay = None;
    domain.relay = Some(domain.start("relay", "relay"));
    subscriber.await_progress();
    subscriber.assert_got_all(flow.finish());

    domain.authority = None;
    let last_expiry = Home::new(domain.path("relay")).lease().unwrap().unwrap().snapshot.config.certificate.expires_at;
    eventually(String::new, || system_time().since(last_expiry).as_secs() >= 2);
    domain.run("bob", "sub s", 4).says("expired");
}

#[test]
fn members_and_relays_restart_and_work_while_the_authority_is_down() {
    let mut domain = Domain::new("", &["bob"]);
    domain.publish("alice", &numbered(0..5));
    domain.run("bob", "sub s --durable d --from start --count 2", 0);
    (domain.authority, domain.relay) = (None, None);
    domain.relay = Some(domain.start("relay", "relay"));
    domain.publish("alice", &numbered(5..10));
    assert_eq!(domain.run("bob", "sub s --durable d --no-follow", 0).stdout, numbered(2..10));
    assert_eq!(domain.run("bob", "status --json", 0).json()["authority_reached"], false);
}

#[test]
fn streams_stop_when_the_lease_ends_and_not_before() {
    let mut domain = Domain::new("--lease 4s", &["bob"]);
    let (subscriber, flow) = (domain.start("bob", "sub s"), Flow::start(&domain, "alice"));
    let started = system_time();
    eventually(String::new, || system_time().since(started).as_secs() >= 5);
    subscriber.await_progress();

    domain.authority = None;
    subscriber.await_progress();
    subscriber.exits(4).says("the lease on s ended");
    flow.publisher.exits(4).says("the lease on s ended");
    domain.run("alice", "pub s", 4).says("the lease on s ended");
    domain.run("bob", "sub s", 4).says("the lease on s ended");

    domain.authority = Some(domain.start("admin", "serve --no-relay"));
    domain.publish("alice", &numbered(0..1));
}
