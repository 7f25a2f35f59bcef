//! The trusted core of a broker, for one stream. It opens what the log holds, cuts each event down to a subscriber's
//! grant, and only then matches it.
//!
//! The log is a relay's, and lies on the host's disk, so it is read as any subscriber would read a relay. One shared
//! *scan* reads new batches for all the *live* subscriptions, and each subscription that is *behind* has a scan of its
//! own.
//!
//! The inputs of [`Broker`] are the log, provisioning bundles (which an [`Enclave`] opens), and subscribers' messages.
//! All its output goes into each subscription's [`Outbox`]. A driver passes messages to the `handle_*` methods, calls
//! [`Broker::step`] until it finds nothing to do, calls [`Broker::handle_tick`] on a timer while it
//! [`Broker::wants_ticks`], and sends what [`Outbox::take`] returns.
//!
//! [`BrokerSubscriber`] is the subscriber's end, and [`TransitSubscription`] serves a subscription to another domain's
//! stream.

pub mod cells;
mod enclave;
mod load;
mod outbox;
mod place;
mod project;
mod reports;
mod scan;
#[cfg(feature = "full")]
mod subscriber;
mod subscription;
mod table;
mod transit;

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use scan::{Scan, ScanContext, ScanOutput};
use sealbus_crypto::module::Library;
use sealbus_model::{NodeId, Time};

use crate::relay::LogHandle;
use crate::wire::broker::{BrokerPolicy, BrokerRequest, ControlMessage, FilterChange};
use crate::wire::data::RelayError;
use crate::wire::position::{InitialAccess, Position};
use crate::wire::snapshot::Snapshot;

pub use enclave::Enclave;
pub use outbox::Outbox;
#[cfg(feature = "full")]
pub use subscriber::BrokerSubscriber;
pub use subscription::{ServedSubscription, SubscriptionId};
pub use table::SubscriptionTable;
pub use transit::TransitSubscription;

/// How often subscribers are told how far they have come. Cells are scarce, so in them it is less often.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);
const SHAPED_PROGRESS_INTERVAL: Duration = Duration::from_secs(5);
/// How long a stream with no subscriber is ticked after its last batch. By then its open runs have been found silent.
const SETTLING_TIME: Duration = Duration::from_secs(30);
/// How many batches one scan reads before another has a turn.
const BATCHES_PER_TURN: usize = 16;

/// The state machine of one stream at a broker.
pub struct Broker {
    context: ScanContext,
    table: SubscriptionTable,
    /// The scan that reads new batches, for all the subscriptions in `live`.
    shared: Scan,
    /// The subscriptions that the shared scan serves, each with the part of its position that the shared scan lacked
    /// when it joined.
    live: BTreeMap<SubscriptionId, Position>,
    /// The subscriptions that have scans of their own.
    behind: BTreeMap<SubscriptionId, Scan>,
    /// The subscription in `behind` that had the last turn.
    last_served: SubscriptionId,
    reported_at: Time,
    /// When the shared scan last read a batch.
    read_at: Time,
}

impl Broker {
    /// Begins to serve a stream. `own` is the broker's id, and `bundle` must hold `policy`.
    pub fn open(
        own: NodeId,
        bundle: &Arc<Snapshot>,
        policy: &Arc<BrokerPolicy>,
        library: Option<Arc<dyn Library>>,
        log: &impl LogHandle,
        now: Time,
    ) -> Result<Self, RelayError> {
        let context = ScanContext::new(own, bundle, policy, library);
        Ok(Self {
            shared: Scan::shared(&context, log, now)?,
            table: SubscriptionTable::new(policy.clone()),
            context,
            live: BTreeMap::new(),
            behind: BTreeMap::new(),
            last_served: 0,
            reported_at: now,
            read_at: Time::MIN,
        })
    }

    /// Applies a new provisioning bundle, and ends the subscriptions that it no longer allows.
    pub fn update(&mut self, bundle: &Arc<Snapshot>, policy: &Arc<BrokerPolicy>, log: &impl LogHandle, now: Time) {
        (self.context.bundle, self.context.policy) = (bundle.clone(), policy.clone());
        self.table.set_policy(policy.clone());
        self.end_expired(log, now);
        self.scans().for_each(|scan| scan.update(bundle, false));
    }

    /// Checks again the batches that wait for the authority. Call this once a bundle is in effect that was asked for
    /// after `needs_new_snapshot` was last true.
    pub fn handle_answer(&mut self) {
        let bundle = self.context.bundle.clone();
        self.scans().for_each(|scan| scan.update(&bundle, true));
    }

    /// Whether a batch has begun to wait for the authority since this was last called.
    pub fn needs_new_snapshot(&mut self) -> bool {
        self.scans().map(Scan::needs_new_snapshot).fold(false, |any, new| any | new)
    }

    /// Begins a subscription. `parties` are the connection's peer, which is the member or a broker acting for it, and
    /// the member. A refusal goes into the outbox.
    pub fn handle_opening(
        &mut self,
        id: SubscriptionId,
        parties: [NodeId; 2],
        opening: BrokerRequest,
        outbox: Outbox,
        log: &impl LogHandle,
        now: Time,
    ) {
        if let Err(refusal) = self.begin(id, parties, opening, &outbox, log, now) {
            self.handle_closed(id, log);
            outbox.refuse(refusal);
        }
    }

    /// Changes a subscription's filters, and confirms or refuses that in its outbox.
    pub fn handle_change(&mut self, id: SubscriptionId, change: FilterChange, log: &impl LogHandle) {
        match (self.table.change(id, change.filters), self.table.outbox(id)) {
            (Ok(()), Some(outbox)) => outbox.push_control(&ControlMessage::Applied { request: change.request }),
            (Err(refusal), _) => self.refuse(id, refusal, log),
            (Ok(()), None) => {}
        }
    }

    /// Forgets a subscription.
    pub fn handle_closed(&mut self, id: SubscriptionId, log: &impl LogHandle) {
        self.table.remove(id);
        self.live.remove(&id);
        self.behind.remove(&id).into_iter().for_each(|scan| scan.close(log));
    }

    /// Reads and delivers a few batches, and returns whether there was anything to do. After an error, `close` the
    /// broker.
    pub fn step(&mut self, log: &impl LogHandle, now: Time) -> Result<bool, RelayError> {
        let (mut has_worked, read_to) = (false, self.shared.read_to);
        for _ in 0..BATCHES_PER_TURN {
            if !self.shared.fetch(log, now)? {
                break;
            }
            self.detach_those_that_know_the_run(log, now);
            let output = self.shared.advance(now);
            self.serve_live(&output, log, now);
            has_worked = true;
        }
        if self.shared.read_to != read_to {
            self.read_at = now;
        }
        let later = self.behind.range((Bound::Excluded(self.last_served), Bound::Unbounded));
        for id in later.chain(self.behind.range(..=self.last_served)).map(|(id, _)| *id).collect::<Vec<_>>() {
            match self.serve_behind(id, log, now) {
                Ok(false) => continue,
                Ok(true) => {}
                Err(refusal) => self.refuse(id, refusal, log),
            }
            self.last_served = id;
            return Ok(true);
        }
        Ok(has_worked)
    }

    /// Whether to call [`Self::handle_tick`] a few times a second. Otherwise, call it before the next `step`.
    pub fn wants_ticks(&self, now: Time) -> bool {
        let has_subscribers = !self.live.is_empty() || !self.behind.is_empty();
        has_subscribers || self.shared.is_held_up() || now.distance(self.read_at) < SETTLING_TIME
    }

    /// Notices silence and expiry, and reports progress to subscribers.
    pub fn handle_tick(&mut self, log: &impl LogHandle, now: Time) {
        let is_shaped = self.table.shape().is_some();
        self.scans().for_each(|scan| scan.handle_tick(log, now));
        if now.distance(self.reported_at) >= if is_shaped { SHAPED_PROGRESS_INTERVAL } else { PROGRESS_INTERVAL } {
            self.reported_at = now;
            self.end_expired(log, now);
            self.report_shared(log, now);
            self.behind.keys().copied().collect::<Vec<_>>().into_iter().for_each(|id| self.report_own(id, now));
        }
    }

    /// Ends every subscription with this refusal.
    pub fn close(mut self, refusal: RelayError, log: &impl LogHandle) {
        self.table.ids().into_iter().for_each(|id| self.refuse(id, refusal, log));
        self.shared.close(log);
    }

    /// How many subscriptions the shared scan serves.
    pub fn live_subscriptions(&self) -> usize {
        self.live.len()
    }

    fn begin(
        &mut self,
        id: SubscriptionId,
        parties: [NodeId; 2],
        opening: BrokerRequest,
        outbox: &Outbox,
        log: &impl LogHandle,
        now: Time,
    ) -> Result<(), RelayError> {
        let BrokerRequest { mut place, filters, rate, follow, shape } = opening;
        let reader = self.table.reader(parties, shape, now)?;
        reader.foreign.is_some().then(|| outbox.send_loads());
        let access = InitialAccess::of(&reader);
        let ahead = std::mem::take(&mut place.ahead);
        let position = place.open(&self.context.envelope, access);
        // Its own scan skips what is stored from before its start. Only a start that lies ahead concerns later batches.
        let accept_from = Some(position.accept_from()).filter(|from| *from > now).unwrap_or(Time::MIN);
        let subscription = ServedSubscription::new(parties, reader, outbox.clone(), shape, rate, accept_from);
        self.table.add(id, subscription.resumed_from(position.began_policy(access), ahead))?;
        self.table.change(id, filters.into_iter().map(|(number, filter)| (number, Some(filter))).collect())?;
        let (scan, has_earlier) = Scan::own(&self.context, (position, access), follow, None, log, now)?;
        outbox.push_control(&ControlMessage::Subscribed { has_earlier });
        self.behind.insert(id, scan);
        self.report_own(id, now);
        Ok(())
    }

    fn scans(&mut self) -> impl Iterator<Item = &mut Scan> {
        self.behind.values_mut().chain([&mut self.shared])
    }

    fn refuse(&mut self, id: SubscriptionId, refusal: RelayError, log: &impl LogHandle) {
        self.table.outbox(id).into_iter().for_each(|outbox| outbox.refuse(refusal));
        self.handle_closed(id, log);
    }

    fn end_expired(&mut self, log: &impl LogHandle, now: Time) {
        self.table.expired(now).into_iter().for_each(|(id, refusal)| self.refuse(id, refusal, log));
    }

    fn serve_live(&mut self, output: &ScanOutput, log: &impl LogHandle, now: Time) {
        let filled = self.table.deliver_live(output);
        self.table.expect(self.live.keys(), output);
        if output.has_notice() {
            self.report_shared(log, now);
        }
        filled.into_iter().for_each(|id| self.detach(id, log, now));
    }

    /// Gives one subscription's own scan a turn. Returns whether there was anything to do.
    fn serve_behind(&mut self, id: SubscriptionId, log: &impl LogHandle, now: Time) -> Result<bool, RelayError> {
        let Some(outbox) = self.table.outbox(id).cloned() else { return Ok(false) };
        for turn in 0..BATCHES_PER_TURN {
            let Some(scan) = self.behind.get_mut(&id).filter(|_| outbox.has_room()) else { return Ok(turn > 0) };
            if !outbox.is_full_of_reports() && scan.may_merge_into(&self.shared, now) {
                self.join_live(id, log, now);
                return Ok(true);
            }
            // A scan never passes the shared one, since the two can merge only at the same offset.
            if !scan.fetch(log, now)? || scan.would_pass(&self.shared) {
                return Ok(turn > 0);
            }
            let output = scan.advance(now);
            self.table.deliver_to(id, &output);
            self.table.expect([&id], &output);
            if let Some(milestone) = &output.milestone {
                let progress = scan.progress(&self.context, true, now);
                progress.iter().chain([milestone]).for_each(|message| outbox.report(message.encode()));
            } else if output.has_notice() || outbox.is_report_wanted() {
                self.report_own(id, now);
            }
            if output.milestone == Some(ControlMessage::End) {
                self.handle_closed(id, log);
            }
        }
        Ok(true)
    }

    fn join_live(&mut self, id: SubscriptionId, log: &impl LogHandle, now: Time) {
        self.report_own(id, now);
        let Some(scan) = self.behind.remove(&id) else { return };
        let own = scan.merge_into(&self.shared, log);
        self.live.insert(id, own);
        self.table.set_live(id, true);
    }

    /// Moves a live subscription to a scan of its own, so that it reads the log at its own pace and delays nobody.
    fn detach(&mut self, id: SubscriptionId, log: &impl LogHandle, now: Time) {
        let Some((own, access)) = self.live.remove(&id).zip(self.table.access(id)) else { return };
        self.table.set_live(id, false);
        let position = self.shared.split_off(own, access);
        match Scan::own(&self.context, (position, access), true, Some(&self.shared), log, now) {
            Ok((scan, _)) => _ = self.behind.insert(id, scan),
            Err(refusal) => self.refuse(id, refusal, log),
        }
    }

    /// Detaches the subscriptions that know the next batch's run, if the shared scan does not. Only a scan that has
    /// read the earlier part of the log can tell whether the batch is a replay, or leaves a gap.
    fn detach_those_that_know_the_run(&mut self, log: &impl LogHandle, now: Time) {
        let next = (!self.live.is_empty()).then(|| self.shared.next_of_unknown_run()).flatten();
        let Some(header) = next else { return };
        let knowing = Vec::from_iter(self.live.iter().filter(|(_, own)| own.must_check(&header)).map(|(id, _)| *id));
        knowing.into_iter().for_each(|id| self.detach(id, log, now));
    }

    /// Reports progress to the live subscriptions, and detaches those that can take no more of that.
    fn report_shared(&mut self, log: &impl LogHandle, now: Time) {
        if let Some(message) = self.shared.progress(&self.context, false, now).map(|message| message.encode()) {
            self.live.keys().filter_map(|id| self.table.outbox(*id)).for_each(|outbox| outbox.report(message.clone()));
        }
        let is_full = |outbox: &Outbox| outbox.is_overfull() || outbox.is_full_of_reports();
        let stalled =
            Vec::from_iter(self.live.keys().copied().filter(|id| self.table.outbox(*id).is_some_and(is_full)));
        stalled.into_iter().for_each(|id| self.detach(id, log, now));
    }

    fn report_own(&mut self, id: SubscriptionId, now: Time) {
        // Each report builds on the last, so one that is left out now is part of the next.
        let Some(outbox) = self.table.outbox(id).filter(|outbox| !outbox.is_full_of_reports()) else { return };
        let message = self.behind.get_mut(&id).and_then(|scan| scan.progress(&self.context, true, now));
        message.into_iter().for_each(|message| outbox.report(message.encode()));
    }
}
