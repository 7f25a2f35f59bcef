//! Cutting a run into batches and rounds, and counting what has been acknowledged.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sealbus_crypto::batch::{Batch, BatchHeader, BatchKind, Chunk, MAX_CHUNKS, MAX_SEALED_BYTES};
use sealbus_crypto::mesh::Signer;
use sealbus_crypto::stack::Signers;
use sealbus_model::{NodeId, StreamId, Time};

use super::period::KeyPeriod;
use crate::mesh::limits::HEARTBEAT;
use crate::mesh::pseudonym::run_of;
use crate::mesh::resend::{BufferedContent, BufferedItem, ResendBuffer};
use crate::mesh::substream::Substream;
use crate::publish::limits::{CHUNK_OVERHEAD_BYTES, FULL_BATCH_BYTES, SIGNING_GAP};
use crate::wire::mesh::{Ledger, Message, Signed};

/// Past this many unacknowledged bytes the publisher waits.
const WINDOW_BYTES: usize = 8 << 20;
/// The amount of plaintext at which a batch is sealed. It is spread over many chunks, so it is larger than in relay
/// mode.
const BATCH_BYTES: usize = 3 * FULL_BATCH_BYTES;
/// What each further substream adds to the wait before a batch is sealed, since each chunk costs several hashes. An
/// event after a pause never waits.
const GAP_PER_SUBSTREAM: Duration = Duration::from_micros(150);
const LONGEST_GAP: Duration = Duration::from_millis(15);
/// A round with events ends at this size or after [`ROUND_TIME`], whichever comes first.
const ROUND_BYTES: usize = 1 << 20;
const ROUND_TIME: Duration = Duration::from_millis(100);

/// The signer of a run's batches and ledgers, with the rounds that are not yet acknowledged.
pub(super) struct Rounds {
    /// The header of the next batch. Its number is the open round's.
    pub(super) header: BatchHeader,
    pub(super) signer: Signer,
    signers: Signers,
    opened_at: Time,
    unsealed_bytes: usize,
    /// The size of the open round's batches so far.
    open_bytes: usize,
    /// For each ended round that is not acknowledged: the events accepted by its end, and its bytes.
    unacknowledged: VecDeque<(u64, usize)>,
    unacknowledged_bytes: usize,
    /// The limit on those, which is at most `WINDOW_BYTES`.
    window_bytes: usize,
    pub(super) accepted: u64,
    sealed: u64,
    pub(super) acknowledged: u64,
    pub(super) lost: u64,
    pub(super) first_loss: Option<u64>,
}

impl Rounds {
    pub(super) fn new(stream: StreamId, id: NodeId, policy: u64, signer: Signer, signers: Signers, now: Time) -> Self {
        let header = BatchHeader {
            link: None,
            partitioned: None,
            kind: BatchKind::Events,
            stream,
            signer: id,
            run: run_of(id),
            number: 0,
            sealed_at: now,
            policy,
            began_at: now,
            began_policy: policy,
        };
        let (unsealed_bytes, open_bytes, unacknowledged, unacknowledged_bytes) = Default::default();
        let (accepted, sealed, acknowledged, lost, first_loss) = Default::default();
        Self {
            header,
            signer,
            signers,
            opened_at: now,
            unsealed_bytes,
            open_bytes,
            unacknowledged,
            unacknowledged_bytes,
            window_bytes: WINDOW_BYTES,
            accepted,
            sealed,
            acknowledged,
            lost,
            first_loss,
        }
    }

    pub(super) fn set_window_bytes(&mut self, bytes: usize) {
        self.window_bytes = bytes.min(WINDOW_BYTES);
    }

    pub(super) fn has_room(&self) -> bool {
        self.unacknowledged_bytes < self.window_bytes
    }

    pub(super) fn has_unsealed(&self) -> bool {
        self.unsealed_bytes > 0
    }

    /// Whether the open round has any events.
    pub(super) fn has_open_events(&self) -> bool {
        self.unacknowledged.back().map_or(self.acknowledged, |(events, _)| *events) < self.accepted
    }

    /// Counts an event that the period has taken, and seals or ends the round if that is due. `longest` is the most
    /// bytes that one of the event's substreams has unsealed.
    pub(super) fn accept(
        &mut self,
        bytes: usize,
        longest: usize,
        period: &mut KeyPeriod,
        buffer: &mut ResendBuffer,
        now: Time,
    ) {
        (self.accepted, self.unsealed_bytes) = (self.accepted + 1, self.unsealed_bytes + bytes);
        if self.unsealed_bytes >= BATCH_BYTES
            || longest >= FULL_BATCH_BYTES
            || period.unsealed_substreams() >= MAX_CHUNKS / 2
        {
            self.seal(period, buffer, now);
        }
        if self.open_bytes >= ROUND_BYTES {
            self.end_round(period, false, buffer, now);
        }
    }

    /// Seals a batch or ends the round if that is due, and returns how long until there is more to do.
    pub(super) fn poll(&mut self, period: &mut KeyPeriod, buffer: &mut ResendBuffer, now: Time) -> Duration {
        let gap =
            LONGEST_GAP.min(SIGNING_GAP + GAP_PER_SUBSTREAM * period.unsealed_substreams().saturating_sub(1) as u32);
        let wait = gap.saturating_sub(now.distance(self.header.sealed_at));
        if self.has_unsealed() && wait.is_zero() {
            self.seal(period, buffer, now);
        }
        let length = if self.has_open_events() { ROUND_TIME } else { HEARTBEAT };
        if now.distance(self.opened_at) >= length || self.header.number == 0 {
            self.end_round(period, false, buffer, now);
        }
        if self.has_unsealed() { wait } else { HEARTBEAT }
    }

    /// Seals what is waiting, and signs the round's ledger.
    pub(super) fn end_round(&mut self, period: &mut KeyPeriod, is_last: bool, buffer: &mut ResendBuffer, now: Time) {
        self.seal(period, buffer, now);
        let (counts, sealed_at) = (period.take_counts(), now.max(self.header.sealed_at));
        let ledger = Ledger {
            ticket: period.held_ticket.signed.clone(),
            round: self.header.number,
            policy: period.policy,
            opened_at: std::mem::replace(&mut self.opened_at, sealed_at),
            sealed_at,
            counts: counts.iter().map(|(substream, count)| (substream.number(), *count)).collect(),
            substreams_from: period.first_substream,
            is_last,
        };
        let body =
            BufferedContent::Ledger { frame: Message::Ledger(Signed::new(&ledger, &self.signer)).encode(), sealed_at };
        buffer.push(self.item(counts.into_iter().map(|(substream, _)| substream).collect(), body, now));
        // Each round counts as at least 64 bytes, which bounds the queue if a stream that blocks is held up for long.
        self.unacknowledged_bytes += 64;
        self.unacknowledged.push_back((self.accepted, std::mem::take(&mut self.open_bytes) + 64));
        self.header.number += 1;
    }

    /// Records that everyone has this many rounds.
    pub(super) fn acknowledge(&mut self, rounds: u64) {
        while self.header.number - (self.unacknowledged.len() as u64) < rounds
            && let Some((events, bytes)) = self.unacknowledged.pop_front()
        {
            (self.acknowledged, self.unacknowledged_bytes) = (events, self.unacknowledged_bytes - bytes);
        }
    }

    /// Seals the waiting events. They make one batch, unless copies of a large event for many views need several.
    fn seal(&mut self, period: &mut KeyPeriod, buffer: &mut ResendBuffer, now: Time) {
        if std::mem::take(&mut self.unsealed_bytes) > 0 {
            (self.header.sealed_at, self.header.policy) = (now.max(self.header.sealed_at), period.policy);
            let (mut chunks, mut size) = (Vec::new(), 0);
            for (chunk, substream) in period.seal(&self.header) {
                let chunk_size = CHUNK_OVERHEAD_BYTES + chunk.ciphertext().map_or(0, Bytes::len);
                if size + chunk_size > MAX_SEALED_BYTES && !chunks.is_empty() {
                    self.sign(std::mem::take(&mut chunks), buffer, now);
                    size = 0;
                }
                if chunk.is_lost() {
                    self.first_loss = self.first_loss.or(Some(self.sealed));
                    self.lost += u64::from(chunk.header().count).div_ceil(period.views.len() as u64);
                }
                chunks.push((chunk, substream));
                size += chunk_size;
            }
            self.sign(chunks, buffer, now);
        }
        self.sealed = self.accepted;
    }

    fn sign(&mut self, chunks: Vec<(Chunk, Arc<Substream>)>, buffer: &mut ResendBuffer, now: Time) {
        let (chunks, substreams) = chunks.into_iter().unzip();
        let (Ok(encoded) | Err(encoded)) = Batch::sign(self.header, chunks, &self.signers);
        self.open_bytes += encoded.len();
        self.unacknowledged_bytes += encoded.len();
        let batch = Batch::decode(encoded).expect("it was made here, within the limits");
        buffer.push(self.item(substreams, BufferedContent::Batch(batch.into()), now));
    }

    fn item(&self, substreams: Vec<Arc<Substream>>, body: BufferedContent, now: Time) -> BufferedItem {
        BufferedItem { run: self.header.run, round: self.header.number, buffered_at: now, substreams, body }
    }
}
