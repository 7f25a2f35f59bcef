//! One process of a mesh: its state machine, its links, and how it behaves.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sealbus_model::{Filter, Time};
use sealbus_proto::mesh::{LinkId, Machine, Peer, Reader, Source};
use sealbus_proto::subscribe::Delivery;
use sealbus_proto::wire::management::Report;
use sealbus_proto::wire::mesh::{Frame, Issue, Message};

/// A process in the mesh, by the order in which they were started.
pub type Handle = usize;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Conduct {
    Honest,
    /// It passes on capsules and ledgers, but no batch.
    DropsBatches,
    /// It keeps its links alive, and passes on nothing of any run.
    DropsAll,
    /// It sends every capsule, batch and ledger twice.
    Repeats,
    /// It changes the last byte of every batch.
    Corrupts,
    /// Its application reads nothing.
    DoesNotRead,
    /// It does nothing, and its connections stay open, as when its machine loses power.
    Frozen,
    Dead,
}

pub(super) enum Role {
    Publisher(Box<Source>),
    Subscriber(Box<Peer>, Reader, Vec<Filter>),
}

pub(super) struct Node {
    pub(super) role: Role,
    pub(super) conduct: Conduct,
    pub(super) deliveries: Vec<(Time, Delivery)>,
    pub(super) issues: Vec<Arc<Issue>>,
    pub(super) reported: Report,
    pub(super) started_at: Time,
    pub(super) ready_at: Option<Time>,
    /// Its one-way delay to any other node is the sum of these.
    pub(super) distance: Duration,
    /// The far end of each link that is connected.
    pub(super) links: BTreeMap<LinkId, (Handle, LinkId)>,
    pub(super) is_deaf: bool,
    pub(super) revision: u64,
    pub(super) refreshed_at: Time,
    pub(super) wakes_at: Time,
}

impl Role {
    pub(super) fn machine(&mut self) -> &mut dyn Machine {
        match self {
            Self::Publisher(source) => &mut **source,
            Self::Subscriber(peer, ..) => &mut **peer,
        }
    }
}

impl Conduct {
    pub(super) fn makes_of(self, frame: Bytes) -> Vec<Bytes> {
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
