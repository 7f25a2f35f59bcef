//! Publishing what devices send.

use std::collections::HashMap;
use std::io;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use sealbus::{Error, Event, Publisher};
use sealbus_formats::c37118::Command;
use sealbus_model::phasor::{Config, Frame};
use sealbus_net::sys::raise_open_file_limit;
use sealbus_net::{Backoff, system_time};
use tokio::sync::{Semaphore, mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::MissedTickBehavior;

use super::device::{Device, DeviceSocket};
use super::device_session::{DeviceSession, SessionOutput};
use crate::error::{GatewayError, concerns_one_event, retry_while_unreachable};
use crate::throttle::Throttle;
use crate::timeouts::DRAIN_TIMEOUT;

/// How much longer a gateway with a spool gets to stop. One with no relay gives up by itself within that.
const SPOOL_GRACE: Duration = Duration::from_secs(1);
/// The weight of frames that may wait for the publisher, as in an outage. Past it, devices are not read.
const QUEUE_BYTES: usize = 256 << 20;
/// What a waiting frame costs beyond its data.
const FRAME_OVERHEAD_BYTES: usize = 256;
/// What each device adds to the pause after publishing, in which frames gather to share a signature and an fsync.
const BATCHING_PAUSE_PER_DEVICE: Duration = Duration::from_micros(6);
/// The bounds on that pause. Timers cannot keep a shorter one, and a longer one would add noticeable delay.
const BATCHING_PAUSE: RangeInclusive<Duration> = Duration::from_micros(400)..=Duration::from_millis(3);
const MAX_DATAGRAM_BYTES: usize = 64 << 10;

/// A gateway that reads frames from devices and publishes them.
pub struct Collector {
    pub publisher: Publisher,
    pub has_spool: bool,
    pub devices: Vec<Device>,
    /// Whether to ask for a CFG-3 first, and not a CFG-2.
    pub wants_config3: bool,
    /// The topic of every event, if any.
    pub topic: Option<String>,
}

/// The counts of what a [`Collector`] published, skipped and was refused.
#[derive(Debug, Default, Clone)]
pub struct CollectorStats {
    pub published: u64,
    /// Whether frames that were not delivered are safe in the spool.
    pub is_spooled: bool,
    pub damaged_parts: u64,
    pub damaged_bytes: u64,
    pub refused: u64,
    pub first_refusal: Option<Error>,
}

/// The state that a collector's readers and its publishing task share.
struct CollectorContext {
    wants_config3: bool,
    /// One permit for each free byte of the queue.
    queue_capacity: Semaphore,
    stats: Mutex<CollectorStats>,
    /// The outcome if the gateway stops while its spool is being emptied. `None` until the spool has every frame.
    if_cut_short: Mutex<Option<Result<(), Error>>>,
    /// The device that last sent a configuration with each IDCODE.
    senders: Mutex<HashMap<u16, Device>>,
    warnings: Throttle,
}

impl Collector {
    /// Collects until `stop`, or until the member loses its grant to publish.
    pub fn run(self, stop: BoxFuture<'_, ()>) -> BoxFuture<'_, (CollectorStats, Result<(), GatewayError>)> {
        Box::pin(async move {
            raise_open_file_limit();
            let Self { publisher, has_spool, devices, wants_config3, topic } = self;
            let (stats, if_cut_short, senders, warnings) = Default::default();
            let context = Arc::new(CollectorContext {
                wants_config3,
                queue_capacity: Semaphore::new(QUEUE_BYTES),
                stats,
                if_cut_short,
                senders,
                warnings,
            });
            let ((queue, frames), stopping, mut readers) =
                (mpsc::unbounded_channel(), watch::Sender::new(false), JoinSet::new());
            let pause = Some((BATCHING_PAUSE_PER_DEVICE * devices.len() as u32).min(*BATCHING_PAUSE.end()))
                .filter(|pause| BATCHING_PAUSE.contains(pause));
            for device in devices {
                let reader = DeviceReader {
                    device,
                    context: context.clone(),
                    queue: queue.clone(),
                    stopping: stopping.subscribe(),
                };
                readers.spawn(reader.run());
            }
            drop(queue);

            // In a task of its own, a frame gets from its reader to the publisher without waking another thread.
            let mut publishing = JoinSet::new();
            publishing.spawn(publish((publisher, has_spool), topic, pause, frames, context.clone()));
            let deadline = async {
                stop.await;
                stopping.send_replace(true);
                tokio::time::sleep(DRAIN_TIMEOUT).await;
                tokio::time::sleep(if has_spool { SPOOL_GRACE } else { Duration::ZERO }).await;
            };
            let outcome = tokio::select! {
                Some(outcome) = publishing.join_next() => outcome.expect("publishing does not panic").map_err(GatewayError::from),
                () = deadline => match context.if_cut_short.lock().take() {
                    Some(outcome) => outcome.map_err(GatewayError::from),
                    None => Err(GatewayError::NotDrained),
                },
            };
            (context.stats.lock().clone(), outcome)
        })
    }
}

async fn publish(
    (publisher, has_spool): (Publisher, bool),
    topic: Option<String>,
    pause: Option<Duration>,
    mut queue: mpsc::UnboundedReceiver<(Frame, usize)>,
    context: Arc<CollectorContext>,
) -> Result<(), Error> {
    let forward = async {
        while let Some((frame, weight)) = queue.recv().await {
            context.queue_capacity.add_permits(weight);
            let event = topic.iter().try_fold(frame.into_event(), |event, topic| Event::with_topic(event, topic));
            let event = event.map_err(|error| Error::Invalid(error.to_string().into()))?;
            match retry_while_unreachable(|| publisher.publish(event.clone())).await {
                Ok(()) => {}
                Err(error) if concerns_one_event(&error) => {
                    context.warnings.warn(system_time(), format_args!("a frame was not published: {error}"));
                    let mut stats = context.stats.lock();
                    stats.refused += 1;
                    stats.first_refusal.get_or_insert(error);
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
    context.stats.lock().published = publisher.acknowledged();
    if has_spool {
        let flushed = publisher.flush().await;
        // An earlier loss is reported once, and a write that fails every time.
        let is_safe = flushed.is_ok() || publisher.flush().await.is_ok();
        context.stats.lock().is_spooled = is_safe;
        *context.if_cut_short.lock() = Some(outcome.clone().and(flushed.clone()));
        let finished = publisher.clone().finish().await;
        let mut stats = context.stats.lock();
        stats.published = publisher.acknowledged();
        stats.is_spooled &= !finished.as_ref().is_ok_and(|summary| summary.spooled == 0);
        return outcome.and(flushed).and(finished.map(drop));
    }
    outcome?;
    let summary = publisher.finish().await?;
    context.stats.lock().published = summary.events;
    Ok(())
}

/// A reader's record of the frames that one connection has brought.
#[derive(Default)]
struct ConnectionProgress {
    has_data: bool,
    /// The last configuration of each source. Holding it keeps its memory address from being reused for another.
    configs: HashMap<u16, Config>,
}

impl ConnectionProgress {
    /// The memory that a queued frame takes. Frames keep their configuration alive, so the first with each one also
    /// counts that.
    fn weigh(&mut self, frame: &Frame) -> usize {
        let (config, idcode) = (frame.config(), frame.header().idcode);
        let is_paid = self.configs.get(&idcode).is_some_and(|last| std::ptr::eq(last.body(), config.body()));
        if !is_paid {
            self.configs.insert(idcode, config.clone());
        }
        frame.data().len() + FRAME_OVERHEAD_BYTES + if is_paid { 0 } else { config.body().len() }
    }
}

/// The task that stays connected to one device and queues its frames.
struct DeviceReader {
    device: Device,
    context: Arc<CollectorContext>,
    queue: mpsc::UnboundedSender<(Frame, usize)>,
    stopping: watch::Receiver<bool>,
}

impl DeviceReader {
    async fn run(self) {
        let (mut backoff, mut last_fault, mut stopping) = (Backoff::default(), None, self.stopping.clone());
        let mut pause = Duration::ZERO;
        loop {
            let opening = async {
                tokio::time::sleep(pause).await;
                DeviceSocket::open(&self.device).await
            };
            let opened = tokio::select! {
                opened = opening => opened,
                _ = stopping.wait_for(|is_stopping| *is_stopping) => return,
            };
            let mut progress = ConnectionProgress::default();
            let fault = match opened {
                Ok(socket) => match self.run_connection(socket, &mut progress).await {
                    Ok(()) => return,
                    Err(fault) => fault.to_string(),
                },
                Err(fault) => fault.to_string(),
            };
            if progress.has_data {
                backoff.reset();
            }
            if progress.has_data || last_fault.as_ref() != Some(&fault) {
                tracing::warn!("{}: {fault}; trying again, and missing what it measures until then", self.device);
            }
            (last_fault, pause) = (Some(fault), backoff.next_pause());
        }
    }

    /// Reads from the device until the connection fails, or until the gateway is stopping, which gives `Ok`.
    async fn run_connection(&self, mut socket: DeviceSocket, progress: &mut ConnectionProgress) -> io::Result<()> {
        let mut session = DeviceSession::new(self.device.idcode, self.context.wants_config3, system_time());
        let mut buffer = Vec::with_capacity(if self.device.is_udp { MAX_DATAGRAM_BYTES } else { 8 << 10 });
        let (mut ticks, mut stopping) = (tokio::time::interval(Duration::from_secs(1)), self.stopping.clone());
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut stopped = std::pin::pin!(async { _ = stopping.wait_for(|is_stopping| *is_stopping).await });
        let outcome = loop {
            self.apply_outputs(&mut session, &mut socket, progress).await;
            tokio::select! {
                received = socket.receive(&mut buffer) => match received {
                    Ok(()) => session.handle_bytes(&buffer, system_time()),
                    Err(error) => break Err(error),
                },
                due_at = ticks.tick() => {
                    if due_at.elapsed() > Duration::from_secs(1) {
                        session.handle_resumed(system_time());
                    }
                    if let Err(fault) = session.handle_tick(system_time()) {
                        break Err(io::Error::other(fault));
                    }
                }
                () = &mut stopped => break Ok(()),
            }
        };
        // Over UDP, nothing else would tell the device that no one listens.
        let _ = socket.send(&session.command(Command::Stop, system_time())).await;
        session.handle_end(system_time());
        self.apply_outputs(&mut session, &mut socket, progress).await;
        outcome
    }

    async fn apply_outputs(
        &self,
        session: &mut DeviceSession,
        socket: &mut DeviceSocket,
        progress: &mut ConnectionProgress,
    ) {
        let Self { device, context, .. } = self;
        while let Some(output) = session.poll() {
            match output {
                // A failed send is ignored: frames may still be waiting to be read, and reading will find the
                // connection's end.
                SessionOutput::Send(command) => _ = socket.send(&command).await,
                SessionOutput::Frame(frame) => {
                    progress.has_data = true;
                    let weight = progress.weigh(&frame);
                    if context.queue_capacity.available_permits() < weight {
                        let warning = "the queue is full, so devices are not being read and may drop frames";
                        context.warnings.warn(system_time(), warning);
                    }
                    if let Ok(queue_capacity) = context.queue_capacity.acquire_many(weight as u32).await {
                        queue_capacity.forget();
                        let _ = self.queue.send((frame.detached(), weight));
                    }
                }
                SessionOutput::Damage(damage) => {
                    context.warnings.warn(system_time(), format_args!("{device}: skipped {damage}"));
                    let mut stats = context.stats.lock();
                    stats.damaged_parts += 1;
                    stats.damaged_bytes += damage.length;
                }
                SessionOutput::WrongIdcode { idcode, length } => {
                    let warning = format_args!("{device}: skipped a frame that claims another IDCODE, {idcode}");
                    context.warnings.warn(system_time(), warning);
                    let mut stats = context.stats.lock();
                    stats.damaged_parts += 1;
                    stats.damaged_bytes += length as u64;
                }
                SessionOutput::Configured(config) => self.log_config(&config),
            }
        }
    }

    fn log_config(&self, config: &Config) {
        let (Self { device, context, .. }, idcode) = (self, config.header().idcode);
        let earlier = context.senders.lock().insert(idcode, device.clone());
        match earlier.as_ref().filter(|earlier| *earlier != device) {
            Some(other) => {
                let warning =
                    format_args!("{device} and {other} both have IDCODE {idcode}, so readers cannot tell them apart");
                context.warnings.warn(system_time(), warning);
            }
            None if earlier.is_some() => tracing::debug!("{device}: has sent a configuration"),
            None => tracing::info!("{device}: has sent the configuration of IDCODE {idcode}"),
        }
    }
}
