//! The C37.118 gateway, toward devices and toward concentrators.

use std::fs;

use sealbus_sim::phasors::{Pmu, frames};

use crate::harness::{Domain, Process, eventually, listening_address};
use crate::pmu::{Concentrator, Device, data_frames};
use crate::real_data::data;

const STOP: u16 = 1;
const START: u16 = 2;
const SEND_HEADER: u16 = 3;
const SEND_CFG1: u16 = 4;
const SEND_CFG2: u16 = 5;
const SEND_CFG3: u16 = 6;

fn serving(domain: &Domain, home: &str, arguments: &str) -> (Process, String) {
    let gateway = domain.start(home, &format!("gateway c37118 {arguments} --listen {}:0", domain.host));
    let address = listening_address(&gateway);
    (gateway, address)
}

fn device_of(domain: &Domain, source: &Pmu) -> Device {
    Device::tcp(&format!("{}:0", domain.host), &source.config())
}

/// Device, gateway, relay, a second domain's relay, gateway and concentrator. The device and the first relay restart.
fn cross_two_domains(capture: &[u8]) {
    let (mut utility, neighbour) = (Domain::new("", &[]), Domain::named("west", ""));
    utility.invite_peer(&neighbour, "west", "");
    neighbour.enrol("pdc", "");
    utility.admin("grant pdc@west subscribe s");
    let (config, all) = (frames(capture).next().unwrap(), data_frames(capture));
    let (idcode, quarter) = (u16::from_be_bytes([config[4], config[5]]), all.len() / 4);
    let device = Device::tcp(&format!("{}:0", utility.host), config);
    let address = device.address.to_string();
    let collector = utility.start("alice", &format!("gateway c37118 s --connect {address}/{idcode}"));
    let (server, served_at) = serving(&neighbour, "pdc", "s@acme");
    let concentrator = Concentrator::connect(&served_at, idcode);
    concentrator.command(SEND_CFG2).command(START);
    server.await_words("waits for IDCODE");

    device.send(all[..quarter].concat());
    concentrator.await_frames(1 + quarter);
    drop(device);
    collector.await_words("trying again");
    let device = Device::tcp(&address, config);
    device.send(all[quarter..2 * quarter].concat());
    concentrator.await_frames(1 + 2 * quarter);

    // The relay is killed with frames on their way, and more come while it is down.
    all[2 * quarter..3 * quarter].iter().for_each(|frame| device.send(*frame));
    concentrator.await_frames(2 + 2 * quarter);
    utility.relay = None;
    device.send(all[3 * quarter..].concat());
    utility.relay = Some(utility.start("relay", "relay"));
    assert!(concentrator.await_frames(1 + all.len()) == [config, &all.concat()].concat());
    collector.terminate().says(&format!("published {} frames", all.len()));
    assert!(!server.terminate().stderr.contains("missing"));
}

#[test]
fn a_concentrator_in_another_domain_misses_nothing_while_the_device_and_the_relay_restart() {
    cross_two_domains(&Pmu::new(60, &["North", "South"]).capture(0..800));
}

#[test]
#[ignore = "needs SEALBUS_TEST_DATA"]
fn a_replayed_device_reaches_a_concentrator_in_another_domain() {
    cross_two_domains(&fs::read(data("pmu/ge_4in1_tcp.bin")).unwrap());
}

#[test]
fn devices_of_every_kind_share_a_gateway_and_their_damage_is_counted() {
    let domain = Domain::new("", &["bob"]);
    let (plain, modern) = (Pmu::new(1, &["A"]), Pmu { is_config3: true, ..Pmu::new(2, &["B"]) });
    let (over_tcp, over_udp) =
        (device_of(&domain, &plain), Device::udp(&format!("{}:0", domain.host), &modern.config()));
    let subscriber = domain.start("bob", "sub s");
    let devices = format!("--connect {} --connect udp://{}/2", over_tcp.address, over_udp.address);
    let collector = domain.start("alice", &format!("gateway c37118 s {devices}"));
    over_tcp.send([plain.data(0), plain.data(1)[..20].to_vec(), plain.data(2)].concat());
    (0..3).for_each(|tick| over_udp.send(modern.data(tick)));
    subscriber.await_lines(5);

    // One change shows in the size of a frame, and the other only in STAT.
    let (wider, renamed) = (Pmu::new(1, &["A", "C"]), Pmu { stat: 1 << 10, ..Pmu::new(1, &["A", "D"]) });
    for (source, tick, lines) in [(&wider, 3, 6), (&renamed, 4, 7)] {
        over_tcp.reconfigure(source.config());
        over_tcp.send(source.data(tick));
        subscriber.await_lines(lines);
    }
    collector.terminate().says("published 7 frames").says("a truncated frame").says("1 damaged part, 20 bytes");
    let of = |idcode| {
        domain.run("bob", &format!("sub s --from start --no-follow --format c37118 --where idcode={idcode}"), 0)
    };
    assert!(of(1).bytes == [plain.capture([0, 2]), wider.capture([3]), renamed.capture([4])].concat());
    assert!(of(2).bytes == modern.capture(0..3));
    eventually(|| "the device to be stopped".into(), || over_udp.commands.lock().last() == Some(&STOP));
}

#[test]
fn a_late_joiner_gets_the_configuration_and_no_command_reaches_the_device() {
    let (domain, source) = (Domain::new("", &["bob"]), Pmu::new(60, &["North"]));
    let device = device_of(&domain, &source);
    let _collector = domain.start("alice", &format!("gateway c37118 s --connect {} --idcode 60", device.address));
    device.send(source.data(0));
    domain.run("bob", "sub s --from start --count 1", 0);
    let (server, address) = serving(&domain, "bob", "s");
    let first = Concentrator::connect(&address, 60);
    first.command(SEND_CFG2).command(START);
    server.await_words("waits for IDCODE 60");
    device.send(source.data(1));
    assert!(first.await_frames(2) == source.capture([1]));

    // This concentrator was never set to the device's IDCODE.
    let late = Concentrator::connect(&address, 1);
    late.command(START).command(STOP).command(8).command(SEND_HEADER).command(SEND_CFG1).command(SEND_CFG3);
    late.await_frames(3);
    device.send(source.data(2));
    first.await_frames(3);
    late.command(START).command(SEND_CFG2).await_frames(4);
    device.send(source.data(3));
    let received = late.await_frames(5);
    assert_eq!(frames(&received).map(|frame| frame[1] >> 4).collect::<Vec<_>>(), [1, 2, 3, 3, 0]);
    assert!(received.ends_with(&source.capture([3])));
    assert_eq!(*device.commands.lock(), [SEND_CFG2, START]);

    domain.admin("revoke bob");
    server.exits_unprompted(3).says("revoked");
}

#[test]
fn a_limited_grant_is_served_as_a_smaller_slower_device() {
    let (domain, source) = (Domain::new("--rate 50", &[]), Pmu::new(60, &["North", "South"]));
    domain.enrol("bob", "");
    domain.admin("grant bob subscribe s --fields stations.North --rate 10");
    let (server, address) = serving(&domain, "bob", "s");
    let concentrator = Concentrator::connect(&address, 60);
    concentrator.command(SEND_CFG2).command(START);
    server.await_words("waits for IDCODE 60");
    domain.write("capture", source.capture(0..50));
    domain.run("alice", "pub s capture", 0);
    let smaller = Pmu { per_second: 10, ..Pmu::new(60, &["North"]) };
    let expected = (0..50).step_by(5).flat_map(|tick| Pmu { per_second: 50, ..smaller.clone() }.data(tick));
    assert!(concentrator.await_frames(11) == smaller.config().into_iter().chain(expected).collect::<Vec<_>>());
}

#[test]
fn mistakes_are_named_with_their_remedies() {
    let domain = Domain::new("", &["bob"]);
    domain.run("alice", "gateway c37118 s", 2).says("--connect");
    domain.run("alice", "gateway c37118 s --connect pmu", 2).says("HOST:PORT");
    domain.run("alice", "gateway c37118 s --connect localhost:9/1 --connect localhost:9 --idcode 1", 2).says("twice");
    domain.run("alice", &format!("gateway c37118 s --listen {}:0", domain.host), 3).says("may not subscribe");
    let device = device_of(&domain, &Pmu::new(60, &["North"]));
    domain.run("bob", &format!("gateway c37118 s --connect {}", device.address), 3).says("may not publish");
    let (server, address) = serving(&domain, "bob", "s --allow 192.0.2.1");
    let _stranger = Concentrator::connect(&address, 60);
    server.await_words("--allow does not name it");
}
