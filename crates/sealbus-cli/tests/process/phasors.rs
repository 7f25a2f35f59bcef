//! Captures of C37.118 frames, through `pub` and `sub`.

use std::fs;

use sealbus_sim::phasors::{PHASORS, Pmu, checksum};

use crate::harness::{Domain, files_under};
use crate::pmu::{Device, data_frames};
use crate::real_data::data;
use crate::tshark;

const AS_FRAMES: &str = "sub s --durable d --from start --no-follow --format c37118";

#[test]
#[ignore = "needs SEALBUS_TEST_DATA"]
fn every_capture_comes_out_with_its_data_frames_byte_for_byte() {
    let domain = Domain::new("", &["bob"]);
    let mut captures = files_under(&data("pmu"));
    captures.retain(|path| path.extension().is_some_and(|extension| extension == "bin"));
    assert_eq!(captures.len(), 5);
    for path in captures {
        domain.run("alice", &format!("pub s `{}` --format c37118", path.display()), 0);
        let (sent, received) = (fs::read(&path).unwrap(), domain.run("bob", AS_FRAMES, 0).bytes);
        assert!(data_frames(&sent).len() > 250 && data_frames(&sent) == data_frames(&received), "{}", path.display());
    }
}

#[test]
#[ignore = "needs SEALBUS_TEST_DATA and tshark"]
fn tshark_reads_a_real_stream_that_a_grant_reduced() {
    let (domain, path) = (Domain::new("--rate 50", &[]), data("pmu/ge_4in1_tcp.bin"));
    domain.enrol("bob", "");
    domain.admin("grant bob subscribe s --rate 10 --fields stations.PMU1.phasors.VB,stations.PMU2.freq");
    domain.run("alice", &format!("pub s `{}`", path.display()), 0);
    let whole = tshark::read(&domain, &fs::read(path).unwrap());
    let reduced = tshark::read(&domain, &domain.run("bob", AS_FRAMES, 0).bytes);
    assert!(reduced.text.contains("10 frame(s) per second") && !reduced.text.contains("PMU3"));
    let selected: Vec<_> = whole.frames.iter().filter(|frame| frame.fracsec % 100_000 == 0).collect();
    assert!(selected.len() > 260 && selected.len() == reduced.frames.len());
    for (original, frame) in selected.into_iter().zip(&reduced.frames) {
        assert_eq!((&frame.soc, frame.fracsec), (&original.soc, original.fracsec));
        assert_eq!(frame.phasors, original.phasors[1..2]);
        assert!(frame.frequencies[0].is_nan() && (frame.frequencies[1] - original.frequencies[1]).abs() < 0.001);
    }
}

#[test]
#[ignore = "needs tshark"]
fn tshark_reads_generated_streams_whole_and_reduced() {
    let domain = Domain::new("", &["bob"]);
    domain.enrol("carol", "");
    domain.admin("grant carol subscribe s --fields stations.South.phasors.IA,stations.South.freq");
    for (format, is_config3) in [(0, false), (1, false), (0, true), (1, true), (14, true), (15, true)] {
        let source = Pmu { format, is_config3, ..Pmu::new(7, &["North", "South"]) };
        domain.write("capture", source.capture(0..30));
        domain.run("alice", "pub s capture", 0);
        let [whole, reduced] =
            ["bob", "carol"].map(|home| tshark::read(&domain, &domain.run(home, AS_FRAMES, 0).bytes));
        assert_eq!([whole.frames.len(), reduced.frames.len()], [30; 2]);
        assert!(whole.text.contains(if is_config3 { "Configuration Frame 3" } else { "Configuration Frame 2" }));
        for ((whole, reduced), tick) in whole.frames.iter().zip(&reduced.frames).zip(0..) {
            let reading = source.reading(1, tick);
            assert_eq!([whole.fracsec, reduced.fracsec], [source.time(tick).1; 2]);
            assert_eq!(reduced.phasors, whole.phasors[5..]);
            for ((name, found), (channel, expected)) in
                whole.phasors[3..].iter().zip(PHASORS.iter().zip(reading.phasors))
            {
                let is_near = (found.0 / expected.0 - 1.0).abs() < 1e-5 && (found.1 - expected.1).abs() < 0.001;
                assert!(name == channel && is_near, "format {format}, {name}: {found:?} is not {expected:?}");
            }
            assert!(
                [whole.frequencies[1], reduced.frequencies[0]].iter().all(|hz| (hz - reading.frequency).abs() < 0.001)
            );
        }
    }
}

#[test]
fn frames_cross_a_broker_and_a_mesh_as_they_do_a_relay() {
    let (source, smaller) = (Pmu::new(7, &["North", "South"]), Pmu::new(7, &["North"]));
    for domain in [Domain::brokered("", &[]), crate::mesh::domain("--index idcode=int:0..16/1")] {
        domain.enrol("bob", "");
        domain.admin("grant bob subscribe s --fields idcode,stations.North");
        let subscriber = domain.start("bob", "sub s --count 20 --format c37118");
        domain.write("capture", source.capture(0..20));
        domain.run("alice", "pub s capture", 0);
        assert!(subscriber.exits(0).bytes == smaller.capture(0..20));
    }
}

#[test]
fn damage_in_a_capture_is_counted_and_what_is_no_capture_is_refused() {
    let (domain, source) = (Domain::new("", &["bob"]), Pmu::new(7, &["North"]));
    domain.write(
        "capture",
        [source.capture([0]), b"noise".to_vec(), source.data(1), source.data(2)[..9].to_vec()].concat(),
    );
    domain.run("alice", "pub s capture", 0).says("published 2 events").says("2 damaged parts, 14 bytes");
    assert!(domain.run("bob", AS_FRAMES, 0).bytes == source.capture(0..2));
    assert_eq!(domain.history("bob"), domain.admin("preview bob s capture").stdout);
    let second = domain.run("bob", "sub s --from start --no-follow --meta --where `stations.North.rocof > -0.025`", 0);
    assert_eq!(second.json()["time"], "2023-11-14T22:13:20.02Z");

    domain.write("headless", source.data(0));
    domain.run("alice", "pub s headless", 2).says("no sound CFG-2 or CFG-3");
    domain.publish("alice", "{}\n");
    domain.run("bob", AS_FRAMES, 2).says("not a C37.118 frame");
}

/// The frame with some bytes replaced, and a new checksum.
fn altered(mut frame: Vec<u8>, at: usize, bytes: &[u8]) -> Vec<u8> {
    frame[at..at + bytes.len()].copy_from_slice(bytes);
    frame.truncate(frame.len() - 2);
    [&frame[..], &checksum(&frame).to_be_bytes()].concat()
}

#[test]
#[ignore = "needs tshark"]
fn a_rectangular_phasor_with_one_part_absent_is_absent_as_in_tshark() {
    let (domain, source) = (Domain::new("", &["bob"]), Pmu { format: 0, ..Pmu::new(7, &["North"]) });
    // The real part of the first phasor, and the imaginary part of the second.
    let capture = [source.config(), altered(altered(source.data(0), 16, &[0x80, 0]), 22, &[0x80, 0])].concat();
    let by_tshark: Vec<bool> =
        tshark::read(&domain, &capture).frames[0].phasors.iter().map(|(_, value)| value.0.is_finite()).collect();
    domain.write("capture", capture);
    domain.run("alice", "pub s capture", 0);
    let phasors = domain.run("bob", "sub s --from start --no-follow", 0).json()["stations"]["North"]["phasors"].take();
    assert_eq!(by_tshark, [false, false, true]);
    assert_eq!(by_tshark, PHASORS.map(|name| !phasors[name].is_null()), "{phasors}");
}

#[test]
fn frames_of_the_2024_standard_are_named_as_such() {
    let (domain, source) = (Domain::new("", &[]), Pmu::new(7, &["North"]));
    let (config, data) = (altered(source.config(), 1, &[0x33]), altered(source.data(1), 1, &[0x03]));
    domain.write("mixed", [source.capture([0]), data.clone(), source.data(2)].concat());
    domain.run("alice", "pub s mixed", 0).says("published 2 events").says("version 3");
    domain.write("capture", [config.clone(), data].concat());
    domain.run("alice", "pub s capture", 2).says("version 3");
    let device = Device::tcp(&format!("{}:0", domain.host), &config);
    let collector = domain.start("alice", &format!("gateway c37118 s --connect {}/7", device.address));
    collector.await_words("set it to that of 2011");
}

#[test]
fn serving_beyond_loopback_needs_allowed_addresses() {
    Domain::new("", &[]).run("admin", "gateway c37118 s --listen 0.0.0.0:0", 2).says("--allow");
}
