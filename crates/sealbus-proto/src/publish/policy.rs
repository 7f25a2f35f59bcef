//! Beginning a run, and moving it to the keys and views of each new policy, from the authority or from a relay.

use std::collections::{BTreeMap, VecDeque};

use sealbus_crypto::PseudonymKeys;
use sealbus_crypto::batch::{BatchHeader, BatchKind, ChunkHeader, MAX_LANES, RunActivity, Table};
use sealbus_crypto::stack::Filters;
use sealbus_model::event::{has_fields, sealed_size};
use sealbus_model::{NodeId, Rate, RunId, StreamId, Time};

use super::batching::check_event;
use super::error::PublishError;
use super::limits::FULL_BATCH_BYTES;
use super::partitions::Partitions;
use super::run::PublisherRun;
use super::sealer::{Sealer, SigningContext, content_limit};
use super::selector::ViewSelector;
use super::starting::Starting;
use super::view_writer::ViewWriter;
use super::window::SendWindow;
use crate::wire::data::PolicyOffer;
use crate::wire::policy::PublishPolicy;
use crate::wire::snapshot::{Expiry, Path, PublishPartitions, PublishRights, Snapshot, StreamAccess, Validity};

/// The error for a relay that has heard of a later policy, and cannot hand it over.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("it knows of a later policy, which this member can get only from the authority")]
pub struct StalePolicy;

impl PublisherRun {
    /// Begins a run, if the snapshot lets `signer` publish. `run` must be random and new. `heard` is the last
    /// policy that a relay handed this home.
    pub fn begin(
        signer: NodeId,
        signing_context: SigningContext,
        run: RunId,
        stream: StreamId,
        (snapshot, heard): (&Snapshot, Option<PublishPolicy>),
        now: Time,
    ) -> Result<Self, PublishError> {
        let snapshot = &*PublishPolicy::applied_to(heard.as_ref(), snapshot);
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
                link: None,
                partitioned: rights.partitions.as_ref().map(|_| RunActivity { active_at: Time::MIN, last_loss: None }),
            },
            starting: Some(Starting::new(rights.runs.clone())),
            heard,
            polled_at: now,
            woke_at: Time::MIN,
            unsealed: Vec::new(),
            held: VecDeque::new(),
            held_bytes: 0,
            signing_context,
            sealer,
            blocked_by: None,
            allowed: rights.allowed.clone(),
            views: Vec::new(),
            pseudonym_keys: PseudonymKeys::default(),
            takes_shares: false,
            rate: None,
            tick: 0,
            full_batch_bytes: FULL_BATCH_BYTES,
            max_content_bytes: 0,
            validity: Ok(validity),
            writers: Vec::new(),
            selector: ViewSelector::default(),
            found: Vec::new(),
            active: Vec::new(),
            partitions: rights.partitions.as_ref().map(Partitions::new),
            table: Table::new(rights.partitions.is_some()),
            max_lanes: MAX_LANES,
            is_relayed: access.via.is_none() && access.stream.broker.is_none(),
            is_table_wanted: false,
            table_shown_at: Time::MIN,
            ended_views: Vec::new(),
            window: SendWindow::default(),
            accepted: 0,
            sealed: 0,
            lost: 0,
            first_loss: None,
            refusal: None,
            unsealed_bytes: 0,
            unsealed_chunks: 0,
            gathering_since: now,
            was_single_event: false,
            marked_at: now,
            withheld: Vec::new(),
            opaque: 0,
            ended: false,
        };
        run.apply_rights(rights, filters);
        run.set_rate(access.stream.rate);
        run.apply_settings(access);
        Ok(run)
    }

    /// Takes a relay's offer, and moves to its policy if that is genuine and follows from the run's. Returns that policy, for the home to
    /// keep. After an error, send that relay nothing. `snapshot` is the last that was passed to `update`.
    pub fn handle_offer(
        &mut self,
        relay: NodeId,
        offer: PolicyOffer,
        snapshot: &Snapshot,
        now: Time,
    ) -> Result<Option<PublishPolicy>, StalePolicy> {
        let heard = self.heard.as_ref().filter(|heard| heard.is_later_than(snapshot));
        let issued =
            snapshot.stream(self.next.stream).and_then(|access| Some((&access.stream, access.publish.as_ref()?)));
        let later = heard.map(|heard| (&heard.stream, &heard.rights)).or(issued).and_then(|(stream, rights)| {
            let mut new = PublishPolicy::open(&offer, rights.policy_key.as_ref()?)?;
            if let Some((offered, known)) = new.rights.partitions.as_mut().zip(rights.partitions.as_ref()) {
                *offered = offered.clone().completed_from(known, stream.policy)?;
            }
            new.rights.partitions.iter().all(|own| own.listed_after == 0).then_some(())?;
            let is_later =
                new.stream.id == stream.id && new.stream.policy > stream.policy && new.is_later_than(snapshot);
            (is_later && new.rights.lineage.includes(&rights.lineage)).then_some(new)
        });
        if later.is_some() {
            self.heard.clone_from(&later);
            self.update(snapshot, now);
        }
        if offer.version > self.next.policy && self.blocked_by.is_none() && !self.ended && self.validity.is_ok() {
            return Err(StalePolicy);
        }
        self.starting.iter_mut().for_each(|starting| starting.note_offer(relay, offer.last_run.clone(), now));
        Ok(later)
    }

    /// The policy that a relay has handed over, if no snapshot is as new.
    pub fn heard_policy(&self) -> Option<&PublishPolicy> {
        self.heard.as_ref()
    }

    /// Applies a new snapshot. Once this returns, nothing more is sealed under an earlier key.
    pub fn update(&mut self, snapshot: &Snapshot, now: Time) {
        self.heard.take_if(|heard| !heard.is_later_than(snapshot));
        let snapshot = &*PublishPolicy::applied_to(self.heard.as_ref(), snapshot);
        let Some(access @ StreamAccess { stream, publish: Some(rights), .. }) = snapshot.stream(self.next.stream)
        else {
            self.validity = self.validity.and_then(|validity| Err(validity.cause_of_removal(now)));
            return;
        };
        if stream.mesh.is_some() {
            self.validity = Err(Expiry::Rewound);
        }
        // Revocation fixed this run's cutoff, so a later grant needs a new run.
        if self.validity.is_err() {
            return;
        }
        // Going on could ignore a revocation, or number a view from zero again under a key that it has used.
        let revives_view =
            rights.views.iter().any(|view| self.ended_views.binary_search_by_key(&view.id, |ended| ended.id).is_ok());
        let fields = |partitions: &PublishPartitions| partitions.fields.clone();
        if rights.partitions.as_ref().map(fields) != self.partitions.as_ref().map(|own| fields(own.rights())) {
            // A run's batches are all of one kind. Until it has signed any, it can still become another.
            self.validity =
                self.validity.and_then(|valid| self.starting.as_ref().map(|_| valid).ok_or(Expiry::Rewound));
            self.partitions = rights.partitions.as_ref().map(Partitions::new);
            self.next.partitioned =
                self.partitions.as_ref().map(|_| RunActivity { active_at: Time::MIN, last_loss: None });
            self.table = Table::new(self.partitions.is_some());
        }
        let has_forked = stream.policy == self.next.policy && rights.views != self.views;
        if stream.policy < self.next.policy || has_forked || revives_view || self.validity.is_err() {
            self.validity = Err(Expiry::Rewound);
            return;
        }
        self.validity = Ok(Validity::new(snapshot, stream, rights.until));
        self.apply_settings(access);
        self.starting.iter_mut().for_each(|starting| starting.listed.clone_from(&rights.runs));
        if stream.policy > self.next.policy && !self.ended {
            match self.signing_context.sealer(snapshot, stream.id, rights) {
                Ok((sealer, filters)) => self.switch(access, rights, sealer, filters, now),
                Err(unusable) => {
                    self.seal_events(now);
                    self.blocked_by = Some(unusable);
                }
            }
        }
    }

    /// Moves to a new policy. Held events always go under it. So does the batch that is being gathered, unless the policy
    /// would refuse one of its events.
    fn switch(
        &mut self,
        access: &StreamAccess,
        rights: &PublishRights,
        sealer: Sealer,
        filters: Vec<Filters>,
        now: Time,
    ) {
        let (stream, max_bytes) = (&access.stream, content_limit(&sealer.transforms, access));
        let can_move = self
            .unsealed
            .iter()
            .all(|event| sealed_size(event) <= max_bytes && check_event(event, rights, stream).is_ok());
        let moved = if can_move { std::mem::take(&mut self.unsealed) } else { Vec::new() };
        if can_move {
            self.writers.iter_mut().for_each(ViewWriter::discard_unsealed);
            (self.unsealed_bytes, self.unsealed_chunks, self.accepted) = (0, 0, self.accepted - moved.len() as u64);
            let opaque = moved.iter().filter(|event| self.takes_shares && !has_fields(event)).count();
            self.opaque = self.opaque.saturating_sub(opaque as u64);
        }
        self.seal_events(now);
        (self.sealer, self.blocked_by) = (sealer, None);
        let previous = std::mem::replace(&mut self.next.policy, stream.policy);
        self.apply_settings(access);
        let switched = self.partitions.as_mut().zip(rights.partitions.as_ref());
        let audience =
            switched.map(|(own, new)| own.switch((previous, &self.views), (new, &rights.views), &self.table));
        let last_marks = self.apply_rights(rights, filters);
        if self.starting.is_none() {
            self.sign_switch(previous, last_marks, &audience.unwrap_or_default(), now);
            self.writers.iter_mut().filter(|_| self.partitions.is_none()).for_each(|writer| writer.note_switch(now));
        }
        self.set_rate(stream.rate);
        moved.into_iter().for_each(|event| self.add(event, now).expect("the new policy takes each of them"));
    }

    /// Applies the settings that can change within one policy version.
    fn apply_settings(&mut self, access: &StreamAccess) {
        self.window.set_relays(&access.paths.iter().map(Path::relay).collect::<Vec<_>>());
        if access.stream.policy == self.next.policy {
            self.takes_shares = access.stream.broker.is_some();
        }
        self.max_content_bytes = content_limit(&self.sealer.transforms, access);
        // A full batch is a quarter of a second of the bandwidth, so that a publisher which is being slowed still flows
        // evenly.
        let even = access.stream.bandwidth.map_or(u64::MAX, |bandwidth| bandwidth.0 / 32);
        self.full_batch_bytes = even.clamp(4 << 10, FULL_BATCH_BYTES as u64) as usize;
    }

    fn set_rate(&mut self, rate: Option<Rate>) {
        self.rate = rate;
        self.writers.iter_mut().for_each(|writer| writer.set_rate(rate));
    }

    /// Makes a writer for each view of the new policy. Returns the last marks of the views that end here.
    fn apply_rights(&mut self, rights: &PublishRights, filters: Vec<Filters>) -> Vec<ChunkHeader> {
        let mut old = BTreeMap::from_iter(self.writers.drain(..).map(|writer| (writer.id(), writer)));
        let last_active_at = old.values().map(ViewWriter::last_active_at).max().unwrap_or(Time::MIN);
        for (view, filters) in rights.views.iter().zip(filters) {
            let earlier = old.remove(&view.id);
            let is_new = earlier.is_none() && self.partitions.is_none();
            let cipher = view.key.as_ref().map(|key| key.for_run(self.next.run, &self.sealer.transforms));
            let mut writer = ViewWriter::new(view, filters, cipher, earlier);
            // A new reader can then tell whether the run had events after its grant, and before this switch.
            is_new.then(|| writer.note_switch(last_active_at));
            self.writers.push(writer);
        }
        self.writers.sort_by_key(|writer| std::cmp::Reverse(writer.id()));
        self.selector = ViewSelector::new(self.writers.iter().map(ViewWriter::view));
        (self.allowed, self.views) = (rights.allowed.clone(), rights.views.clone());
        self.pseudonym_keys = rights.pseudonym_keys.clone();
        self.ended_views.extend(old.values().filter(|_| self.starting.is_none()).map(ViewWriter::count));
        self.ended_views.sort_by_key(|view| view.id);
        old.into_values().map(ViewWriter::into_last_mark).collect()
    }
}
