//! An authority that moves to another address.

use std::fs;

use sealbus_sim::servers::free_port;

use crate::harness::{Domain, Flow, eventually, listening_address, numbered};

/// Starts the authority again at an address of which no node has heard, and returns that.
fn relocate(domain: &mut Domain) -> String {
    domain.authority.take().unwrap().terminate();
    let address = format!("{}:{}", domain.host, free_port(&domain.host));
    domain.authority =
        Some(domain.start("admin", &format!("serve --no-relay --listen {address} --advertise {address}")));
    address
}

#[test]
fn nodes_that_heard_the_new_address_first_follow_the_authority_by_themselves() {
    let mut domain = Domain::new("", &["bob"]);
    let (subscriber, flow) = (domain.start("bob", "sub s"), Flow::at(200, &domain, "alice"));
    for _ in 0..2 {
        let new = format!("{}:{}", domain.host, free_port(&domain.host));
        for flag in ["--advertise", "--listen"] {
            domain.authority.take().unwrap().terminate();
            domain.authority = Some(domain.start("admin", &format!("serve --no-relay {flag} {new}")));
            ["alice", "bob", "relay"]
                .iter()
                .for_each(|name| domain.await_status("processes", name, "/connected", true));
            domain.admin("rotate s");
        }
    }
    subscriber.await_progress();
    subscriber.assert_got_all(flow.finish());
}

#[test]
fn locate_tells_a_stranded_node_where_its_authority_is() {
    let (mut domain, other) = (Domain::new("", &["bob"]), Domain::named("acme", ""));
    let address = relocate(&mut domain);
    assert!(domain.run("alice", "doctor", 4).stdout.contains("sealbus locate"));
    domain
        .run("alice", &format!("locate {}", listening_address(other.authority.as_ref().unwrap())), 4)
        .says("nothing was changed");
    assert!(fs::metadata(domain.path("alice/location")).is_err());
    domain.run("admin", &format!("locate {address}"), 2).says("--advertise");
    ["alice", "bob", "relay"].iter().for_each(|home| _ = domain.run(home, &format!("locate {address}"), 0));
    domain.await_status("processes", "relay", "/connected", true);
    domain.publish("alice", &numbered(0..3));
    assert_eq!(domain.history("bob"), numbered(0..3));
}

#[test]
fn locate_tells_a_peer_too() {
    let (mut acme, clinic) = (Domain::new("", &[]), Domain::named("clinic", ""));
    acme.invite_peer(&clinic, "clinic", "");
    clinic.enrol("carol", "");
    let address = relocate(&mut acme);
    acme.run("admin", &format!("locate {address} --of clinic"), 2).says("dials this authority");
    clinic.admin(&format!("locate {address} --of acme"));
    ["alice", "relay"].iter().for_each(|home| _ = acme.run(home, &format!("locate {address}"), 0));
    acme.admin("grant carol@clinic subscribe s");
    eventually(|| "the grant to reach clinic".into(), || clinic.run("carol", "status", 0).stdout.contains("s@acme"));
    let subscriber = clinic.start("carol", "sub s@acme");
    acme.publish("alice", &numbered(0..3));
    subscriber.assert_got_all(3);
}

#[test]
fn a_peer_keeps_its_link_to_the_built_in_relay_while_the_new_address_is_announced() {
    let (mut acme, clinic) = (Domain::named("acme", "").with_publisher(), Domain::named("clinic", ""));
    acme.invite_peer(&clinic, "clinic", "");
    clinic.enrol("carol", "");
    acme.admin("grant carol@clinic subscribe s");
    let subscriber = clinic.start("carol", "sub s@acme");
    acme.authority.take().unwrap().terminate();
    acme.authority = Some(acme.start("admin", &format!("serve --advertise {}:{}", acme.host, free_port(&acme.host))));
    acme.admin("rotate s");
    acme.publish("alice", &numbered(0..3));
    subscriber.await_lines(3);
    acme.authority.take().unwrap().terminate();
    acme.authority = Some(acme.start("admin", "serve"));
    acme.publish("alice", &numbered(3..6));
    subscriber.assert_got_all(6);
}
