//! Replacing the root of a running domain.

use std::sync::Arc;
use std::time::Duration;

use sealbus_net::system_time;
use sealbus_node::Home;
use sealbus_proto::link::Lease;

use crate::harness::{Domain, Flow, eventually, numbered};

fn lease(domain: &Domain, node: &str) -> Lease {
    Home::new(domain.path(node)).lease().unwrap().unwrap()
}

fn put_lease(domain: &Domain, node: &str, lease: &Lease) {
    Home::new(domain.path(node)).write("lease", lease).unwrap();
}

#[test]
fn the_root_and_its_algorithm_change_during_a_stream_and_old_certificates_are_refused() {
    let mut domain = Domain::new("", &["bob", "away"]);
    domain.run("away", "status", 0);
    let (old_away, old_relay) = (lease(&domain, "away"), lease(&domain, "relay"));
    let (subscriber, flow) = (domain.start("bob", "sub s"), Flow::start(&domain, "alice"));
    for flags in ["", "--algorithm ml-dsa-65", ""] {
        subscriber.await_progress();
        let root = domain.admin(&format!("root rotate {flags} --json")).json();
        eventually(
            || "the relay to take up the root".into(),
            || {
                let roots = lease(&domain, "relay").snapshot.config.roots.clone();
                root["fingerprint"] == sealbus_crypto::certificate::fingerprint(&roots.certificates[0]).to_string()
            },
        );
    }
    subscriber.await_progress();
    let total = flow.finish();
    subscriber.assert_got_all(total);
    assert!(domain.history("away") == numbered(0..total), "a member that was away must rejoin with no new invite");
    assert_eq!(domain.run("away", "status --json", 0).json()["root"]["algorithm"], "ml-dsa-65");
    assert!(domain.relay.as_ref().unwrap().stderr().contains("closed a connection that was made under an old root"));

    // With no authority to put things right, and with all else as it is now, only the certificate differs.
    domain.authority = None;
    let with_certificate_of = |node: &str, old: &Lease| {
        let mut lease = lease(&domain, node);
        Arc::make_mut(&mut lease.snapshot).config.certificate = old.snapshot.config.certificate.clone();
        lease
    };
    let (current, stale_member, stale_relay) =
        (lease(&domain, "away"), with_certificate_of("away", &old_away), with_certificate_of("relay", &old_relay));
    domain.run("away", "sub s --no-follow", 0);
    put_lease(&domain, "away", &stale_member);
    domain.run("away", "sub s --no-follow", 4).says("UnknownCA");
    put_lease(&domain, "away", &current);
    domain.relay = None;
    put_lease(&domain, "relay", &stale_relay);
    domain.relay = Some(domain.start("relay", "relay"));
    domain.run("away", "sub s --no-follow", 4).says("UnknownIssuer");
}

#[test]
fn during_an_overlap_a_node_that_has_not_heard_still_works_and_after_it_does_not() {
    let mut domain = Domain::new("", &["bob"]);
    domain.run("bob", "status", 0);
    let unaware = lease(&domain, "bob");
    domain.admin("root rotate --algorithm ml-dsa-65 --overlap 1h").says("the old one works until");
    eventually(|| "both roots".into(), || lease(&domain, "relay").snapshot.config.roots.certificates.len() == 2);
    domain.publish("alice", &numbered(0..3));
    domain.authority = None;
    assert_eq!(domain.history("bob"), numbered(0..3));

    domain.authority = Some(domain.start("admin", "serve --no-relay"));
    domain.admin("root rotate --overlap 1s").says("ends the overlap");
    eventually(|| "one root".into(), || lease(&domain, "relay").snapshot.config.roots.certificates.len() == 1);
    domain.authority = None;
    put_lease(&domain, "bob", &unaware);
    domain.run("bob", "sub s --no-follow", 4);
}

#[test]
fn a_relay_ends_an_overlap_on_time_without_the_authority() {
    let mut domain = Domain::new("", &["bob"]);
    domain.admin("root rotate --overlap 1h");
    eventually(|| "both roots".into(), || lease(&domain, "relay").snapshot.config.roots.certificates.len() == 2);
    domain.run("bob", "status", 0);
    (domain.authority, domain.relay) = (None, None);
    let mut soon = lease(&domain, "relay");
    Arc::make_mut(&mut soon.snapshot).config.roots.overlap_until = Some(system_time() + Duration::from_secs(10));
    put_lease(&domain, "relay", &soon);
    let relay = domain.start("relay", "relay -v");
    let _subscriber = domain.start("bob", "sub s");
    eventually(|| relay.stderr(), || relay.stderr().contains("made under an old root"));
}
