//! Publishing what devices send.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, join_all};
use sealbus::{Error, Event, Publisher};
use sealbus_model::phasor::Frame;
use sealbus_net::sys::raise_open_file_limit;
use sealbus_net::system_time;
use tokio::sync::{Semaphore, mpsc, watch};
use tokio::task::JoinSet;

use super::data_port::{DataFeed, DataPort};
use super::device::Device;
use super::device_reader::{CollectorContext, CollectorStats, DeviceReader};
use crate::error::{GatewayError, concerns_one_event, retry_while_unreachable};
use crate::timeouts::DRAIN_TIMEOUT;

/// How much longer a gateway with a spool gets to stop. One with no relay gives up by itself within that.
const SPOOL_GRACE: Duration = Duration::from_secs(1);
/// The weight of frames that may wait for the publisher, as in an outage. Past it, devices are not read.
const QUEUE_BYTES: usize = 256 << 20;
/// What each device adds to the pause after publishing, in which frames gather to share a signature and an fsync.
const BATCHING_PAUSE_PER_DEVICE: Duration = Duration::from_micros(6);
/// The bounds on that pause. Timers cannot keep a shorter one, and a longer one would add noticeable delay.
const BATCHING_PAUSE: RangeInclusive<Duration> = Duration::from_micros(400)..=Duration::from_millis(3);

/// A gateway that reads frames from devices and publishes them.
pub struct Collector {
    pub publisher: Publisher,
    pub has_spool: bool,
    pub devices: Devices,
    /// Whether to ask for a CFG-3 first, and not a CFG-2.
    pub wants_config3: bool,
    /// The topic of every event, if any.
    pub topic: Option<String>,
}

/// The devices to collect from, with the ports to which they send.
pub struct Devices {
    all: Vec<(Device, Option<DataFeed>)>,
    ports: BTreeMap<SocketAddr, Arc<DataPort>>,
}

impl Devices {
    /// Opens the ports that the devices name, and starts listening to them there.
    pub async fn bind(all: Vec<Device>) -> Result<Self, GatewayError> {
        raise_open_file_limit();
        let addresses: BTreeSet<SocketAddr> = all.iter().filter_map(|device| device.data).collect();
        let bind = |address| {
            DataPort::bind(address)
                .map(|port| (address, port))
                .map_err(|cause| GatewayError::DataPort { address, cause })
        };
        let ports: BTreeMap<_, _> = addresses.into_iter().map(bind).collect::<Result<_, _>>()?;
        let all: Vec<_> =
            all.into_iter().map(|device| (device.clone(), device.data.map(|address| ports[&address].feed()))).collect();
        // Each device's reader tries again, and reports a failure.
        join_all(all.iter().filter_map(|(device, feed)| Some(feed.as_ref()?.listen_to(device)))).await;
        Ok(Self { all, ports })
    }
}

impl Collector {
    /// Collects until `stop`, or until the member loses its grant to publish.
    pub fn run(self, stop: BoxFuture<'_, ()>) -> BoxFuture<'_, (CollectorStats, Result<(), GatewayError>)> {
        Box::pin(async move {
            let Self { publisher, has_spool, devices: Devices { all: devices, ports }, wants_config3, topic } = self;
            let (stats, if_cut_short, senders, warnings, port_warnings) = Default::default();
            let context = Arc::new(CollectorContext {
                wants_config3,
                queue_capacity: Semaphore::new(QUEUE_BYTES),
                stats,
                if_cut_short,
                senders,
                warnings,
                port_warnings,
            });
            let ((queue, frames), stopping, mut readers) =
                (mpsc::unbounded_channel(), watch::Sender::new(false), JoinSet::new());
            let pause = Some((BATCHING_PAUSE_PER_DEVICE * devices.len() as u32).min(*BATCHING_PAUSE.end()))
                .filter(|pause| BATCHING_PAUSE.contains(pause));
            for (device, feed) in devices {
                let reader = DeviceReader {
                    device,
                    context: context.clone(),
                    queue: queue.clone(),
                    stopping: stopping.subscribe(),
                };
                readers.spawn(reader.run(feed));
            }
            for (port, context) in ports.into_values().zip(std::iter::repeat(context.clone())) {
                readers.spawn(async move { port.run(&context.port_warnings).await });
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
