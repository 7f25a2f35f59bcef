//! Reading, reducing and writing C37.118 frames.

use std::fs;
use std::path::PathBuf;

use sealbus_formats::c37118::{ConfigTable, Damage, DamageCause, Decoded, Decoder};
use sealbus_model::phasor::Frame;
use sealbus_model::{ParsedEvent, View};
use sealbus_sim::phasors::{self, PHASORS, Pmu, TIME_QUALITY, checksum, frames, is_data};
use serde_json::{Value, json};

fn decode<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> (Vec<Frame>, Vec<Damage>) {
    let (mut decoder, mut all, mut damages) = (Decoder::default(), Vec::new(), Vec::new());
    for part in parts.into_iter().map(Some).chain([None]) {
        match part {
            Some(part) => decoder.push(part),
            None => decoder.mark_end(),
        }
        while let Some(piece) = decoder.poll() {
            match piece {
                Decoded::Data(frame) => all.push(frame),
                Decoded::Damage(damage) | Decoded::Unconfigured(_, damage) => damages.push(damage),
                Decoded::Config(_) | Decoded::Command(..) => {}
            }
        }
    }
    (all, damages)
}

#[track_caller]
fn decode_undamaged(bytes: &[u8]) -> Vec<Frame> {
    let (all, damages) = decode([bytes]);
    assert_eq!(damages, []);
    all
}

fn fields(frame: &Frame) -> Value {
    serde_json::from_slice(frame.clone().into_event().content()).unwrap()
}

fn written(all: &[Frame]) -> Vec<u8> {
    let (mut configs, mut out) = (ConfigTable::default(), Vec::new());
    all.iter().for_each(|frame| configs.write(frame, &mut out));
    out
}

/// The frame that a subscriber with this field list gets, as a concentrator would read it.
fn granted(frame: &Frame, list: &str) -> Option<Frame> {
    let (view, event) = (View::new([sealbus_sim::scope("", list)]), frame.clone().into_event());
    let parsed = ParsedEvent::new(&event);
    decode_undamaged(&written(&[Frame::of(&*view.project(&parsed)?)?.clone()])).pop()
}

#[track_caller]
fn assert_near(found: &Value, expected: f64) {
    let tolerance = (expected.abs() * f64::from(f32::EPSILON) * 2.0).max(0.001);
    assert!(found.as_f64().is_some_and(|found| (found - expected).abs() <= tolerance), "{found} is not {expected}");
}

fn every_kind() -> impl Iterator<Item = Pmu> {
    (0..32).map(|bits| Pmu { format: bits & 15, is_config3: bits > 15, ..Pmu::new(7, &["North", "South 2"]) })
}

#[test]
#[ignore = "needs SEALBUS_TEST_DATA"]
fn real_captures_decode_as_tshark_reads_them_however_they_are_split() {
    let folder = PathBuf::from(std::env::var("SEALBUS_TEST_DATA").unwrap()).join("pmu");
    for (name, count) in
        [("ge_4in1_tcp", 1342), ("ge_polar_tcp", 1501), ("ge_udp", 356), ("sel_polar_tcp", 1501), ("sel_rect_tcp", 252)]
    {
        let bytes = fs::read(folder.join(format!("{name}.bin"))).unwrap();
        let all = decode_undamaged(&bytes);
        assert_eq!(all.len(), count);
        let mut rows = csv::Reader::from_path(folder.join(format!("{name}.expected.csv"))).unwrap();
        let rows: Vec<_> = rows.records().map(Result::unwrap).collect();
        assert!(rows.len() >= 100);
        for row in rows {
            let number = |column: usize| row[column].parse::<f64>().unwrap();
            let event = fields(&all[number(0) as usize]);
            assert_eq!((event["soc"].as_f64(), event["fracsec"].as_f64()), (Some(number(1)), Some(number(2))));
            let station = &event["stations"][&row[3]];
            match &row[4] {
                "phasor" => {
                    assert_near(&station["phasors"][&row[5]]["magnitude"], number(6));
                    assert_near(&station["phasors"][&row[5]]["angle"], number(8));
                }
                "analog" => assert_near(&station["analogs"][&row[5]], number(6)),
                "digital" => {
                    let word = u16::from_str_radix(&row[6][2..], 16).unwrap();
                    assert_eq!(station["digitals"][number(5) as usize - 1], word);
                }
                kind => assert_near(&station[kind], number(6)),
            }
        }

        for size in [1, 2, 3, 13, 14, 15, 47, 455, 1460] {
            assert!(decode(bytes.chunks(size)) == (all.clone(), vec![]), "{name} in parts of {size}");
        }
        let start = &bytes[..frames(&bytes).take(6).map(<[u8]>::len).sum()];
        let expected = (decode_undamaged(start), vec![]);
        assert!((0..start.len()).all(|at| decode([&start[..at], &start[at..]]) == expected), "{name}");
    }
}

#[test]
fn every_format_gives_its_values_and_is_written_back_as_it_was() {
    for source in every_kind() {
        let bytes = source.capture(48..52);
        let all = decode_undamaged(&bytes);
        assert!(all.len() == 4 && written(&all) == bytes);
        for (frame, tick) in all.iter().zip(48..) {
            let (event, (soc, fracsec)) = (fields(frame), source.time(tick));
            assert_eq!([&event["soc"], &event["fracsec"], &event["time_quality"]], [soc, fracsec, TIME_QUALITY.into()]);
            assert_eq!(frame.time().unix_nanos(), i64::from(soc) * 1_000_000_000 + i64::from(fracsec) * 1000);
            let (station, reading) = (&event["stations"]["South 2"], source.reading(1, tick));
            for (name, (magnitude, angle)) in PHASORS.into_iter().zip(reading.phasors) {
                assert_near(&station["phasors"][name]["magnitude"], magnitude);
                assert_near(&station["phasors"][name]["angle"], angle);
            }
            assert_near(&station["freq"], reading.frequency);
            assert_near(&station["rocof"], reading.rocof);
            assert_near(&station["analogs"]["MW"], reading.megawatts.into());
            assert_eq!(station["digitals"], json!([reading.breakers]));
            assert_eq!(fields(&frame.with_config2().unwrap()), event);
        }
    }
}

#[test]
fn a_configuration_may_change_in_mid_stream_and_sources_may_interleave() {
    let (first, other) = (Pmu::new(7, &["A"]), Pmu::new(8, &["X", "Y"]));
    let renamed = Pmu::new(7, &["B"]);
    let bytes = [first.capture([0]), other.capture([0]), first.data(1), renamed.capture([2]), other.data(1)].concat();
    let all = decode_undamaged(&bytes);
    let names = |frame| fields(frame)["stations"].as_object().unwrap().keys().cloned().collect::<String>();
    assert_eq!(all.iter().map(names).collect::<Vec<_>>(), ["A", "XY", "A", "B", "XY"]);
    assert!(written(&all) == bytes);
}

#[test]
fn a_long_cfg3_is_joined_from_its_fragments() {
    let stations = (0..300).map(|number| format!("Substation number {number}")).collect();
    let source = Pmu { stations, is_config3: true, ..Pmu::new(7, &[]) };
    assert_eq!(frames(&source.config()).count(), 2);
    let all = decode_undamaged(&source.capture([0]));
    assert_near(&fields(&all[0])["stations"]["Substation number 299"]["freq"], 49.98);
    assert!(decode_undamaged(&written(&all)) == all);

    let without_start: Vec<u8> = frames(&source.capture([0])).skip(1).flatten().copied().collect();
    let causes: Vec<_> = decode([&without_start[..]]).1.iter().map(|damage| damage.cause).collect();
    assert_eq!(causes, [DamageCause::BadConfig, DamageCause::NoConfig]);
}

#[test]
fn repeated_names_are_told_apart() {
    let frame = decode_undamaged(&Pmu::new(7, &["A", "A", "B"]).capture([0])).remove(0);
    assert!(fields(&frame)["stations"].as_object().unwrap().keys().eq(["A", "A#2", "B"]));
    let second = fields(&granted(&frame, "stations.\"A#2\"").unwrap());
    assert_eq!(second["stations"], json!({ "A#2": fields(&frame)["stations"]["A#2"] }));
}

#[test]
fn damage_is_reported_and_reading_resumes_at_the_next_frame() {
    let source = Pmu::new(7, &["A"]);
    let (start, mut flipped) = (source.capture([0]), source.data(1));
    flipped[20] ^= 1;
    // These bytes read as the header of a frame of 65,535 bytes.
    let false_start = [&[0xAA, 0x01, 0xFF, 0xFF][..], &[0; 12]].concat();
    for (bad, cause) in [
        (flipped, DamageCause::BadChecksum),
        (source.data(1)[..30].to_vec(), DamageCause::Truncated),
        (false_start, DamageCause::Truncated),
        (b"login: \xAA\xAA".to_vec(), DamageCause::Noise),
        (Pmu::new(8, &["A"]).data(1), DamageCause::NoConfig),
    ] {
        let bytes = [start.clone(), bad.clone(), source.data(2), source.data(3)].concat();
        let damage = Damage { offset: start.len() as u64, length: bad.len() as u64, cause };
        for size in [1, 7, bytes.len()] {
            let (all, damages) = decode(bytes.chunks(size));
            assert!(all == decode_undamaged(&source.capture([0, 2, 3])), "{cause}");
            assert_eq!(damages, [damage]);
        }
    }
}

#[test]
fn frames_with_good_checksums_and_wild_contents_cause_no_panic() {
    let (mut random, mut read) = (fastrand::Rng::with_seed(1), 0);
    for source in every_kind().flat_map(|source| std::iter::repeat_n(source, 40)) {
        let mut bytes = Vec::new();
        for mut frame in [source.config(), source.data(0)] {
            let end = frame.len() - 2;
            (0..random.usize(..6)).for_each(|_| frame[random.usize(6..end)] = random.u8(..) | random.u8(..));
            let sum = checksum(&frame[..end]);
            bytes.extend(frame[..end].iter().chain(&sum.to_be_bytes()));
        }
        for frame in decode([&bytes[..]]).0 {
            let made = [granted(&frame, "stations.North.phasors.VA.angle"), frame.with_config2(), Some(frame)];
            assert!(made.iter().flatten().all(|frame| fields(frame)["idcode"] == 7));
            read += 1;
        }
    }
    assert!(read > 300, "{read}");
}

#[test]
fn a_field_list_leaves_a_valid_frame_with_nothing_else_in_it() {
    for source in every_kind() {
        let frame = decode_undamaged(&Pmu { stat: 0x2800, ..source }.capture([3])).remove(0);
        let (mut expected, list) = (fields(&frame), "stations.North.phasors.VB,stations.North.phasors.IA.angle");
        let phasors = expected["stations"]["North"]["phasors"].clone();
        let phasors = json!({ "VB": phasors["VB"], "IA": { "angle": phasors["IA"]["angle"] } });
        expected["stations"] = json!({ "North": { "stat": 0x2800, "phasors": phasors } });
        let reduced = granted(&frame, list).unwrap();
        assert_eq!(fields(&reduced), expected);
        assert_eq!(reduced.header(), frame.header());

        let bytes = written(&[reduced]);
        let position = 59.9_f32.to_be_bytes();
        for hidden in [&b"South"[..], b"VA", b"MW", b"BREAKER", &[0x5A; 16], &position] {
            assert!(!bytes.windows(hidden.len()).any(|window| window == hidden), "{hidden:?}");
        }
        assert!(granted(&frame, "stations.Elsewhere").is_none());
        assert!(granted(&frame, "stations").unwrap() == frame);
    }
}

#[test]
fn a_slower_stream_declares_its_rate_and_keeps_its_frames() {
    let frame = decode_undamaged(&Pmu::new(7, &["A"]).capture([0])).remove(0);
    for (rate, declared) in [("10", 10), ("0.2", -5), ("12.5", 13), ("100", 50)] {
        let bytes = written(&[frame.slowed_to(rate.parse().unwrap())]);
        let [config, data] = phasors::frames(&bytes).collect::<Vec<_>>()[..] else { panic!() };
        assert_eq!(config[config.len() - 4..][..2], i16::to_be_bytes(declared));
        assert!(is_data(data) && data == frame.data());
    }
}
