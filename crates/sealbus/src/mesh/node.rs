//! A mesh peer's state machine, and how tasks and callers use it and wait for it.

use std::time::Duration;

use parking_lot::Mutex;
use sealbus_crypto::certificate::CertificateKey;
use sealbus_model::Time;
use sealbus_node::Participant;
use sealbus_proto::mesh::{Halt, MeshMachine};
use sealbus_proto::wire::management::{Report, ToAuthority};
use sealbus_proto::wire::mesh::KeyServerReply;
use sealbus_proto::wire::snapshot::{Expiry, Snapshot};
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::error::{Detail, Error, StreamUse};
use crate::handle::StreamHandle;
use crate::options::ClientOptions;

/// One peer of a mesh: a publisher's or a subscriber's state machine, shared among its tasks.
pub(crate) struct MeshNode<M> {
    machine: Mutex<M>,
    pub(crate) handle: StreamHandle,
    /// The key of the certificate with which this peer authenticates its links.
    pub(super) link_key: CertificateKey,
    /// Wakes the task that polls the machine.
    pub(super) poll_soon: Notify,
    /// Wakes all who wait for the machine to change.
    pub(crate) polled: Notify,
}

impl<M: MeshMachine> MeshNode<M> {
    pub(super) fn new(machine: M, handle: StreamHandle, link_key: CertificateKey) -> Self {
        Self { machine: Mutex::new(machine), handle, link_key, poll_soon: Notify::new(), polled: Notify::new() }
    }

    /// Runs `work` on the locked machine, with the time.
    pub(crate) fn with<T>(&self, work: impl FnOnce(&mut M, Time) -> T) -> T {
        work(&mut self.machine.lock(), self.handle.agent.clock().now())
    }

    /// Like `with`, for work after which the machine must be polled.
    pub(crate) fn change<T>(&self, work: impl FnOnce(&mut M, Time) -> T) -> T {
        let outcome = self.with(work);
        self.poll_soon();
        outcome
    }

    pub(crate) fn poll_soon(&self) {
        self.poll_soon.notify_one();
    }

    /// Tells the authority that the peer has stopped, and returns the error for `halt`. The caller may exit on that
    /// error, and `revoke` would then wait in vain for this peer's report.
    pub(crate) async fn stop_error(&self, halt: Halt) -> Error {
        if !matches!(halt, Halt::OutOfKeys(_) | Halt::Expired(Expiry::LeaseEnded(_))) {
            let _ = self.handle.agent.refresh().await;
        }
        halt_error(&self.handle, halt)
    }

    /// Waits for `is_done`. Fails if the peer halts, or if `needs_authority` stays true past the timeout.
    pub(crate) async fn wait_until(
        &self,
        is_done: impl Fn(&mut M) -> bool,
        needs_authority: impl Fn(&mut M, Time) -> bool,
    ) -> Result<(), Error> {
        let mut waiting_since = Instant::now();
        loop {
            let polled = self.polled.notified();
            let status = self.with(|machine, now| {
                let is_new = machine.base().certificate().is_none();
                (!is_done(machine)).then(|| (machine.base().check(now), needs_authority(machine, now), is_new))
            });
            match status {
                None => return Ok(()),
                Some((Err(Halt::Expired(expiry)), ..)) if self.handle.agent.may_renew(expiry) => {}
                Some((Err(halt), ..)) => return Err(self.stop_error(halt).await),
                Some((_, false, _)) => waiting_since = Instant::now(),
                Some((_, true, is_new)) => self.check_timeout(waiting_since.elapsed(), is_new)?,
            }
            polled.await;
        }
    }

    fn check_timeout(&self, waited: Duration, is_new: bool) -> Result<(), Error> {
        let ClientOptions { connect_timeout, outage_timeout, .. } = self.handle.options;
        let usage = &self.handle.usage;
        let message = |cause: &str| format!("{} is a mesh, which needs its authority for keys: {cause}", usage.stream);
        match self.handle.agent.check_link() {
            Err(error) if waited >= if is_new { connect_timeout } else { outage_timeout } => {
                let address = self.handle.agent.authority_addresses().join(", ");
                Err(usage
                    .unreachable(Detail::from(message(&error.to_string())).with_address(address).with_cause(error)))
            }
            Ok(()) if waited >= 2 * outage_timeout => {
                Err(usage.unreachable(message("the authority or the other peers have not answered")))
            }
            _ => Ok(()),
        }
    }
}

impl<M: MeshMachine> Participant for MeshNode<M> {
    fn apply(&self, snapshot: &Snapshot, _: Time) -> Vec<ToAuthority> {
        self.change(|machine, now| machine.update(snapshot, now));
        Vec::new()
    }

    fn describe(&self, report: &mut Report) {
        self.machine.lock().describe(report);
    }

    fn handle_answer(&self, answer: &KeyServerReply) {
        self.change(|machine, now| machine.handle_answer(answer, now));
    }
}

/// The error for a peer that cannot go on.
pub(super) fn halt_error(handle: &StreamHandle, halt: Halt) -> Error {
    let usage @ StreamUse { member, stream, .. } = &handle.usage;
    match halt {
        Halt::Expired(expiry) => usage.expired(expiry),
        Halt::Narrowed => usage.revoked(format!(
            "{member}'s grants to publish on {stream} were narrowed, which in a mesh ends a run; a new one can begin"
        )),
        Halt::OutOfKeys(at) => usage.unreachable(format!(
            "the keys for {stream} ran out at {at}, and the authority cannot be reached for more"
        )),
        Halt::Changed => usage.invalid(format!("{stream} has changed its mode or its index; begin again")),
        Halt::Refused(refusal) => usage.not_admitted(format!("{member} gets no keys for {stream}: {refusal}")),
    }
}
