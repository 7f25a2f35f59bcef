//! A relay's live copy of a stream that comes from a neighbour, which its downstream connections share.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use sealbus_model::NodeId;
use sealbus_net::OwnedTask;
use sealbus_proto::relay::Mirror;
use sealbus_proto::wire::data::RelayError;
use tokio::sync::{Notify, watch};

/// A stream's mirrors, each under the chain of upstream relays that feeds it.
pub(super) type Mirrors = Mutex<BTreeMap<Vec<NodeId>, Weak<MirrorHandle>>>;

/// A mirror with the task that fills it, which runs for as long as any follower holds this.
pub(super) struct MirrorHandle {
    pub(super) shared: Arc<SharedMirror>,
    pub(super) _task: OwnedTask,
}

/// The state that a mirror's followers share with the task that fills it.
pub(super) struct SharedMirror {
    pub(super) machine: Mutex<Mirror>,
    /// Why the task ended, once it has.
    pub(super) failure: OnceLock<RelayError>,
    /// Wakes followers.
    pub(super) updates: watch::Sender<()>,
    /// Wakes the task that fetches.
    pub(super) wanted: Notify,
}

/// A guard that keeps one downstream connection registered with a mirror.
pub(super) struct MirrorFollower {
    pub(super) mirror: Arc<MirrorHandle>,
    pub(super) id: u64,
}

impl Drop for MirrorFollower {
    fn drop(&mut self) {
        self.mirror.shared.machine.lock().remove_follower(self.id);
        self.mirror.shared.wanted.notify_one();
    }
}
