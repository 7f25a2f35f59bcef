//! The state of a mesh publisher, and what it reports about itself.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use sealbus_crypto::module::{Library, LoadError};
use sealbus_crypto::stack::{Transforms, Unusable};
use sealbus_model::mesh::Cell;
use sealbus_model::{Rate, RunId, Time, View, ViewId};

use super::capsules::{HeldTicket, SealedCapsule};
use super::period::KeyPeriod;
use super::roots::RootLinks;
use super::rounds::Rounds;
use crate::mesh::base::PeerCore;
use crate::mesh::rate_limit::RateLimiter;
use crate::publish::ViewCount;
use crate::wire::management::RunStage;
use crate::wire::mesh::{Epoch, KeyTerm, PeerNonce};
use crate::wire::snapshot::PublishRights;

/// The state machine of one run of a publisher in a mesh.
pub struct MeshRun {
    pub(super) base: PeerCore,
    /// The random value that, with the run's key, gives its nonce.
    pub(super) salt: PeerNonce,
    pub(super) library: Option<Arc<dyn Library>>,
    pub(super) rights: PublishRights,
    pub(super) transforms: Result<Transforms, Unusable>,
    pub(super) rate: Option<Rate>,
    pub(super) tickets: BTreeMap<Epoch, Arc<HeldTicket>>,
    /// The present key period. `None` until the first ticket.
    pub(super) period: Option<KeyPeriod>,
    /// Until when the period may take events. It is `Time::MIN` once a snapshot has outdated the period.
    pub(super) period_until: Time,
    /// Capsules that have been made, and have no substream yet.
    pub(super) spares: HashMap<(KeyTerm, Cell), SealedCapsule>,
    /// The cells that are to get capsules for the next epoch ahead of it, each with its view's index.
    pub(super) busy_cells: Option<Vec<(usize, Cell)>>,
    /// The limit on making capsules.
    pub(super) quota: RateLimiter,
    pub(super) rounds: Rounds,
    pub(super) roots: RootLinks,
    pub(super) tally: BTreeMap<ViewId, ViewCount>,
    pub(super) stage: RunStage,
    pub(super) ended_at: Option<Time>,
}

impl MeshRun {
    pub fn run(&self) -> RunId {
        self.rounds.header.run
    }

    pub fn stage(&self) -> RunStage {
        self.stage
    }

    pub fn has_unsealed(&self) -> bool {
        self.rounds.has_unsealed()
    }

    /// Whether it lacks only the authority's answer to take events.
    pub fn awaits_authority(&self, now: Time) -> bool {
        self.ended_at.is_none() && (self.stage == RunStage::Starting || now >= self.period_until)
    }

    /// Sets how many bytes may be unacknowledged before the run takes no events. The default, and the most, is 8 MiB.
    pub fn set_window_bytes(&mut self, bytes: usize) {
        self.rounds.set_window_bytes(bytes);
    }

    /// Whether it is worth calling `publish`. If not, that would only say to wait.
    pub fn may_take_events(&self) -> bool {
        let is_refusing = self.unusable_module().is_some_and(|unusable| unusable.obstacle != LoadError::Awaited);
        is_refusing || (self.period_until > Time::MIN && self.rounds.has_room())
    }

    pub fn unusable_module(&self) -> Option<&Unusable> {
        self.transforms.as_ref().err()
    }

    pub fn accepted_events(&self) -> u64 {
        self.rounds.accepted
    }

    /// How many events every subscriber that is keeping up has, or has been told are a gap.
    pub fn acknowledged_events(&self) -> u64 {
        self.rounds.acknowledged
    }

    /// At least how many events a module failed on, and how many came before the first.
    pub fn losses(&self) -> (u64, Option<u64>) {
        (self.rounds.lost, self.rounds.first_loss)
    }

    pub fn rate(&self) -> Option<Rate> {
        self.rate
    }

    pub fn allowed(&self) -> &View {
        &self.rights.allowed
    }

    pub fn view_counts(&self) -> Vec<ViewCount> {
        self.tally.values().cloned().collect()
    }

    /// Begins a new key period, if the present one has expired, is outdated or is full.
    pub(super) fn renew_period(&mut self, now: Time) {
        if now < self.period_until && self.period.as_ref().is_some_and(|period| !period.is_full()) {
            return;
        }
        let (member, buffer) = (&self.base.member, &mut self.base.downstream.buffer);
        let epoch = member.facts.epochs_at(now).into_iter().next();
        let found = epoch.and_then(|epoch| Some((self.tickets.get(&epoch)?, member.facts.span(epoch)?)));
        let (Some((held_ticket, span)), Ok(transforms), None) = (found, &self.transforms, self.ended_at) else {
            return self.period_until = Time::MIN;
        };
        self.period.iter_mut().for_each(|period| self.rounds.end_round(period, false, buffer, now));
        let (views, rounds) = (&self.rights.views, self.rounds.header.number);
        self.period = Some(KeyPeriod::new(
            held_ticket.clone(),
            member.policy,
            views,
            transforms.clone(),
            self.period.as_ref(),
            rounds,
        ));
        (self.period_until, self.busy_cells) = (span.end, None);
        self.spares.retain(|(term, _), _| term.epoch >= held_ticket.ticket.epoch);
        for view in views {
            let fresh = ViewCount { id: view.id, is_reachable: false, events: 0, withheld: 0 };
            self.tally.entry(view.id).or_insert(fresh).is_reachable |= view.key.is_some();
        }
    }
}
