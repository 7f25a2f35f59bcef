//! The ways in which phasor devices send over UDP.

use std::net::UdpSocket;
use std::process::Command;

use sealbus_sim::phasors::Pmu;

use crate::harness::{Domain, eventually};
use crate::namespaces::Namespace;
use crate::pmu::Device;
use crate::tshark;

fn socket(host: &str) -> UdpSocket {
    UdpSocket::bind((host, 0)).unwrap()
}

#[track_caller]
fn frames_of(domain: &Domain, idcode: u16) -> Vec<u8> {
    domain.run("admin", &format!("sub s --from start --no-follow --format c37118 --where idcode={idcode}"), 0).bytes
}

#[test]
#[ignore = "needs tshark"]
fn a_device_may_answer_from_another_port() {
    let (domain, source) = (Domain::new("", &["bob"]), Pmu::new(60, &["A"]));
    let device = Device::answering_from(socket(&domain.host), socket(&domain.host), &source.config());
    let collector = domain.start("alice", &format!("gateway c37118 s --connect udp://{}/60", device.address));
    (0..3).for_each(|tick| device.send(source.data(tick)));
    let has_ended = || collector.stderr().contains("does not answer") || frames_of(&domain, 60) == source.capture(0..3);
    eventually(|| collector.stderr(), has_ended);
    assert_eq!(tshark::read(&domain, &frames_of(&domain, 60)).frames.len(), 3);
}

#[test]
fn commanded_and_spontaneous_devices_share_a_port_that_takes_nothing_from_a_stranger() {
    let (domain, site, stranger) = (Domain::new("", &["bob"]), Domain::empty(), Domain::empty());
    let [commanded, first, second] = [60, 61, 62].map(|idcode| Pmu::new(idcode, &["A"]));
    let device = Device::tcp(&format!("{}:0", site.host), &commanded.config());
    let port = socket(&domain.host).local_addr().unwrap();
    let names = [format!("{}/60", device.address), format!("{}/61", site.host), format!("{}/62", site.host)];
    let command = format!("gateway c37118 s {}", names.map(|name| format!("--connect {name},data={port}")).join(" "));
    let (subscriber, collector) = (domain.start("bob", "sub s"), domain.start("alice", &command));
    domain.run("alice", &command, 4).says("cannot receive datagrams");
    eventually(|| "the device to be started".into(), || device.commands.lock().contains(&2));

    socket(&stranger.host).send_to(&first.capture([9]), port).unwrap();
    let outlet = socket(&site.host);
    // The second begins in the middle of a minute, so its first frame comes before its configuration.
    for frame in [first.config(), commanded.data(0), first.data(0), second.data(0), second.config(), second.data(1)] {
        outlet.send_to(&frame, port).unwrap();
    }
    subscriber.await_lines(4);
    collector.terminate().says("published 4 frames").says(&format!("from {}, which no --connect names", stranger.host));
    assert!(
        [60, 61, 62].map(|idcode| frames_of(&domain, idcode))
            == [commanded.capture([0]), first.capture([0]), second.capture(0..2)]
    );
}

#[test]
#[ignore = "needs root, iproute2, nftables and socat"]
fn two_gateways_hear_a_device_that_multicasts() {
    let (office, field, source) = (Namespace::new("office"), Namespace::new("field"), Pmu::new(60, &["A"]));
    office.run(&format!("ip link add wire type veth peer name wire netns {}", field.0));
    for (end, namespace) in [(1, &office), (2, &field)] {
        namespace.run(&format!("ip address add 10.78.0.{end}/24 dev wire"));
        namespace.run("ip link set wire up");
    }
    field.run("ip route add 224.0.0.0/4 dev wire");
    let mut domain = Domain::empty();
    domain.namespace = Some(office.0.clone());
    domain.admin("init acme");
    domain.authority = Some(domain.start("admin", "serve"));
    let ends = ["s", "t"].map(|stream| {
        domain.admin(&format!("stream add {stream}"));
        let collecting = format!("gateway c37118 {stream} --connect 10.78.0.2/60,data=239.1.2.3:4713");
        (domain.start("admin", &format!("sub {stream} --count 3 --format c37118")), domain.start("admin", &collecting))
    });
    for frame in [source.config(), source.data(0), source.data(1), source.data(2)] {
        domain.write("frame", frame);
        let mut socat = Command::new("ip");
        socat.args(["netns", "exec", &field.0, "socat", "-u", "FILE:frame", "UDP-SENDTO:239.1.2.3:4713"]);
        domain.launch(&mut socat, "socat".into()).exits(0);
    }
    ends.into_iter().for_each(|(subscriber, _collector)| assert!(subscriber.exits(0).bytes == source.capture(0..3)));
}
