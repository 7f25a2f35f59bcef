//! One run of a publisher: events in, sealed batches out, each kept until it is acknowledged.

mod evidence;
mod lane;
mod sealer;
mod window;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
pub use evidence::events_proved;
pub(crate) use evidence::verify_under_any_stack;
use lane::Lane;
use sealbus_crypto::PseudonymKeys;
use sealbus_crypto::batch::{Batch, BatchHeader, BatchKind, Chunk, MAX_SEALED_BYTES};
use sealbus_crypto::module::Obstacle;
use sealbus_crypto::stack::{Filters, Unusable};
use sealbus_model::event::{has_fields, sealed_size};
use sealbus_model::mesh::OutsideIndex;
use sealbus_model::rate::tick_at;
use sealbus_model::{Event, NodeId, Parsed, Rate, RunId, StreamId, Time, View, ViewId, share};
use sealer::Sealer;
pub use sealer::SigningContext;
pub(crate) use sealer::{CHUNK_OVERHEAD_BYTES, max_content_bytes};
use window::Window;

use crate::wire::carrier::Via;
use crate::wire::management::{RunReport, RunStage};
use crate::wire::snapshot::{Expiry, Path, PublishRights, SealingView, Snapshot, StreamAccess, Validity};

/// How often a run signs where each of its views stands.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(5);
/// Plaintext at which a batch is sealed without waiting for more.
pub(crate) const FULL_BATCH_BYTES: usize = 128 << 10;
/// The least time between two signatures unless a batch is full. Verifying costs more than signing, so this protects
/// subscribers. An event after a pause never waits.
pub(crate) const SIGNING_GAP: Duration = Duration::from_micros(250);
/// What each waiting KiB adds to that gap for each view, up to the longest. So the busier a run, and the more there are
/// to verify each batch, the fuller its batches.
const GAP_PER_KIB: Duration = Duration::from_micros(16);
const LONGEST_GAP: Duration = Duration::from_millis(3);
/// With several views, a batch is full when one of them is, or when all together have this many times as much.
const FULL_VIEWS: usize = 4;

pub struct Publishing {
    /// The header of the next batch, but for its kind.
    next: BatchHeader,
    signing_context: SigningContext,
    sealer: Sealer,
    /// What keeps the run from taking up a new policy. Until it can, it seals no more events under the old one.
    held_up_by: Option<Unusable>,
    allowed: View,
    views: Vec<SealingView>,
    pseudonym_keys: PseudonymKeys,
    takes_shares: bool,
    rate: Option<Rate>,
    /// In a stream with a rate, that of every unsealed event.
    tick: i64,
    full_batch_bytes: usize,
    max_content_bytes: usize,
    validity: Result<Validity, Expiry>,
    /// The full view comes last, so that a relay which has an event there has it in every view.
    lanes: Vec<Lane>,
    ended_views: Vec<ViewTally>,
    window: Window,
    accepted: u64,
    /// How many of those are in batches, or were dropped by filters.
    sealed: u64,
    lost: u64,
    first_loss: Option<u64>,
    unsealed_bytes: usize,
    /// When the first of the unsealed events came.
    gathering_since: Time,
    /// The last batch of events held one, and it came after a pause.
    was_lone: bool,
    marked_at: Time,
    /// As of `marked_at`, so that the authority hears of a busy run only so often.
    withheld: Vec<(ViewId, u64)>,
    /// In broker mode: events with no fields, which the broker will keep from limited views.
    opaque: u64,
    ended: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum PublishError {
    Expired(Expiry),
    OutsideGrant,
    OutsideIndex(OutsideIndex),
    /// Only a broker can apply an event's shares.
    SharesNeedBroker,
    Module(Unusable),
    /// After the stack's modules, the event would be too long for a batch, or for one of the carrier's messages.
    TooLarge {
        limit: usize,
    },
}

/// How many of a run's events went to one view.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ViewTally {
    pub id: ViewId,
    /// Whether the publisher's grants let any event reach it.
    pub is_reachable: bool,
    pub events: u64,
    /// Events that were kept from it because they had no fields, or lacked a pseudonym's.
    pub withheld: u64,
}

/// The counts that are not zero.
pub(crate) fn withheld_of(tally: Vec<ViewTally>) -> Vec<(ViewId, u64)> {
    tally.iter().filter(|view| view.withheld > 0).map(|view| (view.id, view.withheld)).collect()
}

impl Publishing {
    /// Begins a run, if the snapshot lets `signer` publish. `run` must be random and new.
    pub fn begin(
        signer: NodeId,
        signing_context: SigningContext,
        run: RunId,
        stream: StreamId,
        snapshot: &Snapshot,
        now: Time,
    ) -> Result<Self, PublishError> {
        let access = snapshot.stream(stream).ok_or(PublishError::Expired(Expiry::Revoked))?;
        let rights = access.publish.as_ref().ok_or(PublishError::Expired(Expiry::Revoked))?;
        let validity = Validity::new(snapshot, &access.stream, rights.until);
        validity.check(now).map_err(PublishError::Expired)?;
        let (sealer, filters) = signing_context.sealer(snapshot, stream, rights).map_err(PublishError::Module)?;
        let policy = access.stream.policy;
        let kind = BatchKind::Heartbeat;
        let mut run = Self {
            next: BatchHeader {
                kind,
                stream,
                signer,
                run,
                number: 0,
                sealed_at: now,
                policy,
                began_at: now,
                began_policy: policy,
            },
            signing_context,
            sealer,
            held_up_by: None,
            allowed: rights.allowed.clone(),
            views: Vec::new(),
            pseudonym_keys: PseudonymKeys::default(),
            takes_shares: false,
            rate: None,
            tick: 0,
            full_batch_bytes: FULL_BATCH_BYTES,
            max_content_bytes: 0,
            validity: Ok(validity),
            lanes: Vec::new(),
            ended_views: Vec::new(),
            window: Window::default(),
            accepted: 0,
            sealed: 0,
            lost: 0,
            first_loss: None,
            unsealed_bytes: 0,
            gathering_since: now,
            was_lone: false,
            marked_at: now,
            withheld: Vec::new(),
            opaque: 0,
            ended: false,
        };
        run.adopt(rights, filters);
        run.set_rate(access.stream.rate);
        run.follow(access);
        run.sign_marks(kind, Vec::new(), now);
        Ok(run)
    }

    /// Takes up a new snapshot. Once this returns, nothing more is sealed under an earlier key.
    pub fn update(&mut self, snapshot: &Snapshot, now: Time) {
        let Some(access @ StreamAccess { stream, publish: Some(rights), .. }) = snapshot.stream(self.next.stream)
        else {
            self.validity = Err(Expiry::Revoked);
            return;
        };
        if stream.mesh.is_some() {
            self.validity = Err(Expiry::Rewound);
        }
        // Revocation pinned this run's end, so a later grant needs a new run.
        if self.validity.is_err() {
            return;
        }
        // Going on could ignore a revocation, or number a view from zero again under a key that it has used.
        let revives_view = rights.views.iter().any(|view| self.ended_views.iter().any(|ended| ended.id == view.id));
        let has_forked = stream.policy == self.next.policy && rights.views != self.views;
        if stream.policy < self.next.policy || has_forked || revives_view {
            self.validity = Err(Expiry::Rewound);
            return;
        }
        self.validity = Ok(Validity::new(snapshot, stream, rights.until));
        self.follow(access);
        if stream.policy > self.next.policy && !self.ended {
            self.seal_events(now);
            let (sealer, filters) = match self.signing_context.sealer(snapshot, stream.id, rights) {
                Ok(ready) => ready,
                Err(unusable) => return self.held_up_by = Some(unusable),
            };
            (self.sealer, self.held_up_by) = (sealer, None);
            self.follow(access);
            let previous = std::mem::replace(&mut self.next.policy, stream.policy);
            let last_marks = self.adopt(rights, filters);
            self.sign_marks(BatchKind::Switch { previous }, last_marks, now);
            self.lanes.iter_mut().for_each(|lane| lane.note_switch(self.next.sealed_at));
            self.set_rate(stream.rate);
        }
    }

    pub fn check(&self, now: Time) -> Result<(), Expiry> {
        self.validity?.check(now)
    }

    /// Whether `publish` may be called. If not, wait for an acknowledgement, or for the module in `awaited_module`.
    pub fn has_room(&self) -> bool {
        self.window.has_room() && self.awaited_module().is_none()
    }

    pub fn awaited_module(&self) -> Option<&Unusable> {
        self.held_up_by.as_ref().filter(|unusable| unusable.obstacle == Obstacle::Awaited)
    }

    /// After an error the run goes on, without that event.
    pub fn publish(&mut self, event: Event, now: Time) -> Result<(), PublishError> {
        assert!(!self.ended, "a run that has ended takes no events");
        self.check(now).map_err(PublishError::Expired)?;
        if let Some(unusable) = &self.held_up_by {
            return Err(PublishError::Module(unusable.clone()));
        }
        let size = sealed_size(&event);
        if size > self.max_content_bytes {
            return Err(PublishError::TooLarge { limit: self.max_content_bytes });
        }
        if !self.takes_shares && !share::shares(&event).is_empty() {
            return Err(PublishError::SharesNeedBroker);
        }
        let time = event.time().unwrap_or(now);
        let (event, tick) = (event.with_time(time), self.rate.map_or(0, |rate| tick_at(rate, time)));
        if tick != self.tick || self.unsealed_bytes + size > self.max_content_bytes {
            self.seal_events(now);
            self.tick = tick;
        }
        let parsed = Parsed::new(&event).in_stream(self.rate, &self.pseudonym_keys);
        if !self.allowed.is_full() && !self.allowed.admits(&parsed) {
            return Err(PublishError::OutsideGrant);
        }
        if !self.has_unsealed() {
            self.gathering_since = now;
        }
        self.unsealed_bytes += self.lanes.iter_mut().map(|lane| lane.offer(&parsed)).sum::<usize>();
        self.accepted += 1;
        self.opaque += u64::from(self.takes_shares && !has_fields(&event));
        if self.lanes.iter().any(Lane::has_loss) {
            self.seal_with_loss(now);
        } else if self.is_full() || self.is_overdue(now) {
            self.seal_events(now);
        } else if self.unsealed_bytes == 0 {
            self.sealed = self.accepted;
            self.window.complete(self.accepted);
        }
        Ok(())
    }

    /// Seals what is waiting, and signs the end of the run.
    pub fn end(&mut self, now: Time) {
        if !self.ended {
            self.seal_events(now);
            self.sign_marks(BatchKind::End, Vec::new(), now);
            self.ended = true;
        }
    }

    /// The next batch to send on the present connection to this relay.
    pub fn poll_send(&mut self, relay: NodeId, now: Time) -> Option<Bytes> {
        self.check(now).ok()?;
        if !self.window.has_unsent(relay) && self.poll_wait(now).is_zero() {
            if self.has_unsealed() {
                self.seal_events(now);
            } else {
                self.sign_marks(BatchKind::Heartbeat, Vec::new(), now);
            }
        }
        // A run that is always busy must still mark the views that get none of its events.
        if !self.ended && now.distance(self.marked_at) >= HEARTBEAT_INTERVAL && self.window.has_room() {
            self.sign_marks(BatchKind::Heartbeat, Vec::new(), now);
        }
        self.window.next_unsent(relay)
    }

    /// How long until `poll_send` has something that it does not have now, if nothing else happens.
    pub fn poll_wait(&self, now: Time) -> Duration {
        if self.ended || !self.window.has_room() || self.check(now).is_err() {
            HEARTBEAT_INTERVAL
        } else if self.has_unsealed() {
            self.gap().saturating_sub(now.distance(self.next.sealed_at))
        } else {
            HEARTBEAT_INTERVAL.saturating_sub(now.distance(self.marked_at))
        }
    }

    pub fn has_unsealed(&self) -> bool {
        self.unsealed_bytes > 0
    }

    fn is_full(&self) -> bool {
        let is_slowed = self.full_batch_bytes < FULL_BATCH_BYTES;
        self.unsealed_bytes >= self.full_batch_bytes
            && (is_slowed
                || self.unsealed_bytes >= FULL_VIEWS * FULL_BATCH_BYTES
                || self.lanes.iter().any(|lane| lane.unsealed_bytes() >= FULL_BATCH_BYTES))
    }

    /// Call this after waking whoever calls `poll_send`. Where events have been coming one by one, it seals the newest
    /// while that thread wakes.
    pub fn seal_if_lone(&mut self, now: Time) {
        if self.was_lone && self.window.has_idle_relay() && self.poll_wait(now).is_zero() {
            self.seal_events(now);
        }
    }

    /// A driver's timers are coarser than the gap, so a steady run ends its own batches. One whose relay has yet to be
    /// sent the last gains nothing by that.
    fn is_overdue(&self, now: Time) -> bool {
        let gathered = now.distance(self.gathering_since);
        gathered >= SIGNING_GAP && gathered >= self.gap() && self.window.has_idle_relay()
    }

    fn gap(&self) -> Duration {
        LONGEST_GAP.min(SIGNING_GAP + GAP_PER_KIB * ((self.unsealed_bytes * self.lanes.len()) >> 10) as u32)
    }

    pub fn handle_acknowledgement(&mut self, relay: NodeId, batch: u64, now: Time) {
        self.window.acknowledge(relay, batch, now);
    }

    /// On a new connection, all that is unacknowledged is sent again, byte for byte.
    pub fn handle_connected(&mut self, relay: NodeId) {
        self.window.set_down(relay, false);
    }

    pub fn handle_disconnected(&mut self, relay: NodeId, now: Time) {
        self.window.set_down(relay, true);
        self.window.review(now);
    }

    /// Call this while waiting for acknowledgements, since one relay may have stopped giving them.
    pub fn handle_waiting(&mut self, now: Time) {
        self.window.review(now);
    }

    pub fn rate(&self) -> Option<Rate> {
        self.rate
    }

    pub fn accepted_events(&self) -> u64 {
        self.accepted
    }

    /// At least this many events are missing from some view because a module failed. They count as acknowledged.
    pub fn lost_events(&self) -> u64 {
        self.lost
    }

    /// How many events came before the first that may have been lost.
    pub fn first_loss(&self) -> Option<u64> {
        self.first_loss
    }

    pub fn acknowledged_events(&self) -> u64 {
        self.window.acknowledged_events().unwrap_or(0)
    }

    pub fn allowed(&self) -> &View {
        &self.allowed
    }

    /// Whether the run can never go on, unlike one whose lease has ended.
    pub fn is_stopped(&self) -> bool {
        self.validity.is_err()
    }

    pub fn stage(&self) -> RunStage {
        match self.window.acknowledged_events() {
            None => RunStage::Starting,
            Some(_) if self.ended && self.window.is_empty() => {
                RunStage::Finished { end_sealed_at: self.next.sealed_at }
            }
            Some(_) => RunStage::Live,
        }
    }

    pub fn report(&self) -> RunReport {
        let BatchHeader { stream, run, began_at, policy, .. } = self.next;
        let key_versions = self.lanes.iter().map(Lane::key_version).collect();
        let (stack, withheld) = (self.sealer.stack.clone(), self.withheld.clone());
        RunReport { stream, run, began_at, policy, stack, key_versions, withheld, stage: self.stage() }
    }

    /// The sum of the counts in `report`.
    pub fn withheld_events(&self) -> u64 {
        self.withheld.iter().map(|(_, count)| count).sum()
    }

    pub fn tally(&self) -> Vec<ViewTally> {
        let mut all: Vec<ViewTally> = self.lanes.iter().map(Lane::tally).chain(self.ended_views.clone()).collect();
        all.sort_by_key(|tally| tally.id);
        all
    }

    /// Takes up what can change within one policy.
    fn follow(&mut self, access: &StreamAccess) {
        self.window.set_relays(&access.paths.iter().map(Path::relay).collect::<Vec<_>>());
        self.takes_shares = access.stream.broker.is_some();
        let within = |via: &Arc<Via>| self.sealer.max_content_within(via.carrier.max_batch_bytes());
        self.max_content_bytes = access.via.as_ref().map_or(self.sealer.max_content_bytes, within);
        // A quarter of a second's worth, so that a publisher which is being slowed still flows evenly.
        let even = access.stream.bandwidth.map_or(u64::MAX, |bandwidth| bandwidth.0 / 32);
        self.full_batch_bytes = even.clamp(4 << 10, FULL_BATCH_BYTES as u64) as usize;
    }

    fn set_rate(&mut self, rate: Option<Rate>) {
        self.rate = rate;
        self.lanes.iter_mut().for_each(|lane| lane.set_rate(rate));
    }

    /// Returns the last marks of the views that end here.
    fn adopt(&mut self, rights: &PublishRights, filters: Vec<Filters>) -> Vec<Chunk> {
        let mut old = std::mem::take(&mut self.lanes);
        for (view, filters) in rights.views.iter().zip(filters) {
            let earlier = old.iter().position(|lane| lane.id() == view.id).map(|index| old.swap_remove(index));
            self.lanes.push(Lane::new(
                view,
                filters,
                view.key.as_ref().map(|key| key.for_run(self.next.run, &self.sealer.transforms)),
                earlier,
            ));
        }
        self.lanes.sort_by_key(|lane| std::cmp::Reverse(lane.id()));
        (self.allowed, self.views) = (rights.allowed.clone(), rights.views.clone());
        self.pseudonym_keys = rights.pseudonym_keys.clone();
        self.ended_views.extend(old.iter().map(Lane::tally));
        old.into_iter().map(Lane::into_last_mark).collect()
    }

    /// One batch, unless copies of a large event for many views need several.
    fn seal_events(&mut self, now: Time) {
        if std::mem::take(&mut self.unsealed_bytes) == 0 {
            return;
        }
        self.was_lone = self.accepted == self.sealed + 1 && self.gathering_since >= self.next.sealed_at + SIGNING_GAP;
        self.next.sealed_at = now.max(self.next.sealed_at);
        let (mut chunks, mut size) = (Vec::new(), 0);
        for index in 0..self.lanes.len() {
            let Some(chunk) = self.lanes[index].seal(&self.next, self.tick) else { continue };
            let chunk_size = CHUNK_OVERHEAD_BYTES + chunk.ciphertext().map_or(0, Bytes::len);
            if size + chunk_size > MAX_SEALED_BYTES && !chunks.is_empty() {
                self.sign(BatchKind::Events, std::mem::take(&mut chunks), None);
                size = 0;
            }
            chunks.push(chunk);
            size += chunk_size;
        }
        self.sign(BatchKind::Events, chunks, Some(self.accepted));
    }

    fn seal_with_loss(&mut self, now: Time) {
        self.seal_events(now);
        (self.sealed, self.next.sealed_at) = (self.accepted - 1, now.max(self.next.sealed_at));
        let losses = self.lanes.iter_mut().filter_map(|lane| lane.seal_loss(&self.next, self.tick)).collect();
        self.sign(BatchKind::Events, losses, Some(self.accepted));
    }

    fn sign_marks(&mut self, kind: BatchKind, mut marks: Vec<Chunk>, now: Time) {
        marks.extend(self.lanes.iter().map(Lane::mark));
        self.withheld = withheld_of(self.tally());
        self.withheld.extend((self.opaque > 0).then_some((ViewId::FULL, self.opaque)));
        (self.marked_at, self.next.sealed_at) = (now, now.max(self.next.sealed_at));
        self.sign(kind, marks, None);
    }

    fn sign(&mut self, kind: BatchKind, chunks: Vec<Chunk>, completes_events: Option<u64>) {
        let most = |only_lost: bool| {
            let counted = chunks.iter().filter(|chunk| !only_lost || chunk.is_lost());
            counted.map(|chunk| u64::from(chunk.header().count)).max().unwrap_or(0)
        };
        let (in_all, in_lost) = (most(false), most(true));
        let signed = Batch::sign(BatchHeader { kind, ..self.next }, chunks, &self.sealer.signers);
        self.lost += if signed.is_ok() { in_lost } else { in_all };
        self.first_loss = self.first_loss.or((self.lost > 0).then_some(self.sealed));
        self.sealed = completes_events.unwrap_or(self.sealed);
        let (Ok(batch) | Err(batch)) = signed;
        self.window.push(batch, completes_events);
        self.next.number += 1;
    }
}
