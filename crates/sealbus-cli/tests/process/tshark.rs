//! What Wireshark's dissector makes of C37.118 frames.

use std::process::Command;

use sealbus_sim::phasors::frames;

use crate::harness::Domain;

/// The output of tshark, as text and as parsed data frames.
pub(crate) struct Dissection {
    pub(crate) text: String,
    pub(crate) frames: Vec<DataFrame>,
}

/// A data frame as tshark reads it, with the values of all its stations in order.
pub(crate) struct DataFrame {
    pub(crate) soc: String,
    pub(crate) fracsec: u32,
    /// Each phasor's name, magnitude and angle.
    pub(crate) phasors: Vec<(String, (f64, f64))>,
    pub(crate) frequencies: Vec<f64>,
}

/// Has tshark dissect these frames. Panics if it has any complaint.
#[track_caller]
pub(crate) fn read(domain: &Domain, bytes: &[u8]) -> Dissection {
    domain.write("frames.pcap", as_pcap(bytes));
    let mut tshark = Command::new("tshark");
    let output = tshark.args(["-O", "synphasor", "-r"]).arg(domain.path("frames.pcap")).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    let complaint = text
        .lines()
        .find(|line| ["Expert Info", "Malformed", "incorrect", "not parsed"].iter().any(|word| line.contains(word)));
    assert!(output.status.success() && complaint.is_none(), "{complaint:?}");
    assert_eq!(text.matches("[Checksum Status: Good]").count(), frames(bytes).count());
    let packets = text.split("IEEE C37.118 Synchrophasor Protocol, ").filter(|packet| packet.starts_with("Data Frame"));
    Dissection { frames: packets.map(parse).collect(), text }
}

fn parse(packet: &str) -> DataFrame {
    let after = |label: &'static str| packet.lines().filter_map(move |line| Some(line.split_once(label)?.1));
    let number = |text: &str| {
        text.replace("NAN", "nan").split(['V', 'A', '°', 'H']).next().unwrap().trim().parse::<f64>().unwrap()
    };
    let phasor = |line: &str| {
        let (name, values) = line.split_once('"').unwrap().1.split_once("\",").unwrap();
        (name.trim().to_owned(), (number(values), number(values.split_once('∠').unwrap().1)))
    };
    DataFrame {
        soc: after("SOC time stamp: ").collect(),
        fracsec: after("Fraction of second (raw): ").collect::<String>().parse().unwrap(),
        phasors: after("Phasor #").map(phasor).collect(),
        frequencies: after("ctual frequency").map(|rest| number(rest.split_once(':').unwrap().1)).collect(),
    }
}

/// Makes a capture file, with each frame as an IPv4 datagram from the standard's port.
fn as_pcap(bytes: &[u8]) -> Vec<u8> {
    let mut out = [0xA1B2_C3D4, 2 << 16 | 4, 0, 0, 1 << 18, 228].map(u32::to_be_bytes).concat();
    for frame in frames(bytes) {
        let size = 28 + frame.len() as u32;
        let record = [0, 0, size, size];
        let ip = [0x4500_0000 | size, 0, 0x4011_0000, 0x7F00_0001, 0x7F00_0002];
        let udp = [4713 << 16 | 50_000, (size - 20) << 16];
        out.extend(record.into_iter().chain(ip).chain(udp).flat_map(u32::to_be_bytes).chain(frame.iter().copied()));
    }
    out
}
