//! Nodes that replace their keys and refill their pads during a storm.

use std::time::Duration;

use super::state::{READERS, RelayStorm};
use crate::member::HomeCopy;
use crate::storm::choices::pick;

impl RelayStorm<'_> {
    /// Orders new keys or a new pad for a random node, or uses its pad up. Faults then meet it at any step.
    pub(super) fn replace_secrets(&mut self) {
        let (publisher, rng) = (self.any_publisher(), self.world.rng());
        let nodes = [publisher, publisher, pick(rng, &READERS), pick(rng, self.relays)];
        let node = pick(rng, &nodes);
        self.world.authority.loses_pad_messages = true;
        let own = self.world.agent(node).home.pad.clone();
        match self.world.rng().u8(..6) {
            0..4 => {
                self.world.rekey(node);
                self.note("new keys", node);
            }
            // An order would shut out a home that has been put back, and has yet to connect.
            4 if self.world.pad_of(node).as_ref() == Some(&own) => {
                self.world.refill_pad(node);
                self.refilled.insert(node);
                self.note("refilled pad", node);
            }
            _ => {
                for _ in 0..8 {
                    self.world.switch_link(node);
                    self.world.run_for(Duration::from_millis(40));
                }
                let has_new_pad = self.world.agent(node).home.pad.first_generation() > own.first_generation();
                self.note(if has_new_pad { "pad ran low" } else { "switches" }, node);
            }
        }
        let pause = self.world.rng().u64(..60);
        self.world.run_for(Duration::from_millis(pause));
    }

    /// Whether a copy of a home would be kept out, as one from before new keys or an ordered refill is meant to be.
    pub(super) fn is_shut_out(&mut self, member: &str, HomeCopy { home, keys, .. }: &HomeCopy) -> bool {
        let agent = self.world.agent(member);
        let (has_other_keys, first) = (agent.identity.signing_keys.id() != *keys, agent.home.pad.first_generation());
        let is_refilling = self.world.record_of(member).is_some_and(|record| record.link.is_refilling);
        has_other_keys || (self.refilled.contains(member) && (is_refilling || home.pad.first_generation() != first))
    }

    /// Checks that, after the calm, each node and its authority agree on its keys and its pad.
    pub(super) fn check_orders(&self) -> Result<(), String> {
        let members = self.world.members.iter().filter(|(_, member)| !member.is_idle && member.invite.is_none());
        let members = members.map(|(name, member)| (name, &member.agent));
        for (name, agent) in members.chain(self.world.relays.iter().map(|(name, relay)| (name, &relay.agent))) {
            let Some(record) = self.world.record_of(name).filter(|record| record.id == agent.identity.id) else {
                continue;
            };
            let (history, keys) = (&record.key_history, record.as_member().keys.map(|keys| keys.id()));
            if history.is_ordered() || history.awaits_use() || keys != Some(agent.identity.signing_keys.id()) {
                return Err(format!("{name} has not finished replacing its keys"));
            }
            if agent.identity.held_signing_keys().count() > 1 {
                return Err(format!("{name} has not erased its earlier keys"));
            }
            if !record.link.is_settled
                || record.link.is_low
                || self.world.pad_of(name).as_ref() != Some(&agent.home.pad)
            {
                return Err(format!("the pad of {name} is low, or out of step"));
            }
        }
        Ok(())
    }
}
