//! What a publisher or a subscription knows of its client and its stream.

use std::sync::Arc;

use sealbus_crypto::module::LoadError;
use sealbus_crypto::stack::{Layer, Unusable};
use sealbus_model::{StreamId, Time};
use sealbus_node::Agent;
use sealbus_proto::wire::snapshot::{Expiry, Snapshot};
use tokio::sync::Notify;

use crate::error::{Error, StreamUse, describe_unserved};
use crate::features::{self, Feature};
use crate::options::{ClientOptions, MeshAddresses};

/// One member's access to one stream, for publishing or for subscribing.
#[derive(Clone)]
pub(crate) struct StreamHandle {
    pub(crate) agent: Agent,
    pub(crate) stream: StreamId,
    pub(crate) usage: StreamUse,
    pub(crate) options: ClientOptions,
    pub(crate) mesh_addresses: MeshAddresses,
    /// Wakes the callers that wait for a connection to come up, fail or make progress.
    pub(crate) connections_changed: Arc<Notify>,
}

impl StreamHandle {
    pub(crate) fn is_mesh(&self) -> bool {
        self.agent.snapshot().stream(self.stream).is_some_and(|access| access.stream.mesh.is_some())
    }

    /// Whether a right holds. It is false while the authority is being asked to renew one that has ended, and an error
    /// after that.
    pub(crate) fn check_right(&self, validity: Result<(), Expiry>) -> Result<bool, Error> {
        match validity {
            Err(expiry) if !self.agent.may_renew(expiry) => Err(self.usage.expired(expiry)),
            _ => Ok(validity.is_ok()),
        }
    }

    /// Fails if the member must not begin a run, since its keys may be a revoked reader's.
    pub(crate) fn check_may_begin(&self) -> Result<(), Error> {
        if !self.agent.is_behind_recovery() {
            return Ok(());
        }
        let outage = self.agent.check_link().err().map(|error| format!(": {error}")).unwrap_or_default();
        Err(self
            .usage
            .unreachable(format!("{} has missed a revocation, and needs a new key{outage}", self.usage.member)))
    }

    /// Fails if the lease on the stream has ended.
    #[cfg(feature = "mesh")]
    pub(crate) fn check_lease(&self) -> Result<(), Expiry> {
        let snapshot = self.agent.snapshot();
        let stream = &snapshot.stream(self.stream).ok_or(Expiry::Revoked)?.stream;
        sealbus_proto::wire::snapshot::Validity::new(&snapshot, stream, None).check(self.agent.clock().now())
    }

    /// Fails if the stream, as `snapshot` has it, needs a feature that is off.
    pub(crate) fn check_features(&self, snapshot: &Snapshot) -> Result<(), Error> {
        let missing =
            snapshot.stream(self.stream).and_then(|access| features::first_missing(access, self.usage.action));
        missing.map_or(Ok(()), |feature| Err(self.usage.needs(feature)))
    }

    /// The error for a module of a publisher's stack that cannot be loaded. It names the `wasm` feature if that is why.
    pub(crate) fn module_error(&self, unusable: &Unusable) -> Error {
        let snapshot = self.agent.snapshot();
        let rights = snapshot.stream(self.stream).and_then(|access| access.publish.as_ref());
        let is_that_built_in = |layer: &Layer| layer.name == unusable.module && layer.hash.is_none();
        let is_built_in = rights.is_some_and(|rights| rights.stack.layers().iter().any(is_that_built_in));
        if Feature::Wasm.is_disabled() && unusable.obstacle == LoadError::Unsupported && !is_built_in {
            return self.usage.needs(Feature::Wasm);
        }
        self.usage.unusable(unusable)
    }

    /// When the attestation of the stream's broker ended. `None` unless it has, as far as this member knows.
    pub(crate) fn attestation_ended(&self) -> Option<Time> {
        let until = self.agent.snapshot().stream(self.stream)?.broker.as_ref()?.as_ref().ok()?.until;
        (until <= self.agent.clock().now()).then_some(until)
    }

    /// The error for a stream that gives this member no relay or broker to connect to.
    pub(crate) fn no_relay_error(&self) -> Error {
        let StreamUse { member, stream, .. } = &self.usage;
        if let Some(Err(unserved)) = self.agent.snapshot().stream(self.stream).and_then(|access| access.broker.as_ref())
        {
            return self.usage.unreachable(format!("{stream} is not being served: {}", describe_unserved(unserved)));
        }
        self.usage.unreachable(format!(
            "{stream} has no relay for {member}: one must join and run, with a port where {member} attaches"
        ))
    }
}
