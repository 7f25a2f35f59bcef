//! Publishing.

#[cfg_attr(not(feature = "mesh"), path = "no_mesh.rs")]
mod mesh;
mod progress;
mod relayed;
mod spooled;
mod successive;
mod summary;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use futures_core::future::BoxFuture;
use mesh::MeshPublisher;
use progress::{RunProgress, RunTally};
use sealbus_model::{Event, Rate, RunId, ViewId};
use sealbus_node::Meter;
use sealbus_proto::publish::ViewCount;
use serde::Serialize;
use spooled::SpoolPublisher;
use successive::SuccessiveRuns;

use crate::error::{Detail, Error};
use crate::handle::StreamHandle;
use crate::json;

pub use summary::{PublishSummary, ViewSummary};

/// A handle to one run on one stream. Subscribers get the run's events once each, in the order in which they were
/// published. In a mesh, that order holds within each cell.
///
/// End the run with [`Publisher::finish`].
///
/// # Spools
///
/// With a [spool](crate::ClientOptions::spool), events are written to the home's disk unless they are acknowledged
/// within a quarter of a second. They are sealed when a relay can take them, by as many runs as that needs.
///
/// - **[`publish`](Publisher::publish)** waits for a full spool only while a relay is emptying it. Otherwise it fails
///   with [`Error::SpoolFull`], and subscribers get a gap.
/// - **[`flush`](Publisher::flush)** waits until the events are on that disk or acknowledged.
/// - **[`finish`](Publisher::finish)** delivers all that it can. After the
///   [connect timeout](crate::ClientOptions::connect_timeout) without a relay, it leaves the rest for the next publisher
///   with a spool, and says how many in [`PublishSummary::spooled`].
/// - **Dropping** it unfinished is like a crash: the next one delivers what reached the disk, and then a gap.
///
/// # Clones
///
/// Clones are cheap, and share the run, its buffer and its connections.
///
/// - **Order.** If one call of `publish` returns before another begins, on any clone, its event comes first. So each
///   task's events stay in order. Calls that overlap may come in either order.
/// - **[`flush`](Publisher::flush)** waits for what every clone had published when it was called.
/// - **[`finish`](Publisher::finish)** ends the run for every clone, and waits for all their events. A `publish` that
///   overlaps it is either part of the run, or fails with [`Error::Finished`] as all later ones do.
/// - **Dropping** a clone does nothing while others live. Dropping the last one of an unfinished run abandons what is
///   unacknowledged, and subscribers are told that the publisher fell silent.
///
/// ```no_run
/// # async fn example(client: sealbus::Client) -> Result<(), Box<dyn std::error::Error>> {
/// let publisher = client.publisher("weather").await?;
/// let mut tasks = tokio::task::JoinSet::new();
/// for sensor in 0..4 {
///     let publisher = publisher.clone();
///     tasks.spawn(async move { publisher.publish_json(&serde_json::json!({"sensor": sensor})).await });
/// }
/// for published in tasks.join_all().await {
///     published?;
/// }
/// assert_eq!(publisher.finish().await?.events, 4);
/// # Ok(())
/// # }
/// ```
pub struct Publisher {
    run: Arc<Run>,
    /// How many lost events this clone has reported. Each clone counts for itself, since any clone may have published
    /// the lost events.
    reported_losses: AtomicU64,
}

/// The run that a publisher's clones share.
struct Run {
    mode: PublisherMode,
    handle: StreamHandle,
    meter: Arc<Meter>,
}

/// The driver of a run, which depends on the stream's mode. A broker or a carrier is published to as a relay is.
enum PublisherMode {
    Relay(Box<SuccessiveRuns>),
    Spool(SpoolPublisher),
    Mesh(MeshPublisher),
}

impl Publisher {
    pub(crate) fn start(handle: StreamHandle) -> BoxFuture<'static, Result<Self, Error>> {
        Box::pin(async move {
            handle.check_features(&handle.agent.snapshot())?;
            handle.options.spool.map_or_else(|| handle.check_may_begin(), |_| Ok(()))?;
            let mode = match (handle.is_mesh(), handle.options.spool) {
                (true, None) => PublisherMode::Mesh(MeshPublisher::start(handle.clone()).await?),
                (true, Some(_)) => {
                    return Err(handle.usage.invalid(format!(
                        "{} is a mesh, which stores nothing, so it cannot have a spool",
                        handle.usage.stream
                    )));
                }
                (false, None) => PublisherMode::Relay(SuccessiveRuns::start(handle.clone()).await?.into()),
                (false, Some(bytes)) => PublisherMode::Spool(SpoolPublisher::start(handle.clone(), bytes).await?),
            };
            let run = Arc::new(Run { mode, meter: handle.agent.meter(handle.stream), handle });
            Ok(Self { run, reported_losses: AtomicU64::new(0) })
        })
    }

    /// Seals an event and queues it. The event is not yet safe when this returns: see [`Publisher::flush`].
    ///
    /// This waits while the [buffer](crate::ClientOptions::publish_buffer) is full of unacknowledged events. If it
    /// fails or is cancelled the event was not taken, and the publisher can still be used.
    pub async fn publish(&self, event: Event) -> Result<(), Error> {
        self.internal_publish(event, true).await
    }

    /// Like `publish`. Without `may_drop`, a full spool refuses the event and causes no gap. It is no part of the
    /// stable API.
    #[doc(hidden)]
    pub async fn internal_publish(&self, event: Event, may_drop: bool) -> Result<(), Error> {
        // A caller in a tight loop must still let the driver run, on a runtime with one thread.
        tokio::task::coop::consume_budget().await;
        match &self.run.mode {
            PublisherMode::Relay(relay) => relay.publish(event).await?,
            PublisherMode::Spool(spool) => spool.publish(event, may_drop).await?,
            PublisherMode::Mesh(mesh) => mesh.publish(event).await?,
        }
        self.run.meter.count_published();
        Ok(())
    }

    /// Takes up the number of an event that was refused as erased, so that counts still match the input. It is no part of
    /// the stable API.
    #[doc(hidden)]
    pub async fn internal_skip_erased(&self) -> Result<(), Error> {
        match &self.run.mode {
            PublisherMode::Relay(relay) => relay.skip_erased().await,
            PublisherMode::Spool(spool) => spool.skip_erased().await,
            PublisherMode::Mesh(_) => Ok(()),
        }
    }

    /// Publishes a struct or a map as a JSON event. To give it a topic or a time, use [`json::to_event`].
    ///
    /// A value that cannot be an event gives [`Error::Invalid`], whose source is the [`json::JsonError`].
    pub async fn publish_json<T: Serialize + ?Sized>(&self, value: &T) -> Result<(), Error> {
        let invalid =
            |error: json::JsonError| self.run.handle.usage.invalid(Detail::from(error.to_string()).with_cause(error));
        self.publish(json::to_event(value).map_err(invalid)?).await
    }

    /// Waits until every event published so far is on a relay's disk, or handed on if the stream has no log. A member
    /// that attaches at several relays waits for each that is keeping up, and one in a mesh for each such subscriber.
    ///
    /// It fails after [30 seconds](crate::ClientOptions::outage_timeout) without a working relay. The events stay
    /// queued, so it can be called again. If a module has lost any event of the run, it also fails with
    /// [`Error::ModuleFailed`], once on each clone. In the same way, it gives the error of [`Publisher::publish`] if
    /// the policy changed while no relay was up, and refuses an event that was queued.
    pub async fn flush(&self) -> Result<(), Error> {
        match &self.run.mode {
            PublisherMode::Relay(relay) => relay.flush().await?,
            PublisherMode::Spool(spool) => spool.flush().await?,
            PublisherMode::Mesh(mesh) => mesh.flush().await?,
        }
        self.report_losses()
    }

    /// Signs the end of the run, waits until all of it is acknowledged, and closes its connections.
    ///
    /// It fails as [`Publisher::flush`] does. The run then takes no more events, but another clone can call this again
    /// to go on waiting. On a run that is finished already, it returns the summary again.
    pub async fn finish(self) -> Result<PublishSummary, Error> {
        let RunTally { views, capsules, spooled } = match &self.run.mode {
            PublisherMode::Relay(relay) => relay.finish().await?,
            PublisherMode::Spool(spool) => spool.finish().await?,
            PublisherMode::Mesh(mesh) => mesh.finish().await?,
        };
        let StreamHandle { agent, stream, .. } = &self.run.handle;
        // Telling the authority lets subscribers notice a relay that hides this run. The events are safe without it.
        if !matches!(self.run.mode, PublisherMode::Spool(_)) {
            let _ = agent.refresh().await;
        }
        match &self.run.mode {
            PublisherMode::Relay(relay) => relay.disconnect(),
            PublisherMode::Spool(_) => {}
            PublisherMode::Mesh(mesh) => mesh.disconnect(),
        }
        self.report_losses()?;
        let summary = |view: ViewCount| ViewSummary {
            id: view.id.0,
            description: if view.id == ViewId::FULL { "everything" } else { "part of the stream" }.into(),
            events: view.events,
            withheld: view.withheld,
        };
        Ok(PublishSummary {
            events: self.progress().accepted,
            views: views.into_iter().filter(|view| view.is_reachable || view.events > 0).map(summary).collect(),
            retained_for: agent
                .snapshot()
                .stream(*stream)
                .map(|access| access.stream.retention.time)
                .unwrap_or_default(),
            capsules,
            spooled,
        })
    }

    /// Waits until the member may no longer publish, and returns the reason. A program that is idle for long can use
    /// this to learn of a revocation. If a clone finishes the run, the reason is [`Error::Finished`].
    pub async fn lapsed(&self) -> Error {
        match &self.run.mode {
            PublisherMode::Relay(relay) => relay.lapsed().await,
            PublisherMode::Spool(spool) => spool.lapsed().await,
            PublisherMode::Mesh(mesh) => mesh.lapsed().await,
        }
    }

    /// How many events, from the first, have been acknowledged. It never passes [`Publisher::first_loss`].
    pub fn acknowledged(&self) -> u64 {
        let RunProgress { acknowledged, first_loss, .. } = self.progress();
        acknowledged.min(first_loss.unwrap_or(u64::MAX))
    }

    /// How many events came safely before the first that was lost. `None` if none was lost.
    pub fn first_loss(&self) -> Option<u64> {
        self.progress().first_loss
    }

    /// The stream's declared rate, if it has one. An event then belongs to the tick nearest to its time.
    pub fn rate(&self) -> Option<Rate> {
        self.progress().rate
    }

    /// The random id of this run. With a spool it is the latest run's, and zero before the first. In a partitioned stream
    /// a run that has very many partitions is finished, and another takes its place.
    pub fn run(&self) -> RunId {
        self.progress().run
    }

    /// How many of its events were in runs before [`Publisher::run`], unless it has a spool. It is no part of the stable API.
    #[doc(hidden)]
    pub fn internal_earlier_events(&self) -> u64 {
        if let PublisherMode::Relay(relay) = &self.run.mode { relay.earlier_events() } else { 0 }
    }

    /// How many of its events are safe in its spool, if it has one. It is no part of the stable API.
    #[doc(hidden)]
    pub fn internal_spooled(&self) -> Option<u64> {
        if let PublisherMode::Spool(spool) = &self.run.mode { Some(spool.safe_events()) } else { None }
    }

    fn progress(&self) -> RunProgress {
        match &self.run.mode {
            PublisherMode::Relay(relay) => relay.progress(),
            PublisherMode::Spool(spool) => spool.progress(),
            PublisherMode::Mesh(mesh) => mesh.progress(),
        }
    }

    /// Fails if events have been lost that this clone has not reported yet.
    fn report_losses(&self) -> Result<(), Error> {
        let lost = self.progress().lost;
        let events = lost.saturating_sub(self.reported_losses.fetch_max(lost, Relaxed));
        match &self.run.mode {
            _ if events == 0 => Ok(()),
            PublisherMode::Relay(relay) if let Some(refusal) = relay.refusal() => Err(refusal),
            PublisherMode::Spool(spool) if let Some(refusal) = spool.refusal() => Err(refusal),
            _ => Err(Error::ModuleFailed { stream: self.run.handle.usage.stream.clone(), events }),
        }
    }
}

impl Clone for Publisher {
    fn clone(&self) -> Self {
        Self { run: self.run.clone(), reported_losses: self.reported_losses.load(Relaxed).into() }
    }
}

impl fmt::Debug for Publisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Publisher({}, run {})", self.run.handle.usage.stream, self.run())
    }
}
