//! Publishing.

mod meshed;
mod relayed;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use meshed::Meshed;
use relayed::Relayed;
use sealbus_model::{Event, Rate, RunId, View, ViewId};
use sealbus_node::Meter;
use sealbus_proto::publish::{PublishError, ViewTally};

use crate::Error;
use crate::error::Purpose;
use crate::transport::Target;

/// One run on one stream. Subscribers get its events once each, in the order in which they were published. In a mesh,
/// that order holds within each cell.
///
/// End it with [`Publisher::finish`]. Dropping it abandons what is unacknowledged, and its subscribers are told that
/// it fell silent.
pub struct Publisher {
    mode: Mode,
    target: Target,
    reported_losses: AtomicU64,
    meter: Arc<Meter>,
}

enum Mode {
    Relay(Relayed),
    Mesh(Meshed),
}

struct Progress {
    run: RunId,
    accepted: u64,
    acknowledged: u64,
    lost: u64,
    first_loss: Option<u64>,
    rate: Option<Rate>,
}

struct Tally {
    views: Vec<ViewTally>,
    capsules: u64,
}

/// What a finished run published.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct PublishSummary {
    /// Events published, all of them acknowledged.
    pub events: u64,
    /// Each view that the publisher's grants can reach, the full view first.
    pub views: Vec<ViewSummary>,
    /// How long the relay keeps events. Zero if the stream has no log.
    pub retained_for: Duration,
    /// In a mesh, how many capsules the run used. Each cost pairings, here and at every peer.
    pub capsules: u64,
}

/// One view's share of a run.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ViewSummary {
    /// The view's number in its stream.
    pub id: u32,
    /// Whether it is the whole stream or a part, in words. It never holds a reader's filter.
    pub description: String,
    /// How many events it let through.
    pub events: u64,
    /// How many events were kept from it because they had no fields, or lacked one that is to get a pseudonym. A broker's
    /// are not known.
    pub withheld: u64,
}

impl Publisher {
    pub(crate) async fn start(target: Target) -> Result<Self, Error> {
        let mode = match target.is_mesh() {
            true => Mode::Mesh(Meshed::start(target.clone()).await?),
            false => Mode::Relay(Relayed::start(target.clone()).await?),
        };
        Ok(Self { mode, meter: target.agent.meter(target.stream), target, reported_losses: AtomicU64::new(0) })
    }

    /// Seals an event and queues it. It is not yet safe when this returns: see [`Publisher::flush`].
    ///
    /// This waits while 8 MiB are unacknowledged. If it fails or is cancelled the event was not taken, and the
    /// publisher can still be used.
    pub async fn publish(&self, event: Event) -> Result<(), Error> {
        // A caller in a tight loop must still let the driver run, on a runtime with one thread.
        tokio::task::coop::consume_budget().await;
        match &self.mode {
            Mode::Relay(relayed) => relayed.publish(event).await?,
            Mode::Mesh(meshed) => meshed.publish(event).await?,
        }
        self.meter.count_published();
        Ok(())
    }

    /// Waits until every event published so far is on a relay's disk, or handed on if the stream has no log. A member
    /// that attaches at several relays waits for each that is keeping up, and one in a mesh for each such subscriber.
    ///
    /// It fails after 30 seconds without a working relay. The events stay queued, so it can be called again.
    /// It also fails, once, with [`Error::ModuleFailed`] if a module has lost any of them.
    pub async fn flush(&self) -> Result<(), Error> {
        match &self.mode {
            Mode::Relay(relayed) => relayed.flush().await?,
            Mode::Mesh(meshed) => meshed.flush().await?,
        }
        self.report_losses()
    }

    /// Signs the end of the run, and waits until all of it is acknowledged.
    pub async fn finish(self) -> Result<PublishSummary, Error> {
        let Tally { views, capsules } = match &self.mode {
            Mode::Relay(relayed) => relayed.finish().await?,
            Mode::Mesh(meshed) => meshed.finish().await?,
        };
        let Target { agent, stream, .. } = &self.target;
        // Telling the authority lets subscribers notice a relay that hides this run. The events are safe without it.
        let _ = agent.refresh().await;
        self.report_losses()?;
        let summary = |view: ViewTally| ViewSummary {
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
        })
    }

    /// Returns when the member may no longer publish, with the reason. For programs that are idle for long.
    pub async fn lapsed(&self) -> Error {
        match &self.mode {
            Mode::Relay(relayed) => relayed.lapsed().await,
            Mode::Mesh(meshed) => meshed.lapsed().await,
        }
    }

    /// How many events, from the first, have been acknowledged. It never passes [`Publisher::first_loss`].
    pub fn acknowledged(&self) -> u64 {
        let Progress { acknowledged, first_loss, .. } = self.progress();
        acknowledged.min(first_loss.unwrap_or(u64::MAX))
    }

    /// If a module has failed on some events, how many came safely before those.
    pub fn first_loss(&self) -> Option<u64> {
        self.progress().first_loss
    }

    /// The stream's declared rate, if it has one. An event then belongs to the tick nearest to its time.
    pub fn rate(&self) -> Option<Rate> {
        self.progress().rate
    }

    /// The random id of this run.
    pub fn run(&self) -> RunId {
        self.progress().run
    }

    fn progress(&self) -> Progress {
        match &self.mode {
            Mode::Relay(relayed) => relayed.progress(),
            Mode::Mesh(meshed) => meshed.progress(),
        }
    }

    fn report_losses(&self) -> Result<(), Error> {
        let lost = self.progress().lost;
        match lost.saturating_sub(self.reported_losses.fetch_max(lost, Ordering::Relaxed)) {
            0 => Ok(()),
            events => Err(Error::ModuleFailed { stream: self.target.purpose.stream.clone(), events }),
        }
    }
}

fn refusal(error: PublishError, purpose: &Purpose, allowed: impl FnOnce() -> View) -> Error {
    let Purpose { member, stream, .. } = purpose.clone();
    match error {
        PublishError::Expired(expiry) => purpose.lapsed(expiry),
        PublishError::Module(unusable) => purpose.unusable(&unusable),
        PublishError::TooLarge { limit } => Error::Invalid(format!(
            "the modules of {stream} make data longer, or it has a carrier, so its events are limited to {limit} bytes"
        )),
        PublishError::SharesNeedBroker => {
            Error::Invalid(format!("only a broker can apply an event's shares, and {stream} is not in broker mode"))
        }
        PublishError::OutsideIndex(outside) => Error::Invalid(outside.to_string()),
        PublishError::OutsideGrant => Error::OutsideGrant { member, stream, allowed: allowed().to_string() },
    }
}

impl fmt::Debug for Publisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Publisher({}, run {})", self.target.purpose.stream, self.run())
    }
}
