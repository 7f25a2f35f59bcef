//! Keeping logs in JetStream in step with a change that may yet fail.

use std::io;
use std::sync::Arc;

use sealbus_authority::Stream;
use sealbus_carrier::{CarrierSession, LogChanges};
use sealbus_proto::wire::carrier::CarrierAccess;
use sealbus_proto::wire::snapshot::Retention;
use sealbus_server::authority::Authority;

use crate::failure::{Exit, Failure};

/// The logs that have been made, or given more room, for a change that is not yet committed.
pub(in crate::commands::policy) struct PendingLogs<'a> {
    authority: &'a Authority,
    logs: Vec<PendingLog>,
}

struct PendingLog {
    /// The stream as it would be.
    stream: Stream,
    setup: CarrierAccess,
    /// The present retention, if members already write to this carrier, and so to a lost log once it is made again.
    in_use: Option<Retention>,
    changes: LogChanges,
}

impl<'a> PendingLogs<'a> {
    pub(in crate::commands::policy) fn new(authority: &'a Authority) -> Self {
        Self { authority, logs: Vec::new() }
    }

    /// Makes the stream's log ready, without discarding anything.
    pub(super) async fn provision(
        &mut self,
        stream: &Stream,
        before: Option<&Stream>,
        setup: &CarrierAccess,
        member: &CarrierSession,
    ) -> io::Result<()> {
        let is_same = |old: &CarrierAccess| {
            old.carrier.jetstream_domain == setup.carrier.jetstream_domain
                && old.carrier.servers().any(|one| setup.carrier.servers().any(|new| new == one))
        };
        let before = before.filter(|before| before.via().is_some_and(|old| old.has_log && is_same(&old)));
        let in_use = before.map(|before| before.settings.retention);
        let mut log =
            PendingLog { stream: stream.clone(), setup: setup.clone(), in_use, changes: LogChanges::default() };
        let made =
            sealbus_carrier::provision(&log.session(), member, &stream.settings.retention, &mut log.changes).await;
        self.logs.push(log);
        made
    }

    /// Passes on the outcome of a step before the commit. If that failed, the logs are first put back as they were.
    pub(in crate::commands::policy) async fn check<T>(&mut self, outcome: Result<T, Failure>) -> Result<T, Failure> {
        if outcome.is_err() && !self.logs.is_empty() {
            // Another command may have made the same change meanwhile.
            let state = self.authority.state().await.ok();
            let is_wanted = |log: &PendingLog| {
                let now = state.as_ref().and_then(|state| state.stream(log.stream.id));
                now.is_some_and(|now| {
                    now.via() == log.stream.via() && now.settings.retention == log.stream.settings.retention
                })
            };
            for log in self.logs.drain(..).filter(|log| !is_wanted(log)) {
                // The first failure is the one to report.
                let _ = log.undo().await;
            }
        }
        outcome
    }

    /// Passes on the outcome of the commit, and gives the logs the limits that then hold.
    pub(in crate::commands::policy) async fn conclude<T>(mut self, outcome: Result<T, Failure>) -> Result<T, Failure> {
        // A database that did not answer may have committed.
        if outcome.as_ref().is_err_and(|failure| failure.exit == Exit::Unreachable) {
            return outcome;
        }
        let committed = self.check(outcome).await?;
        let mut failure = None;
        for log in self.logs.iter().filter(|log| !log.changes.is_new) {
            if let Err(error) = sealbus_carrier::limit_log(&log.session(), &log.stream.settings.retention).await {
                let (name, url) = (log.stream.name.local(), &log.setup.carrier.url);
                let first = || {
                    let text = format!("the change was made, but the log of {name} may keep its wider limits: {error}");
                    Failure::new(Exit::Unreachable, text)
                };
                let remedy = format!("once JetStream answers, run: sealbus stream set {name} --via {url}");
                failure = Some(failure.unwrap_or_else(first).help(remedy));
            }
        }
        failure.map_or(Ok(committed), Err)
    }
}

impl PendingLog {
    fn session(&self) -> CarrierSession {
        CarrierSession::new(self.stream.id, self.setup.clone().into(), Arc::default())
    }

    async fn undo(self) -> io::Result<()> {
        match (self.changes.is_new, &self.in_use) {
            (true, None) => sealbus_carrier::delete_log(&self.session()).await,
            (true, Some(retention)) => sealbus_carrier::limit_log(&self.session(), retention).await,
            (false, _) => sealbus_carrier::restore_limits(&self.session(), &self.changes).await,
        }
    }
}
