//! Keeping logs in JetStream in step with a change that may yet fail.
//!
//! Another command may commit a change to the same stream at any time. So whatever could discard events goes by the
//! stream as it is committed just then.

use std::error::Error;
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
    /// What was committed for this log when the command began.
    before: Option<LogSettings>,
    changes: LogChanges,
}

/// What a stream asks of its log.
#[derive(PartialEq)]
struct LogSettings {
    retention: Retention,
    replicas: u8,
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
        let before = before.and_then(|before| LogSettings::of(before, setup));
        let mut log =
            PendingLog { stream: stream.clone(), setup: setup.clone(), before, changes: LogChanges::default() };
        let session = log.session(setup.carrier.replicas);
        let made = sealbus_carrier::provision(&session, member, &stream.settings.retention, &mut log.changes).await;
        self.logs.push(log);
        made
    }

    /// Passes on the outcome of a step before the commit. If that failed, the logs are first put back as they were.
    pub(in crate::commands::policy) async fn check<T>(&mut self, outcome: Result<T, Failure>) -> Result<T, Failure> {
        if outcome.is_err() {
            for log in self.logs.drain(..) {
                // The first failure is the one to report.
                let _ = log.undo(self.authority).await;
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
        for log in self.logs.iter().filter(|log| log.setup.has_log && !log.changes.is_new) {
            if let Err(error) = log.limit(self.authority).await {
                let (name, url) = (log.stream.name.local(), &log.setup.carrier.url);
                let first = || {
                    let text = format!("the change was made, but the log of {name} may lack its new limits: {error}");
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
    fn session(&self, replicas: u8) -> CarrierSession {
        let mut setup = self.setup.clone();
        setup.carrier.replicas = replicas;
        CarrierSession::new(self.stream.id, setup.into(), Arc::default())
    }

    /// What is committed for this log now. `None` if the stream does not use it.
    async fn committed(&self, authority: &Authority) -> Result<Option<LogSettings>, Box<dyn Error + Send + Sync>> {
        Ok(authority.state().await?.stream(self.stream.id).and_then(|stream| LogSettings::of(stream, &self.setup)))
    }

    /// Gives the log the limits that are committed.
    async fn limit(&self, authority: &Authority) -> Result<(), Box<dyn Error + Send + Sync>> {
        let Some(now) = self.committed(authority).await? else { return Ok(()) };
        Ok(sealbus_carrier::limit_log(&self.session(now.replicas), &now.retention).await?)
    }

    async fn undo(self, authority: &Authority) -> Result<(), Box<dyn Error + Send + Sync>> {
        let (now, session) = (self.committed(authority).await?, self.session(self.setup.carrier.replicas));
        match (self.changes.is_new, now == self.before) {
            (true, _) if now.is_none() => Ok(sealbus_carrier::delete_log(&session).await?),
            (false, true) => Ok(sealbus_carrier::restore_limits(&session, &self.changes).await?),
            _ => self.limit(authority).await,
        }
    }
}

impl LogSettings {
    /// `None` unless the stream has its log on this carrier.
    fn of(stream: &Stream, CarrierAccess { carrier, .. }: &CarrierAccess) -> Option<Self> {
        let own = stream.via().filter(|via| via.has_log)?.carrier;
        let is_same = own.jetstream_domain == carrier.jetstream_domain
            && own.servers().any(|one| carrier.servers().any(|other| other == one));
        is_same.then_some(Self { retention: stream.settings.retention, replicas: own.replicas })
    }
}
