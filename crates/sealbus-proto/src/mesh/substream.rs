//! Substreams, and the order of a cell's events from one to the next.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use bytes::{Buf, BufMut, Bytes};
use sealbus_crypto::Digest;
use sealbus_crypto::mesh::{Parameters, SubscriptionKey};
use sealbus_crypto::stack::Transforms;
use sealbus_model::View;
use sealbus_model::mesh::Region;

use super::labelling::Labelling;
use crate::subscribe::Fault;
use crate::wire::mesh::{Announcement, KeyTerm, Ticket};

/// The chunks of one run that are sealed under one capsule, as described by its verified announcement.
pub struct Substream {
    pub(super) announcement: Announcement,
    pub(super) ticket: Ticket,
    /// The hash of the signed ticket, to which the capsule is tied.
    pub(super) context: Digest,
    /// The encoded announcement, as it is sent on.
    pub(super) frame: Bytes,
    /// A bit for each of this peer's virtual peers that the substream matches.
    pub(super) virtual_peers: u64,
    /// The keys to try on the capsule. `None` unless it is for this member's view.
    pub(super) term_keys: Option<Arc<TermKeys>>,
    /// Whether the resend buffer has counted its size.
    pub(super) is_buffered: AtomicBool,
    /// Whether the arrival queue has counted its size.
    pub(super) is_queued: AtomicBool,
}

/// A subscriber's keys and modules for opening the capsules of one term, and the chunks under them.
pub(super) struct TermKeys {
    pub(super) labelling: Arc<Labelling>,
    pub(super) parameters: Arc<Parameters>,
    pub(super) keys: Vec<SubscriptionKey>,
    /// The parts of the index that the subscriber is granted.
    pub(super) regions: Vec<Region>,
    pub(super) view: View,
    pub(super) transforms: Result<Transforms, Fault>,
}

impl Substream {
    pub(super) fn number(&self) -> u32 {
        self.announcement.substream
    }

    pub(super) fn term(&self) -> KeyTerm {
        KeyTerm { epoch: self.ticket.epoch, view: self.announcement.view, key_version: self.announcement.key_version }
    }
}

/// The ordering data that is sealed after a chunk's events. It keeps a cell in order from one capsule to the next,
/// without showing peers that the two are for the same cell.
#[derive(Debug, Clone, Default)]
pub(super) struct CellOrder {
    /// Each event's number in its view.
    pub(super) seqs: Vec<u64>,
    /// The number of the cell's last event before these, if its publisher remembers one.
    pub(super) previous: Option<u64>,
    /// All the cell's earlier events are in this many rounds.
    pub(super) rounds_before: u64,
}

impl CellOrder {
    pub(super) fn append_to(&self, plaintext: &mut Vec<u8>) {
        let all = [self.previous.unwrap_or(u64::MAX), self.rounds_before].into_iter().chain(self.seqs.iter().copied());
        all.for_each(|number| plaintext.put_u64(number));
    }

    /// Splits the ordering data of `count` events off the end of a chunk's plaintext. `None` if it is malformed.
    pub(super) fn take_from(plaintext: &mut Bytes, count: u32) -> Option<Self> {
        let length = usize::try_from(count).ok()?.checked_add(2)?.checked_mul(8)?;
        let mut tail = plaintext.split_off(plaintext.len().checked_sub(length)?);
        let (previous, rounds_before) = (Some(tail.get_u64()).filter(|seq| *seq != u64::MAX), tail.get_u64());
        let seqs: Vec<u64> = (0..count).map(|_| tail.get_u64()).collect();
        let is_rising = previous.iter().chain(&seqs).chain([&u64::MAX]).is_sorted_by(|one, next| one < next);
        is_rising.then_some(Self { seqs, previous, rounds_before })
    }
}
