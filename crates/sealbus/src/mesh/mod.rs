//! Running a publisher or a subscription as a peer of a mesh: its port, its links and its questions to the authority.

mod link;
mod port;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
pub(crate) use port::Port;
use sealbus_crypto::certificate::CertificateKey;
use sealbus_crypto::{Entropy, SystemEntropy};
use sealbus_model::{FixedBytes, Time};
use sealbus_net::{Listener, OwnedTask};
use sealbus_node::{Attachment, Participant};
use sealbus_proto::mesh::{DriverAction, Halt, Introduction, LinkId, Machine};
use sealbus_proto::wire::management::{Report, ToAuthority};
use sealbus_proto::wire::mesh::Answer;
use sealbus_proto::wire::snapshot::{Expiry, Snapshot};
use tokio::sync::{Notify, mpsc};
use tokio::time::Instant;

use crate::Error;
use crate::transport::{FIRST_CONNECTION_LIMIT, OUTAGE_LIMIT, Target};

pub(crate) struct Node<M> {
    machine: Mutex<M>,
    pub(crate) target: Target,
    link_key: CertificateKey,
    poll_soon: Notify,
    /// Wakes all who wait for the machine to change.
    pub(crate) polled: Notify,
}

/// The peer leaves the mesh when this is dropped.
pub(crate) struct Running<M> {
    pub(crate) node: Arc<Node<M>>,
    _attachment: Attachment,
    _task: OwnedTask,
}

impl<M: Machine + 'static> Running<M> {
    pub(crate) async fn start(
        target: Target,
        begin: impl FnOnce(Introduction, &Snapshot, Time) -> Result<M, Halt>,
    ) -> Result<Self, Error> {
        let (agent, link_key) = (target.agent.clone(), CertificateKey::generate(&mut SystemEntropy));
        let (listener, address) = target.port.open(&agent).await?;
        let (member, nonce) = (agent.identity().id, FixedBytes(SystemEntropy.id()));
        let introduction = Introduction { member, stream: target.stream, nonce, address, link_keys: link_key.public() };
        let machine =
            begin(introduction, &agent.snapshot(), agent.clock().now()).map_err(|halt| halted(&target, halt))?;
        let (poll_soon, polled) = Default::default();
        let node = Arc::new(Node { machine: Mutex::new(machine), target, link_key, poll_soon, polled });
        Ok(Self { _attachment: agent.attach(node.clone()), _task: OwnedTask::spawn(node.clone().run(listener)), node })
    }
}

impl<M: Machine> Node<M> {
    pub(crate) fn with<T>(&self, work: impl FnOnce(&mut M, Time) -> T) -> T {
        work(&mut self.machine.lock(), self.target.agent.clock().now())
    }

    /// For work after which the machine may have something to do.
    pub(crate) fn change<T>(&self, work: impl FnOnce(&mut M, Time) -> T) -> T {
        let outcome = self.with(work);
        self.poll_soon();
        outcome
    }

    pub(crate) fn poll_soon(&self) {
        self.poll_soon.notify_one();
    }

    /// The caller may exit on this error, and `revoke` should first learn that the peer has stopped.
    pub(crate) async fn give_up(&self, halt: Halt) -> Error {
        if !matches!(halt, Halt::OutOfKeys(_) | Halt::Expired(Expiry::LeaseEnded(_))) {
            let _ = self.target.agent.refresh().await;
        }
        halted(&self.target, halt)
    }

    /// Waits for `is_done`. While `needs_authority`, that has only so long.
    pub(crate) async fn wait_until(
        &self,
        is_done: impl Fn(&mut M) -> bool,
        needs_authority: impl Fn(&mut M, Time) -> bool,
    ) -> Result<(), Error> {
        let mut waiting_since = Instant::now();
        loop {
            let polled = self.polled.notified();
            let standing = self.with(|machine, now| {
                let is_new = machine.base().certificate().is_none();
                (!is_done(machine)).then(|| (machine.base().check(now), needs_authority(machine, now), is_new))
            });
            match standing {
                None => return Ok(()),
                Some((Err(halt), ..)) => return Err(self.give_up(halt).await),
                Some((_, false, _)) => waiting_since = Instant::now(),
                Some((_, true, is_new)) => self.check_patience(waiting_since.elapsed(), is_new)?,
            }
            polled.await;
        }
    }

    fn check_patience(&self, waited: Duration, is_new: bool) -> Result<(), Error> {
        let cause = match self.target.agent.check_link() {
            Err(error) if waited >= if is_new { FIRST_CONNECTION_LIMIT } else { OUTAGE_LIMIT } => error.to_string(),
            Ok(()) if waited >= 2 * OUTAGE_LIMIT => "the authority or the other peers have not answered".into(),
            _ => return Ok(()),
        };
        Err(Error::Unreachable(format!(
            "{} is a mesh, which needs its authority for keys: {cause}",
            self.target.purpose.stream
        )))
    }
}

impl<M: Machine + 'static> Node<M> {
    async fn run(self: Arc<Self>, listener: Listener) {
        let (mut links, (sender, mut authenticated)) = (BTreeMap::<LinkId, OwnedTask>::new(), mpsc::channel(1));
        let mut listening = std::pin::pin!(listener.run(|stream, permit| {
            let (node, sender) = (self.clone(), sender.clone());
            async move {
                if let Ok(accepted) = node.handshake(stream).await {
                    let _ = sender.send(accepted).await;
                }
                drop(permit);
            }
        }));
        loop {
            let (wait, actions) = self.with(|machine, now| {
                let wait = machine.poll(now);
                links.retain(|link, _| machine.base().has_link(*link));
                (wait, machine.base().take_actions())
            });
            for action in actions {
                match action {
                    DriverAction::Dial(link, contact) => {
                        _ = links.insert(link, OwnedTask::spawn(self.clone().dial(link, contact)))
                    }
                    DriverAction::Ask(question) => self.target.agent.tell(vec![ToAuthority::Mesh(question)]),
                    DriverAction::Refresh => self.target.agent.refresh_soon(),
                    DriverAction::Report => self.target.agent.report_soon(),
                    DriverAction::Unreachable(contact) => tracing::warn!(
                        "cannot reach the peer of {} at {}, so it may miss events; if it is running, check the \
                         address that it advertises",
                        self.target.purpose.stream,
                        contact.address.escape_debug()
                    ),
                }
            }
            self.polled.notify_waiters();
            tokio::select! {
                () = self.poll_soon.notified() => {}
                () = tokio::time::sleep(wait) => {}
                () = &mut listening => {}
                Some((stream, peer)) = authenticated.recv() => {
                    if let Some(link) = self.with(|machine, now| machine.base().accept(peer, now)) {
                        links.insert(link, OwnedTask::spawn(self.clone().run_link(link, Ok(stream))));
                    }
                }
            }
        }
    }
}

impl<M: Machine> Participant for Node<M> {
    fn apply(&self, snapshot: &Snapshot, _: Time) -> Vec<ToAuthority> {
        self.change(|machine, now| machine.update(snapshot, now));
        Vec::new()
    }

    fn describe(&self, report: &mut Report) {
        self.machine.lock().describe(report);
    }

    fn hear(&self, answer: &Answer) {
        self.change(|machine, now| machine.hear(answer, now));
    }
}

fn halted(target: &Target, halt: Halt) -> Error {
    let (member, stream) = (&target.purpose.member, &target.purpose.stream);
    match halt {
        Halt::Expired(expiry) => target.purpose.lapsed(expiry),
        Halt::Narrowed => Error::Revoked(format!(
            "{member}'s grants to publish on {stream} were narrowed, which in a mesh ends a run; a new one can begin"
        )),
        Halt::OutOfKeys(at) => Error::Unreachable(format!(
            "the keys for {stream} ran out at {at}, and the authority cannot be reached for more"
        )),
        Halt::Changed => Error::Invalid(format!("{stream} has changed its mode or its index; begin again")),
        Halt::Refused(refusal) => Error::NotAdmitted(format!("{member} gets no keys for {stream}: {refusal}")),
    }
}
