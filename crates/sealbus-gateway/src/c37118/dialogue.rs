//! A concentrator's side of one connection to a device. The caller owns the socket and the clock.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use sealbus_formats::c37118::{Command, Damage, Decoder, Piece};
use sealbus_model::Time;
use sealbus_model::phasor::{Config, Frame, Header};

/// What most devices have when they leave the factory.
const USUAL_IDCODE: u16 = 1;
/// How long a configuration is awaited, before it is asked for again and the frames that waited go on.
const ANSWER_LIMIT: Duration = Duration::from_secs(2);
/// How long, beyond three periods, a device may give no usable frame.
const SILENCE_LIMIT: Duration = Duration::from_secs(7);
const MAX_HELD_BYTES: usize = 4 << 20;

pub(super) enum Output {
    Send(Vec<u8>),
    Frame(Frame),
    Damage(Damage),
    /// A device whose IDCODE was named may not speak for another.
    Misnamed {
        idcode: u16,
        length: usize,
    },
    /// The first configuration, or one that differs from the last.
    Configured(Config),
}

pub(super) struct Dialogue {
    decoder: Decoder,
    idcode: Option<u16>,
    named: Option<u16>,
    wants_config3: bool,
    config: Option<Config>,
    /// Requests since the last configuration came.
    unanswered: u32,
    asked_at: Option<Time>,
    has_started: bool,
    /// What STAT last said of a change, for each source.
    flags_change: HashMap<u16, bool>,
    held: Vec<Held>,
    held_bytes: usize,
    silent_since: Time,
    period: Duration,
    outputs: VecDeque<Output>,
}

/// A data frame that waits for a configuration, with what it will be if that does not fit it.
struct Held {
    data: Bytes,
    otherwise: Result<Frame, Damage>,
}

impl Dialogue {
    pub(super) fn new(idcode: Option<u16>, wants_config3: bool, now: Time) -> Self {
        let mut dialogue = Self {
            decoder: Decoder::default(),
            idcode,
            named: idcode,
            wants_config3,
            config: None,
            unanswered: 0,
            asked_at: None,
            has_started: false,
            flags_change: HashMap::new(),
            held: Vec::new(),
            held_bytes: 0,
            silent_since: now,
            period: Duration::ZERO,
            outputs: VecDeque::new(),
        };
        dialogue.ask(now);
        dialogue
    }

    pub(super) fn handle_bytes(&mut self, bytes: &[u8], now: Time) {
        self.decoder.push(bytes);
        self.digest(now);
    }

    /// The connection is over.
    pub(super) fn handle_end(&mut self, now: Time) {
        self.decoder.mark_end();
        self.digest(now);
        self.release();
    }

    /// Call it about once a second. An error says why the connection should be made afresh.
    pub(super) fn handle_tick(&mut self, now: Time) -> Result<(), String> {
        if now.since(self.silent_since) > SILENCE_LIMIT + 3 * self.period {
            return Err(match self.config {
                Some(_) => "it sends no data".into(),
                None => format!(
                    "it does not answer to IDCODE {}; name its own as HOST:PORT/IDCODE",
                    self.idcode.unwrap_or(USUAL_IDCODE)
                ),
            });
        }
        if self.asked_at.is_some_and(|asked_at| now.distance(asked_at) >= ANSWER_LIMIT) {
            match self.config {
                Some(_) => self.release(),
                None => self.ask(now),
            }
        } else if self.config.is_some() && !self.has_started && now.since(self.silent_since) >= ANSWER_LIMIT {
            // A datagram may have been lost.
            self.send(Command::Start, now);
        }
        Ok(())
    }

    /// Time in which the caller did not read is not the device's silence.
    pub(super) fn handle_resumed(&mut self, now: Time) {
        self.silent_since = now;
    }

    pub(super) fn poll(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    pub(super) fn command(&self, command: Command, now: Time) -> Vec<u8> {
        // A frame has the version of the standard that brought it in, so devices of 2005 know all the others.
        let version = if command == Command::SendConfig3 { 2 } else { 1 };
        command.frame(version, self.idcode.unwrap_or(USUAL_IDCODE), (now.unix_nanos() / 1_000_000_000) as u32)
    }

    fn digest(&mut self, now: Time) {
        while let Some(piece) = self.decoder.poll() {
            let source = match &piece {
                Piece::Data(frame) => Some((frame.header(), frame.data().len())),
                Piece::Unfit(data, _) => Header::read(data),
                Piece::Config(config) => Some((config.header(), config.body().len())),
                Piece::Damage(_) | Piece::Command(..) => None,
            };
            if let Some((header, length)) =
                source.filter(|(header, _)| self.named.is_some_and(|own| own != header.idcode))
            {
                self.outputs.push_back(Output::Misnamed { idcode: header.idcode, length });
                continue;
            }
            match piece {
                Piece::Data(frame) => self.take_frame(frame, now),
                Piece::Unfit(data, damage) => {
                    self.idcode = self.idcode.or(Header::read(&data).map(|(header, _)| header.idcode));
                    self.hold(Held { data, otherwise: Err(damage) }, now);
                }
                Piece::Config(config) => self.take_config(config, now),
                Piece::Damage(damage) => self.outputs.push_back(Output::Damage(damage)),
                Piece::Command(..) => {}
            }
        }
    }

    fn take_frame(&mut self, frame: Frame, now: Time) {
        (self.silent_since, self.has_started) = (now, true);
        // In 2005 the flag rises with a change, and in 2011 it falls with one. The size of a frame may not show either.
        let is_flagged = frame.flags_change();
        let has_turned = self.flags_change.insert(frame.header().idcode, is_flagged) == Some(!is_flagged);
        if has_turned || !self.held.is_empty() {
            self.hold(Held { data: frame.data().clone(), otherwise: Ok(frame) }, now);
        } else {
            self.outputs.push_back(Output::Frame(frame));
        }
    }

    fn take_config(&mut self, config: Config, now: Time) {
        self.idcode.get_or_insert(config.header().idcode);
        (self.unanswered, self.period) = (0, Duration::from_secs(config.period_seconds().into()));
        if self.config.is_none() {
            self.silent_since = now;
            self.send(Command::Start, now);
        }
        if self.config.as_ref().is_none_or(|known| !known.is_same_as(&config)) {
            self.outputs.push_back(Output::Configured(config.clone()));
        }
        self.config = Some(config);
        self.release();
    }

    fn hold(&mut self, held: Held, now: Time) {
        if self.asked_at.is_none() {
            self.ask(now);
        }
        self.held_bytes += held.data.len() + size_of::<Held>();
        self.held.push(held);
        if self.held_bytes > MAX_HELD_BYTES {
            self.release();
        }
    }

    fn release(&mut self) {
        (self.asked_at, self.held_bytes) = (self.asked_at.filter(|_| self.config.is_none()), 0);
        for Held { data, otherwise } in self.held.drain(..) {
            let decoded = self.decoder.decode(data).map_or(otherwise, Ok);
            self.outputs.push_back(decoded.map_or_else(Output::Damage, Output::Frame));
        }
    }

    /// A device may know only one of the two kinds, so every other try asks for the other.
    fn ask(&mut self, now: Time) {
        let is_config3 = self.wants_config3 == self.unanswered.is_multiple_of(2);
        self.send(if is_config3 { Command::SendConfig3 } else { Command::SendConfig2 }, now);
        (self.unanswered, self.asked_at) = (self.unanswered.wrapping_add(1), Some(now));
    }

    fn send(&mut self, command: Command, now: Time) {
        self.outputs.push_back(Output::Send(self.command(command, now)));
    }
}

#[cfg(test)]
mod tests {
    use sealbus_sim::phasors::Source;

    use super::*;

    fn at(seconds: i64) -> Time {
        Time::from_unix_nanos(seconds * 1_000_000_000)
    }

    fn outputs(dialogue: &mut Dialogue) -> String {
        let word = |output| match output {
            Output::Send(command) => format!("command {}", command[15]),
            Output::Frame(_) => "frame".into(),
            Output::Damage(_) => "damage".into(),
            Output::Misnamed { idcode, .. } => format!("claims {idcode}"),
            Output::Configured(_) => "configured".into(),
        };
        std::iter::from_fn(|| dialogue.poll()).map(word).collect::<Vec<_>>().join(", ")
    }

    #[test]
    fn a_silent_device_is_asked_for_both_kinds_and_then_given_up() {
        let mut dialogue = Dialogue::new(None, false, at(0));
        (1..=7).for_each(|second| dialogue.handle_tick(at(second)).unwrap());
        assert_eq!(outputs(&mut dialogue), "command 5, command 6, command 5, command 6");
        assert!(dialogue.handle_tick(at(8)).unwrap_err().contains("HOST:PORT/IDCODE"));
    }

    #[test]
    fn frames_that_come_before_their_configuration_are_kept() {
        let (source, mut dialogue) = (Source::new(60, &["A"]), Dialogue::new(None, false, at(0)));
        dialogue.handle_bytes(&[source.data(0), source.capture([1])].concat(), at(0));
        assert_eq!(outputs(&mut dialogue), "command 5, command 2, configured, frame, frame");
        assert!(dialogue.handle_tick(at(10)).is_ok() && dialogue.handle_tick(at(11)).is_err());
    }

    #[test]
    fn a_named_device_cannot_speak_for_another() {
        let (own, other, mut dialogue) =
            (Source::new(60, &["A"]), Source::new(61, &["B"]), Dialogue::new(Some(60), false, at(0)));
        dialogue.handle_bytes(&[other.data(0), other.capture([1]), own.capture([1])].concat(), at(0));
        assert_eq!(outputs(&mut dialogue), "command 5, claims 61, claims 61, claims 61, command 2, configured, frame");
    }

    #[test]
    fn a_lost_start_is_sent_again_and_a_lost_answer_loses_no_frame() {
        let (source, mut dialogue) = (Source::new(60, &["A"]), Dialogue::new(Some(60), false, at(0)));
        dialogue.handle_bytes(&source.config(), at(0));
        dialogue.handle_tick(at(2)).unwrap();
        assert_eq!(outputs(&mut dialogue), "command 5, command 2, configured, command 2");
        let flagged = Source { stat: 1 << 10, ..source.clone() };
        dialogue.handle_bytes(&[source.data(0), flagged.data(1), flagged.data(2)].concat(), at(3));
        assert_eq!(outputs(&mut dialogue), "frame, command 5");
        dialogue.handle_tick(at(5)).unwrap();
        assert_eq!(outputs(&mut dialogue), "frame, frame");
    }
}
