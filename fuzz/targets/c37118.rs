//! A stream of frames, and a frame as it lies in an event.

#![no_main]

use bytes::Bytes;
use sealbus_formats::c37118::{ConfigTable, Decoded, Decoder};
use sealbus_fuzz::pieces;
use sealbus_model::phasor::Frame;
use sealbus_model::{Event, ParsedEvent, View};
use sealbus_sim::phasors::checksum;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let framed: Vec<u8> = pieces(input).flat_map(with_length_and_checksum).collect();
    let view = View::new([sealbus_sim::scope("", "stations.North.phasors.VA.angle,stations.South.freq")]);
    for frame in [input, &framed].into_iter().flat_map(decode).chain(Frame::decode(Bytes::copy_from_slice(input))) {
        let _ = (frame.with_config2(), frame.slowed_to("7".parse().unwrap()));
        let event = frame.into_event();
        Event::json(event.content().to_vec()).expect("a frame's fields are JSON");
        if let Some(reduced) = view.project(&ParsedEvent::new(&event)) {
            let mut out = Vec::new();
            ConfigTable::default().write(Frame::of(&reduced).expect("it is still a frame"), &mut out);
            assert_eq!(decode(&out).len(), 1, "a reduced frame cannot be read");
        }
    }
});

fn with_length_and_checksum(piece: &[u8]) -> Vec<u8> {
    let mut frame = piece.to_vec();
    frame
        .get_mut(2..4)
        .into_iter()
        .for_each(|length| length.copy_from_slice(&(piece.len() as u16).wrapping_add(2).to_be_bytes()));
    frame.extend(checksum(&frame).to_be_bytes());
    frame
}

fn decode(bytes: &[u8]) -> Vec<Frame> {
    let mut decoder = Decoder::default();
    decoder.push(bytes);
    decoder.mark_end();
    let pieces = std::iter::from_fn(|| decoder.poll());
    pieces.filter_map(|piece| if let Decoded::Data(frame) = piece { Some(frame) } else { None }).collect()
}
