//! What a storm does to the authority and to clocks, and the work that goes on meanwhile.

use std::time::Duration;

use sealbus_proto::wire::snapshot::PolicyHead;

use super::state::{LATECOMERS, READERS, RelayStorm, Revoked};
use crate::names::name;
use crate::storm::choices::pick;
use crate::storm::deliveries::Guarantee;

/// The most restores and rollbacks in one storm.
const MAX_LOSSES: u8 = 3;

impl RelayStorm<'_> {
    pub(super) fn inject_outage(&mut self) {
        match self.world.rng().u8(..12) {
            0..3 => self.run_briefly(),
            3 | 4 => self.change_while_idle(),
            5 | 6 => self.step_clock(),
            7 | 8 => self.subscribe_late(),
            _ if self.lost_state.is_some() => self.end_recovery(),
            _ if self.copies.authority.is_none() => self.copies.authority = Some(self.world.back_up_authority()),
            _ if self.losses < MAX_LOSSES => self.lose_history(),
            _ => {}
        }
    }

    /// Has a publisher make a few short runs, each in a process of its own.
    fn run_briefly(&mut self) {
        let publisher = self.any_publisher();
        self.note("short runs", publisher);
        for _ in 0..self.world.rng().u8(1..5) {
            self.publish(publisher);
            self.world.exit(publisher);
        }
    }

    /// Changes the policy while a publisher has no process, and stops the authority before that starts again.
    fn change_while_idle(&mut self) {
        let publisher = self.any_publisher();
        self.world.exit(publisher);
        self.do_upkeep();
        self.world.run_for(Duration::from_millis(300));
        self.world.crash_authority();
        self.note("outage after a change", publisher);
        (0..3).for_each(|_| self.publish(publisher));
    }

    /// Sets a clock. That may cause a notice if it is the authority's, or if a process starts that cannot ask the time.
    fn step_clock(&mut self) {
        let (publisher, rng) = (self.any_publisher(), self.world.rng());
        let nodes = [publisher, publisher, "authority", pick(rng, &READERS), pick(rng, self.relays)];
        let node = pick(rng, &nodes);
        let longest = if node == "authority" { 120 } else { pick(rng, &[20, 20, 7200]) };
        let (seconds, restarts) = (rng.i64(-longest..longest), node != "authority" && rng.bool());
        // If a slow clock dates a revocation and is set again before relays hear, nobody can tell what came before it.
        let hides_error = node == "authority"
            && self.world.authority.clock_error < 0
            && self.publishers.values().any(Option::is_some);
        if hides_error || (self.may_lose() && self.has_latecomer()) || !self.weaken_to(Guarantee::Complete) {
            return;
        }
        self.has_wrong_clock = true;
        self.world.step_clock(node, seconds);
        if restarts {
            self.world.set_cut_off(node, true);
            match self.relays.contains(&node) {
                true => (self.world.crash_relay_named(node, false), self.world.restart_relay()).1,
                false => self.world.restart_member(node),
            }
        }
        self.note("clock step", (node, seconds, restarts));
    }

    fn has_latecomer(&self) -> bool {
        self.filters.contains_key(LATECOMERS[0])
    }

    /// Starts a subscription from now, perhaps with a clock that is fast and cannot be corrected. Only signed times can
    /// show what a relay skipped at that start, so no storm has it with both lies and wrong clocks.
    fn subscribe_late(&mut self) {
        let Some(reader) = LATECOMERS.into_iter().find(|reader| !self.filters.contains_key(reader)) else { return };
        if self.may_lose() && self.has_wrong_clock {
            return;
        }
        let seconds = pick(self.world.rng(), &[0, 3, 3600]);
        if seconds > 0 && self.weakest == Guarantee::Complete && self.weaken_to(Guarantee::Complete) {
            self.world.step_clock(reader, seconds);
            self.world.set_cut_off(reader, true);
            self.world.restart_member(reader);
            self.note("fast latecomer", (reader, seconds));
        }
        self.subscribe(reader);
        self.world.run_for(Duration::from_millis(200));
    }

    /// Restores the authority's backup, or puts it back as a copied folder.
    fn lose_history(&mut self) {
        let Some(backup) = self.copies.authority.clone().filter(|_| self.weakest > Guarantee::CompleteWithoutNotices)
        else {
            return;
        };
        let is_restore = self.world.rng().bool();
        // What no node holds is lost, so a storm that may lose nothing lets every change reach the relays first.
        if !self.may_lose() {
            self.world.heal();
            self.world.run_for(Duration::from_secs(1));
        }
        self.losses += 1;
        self.weaken_to(self.weakest);
        self.follow_grants();
        self.forget_unheard_revocations();
        self.lost_state = Some(self.world.state().clone());
        if is_restore {
            self.world.restore_authority(backup)
        } else {
            self.world.roll_back_authority(backup)
        }
        self.note(if is_restore { "restored authority" } else { "rolled-back authority" }, self.policy());
    }

    /// Drops the revocations that no node of the backup has heard of, since nothing can bring those back.
    fn forget_unheard_revocations(&mut self) {
        let backup = self.copies.authority.as_ref().expect("it is about to be restored");
        let own = self
            .world
            .members
            .values()
            .map(|member| &member.agent)
            .chain(self.world.relays.values().map(|relay| &relay.agent));
        let heard =
            own.filter(|agent| backup.has(agent.identity.id)).map(|agent| agent.head_rank()).max().unwrap_or_default();
        self.revocations.retain(|(_, head): &(_, PolicyHead)| head.rank <= heard);
        // An old copy of a home must not take away the only word of a revocation.
        self.copies.home = None;
    }

    /// Does what the operator does after a restore or a rollback. Where events may be lost, that is sometimes to confirm
    /// with nodes still away.
    pub(super) fn end_recovery(&mut self) {
        let is_hasty = self.may_lose() && self.world.state().is_recovering() && self.world.rng().bool();
        (!is_hasty).then(|| self.wake_all());
        self.world.authority.commits = Some(vec![self.world.state().clone()]);
        if self.world.state().is_recovering() {
            self.world.authority.commits = Some(Vec::new());
            self.world.confirm_recovery();
        }
        self.lost_state = None;
        self.note("recovery", (is_hasty, self.policy()));
        for publisher in self.publishers.keys().copied().collect::<Vec<_>>() {
            let is_member = self.world.state().node_named(&name(publisher)).is_some();
            let is_revoked = self.revocations.iter().any(|(revoked, _)| *revoked == Revoked::Member(publisher));
            match self.publishers[publisher] {
                // It joined after the backup.
                None if !is_member => {
                    self.model.take_acknowledgements(&self.world.members[publisher].runs);
                    self.publishers.insert(publisher, Some(self.world.now()));
                }
                Some(_) if is_member && !is_revoked => _ = self.publishers.insert(publisher, None),
                _ => {}
            }
        }
        // A revocation that had to be repeated takes effect only now.
        self.too_late.clear();
        self.publishers.values_mut().flatten().for_each(|revoked_at| *revoked_at = sealbus_model::Time::MAX);
    }
}
