//! Configuration frames: CFG-2 and CFG-3 (IEEE C37.118.2-2011, 6.4).

use std::borrow::Cow;
use std::collections::HashSet;

use bytes::{Buf, BufMut, Bytes};

use super::{CHECKSUM_BYTES, HEADER_BYTES, Header, Kind};
use crate::Rate;

/// The most that the fragments of one CFG-3 may add up to.
pub const MAX_CONFIG_BYTES: usize = 128 << 10;
const MAX_BODY_BYTES: usize = u16::MAX as usize - HEADER_BYTES - CHECKSUM_BYTES;
const FIXED_NAME_BYTES: usize = 16;

pub(super) const POLAR: u16 = 1;
pub(super) const FLOAT_PHASORS: u16 = 2;
pub(super) const FLOAT_ANALOGS: u16 = 4;
pub(super) const FLOAT_FREQUENCY: u16 = 8;

/// A configuration that is known to be well-formed.
#[derive(Clone)]
pub struct Config {
    /// The header, whose size means nothing, then the body. A CFG-3's fragments are joined, and have no CONT_IDX.
    encoded: Bytes,
    header: Header,
    time_base: u32,
    data_bytes: usize,
}

impl Config {
    pub fn new(header: Header, body: &[u8]) -> Option<Self> {
        let mut encoded = Vec::with_capacity(HEADER_BYTES + body.len());
        header.write(u16::MAX, &mut encoded);
        encoded.extend_from_slice(body);
        Self::decode(encoded.into())
    }

    pub(super) fn decode(encoded: Bytes) -> Option<Self> {
        let (header, _) = Header::read(&encoded)?;
        let body = &encoded[HEADER_BYTES..];
        let limit = match header.kind {
            Kind::Config2 => MAX_BODY_BYTES,
            Kind::Config3 => MAX_CONFIG_BYTES,
            _ => return None,
        };
        let layout = Layout::parse(header.kind, Some(body).filter(|body| body.len() <= limit)?)?;
        let time_base = Some(layout.time_base & 0xFF_FFFF).filter(|base| *base > 0)?;
        let data_bytes = HEADER_BYTES + layout.stations.iter().map(Station::data_bytes).sum::<usize>() + CHECKSUM_BYTES;
        Some(Self { encoded, header, time_base, data_bytes })
    }

    pub fn header(&self) -> Header {
        self.header
    }

    /// Whether a frame that begins so can be one of its data frames.
    pub fn describes(&self, header: Header, size: usize) -> bool {
        header.kind == Kind::Data && header.idcode == self.header.idcode && size == self.data_bytes
    }

    /// Whether the two differ at most in when they were sent.
    pub fn is_same_as(&self, other: &Self) -> bool {
        (self.header.kind, self.header.idcode, self.body()) == (other.header.kind, other.header.idcode, other.body())
    }

    /// Appends its frame, or the fragments of a long CFG-3.
    pub fn write(&self, out: &mut Vec<u8>) {
        if self.header.kind == Kind::Config2 {
            return out.extend(self.header.frame(self.body()).into_iter().flatten());
        }
        let fragments = self.body().chunks(MAX_BODY_BYTES - 2);
        let count = fragments.len();
        for (number, fragment) in (1..).zip(fragments) {
            let index = if count == 1 {
                0
            } else if usize::from(number) == count {
                u16::MAX
            } else {
                number
            };
            out.extend(self.header.frame(&[&index.to_be_bytes(), fragment].concat()).into_iter().flatten());
        }
    }

    /// The seconds between its data frames, rounded up.
    pub fn period_seconds(&self) -> u16 {
        self.layout().data_rate.min(-1).unsigned_abs()
    }

    pub fn body(&self) -> &[u8] {
        &self.encoded[HEADER_BYTES..]
    }

    /// A copy that does not keep alive the buffer from which this was read.
    #[must_use]
    pub fn detached(&self) -> Self {
        Self { encoded: Bytes::copy_from_slice(&self.encoded), ..*self }
    }

    pub(super) fn encoded(&self) -> &[u8] {
        &self.encoded
    }

    pub(super) fn time_base(&self) -> u32 {
        self.time_base
    }

    pub(super) fn layout(&self) -> Layout<'_> {
        Layout::parse(self.header.kind, self.body()).expect("it was parsed when it was made")
    }
}

#[derive(Clone)]
pub(super) struct Layout<'a> {
    pub(super) time_base: u32,
    pub(super) stations: Vec<Station<'a>>,
    /// Frames per second, or if negative seconds per frame.
    pub(super) data_rate: i16,
}

#[derive(Clone)]
pub(super) struct Station<'a> {
    pub(super) name: Name<'a>,
    pub(super) idcode: u16,
    pub(super) format: u16,
    pub(super) phasors: Vec<Channel<'a>>,
    pub(super) analogs: Vec<Channel<'a>>,
    /// Sixteen for each word.
    pub(super) digital_names: Vec<Name<'a>>,
    pub(super) digital_units: &'a [u8],
    /// Only in a CFG-3.
    pub(super) site: Option<Site>,
    pub(super) nominal: u16,
    pub(super) changes: u16,
}

#[derive(Clone, Copy)]
pub(super) struct Site {
    pub(super) global_id: [u8; 16],
    /// Latitude, longitude and elevation.
    pub(super) position: [u8; 12],
    /// Service class, window and group delay.
    pub(super) filter: [u8; 9],
}

#[derive(Clone)]
pub(super) struct Channel<'a> {
    pub(super) name: Name<'a>,
    /// PHUNIT or ANUNIT in a CFG-2, and PHSCALE or ANSCALE in a CFG-3.
    pub(super) unit: Cow<'a, [u8]>,
}

#[derive(Clone)]
pub(super) struct Name<'a>(Cow<'a, [u8]>);

impl<'a> Layout<'a> {
    fn parse(kind: Kind, mut body: &'a [u8]) -> Option<Self> {
        let time_base = body.try_get_u32().ok()?;
        let count = body.try_get_u16().ok()?;
        let stations = (0..count).map(|_| Station::parse(kind == Kind::Config3, &mut body)).collect::<Option<_>>()?;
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
        Name::tell_apart(self.stations.iter_mut().map(|station| &mut station.name));
        for channels in self.stations.iter_mut().flat_map(|station| [&mut station.phasors, &mut station.analogs]) {
            Name::tell_apart(channels.iter_mut().map(|channel| &mut channel.name));
        }
        self
    }

    /// DATA_RATE holds only whole numbers, so it may say a little more than `rate`.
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
            Some(Name(input.split_off(..length)?.into()))
        };
        let (name, idcode) = (read_name(input)?, input.try_get_u16().ok()?);
        let global_id = if is_cfg3 { Some(take(input)?) } else { None };
        let [format, phasors, analogs, words] = [(); 4].map(|()| input.try_get_u16().ok().map(usize::from));
        let mut names = |count: usize| (0..count).map(|_| read_name(input)).collect::<Option<Vec<_>>>();
        let (phasors, analogs, digital_names) = (names(phasors?)?, names(analogs?)?, names(16 * words?)?);
        let mut channels = |names: Vec<Name<'a>>, unit_bytes: usize| {
            let all = names.into_iter().map(|name| Some(Channel { name, unit: input.split_off(..unit_bytes)?.into() }));
            all.collect::<Option<Vec<_>>>()
        };
        let phasors = channels(phasors, if is_cfg3 { 12 } else { 4 })?;
        let analogs = channels(analogs, if is_cfg3 { 8 } else { 4 })?;
        let digital_units = input.split_off(..4 * words?)?;
        let site = match global_id {
            Some(global_id) => Some(Site { global_id, position: take(input)?, filter: take(input)? }),
            None => None,
        };
        let (format, nominal, changes) = (format? as u16, input.try_get_u16().ok()?, input.try_get_u16().ok()?);
        Some(Self { name, idcode, format, phasors, analogs, digital_names, digital_units, site, nominal, changes })
    }

    fn write(&self, out: &mut Vec<u8>) {
        let write_name = |out: &mut Vec<u8>, Name(name): &Name<'_>| match self.site {
            Some(_) => out.extend([name.len() as u8].iter().chain(name.iter())),
            None => out.extend(name.iter().chain(&[b' '; FIXED_NAME_BYTES]).take(FIXED_NAME_BYTES)),
        };
        let channels = || self.phasors.iter().chain(&self.analogs);
        write_name(out, &self.name);
        out.put_u16(self.idcode);
        out.extend(self.site.iter().flat_map(|site| site.global_id));
        out.put_u16(self.format);
        [self.phasors.len(), self.analogs.len(), self.words()].iter().for_each(|count| out.put_u16(*count as u16));
        channels().map(|channel| &channel.name).chain(&self.digital_names).for_each(|name| write_name(out, name));
        out.extend(channels().flat_map(|channel| channel.unit.iter()).chain(self.digital_units));
        out.extend(self.site.iter().flat_map(|site| site.position.into_iter().chain(site.filter)));
        out.put_u16(self.nominal);
        out.put_u16(self.changes);
    }

    pub(super) fn has(&self, flag: u16) -> bool {
        self.format & flag != 0
    }

    /// The bytes of one number of the kind whose format `flag` tells.
    pub(super) fn width(&self, flag: u16) -> usize {
        if self.has(flag) { 4 } else { 2 }
    }

    pub(super) fn words(&self) -> usize {
        self.digital_units.len() / 4
    }

    fn data_bytes(&self) -> usize {
        2 + 2 * (self.phasors.len() * self.width(FLOAT_PHASORS) + self.width(FLOAT_FREQUENCY) + self.words())
            + self.analogs.len() * self.width(FLOAT_ANALOGS)
    }
}

impl Name<'_> {
    /// Without padding. The standards ask for ASCII or UTF-8, and anything else is read as Latin-1.
    pub(super) fn text(&self) -> Cow<'_, str> {
        let bytes = self.trimmed();
        str::from_utf8(bytes).map_or_else(|_| bytes.iter().copied().map(char::from).collect(), Cow::Borrowed)
    }

    /// To what a CFG-2 can hold.
    pub(super) fn shorten(&mut self) {
        self.0 = self.start(FIXED_NAME_BYTES).to_vec().into();
    }

    /// Firmware in C often leaves junk after the NUL that ends a name.
    fn trimmed(&self) -> &[u8] {
        self.0.split(|byte| *byte == 0).next().unwrap_or_default().trim_ascii()
    }

    fn start(&self, most: usize) -> &[u8] {
        let bytes = self.trimmed();
        &bytes[..str::from_utf8(bytes).map_or(most.min(bytes.len()), |text| text.floor_char_boundary(most))]
    }

    /// A repeated name gets its position, as in `VA#3`. It still fits a CFG-2, so a reduced one can keep it.
    fn tell_apart<'b>(names: impl ExactSizeIterator<Item = &'b mut Self>)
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
