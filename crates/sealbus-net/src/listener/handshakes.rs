//! The driver of a listener's limit on handshakes in progress.

use std::collections::BTreeMap;
use std::time::Duration;

use sealbus_proto::relay::{HandshakeStep, Handshakes};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::task::AbortHandle;

use crate::steady_time;

/// A slot for one handshake. Drop it once the peer has authenticated.
#[derive(Debug)]
pub struct HandshakePermit {
    number: u64,
    ended: mpsc::UnboundedSender<u64>,
}

impl Drop for HandshakePermit {
    fn drop(&mut self) {
        let _ = self.ended.send(self.number);
    }
}

/// A listener's handshakes, with the tasks that make them.
pub(super) struct HandshakeTasks {
    pub(super) machine: Handshakes<TcpStream>,
    tasks: BTreeMap<u64, AbortHandle>,
    /// The numbers of the permits that have been dropped. It holds at most one for each task.
    ended: (mpsc::UnboundedSender<u64>, mpsc::UnboundedReceiver<u64>),
}

impl HandshakeTasks {
    pub(super) fn new(machine: Handshakes<TcpStream>) -> Self {
        Self { machine, tasks: BTreeMap::new(), ended: mpsc::unbounded_channel() }
    }

    /// Waits until a connection may begin its handshake. Pass its task to `track`. Safe to cancel.
    pub(super) async fn next(&mut self) -> (u64, TcpStream, HandshakePermit) {
        loop {
            // A connection that has authenticated must not be aborted.
            while let Ok(number) = self.ended.1.try_recv() {
                self.end(number);
            }
            match self.machine.poll(steady_time()) {
                HandshakeStep::Begin(number, stream) => {
                    return (number, stream, HandshakePermit { number, ended: self.ended.0.clone() });
                }
                HandshakeStep::Abort(number) => self.tasks.remove(&number).iter().for_each(AbortHandle::abort),
                HandshakeStep::Wait(wait) => {
                    let ended = tokio::time::timeout(wait.unwrap_or(Duration::MAX), self.ended.1.recv()).await;
                    ended.into_iter().flatten().for_each(|number| self.end(number));
                }
            }
        }
    }

    pub(super) fn track(&mut self, number: u64, task: AbortHandle) {
        self.tasks.insert(number, task);
    }

    /// A handshake whose task goes on counts as a success.
    fn end(&mut self, number: u64) {
        let has_succeeded = self.tasks.remove(&number).is_some_and(|task| !task.is_finished());
        self.machine.handle_end(number, has_succeeded, steady_time());
    }
}
