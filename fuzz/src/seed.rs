//! Writes the inputs from which each target starts, into the folder that is named.

use std::path::PathBuf;
use std::time::Duration;
use std::{fs, io};

// This program is built with the same coverage hooks as the targets, and libfuzzer defines them.
use libfuzzer_sys as _;
use sealbus_authority::{Draft, InviteRequest};
use sealbus_crypto::batch::{Batch, Payload};
use sealbus_crypto::mesh::{Capsule, Tags};
use sealbus_crypto::{Pad, digest};
use sealbus_fuzz::{CountingEntropy, FIXTURE, MESH, SEPARATOR};
use sealbus_proto::log::Disk;
use sealbus_proto::subscribe::Position;
use sealbus_proto::wire;
use sealbus_proto::wire::copy::{CopyFrame, CopyRequest, CopySignal};
use sealbus_proto::wire::enrol::{Identity, LinkPad, NodeKind};
use sealbus_proto::wire::management::FromAuthority;
use sealbus_proto::wire::stored::Stored;
use sealbus_sim::phasors::{Pmu, frames};
use sealbus_sim::{MemoryDisk, samples};

const FILTERS: [&str; 6] = [
    "kv BETWEEN 4 AND 8 AND NOT (site IN ('a', 'b') OR a.b IS NOT NULL)\n--\nkv,a.b,$time",
    "ANY(a, b >= 1.5e0 AND \"c d\" LIKE 'n_%' ESCAPE '!') OR $time > '2020-01-01' AND $topic <> 'a/b'\n--\nx=int:0..9",
    "30000/1001",
    "2024-01-31T10:00:00.5+01:00",
    "nats://a:1,b:2",
    "deadband(field=kv,by=0.5),pad",
];
const FILES: [&str; 3] = [
    "\u{fc}Title\n\nt;b;b\r\n31/01/2024 1:02 pm;1.234,5;\"a \"\"b\"\"\"\n",
    "\u{fc}t,b\n\"Wed, 31 Jan 2024 10:00:00 +0100\",1e3\n1706695200.5,=1\n",
    "\u{fd}[\n {\"t\": 45322.5, \"a\": [1, {\"b\": \"\\u00fc\"}]},\n {\"t\": \"20240131\"}\n]\n",
];

fn main() -> io::Result<()> {
    let corpus = PathBuf::from(std::env::args_os().nth(1).expect("a folder"));
    let messages: Vec<Vec<u8>> = samples::messages().into_values().map(Vec::from).collect();
    let event = String::from_utf8_lossy(samples::event(5).content()).into_owned();
    for (target, seeds) in [
        ("batch", batches()),
        ("control", [messages.clone(), snapshots()].concat()),
        ("enrolment", [enrolment(), messages.into_iter().filter(|one| one.len() < 400).collect()].concat()),
        ("log", vec![log()?]),
        ("copy", copies()),
        ("capsule", capsules()),
        ("filter", FILTERS.map(|text| format!("{text}\n--\n{event}").into()).into()),
        ("c37118", phasors()),
        ("module_reply", vec![b"\x01\0\0\0\0\x01\0\0\0a\0\0\0\0".into()]),
        // Each text begins with a two-byte character. Its first byte is dropped, and its second chooses the options.
        ("files", FILES.map(|text| text.as_bytes()[1..].into()).into()),
    ] {
        fs::create_dir_all(corpus.join(target))?;
        for (number, seed) in seeds.iter().enumerate() {
            fs::write(corpus.join(target).join(format!("seed-{number}")), seed)?;
        }
    }
    Ok(())
}

fn batches() -> Vec<Vec<u8>> {
    let mut payload = Payload::default();
    payload.push(&samples::event(1));
    let each = FIXTURE.batches.iter().map(|batch| batch.to_vec());
    each.chain([FIXTURE.batches.join(&SEPARATOR[..]), [vec![1], payload.into_bytes()].concat()]).collect()
}

fn snapshots() -> Vec<Vec<u8>> {
    let of = |node| FIXTURE.state.snapshot(FIXTURE.node(node), FIXTURE.now).unwrap().into();
    ["meter", "reader"].map(|node| wire::encode(&FromAuthority::Snapshot { snapshot: of(node), answers: None })).into()
}

fn without_checksum(bytes: &[u8], checksum_bytes: usize) -> Vec<u8> {
    bytes[..bytes.len() - checksum_bytes].into()
}

fn enrolment() -> Vec<Vec<u8>> {
    let (name, lifetime, pad_bytes) = ("new@sim".parse().unwrap(), Duration::from_secs(1), *Pad::SIZES.start());
    let request = InviteRequest { pad_bytes, ..InviteRequest::new(name, NodeKind::Member, lifetime) };
    let invite = Draft::new(&FIXTURE.state, FIXTURE.now, &mut CountingEntropy(0)).invite(request).unwrap();
    let records = [
        invite.to_stored(),
        Identity::generate(&invite, &mut CountingEntropy(0)).to_stored(),
        LinkPad::new(invite.pad.clone()).to_stored(),
        Position::from_start().to_stored(),
    ];
    records.iter().map(|record| without_checksum(record, 4)).chain([invite.to_text().as_bytes().into()]).collect()
}

/// Makes a relay's checkpoint and log. The log has several segments, since each batch is stored an hour after the last.
fn log() -> io::Result<Vec<u8>> {
    let disk = MemoryDisk::default();
    let mut relay = FIXTURE.relay(disk.clone()).unwrap();
    let mut ingress = relay.accept_publisher(FIXTURE.node("meter"), FIXTURE.now).unwrap();
    for (hours, batch) in (0..).zip(&FIXTURE.batches) {
        let now = FIXTURE.now + Duration::from_secs(3600 * hours);
        relay.ingest(&mut ingress, Batch::decode(batch.clone()).unwrap(), now).unwrap();
        FIXTURE.write(&mut relay, now);
    }
    let mut files = vec![without_checksum(&disk.read("checkpoint", 0, usize::MAX)?, 4)];
    for (name, _) in disk.list()?.iter().filter(|(name, _)| name.ends_with(".log")) {
        files.push(disk.read(name, 0, usize::MAX)?);
    }
    Ok(files.join(&SEPARATOR[..]))
}

/// Makes the requests of a relay that copies a whole log, and its source's answers.
fn copies() -> Vec<Vec<u8>> {
    let mut relay = FIXTURE.relay(MemoryDisk::default()).unwrap();
    FIXTURE.store(&mut relay, FIXTURE.batches.iter());
    let list = CopyRequest::List { after: None, is_kept: false, erasure: 0 };
    let mut frames = FIXTURE.answer(&mut relay, &list);
    let Some(CopyFrame::Signal(CopySignal::Spans(spans))) = frames.first().cloned() else { panic!("it has batches") };
    let requests = [list, CopyRequest::Fetch(spans)];
    frames.extend(FIXTURE.answer(&mut relay, &requests[1]));
    let frames: Vec<Vec<u8>> =
        frames.iter().map(CopyFrame::encode).map(|(head, body)| [&head, &body[..]].concat()).collect();
    vec![requests.map(|request| wire::encode(&request)).join(&SEPARATOR[..]), frames.join(&SEPARATOR[..])]
}

fn capsules() -> Vec<Vec<u8>> {
    let ((master, parameters), context, entropy) = (&*MESH, digest(&[]), &mut CountingEntropy(0));
    vec![
        wire::encode(&Capsule::seal(parameters, &context, &[vec![7]], &[7], entropy).0),
        wire::encode(&Tags::seal(parameters, &context, &[vec![7], vec![8]], entropy)),
        wire::encode(&master.join_token(&[Some(vec![7]), None], entropy).0),
        wire::encode(&master.publish()),
    ]
}

fn phasors() -> Vec<Vec<u8>> {
    let plain = Pmu::new(7, &["North", "South"]);
    let sources = [(false, 0), (false, 0b1111), (true, 1), (true, 0b1110)];
    let seed = |(is_config3, format)| {
        let capture = Pmu { is_config3, format, ..plain.clone() }.capture([0]);
        frames(&capture).map(|frame| without_checksum(frame, 2)).collect::<Vec<_>>().join(&SEPARATOR[..])
    };
    sources.map(seed).into()
}
