//! Answering joins in batches. Joins that come together share a transaction, since each transaction waits for the disk.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;

use sealbus_authority::{Draft, LinkKey};
use sealbus_net::OwnedTask;
use sealbus_net::noise::DialError;
use sealbus_proto::wire::management::{HandshakeError, JoinReply, JoinRequest};
use tokio::sync::{mpsc, oneshot};

use super::handle::Authority;

/// A transaction holds several copies of each of its pads.
const MAX_AT_ONCE: usize = 32;

/// The queue of joins that wait for a transaction, and the task that commits them.
pub(super) struct JoinQueue {
    steps: mpsc::Sender<JoinStep>,
    _task: OwnedTask,
}

/// One of a join's two steps: answering its request, or confirming it when the node first connects.
struct JoinStep {
    key: LinkKey,
    /// `None` for a confirmation.
    request: Option<JoinRequest>,
    outcome: oneshot::Sender<Result<Option<JoinReply>, HandshakeError>>,
}

impl JoinQueue {
    pub(super) fn start(authority: Arc<Authority>) -> Self {
        let (steps, mut queue) = mpsc::channel::<JoinStep>(MAX_AT_ONCE);
        let _task = OwnedTask::spawn(async move {
            let mut waiting = Vec::new();
            while queue.recv_many(&mut waiting, MAX_AT_ONCE).await > 0 {
                // A step that is refused leaves the draft as it was.
                let decide = |draft: &mut Draft<'_>| {
                    let take = |JoinStep { key, request, .. }: &JoinStep| match request {
                        Some(request) => draft.answer_join(key, request).map(Some),
                        None => draft.confirm_join(key).map(|()| None),
                    };
                    Ok::<Vec<_>, Infallible>(waiting.iter().map(take).collect())
                };
                let nodes: Vec<_> = waiting.iter().map(|step| step.key.greeting.node).collect();
                let outcomes =
                    authority.change_with_pads(&nodes, decide).await.inspect_err(|error| tracing::error!("{error}"));
                let outcomes = outcomes.into_iter().flatten().flat_map(|committed| committed.outcome);
                waiting.drain(..).zip(outcomes).for_each(|(step, outcome)| _ = step.outcome.send(outcome));
            }
        });
        Self { steps, _task }
    }

    /// Answers a join if there is a request, and otherwise confirms it, in which case there is no reply.
    pub(super) async fn step(
        &self,
        key: &LinkKey,
        request: Option<JoinRequest>,
    ) -> Result<Option<JoinReply>, DialError> {
        let (outcome, decided) = oneshot::channel();
        let _ = self.steps.send(JoinStep { key: key.clone(), request, outcome }).await;
        Ok(decided.await.map_err(|_| io::Error::other("the join could not be stored"))??)
    }
}
