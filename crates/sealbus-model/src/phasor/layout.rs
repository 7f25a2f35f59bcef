//! The body of a configuration frame, parsed: its stations and their channels.

use std::borrow::Cow;
use std::collections::HashSet;

use bytes::{Buf, BufMut};

use super::header::FrameKind;
use crate::Rate;

const FIXED_NAME_BYTES: usize = 16;

/// A bit of a station's FORMAT word, as the next three are.
pub(super) const POLAR: u16 = 1;
pub(super) const FLOAT_PHASORS: u16 = 2;
pub(super) const FLOAT_ANALOGS: u16 = 4;
pub(super) const FLOAT_FREQUENCY: u16 = 8;

/// The parsed body of a CFG-2 or a CFG-3.
#[derive(Clone)]
pub(super) struct Layout<'a> {
    /// TIME_BASE: its low 24 bits say into how many parts FRACSEC divides a second.
    pub(super) time_base: u32,
    pub(super) stations: Vec<Station<'a>>,
    /// Frames per second, or if negative seconds per frame.
    pub(super) data_rate: i16,
}

/// The configuration of one phasor measurement unit.
#[derive(Clone)]
pub(super) struct Station<'a> {
    pub(super) name: NameField<'a>,
    pub(super) idcode: u16,
    pub(super) format: u16,
    pub(super) phasors: Vec<Channel<'a>>,
    pub(super) analogs: Vec<Channel<'a>>,
    /// The name of each digital bit: sixteen for each word.
    pub(super) digital_names: Vec<NameField<'a>>,
    pub(super) digital_units: &'a [u8],
    /// The fields that only a CFG-3 has. `None` in a CFG-2.
    pub(super) cfg3: Option<Cfg3Fields>,
    /// FNOM, whose lowest bit is set for 50 Hz and clear for 60 Hz.
    pub(super) nominal: u16,
    pub(super) change_count: u16,
}

/// The fields of a station that a CFG-3 has and a CFG-2 lacks.
#[derive(Clone, Copy)]
pub(super) struct Cfg3Fields {
    pub(super) global_id: [u8; 16],
    /// Latitude, longitude and elevation.
    pub(super) position: [u8; 12],
    /// Service class, window and group delay.
    pub(super) filter: [u8; 9],
}

/// The name and scaling of one phasor or analog value.
#[derive(Clone)]
pub(super) struct Channel<'a> {
    pub(super) name: NameField<'a>,
    /// PHUNIT or ANUNIT in a CFG-2, and PHSCALE or ANSCALE in a CFG-3.
    pub(super) unit: Cow<'a, [u8]>,
}

/// The bytes of a station's or a channel's name, with any padding.
#[derive(Clone)]
pub(super) struct NameField<'a>(Cow<'a, [u8]>);

impl<'a> Layout<'a> {
    pub(super) fn parse(kind: FrameKind, mut body: &'a [u8]) -> Option<Self> {
        let time_base = body.try_get_u32().ok()?;
        let count = body.try_get_u16().ok()?;
        let stations =
            (0..count).map(|_| Station::parse(kind == FrameKind::Config3, &mut body)).collect::<Option<_>>()?;
        let data_rate = body.try_get_i16().ok()?;
        (count > 0 && body.is_empty()).then_some(Self { time_base, stations, data_rate })
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let mut out = self.time_base.to_be_bytes().to_vec();
        out.put_u16(self.stations.len() as u16);
        self.stations.iter().for_each(|station| station.write(&mut out));
        out.put_i16(self.data_rate);
        out
    }

    /// Makes the names of stations, and of each one's channels, differ from each other, so that they can name fields.
    pub(super) fn with_distinct_names(mut self) -> Self {
        NameField::deduplicate(self.stations.iter_mut().map(|station| &mut station.name));
        for channels in self.stations.iter_mut().flat_map(|station| [&mut station.phasors, &mut station.analogs]) {
            NameField::deduplicate(channels.iter_mut().map(|channel| &mut channel.name));
        }
        self
    }

    /// Lowers DATA_RATE to `rate`, if that is lower. DATA_RATE holds only whole numbers, so it may say a little more
    /// than `rate`.
    pub(super) fn slow_to(&mut self, rate: Rate) {
        let ((ticks, seconds), magnitude) = (rate.as_fraction(), u64::from(self.data_rate.unsigned_abs()));
        let own = if self.data_rate > 0 { Rate::new(magnitude, 1) } else { Rate::new(1, magnitude) };
        if own.is_ok_and(|own| rate < own) {
            self.data_rate = match seconds / ticks {
                0 | 1 => ticks.div_ceil(seconds) as i16,
                period => -(period.min(i16::MAX as u32) as i16),
            };
        }
    }
}

impl<'a> Station<'a> {
    fn parse(is_cfg3: bool, input: &mut &'a [u8]) -> Option<Self> {
        let read_name = |input: &mut &'a [u8]| {
            let length = if is_cfg3 { input.try_get_u8().ok()?.into() } else { FIXED_NAME_BYTES };
            Some(NameField(input.split_off(..length)?.into()))
        };
        let (name, idcode) = (read_name(input)?, input.try_get_u16().ok()?);
        let global_id = if is_cfg3 { Some(take(input)?) } else { None };
        let [format, phasors, analogs, words] = [(); 4].map(|()| input.try_get_u16().ok().map(usize::from));
        let mut names = |count: usize| (0..count).map(|_| read_name(input)).collect::<Option<Vec<_>>>();
        let (phasors, analogs, digital_names) = (names(phasors?)?, names(analogs?)?, names(16 * words?)?);
        let mut channels = |names: Vec<NameField<'a>>, unit_bytes: usize| {
            let all = names.into_iter().map(|name| Some(Channel { name, unit: input.split_off(..unit_bytes)?.into() }));
            all.collect::<Option<Vec<_>>>()
        };
        let phasors = channels(phasors, if is_cfg3 { 12 } else { 4 })?;
        let analogs = channels(analogs, if is_cfg3 { 8 } else { 4 })?;
        let digital_units = input.split_off(..4 * words?)?;
        let cfg3 = match global_id {
            Some(global_id) => Some(Cfg3Fields { global_id, position: take(input)?, filter: take(input)? }),
            None => None,
        };
        let (format, nominal, change_count) = (format? as u16, input.try_get_u16().ok()?, input.try_get_u16().ok()?);
        Some(Self { name, idcode, format, phasors, analogs, digital_names, digital_units, cfg3, nominal, change_count })
    }

    fn write(&self, out: &mut Vec<u8>) {
        let write_name = |out: &mut Vec<u8>, NameField(name): &NameField<'_>| match self.cfg3 {
            Some(_) => out.extend([name.len() as u8].iter().chain(name.iter())),
            None => out.extend(name.iter().chain(&[b' '; FIXED_NAME_BYTES]).take(FIXED_NAME_BYTES)),
        };
        let channels = || self.phasors.iter().chain(&self.analogs);
        write_name(out, &self.name);
        out.put_u16(self.idcode);
        out.extend(self.cfg3.iter().flat_map(|cfg3| cfg3.global_id));
        out.put_u16(self.format);
        [self.phasors.len(), self.analogs.len(), self.words()].iter().for_each(|count| out.put_u16(*count as u16));
        channels().map(|channel| &channel.name).chain(&self.digital_names).for_each(|name| write_name(out, name));
        out.extend(channels().flat_map(|channel| channel.unit.iter()).chain(self.digital_units));
        out.extend(self.cfg3.iter().flat_map(|cfg3| cfg3.position.into_iter().chain(cfg3.filter)));
        out.put_u16(self.nominal);
        out.put_u16(self.change_count);
    }

    /// Whether the FORMAT word has this bit.
    pub(super) fn has(&self, flag: u16) -> bool {
        self.format & flag != 0
    }

    /// The bytes in one number of the kind that `flag` is for: 4 for a float, 2 for an integer.
    pub(super) fn width(&self, flag: u16) -> usize {
        if self.has(flag) { 4 } else { 2 }
    }

    /// The number of 16-bit digital words.
    pub(super) fn words(&self) -> usize {
        self.digital_units.len() / 4
    }

    /// The size of this station's part of a data frame.
    pub(super) fn data_bytes(&self) -> usize {
        2 + 2 * (self.phasors.len() * self.width(FLOAT_PHASORS) + self.width(FLOAT_FREQUENCY) + self.words())
            + self.analogs.len() * self.width(FLOAT_ANALOGS)
    }
}

impl NameField<'_> {
    /// The name without padding. The standards ask for ASCII or UTF-8, and anything else is read as Latin-1.
    pub(super) fn text(&self) -> Cow<'_, str> {
        let bytes = self.trimmed();
        str::from_utf8(bytes).map_or_else(|_| bytes.iter().copied().map(char::from).collect(), Cow::Borrowed)
    }

    /// Cuts the name to the length that a CFG-2 can hold.
    pub(super) fn shorten(&mut self) {
        self.0 = self.start(FIXED_NAME_BYTES).to_vec().into();
    }

    /// The bytes before the first NUL, without spaces around them. Firmware in C often leaves junk after that NUL.
    fn trimmed(&self) -> &[u8] {
        self.0.split(|byte| *byte == 0).next().unwrap_or_default().trim_ascii()
    }

    /// Up to `most` bytes of the name, without cutting a character.
    fn start(&self, most: usize) -> &[u8] {
        let bytes = self.trimmed();
        &bytes[..str::from_utf8(bytes).map_or(most.min(bytes.len()), |text| text.floor_char_boundary(most))]
    }

    /// Appends its position to each repeated name, as in `VA#3`. The result still fits a CFG-2, so a reduced
    /// configuration can keep it.
    fn deduplicate<'b>(names: impl ExactSizeIterator<Item = &'b mut Self>)
    where
        Self: 'b,
    {
        if names.len() < 2 {
            return;
        }
        let (mut taken, mut number) = (HashSet::with_capacity(names.len()), 0);
        for (position, name) in (1_usize..).zip(names) {
            while !taken.insert(name.text().into_owned()) {
                number = position.max(number + 1);
                let suffix = format!("#{number}");
                name.0 = [name.start(FIXED_NAME_BYTES - suffix.len()), suffix.as_bytes()].concat().into();
            }
        }
    }
}

fn take<const N: usize>(input: &mut &[u8]) -> Option<[u8; N]> {
    input.split_off(..N)?.try_into().ok()
}
