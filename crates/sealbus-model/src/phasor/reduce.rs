//! Frames made from frames: with fewer channels, a lower rate, or a CFG-2 in place of a CFG-3.

use bytes::BufMut;

use super::config::Config;
use super::frame::Frame;
use super::header::{FrameKind, Header, body_of};
use super::layout::{Cfg3Fields, Channel, FLOAT_ANALOGS, FLOAT_FREQUENCY, FLOAT_PHASORS, Layout, POLAR, Station};
use super::measure::{StationBlock, blocks};
use crate::fields::below;
use crate::{Fields, Path, Rate};

const STATIONS: &str = "stations";
const HEADER_FIELDS: [&str; 5] = ["soc", "fracsec", "time_base", "time_quality", "idcode"];
const EVERYTHING: &[&[String]] = &[&[]];

impl Frame {
    /// A frame with only the values under `paths`. `None` if that leaves no station.
    pub(crate) fn reduced(&self, paths: &[&[String]]) -> Option<Self> {
        let (layout, paths, mut body) =
            (self.config().layout().with_distinct_names(), under(paths, STATIONS), Vec::new());
        let blocks = blocks(&layout, self.data()).map(|block| (under(&paths, &block.station.name.text()), block));
        let stations = blocks.filter_map(|(paths, block)| reduce_station(&block, &paths, false, &mut body)).collect();
        self.rebuilt(self.config().header(), &Layout { stations, ..layout }, &body)
    }

    /// The same data frame, in a configuration that declares at most about `rate`.
    #[must_use]
    pub fn slowed_to(&self, rate: Rate) -> Self {
        let mut layout = self.config().layout();
        layout.slow_to(rate);
        self.rebuilt(self.config().header(), &layout, body_of(self.data())).unwrap_or_else(|| self.clone())
    }

    /// The same values under a CFG-2, for a reader that knows no CFG-3. Integers become floats, since a CFG-2 cannot
    /// hold their scales and offsets. `None` if the result would not fit a frame.
    pub fn with_config2(&self) -> Option<Self> {
        let (layout, mut body) = (self.config().layout(), Vec::new());
        let kept = blocks(&layout, self.data()).filter_map(|block| reduce_station(&block, EVERYTHING, true, &mut body));
        let layout = Layout { stations: kept.map(to_cfg2).collect(), ..layout }.with_distinct_names();
        self.rebuilt(Header { kind: FrameKind::Config2, ..self.config().header() }, &layout, &body)
    }

    fn rebuilt(&self, config_header: Header, layout: &Layout<'_>, body: &[u8]) -> Option<Self> {
        Self::new(Config::new(config_header, &layout.encode())?, self.header().frame(body)?.into())
    }
}

/// The list, plus what a reduced frame always shows beside the listed channels: its header, and each listed station's
/// STAT.
pub(crate) fn with_implied_fields(list: &Fields) -> Fields {
    let mut widened = list.clone();
    for names in list.paths().map(Path::names).filter(|names| names[0] == STATIONS) {
        widened.paths.extend(HEADER_FIELDS.map(|name| Path(vec![name.into()])));
        widened.paths.extend(names.get(..2).map(|station| Path([station, &["stat".into()]].concat())));
    }
    widened
}

/// Whether the list names a field of the header, which a frame has even when no station is left.
pub(crate) fn lists_header_field(list: &Fields) -> bool {
    list.paths().any(|path| HEADER_FIELDS.contains(&path.names()[0].as_str()))
}

/// Appends what `paths` allow of one station's data, and returns the configuration that describes it. `None` if they
/// allow nothing.
fn reduce_station<'a>(
    block: &StationBlock<'a>,
    paths: &[&[String]],
    as_floats: bool,
    out: &mut Vec<u8>,
) -> Option<Station<'a>> {
    let (phasor_paths, analog_paths) = (under(paths, "phasors"), under(paths, "analogs"));
    let parts = |channel: &Channel<'_>| {
        let paths = under(&phasor_paths, &channel.name.text());
        ["magnitude", "angle"].map(|part| allows(&paths, part))
    };
    let phasors = block.phasors().map(|(channel, bytes)| (channel, bytes, parts(channel)));
    let phasors: Vec<_> = phasors.filter(|(_, _, parts)| parts.contains(&true)).collect();
    let analogs: Vec<_> = block.analogs().filter(|(channel, _)| allows(&analog_paths, &channel.name.text())).collect();
    let frequency = ["freq", "rocof"].map(|name| allows(paths, name));
    let has_digitals = allows(paths, "digitals") && !block.digitals.is_empty();
    if phasors.is_empty() && analogs.is_empty() && frequency == [false; 2] && !has_digitals && !allows(paths, "stat") {
        return None;
    }
    let mut station = Station {
        phasors: phasors.iter().map(|(channel, ..)| (*channel).clone()).collect(),
        analogs: analogs.iter().map(|(channel, _)| (*channel).clone()).collect(),
        ..block.station.clone()
    };

    // A phasor or frequency with a hidden part is written as floats, since only NaN marks a value absent in a way that
    // every reader knows.
    out.put_u16(block.stat);
    if phasors.iter().any(|(_, _, parts)| parts.contains(&false)) || (as_floats && !station.has(FLOAT_PHASORS)) {
        phasors.iter().for_each(|(channel, bytes, parts)| put_floats(out, block.phasor(channel, bytes), *parts));
        station.format |= FLOAT_PHASORS | POLAR;
        if station.cfg3.is_some() && !block.station.has(FLOAT_PHASORS) {
            station.phasors.iter_mut().for_each(mark_scaled);
        }
    } else {
        out.extend(phasors.iter().flat_map(|(_, bytes, _)| *bytes));
    }
    if frequency == [true; 2] {
        out.extend_from_slice(block.frequency);
    } else {
        put_floats(out, block.frequency(), frequency);
        station.format |= FLOAT_FREQUENCY;
    }
    if as_floats && !station.has(FLOAT_ANALOGS) {
        analogs.iter().for_each(|(channel, bytes)| out.put_f32(block.analog(channel, bytes)));
        station.format |= FLOAT_ANALOGS;
    } else {
        out.extend(analogs.iter().flat_map(|(_, bytes)| *bytes));
    }
    if has_digitals {
        out.extend_from_slice(block.digitals);
    } else {
        (station.digital_names, station.digital_units) = (Vec::new(), &[]);
    }
    if !is_whole(paths) {
        station.cfg3 = station.cfg3.map(without_location);
    }
    Some(station)
}

/// Appends two floats, with NaN in place of one that is not allowed.
fn put_floats(out: &mut Vec<u8>, values: [f32; 2], are_allowed: [bool; 2]) {
    values
        .into_iter()
        .zip(are_allowed)
        .for_each(|(value, is_allowed)| out.put_f32(if is_allowed { value } else { f32::NAN }));
}

/// Gives a CFG-3's channel a scale of one and no offset, for values that are already scaled.
fn mark_scaled(channel: &mut Channel<'_>) {
    channel.unit = [&channel.unit[..4], &1_f32.to_be_bytes(), &[0; 4]].concat().into();
}

/// Blanks a station's global id and position. The standard uses infinity for a position that is not given.
fn without_location(cfg3: Cfg3Fields) -> Cfg3Fields {
    Cfg3Fields {
        global_id: [0; 16],
        position: std::array::from_fn(|index| f32::INFINITY.to_be_bytes()[index % 4]),
        ..cfg3
    }
}

/// Converts a station to the form of a CFG-2. Its values must all be floats, to which no factor applies.
fn to_cfg2(mut station: Station<'_>) -> Station<'_> {
    if station.cfg3.take().is_some() {
        for channel in &mut station.phasors {
            let is_current = channel.unit[2] >> 3 & 1;
            channel.unit = vec![is_current, 0, 0, 1].into();
        }
        station.analogs.iter_mut().for_each(|channel| channel.unit = vec![0, 0, 0, 1].into());
        let channels = station.phasors.iter_mut().chain(&mut station.analogs).map(|channel| &mut channel.name);
        channels.chain([&mut station.name]).for_each(|name| name.shorten());
    }
    station
}

fn is_whole(paths: &[&[String]]) -> bool {
    paths.iter().any(|path| path.is_empty())
}

/// The rest of each path that starts with `name`. Everything, if `paths` already allow everything.
fn under<'a>(paths: &[&'a [String]], name: &str) -> Vec<&'a [String]> {
    if is_whole(paths) { EVERYTHING.to_vec() } else { below(paths, name) }
}

fn allows(paths: &[&[String]], name: &str) -> bool {
    paths.iter().any(|path| path.is_empty() || *path == [name])
}
