//! The task that feeds a subscription with frames from a path.

use std::sync::Arc;

use parking_lot::Mutex;
use sealbus_crypto::Stack;
use sealbus_crypto::module::Library;
use sealbus_model::{StreamId, Time};
use sealbus_net::Participant;
use sealbus_proto::wire::data::{Down, Intent, Signal, Start};
use sealbus_proto::wire::management::{Report, SubscriptionReport, ToAuthority};
use sealbus_proto::wire::snapshot::Snapshot;
use tokio::sync::mpsc;

use crate::transport::{Connection, Route};

/// Frames read ahead of the application: 1 MiB of full batches, and at worst 16 MiB.
pub(super) const READ_AHEAD: usize = 8;

/// Passes frames on until the path has sent all that was asked for, reconnecting from the last one passed on.
pub(super) async fn fetch(route: Route, mut start: Start, mut connection: Connection, frames: mpsc::Sender<Down>) {
    loop {
        let mut next = Ok(Down::Signal(connection.answer));
        let reason = loop {
            let frame = match next {
                Ok(Down::Signal(Signal::Refused(refusal))) => break route.refused(refusal).await,
                Ok(frame) => frame,
                Err(error) => break route.failed(error),
            };
            match (&frame, &mut start.bookmark) {
                (Down::Signal(Signal::Subscribed { start, .. }), bookmark) => *bookmark = Some(*start),
                (Down::Batch { resume, .. } | Down::Signal(Signal::Idle { resume: Some(resume) }), Some(bookmark)) => {
                    bookmark.offset = *resume;
                    route.note_progress();
                }
                _ => {}
            }
            let is_last = !start.follow && frame == Down::Signal(Signal::CaughtUp);
            if frames.send(frame).await.is_err() || is_last {
                return;
            }
            next = connection.inbound.receive().await;
        };
        drop(connection);
        connection = route.reopen(Intent::Subscribe(start), reason).await;
    }
}

/// Tells the authority that this process subscribes. Snapshots are read from the agent as they are needed.
pub(super) struct Listener {
    pub(super) stream: StreamId,
    pub(super) library: Arc<dyn Library>,
    pub(super) stack: Mutex<Option<Stack>>,
}

impl Participant for Listener {
    /// Compiles the newest stack's modules, so that its first batch need not wait for that.
    fn apply(&self, snapshot: &Snapshot, _: Time) -> Vec<ToAuthority> {
        let keys = snapshot.stream(self.stream).into_iter().flat_map(|access| &access.read).flat_map(|read| &read.keys);
        if let Some(newest) = keys.max_by_key(|key| key.from_policy).filter(|key| key.stack.first_added().is_some()) {
            let (modules, stack) = (snapshot.modules(Some(self.library.clone())), newest.stack.clone());
            tokio::task::spawn_blocking(move || _ = (modules.transforms(&stack), modules.authenticators(&stack)));
        }
        Vec::new()
    }

    fn describe(&self, report: &mut Report) {
        report.subscribing.push(SubscriptionReport { stream: self.stream, stack: self.stack.lock().clone() });
    }
}
