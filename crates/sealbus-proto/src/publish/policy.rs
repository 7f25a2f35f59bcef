//! Beginning a run, and moving it to the keys and views of each new snapshot.

use std::sync::Arc;

use sealbus_crypto::PseudonymKeys;
use sealbus_crypto::batch::{BatchHeader, BatchKind, Chunk};
use sealbus_crypto::stack::Filters;
use sealbus_model::{NodeId, Rate, RunId, StreamId, Time};

use super::error::PublishError;
use super::limits::FULL_BATCH_BYTES;
use super::run::PublisherRun;
use super::sealer::SigningContext;
use super::view_writer::ViewWriter;
use super::window::SendWindow;
use crate::wire::carrier::CarrierAccess;
use crate::wire::snapshot::{Expiry, Path, PublishRights, Snapshot, StreamAccess, Validity};

impl PublisherRun {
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
            ended_views: Vec::new(),
            window: SendWindow::default(),
            accepted: 0,
            sealed: 0,
            lost: 0,
            first_loss: None,
            unsealed_bytes: 0,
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
        run.sign_marks(kind, Vec::new(), now);
        Ok(run)
    }

    /// Applies a new snapshot. Once this returns, nothing more is sealed under an earlier key.
    pub fn update(&mut self, snapshot: &Snapshot, now: Time) {
        let Some(access @ StreamAccess { stream, publish: Some(rights), .. }) = snapshot.stream(self.next.stream)
        else {
            self.validity = Err(Expiry::Revoked);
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
        let revives_view = rights.views.iter().any(|view| self.ended_views.iter().any(|ended| ended.id == view.id));
        let has_forked = stream.policy == self.next.policy && rights.views != self.views;
        if stream.policy < self.next.policy || has_forked || revives_view {
            self.validity = Err(Expiry::Rewound);
            return;
        }
        self.validity = Ok(Validity::new(snapshot, stream, rights.until));
        self.apply_settings(access);
        if stream.policy > self.next.policy && !self.ended {
            self.seal_events(now);
            let (sealer, filters) = match self.signing_context.sealer(snapshot, stream.id, rights) {
                Ok(ready) => ready,
                Err(unusable) => return self.blocked_by = Some(unusable),
            };
            (self.sealer, self.blocked_by) = (sealer, None);
            self.apply_settings(access);
            let previous = std::mem::replace(&mut self.next.policy, stream.policy);
            let last_marks = self.apply_rights(rights, filters);
            self.sign_marks(BatchKind::Switch { previous }, last_marks, now);
            self.writers.iter_mut().for_each(|writer| writer.note_switch(self.next.sealed_at));
            self.set_rate(stream.rate);
        }
    }

    /// Applies the settings that can change within one policy version.
    fn apply_settings(&mut self, access: &StreamAccess) {
        self.window.set_relays(&access.paths.iter().map(Path::relay).collect::<Vec<_>>());
        self.takes_shares = access.stream.broker.is_some();
        let within = |via: &Arc<CarrierAccess>| self.sealer.max_content_within(via.carrier.max_batch_bytes());
        self.max_content_bytes = access.via.as_ref().map_or(self.sealer.max_content_bytes, within);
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
    fn apply_rights(&mut self, rights: &PublishRights, filters: Vec<Filters>) -> Vec<Chunk> {
        let mut old = std::mem::take(&mut self.writers);
        for (view, filters) in rights.views.iter().zip(filters) {
            let earlier = old.iter().position(|writer| writer.id() == view.id).map(|index| old.swap_remove(index));
            self.writers.push(ViewWriter::new(
                view,
                filters,
                view.key.as_ref().map(|key| key.for_run(self.next.run, &self.sealer.transforms)),
                earlier,
            ));
        }
        self.writers.sort_by_key(|writer| std::cmp::Reverse(writer.id()));
        (self.allowed, self.views) = (rights.allowed.clone(), rights.views.clone());
        self.pseudonym_keys = rights.pseudonym_keys.clone();
        self.ended_views.extend(old.iter().map(ViewWriter::count));
        old.into_iter().map(ViewWriter::into_last_mark).collect()
    }
}
