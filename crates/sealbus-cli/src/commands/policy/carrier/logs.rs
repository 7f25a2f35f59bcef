//! Keeping logs in JetStream in step with a change that may yet fail.
//!
//! Another command may commit a change to the same stream at any time. So whatever could discard events goes by the
//! stream as it is committed just then.

use std::error::Error;
use std::io;
use std::sync::Arc;

use sealbus_authority::Stream;
use sealbus_carrier::{CarrierSession, LogChanges};
use sealbus_proto::wire::carrier::{Carrier, CarrierAccess};
use sealbus_proto::wire::snapshot::Retention;
use sealbus_server::authority::Authority;

use crate::failure::{Exit, Failure};

type BoxError = Box<dyn Error + Send + Sync>;

/// The logs that have been made, or given more room, for a change that is not yet committed.
pub(in crate::commands::policy) struct PendingLogs<'a> {
    authority: &'a Authority,
    logs: Vec<PendingLog>,
}

struct PendingLog {
    /// The stream as it would be.
    stream: Stream,
    setup: CarrierAccess,
    /// The stream as it was when the command began, unless it is new.
    before: Option<Stream>,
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
        let before = before.cloned();
        let mut log =
            PendingLog { stream: stream.clone(), setup: setup.clone(), before, changes: LogChanges::default() };
        let session = log.session(setup.carrier.replicas);
        let made = sealbus_carrier::provision(&session, member, &stream.settings.retention, &mut log.changes).await;
        self.logs.push(log);
        made
    }

    /// Passes on the outcome of a step before the commit. If that failed, the logs are first put back as they were.
    /// Those of existing streams are left alone if the store cannot say what is committed.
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
        if outcome.as_ref().is_err_and(|failure| failure.may_have_committed) {
            return outcome;
        }
        let committed = self.check(outcome).await?;
        let mut failure = None;
        for log in self.logs.iter().filter(|log| log.setup.has_log) {
            if let Err(error) = log.limit(self.authority).await {
                let (name, url) = (log.stream.name.local(), &log.setup.carrier.url);
                let first = || {
                    let text = format!("the change was made, but the log of {name} may lack its new limits: {error}");
                    Failure::new(Exit::Unreachable, text)
                };
                let remedy = format!("once JetStream and the store answer, run: sealbus stream set {name} --via {url}");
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

    /// Whether a stream on that carrier is known to have this log. A server under another name is not recognised.
    fn is_on(&self, other: &Carrier) -> bool {
        let own = &self.setup.carrier;
        own.jetstream_domain == other.jetstream_domain && own.servers().any(|one| other.servers().any(|two| two == one))
    }

    /// Where the stream has its log and what it keeps, as that is committed now.
    async fn committed(&self, authority: &Authority) -> Result<Option<(Carrier, Retention)>, BoxError> {
        let state = authority.state().await?;
        Ok(state.stream(self.stream.id).and_then(|stream| Some((log_carrier(stream)?, stream.settings.retention))))
    }

    /// Gives the log the limits that are committed.
    async fn limit(&self, authority: &Authority) -> Result<(), BoxError> {
        let now = self.committed(authority).await?.filter(|(carrier, _)| self.is_on(carrier));
        let Some((carrier, retention)) = now else { return Ok(()) };
        Ok(sealbus_carrier::limit_log(&self.session(carrier.replicas), &retention).await?)
    }

    async fn undo(self, authority: &Authority) -> Result<(), BoxError> {
        // No other command knows the id of a new stream.
        let now = if self.before.is_some() { self.committed(authority).await? } else { None };
        let (carrier, retention) = now.unzip();
        let session = self.session(carrier.as_ref().unwrap_or(&self.setup.carrier).replicas);
        let undoing = match carrier.zip(retention.as_ref()) {
            _ if !self.changes.is_new => sealbus_carrier::restore_limits(&session, &self.changes, retention.as_ref()),
            Some((carrier, retention)) if self.is_on(&carrier) => sealbus_carrier::limit_log(&session, retention),
            // The stream has moved meanwhile, perhaps to this server under another name.
            Some((carrier, _))
                if self.before.as_ref().and_then(log_carrier).is_none_or(|old| old.url != carrier.url) =>
            {
                return Ok(());
            }
            _ => sealbus_carrier::delete_log(&session),
        };
        Ok(undoing.await?)
    }
}

/// The carrier that has the stream's log, if any does.
fn log_carrier(stream: &Stream) -> Option<Carrier> {
    stream.via().filter(|via| via.has_log).map(|via| via.carrier)
}
