//! Running a publisher or a subscription as a peer of a mesh: its port, its links and its questions to the authority.

mod link;
mod listen;
mod node;

use std::collections::BTreeMap;
use std::sync::Arc;

use node::halt_error;
use sealbus_crypto::certificate::CertificateKey;
use sealbus_crypto::{Entropy, SystemEntropy};
use sealbus_model::{FixedBytes, Time};
use sealbus_net::{Listener, OwnedTask};
use sealbus_node::Attachment;
use sealbus_proto::mesh::{DriverAction, Halt, Introduction, LinkId, MeshMachine};
use sealbus_proto::wire::management::ToAuthority;
use sealbus_proto::wire::snapshot::Snapshot;
use tokio::sync::mpsc;

use crate::error::Error;
use crate::handle::StreamHandle;

pub(crate) use node::MeshNode;

/// A peer with its port open and its tasks running. It leaves the mesh when this is dropped.
pub(crate) struct RunningNode<M> {
    pub(crate) node: Arc<MeshNode<M>>,
    _attachment: Attachment,
    _task: OwnedTask,
}

impl<M: MeshMachine + 'static> RunningNode<M> {
    /// Opens the port, makes the state machine with `begin`, and starts to drive it.
    pub(crate) async fn start(
        handle: StreamHandle,
        begin: impl FnOnce(Introduction, &Snapshot, Time) -> Result<M, Halt>,
    ) -> Result<Self, Error> {
        let (agent, link_key) = (handle.agent.clone(), CertificateKey::generate(&mut SystemEntropy));
        let (listener, address) = listen::open(&handle).await?;
        while !handle.check_right(handle.check_lease())? {
            tokio::time::sleep(sealbus_proto::mesh::TICK).await;
        }
        let (member, nonce) = (agent.identity().id, FixedBytes(SystemEntropy.id()));
        let introduction = Introduction { member, stream: handle.stream, nonce, address, link_keys: link_key.public() };
        let machine =
            begin(introduction, &agent.snapshot(), agent.clock().now()).map_err(|halt| halt_error(&handle, halt))?;
        let node = Arc::new(MeshNode::new(machine, handle, link_key));
        Ok(Self { _attachment: agent.attach(node.clone()), _task: OwnedTask::spawn(run(node.clone(), listener)), node })
    }
}

/// Polls the machine, carries out what it asks for, and accepts links from other peers.
async fn run<M: MeshMachine + 'static>(node: Arc<MeshNode<M>>, listener: Listener) {
    let (mut links, (sender, mut authenticated)) = (BTreeMap::<LinkId, OwnedTask>::new(), mpsc::channel(1));
    let mut listening = std::pin::pin!(listener.run(|stream, permit| {
        let (node, sender) = (node.clone(), sender.clone());
        async move {
            if let Ok(accepted) = link::accept(node, stream).await {
                let _ = sender.send(accepted).await;
            }
            drop(permit);
        }
    }));
    loop {
        let (wait, actions) = node.with(|machine, now| {
            let wait = machine.poll(now);
            links.retain(|link, _| machine.base().has_link(*link));
            (wait, machine.base().take_actions())
        });
        for action in actions {
            match action {
                DriverAction::Dial(link, contact) => {
                    _ = links.insert(link, OwnedTask::spawn(link::dial(node.clone(), link, contact)))
                }
                DriverAction::Ask(question) => node.handle.agent.send(vec![ToAuthority::Mesh(question)]),
                DriverAction::Refresh => node.handle.agent.refresh_soon(),
                DriverAction::Report => node.handle.agent.report_soon(),
                DriverAction::Unreachable(contact) => tracing::warn!(
                    "cannot reach the peer of {} at {}, so it may miss events; if it is running, check the \
                     address that it advertises",
                    node.handle.usage.stream,
                    contact.address.escape_debug()
                ),
            }
        }
        node.polled.notify_waiters();
        tokio::select! {
            () = node.poll_soon.notified() => {}
            () = tokio::time::sleep(wait) => {}
            () = &mut listening => {}
            Some((stream, peer)) = authenticated.recv() => {
                if let Some(link) = node.with(|machine, now| machine.base().accept(peer, now)) {
                    links.insert(link, OwnedTask::spawn(link::run(node.clone(), link, Ok(stream))));
                }
            }
        }
    }
}
