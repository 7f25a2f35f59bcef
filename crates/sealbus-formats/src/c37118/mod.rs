//! Streams of IEEE C37.118 frames, of 2005 and 2011. What a frame holds is in `sealbus_model::phasor`.

mod split;

use std::collections::HashMap;

use bytes::Bytes;
use sealbus_model::phasor::{Config, Frame, FrameKind, Header, MAX_CONFIG_BYTES, body_of};
pub use split::{Damage, DamageCause, begins_with_frame};
use split::{Segment, Splitter};

/// The most sources, each with its IDCODE, whose configurations one stream may hold.
pub const MAX_SOURCES: usize = 4096;
/// The most bytes that those configurations may add up to.
const MAX_CONFIGS_BYTES: usize = 16 << 20;

/// A command that a data concentrator can send to a device.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Command {
    Stop = 1,
    Start,
    SendText,
    SendConfig1,
    SendConfig2,
    SendConfig3,
}

impl Command {
    /// Reads the body of a command frame. `None` for an extended or user-defined command.
    fn read(body: &[u8]) -> Option<Self> {
        let code = u16::from_be_bytes(*body.first_chunk()?);
        let all = [Self::Stop, Self::Start, Self::SendText, Self::SendConfig1, Self::SendConfig2, Self::SendConfig3];
        all.into_iter().find(|command| *command as u16 == code)
    }

    /// Builds the command's frame, for the device `idcode` and with the time `soc` in seconds.
    pub fn frame(self, version: u8, idcode: u16, soc: u32) -> Vec<u8> {
        let header = Header { kind: FrameKind::Command, version, idcode, soc, time_quality: 0, fracsec: 0 };
        header.frame(&(self as u16).to_be_bytes()).expect("two bytes fit a frame")
    }
}

/// One thing that a [`Decoder`] found in its input.
pub enum Decoded {
    Data(Frame),
    /// A data frame with a good checksum that no configuration so far describes.
    Unconfigured(Bytes, Damage),
    /// A CFG-2 or a CFG-3, which is in force for its IDCODE from here on.
    Config(Config),
    Command(Header, Command),
    Damage(Damage),
}

/// An incremental decoder of a stream of frames, however its bytes are split. It skips the kinds of frame that
/// [`Decoded`] lacks.
#[derive(Default)]
pub struct Decoder {
    /// One for `push`, and one for `push_aside`.
    splitters: [Splitter; 2],
    configs: ConfigTable,
    /// The fragments of a CFG-3 so far: its first header, its last CONT_IDX and its body. `None` between
    /// configurations.
    fragments: Option<(Header, u16, Vec<u8>)>,
}

impl Decoder {
    /// Adds input. If `poll` is called until it gives `None` before each push, at most one frame is ever held.
    pub fn push(&mut self, bytes: &[u8]) {
        self.splitters[0].push(bytes);
    }

    /// Adds input from a second channel, which shares the first one's configurations.
    pub fn push_aside(&mut self, bytes: &[u8]) {
        self.splitters[1].push(bytes);
    }

    /// Says that no frame goes on past the bytes so far, as at the end of a file or a datagram.
    pub fn mark_end(&mut self) {
        self.splitters.iter_mut().for_each(Splitter::mark_end);
    }

    /// The next piece of the input. `None` if more input is needed.
    pub fn poll(&mut self) -> Option<Decoded> {
        loop {
            let configs = &self.configs.by_idcode;
            let is_expected =
                |header: Header, size| configs.get(&header.idcode).is_some_and(|config| config.describes(header, size));
            let (offset, header, frame) =
                match self.splitters.iter_mut().find_map(|splitter| splitter.poll(is_expected))? {
                    Segment::Frame(offset, header, frame) => (offset, header, frame),
                    Segment::Damage(damage) => return Some(Decoded::Damage(damage)),
                };
            let damage = |cause| Damage { offset, length: frame.len() as u64, cause };
            let config = match header.kind {
                FrameKind::Data => {
                    let unfit = || Decoded::Unconfigured(frame.clone(), damage(DamageCause::NoConfig));
                    return Some(self.decode(frame.clone()).map_or_else(unfit, Decoded::Data));
                }
                FrameKind::Command if let Some(command) = Command::read(body_of(&frame)) => {
                    return Some(Decoded::Command(header, command));
                }
                FrameKind::Command | FrameKind::Text | FrameKind::Config1 => continue,
                FrameKind::Config2 => Config::new(header, body_of(&frame)),
                FrameKind::Config3 => match self.join(header, body_of(&frame)) {
                    Some((_, index, _)) if !matches!(*index, 0 | u16::MAX) => continue,
                    _ => self.fragments.take().and_then(|(header, _, body)| Config::new(header, &body)),
                },
            };
            return Some(match config {
                Some(config) if self.configs.replace(&config).is_some() => Decoded::Config(config),
                // The source's earlier configuration is dropped, since it may fit the frames that follow and give them
                // wrong names and scales.
                config => {
                    self.configs.remove(header.idcode);
                    Decoded::Damage(damage(if config.is_some() {
                        DamageCause::TooManySources
                    } else {
                        DamageCause::BadConfig
                    }))
                }
            });
        }
    }

    /// Reads a data frame by the configuration that is in force for its source. `None` if that does not describe it.
    pub fn decode(&self, data: Bytes) -> Option<Frame> {
        Frame::new(self.configs.get(Header::read(&data)?.0.idcode)?.clone(), data)
    }

    /// Adds a fragment of a CFG-3, and returns the fragments so far. `None` if it does not follow the one before.
    fn join(&mut self, header: Header, body: &[u8]) -> Option<&(Header, u16, Vec<u8>)> {
        let earlier = self.fragments.take();
        let (index, fragment) = body.split_first_chunk()?;
        let index = u16::from_be_bytes(*index);
        let follows = |(first, last, body): &(Header, u16, Vec<u8>)| {
            first.idcode == header.idcode && (index == u16::MAX || index == last + 1) && body.len() <= MAX_CONFIG_BYTES
        };
        let (first, _, mut joined) = if index < 2 { (header, 0, Vec::new()) } else { earlier.filter(follows)? };
        joined.extend_from_slice(fragment);
        Some(self.fragments.insert((first, index, joined)))
    }
}

/// A table of the newest configuration of each source, bounded in number and in bytes.
#[derive(Default)]
pub struct ConfigTable {
    by_idcode: HashMap<u16, Config>,
    bytes: usize,
}

impl ConfigTable {
    pub fn get(&self, idcode: u16) -> Option<&Config> {
        self.by_idcode.get(&idcode)
    }

    pub fn idcodes(&self) -> impl ExactSizeIterator<Item = u16> {
        self.by_idcode.keys().copied()
    }

    /// Stores a source's configuration, and returns whether it differs from the one before. `None` if there is no room
    /// for it.
    pub fn replace(&mut self, config: &Config) -> Option<bool> {
        let idcode = config.header().idcode;
        if self.get(idcode).is_some_and(|known| known.is_same_as(config)) {
            return Some(false);
        }
        self.remove(idcode);
        (self.by_idcode.len() < MAX_SOURCES && self.bytes + config.body().len() <= MAX_CONFIGS_BYTES).then(|| {
            self.bytes += config.body().len();
            self.by_idcode.insert(idcode, config.detached());
            true
        })
    }

    /// Appends a frame, after its configuration unless that was the last one written for its source.
    pub fn write(&mut self, frame: &Frame, out: &mut Vec<u8>) {
        if self.replace(frame.config()) != Some(false) {
            frame.config().write(out);
        }
        out.extend_from_slice(frame.data());
    }

    fn remove(&mut self, idcode: u16) {
        self.bytes -= self.by_idcode.remove(&idcode).map_or(0, |config| config.body().len());
    }
}
