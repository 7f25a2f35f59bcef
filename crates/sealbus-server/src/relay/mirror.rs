//! A relay's live copy of a stream that comes from a neighbour, and its followers' hold on it.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use sealbus_net::OwnedTask;
use sealbus_proto::relay::Mirror;
use sealbus_proto::wire::data::RelayError;
use tokio::sync::{Notify, watch};

/// It fetches for as long as anyone follows it.
pub(super) struct MirrorHandle {
    pub(super) shared: Arc<SharedMirror>,
    pub(super) _task: OwnedTask,
}

pub(super) struct SharedMirror {
    pub(super) machine: Mutex<Mirror>,
    pub(super) failure: OnceLock<RelayError>,
    /// Wakes followers.
    pub(super) changed: watch::Sender<()>,
    /// Wakes the task that fetches.
    pub(super) wanted: Notify,
}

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
