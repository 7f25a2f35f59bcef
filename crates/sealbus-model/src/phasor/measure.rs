//! The values in a data frame (IEEE C37.118.2-2011, 6.3), and their JSON.
//!
//! Every value is rounded to 32 bits, so it reads the same after a reduction has turned its integers into floats.
//! NaN stands for one that is absent.

use std::io::Write;

use bytes::Buf;

use super::config::Config;
use super::header::{Header, body_of};
use super::layout::{Channel, FLOAT_ANALOGS, FLOAT_FREQUENCY, FLOAT_PHASORS, Layout, POLAR, Station};
use crate::json::write_string;

/// What a concentrator puts in place of an integer that it lacks.
const ABSENT: i16 = i16::MIN;

/// One station's part of a data frame.
pub(super) struct StationBlock<'a> {
    pub(super) station: &'a Station<'a>,
    pub(super) stat: u16,
    phasors: &'a [u8],
    pub(super) frequency: &'a [u8],
    analogs: &'a [u8],
    pub(super) digitals: &'a [u8],
}

/// Each station of `layout`, with its part of `frame`, which is a whole data frame of that layout.
pub(super) fn blocks<'a>(layout: &'a Layout<'a>, frame: &'a [u8]) -> impl Iterator<Item = StationBlock<'a>> {
    let mut rest = body_of(frame);
    layout.stations.iter().map_while(move |station| StationBlock::take(station, &mut rest))
}

impl<'a> StationBlock<'a> {
    fn take(station: &'a Station<'a>, data: &mut &'a [u8]) -> Option<Self> {
        Some(Self {
            station,
            stat: data.try_get_u16().ok()?,
            phasors: data.split_off(..2 * station.phasors.len() * station.width(FLOAT_PHASORS))?,
            frequency: data.split_off(..2 * station.width(FLOAT_FREQUENCY))?,
            analogs: data.split_off(..station.analogs.len() * station.width(FLOAT_ANALOGS))?,
            digitals: data.split_off(..2 * station.words())?,
        })
    }

    pub(super) fn phasors(&self) -> impl Iterator<Item = (&'a Channel<'a>, &'a [u8])> + use<'a> {
        self.station.phasors.iter().zip(self.phasors.chunks(2 * self.station.width(FLOAT_PHASORS)))
    }

    pub(super) fn analogs(&self) -> impl Iterator<Item = (&'a Channel<'a>, &'a [u8])> + use<'a> {
        self.station.analogs.iter().zip(self.analogs.chunks(self.station.width(FLOAT_ANALOGS)))
    }

    /// A phasor's magnitude, and its angle in radians. Only integers are scaled.
    pub(super) fn phasor(&self, channel: &Channel<'_>, mut bytes: &[u8]) -> [f32; 2] {
        let polar = |real: f64, imaginary: f64| (real.hypot(imaginary), imaginary.atan2(real));
        if self.station.has(FLOAT_PHASORS) {
            let (first, second) = (bytes.get_f32().into(), bytes.get_f32().into());
            let (magnitude, angle) = if self.station.has(POLAR) { (first, second) } else { polar(first, second) };
            return [magnitude as f32, angle as f32];
        }
        let (magnitude, angle) = match (self.station.has(POLAR), bytes.get_i16(), bytes.get_i16()) {
            // A polar magnitude is unsigned, so there the same bits are a value.
            (_, _, ABSENT) | (false, ABSENT, _) => return [f32::NAN; 2],
            (true, magnitude, angle) => (magnitude.cast_unsigned().into(), f64::from(angle) / 1e4),
            (false, real, imaginary) => polar(real.into(), imaginary.into()),
        };
        let mut unit = &channel.unit[..];
        let (scale, offset) = match (unit.get_u32(), self.station.cfg3) {
            (factor, None) => (f64::from(factor & 0xFF_FFFF) / 1e5, 0.0),
            (_, Some(_)) => (unit.get_f32().into(), unit.get_f32().into()),
        };
        [(magnitude * scale) as f32, (angle - offset) as f32]
    }

    /// The frequency in hertz, and its rate of change in hertz per second.
    pub(super) fn frequency(&self) -> [f32; 2] {
        let mut bytes = self.frequency;
        if self.station.has(FLOAT_FREQUENCY) {
            return [bytes.get_f32(), bytes.get_f32()];
        }
        let nominal = if self.station.nominal & 1 == 1 { 50.0 } else { 60.0 };
        [(nominal + integer(bytes.get_i16()) / 1000.0) as f32, (integer(bytes.get_i16()) / 100.0) as f32]
    }

    /// An analog value. A CFG-2 leaves the meaning of an analog's factor to its users, so only a CFG-3's is applied.
    pub(super) fn analog(&self, channel: &Channel<'_>, mut bytes: &[u8]) -> f32 {
        let mut unit = &channel.unit[..];
        match self.station.cfg3 {
            _ if self.station.has(FLOAT_ANALOGS) => bytes.get_f32(),
            None => integer(bytes.get_i16()) as f32,
            Some(_) => (integer(bytes.get_i16()) * f64::from(unit.get_f32()) + f64::from(unit.get_f32())) as f32,
        }
    }
}

fn integer(value: i16) -> f64 {
    if value == ABSENT { f64::NAN } else { value.into() }
}

/// The values of a whole data frame, as the JSON that docs/phasors.md describes.
pub(super) fn to_json(config: &Config, header: Header, frame: &[u8]) -> Vec<u8> {
    let layout = config.layout().with_distinct_names();
    let mut out = ObjectWriter(Vec::with_capacity(160 + 8 * frame.len()));
    out.0.push(b'{');
    out.integer("soc", header.soc);
    out.integer("fracsec", header.fracsec);
    out.integer("time_base", config.time_base());
    out.integer("time_quality", header.time_quality.into());
    out.integer("idcode", header.idcode.into());
    out.object("stations", |out| {
        blocks(&layout, frame)
            .for_each(|block| out.object(&block.station.name.text(), |out| write_station(out, &block)))
    });
    out.0.push(b'}');
    out.0
}

fn write_station(out: &mut ObjectWriter, block: &StationBlock<'_>) {
    let [frequency, rocof] = block.frequency();
    out.integer("stat", block.stat.into());
    out.real("freq", frequency);
    out.real("rocof", rocof);
    out.object("phasors", |out| {
        for (channel, bytes) in block.phasors() {
            let [magnitude, angle] = block.phasor(channel, bytes);
            out.object(&channel.name.text(), |out| {
                out.real("magnitude", magnitude);
                out.real("angle", f64::from(angle).to_degrees() as f32);
            });
        }
    });
    out.object("analogs", |out| {
        block.analogs().for_each(|(channel, bytes)| out.real(&channel.name.text(), block.analog(channel, bytes)))
    });
    if !block.digitals.is_empty() {
        out.name("digitals");
        for (index, mut word) in block.digitals.chunks(2).enumerate() {
            let _ = write!(out.0, "{}{}", if index == 0 { '[' } else { ',' }, word.get_u16());
        }
        out.0.push(b']');
    }
}

/// A writer of members into a JSON object that is still open. Absent values and empty objects are left out.
struct ObjectWriter(Vec<u8>);

impl ObjectWriter {
    fn name(&mut self, name: &str) {
        if self.0.last() != Some(&b'{') {
            self.0.push(b',');
        }
        write_string(&mut self.0, name);
        self.0.push(b':');
    }

    fn integer(&mut self, name: &str, value: u32) {
        self.name(name);
        let _ = serde_json::to_writer(&mut self.0, &value);
    }

    fn real(&mut self, name: &str, value: f32) {
        if value.is_finite() {
            self.name(name);
            let _ = serde_json::to_writer(&mut self.0, &value);
        }
    }

    fn object(&mut self, name: &str, fill: impl FnOnce(&mut Self)) {
        let before = self.0.len();
        self.name(name);
        self.0.push(b'{');
        fill(self);
        if self.0.last() == Some(&b'{') { self.0.truncate(before) } else { self.0.push(b'}') }
    }
}
