//! Publishing what devices send.

use std::collections::HashMap;
use std::io;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sealbus::{Error, Event, Publisher};
use sealbus_formats::c37118::Command;
use sealbus_model::phasor::{Config, Frame};
use sealbus_net::sys::raise_open_file_limit;
use sealbus_net::{Backoff, system_time};
use tokio::sync::{Semaphore, mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::MissedTickBehavior;

use super::device::{Device, Socket};
use super::dialogue::{Dialogue, Output};
use crate::throttle::Throttle;
use crate::{DRAIN_LIMIT, GatewayError, concerns_one_event, patiently};

/// Frames that wait for the publisher, as in an outage. When it is full, devices are not read.
const QUEUE_BYTES: usize = 256 << 20;
/// What a waiting frame costs beyond its data.
const FRAME_OVERHEAD_BYTES: usize = 256;
/// What each device adds to the pause after publishing, in which frames gather to share a signature and an fsync.
const GATHERING_PER_DEVICE: Duration = Duration::from_micros(6);
/// Timers cannot keep a shorter pause, and a longer would be felt.
const GATHERING: RangeInclusive<Duration> = Duration::from_micros(400)..=Duration::from_millis(3);
const MAX_DATAGRAM_BYTES: usize = 64 << 10;

pub struct Collector {
    pub publisher: Publisher,
    pub devices: Vec<Device>,
    pub wants_config3: bool,
    pub topic: Option<String>,
}

#[derive(Debug, Default, Clone)]
pub struct Collected {
    pub published: u64,
    pub damaged_parts: u64,
    pub damaged_bytes: u64,
    pub refused: u64,
    pub first_refusal: Option<Error>,
}

struct Shared {
    wants_config3: bool,
    room: Semaphore,
    tally: Mutex<Collected>,
    /// Who last sent a configuration with each IDCODE.
    senders: Mutex<HashMap<u16, Device>>,
    warnings: Throttle,
}

impl Collector {
    /// Until `stop`, or until the member may no longer publish.
    pub async fn run(self, stop: impl Future<Output = ()>) -> (Collected, Result<(), GatewayError>) {
        raise_open_file_limit();
        let Self { publisher, devices, wants_config3, topic } = self;
        let (tally, senders, warnings) = Default::default();
        let shared = Arc::new(Shared { wants_config3, room: Semaphore::new(QUEUE_BYTES), tally, senders, warnings });
        let ((queue, frames), stopping, mut readers) =
            (mpsc::unbounded_channel(), watch::Sender::new(false), JoinSet::new());
        let pause = Some((GATHERING_PER_DEVICE * devices.len() as u32).min(*GATHERING.end()))
            .filter(|pause| GATHERING.contains(pause));
        for device in devices {
            let reader =
                Reader { device, shared: shared.clone(), queue: queue.clone(), stopping: stopping.subscribe() };
            readers.spawn(reader.run());
        }
        drop(queue);

        // In a task of its own, a frame gets from its reader to the publisher without waking another thread.
        let mut publishing = JoinSet::new();
        publishing.spawn(publish(publisher, topic, pause, frames, shared.clone()));
        let deadline = async {
            stop.await;
            stopping.send_replace(true);
            tokio::time::sleep(DRAIN_LIMIT).await;
        };
        let outcome = tokio::select! {
            Some(outcome) = publishing.join_next() => outcome.expect("publishing does not panic").map_err(GatewayError::from),
            () = deadline => Err(GatewayError::NotDrained),
        };
        (shared.tally.lock().clone(), outcome)
    }
}

async fn publish(
    publisher: Publisher,
    topic: Option<String>,
    pause: Option<Duration>,
    mut queue: mpsc::UnboundedReceiver<(Frame, usize)>,
    shared: Arc<Shared>,
) -> Result<(), Error> {
    let forward = async {
        while let Some((frame, weight)) = queue.recv().await {
            shared.room.add_permits(weight);
            let event = topic.iter().try_fold(frame.into_event(), |event, topic| Event::with_topic(event, topic));
            let event = event.map_err(|error| Error::Invalid(error.to_string()))?;
            match patiently(|| publisher.publish(event.clone())).await {
                Ok(()) => {}
                Err(error) if concerns_one_event(&error) => {
                    shared.warnings.warn(system_time(), format_args!("a frame was not published: {error}"));
                    let mut tally = shared.tally.lock();
                    tally.refused += 1;
                    tally.first_refusal.get_or_insert(error);
                }
                Err(error) => return Err(error),
            }
            if let Some(pause) = pause.filter(|_| queue.is_empty()) {
                tokio::time::sleep(pause).await;
            }
        }
        Ok(())
    };
    let outcome = tokio::select! {
        outcome = forward => outcome,
        expiry = publisher.lapsed() => Err(expiry),
    };
    shared.tally.lock().published = publisher.acknowledged();
    outcome?;
    let summary = publisher.finish().await?;
    shared.tally.lock().published = summary.events;
    Ok(())
}

/// What a reader knows of its connection's frames so far.
#[derive(Default)]
struct Flow {
    has_data: bool,
    /// The last configuration of each source. Holding it keeps its address from being used for another.
    configs: HashMap<u16, Config>,
}

impl Flow {
    /// A frame keeps its configuration alive, so the first with each one pays for that.
    fn weigh(&mut self, frame: &Frame) -> usize {
        let (config, idcode) = (frame.config(), frame.header().idcode);
        let is_paid = self.configs.get(&idcode).is_some_and(|last| std::ptr::eq(last.body(), config.body()));
        if !is_paid {
            self.configs.insert(idcode, config.clone());
        }
        frame.data().len() + FRAME_OVERHEAD_BYTES + if is_paid { 0 } else { config.body().len() }
    }
}

struct Reader {
    device: Device,
    shared: Arc<Shared>,
    queue: mpsc::UnboundedSender<(Frame, usize)>,
    stopping: watch::Receiver<bool>,
}

impl Reader {
    async fn run(self) {
        let (mut backoff, mut last_trouble, mut stopping) = (Backoff::default(), None, self.stopping.clone());
        let mut pause = Duration::ZERO;
        loop {
            let opening = async {
                tokio::time::sleep(pause).await;
                Socket::open(&self.device).await
            };
            let opened = tokio::select! {
                opened = opening => opened,
                _ = stopping.wait_for(|is_stopping| *is_stopping) => return,
            };
            let mut flow = Flow::default();
            let trouble = match opened {
                Ok(socket) => match self.converse(socket, &mut flow).await {
                    Ok(()) => return,
                    Err(trouble) => trouble.to_string(),
                },
                Err(trouble) => trouble.to_string(),
            };
            if flow.has_data {
                backoff.reset();
            }
            if flow.has_data || last_trouble.as_ref() != Some(&trouble) {
                tracing::warn!("{}: {trouble}; trying again, and missing what it measures until then", self.device);
            }
            (last_trouble, pause) = (Some(trouble), backoff.next_pause());
        }
    }

    /// Returns `Ok` when the gateway is stopping.
    async fn converse(&self, mut socket: Socket, flow: &mut Flow) -> io::Result<()> {
        let mut dialogue = Dialogue::new(self.device.idcode, self.shared.wants_config3, system_time());
        let mut buffer = Vec::with_capacity(if self.device.is_udp { MAX_DATAGRAM_BYTES } else { 8 << 10 });
        let (mut ticks, mut stopping) = (tokio::time::interval(Duration::from_secs(1)), self.stopping.clone());
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut stopped = std::pin::pin!(async { _ = stopping.wait_for(|is_stopping| *is_stopping).await });
        let outcome = loop {
            self.obey(&mut dialogue, &mut socket, flow).await;
            tokio::select! {
                received = socket.receive(&mut buffer) => match received {
                    Ok(()) => dialogue.handle_bytes(&buffer, system_time()),
                    Err(error) => break Err(error),
                },
                due_at = ticks.tick() => {
                    if due_at.elapsed() > Duration::from_secs(1) {
                        dialogue.handle_resumed(system_time());
                    }
                    if let Err(trouble) = dialogue.handle_tick(system_time()) {
                        break Err(io::Error::other(trouble));
                    }
                }
                () = &mut stopped => break Ok(()),
            }
        };
        // Over UDP, nothing else would tell the device that no one listens.
        let _ = socket.send(&dialogue.command(Command::Stop, system_time())).await;
        dialogue.handle_end(system_time());
        self.obey(&mut dialogue, &mut socket, flow).await;
        outcome
    }

    async fn obey(&self, dialogue: &mut Dialogue, socket: &mut Socket, flow: &mut Flow) {
        let Self { device, shared, .. } = self;
        while let Some(output) = dialogue.poll() {
            match output {
                // Frames may still be waiting in a connection that takes no more, and reading will find its end.
                Output::Send(command) => _ = socket.send(&command).await,
                Output::Frame(frame) => {
                    flow.has_data = true;
                    let weight = flow.weigh(&frame);
                    if shared.room.available_permits() < weight {
                        let warning = "the queue is full, so devices are not being read and may drop frames";
                        shared.warnings.warn(system_time(), warning);
                    }
                    if let Ok(room) = shared.room.acquire_many(weight as u32).await {
                        room.forget();
                        let _ = self.queue.send((frame.detached(), weight));
                    }
                }
                Output::Damage(damage) => {
                    shared.warnings.warn(system_time(), format_args!("{device}: skipped {damage}"));
                    let mut tally = shared.tally.lock();
                    tally.damaged_parts += 1;
                    tally.damaged_bytes += damage.length;
                }
                Output::Misnamed { idcode, length } => {
                    let warning = format_args!("{device}: skipped a frame that claims another IDCODE, {idcode}");
                    shared.warnings.warn(system_time(), warning);
                    let mut tally = shared.tally.lock();
                    tally.damaged_parts += 1;
                    tally.damaged_bytes += length as u64;
                }
                Output::Configured(config) => self.announce(&config),
            }
        }
    }

    fn announce(&self, config: &Config) {
        let (Self { device, shared, .. }, idcode) = (self, config.header().idcode);
        let earlier = shared.senders.lock().insert(idcode, device.clone());
        match earlier.as_ref().filter(|earlier| *earlier != device) {
            Some(other) => {
                let warning =
                    format_args!("{device} and {other} both have IDCODE {idcode}, so readers cannot tell them apart");
                shared.warnings.warn(system_time(), warning);
            }
            None if earlier.is_some() => tracing::debug!("{device}: has sent a configuration"),
            None => tracing::info!("{device}: has sent the configuration of IDCODE {idcode}"),
        }
    }
}
