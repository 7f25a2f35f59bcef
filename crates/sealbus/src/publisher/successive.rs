//! A publisher whose events go to one run after another, since a run has room for only so many partitions.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use sealbus_model::Event;
use sealbus_proto::publish::ViewCount;

use super::progress::{RunProgress, RunTally, add_counts};
use super::relayed::RelayPublisher;
use crate::error::Error;
use crate::handle::StreamHandle;

/// The driver of a publisher without a spool, in any mode but mesh. Most have only one run.
pub(super) struct SuccessiveRuns {
    handle: StreamHandle,
    runs: Mutex<Runs>,
    /// Held while a run is being finished, or the next begun.
    changing: tokio::sync::Mutex<()>,
    is_ending: AtomicBool,
    /// How many events the earlier runs took.
    earlier_events: AtomicU64,
}

/// The present run, and what the earlier ones add up to.
struct Runs {
    present: Arc<RelayPublisher>,
    views: Vec<ViewCount>,
    lost: u64,
    first_loss: Option<u64>,
    refusal: Option<Error>,
}

impl SuccessiveRuns {
    pub(super) async fn start(handle: StreamHandle) -> Result<Self, Error> {
        let present = Arc::new(RelayPublisher::start(handle.clone()).await?);
        let runs = Mutex::new(Runs { present, views: Vec::new(), lost: 0, first_loss: None, refusal: None });
        let (changing, is_ending, earlier_events) = Default::default();
        Ok(Self { handle, runs, changing, is_ending, earlier_events })
    }

    pub(super) async fn publish(&self, mut event: Event) -> Result<(), Error> {
        loop {
            let run = self.present();
            let Some(returned) = run.publish(event).await? else { return Ok(()) };
            event = returned;
            Box::pin(self.follow(&run)).await?;
        }
    }

    pub(super) async fn skip_erased(&self) -> Result<(), Error> {
        self.present().skip(|machine, now| machine.skip_erased(1, now)).await
    }

    /// Finishes a run that is full, and begins the next. If that fails or is cancelled, a later call goes on with it.
    async fn follow(&self, full: &Arc<RelayPublisher>) -> Result<(), Error> {
        let _changing = self.changing.lock().await;
        if self.is_ending.load(Relaxed) {
            return Err(self.handle.usage.finished());
        } else if !Arc::ptr_eq(full, &self.present()) {
            return Ok(());
        }
        let tally = full.finish().await?;
        let next = Arc::new(RelayPublisher::start(self.handle.clone()).await?);
        let (progress, refusal, mut runs) = (self.progress(), self.refusal(), self.runs.lock());
        let views = add_counts(&runs.views, tally.views);
        *runs = Runs { present: next, views, lost: progress.lost, first_loss: progress.first_loss, refusal };
        self.earlier_events.store(progress.accepted, Relaxed);
        drop(runs);
        full.disconnect();
        Ok(())
    }

    pub(super) async fn flush(&self) -> Result<(), Error> {
        self.present().flush().await
    }

    pub(super) async fn finish(&self) -> Result<RunTally, Error> {
        self.is_ending.store(true, Relaxed);
        drop(self.changing.lock().await);
        let tally = self.present().finish().await?;
        Ok(RunTally { views: add_counts(&self.runs.lock().views, tally.views), ..tally })
    }

    pub(super) fn disconnect(&self) {
        self.present().disconnect();
    }

    pub(super) async fn lapsed(&self) -> Error {
        loop {
            match self.present().lapsed().await {
                Error::Finished { .. } if !self.is_ending.load(Relaxed) => {
                    tokio::time::sleep(super::relayed::POLL_INTERVAL).await
                }
                error => return error,
            }
        }
    }

    pub(super) fn progress(&self) -> RunProgress {
        let runs = self.runs.lock();
        let (own, earlier) = (runs.present.progress(), self.earlier_events());
        RunProgress {
            accepted: earlier + own.accepted,
            acknowledged: earlier + own.acknowledged,
            lost: runs.lost + own.lost,
            first_loss: runs.first_loss.or(own.first_loss.map(|count| earlier + count)),
            ..own
        }
    }

    pub(super) fn earlier_events(&self) -> u64 {
        self.earlier_events.load(Relaxed)
    }

    pub(super) fn refusal(&self) -> Option<Error> {
        let runs = self.runs.lock();
        runs.present.refusal().or_else(|| runs.refusal.clone())
    }

    fn present(&self) -> Arc<RelayPublisher> {
        self.runs.lock().present.clone()
    }
}
