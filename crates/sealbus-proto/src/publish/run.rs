//! The state of a run, its acknowledgements, and what it reports about itself.

use std::collections::VecDeque;

use sealbus_crypto::PseudonymKeys;
use sealbus_crypto::batch::{BatchHeader, Table};
use sealbus_crypto::module::LoadError;
use sealbus_crypto::stack::Unusable;
use sealbus_model::{Event, NodeId, Rate, Time, View, ViewId};

use super::counts::ViewCount;
use super::error::PublishError;
use super::partitions::Partitions;
use super::sealer::{Sealer, SigningContext};
use super::selector::ViewSelector;
use super::starting::Starting;
use super::view_writer::ViewWriter;
use super::window::SendWindow;
use crate::wire::management::{RunReport, RunStage};
use crate::wire::policy::PublishPolicy;
use crate::wire::snapshot::{Expiry, SealingView, Validity};

/// The state machine of one run of a publisher, in relay or broker mode or on a carrier.
pub struct PublisherRun {
    /// The header of the next batch, but for its kind.
    pub(super) next: BatchHeader,
    /// `None` once the run has its number.
    pub(super) starting: Option<Starting>,
    /// The newest policy that a relay has handed over, while no snapshot is as new.
    pub(super) heard: Option<PublishPolicy>,
    /// When the driver last polled, and when it last did so after a pause.
    pub(super) polled_at: Time,
    pub(super) woke_at: Time,
    /// The events that have yet to be sealed, kept so that they can go under a new policy.
    pub(super) unsealed: Vec<Event>,
    /// The events that came while no relay was up, with their size. They wait for a relay's offer, since the policy
    /// may have changed.
    pub(super) held: VecDeque<Event>,
    pub(super) held_bytes: usize,
    pub(super) signing_context: SigningContext,
    pub(super) sealer: Sealer,
    /// The module that keeps the run from moving to a new policy, if any. Until it can, it seals no more events under
    /// the old one.
    pub(super) blocked_by: Option<Unusable>,
    pub(super) allowed: View,
    pub(super) views: Vec<SealingView>,
    pub(super) pseudonym_keys: PseudonymKeys,
    /// Whether events may have shares, which is so in broker mode.
    pub(super) takes_shares: bool,
    pub(super) rate: Option<Rate>,
    /// The tick of every unsealed event, in a stream with a rate.
    pub(super) tick: i64,
    pub(super) full_batch_bytes: usize,
    pub(super) max_content_bytes: usize,
    /// How long the right to publish lasts, or why the run has stopped for good.
    pub(super) validity: Result<Validity, Expiry>,
    /// One writer for each view. The full view comes last, so that a relay which has an event there has it in every
    /// view.
    pub(super) writers: Vec<ViewWriter>,
    pub(super) selector: ViewSelector,
    /// The writers to which the last event was offered, and those to which any unsealed one was.
    pub(super) found: Vec<usize>,
    pub(super) active: Vec<usize>,
    /// `None` unless the stream is partitioned.
    pub(super) partitions: Option<Partitions>,
    pub(super) table: Table,
    pub(super) max_lanes: usize,
    /// Whether its batches go to relays, which can fill in a heartbeat.
    pub(super) is_relayed: bool,
    /// Whether a relay has asked for the whole table since that was last shown, and when it was.
    pub(super) is_table_wanted: bool,
    pub(super) table_shown_at: Time,
    /// In the order of their ids.
    pub(super) ended_views: Vec<ViewCount>,
    pub(super) window: SendWindow,
    /// How many events have been offered to the views.
    pub(super) accepted: u64,
    /// How many accepted events are in batches, or were dropped by filters.
    pub(super) sealed: u64,
    pub(super) lost: u64,
    pub(super) first_loss: Option<u64>,
    /// Why a new policy refused a held event, if that was the last loss.
    pub(super) refusal: Option<PublishError>,
    pub(super) unsealed_bytes: usize,
    pub(super) unsealed_chunks: usize,
    /// When the first of the unsealed events came.
    pub(super) gathering_since: Time,
    /// Whether the last batch of events held just one, which came after a pause.
    pub(super) was_single_event: bool,
    /// When the last batch of marks was signed.
    pub(super) marked_at: Time,
    /// The withheld counts as of `marked_at`, so that the authority hears of a busy run only so often.
    pub(super) withheld: Vec<(ViewId, u64)>,
    /// In broker mode: how many events had no fields. The broker will keep them from limited views.
    pub(super) opaque: u64,
    pub(super) ended: bool,
}

impl PublisherRun {
    /// Fails if the run may not publish at this time.
    pub fn check(&self, now: Time) -> Result<(), Expiry> {
        self.validity?.check(now)
    }

    /// Sets how many bytes may be unacknowledged before the run has no room. The default is 8 MiB.
    pub fn set_window_bytes(&mut self, bytes: usize) {
        self.window.limit_bytes = Some(bytes);
    }

    /// Lowers the number of lanes at which the run is full.
    pub fn set_max_lanes(&mut self, lanes: usize) {
        self.max_lanes = self.max_lanes.min(lanes);
    }

    /// Whether `publish` may be called. If not, wait for an acknowledgement, for a snapshot, or for a moment.
    pub fn is_ready(&self, now: Time) -> bool {
        self.has_room() && self.check(now).is_ok() && !self.is_waking(now)
    }

    /// Whether the send window has room, and no module is awaited.
    pub fn has_room(&self) -> bool {
        self.window.has_room_beside(self.held_bytes) && self.awaited_module().is_none()
    }

    /// The module whose arrival or preparation the run is waiting for, if any.
    pub fn awaited_module(&self) -> Option<&Unusable> {
        self.blocked_by.as_ref().filter(|unusable| unusable.obstacle == LoadError::Awaited)
    }

    /// The module that keeps held events from being sealed, if any.
    pub fn blocking_module(&self) -> Option<&Unusable> {
        self.blocked_by.as_ref().filter(|_| !self.held.is_empty())
    }

    /// Whether some accepted events have yet to be sealed.
    pub fn has_unsealed(&self) -> bool {
        self.unsealed_bytes > 0 || !self.held.is_empty()
    }

    /// Records that the relay has every batch up to and including this number.
    pub fn handle_acknowledgement(&mut self, relay: NodeId, batch: u64, now: Time) {
        self.window.acknowledge(relay, batch, now);
    }

    /// Records a new connection to the relay. All that it has not acknowledged is sent again, byte for byte.
    pub fn handle_connected(&mut self, relay: NodeId) {
        self.window.set_down(relay, false);
    }

    /// Records that the relay is down, so that acknowledgement does not wait for it.
    pub fn handle_disconnected(&mut self, relay: NodeId, now: Time) {
        self.window.set_down(relay, true);
        self.window.review(now);
    }

    /// Stops waiting for a relay that lags too far. Call this while waiting for acknowledgements, since one relay may
    /// have stopped giving them.
    pub fn handle_waiting(&mut self, now: Time) {
        self.window.review(now);
    }

    pub fn rate(&self) -> Option<Rate> {
        self.rate
    }

    pub fn accepted_events(&self) -> u64 {
        self.accepted + self.held.len() as u64
    }

    /// At least how many events are missing from some view, because a module failed or a new policy refused them. They
    /// count as acknowledged.
    pub fn lost_events(&self) -> u64 {
        self.lost
    }

    /// How many events came before the first that may have been lost. `None` if none was.
    pub fn first_loss(&self) -> Option<u64> {
        self.first_loss
    }

    /// Why a new policy refused an event that was accepted while no relay was up, if that was the last loss.
    pub fn refusal(&self) -> Option<&PublishError> {
        self.refusal.as_ref()
    }

    pub fn acknowledged_events(&self) -> u64 {
        self.window.acknowledged_events().unwrap_or(0)
    }

    /// The events that the publisher's grants let it publish.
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
        let key_versions = self.writers.iter().map(ViewWriter::key_version).collect();
        let (stack, withheld) = (self.sealer.stack.clone(), self.withheld.clone());
        RunReport {
            stream,
            run,
            instance: self.next.signer_id().instance,
            serial: self.next.serial(),
            began_at,
            policy,
            stack,
            key_versions,
            withheld,
            stage: self.stage(),
        }
    }

    /// The sum of the counts in `report`.
    pub fn withheld_events(&self) -> u64 {
        self.withheld.iter().map(|(_, count)| count).sum()
    }

    /// The counts for each view that the run has had, by view id.
    pub fn view_counts(&self) -> Vec<ViewCount> {
        let mut all: Vec<ViewCount> =
            self.writers.iter().map(ViewWriter::count).chain(self.ended_views.clone()).collect();
        all.sort_by_key(|tally| tally.id);
        all
    }
}
