//! What the tasks of one MQTT gateway share.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use sealbus::Client;
use sealbus_model::{StreamName, Time, View};
use tokio::sync::{Notify, Semaphore};

use super::access::AccessControl;
use super::hub::{Coverage, Hub};
use crate::throttle::Throttle;

/// How often a gateway that has only one of its two grants asks for the other.
pub(super) const GRANT_RETRY_INTERVAL: Duration = Duration::from_secs(5);

/// The state that a gateway's connections, uplink and downlink share.
pub(super) struct GatewayContext {
    pub(super) client: Client,
    pub(super) name: StreamName,
    /// The stream's name as this member writes it.
    pub(super) stream: String,
    /// Locked before `hub`, where both are needed.
    pub(super) access: Mutex<AccessControl>,
    pub(super) hub: Mutex<Hub>,
    /// Notified when the uplink empties the hub's queue.
    pub(super) has_uplink_room: Notify,
    /// Permits for checking passwords, which keep a flood of wrong ones from taking every core.
    pub(super) hashing: Arc<Semaphore>,
    pub(super) warnings: Throttle,
}

impl GatewayContext {
    /// The time by the authority's clock, on which gateways agree when a message expires.
    pub(super) fn now(&self) -> Time {
        self.client.internal_agent().clock().now()
    }

    /// Locks the hub, and first gives it the member's present grants to subscribe, and any erasures.
    pub(super) fn hub_with_current_grants(&self) -> MutexGuard<'_, Hub> {
        let mut hub = self.hub.lock();
        hub.set_coverage(coverage(&self.client, &self.name), self.now());
        let snapshot = self.client.internal_agent().snapshot();
        snapshot
            .stream_named(&self.name)
            .and_then(|access| access.read.as_ref())
            .inspect(|read| hub.apply_erasures(read));
        hub
    }
}

/// What the member's grants to subscribe cover, or `None` if it has none. A grant that expires ends the subscription at
/// once, and only the next snapshot says what other grants still cover.
pub(super) fn coverage(client: &Client, stream: &StreamName) -> Option<Coverage> {
    Coverage::of(client.internal_agent().snapshot().stream_named(stream)?.read.as_ref()?)
}

/// The events that the member may publish, or `None` if it has no grant to publish.
pub(super) fn publish_grant(client: &Client, stream: &StreamName) -> Option<View> {
    Some(client.internal_agent().snapshot().stream_named(stream)?.publish.as_ref()?.allowed.clone())
}
