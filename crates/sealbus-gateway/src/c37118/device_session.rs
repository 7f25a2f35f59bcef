//! A concentrator's side of one connection to a device. The caller owns the socket and the clock.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use sealbus_formats::c37118::{Command, Damage, DamageCause, Decoded, Decoder};
use sealbus_model::Time;
use sealbus_model::phasor::{Config, Frame, Header};

/// The IDCODE that most devices have when they leave the factory.
const DEFAULT_IDCODE: u16 = 1;
/// How long a configuration is awaited, before it is asked for again and the frames that waited go on.
const CONFIG_TIMEOUT: Duration = Duration::from_secs(2);
/// How long, beyond three periods, a device may give no usable frame.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(7);
/// How long a configuration is awaited from a device that cannot be asked. Such devices send one each minute, and a
/// datagram may be lost.
const SPONTANEOUS_CONFIG_TIMEOUT: Duration = Duration::from_secs(130);
const MAX_PENDING_BYTES: usize = 16 << 20;

/// Something that a [`DeviceSession`] asks its caller to do or to report.
pub(super) enum SessionOutput {
    Send(Vec<u8>),
    Frame(Frame),
    Damage(Damage),
    /// A frame was skipped because its IDCODE is not the one that was named for this device.
    WrongIdcode {
        idcode: u16,
        length: usize,
    },
    /// Frames are being held for a configuration that cannot be asked for.
    Holding,
    /// The first configuration, or one that differs from the last.
    Configured(Config),
}

/// The state machine that asks a device for its configuration, starts its data and decodes its frames.
pub(super) struct DeviceSession {
    decoder: Decoder,
    /// The IDCODE that commands address: the named one, or else the first that the device sends.
    idcode: Option<u16>,
    /// The IDCODE that was named for the device, if any.
    required_idcode: Option<u16>,
    /// Whether the device takes no commands.
    is_spontaneous: bool,
    wants_config3: bool,
    /// Whether it has sent a frame of a version that cannot be read.
    is_too_new: bool,
    config: Option<Config>,
    /// The requests for a configuration since the last one came.
    unanswered: u32,
    asked_at: Option<Time>,
    has_started: bool,
    /// The last value of STAT's configuration-change flag, for each source.
    flags_change: HashMap<u16, bool>,
    pending: Vec<PendingFrame>,
    pending_bytes: usize,
    /// The sources that have frames in `pending`.
    waiting: HashSet<u16>,
    silent_since: Time,
    period: Duration,
    outputs: VecDeque<SessionOutput>,
}

/// A data frame that waits for a configuration, with what it becomes if that does not fit it.
struct PendingFrame {
    idcode: u16,
    data: Bytes,
    otherwise: Result<Frame, Damage>,
    /// Whether it was sent before a change, so that no later configuration is its own.
    is_before_change: bool,
}

impl DeviceSession {
    pub(super) fn new(idcode: Option<u16>, wants_config3: bool, now: Time) -> Self {
        let mut session = Self { is_spontaneous: false, wants_config3, ..Self::spontaneous(idcode, now) };
        session.request_config(now);
        session
    }

    /// A session with a device that sends its data and its configuration unasked.
    pub(super) fn spontaneous(idcode: Option<u16>, now: Time) -> Self {
        Self {
            decoder: Decoder::default(),
            idcode,
            required_idcode: idcode,
            is_spontaneous: true,
            wants_config3: false,
            is_too_new: false,
            config: None,
            unanswered: 0,
            asked_at: None,
            has_started: false,
            flags_change: HashMap::new(),
            pending: Vec::new(),
            pending_bytes: 0,
            waiting: HashSet::new(),
            silent_since: now,
            period: Duration::ZERO,
            outputs: VecDeque::new(),
        }
    }

    /// Takes bytes from the socket on which commands are sent.
    pub(super) fn handle_bytes(&mut self, bytes: &[u8], now: Time) {
        self.decoder.push(bytes);
        self.drain_decoder(now);
    }

    /// Takes a datagram from the port to which the device has been set to send.
    pub(super) fn handle_datagram(&mut self, bytes: &[u8], now: Time) {
        self.decoder.push_aside(bytes);
        self.drain_decoder(now);
    }

    /// Flushes what is buffered, once the connection has ended.
    pub(super) fn handle_end(&mut self, now: Time) {
        self.decoder.mark_end();
        self.drain_decoder(now);
        self.release_pending(None);
    }

    /// Repeats requests and detects silence. Call it about once a second. An error says why the connection should be
    /// made afresh.
    pub(super) fn handle_tick(&mut self, now: Time) -> Result<(), String> {
        let config_timeout = if self.is_spontaneous { SPONTANEOUS_CONFIG_TIMEOUT } else { CONFIG_TIMEOUT };
        // Giving up would drop the frames that wait.
        let is_holding = self.is_spontaneous && !self.pending.is_empty();
        if !is_holding && now.since(self.silent_since) > SILENCE_TIMEOUT + 3 * self.period {
            return Err(match self.config {
                _ if self.is_too_new => "it sends version 3 of the standard; set it to that of 2011 or 2005".into(),
                None if !self.is_spontaneous => format!(
                    "it does not answer; check its address and port, and if its IDCODE is not {}, name that as \
                     HOST:PORT/IDCODE",
                    self.idcode.unwrap_or(DEFAULT_IDCODE)
                ),
                _ => "it sends no data that arrives here".into(),
            });
        }
        if self.asked_at.is_some_and(|asked_at| now.distance(asked_at) >= config_timeout) {
            match self.config {
                Some(_) => self.release_pending(None),
                None if self.is_spontaneous => {
                    return Err(
                        "it sends no configuration; set it to send one each minute, or name its port for commands"
                            .into(),
                    );
                }
                None => self.request_config(now),
            }
        } else if self.config.is_some() && !self.has_started && now.since(self.silent_since) >= CONFIG_TIMEOUT {
            // A datagram may have been lost.
            self.send(Command::Start, now);
        }
        Ok(())
    }

    /// Restarts the silence timer, since time in which the caller did not read is not the device's silence.
    pub(super) fn handle_resumed(&mut self, now: Time) {
        self.silent_since = now;
    }

    pub(super) fn poll(&mut self) -> Option<SessionOutput> {
        self.outputs.pop_front()
    }

    pub(super) fn command(&self, command: Command, now: Time) -> Vec<u8> {
        // A command carries the version of the standard that introduced it, so devices of 2005 know all but this one.
        let version = if command == Command::SendConfig3 { 2 } else { 1 };
        command.frame(version, self.idcode.unwrap_or(DEFAULT_IDCODE), (now.unix_nanos() / 1_000_000_000) as u32)
    }

    fn drain_decoder(&mut self, now: Time) {
        while let Some(piece) = self.decoder.poll() {
            let source = match &piece {
                Decoded::Data(frame) => Some((frame.header(), frame.data().len())),
                Decoded::Unconfigured(data, _) => Header::read(data),
                Decoded::Config(config) => Some((config.header(), config.body().len())),
                Decoded::Damage(_) | Decoded::Command(..) => None,
            };
            if let Some((header, length)) =
                source.filter(|(header, _)| self.required_idcode.is_some_and(|own| own != header.idcode))
            {
                self.outputs.push_back(SessionOutput::WrongIdcode { idcode: header.idcode, length });
                continue;
            }
            match piece {
                Decoded::Data(frame) => self.take_frame(frame, now),
                Decoded::Unconfigured(data, damage) => {
                    let idcode = source.map_or(DEFAULT_IDCODE, |(header, _)| header.idcode);
                    self.idcode.get_or_insert(idcode);
                    self.defer(PendingFrame { idcode, data, otherwise: Err(damage), is_before_change: false }, now);
                }
                Decoded::Config(config) => self.take_config(config, now),
                Decoded::Damage(damage) => {
                    self.is_too_new |= damage.cause == DamageCause::Version3;
                    self.outputs.push_back(SessionOutput::Damage(damage));
                }
                Decoded::Command(..) => {}
            }
        }
    }

    fn take_frame(&mut self, frame: Frame, now: Time) {
        (self.silent_since, self.has_started) = (now, true);
        // In the 2005 standard the flag rises with a change, and in the 2011 one it falls. Neither a frame's version
        // nor its size need show which.
        let (is_flagged, idcode) = (frame.flags_change(), frame.header().idcode);
        let has_toggled = self.flags_change.insert(idcode, is_flagged) == Some(!is_flagged);
        // If no configuration came while the flag was up, only the version tells which one those frames had.
        if has_toggled && !is_flagged && frame.header().version > 1 {
            let own = self.pending.iter_mut().filter(|pending| pending.idcode == idcode);
            own.for_each(|pending| pending.is_before_change = pending.otherwise.is_ok());
        }
        if has_toggled || self.waiting.contains(&idcode) {
            let data = frame.data().clone();
            self.defer(PendingFrame { idcode, data, otherwise: Ok(frame), is_before_change: false }, now);
        } else {
            self.outputs.push_back(SessionOutput::Frame(frame));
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
            self.outputs.push_back(SessionOutput::Configured(config.clone()));
        }
        let idcode = config.header().idcode;
        self.config = Some(config);
        self.release_pending(Some(idcode));
    }

    fn defer(&mut self, pending: PendingFrame, now: Time) {
        if self.asked_at.is_none() {
            self.outputs.extend(self.is_spontaneous.then_some(SessionOutput::Holding));
            self.request_config(now);
        }
        self.pending_bytes += pending.data.len() + size_of::<PendingFrame>();
        self.waiting.insert(pending.idcode);
        self.pending.push(pending);
        if self.pending_bytes > MAX_PENDING_BYTES {
            self.release_pending(None);
        }
    }

    /// Passes on the waiting frames of one source, or of all.
    fn release_pending(&mut self, source: Option<u16>) {
        let is_meant = |idcode: u16| source.is_none_or(|source| source == idcode);
        for PendingFrame { data, otherwise, is_before_change, .. } in
            self.pending.extract_if(.., |pending| is_meant(pending.idcode))
        {
            self.pending_bytes -= data.len() + size_of::<PendingFrame>();
            let decoded = if is_before_change { otherwise } else { self.decoder.decode(data).map_or(otherwise, Ok) };
            self.outputs.push_back(decoded.map_or_else(SessionOutput::Damage, SessionOutput::Frame));
        }
        self.waiting.retain(|idcode| !is_meant(*idcode));
        self.asked_at.take_if(|_| self.config.is_some() && self.pending.is_empty());
    }

    /// Asks for a configuration. A device may know only one of CFG-2 and CFG-3, so requests alternate between them.
    fn request_config(&mut self, now: Time) {
        let is_config3 = self.wants_config3 == self.unanswered.is_multiple_of(2);
        self.send(if is_config3 { Command::SendConfig3 } else { Command::SendConfig2 }, now);
        (self.unanswered, self.asked_at) = (self.unanswered.wrapping_add(1), Some(now));
    }

    fn send(&mut self, command: Command, now: Time) {
        if !self.is_spontaneous {
            self.outputs.push_back(SessionOutput::Send(self.command(command, now)));
        }
    }
}

#[cfg(test)]
mod tests {
    use sealbus_sim::phasors::Pmu;

    use super::*;

    fn at(seconds: i64) -> Time {
        Time::from_unix_nanos(seconds * 1_000_000_000)
    }

    fn outputs(session: &mut DeviceSession) -> String {
        let describe = |output| match output {
            SessionOutput::Send(command) => format!("command {}", command[15]),
            SessionOutput::Frame(_) => "frame".into(),
            SessionOutput::Damage(_) => "damage".into(),
            SessionOutput::WrongIdcode { idcode, .. } => format!("claims {idcode}"),
            SessionOutput::Holding => "holding".into(),
            SessionOutput::Configured(_) => "configured".into(),
        };
        std::iter::from_fn(|| session.poll()).map(describe).collect::<Vec<_>>().join(", ")
    }

    #[test]
    fn a_silent_device_is_asked_for_both_kinds_and_then_given_up() {
        let mut session = DeviceSession::new(None, false, at(0));
        (1..=7).for_each(|second| session.handle_tick(at(second)).unwrap());
        assert_eq!(outputs(&mut session), "command 5, command 6, command 5, command 6");
        assert!(session.handle_tick(at(8)).unwrap_err().contains("HOST:PORT/IDCODE"));
    }

    #[test]
    fn frames_that_come_before_their_configuration_are_kept() {
        let (source, mut session) = (Pmu::new(60, &["A"]), DeviceSession::new(None, false, at(0)));
        session.handle_bytes(&[source.data(0), source.capture([1])].concat(), at(0));
        assert_eq!(outputs(&mut session), "command 5, command 2, configured, frame, frame");
        assert!(session.handle_tick(at(10)).is_ok() && session.handle_tick(at(11)).is_err());
    }

    #[test]
    fn frames_wait_a_minute_for_a_configuration_that_comes_unasked() {
        let (one, other, mut session) =
            (Pmu::new(60, &["A"]), Pmu::new(61, &["B"]), DeviceSession::spontaneous(None, at(0)));
        session.handle_datagram(&[one.data(0), other.data(0)].concat(), at(1));
        (2..=61).for_each(|second| session.handle_tick(at(second)).unwrap());
        session.handle_datagram(&one.capture([1]), at(61));
        assert_eq!(outputs(&mut session), "holding, configured, frame, frame");
        session.handle_datagram(&other.config(), at(62));
        assert_eq!(outputs(&mut session), "configured, frame");
        for source in [Pmu { stat: 1 << 10, ..one.clone() }, one.clone()] {
            session.handle_datagram(&source.data(2), at(63));
            assert_eq!(outputs(&mut session), "holding");
            session.handle_datagram(&one.config(), at(64));
            assert!(outputs(&mut session).ends_with("frame"));
        }

        let mut session = DeviceSession::spontaneous(None, at(0));
        session.handle_datagram(&one.data(0), at(0));
        assert!(session.handle_tick(at(130)).unwrap_err().contains("no configuration"));
    }

    #[test]
    fn frames_that_announce_a_change_keep_the_old_configuration_if_none_comes_meanwhile() {
        let old = Pmu { is_config3: true, ..Pmu::new(60, &["A"]) };
        let (flagged, new) = (Pmu { stat: 1 << 10, ..old.clone() }, Pmu { stations: vec!["B".into()], ..old.clone() });
        let mut session = DeviceSession::spontaneous(None, at(0));
        session.handle_datagram(&[old.capture([0]), flagged.data(1), new.data(2), new.config()].concat(), at(0));
        let frames: Vec<Frame> = std::iter::from_fn(|| session.poll())
            .filter_map(|output| if let SessionOutput::Frame(frame) = output { Some(frame) } else { None })
            .collect();
        let is_old: Vec<bool> = frames.iter().map(|frame| frame.config().is_same_as(frames[0].config())).collect();
        assert_eq!(is_old, [true, true, false]);
    }

    #[test]
    fn a_datagram_may_come_in_the_middle_of_a_configuration() {
        let (source, mut session) = (Pmu::new(60, &["A"]), DeviceSession::new(Some(60), false, at(0)));
        session.handle_bytes(&source.config()[..30], at(0));
        session.handle_datagram(&source.data(0), at(0));
        session.handle_bytes(&source.config()[30..], at(0));
        assert_eq!(outputs(&mut session), "command 5, command 2, configured, frame");
    }

    #[test]
    fn a_named_device_cannot_speak_for_another() {
        let (own, other, mut session) =
            (Pmu::new(60, &["A"]), Pmu::new(61, &["B"]), DeviceSession::new(Some(60), false, at(0)));
        session.handle_bytes(&[other.data(0), other.capture([1]), own.capture([1])].concat(), at(0));
        assert_eq!(outputs(&mut session), "command 5, claims 61, claims 61, claims 61, command 2, configured, frame");
    }

    #[test]
    fn a_lost_start_is_sent_again_and_a_lost_answer_loses_no_frame() {
        let (source, mut session) = (Pmu::new(60, &["A"]), DeviceSession::new(Some(60), false, at(0)));
        session.handle_bytes(&source.config(), at(0));
        session.handle_tick(at(2)).unwrap();
        assert_eq!(outputs(&mut session), "command 5, command 2, configured, command 2");
        let flagged = Pmu { stat: 1 << 10, ..source.clone() };
        session.handle_bytes(&[source.data(0), flagged.data(1), flagged.data(2)].concat(), at(3));
        assert_eq!(outputs(&mut session), "frame, command 5");
        session.handle_tick(at(5)).unwrap();
        assert_eq!(outputs(&mut session), "frame, frame");
    }
}
