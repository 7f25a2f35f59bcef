//! The task that stays in touch with one device, and queues its frames.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use parking_lot::Mutex;
use sealbus::Error;
use sealbus_formats::c37118::Command;
use sealbus_model::phasor::{Config, Frame};
use sealbus_net::{Backoff, system_time};
use tokio::sync::{Semaphore, mpsc, watch};
use tokio::time::MissedTickBehavior;

use super::data_port::DataFeed;
use super::device::{CommandSocket, Device};
use super::device_session::{DeviceSession, SessionOutput};
use crate::throttle::Throttle;

/// What a waiting frame costs beyond its data.
const FRAME_OVERHEAD_BYTES: usize = 256;

/// The counts of what a collector published, skipped and was refused.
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
pub(super) struct CollectorContext {
    pub(super) wants_config3: bool,
    /// One permit for each free byte of the queue.
    pub(super) queue_capacity: Semaphore,
    pub(super) stats: Mutex<CollectorStats>,
    /// The outcome if the gateway stops while its spool is being emptied. `None` until the spool has every frame.
    pub(super) if_cut_short: Mutex<Option<Result<(), Error>>>,
    /// The device that last sent a configuration with each IDCODE.
    pub(super) senders: Mutex<HashMap<u16, Device>>,
    pub(super) warnings: Throttle,
    /// Throttled apart, so that a stranger's datagrams cannot crowd out the others.
    pub(super) port_warnings: Throttle,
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
pub(super) struct DeviceReader {
    pub(super) device: Device,
    pub(super) context: Arc<CollectorContext>,
    pub(super) queue: mpsc::UnboundedSender<(Frame, usize)>,
    pub(super) stopping: watch::Receiver<bool>,
}

impl DeviceReader {
    /// Runs until the gateway is stopping. `feed` has the device's datagrams, if it sends to a port of its own choice.
    pub(super) async fn run(self, mut feed: Option<DataFeed>) {
        let (mut backoff, mut last_fault, mut stopping) = (Backoff::default(), None, self.stopping.clone());
        let mut pause = Duration::ZERO;
        loop {
            let opening = async {
                tokio::time::sleep(pause).await;
                if let Some(feed) = &feed {
                    feed.listen_to(&self.device).await?;
                }
                CommandSocket::open(&self.device).await
            };
            let opened = tokio::select! {
                opened = opening => opened,
                _ = stopping.wait_for(|is_stopping| *is_stopping) => return,
            };
            let mut progress = ConnectionProgress::default();
            let fault = match opened {
                Ok(socket) => match self.run_connection(socket, feed.as_mut(), &mut progress).await {
                    Ok(()) => return,
                    Err(fault) => fault.to_string(),
                },
                Err(fault) => fault.to_string(),
            };
            if progress.has_data {
                backoff.reset();
            }
            if progress.has_data || last_fault.as_ref() != Some(&fault) {
                let next = if self.device.takes_commands() { "trying again" } else { "still listening" };
                tracing::warn!("{}: {fault}; {next}, and missing what it measures until then", self.device);
            }
            (last_fault, pause) = (Some(fault), backoff.next_pause());
        }
    }

    /// Reads from the device until the connection fails, or until the gateway is stopping, which gives `Ok`.
    async fn run_connection(
        &self,
        mut socket: CommandSocket,
        mut feed: Option<&mut DataFeed>,
        progress: &mut ConnectionProgress,
    ) -> io::Result<()> {
        let (device, mut buffer) = (&self.device, Vec::new());
        let mut session = match device.takes_commands() {
            true => DeviceSession::new(device.idcode, self.context.wants_config3, system_time()),
            false => DeviceSession::spontaneous(device.idcode, system_time()),
        };
        let (mut ticks, mut stopping) = (tokio::time::interval(Duration::from_secs(1)), self.stopping.clone());
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut stopped = std::pin::pin!(async { _ = stopping.wait_for(|is_stopping| *is_stopping).await });
        let outcome = loop {
            self.apply_outputs(&mut session, &mut socket, progress).await;
            tokio::select! {
                received = socket.receive(&mut buffer) => match received {
                    Ok(None) => session.handle_bytes(&buffer, system_time()),
                    Ok(Some(stranger)) => {
                        let warning = format_args!("{device}: dropped a datagram from another address, {stranger}");
                        self.context.port_warnings.warn(system_time(), warning);
                    }
                    Err(error) => break Err(error),
                },
                Some(datagram) = OptionFuture::from(feed.as_deref_mut().map(DataFeed::next)) => {
                    session.handle_datagram(&datagram, system_time());
                }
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
        socket: &mut CommandSocket,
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
                SessionOutput::Holding => {
                    context.warnings.warn(
                        system_time(),
                        format_args!("{device}: holding its frames until it next sends its configuration"),
                    );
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
