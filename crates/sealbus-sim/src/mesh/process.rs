//! One process of a mesh: its state machine, its links, and how it behaves.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sealbus_model::{Filter, NodeId, Time};
use sealbus_proto::mesh::{LinkId, MeshMachine, MeshReader, MeshRun, Peer};
use sealbus_proto::subscribe::Delivery;
use sealbus_proto::wire::management::Report;
use sealbus_proto::wire::mesh::{Entry, Frame, IssuedKeys, Message};

use super::timing::Core;

/// The index of a process in the mesh, in the order in which they were started.
pub type ProcessId = usize;
/// One end of a link: a process, and its number for the link.
pub type LinkEnd = (ProcessId, LinkId);

/// The way in which a process behaves: honestly, or with one kind of fault.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Behaviour {
    Honest,
    /// Forwards capsules and ledgers, but no batch.
    DropsBatches,
    /// Keeps its links alive, and forwards nothing of any run.
    DropsAll,
    /// Sends every capsule, batch and ledger twice.
    Repeats,
    /// Changes the last byte of every batch.
    Corrupts,
    /// Runs honestly, but its application reads nothing.
    DoesNotRead,
    /// Does nothing while its connections stay open, as when its machine loses power.
    Frozen,
    /// Has exited. `Mesh::kill` also closes its connections.
    Dead,
}

/// The state machines of a process, which either publishes or subscribes.
pub(super) enum ProcessRole {
    Publisher(Box<MeshRun>),
    Subscriber(Box<Peer>, MeshReader, Vec<Filter>),
}

/// A publisher's or subscriber's process, with a record of what it has received.
pub(super) struct Process {
    pub(super) member: NodeId,
    pub(super) role: ProcessRole,
    pub(super) behaviour: Behaviour,
    pub(super) deliveries: Vec<(Time, Delivery)>,
    /// Everything that the key server has given it.
    pub(super) issues: Vec<Arc<IssuedKeys>>,
    /// The entries of the directories that it has been sent.
    pub(super) entries: Vec<Entry>,
    /// The last report that it sent to the authority.
    pub(super) reported: Report,
    pub(super) started_at: Time,
    /// When a subscriber had finished joining. `None` until then, and for a publisher.
    pub(super) ready_at: Option<Time>,
    /// Its part of a link's delay. The one-way delay between two processes is the sum of their parts.
    pub(super) distance: Duration,
    /// The far end of each link that is connected.
    pub(super) links: BTreeMap<LinkId, LinkEnd>,
    /// Whether messages from the authority are dropped before they reach it.
    pub(super) is_cut_off: bool,
    pub(super) revision: u64,
    pub(super) refreshed_at: Time,
    pub(super) wakes_at: Time,
    /// The core that runs its machine. What the machine sends leaves only when that has done its work.
    pub(super) core: Core,
    /// The core that opens capsules, which a real driver also keeps apart from forwarding.
    pub(super) reader_core: Core,
}

impl Process {
    pub(super) fn link_ids(&self) -> Vec<LinkId> {
        self.links.keys().copied().collect()
    }
}

impl ProcessRole {
    pub(super) fn machine(&mut self) -> &mut dyn MeshMachine {
        match self {
            Self::Publisher(source) => &mut **source,
            Self::Subscriber(peer, ..) => &mut **peer,
        }
    }
}

impl Behaviour {
    /// Returns the frames that a process with this behaviour sends in place of `frame`.
    pub(super) fn tamper(self, frame: Bytes) -> Vec<Bytes> {
        if matches!(self, Self::Honest | Self::DoesNotRead) {
            return vec![frame];
        }
        let decoded = Frame::decode(frame.clone()).expect("a machine's own frame");
        let is_batch = matches!(decoded, Frame::Batch(_));
        let is_of_run = is_batch || matches!(decoded, Frame::Message(Message::Capsule(_) | Message::Ledger(_)));
        match self {
            Self::DropsBatches if is_batch => Vec::new(),
            Self::DropsAll if is_of_run => Vec::new(),
            Self::Repeats if is_of_run => vec![frame.clone(), frame],
            Self::Corrupts if is_batch => {
                let mut bytes = frame.to_vec();
                bytes.last_mut().into_iter().for_each(|last| *last ^= 1);
                vec![bytes.into()]
            }
            _ => vec![frame],
        }
    }
}
