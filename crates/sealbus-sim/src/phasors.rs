//! A phasor measurement unit's frames. It shares no code with the product's reader, so that each checks the other.

use bytes::BufMut;

/// The bit of a station's FORMAT word that selects polar phasors. The next three select floats.
pub const POLAR: u16 = 1;
pub const FLOAT_PHASORS: u16 = 2;
pub const FLOAT_ANALOGS: u16 = 4;
pub const FLOAT_FREQUENCY: u16 = 8;

/// The names of each station's phasor channels.
pub const PHASORS: [&str; 3] = ["VA", "VB", "IA"];
/// The second of a source's first frame.
pub const FIRST_SOC: u32 = 1_700_000_000;
pub const TIME_BASE: u32 = 1_000_000;
/// The time quality of every frame: the clock is unlocked, but within a microsecond.
pub const TIME_QUALITY: u8 = 4;
/// Volts or amperes in one step of an integer.
const SCALES: [f64; 3] = [9.15527, 9.15527, 0.45776];

/// A simulated phasor measurement unit, which encodes C37.118 frames.
#[derive(Clone)]
pub struct Pmu {
    pub idcode: u16,
    pub stations: Vec<String>,
    pub format: u16,
    /// Whether it describes itself with a CFG-3 frame, and not a CFG-2.
    pub is_config3: bool,
    pub per_second: u32,
    /// Every station's STAT.
    pub stat: u16,
}

/// What a station measures at one tick.
pub struct Reading {
    /// Magnitudes, and angles in degrees.
    pub phasors: [(f64, f64); 3],
    pub frequency: f64,
    pub rocof: f64,
    pub megawatts: i16,
    pub breakers: u16,
}

impl Pmu {
    /// Makes a unit that sends polar floats at 50 frames a second, described by a CFG-2.
    pub fn new(idcode: u16, stations: &[&str]) -> Self {
        let stations = stations.iter().map(ToString::to_string).collect();
        Self { idcode, stations, format: POLAR | FLOAT_PHASORS, is_config3: false, per_second: 50, stat: 0 }
    }

    /// Encodes the configuration frame. A long CFG-3 comes as several fragments.
    pub fn config(&self) -> Vec<u8> {
        let mut body = TIME_BASE.to_be_bytes().to_vec();
        body.put_u16(self.stations.len() as u16);
        self.stations.iter().zip(1..).for_each(|(name, idcode)| self.describe(name, idcode, &mut body));
        body.put_u16(self.per_second as u16);
        if !self.is_config3 {
            return self.frame(3, 0, &body);
        }
        let count = body.chunks(60_000).len() as u16;
        let index = |number: u16| if number < count { number } else { u16::MAX * u16::from(count > 1) };
        let fragments = body.chunks(60_000).zip(1..);
        fragments.flat_map(|(part, number)| self.frame(5, 0, &[&index(number).to_be_bytes(), part].concat())).collect()
    }

    /// Encodes the data frame of one tick.
    pub fn data(&self, tick: u32) -> Vec<u8> {
        let mut body = Vec::new();
        for reading in (0..self.stations.len()).map(|station| self.reading(station, tick)) {
            body.put_u16(self.stat);
            for ((magnitude, degrees), scale) in reading.phasors.into_iter().zip(SCALES) {
                let (angle, steps) = (degrees.to_radians(), magnitude / scale);
                match (self.has(FLOAT_PHASORS), self.has(POLAR)) {
                    (true, true) => put_floats(&mut body, [magnitude, angle]),
                    (true, false) => put_floats(&mut body, [magnitude * angle.cos(), magnitude * angle.sin()]),
                    (false, true) => put_integers(&mut body, [steps, angle * 1e4]),
                    (false, false) => put_integers(&mut body, [steps * angle.cos(), steps * angle.sin()]),
                }
            }
            match self.has(FLOAT_FREQUENCY) {
                true => put_floats(&mut body, [reading.frequency, reading.rocof]),
                false => put_integers(&mut body, [(reading.frequency - 50.0) * 1000.0, reading.rocof * 100.0]),
            }
            match self.has(FLOAT_ANALOGS) {
                true => body.put_f32(reading.megawatts.into()),
                false => body.put_i16(reading.megawatts),
            }
            body.put_u16(reading.breakers);
        }
        self.frame(0, tick, &body)
    }

    /// The configuration, and then the data frames of these ticks.
    pub fn capture(&self, ticks: impl IntoIterator<Item = u32>) -> Vec<u8> {
        self.config().into_iter().chain(ticks.into_iter().flat_map(|tick| self.data(tick))).collect()
    }

    /// The values that a station sends at one tick. Every format holds them exactly. One polar magnitude is too large
    /// for a signed integer.
    pub fn reading(&self, station: usize, tick: u32) -> Reading {
        let drift = f64::from(tick % 100) + (station % 50) as f64 * 100.0;
        let phasor = |channel: usize| {
            let (real, imaginary) = [(14_000.0 + drift, 90.0), (-7000.0, -12_000.0 - drift), (-900.0, drift)][channel];
            let (steps, angle) = match self.has(POLAR) {
                true => ([33_000.0, 14_000.0, 1100.0][channel] + drift, [0.0064, -2.0988, 3.0411][channel]),
                false => (f64::hypot(real, imaginary), imaginary.atan2(real)),
            };
            (steps * SCALES[channel], f64::to_degrees(angle))
        };
        Reading {
            phasors: [0, 1, 2].map(phasor),
            frequency: 50.0 + (f64::from(tick % 40) - 20.0) / 1000.0,
            rocof: (f64::from(tick % 7) - 3.0) / 100.0,
            megawatts: drift as i16 - 40,
            breakers: 0x8000 | tick as u16 & 3,
        }
    }

    /// The SOC and FRACSEC of one tick.
    pub fn time(&self, tick: u32) -> (u32, u32) {
        (FIRST_SOC + tick / self.per_second, tick % self.per_second * TIME_BASE / self.per_second)
    }

    /// A concentrator's command to this source: 1 stops, 2 starts, and 4 to 6 ask for CFG-1 to CFG-3.
    pub fn command(&self, code: u16) -> Vec<u8> {
        self.frame(4, 0, &code.to_be_bytes())
    }

    fn describe(&self, name: &str, idcode: u16, out: &mut Vec<u8>) {
        let put_name = |out: &mut Vec<u8>, name: &str| match self.is_config3 {
            true => out.extend([name.len() as u8].into_iter().chain(name.bytes())),
            false => out.extend(format!("{name:16}").bytes()),
        };
        put_name(out, name);
        out.put_u16(idcode);
        out.put_bytes(0x5A, if self.is_config3 { 16 } else { 0 });
        [self.format, 3, 1, 1].into_iter().for_each(|number| out.put_u16(number));
        PHASORS.into_iter().chain(["MW"]).for_each(|name| put_name(out, name));
        (1..=16).for_each(|number| put_name(out, &format!("BREAKER {number}")));
        for (name, scale) in PHASORS.into_iter().zip(SCALES) {
            let is_current = u32::from(name.starts_with('I'));
            if self.is_config3 {
                out.put_u32((is_current << 3 | 4) << 8);
                put_floats(out, [if self.has(FLOAT_PHASORS) { 1.0 } else { scale }, 0.0]);
            } else {
                out.put_u32(is_current << 24 | (scale * 1e5).round() as u32);
            }
        }
        if self.is_config3 {
            put_floats(out, [1.0, 0.0])
        } else {
            out.put_u32(1)
        }
        out.put_u32(0x0000_FFFF);
        if self.is_config3 {
            [59.9, 10.75, 23.0].into_iter().for_each(|position| out.put_f32(position));
            out.put_u8(b'M');
            [40_000, 20_000].into_iter().for_each(|microseconds| out.put_u32(microseconds));
        }
        // 50 Hz, and the count of changes.
        [1, 7].into_iter().for_each(|number| out.put_u16(number));
    }

    fn has(&self, flag: u16) -> bool {
        self.format & flag != 0
    }

    fn frame(&self, kind: u8, tick: u32, body: &[u8]) -> Vec<u8> {
        let (mut out, (soc, fracsec)) = (vec![0xAA, kind << 4 | if self.is_config3 { 2 } else { 1 }], self.time(tick));
        out.put_u16(body.len() as u16 + 16);
        out.put_u16(self.idcode);
        out.put_u32(soc);
        out.put_u32(u32::from(TIME_QUALITY) << 24 | fracsec);
        out.extend_from_slice(body);
        out.put_u16(checksum(&out));
        out
    }
}

/// Splits well-formed `bytes` into frames, and stops at an incomplete one.
pub fn frames(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || bytes.split_off(..usize::from(u16::from_be_bytes(*bytes.get(2..)?.first_chunk()?))))
}

pub fn is_data(frame: &[u8]) -> bool {
    frame[1] >> 4 == 0
}

/// CRC-CCITT, a bit at a time.
pub fn checksum(bytes: &[u8]) -> u16 {
    let shift = |sum: u16, _| sum << 1 ^ if sum & 0x8000 == 0 { 0 } else { 0x1021 };
    bytes.iter().fold(u16::MAX, |sum, byte| (0..8).fold(sum ^ u16::from(*byte) << 8, shift))
}

fn put_floats(out: &mut Vec<u8>, values: [f64; 2]) {
    values.into_iter().for_each(|value| out.put_f32(value as f32));
}

fn put_integers(out: &mut Vec<u8>, values: [f64; 2]) {
    values.into_iter().for_each(|value| out.put_u16(value.round() as i32 as u16));
}
