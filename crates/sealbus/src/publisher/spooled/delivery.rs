//! The task that gives a spool's entries to runs.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use sealbus_model::RunId;
use sealbus_net::blocking;
use sealbus_proto::publish::PublishError;
use sealbus_proto::spool::Entry;
use sealbus_proto::wire::snapshot::Path;
use tokio::time::Instant;

use super::state::SpoolState;
use crate::error::{Detail, Error};
use crate::publisher::progress::add_counts;
use crate::publisher::relayed::RelayPublisher;
use crate::transport::{Connector, Warnings};

/// The pause before delivery is tried again.
const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// The pause before relays that have all answered are asked again about an earlier run.
const ASKING_PAUSE: Duration = Duration::from_secs(1);
/// The most entries that are taken from the spool at a time.
const MAX_ENTRIES: usize = 512;

impl SpoolState {
    /// Delivers until the spool is ending and empty, or its member may no longer publish.
    pub(super) async fn keep_delivering(self: Arc<Self>) {
        let (mut warnings, mut last_run) = (Warnings::default(), None);
        let failure = loop {
            let error = match self.deliver().await {
                Ok(true) => break None,
                Ok(false) => continue,
                Err(error) => error,
            };
            {
                let mut shared = self.shared.lock();
                shared.spool.abandon_run();
                shared.spool.set_connected(false);
            }
            // A run also ends with an error of revocation when its policy goes back, and another can then begin.
            let (snapshot, now) = (self.handle.agent.snapshot(), self.handle.agent.clock().now());
            let rights = snapshot.stream(self.handle.stream).and_then(|access| access.publish.as_ref());
            let has_expired = |until| now >= until && self.handle.agent.check_link().is_ok();
            if rights.is_none_or(|rights| rights.until.is_some_and(has_expired)) {
                break Some(self.revoked());
            } else if self.handle.is_mesh() || matches!(error, Error::FeatureDisabled { .. } | Error::Storage(_)) {
                break Some(error);
            }
            let run = self.shared.lock().run;
            if std::mem::replace(&mut last_run, run) != run {
                warnings.clear();
            }
            if warnings.admit(&error, Instant::now()) {
                tracing::warn!("{error}; events wait in the spool");
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        };
        let mut shared = self.shared.lock();
        (shared.has_ended, shared.failure) = (true, failure);
        self.changed.notify_waiters();
    }

    /// Makes one run, and gives it entries for as long as it can go on. Returns whether it took the last.
    async fn deliver(&self) -> Result<bool, Error> {
        let earlier = self.shared.lock().spool.unsettled_run();
        if let Some(run) = earlier {
            while !self.settle(run).await? {
                tokio::time::sleep(ASKING_PAUSE).await;
            }
        }
        self.handle.check_may_begin()?;
        let relays: Vec<_> = self.paths().iter().map(Path::relay).collect();
        let run = RelayPublisher::start(self.handle.clone()).await?;
        let first = {
            let mut shared = self.shared.lock();
            let id = *shared.run.insert(run.progress().run);
            shared.spool.begin_run(id, &relays);
            (shared.lost, shared.spool.done())
        };
        self.has_writes.notify_one();
        let feeding = async {
            let has_all = self.feed(&run, first.1).await?;
            outlast_outages(|| run.finish()).await.map(|tally| (has_all, tally))
        };
        let fed = tokio::select! {
            Err(error) = self.follow(&run, first) => Err(error),
            fed = feeding => fed,
        };
        self.note_progress(&run, first);
        let (has_all, tally) = fed?;
        {
            let mut shared = self.shared.lock();
            shared.views = add_counts(&shared.views, tally.views);
            shared.spool.abandon_run();
        }
        // Telling the authority lets subscribers notice a relay that hides this run.
        let _ = self.handle.agent.refresh().await;
        Ok(has_all)
    }

    fn paths(&self) -> Vec<Path> {
        self.handle.agent.snapshot().stream(self.handle.stream).map(|access| access.paths.clone()).unwrap_or_default()
    }

    /// Asks every relay how far an earlier run came. Returns whether that is settled.
    async fn settle(&self, run: RunId) -> Result<bool, Error> {
        let (handle, connector, paths) = (&self.handle, Connector::new(&self.handle), self.paths());
        let ask = async |path: &Path| {
            let proved = connector.connection(path.clone()).events_proved(run).await?;
            self.shared.lock().spool.handle_proof(path.relay(), proved.unwrap_or(0), handle.agent.clock().now());
            Ok(())
        };
        let answers: Result<(), Error> = join_all(paths.iter().map(ask)).await.into_iter().collect();
        let relays: Vec<_> = paths.iter().map(Path::relay).collect();
        match self.shared.lock().spool.settle(&relays, handle.agent.clock().now()) {
            false if relays.is_empty() => Err(handle.no_relay_error()),
            false => answers.map(|()| false),
            true => Ok(true),
        }
    }

    /// Gives the run every entry from the index `first` on, until the spool is ending and has no more. Returns
    /// false if the run is full before that.
    async fn feed(&self, run: &RelayPublisher, first: u64) -> Result<bool, Error> {
        loop {
            let (entries, read, is_over) = {
                let mut shared = self.shared.lock();
                let entries = shared.spool.next_entries(MAX_ENTRIES);
                shared.is_awaiting_entries = entries.is_empty();
                (entries, shared.spool.poll_read(), shared.is_ending && shared.spool.has_given_all())
            };
            let was_idle = entries.is_empty();
            if !self.give(run, first, entries).await? {
                return Ok(false);
            }
            match read {
                Some(read) => {
                    let unreadable = |error| Error::Storage(Detail::from(format!("cannot read the spool: {error}")));
                    let entries = blocking(|| read.run()).await.map_err(unreadable)?;
                    self.shared.lock().spool.handle_read(entries);
                }
                None if is_over => return Ok(true),
                None if was_idle => self.has_entries.notified().await,
                None => tokio::task::coop::consume_budget().await,
            }
        }
    }

    /// Gives the run some entries, and returns whether it had room for them. Events in a row that its policy refuses
    /// become one gap, unless they have been erased.
    async fn give(&self, run: &RelayPublisher, first: u64, entries: Vec<Entry>) -> Result<bool, Error> {
        let is_erased = |entry: &Entry| match entry {
            Entry::Event(event) => run.refusal_of(event) == Some(PublishError::Erased),
            other => *other == Entry::Erased,
        };
        let is_refused = |entry: &Entry| {
            matches!(entry, Entry::Event(event) if run.refusal_of(event).is_some()) && !is_erased(entry)
        };
        let mut entries = entries.into_iter().peekable();
        while let Some(entry) = entries.next() {
            let refusal = match &entry {
                Entry::Event(event) => match outlast_outages(|| run.publish(event.clone())).await {
                    Ok(None) => continue,
                    Ok(Some(_)) => return Ok(false),
                    Err(refusal @ (Error::OutsideGrant { .. } | Error::Invalid(_))) => Some(refusal),
                    Err(error) => return Err(error),
                },
                _ => None,
            };
            let mut count_with =
                |is_alike: &dyn Fn(&Entry) -> bool| 1 + std::iter::from_fn(|| entries.next_if(is_alike)).count() as u32;
            let dropped = match (&entry, refusal) {
                _ if is_erased(&entry) => {
                    let count = count_with(&is_erased);
                    outlast_outages(|| run.skip(move |machine, now| machine.skip_erased(count, now))).await?;
                    continue;
                }
                (_, Some(refusal)) => {
                    let count = count_with(&is_refused);
                    self.note_refusal(refusal, first + run.progress().accepted, count);
                    Some(count)
                }
                (Entry::Dropped(count), _) => Some(*count),
                _ => None,
            };
            outlast_outages(|| run.skip(move |machine, now| machine.skip(dropped, now))).await?;
        }
        Ok(true)
    }

    fn note_refusal(&self, refusal: Error, index: u64, count: u32) {
        let mut shared = self.shared.lock();
        if shared.refusal.is_none() {
            tracing::warn!(
                "a spooled event cannot be sent under the present policy, so subscribers get a gap: {refusal}"
            );
        }
        (shared.refusal, shared.refused) = (Some(refusal), shared.refused + u64::from(count));
        shared.first_loss.get_or_insert(index);
    }

    /// Passes the run's progress to the spool, until the run cannot go on.
    async fn follow(&self, run: &RelayPublisher, first: (u64, u64)) -> Result<Infallible, Error> {
        loop {
            let changed = self.handle.connections_changed.notified();
            self.note_progress(run, first);
            run.check_stopped()?;
            let _ = tokio::time::timeout(RETRY_PAUSE, changed).await;
        }
    }

    /// `lost_before` is how many events earlier runs lost, and `first` the index of this one's first entry.
    fn note_progress(&self, run: &RelayPublisher, (lost_before, first): (u64, u64)) {
        let (progress, is_connected, refusal) = (run.progress(), run.is_connected(), run.refusal());
        let mut shared = self.shared.lock();
        shared.spool.handle_acknowledged(progress.acknowledged);
        shared.spool.set_connected(is_connected);

        shared.lost = lost_before + progress.lost;
        shared.first_loss = shared.first_loss.or(progress.first_loss.map(|count| first + count));
        shared.refusal = shared.refusal.take().or(refusal);
        self.changed.notify_waiters();
    }
}

/// Repeats a call on a run for as long as it fails only for an outage.
async fn outlast_outages<T, F: Future<Output = Result<T, Error>>>(call: impl Fn() -> F) -> Result<T, Error> {
    loop {
        match call().await {
            Err(Error::Unreachable(_) | Error::LeaseEnded { .. }) => tokio::time::sleep(RETRY_PAUSE).await,
            outcome => return outcome,
        }
    }
}
