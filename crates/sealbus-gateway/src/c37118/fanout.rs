//! A device's side of the connections of concentrators: who gets which frames. The caller owns the sockets.
//!
//! A concentrator's commands never reach a real device. Each changes only what its own connection is sent.

use std::collections::HashMap;
use std::sync::Arc;

use sealbus_formats::c37118::{Command, ConfigTable};
use sealbus_model::Time;
use sealbus_model::phasor::{Config, Frame, FrameKind, Header};
use tokio::sync::Notify;

use crate::timeouts::STALL_TIMEOUT;

/// How far a concentrator may fall behind. Past this it is closed, which tells it of the loss.
const MAX_OUTBOX_BYTES: usize = 8 << 20;
const CONGESTED_BYTES: usize = MAX_OUTBOX_BYTES / 2;
/// IDCODEs that a concentrator has before anyone sets one.
const UNSET_IDCODES: [u16; 3] = [0, 1, u16::MAX];
const HEADER_TEXT: &[u8] = b"Sealbus gateway";

/// The id of one concentrator's connection.
pub(super) type ClientId = u64;

/// The state machine that answers concentrators' commands, and queues each one the frames of its source.
#[derive(Default)]
pub(super) struct Fanout {
    /// The source that every client gets, or `None` to let each choose by IDCODE.
    only_source: Option<u16>,
    configs: ConfigTable,
    /// A frame of each source in `configs`, from which a configuration of either kind can be made.
    samples: HashMap<u16, Frame>,
    clients: HashMap<ClientId, Concentrator>,
    next_id: ClientId,
}

/// The state of one connected concentrator.
struct Concentrator {
    wake: Arc<Notify>,
    outbox: Vec<u8>,
    /// Frames that came after a configuration that it had to wait for. They are sent once it says to start.
    early: Option<Vec<u8>>,
    /// The IDCODE in its last command.
    idcode: Option<u16>,
    /// The source that this IDCODE selects, or `None` if no frame has come from one.
    source: Option<u16>,
    is_started: bool,
    wants_config2: bool,
    /// Requests that came before the source's first frame.
    waiting: Vec<Command>,
    last_config: Option<Config>,
    served_at: Time,
    /// The reason why it must be closed, if there is one.
    fault: Option<&'static str>,
}

impl Fanout {
    pub(super) fn new(only_source: Option<u16>) -> Self {
        Self { only_source, ..Self::default() }
    }

    pub(super) fn add(&mut self, wake: Arc<Notify>, now: Time) -> ClientId {
        let client = Concentrator {
            wake,
            outbox: Vec::new(),
            early: None,
            idcode: None,
            source: None,
            is_started: false,
            wants_config2: false,
            waiting: Vec::new(),
            last_config: None,
            served_at: now,
            fault: None,
        };
        self.next_id += 1;
        self.clients.insert(self.next_id, client);
        self.next_id
    }

    pub(super) fn remove(&mut self, id: ClientId) {
        self.clients.remove(&id);
    }

    pub(super) fn client_count(&self) -> usize {
        self.clients.len()
    }

    pub(super) fn sources(&self) -> Vec<u16> {
        let mut all: Vec<u16> = self.configs.idcodes().collect();
        all.sort_unstable();
        all
    }

    /// Acts on a command. Returns whether any frame has come from the source that it addresses.
    pub(super) fn handle_command(&mut self, id: ClientId, idcode: u16, command: Command) -> bool {
        let source = source_for(idcode, self.only_source, &self.samples);
        let Some(client) = self.clients.get_mut(&id) else { return true };
        (client.idcode, client.source) = (Some(idcode), source);
        match (command, source.and_then(|source| self.samples.get(&source))) {
            (Command::Start, _) => {
                client.is_started = true;
                client.outbox.extend(client.early.take().unwrap_or_default());
            }
            (Command::Stop, _) => client.is_started = false,
            (request, Some(sample)) => client.answer(request, sample),
            (request, None) if !client.waiting.contains(&request) => client.waiting.push(request),
            _ => {}
        }
        client.wake_up();
        source.is_some()
    }

    /// Queues a frame for the clients of its source. Returns false if there is no room for another source.
    pub(super) fn handle_frame(&mut self, frame: &Frame) -> bool {
        let source = frame.header().idcode;
        if self.only_source.is_some_and(|only| only != source) {
            return true;
        }
        match self.configs.replace(frame.config()) {
            Some(false) => {}
            Some(true) => self.take_sample(frame),
            None => {
                self.samples.remove(&source);
                return false;
            }
        }
        for client in self.clients.values_mut().filter(|client| client.source == Some(source)) {
            for request in std::mem::take(&mut client.waiting) {
                client.answer(request, frame);
                client.early = (!client.is_started).then(Vec::new);
            }
            client.forward(frame);
            client.wake_up();
        }
        true
    }

    /// What to send next, which may be nothing, or why to close.
    pub(super) fn poll_send(&mut self, id: ClientId, now: Time) -> Result<Vec<u8>, &'static str> {
        let client = self.clients.get_mut(&id).ok_or("it is gone")?;
        client.served_at = now;
        client.fault.map_or_else(|| Ok(std::mem::take(&mut client.outbox)), Err)
    }

    /// Whether every client that takes frames is behind and has not stalled, so that the gateway should pause its
    /// reading.
    pub(super) fn is_congested(&self, now: Time) -> bool {
        let mut readers = self.clients.values().filter(|client| client.is_started || client.early.is_some()).peekable();
        readers.peek().is_some()
            && readers
                .all(|client| client.backlog() > CONGESTED_BYTES && now.distance(client.served_at) < STALL_TIMEOUT)
    }

    fn take_sample(&mut self, frame: &Frame) {
        // The sample is a copy, so that it does not keep a whole batch alive.
        let Some(sample) = Frame::decode(frame.encoded().concat().into()) else { return };
        if self.samples.insert(frame.header().idcode, sample).is_some() {
            return;
        }
        for client in self.clients.values_mut() {
            let source = client.idcode.and_then(|idcode| source_for(idcode, self.only_source, &self.samples));
            if client.source.is_some_and(|earlier| Some(earlier) != source) {
                client.fault = Some("the stream has several sources, so it must name one by its IDCODE");
                client.wake_up();
            }
            client.source = source;
        }
    }
}

/// The known source that an IDCODE selects. An unset IDCODE selects the only source, if there is just one.
fn source_for(idcode: u16, only_source: Option<u16>, known: &HashMap<u16, Frame>) -> Option<u16> {
    let sole = known.keys().next().filter(|_| known.len() == 1 && UNSET_IDCODES.contains(&idcode));
    Some(only_source.unwrap_or(idcode)).filter(|source| known.contains_key(source)).or(sole.copied())
}

impl Concentrator {
    fn answer(&mut self, request: Command, sample: &Frame) {
        if request == Command::SendText {
            let header = Header { kind: FrameKind::Text, version: 1, ..sample.header() };
            return self.outbox.extend(header.frame(HEADER_TEXT).unwrap_or_default());
        }
        self.wants_config2 = request != Command::SendConfig3;
        let Some(config) = self.adapt(sample).map(|frame| frame.config().clone()) else { return };
        if request == Command::SendConfig1 {
            // All that this source can do is what it is doing.
            let header = Header { kind: FrameKind::Config1, ..config.header() };
            return self.outbox.extend(header.frame(config.body()).unwrap_or_default());
        }
        config.write(&mut self.outbox);
        (self.last_config, self.early) = (Some(config.detached()), None);
    }

    fn forward(&mut self, frame: &Frame) {
        self.early.take_if(|early| early.len() > MAX_OUTBOX_BYTES);
        if self.fault.is_some() || (!self.is_started && self.early.is_none()) {
            return;
        }
        let Some(frame) = self.adapt(frame) else { return };
        let out = self.early.as_mut().unwrap_or(&mut self.outbox);
        if self.last_config.as_ref().is_none_or(|last| !last.is_same_as(frame.config())) {
            frame.config().write(out);
            self.last_config = Some(frame.config().detached());
        }
        out.extend_from_slice(frame.data());
    }

    /// The frame in the kind of configuration that this client asked for, or `None`, with a fault, if it does not fit.
    fn adapt(&mut self, frame: &Frame) -> Option<Frame> {
        if !self.wants_config2 || frame.config().header().kind == FrameKind::Config2 {
            return Some(frame.clone());
        }
        let adapted = frame.with_config2();
        self.fault = self.fault.or(adapted.is_none().then_some("the source does not fit a CFG-2; ask for a CFG-3"));
        adapted
    }

    fn backlog(&self) -> usize {
        self.outbox.len() + self.early.as_ref().map_or(0, Vec::len)
    }

    fn wake_up(&mut self) {
        if self.outbox.len() > MAX_OUTBOX_BYTES {
            (self.outbox, self.fault) = (Vec::new(), Some("it fell 8 MiB behind"));
        }
        if !self.outbox.is_empty() || self.fault.is_some() {
            self.wake.notify_one();
        }
    }
}

#[cfg(test)]
mod tests {
    use sealbus_formats::c37118::{Decoded, Decoder};
    use sealbus_sim::phasors::{Pmu, frames};

    use super::*;

    const NOW: Time = Time::from_unix_nanos(0);

    fn frame(source: &Pmu) -> Frame {
        let mut decoder = Decoder::default();
        decoder.push(&source.capture([0]));
        std::iter::from_fn(|| decoder.poll())
            .find_map(|piece| if let Decoded::Data(one) = piece { Some(one) } else { None })
            .unwrap()
    }

    fn started(fanout: &mut Fanout, idcode: u16, request: Command) -> ClientId {
        let id = fanout.add(Arc::default(), NOW);
        [request, Command::Start].into_iter().for_each(|command| _ = fanout.handle_command(id, idcode, command));
        id
    }

    #[test]
    fn each_client_gets_its_source_in_the_kind_that_it_asked_for() {
        let (mut fanout, modern) = (Fanout::new(None), Pmu { is_config3: true, format: 0, ..Pmu::new(7, &["A"]) });
        let [new, old, unset] = [(7, Command::SendConfig3), (7, Command::SendConfig2), (1, Command::SendConfig3)]
            .map(|(idcode, request)| started(&mut fanout, idcode, request));
        fanout.handle_frame(&frame(&modern));
        assert_eq!(fanout.poll_send(unset, NOW), Ok(modern.capture([0])));
        fanout.handle_frame(&frame(&Pmu::new(8, &["B"])));
        assert_eq!(fanout.poll_send(new, NOW), Ok(modern.capture([0])));
        assert!(frames(&fanout.poll_send(old, NOW).unwrap()).map(|frame| frame[1] >> 4).eq([3, 0]));
        assert!(fanout.poll_send(unset, NOW).unwrap_err().contains("several sources"));
    }

    #[test]
    fn a_client_that_falls_behind_is_closed_and_holds_up_no_other() {
        let (mut fanout, wide) = (Fanout::new(None), frame(&Pmu::new(7, &["A"; 100])));
        let [stuck, quick] = [(); 2].map(|()| started(&mut fanout, 7, Command::SendConfig2));
        for _ in 0..=MAX_OUTBOX_BYTES / wide.data().len() {
            fanout.handle_frame(&wide);
            assert!(fanout.poll_send(quick, NOW).unwrap().ends_with(wide.data()) && !fanout.is_congested(NOW));
        }
        assert_eq!(fanout.poll_send(stuck, NOW), Err("it fell 8 MiB behind"));
    }
}
