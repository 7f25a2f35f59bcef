//! Invites, joining, and the keys in a home.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::Ordering::SeqCst;

use sealbus_net::tls;
use sealbus_node::{Agent, Home};
use sealbus_proto::wire::enrol::{Invite, LinkPad};
use sealbus_proto::wire::snapshot::{NodeConfig, Path};

use crate::harness::{Domain, Tap, eventually, files_under, listening_address, numbered};

#[test]
fn a_spent_expired_replaced_or_damaged_invite_says_so() {
    let domain = Domain::serving("");
    domain.enrol("alice", "");
    domain.run("thief", "join alice.invite", 3).says("already been used");
    domain.run("alice", "join alice.invite", 3).says("already been used");

    domain.admin("invite bob --out old.invite");
    domain.admin("invite bob --out bob.invite --expires 1s").says("no longer works").says("loopback");
    domain.run("bob", "join old.invite", 3).says("replaced");
    eventually(String::new, || domain.admin("members").stdout.contains("expired"));
    domain.run("bob", "join bob.invite", 3).says("has expired");

    domain.write("cut.invite", &fs::read(domain.path("bob.invite")).unwrap()[..500]);
    domain.run("bob", "join cut.invite", 2).says("damaged or incomplete");
}

#[test]
fn no_command_overwrites_a_key_and_secret_files_are_private() {
    let domain = Domain::new("", &["bob"]);
    domain.publish("alice", &numbered(0..1));
    domain.run("bob", "sub s --durable d --no-follow", 0);
    let keys = || {
        ["admin/identity", "alice/identity", "alice/pad", "alice.invite"]
            .map(|name| fs::read(domain.path(name)).unwrap())
    };
    let before = keys();
    domain.run("admin", "init other", 2).says("never overwritten");
    domain.run("alice", "init other", 2);
    domain.run("admin", "invite carol --out alice.invite", 2);
    domain.run("admin", "invite alice --out again.invite", 2).says("already joined");
    domain.admin("invite carol --out carol.invite");
    domain.run("alice", "join carol.invite", 2).says("already belongs to alice");
    assert!(keys() == before && !domain.path("again.invite").exists());

    let secret = ["admin", "alice", "bob", "relay"].into_iter().flat_map(|home| files_under(&domain.path(home)));
    for path in secret.chain([domain.path("carol.invite")]) {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600, "{}", path.display());
    }
}

#[test]
fn an_interrupted_join_can_be_run_again_and_an_invite_found_later_is_worthless() {
    let host = Domain::empty().host.clone();
    let tap = Tap::new(&host);
    let domain = Domain::serving(&format!("--advertise {}", tap.address));
    tap.point_at(domain.authority.as_ref().unwrap());
    domain.admin("invite alice --out alice.invite");
    // The exchange gets through, and the confirmation does not.
    for home in ["alice", "rival"] {
        tap.allowance.store(1, SeqCst);
        domain.run(home, "join alice.invite", 4);
    }
    tap.allowance.store(u32::MAX, SeqCst);
    domain.run("alice", "join alice.invite", 0);
    domain.run("rival", "join alice.invite", 3);

    let invite = Invite::from_text(&fs::read_to_string(domain.path("alice.invite")).unwrap()).unwrap();
    let alice = Home::new(domain.path("alice"));
    Home::new(domain.path("finder")).save_identity(&alice.identity().unwrap(), &LinkPad::new(invite.pad)).unwrap();
    domain.run("finder", "status", 4).says("does not know this node or its pad");
}

#[tokio::test]
async fn a_relay_refuses_a_certificate_from_another_domain_of_the_same_name() {
    let (ours, theirs) = (Domain::new("", &[]), Domain::new("", &[]));
    let own = Agent::start(Home::new(ours.path("alice"))).await.unwrap();
    let foreign = Agent::start(Home::new(theirs.path("alice"))).await.unwrap();
    let snapshot = own.snapshot();
    let Path::Relay { id, address, .. } = &snapshot.config.streams[0].paths[0] else { panic!("it is on a relay") };
    for (agent, is_accepted) in [(&own, true), (&foreign, false)] {
        let config = NodeConfig { roots: snapshot.config.roots.clone(), ..agent.snapshot().config.clone() };
        let credentials = tls::Credentials::of_node(agent.identity(), &config, agent.clock());
        let stream =
            credentials.connect(sealbus_net::socket::connect(address.as_slice()).await.unwrap(), *id).await.unwrap();
        assert_eq!(
            format!("{:?}", stream.get_ref().1.negotiated_key_exchange_group().unwrap().name()),
            "X25519MLKEM768"
        );
        let (mut reader, mut writer) = sealbus_net::data::split(stream);
        let answered = writer.send(b"anything").await.is_ok() && sealbus_net::data::receive(&mut reader).await.is_ok();
        assert_eq!(answered, is_accepted);
    }
}

#[test]
fn junk_on_a_servers_port_harms_nobody() {
    let domain = Domain::new("", &["bob"]);
    for server in [&domain.authority, &domain.relay] {
        for start in [b"".as_slice(), b"GET / HTTP/1.1\r\n\r\n", b"SBM\x01\x01", b"SBM\x09", b"\x16\x03\x01\xff\xff"] {
            let mut stream = TcpStream::connect(listening_address(server.as_ref().unwrap())).unwrap();
            let _ = stream.write_all(&[start, &[0xff; 4000]].concat());
            let mut answer = Vec::new();
            let _ = stream.read_to_end(&mut answer);
            assert!(answer.len() < 16);
        }
    }
    domain.publish("alice", &numbered(0..1));
    assert_eq!(domain.history("bob"), numbered(0..1));
}
